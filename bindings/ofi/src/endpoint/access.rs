//! RMA and atomics.
//!
//! The first access by a key attaches to it, and the attachment is kept until the owner closes the
//! region. Every write is flushed, so that its completion means delivery. A write with remote CQ data
//! is followed by a *notice*: an empty message, which becomes an entry in the target's queue.

use byway::{Envelope, Error, Pattern, Peer, Rights, Tag};
use byway_btl::Convertor;
use byway_pml::{AttachmentId, Context, KeyId, Loan, Mode, Reduction, Started};
use foldhash::HashMap;
use slab::Slab;

use super::Entered;
use super::completion::{Operation, Purpose};
use super::send::{check_outbound, convertor};
use crate::completion_queue::Entry;
use crate::errno::{Errno, Result};
use crate::info::MAX_ACCESSES;
use crate::sys::*;

#[derive(Clone, Copy)]
pub enum Action {
    Read,
    /// With data for the target's queue, perhaps.
    Write(Option<u64>),
    /// With room for the old values, if it fetches them.
    Atomic {
        reduction: Reduction,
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
    /// The notice that is still to be sent.
    notice: Option<Envelope>,
    /// The data, if it was injected.
    _copy: Vec<u8>,
}

#[derive(Default)]
pub struct Accesses {
    underway: Slab<Underway>,
    attachments: HashMap<(Peer, KeyId), AttachmentId>,
    /// When there are more attachments than this, those that have ended are released.
    tidy_at: usize,
    /// The accesses whose notices a full backlog has refused.
    refused: Vec<usize>,
}

impl Accesses {
    /// Whether a write that has no entry to come, as an injected one has none, is yet to send its
    /// notice. It looks complete to the application, so closing must wait for that.
    pub(super) fn has_unsent_notices(&self) -> bool {
        let mut underway = self.underway.iter();
        underway.any(|(_, it)| it.notice.is_some() && it.operation.flags & FI_COMPLETION == 0)
    }
}

impl Entered<'_> {
    /// # Safety
    /// The buffers must stay until the completion; with `FI_INJECT`, outbound ones for the call.
    pub unsafe fn access(&mut self, access: Access, mut flags: u64) -> Result<()> {
        let Access { action, bytes, to, offset, key, context } = access;
        let (kind, data) = match action {
            Action::Read => (FI_RMA | FI_READ, None),
            Action::Write(data) => (FI_RMA | FI_WRITE, data),
            Action::Atomic { old, .. } => (FI_ATOMIC | old.map_or(FI_WRITE, |_| FI_READ), None),
        };
        flags &= if matches!(action, Action::Read) { !FI_INJECT } else { !0 };
        self.state.check(kind)?;
        check_outbound(bytes, flags)?;
        let (peer, mut local, mut copy) = (self.state.peer(to)?, convertor(bytes)?, Vec::new());
        Errno::AGAIN.unless(self.state.accesses.underway.len() < MAX_ACCESSES)?;
        if let Some(start) = local.address().filter(|_| flags & FI_INJECT != 0) {
            // SAFETY: the caller lends the bytes for the call.
            copy.extend(unsafe { std::slice::from_raw_parts(start, bytes.iov_len) });
            local = Convertor::contiguous(copy.as_mut_ptr(), copy.len());
        }
        // To libfabric, an atomic that fetches is a read, and any other is a write.
        let also_needs = if kind & FI_READ == 0 { Rights::WRITE } else { Rights::READ };
        let action = match action {
            Action::Read => byway_pml::Action::Get(local),
            Action::Write(_) => byway_pml::Action::Put(local),
            Action::Atomic { reduction, old } => {
                byway_pml::Action::Accumulate { reduction, operands: local, old }
            }
        };
        let started = self.attachment(peer, KeyId(key)).and_then(|window| {
            let plain = byway_pml::Access::new(window, (offset as usize).into(), action);
            let access = byway_pml::Access { is_flushed: true, also_needs, ..plain };
            // SAFETY: the application lends its buffers until the completion, and `Underway` keeps
            // the copy for as long.
            unsafe { self.core.access(access, Loan::Firm) }
        });
        Errno::AGAIN.unless(!matches!(started, Err(Error::Backlog(_))))?;
        let envelope = Context::NOTICE.envelope(Envelope::new(peer, Tag(bytes.iov_len as u64)));
        let key = self.state.accesses.underway.insert(Underway {
            operation: self.state.tx.operation(kind, flags, context),
            notice: data.map(|data| envelope.with_data(data)),
            _copy: copy,
        });
        self.advance_access(key, started);
        Ok(())
    }

    /// The attachment to a peer's key, which may still be attaching. One that has ended is replaced,
    /// since the key may name another region by now.
    fn attachment(&mut self, peer: Peer, key: KeyId) -> byway::Result<AttachmentId> {
        let (Accesses { attachments, tidy_at, .. }, core) =
            (&mut self.state.accesses, &mut self.core);
        let known = attachments.get(&(peer, key)).copied();
        if let Some(id) = known.filter(|&id| core.check_attached(id).is_ok()) {
            return Ok(id);
        }
        if attachments.len() > *tidy_at {
            attachments
                .retain(|_, &mut id| core.check_attached(id).map_err(|_| core.release(id)).is_ok());
            *tidy_at = 2 * attachments.len();
        }
        let (id, attaching) = core.attach_by_id(peer, key)?;
        // If it fails, so do the accesses that wait for it.
        core.forget(Ok(Started::Pending(attaching)));
        attachments.insert((peer, key), id).inspect(|&ended| core.release(ended));
        Ok(id)
    }

    /// Takes an access on from `step`, which is the access itself or its notice.
    pub(super) fn advance_access(&mut self, key: usize, mut step: byway::Result<Started>) {
        let accesses = &mut self.state.accesses;
        let notice = &mut accesses.underway[key].notice;
        if let (Ok(Started::Done), Some(envelope)) = (&step, *notice) {
            // SAFETY: an empty buffer cannot dangle.
            step =
                unsafe { self.core.send(envelope, Convertor::EMPTY, Mode::Blocking, Loan::Firm) };
            notice.take_if(|_| step.is_ok());
        }
        match step {
            Ok(Started::Pending(id)) => self.track(id, Purpose::Access(key)),
            Err(Error::Backlog(_)) => accesses.refused.push(key),
            step => {
                let operation = accesses.underway.remove(key).operation;
                self.report(operation.entry(), step.map(drop));
            }
        }
    }

    pub(super) fn retry_notices(&mut self) {
        for key in std::mem::take(&mut self.state.accesses.refused) {
            self.advance_access(key, Ok(Started::Done));
        }
    }

    /// Reports the peers' writes that came with data. A notice's tag is its write's length.
    pub(super) fn report_remote_writes(&mut self) {
        let flags = FI_RMA | FI_REMOTE_WRITE | FI_COMPLETION;
        while let Some(Ok(notice)) = self.core.claim(Context::NOTICE.pattern(Pattern::ANY)) {
            let entry = Operation { context: 0, flags }.entry_for(notice.status());
            self.push_entry(Entry { len: entry.tag as usize, tag: 0, ..entry }, None);
            self.core.discard(notice);
        }
    }
}
