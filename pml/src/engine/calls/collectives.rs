//! Collectives.

use byway_btl::Btl;

use super::Core;
use crate::coll::{Collective, Collectives, Group, Lower};
use crate::engine::Layers;
use crate::op::Loan;
use crate::types::{OpId, Result};

impl<B: Btl> Core<'_, B> {
    fn with_collectives<T>(
        &mut self,
        work: impl FnOnce(&mut Collectives, &mut Lower<B>) -> Result<T>,
    ) -> Result<T> {
        self.start(|Layers { base, messages, collectives, .. }, rails| {
            work(collectives, &mut Lower { base, rails, messages })
        })
    }

    /// Starts a collective.
    ///
    /// An allreduce may succeed with data in its status. The caller then combines `theirs` into `data`,
    /// with the partner's values on the left if the data is 1, and [continues](Self::continue_allreduce)
    /// the call. If it cannot, it must [leave](Self::leave_group) the call.
    ///
    /// # Safety
    /// The buffers must be contiguous. They must stay valid, and untouched but for the combining, until
    /// the call has failed, has been left, or has succeeded with no data in its status.
    pub unsafe fn collective(
        &mut self,
        group: &Group,
        collective: Collective,
        loan: Loan,
    ) -> Result<OpId> {
        // SAFETY: passed on to the caller.
        self.with_collectives(|it, lower| unsafe { it.start(lower, group, collective, loan) })
    }

    /// Goes on with an allreduce whose values have been combined.
    pub fn continue_allreduce(&mut self, group: &Group, loan: Loan) -> Result<OpId> {
        self.with_collectives(|it, lower| it.proceed(lower, group, loan))
    }

    /// Closes a group on which this member will not make the calls that the others wait for. That includes
    /// the rest of an allreduce that is waiting for its values to be combined.
    pub fn leave_group(&mut self, group: &Group) {
        let _ = self.with_collectives(|it, lower| {
            it.leave(lower, group);
            Ok(())
        });
    }

    /// A new group of the same members, whose key is made of a random nonce from each. None of them could
    /// have chosen or foreseen it, so no call on any other group can be mistaken for one on this.
    pub fn duplicate_group(&mut self, group: &Group, nonces: &[u64]) -> Result<Group> {
        Collectives::duplicate(&mut self.0.layers.base.channels, group, nonces)
    }
}
