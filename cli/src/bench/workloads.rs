//! The workloads. Each does the same steps, on the same kind of memory, as its MPI counterpart.

use std::time::{Duration, Instant};

use anyhow::bail;
use byway::{
    Collective, Element, Endpoint, Error, Gpu, Group, Job, Op, Peer, Rank, RemoteWindow, Result,
    Rights, Source, Strided, Tag, Target, Window,
};

use super::buffers::{Buffers, OnGpu, OnHost, Pair, word};

/// The sends that a stream has in flight.
const IN_FLIGHT: usize = 64;
/// The receives that `deep-match` posts.
const DEPTH: usize = 4096;
/// The blocks of a strided row. Each is followed by a gap as long as itself.
const BLOCKS: usize = 4096;
/// The buffers and the window are as large as the MPI version's, unless a row needs more.
const CAPACITY: usize = 8 << 20;
const WINDOW: usize = 1 << 20;
const MAX_CAPACITY: usize = 1 << 30;
const MAX_KEY: usize = 4096;
/// How long a rank computes while the allreduce of `overlap` is under way.
pub const COMPUTING: Duration = Duration::from_millis(20);

const SIGNAL: Tag = Tag(0);
const DATA: Tag = Tag(1);

/// Does a workload's step this many times.
pub type Step = fn(&mut Bench, u64) -> Result<()>;

/// Makes a [`Step`] of a function that takes any [`Pair`].
macro_rules! on_any_memory {
    ($step:ident) => {
        |bench, steps| match bench.parts() {
            (parts, Buffers::Host(pair)) => $step(parts, pair, steps),
            (parts, Buffers::Gpu(pair)) => $step(parts, pair, steps),
        }
    };
}

#[derive(Clone, Copy)]
pub struct Steps {
    pub step: Step,
    /// The operations in a step.
    pub per_step: usize,
}

#[derive(Clone, Copy)]
pub enum Work {
    Steps(Steps),
    /// [Paged transfers](super::pages), whose sizes are those of a page.
    Pages {
        is_read: bool,
    },
    /// Tries of [`Bench::overlaps`].
    Overlap,
}

#[derive(Clone, Copy)]
pub enum Unit {
    Nanoseconds,
    MessageRate,
    Bandwidth,
    /// The tries that succeeded, in every hundred.
    Share,
}

pub struct Workload {
    pub name: &'static str,
    pub unit: Unit,
    pub work: Work,
    is_one_sided: bool,
    /// If so, it cannot run on a GPU's memory.
    pub is_atomic: bool,
    shape: Shape,
    filled: Filled,
    pub sizes: &'static [usize],
}

/// How a row's bytes lie in a buffer.
#[derive(Clone, Copy)]
enum Shape {
    Whole,
    Word,
    /// A copy for each of [`DEPTH`] receives.
    Repeated,
    /// A part of that size for each rank.
    Parts,
    /// In [`BLOCKS`] blocks.
    Strided,
    /// In no buffer, but in a cache.
    Page,
}

/// The ranks at which a step leaves the other's bytes, or the collective whose result it leaves at both.
#[derive(Clone, Copy)]
enum Filled {
    First,
    Second,
    Both,
    Allreduce,
    Alltoall,
}

impl Workload {
    const fn new(name: &'static str, unit: Unit, work: Work, sizes: &'static [usize]) -> Self {
        let (shape, filled) = (Shape::Whole, Filled::Second);
        Self { name, unit, work, is_one_sided: false, is_atomic: false, shape, filled, sizes }
    }

    const fn timing(
        name: &'static str,
        step: Step,
        per_step: usize,
        sizes: &'static [usize],
    ) -> Self {
        Self::new(name, Unit::Nanoseconds, Work::Steps(Steps { step, per_step }), sizes)
    }

    const fn paged(name: &'static str, is_read: bool) -> Self {
        let (work, sizes) = (Work::Pages { is_read }, &[4 << 10, 32 << 10, 256 << 10]);
        Self::new(name, Unit::Bandwidth, work, sizes).shaped(Shape::Page)
    }

