//! The model of one-sided operations.
//!
//! Each origin has a plot of its own in each window, and works on it in rounds. The moment that a
//! round is flushed, the model looks at the owner's memory and poisons what was put. So a put that
//! is missing shows at once, and one that comes late or twice shows by the next round.
//!
//! An access that is cancelled has no effect, one that is dropped has all of it, and one that is
//! abandoned may have any part.

use std::sync::Arc;

use byway_btl::Placement;
use fastrand::Rng;
use zerocopy::{FromBytes, IntoBytes};

use super::buffer::{Buffer, POISON, is_poisoned, noise, poison};
use super::gpu;
use super::messages::{random_fickleness, random_len};
use super::operation::{Interruption, Operation, Plan};
use super::rail::Rail;
use super::run::{MAX_BUSY_RANKS, World, peer};
use crate::engine::Engine;
use crate::rma::ACCUMULATE_CREDIT;
use crate::types::NOT_THROUGH_NIC;
use crate::{
    Access, Action, Atomics, AttachmentId, Error, KeyId, LockKind, Memory, Op, OpId, Reduction,
    Result, Rights, Signal, Started, Status,
};

/// A plot is this many sums, then room for puts and gets, and then a shelf for pages.
const SUMS: usize = 1500;
const LONGEST: usize = 2 << 20;
const MAX_PUTS: usize = 4;
pub const SHELF: usize = 400 << 10;
const PLOT: usize = 8 * SUMS + MAX_PUTS * LONGEST + SHELF;

/// Each rank's plain window, and one with a word for each origin whose atomics are the NIC's. They
/// take long to make, so runs share them.
pub struct Memories([[Arc<Memory>; 2]; MAX_BUSY_RANKS]);

impl Memories {
    pub fn new() -> Self {
        let make = |(len, atomics)| Memory::allocate(len, Placement::default(), atomics).unwrap();
        let kinds = [(MAX_BUSY_RANKS * PLOT, Atomics::Lock), (MAX_BUSY_RANKS * 8, Atomics::Nic)];
        Self(std::array::from_fn(|_| kinds.map(make).map(Arc::new)))
    }
}

pub struct Owner<'a> {
    memories: &'a [Arc<Memory>; 2],
    /// There is no second if no rail has atomics.
    keys: Vec<Vec<u8>>,
    /// Who last held the lock, and what it put, until that has been checked.
    last_locked: Option<(usize, &'static [u8])>,
    /// Its plain window is a GPU's, and so takes no accumulate and no signal.
    is_on_gpu: bool,
    is_revoking: bool,
    revocation: Option<OpId>,
}

impl<'a> Owner<'a> {
    pub fn new(memories: &'a Memories, (rank, engine): (usize, &mut Engine<Rail>)) -> Self {
        let open = |(id, memory): (u64, &Arc<Memory>)| {
            engine
                .core()
                .open_key(Some(KeyId(id)), memory, 0..memory.bytes().len(), Rights::all())
                .ok()
                .map(|(_, packed)| packed)
        };
        let memories = &memories.0[rank];
        let (mut opened, is_on_gpu) = (memories.clone(), gpu::is_chosen());
        if is_on_gpu {
            // SAFETY: the memories outlast the run.
            let bytes = unsafe { gpu::buffer(memories[0].bytes(), ()) };
            opened[0] = Memory::on_gpu(bytes).unwrap().into();
        }
        let keys = (0..).zip(&opened).map_while(open).collect();
        let (last_locked, is_revoking, revocation) = Default::default();
        let mut owner = Self { memories, keys, last_locked, is_on_gpu, is_revoking, revocation };
        for origin in 0..MAX_BUSY_RANKS {
            let Plot { sums, word, .. } = owner.plot(origin);
            sums.copy_from_slice(&[0; SUMS]);
            *word = 0;
        }
        owner
    }

