//! RMA and atomics.
//!
//! The first access by a key fetches Byway's key from its owner, and the attachment is kept until
//! the owner closes the region. Meanwhile the accesses to that peer wait in line, so atomics stay in
//! order. A write is followed by a flush, so that every completion means delivery.
//!
//! A peer's full backlog refuses a call, and only delays an access that a call has accepted.

use std::collections::VecDeque;

use byway::{Envelope, Error, Pattern, Peer, Rights, Tag};
use byway_btl::Convertor;
use byway_pml::{AttachmentId, Context, KeyId, Mode, RequestId, Route};
use foldhash::HashMap;
use slab::Slab;

use super::completion::{Operation, Purpose};
use super::send::{check_outbound, convertor};
use super::{Engine, Session};
use crate::completion_queue::Entry;
use crate::errno::{Errno, Result};
use crate::info::MAX_ACCESSES;
use crate::sys::*;

/// How the engine answers the start of an operation.
pub type Started = byway::Result<Option<RequestId>>;

/// Starts an accumulate of one type and operation: at an offset, with the bits to compare with, the
/// operands, and room for the old values.
pub type Combine =
    unsafe fn(&mut Engine, (AttachmentId, usize), u64, Convertor, Option<Convertor>) -> Started;

#[derive(Clone, Copy)]
pub enum Action {
    Read,
    /// With data for the target's queue, perhaps.
    Write(Option<u64>),
    Atomic {
        combine: Combine,
        expected: u64,
        old: Option<Convertor>,
    },
}

pub struct Access {
    pub action: Action,
    /// What is read into, written, or combined.
    pub bytes: iovec,
    pub to: fi_addr_t,
    pub offset: u64,
    pub key: u64,
    pub context: usize,
}

struct Underway {
    operation: Operation,
    action: Action,
    local: Convertor,
    /// What `local` describes, if it was injected.
    _copy: Vec<u8>,
    peer: Peer,
    key: KeyId,
    offset: usize,
    /// The steps that remain once the data has moved.
    must_flush: bool,
    notice: Option<u64>,
}

/// What keeps an access from starting.
#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    Attaching(AttachmentId),
    Backlog,
}

/// The accesses to a peer that have not started, and what the first waits for.
struct Line(Obstacle, VecDeque<usize>);

/// What a full backlog has refused.
enum Retry {
    Line(Peer),
    /// The flush or the notice of the access of this key.
    Step(usize),
}

#[derive(Default)]
pub struct Accesses {
    underway: Slab<Underway>,
    lines: HashMap<Peer, Line>,
    attachments: HashMap<(Peer, KeyId), AttachmentId>,
    /// When there are more attachments than this, those that have ended are dropped.
    tidy_at: usize,
    retries: Vec<Retry>,
}

impl Accesses {
    #[inline(always)]
    pub(super) fn has_retries(&self) -> bool {
        !self.retries.is_empty()
    }

    /// Whether any write or atomic is under way that has no entry to come, as an injected one has
    /// none. It looks complete to the application, so closing delivers it.
    pub(super) fn has_unannounced_writes(&self) -> bool {
        let mut flags = self.underway.iter().map(|(_, it)| it.operation.flags);
        flags.any(|flags| flags & (FI_WRITE | FI_COMPLETION) == FI_WRITE)
    }
}

