//! Checking a call's arguments, and putting them in the one form that the algorithms take.

use byway_btl::Convertor;

use super::CollectiveKind::*;
use super::signature::Signature;
use super::span::{Area, Cut, Span};
use super::{Buffers, Collective, CollectiveKind, Group, Parts, Rank};
use crate::mem::ElementType;
use crate::types::{Error, Result};

/// A call whose arguments fit together at this member. In place, both spans lie in the output.
pub struct Shape {
    pub kind: CollectiveKind,
    pub root: usize,
    /// The bytes in an element, at least 1.
    pub element: usize,
    /// What this member gives, and where its result goes. One that is not used is empty.
    pub input: Cut,
    pub output: Cut,
    /// Values must be combined in order of rank.
    pub is_ordered: bool,
    /// The result is multiplied by a factor.
    pub is_scaled: bool,
    /// A buffer is not one block of the host's memory, so its values are combined in a copy.
    pub is_staged: bool,
    pub signature: Signature,
}

impl Default for Shape {
    /// That of no call.
    fn default() -> Self {
        let (input, output) = (Cut::single(Span::EMPTY), Cut::single(Span::EMPTY));
        let (root, is_ordered, is_scaled, is_staged) = Default::default();
        Self {
            kind: Refused,
            root,
            element: 1,
            input,
            output,
            is_ordered,
            is_scaled,
            is_staged,
            signature: Signature(0),
        }
    }
}

/// All that a shape and its schedules depend on, unless the call has [`Parts`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Arguments {
    group: u64,
    kind: CollectiveKind,
    root: Rank,
    element: ElementType,
    reduction: Option<(ElementType, u8, Option<u64>)>,
    /// Each buffer's length, and whether it is one block of the host's memory.
    input: Option<(usize, bool)>,
    output: (usize, bool),
}

impl Arguments {
    #[inline(always)]
    pub fn of(group: u64, collective: &Collective, buffers: &Buffers) -> Self {
        let Collective { kind, root, element, ref combiner, .. } = *collective;
        let reduction = combiner.as_ref().map(|it| (it.element(), it.code(), it.factor()));
        let outline = |buffer: &Convertor| (buffer.remaining(), buffer.address().is_some());
        let (input, output) = (buffers.input.as_ref().map(outline), outline(&buffers.output));
        Self { group, kind, root, element, reduction, input, output }
    }
}

fn require(is_right: bool, complaint: &'static str) -> Result<()> {
    if is_right { Ok(()) } else { Err(Error::Misuse(complaint)) }
}

/// Cuts a buffer in equal parts, or in those that the caller has given.
fn cut(whole: Span, parts: Option<&Parts>, (size, element): (usize, usize)) -> Result<Cut> {
    let Some(parts) = parts else {
        let unit = whole.len / size;
        require(
            unit * size == whole.len && unit.is_multiple_of(element),
            "a collective's buffer must hold exactly one part for each member, all of one length",
        )?;
        return Ok(Cut { whole, unit, parts: Parts::default() });
    };
    require(parts.ranges().len() == size, "a collective needs one count for each member")?;
    let limit = whole.len / element;
    require(
        parts.ranges().iter().all(|range| range.start <= range.end && range.end <= limit),
        "a member's part does not lie within the collective's buffer",
    )?;
    require(
        whole.area == Area::Input || !parts.overlap(),
        "two members' parts overlap in the collective's output",
    )?;
    Ok(Cut { whole, unit: element, parts: parts.clone() })
}

impl Shape {
    #[inline(never)]
    pub fn new(group: &Group, collective: &Collective, buffers: &Buffers) -> Result<Self> {
        let (kind, rank) = (collective.kind, group.rank().0 as usize);
        let combiner = match (kind.is_reduction(), &collective.combiner) {
            (true, None) => return Err(Error::Misuse("a reduction needs a way to combine values")),
            (is_reduction, combiner) => combiner.as_ref().filter(|_| is_reduction),
        };
        let root = match kind.is_rooted() {
            true => group.peer(collective.root).map(|_| collective.root.0 as usize)?,
            false => 0,
        };
        let element_type = combiner.map_or(collective.element, |it| it.element());
        let (element, is_in_place) = (element_type.size().max(1), buffers.input.is_none());
        let output = Span::whole(Area::Output, buffers.output.remaining());
        let input = buffers.input.map_or(output, |it| Span::whole(Area::Input, it.remaining()));

        let cut = |whole, parts| {
            cut(whole, kind.is_varying().then_some(parts), (group.members().len(), element))
        };
        // This member's own part, which in place lies in the whole.
        let own = |given: Span, whole: &Cut| {
            require(
                is_in_place || given.len == whole.part(rank).len,
                "one buffer of this collective must hold exactly one part for each member, \
                 and the other this member's",
            )?;
            Ok::<_, Error>(Cut::single(if is_in_place { whole.part(rank) } else { given }))
        };
        let (unused, single) = (Cut::single(Span::EMPTY), Cut::single);
        let (input, output) = match kind {
            Barrier | Refused => (unused.clone(), unused),
            Gather | Gatherv | Reduce if rank != root => (single(input), unused),
            Scatter | Scatterv if rank != root => (unused, single(output)),
            Broadcast | Reduce | Allreduce | Scan | ExclusiveScan => {
                require(is_in_place || kind != Broadcast, "a broadcast has only one buffer")?;
                require(
                    input.len == output.len,
                    "the input and the output of this collective must be of one length",
                )?;
                (single(input), single(output))
            }
            Gather | Gatherv | Allgather | Allgatherv => {
                let whole = cut(output, &collective.received)?;
                (own(input, &whole)?, whole)
            }
            Scatter | Scatterv | ReduceScatter | ReduceScatterv => {
                let whole = cut(input, &collective.sent)?;
                let own = own(output, &whole)?;
                (whole, own)
            }
            Alltoall | Alltoallv => {
                let sent = if is_in_place { &collective.received } else { &collective.sent };
                let input = cut(input, sent)?;
                let output = cut(output, &collective.received)?;
                require(
                    input.part(rank).len == output.part(rank).len,
                    "an alltoall must have as much room for this member's own part as it gives",
                )?;
                (input, output)
            }
        };
        require(
            (input.whole.len.max(output.whole.len)).is_multiple_of(element),
            "a collective's buffer must hold a whole number of elements",
        )?;

        let lengths = match kind {
            // No member knows them all, so the check of agreement balances them instead.
            Gatherv | Scatterv | Alltoallv => 0,
            Scatter | Allgatherv => output.fingerprint(),
            _ => input.fingerprint(),
        };
        let is_indirect = |buffer: Convertor| buffer.address().is_none();
        Ok(Self {
            signature: Signature::new(kind, root, (element_type, combiner), lengths),
            is_ordered: combiner.is_some_and(|it| !it.is_commutative()),
            is_scaled: combiner.is_some_and(|it| it.factor().is_some()),
            is_staged: is_indirect(buffers.output) || buffers.input.is_some_and(is_indirect),
            kind,
            root,
            element,
            input,
            output,
        })
    }
}
