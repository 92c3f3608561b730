//! A PCI function whose device is a model in this process.
//!
//! The model reaches memory only through [`Host`], which panics where an IOMMU would block.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

use crate::Result;
use crate::pci::{Function, IoAddress, Registers, Word};

/// A model of a device.
pub trait Device: Send {
    /// The 256 bytes of configuration space.
    fn config(&self) -> [u8; 256];

    /// The length of a bank of registers.
    fn bar_size(&self, bar: u8) -> usize;

    /// The driver reads a register.
    fn read(&mut self, host: &mut Host, bar: u8, offset: usize) -> u32;

    /// The driver writes a register.
    fn write(&mut self, host: &mut Host, bar: u8, offset: usize, value: u32);
}

/// What a model can do to the host.
pub struct Host {
    /// Each mapping's I/O address, and its memory.
    mappings: Vec<(u64, *mut [u8])>,
    next_address: u64,
    is_enabled: bool,
    interrupt: Arc<OwnedFd>,
}

// SAFETY: the pointers are to memory that any thread may use while it is mapped.
unsafe impl Send for Host {}

/// A bus moves an aligned word in one piece, which `memcpy` may not.
fn is_word<T>(at: *mut u8, bytes: &[u8]) -> bool {
    bytes.len() == size_of::<T>() && at.cast::<T>().is_aligned()
}

impl Host {
    fn translate(&self, address: u64, len: usize) -> *mut u8 {
        assert!(self.is_enabled, "DMA without bus mastering");
        let within = |&(start, memory): &(u64, *mut [u8])| {
            let offset = address.checked_sub(start)? as usize;
            (offset + len <= memory.len()).then(|| memory.cast::<u8>().wrapping_add(offset))
        };
        self.mappings.iter().find_map(within).expect("DMA to memory that is not mapped")
    }

    /// Reads memory by DMA.
    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        // SAFETY: the range is mapped.
        unsafe {
            match self.translate(address, bytes.len()) {
                at if is_word::<u16>(at, bytes) => {
                    bytes.copy_from_slice(&at.cast::<u16>().read_volatile().to_ne_bytes())
                }
                at if is_word::<u32>(at, bytes) => {
                    bytes.copy_from_slice(&at.cast::<u32>().read_volatile().to_ne_bytes())
                }
                at => at.copy_to(bytes.as_mut_ptr(), bytes.len()),
            }
        }
    }

    /// Reads a few bytes by DMA.
    pub fn load<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(address, &mut bytes);
        bytes
    }

    /// Writes memory by DMA.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        // SAFETY: the range is mapped.
        unsafe {
            match self.translate(address, bytes.len()) {
                at if is_word::<u16>(at, bytes) => {
                    at.cast::<u16>().write_volatile(bytes.as_ptr().cast::<u16>().read_unaligned())
                }
                at if is_word::<u32>(at, bytes) => {
                    at.cast::<u32>().write_volatile(bytes.as_ptr().cast::<u32>().read_unaligned())
                }
                at => at.copy_from(bytes.as_ptr(), bytes.len()),
            }
        }
    }

    /// Lets the model reach these mappings, each at its I/O address, and write to this interrupt.
    pub(super) fn attach(&mut self, mappings: Vec<(u64, *mut [u8])>, interrupt: OwnedFd) {
        (self.mappings, self.interrupt, self.is_enabled) = (mappings, interrupt.into(), true);
    }

    /// Fires vector 0.
    pub fn interrupt(&self) {
        rustix::io::write(&self.interrupt, &1_u64.to_ne_bytes()).expect("an eventfd takes a write");
    }

    /// How many ranges are mapped.
    pub fn mappings(&self) -> usize {
        self.mappings.len()
    }
}

/// A bank of a model's registers, and a test's hand on the model.
pub struct FakeBar<D> {
    shared: Arc<Mutex<(D, Host)>>,
    index: u8,
}

impl<D> Clone for FakeBar<D> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), index: self.index }
    }
}

impl<D> FakeBar<D> {
    fn lock(&self) -> MutexGuard<'_, (D, Host)> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets the model act.
    pub fn with<T>(&self, act: impl FnOnce(&mut D, &mut Host) -> T) -> T {
        let (device, host) = &mut *self.lock();
        act(device, host)
    }
}

impl<D: Device> Registers for FakeBar<D> {
    fn size(&self) -> usize {
        self.lock().0.bar_size(self.index)
    }

    fn read<T: Word>(&self, offset: usize) -> T {
        assert!(offset < self.size() && offset.is_multiple_of(size_of::<T>()), "no such register");
        let value = self.with(|device, host| device.read(host, self.index, offset));
        T::try_from(value).ok().expect("the register is wider than the access")
    }

    fn write<T: Word>(&self, offset: usize, value: T) {
        assert!(offset < self.size() && offset.is_multiple_of(size_of::<T>()), "no such register");
        self.with(|device, host| device.write(host, self.index, offset, value.into()));
    }
}

/// A function with a model behind it.
pub struct FakeFunction<D> {
    model: FakeBar<D>,
    interrupt: Arc<OwnedFd>,
}

impl<D: Device> FakeFunction<D> {
    /// The function, and a handle on its model.
    ///
    /// # Safety
    /// The model can write all of the driver's memory, as a device can. Whoever is lent its [`Host`]
    /// must leave that in its place, and must not touch a frame while the program borrows its bytes.
    pub unsafe fn new(device: D) -> (Self, FakeBar<D>) {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let interrupt = Arc::new(eventfd(0, flags).expect("an eventfd can be made"));
        let host = Host {
            mappings: Vec::new(),
            next_address: 1 << 32,
            is_enabled: false,
            interrupt: interrupt.clone(),
        };
        let model = FakeBar { shared: Arc::new(Mutex::new((device, host))), index: 0 };
        (Self { model: model.clone(), interrupt }, model)
    }
}

// SAFETY: the model reaches memory only through the mappings, which dropping this ends.
unsafe impl<D: Device> Function for FakeFunction<D> {
    type Bar = FakeBar<D>;

    fn name(&self) -> &str {
        "fake"
    }

    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.model.lock().0.config()[offset.into()..][..bytes.len()]);
        Ok(())
    }

    unsafe fn map_bar(&mut self, index: u8) -> Result<FakeBar<D>> {
        Ok(FakeBar { index, ..self.model.clone() })
    }

    unsafe fn map_dma(&mut self, memory: *const [u8]) -> Result<IoAddress> {
        let host = &mut self.model.lock().1;
        // The gap after each mapping catches an access that runs off its end.
        let next = host.next_address + (memory.len() as u64 + 1).next_multiple_of(1 << 20);
        let address = std::mem::replace(&mut host.next_address, next);
        host.mappings.push((address, memory.cast_mut()));
        Ok(IoAddress(address))
    }

    fn unmap_dma(&mut self, IoAddress(address): IoAddress, len: usize) -> Result<()> {
        let mappings = &mut self.model.lock().1.mappings;
        let found =
            mappings.iter().position(|&(start, memory)| (start, memory.len()) == (address, len));
        mappings.remove(found.expect("the range is mapped"));
        Ok(())
    }

    fn enable(&mut self) -> Result<()> {
        self.model.lock().1.is_enabled = true;
        Ok(())
    }

    fn interrupt(&self) -> BorrowedFd<'_> {
        self.interrupt.as_fd()
    }
}

impl<D> Drop for FakeFunction<D> {
    fn drop(&mut self) {
        let host = &mut self.model.lock().1;
        (host.mappings, host.is_enabled) = (Vec::new(), false);
    }
}
