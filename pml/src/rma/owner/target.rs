//! Applying the operations that reach a window in fragments.
//!
//! The origin's library has checked each of them, so one that fails here is a violation.

use std::sync::Arc;

use byway_btl::Convertor;

use super::postponed::Accumulate;
use super::{Owner, Task};
use crate::bulk::{Opcode, RemoteBuffer, Transfers};
use crate::channel::Base;
use crate::mem::Reduction;
use crate::op::Loan;
use crate::rma::Atomics;
use crate::types::{MAX_OUTSTANDING, OpId, Peer, Rights, Violation};
use crate::wire::{ReductionWords, Site, SiteWords};

pub(super) const FORBIDDEN: Violation =
    Violation("an access that its key to a window does not allow");

impl Owner {
    /// Checks a site, and the `len` bytes of it from `position` on. It gives the life of the site's
    /// key, and a convertor that covers the whole site and refers to it.
    fn resolve(
        &mut self,
        peer: Peer,
        site: &Site,
        (position, len): (usize, usize),
        (right, element): (Rights, usize),
    ) -> Result<(OpId, Convertor), Violation> {
        let (key, whole) = (self.attached_by(peer, site.key)?, site.layout.len());
        key.scope.check(site.place(), whole, right, element).map_err(|_| FORBIDDEN)?;
        let fits = position.checked_add(len).is_some_and(|end| end <= whole);
        let is_nics = right == Rights::ATOMIC && key.memory.atomics() == Atomics::Nic;
        if !fits || is_nics || (position | len) % element != 0 {
            return Err(FORBIDDEN);
        }
        Ok((key.life, site.place().within(key.memory.view_from(key.scope.start).base, whole)))
    }

    pub(super) fn apply_put(
        &mut self,
        peer: Peer,
        (site, position): (SiteWords, usize),
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (site, len) = (site.read().ok_or(FORBIDDEN)?, bytes.len());
        let (_, mut to) = self.resolve(peer, &site, (position, len), (Rights::WRITE, 1))?;
        // SAFETY: the site is within memory that its key keeps, and into which no reference leads.
        unsafe { to.slice(position, len).unpack(bytes) };
        Ok(())
    }

    /// Combines `bytes` into a window, and sends the old values if there is an operation to `reply` to.
    pub(super) fn hear_accumulate(
        &mut self,
        base: &mut Base,
        (peer, reply): (Peer, Option<OpId>),
        (site, position, reduction): (SiteWords, usize, ReductionWords),
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (site, reduction) = site
            .read()
            .zip(Reduction::read(reduction))
            .filter(|_| !bytes.is_empty())
            .ok_or(FORBIDDEN)?;
        self.resolve(
            peer,
            &site,
            (position, bytes.len()),
            (reduction.right(), reduction.element()),
        )?;
        self.accumulate_or_postpone(
            base,
            peer,
            Accumulate { site, position, reduction, reply },
            bytes,
        )
    }

    /// Starts to send `len` bytes of a site to the peer's operation.
    pub(super) fn serve_get(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        (peer, op): (Peer, OpId),
        site: SiteWords,
        (position, len): (usize, usize),
    ) -> Result<(), Violation> {
        // The channel counts our own operations too, and our completions lag the peer's.
        if len == 0
            || base.channels.get(peer).is_none_or(|it| it.operations() >= 4 * MAX_OUTSTANDING)
        {
            return Err(Violation("an empty get, or too many"));
        }
        let site = site.read().ok_or(FORBIDDEN)?;
        // Only a strided site must outlive this call, for the convertor to refer to.
        let kept = (site.layout.block_len() < site.layout.len()).then(|| Arc::new(site));
        let (life, from) = self.resolve(
            peer,
            kept.as_deref().unwrap_or(&site),
            (position, len),
            (Rights::READ, 1),
        )?;
        let task = self.add_task(Task::Serve(base.ops.hold(life), kept));
        let serve = base.start((peer, from, Loan::Firm), task);
        base.ops.forget(serve);
        transfers.start(
            base,
            (serve, Opcode::Stream, position..position + len),
            (RemoteBuffer::Origin(op), &[]),
        );
        Ok(())
    }
}
