//! Taking an access to its end, when it cannot be done at once.
//!
//! One origin's accumulates take effect in the order in which it started them. So they wait in a
//! *line* for each owner, as do puts with signals and accesses to a window that is still attaching.
//! The first in line may be *parked* too: until the window's mutex is free, or until the owner has
//! applied enough of what it has been sent. Nothing else waits for it.

use std::time::Instant;

use byway_btl::{Atomic, Convertor};
use zerocopy::IntoBytes;

use super::{Access, Action, AttachmentId, Origin, Signal, Task};
use crate::bulk::{ACCUMULATE_UNIT, Opcode, RemoteBuffer, Transfers};
use crate::channel::{Base, start_timing};
use crate::clock::now;
use crate::gpu::Fence;
use crate::op::{Layer, Loan, OpRef, Ops, Started};
use crate::rma::mutex::RETRY;
use crate::rma::{ACCUMULATE_CREDIT, accumulate_cost};
use crate::types::{Error, OpId, Peer, Result, Rights};
use crate::wire::Site;

/// A longer put is worth RDMA, although its signal must then wait for a flush.
const LONGEST_IN_ORDER: usize = 64 << 10;
/// Beyond this many operations to one peer, the caller of a short put has to wait for it.
const MAX_COPIED_PUTS: usize = 64;
const WORD: usize = size_of::<u64>();

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The window was still attaching. The key must give this right too.
    Unchecked(Rights),
    Moving,
    /// The data has left, and is to be flushed if that is wanted.
    Moved,
    /// The signal is next, if there is one.
    Flushed,
}

/// An access that has an operation.
pub(super) struct Underway {
    window: AttachmentId,
    site: Site,
    action: Action,
    signal: Option<Signal>,
    /// The operand of the signal, once that is the action.
    signal_operand: Option<Box<u64>>,
    is_flushed: bool,
    stage: Stage,
    /// The bytes that have been done or set going.
    done: usize,
    /// What the word of the next element is thought to hold, if a NIC does the atomics.
    guess: u64,
    generation: u64,
    is_writing: bool,
    is_lined: bool,
    /// When it started, if it is timed.
    start: Option<Instant>,
    /// The operation holds itself while it waits for something that is no operation.
    parked: Option<OpRef>,
}

/// What an access does after a step.
enum Next {
    /// It goes on to its next stage, once its transfers have ended.
    Advance,
    /// It takes the same step again, once its transfers have ended.
    Repeat,
    /// It is parked, until it is woken or for this long.
    Park(Option<std::time::Duration>),
}

impl Origin {
    /// Makes an operation of an access, of which `done` bytes are done.
    ///
    /// # Safety
    /// As for [`access`](Self::access).
    pub(super) unsafe fn start_steps(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        access: Access,
        done: usize,
        loan: Loan,
    ) -> Result<Started> {
        let Access { window, at, action, signal, is_flushed, also_needs } = access;
        let attachment = self.attachment(window);
        let (owner, is_attaching, len) =
            (attachment.owner, attachment.is_attaching, action.local().remaining());
        base.channels.admit(owner)?;
        // SAFETY: the caller lends the buffer.
        let fence = unsafe { Fence::before(action.local()) }?;
        attachment.users += 1;
        let (site, is_mapped) = (Site::new(attachment.key, at, len), attachment.view.is_some());
        let (buffer, is_writing, is_ordered) = match action {
            Action::Put(data) => (data, true, signal.is_some()),
            Action::Get(buffer) => (buffer, false, false),
            Action::Accumulate { operands, old, .. } => {
                (old.unwrap_or(operands), old.is_none(), true)
            }
        };
        let (target, is_lined) = (self.targets.of(owner), is_ordered || is_attaching);
        target.writes += usize::from(is_writing);
        let underway = Underway {
            window,
            site,
            action,
            signal,
            signal_operand: None,
            is_flushed,
            stage: if is_attaching { Stage::Unchecked(also_needs) } else { Stage::Moving },
            done,
            guess: 0,
            generation: target.generations.enter(),
            is_writing,
            is_lined,
            start: start_timing(len),
            parked: None,
        };
        let then = self.add_task(Task::Access(underway));
        let id = base.start((owner, buffer, loan), then);
        base.gpus.order(&mut base.ops, id, fence);
        if is_lined {
            self.targets.of(owner).line.push_back(id);
            self.lined += 1;
        }
        if done > 0 {
            base.ops[id].advance(0);
        }
        // A put that may have to be redone would hold its data for a round trip. A short one is
        // copied instead, and runs on alone.
        let channel = base.channels.get(owner).expect("it has admitted the access");
        let is_copied = matches!(action, Action::Put(_))
            && !(is_lined || is_flushed || is_mapped || buffer.is_on_gpu())
            && channel.has_failover()
            && channel.operations() <= MAX_COPIED_PUTS
            && len <= channel.first_lane().eager_limit()
            && channel.first_lane().can(|it| it.put)
            // SAFETY: the caller lends the data, and nothing else has been given it.
            && unsafe { base.ops[id].copy_buffer(len, len) };
        is_copied.then(|| base.ops.forget(id));
        self.step((base, transfers), id, then.1);
        Ok(if is_copied { Started::Done } else { Started::Pending(id) })
    }

