//! Attachments: a peer's key as an origin holds it, from the owner's consent to the detach.

use std::ops::Range;
use std::sync::Arc;

use byway_btl::{Btl, Convertor, SharedMemory};

use super::{Action, Origin, Task, UNASKED};
use crate::channel::{Base, Rails};
use crate::op::{Awaits, Loan};
use crate::rma::memory::View;
use crate::rma::{Memory, Owner};
use crate::types::{Error, KeyId, OpId, Peer, RailIndex, Result, Rights, Violation, WindowBytes};
use crate::wire::key::{self, Head, NO_CONTROL, NO_RAIL};
use crate::wire::{Body, Scope, segments};

/// Names an attachment until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttachmentId(u32);

impl AttachmentId {
    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// What keeps a [`View`] valid.
#[expect(dead_code, reason = "it is only dropped")]
enum Mapping {
    Peers(SharedMemory),
    Own(Arc<Memory>),
}

pub(super) struct Attachment {
    /// The key's range, while this process can address it and may start operations on it.
    pub view: Option<View>,
    /// The same, for as long as the operations that have started may go on.
    mapping: Option<(View, Mapping)>,
    /// A get and a put that are shorter than these may be copied at once. One that the key does not
    /// allow has 0, so the fast path makes one comparison for both.
    pub copy_limits: [usize; 2],
    /// The bytes that have been done at once through the mapping, and that no channel has counted yet.
    pub uncounted: WindowBytes,
    pub scope: Scope,
    pub owner: Peer,
    pub key: KeyId,
    /// The owner is to choose the key, by an offset that it covers.
    is_sought: bool,
    /// The owner's rail whose NIC does the atomics.
    pub nic: Option<RailIndex>,
    control: usize,
    pub is_on_gpu: bool,
    pub segments: Vec<u8>,
    /// The owner has yet to answer.
    pub is_attaching: bool,
    /// Why no more operations may start.
    pub ended: Option<Error>,
    /// The owner counts this attachment, and waits to be told when it is over.
    is_counted: bool,
    /// The operations that use it.
    pub users: usize,
    /// The caller has no more use for its id.
    is_released: bool,
}

impl Attachment {
    pub fn mapped(&self) -> Option<View> {
        self.mapping.as_ref().map(|&(view, _)| view)
    }

    /// The same, unless the CPU cannot copy the action's own buffer.
    pub fn mapped_for(&self, action: Action) -> Option<View> {
        self.mapped().filter(|_| !action.local().is_on_gpu())
    }

    pub fn limit_copies(&mut self, longest: usize) {
        let limit =
            |right| if self.scope.rights.contains(right) { longest.saturating_add(1) } else { 0 };
        self.copy_limits = [Rights::READ, Rights::WRITE].map(limit);
    }

    fn count_mapped(&mut self, base: &mut Base) {
        base.channels.count_accesses(self.owner, std::mem::take(&mut self.uncounted), true);
    }

    fn end(&mut self, why: Error) {
        self.view = None;
        self.ended.get_or_insert(why);
    }
}

impl Origin {
    #[inline(always)]
    pub(super) fn attachment(&mut self, id: AttachmentId) -> &mut Attachment {
        &mut self.attachments[id.index()]
    }

    fn attachments_of(
        &mut self,
        peer: Peer,
    ) -> impl Iterator<Item = (AttachmentId, &mut Attachment)> {
        let theirs = self.attachments.iter_mut().filter(move |(_, it)| it.owner == peer);
        theirs.map(|(index, it)| (AttachmentId(index as u32), it))
    }

    /// Starts to attach by a packed key.
    pub fn attach(&mut self, base: &mut Base, packed: &[u8]) -> Result<(AttachmentId, OpId)> {
        let (head, segments) = key::parse(packed)?;
        let owner = base.channels.find(head.owner);
        let owner = owner.ok_or(Error::BadKey("its owner is not a peer of this endpoint"))?;
        let started = self.attach_by_id(base, (owner, head.id), &key::digest(packed))?;
        self.attachment(started.0).segments = segments.into();
        Ok(started)
    }

    /// Asks the owner for a key. It checks the `digest` of the key's bytes, unless that is empty.
    pub fn attach_by_id(
        &mut self,
        base: &mut Base,
        (owner, key): (Peer, KeyId),
        digest: &[u8],
    ) -> Result<(AttachmentId, OpId)> {
        let (attachment, op) = self.start_attaching(base, (owner, key), false)?;
        base.post_copy(owner, Body::Attach { op, key }, digest);
        Ok((attachment, op))
    }

