//! Collectives, and making groups.

use byway_btl::{Btl, spill};

use super::Core;
use crate::coll::{Buffers, Collective, Collectives, Group, Lower, Memberships, Rank, Repeat};
use crate::engine::Layers;
use crate::mem::Combination;
use crate::op::{Loan, Started};
use crate::tag::Mode;
use crate::types::{OpId, Result};
use crate::unwind::without_unwinding;

/// The progress thread takes milliseconds to notice that a caller is computing. A call of this length takes so much
/// longer than to wake that thread that it does so at once.
const WORTH_A_SUMMONS: usize = 1 << 20;

impl<B: Btl> Core<'_, B> {
    #[inline]
    fn with_collectives<T>(
        &mut self,
        work: impl FnOnce(&mut Collectives, &mut Lower<B>) -> Result<T>,
    ) -> Result<T> {
        self.start(|Layers { base, messages, collectives, .. }, rails| {
            work(collectives, &mut Lower { base, rails, messages })
        })
    }

    /// Starts a collective. While a [blocking](Mode::Blocking) one is under way, it is an error to start another on
    /// its group. A call whose arguments are refused still counts as one.
    ///
    /// # Safety
    /// The buffers and their descriptions must stay valid until the call has an outcome, and the output unread.
    pub unsafe fn collective(
        &mut self,
        group: &Group,
        collective: &Collective,
        buffers: Buffers,
        terms: (Mode, Loan),
    ) -> Result<OpId> {
        let len = buffers.output.remaining().max(buffers.input.map_or(0, |it| it.remaining()));
        if terms.0 != Mode::Blocking && len >= WORTH_A_SUMMONS {
            self.0.layers.base.ops.wake_later(self.0.summons.clone());
        }
        // SAFETY: passed on to the caller.
        self.with_collectives(|it, lower| unsafe {
            it.start(lower, (group, collective), &buffers, terms)
        })
    }

    /// Starts a blocking collective. One that is short and repeats the last is polled for here, for a microsecond or
    /// two, and needs no operation if that is enough.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective).
    #[inline(always)]
    pub unsafe fn run_collective(
        &mut self,
        group: &Group,
        collective: &Collective,
        buffers: &Buffers,
        loan: Loan,
    ) -> Result<Started> {
        let Layers { base, collectives, .. } = &mut self.0.layers;
        let Some(mut repeat) =
            collectives.repeat(&mut base.channels, (group, collective), buffers, loan)
        else {
            // SAFETY: passed on to the caller.
            return unsafe {
                self.collective(group, collective, spill(*buffers), (Mode::Blocking, loan))
            }
            .map(Started::Pending);
        };
        // SAFETY: passed on to the caller, and the repeat is ended or listed before this returns.
        match without_unwinding(|| unsafe { self.poll_for(&mut repeat) }) {
            Ok(true) => {
                self.0.layers.collectives.end_repeat(repeat);
                self.0.catch_up();
                Ok(Started::Done)
            }
            Ok(false) => self.with_collectives(|it, lower| Ok(it.list(lower, repeat, None))),
            Err(error) => {
                self.with_collectives(|it, lower| Ok(it.list(lower, repeat, Some(error))))
            }
        }
    }

    /// Runs a repeat for at least one round of polls, and says whether it has taken all its steps.
    ///
    /// # Safety
    /// Its buffers must be lent.
    #[inline(always)]
    unsafe fn poll_for(&mut self, repeat: &mut Repeat) -> Result<bool> {
        let mut rounds = 2_u8;
        loop {
            let (Layers { base, messages, collectives, .. }, rails) =
                (&mut self.0.layers, &mut self.0.rails);
            // SAFETY: passed on to the caller.
            if unsafe { collectives.run_repeat(&mut Lower { base, rails, messages }, repeat)? } {
                return Ok(true);
            }
            let Some(message) = repeat.awaited().filter(|_| rounds > 0) else { return Ok(false) };
            self.end_burst();
            while rounds > 0 && self.is_pending(message) {
                rounds -= u8::from(self.0.spin());
            }
        }
    }

    /// The values for which a collective waits, if its combiner is the [caller's](crate::Combiner::by_caller). They
    /// are the same until they are [finished](Self::finish_combination), and their memory is only sure to last
    /// until the engine is left.
    pub fn next_combination(&mut self, id: OpId) -> Option<Combination> {
        let Layers { base, collectives, .. } = &mut self.0.layers;
        collectives.call(&mut base.ops, id)?.next_combination()
    }

    /// Goes on with a collective whose values have been combined, unless it has ended meanwhile.
    pub fn finish_combination(&mut self, id: OpId) {
        let Layers { base, collectives, .. } = &mut self.0.layers;
        if let Some(call) = collectives.call(&mut base.ops, id) {
            call.finish_combination();
            base.ops.settle(id);
            self.0.catch_up();
        }
    }

    /// Takes the place of a collective whose arguments the caller has refused, so that no member waits for it.
    pub fn refuse_collective(&mut self, group: &Group) {
        let _ = self.with_collectives(|it, lower| {
            it.refuse(lower, group);
            Ok(())
        });
    }

    /// Closes a group on which this member will not make the calls that the others wait for.
    pub fn leave_group(&mut self, group: &Group) {
        let _ = self.with_collectives(|it, lower| {
            it.leave(lower, group);
            Ok(())
        });
    }

    /// A new group of the members that have these ranks, in this order. Only they make it, and those that make
    /// several with one list must do so in the same order.
    pub fn subgroup(&mut self, parent: &Group, ranks: &[Rank]) -> Result<Group> {
        let Layers { base, collectives, .. } = &mut self.0.layers;
        collectives.memberships.subgroup(&mut base.channels, parent, ranks)
    }

    /// The same, under a key that is made of `words`. If those have a random nonce from each member, none could have
    /// chosen or foreseen the key, so no call on any other group can be mistaken for one on this.
    pub fn derive_group(&mut self, parent: &Group, ranks: &[Rank], words: &[u64]) -> Result<Group> {
        Memberships::derive(&mut self.0.layers.base.channels, parent, ranks, words)
    }

    /// The number by which every member knows a group. Its lowest 16 bits are 0.
    pub fn group_key(&mut self, group: &Group) -> Result<u64> {
        let Layers { base, collectives, .. } = &mut self.0.layers;
        collectives.memberships.key_of(&mut base.channels, group)
    }

    /// A number that the endpoints of one host have in common.
    pub fn host(&mut self) -> u64 {
        self.0.layers.base.channels.host()
    }
}
