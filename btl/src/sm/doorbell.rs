//! An endpoint's doorbell: one shared word that peers ring when they use a ring that it is not
//! watching, and an eventfd for when it is asleep as well.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::error::{During, Error};
use crate::sync::{AtomicU32, Ordering};
use crate::{SharedMemory, Signal};

const AWAKE: u32 = 0;
const RUNG: u32 = 1;
const ASLEEP: u32 = 2;

/// The owner's doorbell, or a peer's handle on it.
pub struct Doorbell {
    memory: SharedMemory,
    signal: Signal,
}

impl Doorbell {
    /// Makes a doorbell, and the file that holds its word.
    pub fn create() -> Result<(Self, OwnedFd), Error> {
        let (memory, file) = SharedMemory::create("byway-doorbell", size_of::<AtomicU32>())?;
        Ok((Self { memory, signal: Signal::new()? }, file))
    }

    /// The descriptors from which a peer [`open`](Self::open)s this doorbell.
    pub fn share(&self, file: &OwnedFd) -> Result<Vec<OwnedFd>, Error> {
        let copy = |fd: BorrowedFd| {
            byway_process::descriptor(|| fd.try_clone_to_owned()).during("duplicate a descriptor")
        };
        Ok(vec![copy(file.as_fd())?, copy(self.signal.as_fd())?])
    }

    pub fn open(file: OwnedFd, eventfd: OwnedFd) -> Result<Self, Error> {
        let memory = SharedMemory::map(file, size_of::<AtomicU32>())?;
        Ok(Self { memory, signal: eventfd.into() })
    }

    #[inline(always)]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: the mapping holds just this word, which everyone accesses atomically.
        unsafe { AtomicU32::from_ptr(self.memory.as_ptr().cast()) }
    }

    /// Tells the owner to look at its parked rings.
    pub fn ring(&self) {
        if self.word().swap(RUNG, Ordering::AcqRel) == ASLEEP {
            self.signal.raise();
        }
    }

    /// Marks the owner awake, and says whether anyone rang.
    #[inline(always)]
    pub fn answer(&self) -> bool {
        self.word().load(Ordering::Relaxed) != AWAKE
            && self.word().swap(AWAKE, Ordering::AcqRel) == RUNG
    }

    /// Marks the owner asleep, unless someone has rung.
    pub fn try_sleep(&self) -> bool {
        self.signal.clear();
        let was = self.word().compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire);
        was != Err(RUNG)
    }

    pub fn signal(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}
