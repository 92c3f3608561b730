//! Keys at their owner: making them, counting who has attached, and revoking them.
//!
//! Each key has registrations of its own, so a device enforces its range and its rights too.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use byway_btl::{Access, Btl, Region};
use foldhash::{HashMap, HashSet};
use zerocopy::IntoBytes;

use super::claims::Claims;
use super::key::{self, Head};
use super::site::Scope;
use super::{Atomics, KeyId, Memory, Rights};
use crate::bml::Grant;
use crate::dispatch::{Blocked, Dispatch};
use crate::engine::{Engine, Incident, State};
use crate::error::Violation;
use crate::header::Body;
use crate::{Context, Error, Peer, RequestId, Result};

/// A key that has not ended.
pub(super) struct Opening {
    pub memory: Arc<Memory>,
    pub scope: Scope,
    head: Head,
    grant: Grant,
    digest: [u8; 16],
    /// The attachments that each peer has.
    visitors: HashMap<Peer, usize>,
    /// The gets being served, and the postponed accumulates.
    pub readers: usize,
    pub is_revoked: bool,
}

impl Opening {
    fn is_idle(&self) -> bool {
        self.is_revoked && self.visitors.is_empty() && self.readers == 0
    }
}

/// What the keys to one window have in common.
#[derive(Default)]
pub(super) struct Window {
    keys: HashSet<KeyId>,
    pub claims: Claims,
}

/// Every key that has not ended.
#[derive(Default)]
pub struct Windows {
    keys: HashMap<KeyId, Opening>,
    /// By the address of their [`Memory`].
    windows: HashMap<usize, Window>,
}

fn address_of(memory: &Memory) -> usize {
    std::ptr::from_ref(memory).addr()
}

impl Windows {
    /// Lets a peer attach to a key that is not revoked. If it has the key's bytes they must be right.
    pub fn admit(&mut self, peer: Peer, id: KeyId, digest: Option<[u8; 16]>) -> bool {
        let is_right = |it: &&mut Opening| digest.is_none_or(|digest| it.digest == digest);
        let opening = self.keys.get_mut(&id).filter(|it| !it.is_revoked).filter(is_right);
        opening.map(|opening| *opening.visitors.entry(peer).or_default() += 1).is_some()
    }

    /// A key that a peer names, and must have attached.
    pub(super) fn visited(&mut self, peer: Peer, id: KeyId) -> Result<&mut Opening, Violation> {
        let opening = self.keys.get_mut(&id).filter(|it| it.visitors.contains_key(&peer));
        opening.ok_or(Violation("an access to a window that it has not attached"))
    }

    pub(super) fn get(&self, id: KeyId) -> Option<&Opening> {
        self.keys.get(&id)
    }

    pub(super) fn window_of(&mut self, id: KeyId) -> Option<&mut Window> {
        self.windows.get_mut(&address_of(&self.keys.get(&id)?.memory))
    }

    /// Ends a served get or a postponed accumulate, and says whether its key can now end.
    pub fn leave(&mut self, id: KeyId) -> bool {
        self.keys.get_mut(&id).is_some_and(|opening| {
            opening.readers -= 1;
            opening.is_idle()
        })
    }

    fn visited_by(&self, peer: Peer) -> impl Iterator<Item = (KeyId, &Opening)> {
        self.keys
            .iter()
            .filter(move |(_, it)| it.visitors.contains_key(&peer))
            .map(|(&id, it)| (id, it))
    }

    /// Notes that a peer which may have mapped what it attached is being cut off. Nothing can take
    /// a mapping from another process, and it may go on writing until it notices.
    pub fn distrust(&self, peer: Peer) {
        let mappable = self.visited_by(peer).filter(|(_, it)| it.memory.file().is_some());
        mappable.for_each(|(_, it)| it.memory.has_stray_mapping.store(true, Ordering::Relaxed));
    }

    fn keys_to(&self, memory: &Memory) -> impl Iterator<Item = KeyId> {
        self.windows.get(&address_of(memory)).into_iter().flat_map(|it| it.keys.iter().copied())
    }
}