    /// Asks the owner of an attached window for whichever of its keys covers an offset.
    pub fn attach_covering(
        &mut self,
        base: &mut Base,
        (known, offset): (AttachmentId, usize),
    ) -> Result<(AttachmentId, OpId)> {
        self.check_attached(known)?;
        let &mut Attachment { owner, key, .. } = self.attachment(known);
        let (attachment, op) = self.start_attaching(base, (owner, key), true)?;
        base.channels.post(owner, Body::AttachCovering { op, key, offset });
        Ok((attachment, op))
    }

    fn start_attaching(
        &mut self,
        base: &mut Base,
        (owner, key): (Peer, KeyId),
        is_sought: bool,
    ) -> Result<(AttachmentId, OpId)> {
        base.channels.admit(owner)?;
        let attachment = AttachmentId(self.attachments.insert(Attachment {
            view: None,
            mapping: None,
            copy_limits: [0; 2],
            uncounted: WindowBytes::default(),
            scope: Scope { start: 0, len: 0, rights: Rights::empty() },
            owner,
            key,
            is_sought,
            nic: None,
            control: NO_CONTROL,
            is_on_gpu: false,
            segments: Vec::new(),
            is_attaching: true,
            ended: None,
            is_counted: false,
            users: 1,
            is_released: false,
        }) as u32);
        let op = base.start(
            (owner, Convertor::EMPTY, Loan::Recallable),
            self.add_task(Task::Attach(attachment)),
        );
        base.ops[op].expect(Awaits::Reply);
        Ok((attachment, op))
    }

    /// Takes the owner's answer, which is the packed key unless it refuses.
    pub fn hear_attached(
        &mut self,
        base: &mut Base,
        peer: Peer,
        op: OpId,
        packed: &[u8],
    ) -> Result<(), Violation> {
        let task = base.ops.named_by(peer, op)?.index_in(crate::op::Layer::Origin);
        let Some(&Task::Attach(id)) = task.map(|index| &self.tasks[index]) else {
            return Err(UNASKED);
        };
        base.ops.hear_reply(peer, op)?;
        let attachment = self.attachment(id);
        if !packed.is_empty() {
            // The atomics of a NIC take each element to lie within one word of the key's range.
            let is_aligned = |it: &Head| {
                it.nic == NO_RAIL
                    || !it.rights.contains(Rights::ATOMIC)
                    || it.start.is_multiple_of(8)
            };
            let parts = key::parse(packed).ok().filter(|(head, _)| {
                (attachment.is_sought || head.id == attachment.key) && is_aligned(head)
            });
            let (Head { id, start, len, rights, nic, control, is_on_gpu, .. }, segments) =
                parts.ok_or(Violation("a key that was not asked for"))?;
            (attachment.scope, attachment.control) = (Scope { start, len, rights }, control);
            (attachment.nic, attachment.is_counted) =
                ((nic != NO_RAIL).then_some(RailIndex(nic)), true);
            (attachment.key, attachment.is_on_gpu) = (id, is_on_gpu != 0);
            if attachment.segments.is_empty() {
                attachment.segments = segments.into();
            }
        }
        Ok(())
    }

    /// Maps the window if the owner has agreed, and it is our own or a lane can.
    pub(super) fn finish_attaching<B: Btl>(
        &mut self,
        base: &mut Base,
        (rails, own): (&mut Rails<B>, &Owner),
        op: OpId,
        id: AttachmentId,
    ) {
        let (longest, attachment) = (self.longest_step, self.attachment(id));
        attachment.limit_copies(longest);
        let (peer, Scope { start, len, .. }, control) =
            (attachment.owner, attachment.scope, attachment.control);
        let is_own =
            base.channels.incarnation_of(peer) == Ok(base.channels.address().incarnation());
        attachment.is_attaching = false;
        if !attachment.is_counted {
            let refusal =
                Error::BadKey("its owner has revoked it or never made it, or it is damaged");
            attachment.end(refusal.clone());
            base.ops[op].fail(refusal);
        } else if is_own {
            let memory = own.memory_of(attachment.key).filter(|it| it.gpu().is_none());
            attachment.mapping = memory.map(|it| (it.view_from(start), Mapping::Own(it.clone())));
        } else if let Some(channel) =
            base.channels.get(peer).filter(|it| !it.is_closing() && control != NO_CONTROL)
        {
            // A goodbye promises the owner that nothing of its is mapped here.
            for lane in channel.lanes().iter().filter(|lane| lane.is_active()) {
                let btl = &mut rails[lane.rail()].btl;
                let can_map = btl.attributes().rdma.is_some_and(|rdma| rdma.map);
                let segment =
                    segments::find(&attachment.segments, lane.remote_rail()).filter(|_| can_map);
                match segment.map(|it| btl.map(lane.link(), it.segment)) {
                    Some(Ok(file)) => {
                        attachment.mapping = View::of_file(&file, (start, len), control)
                            .map(|view| (view, Mapping::Peers(file)));
                    }
                    Some(Err(error)) => {
                        tracing::info!(peer = %channel.who(), %error, "a window cannot be mapped")
                    }
                    None => {}
                }
            }
        }
        attachment.view = attachment.mapped().filter(|_| attachment.ended.is_none());
        self.wake_line(&mut base.ops, peer);
    }

