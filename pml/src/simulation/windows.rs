//! The model of one-sided operations.
//!
//! Each origin has a plot of its own in each window, and works on it in rounds. The moment that a
//! round is flushed, the model looks at the owner's memory and poisons what was put. So a put that
//! is missing shows at once, and one that comes late or twice shows by the next round.

use std::sync::Arc;

use byway_btl::{Atomic, Placement};
use fastrand::Rng;
use zerocopy::{FromBytes, IntoBytes};

use super::buffer::{Buffer, POISON, is_poisoned, noise};
use super::messages::random_len;
use super::network::MAX_RANKS;
use super::rail::Rail;
use super::run::{World, peer};
use crate::window::NOT_THROUGH_NIC;
use crate::{
    Atomics, AttachmentId, Engine, Error, KeyId, LockKind, Memory, Op, RequestId, Result, Rights,
    Route,
};

/// A plot is this many sums, and then room for puts and gets.
const SUMS: usize = 700;
const LONGEST: usize = 2 << 20;
const MAX_PUTS: usize = 4;
const PLOT: usize = 8 * SUMS + MAX_PUTS * LONGEST;

/// Each rank's plain window, and one with a word for each origin whose atomics are the NIC's. They
/// take long to make, so runs share them.
pub struct Memories([[Arc<Memory>; 2]; MAX_RANKS]);

impl Memories {
    pub fn new() -> Self {
        let make = |(len, atomics)| Memory::allocate(len, Placement::default(), atomics).unwrap();
        let kinds = [(MAX_RANKS * PLOT, Atomics::Lock), (MAX_RANKS * 8, Atomics::Nic)];
        Self(std::array::from_fn(|_| kinds.map(make).map(Arc::new)))
    }
}

pub struct Owner<'a> {
    memories: &'a [Arc<Memory>; 2],
    /// There is no second if no rail has atomics.
    keys: Vec<Vec<u8>>,
    /// Who last held the lock, and what it put, until that has been checked.
    last_locked: Option<(usize, &'static [u8])>,
}

