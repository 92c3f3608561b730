//! The memory that two endpoints share: a few flags for each, and a ring each way.
//!
//! An end *parks* the pair when it stops polling it. It sets its flag, runs a barrier and looks
//! once more; the other end checks the flag after each thing that it publishes, and rings the
//! doorbell. The barrier is `membarrier`, which spares the busy end a fence. If either process is
//! denied that call, both fence.

use std::os::fd::OwnedFd;
use std::time::Duration;

use super::doorbell::Doorbell;
use super::mapped::Mapped;
use super::payload_writer::PayloadWriter;
use super::ring::{Consumer, LARGE_BULK, Producer, Ring, SMALL_BULK, Size};
use super::single_copy::{CopyGuard, PeerProcess};
use crate::sync::{AtomicU32, Ordering, compiler_fence, fence};
use crate::{Error, PeerIndex, Role, SharedMemory, Sink};

const WATCHING: u32 = 0;
const PARKED: u32 = 1;

/// What one end tells the other, on lines that are rarely written.
#[repr(C, align(128))]
struct Flags {
    /// Both ends write it. They swap, since loom gives plain stores from two threads no one order.
    parked: AtomicU32,
    copy_guard: CopyGuard,
}

/// The shared memory of a pair, seen from one end.
pub struct Layout {
    memory: SharedMemory,
    rings: Size,
    side: usize,
}

impl Layout {
    fn bytes(rings: Size) -> usize {
        2 * (rings.bytes() + size_of::<Flags>())
    }

    /// The initiator makes the memory, for rings of a valid size.
    pub fn create(rings: Size) -> Result<(Self, OwnedFd), Error> {
        let (memory, file) = SharedMemory::create("byway-rings", Self::bytes(rings))?;
        Ok((Self { memory, rings, side: Role::Initiator as usize }, file))
    }

    /// The acceptor maps it.
    pub fn open(file: OwnedFd, rings: Size) -> Result<Self, Error> {
        if !super::is_valid_ring(rings.slots) || ![SMALL_BULK, LARGE_BULK].contains(&rings.bulk) {
            return Err(Error::Malformed("an impossible ring size"));
        }
        let memory = SharedMemory::map(file, Self::bytes(rings))?;
        Ok(Self { memory, rings, side: Role::Acceptor as usize })
    }

    fn flags(&self, side: usize) -> *const Flags {
        let first = self.memory.as_ptr().cast::<Flags>().wrapping_byte_add(2 * self.rings.bytes());
        first.wrapping_add(side)
    }

    fn ring(&self, side: usize) -> Ring {
        let offset = side * self.rings.bytes();
        // SAFETY: the offset is a whole number of pages into a fresh mapping that is large enough. The
        // pair keeps the mapping, and makes one producer or one consumer of each ring.
        unsafe { Ring::new(self.memory.as_ptr().cast::<u8>().add(offset), self.rings) }
    }
}

/// One end of a connected pair.
pub struct Pair {
    pub outbound: Producer,
    pub inbound: Consumer,
    pub peer: PeerIndex,
    /// There is no `membarrier` between the two processes.
    pub must_fence: bool,
    pub process: PeerProcess,
    pub writer: PayloadWriter,
    pub mapped: Mapped,
    /// The consumer's count at the last look for idle pairs.
    pub swept_at: u32,
    is_shut_out: bool,
    ours: *const Flags,
    theirs: *const Flags,
    doorbell: Doorbell,
    _layout: Layout,
}

// SAFETY: the pointers lead into the mapping that the pair owns.
unsafe impl Send for Pair {}

impl Pair {
    pub fn new(
        peer: PeerIndex,
        layout: Layout,
        doorbell: Doorbell,
        process: PeerProcess,
        must_fence: bool,
    ) -> Self {
        let (us, them) = (layout.side, 1 - layout.side);
        Self {
            outbound: Producer::new(layout.ring(us)),
            inbound: Consumer::new(layout.ring(them)),
            peer,
            must_fence,
            process,
            writer: PayloadWriter::default(),
            mapped: Mapped::default(),
            swept_at: 0,
            is_shut_out: false,
            ours: layout.flags(us),
            theirs: layout.flags(them),
            doorbell,
            _layout: layout,
        }
    }

    #[inline(always)]
    fn flags(&self) -> (&Flags, &Flags) {
        // SAFETY: both lie in the pair's mapping, and hold only atomics.
        unsafe { (&*self.ours, &*self.theirs) }
    }

    /// The guard of the peer's memory.
    pub fn their_guard(&self) -> &CopyGuard {
        &self.flags().1.copy_guard
    }

    /// Revokes the peer's access to our memory, and says whether its last copy is over. Once
    /// that is true it stays true, whatever the peer writes to the guard.
    pub fn shut_out(&mut self) -> bool {
        self.is_shut_out = self.is_shut_out || self.process.shut_out(&self.flags().0.copy_guard);
        self.is_shut_out
    }

    /// Hands fragments to `sink`: at most a quarter of the ring, so that no pair starves another.
    #[inline(always)]
    pub fn deliver(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        if self.inbound.deliver(self.peer, sink)? {
            self.notify();
        }
        Ok(())
    }

    /// Makes sure that the peer will see what was just published.
    #[inline(always)]
    pub fn notify(&self) {
        compiler_fence(Ordering::SeqCst);
        if self.must_fence || self.flags().1.parked.load(Ordering::Relaxed) == PARKED {
            self.notify_slowly();
        }
    }

    #[cold]
    fn notify_slowly(&self) {
        fence(Ordering::SeqCst);
        let parked = &self.flags().1.parked;
        if parked.load(Ordering::Relaxed) == PARKED {
            parked.swap(WATCHING, Ordering::Release);
            self.doorbell.ring();
        }
    }

    /// Sets whether this end has stopped polling.
    pub fn set_parked(&self, parked: bool) {
        self.flags().0.parked.swap(if parked { PARKED } else { WATCHING }, Ordering::Relaxed);
    }

    /// Whether there is a fragment to deliver, or new room for a sender that was busy.
    pub fn has_work(&mut self) -> bool {
        !self.inbound.is_empty() || self.outbound.is_unblocked()
    }

    /// Whether the pair is still parked: the peer clears the flag before it rings.
    pub fn is_parked(&self) -> bool {
        self.flags().0.parked.load(Ordering::Acquire) == PARKED
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        while !self.shut_out() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
