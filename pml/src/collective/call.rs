//! The steps of one collective call, and how they end when a member is missing.
//!
//! A member that leaves a call part-way makes no more, and sends a *notice* to all who could ever
//! wait for it. One that does wait for it fails in turn, so the news reaches everyone that it
//! affects. A notice comes after its sender's steps, so a call that can still succeed does.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use byway_btl::{Btl, Convertor, Source, Target};

use super::group::NOTICE;
use super::{Group, Rank, doublings, partners};
use crate::unwind::without_unwinding;
use crate::{Context, Engine, Envelope, Error, Handle, Mode, Peer, RequestId, Result, Status, Tag};

/// A notice's data is the rank at fault, with one of these.
const LOST: u64 = 0;
const LEFT: u64 = 1 << 32;
const LATE: u64 = 2 << 32;
/// How long a step may go on once any member is known to be lost. That member may have done its
/// part, but the one awaited may also have heard of the loss, and never call.
const GRACE: Duration = Duration::from_millis(500);
const OUT_OF_STEP: Error =
    Error::Misuse("a member's collective timed out or failed, so the group is out of step");

const CLASH: Error = Error::Misuse("two threads made collectives on one group at once");

/// Which collective a call is. Each message says so, since the members may disagree.
#[derive(Clone, Copy)]
pub enum Kind {
    Barrier,
    Allgather,
    Allreduce,
    Broadcast(Rank),
}

/// Ranks are taken modulo the group's size.
pub struct Call<'a, B: Btl> {
    handle: &'a Handle<B>,
    group: &'a Group,
    pub rank: usize,
    key: u64,
    /// The call's number and kind, which is the data of its messages.
    signature: u64,
    /// The call was made by a destructor, while its thread unwound.
    was_panicking: bool,
}

/// Why a wait for a step is over.
enum End {
    Finished(Result<Status>),
    Hopeless(Error),
    /// Some member is lost.
    Doubtful(Error),
}

impl<'a, B: Btl> Call<'a, B> {
    pub fn new(handle: &'a Handle<B>, group: &'a Group, kind: Kind) -> Result<Self> {
        handle.enter()?;
        if group.is_in_call.swap(true, Acquire) {
            return Err(group.failure.get_or_init(|| CLASH).clone());
        }
        // Only now is a failure of the call before this one sure to show.
        if let Some(failure) = group.failure.get() {
            group.is_in_call.store(false, Release);
            return Err(failure.clone());
        }
        let mut call = Self {
            handle,
            group,
            rank: group.rank().0 as usize,
            key: 0,
            signature: 0,
            was_panicking: std::thread::panicking(),
        };
        match group.key.get() {
            Some(&key) => call.key = key,
            None => call.introduce()?,
        }
        let kind = match kind {
            Kind::Barrier => 1,
            Kind::Allgather => 2,
            Kind::Allreduce => 3,
            Kind::Broadcast(root) => root.0.wrapping_add(4),
        };
        call.signature = u64::from(group.calls.fetch_add(1, Relaxed)) << 32 | u64::from(kind);
        Ok(call)
    }

    /// Gives the group its key. If the user chose its id, no data is sent until every member has come,
    /// so one that comes late gets nothing that was meant for an attempt which has been given up.
    #[cold]
    fn introduce(&mut self) -> Result<()> {
        let mut engine = self.handle.reenter();
        let (key, own) = (engine.next_key(self.group)?, engine.own_rank(self.group));
        drop(engine);
        self.key = *self.group.key.get_or_init(|| key);
        if own != Some(self.group.rank()) {
            self.rank = own.map_or(self.rank, |own| own.0 as usize);
            return Err(
                self.give_up(Error::Misuse("the member at the group's rank is not this endpoint"))
            );
        }
        if self.group.has_chosen_id() {
            self.meet()?;
            self.group.settle().map_err(|error| self.give_up(error))?;
            // Nor is any sent until no member has found a twin.
            self.meet()?;
        }
        Ok(())
    }

    /// The dissemination barrier.
    pub fn meet(&self) -> Result<()> {
        let size = self.group.members().len();
        doublings(size).try_for_each(|distance| {
            self.exchange(
                (self.rank + distance, Source::EMPTY),
                (self.rank + size - distance, Target::EMPTY),
            )
        })
    }

    fn member(&self, rank: usize) -> Peer {
        let members = self.group.members();
        members[rank % members.len()]
    }

