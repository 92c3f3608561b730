//! Strands: each takes the steps of one schedule after another, with its own tag and scratch memory.

use std::ptr::NonNull;

use byway_btl::{Btl, Convertor, spill};

use super::Buffers;
use super::membership::Membership;
use super::notice::Fault;
use super::schedule::{LINE, Step};
use super::signature::Signature;
use super::span::{Area, Span};
use crate::channel::{Base, Rails};
use crate::mem::{Combination, Combiner};
use crate::op::{Awaits, Lent, Loan, Notify, Ops, Started};
use crate::tag::{Merge, Messages, Mode};
use crate::types::{Context, Envelope, Error, OpId, Peer, Result, Status, Tag};

/// The layers that a call works with.
pub struct Lower<'a, B> {
    pub base: &'a mut Base,
    pub rails: &'a mut Rails<B>,
    pub messages: &'a mut Messages,
}

/// What a strand needs of its call.
pub struct Terms {
    pub buffers: Buffers,
    /// Where the input and the output start, if each is one block of the host's memory.
    starts: [Option<NonNull<u8>>; 2],
    /// That of the first strand.
    tag: u64,
    signature: Signature,
    pub loan: Loan,
    /// The call's operation, unless its caller is polling for it.
    pub id: Option<OpId>,
}

// SAFETY: the addresses only describe memory, as the buffers do.
unsafe impl Send for Terms {}

impl Terms {
    /// Sets all that differs between two calls with the same arguments, unless their buffers are staged.
    #[inline(always)]
    pub fn renew(&mut self, buffers: &Buffers, (tag, signature): (u64, Signature), loan: Loan) {
        let start = |buffer: &Convertor| buffer.address().and_then(NonNull::new);
        self.starts = [buffers.input.as_ref().and_then(start), start(&buffers.output)];
        (self.tag, self.signature, self.loan, self.id) = (tag, signature, loan, None);
    }
}

