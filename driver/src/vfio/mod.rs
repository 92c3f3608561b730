//! PCI functions that the kernel has handed over through VFIO.
//!
//! Each has a container of its own, so its device can reach only the memory that is mapped for it.

pub(crate) mod diagnosis;
mod iommu;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use rustix::io::{Errno, pread, pwrite};
use vfio_bindings::bindings::vfio::{VFIO_PCI_CONFIG_REGION_INDEX, VFIO_REGION_INFO_FLAG_MMAP};
use vfio_ioctls::{VfioContainer, VfioDevice};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use self::iommu::Iommu;
use crate::error::{During, Fault};
use crate::pci::{Address, Bar, Function, IoAddress};
use crate::{Error, Result};

const COMMAND: u16 = 0x04;
const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;
const BARS: u8 = 6;

/// A PCI function that is bound to `vfio-pci`.
pub struct Vfio {
    name: String,
    // Dropped in this order: the device goes before its mappings do.
    device: VfioDevice,
    iommu: Iommu,
    interrupt: EventFd,
}

impl Vfio {
    /// Takes the function for this process. Its device can do no DMA until it is enabled.
    pub fn open(address: Address) -> Result<Self> {
        diagnosis::check_bound(address)?;
        let explain = |error| diagnosis::explain(address, error);
        let container = Arc::new(VfioContainer::new(None).map_err(explain)?);
        let device = VfioDevice::new(&address.sysfs(), container.clone(), true).map_err(explain)?;
        let interrupt = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).during("make an eventfd")?;
        let name = format!("vfio/{address}");
        let function = Self { iommu: Iommu::new(container, address), name, device, interrupt };
        function.command(MEMORY_SPACE, BUS_MASTER)?;
        Ok(function)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the device keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.device.as_raw_fd()) }
    }

    /// The library's own accessors hide their errors, so this goes by the descriptor.
    fn config_offset(&self, offset: u16) -> u64 {
        self.device.get_region_offset(VFIO_PCI_CONFIG_REGION_INDEX) + u64::from(offset)
    }

    /// Sets some bits of the command register, and clears others.
    fn command(&self, set: u16, clear: u16) -> Result<()> {
        let mut bytes = [0; 2];
        self.read_config(COMMAND, &mut bytes)?;
        let bytes = (u16::from_le_bytes(bytes) & !clear | set).to_le_bytes();
        whole(pwrite(self.descriptor(), &bytes, self.config_offset(COMMAND)), bytes.len())
            .during("write a NIC's configuration")
    }
}

fn whole(moved: Result<usize, Errno>, len: usize) -> Result<(), Errno> {
    if moved? == len { Ok(()) } else { Err(Errno::IO) }
}

// SAFETY: the IOMMU confines the device to the container's mappings, which end with the container.
unsafe impl Function for Vfio {
    type Bar = Bar;

    fn name(&self) -> &str {
        &self.name
    }

    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> Result<()> {
        let len = bytes.len();
        whole(pread(self.descriptor(), bytes, self.config_offset(offset)), len)
            .during("read a NIC's configuration")
    }

    unsafe fn map_bar(&mut self, index: u8) -> Result<Bar> {
        let region = u32::from(index);
        if index >= BARS || self.device.get_region_flags(region) & VFIO_REGION_INFO_FLAG_MMAP == 0 {
            return Err(Fault("registers in a bank that cannot be mapped").of(&self.name));
        }
        let len = self.device.get_region_size(region) as usize;
        Bar::map(self.descriptor(), self.device.get_region_offset(region), len)
    }

    unsafe fn map_dma(&mut self, memory: *const [u8]) -> Result<IoAddress> {
        // SAFETY: passed on to the caller.
        unsafe { self.iommu.map(memory) }
    }

    fn unmap_dma(&mut self, address: IoAddress, len: usize) -> Result<()> {
        self.iommu.unmap(address, len)
    }

    fn enable(&mut self) -> Result<()> {
        self.command(BUS_MASTER, 0)?;
        self.device.enable_msix(vec![&self.interrupt]).map_err(|error| {
            let remedy = "the device needs MSI-X, and the host interrupt remapping";
            Error::unusable(&self.name, error, remedy)
        })
    }

    fn interrupt(&self) -> BorrowedFd<'_> {
        // SAFETY: the eventfd is open for as long as we are.
        unsafe { BorrowedFd::borrow_raw(self.interrupt.as_raw_fd()) }
    }
}

impl Drop for Vfio {
    fn drop(&mut self) {
        if let Err(error) = self.command(0, BUS_MASTER) {
            tracing::warn!(%error, "cannot stop {}, so the IOMMU will", self.name);
        }
    }
}
