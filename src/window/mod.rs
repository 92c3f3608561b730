//! One-sided access: memory that peers read and write while its owner makes no call.
//!
//! This file is the owner's side. `docs/one-sided.md` states the memory model.

mod remote;

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use byway_btl::gpu::GpuBuffer;
use byway_pml::{KeyId, Memory};

pub use self::remote::{Operands, RemoteWindow};
use crate::transport::{Worker, WorkerRef};
use crate::{Element, Error, Number, Op, Place, Result, Rights, Source, Target};

/// Memory that this endpoint can open to peers, by giving them a [`key`](Self::key).
///
/// While peers can write a range, the owner gets copies and atomics, and never a reference. Offsets
/// are in bytes. Dropping a window revokes its keys, and the memory is freed once they have ended.
/// `B` is the buffer that the window was made from, if any.
///
/// ```
/// # use byway::{Config, Endpoint, Op, Rights};
/// # let (owner, origin) = (Endpoint::open(&Config::default())?, Endpoint::open(&Config::default())?);
/// # origin.add_peer(&owner.address());
/// let mut window = owner.window(16)?;
/// let key = window.key(.., Rights::WRITE | Rights::ATOMIC)?;
///
/// // The key's bytes can reach the origin by any channel.
/// let remote = origin.attach(key.as_bytes())?;
/// origin.put(&remote, 0, &[40_u64, 7])?;
/// origin.flush(remote.owner())?;
/// assert_eq!(origin.fetch_op(&remote, 0, Op::Sum, 2_u64)?, 40);
///
/// owner.revoke(&key)?;
/// assert_eq!(window.slice::<u64>(..)?, [42, 7]);
/// # Ok::<(), byway::Error>(())
/// ```
pub struct Window<B = ()> {
    worker: WorkerRef,
    memory: Arc<Memory>,
    buffer: PhantomData<B>,
}

/// Opens part of a [`Window`] to any peer that has its bytes, until it is
/// [revoked](crate::Endpoint::revoke) or the window is dropped.
#[derive(Clone)]
pub struct Key {
    id: KeyId,
    bytes: Vec<u8>,
}

impl Key {
    /// What a peer passes to [`Endpoint::attach`](crate::Endpoint::attach). It can travel through any channel.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// What a peer passes to [`Endpoint::attach_by_id`](crate::Endpoint::attach_by_id), where there is room for only 64 bits.
    pub fn id(&self) -> u64 {
        self.id.0
    }
}

impl<B> Window<B> {
    pub(crate) fn new(worker: &Worker, memory: Memory) -> Result<Self> {
        worker.with(|core| core.check_window(&memory))??;
        Ok(Self { worker: worker.reference(), memory: memory.into(), buffer: PhantomData })
    }

    /// The peers that can hold up a revocation: those that have attached the window, and those at the
    /// far end of its paged transfers. After one has timed out, they are the peers to remove.
    pub fn users(&self) -> Result<Vec<crate::Peer>> {
        self.worker.with(|core| core.users_of(&self.memory))
    }

    pub(crate) fn memory_at(&self, worker: &Worker) -> Result<&Arc<Memory>> {
        let is_ours = worker.is_behind(&self.worker);
        is_ours.then_some(self.memory()?).ok_or(Error::Misuse("the window is another endpoint's"))
    }

    pub(crate) fn parts(&self) -> (&WorkerRef, &Arc<Memory>) {
        (&self.worker, &self.memory)
    }

    /// A forked child is kept from the memory, which it may share with its parent.
    fn memory(&self) -> Result<&Arc<Memory>> {
        self.worker.check_origin().map(|()| &self.memory)
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.memory.bytes().len()
    }

    /// Its memory, if that is a GPU's.
    pub fn gpu_buffer(&self) -> Option<&GpuBuffer> {
        self.memory.gpu_buffer()
    }

