//! What a program sees of a GPU, whoever made it.

use std::any::Any;
use std::{fmt, ptr};

use byway_btl::Error;
use byway_btl::gpu::{GpuBuffer, GpuRef, RdmaSupport, Stream};

use crate::cuda::{self, Device, UserStream};

/// One of this process's GPUs.
///
/// Byway works in the GPU's primary context, as the CUDA runtime and PyTorch do, and leaves the calling
/// thread's context as it was. That context is set up with the first buffer or stream.
#[derive(Clone, Copy)]
pub struct Gpu(GpuRef);

impl Gpu {
    /// Every GPU that this process may use, of which there is at least one. The first call loads the driver.
    ///
    /// # Errors
    /// Says why there is none. A child of `fork` has none if its parent had used one.
    pub fn all() -> Result<Vec<Self>, Error> {
        Ok(Device::all()?.iter().map(|device| Self(device)).collect())
    }

    /// The GPU of this number, as `CUDA_VISIBLE_DEVICES` counts them.
    pub fn get(index: usize) -> Result<Self, Error> {
        Ok(Self(Device::get(index)?))
    }

    /// The GPU that has a buffer.
    pub fn of(buffer: &GpuBuffer) -> Self {
        Self(buffer.gpu())
    }

    /// Whether anything in this process has loaded the driver. It makes no system call.
    pub fn is_driver_loaded() -> bool {
        cuda::is_loaded()
    }

    /// The GPU that has the memory at an address, which may be managed memory. It never loads or starts the
    /// driver, without which there is no such memory.
    pub fn holding(address: u64) -> Option<Self> {
        Device::holding(address).map(|device| Self(device))
    }

    /// Makes a buffer of memory that something else has allocated. `owner` is dropped, on any thread, with
    /// the last handle.
    ///
    /// # Errors
    /// If the range is host memory, runs past its allocation, or is not of its GPU's primary context.
    ///
    /// # Safety
    /// The memory must stay allocated until then, or else for as long as any call or operation uses it.
    pub unsafe fn adopt(
        address: u64,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<GpuBuffer, Error> {
        let memory = cuda::range(address, len);
        // SAFETY: the range is this GPU's, and the caller keeps it allocated.
        Ok(unsafe { GpuBuffer::new(Device::adopting(memory)?, memory, owner) })
    }

    /// Its number among this process's GPUs.
    pub fn index(self) -> usize {
        self.0.index()
    }

    /// The name of its model.
    pub fn name(self) -> &'static str {
        self.device().map_or("unknown", Device::name)
    }

    /// Its PCI address as sysfs spells it, such as `0000:3b:00.0`.
    pub fn pci_address(self) -> &'static str {
        self.0.pci_address()
    }

    /// The bytes of memory that it has in all.
    pub fn memory_size(self) -> usize {
        self.device().map_or(0, Device::memory_size)
    }

    /// How an RDMA card can reach its memory.
    pub fn rdma_support(self) -> RdmaSupport {
        self.0.rdma_support()
    }

    /// Allocates zeroed memory, which other processes and cards can reach.
    ///
    /// Dropping the last handle frees it: at once if the GPU is idle, and otherwise in the background.
    pub fn allocate(self, len: usize) -> Result<GpuBuffer, Error> {
        let (memory, owner) = cuda::allocate(self.device()?.context()?, len)?;
        // SAFETY: only the owner frees the memory.
        Ok(unsafe { GpuBuffer::new(self.0, memory, owner) })
    }

    /// Makes a stream that does not wait for the default stream.
    pub fn create_stream(self) -> Result<OwnedStream, Error> {
        UserStream::new(self.device()?.context()?).map(OwnedStream)
    }

    fn device(self) -> Result<&'static Device, Error> {
        Device::behind(self.0).ok_or(Error::Unsupported("a driver for this GPU"))
    }
}

impl From<Gpu> for GpuRef {
    fn from(gpu: Gpu) -> Self {
        gpu.0
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        ptr::addr_eq(self.0, other.0)
    }
}

impl Eq for Gpu {}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({}, {})", self.index(), self.name())
    }
}

/// A stream from [`Gpu::create_stream`]. Dropping it does not wait for its work.
#[derive(Debug)]
pub struct OwnedStream(UserStream);

impl OwnedStream {
    /// Its handle. That stays valid even after the drop, since the stream is then kept to be given out again.
    pub fn as_stream(&self) -> Stream {
        self.0.handle()
    }

    /// Waits for all that is queued on it.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.0.synchronize()
    }
}

impl From<&OwnedStream> for Stream {
    fn from(stream: &OwnedStream) -> Self {
        stream.as_stream()
    }
}

impl From<&OwnedStream> for byway_btl::gpu::After {
    fn from(stream: &OwnedStream) -> Self {
        Self::Stream(stream.as_stream())
    }
}
