//! Keys at their owner: making them, counting who has attached, and revoking them.
//!
//! Each key has registrations of its own, so a device enforces its range and its rights too. They also serve
//! the local end of a paged transfer. A window that has no key fit for that gets a *private* one, of which
//! nobody is told.

use std::ops::Range;
use std::sync::Arc;

use byway_btl::{Access, Btl, Region};
use foldhash::{HashMap, HashSet};
use zerocopy::IntoBytes;

use super::locks::Claims;
use super::{Owner, Task};
use crate::channel::{Base, Ended, Rails};
use crate::mem::MemoryHandle;
use crate::op::{OpRef, Ops};
use crate::rma::{Atomics, Memory};
use crate::types::{Error, KeyId, OpId, Peer, RailIndex, Result, Rights, Violation};
use crate::wire::key::{self, Head};
use crate::wire::{Body, Scope, segments};

/// A key that has not ended.
pub(super) struct ExportedKey {
    pub memory: Arc<Memory>,
    pub scope: Scope,
    /// The key ends when nothing holds this operation.
    pub life: OpId,
    /// It holds that until it is revoked.
    pub in_force: Option<OpRef>,
    is_private: bool,
    packed: Vec<u8>,
    handle: MemoryHandle,
    /// How many attachments each peer has.
    origins: HashMap<Peer, (usize, OpRef)>,
    /// The operations that wait for it to end.
    revocations: Vec<OpRef>,
}

/// What the keys to one window have in common.
#[derive(Default)]
pub(super) struct Window {
    keys: HashSet<KeyId>,
    pub claims: Claims,
}

fn address_of(memory: &Memory) -> usize {
    std::ptr::from_ref(memory).addr()
}

impl Owner {
    /// The rail that does a window's atomics, if it leaves them to a NIC.
    pub fn atomic_rail<B: Btl>(rails: &Rails<B>, memory: &Memory) -> Result<Option<RailIndex>> {
        if memory.atomics() != Atomics::Nic {
            return Ok(None);
        }
        if !memory.bytes().addr().is_multiple_of(8) {
            return Err(Error::Misaligned { element: 8 });
        }
        let found =
            rails.btls().find(|(_, btl)| btl.attributes().rdma.is_some_and(|rdma| rdma.atomics));
        found
            .map(|(rail, _)| Some(rail))
            .ok_or(Error::Misuse("this endpoint has no NIC with atomics"))
    }

    /// Opens a range of a window to whoever gets the packed key, or its id.
    pub fn open_key<B: Btl>(
        &mut self,
        (base, rails): (&mut Base, &mut Rails<B>),
        (id, memory): (KeyId, &Arc<Memory>),
        (range, rights): (Range<usize>, Rights),
        is_private: bool,
    ) -> Result<Vec<u8>> {
        if self.has_key(id) {
            return Err(Error::BadKey("another key has that id"));
        }
        let (start, len) = (range.start, range.len());
        // A NIC works on whole words, even for shorter elements.
        let by_nic = memory.atomics() == Atomics::Nic && rights.contains(Rights::ATOMIC);
        memory.scope().check(start.into(), len, Rights::READ, if by_nic { 8 } else { 1 })?;
        let mut head = Head::new(base.channels.address().incarnation(), id, start, len, rights);
        head.control = memory.file().map_or(head.control, |(_, control)| control);
        head.nic = Self::atomic_rail(rails, memory)?.map_or(head.nic, |rail| rail.0);
        let access = Access {
            local_write: rights != Rights::READ,
            remote_read: rights.contains(Rights::READ),
            remote_write: rights.contains(Rights::WRITE),
            remote_atomic: by_nic,
        };
        let bytes = std::ptr::slice_from_raw_parts_mut(memory.view_from(start).base, len);
        let mut region = Region::new(bytes, memory.file().map(|(file, _)| (file, start)), access);
        (region.gpu, head.is_on_gpu) = (memory.gpu(), memory.gpu().is_some().into());
        // SAFETY: the key keeps the memory until its handle is revoked.
        let handle = match unsafe { base.registry.register_everywhere(rails.btls_mut(), region) } {
            Err(error) if is_private || memory.may_be_unregistered => {
                let what = if is_private { "pages" } else { "puts and gets" };
                let warning = || {
                    format!("{what} go by copying, as their window cannot be registered: {error}")
                };
                byway_process::warn_once(&format!("unregistered {what}"), warning);
                MemoryHandle::default()
            }
            registered => registered?,
        };
        let mut packed = head.as_bytes().to_vec();
        handle.write_segments(rails.btls(), region.gpu.is_some(), &mut packed);
        let life = base.ops.start_local(Some(self.add_task(Task::Key(id))));
        base.ops.forget(life);
        self.windows.entry(address_of(memory)).or_default().keys.insert(id);
        let key = ExportedKey {
            memory: memory.clone(),
            scope: Scope { start, len, rights },
            life,
            in_force: Some(base.ops.hold(life)),
            is_private,
            packed: packed.clone(),
            handle,
            origins: HashMap::default(),
            revocations: Vec::new(),
        };
        self.keys.insert(id, key);
        Ok(packed)
    }

