//! The steps of one collective call, and how they end when a member is missing.
//!
//! A member that leaves a call part-way makes no more, and sends a *notice* to all who could ever
//! wait for it. One that does wait for it fails in turn, so the news reaches everyone that it
//! affects. A notice comes after its sender's steps, so a call that can still succeed does.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway_btl::{Btl, Source, Target};

use super::{Group, Rank, partners};
use crate::unwind::without_unwinding;
use crate::{Engine, Error, Handle, Mode, Peer, RequestId, Result, Status, Tag};

/// A tag is the group's id, this bit in a notice, and otherwise the call's number.
const NOTICE: u32 = 1 << 31;
/// A notice's data is the rank at fault, with one of these.
const LOST: u64 = 0;
const LEFT: u64 = 1 << 32;
const LATE: u64 = 2 << 32;
/// How long a step may go on once any member is known to be lost. That member may have done its
/// part, but the one awaited may also have heard of the loss, and never call.
const GRACE: Duration = Duration::from_millis(500);
const OUT_OF_STEP: Error =
    Error::Misuse("a member's collective timed out or failed, so the group is out of step");

/// Ranks are taken modulo the group's size.
pub struct Call<'a, B: Btl> {
    handle: &'a Handle<B>,
    group: &'a Group,
    pub rank: usize,
    number: u32,
}

/// Why a wait for a step is over.
enum End {
    Finished(Result<Status>),
    Hopeless(Error),
    /// Some member is lost.
    Doubtful(Error),
}

impl<'a, B: Btl> Call<'a, B> {
    pub fn new(handle: &'a Handle<B>, group: &'a Group) -> Result<Self> {
        if let Some(failure) = group.failure.get() {
            return Err(failure.clone());
        }
        let number = group.calls.fetch_add(1, Relaxed) & !NOTICE;
        Ok(Self { handle, group, rank: group.rank.0 as usize, number })
    }

    fn member(&self, rank: usize, number: u32) -> (Peer, Tag) {
        let tag = Tag(u64::from(self.group.id) << 32 | u64::from(number));
        (self.group.members[rank % self.group.members.len()], tag)
    }

    pub fn send(&self, to: usize, data: Source) -> Result<()> {
        self.judge(0, self.deliver(to, data).map(|()| 0))
    }

    pub fn receive(&self, from: usize, buffer: Target) -> Result<()> {
        let len = buffer.len();
        // SAFETY: the buffer is borrowed until the outcome is taken.
        let outcome = unsafe { self.post(from, buffer) }.and_then(|id| self.finish(from, id));
        self.judge(len, outcome)
    }

    pub fn exchange(
        &self,
        (to, data): (usize, Source),
        (from, buffer): (usize, Target),
    ) -> Result<()> {
        let len = buffer.len();
        // SAFETY: the buffer is borrowed until the outcome is taken, on either path.
        let id = unsafe { self.post(from, buffer) }.map_err(|error| self.give_up(error))?;
        without_unwinding(|| {
            self.send(to, data).inspect_err(|_| _ = self.handle.abort(id))?;
            self.judge(len, self.finish(from, id))
        })
    }

    /// # Safety
    /// The buffer must stay borrowed until the request's outcome is taken.
    unsafe fn post(&self, from: usize, buffer: Target) -> Result<RequestId> {
        let pattern = self.group.context.pattern(self.member(from, self.number).into());
        // SAFETY: passed on to the caller.
        unsafe { self.handle.enter().receive(pattern, buffer.into_convertor()) }
    }

    fn deliver(&self, to: usize, data: Source) -> Result<()> {
        let envelope = self.group.context.envelope(self.member(to, self.number).into());
        // SAFETY: the data is borrowed until the outcome is taken.
        let id = unsafe { self.handle.enter().send(envelope, data.convertor(), Mode::Blocking)? };
        id.map_or(Ok(()), |id| self.finish(to, id).map(drop))
    }

