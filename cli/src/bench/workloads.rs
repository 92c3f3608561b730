//! The workloads. Each does the same steps, on the same kind of memory, as its MPI counterpart.

use std::hint::black_box;

use byway::{
    Endpoint, Job, Op, Peer, Rank, Registered, RemoteWindow, Result, Rights, Source, Strided, Tag,
    Target, Window,
};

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
const PAGE: usize = 4096;

const SIGNAL: Tag = Tag(0);
const DATA: Tag = Tag(1);

/// Does a workload's step this many times.
pub type Step = fn(&mut Bench, u64) -> Result<()>;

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
}

#[derive(Clone, Copy)]
pub enum Unit {
    Nanoseconds,
    MessageRate,
    Bandwidth,
}

pub struct Workload {
    pub name: &'static str,
    pub unit: Unit,
    pub work: Work,
    is_one_sided: bool,
    shape: Shape,
    pub sizes: &'static [usize],
}

/// How a row's bytes lie in a buffer.
#[derive(Clone, Copy)]
enum Shape {
    Whole,
    Word,
    /// A copy for each of [`DEPTH`] receives.
    Repeated,
    /// In [`BLOCKS`] blocks.
    Strided,
    /// In no buffer, but in a cache.
    Page,
}

impl Workload {
    const fn timing(
        name: &'static str,
        step: Step,
        per_step: usize,
        sizes: &'static [usize],
    ) -> Self {
        let (unit, work) = (Unit::Nanoseconds, Work::Steps(Steps { step, per_step }));
        Self { name, unit, work, is_one_sided: false, shape: Shape::Whole, sizes }
    }

    const fn paged(name: &'static str, is_read: bool) -> Self {
        let (work, sizes) = (Work::Pages { is_read }, &[4 << 10, 32 << 10, 256 << 10]);
        Self { name, unit: Unit::Bandwidth, work, is_one_sided: false, shape: Shape::Page, sizes }
    }

    const fn streaming(name: &'static str, unit: Unit, sizes: &'static [usize]) -> Self {
        Self { unit, ..Self::timing(name, stream, IN_FLIGHT, sizes) }
    }

    const fn one_sided(name: &'static str, step: Step, sizes: &'static [usize]) -> Self {
        Self { is_one_sided: true, ..Self::timing(name, step, 1, sizes) }
    }

    const fn shaped(self, shape: Shape) -> Self {
        Self { shape, ..self }
    }

    /// Whether it can take a size, and if not, the rule for those that it can.
    pub fn check(&self, bytes: usize, cache: usize) -> Result<(), String> {
        let (unit, most) = match self.shape {
            Shape::Word => return if bytes == 8 { Ok(()) } else { Err("only 8 bytes".into()) },
            Shape::Strided => (8 * BLOCKS, MAX_CAPACITY / self.footprint(1)),
            Shape::Page if bytes == 0 => return Err("pages of at least 8 bytes".into()),
            Shape::Page => (8, cache / 4),
            Shape::Whole | Shape::Repeated => (8, MAX_CAPACITY / self.footprint(1)),
        };
        let fits = bytes.is_multiple_of(unit) && bytes <= most;
        fits.then_some(()).ok_or_else(|| format!("multiples of {unit} bytes up to {most}"))
    }

    /// The bytes of a buffer that a row spans.
    fn footprint(&self, bytes: usize) -> usize {
        match self.shape {
            Shape::Whole | Shape::Word => bytes,
            Shape::Repeated => DEPTH * bytes,
            Shape::Strided => 2 * bytes,
            Shape::Page => 0,
        }
    }
}

const STRIDED_SIZES: &[usize] = &[BLOCKS * 8, BLOCKS * 64];

pub const WORKLOADS: &[Workload] = &[
    Workload::timing("latency", ping_pong, 2, &[8, 256, 4096, 65536, 1 << 20]),
    Workload::streaming("rate", Unit::MessageRate, &[8, 256]),
    Workload::streaming("bandwidth", Unit::Bandwidth, &[4096, 65536, 1 << 20, 4 << 20]),
    Workload::timing("deep-match", deep_match, DEPTH, &[8]).shaped(Shape::Repeated),
    Workload::timing("strided-latency", strided_ping_pong, 2, STRIDED_SIZES).shaped(Shape::Strided),
    Workload::one_sided("put", put, &[8, 65536]),
    Workload::one_sided("get", get, &[8, 65536]),
    Workload::one_sided("fetch-add", fetch_add, &[8]).shaped(Shape::Word),
    Workload::one_sided("strided-put", strided_put, STRIDED_SIZES).shaped(Shape::Strided),
    Workload::one_sided("strided-accumulate", strided_accumulate, STRIDED_SIZES)
        .shaped(Shape::Strided),
    Workload::paged("read-pages", true),
    Workload::paged("write-pages", false),
];

