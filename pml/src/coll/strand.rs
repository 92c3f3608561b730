//! Strands: each takes the steps of one schedule after another, with its own tag and scratch memory.

use byway_btl::{Btl, Convertor};

use super::notice::Fault;
use super::schedule::{LINE, Step};
use super::signature::Signature;
use super::span::{Area, Span};
use super::{Buffers, Group};
use crate::channel::{Base, Rails};
use crate::mem::{Combination, Combiner};
use crate::op::{Awaits, Lent, Loan, Notify, Started};
use crate::tag::{Merge, Messages, Mode};
use crate::types::{Context, Envelope, Error, OpId, Peer, Result, Status, Tag};

/// The layers that a call works with.
pub struct Lower<'a, B> {
    pub base: &'a mut Base,
    pub rails: &'a mut Rails<B>,
    pub messages: &'a mut Messages,
}

/// What a strand needs of its call.
pub struct Terms<'a> {
    pub group: &'a Group,
    pub buffers: &'a Buffers,
    pub combiner: Option<&'a Combiner>,
    pub signature: Signature,
    pub tag: Tag,
    /// The call's operation, and the terms on which that has its buffers.
    pub id: OpId,
    pub loan: Loan,
}

/// A message that has been started.
#[derive(Clone, Copy)]
struct Leg {
    id: OpId,
    /// For a receive, the length that its message should have.
    expected: Option<usize>,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "it is reached through pointers")] [u8; LINE]);

/// It keeps its memory from one call to the next.
#[derive(Default)]
pub struct Strand {
    steps: Vec<Step>,
    next: usize,
    legs: Vec<Leg>,
    /// Only its capacity is used.
    scratch: Vec<Line>,
    /// Values that only the caller can combine, for which it waits.
    due: Option<Combination>,
    /// The receive for which some of the next `Combine` may be done as its bytes arrive.
    merging: Option<OpId>,
}

impl Strand {
    /// The bytes that it keeps.
    pub fn size(&self) -> usize {
        self.scratch.capacity() * LINE + self.steps.capacity() * size_of::<Step>()
    }

    /// Takes up the steps that `plan` writes. That gives the bytes of scratch memory that they need.
    #[inline]
    pub fn load(&mut self, plan: impl FnOnce(&mut Vec<Step>) -> usize) -> Result<()> {
        self.clear();
        let len = plan(&mut self.steps);
        self.scratch.try_reserve_exact(len / LINE).map_err(|_| {
            Error::System(format!("there is no memory for {len} bytes of a collective").into())
        })
    }

    #[inline]
    pub fn clear(&mut self) {
        self.steps.clear();
        (self.next, self.due) = (0, None);
    }

    /// # Safety
    /// The buffers' descriptions must be alive, and the span must be one of the loaded steps'.
    #[inline]
    unsafe fn convertor(&mut self, buffers: &Buffers, span: Span) -> Convertor {
        let mut buffer = match (span.area, buffers.input) {
            (Area::Scratch, _) => {
                let start = self.scratch.as_mut_ptr().cast::<u8>();
                return Convertor::contiguous(start.wrapping_add(span.offset), span.len);
            }
            _ if span.len == 0 => return Convertor::EMPTY,
            (Area::Input, Some(input)) => input,
            _ => buffers.output,
        };
        // SAFETY: passed on to the caller.
        unsafe { buffer.slice(span.offset, span.len) }
    }

    /// # Safety
    /// As for [`convertor`](Self::convertor).
    #[inline]
    unsafe fn combination(
        &mut self,
        buffers: &Buffers,
        [left, right, to]: [Span; 3],
    ) -> Combination {
        // SAFETY: passed on to the caller.
        let mut address =
            |span| unsafe { self.convertor(buffers, span) }.address().expect("it is staged");
        Combination { left: address(left), right: address(right), to: address(to), len: to.len }
    }

