//! Running the schedule of one collective call, and ending it when a member is missing.
//!
//! A member that leaves a call part-way makes no more, and sends a *notice* to all who could ever
//! wait for it. One that does wait for it fails in turn, so the news reaches everyone that it
//! affects. A notice comes after its sender's steps, so a call that can still succeed does.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_btl::Btl;

use super::group::{NOTICE, Rank, Shared};
use super::schedule::{Step, partners};
use crate::channel::{Base, Rails};
use crate::op::{Lent, Loan, Notify, Started};
use crate::tag::{Messages, Mode};
use crate::types::{Context, Envelope, Error, OpId, Pattern, Peer, Result, Status, Tag};

/// A notice's data is the rank at fault, with one of these.
const LOST: u64 = 0;
const LEFT: u64 = 1 << 32;
const LATE: u64 = 2 << 32;
/// How long a step may go on once any member is known to be lost. That member may have done its
/// part, but the one awaited may also have heard of the loss, and never call.
const GRACE: Duration = Duration::from_millis(500);

pub const OUT_OF_STEP: Error =
    Error::Misuse("a member's collective timed out or failed, so the group is out of step");

/// The layers that a call works with.
pub struct Lower<'a, B> {
    pub base: &'a mut Base,
    pub rails: &'a mut Rails<B>,
    pub messages: &'a mut Messages,
}

/// A message of the step under way.
#[derive(Clone, Copy)]
struct Leg {
    id: OpId,
    partner: Peer,
    /// For a receive, the length and the signature that its message should have.
    expected: Option<(usize, u64)>,
}

/// Why a call has stopped running.
pub enum Stop {
    /// It waits for a message, and its operation is held until then.
    Waiting,
    /// The caller is to combine what has arrived. The partner's rank is the lower if this is true.
    Combine(bool),
    Over(Result<()>),
}

pub struct Call {
    pub group: Arc<Shared>,
    /// This endpoint's true rank, whatever the group says.
    rank: usize,
    key: u64,
    steps: VecDeque<Step>,
    /// The send and the receive of the step under way. The last is waited for first.
    legs: Vec<Leg>,
    /// Its operation. It has none while the caller combines.
    pub operation: Option<OpId>,
    /// The loss of a member that it knows of, and when it stops hoping to do without that member.
    doubt: Option<(Error, Instant)>,
    /// Why the leg that is waited for has been cancelled.
    cancelled_for: Option<Error>,
    failure: Option<Error>,
}

impl Call {
    pub fn new(group: Arc<Shared>, (rank, key): (usize, u64), steps: VecDeque<Step>) -> Self {
        let (legs, operation, doubt, cancelled_for, failure) = Default::default();
        Self { group, rank, key, steps, legs, operation, doubt, cancelled_for, failure }
    }

    pub fn key(&self) -> u64 {
        self.key
    }

    pub fn timer(&self) -> Option<Instant> {
        self.doubt.as_ref().filter(|_| self.cancelled_for.is_none()).map(|&(_, at)| at)
    }

    fn envelope(&self, to: usize, tag: u64, data: u64) -> Envelope {
        Context::COLLECTIVE.envelope(Envelope::new(self.group.member(to), Tag(tag)).with_data(data))
    }

    /// Takes steps until one must be waited for.
    ///
    /// # Safety
    /// The buffers of the steps must be lent on the terms of `id`'s loan.
    pub unsafe fn run<B: Btl>(&mut self, lower: &mut Lower<B>, id: OpId) -> Stop {
        loop {
            while let Some(&leg) = self.legs.last() {
                let Some(outcome) = lower.base.ops.take(leg.id) else {
                    let parent = lower.base.ops.hold(id);
                    lower.base.ops.notify(leg.id, Notify::Parent(parent));
                    return Stop::Waiting;
                };
                self.legs.pop();
                self.doubt = None;
                let why = self.cancelled_for.take();
                let judged = leg
                    .judge(outcome)
                    .map_err(|it| why.filter(|_| it == Error::Cancelled).unwrap_or(it));
                judged.unwrap_or_else(|error| self.give_up(lower, error));
            }
            let stepped = match (&self.failure, self.steps.pop_front()) {
                (Some(failure), _) => return Stop::Over(Err(failure.clone())),
                (None, None) => return Stop::Over(Ok(())),
                (None, Some(Step::Combine { they_are_lower })) => {
                    return Stop::Combine(they_are_lower);
                }
                (None, Some(Step::Settle)) => self.group.settle(),
                (None, Some(Step::Rotate { all, by })) => {
                    let start = all.address().expect("it is contiguous");
                    // SAFETY: the caller lends the buffer, and no message is using it.
                    unsafe { std::slice::from_raw_parts_mut(start, all.remaining()) }
                        .rotate_right(by);
                    Ok(())
                }
                (None, Some(Step::Exchange { send, receive, signature })) => {
                    let loan = lower.base.ops[id].loan();
                    // SAFETY: passed on to the caller.
                    let lend = |(partner, buffer)| (partner, unsafe { Lent::new(buffer) });
                    self.exchange(lower, [send.map(lend), receive.map(lend)], signature, loan)
                }
            };
            stepped.unwrap_or_else(|error| self.give_up(lower, error));
        }
    }