    /// Does the rank's part, which is seldom to revoke its keys, and says whether it is free to leave.
    pub fn advance(&mut self, world: &mut World, rank: usize) -> bool {
        if !self.is_revoking && !world.is_closing(rank) && world.rng.u16(..4000) == 0 {
            let Ok(Started::Pending(id)) = world.core(rank).revoke(&[KeyId(0), KeyId(1)]) else {
                panic!("a revocation is an operation")
            };
            (self.is_revoking, self.revocation) = (true, Some(id));
        }
        if let Some(outcome) = self.revocation.and_then(|id| world.engine(rank).core().take(id)) {
            assert!(outcome.is_ok() && !world.core(rank).has_key(KeyId(0)));
            self.revocation = None;
            world.count("verified: revocation");
        }
        self.revocation.is_none()
    }

    pub fn is_revoking(&self) -> bool {
        self.is_revoking
    }

    /// An origin's shelf, and where in the window that starts.
    pub fn shelf(&mut self, origin: usize) -> (usize, &mut [u8]) {
        ((origin + 1) * PLOT - SHELF, &mut self.plot(origin).bytes[MAX_PUTS * LONGEST..])
    }

    fn plot(&mut self, origin: usize) -> Plot<'_> {
        // SAFETY: the memories are alive, and only this thread's engines use them, between borrows.
        let [plain, words] = self.memories.each_ref().map(|it| unsafe { &mut *it.bytes() });
        let (sums, bytes) = plain[origin * PLOT..][..PLOT].split_at_mut(8 * SUMS);
        let word = u64::mut_from_bytes(&mut words[8 * origin..][..8]).unwrap();
        Plot { sums: <[u64]>::mut_from_bytes(sums).unwrap(), bytes, word }
    }
}

struct Plot<'a> {
    sums: &'a mut [u64],
    bytes: &'a mut [u8],
    word: &'a mut u64,
}

/// What to do when the operation that ends a step is complete.
enum Then {
    Nothing,
    PutUnderLock(OpId),
    /// The accesses of the round have been flushed, and their effects are to be checked.
    Check,
}

/// What one access of a round does.
enum Deed {
    /// Puts these bytes at an offset in the plot, and may then add 1 to the first sum.
    Put(usize, &'static [u8], bool),
    Get(&'static [u8]),
    /// Adds an amount to this many sums. Each of a round's amounts has bits of its own.
    Accumulate(usize, u64),
    /// Adds 1 to the word, by the NIC.
    Atomic,
}

/// How much of its effect an access has.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    All,
    Nothing,
    Some,
    /// Its link failed under it.
    Uncertain,
}

struct Step {
    deed: Deed,
    effect: Effect,
    operation: Option<Operation>,
    /// The buffers of an access that has succeeded, if it fills the last of them.
    filled: Vec<Buffer>,
}

/// One origin's work on one owner's windows.
pub struct Client {
    origin: usize,
    pub target: usize,
    rounds: usize,
    fickleness: u8,
    attachments: Vec<AttachmentId>,
    round: Vec<Step>,
    /// The operation that ends the step.
    last: Option<(Started, Then)>,
    /// What the plot must hold between rounds: sums, a word, and this much poison.
    sums: Vec<u64>,
    word: u64,
    poisoned: usize,
    has_failed: bool,
}

fn sum(operands: &mut Buffer, old: Option<&mut Buffer>) -> Action {
    let reduction = Reduction::of(Op::<u64>::Sum).unwrap();
    Action::Accumulate {
        reduction,
        operands: operands.convertor(),
        old: old.map(Buffer::convertor),
    }
}

impl Client {
    pub fn new(rng: &mut Rng, (origin, target): (usize, usize), ranks: usize) -> Self {
        Self {
            origin,
            target,
            rounds: rng.usize(..64 / ranks.pow(2)),
            fickleness: random_fickleness(rng),
            attachments: Vec::new(),
            round: Vec::new(),
            last: None,
            sums: vec![0; SUMS],
            word: 0,
            poisoned: 0,
            has_failed: false,
        }
    }