impl<'a> Owner<'a> {
    pub fn new(memories: &'a Memories, (rank, engine): (usize, &mut Engine<Rail>)) -> Self {
        let open = |(id, memory): (u64, &Arc<Memory>)| {
            engine.open_key_as(KeyId(id), memory, 0..memory.bytes().len(), Rights::all()).ok()
        };
        let memories = &memories.0[rank];
        let keys = (0..).zip(memories).map_while(open).collect();
        let mut owner = Self { memories, keys, last_locked: None };
        for origin in 0..MAX_RANKS {
            let Plot { sums, word, .. } = owner.plot(origin);
            sums.copy_from_slice(&[0; SUMS]);
            *word = 0;
        }
        owner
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

/// What to do when the request that ends a step is complete.
enum Then {
    Nothing,
    PutUnderLock(RequestId),
    ExpectPut(&'static [u8]),
    ExpectSums,
    ExpectWord,
}

/// A request, its buffers, and what the first must hold afterwards.
type Operation = (RequestId, Vec<Buffer>, Option<Vec<u8>>);

/// One origin's work on one owner's windows.
pub struct Client {
    origin: usize,
    pub target: usize,
    rounds: usize,
    attachments: Vec<AttachmentId>,
    operations: Vec<Operation>,
    /// The request that ends the step.
    last: Option<(RequestId, Then)>,
    /// What the plot must hold between rounds: sums, a word, and this much poison.
    sums: Vec<u64>,
    word: u64,
    poisoned: usize,
    has_failed: bool,
}

impl Client {
    pub fn new(rng: &mut Rng, (origin, target): (usize, usize), ranks: usize) -> Self {
        Self {
            origin,
            target,
            rounds: rng.usize(..64 / ranks.pow(2)),
            attachments: Vec::new(),
            operations: Vec::new(),
            last: None,
            sums: vec![0; SUMS],
            word: 0,
            poisoned: 0,
            has_failed: false,
        }
    }

    fn is_idle(&self) -> bool {
        self.operations.is_empty() && self.last.is_none()
    }

    /// Does the rank's part, and says whether it is free to leave.
    pub fn advance(&mut self, world: &mut World, owners: &mut [Owner], rank: usize) -> bool {
        if rank == self.origin
            && let Err(error) = self.step(world, &mut owners[self.target])
        {
            world.excuse(self.origin, self.target, error);
            (self.has_failed, self.rounds) = (true, 0);
        }
        let is_involved = rank == self.origin || rank == self.target;
        !is_involved || world.engines[self.origin].is_none() || (self.rounds == 0 && self.is_idle())
    }

    /// Checks that nothing has touched the plot since the last round.
    pub fn check(&self, owner: &mut Owner) {
        if self.is_idle() && !self.has_failed {
            let Plot { sums, bytes, word } = owner.plot(self.origin);
            assert!(is_poisoned(&bytes[..self.poisoned]), "a put landed after its flush");
            assert!(*sums == self.sums && *word == self.word, "an update came late, or twice");
        }
    }

    fn engine<'a>(&self, world: &'a mut World) -> &'a mut Engine<Rail> {
        world.engines[self.origin].as_mut().unwrap()
    }

    fn step(&mut self, world: &mut World, owner: &mut Owner) -> Result<()> {
        while let Some(at) =
            self.operations.iter().position(|it| !self.engine(world).is_pending(it.0))
        {
            let (request, buffers, expected) = self.operations.remove(at);
            let outcome = self.engine(world).take(request).unwrap();
            if let (Ok(_), Some(expected)) = (&outcome, expected) {
                assert!(buffers[0].holds(&expected), "a get or a fetch has wrong bytes");
                world.count("verified: get");
            }
            buffers.into_iter().for_each(|buffer| world.graveyard.bury(buffer));
            outcome?;
        }
        if let Some((request, then)) =
            self.last.take_if(|it| !world.engines[self.origin].as_ref().unwrap().is_pending(it.0))
        {
            let outcome = self.engine(world).take(request).unwrap();
            self.conclude(world, owner, then, outcome.map(|status| status.data))?;
        }
        if !self.is_idle() || self.rounds == 0 || world.rng.u8(..4) > 0 {
            return Ok(());
        }
        if let Some(key) = owner.keys.get(self.attachments.len()) {
            let (attachment, request) = self.engine(world).attach(key)?;
            self.attachments.push(attachment);
            self.last = Some((request, Then::Nothing));
            return Ok(());
        }
        self.check(owner);
        self.rounds -= 1;
        self.begin_round(world, owner)
    }

    fn begin_round(&mut self, world: &mut World, owner: &mut Owner) -> Result<()> {
        let window = self.attachments[0];
        match (world.rng.u8(..10), self.attachments.get(1)) {
            (0, _) => {
                let claim = self.engine(world).lock(window, LockKind::Exclusive)?;
                self.last = Some((claim, Then::PutUnderLock(claim)));
                Ok(())
            }
            (1..3, Some(&words)) => {
                let add =
                    self.engine(world).nic_atomic(words, 8 * self.origin, Atomic::FetchAdd(1));
                self.last = Some((add?, Then::ExpectWord));
                Ok(())
            }
            (3..5, _) => {
                self.accumulate(world)?;
                self.flush(world, owner, Then::ExpectSums)
            }
            (5..7, _) => self.get(world, owner),
            _ => {
                let bytes = self.put(world, owner)?;
                self.flush(world, owner, Then::ExpectPut(bytes))
            }
        }
    }

    fn flush(&mut self, world: &mut World, owner: &mut Owner, then: Then) -> Result<()> {
        match self.engine(world).flush(peer(self.target))? {
            Some(request) => self.last = Some((request, then)),
            None => self.conclude(world, owner, then, Ok(None))?,
        }
        Ok(())
    }

    fn start_of_bytes(&self) -> usize {
        self.origin * PLOT + 8 * SUMS
    }

    fn poison(&mut self, owner: &mut Owner, len: usize) {
        let bytes = &mut owner.plot(self.origin).bytes[..len];
        // SAFETY: the range is the slice's own. Unlike `fill`, this is quick in a debug build.
        unsafe { bytes.as_mut_ptr().write_bytes(POISON, len) };
        self.poisoned = len;
    }

    /// Starts a few puts that lie end to end, and returns their bytes.
    fn put(&mut self, world: &mut World, owner: &mut Owner) -> Result<&'static [u8]> {
        let count = world.rng.usize(1..=MAX_PUTS);
        let lengths = Vec::from_iter((0..count).map(|_| random_len(&mut world.rng, LONGEST / 2)));
        let (all, mut offset) = (noise(&mut world.rng, lengths.iter().sum()), 0);
        self.poison(owner, all.len());
        for len in lengths {
            let mut buffer = Buffer::holding(&mut world.rng, &all[offset..][..len]);
            let route = if world.rng.u8(..5) == 0 { Route::InOrder } else { Route::Fastest };
            let (window, at) = (self.attachments[0], (self.start_of_bytes() + offset).into());
            // SAFETY: the buffer lasts as long as the run.
            match unsafe { self.engine(world).put(window, at, buffer.convertor(), route)? } {
                Some(request) => self.operations.push((request, vec![buffer], None)),
                None => world.graveyard.bury(buffer),
            }
            offset += len;
        }
        Ok(all)
    }