    const fn streaming(name: &'static str, unit: Unit, sizes: &'static [usize]) -> Self {
        Self { unit, ..Self::timing(name, on_any_memory!(stream), IN_FLIGHT, sizes) }
    }

    const fn one_sided(name: &'static str, step: Step, sizes: &'static [usize]) -> Self {
        Self { is_one_sided: true, ..Self::timing(name, step, 1, sizes) }
    }

    const fn atomic(name: &'static str, step: Step, sizes: &'static [usize]) -> Self {
        Self { is_atomic: true, ..Self::one_sided(name, step, sizes) }
    }

    const fn filling(self, filled: Filled) -> Self {
        Self { filled, ..self }
    }

    const fn shaped(self, shape: Shape) -> Self {
        Self { shape, ..self }
    }

    fn is_collective(&self) -> bool {
        matches!(self.filled, Filled::Allreduce | Filled::Alltoall)
    }

    /// Whether it can take a size, and if not, the rule for those that it can.
    pub fn check(&self, bytes: usize, cache: usize) -> Result<(), String> {
        let (unit, most) = match self.shape {
            Shape::Word => return if bytes == 8 { Ok(()) } else { Err("only 8 bytes".into()) },
            Shape::Strided => (8 * BLOCKS, MAX_CAPACITY / self.footprint(1)),
            Shape::Page if bytes == 0 => return Err("pages of at least 8 bytes".into()),
            Shape::Page => (8, cache / 4),
            Shape::Whole | Shape::Repeated | Shape::Parts => (8, MAX_CAPACITY / self.footprint(1)),
        };
        let fits = bytes.is_multiple_of(unit) && bytes <= most;
        fits.then_some(()).ok_or_else(|| format!("multiples of {unit} bytes up to {most}"))
    }

    /// The bytes of a buffer that a row spans.
    fn footprint(&self, bytes: usize) -> usize {
        match self.shape {
            Shape::Whole | Shape::Word => bytes,
            Shape::Repeated => DEPTH * bytes,
            Shape::Parts | Shape::Strided => 2 * bytes,
            Shape::Page => 0,
        }
    }
}

const STRIDED_SIZES: &[usize] = &[BLOCKS * 8, BLOCKS * 64];

pub const WORKLOADS: &[Workload] = &[
    Workload::timing("latency", on_any_memory!(ping_pong), 2, &[8, 256, 4096, 65536, 1 << 20])
        .filling(Filled::Both),
    Workload::streaming("rate", Unit::MessageRate, &[8, 256]),
    Workload::streaming("bandwidth", Unit::Bandwidth, &[4096, 65536, 1 << 20, 4 << 20]),
    Workload::timing("deep-match", on_any_memory!(deep_match), DEPTH, &[8]).shaped(Shape::Repeated),
    Workload::timing("strided-latency", on_any_memory!(strided_ping_pong), 2, STRIDED_SIZES)
        .shaped(Shape::Strided)
        .filling(Filled::Both),
    Workload::timing("allreduce", on_any_memory!(allreduce), 1, &[8, 65536, 4 << 20])
        .filling(Filled::Allreduce),
    Workload::timing("alltoall", on_any_memory!(alltoall), 1, &[256, 1 << 20])
        .shaped(Shape::Parts)
        .filling(Filled::Alltoall),
    Workload::one_sided("put", on_any_memory!(put), &[8, 65536]),
    Workload::one_sided("get", on_any_memory!(get), &[8, 65536]).filling(Filled::First),
    Workload::atomic("fetch-add", fetch_add, &[8]).shaped(Shape::Word),
    Workload::one_sided("strided-put", on_any_memory!(strided_put), STRIDED_SIZES)
        .shaped(Shape::Strided),
    Workload::atomic("strided-accumulate", strided_accumulate, STRIDED_SIZES)
        .shaped(Shape::Strided),
    Workload::paged("read-pages", true),
    Workload::paged("write-pages", false),
    Workload::new("overlap", Unit::Share, Work::Overlap, &[8 << 20]).filling(Filled::Allreduce),
];

