//! One collective call: its strands, and the segments that each takes in turn.
//!
//! A call that has ended is used again. Programs tend to repeat themselves, so if the next has the same arguments,
//! it keeps the shape and the first strand's steps.

use byway_btl::{Btl, Convertor};

use super::group::CALL_BITS;
use super::membership::Membership;
use super::schedule::Plan;
use super::shape::{Arguments, Shape};
use super::strand::{Lower, Strand, Terms};
use super::tuning::STRANDS;
use super::{Buffers, Collective};
use crate::channel::Base;
use crate::gpu::Fence;
use crate::mem::{Combination, Combiner, Op};
use crate::op::{Continuation, Layer, Loan, Ops};
use crate::tag::{Messages, Mode};
use crate::types::{OpId, Peer, Result};

/// The bits of a tag that number a call's strands.
const STRAND_BITS: u32 = (STRANDS + 1).next_power_of_two().ilog2();

#[derive(Default)]
pub struct Call {
    /// Its group's membership, and its place among that group's calls.
    pub slot: usize,
    pub number: u64,
    pub is_blocking: bool,
    /// Those from which the shape and the plan follow, if they can be used again.
    arguments: Option<Arguments>,
    shape: Shape,
    terms: Terms,
    combiner: Option<Combiner>,
    /// The strands that it uses, which are none until it has been planned.
    width: usize,
    segments: usize,
    /// How many segments each strand has been given.
    rounds: [usize; STRANDS],
    /// The strand whose values the caller has been shown.
    shown: Option<usize>,
    /// The first runs the check. Each of the others takes every [`STRANDS`]th segment.
    strands: [Strand; STRANDS + 1],
}

impl Call {
    /// Makes this its group's next call, whose operation has a continuation with this index.
    ///
    /// # Safety
    /// The buffers must be lent until the operation has an outcome.
    #[inline(always)]
    pub unsafe fn begin(
        &mut self,
        Base { ops, gpus, .. }: &mut Base,
        (slot, membership): (usize, &mut Membership),
        index: usize,
        (collective, buffers): (&Collective, &Buffers),
        (mode, loan): (Mode, Loan),
    ) -> Result<OpId> {
        let arguments = Arguments::of(membership.key, collective, buffers);
        if self.arguments != Some(arguments) {
            self.shape = Shape::new(&membership.group, collective, buffers)?;
            let may_recur = membership.next_call > 0 && !collective.kind.is_varying();
            self.arguments = may_recur.then_some(arguments);
            self.width = 0;
        }
        let mut fences = Vec::new();
        if self.shape.is_staged {
            for buffer in buffers.input.into_iter().chain([buffers.output]) {
                // SAFETY: the buffer is lent.
                fences.extend(unsafe { Fence::before(buffer) }?);
            }
        }
        self.terms.buffers = *buffers;
        self.combiner.clone_from(&collective.combiner);
        self.rewind((slot, membership), buffers, loan);
        let id = self.list(ops, membership, index, mode);
        for fence in fences {
            gpus.order(ops, id, Some(fence));
        }
        Ok(id)
    }

    /// Whether a call would take the steps that this one did, with one strand and nothing of the caller's to keep.
    #[inline(always)]
    pub fn is_repeated_by(&self, group: u64, collective: &Collective, buffers: &Buffers) -> bool {
        self.arguments == Some(Arguments::of(group, collective, buffers))
            && self.width == 1
            && !self.shape.is_staged
            && self.combiner.is_some() == collective.combiner.is_some()
    }

    /// Has it start again, as its group's next call.
    #[inline(always)]
    pub fn rewind(
        &mut self,
        (slot, membership): (usize, &Membership),
        buffers: &Buffers,
        loan: Loan,
    ) {
        (self.slot, self.number) = (slot, membership.next_call);
        let tag = membership.key | (self.number << STRAND_BITS & CALL_BITS);
        self.terms.renew(buffers, (tag, self.shape.signature), loan);
        self.strands[0].rewind();
    }

    /// Has its group count it, and gives it an operation whose continuation has this index.
    #[inline(always)]
    pub fn list(
        &mut self,
        ops: &mut Ops,
        membership: &mut Membership,
        index: usize,
        mode: Mode,
    ) -> OpId {
        let then = Some(Continuation(Layer::Coll, index));
        let id = ops.start_with((Peer::ANY, Convertor::EMPTY, self.terms.loan), then);
        (self.terms.id, self.is_blocking) = (Some(id), mode == Mode::Blocking);
        (membership.next_call, membership.is_busy) = (self.number + 1, self.is_blocking);
        membership.calls.push_back((self.number, id));
        id
    }