    fn exchange<B: Btl>(
        &mut self,
        Lower { base, rails, messages }: &mut Lower<B>,
        [send, receive]: [Option<(usize, Lent)>; 2],
        signature: u64,
        loan: Loan,
    ) -> Result<()> {
        if let Some((from, buffer)) = receive {
            let partner = self.group.member(from);
            let pattern = Context::COLLECTIVE.pattern((partner, Tag(self.key)).into());
            let id = messages.receive(base, pattern, buffer, loan)?;
            self.legs.push(Leg {
                id,
                partner,
                expected: Some((buffer.convertor().remaining(), signature)),
            });
        }
        if let Some((to, data)) = send {
            let envelope = self.envelope(to, self.key, signature);
            let started = messages.send((base, rails), (envelope, data), (Mode::Blocking, loan))?;
            if let Started::Pending(id) = started {
                self.legs.push(Leg { id, partner: envelope.peer, expected: None });
            }
        }
        Ok(())
    }

    /// Cancels the message that is waited for, if it can never come or a lost member's grace is over.
    /// It says whether it did.
    pub fn review(&mut self, base: &mut Base, messages: &mut Messages, now: Instant) -> bool {
        let Some(leg) = self.legs.last().filter(|_| self.cancelled_for.is_none()) else {
            return false;
        };
        if self.doubt.is_none() {
            self.doubt = self.group.lost_member(&mut base.channels).map(|loss| (loss, now + GRACE));
        }
        let expired = self.doubt.clone().filter(|&(_, at)| at <= now).map(|(loss, _)| loss);
        self.cancelled_for = self.notice_from(base, messages, leg.partner).or(expired);
        if self.cancelled_for.is_some() && base.ops.is_pending(leg.id) {
            messages.cancel(base, leg.id);
        }
        self.cancelled_for.is_some()
    }

    fn notice_from(&self, base: &mut Base, messages: &mut Messages, teller: Peer) -> Option<Error> {
        let pattern = Context::COLLECTIVE.pattern(Pattern::from((teller, Tag(self.key | NOTICE))));
        let notice = messages.peek(pattern)?.data?;
        let peer = self.group.peer(Rank(notice as u32)).unwrap_or(teller);
        Some(match notice & !u64::from(u32::MAX) {
            LEFT => Error::PeerLeft(peer),
            LATE => OUT_OF_STEP,
            _ => super::group::loss_of(&mut base.channels, peer).unwrap_or_else(|| {
                let cause = format!("{teller} says that a collective has missed it").into();
                Error::PeerLost { peer, cause }
            }),
        })
    }

    /// Fails the call and closes the group, unless it has failed already. Its messages are cancelled.
    #[cold]
    pub fn give_up<B: Btl>(&mut self, lower: &mut Lower<B>, error: Error) {
        if self.failure.is_some() {
            return;
        }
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
        self.group.close(lasting);
        self.failure = Some(error);
        let Lower { base, rails, messages } = lower;
        for leg in self.legs.iter().filter(|leg| base.ops.is_pending(leg.id)).collect::<Vec<_>>() {
            messages.cancel(base, leg.id);
        }
        for rank in partners(self.rank, self.group.size()) {
            let message = (self.envelope(rank, self.key | NOTICE, notice), Lent::EMPTY);
            let started = messages.send((base, rails), message, (Mode::Blocking, Loan::Firm));
            // A partner that cannot be told has lost us, and needs no telling.
            if let Ok(Started::Pending(id)) = started {
                messages.orphan(base, id, Box::new(()));
            }
        }
    }

    /// Takes back the buffers of the messages under way, whose loans must be recallable.
    pub fn abandon(&mut self, base: &mut Base, messages: &mut Messages) {
        self.legs
            .retain(|leg| !base.ops.is_pending(leg.id) || messages.abandon(base, leg.id).is_none());
    }
}

impl Leg {
    fn judge(&self, outcome: Result<Status>) -> Result<()> {
        let Some((len, signature)) = self.expected else { return outcome.map(drop) };
        Err(match outcome {
            Ok(status) | Err(Error::Truncated { status, .. }) if status.data != Some(signature) => {
                Error::Misuse(
                    "the members of a group made different collectives, or named different roots",
                )
            }
            Ok(status) if status.len == len => return Ok(()),
            Ok(_) | Err(Error::Truncated { .. }) => {
                Error::Misuse("the members of a group gave a collective different lengths")
            }
            Err(Error::Withdrawn(_)) => OUT_OF_STEP,
            Err(error) => error,
        })
    }
}