/// One rank's side of the benchmark.
pub struct Bench<'j> {
    job: &'j Job,
    peer: Peer,
    buffers: Buffers,
    /// The size of the present row.
    bytes: usize,
    window_len: usize,
    /// Ours, and the peer's.
    windows: Option<(Window, RemoteWindow)>,
}

/// What a step works with, beside its buffers.
#[derive(Clone, Copy)]
struct Parts<'a> {
    endpoint: &'a Endpoint,
    world: &'a Group,
    peer: Peer,
    is_first: bool,
    bytes: usize,
    window: Option<&'a RemoteWindow>,
}

impl<'j> Bench<'j> {
    /// Makes room for these rows, on a GPU if it is given one.
    pub fn new(
        job: &'j Job,
        plan: &[(&Workload, usize)],
        gpu: Option<Gpu>,
        is_registered: bool,
    ) -> anyhow::Result<Self> {
        let peer = job.peer(Rank(1 - job.rank().0))?;
        let (mut capacity, mut window_len) = (CAPACITY, WINDOW);
        for &(workload, bytes) in plan {
            capacity = capacity.max(workload.footprint(bytes));
            if workload.is_one_sided {
                window_len = window_len.max(workload.footprint(bytes));
            }
        }
        let buffers = match gpu {
            Some(gpu) => Buffers::Gpu(OnGpu::new(gpu, capacity)?),
            None => Buffers::Host(OnHost::new(job, capacity, is_registered)?),
        };
        Ok(Self { job, peer, buffers, bytes: 0, window_len, windows: None })
    }

    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// Gets ready for a row.
    pub fn prepare(&mut self, workload: &Workload, bytes: usize) -> anyhow::Result<()> {
        self.bytes = bytes;
        if self.is_verified(workload) {
            let words = (0..workload.footprint(bytes) / 8).map(|at| word(self.job.rank(), at));
            let words = Vec::from_iter(words);
            // A collective must bring the rank's own part too. The others leave it where it is.
            let zeros = workload.is_collective().then(|| vec![0.0; words.len()]);
            self.buffers.fill(&words, zeros.as_ref().unwrap_or(&words))?;
        }
        if workload.is_one_sided && self.windows.is_none() {
            let ours = self.buffers.window(self.job, self.window_len)?;
            self.job.send((self.peer, DATA), ours.key(.., Rights::all())?.as_bytes())?;
            let (key, _) = self.job.recv_vec((self.peer, DATA), MAX_KEY)?;
            self.windows = Some((ours, self.job.attach(&key)?));
        }
        Ok(())
    }

    fn is_verified(&self, workload: &Workload) -> bool {
        workload.is_collective() || matches!(self.buffers, Buffers::Gpu(_))
    }

    /// Checks the result of a collective, and what any row has left in a GPU's memory, the gaps between its blocks
    /// included.
    pub fn verify(&mut self, workload: &Workload) -> anyhow::Result<()> {
        if !self.is_verified(workload) {
            return Ok(());
        }
        self.job.barrier(self.job.world())?;
        let (own, len) = (self.job.rank(), self.bytes / 8);
        let other = Rank(1 - own.0);
        let expected = |index: usize| match (workload.filled, workload.shape) {
            (Filled::Allreduce, _) => word(own, index) + word(other, index),
            (Filled::Alltoall, _) => {
                word(Rank((index / len) as u32), own.0 as usize * len + index % len)
            }
            (Filled::First, _) if own != Rank(0) => word(own, index),
            (Filled::Second, _) if own != Rank(1) => word(own, index),
            (_, Shape::Strided) if index / (len / BLOCKS) % 2 == 1 => word(own, index),
            (_, Shape::Repeated) => word(other, index % len),
            _ => word(other, index),
        };
        let found = self.buffers.received(workload.footprint(self.bytes))?;
        match (0..found.len()).find(|&index| found[index] != expected(index)) {
            Some(index) => bail!("{} left wrong bytes at offset {}", workload.name, 8 * index),
            None => Ok(()),
        }
    }

