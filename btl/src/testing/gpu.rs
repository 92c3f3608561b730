//! A GPU made of host memory, for tests of the code that uses one.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard};

use byway_process::lock;

use crate::gpu::*;
use crate::{Blocks, Convertor, Error};

/// Set in every address that a mock gives out, so that the CPU faults on it.
const DEVICE_BIT: usize = 1 << 54;

/// What a [`MockGpu`] has been told to do, and what it has done.
#[derive(Debug, Default)]
pub struct GpuState {
    /// Copies end only when they are waited for.
    pub is_held: bool,
    /// Queues fail their copies, and `export` and `import` fail too.
    pub is_broken: bool,
    /// Copies end at once and move nothing, so that only their caller's cost is measured.
    pub is_dry: bool,
    /// How many copies its queues have started.
    pub launches: usize,
    /// How many imports have been made.
    pub imports: usize,
    /// The allocation id of each import that is open.
    pub mapped: Vec<u64>,
    /// The address and length of each allocation, whose id is its index.
    allocations: Vec<(usize, usize)>,
}

/// An [`Accelerator`] whose copies take effect only when they are found to have finished. It has no
/// streams, and no card can reach it.
#[derive(Debug)]
pub struct MockGpu {
    index: usize,
    state: &'static Mutex<GpuState>,
}

impl MockGpu {
    /// Makes a GPU with this index.
    pub fn new(index: usize) -> &'static Self {
        Box::leak(Box::new(Self { index, state: Box::leak(Box::default()) }))
    }

    /// Its controls and counts.
    pub fn state(&self) -> MutexGuard<'static, GpuState> {
        lock(self.state)
    }

    /// Makes an allocation that holds these bytes, and is never freed.
    pub fn allocate(&self, bytes: &[u8]) -> *mut [u8] {
        let address = bytes.to_vec().leak().as_mut_ptr().expose_provenance() | DEVICE_BIT;
        let memory = range((address, bytes.len()));
        self.reallocate(memory);
        memory
    }

    /// Makes a new allocation of part of an old one, as if that had been freed.
    pub fn reallocate(&self, memory: *mut [u8]) {
        self.state().allocations.push((memory.addr(), memory.len()));
    }

    /// The bytes of some of its memory.
    pub fn read(&self, memory: *mut [u8]) -> Vec<u8> {
        self.allocation(memory).expect("it is this GPU's memory");
        // SAFETY: it lies in an allocation, and those are leaked.
        unsafe { std::slice::from_raw_parts(on_host(memory.cast()), memory.len()) }.to_vec()
    }
}

fn range((address, len): (usize, usize)) -> *mut [u8] {
    std::ptr::slice_from_raw_parts_mut(std::ptr::without_provenance_mut(address), len)
}

fn on_host(address: *const u8) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address.expose_provenance() & !DEVICE_BIT)
}

fn check(state: &GpuState) -> Result<(), Error> {
    if state.is_broken { Err(Error::Device("the mock GPU is broken".into())) } else { Ok(()) }
}

/// # Safety
/// The blocks must be valid.
unsafe fn perform(blocks: Blocks) {
    // SAFETY: passed on to the caller.
    blocks.for_each(|from, to| unsafe { on_host(from).copy_to(on_host(to), blocks.len) });
}

struct Queue {
    state: &'static Mutex<GpuState>,
    started: VecDeque<Vec<Blocks>>,
    finished: usize,
}

// SAFETY: the blocks are valid on any thread.
unsafe impl Send for Queue {}

// SAFETY: a copy is made before it is counted, or else never.
unsafe impl CopyQueue for Queue {
    unsafe fn start(&mut self, _: CopyKind, blocks: &[Blocks]) -> Result<(), Error> {
        let mut state = lock(self.state);
        state.launches += 1;
        self.started.push_back(if state.is_dry { Vec::new() } else { blocks.into() });
        Ok(())
    }

    fn finished(&mut self) -> Result<usize, Error> {
        check(&lock(self.state)).inspect_err(|_| self.started.clear())?;
        if !lock(self.state).is_held {
            self.wait();
        }
        Ok(std::mem::take(&mut self.finished))
    }

    fn wait(&mut self) {
        self.finished += self.started.len();
        // SAFETY: whoever started the copies keeps their blocks valid.
        self.started.drain(..).flatten().for_each(|blocks| unsafe { perform(blocks) });
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.wait();
    }
}

struct Mapping(&'static Mutex<GpuState>, u64);

impl Import for Mapping {
    fn memory(&self) -> *mut [u8] {
        range(lock(self.0).allocations[self.1 as usize])
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let mapped = &mut lock(self.0).mapped;
        mapped.remove(mapped.iter().position(|&id| id == self.1).expect("it is open"));
    }
}

// SAFETY: its memory is never freed, and it has no work but its queues'.
unsafe impl Accelerator for MockGpu {
    fn index(&self) -> usize {
        self.index
    }

    fn pci_address(&self) -> &str {
        "0000:00:00.0"
    }

    fn queue(&self) -> Result<Box<dyn CopyQueue>, Error> {
        Ok(Box::new(Queue { state: self.state, started: VecDeque::new(), finished: 0 }))
    }

    unsafe fn pin(&self, _: *mut [u8], owner: Box<dyn Send>) -> Result<Box<dyn Send>, Error> {
        Ok(owner)
    }

    unsafe fn copy(&self, _: CopyKind, _: Convertor, _: Convertor) -> Result<(), Error> {
        Err(Error::Unsupported("a blocking copy"))
    }

    fn fence(&self, _: After) -> Result<Option<Box<dyn Fence>>, Error> {
        Ok(None)
    }

    fn gate(&self, _: Stream) -> Result<Box<dyn Send>, Error> {
        Err(Error::Unsupported("a stream"))
    }

    fn allocation(&self, memory: *mut [u8]) -> Result<Allocation, Error> {
        let (start, end, all) =
            (memory.addr(), memory.addr() + memory.len(), &self.state().allocations);
        let id = all.iter().rposition(|&(base, len)| base <= start && end <= base + len);
        let id = id.ok_or_else(|| Error::Device("that is not the mock GPU's memory".into()))?;
        Ok(Allocation { id: id as u64, memory: range(all[id]) })
    }

    fn export(&self, allocation: Allocation) -> Result<IpcHandle, Error> {
        check(&self.state()).map(|()| zerocopy::transmute!([allocation.id; 9]))
    }

    /// As a real driver does, it fails while an older allocation at that address is mapped.
    unsafe fn import(&self, handle: &IpcHandle) -> Result<Option<Box<dyn Import>>, Error> {
        let ([id, ..], mut state): ([u64; 9], _) = (zerocopy::transmute!(*handle), self.state());
        check(&state)?;
        let (base, len) = state.allocations[id as usize];
        let overlaps = |(other, its_len)| other < base + len && base < other + its_len;
        if state.mapped.iter().any(|&old| old != id && overlaps(state.allocations[old as usize])) {
            return Ok(None);
        }
        state.imports += 1;
        state.mapped.push(id);
        Ok(Some(Box::new(Mapping(self.state, id))))
    }

    fn rdma_support(&self) -> RdmaSupport {
        RdmaSupport::default()
    }

    fn prepare_for_rdma(&self, _: Allocation) -> Result<(), Error> {
        Ok(())
    }

    fn dma_buf(&self, _: *mut [u8]) -> Result<(OwnedFd, usize), Error> {
        Err(Error::Unsupported("a dma-buf"))
    }

    fn flush_rdma_writes(&self) -> Result<(), Error> {
        Ok(())
    }
}