    /// Takes steps until one must be waited for, and says whether it has taken all. `has_moved` is set if any
    /// message has ended.
    ///
    /// # Safety
    /// The buffers must be those of the shape that the steps were planned for, and be lent on the call's terms.
    #[inline]
    pub unsafe fn run<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        terms: &Terms,
        has_moved: &mut bool,
    ) -> Result<bool> {
        let (members, buffers) = (terms.group.members(), terms.buffers);
        while let Some(&step) = self.steps.get(self.next) {
            // SAFETY: the caller lends the buffers, and scratch memory is kept until every leg has ended. A
            // schedule reads only what it has written, and writes nothing that one of its messages is using.
            unsafe {
                match step {
                    Step::Send(rank, span) => {
                        let data = Lent::new(self.convertor(buffers, span));
                        self.send(lower, terms, members[rank], data)?;
                    }
                    Step::Receive(rank, span) => {
                        let room = Lent::new(self.convertor(buffers, span));
                        self.receive(lower, terms, members[rank], room)?;
                    }
                    Step::Merge(rank, span) => {
                        let room = Lent::new(self.convertor(buffers, span));
                        let receive = self.receive(lower, terms, members[rank], room)?;
                        if let Some(kernel) = terms.combiner.and_then(Combiner::kernel)
                            && let Step::Combine { left, right, to } = self.steps[self.next + 2]
                        {
                            let values = self.combination(buffers, [left, right, to]);
                            lower.messages.merges.add(Merge {
                                receive,
                                kernel,
                                values,
                                is_left: left == span,
                            });
                            self.merging = Some(receive);
                        }
                    }
                    Step::Copy { from, to } => {
                        let (from, to) =
                            (self.convertor(buffers, from), self.convertor(buffers, to));
                        if from.is_on_gpu() || to.is_on_gpu() {
                            // A message to itself is how an endpoint has a GPU copy without waiting for it.
                            let own = members[terms.group.rank().0 as usize];
                            self.receive(lower, terms, own, Lent::new(to))?;
                            self.send(lower, terms, own, Lent::new(from))?;
                        } else {
                            to.copy_from(from);
                        }
                    }
                    Step::Wait if !self.have_legs_ended(lower, terms, has_moved)? => {
                        return Ok(false);
                    }
                    Step::Wait => {}
                    Step::Combine { left, right, to } => {
                        let merged =
                            self.merging.take().map_or(0, |it| lower.messages.merges.end(it));
                        let rest = [left, right, to].map(|it| it.slice(merged, usize::MAX));
                        let values = self.combination(buffers, rest);
                        let combiner = terms.combiner.expect("a reduction has one");
                        if combiner.is_by_caller() {
                            if self.due.replace(values).is_none() {
                                lower.base.ops.note_activity();
                            }
                            return Ok(false);
                        }
                        combiner.apply(values)?;
                    }
                    Step::Scale(span) => {
                        let Combination { to, len, .. } = self.combination(buffers, [span; 3]);
                        let values = std::ptr::slice_from_raw_parts_mut(to, len);
                        terms.combiner.expect("a reduction has one").scale(values);
                    }
                    Step::Balance(word) => self.scratch.as_mut_ptr().cast::<u64>().write(word),
                    Step::Verify if self.scratch.as_ptr().cast::<u64>().read() == 0 => {}
                    Step::Verify => return Err(Fault::Lengths.error()),
                    Step::Settle => terms.group.settle()?,
                }
            }
            self.next += 1;
        }
        Ok(true)
    }

    #[inline]
    fn send<B: Btl>(
        &mut self,
        Lower { base, rails, messages }: &mut Lower<B>,
        terms: &Terms,
        to: Peer,
        data: Lent,
    ) -> Result<()> {
        let envelope = Envelope::new(to, terms.tag).with_data(terms.signature.0);
        let (message, mode) =
            ((Context::COLLECTIVE.envelope(envelope), data), (Mode::Blocking, terms.loan));
        let started = match data.convertor().is_on_gpu() {
            true => Started::Pending(messages.queue_send(base, message, mode)?),
            false => messages.send((base, rails), message, mode)?,
        };
        if let Started::Pending(id) = started {
            self.legs.push(Leg { id, expected: None });
        }
        Ok(())
    }

    #[inline]
    fn receive<B>(
        &mut self,
        Lower { base, messages, .. }: &mut Lower<B>,
        terms: &Terms,
        from: Peer,
        room: Lent,
    ) -> Result<OpId> {
        let pattern = Context::COLLECTIVE.pattern((from, terms.tag).into());
        let id = messages.receive(base, pattern, room, terms.loan)?;
        if room.convertor().is_on_gpu() && base.ops[id].awaits() == Awaits::Match {
            // Even a whole message takes time to upload, and the receive may be abandoned meanwhile.
            base.ops[id].set_arrival(Context::COLLECTIVE, 0);
        }
        self.legs.push(Leg { id, expected: Some(room.convertor().remaining()) });
        Ok(id)
    }

    /// Takes the outcomes of its messages, newest first, and has the first that has none rouse the call.
    #[inline]
    fn have_legs_ended<B>(
        &mut self,
        lower: &mut Lower<B>,
        terms: &Terms,
        has_moved: &mut bool,
    ) -> Result<bool> {
        let ops = &mut lower.base.ops;
        while let Some(&leg) = self.legs.last() {
            if ops.is_pending(leg.id) {
                ops.notify(leg.id, Notify::Rouse(terms.id));
                return Ok(false);
            }
            self.legs.pop();
            *has_moved = true;
            match ops.take_success(leg.id) {
                Some(status)
                    if leg.expected.is_none_or(|len| {
                        (status.len, status.data) == (len, Some(terms.signature.0))
                    }) => {}
                Some(status) => leg.judge(Ok(status), terms.signature)?,
                None => leg.judge(ops.take(leg.id).expect("it has ended"), terms.signature)?,
            }
        }
        Ok(true)
    }

    /// Takes no more steps, and cancels its messages.
    pub fn stop(&mut self, base: &mut Base, messages: &mut Messages) {
        self.clear();
        self.merging.take().map(|receive| messages.merges.end(receive));
        // The newest go first, so that no message is sent in the place of an older one.
        for leg in self.legs.iter().rev() {
            base.ops.is_pending(leg.id).then(|| messages.cancel(base, leg.id));
        }
    }

    /// Takes back the buffers of the messages under way, whose loans must be recallable.
    pub fn abandon(&mut self, base: &mut Base, messages: &mut Messages) {
        self.legs
            .retain(|leg| !base.ops.is_pending(leg.id) || messages.abandon(base, leg.id).is_none());
    }

    /// Whether nothing is using its memory any more, once it has been stopped. If not, it will rouse the call.
    pub fn has_drained(&mut self, base: &mut Base, call: OpId) -> bool {
        self.legs.retain(|leg| base.ops.take(leg.id).is_none());
        self.legs.iter().for_each(|leg| base.ops.notify(leg.id, Notify::Rouse(call)));
        self.legs.is_empty()
    }

    /// The values that it is waiting for the caller to combine.
    pub fn due(&self) -> Option<Combination> {
        self.due
    }

    /// Moves on from those.
    pub fn finish_combination(&mut self) {
        self.next += usize::from(self.due.take().is_some());
    }
}

impl Leg {
    #[cold]
    fn judge(&self, outcome: Result<Status>, ours: Signature) -> Result<()> {
        match (outcome, self.expected) {
            (Ok(status) | Err(Error::Truncated { status, .. }), Some(len)) => {
                let fault = ours.difference(Signature(status.data.unwrap_or(!ours.0)));
                fault
                    .or((status.len != len).then_some(Fault::Lengths))
                    .map_or(Ok(()), |it| Err(it.error()))
            }
            (Err(Error::Withdrawn(_)), _) => Err(Fault::OutOfStep.error()),
            (outcome, _) => outcome.map(drop),
        }
    }
}
