//! Nested layouts: lists of parts that are repeated at a stride, where a part is a block or another such list.
//!
//! They describe whatever [`Strided`] cannot, in memory that follows the number of parts and not that of blocks. A
//! list does not know how often it is repeated: the length of whatever uses it says so. So one list serves any count.

use std::sync::Arc;

use super::kernels::{Row, copy};
use super::{Blocks, LayoutError, MAX_LEVELS, Stretch, Strided};

/// Blocks in any order and at any offsets from a base, which may be negative. Clones share their parts.
#[derive(Clone, Debug, Default)]
pub struct Nested {
    pub(super) offset: isize,
    len: usize,
    /// There is none if the bytes are one block.
    pub(super) cycle: Option<Arc<Cycle>>,
}

/// Parts that are repeated without end.
#[derive(Debug)]
pub(super) struct Cycle {
    /// Each comes with the packed offset of its end. None is empty.
    parts: Arc<[(Nested, usize)]>,
    /// The packed bytes in one turn.
    len: usize,
    stride: isize,
    /// Whether every part is a block.
    is_flat: bool,
}

impl Nested {
    /// One block of `len` bytes.
    pub fn block(len: usize) -> Self {
        Self { offset: 0, len, cycle: None }
    }

    /// The same blocks, so many bytes on.
    pub fn shifted(self, bytes: isize) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }

    /// The first `len` bytes of a layout that was [repeated](Self::repeated) at least twice, as if that went on
    /// without end. It allocates nothing.
    pub fn continued(&self, len: usize) -> Self {
        Self { len, ..self.clone() }
    }

    /// `count` copies, whose starts lie `stride` bytes apart.
    pub fn repeated(&self, count: usize, stride: isize) -> Result<Self, LayoutError> {
        let len = checked_len(self.len.checked_mul(count))?;
        let cycle = match self.cycle.as_deref() {
            _ if len == 0 => return Ok(Self::default()),
            _ if count == 1 || self.next_start() == Some(stride) => return Ok(self.continued(len)),
            Some(cycle) if cycle.len == self.len => {
                Cycle { parts: cycle.parts.clone(), stride, ..*cycle }
            }
            _ => Cycle::new(vec![Self { offset: 0, ..self.clone() }], stride)?,
        };
        Ok(Self { offset: self.offset, len, cycle: Some(cycle.into()) })
    }

    /// How far on a copy would have to start in order merely to continue it.
    fn next_start(&self) -> Option<isize> {
        let Some(cycle) = &self.cycle else { return Some(self.len as isize) };
        cycle.stride.checked_mul(cycle.whole_turns(self.len)? as isize)
    }

    /// Several layouts, one after another. Blocks that touch are merged, and like parts at regular distances become
    /// repetitions.
    pub fn joined(layouts: impl IntoIterator<Item = Self>) -> Result<Self, LayoutError> {
        let mut parts = Vec::<Self>::new();
        for next in layouts.into_iter().filter(|it| it.len > 0) {
            match parts.last_mut() {
                Some(last @ Self { cycle: None, .. })
                    if next.cycle.is_none()
                        && next.offset == last.offset.wrapping_add_unsigned(last.len) =>
                {
                    last.len = checked_len(last.len.checked_add(next.len))?;
                }
                _ => parts.push(next),
            }
        }
        let Some(first) = parts.first() else { return Ok(Self::default()) };
        let identity = |part: &Self| (part.len, part.cycle.as_ref().map(Arc::as_ptr));
        if parts.iter().all(|part| identity(part) == identity(first))
            && let Some(levels) = lattice(parts.iter().map(|part| part.offset).collect())
        {
            let repeat = |inner: Self, (count, stride)| inner.repeated(count, stride);
            return levels.into_iter().try_fold(first.clone(), repeat);
        }
        let cycle = Cycle::new(parts, 0)?;
        Ok(Self { offset: 0, len: cycle.len, cycle: Some(cycle.into()) })
    }

    /// The first `len` bytes, as [`continued`](Self::continued) has them, if they are a strided layout. It comes with
    /// the offset of its first byte.
    pub fn strided(&self, mut len: usize) -> Option<(isize, Strided)> {
        let (mut layout, mut offset) = (self, self.offset);
        let mut levels = [(1, 0); MAX_LEVELS];
        let mut unused = levels.iter_mut().rev();
        while let Some(cycle) = layout.cycle.as_deref().filter(|_| len > 0) {
            let [(part, _)] = &*cycle.parts else { return None };
            let count = cycle.whole_turns(len)?;
            if count > 1 {
                *unused.next()? = (count, cycle.stride.try_into().ok()?);
            }
            (layout, offset, len) = (part, offset.wrapping_add(part.offset), part.len);
        }
        Some((offset, Strided::of::<u8>(len, &levels).ok()?))
    }

    /// The offset and length of each run of bytes, in order. Runs that touch are merged.
    pub fn into_blocks(self) -> impl Iterator<Item = (isize, usize)> {
        let mut position = 0;
        let mut blocks = std::iter::from_fn(move || {
            let left = self.len - position;
            let Stretch { start, len, .. } = (left > 0).then(|| self.stretch(position, left))?;
            position += len;
            Some((start, len))
        })
        .peekable();
        std::iter::from_fn(move || {
            let (start, mut len) = blocks.next()?;
            while let Some(next) = blocks.next_if(|it| it.0 == start.wrapping_add_unsigned(len)) {
                len += next.1;
            }
            Some((start, len))
        })
    }

    /// The regular run of blocks at a packed offset, within the `left` bytes that follow. That is not 0.
    fn stretch(&self, position: usize, left: usize) -> Stretch<isize> {
        let found = match &self.cycle {
            Some(cycle) => cycle.stretch(position, left),
            None => Stretch { start: position as isize, len: left, stride: 0, count: 1 },
        };
        Stretch { start: found.start.wrapping_add(self.offset), ..found }
    }
}

