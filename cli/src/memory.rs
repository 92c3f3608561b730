//! The memory that `bench` and `check` work on: the host's, or a GPU's.

use std::fmt::{Display, Formatter};

use anyhow::{Context, Result};
use byway::{Atomics, Collective, Element, Endpoint, Gpu, Group, Job, Op, Protocols, Window};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    Host,
    Gpu,
}

impl Memory {
    /// Fails if the local ranks that are about to be started would have no such memory. A rank that has been
    /// launched finds that out after it has joined, so that the others do not wait for it.
    pub fn require(self) -> Result<()> {
        if self == Self::Gpu && !Job::is_launched() { gpus().map(drop) } else { Ok(()) }
    }

    /// This rank's GPU, if it is to use one. All ranks call this, and those of one host take its GPUs in turn.
    pub fn choose(self, endpoint: &Endpoint, world: &Group) -> Result<Option<Gpu>> {
        if self == Self::Host {
            return Ok(None);
        }
        let gpus = gpus()?;
        let gpu = gpus[endpoint.split_by_host(world)?.rank().0 as usize % gpus.len()];
        // The first use starts the driver's threads, which must not inherit a benchmark's single CPU.
        gpu.allocate(1).with_context(|| format!("cannot use GPU {}", gpu.index()))?;
        Ok(Some(gpu))
    }
}

/// At least one.
fn gpus() -> Result<Vec<Gpu>> {
    Gpu::all().context("cannot use --memory gpu")
}

/// As [`Endpoint::window_from`], but of the type that a GPU's window has, since the vector is not wanted back.
pub fn heap_window<T: Element>(endpoint: &Endpoint, mut vector: Vec<T>) -> byway::Result<Window> {
    let len = size_of_val(&vector[..]);
    let bytes = std::ptr::slice_from_raw_parts_mut(vector.as_mut_ptr().cast(), len);
    // SAFETY: the elements stay put when the vector moves, and nothing else can reach them.
    unsafe { endpoint.window_keeping(bytes, vector, Atomics::Lock) }
}

/// How often GPU memory took each path.
#[derive(Clone, Copy, Serialize)]
pub struct Paths {
    ipc: u64,
    rdma: u64,
    staged: u64,
}

impl Paths {
    /// What all ranks have added to their counts since `before`. All of them call this.
    pub fn since(job: &Job, before: Protocols) -> Result<Self> {
        let now = job.counters().protocols;
        let mut counts = [
            now.gpu_ipc - before.gpu_ipc,
            now.gpu_rdma - before.gpu_rdma,
            now.gpu_staged - before.gpu_staged,
        ];
        job.collective(job.world(), &Collective::allreduce(Op::Sum), &mut counts)?;
        let [ipc, rdma, staged] = counts;
        Ok(Self { ipc, rdma, staged })
    }
}

/// Names those that were taken.
impl Display for Paths {
    fn fmt(&self, f: &mut Formatter<'_>) -> std::fmt::Result {
        let all = [("ipc", self.ipc), ("rdma", self.rdma), ("staged", self.staged)];
        let taken = all.into_iter().filter(|&(_, count)| count > 0).map(|(name, _)| name);
        f.write_str(&Vec::from_iter(taken).join(", "))
    }
}