    fn range(&self, bounds: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let start = match bounds.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match bounds.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.size().max(start),
        };
        let len = end.checked_sub(start).ok_or(Error::Misuse("the range ends before it starts"))?;
        self.memory.source(start.into(), len).map(|_| start..end)
    }

    /// Makes a key to a range of bytes. Its holders count offsets from the range's start.
    ///
    /// On an RDMA device this registers the range, which stays pinned until the key has ended. For a GPU's memory
    /// it first waits for the work that the buffer is [ordered after](GpuBuffer::after), as peers could not.
    pub fn key(&self, range: impl RangeBounds<usize>, rights: Rights) -> Result<Key> {
        let range = self.range(range)?;
        self.memory()?.gpu_buffer().map_or(Ok(()), GpuBuffer::synchronize)?;
        let (id, bytes) =
            self.worker.with(|core| core.open_key(None, &self.memory, range, rights))??;
        Ok(Key { id, bytes })
    }

    /// Copies bytes out.
    pub fn read<'a>(&self, at: impl Into<Place<'a>>, into: impl Into<Target<'a>>) -> Result<()> {
        self.memory()?.read(at.into(), into.into())
    }

    /// Copies bytes in.
    pub fn write<'a>(&self, at: impl Into<Place<'a>>, from: impl Into<Source<'a>>) -> Result<()> {
        self.memory()?.write(at.into(), from.into())
    }

    /// `len` of the window's bytes, to send or put from with no copy.
    pub fn source<'a>(&'a self, at: impl Into<Place<'a>>, len: usize) -> Result<Source<'a>> {
        self.memory()?.source(at.into(), len)
    }

    /// As [`Endpoint::fetch_op`](crate::Endpoint::fetch_op), and atomic with respect to peers' calls of that. It waits for the window's
    /// mutex with no deadline. For a deadline or a future, attach the window's own key.
    pub fn fetch_op<T: Number>(&self, offset: usize, op: Op<T>, operand: T) -> Result<T> {
        self.memory()?.fetch_op(offset, op, operand)
    }

    /// The elements in a range of bytes that no key covers, while no paged transfer uses the window.
    ///
    /// ```compile_fail,E0502
    /// # let endpoint = byway::Endpoint::open(&byway::Config::default()).unwrap();
    /// let mut window = endpoint.window(8).unwrap();
    /// let bytes = window.slice::<u8>(..).unwrap();
    /// window.key(.., byway::Rights::WRITE).unwrap();
    /// bytes[0] = 1;
    /// ```
    pub fn slice<T: Element>(&mut self, range: impl RangeBounds<usize>) -> Result<&mut [T]> {
        let range = self.range(range)?;
        if self.worker.with(|core| core.is_exposed(&self.memory, &range))? {
            return Err(Error::Misuse(
                "a key that has not been revoked, or a transfer, covers some of that range",
            ));
        }
        // SAFETY: no peer can reach the range, and no key can be made while the slice lives.
        unsafe { self.slice_unchecked(range) }
    }

    /// # Safety
    /// The range must lie within the window, and no key may be used on it while the slice lives.
    pub(crate) unsafe fn slice_unchecked<T: Element>(
        &mut self,
        range: Range<usize>,
    ) -> Result<&mut [T]> {
        self.memory.check_private()?;
        let start = self.memory.bytes().cast::<u8>().wrapping_add(range.start).cast::<T>();
        let element = size_of::<T>();
        if !start.is_aligned() || element == 0 || !range.len().is_multiple_of(element) {
            return Err(Error::Misaligned { element });
        }
        // SAFETY: the elements are aligned, any bits are a `T`, and the window is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, range.len() / element) })
    }
}

impl<T: Element> Window<Vec<T>> {
    /// The vector, or the window again if a key to it has not been [revoked](crate::Endpoint::revoke_all),
    /// or a paged transfer is using it.
    pub fn into_vec(mut self) -> Result<Vec<T>, Self> {
        if let Err(Error::Misuse(_)) = self.worker.with(|core| core.unregister_window(&self.memory))
        {
            return Err(self);
        }
        let owner = Arc::get_mut(&mut self.memory).and_then(Memory::take_owner);
        owner.and_then(|owner| owner.downcast().ok()).map(|vector| *vector).ok_or(self)
    }
}

impl<B> Drop for Window<B> {
    fn drop(&mut self) {
        let memory = self.memory.clone();
        self.worker.clean_up(move |core| {
            let started = core.revoke(&core.keys_to(&memory));
            core.forget(started);
        });
    }
}

impl<B> std::fmt::Debug for Window<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Window({} bytes)", self.size())
    }
}

impl std::fmt::Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Key(..)")
    }
}
