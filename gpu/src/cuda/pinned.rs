//! Pinned host memory for tables, bounces and gates. It is reused and never freed, since freeing it waits
//! for the whole GPU. So may allocating it, and an arena therefore does not grow while a gate is shut.

use std::ptr;
use std::sync::Mutex;

use byway_process::lock;

use super::library::{Driver, Fault};
use super::reaper::is_gated;
use super::sys::*;

/// The least that is asked of the driver, whose allocations take milliseconds.
const SLAB: usize = 8 << 20;
/// Every piece is a power of two, of at least this.
const LEAST: usize = 4096;

/// An arena would have had to grow behind a gate.
pub const EXHAUSTED: Fault =
    Fault { function: "pinning behind a held stream", code: Some(CUDA_ERROR_OUT_OF_MEMORY) };

/// The driver's memory has one address on the host and on every GPU.
pub struct Arena {
    driver: &'static Driver,
    stock: Mutex<Stock>,
}

struct Stock {
    /// What has never been given out of the last slab.
    rest: std::ops::Range<usize>,
    /// The addresses of returned pieces, by the logarithm of their length.
    free: [Vec<usize>; usize::BITS as usize],
}

/// A piece of an arena. The GPU must have done with it before it is dropped.
pub struct Pinned {
    arena: &'static Arena,
    address: usize,
    len: usize,
}

impl Arena {
    /// Allocates the first slab. A context must be current.
    pub fn new(driver: &'static Driver) -> Result<Self, Fault> {
        let stock = Stock { rest: slab(driver, SLAB)?, free: [const { Vec::new() }; _] };
        Ok(Self { driver, stock: Mutex::new(stock) })
    }

    /// At least `len` bytes, aligned to 4 KiB. A context must be current.
    pub fn take(&'static self, len: usize) -> Result<Pinned, Fault> {
        let len = len.max(LEAST).next_power_of_two();
        let stock = &mut *lock(&self.stock);
        if let Some(address) = stock.free[len.ilog2() as usize].pop() {
            return Ok(Pinned { arena: self, address, len });
        }
        if stock.rest.len() < len {
            let mut larger = stock.free.iter_mut().enumerate().skip(len.ilog2() as usize);
            stock.rest = match larger.find_map(|(log, free)| Some((free.pop()?, 1 << log))) {
                Some((address, len)) => return Ok(Pinned { arena: self, address, len }),
                None if is_gated() => return Err(EXHAUSTED),
                None => slab(self.driver, len.max(SLAB))?,
            };
        }
        stock.rest.start += len;
        Ok(Pinned { arena: self, address: stock.rest.start - len, len })
    }
}

fn slab(driver: &Driver, len: usize) -> Result<std::ops::Range<usize>, Fault> {
    let (mut start, flags) =
        (ptr::null_mut(), CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    // SAFETY: it only stores an address.
    unsafe { driver.cuMemHostAlloc(&mut start, len, flags) }?;
    Ok(start.expose_provenance()..start.addr() + len)
}

impl Pinned {
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        lock(&self.arena.stock).free[self.len.ilog2() as usize].push(self.address);
    }
}
