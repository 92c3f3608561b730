//! A PCI function as a driver sees it: configuration space, registers, DMA and one interrupt.

mod address;
mod capability;
mod registers;

use std::os::fd::BorrowedFd;

pub use self::address::Address;
pub(crate) use self::capability::capabilities;
pub use self::registers::{Bar, Registers, Word};
use crate::Result;

/// An address as a device uses it, which the IOMMU translates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IoAddress(pub u64);

impl std::ops::Add<usize> for IoAddress {
    type Output = Self;

    #[inline(always)]
    fn add(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset as u64))
    }
}

/// A PCI function that this process has to itself.
///
/// # Safety
/// The device must be able to reach no memory but what is mapped, and none once this is dropped.
pub unsafe trait Function: Send {
    /// One of its banks of registers.
    type Bar: Registers;

    /// The port's name, for errors.
    fn name(&self) -> &str;

    /// Fills `bytes` from configuration space.
    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> Result<()>;

    /// Maps a bank of registers. It may be asked for more than once.
    ///
    /// # Safety
    /// Registers aim the device's DMA, so only the function's one driver may have them.
    unsafe fn map_bar(&mut self, index: u8) -> Result<Self::Bar>;

    /// Lets the device read and write the pages that hold `memory`, and says where it sees the first
    /// byte.
    ///
    /// # Safety
    /// The pages must stay mapped in the process until they are unmapped here, or this is dropped.
    unsafe fn map_dma(&mut self, memory: *const [u8]) -> Result<IoAddress>;

    /// Ends what [`map_dma`](Self::map_dma) began, given its result and the same length.
    fn unmap_dma(&mut self, address: IoAddress, len: usize) -> Result<()>;

    /// Turns on bus mastering, and MSI-X with the single vector 0. Call it once the device is reset,
    /// since its last user may have left it with rings to work on.
    fn enable(&mut self) -> Result<()>;

    /// Readable once vector 0 has fired.
    fn interrupt(&self) -> BorrowedFd<'_>;

    /// Makes the [`interrupt`](Self::interrupt) unreadable.
    fn clear_interrupt(&self) {
        // It fails only if there has been none.
        let _ = rustix::io::read(self.interrupt(), &mut [0; 8]);
    }

    /// The vendor and device ids.
    fn ids(&self) -> Result<(u16, u16)> {
        let mut bytes = [0; 4];
        self.read_config(0, &mut bytes)?;
        Ok((u16::from_le_bytes([bytes[0], bytes[1]]), u16::from_le_bytes([bytes[2], bytes[3]])))
    }
}