    pub fn random_key_id() -> Result<KeyId> {
        getrandom::u64().map(KeyId).map_err(|error| Error::System(error.to_string().into()))
    }

    /// A key in force that opens a whole window with a `right`, and its life.
    pub fn key_for_transfers<B: Btl>(
        &mut self,
        lower: (&mut Base, &mut Rails<B>),
        memory: &Arc<Memory>,
        right: Rights,
    ) -> Result<(KeyId, OpId)> {
        let len = memory.bytes().len();
        let is_fit = |it: &ExportedKey| {
            it.in_force.is_some() && it.scope.len == len && it.scope.rights.contains(right)
        };
        let found = self.keys_of(memory).find_map(|(id, key)| is_fit(key).then_some(id));
        let id = match found {
            Some(id) => id,
            None => {
                let id = Self::random_key_id()?;
                self.open_key(lower, (id, memory), (0..len, right | Rights::READ), true)?;
                id
            }
        };
        Ok((id, self.keys[&id].life))
    }

    /// A key's registrations, for an operation that holds its life.
    pub fn registrations_of(&self, id: KeyId) -> MemoryHandle {
        self.keys[&id].handle.lend()
    }

    /// A key's segments, likewise.
    pub fn segments_of(&self, id: KeyId) -> &[u8] {
        &self.keys[&id].packed[size_of::<Head>()..]
    }

    /// Lets a peer attach to a key that is in force. If the peer gives a digest, that must be right.
    /// The answer has only the segments that the peer can use, so it fits a fragment.
    pub(super) fn admit(
        &mut self,
        base: &mut Base,
        (peer, op): (Peer, OpId),
        id: Option<KeyId>,
        digest: &[u8],
    ) {
        let is_right =
            |it: &&mut ExportedKey| digest.is_empty() || digest == key::digest(&it.packed);
        let key = id
            .and_then(|id| self.keys.get_mut(&id))
            .filter(|it| it.in_force.is_some() && !it.is_private)
            .filter(is_right);
        let answer = key.zip(base.channels.get(peer)).map(|(key, channel)| {
            key.origins.entry(peer).or_insert_with(|| (0, base.ops.hold(key.life))).0 += 1;
            let (head, list) = key.packed.split_at(size_of::<Head>());
            let is_linked = |rail| channel.lanes().iter().any(|lane| lane.rail() == rail);
            [head, &segments::filter(list, is_linked)].concat()
        });
        base.post_copy(peer, Body::Attached { op }, &answer.unwrap_or_default());
    }

    /// A key in force that covers an offset of a window. That must be searchable, and the peer must have attached
    /// the `known` key to it.
    pub(super) fn key_covering(&self, peer: Peer, known: KeyId, offset: usize) -> Option<KeyId> {
        let known = self
            .keys
            .get(&known)
            .filter(|it| it.origins.contains_key(&peer) && it.memory.is_searchable)?;
        let covers = |it: &ExportedKey| {
            let Scope { start, len, .. } = it.scope;
            it.in_force.is_some() && !it.is_private && offset.wrapping_sub(start) < len
        };
        self.keys_of(&known.memory).find_map(|(id, key)| covers(key).then_some(id))
    }

    /// A key that a peer names, and must have attached.
    pub(super) fn attached_by(
        &mut self,
        peer: Peer,
        id: KeyId,
    ) -> Result<&mut ExportedKey, Violation> {
        let key = self.keys.get_mut(&id).filter(|it| it.origins.contains_key(&peer));
        key.ok_or(Violation("an access to a window that it has not attached"))
    }

    pub(super) fn window_of(&mut self, id: KeyId) -> Option<&mut Window> {
        self.windows.get_mut(&address_of(&self.keys.get(&id)?.memory))
    }

    pub fn memory_of(&self, id: KeyId) -> Option<&Arc<Memory>> {
        self.keys.get(&id).map(|key| &key.memory)
    }

    /// Notes that a peer has ended one of its attachments.
    pub(super) fn hear_detach(
        &mut self,
        base: &mut Base,
        peer: Peer,
        id: KeyId,
    ) -> Result<(), Violation> {
        let attachments =
            self.attached_by(peer, id)?.origins.get_mut(&peer).map(|(count, _)| count);
        if attachments.is_some_and(|count| std::mem::replace(count, *count - 1) == 1) {
            self.evict(base, peer, id).into_iter().for_each(|life| base.ops.release(life));
        }
        Ok(())
    }