impl Default for Terms {
    fn default() -> Self {
        let (starts, tag, id) = Default::default();
        Self { buffers: Buffers::NONE, starts, tag, signature: Signature(0), loan: Loan::Firm, id }
    }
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
        if self.scratch.capacity() < len / LINE { self.grow(len) } else { Ok(()) }
    }

    /// A peer may fill the scratch memory through the kernel. Valgrind cannot see that, and would report whoever uses
    /// the result unless the memory has been written before.
    #[cold]
    fn grow(&mut self, len: usize) -> Result<()> {
        self.scratch.try_reserve_exact(len / LINE).map_err(|_| {
            Error::System(format!("there is no memory for {len} bytes of a collective").into())
        })?;
        self.scratch.spare_capacity_mut().fill_with(std::mem::MaybeUninit::zeroed);
        Ok(())
    }

    fn clear(&mut self) {
        self.steps.clear();
        (self.next, self.due) = (0, None);
    }

    /// Has it take the same steps again.
    #[inline]
    pub fn rewind(&mut self) {
        self.next = 0;
    }

    /// Whether it has taken all its steps.
    pub fn is_idle(&self) -> bool {
        self.next == self.steps.len()
    }

    /// The rank that each of its messages goes to, or comes from.
    pub fn partners(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().filter_map(|step| match *step {
            Step::Send(rank, _) | Step::Receive(rank, _) | Step::Merge(rank, _) => Some(rank),
            _ => None,
        })
    }

    /// The message that it waits for.
    #[inline(always)]
    pub fn awaited(&self) -> Option<OpId> {
        self.legs.last().map(|leg| leg.id)
    }

    /// Where a span starts, unless it lies in a buffer that is not one block of the host's memory.
    #[inline(always)]
    fn address(&mut self, terms: &Terms, span: Span) -> Option<*mut u8> {
        let start = match span.area {
            Area::Scratch => self.scratch.as_mut_ptr().cast(),
            area => terms.starts[area as usize]?.as_ptr(),
        };
        Some(start.wrapping_add(span.offset))
    }

    /// # Safety
    /// The buffers' descriptions must be alive.
    unsafe fn convertor(&mut self, terms: &Terms, span: Span) -> Convertor {
        let Buffers { input, output } = terms.buffers;
        let mut buffer = input.filter(|_| span.area == Area::Input).unwrap_or(output);
        match self.address(terms, span) {
            Some(start) => Convertor::contiguous(start, span.len),
            None if span.len == 0 => Convertor::EMPTY,
            // SAFETY: passed on to the caller.
            None => unsafe { buffer.slice(span.offset, span.len) },
        }
    }

    #[inline(always)]
    fn combination(&mut self, terms: &Terms, left: Span, right: Span, to: Span) -> Combination {
        let mut address = |span| self.address(terms, span).expect("other buffers are staged");
        Combination { left: address(left), right: address(right), to: address(to), len: to.len }
    }

    /// Takes steps until one must be waited for, and says whether it has taken all. It is the call's strand of
    /// this number.
    ///
    /// # Safety
    /// The buffers must have the shape that the steps were planned for, and be lent on the call's terms.
    #[inline(never)]
    pub unsafe fn run<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        Membership { group, doubt, .. }: &mut Membership,
        (terms, number): (&Terms, usize),
        combiner: Option<&Combiner>,
    ) -> Result<bool> {
        let address = |rank: usize| (group.members()[rank], Tag(terms.tag + number as u64));
        while let Some(step) = self.steps.get(self.next) {
            // SAFETY: the caller lends the buffers, and scratch memory is kept until every leg has ended. A
            // schedule reads only what it has written, and writes nothing that one of its messages is using.
            unsafe {
                match *step {
                    Step::Send(rank, span) => self.send(lower, terms, address(rank), span)?,
                    Step::Receive(rank, span) => self.receive(lower, terms, address(rank), span)?,
                    Step::Merge(rank, span) => {
                        self.receive(lower, terms, address(rank), span)?;
                        self.merge(lower.messages, terms, span, combiner);
                    }
                    Step::Copy { from, to } => {
                        self.copy(lower, terms, address(group.rank().0 as usize), from, to)?
                    }
                    Step::Wait => {
                        while let Some(&leg) = self.legs.last() {
                            let ops = &mut lower.base.ops;
                            if ops.is_pending(leg.id) {
                                terms.id.inspect(|&call| ops.notify(leg.id, Notify::Rouse(call)));
                                return Ok(false);
                            }
                            self.legs.pop();
                            *doubt = None;
                            leg.take(ops, terms.signature)?;
                        }
                    }
                    Step::Combine { left, right, to } => {
                        let mut values = self.combination(terms, left, right, to);
                        if let Some(receive) = self.merging.take() {
                            values = lower.messages.merges.end(receive).unwrap_or(values);
                        }
                        let combiner = combiner.expect("a reduction has one");
                        if combiner.is_by_caller() {
                            self.due
                                .replace(values)
                                .is_none()
                                .then(|| lower.base.ops.note_activity());
                            return Ok(false);
                        }
                        match combiner.kernel() {
                            Some(kernel) => kernel(values),
                            None => lower.base.ops.call_out(|| combiner.apply(values))?,
                        }
                    }
                    Step::Scale(span) => {
                        let start = self.address(terms, span).expect("other buffers are staged");
                        let values = std::ptr::slice_from_raw_parts_mut(start, span.len);
                        combiner.expect("a reduction has one").scale(values);
                    }
                    Step::Balance(word) => self.scratch.as_mut_ptr().cast::<u64>().write(word),
                    Step::Verify if self.scratch.as_ptr().cast::<u64>().read() == 0 => {}
                    Step::Verify => return Err(Fault::Lengths.error()),
                    Step::Settle => group.settle()?,
                }
            }
            self.next += 1;
        }
        Ok(true)
    }

    /// Starts a send.
    ///
    /// Here and in the next two, one block of the host's memory has a path of its own, on which its convertor stays
    /// in registers. To copy that through the stack would stall until a message that was just sent has left the core.
    ///
    /// # Safety
    /// The span must be lent until the leg has ended.
    #[inline(never)]
    unsafe fn send<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        terms: &Terms,
        to: (Peer, Tag),
        span: Span,
    ) -> Result<()> {
        let (Lower { base, rails, messages }, loan) = (lower, terms.loan);
        let envelope =
            Context::COLLECTIVE.envelope(Envelope::from(to).with_data(terms.signature.0));
        // SAFETY: passed on to the caller.
        let lend = |convertor| unsafe { Lent::new(convertor) };
        let id = match self.address(terms, span) {
            Some(start) => {
                let data = lend(Convertor::contiguous(start, span.len));
                match messages.send((base, rails), (&envelope, &data), (Mode::Blocking, &loan))? {
                    Started::Done => return Ok(()),
                    Started::Pending(id) => id,
                }
            }
            None => {
                // SAFETY: as above.
                let data = lend(unsafe { self.convertor(terms, span) });
                messages.queue_send(base, spill((envelope, data)), (Mode::Blocking, loan))?
            }
        };
        self.legs.push(Leg { id, expected: None });
        Ok(())
    }

    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn receive<B>(
        &mut self,
        lower: &mut Lower<B>,
        terms: &Terms,
        from: (Peer, Tag),
        span: Span,
    ) -> Result<()> {
        let (Lower { base, messages, .. }, pattern) =
            (lower, Context::COLLECTIVE.pattern(from.into()));
        // SAFETY: passed on to the caller.
        let lend = |convertor| unsafe { Lent::new(convertor) };
        let id = match self.address(terms, span) {
            Some(start) => messages.receive(
                base,
                pattern,
                lend(Convertor::contiguous(start, span.len)),
                terms.loan,
            )?,
            None => {
                // SAFETY: as above.
                let room = lend(unsafe { self.convertor(terms, span) });
                let id = messages.receive(base, pattern, room, terms.loan)?;
                if room.convertor().is_on_gpu() && base.ops[id].awaits() == Awaits::Match {
                    // Even a whole message takes time to upload, and the receive may be abandoned meanwhile.
                    base.ops[id].set_arrival(Context::COLLECTIVE, 0);
                }
                id
            }
        };
        self.legs.push(Leg { id, expected: Some(span.len) });
        Ok(())
    }

    /// A message to its `own` address is how an endpoint has a GPU copy without waiting for it.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn copy<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        terms: &Terms,
        own: (Peer, Tag),
        from: Span,
        to: Span,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            if let (Some(read), Some(written)) =
                (self.address(terms, from), self.address(terms, to))
            {
                Convertor::contiguous(written, to.len).fill(read);
                return Ok(());
            }
            let (read, written) = (self.convertor(terms, from), self.convertor(terms, to));
            if read.is_on_gpu() || written.is_on_gpu() {
                return self
                    .receive(lower, terms, own, to)
                    .and_then(|()| self.send(lower, terms, own, from));
            }
            written.copy_from(read);
        }
        Ok(())
    }

    /// Has the newest receive do the next `Combine` as its bytes arrive, if a kernel does that.
    ///
    /// # Safety
    /// The values must be lent, and be left alone until that step or until the strand is stopped.
    #[inline(never)]
    unsafe fn merge(
        &mut self,
        messages: &mut Messages,
        terms: &Terms,
        room: Span,
        combiner: Option<&Combiner>,
    ) {
        if let (Some(kernel), Some(&Leg { id: receive, .. })) =
            (combiner.and_then(Combiner::kernel), self.legs.last())
            && let Step::Combine { left, right, to } = self.steps[self.next + 2]
        {
            let values = self.combination(terms, left, right, to);
            // SAFETY: passed on to the caller.
            unsafe {
                messages.merges.add(Merge { receive, kernel, values, is_left: left == room })
            };
            self.merging = Some(receive);
        }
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
    /// Takes the outcome of a message that has ended, and fails unless it is as the call expects.
    #[inline(always)]
    fn take(&self, ops: &mut Ops, signature: Signature) -> Result<()> {
        let is_right = |status: &Status, len| (status.len, status.data) == (len, Some(signature.0));
        match ops.take_success(self.id) {
            Some(status) if self.expected.is_none_or(|len| is_right(&status, len)) => Ok(()),
            Some(status) => self.judge(Ok(status), signature),
            None => self.judge(ops.take(self.id).expect("it has ended"), signature),
        }
    }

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
