//! What the two formats of virtqueue have in common.
//!
//! The device can write anything to a ring. So what is in flight is recorded in private [`Chains`],
//! and all that is ever read back is an id, which is looked up there, and a length, which is checked.

use crate::error::Fault;
use crate::frame::Buffer;
use crate::pages::Pages;
use crate::pci::{IoAddress, Registers};
use crate::sync::barrier;
use crate::{Pool, Result};

/// A port's pool, as its device sees it.
pub struct Buffers {
    pub pool: Pool,
    pub base: IoAddress,
    pub mtu: usize,
}

/// One descriptor's worth of a chain.
#[derive(Clone, Copy)]
pub struct Part {
    pub address: IoAddress,
    pub len: usize,
}

/// A chain that the device is done with.
pub struct Used {
    pub id: Id,
    pub buffer: Buffer,
    /// What the device says that it wrote.
    pub len: usize,
}

/// The name of a chain, or of a split ring's descriptor. It is less than the ring's size.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Id(usize);

impl Id {
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0
    }
}

struct Chain {
    /// Nothing unless the chain is in flight.
    buffer: Option<Buffer>,
    /// Its descriptors after the first.
    extra: u16,
    /// The id after this one: in the free list, or in a split ring's chain.
    next: u16,
}

/// The chains in flight by id, and the free ids as a list through them.
pub struct Chains {
    all: Box<[Chain]>,
    free: Id,
    /// The descriptors that are free.
    room: usize,
}

impl Chains {
    pub fn new(size: u16) -> Self {
        assert!(size.is_power_of_two());
        let chain = |next| Chain { buffer: None, extra: 0, next: next % size };
        Self { all: (1..=size).map(chain).collect(), free: Id(0), room: size.into() }
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.all.len()
    }

    #[inline(always)]
    pub fn room(&self) -> usize {
        self.room
    }

    #[inline(always)]
    fn get(&mut self, Id(index): Id) -> &mut Chain {
        // SAFETY: an id is made only here, below the size, and a ring uses only its own.
        unsafe { self.all.get_unchecked_mut(index) }
    }

    /// The id that was taken just after this one.
    #[inline(always)]
    pub fn after(&mut self, id: Id) -> Id {
        Id(self.get(id).next.into())
    }

    /// Takes the first free id.
    #[inline(always)]
    pub fn take_id(&mut self) -> Id {
        let id = self.free;
        self.free = self.after(id);
        id
    }

    /// Frees the ids that were taken from `first` to `last`.
    #[inline(always)]
    pub fn give_ids(&mut self, first: Id, last: Id) {
        self.get(last).next = std::mem::replace(&mut self.free, first).0 as u16;
    }

    /// Records a chain of `parts` descriptors.
    #[inline(always)]
    pub fn begin<const WRITE: bool>(&mut self, id: Id, buffer: Buffer, parts: usize) {
        self.room -= parts;
        let chain = self.get(id);
        chain.buffer = Some(buffer);
        if WRITE {
            assert_eq!(parts, 1);
        } else {
            chain.extra = parts as u16 - 1;
        }
    }

    /// Ends the chain that the device names, and says how many descriptors it had after its first.
    /// The caller frees its ids.
    #[inline(always)]
    pub fn end<const WRITE: bool>(&mut self, id: u32, len: u32) -> Result<(Used, usize), Fault> {
        let chain = self.all.get_mut(id as usize).ok_or(Fault("a buffer beyond its ring"))?;
        let buffer = chain.buffer.take().ok_or(Fault("a buffer that it was not given"))?;
        let extra = if WRITE { 0 } else { chain.extra.into() };
        self.room += 1 + extra;
        Ok((Used { id: Id(id as usize), buffer, len: len as usize }, extra))
    }

    /// The buffers in flight.
    pub fn into_buffers(self) -> impl Iterator<Item = Buffer> {
        self.all.into_iter().filter_map(|chain| chain.buffer)
    }
}

/// A virtqueue's memory, in one of the two formats. Interrupts are off at first.
pub trait Ring: Send {
    /// Its memory, and the offsets of the descriptor, driver and device areas (§2.6).
    fn memory(&self) -> (&Pages, [usize; 3]);

    /// Ends a ring whose device has gone.
    fn into_chains(self) -> Chains;

    /// The descriptors that are free.
    fn room(&self) -> usize;

    /// Adds a chain, for which there must be room, and returns its id. If `WRITE`, it is one part
    /// for the device to write, and otherwise all of it is for the device to read.
    fn push<const WRITE: bool>(&mut self, buffer: Buffer, parts: &[Part]) -> Id;

    /// Shows the device what has been added, and says whether it wants a doorbell for that.
    fn publish(&mut self) -> bool;

    fn has_used(&self) -> bool;

    /// Takes the next chain that the device has used, in a ring that is pushed to with `WRITE`.
    fn pop<const WRITE: bool>(&mut self) -> Result<Option<Used>, Fault>;

    /// Asks for an interrupt when the next chain is used, or for none.
    fn set_interrupts(&mut self, are_wanted: bool);
}

/// What tells a device of new chains. It never blocks.
pub trait Doorbell: Send {
    /// Whether the device is another process. That reaches no memory but the port's own, and has
    /// a cache, from which each line that we write is taken.
    const IS_TO_PROCESS: bool = false;

    /// Rings for the queue of this index.
    fn ring(&self, queue: u16);
}

/// A register at an offset in a bank (§4.1.5.2).
impl<B: Registers> Doorbell for (B, usize) {
    #[inline(always)]
    fn ring(&self, queue: u16) {
        self.0.write(self.1, queue);
    }
}

/// A ring and its doorbell.
pub struct Queue<R, D> {
    pub ring: R,
    doorbell: D,
    index: u16,
    pub doorbells: u64,
    is_armed: bool,
}

impl<R: Ring, D: Doorbell> Queue<R, D> {
    pub fn new(ring: R, doorbell: D, index: u16) -> Self {
        Self { ring, doorbell, index, doorbells: 0, is_armed: false }
    }

    /// Takes the place of a queue whose device has gone, and frees the buffers that were left in it.
    ///
    /// # Safety
    /// They must be of this pool.
    pub unsafe fn succeed(&mut self, old: Queue<impl Ring, D>, pool: &mut Pool) {
        self.doorbells = old.doorbells;
        for buffer in old.ring.into_chains().into_buffers() {
            // SAFETY: passed on to the caller.
            unsafe { pool.give_buffer(buffer) };
        }
    }

    /// Ends a burst of pushes.
    #[inline(always)]
    pub fn kick(&mut self) {
        if self.ring.publish() {
            self.doorbells += 1;
            self.doorbell.ring(self.index);
        }
    }

    /// Asks for an interrupt, and says whether it is safe to wait for that: a chain that was used
    /// before the device saw the request brings none (§2.7.14).
    pub fn arm(&mut self) -> bool {
        self.is_armed = true;
        self.ring.set_interrupts(true);
        barrier::full();
        !self.ring.has_used()
    }

    #[inline(always)]
    pub fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.ring.set_interrupts(false);
        }
    }
}