    /// Forgets that a peer has attached a key, and gives the peer's hold on the key.
    fn evict(&mut self, base: &mut Base, peer: Peer, id: KeyId) -> Option<OpRef> {
        self.drop_claims(base, id, |claim| claim.peer == peer);
        self.keys.get_mut(&id)?.origins.remove(&peer).map(|(_, life)| life)
    }

    /// Lets go of a channel that has ended. The keys that its peer had last until it has drained.
    pub fn disconnect(&mut self, base: &mut Base, ended: &mut Ended) {
        let peer = ended.peer;
        self.applied.remove(peer);
        self.batches.remove(peer);
        let theirs = self.keys.iter().filter(|(_, key)| key.origins.contains_key(&peer));
        for id in Vec::from_iter(theirs.map(|(&id, _)| id)) {
            // Nothing can take a mapping from another process, which may write until it notices.
            ended.may_have_mappings.then(|| self.keys[&id].memory.note_stray_mapping());
            self.evict(base, peer, id).into_iter().for_each(|life| ended.keep(life));
        }
    }

    /// Asks every peer to detach from a key, which ends when they have. `waiter` is held until then.
    pub fn revoke(&mut self, base: &mut Base, id: KeyId, waiter: Option<OpId>) {
        let Some(key) = self.keys.get_mut(&id) else { return };
        // An earlier wait that was given up has no more use.
        let given_up = key.revocations.extract_if(.., |it| !base.ops[it.id()].is_pending());
        Vec::from_iter(given_up).into_iter().for_each(|it| base.ops.release(it));
        key.revocations.extend(waiter.map(|waiter| base.ops.hold(waiter)));
        let Some(in_force) = key.in_force.take() else { return };
        key.origins.keys().for_each(|&peer| base.channels.post(peer, Body::Revoke { key: id }));
        base.ops.release(in_force);
        // A peer cannot detach while it waits for a lock.
        self.drop_claims(base, id, |claim| !claim.is_granted);
    }

    pub(super) fn end_key<B: Btl>(&mut self, base: &mut Base, rails: &mut Rails<B>, id: KeyId) {
        let key = self.keys.remove(&id).expect("a key ends once");
        base.revoke(rails, key.handle);
        let address = address_of(&key.memory);
        if self
            .windows
            .get_mut(&address)
            .is_some_and(|it| it.keys.remove(&id) && it.keys.is_empty())
        {
            self.windows.remove(&address);
        }
        key.revocations.into_iter().for_each(|waiter| base.ops.release(waiter));
        // Dropping the memory's owner runs the user's code.
        Arc::into_inner(key.memory).into_iter().for_each(|it| base.ops.drop_later(Box::new(it)));
    }

    /// Whether a key has yet to end.
    pub fn has_key(&self, id: KeyId) -> bool {
        self.keys.contains_key(&id)
    }

    /// The keys that have yet to end: those to one window, or to any.
    pub fn keys_to(&self, memory: Option<&Memory>) -> Vec<KeyId> {
        match memory {
            None => self.keys.keys().copied().collect(),
            Some(memory) => self.keys_of(memory).map(|(id, _)| id).collect(),
        }
    }

    /// The peers that have attached each key to a window.
    pub fn origins_of(&self, memory: &Memory) -> impl Iterator<Item = Peer> {
        self.keys_of(memory).flat_map(|(_, key)| key.origins.keys().copied())
    }

    pub fn private_keys_to(&self, memory: &Memory) -> Vec<KeyId> {
        self.keys_of(memory).filter_map(|(id, key)| key.is_private.then_some(id)).collect()
    }

    fn keys_of(&self, memory: &Memory) -> impl Iterator<Item = (KeyId, &ExportedKey)> {
        let ids = self.windows.get(&address_of(memory)).into_iter().flat_map(|it| &it.keys);
        ids.map(|id| (*id, &self.keys[id]))
    }

    /// Whether a key that has yet to end covers any of a range of a window. A private one counts only while
    /// a transfer holds it.
    pub fn is_exposed(&self, ops: &Ops, memory: &Memory, range: &Range<usize>) -> bool {
        let is_idle =
            |it: &ExportedKey| ops[it.life].references() == u32::from(it.in_force.is_some());
        let open = self.keys_of(memory).filter(|(_, key)| !(key.is_private && is_idle(key)));
        let mut scopes = open.map(|(_, key)| key.scope);
        scopes.any(|it| it.start.max(range.start) < (it.start + it.len).min(range.end))
    }
}