impl State {
    /// Notes that a peer has ended one of its attachments.
    pub fn detached(&mut self, peer: Peer, id: KeyId) -> Result<(), Violation> {
        let attachments = self.windows.visited(peer, id)?.visitors.entry(peer).or_default();
        *attachments -= 1;
        if *attachments == 0 {
            self.evict(peer, id);
        }
        Ok(())
    }

    /// Forgets a disconnected peer's attachments.
    pub(super) fn evict_everywhere(&mut self, peer: Peer) {
        let visited: Vec<_> = self.windows.visited_by(peer).map(|(id, _)| id).collect();
        visited.into_iter().for_each(|id| self.evict(peer, id));
    }

    fn evict(&mut self, peer: Peer, id: KeyId) {
        self.drop_claims(id, |claim| claim.peer == peer);
        if let Some(opening) = self.windows.keys.get_mut(&id) {
            opening.visitors.remove(&peer);
            self.incidents.extend(opening.is_idle().then_some(Incident::KeyIdle(id)));
        }
    }
}

impl<B: Btl> Dispatch<'_, B> {
    /// Answers a `Find`. The key has only the segments that the peer can use, so it fits a fragment.
    pub fn send_found(&mut self, request: RequestId, id: Option<KeyId>) -> Result<(), Blocked> {
        let mut key = Vec::new();
        if let Some(opening) = id.and_then(|id| self.state.windows.get(id)) {
            key.extend(opening.head.as_bytes());
            let is_linked = |rail| self.connection.lanes.iter().any(|lane| lane.rail == rail);
            opening.grant.write_segments_on(self.rails, is_linked, &mut key);
        }
        self.send_with(Body::Found { request }, Context::USER, &key)
    }
}

impl<B: Btl> Engine<B> {
    /// Opens a range of a window to whoever gets the packed key, or its random id.
    pub fn open_key(
        &mut self,
        memory: &Arc<Memory>,
        range: Range<usize>,
        rights: Rights,
    ) -> Result<(KeyId, Vec<u8>)> {
        let id = getrandom::u64().map_err(|error| Error::System(error.to_string().into()))?;
        self.open_key_as(KeyId(id), memory, range, rights).map(|key| (KeyId(id), key))
    }

    /// As [`open_key`](Self::open_key), under an id that no key has now.
    pub fn open_key_as(
        &mut self,
        id: KeyId,
        memory: &Arc<Memory>,
        range: Range<usize>,
        rights: Rights,
    ) -> Result<Vec<u8>> {
        // A window can outlive its endpoint, and then nothing could revoke the key.
        if self.is_closing {
            return Err(Error::Closed);
        }
        if self.has_key(id) {
            return Err(Error::BadKey("another key has that id"));
        }
        let (start, len) = (range.start, range.len());
        // A NIC works on whole words, even for shorter elements.
        let by_nic = memory.atomics == Atomics::Nic && rights.contains(Rights::ATOMIC);
        memory.scope().check(start.into(), len, Rights::READ, if by_nic { 8 } else { 1 })?;

        let mut head = Head::new(self.address().incarnation(), id, start, len, rights);
        head.control = memory.file().map_or(head.control, |(_, control)| control);
        head.nic = self.atomic_rail(memory)?.unwrap_or(head.nic);
        let access = Access {
            local_write: rights != Rights::READ,
            remote_read: rights.contains(Rights::READ),
            remote_write: rights.contains(Rights::WRITE),
            remote_atomic: by_nic,
        };
        let bytes = std::ptr::slice_from_raw_parts_mut(memory.view.base.wrapping_add(start), len);
        let region = Region::new(bytes, memory.file().map(|(file, _)| (file, start)), access);
        // SAFETY: the key keeps the memory until its grant is revoked.
        let grant = unsafe { Grant::everywhere(&mut self.rails, region)? };
        let mut key = head.as_bytes().to_vec();
        grant.write_segments(&self.rails, &mut key);

        let Windows { keys, windows } = &mut self.state.windows;
        windows.entry(address_of(memory)).or_default().keys.insert(head.id);
        let opening = Opening {
            memory: memory.clone(),
            scope: Scope { start, len, rights },
            head,
            grant,
            digest: key::digest(&key),
            visitors: HashMap::default(),
            readers: 0,
            is_revoked: false,
        };
        keys.insert(head.id, opening);
        Ok(key)
    }