    /// Starts an allreduce, computes with no call to Byway, and says whether one test then finds it complete.
    ///
    /// That test polls once, which can take the last message of a call but cannot move a long one.
    pub fn overlaps(&mut self) -> Result<bool> {
        let (Parts { endpoint, world, bytes, .. }, buffers) = self.parts();
        let (from, to) = match buffers {
            Buffers::Host(pair) => pair.whole(bytes)?,
            Buffers::Gpu(pair) => pair.whole(bytes)?,
        };
        let sum = Collective::<f64>::allreduce(Op::Sum);
        endpoint.scope(|scope| {
            let mut request = scope.collective(world, &sum, (from, to))?;
            let start = Instant::now();
            while start.elapsed() < COMPUTING {}
            endpoint.test(&mut request).transpose().map(|status| status.is_some())
        })
    }

    fn parts(&mut self) -> (Parts<'_>, &mut Buffers) {
        let parts = Parts {
            endpoint: self.job,
            world: self.job.world(),
            peer: self.peer,
            is_first: self.job.rank() == Rank(0),
            bytes: self.bytes,
            window: self.windows.as_ref().map(|(_, theirs)| theirs),
        };
        (parts, &mut self.buffers)
    }

    /// The same, for an atomic workload.
    fn on_host(&mut self) -> Result<(Parts<'_>, &mut OnHost)> {
        match self.parts() {
            (parts, Buffers::Host(pair)) => Ok((parts, pair)),
            (_, Buffers::Gpu(_)) => Err(Error::Misuse("GPU memory has no atomics")),
        }
    }
}

fn blocks(bytes: usize) -> Result<Strided> {
    Ok(Strided::of::<u8>(bytes / BLOCKS, &[(BLOCKS, 2 * bytes / BLOCKS)])?)
}

#[inline(always)]
fn exchange(
    Parts { endpoint, peer, is_first, .. }: Parts,
    (from, mut to): (Source, Target),
    steps: u64,
) -> Result<()> {
    (0..steps).try_for_each(|_| {
        if is_first {
            endpoint.send((peer, DATA), from)?;
        }
        endpoint.recv((peer, DATA), to.reborrow())?;
        if is_first { Ok(()) } else { endpoint.send((peer, DATA), from) }
    })
}

/// An empty message from the second rank to the first.
fn signal(endpoint: &Endpoint, peer: Peer, is_first: bool) -> Result<()> {
    if is_first {
        endpoint.recv((peer, SIGNAL), Target::EMPTY).map(drop)
    } else {
        endpoint.send((peer, SIGNAL), Source::EMPTY)
    }
}

fn ping_pong(parts: Parts, pair: &mut impl Pair, steps: u64) -> Result<()> {
    exchange(parts, pair.whole(parts.bytes)?, steps)
}

fn strided_ping_pong(parts: Parts, pair: &mut impl Pair, steps: u64) -> Result<()> {
    exchange(parts, pair.blocks(&blocks(parts.bytes)?)?, steps)
}

/// Many sends in flight from one buffer to one buffer, and then an empty reply.
fn stream(parts: Parts, pair: &mut impl Pair, steps: u64) -> Result<()> {
    let Parts { endpoint, peer, is_first, bytes, .. } = parts;
    let (from, mut to) = pair.whole(bytes)?;
    (0..steps).try_for_each(|_| {
        endpoint.scope(|scope| {
            if is_first {
                (0..IN_FLIGHT).try_for_each(|_| scope.send((peer, DATA), from).map(drop))
            } else {
                let landing = scope.landing(to.reborrow());
                (0..IN_FLIGHT).try_for_each(|_| scope.recv_into((peer, DATA), landing).map(drop))
            }
        })?;
        signal(endpoint, peer, is_first)
    })
}

