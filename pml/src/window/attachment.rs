//! Attachments: a peer's key as an origin holds it, from the owner's consent to the detach.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use byway_btl::{Btl, Convertor, SharedMemory};

use super::control::{Control, Process};
use super::key::{self, Head, NO_RAIL};
use super::memory::View;
use super::site::Scope;
use super::{Afterwards, KeyId, Memory, Rights};
use crate::bml::{RailIndex, Standing, find_segment};
use crate::connection::{Connection, Farewell};
use crate::engine::{Engine, State};
use crate::error::Violation;
use crate::header::Body;
use crate::request::{Awaits, Sequel};
use crate::{Error, Peer, RequestId, Result};

pub const NOT_THROUGH_NIC: Error = Error::Misuse(
    "the window's atomics are its NIC's, and this endpoint has no link through that NIC",
);

/// Names an attachment until it is [released](Engine::release_attachment).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttachmentId(pub(super) u32);

/// What keeps a [`View`] valid.
#[expect(dead_code, reason = "it is only dropped")]
enum Mapping {
    Peers(SharedMemory),
    Own(Arc<Memory>),
}

pub struct Attachment {
    /// The key's range, while this process can address it and may use it.
    pub(super) view: Option<View>,
    mapping: Option<Mapping>,
    pub(super) scope: Scope,
    pub(super) owner: Peer,
    pub(super) key: KeyId,
    /// The owner's rail whose NIC does the atomics.
    pub(super) nic: Option<RailIndex>,
    control: usize,
    pub(super) segments: Vec<u8>,
    /// Why no more operations may start.
    pub(super) ended: Option<Error>,
    /// The owner counts this attachment, and waits to be told when it is over.
    is_counted: bool,
    /// The requests that use it.
    pub(super) users: usize,
    /// The caller has no more use for its id.
    is_released: bool,
}

impl Attachment {
    fn new(head: Head, owner: Peer, segments: &[u8]) -> Self {
        Self {
            view: None,
            mapping: None,
            scope: Scope { start: head.start, len: head.len, rights: head.rights },
            owner,
            key: head.id,
            nic: (head.nic != NO_RAIL).then_some(RailIndex(head.nic)),
            control: head.control,
            segments: segments.into(),
            ended: None,
            is_counted: false,
            users: 1,
            is_released: false,
        }
    }

    fn end(&mut self, why: Error) {
        (self.view, self.mapping) = (None, None);
        self.ended.get_or_insert(why);
    }

    /// Uses a mapping of the window's file, if that holds what the key says and we can take its lock.
    fn adopt(&mut self, file: SharedMemory) {
        let (Scope { start, len, .. }, control) = (self.scope, self.control);
        let is_within = |end: Option<usize>, limit| end.is_some_and(|end| end <= limit);
        if is_within(start.checked_add(len), control)
            && is_within(control.checked_add(size_of::<Control>()), file.as_ptr().len())
            && control.is_multiple_of(align_of::<Control>())
            && let (process, namespace @ 1..) = Process::this()
        {
            let base = file.as_ptr().cast::<u8>();
            let control = base.wrapping_add(control).cast::<Control>();
            // SAFETY: the control block is aligned and mapped, and holds only atomics.
            if unsafe { (*control).namespace.load(Ordering::Acquire) } == namespace {
                self.view = Some(View { base: base.wrapping_add(start), control, process });
                self.mapping = Some(Mapping::Peers(file));
            }
        }
    }
}

impl State {
    #[inline(always)]
    pub(super) fn attachment(&mut self, id: AttachmentId) -> &mut Attachment {
        &mut self.attachments[id.0 as usize]
    }

    /// Takes the owner's answer to an `Attach`.
    pub fn attached(
        &mut self,
        connection: &Connection,
        id: RequestId,
        is_granted: bool,
    ) -> Result<(), Violation> {
        let request = self.requests.named_by(connection.peer, id)?;
        let (Sequel::Attach(attachment), Awaits::Word) = (request.extras.sequel, request.awaits)
        else {
            return Err(Violation("an answer to no question"));
        };
        self.attachment(attachment).is_counted = is_granted;
        let refusal = Error::BadKey("its owner has revoked it or never made it, or it is damaged");
        self.hear_word(connection, id, (!is_granted).then_some(refusal))
    }

