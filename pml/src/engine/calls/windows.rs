//! One-sided access, at the owner and at an origin.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use byway_btl::{Btl, Convertor, spill};

use super::Core;
use crate::engine::Layers;
use crate::mem::{Number, Op};
use crate::op::{Loan, Started};
use crate::rma::{Access, Action, AttachmentId, LockKind, Memory, Owner, PagedAccess};
use crate::types::{Error, KeyId, OpId, Peer, Result, Rights};
use crate::wire::{Place, key};

impl<B: Btl> Core<'_, B> {
    /// Keeps memory registered on every rail, for any operation that falls within it. Local peers
    /// may map the `file` that it is the whole of.
    ///
    /// # Safety
    /// It must be writable, and in no other such range, until it is [unregistered](Self::unregister).
    pub unsafe fn register(&mut self, memory: *mut [u8], file: Option<OwnedFd>) -> Result<()> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.0.layers.base.registry.insert(self.0.rails.btls_mut(), memory, file) }?)
    }

    /// Ends what [`register`](Self::register) began.
    ///
    /// # Safety
    /// No pending operation may use the memory.
    pub unsafe fn unregister(&mut self, memory: *mut [u8]) {
        self.0.layers.base.registry.remove(self.0.rails.btls_mut(), memory);
    }

    /// Fails if this endpoint cannot give a window the atomics that it was made for.
    pub fn check_window(&self, memory: &Memory) -> Result<()> {
        Owner::atomic_rail(&self.0.rails, memory).map(drop)
    }

    /// Opens a range of a window to whoever gets the packed key that this gives, or its id. That is
    /// random unless the caller chooses one, which no key may have now.
    pub fn open_key(
        &mut self,
        id: Option<KeyId>,
        memory: &Arc<Memory>,
        range: Range<usize>,
        rights: Rights,
    ) -> Result<(KeyId, Vec<u8>)> {
        // A window can outlive its endpoint, and then nothing could revoke the key.
        self.check_open()?;
        let id = id.map_or_else(Owner::random_key_id, Ok)?;
        self.start(|it, rails| {
            Ok((
                id,
                it.owner.open_key((&mut it.base, rails), (id, memory), (range, rights), false)?,
            ))
        })
    }

    /// Fails unless a packed key is this endpoint's.
    pub fn check_own_key(&self, packed: &[u8]) -> Result<()> {
        let is_own = key::parse(packed)?.0.owner == self.address().incarnation();
        is_own.then_some(()).ok_or(Error::Misuse("the key is another endpoint's"))
    }

    /// Starts to revoke keys. That is over once every origin has let go of them, and runs on whatever
    /// becomes of the operation.
    pub fn revoke(&mut self, keys: &[KeyId]) -> Result<Started> {
        self.start(|Layers { base, owner, .. }, _| {
            let id = base.ops.start_wait();
            keys.iter().for_each(|&key| owner.revoke(base, key, Some(id)));
            base.ops.settle(id);
            Ok(Started::Pending(id))
        })
    }

    /// Whether a key has yet to end.
    pub fn has_key(&self, id: KeyId) -> bool {
        self.0.layers.owner.has_key(id)
    }

    /// The keys to a window that have yet to end.
    pub fn keys_to(&self, memory: &Memory) -> Vec<KeyId> {
        self.0.layers.owner.keys_to(Some(memory))
    }

    /// The peers that can hold up the revocation of a window's keys, each once: those that have attached
    /// it, and those at the far end of its paged transfers.
    pub fn users_of(&self, memory: &Memory) -> Vec<Peer> {
        let (Layers { origin, owner, .. }, keys) = (&self.0.layers, self.keys_to(memory));
        let users = owner.origins_of(memory).chain(origin.owners_reached_by(&keys));
        foldhash::HashSet::from_iter(users).into_iter().collect()
    }

    /// Whether a paged transfer uses a window, or a key that has yet to end opens any of a range of it.
    pub fn is_exposed(&self, memory: &Memory, range: &Range<usize>) -> bool {
        self.0.layers.owner.is_exposed(&self.0.layers.base.ops, memory, range)
    }

    /// Ends the registrations that paged transfers have made for a window, unless it is exposed.
    pub fn unregister_window(&mut self, memory: &Memory) {
        if !self.is_exposed(memory, &(0..memory.bytes().len())) {
            let Layers { base, owner, .. } = &mut self.0.layers;
            owner.private_keys_to(memory).into_iter().for_each(|key| owner.revoke(base, key, None));
            self.0.catch_up();
        }
    }

    /// Starts a paged transfer.
    pub fn transfer(&mut self, access: &PagedAccess) -> Result<OpId> {
        self.start(|Layers { base, transfers, origin, owner, .. }, rails| {
            origin.start_transfer((base, transfers), (rails, owner), access)
        })
    }

    /// Starts to wait for the 64-bit word at `offset` of a window to be other than `last`. The word is
    /// then the data of the status, and whatever was put before it can be read.
    pub fn watch_signal(
        &mut self,
        memory: &Arc<Memory>,
        offset: usize,
        last: Option<u64>,
    ) -> Result<OpId> {
        self.start(|it, _| it.owner.watch(&mut it.base.ops, memory, offset, last))
    }

    /// Looks at the words that are waited for. A full poll does so too, but seldom.
    #[inline]
    pub fn look_at_signals(&mut self) {
        self.0.layers.owner.look_at_signals(&mut self.0.layers.base.ops);
        self.0.catch_up();
    }

    /// Starts to attach by a packed key. The attachment must be [released](Self::release) whatever the
    /// outcome. An access that starts before there is one waits for it.
    pub fn attach(&mut self, key: &[u8]) -> Result<(AttachmentId, OpId)> {
        self.start(|it, _| it.origin.attach(&mut it.base, key))
    }

    /// As [`attach`](Self::attach), but asks the owner for the key that has this id.
    pub fn attach_by_id(&mut self, owner: Peer, key: KeyId) -> Result<(AttachmentId, OpId)> {
        self.start(|it, _| it.origin.attach_by_id(&mut it.base, (owner, key), &[]))
    }

    /// As [`attach`](Self::attach), for whichever key covers an offset of a [searchable](Memory::searchable) window,
    /// to which `known` is attached.
    pub fn attach_covering(
        &mut self,
        known: AttachmentId,
        offset: usize,
    ) -> Result<(AttachmentId, OpId)> {
        self.start(|it, _| it.origin.attach_covering(&mut it.base, (known, offset)))
    }

    /// The part of its window that an attachment reaches, once it is attached.
    pub fn attached_range(&mut self, id: AttachmentId) -> Range<usize> {
        self.0.layers.origin.range_of(id)
    }

    /// An attachment's owner, and its length once it is attached.
    pub fn describe_attachment(&mut self, id: AttachmentId) -> (Peer, usize) {
        self.0.layers.origin.describe(id)
    }

    /// Says why an attachment has ended, if it has.
    pub fn check_attached(&mut self, id: AttachmentId) -> Result<()> {
        self.0.layers.origin.check_attached(id)
    }

    /// Gives up an attachment. The accesses that have been checked against it run on.
    pub fn release(&mut self, id: AttachmentId) {
        self.0.layers.origin.release(&mut self.0.layers.base, id);
        self.0.catch_up();
    }

    /// Says why an access to a window that is attached would be refused, if it would.
    pub fn check_access(&mut self, access: &Access) -> Result<()> {
        self.0.layers.origin.check(&mut self.0.layers.base, access)
    }

    /// Starts an access.
    ///
    /// # Safety
    /// Its buffers must be valid now, and if it is pending, until it has an outcome. Those that it
    /// fills must stay unread meanwhile.
    #[inline(never)]
    pub unsafe fn access(&mut self, access: Access, loan: Loan) -> Result<Started> {
        // SAFETY: passed on to the caller.
        self.start(|it, _| unsafe {
            it.origin.access((&mut it.base, &mut it.transfers), access, loan)
        })
    }

    /// Starts a plain put, as [`access`](Self::access) would, but quicker on a mapped window.
    ///
    /// # Safety
    /// As for [`access`](Self::access).
    #[inline(always)]
    pub unsafe fn put(
        &mut self,
        window: AttachmentId,
        at: Place,
        data: Convertor,
        loan: Loan,
    ) -> Result<Started> {
        // SAFETY: passed on to the caller.
        unsafe { self.copy::<true>(window, at, data, loan) }
    }

    /// Starts a plain get, likewise.
    ///
    /// # Safety
    /// As for [`access`](Self::access).
    #[inline(always)]
    pub unsafe fn get(
        &mut self,
        window: AttachmentId,
        at: Place,
        buffer: Convertor,
        loan: Loan,
    ) -> Result<Started> {
        // SAFETY: passed on to the caller.
        unsafe { self.copy::<false>(window, at, buffer, loan) }
    }

    #[inline(always)]
    unsafe fn copy<const IS_PUT: bool>(
        &mut self,
        window: AttachmentId,
        at: Place,
        local: Convertor,
        loan: Loan,
    ) -> Result<Started> {
        // SAFETY: passed on to the caller.
        unsafe {
            if self.0.layers.origin.copy_mapped::<IS_PUT>(window, at, local)? {
                self.0.layers.base.counters.window_mapped += 1;
                return Ok(Started::Done);
            }
            let action = if IS_PUT { Action::Put(spill(local)) } else { Action::Get(spill(local)) };
            self.access(Access::new(window, spill(at), action), loan)
        }
    }

    /// Combines one element and gives its old value, if that can be done at once through a mapping.
    /// Otherwise it does nothing, and the caller starts an [`access`](Self::access).
    #[inline(always)]
    pub fn fetch_op_mapped<T: Number>(
        &mut self,
        window: AttachmentId,
        offset: usize,
        op: (Op<T>, T),
    ) -> Result<Option<T>> {
        let old = self.0.layers.origin.fetch_op_mapped(window, offset, op)?;
        self.0.layers.base.counters.window_mapped += u64::from(old.is_some());
        Ok(old)
    }

    /// Starts a flush, which is complete when every earlier access to the peer's windows is, at both
    /// ends. It fails if a connection has ended with some in doubt since the last flush of the peer.
    #[inline(always)]
    pub fn flush(&mut self, peer: Peer) -> Result<Started> {
        let Layers { base, transfers, origin, .. } = &mut self.0.layers;
        if origin.is_flushed(transfers, peer) && base.channels.get(peer).is_some() {
            return Ok(Started::Done);
        }
        self.flush_slowly(peer)
    }

    #[inline(never)]
    fn flush_slowly(&mut self, peer: Peer) -> Result<Started> {
        self.start(|it, _| it.origin.flush((&mut it.base, &mut it.transfers), peer))
    }

    /// Starts to flush every peer. It also fails if, since the last such call, a peer has gone with
    /// accesses unflushed.
    pub fn flush_all(&mut self) -> Result<Started> {
        self.start(|it, _| {
            Ok(Started::Pending(it.origin.flush_all((&mut it.base, &mut it.transfers))))
        })
    }

    /// Starts to wait until the earlier accesses to one peer, or to all, are done with their buffers.
    #[inline]
    pub fn flush_local(&mut self, peer: Option<Peer>) -> Result<Started> {
        if peer.is_some_and(|peer| self.0.layers.origin.is_flushed_locally(peer)) {
            return Ok(Started::Done);
        }
        self.start(|it, _| Ok(Started::Pending(it.origin.flush_local(&mut it.base.ops, peer))))
    }

    /// Asks for a lock. It is held if the operation succeeds. Whatever becomes of that, its id must be
    /// given to [`unlock`](Self::unlock).
    pub fn lock(&mut self, window: AttachmentId, kind: LockKind) -> Result<OpId> {
        self.start(|it, _| it.origin.lock(&mut it.base, window, kind))
    }

    /// Starts a flush, after which the lock that `claim` asked for is released or no longer wanted. That
    /// comes about whatever becomes of the operation.
    pub fn unlock(&mut self, window: AttachmentId, claim: OpId) -> Result<Started> {
        self.start(|it, _| it.origin.unlock(&mut it.base, window, claim).map(Started::Pending))
    }
}