/// Receives posted with distinct tags, and then matched in the opposite order.
fn deep_match(parts: Parts, pair: &mut impl Pair, steps: u64) -> Result<()> {
    let Parts { endpoint, peer, is_first, bytes, .. } = parts;
    let tags = || (0..DEPTH as u64).map(|index| (peer, Tag(2 + index)));
    (0..steps).try_for_each(|_| {
        let (outgoing, slots) = pair.slots(bytes, DEPTH)?;
        if is_first {
            signal(endpoint, peer, is_first)?;
            tags().rev().try_for_each(|to| endpoint.send(to, outgoing))?;
        } else {
            endpoint.scope(|scope| {
                let mut receives = tags().zip(slots);
                receives.try_for_each(|(from, slot)| scope.recv(from, slot).map(drop))?;
                signal(endpoint, peer, is_first)
            })?;
        }
        signal(endpoint, peer, is_first)
    })
}

/// The same collective again and again, from one buffer into the other.
#[inline(always)]
fn repeat<T: Element>(
    Parts { endpoint, world, .. }: Parts,
    collective: Collective<T>,
    (from, mut to): (Source, Target),
    steps: u64,
) -> Result<()> {
    (0..steps).try_for_each(|_| endpoint.collective(world, &collective, (from, to.reborrow())))
}

fn allreduce(parts: Parts, pair: &mut impl Pair, steps: u64) -> Result<()> {
    repeat(parts, Collective::<f64>::allreduce(Op::Sum), pair.whole(parts.bytes)?, steps)
}

/// Each rank gives each rank, itself included, the row's bytes.
fn alltoall(parts: Parts, pair: &mut impl Pair, steps: u64) -> Result<()> {
    repeat(parts, Collective::<u8>::alltoall(), pair.whole(2 * parts.bytes)?, steps)
}

/// The first rank does an operation and flushes it. The second goes on to wait for the result.
#[inline(always)]
fn one_sided(
    parts: Parts,
    steps: u64,
    mut operation: impl FnMut(&Endpoint, &RemoteWindow) -> Result<()>,
) -> Result<()> {
    let Some(window) = parts.window.filter(|_| parts.is_first) else { return Ok(()) };
    (0..steps).try_for_each(|_| {
        operation(parts.endpoint, window)?;
        parts.endpoint.flush(parts.peer)
    })
}

fn put(parts: Parts, pair: &mut impl Pair, steps: u64) -> Result<()> {
    let (from, _) = pair.whole(parts.bytes)?;
    one_sided(parts, steps, |endpoint, window| endpoint.put(window, 0, from))
}

fn get(parts: Parts, pair: &mut impl Pair, steps: u64) -> Result<()> {
    let (_, mut to) = pair.whole(parts.bytes)?;
    one_sided(parts, steps, |endpoint, window| endpoint.get(window, 0, to.reborrow()))
}

fn fetch_add(bench: &mut Bench, steps: u64) -> Result<()> {
    let (parts, pair) = bench.on_host()?;
    let (outgoing, incoming) = pair.doubles();
    one_sided(parts, steps, |endpoint, window| {
        incoming[0] =
            f64::from_bits(endpoint.fetch_op(window, 0, Op::Sum, outgoing[0].to_bits())?);
        Ok(())
    })
}

fn strided_put(parts: Parts, pair: &mut impl Pair, steps: u64) -> Result<()> {
    let layout = blocks(parts.bytes)?;
    let (from, _) = pair.blocks(&layout)?;
    one_sided(parts, steps, |endpoint, window| endpoint.put(window, (0, &layout), from))
}

fn strided_accumulate(bench: &mut Bench, steps: u64) -> Result<()> {
    let (parts, pair) = bench.on_host()?;
    let (layout, (outgoing, _)) = (blocks(parts.bytes)?, pair.doubles());
    one_sided(parts, steps, |endpoint, window| {
        endpoint.accumulate(window, (0, &layout), Op::Sum, (outgoing, &layout))
    })
}
