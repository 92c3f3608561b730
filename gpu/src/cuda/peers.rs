//! Reaching memory that is not our context's: another process's, or another GPU's in this process.
//!
//! Either may need peer access, and enabling that may wait for every stream. The driver enables it with the
//! first mapping of a GPU's memory, and may disable it with the last.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use byway_btl::Error;
use byway_btl::gpu::{Import, IpcHandle};
use byway_process::lock;

use super::context::Context;
use super::library::{Fault, output};
use super::memory::range;
use super::reaper::{self, Chore, Held, MOMENT};
use super::sys::*;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    /// The reaper has yet to try.
    Asked,
    Refused,
    Enabled,
    /// It may be an import that has enabled it, so it could end between a look here and a launch.
    Borrowed,
}

/// Whether the first GPU's kernels can reach the second's memory, by their indices.
static ACCESS: Mutex<BTreeMap<(usize, usize), Access>> = Mutex::new(BTreeMap::new());

/// By our GPU's index and the place of the memory's GPU. Each open mapping holds a clone.
static SOURCES: Mutex<BTreeMap<(usize, Place), Arc<()>>> = Mutex::new(BTreeMap::new());

/// Names a GPU to every process on the host.
pub type Place = [u8; 8];

/// Our handle is the driver's, and then the place of the memory's GPU.
pub fn handle(CUipcMemHandle(driver): CUipcMemHandle, place: Place) -> IpcHandle {
    std::array::from_fn(|at| *driver.get(at).unwrap_or_else(|| &place[at - driver.len()]))
}

/// Whether a context's kernels can reach a peer's memory. There is no answer while the reaper is held up, or
/// while the access is borrowed.
pub fn has_access(context: &'static Context, peer: &'static Context) -> Option<bool> {
    let pair = (context.index, peer.index);
    let mut known = lock(&ACCESS);
    if known.get(&pair).is_none() {
        known.insert(pair, Access::Asked);
        drop(known);
        let chore = Chore::new(context, 0, move |driver| {
            // SAFETY: both contexts are retained for good.
            let access = match unsafe { driver.cuCtxEnablePeerAccess(peer.handle, 0) } {
                Ok(()) => Access::Enabled,
                Err(it) if it.code == Some(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {
                    if has_imports(context) { Access::Borrowed } else { Access::Enabled }
                }
                Err(_) => Access::Refused,
            };
            lock(&ACCESS).insert(pair, access);
            Ok(())
        });
        Held::new(chore).release();
        known = lock(&ACCESS);
    }
    match known.get(&pair)? {
        Access::Asked | Access::Borrowed => None,
        Access::Refused => Some(false),
        Access::Enabled => Some(true),
    }
}

fn has_imports(context: &Context) -> bool {
    lock(&SOURCES).iter().any(|(&(gpu, _), it)| gpu == context.index && Arc::strong_count(it) > 1)
}

pub struct Imported {
    memory: (CUdeviceptr, usize),
    _held: Held,
}

impl Imported {
    /// As [`Accelerator::import`](byway_btl::gpu::Accelerator::import), for the GPU that is `here`.
    ///
    /// # Safety
    /// The handle must be of an allocation that still exists.
    pub unsafe fn new(
        (context, here): (&'static Context, Place),
        handle: &IpcHandle,
    ) -> Result<Option<Self>, Error> {
        const LATER: Error = Error::Unsupported("a mapping that would wait for the GPU's work");
        const ACTION: &str = "map another process's memory";
        if let Some((_held, address, len)) = Held::reprieve(context, handle) {
            return Ok(Some(Self { memory: (address, len), _held }));
        }
        // The driver refuses to map an address that the peer has reused while the old mapping is open.
        let is_settled = reaper::settle(MOMENT);
        let opaque = CUipcMemHandle(*handle.first_chunk().expect("ours is the longer"));
        let there: Place = *handle.last_chunk().expect("it is longer than a place");
        let source = {
            let mut sources = lock(&SOURCES);
            sources.retain(|_, it| Arc::strong_count(it) > 1);
            sources.entry((context.index, there)).or_default().clone()
        };
        if there != here && Arc::strong_count(&source) == 2 && reaper::is_gated() {
            return Err(LATER);
        }
        let opened = context.run(ACTION, |driver| {
            let flags = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
            // SAFETY: the caller vouches for the handle.
            match output(|it| unsafe { driver.cuIpcOpenMemHandle_v2(it, opaque, flags) }) {
                Err(Fault { code: Some(CUDA_ERROR_ALREADY_MAPPED), .. }) => Ok(None),
                opened => opened.map(Some),
            }
        })?;
        let Some(address) = opened else { return if is_settled { Ok(None) } else { Err(LATER) } };

        let len = context.extent(address).map(|(base, len)| len - (address - base) as usize);
        let mut close = Chore::new(context, *len.as_ref().unwrap_or(&0), move |driver| {
            lock(&ACCESS).retain(|_, it| *it != Access::Borrowed);
            drop(source);
            // SAFETY: the driver counts opens, and this undoes ours after its last use.
            unsafe { driver.cuIpcCloseMemHandle(address) }
        });
        close.import = Some((*handle, address));
        let _held = Held::new(close);
        Ok(Some(Self { memory: (address, len?), _held }))
    }
}

impl Import for Imported {
    fn memory(&self) -> *mut [u8] {
        range(self.memory.0, self.memory.1)
    }
}