    fn underway(&mut self, index: usize) -> &mut Underway {
        let Task::Access(underway) = &mut self.tasks[index] else {
            unreachable!("it is an access")
        };
        underway
    }

    /// Takes an access that is ready as far as it can go.
    pub(super) fn step(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        id: OpId,
        index: usize,
    ) {
        let owner = base.ops[id].peer();
        while base.ops[id].is_ready() {
            if base.ops[id].is_given_up() {
                return self.finish_access(base, id, index);
            }
            let is_first = self.targets.of(owner).line.front() == Some(&id);
            let underway = self.underway(index);
            let (next, stage) = match underway.stage {
                _ if underway.is_lined && !is_first => (Next::Park(None), underway.stage),
                Stage::Unchecked(also_needs) => {
                    (self.check_late(base, id, index, also_needs), Stage::Moving)
                }
                Stage::Moving => (self.move_data((base, transfers), id, index), Stage::Moved),
                Stage::Moved => {
                    let (window, action) = (underway.window, underway.action);
                    let bytes = action.bytes();
                    let attachment = self.attachment(window);
                    let is_nics = attachment.nic.is_some() && bytes.accumulated > 0;
                    let is_mapped = attachment.mapped_for(action).is_some() && !is_nics;
                    base.channels.count_accesses(owner, bytes, is_mapped);
                    let underway = self.underway(index);
                    base.channels.record_time(owner, |it| &mut it.window, underway.start.take());
                    let must_flush = match underway.signal {
                        Some(_) => !self.is_signal_in_order(index),
                        None => underway.is_flushed && underway.is_writing,
                    };
                    must_flush.then(|| self.flush_now((base, transfers), id));
                    (Next::Advance, Stage::Flushed)
                }
                Stage::Flushed => match underway.begin_signal() {
                    true => (Next::Advance, Stage::Moving),
                    false => return self.finish_access(base, id, index),
                },
            };
            let underway = self.underway(index);
            match next {
                Next::Advance => underway.stage = stage,
                Next::Repeat => {}
                Next::Park(pause) => {
                    underway.parked = Some(base.ops.hold(id));
                    self.retries.extend(pause.map(|pause| (now() + pause, id)));
                }
            }
            let underway = self.underway(index);
            if underway.stage == Stage::Moved && underway.signal.is_none() {
                self.leave_line(&mut base.ops, id, index);
            }
        }
    }

    fn check_late(&mut self, base: &mut Base, id: OpId, index: usize, also_needs: Rights) -> Next {
        let &mut Underway { window, site, action, signal, .. } = self.underway(index);
        if self.attachment(window).is_attaching {
            return Next::Park(None);
        }
        let access = Access { signal, also_needs, ..Access::new(window, site.place(), action) };
        self.check(base, &access).unwrap_or_else(|error| base.ops[id].fail(error));
        Next::Advance
    }

    /// Whether an access has a signal, and its put goes in fragments that the signal cannot overtake.
    fn is_signal_in_order(&mut self, index: usize) -> bool {
        let &mut Underway { window, site, signal, action, .. } = self.underway(index);
        // A GPU's bytes would go in fragments even to a mapped window, whose signal this CPU stores.
        signal.is_some()
            && !action.local().is_on_gpu()
            && site.layout.len() <= LONGEST_IN_ORDER
            && self.attachment(window).nic.is_none()
    }

