//! The driver's GPUs. Listing them makes no context, which would take hundreds of megabytes on each.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Mutex, OnceLock};
use std::{fmt, ptr};

use byway_btl::gpu::*;
use byway_btl::{Convertor, Error};
use byway_process::{Origin, Plugged, lock};

use super::context::{Context, FORKED};
use super::gate::Gate;
use super::library::{self, Driver, Fault, output, refusal};
use super::memory::{self, Pointer};
use super::peers::{self, Imported, Place};
use super::queue::Queue;
use super::sys::*;
use super::{bounce, fence};

/// One of these exists while a peer-memory module is loaded.
const PEER_MEMORY: [&str; 3] = [
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem_nc/version",
];

/// No gate shuts while more than this fraction of the GPU's memory waits to be released.
const BACKLOG_SHARE: usize = 8;

/// The driver answers `cuInit` the same way for the life of a process, so a failure is kept too.
static DEVICES: OnceLock<(Origin, Result<Vec<Device>, String>)> = OnceLock::new();

pub struct Device {
    driver: &'static Driver,
    handle: CUdevice,
    index: usize,
    name: String,
    pci_address: String,
    place: Place,
    memory_size: usize,
    has_peers: bool,
    /// Whether kernels find the GPU's memory and pinned memory at the addresses that the host knows.
    is_unified: bool,
    rdma: RdmaSupport,
    needs_flush: bool,
    context: OnceLock<&'static Context>,
    opening: Mutex<()>,
}

impl Device {
    pub fn all() -> Result<&'static [Self], Error> {
        let driver = library::load()?;
        match DEVICES.get_or_init(|| (Origin::here(), Self::list(driver))) {
            (_, Err(cause)) => Err(refusal(format!("there is no GPU: {cause}"))),
            (origin, Ok(devices)) if origin.is_here() => Ok(devices),
            _ => Err(refusal(FORKED)),
        }
    }

    fn list(driver: &'static Driver) -> Result<Vec<Self>, String> {
        const NONE: &str = "see `nvidia-smi` and CUDA_VISIBLE_DEVICES";
        let _plugged = Plugged::streams();
        // SAFETY: the calls only store their results.
        let count =
            unsafe { driver.cuInit(0).and_then(|()| output(|it| driver.cuDeviceGetCount(it))) };
        let devices: Result<Vec<_>, _> = count
            .and_then(|count| (0..count).map(|it| Self::describe(driver, it, count)).collect());
        match devices {
            Ok(devices) if devices.is_empty() => Err(format!("the driver lists none; {NONE}")),
            Ok(devices) => Ok(devices),
            Err(fault) => Err(match fault.code {
                Some(CUDA_ERROR_NO_DEVICE) => format!("{fault}; {NONE}"),
                Some(CUDA_ERROR_NOT_INITIALIZED) => format!("{fault} (likely cause: {FORKED})"),
                Some(CUDA_ERROR_STUB_LIBRARY) => {
                    format!("{fault}; take the toolkit's `stubs` folder out of LD_LIBRARY_PATH")
                }
                _ => fault.to_string(),
            }),
        }
    }

    fn describe(driver: &'static Driver, ordinal: c_int, count: c_int) -> Result<Self, Fault> {
        // SAFETY: it only stores the handle.
        let handle = output(|it| unsafe { driver.cuDeviceGet(it, ordinal) })?;
        let text = |call: unsafe fn(&Driver, *mut c_char, c_int, CUdevice) -> Result<(), Fault>| {
            let mut text = [0_u8; 256];
            // SAFETY: it stores no more than the length, which leaves the last null alone.
            unsafe { call(driver, text.as_mut_ptr().cast(), text.len() as c_int - 1, handle) }?;
            Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
        };
        // A driver has none of a feature that is newer than itself.
        let attribute = |name| {
            // SAFETY: it only stores the value.
            output(|it| unsafe { driver.cuDeviceGetAttribute(it, name, handle) }).unwrap_or(0)
                as c_uint
        };
        let needs_flush = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
            < CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
        let can_flush = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)
            & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST
            != 0;
        let has_rdma = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0
            && (can_flush || !needs_flush);
        let pci_address = as_in_sysfs(&text(Driver::cuDeviceGetPCIBusId)?);
        let digits = pci_address.chars().filter_map(|it| it.to_digit(16));
        Ok(Self {
            driver,
            handle,
            index: ordinal as usize,
            name: text(Driver::cuDeviceGetName)?,
            place: digits.fold(0_u64, |all, digit| all << 4 | u64::from(digit)).to_le_bytes(),
            pci_address,
            // SAFETY: it only stores the size.
            memory_size: output(|it| unsafe { driver.cuDeviceTotalMem_v2(it, handle) })?,
            has_peers: count > 1,
            is_unified: attribute(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) != 0
                && attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) != 0,
            rdma: RdmaSupport {
                dma_buf: has_rdma && attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
                peer_memory: has_rdma && PEER_MEMORY.iter().any(|path| Path::new(path).exists()),
            },
            needs_flush,
            context: OnceLock::new(),
            opening: Mutex::default(),
        })
    }

    pub fn get(index: usize) -> Result<&'static Self, Error> {
        let all = Self::all()?;
        all.get(index).ok_or_else(|| {
            let count = all.len();
            refusal(format!(
                "there is no GPU {index}: this process has {count}, counted from 0; see \
                 CUDA_VISIBLE_DEVICES"
            ))
        })
    }

    /// The device that a reference leads to, if it is one of these.
    pub fn behind(gpu: GpuRef) -> Option<&'static Self> {
        DEVICES.get()?.1.as_ref().ok()?.get(gpu.index()).filter(|&it| ptr::addr_eq(it, gpu))
    }

    pub fn holding(address: u64) -> Option<&'static Self> {
        if !library::is_loaded() || DEVICES.get().is_some_and(|(origin, _)| !origin.is_here()) {
            return None;
        }
        // The query fails unless something has initialised the driver.
        Self::get(Pointer::query(library::load().ok()?, address).ok()??.gpu).ok()
    }

    /// The device that has all of `memory`, ready to use it.
    pub fn adopting(memory: *mut [u8]) -> Result<&'static Self, Error> {
        Self::all()?;
        let address = memory.addr() as u64;
        // An empty range may lie just past the end of its allocation.
        let last = address.wrapping_sub(memory.is_empty().into());
        let found = [address, last].into_iter().find_map(|at| Some((Self::holding(at)?, at)));
        let Some((device, address)) = found else {
            return Err(refusal(format!(
                "{address:#x} is not in a GPU's memory (likely cause: it is host memory, or has been \
                 freed)"
            )));
        };
        device.allocation(memory::range(address, memory.len())).map(|_| device)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn memory_size(&self) -> usize {
        self.memory_size
    }

    /// Opens the context at its first use. A failure, such as a full memory, may not last.
    pub fn context(&self) -> Result<&'static Context, Error> {
        if let Some(context) = self.context.get().filter(|it| it.is_here()) {
            return Ok(context);
        }
        Self::all()?;
        if !self.is_unified {
            let (index, name) = (self.index, &self.name);
            return Err(refusal(format!(
                "GPU {index} ({name}) cannot use the host's addresses for pinned memory, as Byway needs"
            )));
        }
        let _opening = lock(&self.opening);
        if let Some(context) = self.context.get() {
            return Ok(context);
        }
        let context = Context::open(self.driver, self.index, self.handle)?;
        Ok(self.context.get_or_init(|| context))
    }
}