    fn envelope(&self, to: usize, tag: u64, data: u64) -> Envelope {
        Context::COLLECTIVE.envelope(Envelope::new(self.member(to), Tag(tag)).with_data(data))
    }

    pub fn send(&self, to: usize, data: Source) -> Result<()> {
        self.deliver(to, data).map_err(|error| self.give_up(error))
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
        let pattern = Context::COLLECTIVE.pattern((self.member(from), Tag(self.key)).into());
        // SAFETY: passed on to the caller.
        unsafe { self.handle.reenter().receive(pattern, buffer.into_convertor()) }
    }

    fn deliver(&self, to: usize, data: Source) -> Result<()> {
        let envelope = self.envelope(to, self.key, self.signature);
        // SAFETY: the data is borrowed until the outcome is taken.
        let id = unsafe { self.handle.reenter().send(envelope, data.convertor(), Mode::Blocking)? };
        id.map_or(Ok(()), |id| self.finish(to, id).map(drop))
    }

    /// Takes the outcome of a request that depends on `partner`.
    fn finish(&self, partner: usize, id: RequestId) -> Result<Status> {
        let (mut deadline, mut doubt) = (self.handle.deadline(), None);
        without_unwinding(|| {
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
        })
    }

    fn wait(
        &self,
        partner: usize,
        id: RequestId,
        deadline: Option<Instant>,
        heeds_losses: bool,
    ) -> Option<End> {
        let mut seen = None;
        self.handle.wait_from(self.handle.reenter(), deadline, |engine| {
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
        let teller = self.member(partner);
        let pattern = Context::COLLECTIVE.pattern((teller, Tag(self.key | NOTICE)).into());
        let notice = engine.probe(pattern).ok()??.data?;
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
        let loss = self.group.members().iter().find_map(|&peer| Self::loss_of(engine, peer));
        if loss.is_none() {
            self.group.losses_seen.store(engine.losses, Relaxed);
        }
        loss
    }

    /// Judges a receive, which should have brought `len` bytes.
    fn judge(&self, len: usize, outcome: Result<Status>) -> Result<()> {
        Err(self.give_up(match outcome {
            Ok(status) | Err(Error::Truncated { status, .. })
                if status.data != Some(self.signature) =>
            {
                Error::Misuse(
                    "the members of a group made different collectives, or named different roots",
                )
            }
            Ok(status) if status.len == len => return Ok(()),
            Ok(_) | Err(Error::Truncated { .. }) => {
                Error::Misuse("the members of a group gave a collective different lengths")
            }
            Err(error) => error,
        }))
    }

    /// Closes the group, and sends the notices.
    #[cold]
    fn give_up(&self, error: Error) -> Error {
        let rank_of = |peer| self.group.rank_of(peer).map_or(self.rank as u64, |it| it.0.into());
        let (notice, lasting) = match error {
            Error::PeerLost { peer, .. } | Error::Unreachable { peer, .. } => {
                (LOST | rank_of(peer), error.clone())
            }
            Error::PeerLeft(peer) | Error::UnknownPeer(peer) => {
                (LEFT | rank_of(peer), error.clone())
            }
            _ => (LATE, OUT_OF_STEP),
        };
        // A group that is over is no twin of the one that replaces it.
        let _ = self.group.settle();
        if self.group.failure.set(lasting).is_ok() {
            self.tell_partners(notice);
        }
        error
    }

    fn tell_partners(&self, notice: u64) {
        let mut engine = self.handle.reenter();
        for rank in partners(self.rank, self.group.members().len()) {
            let envelope = self.envelope(rank, self.key | NOTICE, notice);
            // SAFETY: an empty buffer cannot dangle.
            let started = unsafe { engine.send(envelope, Convertor::EMPTY, Mode::Blocking) };
            // A partner that cannot be told has lost us, and needs no telling.
            if let Ok(Some(id)) = started {
                engine.orphan(id, Box::new(()));
            }
        }
        engine.bury_group(self.key);
    }
}

impl<B: Btl> Drop for Call<'_, B> {
    fn drop(&mut self) {
        // The user's reduction may have panicked, or another thread may have broken in.
        if std::thread::panicking() && !self.was_panicking {
            self.give_up(OUT_OF_STEP);
        } else if self.group.failure.get() == Some(&CLASH) {
            self.tell_partners(LATE);
        }
        self.group.is_in_call.store(false, Release);
    }
}
