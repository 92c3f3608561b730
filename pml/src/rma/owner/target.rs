//! Applying the operations that reach a window in fragments.
//!
//! The origin's library has checked each of them, so one that fails here is a violation.

use std::sync::Arc;

use byway_btl::Convertor;

use super::keys::ExportedKey;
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

/// Fails if a peer has too many requests under way. The channel counts our own operations too, and our
/// completions lag the peer's.
fn check_room(base: &mut Base, peer: Peer) -> Result<(), Violation> {
    let has_room = base.channels.get(peer).is_some_and(|it| it.operations() < 4 * MAX_OUTSTANDING);
    has_room.then_some(()).ok_or(Violation("too many requests at once"))
}

impl Owner {
    /// Checks a site, and the `len` bytes of it from `position` on. It gives the site's
    /// key, and the addresses of the whole site, which refer to it.
    fn resolve(
        &mut self,
        peer: Peer,
        site: &Site,
        (position, len): (usize, usize),
        (right, element): (Rights, usize),
    ) -> Result<(&ExportedKey, Convertor), Violation> {
        let (key, whole) = (self.attached_by(peer, site.key)?, site.layout.len());
        key.scope.check(site.place(), whole, right, element).map_err(|_| FORBIDDEN)?;
        let fits = position.checked_add(len).is_some_and(|end| end <= whole);
        let is_nics = right == Rights::ATOMIC && key.memory.atomics() == Atomics::Nic;
        if !fits || is_nics || (position | len) % element != 0 {
            return Err(FORBIDDEN);
        }
        Ok((key, site.place().within(key.memory.view_from(key.scope.start).base, whole)))
    }

    pub(super) fn apply_put(
        &mut self,
        base: &mut Base,
        peer: Peer,
        (site, position): (SiteWords, usize),
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (site, len) = (site.read().ok_or(FORBIDDEN)?, bytes.len());
        let (key, mut to) = self.resolve(peer, &site, (position, len), (Rights::WRITE, 1))?;
        // SAFETY: the site is within memory that its key keeps, and into which no reference leads.
        unsafe {
            let mut to = to.slice(position, len);
            match key.memory.gpu() {
                Some(gpu) => base.upload((peer, key.life), (gpu, to), bytes),
                None => to.unpack(bytes),
            }
        }
        Ok(())
    }

    /// Takes a peer's flush once the bytes that have arrived are on their GPUs.
    pub(super) fn flush_uploads(
        &mut self,
        base: &mut Base,
        peer: Peer,
        op: OpId,
    ) -> Result<(), Violation> {
        check_room(base, peer)?;
        let id = base.start((peer, Convertor::EMPTY, Loan::Firm), self.add_task(Task::Flush(op)));
        base.ops.forget(id);
        base.gpus.follow_uploads(&mut base.ops, id);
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
        let site = site.read().ok_or(FORBIDDEN)?;
        let custom = self.attached_by(peer, site.key)?.memory.reductions;
        let is_whole = |it: &Reduction| !bytes.is_empty() && it.whole(bytes.len()) == bytes.len();
        let reduction = Reduction::read(reduction, custom).filter(is_whole).ok_or(FORBIDDEN)?;
        let (key, _) = self.resolve(
            peer,
            &site,
            (position, bytes.len()),
            (reduction.right(), reduction.alignment()),
        )?;
        key.memory.check_on_host().map_err(|_| FORBIDDEN)?;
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
        check_room(base, peer)?;
        let site = site.read().filter(|_| len > 0).ok_or(FORBIDDEN)?;
        // Only a strided site must outlive this call, for the convertor to refer to.
        let kept = (site.layout.block_len() < site.layout.len()).then(|| Arc::new(site));
        let (key, from) = self.resolve(
            peer,
            kept.as_deref().unwrap_or(&site),
            (position, len),
            (Rights::READ, 1),
        )?;
        // SAFETY: the site has been checked against the key.
        let view = unsafe { key.memory.gpu_view(key.scope.start, site.place(), site.layout.len()) };
        let (from, kept): (_, Box<dyn Send>) = match (view, kept) {
            (Some(view), _) => (view.convertor(), Box::new(view)),
            (None, Some(site)) => (from, Box::new(site)),
            (None, None) => (from, Box::new(())),
        };
        let life = base.ops.hold(key.life);
        let task = self.add_task(Task::Serve(life, kept));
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
