//! The model of messages: the `n`th receive from a rank gets the `n`th message that it sent.

use fastrand::Rng;

use super::buffer::{Buffer, LONGEST, noise};
use super::run::{World, peer};
use crate::{Envelope, Mode, RequestId, Result, Status, Tag};

/// A length that may take any protocol. Those that go in parts are rare, as they take long.
pub fn random_len(rng: &mut Rng, longest: usize) -> usize {
    let len = match rng.u16(..2000) {
        0 => rng.usize(..=longest),
        1..250 => rng.usize(..160 << 10),
        250..800 => rng.usize(..16 << 10),
        800..1200 => rng.usize(..4 << 10),
        _ => rng.usize(..80),
    };
    if rng.u8(..3) == 0 { len & !15 } else { len }
}

struct Pending {
    number: usize,
    request: RequestId,
    buffer: Buffer,
    is_synchronous: bool,
}

/// One end of a stream.
#[derive(Default)]
struct Side {
    started: usize,
    pending: Vec<Pending>,
    /// It starts an operation in one turn of this many.
    sloth: u8,
}

impl Side {
    fn next_outcome(
        &mut self,
        world: &mut World,
        rank: usize,
    ) -> Option<(Pending, Result<Status>)> {
        let engine = world.engines[rank].as_mut()?;
        let outcome = |(at, it): (usize, &Pending)| Some((at, engine.take(it.request)?));
        let (at, outcome) = self.pending.iter().enumerate().find_map(outcome)?;
        Some((self.pending.remove(at), outcome))
    }

    fn next_number(&mut self, rng: &mut Rng, count: usize) -> Option<usize> {
        (self.started < count && rng.u8(..self.sloth) == 0).then(|| {
            self.started += 1;
            self.started - 1
        })
    }
}

/// The messages from one rank to another. Each one's tag is its number.
pub struct Stream {
    from: usize,
    to: usize,
    messages: Vec<&'static [u8]>,
    sender: Side,
    receiver: Side,
}

impl Stream {
    pub fn new(rng: &mut Rng, (from, to): (usize, usize), ranks: usize) -> Self {
        let lengths =
            Vec::from_iter((0..rng.usize(..192 / ranks.pow(2))).map(|_| random_len(rng, LONGEST)));
        let messages = lengths.into_iter().map(|len| noise(rng, len)).collect();
        let [sender, receiver] = [(); 2].map(|()| Side { sloth: rng.u8(2..20), ..Side::default() });
        Self { from, to, messages, sender, receiver }
    }

    /// Does the rank's part, and says whether that is over.
    pub fn advance(&mut self, world: &mut World, rank: usize) -> bool {
        let side = if rank == self.from {
            self.send(world);
            &self.sender
        } else if rank == self.to {
            self.receive(world);
            &self.receiver
        } else {
            return true;
        };
        side.started == self.messages.len() && side.pending.is_empty()
    }

    fn send(&mut self, world: &mut World) {
        while let Some((send, outcome)) = self.sender.next_outcome(world, self.from) {
            match outcome {
                Ok(_) => assert!(!send.is_synchronous || send.number < self.receiver.started),
                Err(error) => world.excuse(self.from, self.to, error),
            }
            world.graveyard.bury(send.buffer);
        }
        while let Some(number) = self.sender.next_number(&mut world.rng, self.messages.len()) {
            let (bytes, kind) = (self.messages[number], world.rng.u8(..10));
            let mut buffer = Buffer::holding(&mut world.rng, bytes);
            let plain = Envelope::new(peer(self.to), Tag(number as u64));
            let (engine, data) = (world.engines[self.from].as_mut().unwrap(), buffer.convertor());
            // SAFETY: the buffer lasts as long as the run.
            let started = unsafe {
                match kind {
                    0 => engine.send(plain.synchronous(), data, Mode::Blocking),
                    1 => engine.send(plain.confirmed(), data, Mode::Blocking),
                    2 => engine.inject(plain, bytes),
                    _ => engine.send(plain, data, Mode::NonBlocking),
                }
            };
            match started {
                Ok(Some(request)) => {
                    let is_synchronous = kind == 0;
                    self.sender.pending.push(Pending { number, request, buffer, is_synchronous });
                }
                Ok(None) => world.graveyard.bury(buffer),
                Err(error) => world.excuse(self.from, self.to, error),
            }
        }
    }

    fn receive(&mut self, world: &mut World) {
        while let Some((receive, outcome)) = self.receiver.next_outcome(world, self.to) {
            let (number, bytes) = (receive.number, self.messages[receive.number]);
            match outcome {
                Ok(status) => {
                    assert_eq!((status.tag, status.len), (Tag(number as u64), bytes.len()));
                    assert!(receive.buffer.holds(bytes), "message {number} has wrong bytes");
                    world.count("verified: message");
                }
                Err(error) => world.excuse(self.to, self.from, error),
            }
            world.graveyard.bury(receive.buffer);
        }
        while let Some(number) = self.receiver.next_number(&mut world.rng, self.messages.len()) {
            let mut buffer = Buffer::new(&mut world.rng, self.messages[number].len());
            let engine = world.engines[self.to].as_mut().unwrap();
            // SAFETY: the buffer lasts as long as the run, and is not read until the outcome is taken.
            match unsafe { engine.receive(peer(self.from).into(), buffer.convertor()) } {
                Ok(request) => {
                    let is_synchronous = false;
                    self.receiver.pending.push(Pending { number, request, buffer, is_synchronous });
                }
                Err(error) => world.excuse(self.to, self.from, error),
            }
        }
    }
}