    /// Takes the owner's answer to a `Find`.
    pub fn found(
        &mut self,
        connection: &Connection,
        id: RequestId,
        key: &[u8],
    ) -> Result<(), Violation> {
        let request = self.requests.named_by(connection.peer, id)?;
        if let (Sequel::Attach(attachment), Awaits::Word, false) =
            (request.extras.sequel, request.awaits, key.is_empty())
        {
            let it = self.attachment(attachment);
            let parts = key::parse(key).ok().filter(|(head, _)| head.id == it.key);
            let (head, segments) = parts.ok_or(Violation("a key that was not asked for"))?;
            let Attachment { scope, nic, control, segments, .. } =
                Attachment::new(head, it.owner, segments);
            (it.scope, it.nic, it.control, it.segments) = (scope, nic, control, segments);
        }
        self.attached(connection, id, !key.is_empty())
    }

    /// Ends every attachment by a key that its owner is revoking.
    pub fn revoked(&mut self, connection: &mut Connection, key: KeyId) {
        let owner = connection.peer;
        let of_it = self.attachments.iter().filter(|(_, it)| (it.owner, it.key) == (owner, key));
        for id in of_it.map(|(index, _)| AttachmentId(index as u32)).collect::<Vec<_>>() {
            self.attachment(id).end(Error::Revoked(owner));
            self.detach_if_idle(id, Some(connection));
        }
    }

    /// Ends everything to do with windows between us and a disconnected peer.
    pub fn forget_windows_of(&mut self, peer: Peer, why: &Error) {
        self.evict_everywhere(peer);
        for (_, attachment) in self.attachments.iter_mut().filter(|(_, it)| it.owner == peer) {
            attachment.is_counted = false;
            attachment.end(why.clone());
        }
    }

    /// Ends our direct access to a peer's windows, which a goodbye promises.
    pub fn unmap_windows_of(&mut self, peer: Peer) {
        let of_it = self.attachments.iter_mut().filter(|(_, it)| it.owner == peer);
        of_it.for_each(|(_, attachment)| (attachment.view, attachment.mapping) = (None, None));
    }

    /// Notes that a request is done with an attachment.
    pub fn leave_attachment(&mut self, id: AttachmentId) {
        self.attachment(id).users -= 1;
        self.tidy_attachment(id);
    }

    fn tidy_attachment(&mut self, id: AttachmentId) {
        let &mut Attachment { owner, is_counted, .. } = self.attachment(id);
        let mut connection = is_counted.then(|| self.peers.take(owner.index())).flatten();
        self.detach_if_idle(id, connection.as_deref_mut());
        connection.map(|connection| self.peers.put(connection));
    }

    /// Once an ended attachment has no users, tells the owner, after a flush of its puts.
    fn detach_if_idle(&mut self, id: AttachmentId, connection: Option<&mut Connection>) {
        let attachment = self.attachment(id);
        if attachment.ended.is_none() || attachment.users > 0 {
            return;
        }
        let (key, is_released) = (attachment.key, attachment.is_released);
        if let Some(connection) = connection.filter(|_| std::mem::take(&mut attachment.is_counted))
        {
            let flush = self.start_flush(connection, Afterwards::Detach(key));
            self.requests.orphan(flush, Box::new(()));
        }
        if is_released {
            self.attachments.remove(id.0 as usize);
        }
    }
}

impl<B: Btl> Engine<B> {
    /// Does `work` on a peer's connection, which [`admit`](Self::admit) makes sure of.
    pub(super) fn operate<T>(
        &mut self,
        peer: Peer,
        work: impl FnOnce(&mut State, &mut Connection) -> T,
    ) -> Result<T> {
        self.admit(peer)?;
        let mut connection = self.state.peers.take(peer.index()).ok_or(Error::UnknownPeer(peer))?;
        let result = work(&mut self.state, &mut connection);
        self.state.peers.put(connection);
        self.do_chores();
        Ok(result)
    }

