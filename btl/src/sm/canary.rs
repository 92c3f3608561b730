//! A page at a random address, by which a peer's copy makes sure that it has reached this program.
//!
//! The kernel's cross-memory copy names a process by its id. After an `exec`, or a death and a reuse of
//! the id, that is another program, with other things at the same addresses. So each copy touches the
//! canary first, in the same system call, and the kernel stops there if nothing is mapped.

use std::ffi::c_void;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::control::random;
use crate::error::{During, Error};

/// An address of which a program maps next to none: from 2⁴⁰ to 2⁴⁶ if addresses have 47 bits, as on
/// x86. An Arm kernel may give as few as 39, and would ignore a hint beyond them. The first stack
/// lies near their end, and holds the bytes that `AT_RANDOM` points to.
fn unused_address(random: u64) -> usize {
    // SAFETY: it only reads the auxiliary vector.
    let stack = unsafe { libc::getauxval(libc::AT_RANDOM) };
    let end = stack.max(1 << 39).next_power_of_two();
    (end / 128 + random % (end / 2 - end / 128)) as usize & !0xffff
}

/// Its address.
pub struct Canary(usize);

impl Canary {
    pub fn new() -> Result<Self, Error> {
        let random = u64::from_le_bytes(random()?);
        let hint = std::ptr::without_provenance_mut(unused_address(random));
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the address is only a hint, so this replaces nothing.
        let page = unsafe { mmap_anonymous(hint, 1, access, MapFlags::PRIVATE) };
        let canary = Self(page.during("map a page")?.addr());
        // SAFETY: the page is ours, and nothing here reads it.
        unsafe { madvise(canary.page(), 1, Advice::LinuxDontFork) }
            .during("keep a page from forks")?;
        Ok(canary)
    }

    pub fn address(&self) -> u64 {
        self.0 as u64
    }

    fn page(&self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.0)
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        // SAFETY: the page is ours, and a peer's copy that misses it only fails.
        let _ = unsafe { munmap(self.page(), 1) };
    }
}