/// The driver writes capitals, and in some releases eight digits of domain.
fn as_in_sysfs(address: &str) -> String {
    let address = address.to_ascii_lowercase();
    let Some((domain, rest)) = address.split_once(':') else { return address };
    format!("{:0>4}:{rest}", domain.trim_start_matches('0'))
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.index, self.name)
    }
}

// SAFETY: each method does as the contract says, by the driver's documentation.
unsafe impl Accelerator for Device {
    fn index(&self) -> usize {
        self.index
    }

    fn pci_address(&self) -> &str {
        &self.pci_address
    }

    fn queue(&self) -> Result<Box<dyn CopyQueue>, Error> {
        Ok(Box::new(Queue::new(self.context()?, self.has_peers)))
    }

    unsafe fn pin(&self, memory: *mut [u8], owner: Box<dyn Send>) -> Result<Box<dyn Send>, Error> {
        // SAFETY: passed on to the caller.
        Ok(Box::new(unsafe { memory::pin(self.context()?, memory, owner) }?))
    }

    unsafe fn copy(&self, kind: CopyKind, to: Convertor, from: Convertor) -> Result<(), Error> {
        let context = self.context()?;
        // SAFETY: passed on to the caller.
        unsafe { bounce::copy(context, Queue::new(context, self.has_peers), kind, to, from) }
    }

    fn fence(&self, after: After) -> Result<Option<Box<dyn Fence>>, Error> {
        Ok(fence::fence(self.context()?, after)?.map(|event| Box::new(event) as _))
    }

    fn gate(&self, stream: Stream) -> Result<Box<dyn Send>, Error> {
        Ok(Box::new(Gate::new(self.context()?, stream, self.memory_size / BACKLOG_SHARE)?))
    }

    fn allocation(&self, memory: *mut [u8]) -> Result<Allocation, Error> {
        memory::allocation(self.context()?, memory)
    }

    fn export(&self, allocation: Allocation) -> Result<IpcHandle, Error> {
        memory::export(self.context()?, allocation).map(|it| peers::handle(it, self.place))
    }

    unsafe fn import(&self, handle: &IpcHandle) -> Result<Option<Box<dyn Import>>, Error> {
        // SAFETY: passed on to the caller.
        let import = unsafe { Imported::new((self.context()?, self.place), handle) }?;
        Ok(import.map(|it| Box::new(it) as _))
    }

    fn rdma_support(&self) -> RdmaSupport {
        self.rdma
    }

    fn prepare_for_rdma(&self, allocation: Allocation) -> Result<(), Error> {
        memory::prepare_for_rdma(self.context()?, allocation)
    }

    fn dma_buf(&self, memory: *mut [u8]) -> Result<(OwnedFd, usize), Error> {
        memory::dma_buf(self.context()?, memory)
    }

    fn flush_rdma_writes(&self) -> Result<(), Error> {
        if !self.needs_flush {
            return Ok(());
        }
        // SAFETY: it takes nothing but flags.
        self.context()?.run("make a card's writes visible", |driver| unsafe {
            driver.cuFlushGPUDirectRDMAWrites(
                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
            )
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pci_address_is_spelt_as_in_sysfs() {
        let spelt =
            ["0000:3B:00.0", "00000000:3B:00.0", "00010000:01:00.0"].map(super::as_in_sysfs);
        assert_eq!(spelt, ["0000:3b:00.0", "0000:3b:00.0", "10000:01:00.0"]);
    }
}
