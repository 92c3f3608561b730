//! The memory of `MPI_Alloc_mem`.
//!
//! A short block comes from the heap. A long one is an arena, which stays registered and which the other ranks of the
//! host map, for windows over it and for long messages.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use byway::Placement;
use byway_pml::Arena;
use byway_process::lock;

use crate::abi::*;
use crate::error::{Result, fail, require};
use crate::info::Info;
use crate::library::Library;

const SHORTEST_ARENA: usize = 64 << 10;
/// Each takes two descriptors.
const MAX_ARENAS: usize = 64;
/// A new arena costs a fault for each page, so those that were freed last are kept, up to this many bytes.
const MAX_SPARE: usize = 64 << 20;
/// No page is smaller.
pub const PAGE: usize = 4096;

enum Block {
    Heap(Layout),
    Arena(Arc<Arena>),
}

struct Blocks {
    by_address: BTreeMap<usize, Block>,
    /// Oldest first.
    spare: Vec<Arc<Arena>>,
    /// How many exist, spare or not.
    arenas: usize,
}

static BLOCKS: Mutex<Blocks> =
    Mutex::new(Blocks { by_address: BTreeMap::new(), spare: Vec::new(), arenas: 0 });

/// A size that the program has given.
pub fn checked_size(size: i64) -> Result<usize> {
    require!(size >= 0, MPI_ERR_SIZE, "`size` is {size}, which is negative");
    Ok(size as usize)
}

/// The alignment that the program asks for, or else that of `malloc`.
pub fn alignment(info: Option<&Info>) -> Result<usize> {
    const KEY: &str = "mpi_minimum_memory_alignment";
    let Some(text) = info.and_then(|it| it.get(KEY)) else { return Ok(16) };
    match text.trim().parse::<usize>() {
        Ok(alignment) if alignment.is_power_of_two() => Ok(alignment.max(16)),
        _ => fail!(MPI_ERR_INFO_VALUE, "{KEY} is `{text}`, which is not a power of two"),
    }
}

impl Blocks {
    fn take_arena(&mut self, library: Library, len: usize) -> Option<Arc<Arena>> {
        let fits = |it: &Arc<Arena>| (len..len.saturating_mul(2)).contains(&it.bytes().len());
        if let Some(at) = self.spare.iter().rposition(fits) {
            return Some(self.spare.remove(at));
        }
        if self.arenas == MAX_ARENAS {
            self.drop_oldest_spare(library)?;
        }
        let arena = Arena::allocate(len, 1, Placement::default()).ok()?;
        let file = arena.file().and_then(|it| it.try_clone_to_owned().ok());
        // SAFETY: the arena is new, and is unregistered before it is dropped.
        let _only_slower = library.with(|core| unsafe { core.register(arena.bytes(), file) });
        self.arenas += 1;
        Some(arena.into())
    }

    fn drop_oldest_spare(&mut self, library: Library) -> Option<()> {
        let arena = (!self.spare.is_empty()).then(|| self.spare.remove(0))?;
        self.drop_arena(Some(library), arena);
        Some(())
    }

    fn drop_arena(&mut self, library: Option<Library>, arena: Arc<Arena>) {
        // SAFETY: the program has freed it, so it has no operation on it.
        library.map(|it| it.worker().with(|core| unsafe { core.unregister(arena.bytes()) }));
        Arc::into_inner(arena).into_iter().for_each(Arena::discard);
        self.arenas -= 1;
    }
}

pub fn allocate(len: usize, alignment: usize) -> Result<*mut u8> {
    let library = Library::get()?;
    let mut blocks = lock(&BLOCKS);
    let is_long = len >= SHORTEST_ARENA && alignment <= PAGE;
    let arena = is_long.then(|| blocks.take_arena(library, len)).flatten();
    let found = arena.map(|it| (it.bytes().cast(), Block::Arena(it))).or_else(|| {
        let layout = Layout::from_size_align(len.max(1), alignment).ok()?;
        // SAFETY: its size is not 0.
        let start = unsafe { std::alloc::alloc(layout) };
        (!start.is_null()).then_some((start, Block::Heap(layout)))
    });
    let Some((start, block)) = found else {
        fail!(MPI_ERR_NO_MEM, "there is no memory for {len} bytes")
    };
    blocks.by_address.insert(start.addr(), block);
    Ok(start)
}

pub fn free(start: *mut u8) -> Result {
    let mut blocks = lock(&BLOCKS);
    match (blocks.by_address.remove(&start.addr()), Library::get().ok()) {
        // SAFETY: it was allocated with this layout, and is no longer listed.
        (Some(Block::Heap(layout)), _) => unsafe { std::alloc::dealloc(start, layout) },
        (Some(Block::Arena(arena)), Some(library)) if arena.bytes().len() <= MAX_SPARE => {
            blocks.spare.push(arena);
            while blocks.spare.iter().map(|it| it.bytes().len()).sum::<usize>() > MAX_SPARE {
                blocks.drop_oldest_spare(library);
            }
        }
        (Some(Block::Arena(arena)), library) => blocks.drop_arena(library, arena),
        (None, _) => {
            require!(start.is_null(), MPI_ERR_BASE, "{start:p} is not a block of MPI_Alloc_mem's")
        }
    }
    Ok(())
}

/// The arena that holds some bytes, if one does, and their offset in it.
pub fn arena_of(start: *mut u8, len: usize) -> Option<(Arc<Arena>, usize)> {
    let blocks = lock(&BLOCKS);
    let (first, Block::Arena(arena)) = blocks.by_address.range(..=start.addr()).next_back()? else {
        return None;
    };
    let offset = start.addr() - first;
    (offset.checked_add(len)? <= arena.bytes().len()).then(|| (arena.clone(), offset))
}