    /// Ends every attachment by a key that its owner is revoking.
    pub fn hear_revocation(&mut self, base: &mut Base, owner: Peer, key: KeyId) {
        let by_it = self.attachments_of(owner).filter(|(_, it)| it.key == key && it.is_counted);
        for id in Vec::from_iter(by_it.map(|(id, _)| id)) {
            self.attachment(id).end(Error::Revoked(owner));
            self.detach_if_idle(base, id);
        }
    }

    pub(super) fn end_attachments_of(&mut self, peer: Peer, why: &Error) {
        for (_, attachment) in self.attachments_of(peer) {
            (attachment.is_counted, attachment.mapping) = (false, None);
            attachment.end(why.clone());
        }
    }

    /// Ends our direct access to a peer's windows, which a goodbye promises. Our own goodbye waits for
    /// the operations that have started, so only the peer's ends theirs `at_once`.
    pub fn unmap_windows_of(&mut self, base: &mut Base, peer: Peer, at_once: bool) {
        for (_, attachment) in self.attachments_of(peer) {
            attachment.count_mapped(base);
            attachment.view = None;
            attachment.mapping.take_if(|_| at_once);
        }
    }

    /// Has the channel to one peer, or each channel, count what has been done at once through mappings.
    pub fn count_mapped(&mut self, base: &mut Base, peer: Option<Peer>) {
        let all = self.attachments.iter_mut().map(|(_, it)| it);
        all.filter(|it| peer.is_none_or(|peer| it.owner == peer))
            .for_each(|it| it.count_mapped(base));
    }

    /// Notes that an operation is done with an attachment.
    pub(super) fn leave_attachment(&mut self, base: &mut Base, id: AttachmentId) {
        self.attachment(id).users -= 1;
        self.detach_if_idle(base, id);
    }

    /// Once an ended attachment has no users, tells the owner, after a flush of its puts.
    fn detach_if_idle(&mut self, base: &mut Base, id: AttachmentId) {
        let attachment = self.attachment(id);
        if attachment.ended.is_none() || attachment.users > 0 {
            return;
        }
        attachment.mapping = None;
        attachment.count_mapped(base);
        let (owner, key, is_released) = (attachment.owner, attachment.key, attachment.is_released);
        if std::mem::take(&mut attachment.is_counted) {
            base.channels.report(owner);
            let is_on_gpu = attachment.is_on_gpu;
            let segments = if is_on_gpu { attachment.segments.clone() } else { Vec::new() };
            let flush = self.start_flush(base, owner, Some((Body::Detach { key }, segments)), None);
            base.ops.forget(flush);
        }
        if is_released {
            self.attachments.remove(id.index());
        }
    }

    /// Says why an attachment has ended, if it has.
    pub fn check_attached(&mut self, id: AttachmentId) -> Result<()> {
        self.attachment(id).ended.clone().map_or(Ok(()), Err)
    }

    /// An attachment's owner, and its length once the owner has answered.
    pub fn describe(&mut self, id: AttachmentId) -> (Peer, usize) {
        let attachment = self.attachment(id);
        (attachment.owner, attachment.scope.len)
    }

    /// The part of its window that an attachment's key covers, once the owner has answered.
    pub fn range_of(&mut self, id: AttachmentId) -> Range<usize> {
        let Scope { start, len, .. } = self.attachment(id).scope;
        start..start.saturating_add(len)
    }

    /// Gives up an attachment. The operations on it that have been checked run on.
    pub fn release(&mut self, base: &mut Base, id: AttachmentId) {
        let attachment = self.attachment(id);
        attachment.is_released = true;
        attachment.end(Error::Cancelled);
        self.detach_if_idle(base, id);
    }
}