    fn is_idle(&self) -> bool {
        self.last.is_none() && self.round.iter().all(|step| step.operation.is_none())
    }

    /// Does the rank's part, and says whether it is free to leave.
    pub fn advance(&mut self, world: &mut World, owners: &mut [Owner], rank: usize) -> bool {
        if rank == self.origin
            && let Err(error) = self.step(world, &mut owners[self.target])
        {
            match error {
                Error::Revoked(_) | Error::BadKey(_) => assert!(owners[self.target].is_revoking),
                _ => world.excuse(self.origin, self.target, error),
            }
            (self.has_failed, self.rounds) = (true, 0);
        }
        let is_over = self.rounds == 0 && self.is_idle();
        if rank == self.origin && is_over {
            self.attachments.drain(..).for_each(|it| world.core(rank).release(it));
        }
        is_over
            || (rank != self.origin && rank != self.target)
            || world.engines[self.origin].is_none()
    }

    /// Checks that nothing has touched the plot since the last round.
    pub fn check(&self, owner: &mut Owner) {
        if self.is_idle() && !self.has_failed {
            let Plot { sums, bytes, word } = owner.plot(self.origin);
            assert!(is_poisoned(&bytes[..self.poisoned]), "a put landed after its flush");
            assert!(*sums == self.sums && *word == self.word, "an update came late, or twice");
        }
    }

    fn step(&mut self, world: &mut World, owner: &mut Owner) -> Result<()> {
        for index in 0..self.round.len() {
            if let Some(outcome) =
                self.round[index].operation.as_mut().and_then(|it| it.poll(world))
            {
                self.end_access(world, index, outcome)?;
            }
        }
        self.look_at_last(world, owner)?;
        if !self.is_idle() || self.rounds == 0 || world.rng.u8(..4) > 0 {
            return Ok(());
        }
        if let Some(key) = owner.keys.get(self.attachments.len()) {
            let (attachment, id) = world.core(self.origin).attach(key)?;
            self.attachments.push(attachment);
            self.last = Some((Started::Pending(id), Then::Nothing));
            return Ok(());
        }
        self.check(owner);
        self.rounds -= 1;
        self.change_mind(world)?;
        self.begin_round(world, owner)
    }