    /// Takes the outcome of a request that depends on `partner`, and gives the length that it moved.
    fn finish(&self, partner: usize, id: RequestId) -> Result<usize> {
        let (mut deadline, mut doubt) = (self.handle.deadline(), None);
        let outcome = without_unwinding(|| {
            let why = loop {
                match self.wait(partner, id, deadline, doubt.is_none()) {
                    Some(End::Finished(outcome)) => return outcome,
                    Some(End::Hopeless(error)) => break error,
                    Some(End::Doubtful(error)) => doubt = Some(error),
                    None => break doubt.unwrap_or(Error::TimedOut),
                }
                deadline = deadline.into_iter().chain([Instant::now() + GRACE]).min();
            };
            self.handle
                .abort(id)
                .map_err(|error| if error == Error::Cancelled { why } else { error })
        });
        outcome.map(|status| status.len)
    }

    fn wait(
        &self,
        partner: usize,
        id: RequestId,
        deadline: Option<Instant>,
        heeds_losses: bool,
    ) -> Option<End> {
        let mut seen = None;
        self.handle.wait_from(self.handle.enter(), deadline, |engine| {
            if let Some(outcome) = engine.take(id) {
                return Some(End::Finished(outcome));
            }
            if seen.replace(engine.activity()) == Some(engine.activity()) {
                return None;
            }
            let notice = self.notice_from(engine, partner).map(End::Hopeless);
            notice.or_else(|| heeds_losses.then(|| self.lost_member(engine))?.map(End::Doubtful))
        })
    }

    fn notice_from(&self, engine: &mut Engine<B>, partner: usize) -> Option<Error> {
        if engine.state.unexpected.is_empty() {
            return None;
        }
        let (teller, tag) = self.member(partner, NOTICE);
        let notice = engine.probe(self.group.context.pattern((teller, tag).into())).ok()??.data?;
        let peer = self.group.peer(Rank(notice as u32)).unwrap_or(teller);
        Some(match notice & !u64::from(u32::MAX) {
            LEFT => Error::PeerLeft(peer),
            LATE => OUT_OF_STEP,
            _ => Self::loss_of(engine, peer).unwrap_or_else(|| {
                let cause = format!("{teller} says that a collective has missed it").into();
                Error::PeerLost { peer, cause }
            }),
        })
    }

    fn loss_of(engine: &mut Engine<B>, peer: Peer) -> Option<Error> {
        let failure = engine.state.peers.known(peer).ok()?.failure.as_deref();
        failure.filter(|failure| matches!(failure, Error::PeerLost { .. })).cloned()
    }

    fn lost_member(&self, engine: &mut Engine<B>) -> Option<Error> {
        if self.group.losses_seen.load(Relaxed) == engine.losses {
            return None;
        }
        let loss = self.group.members.iter().find_map(|&peer| Self::loss_of(engine, peer));
        if loss.is_none() {
            self.group.losses_seen.store(engine.losses, Relaxed);
        }
        loss
    }

    /// Judges a step, which should have moved `len` bytes.
    fn judge(&self, len: usize, outcome: Result<usize>) -> Result<()> {
        match outcome {
            Ok(moved) if moved == len => Ok(()),
            Ok(_) | Err(Error::Truncated { .. }) => {
                Err(Error::Misuse("the members of a group gave a collective different lengths"))
            }
            Err(error) => Err(self.give_up(error)),
        }
    }

    /// Closes the group, and sends the notices.
    #[cold]
    fn give_up(&self, error: Error) -> Error {
        let rank_of = |peer| u64::from(self.group.rank_of(peer).unwrap_or(self.group.rank).0);
        let (notice, lasting) = match error {
            Error::PeerLost { peer, .. } | Error::Unreachable { peer, .. } => {
                (LOST | rank_of(peer), error.clone())
            }
            Error::PeerLeft(peer) | Error::UnknownPeer(peer) => {
                (LEFT | rank_of(peer), error.clone())
            }
            _ => (LATE, OUT_OF_STEP),
        };
        if self.group.failure.set(lasting).is_ok() {
            let mut engine = self.handle.enter();
            for rank in partners(self.rank, self.group.members.len()) {
                let envelope = self.group.context.envelope(self.member(rank, NOTICE).into());
                // A partner that cannot be told has lost us, and needs no telling.
                if let Ok(Some(id)) = engine.inject(envelope.with_data(notice), &[]) {
                    engine.orphan(id, Box::new(()));
                }
            }
        }
        error
    }
}
