//! What a rank's steps send from and receive into. Sizes are multiples of 8 bytes.
//!
//! A step is compiled for each kind of memory, so that the host's pays nothing for the other.

use std::hint::black_box;

use byway::{
    After, Endpoint, Gpu, GpuBuffer, Rank, Registered, Result, Source, Strided, Target, Window,
};

const PAGE: usize = 4096;

/// What a rank's memory holds at one word, before a row that is verified. It is a whole number, so sums are exact.
pub fn word(rank: Rank, index: usize) -> f64 {
    ((u64::from(rank.0) + 1) << 40 | index as u64) as f64
}

/// A buffer to send from, and one to receive into.
pub trait Pair {
    /// The first `bytes` of each.
    fn whole(&mut self, bytes: usize) -> Result<(Source<'_>, Target<'_>)>;

    /// The same blocks of each.
    fn blocks<'a>(&'a mut self, layout: &'a Strided) -> Result<(Source<'a>, Target<'a>)>;

    /// The first `bytes` of the one, and `count` slots of that size in the other.
    fn slots(
        &mut self,
        bytes: usize,
        count: usize,
    ) -> Result<(Source<'_>, impl Iterator<Item = Target<'_>>)>;
}

pub enum Buffers {
    Host(OnHost),
    Gpu(OnGpu),
}

impl Buffers {
    /// Writes the start of each.
    pub fn fill(&mut self, outgoing: &[f64], incoming: &[f64]) -> anyhow::Result<()> {
        match self {
            Self::Host(pair) => {
                pair.outgoing.doubles()[..outgoing.len()].copy_from_slice(outgoing);
                pair.incoming.doubles()[..incoming.len()].copy_from_slice(incoming);
            }
            Self::Gpu(pair) => pair.outgoing.write(outgoing).and(pair.incoming.write(incoming))?,
        }
        Ok(())
    }

    /// The first `bytes` of the buffer that is received into.
    pub fn received(&mut self, bytes: usize) -> anyhow::Result<Vec<f64>> {
        let mut words = vec![0.0; bytes / 8];
        match self {
            Self::Host(pair) => words.copy_from_slice(&pair.incoming.doubles()[..bytes / 8]),
            Self::Gpu(pair) => pair.incoming.read(&mut words)?,
        }
        Ok(words)
    }

    /// The window that the peer works on.
    pub fn window(&mut self, endpoint: &Endpoint, len: usize) -> Result<Window> {
        match self {
            Self::Host(pair) => {
                let window = endpoint.window(len)?;
                window.write(0, &pair.doubles().0[..len / 8]).map(|()| window)
            }
            // So what arrives is in one place, however it came.
            Self::Gpu(pair) => endpoint.gpu_window(pair.incoming.slice(0..len)?),
        }
    }
}

/// Memory that starts on a page, and whose pages all exist.
enum Buffer {
    Heap(Vec<f64>),
    Registered(Registered<f64>),
}

impl Buffer {
    fn new(endpoint: &Endpoint, capacity: usize, is_registered: bool) -> Result<Self> {
        let mut buffer = match is_registered {
            true => Self::Registered(endpoint.allocate(capacity / 8)?),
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

pub struct OnHost {
    outgoing: Buffer,
    incoming: Buffer,
}

impl OnHost {
    pub fn new(endpoint: &Endpoint, capacity: usize, is_registered: bool) -> Result<Self> {
        let buffer = || Buffer::new(endpoint, capacity, is_registered);
        Ok(Self { outgoing: buffer()?, incoming: buffer()? })
    }

    pub fn doubles(&mut self) -> (&[f64], &mut [f64]) {
        (self.outgoing.doubles(), self.incoming.doubles())
    }
}

impl Pair for OnHost {
    #[inline(always)]
    fn whole(&mut self, bytes: usize) -> Result<(Source<'_>, Target<'_>)> {
        let (outgoing, incoming) = self.doubles();
        Ok((outgoing[..bytes / 8].into(), (&mut incoming[..bytes / 8]).into()))
    }

    #[inline(always)]
    fn blocks<'a>(&'a mut self, layout: &'a Strided) -> Result<(Source<'a>, Target<'a>)> {
        let (outgoing, incoming) = self.doubles();
        Ok((Source::strided(outgoing, layout)?, Target::strided(incoming, layout)?))
    }

    #[inline(always)]
    fn slots(
        &mut self,
        bytes: usize,
        count: usize,
    ) -> Result<(Source<'_>, impl Iterator<Item = Target<'_>>)> {
        let (outgoing, incoming) = self.doubles();
        let slots = incoming.chunks_mut(bytes / 8).take(count).map(Target::from);
        Ok((outgoing[..bytes / 8].into(), slots))
    }
}

pub struct OnGpu {
    outgoing: GpuBuffer,
    incoming: GpuBuffer,
    /// The views that have been lent last.
    from: GpuBuffer,
    to: Vec<GpuBuffer>,
}

impl OnGpu {
    pub fn new(gpu: Gpu, capacity: usize) -> anyhow::Result<Self> {
        // No kernel ever uses them.
        let buffer = || gpu.allocate(capacity).map(|buffer| buffer.after(After::Nothing));
        let (outgoing, incoming) = (buffer()?, buffer()?);
        Ok(Self { from: outgoing.clone(), to: Vec::new(), outgoing, incoming })
    }

    fn view(&mut self, layout: &Strided) -> Result<(Source<'_>, Target<'_>)> {
        self.from = self.outgoing.strided(0, layout)?;
        self.to.clear();
        Ok(((&self.from).into(), self.to.push_mut(self.incoming.strided(0, layout)?).into()))
    }
}

impl Pair for OnGpu {
    fn whole(&mut self, bytes: usize) -> Result<(Source<'_>, Target<'_>)> {
        self.view(&Strided::contiguous(bytes))
    }

    fn blocks<'a>(&'a mut self, layout: &'a Strided) -> Result<(Source<'a>, Target<'a>)> {
        self.view(layout)
    }

    fn slots(
        &mut self,
        bytes: usize,
        count: usize,
    ) -> Result<(Source<'_>, impl Iterator<Item = Target<'_>>)> {
        if self.to.len() != count || self.from.len() != bytes {
            self.from = self.outgoing.slice(0..bytes)?;
            let slot = |index| self.incoming.slice(index * bytes..(index + 1) * bytes);
            self.to = (0..count).map(slot).collect::<Result<_, _>>()?;
        }
        Ok(((&self.from).into(), self.to.iter_mut().map(Target::from)))
    }
}