    /// The message that its first strand waits for.
    #[inline(always)]
    pub fn awaited(&self) -> Option<OpId> {
        self.strands[0].awaited()
    }

    /// Takes steps until all that are left must be waited for, and says whether none are.
    ///
    /// # Safety
    /// The buffers must still be lent.
    #[inline(always)]
    pub unsafe fn run<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        membership: &mut Membership,
    ) -> Result<bool> {
        if self.width == 0 {
            self.plan(membership)?;
        }
        // SAFETY: passed on to the caller, and the steps were planned for buffers of these lengths.
        unsafe {
            match self.width {
                1 => {
                    self.strands[0].run(lower, membership, (&self.terms, 0), self.combiner.as_ref())
                }
                _ => self.run_segments(lower, membership),
            }
        }
    }

    /// Gives the first strand its steps, and finds how many others there are to be.
    #[inline(never)]
    fn plan(&mut self, membership: &Membership) -> Result<()> {
        let (plan, first) = (Plan::new(&self.shape, membership), &mut self.strands[0]);
        self.segments = 0;
        if self.number == 0 {
            first.load(|steps| plan.introduction(membership.group.id().is_some(), steps))?;
        } else if plan.is_its_own_check() {
            first.load(|steps| plan.segment((0, 1), steps))?;
        } else {
            first.load(|steps| plan.check(steps))?;
            self.segments = plan.segments();
        }
        self.width = 1 + STRANDS.min(self.segments);
        Ok(())
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    unsafe fn run_segments<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        membership: &mut Membership,
    ) -> Result<bool> {
        let ([check, others @ ..], adder) = (&mut self.strands, Combiner::of(Op::<u64>::Sum)?);
        // SAFETY: passed on to the caller.
        let mut is_over = unsafe { check.run(lower, membership, (&self.terms, 0), Some(&adder))? };
        for (index, strand) in others[..self.width - 1].iter_mut().enumerate() {
            let (terms, rounds) = ((&self.terms, index + 1), &mut self.rounds[index]);
            is_over &= loop {
                // SAFETY: as above.
                let is_idle =
                    unsafe { strand.run(lower, membership, terms, self.combiner.as_ref())? };
                let next = index + *rounds * STRANDS;
                if !is_idle || next >= self.segments {
                    break is_idle;
                }
                *rounds += 1;
                let plan = Plan::new(&self.shape, membership);
                strand.load(|steps| plan.segment((next, self.segments), steps))?;
            };
        }
        Ok(is_over)
    }

    /// Whether its check is over.
    pub fn is_checked(&self) -> bool {
        self.width > 0 && self.strands[0].is_idle()
    }

    /// The ranks that its strands exchange messages with. One that has yet to be given its steps may add others.
    pub fn partners(&self) -> impl Iterator<Item = usize> {
        self.strands[..self.width].iter().flat_map(Strand::partners)
    }

    /// Takes no more steps, and cancels its messages.
    pub fn stop(&mut self, base: &mut Base, messages: &mut Messages) {
        self.arguments = None;
        self.strands.iter_mut().for_each(|strand| strand.stop(base, messages));
    }

    /// Takes back the buffers of its messages, whose loans must be recallable.
    pub fn abandon(&mut self, base: &mut Base, messages: &mut Messages) {
        if self
            .terms
            .buffers
            .input
            .into_iter()
            .chain([self.terms.buffers.output])
            .any(|it| it.is_on_gpu())
        {
            base.gpus.finish_copies();
        }
        self.strands.iter_mut().for_each(|strand| strand.abandon(base, messages));
    }

    /// Whether nothing is using its buffers any more, once it has been stopped.
    pub fn has_drained(&mut self, base: &mut Base, id: OpId) -> bool {
        self.strands.iter_mut().fold(true, |so_far, strand| strand.has_drained(base, id) & so_far)
    }

    /// Values that only the caller can combine. They are the same until it has [finished](Self::finish_combination).
    pub fn next_combination(&mut self) -> Option<Combination> {
        let shown = &mut self.shown;
        *shown = shown.or_else(|| self.strands.iter().position(|it| it.due().is_some()));
        self.strands[(*shown)?].due()
    }

    pub fn finish_combination(&mut self) {
        self.shown.take().into_iter().for_each(|it| self.strands[it].finish_combination());
    }

    /// Lets go of what was the caller's.
    #[inline]
    pub fn end(&mut self, ops: &mut Ops) {
        (self.rounds, self.shown) = Default::default();
        if let Some(combiner) = self.combiner.take_if(|it| it.kernel().is_none()) {
            ops.drop_later(Box::new(combiner));
        }
    }

    /// The bytes that it keeps.
    pub fn size(&self) -> usize {
        self.strands.iter().map(Strand::size).sum()
    }
}
