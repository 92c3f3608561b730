//! What a caller says of a collective: its kind, its arguments and its buffers.

use std::ops::Range;
use std::sync::Arc;

use byway_btl::Convertor;

use super::Rank;
use crate::mem::{Combiner, ElementType};

/// The collectives, by MPI's names. In those that end in `v`, the members' parts may differ in length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectiveKind {
    /// It is over once every member has started it.
    Barrier,
    /// Copies the root's buffer to every member's.
    Broadcast,
    /// Gives the root each member's part.
    Gather,
    /// The same, with the root's `received` parts.
    Gatherv,
    /// Gives each member its part of the root's input.
    Scatter,
    /// The same, with the root's `sent` parts.
    Scatterv,
    /// Gives every member each member's part.
    Allgather,
    /// The same, with `received` parts.
    Allgatherv,
    /// Gives each member its part of every member's input.
    Alltoall,
    /// The same, with `sent` and `received` parts.
    Alltoallv,
    /// Gives the root all members' inputs, combined element by element.
    Reduce,
    /// Gives that to every member.
    Allreduce,
    /// Gives each member its part of that.
    ReduceScatter,
    /// The same, with `sent` parts.
    ReduceScatterv,
    /// Gives each member the inputs up to its own, combined.
    Scan,
    /// The same, without its own. Rank 0's output is left alone.
    ExclusiveScan,
    /// Takes the place of a call whose arguments were refused, so that no member waits for that.
    Refused,
}

impl CollectiveKind {
    /// Whether it needs a combiner.
    pub fn is_reduction(self) -> bool {
        use CollectiveKind::*;
        matches!(self, Reduce | Allreduce | ReduceScatter | ReduceScatterv | Scan | ExclusiveScan)
    }

    /// Whether it takes [`Parts`].
    pub fn is_varying(self) -> bool {
        use CollectiveKind::*;
        matches!(self, Gatherv | Scatterv | Allgatherv | Alltoallv | ReduceScatterv)
    }

    /// Whether it has a root.
    pub fn is_rooted(self) -> bool {
        use CollectiveKind::*;
        matches!(self, Broadcast | Gather | Gatherv | Scatter | Scatterv | Reduce)
    }
}

/// Where each member's part lies in a buffer, counted in elements. A list of counts converts into parts
/// that lie side by side.
#[derive(Clone, Debug, Default)]
pub struct Parts(Option<Arc<[Range<usize>]>>);

impl Parts {
    /// Parts of these lengths, side by side from the buffer's start.
    pub fn from_counts(counts: impl IntoIterator<Item = usize>) -> Self {
        let mut end = 0_usize;
        // A sum that overflows is refused with the call, as it fits no buffer.
        Self::from_ranges(counts.into_iter().map(|count| {
            let start = end;
            end = start.saturating_add(count);
            start..end
        }))
    }

    /// Parts in any order, with any gaps. Those of an output must not overlap.
    pub fn from_ranges(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        Self(Some(ranges.into_iter().collect()))
    }

    /// Each member's range, in order of rank.
    pub fn ranges(&self) -> &[Range<usize>] {
        self.0.as_deref().unwrap_or_default()
    }

    pub(super) fn overlap(&self) -> bool {
        let filled = self.ranges().iter().filter(|range| !range.is_empty());
        if filled.clone().flat_map(|range| [range.start, range.end]).is_sorted() {
            return false;
        }
        let mut sorted = Vec::from_iter(filled);
        sorted.sort_by_key(|range| range.start);
        sorted.array_windows().any(|[first, second]| first.end > second.start)
    }
}

impl From<&[usize]> for Parts {
    fn from(counts: &[usize]) -> Self {
        Self::from_counts(counts.iter().copied())
    }
}

impl From<&Vec<usize>> for Parts {
    fn from(counts: &Vec<usize>) -> Self {
        counts.as_slice().into()
    }
}

impl<const N: usize> From<[usize; N]> for Parts {
    fn from(counts: [usize; N]) -> Self {
        Self::from_counts(counts)
    }
}

/// A collective and its arguments. Those that its kind does not use are ignored.
#[derive(Clone, Debug)]
pub struct Collective {
    /// Which collective it is.
    pub kind: CollectiveKind,
    /// The member that has the data, or gets it.
    pub root: Rank,
    /// What the buffers hold, unless it is a reduction. Plain bytes agree with any type.
    pub element: ElementType,
    /// How a reduction combines elements, and what they are.
    pub combiner: Option<Combiner>,
    /// The members' parts of the input.
    pub sent: Parts,
    /// The members' parts of the output.
    pub received: Parts,
}

impl Collective {
    /// A collective of plain bytes, whose root is rank 0.
    #[inline]
    pub fn new(kind: CollectiveKind) -> Self {
        let (combiner, sent, received) = Default::default();
        Self { kind, root: Rank(0), element: ElementType::BYTES, combiner, sent, received }
    }
}

/// The buffers of a collective, which must not overlap.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// With none the call is *in place*: the one buffer is the whole one, and this member's own part lies at its
    /// own place there. At a member that has no whole, such as one that is not a gather's root, it is that part.
    pub input: Option<Convertor>,
    /// Where the result goes.
    pub output: Convertor,
}

impl Buffers {
    /// Those of a barrier.
    pub const NONE: Self = Self { input: None, output: Convertor::EMPTY };
}
