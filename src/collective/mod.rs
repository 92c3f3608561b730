//! Describing a collective: its kind and arguments here, and its [reduction] and [buffers] apart.

mod buffers;
mod reduction;

use std::marker::PhantomData;

use byway_pml::{Buffers, CollectiveKind as Kind, ElementType, Mode, OpId};

pub use self::buffers::{Borrowed, Input, Output, Owned, Pair};
pub(crate) use self::buffers::{describe, describe_owned};
pub use self::reduction::Reduction;
use crate::transport::Worker;
use crate::{Element, Group, Parts, Rank, Result};

/// A collective on elements of type `T`, with its arguments but not its buffers.
///
/// | To run it | Use |
/// |---|---|
/// | And wait | [`Endpoint::collective`](crate::Endpoint::collective) |
/// | While the caller computes | [`Scope::collective`](crate::Scope::collective) |
/// | As a request or a future | [`Endpoint::start_collective`](crate::Endpoint::start_collective) |
/// | Many times | [`Endpoint::prepare_collective`](crate::Endpoint::prepare_collective) |
///
/// Each takes an input and an output, or one buffer to work *in place*. That is the whole one, in which this
/// member's own part lies at its own place. At a member that has no whole, such as one that is not a gather's root,
/// it is that part. A buffer that a member has no use for is ignored.
///
/// ```
/// use byway::{Collective, Job, Op};
///
/// let job = Job::join()?;
/// let mut totals = [0.0; 2];
/// job.collective(job.world(), &Collective::allreduce(Op::Sum), (&[1.0, 0.5], &mut totals))?;
/// assert_eq!(totals[0], f64::from(job.size()));
/// # Ok::<(), byway::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Collective<T>(Result<byway_pml::Collective>, PhantomData<fn(T) -> T>);

impl Collective<u8> {
    /// It is over once every member has started it. Its buffers are `()`, or for a request an empty vector.
    pub fn barrier() -> Self {
        Self::moving(Kind::Barrier)
    }
}

impl<T: Element> Collective<T> {
    #[inline]
    fn moving(kind: Kind) -> Self {
        let element = ElementType::of::<T>();
        Self(Ok(byway_pml::Collective { element, ..byway_pml::Collective::new(kind) }), PhantomData)
    }

    #[inline]
    fn reducing(kind: Kind, how: Reduction<T>) -> Self {
        let with = |combiner| byway_pml::Collective {
            combiner: Some(combiner),
            ..byway_pml::Collective::new(kind)
        };
        Self(how.into_combiner().map(with), PhantomData)
    }

    #[inline]
    fn with(mut self, change: impl FnOnce(&mut byway_pml::Collective)) -> Self {
        let _refused = self.0.as_mut().map(change);
        self
    }

    /// It is an error if its reduction makes no sense.
    #[inline]
    pub(crate) fn untyped(&self) -> &Result<byway_pml::Collective> {
        &self.0
    }

    /// Copies the root's buffer to every other member's. It is always in place.
    pub fn broadcast(root: Rank) -> Self {
        Self::moving(Kind::Broadcast).with(|it| it.root = root)
    }

    /// Fills the root's output with each member's input, in order of rank.
    pub fn gather(root: Rank) -> Self {
        Self::moving(Kind::Gather).with(|it| it.root = root)
    }

    /// The same, into these parts of the root's output. The other members' `parts` are ignored.
    pub fn gatherv(root: Rank, parts: impl Into<Parts>) -> Self {
        Self::moving(Kind::Gatherv).with(|it| (it.root, it.received) = (root, parts.into()))
    }

    /// Cuts the root's input in equal parts, and gives each member its own.
    pub fn scatter(root: Rank) -> Self {
        Self::moving(Kind::Scatter).with(|it| it.root = root)
    }

    /// The same, from these parts of the root's input. The other members' `parts` are ignored.
    pub fn scatterv(root: Rank, parts: impl Into<Parts>) -> Self {
        Self::moving(Kind::Scatterv).with(|it| (it.root, it.sent) = (root, parts.into()))
    }

    /// Fills every member's output with each member's input, in order of rank.
    pub fn allgather() -> Self {
        Self::moving(Kind::Allgather)
    }

    /// The same, into these parts of the output.
    pub fn allgatherv(parts: impl Into<Parts>) -> Self {
        Self::moving(Kind::Allgatherv).with(|it| it.received = parts.into())
    }

    /// Cuts both buffers in equal parts. Part `j` of member `i`'s input becomes part `i` of member `j`'s output.
    pub fn alltoall() -> Self {
        Self::moving(Kind::Alltoall)
    }

    /// The same, from and to these parts. In place, `sent` is ignored. An empty part costs no message.
    pub fn alltoallv(sent: impl Into<Parts>, received: impl Into<Parts>) -> Self {
        Self::moving(Kind::Alltoallv)
            .with(|it| (it.sent, it.received) = (sent.into(), received.into()))
    }

    /// Gives the root all members' inputs, combined element by element.
    pub fn reduce(root: Rank, how: impl Into<Reduction<T>>) -> Self {
        Self::reducing(Kind::Reduce, how.into()).with(|it| it.root = root)
    }

    /// Gives that to every member. All get the same bits, and the same again on a rerun with the same ranks on the
    /// same hosts.
    #[inline]
    pub fn allreduce(how: impl Into<Reduction<T>>) -> Self {
        Self::reducing(Kind::Allreduce, how.into())
    }

    /// Cuts that in equal parts, and gives each member its own.
    pub fn reduce_scatter(how: impl Into<Reduction<T>>) -> Self {
        Self::reducing(Kind::ReduceScatter, how.into())
    }

    /// The same, in these parts of the input.
    pub fn reduce_scatterv(how: impl Into<Reduction<T>>, parts: impl Into<Parts>) -> Self {
        Self::reducing(Kind::ReduceScatterv, how.into()).with(|it| it.sent = parts.into())
    }

    /// Gives each member the inputs of the ranks up to its own, combined.
    pub fn scan(how: impl Into<Reduction<T>>) -> Self {
        Self::reducing(Kind::Scan, how.into())
    }

    /// The same, without its own. Rank 0's output is left as it is.
    pub fn exclusive_scan(how: impl Into<Reduction<T>>) -> Self {
        Self::reducing(Kind::ExclusiveScan, how.into())
    }
}

/// A collective that makes sense. One that does not still counts as a call, so that no member waits for it.
#[inline]
pub(crate) fn checked<'a>(
    worker: &Worker,
    group: &Group,
    collective: &'a Result<byway_pml::Collective>,
) -> Result<&'a byway_pml::Collective> {
    collective.as_ref().or_else(|error| {
        worker.with(|core| core.refuse_collective(group))?;
        Err(error.clone())
    })
}

/// # Safety
/// The buffers must be lent until the call has an outcome.
pub(crate) unsafe fn start(
    worker: &Worker,
    group: &Group,
    collective: &Result<byway_pml::Collective>,
    buffers: Buffers,
    mode: Mode,
) -> Result<OpId> {
    let collective = checked(worker, group, collective)?;
    // SAFETY: passed on to the caller.
    worker.with(|core| unsafe {
        core.collective(group, collective, buffers, (mode, worker.loan()))
    })?
}
