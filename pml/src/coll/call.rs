//! One collective call: its strands, and the segments that each takes in turn.

use byway_btl::Btl;

use super::Buffers;
use super::group::CALL_BITS;
use super::membership::Membership;
use super::schedule::Plan;
use super::shape::Shape;
use super::strand::{Lower, Strand, Terms};
use super::tuning::STRANDS;
use crate::channel::Base;
use crate::mem::{Combination, Combiner, Op};
use crate::tag::Messages;
use crate::types::{OpId, Result, Tag};

/// The bits of a tag that number a call's strands.
const STRAND_BITS: u32 = (STRANDS + 1).next_power_of_two().ilog2();

/// The first runs the check. Each of the others takes every [`STRANDS`]th segment.
pub type Strands = [Strand; STRANDS + 1];

pub struct Call {
    /// Its group's membership, and its place among that group's calls.
    pub slot: usize,
    pub number: u64,
    pub shape: Shape,
    pub buffers: Buffers,
    pub combiner: Option<Combiner>,
    pub is_blocking: bool,
    pub strands: Box<Strands>,
    pub progress: Progress,
}

/// How far a call has come.
#[derive(Default)]
pub struct Progress {
    /// The strands that it uses, which are none until it has begun.
    width: usize,
    segments: usize,
    /// How many schedules each strand has been given.
    rounds: [usize; STRANDS + 1],
    /// The strand whose values the caller has been shown.
    shown: Option<usize>,
}

impl Call {
    /// Takes steps until all that are left must be waited for, and says whether none are.
    ///
    /// # Safety
    /// The buffers must be lent on the terms of `id`'s loan.
    #[inline]
    pub unsafe fn run<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        membership: &mut Membership,
        id: OpId,
    ) -> Result<bool> {
        let Self {
            shape, number, strands, progress: Progress { width, segments, rounds, .. }, ..
        } = self;
        let Membership { group, hosts, key, doubt, .. } = membership;
        let plan =
            Plan { shape, hosts, rank: group.rank().0 as usize, size: group.members().len() };
        if *width == 0 {
            let strand = &mut strands[0];
            *width = 1;
            if *number == 0 {
                strand.load(|steps| plan.introduction(group.id().is_some(), steps))?;
            } else if plan.is_its_own_check() {
                strand.load(|steps| plan.segment((0, 1), steps))?;
            } else {
                strand.load(|steps| plan.check(steps))?;
                *segments = plan.segments();
                *width += STRANDS.min(*segments);
            }
        }
        let adder = (*width > 1).then(|| Combiner::of(Op::<u64>::Sum)).transpose()?;
        let mut terms = Terms {
            group,
            buffers: &self.buffers,
            combiner: adder.as_ref().or(self.combiner.as_ref()),
            signature: shape.signature,
            tag: Tag(*key | (*number << STRAND_BITS & CALL_BITS)),
            id,
            loan: lower.base.ops[id].loan(),
        };
        let (mut is_over, mut has_moved) = (true, false);
        for (index, strand) in strands[..*width].iter_mut().enumerate() {
            is_over &= loop {
                // SAFETY: passed on to the caller, and the steps were planned for these buffers.
                let is_idle = unsafe { strand.run(lower, &terms, &mut has_moved) }?;
                match index.checked_sub(1).map(|first| first + rounds[index] * STRANDS) {
                    Some(next) if is_idle && next < *segments => {
                        rounds[index] += 1;
                        strand.load(|steps| plan.segment((next, *segments), steps))?;
                    }
                    _ => break is_idle,
                }
            };
            (terms.tag.0, terms.combiner) = (terms.tag.0 + 1, self.combiner.as_ref());
        }
        if has_moved {
            *doubt = None;
        }
        Ok(is_over)
    }

    /// Takes no more steps, and cancels its messages.
    pub fn stop(&mut self, base: &mut Base, messages: &mut Messages) {
        self.strands.iter_mut().for_each(|strand| strand.stop(base, messages));
    }

    /// Takes back the buffers of its messages, whose loans must be recallable.
    pub fn abandon(&mut self, base: &mut Base, messages: &mut Messages) {
        if self.buffers.input.into_iter().chain([self.buffers.output]).any(|it| it.is_on_gpu()) {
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
        let shown = &mut self.progress.shown;
        *shown = shown.or_else(|| self.strands.iter().position(|it| it.due().is_some()));
        self.strands[(*shown)?].due()
    }

    pub fn finish_combination(&mut self) {
        self.progress.shown.take().into_iter().for_each(|it| self.strands[it].finish_combination());
    }

    /// Gives its strands, for another call.
    #[inline]
    pub fn into_strands(mut self) -> Box<Strands> {
        self.strands[..self.progress.width].iter_mut().for_each(Strand::clear);
        self.strands
    }
}
