//! The real bank of registers, and as much of a PCI function as a ring names.

#[expect(dead_code, reason = "no ring asks for a bank's size")]
#[path = "../../src/pci/registers.rs"]
mod registers;

use std::os::fd::AsFd;

pub use self::registers::{Bar, Registers};

const BAR_LEN: usize = 1 << 16;

pub fn bar() -> Bar {
    Bar::map(crate::file(BAR_LEN).as_fd(), 0, BAR_LEN).unwrap()
}

#[derive(Clone, Copy)]
pub struct IoAddress(pub u64);

pub trait Function {
    /// There is no IOMMU.
    unsafe fn map_dma(&mut self, memory: *const [u8]) -> crate::Result<IoAddress> {
        Ok(IoAddress(memory.addr() as u64))
    }
}

impl Function for () {}