/// Memory that starts on a page, and whose pages all exist.
enum Buffer {
    Heap(Vec<f64>),
    Registered(Registered<f64>),
}

impl Buffer {
    fn new(job: &Job, capacity: usize, is_registered: bool) -> Result<Self> {
        let mut buffer = match is_registered {
            true => Self::Registered(job.allocate(capacity / 8)?),
            // Were the zero known, the allocator would hand out one shared page of them.
            false => Self::Heap(vec![1.0; (capacity + PAGE) / 8]),
        };
        black_box(buffer.doubles()).fill(0.0);
        Ok(buffer)
    }

    fn doubles(&mut self) -> &mut [f64] {
        let all = match self {
            Self::Heap(doubles) => &mut doubles[..],
            Self::Registered(doubles) => doubles,
        };
        let start = all.as_ptr().align_offset(PAGE);
        &mut all[start..]
    }
}

/// One rank's side of the benchmark.
pub struct Bench<'j> {
    job: &'j Job,
    peer: Peer,
    outgoing: Buffer,
    incoming: Buffer,
    /// The size of the present row.
    bytes: usize,
    window_len: usize,
    /// Ours, and the peer's.
    windows: Option<(Window, RemoteWindow)>,
}

/// What a step works with.
struct Parts<'a> {
    endpoint: &'a Endpoint,
    peer: Peer,
    is_first: bool,
    /// In doubles, as every size is a multiple of 8 bytes.
    len: usize,
    outgoing: &'a [f64],
    incoming: &'a mut [f64],
    window: Option<&'a RemoteWindow>,
}

impl<'j> Bench<'j> {
    /// Makes room for these rows.
    pub fn new(job: &'j Job, plan: &[(&Workload, usize)], is_registered: bool) -> Result<Self> {
        let peer = job.peer(Rank(1 - job.rank().0))?;
        let (mut capacity, mut window_len) = (CAPACITY, WINDOW);
        for &(workload, bytes) in plan {
            capacity = capacity.max(workload.footprint(bytes));
            if workload.is_one_sided {
                window_len = window_len.max(workload.footprint(bytes));
            }
        }
        let buffer = || Buffer::new(job, capacity, is_registered);
        let (outgoing, incoming) = (buffer()?, buffer()?);
        Ok(Self { job, peer, outgoing, incoming, bytes: 0, window_len, windows: None })
    }

    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// Gets ready for a row.
    pub fn prepare(&mut self, workload: &Workload, bytes: usize) -> Result<()> {
        self.bytes = bytes;
        if workload.is_one_sided && self.windows.is_none() {
            let ours = self.job.window(self.window_len)?;
            ours.write(0, &self.outgoing.doubles()[..self.window_len / 8])?;
            self.job.send((self.peer, DATA), ours.key(.., Rights::all())?.as_bytes())?;
            let (key, _) = self.job.recv_vec((self.peer, DATA), PAGE)?;
            self.windows = Some((ours, self.job.attach(&key)?));
        }
        Ok(())
    }

    fn parts(&mut self) -> Parts<'_> {
        Parts {
            endpoint: self.job,
            peer: self.peer,
            is_first: self.job.rank() == Rank(0),
            len: self.bytes / 8,
            outgoing: self.outgoing.doubles(),
            incoming: self.incoming.doubles(),
            window: self.windows.as_ref().map(|(_, theirs)| theirs),
        }
    }
}

fn blocks(len: usize) -> Result<Strided> {
    Ok(Strided::of::<f64>(len / BLOCKS, &[(BLOCKS, 2 * len / BLOCKS)])?)
}

#[inline(always)]
fn exchange(
    endpoint: &Endpoint,
    peer: Peer,
    is_first: bool,
    from: Source,
    to: Target,
) -> Result<()> {
    if is_first {
        endpoint.send((peer, DATA), from)?;
    }
    endpoint.recv((peer, DATA), to)?;
    if is_first { Ok(()) } else { endpoint.send((peer, DATA), from) }
}