    /// The rail that does a window's atomics, if it leaves them to a NIC.
    pub fn atomic_rail(&self, memory: &Memory) -> Result<Option<u8>> {
        if memory.atomics != Atomics::Nic {
            return Ok(None);
        }
        if !memory.view.base.addr().is_multiple_of(8) {
            return Err(Error::Misaligned { element: 8 });
        }
        let mut rails = self.rails.btls();
        let found = rails.find(|(_, btl)| btl.attributes().rdma.is_some_and(|rdma| rdma.atomics));
        found
            .map(|(rail, _)| Some(rail.0))
            .ok_or(Error::Misuse("this endpoint has no NIC with atomics"))
    }

    /// Asks every peer to detach from a key, which ends when they have.
    pub fn revoke_key(&mut self, id: KeyId, packed: &[u8]) -> Result<()> {
        if key::parse(packed)?.0.owner != self.address().incarnation() {
            return Err(Error::Misuse("the key is another endpoint's"));
        }
        self.revoke(id);
        Ok(())
    }

    /// As [`revoke_key`](Self::revoke_key), for a key that is known to be this engine's.
    pub fn revoke(&mut self, id: KeyId) {
        let State { windows, peers, agenda, .. } = &mut self.state;
        let Some(opening) = windows.keys.get_mut(&id).filter(|it| !it.is_revoked) else { return };
        opening.is_revoked = true;
        for &visitor in opening.visitors.keys() {
            if let Some(connection) = peers.connection(visitor) {
                connection.reply(Body::Revoke { key: id }, agenda);
            }
        }
        // A peer cannot detach while it waits for a lock.
        self.state.drop_claims(id, |claim| !claim.is_granted);
        self.end_key_if_idle(id);
        self.do_chores();
    }

    /// Revokes every key to a window.
    pub fn revoke_keys_to(&mut self, memory: &Memory) {
        let keys: Vec<_> = self.state.windows.keys_to(memory).collect();
        keys.into_iter().for_each(|id| self.revoke(id));
    }

    /// Revokes every key to any window.
    pub(crate) fn revoke_all_keys(&mut self) {
        let keys: Vec<_> = self.state.windows.keys.keys().copied().collect();
        keys.into_iter().for_each(|id| self.revoke(id));
    }

    /// Whether a key has yet to end.
    pub fn has_key(&self, id: KeyId) -> bool {
        self.state.windows.keys.contains_key(&id)
    }

    /// The keys to a window that have yet to end.
    pub fn count_keys_to(&self, memory: &Memory) -> usize {
        self.state.windows.windows.get(&address_of(memory)).map_or(0, |window| window.keys.len())
    }

    /// Whether a key that has yet to end covers any of a range of a window.
    pub fn is_exposed(&self, memory: &Memory, range: &Range<usize>) -> bool {
        let windows = &self.state.windows;
        let mut scopes = windows.keys_to(memory).map(|id| windows.keys[&id].scope);
        scopes.any(|it| it.start.max(range.start) < (it.start + it.len).min(range.end))
    }

    pub(crate) fn end_key_if_idle(&mut self, id: KeyId) {
        let Windows { keys, windows } = &mut self.state.windows;
        let is_idle = keys.get(&id).is_some_and(Opening::is_idle);
        let Some(mut opening) = is_idle.then(|| keys.remove(&id)).flatten() else { return };
        opening.grant.revoke(&mut self.rails);
        let address = address_of(&opening.memory);
        if windows.get_mut(&address).is_some_and(|it| it.keys.remove(&id) && it.keys.is_empty()) {
            windows.remove(&address);
        }
        self.state.activity += 1;
    }

    /// Keeps memory registered on every rail, for any operation that falls within it. Local peers
    /// may map the `file` that it is the whole of.
    ///
    /// # Safety
    /// It must be writable, and in no other such range, until it is [unregistered](Self::unregister).
    pub unsafe fn register(&mut self, memory: *mut [u8], file: Option<OwnedFd>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.rails.register(memory, file) }.map_err(Error::from)
    }

    /// Ends what [`register`](Self::register) began.
    ///
    /// # Safety
    /// No pending request may use the memory.
    pub unsafe fn unregister(&mut self, memory: *mut [u8]) {
        self.rails.unregister(memory);
    }
}
