//! Buffers that stay registered with every RDMA device, so that using them costs nothing more.
//!
//! They need no special calls: any operation on a slice of one finds its registration by address.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};

use byway_btl::SharedMemory;
use byway_process::Origin;

use crate::buffer::slices;
use crate::transport::{Worker, WorkerRef};
use crate::{Buffer, BufferMut, Element, Error, Placement, Result, Source, Target};

/// Buffers start on a cache line, so that two never share one.
const LINE: usize = 64;
/// Shorter buffers go in fragments, so their pool needs no descriptor for peers to map it by.
const SMALLEST_MAPPED: usize = 64 << 10;

/// A pool's memory, which must not outlive it just because a peer has mapped it.
struct Pages(SharedMemory, Origin);

impl Drop for Pages {
    fn drop(&mut self) {
        // A forked child shares the pages with its parent.
        if self.1.is_here() {
            // SAFETY: the pool and all of its buffers are gone, and peers only ever copy.
            unsafe { self.0.discard() };
        }
    }
}

/// One registration, cut into equal buffers.
struct Arena<T> {
    worker: WorkerRef,
    bytes: *mut [u8],
    /// The first elements of the buffers that nobody has taken.
    idle: Mutex<Vec<*mut T>>,
    /// The elements in a buffer.
    len: usize,
    owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the pointers lead into memory that the arena owns, and each buffer has one holder.
unsafe impl<T: Element> Send for Arena<T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for Arena<T> {}

impl<T> Arena<T> {
    /// # Safety
    /// `bytes` must last as long as the arena, and hold `len` elements apart at each of `idle`.
    unsafe fn new(
        worker: &Worker,
        (bytes, file): (*mut [u8], Option<OwnedFd>),
        idle: Vec<*mut T>,
        len: usize,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Arc<Arena<T>>> {
        // SAFETY: the arena unregisters the bytes before it lets go of them.
        unsafe { worker.enter()?.core().register(bytes, file)? };
        Ok(Arc::new(Arena { worker: worker.reference(), bytes, idle: idle.into(), len, owner }))
    }
}

impl<T> Drop for Arena<T> {
    fn drop(&mut self) {
        let (start, len) = (self.bytes.cast::<u8>().expose_provenance(), self.bytes.len());
        let owner = std::mem::replace(&mut self.owner, Box::new(()));
        self.worker.clean_up(move |core| {
            let start = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: an operation borrows or owns its buffer, and every buffer keeps the arena.
            unsafe { core.unregister(std::ptr::slice_from_raw_parts_mut(start, len)) };
            core.drop_later(owner);
        });
    }
}

/// Equal buffers in one registration, which lasts until the pool and all of them are dropped.
/// Clones are the same pool.
#[derive(Clone)]
pub struct Pool<T: Element>(Arc<Arena<T>>);

/// A slice that is registered already. Dropping it returns it to its [`Pool`].
///
/// ```
/// # use byway::{Config, Endpoint, Placement, Tag};
/// # let endpoint = Endpoint::open(&Config::default())?;
/// # let peer = endpoint.add_peer(&endpoint.address());
/// let pool = endpoint.pool::<f32>(2, 100_000, Placement::default())?;
/// let (mut outgoing, mut incoming) = (pool.take().unwrap(), pool.take().unwrap());
/// outgoing.fill(0.5);
/// endpoint.send_recv((peer, Tag(1)), &outgoing[..], peer, &mut incoming[..])?;
/// assert!(incoming[..] == outgoing[..] && pool.take().is_none());
/// # Ok::<(), byway::Error>(())
/// ```
pub struct Registered<T: Element> {
    arena: Arc<Arena<T>>,
    start: *mut T,
}

// SAFETY: it owns its elements, as a vector does.
unsafe impl<T: Element> Send for Registered<T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for Registered<T> {}

impl<T: Element> Registered<T> {
    pub(crate) fn from_vec(worker: &Worker, mut vector: Vec<T>) -> Result<Self, (Error, Vec<T>)> {
        let (start, len) = (vector.as_mut_ptr(), vector.len());
        let bytes = std::ptr::slice_from_raw_parts_mut(start.cast(), len * size_of::<T>());
        // SAFETY: the elements stay put when the vector moves, and the arena is about to own it.
        match unsafe { Arena::new(worker, (bytes, None), Vec::new(), len, Box::new(())) } {
            Ok(mut arena) => {
                Arc::get_mut(&mut arena).expect("it was just made").owner = Box::new(vector);
                Ok(Registered { arena, start })
            }
            Err(error) => Err((error, vector)),
        }
    }
}

impl<T: Element> Pool<T> {
    pub(crate) fn new(worker: &Worker, count: usize, len: usize, place: Placement) -> Result<Self> {
        let stride = len.checked_mul(size_of::<T>()).filter(|_| align_of::<T>() <= 4096);
        let stride =
            stride.and_then(|it| it.max(1).checked_next_multiple_of(LINE.max(align_of::<T>())));
        let (stride, size) = stride
            .and_then(|stride| Some((stride, stride.checked_mul(count.max(1))?)))
            .ok_or(Error::Misuse("the pool is larger than an address space"))?;
        let (memory, file) = SharedMemory::allocate("byway-pool", size, place)?;
        let bytes = memory.as_ptr();
        let mut idle = Vec::new();
        idle.try_reserve_exact(count)
            .map_err(|_| Error::Misuse("the pool has too many buffers"))?;
        idle.extend((0..count).rev().map(|at| bytes.cast::<T>().wrapping_byte_add(at * stride)));
        let file = file.filter(|_| stride >= SMALLEST_MAPPED);
        // SAFETY: the fresh mapping holds every buffer, and zeros are elements.
        unsafe {
            Arena::new(worker, (bytes, file), idle, len, Box::new(Pages(memory, Origin::here())))
        }
        .map(Pool)
    }

    /// A buffer, with whatever its last holder left in it, unless all are taken.
    pub fn take(&self) -> Option<Registered<T>> {
        self.0.worker.check_origin().ok()?;
        let start = self.0.idle.lock().unwrap_or_else(PoisonError::into_inner).pop()?;
        Some(Registered { arena: self.0.clone(), start })
    }
}

impl<T: Element> Drop for Registered<T> {
    fn drop(&mut self) {
        if self.arena.worker.check_origin().is_ok() {
            self.arena.idle.lock().unwrap_or_else(PoisonError::into_inner).push(self.start);
        }
    }
}

impl<T: Element> Deref for Registered<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the arena keeps the elements, and has lent them to nobody else.
        unsafe { std::slice::from_raw_parts(self.start, self.arena.len) }
    }
}

impl<T: Element> DerefMut for Registered<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.arena.len) }
    }
}

slices!(write [T: Element] Registered<T>);

impl<T: Element> std::fmt::Debug for Registered<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Registered({} elements)", self.len())
    }
}

impl<T: Element> std::fmt::Debug for Pool<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pool({} elements a buffer)", self.0.len)
    }
}

impl<T: Element> AsRef<[T]> for Registered<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}
