//! A bank of device registers.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::error::{During, Result};
use crate::sync::{barrier, racy};

/// What one access moves. Registers are little-endian, as the host is.
pub trait Word: Copy + Into<u32> + TryFrom<u32> + sealed::Integer + 'static {}

/// A read makes a word of whatever bits the device has, so no other type may be one.
mod sealed {
    pub trait Integer {}

    impl Integer for u8 {}
    impl Integer for u16 {}
    impl Integer for u32 {}
}

impl Word for u8 {}
impl Word for u16 {}
impl Word for u32 {}

/// A bank of registers. Clones are the same bank.
///
/// An offset that is misaligned or past the end is the driver's bug, and panics. A driver checks any
/// that comes from a device.
pub trait Registers: Clone + Send {
    /// The bank's length in bytes.
    fn size(&self) -> usize;

    /// Reads a register. Later loads see what the device wrote to memory before it.
    fn read<T: Word>(&self, offset: usize) -> T;

    /// Writes a register. The device sees earlier stores to memory first.
    fn write<T: Word>(&self, offset: usize, value: T);
}

/// Registers that are mapped into this process.
///
/// A volatile access would not do. On Arm the compiler may pick an instruction that also moves its
/// address on, which a hypervisor cannot emulate for a virtual device.
#[derive(Clone, Debug)]
pub struct Bar(Arc<Mapped>);

#[derive(Debug)]
struct Mapped {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to the process, and every access to it is one instruction.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Bar {
    pub(crate) fn map(device: BorrowedFd, offset: u64, len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let base =
            unsafe { mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, device, offset) }
                .during("map a NIC's registers")?;
        Ok(Self(
            Mapped { base: NonNull::new(base.cast()).expect("mmap does not choose 0"), len }.into(),
        ))
    }

    #[inline(always)]
    fn register<T: Word>(&self, offset: usize) -> (*mut u8, usize) {
        assert!(offset < self.0.len && offset.is_multiple_of(size_of::<T>()), "no such register");
        (self.0.base.as_ptr(), offset)
    }
}

impl Registers for Bar {
    fn size(&self) -> usize {
        self.0.len
    }

    #[inline(always)]
    fn read<T: Word>(&self, offset: usize) -> T {
        // SAFETY: the register is aligned and within the mapping, whose length is a multiple of four.
        let value = unsafe { racy::load::<T, false>(self.register::<T>(offset)) };
        barrier::after_observing();
        value
    }

    #[inline(always)]
    fn write<T: Word>(&self, offset: usize, value: T) {
        barrier::before_publishing();
        // SAFETY: as for a read.
        unsafe { racy::store::<T, false>(self.register::<T>(offset), value) };
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and nothing points into it any more.
        if let Err(error) = unsafe { munmap(self.base.as_ptr().cast(), self.len) } {
            tracing::warn!(%error, "cannot unmap a NIC's registers");
        }
    }
}
