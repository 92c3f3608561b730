//! This rank's part of a window: its memory, of any of the four flavors, and the keys to that.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use byway::{Atomics, GpuBuffer, Placement, Rank, Rights};
use byway_pml::{Arena, ArenaName, KeyId, Memory, Started};
use byway_process::lock;

use super::memory::{self, PAGE, checked_size};
use super::reductions::CUSTOM;
use crate::abi::*;
use crate::arguments::Address;
use crate::collective;
use crate::comm::Comm;
use crate::error::{Error, Result, fail, require};
use crate::gpu;
use crate::library::Library;
use crate::task;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum Flavor {
    Create = MPI_WIN_FLAVOR_CREATE,
    Allocate = MPI_WIN_FLAVOR_ALLOCATE,
    Shared = MPI_WIN_FLAVOR_SHARED,
    /// Its memory is the whole address space. Its first key covers nothing, and serves for locks and to find the rest.
    Dynamic = MPI_WIN_FLAVOR_DYNAMIC,
}

pub struct Exposure {
    library: Library,
    pub flavor: Flavor,
    memory: Arc<Memory>,
    pub key: KeyId,
    /// Where in the memory this rank's part starts.
    start: usize,
    pub size: usize,
    /// The same for every rank, if they share the memory.
    starts: Vec<usize>,
    /// By its address, the end of each region of a dynamic window, and its key.
    attached: Mutex<BTreeMap<usize, (usize, KeyId)>>,
    /// The addresses of those that have no bytes, and so need no key.
    empty: Mutex<Vec<usize>>,
}

fn no_memory(why: byway::Error) -> Error {
    Error::new(MPI_ERR_NO_MEM, format_args!("there is no memory for the window: {why}"))
}

/// A window over the program's own memory.
fn adopt(start: *mut u8, len: usize) -> Result<Memory> {
    let bytes = std::ptr::slice_from_raw_parts_mut(start, len);
    // SAFETY: the program lends what it exposes until it frees or detaches that, which waits for the keys to end.
    Ok(unsafe { Memory::adopt(bytes, Box::new(()), Atomics::Lock) }?)
}

fn on_gpu(base: Address, len: usize) -> Result<Option<GpuBuffer>> {
    // SAFETY: as above.
    unsafe { gpu::adopt(std::ptr::slice_from_raw_parts_mut(base.get(), len)) }
}

fn open_key(library: Library, memory: &Arc<Memory>, range: Range<usize>) -> Result<KeyId> {
    Ok(library.with(|core| core.open_key(None, memory, range, Rights::all()))?.0)
}

/// The addresses of memory that the program offers.
fn checked_range(base: Address, size: i64) -> Result<Range<usize>> {
    let (start, size) = (base.get::<u8>().addr(), checked_size(size)?);
    require!(start != 0 || size == 0, MPI_ERR_ARG, "`base` is null");
    match start.checked_add(size).filter(|&end| end <= isize::MAX as usize || size == 0) {
        Some(end) => Ok(start..end),
        None => fail!(MPI_ERR_SIZE, "{size} bytes at {start:#x} do not fit in the address space"),
    }
}

impl Exposure {
    fn new(
        library: Library,
        flavor: Flavor,
        memory: Memory,
        start: usize,
        size: usize,
    ) -> Result<Self> {
        let memory = Arc::new(memory.with_reductions(&CUSTOM).registered_if_possible());
        let key = open_key(library, &memory, start..start + size)?;
        let (starts, attached, empty) = Default::default();
        Ok(Self { library, flavor, memory, key, start, size, starts, attached, empty })
    }

    pub fn create(library: Library, base: Address, size: i64) -> Result<Self> {
        let size = checked_range(base, size)?.len();
        library.worker().with(|core| core.note_foreign_memory())?;
        let (memory, start) = match memory::arena_of(base.get(), size) {
            Some((arena, start)) => (Memory::within(arena, 0, Atomics::Lock)?, start),
            None => match on_gpu(base, size)? {
                Some(buffer) => (Memory::on_gpu(buffer)?, 0),
                None => (adopt(base.get(), size)?, 0),
            },
        };
        Self::new(library, Flavor::Create, memory, start, size)
    }

    pub fn allocate(library: Library, size: i64, alignment: usize) -> Result<Self> {
        let size = checked_size(size)?;
        let len = size.saturating_add(alignment.saturating_sub(PAGE));
        let memory =
            Memory::allocate(len, Placement::default(), Atomics::Lock).map_err(no_memory)?;
        let start = memory.bytes().cast::<u8>().align_offset(alignment);
        Self::new(library, Flavor::Allocate, memory, start, size)
    }

    pub fn dynamic(library: Library) -> Result<Self> {
        let everything = std::ptr::with_exposed_provenance_mut(0);
        library.worker().with(|core| core.note_foreign_memory())?;
        let memory = adopt(everything, isize::MAX as usize)?.searchable();
        Self::new(library, Flavor::Dynamic, memory, 0, 0)
    }

