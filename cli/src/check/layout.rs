//! Random layouts, each with a naive model of where its bytes lie.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;

use byway::{GpuBuffer, LayoutError, Source, Strided, Target};
use fastrand::Rng;

use super::bytes::{Bytes, Home};

/// What every byte outside a layout holds, before and after.
const GAP: u8 = 0xa5;
/// The gap after a layout's last byte.
const MARGIN: usize = 64;

pub enum Layout {
    Contiguous(usize),
    /// A block, and the counts and strides that repeat it.
    Strided(usize, Vec<(usize, usize)>),
    /// Pieces in rising order.
    Iovec(Vec<Range<usize>>),
}

impl Layout {
    /// Any kind of layout that holds `len` bytes, or a few more. A GPU's memory has no iovecs.
    pub fn random(rng: &mut Rng, home: Home, len: usize) -> Self {
        match rng.u8(..4) {
            0 if len > 0 => Self::strided(rng, len),
            1 if home.is_none() => Self::iovec(rng, len),
            _ => Self::Contiguous(len),
        }
    }

    /// Any kind of layout that holds just `len` bytes. Its blocks may end in the middle of an element.
    pub fn exact(rng: &mut Rng, home: Home, len: usize) -> Self {
        match rng.u8(..6) {
            0 if len > 0 => {
                // The model is slow with many blocks.
                let least = rng.usize(1..=64).max(len >> 10);
                let block = (least..len).find(|&block| len.is_multiple_of(block)).unwrap_or(len);
                Self::Strided(block, vec![(len / block, block + rng.usize(1..=64))])
            }
            1 if home.is_none() => Self::iovec(rng, len),
            _ => Self::Contiguous(len),
        }
    }

    /// A strided layout of at least `len` bytes, which must be some.
    pub fn strided(rng: &mut Rng, len: usize) -> Self {
        let blocks = [1, 4, 8, 16, 24, 64, rng.usize(1..5000)];
        // The model is slow with millions of blocks.
        let block = blocks[rng.usize(..blocks.len())].max(len >> 16).min(len);
        let (mut levels, mut left, mut extent) = (Vec::new(), len.div_ceil(block), block);
        for level in (0..rng.usize(1..=3)).rev() {
            let count = if level == 0 { left } else { rng.usize(1..=left.isqrt()) };
            let stride = extent + rng.usize(1..=block.min(64));
            levels.push((count, stride));
            (left, extent) = (left.div_ceil(count), extent + stride * (count - 1));
        }
        Self::Strided(block, levels)
    }

    /// Two strided layouts that hold the same number of bytes, in up to `blocks` blocks of `block`
    /// bytes or more. Every block starts on a multiple of `element`.
    pub fn pair(rng: &mut Rng, element: usize, block: usize, blocks: usize) -> [Self; 2] {
        let first = rng.usize(2..=blocks.isqrt());
        let second = rng.usize(1..=(blocks / first).isqrt());
        let mut counts = [first, second, blocks / (first * second)];
        // One layout's blocks may swallow a level.
        [[0, 0], [1, 0], [0, 1]][rng.usize(..3)].map(|merged| {
            rng.shuffle(&mut counts);
            let block = block * counts[..merged].iter().product::<usize>();
            let levels = counts[merged..].iter().scan(block, |extent, &count| {
                let stride = *extent + element * rng.usize(1..=4);
                *extent += stride * (count - 1);
                Some((count, stride))
            });
            Self::Strided(block, levels.collect())
        })
    }

    fn iovec(rng: &mut Rng, len: usize) -> Self {
        let mut cuts: Vec<usize> = (0..rng.u8(..12)).map(|_| rng.usize(..=len)).collect();
        cuts.extend([0, len]);
        cuts.sort_unstable();
        let pieces = cuts.windows(2).zip(0..).map(|(cut, at)| cut[0] + 3 * at..cut[1] + 3 * at);
        Self::Iovec(pieces.collect())
    }

    /// Where the bytes lie, in the order that they travel.
    pub fn pieces(&self) -> Vec<Range<usize>> {
        match self {
            Self::Contiguous(len) => std::iter::once(0..*len).collect(),
            Self::Iovec(pieces) => pieces.clone(),
            Self::Strided(block, levels) => {
                let starts = levels.iter().fold(vec![0], |inner, &(count, stride)| {
                    (0..count).flat_map(|i| inner.iter().map(move |at| at + i * stride)).collect()
                });
                starts.into_iter().map(|at| at..at + block).collect()
            }
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Strided(block, levels) => levels.iter().fold(*block, |len, level| len * level.0),
            _ => self.pieces().iter().map(Range::len).sum(),
        }
    }

    /// The layout as a window takes it. An iovec is no use there, and counts as contiguous.
    pub fn section(&self) -> Result<Strided, LayoutError> {
        match self {
            Self::Strided(block, levels) => Strided::of::<u8>(*block, levels),
            _ => Ok(Strided::contiguous(self.len())),
        }
    }