    fn move_data(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        id: OpId,
        index: usize,
    ) -> Next {
        let is_in_order = self.is_signal_in_order(index);
        let Self { tasks, attachments, targets, longest_step, has_unfenced_stores, .. } = self;
        let Task::Access(underway) = &mut tasks[index] else { unreachable!("it is an access") };
        let Underway { window, site, action, done, .. } = *underway;
        let attachment = &attachments[window.index()];
        let (len, remote) =
            (site.layout.len(), (RemoteBuffer::Window(site), &attachment.segments[..]));
        match (action, attachment.nic, attachment.mapped_for(action)) {
            (Action::Accumulate { .. }, Some(rail), _) => {
                let Some((atomic, offset)) = underway.next_atomic(base.ops[id].replace_word(None))
                else {
                    return Next::Advance;
                };
                let word = RemoteBuffer::Window(Site::new(site.key, offset.into(), WORD));
                transfers.start(
                    base,
                    (id, Opcode::Atomic(atomic, rail), 0..WORD),
                    (word, remote.1),
                );
                Next::Repeat
            }
            _ if done == len => Next::Advance,
            (_, _, Some(view)) => {
                let step = match action {
                    Action::Accumulate { reduction, .. } => reduction.whole(*longest_step),
                    _ => *longest_step,
                };
                let end = len.min(done.saturating_add(step));
                // SAFETY: the access is checked and not recalled, and the attachment keeps its mapping.
                underway.done = unsafe { action.apply(view, site.place(), done..end) };
                *has_unfenced_stores = true;
                base.counters.window_mapped += u64::from(underway.done == len);
                (underway.done > done).then(|| base.ops[id].advance(0));
                match underway.done {
                    reached if reached == len => Next::Advance,
                    reached => {
                        Next::Park(Some(if reached == end { Default::default() } else { RETRY }))
                    }
                }
            }
            (Action::Accumulate { reduction, operands, old }, ..) => {
                let unapplied = &mut targets.of(attachment.owner).unapplied;
                // Fragments and credit end at multiples of a unit. Elements that do not divide it go a unit at a time.
                let part = reduction.whole(ACCUMULATE_UNIT);
                let part = if part == ACCUMULATE_UNIT { ACCUMULATE_CREDIT } else { part };
                while underway.done < len && *unapplied < ACCUMULATE_CREDIT {
                    let done = underway.done;
                    let end = len.min(done + part.min(ACCUMULATE_CREDIT - *unapplied));
                    (*unapplied, underway.done) = (*unapplied + accumulate_cost(end - done), end);
                    base.ops[id].advance(0);
                    base.ops[id].expect_bytes(old.map_or(0, |_| end - done));
                    let opcode =
                        Opcode::Accumulate { reduction, operands, is_fetching: old.is_some() };
                    transfers.start(base, (id, opcode, done..end), (remote.0, &[]));
                }
                if underway.done == len { Next::Advance } else { Next::Park(None) }
            }
            (Action::Get(_), ..) => {
                base.ops[id].expect_bytes(len - done);
                transfers.start(base, (id, Opcode::Get, done..len), remote);
                Next::Advance
            }
            (Action::Put(_), ..) => {
                let opcode = if is_in_order { Opcode::Stream } else { Opcode::Put };
                transfers.start(base, (id, opcode, done..len), remote);
                Next::Advance
            }
        }
    }

    fn leave_line(&mut self, ops: &mut Ops, id: OpId, index: usize) {
        if std::mem::take(&mut self.underway(index).is_lined) && !ops[id].is_severed() {
            let line = &mut self.targets.of(ops[id].peer()).line;
            let is_first = line.front() == Some(&id);
            let position = if is_first { Some(0) } else { line.iter().rposition(|&it| it == id) };
            line.remove(position.expect("it is in line"));
            self.lined -= 1;
            is_first.then(|| self.wake_line(ops, ops[id].peer()));
        }
    }

    /// Lets the first in a peer's line try again.
    pub(super) fn wake_line(&mut self, ops: &mut Ops, peer: Peer) {
        if let Some(&first) = self.targets.get(peer).and_then(|target| target.line.front()) {
            self.wake(ops, first);
        }
    }