fn checked_len(len: Option<usize>) -> Result<usize, LayoutError> {
    len.filter(|&len| len <= isize::MAX as usize).ok_or(LayoutError::Overflow)
}

/// The counts and strides, innermost first, whose repetitions give just these offsets.
fn lattice(mut offsets: Vec<isize>) -> Option<Vec<(usize, isize)>> {
    let mut levels = Vec::new();
    while let [first, second, ..] = offsets[..] {
        let stride = second.checked_sub(first)?;
        let mut rows = offsets.chunk_by(|&a, &b| b.checked_sub(a) == Some(stride));
        let count = rows.next()?.len();
        if !rows.all(|row| row.len().is_multiple_of(count)) {
            return None;
        }
        levels.push((count, stride));
        offsets = offsets.into_iter().step_by(count).collect();
    }
    Some(levels)
}

/// How many turns of a list of blocks are copied together, a part at a time. They stay in the first cache meanwhile.
const BATCH: usize = 64;

impl Cycle {
    fn new(parts: Vec<Nested>, stride: isize) -> Result<Self, LayoutError> {
        let len = checked_len(parts.iter().try_fold(0_usize, |sum, it| sum.checked_add(it.len)))?;
        let (is_flat, mut end) = (parts.iter().all(|part| part.cycle.is_none()), 0);
        let with_end = |part: Nested| {
            end += part.len;
            (part, end)
        };
        Ok(Self { parts: parts.into_iter().map(with_end).collect(), len, stride, is_flat })
    }

    fn whole_turns(&self, len: usize) -> Option<usize> {
        len.is_multiple_of(self.len).then(|| len / self.len)
    }

    /// The offset in memory of the turn that holds a packed byte, and the byte's place in that turn.
    fn locate(&self, position: usize) -> (isize, usize) {
        (self.stride.wrapping_mul((position / self.len) as isize), position % self.len)
    }

    /// The parts from the one that holds a byte of a turn.
    fn parts_from(&self, within: usize) -> &[(Nested, usize)] {
        let first = if within == 0 { 0 } else { self.parts.partition_point(|it| it.1 <= within) };
        &self.parts[first..]
    }

    /// As [`Nested::stretch`].
    pub(super) fn stretch(&self, position: usize, left: usize) -> Stretch<isize> {
        let (turn, within) = self.locate(position);
        let (part, end) = &self.parts_from(within)[0];
        let mut found = part.stretch(within - (end - part.len), left.min(end - within));
        if found.len == self.len && self.stride >= 0 {
            (found.stride, found.count) = (self.stride as usize, left / self.len);
        }
        Stretch { start: found.start.wrapping_add(turn), ..found }
    }

    /// Copies `len` bytes, from packed offset `position` on, out to `packed` if `PACK`, and in from there if not.
    ///
    /// # Safety
    /// The side that is read must be readable, and the other writable.
    pub(super) unsafe fn copy<const PACK: bool>(
        &self,
        base: *mut u8,
        position: usize,
        packed: *mut u8,
        len: usize,
    ) {
        let (turn, mut within) = self.locate(position);
        let (mut base, mut done) = (base.wrapping_offset(turn), 0);
        while done < len {
            if within == 0 && self.is_flat && self.stride >= 0 && (len - done) / 4 >= self.len {
                let turns = (len - done) / self.len;
                // SAFETY: those turns are among the bytes that the caller vouches for.
                unsafe { self.copy_flat::<PACK>(base, packed.add(done), turns) };
                base = base.wrapping_offset(self.stride.wrapping_mul(turns as isize));
                done += turns * self.len;
                continue;
            }
            for (part, end) in self.parts_from(within) {
                let (skipped, piece) = (within - (end - part.len), (end - within).min(len - done));
                let start = base.wrapping_offset(part.offset);
                // SAFETY: the piece is among the bytes that the caller vouches for.
                unsafe {
                    let packed = packed.add(done);
                    match &part.cycle {
                        Some(cycle) => cycle.copy::<PACK>(start, skipped, packed, piece),
                        None if PACK => copy(start.wrapping_add(skipped), packed, piece),
                        None => copy(packed, start.wrapping_add(skipped), piece),
                    }
                }
                (within, done) = (*end, done + piece);
                if done == len {
                    return;
                }
            }
            (base, within) = (base.wrapping_offset(self.stride), 0);
        }
    }

    /// Copies whole turns of a list of blocks, whose stride is not negative.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn copy_flat<const PACK: bool>(&self, base: *mut u8, packed: *mut u8, turns: usize) {
        let stride = self.stride as usize;
        if let [(part, _)] = &*self.parts {
            let spread = base.wrapping_offset(part.offset);
            // SAFETY: passed on to the caller.
            return unsafe {
                Row { spread, packed, stride, block: part.len, count: turns }.copy::<PACK>()
            };
        }
        for first in (0..turns).step_by(BATCH) {
            let count = BATCH.min(turns - first);
            for (Nested { offset, len, .. }, end) in &*self.parts {
                let spread = (base.wrapping_add(first * stride).wrapping_offset(*offset), stride);
                let packed = (packed.wrapping_add(first * self.len + end - len), self.len);
                let ((from, from_stride), (to, to_stride)) =
                    if PACK { (spread, packed) } else { (packed, spread) };
                // SAFETY: passed on to the caller.
                unsafe { Blocks { from, to, from_stride, to_stride, len: *len, count }.copy() };
            }
        }
    }
}