impl Session<'_> {
    /// # Safety
    /// The buffers must stay until the completion; with `FI_INJECT`, outbound ones for the call.
    pub unsafe fn access(&mut self, access: Access, mut flags: u64) -> Result<()> {
        let Access { action, bytes, offset, key, .. } = access;
        let (kind, notice) = match action {
            Action::Read => (FI_RMA | FI_READ, None),
            Action::Write(data) => (FI_RMA | FI_WRITE, data),
            Action::Atomic { old, .. } => (FI_ATOMIC | old.map_or(FI_WRITE, |_| FI_READ), None),
        };
        flags &= if matches!(action, Action::Read) { !FI_INJECT } else { !0 };
        self.books.check(kind)?;
        check_outbound(bytes, flags)?;
        let (peer, mut local, mut copy) =
            (self.books.peer(access.to)?, convertor(bytes)?, Vec::new());
        Errno::AGAIN.unless(self.books.accesses.underway.len() < MAX_ACCESSES)?;
        if let Some(start) = local.address().filter(|_| flags & FI_INJECT != 0) {
            // SAFETY: the caller lends the bytes for the call.
            copy.extend(unsafe { std::slice::from_raw_parts(start, bytes.iov_len) });
            local = Convertor::contiguous(copy.as_mut_ptr(), copy.len());
        }
        let key = self.books.accesses.underway.insert(Underway {
            operation: self.books.tx.operation(kind, flags, access.context),
            action,
            local,
            _copy: copy,
            peer,
            key: KeyId(key),
            offset: offset as usize,
            must_flush: kind & FI_WRITE != 0,
            notice,
        });
        let begun = match self.books.accesses.lines.get_mut(&peer) {
            Some(Line(Obstacle::Backlog, _)) => Some(Obstacle::Backlog),
            Some(Line(_, waiting)) => {
                waiting.push_back(key);
                None
            }
            None => self.begin_access(key),
        };
        match begun {
            Some(Obstacle::Backlog) => {
                self.books.accesses.underway.remove(key);
                return Err(Errno::AGAIN);
            }
            Some(obstacle) => {
                _ = self.books.accesses.lines.insert(peer, Line(obstacle, [key].into()))
            }
            None => {}
        }
        Ok(())
    }

    /// Starts an access that has none before it, or says what it must wait for.
    fn begin_access(&mut self, access: usize) -> Option<Obstacle> {
        let Accesses { underway, attachments, .. } = &mut self.books.accesses;
        let Underway { peer, key, .. } = underway[access];
        if let Some(&attachment) = attachments.get(&(peer, key)) {
            if self.engine.check_attached(attachment).is_ok() {
                return self.move_data(access, attachment);
            }
            // The id may name another region by now.
            attachments.remove(&(peer, key));
            self.engine.release_attachment(attachment);
        }
        match self.engine.attach_by_id(peer, key) {
            Ok((attachment, id)) => {
                self.track(id, Purpose::Attach(peer));
                Some(Obstacle::Attaching(attachment))
            }
            Err(error) => self.take_first_step(access, Err(error)),
        }
    }

    fn take_first_step(&mut self, access: usize, step: Started) -> Option<Obstacle> {
        if matches!(step, Err(Error::Backlog(_))) {
            return Some(Obstacle::Backlog);
        }
        self.advance_access(access, step);
        None
    }

    pub(super) fn finish_attaching(&mut self, peer: Peer, outcome: byway::Result<()>) {
        let Accesses { underway, lines, attachments, tidy_at, .. } = &mut self.books.accesses;
        let Some(Line(Obstacle::Attaching(attachment), mut waiting)) = lines.remove(&peer) else {
            unreachable!("an attachment has a line");
        };
        let first = waiting.pop_front().expect("a line is not empty");
        if attachments.len() > *tidy_at {
            let ended =
                attachments.extract_if(|_, &mut id| self.engine.check_attached(id).is_err());
            let ended: Vec<_> = ended.collect();
            ended.into_iter().for_each(|(_, id)| self.engine.release_attachment(id));
            *tidy_at = 2 * attachments.len();
        }
        match outcome {
            Ok(()) => {
                attachments.insert((peer, underway[first].key), attachment);
                if self.move_data(first, attachment).is_some() {
                    waiting.push_front(first);
                }
            }
            Err(error) => {
                self.engine.release_attachment(attachment);
                self.advance_access(first, Err(error));
            }
        }
        self.serve_line(peer, waiting);
    }

    /// Starts a peer's accesses in order, and leaves in line those from the first that must wait.
    fn serve_line(&mut self, peer: Peer, mut waiting: VecDeque<usize>) {
        while let Some(&next) = waiting.front() {
            if let Some(obstacle) = self.begin_access(next) {
                let Accesses { lines, retries, .. } = &mut self.books.accesses;
                retries.extend((obstacle == Obstacle::Backlog).then_some(Retry::Line(peer)));
                lines.insert(peer, Line(obstacle, waiting));
                return;
            }
            waiting.pop_front();
        }
    }

    #[cold]
    pub(super) fn retry_accesses(&mut self) {
        for retry in std::mem::take(&mut self.books.accesses.retries) {
            match retry {
                Retry::Step(key) => self.advance_access(key, Ok(None)),
                Retry::Line(peer) => {
                    let line = self.books.accesses.lines.remove(&peer);
                    self.serve_line(peer, line.expect("a refused line stays").1);
                }
            }
        }
    }

    fn move_data(&mut self, access: usize, id: AttachmentId) -> Option<Obstacle> {
        let Underway { action, local, offset, .. } = self.books.accesses.underway[access];
        let (engine, at) = (&mut *self.engine, offset.into());
        // SAFETY: the application lends its buffers until the completion, and the access keeps a
        // copy for as long.
        let started = unsafe {
            match action {
                Action::Read => engine.get(id, at, local),
                Action::Write(_) => engine.put(id, at, local, Route::Fastest),
                Action::Atomic { combine, expected, old } => {
                    // To libfabric, fetching is reading.
                    let right = old.map_or(Rights::WRITE, |_| Rights::READ);
                    let allowed = engine.check_access(id, (at, local.remaining()), (right, 1));
                    allowed.and_then(|()| combine(engine, (id, offset), expected, local, old))
                }
            }
        };
        self.take_first_step(access, started)
    }

    /// Takes an access on from a step that has started, or is over if it has no request.
    pub(super) fn advance_access(&mut self, key: usize, mut step: Started) {
        let access = &mut self.books.accesses.underway[key];
        if step == Ok(None) && access.must_flush {
            step = self.engine.flush(access.peer);
            access.must_flush = step.is_err();
        }
        if let Some(data) = access.notice.take_if(|_| step == Ok(None)) {
            let notice = Envelope::new(access.peer, Tag(access.local.remaining() as u64));
            let notice = Context::NOTICE.envelope(notice.with_data(data));
            // SAFETY: an empty buffer cannot dangle.
            step = unsafe { self.engine.send(notice, Convertor::EMPTY, Mode::Blocking) };
            access.notice = step.is_err().then_some(data);
        }
        match step {
            Ok(Some(id)) => self.track(id, Purpose::Access(key)),
            Err(Error::Backlog(_)) => self.books.accesses.retries.push(Retry::Step(key)),
            step => {
                let operation = self.books.accesses.underway.remove(key).operation;
                self.report(operation.entry(), step.map(drop));
            }
        }
    }

    /// Announces the peers' writes that came with data. A notice's tag is its write's length.
    pub(super) fn report_remote_writes(&mut self) {
        let flags = FI_RMA | FI_REMOTE_WRITE | FI_COMPLETION;
        while let Ok(Some(notice)) = self.engine.claim(Context::NOTICE.pattern(Pattern::ANY)) {
            let entry = Operation { context: 0, flags }.entry_for(notice.status());
            self.announce(Entry { len: entry.tag as usize, tag: 0, ..entry }, None);
            self.engine.discard(notice);
        }
    }
}
