//! Peers' accumulates that wait for a window's lock, so that the owner's engine need not.
//!
//! A process that maps the window may be stopped while it holds the lock. A peer's later accumulates
//! and flushes then queue behind its first, and all other traffic goes on.

use std::collections::VecDeque;
use std::time::Instant;

use byway_btl::Convertor;
use foldhash::HashMap;

use super::control::{NAP, insist};
use super::{Reduction, Site};
use crate::connection::{Connection, Outgoing};
use crate::engine::{Incident, State};
use crate::header::Body;
use crate::{Peer, RequestId};

/// Accumulates need no credit, so past this many bytes the engine waits after all.
const MAX_POSTPONED: usize = 32 << 20;

/// A fragment of an accumulate, which has been checked against its key.
pub struct Accumulate {
    pub site: Site,
    pub position: usize,
    pub reduction: Reduction,
    /// The peer's request for the old values.
    pub reply: Option<RequestId>,
}

enum Work {
    /// It keeps its key from ending.
    Accumulate(Box<Accumulate>, Vec<u8>),
    Flush(RequestId),
}

impl Work {
    fn cost(&self) -> usize {
        let bytes = if let Self::Accumulate(_, bytes) = self { bytes.len() } else { 0 };
        size_of::<Self>() + size_of::<Accumulate>() + bytes
    }
}

#[derive(Default)]
pub struct Postponed {
    /// By peer and epoch, since what a peer sent is applied even once it has left. None is empty.
    queues: HashMap<(Peer, u32), VecDeque<Work>>,
    cost: usize,
    /// When to try the locks again, if anything waits.
    pub retry_at: Option<Instant>,
}

impl Postponed {
    fn holds_up(&self, connection: &Connection) -> bool {
        self.retry_at.is_some() && self.queues.contains_key(&(connection.peer, connection.epoch))
    }
}

impl State {
    pub(super) fn accumulate_or_postpone(
        &mut self,
        connection: &mut Connection,
        accumulate: Accumulate,
        bytes: &[u8],
    ) {
        if (self.postponed.holds_up(connection)
            || self.try_accumulate(Some(connection), &accumulate, bytes).is_none())
            && let Ok(opening) = self.windows.visited(connection.peer, accumulate.site.key)
        {
            opening.readers += 1;
            self.postpone(connection, Work::Accumulate(accumulate.into(), bytes.into()));
        }
    }

    /// Tells a peer once its earlier operations are visible.
    pub fn answer_flush(&mut self, connection: &mut Connection, request: RequestId) {
        if self.postponed.holds_up(connection) {
            self.postpone(connection, Work::Flush(request));
        } else {
            connection.reply(Body::Finished { request }, &mut self.agenda);
        }
    }

    fn postpone(&mut self, connection: &mut Connection, work: Work) {
        let (name, postponed) = ((connection.peer, connection.epoch), &mut self.postponed);
        let mut queue = postponed.queues.remove(&name).unwrap_or_default();
        postponed.retry_at.get_or_insert_with(Instant::now);
        postponed.cost += work.cost();
        queue.push_back(work);
        if postponed.cost > MAX_POSTPONED {
            insist(|| self.work_off(Some(connection), &mut queue));
        } else {
            postponed.queues.insert(name, queue);
        }
    }

    /// Does as much of what was postponed as the locks allow.
    #[cold]
    pub fn resume_postponed(&mut self, now: Instant) {
        let mut queues = std::mem::take(&mut self.postponed.queues);
        queues.retain(|&(peer, epoch), queue| {
            let is_there = self.peers.connection(peer).is_some_and(|it| it.epoch == epoch);
            let mut connection = is_there.then(|| self.peers.take(peer.index())).flatten();
            let done = self.work_off(connection.as_deref_mut(), queue);
            connection.map(|connection| self.peers.put(connection));
            done.is_none()
        });
        self.postponed.retry_at = (!queues.is_empty()).then_some(now + 4 * NAP);
        self.postponed.queues = queues;
    }

    /// Drops what still waits, so that its keys can end.
    pub fn abandon_postponed(&mut self) {
        for work in std::mem::take(&mut self.postponed).queues.into_values().flatten() {
            self.let_go_of(work);
        }
    }

    /// Empties a queue, unless a lock cannot be had.
    fn work_off(
        &mut self,
        mut connection: Option<&mut Connection>,
        queue: &mut VecDeque<Work>,
    ) -> Option<()> {
        while let Some(work) = queue.front() {
            match (work, connection.as_deref_mut()) {
                (Work::Accumulate(it, bytes), to) => self.try_accumulate(to, it, bytes)?,
                (&Work::Flush(request), Some(to)) => {
                    to.reply(Body::Finished { request }, &mut self.agenda);
                }
                (Work::Flush(_), None) => {}
            }
            self.postponed.cost -= work.cost();
            self.activity += 1;
            self.let_go_of(queue.pop_front()?);
        }
        Some(())
    }

    fn let_go_of(&mut self, work: Work) {
        if let Work::Accumulate(accumulate, _) = work
            && self.windows.leave(accumulate.site.key)
        {
            self.incidents.push(Incident::KeyIdle(accumulate.site.key));
        }
    }

    /// Applies an accumulate and sends any old values, unless the lock cannot be had.
    fn try_accumulate(
        &mut self,
        connection: Option<&mut Connection>,
        &Accumulate { ref site, position, reduction, reply }: &Accumulate,
        bytes: &[u8],
    ) -> Option<()> {
        let (opening, len) = (self.windows.get(site.key).expect("its key is kept"), bytes.len());
        let view = opening.memory.view;
        let start = view.base.wrapping_add(opening.scope.start);
        let mut to = site.place().within(start, site.layout.len());
        let mut old = reply.map(|_| self.pool.copy(bytes, len));
        let from = Convertor::contiguous(bytes.as_ptr().cast_mut(), len);
        let into = old.as_mut().map(|old| Convertor::contiguous(old.as_mut_ptr(), len));
        // SAFETY: the site is checked, its key keeps the memory, and all three are `len` bytes of
        // whole elements.
        unsafe { view.try_accumulate(to.slice(position, len), reduction, from, into)? };
        if let Some(((request, bytes), connection)) = reply.zip(old).zip(connection) {
            connection.enqueue(Outgoing::Fetched { request, offset: position, bytes });
            connection.schedule(&mut self.agenda);
        }
        Some(())
    }
}
