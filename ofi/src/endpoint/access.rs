//! RMA and atomics.
//!
//! The first access by a key fetches Byway's key from its owner, and the attachment is kept until
//! the owner closes the region. Meanwhile the accesses to that peer wait in line, so atomics stay in
//! order. A write is followed by a flush, so that every completion means delivery.

use std::collections::VecDeque;

use byway::{Envelope, Pattern, Peer, Rights, Tag};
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

/// The accesses to a peer, of which the first waits for this attachment.
struct Line(AttachmentId, VecDeque<usize>);

#[derive(Default)]
pub struct Accesses {
    underway: Slab<Underway>,
    lines: HashMap<Peer, Line>,
    attachments: HashMap<(Peer, KeyId), AttachmentId>,
    /// When there are more attachments than this, those that have ended are dropped.
    tidy_at: usize,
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
        match self.books.accesses.lines.get_mut(&peer) {
            Some(Line(_, waiting)) => waiting.push_back(key),
            None => self.begin_access(key),
        }
        Ok(())
    }

    /// Starts an access to a peer that has no line, or else starts a line with it.
    fn begin_access(&mut self, access: usize) {
        let Accesses { underway, lines, attachments, .. } = &mut self.books.accesses;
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
                lines.insert(peer, Line(attachment, [access].into()));
                self.track(id, Purpose::Attach(peer));
            }
            Err(error) => self.advance_access(access, Err(error)),
        }
    }

    pub(super) fn finish_attaching(&mut self, peer: Peer, outcome: byway::Result<()>) {
        let Accesses { underway, lines, attachments, tidy_at } = &mut self.books.accesses;
        let Line(attachment, mut waiting) = lines.remove(&peer).expect("an attachment has a line");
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
                self.move_data(first, attachment);
            }
            Err(error) => {
                self.engine.release_attachment(attachment);
                self.advance_access(first, Err(error));
            }
        }
        while let Some(next) = waiting.pop_front() {
            self.begin_access(next);
            if let Some(Line(_, line)) = self.books.accesses.lines.get_mut(&peer) {
                waiting.push_front(next);
                return *line = waiting;
            }
        }
    }

    fn move_data(&mut self, access: usize, id: AttachmentId) {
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
        self.advance_access(access, started);
    }

    /// Takes an access on from a step that has started, or is over if it has no request.
    pub(super) fn advance_access(&mut self, key: usize, mut step: Started) {
        let access = &mut self.books.accesses.underway[key];
        if step == Ok(None) && std::mem::take(&mut access.must_flush) {
            step = self.engine.flush(access.peer);
        }
        if let Some(data) = access.notice.take_if(|_| step == Ok(None)) {
            let notice = Envelope::new(access.peer, Tag(access.local.remaining() as u64));
            let notice = Context::NOTICE.envelope(notice.with_data(data));
            // SAFETY: an empty buffer cannot dangle.
            step = unsafe { self.engine.send(notice, Convertor::EMPTY, Mode::Blocking) };
        }
        if let Ok(Some(id)) = step {
            return self.track(id, Purpose::Access(key));
        }
        let operation = self.books.accesses.underway.remove(key).operation;
        self.report(operation.entry(), step.map(drop));
    }

    /// Announces the peers' writes that came with data. A notice's tag is its write's length.
    pub(super) fn report_remote_writes(&mut self) {
        let flags = FI_RMA | FI_REMOTE_WRITE | FI_COMPLETION;
        while let Ok(Some(notice)) = self.engine.claim(Context::NOTICE.pattern(Pattern::ANY)) {
            let entry = Operation { context: 0, flags }.entry_for(notice.status());
            self.announce(Entry { len: entry.tag as usize, tag: 0, ..entry }, None);
            self.discard(notice);
        }
    }
}