    /// Rank 0 makes one arena for all, with a mutex for each. The parts lie side by side, unless all ranks let each
    /// start on a page.
    pub fn shared(comm: &Comm, size: i64, may_pad: bool) -> Result<Self> {
        let (library, rank, ranks) = (comm.library, comm.rank() as usize, comm.size());
        let host = library.worker().with(|core| core.host())?;
        let own = [[host, size.max(0) as u64, may_pad.into()]];
        let all = task::block_on(library, collective::allgather(library, &comm.group, &own))?;
        if let Some(other) = all.iter().position(|it| it[0] != host) {
            fail!(MPI_ERR_RMA_SHARED, "rank {other} is on another host, so it can share no memory");
        }
        let unit = if all.iter().all(|it| it[2] != 0) { PAGE } else { 1 };
        let (mut starts, mut len) = (Vec::new(), 0_usize);
        for &[_, size, _] in &all {
            starts.push(len);
            len = len.saturating_add((size as usize).next_multiple_of(unit));
        }

        let made = (rank == 0).then(|| Arena::allocate(len, ranks, Placement::default()));
        let name = made.iter().flatten().find_map(Arena::name);
        let mut name = name.unwrap_or_default();
        task::block_on(library, collective::broadcast(library, &comm.group, Rank(0), &mut name))?;
        let arena = match made {
            Some(made) => made.map_err(no_memory),
            None if name == ArenaName::default() => {
                let cause = format_args!("rank 0 could not make {len} bytes of shared memory");
                Err(Error::new(MPI_ERR_NO_MEM, cause))
            }
            None => Arena::open(name, len).map_err(|why| Error::new(MPI_ERR_RMA_SHARED, why)),
        };
        // The others open it through rank 0's descriptor, which must last until they have.
        collective::meet(comm)?;
        let memory = Memory::within(arena?.sparing_descriptors().into(), rank, Atomics::Lock)?;
        let mut exposure =
            Self::new(library, Flavor::Shared, memory, starts[rank], checked_size(size)?)?;
        exposure.starts = starts;
        Ok(exposure)
    }

    fn at(&self, offset: usize) -> *mut c_void {
        self.memory.bytes().cast::<c_void>().wrapping_byte_add(offset)
    }

    pub fn base(&self) -> *mut c_void {
        self.at(self.start)
    }

    /// Where a rank's part is, if the memory is shared.
    pub fn base_of(&self, rank: usize) -> Option<*mut c_void> {
        self.starts.get(rank).map(|&start| self.at(start))
    }

    fn check_dynamic(&self) -> Result {
        require!(self.flavor == Flavor::Dynamic, MPI_ERR_RMA_FLAVOR, "the window is not dynamic");
        Ok(())
    }

    pub fn attach(&self, base: Address, size: i64) -> Result {
        self.check_dynamic()?;
        let (range, mut attached) = (checked_range(base, size)?, lock(&self.attached));
        let Range { start, end } = range;
        if range.is_empty() {
            lock(&self.empty).push(start);
            return Ok(());
        }
        let is_on_host = on_gpu(base, range.len())?.is_none();
        require!(is_on_host, MPI_ERR_RMA_ATTACH, "a dynamic window cannot have a GPU's memory");
        let overlaps = attached.range(..end).next_back().is_some_and(|(_, it)| it.0 > start);
        require!(
            !overlaps,
            MPI_ERR_RMA_ATTACH,
            "the memory at {start:#x} overlaps some that is attached"
        );
        let key = open_key(self.library, &self.memory, range);
        attached.insert(start, (end, key.map_err(|why| Error::new(MPI_ERR_RMA_ATTACH, why))?));
        Ok(())
    }

    pub fn detach(&self, base: Address) -> Result {
        self.check_dynamic()?;
        let start = base.get::<u8>().addr();
        let found = lock(&self.attached).remove(&start);
        if let Some((_, key)) = found {
            return self.revoke(&[key]);
        }
        let was_empty = lock(&self.empty).extract_if(.., |it| *it == start).next().is_some();
        require!(was_empty, MPI_ERR_BASE, "no memory is attached at {start:#x}");
        Ok(())
    }

    fn revoke(&self, keys: &[KeyId]) -> Result {
        if let Started::Pending(id) = self.library.with(|core| core.revoke(keys))? {
            task::finish(self.library, id)??;
        }
        Ok(())
    }

    pub fn revoke_all(&self) -> Result {
        self.revoke(&self.library.worker().with(|core| core.keys_to(&self.memory))?)
    }
}

/// It still has a key only if the window could not be made, and then no rank has attached that.
impl Drop for Exposure {
    fn drop(&mut self) {
        let _forked = self.library.worker().with(|core| {
            let started = core.revoke(&core.keys_to(&self.memory));
            core.forget(started);
        });
    }
}