    /// Starts to attach by a packed key. The attachment may be used once the request has succeeded,
    /// and must be released in any case.
    pub fn attach(&mut self, key: &[u8]) -> Result<(AttachmentId, RequestId)> {
        let ((head, segments), own) = (key::parse(key)?, self.address());
        let owner = self.state.peers.find(head.owner);
        let owner =
            owner.or_else(|| (head.owner == own.incarnation()).then(|| self.add_peer(&own)));
        let owner = owner.ok_or(Error::BadKey("its owner is not a peer of this endpoint"))?;
        let ask = |request| Body::Attach { request, key: head.id, digest: key::digest(key) };
        self.start_attaching(Attachment::new(head, owner, segments), ask)
    }

    /// As [`attach`](Self::attach), but asks the owner for the key that has this id.
    pub fn attach_by_id(&mut self, owner: Peer, key: KeyId) -> Result<(AttachmentId, RequestId)> {
        let blank =
            Head::new(self.state.peers.known(owner)?.incarnation, key, 0, 0, Rights::empty());
        self.start_attaching(Attachment::new(blank, owner, &[]), |request| Body::Find {
            request,
            key,
        })
    }

    fn start_attaching(
        &mut self,
        attachment: Attachment,
        ask: impl FnOnce(RequestId) -> Body,
    ) -> Result<(AttachmentId, RequestId)> {
        self.operate(attachment.owner, |state, connection| {
            let attachment = AttachmentId(state.attachments.insert(attachment) as u32);
            let sequel = Sequel::Attach(attachment);
            let (id, request) =
                state.requests.start_operation(connection, Convertor::EMPTY, sequel);
            request.awaits = Awaits::Word;
            connection.reply(ask(id), &mut state.agenda);
            (attachment, id)
        })
    }

    /// Maps the window if the owner has agreed, and it is our own or a lane can.
    pub(crate) fn finish_attaching(&mut self, id: AttachmentId) {
        let own = self.state.peers.find(self.address().incarnation());
        let attachment = &mut self.state.attachments[id.0 as usize];
        if !attachment.is_counted || attachment.ended.is_some() {
            attachment.end(Error::BadKey("it was refused"));
        } else if own == Some(attachment.owner) {
            if let Some(opening) = self.state.windows.get(attachment.key) {
                let view = opening.memory.view;
                attachment.view =
                    Some(View { base: view.base.wrapping_add(opening.scope.start), ..view });
                attachment.mapping = Some(Mapping::Own(opening.memory.clone()));
            }
        } else if attachment.control != key::NO_CONTROL {
            // A goodbye promises the owner that nothing of its is mapped here.
            let connection = self.state.peers.connection(attachment.owner);
            let connection = connection.filter(|it| it.farewell == Farewell::None);
            for lane in connection.iter().flat_map(|connection| &connection.lanes) {
                let btl = &mut self.rails[lane.rail].btl;
                let can_map = btl.attributes().rdma.is_some_and(|rdma| rdma.map);
                let start = find_segment(&attachment.segments, lane.remote_rail)
                    .filter(|_| can_map && lane.standing == Standing::Active);
                match start.map(|start| btl.map(lane.link, start.segment)) {
                    Some(Ok(file)) => attachment.adopt(file),
                    Some(Err(error)) => tracing::info!(%error, "a window cannot be mapped"),
                    None => {}
                }
            }
        }
        self.state.leave_attachment(id);
    }

    /// Refuses the atomics of a window whose NIC none of the lanes to its owner goes through.
    pub(super) fn check_link_through_nic(&mut self, id: AttachmentId) -> Result<()> {
        let &mut Attachment { owner, nic, .. } = self.state.attachment(id);
        let mut lanes = self.state.peers.connection(owner).into_iter().flat_map(|it| &it.lanes);
        lanes
            .any(|lane| lane.standing != Standing::Standby && Some(lane.remote_rail) == nic)
            .then_some(())
            .ok_or(NOT_THROUGH_NIC)
    }

    /// An attachment's owner and length, and whether its atomics are a NIC's.
    pub fn describe_attachment(&self, id: AttachmentId) -> (Peer, usize, bool) {
        let attachment = &self.state.attachments[id.0 as usize];
        (attachment.owner, attachment.scope.len, attachment.nic.is_some())
    }

    /// Gives up an attachment. Its operations run on.
    pub fn release_attachment(&mut self, id: AttachmentId) {
        let attachment = self.state.attachment(id);
        attachment.is_released = true;
        attachment.end(Error::Cancelled);
        self.state.tidy_attachment(id);
        self.do_chores();
    }
}