    fn get(&mut self, world: &mut World, owner: &mut Owner) -> Result<()> {
        let len = random_len(&mut world.rng, LONGEST);
        let (bytes, mut buffer) = (noise(&mut world.rng, len), Buffer::new(&mut world.rng, len));
        owner.plot(self.origin).bytes[..len].copy_from_slice(bytes);
        self.poisoned = 0;
        let (window, at) = (self.attachments[0], self.start_of_bytes().into());
        // SAFETY: the buffer lasts as long as the run, and is not read until the outcome is taken.
        let request = unsafe { self.engine(world).get(window, at, buffer.convertor())? };
        self.operations.extend(request.map(|request| (request, vec![buffer], Some(bytes.into()))));
        Ok(())
    }

    /// Starts an accumulate that fetches, after one that does not.
    fn accumulate(&mut self, world: &mut World) -> Result<()> {
        for is_fetching in [false, true] {
            let (count, amount) = (world.rng.usize(1..=SUMS), world.rng.u64(1..1000));
            let mut operands = Buffer::holding(&mut world.rng, vec![amount; count].as_bytes());
            let mut old = is_fetching.then(|| Buffer::new(&mut world.rng, 8 * count));
            let expected = is_fetching.then(|| self.sums[..count].as_bytes().into());
            self.sums[..count].iter_mut().for_each(|sum| *sum += amount);
            let (window, at) = (self.attachments[0], (self.origin * PLOT).into());
            let (sum, room) =
                ((Op::<u64>::Sum, operands.convertor()), old.as_mut().map(Buffer::convertor));
            // SAFETY: both buffers last as long as the run.
            let request = unsafe { self.engine(world).accumulate(window, at, sum, room)?.unwrap() };
            self.operations.push((request, old.into_iter().chain([operands]).collect(), expected));
        }
        Ok(())
    }

    fn conclude(
        &mut self,
        world: &mut World,
        owner: &mut Owner,
        then: Then,
        outcome: Result<Option<u64>>,
    ) -> Result<()> {
        let Plot { sums, bytes, word } = owner.plot(self.origin);
        match (then, outcome) {
            (Then::ExpectWord, Ok(old)) => {
                assert_eq!((old, *word), (Some(self.word), self.word + 1));
                self.word += 1;
                world.count("verified: atomic");
            }
            (Then::ExpectWord, Err(Error::Uncertain(_))) => {
                assert!(world.has_cut(self.origin, self.target));
                world.count(match *word - std::mem::replace(&mut self.word, *word) {
                    0 => "recovery: atomic in doubt, and not applied",
                    1 => "recovery: atomic in doubt, and applied",
                    _ => panic!("an atomic was applied twice"),
                });
            }
            (Then::ExpectWord, Err(error)) if error == NOT_THROUGH_NIC => {}
            (_, Err(error)) => return Err(error),
            (Then::Nothing, _) => {}
            (Then::ExpectSums, _) => {
                assert!(*sums == self.sums, "an accumulate was lost or doubled");
                world.count("verified: accumulate");
            }
            (Then::ExpectPut(expected), _) => {
                assert!(bytes[..expected.len()] == *expected, "a flushed put is missing");
                self.poison(owner, expected.len());
                owner.last_locked.take_if(|(holder, _)| *holder == self.origin);
                world.count("verified: put");
            }
            (Then::PutUnderLock(claim), _) => {
                // A holder has let go only once its puts are there, or it is cut off.
                if let Some((holder, expected)) = owner.last_locked.take()
                    && !world.may_be_parted(holder, self.target)
                {
                    let bytes = &owner.plot(holder).bytes[..expected.len()];
                    assert!(bytes == expected, "a lock passed on before its puts had landed");
                }
                let bytes = self.put(world, owner)?;
                owner.last_locked = Some((self.origin, bytes));
                let unlock = self.engine(world).unlock(self.attachments[0], claim)?;
                self.last = Some((unlock, Then::ExpectPut(bytes)));
                world.count("verified: lock");
            }
        }
        Ok(())
    }
}