    /// Lets an operation go on, if it is an access that is parked.
    pub(super) fn wake(&mut self, ops: &mut Ops, id: OpId) {
        if let Some(index) = ops.continuation_of(id, Layer::Origin)
            && let Task::Access(underway) = &mut self.tasks[index]
            && let Some(parked) = underway.parked.take()
        {
            ops.release(parked);
        }
    }

    fn finish_access(&mut self, base: &mut Base, id: OpId, index: usize) {
        self.leave_line(&mut base.ops, id, index);
        let Task::Access(underway) = self.tasks.remove(index) else {
            unreachable!("it is an access")
        };
        base.ops[id].replace_word(None);
        if !base.ops[id].is_severed() {
            let target = self.targets.of(base.ops[id].peer());
            target.writes -= usize::from(underway.is_writing);
            target.generations.leave(&mut base.ops, underway.generation);
            underway.signal_operand.is_some().then(|| self.wake_owner(base, underway.window));
        }
        base.finish(id);
        self.leave_attachment(base, underway.window);
    }

    /// Ends the caller's part in an operation of this side's, with [`Error::Cancelled`]. An access
    /// that has begun to move data is ended only if it `may_cut` that short. A paged transfer is aborted.
    pub fn cancel(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        (id, index): (OpId, usize),
        may_cut: bool,
    ) {
        if let Task::Paged(_) = self.tasks[index] {
            let why = if may_cut { Error::TimedOut } else { Error::Aborted };
            return self.abort_transfer((base, transfers), (id, index), why);
        }
        let (operation, is_access) = (&base.ops[id], matches!(self.tasks[index], Task::Access(_)));
        let is_free =
            operation.progress().is_none() || (may_cut && operation.loan() == Loan::Recallable);
        if !is_access || is_free {
            // SAFETY: only an access has a buffer. This one has given that to nobody yet, or never does.
            unsafe { base.ops.detach(id, Err(Error::Cancelled)) };
            self.wake(&mut base.ops, id);
        }
    }
}

impl Underway {
    /// Makes the signal the action, if there is one to come.
    fn begin_signal(&mut self) -> bool {
        let Some(signal) = self.signal.take() else { return false };
        let operand = self.signal_operand.insert(Box::new(signal.operand));
        self.action = signal.action(operand).expect("it has been checked");
        (self.site, self.done) = (Site::new(self.site.key, signal.offset.into(), WORD), 0);
        true
    }

    /// Takes what the last atomic `found`, and gives the next one and the offset of its word.
    ///
    /// A NIC adds to, or compares and swaps, an aligned 64-bit word. Everything else is a loop of
    /// compare-and-swap on the word that holds the element, so it takes round trips for each. The
    /// first guess is usually wrong, and then serves to read the word.
    fn next_atomic(&mut self, mut found: Option<u64>) -> Option<(Atomic, usize)> {
        let Action::Accumulate { reduction, mut operands, mut old } = self.action else {
            return None;
        };
        let size = reduction.element();
        while self.done < self.site.layout.len() {
            let (offset, mut operand) = (self.site.place().offset_of(self.done), 0_u64);
            let element = |word: &mut u64| {
                Convertor::contiguous(word.as_mut_bytes()[offset % WORD..].as_mut_ptr(), size)
            };
            let own =
                |word: &mut u64| Convertor::contiguous(word.as_mut_bytes().as_mut_ptr(), size);
            // SAFETY: the access is not recalled, so its buffers are lent. An element lies within a
            // word, and each side of each copy is one element.
            unsafe {
                own(&mut operand).copy_from(operands.slice(self.done, size));
                let direct = reduction.as_atomic(operand);
                match found.take() {
                    Some(mut word) if direct.is_some() || word == self.guess => {
                        old.iter_mut().for_each(|old| {
                            old.slice(self.done, size).copy_from(element(&mut word))
                        });
                        (self.done, self.guess) = (self.done + size, 0);
                        continue;
                    }
                    word => self.guess = word.unwrap_or(self.guess),
                }
                let mut new = self.guess;
                reduction.apply(element(&mut new), own(&mut operand));
                let swap = Atomic::CompareSwap { expected: self.guess, new };
                return Some((direct.unwrap_or(swap), offset - offset % WORD));
            }
        }
        None
    }
}