/// An empty message from the second rank to the first.
fn signal(endpoint: &Endpoint, peer: Peer, is_first: bool) -> Result<()> {
    if is_first {
        endpoint.recv((peer, SIGNAL), Target::EMPTY).map(drop)
    } else {
        endpoint.send((peer, SIGNAL), Source::EMPTY)
    }
}

fn ping_pong(bench: &mut Bench, steps: u64) -> Result<()> {
    let Parts { endpoint, peer, is_first, len, outgoing, incoming, .. } = bench.parts();
    let (from, to) = (&outgoing[..len], &mut incoming[..len]);
    (0..steps).try_for_each(|_| exchange(endpoint, peer, is_first, from.into(), to.into()))
}

fn strided_ping_pong(bench: &mut Bench, steps: u64) -> Result<()> {
    let Parts { endpoint, peer, is_first, len, outgoing, incoming, .. } = bench.parts();
    let layout = blocks(len)?;
    let from = Source::strided(outgoing, &layout)?;
    (0..steps).try_for_each(|_| {
        exchange(endpoint, peer, is_first, from, Target::strided(incoming, &layout)?)
    })
}

/// Many sends in flight from one buffer to one buffer, and then an empty reply.
fn stream(bench: &mut Bench, steps: u64) -> Result<()> {
    let Parts { endpoint, peer, is_first, len, outgoing, incoming, .. } = bench.parts();
    (0..steps).try_for_each(|_| {
        endpoint.scope(|scope| {
            if is_first {
                (0..IN_FLIGHT)
                    .try_for_each(|_| scope.send((peer, DATA), &outgoing[..len]).map(drop))
            } else {
                let landing = scope.landing(&mut incoming[..len]);
                (0..IN_FLIGHT).try_for_each(|_| scope.recv_into((peer, DATA), landing).map(drop))
            }
        })?;
        signal(endpoint, peer, is_first)
    })
}

/// Receives posted with distinct tags, and then matched in the opposite order.
fn deep_match(bench: &mut Bench, steps: u64) -> Result<()> {
    let Parts { endpoint, peer, is_first, len, outgoing, incoming, .. } = bench.parts();
    let tags = || (0..DEPTH as u64).map(|index| (peer, Tag(2 + index)));
    (0..steps).try_for_each(|_| {
        if is_first {
            signal(endpoint, peer, is_first)?;
            tags().rev().try_for_each(|to| endpoint.send(to, &outgoing[..len]))?;
        } else {
            endpoint.scope(|scope| {
                let mut receives = tags().zip(incoming.chunks_mut(len));
                receives.try_for_each(|(from, slot)| scope.recv(from, slot).map(drop))?;
                signal(endpoint, peer, is_first)
            })?;
        }
        signal(endpoint, peer, is_first)
    })
}

/// The first rank does an operation and flushes it. The second goes on to wait for the result.
#[inline(always)]
fn one_sided(
    bench: &mut Bench,
    steps: u64,
    mut operation: impl FnMut(&mut Parts, &RemoteWindow) -> Result<()>,
) -> Result<()> {
    let mut parts = bench.parts();
    let Some(window) = parts.window.filter(|_| parts.is_first) else { return Ok(()) };
    (0..steps).try_for_each(|_| {
        operation(&mut parts, window)?;
        parts.endpoint.flush(parts.peer)
    })
}

fn put(bench: &mut Bench, steps: u64) -> Result<()> {
    one_sided(bench, steps, |it, window| it.endpoint.put(window, 0, &it.outgoing[..it.len]))
}

fn get(bench: &mut Bench, steps: u64) -> Result<()> {
    one_sided(bench, steps, |it, window| it.endpoint.get(window, 0, &mut it.incoming[..it.len]))
}

fn fetch_add(bench: &mut Bench, steps: u64) -> Result<()> {
    one_sided(bench, steps, |it, window| {
        let old = it.endpoint.fetch_op(window, 0, Op::Sum, it.outgoing[0].to_bits())?;
        it.incoming[0] = f64::from_bits(old);
        Ok(())
    })
}

fn strided_put(bench: &mut Bench, steps: u64) -> Result<()> {
    let layout = blocks(bench.parts().len)?;
    one_sided(bench, steps, |it, window| {
        it.endpoint.put(window, (0, &layout), Source::strided(it.outgoing, &layout)?)
    })
}

fn strided_accumulate(bench: &mut Bench, steps: u64) -> Result<()> {
    let layout = blocks(bench.parts().len)?;
    one_sided(bench, steps, |it, window| {
        it.endpoint.accumulate(window, (0, &layout), Op::Sum, (it.outgoing, &layout))
    })
}