    /// Memory in which the layout holds as much of `bytes` as it can.
    pub fn image(&self, mut bytes: &[u8]) -> Vec<u8> {
        let pieces = self.pieces();
        let mut memory = vec![GAP; pieces.last().map_or(0, |last| last.end) + MARGIN];
        for piece in pieces {
            let head;
            (head, bytes) = bytes.split_at(piece.len().min(bytes.len()));
            memory[piece.start..][..head.len()].copy_from_slice(head);
        }
        memory
    }

    /// Describes the layout's part of `memory`, which [`image`](Self::image) made, for sending.
    pub fn outbox<'a>(&self, memory: &'a Bytes) -> Result<Outbox<'a>, LayoutError> {
        let memory = match memory {
            Bytes::Host(memory) => &memory[..],
            Bytes::Gpu(buffer) => return self.view(buffer),
        };
        self.lend(memory, |memory, pieces| {
            pieces.iter().map(|piece| IoSlice::new(&memory[piece.clone()])).collect()
        })
    }

    /// The same for receiving.
    pub fn inbox<'a>(&self, memory: &'a mut Bytes) -> Result<Inbox<'a>, LayoutError> {
        let memory = match memory {
            Bytes::Host(memory) => &mut memory[..],
            Bytes::Gpu(buffer) => return self.view(buffer),
        };
        self.lend(memory, |mut memory, pieces| {
            let mut slices = Vec::new();
            for piece in pieces.iter().rev() {
                let rest;
                (memory, rest) = memory.split_at_mut(piece.start);
                slices.insert(0, IoSliceMut::new(&mut rest[..piece.len()]));
            }
            slices
        })
    }

    fn view<M, S>(&self, buffer: &GpuBuffer) -> Result<Loan<M, S>, LayoutError> {
        buffer.strided(0, &self.section()?).map(Loan::Gpu)
    }

    fn lend<M, S>(
        &self,
        memory: M,
        slice: impl FnOnce(M, &[Range<usize>]) -> Vec<S>,
    ) -> Result<Loan<M, S>, LayoutError> {
        Ok(match self {
            Self::Contiguous(len) => Loan::Contiguous(memory, *len),
            Self::Strided(..) => Loan::Strided(memory, self.section()?),
            Self::Iovec(pieces) => Loan::Iovec(slice(memory, pieces)),
        })
    }
}

/// Memory and its description, which both must outlive an operation.
pub enum Loan<Memory, Slice> {
    Contiguous(Memory, usize),
    Strided(Memory, Strided),
    Iovec(Vec<Slice>),
    Gpu(GpuBuffer),
}

pub type Outbox<'a> = Loan<&'a [u8], IoSlice<'a>>;
pub type Inbox<'a> = Loan<&'a mut [u8], IoSliceMut<'a>>;

/// Parts of these lengths that lie one after another.
fn ranges(lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
    lengths.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end))
}

fn views<M, S>(buffer: &GpuBuffer, lengths: &[usize]) -> Result<Vec<Loan<M, S>>, LayoutError> {
    ranges(lengths).map(|range| buffer.slice(range).map(Loan::Gpu)).collect()
}

impl<'a> Outbox<'a> {
    /// Cuts memory into parts of these lengths.
    pub fn split(memory: &'a Bytes, lengths: &[usize]) -> Result<Vec<Self>, LayoutError> {
        match memory {
            Bytes::Host(memory) => Ok(ranges(lengths)
                .map(|it| Self::Contiguous(&memory[it.start..], it.len()))
                .collect()),
            Bytes::Gpu(buffer) => views(buffer, lengths),
        }
    }

    pub fn source(&self) -> Result<Source<'_>, LayoutError> {
        match self {
            Self::Contiguous(memory, len) => Ok(memory[..*len].into()),
            Self::Strided(memory, layout) => Source::strided(memory, layout),
            Self::Iovec(slices) => Source::gather(slices),
            Self::Gpu(view) => Ok(view.into()),
        }
    }
}

impl<'a> Inbox<'a> {
    /// As [`Outbox::split`].
    pub fn split(memory: &'a mut Bytes, lengths: &[usize]) -> Result<Vec<Self>, LayoutError> {
        let mut rest = match memory {
            Bytes::Host(memory) => &mut memory[..],
            Bytes::Gpu(buffer) => return views(buffer, lengths),
        };
        let part = |&len| Some(Self::Contiguous(rest.split_off_mut(..len)?, len));
        Ok(lengths.iter().map_while(part).collect())
    }

    pub fn target(&mut self) -> Result<Target<'_>, LayoutError> {
        match self {
            Self::Contiguous(memory, len) => Ok((&mut memory[..*len]).into()),
            Self::Strided(memory, layout) => Target::strided(memory, layout),
            Self::Iovec(slices) => Target::scatter(slices),
            Self::Gpu(view) => Ok(view.into()),
        }
    }
}