    fn end_access(
        &mut self,
        world: &mut World,
        index: usize,
        outcome: Option<Result<Status>>,
    ) -> Result<()> {
        let step = &mut self.round[index];
        let Operation { plan, buffers, .. } = step.operation.take().unwrap();
        match outcome {
            Some(Ok(_)) if matches!(step.deed, Deed::Get(_)) || buffers.len() > 1 => {
                step.filled = buffers
            }
            Some(Ok(_)) => {}
            None => world.count("interrupted: access dropped"),
            Some(Err(Error::Cancelled)) if plan.is(Interruption::Cancel) => {
                step.effect = Effect::Nothing;
                world.count("interrupted: access cancelled");
            }
            Some(Err(Error::Cancelled)) => {
                step.effect = Effect::Some;
                world.count(match world.is_paused(self.target) {
                    true => "interrupted: access to a paused peer abandoned",
                    false => "interrupted: access abandoned",
                });
            }
            Some(Err(Error::Uncertain(_))) => {
                assert!(
                    matches!(step.deed, Deed::Atomic) && world.has_cut(self.origin, self.target)
                );
                step.effect = Effect::Uncertain;
            }
            Some(Err(error)) if error == NOT_THROUGH_NIC => step.effect = Effect::Nothing,
            Some(Err(error)) => {
                step.effect = Effect::Nothing;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Now and then starts something that has no buffer, and gives it up at once. A lock that this
    /// left held, or a flush that it left counted, would stall a later round.
    fn change_mind(&mut self, world: &mut World) -> Result<()> {
        if world.rng.u8(..16) >= self.fickleness {
            return Ok(());
        }
        let (choice, is_dropped, window) =
            (world.rng.u8(..3), world.rng.bool(), self.attachments[0]);
        let mut core = world.core(self.origin);
        let id = match choice {
            0 => core.lock(window, LockKind::Exclusive)?,
            1 => {
                let Started::Pending(flush) = core.flush_all()? else { return Ok(()) };
                flush
            }
            // The round then begins before the owner has answered.
            _ => {
                let (new, id) = core.attach_by_id(peer(self.target), KeyId(0))?;
                core.release(std::mem::replace(&mut self.attachments[0], new));
                id
            }
        };
        match is_dropped {
            true => core.orphan(id, Box::new(())),
            false => assert!(core.abandon(id).is_some(), "an operation outlived its deadline"),
        }
        if choice == 0 {
            let unlock = core.unlock(window, id)?;
            core.forget(Ok(unlock));
        }
        world.count(
            ["interrupted: lock", "interrupted: flush", "interrupted: attach"][usize::from(choice)],
        );
        Ok(())
    }

    fn begin_round(&mut self, world: &mut World, owner: &mut Owner) -> Result<()> {
        match (world.rng.u8(..10), self.attachments.get(1)) {
            (0, _) => {
                let claim =
                    world.core(self.origin).lock(self.attachments[0], LockKind::Exclusive)?;
                self.last = Some((Started::Pending(claim), Then::PutUnderLock(claim)));
                return Ok(());
            }
            (1..3, Some(&words)) => {
                let mut one = Buffer::contiguous(1_u64.as_bytes());
                let mut old = Buffer::new(&mut world.rng, 8);
                let add =
                    Access::new(words, (8 * self.origin).into(), sum(&mut one, Some(&mut old)));
                match self.start(world, (Deed::Atomic, self.fickleness), add, vec![one, old]) {
                    Err(error) if error == NOT_THROUGH_NIC => {}
                    started => started?,
                }
            }
            (3..5, _) if !owner.is_on_gpu => self.accumulate(world)?,
            (5..7, _) => self.get(world, owner)?,
            _ => _ = self.put(world, owner, self.fickleness)?,
        }
        let flush = world.core(self.origin).flush(peer(self.target))?;
        self.check_after(world, owner, flush)
    }

    fn check_after(&mut self, world: &mut World, owner: &mut Owner, flush: Started) -> Result<()> {
        self.last = Some((flush, Then::Check));
        self.look_at_last(world, owner)
    }

    /// Concludes the step, if its last operation is complete.
    fn look_at_last(&mut self, world: &mut World, owner: &mut Owner) -> Result<()> {
        let id = match self.last {
            Some((Started::Pending(id), _)) if !world.engine(self.origin).ops().is_pending(id) => {
                Some(id)
            }
            Some((Started::Done, _)) => None,
            _ => return Ok(()),
        };
        let accesses = || self.round.iter().filter_map(|step| step.operation.as_ref());
        let is_early = accesses().any(|it| it.is_pending(world));
        // A future that is to be dropped does not tell its outcome before that.
        if !is_early && accesses().next().is_some() {
            return Ok(());
        }
        let (_, then) = self.last.take().unwrap();
        id.map(|id| world.core(self.origin).take(id).unwrap()).transpose()?;
        assert!(!is_early, "a flush ended before an earlier access");
        self.conclude(world, owner, then)
    }

    fn start(
        &mut self,
        world: &mut World,
        (deed, fickleness): (Deed, u8),
        access: Access,
        buffers: Vec<Buffer>,
    ) -> Result<()> {
        let plan = Plan::random(&mut world.rng, fickleness);
        // If it is dropped, nobody hears that its link failed under it, or that its key was revoked first.
        let is_attaching = world.core(self.origin).describe_attachment(access.window).1 == 0;
        let is_doubtful =
            plan.is(Interruption::Drop) && (is_attaching || matches!(deed, Deed::Atomic));
        let effect = if is_doubtful { Effect::Some } else { Effect::All };
        // SAFETY: the buffers' memory lasts as long as the run, and is not read before the outcome.
        let operation = match unsafe { world.core(self.origin).access(access, plan.loan)? } {
            Started::Pending(id) => Some(Operation::new(world, self.origin, id, plan, buffers)),
            Started::Done => None,
        };
        self.round.push(Step { deed, effect, operation, filled: Vec::new() });
        Ok(())
    }

    fn start_of_bytes(&self) -> usize {
        self.origin * PLOT + 8 * SUMS
    }

    /// Starts a few puts that lie end to end, and returns their bytes. The last may have a signal.
    fn put(
        &mut self,
        world: &mut World,
        owner: &mut Owner,
        fickleness: u8,
    ) -> Result<&'static [u8]> {
        let count = world.rng.usize(1..=MAX_PUTS);
        let lengths = Vec::from_iter((0..count).map(|_| random_len(&mut world.rng, LONGEST / 2)));
        let (all, mut offset) = (noise(&mut world.rng, lengths.iter().sum()), 0);
        poison(&mut owner.plot(self.origin).bytes[..all.len()]);
        self.poisoned = all.len();
        for (number, len) in (1..).zip(lengths) {
            let bytes = &all[offset..][..len];
            let mut buffer = Buffer::holding(&mut world.rng, bytes).anywhere();
            let at = (self.start_of_bytes() + offset).into();
            let mut put = Access::new(self.attachments[0], at, Action::Put(buffer.convertor()));
            let signal = Signal { offset: self.origin * PLOT, op: Op::Sum, operand: 1 };
            put.signal =
                (number == count && !owner.is_on_gpu && world.rng.bool()).then_some(signal);
            put.is_flushed = world.rng.u8(..8) == 0;
            let deed = Deed::Put(offset, bytes, put.signal.is_some());
            self.start(world, (deed, fickleness), put, vec![buffer])?;
            offset += len;
        }
        Ok(all)
    }

    fn get(&mut self, world: &mut World, owner: &mut Owner) -> Result<()> {
        let len = random_len(&mut world.rng, LONGEST);
        let (bytes, mut buffer) =
            (noise(&mut world.rng, len), Buffer::new(&mut world.rng, len).anywhere());
        owner.plot(self.origin).bytes[..len].copy_from_slice(bytes);
        self.poisoned = 0;
        let get = Access::new(
            self.attachments[0],
            self.start_of_bytes().into(),
            Action::Get(buffer.convertor()),
        );
        self.start(world, (Deed::Get(bytes), self.fickleness), get, vec![buffer])
    }

    /// Starts a few accumulates, of which some fetch.
    fn accumulate(&mut self, world: &mut World) -> Result<()> {
        for number in 0..world.rng.u8(1..=3) {
            let most = if world.rng.bool() { SUMS } else { 100 };
            let (count, amount) = (world.rng.usize(1..=most), 1_u64 << (4 * number));
            let mut operands = Buffer::holding(&mut world.rng, vec![amount; count].as_bytes());
            let mut old = world.rng.bool().then(|| Buffer::new(&mut world.rng, 8 * count));
            let add = Access::new(
                self.attachments[0],
                (self.origin * PLOT).into(),
                sum(&mut operands, old.as_mut()),
            );
            let buffers = [operands].into_iter().chain(old).collect();
            self.start(world, (Deed::Accumulate(count, amount), self.fickleness), add, buffers)?;
        }
        Ok(())
    }

    fn conclude(&mut self, world: &mut World, owner: &mut Owner, then: Then) -> Result<()> {
        match then {
            Then::Nothing => {}
            Then::Check if self.has_failed => {}
            Then::Check => {
                for step in std::mem::take(&mut self.round) {
                    self.check_effect(world, owner.plot(self.origin), step);
                }
                self.check(owner);
                owner.last_locked.take_if(|(holder, _)| *holder == self.origin);
            }
            Then::PutUnderLock(claim) => {
                // A holder has let go only once its puts are there, or it is cut off.
                if let Some((holder, expected)) = owner.last_locked.take()
                    && !world.may_be_parted(holder, self.target)
                {
                    let bytes = &owner.plot(holder).bytes[..expected.len()];
                    assert!(bytes == expected, "a lock passed on before its puts had landed");
                }
                owner.last_locked = Some((self.origin, self.put(world, owner, 0)?));
                let unlock = world.core(self.origin).unlock(self.attachments[0], claim)?;
                world.count("verified: lock");
                self.check_after(world, owner, unlock)?;
            }
        }
        Ok(())
    }

    /// Checks what an access has done and fetched, and brings the model of the plot up to date.
    fn check_effect(
        &mut self,
        world: &mut World,
        plot: Plot,
        Step { deed, effect, filled, .. }: Step,
    ) {
        let (fetched, ours) = (filled.last(), &mut self.sums);
        let check_count = |done: usize, whole: usize| match effect {
            Effect::All => assert_eq!(done, whole, "a flushed access is missing, or was doubled"),
            Effect::Nothing => assert_eq!(done, 0, "a cancelled access had an effect"),
            Effect::Some | Effect::Uncertain => assert!(done <= whole, "an access was doubled"),
        };
        match deed {
            Deed::Get(bytes) => {
                assert!(fetched.is_none_or(|it| it.holds(bytes)), "a get has wrong bytes");
                fetched.inspect(|_| world.count("verified: get"));
            }
            Deed::Put(offset, bytes, has_signal) => {
                let there = &mut plot.bytes[offset..][..bytes.len()];
                let is_whole = there == bytes;
                match effect {
                    Effect::All => assert!(is_whole, "a flushed put is missing"),
                    Effect::Nothing => assert!(is_poisoned(there), "a cancelled put had an effect"),
                    _ if is_whole || is_poisoned(there) => {}
                    _ => {
                        assert!(there.iter().zip(bytes).all(|(a, b)| a == b || *a == POISON));
                        world.count("interrupted: put cut short");
                    }
                }
                if has_signal {
                    let signals = plot.sums[0] - std::mem::replace(&mut ours[0], plot.sums[0]);
                    check_count(signals as usize, 1);
                    assert!(is_whole || signals == 0, "a signal came without its data");
                }
                poison(there);
                world.count("verified: put");
            }
            Deed::Accumulate(count, amount) => {
                assert!(
                    fetched.is_none_or(|it| it.holds(ours[..count].as_bytes())),
                    "a fetch is wrong"
                );
                let is_applied = |&at: &usize| (plot.sums[at] - ours[at]) & amount != 0;
                let applied = (0..count).take_while(is_applied).count();
                check_count(applied, count);
                ours[..applied].iter_mut().for_each(|sum| *sum += amount);
                world.count(match applied {
                    _ if 0 < applied && applied < count => "interrupted: accumulate cut short",
                    _ if 8 * applied > ACCUMULATE_CREDIT => {
                        "protocol: accumulate beyond its credit"
                    }
                    _ => "verified: accumulate",
                });
            }
            Deed::Atomic => {
                assert!(
                    fetched.is_none_or(|it| it.holds(self.word.as_bytes())),
                    "a fetch is wrong"
                );
                let applied = *plot.word - std::mem::replace(&mut self.word, *plot.word);
                check_count(applied as usize, 1);
                world.count(match (effect, applied) {
                    (Effect::Uncertain, 0) => "recovery: atomic in doubt, and not applied",
                    (Effect::Uncertain, _) => "recovery: atomic in doubt, and applied",
                    _ => "verified: atomic",
                });
            }
        }
    }
}
