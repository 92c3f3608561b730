//! One run of one exercise, and the bytes that it sends.

use std::cell::Cell;
use std::fmt::Arguments;

use anyhow::{Result, bail};
use byway::{Endpoint, Group, Peer};
use fastrand::Rng;

use super::Plan;
use super::bytes::{Bytes, Ends};

/// The longest message, far past every transport's thresholds.
pub const LONGEST: usize = 4 << 20;

pub struct Round<'a> {
    pub endpoint: &'a Endpoint,
    pub world: &'a Group,
    pub plan: &'a Plan,
    pub ends: Ends,
    /// Gives the same numbers on every rank, as long as every rank draws them all.
    pub rng: Rng,
    /// The ranks form a ring, in which the next is this far on.
    step: usize,
    salt: u64,
    verified: Cell<u64>,
}

impl<'a> Round<'a> {
    pub fn new(
        endpoint: &'a Endpoint,
        world: &'a Group,
        plan: &'a Plan,
        ends: Ends,
        mut rng: Rng,
    ) -> Self {
        let (step, salt) = (rng.usize(1..world.members().len().max(2)), rng.u64(..));
        Self { endpoint, world, plan, ends, rng, step, salt, verified: 0.into() }
    }

    /// Waits for the other ranks, and returns the bytes that this one has verified.
    pub fn finish(self) -> Result<u64> {
        self.barrier().map(|()| self.verified.get())
    }

    pub fn barrier(&self) -> Result<()> {
        Ok(self.endpoint.barrier(self.world)?)
    }

    pub fn rank(&self) -> usize {
        self.world.rank().0 as usize
    }

    pub fn size(&self) -> usize {
        self.world.members().len()
    }

    /// A random rank, on which all agree.
    pub fn any_rank(&mut self) -> usize {
        self.rng.usize(..self.world.members().len())
    }

    pub fn peer(&self, rank: usize) -> Peer {
        self.world.members()[rank]
    }

    /// The rank that sends to this one in the ring.
    pub fn previous_rank(&self) -> usize {
        (self.rank() + self.size() - self.step) % self.size()
    }

    pub fn next_rank(&self) -> usize {
        (self.rank() + self.step) % self.size()
    }

    /// The peers before and after this rank in the ring.
    pub fn neighbours(&self) -> (Peer, Peer) {
        (self.peer(self.previous_rank()), self.peer(self.next_rank()))
    }

    /// A length up to `limit`. Each doubling is as likely as the next, and edges are favoured.
    pub fn length(&mut self, limit: usize) -> usize {
        let power = 1 << self.rng.u32(..=limit.ilog2());
        let len =
            if self.rng.bool() { power - 1 + self.rng.usize(..3) } else { self.rng.usize(..power) };
        len.min(limit)
    }

    /// The bytes of a rank's message number `index` in this round. No other message has them.
    pub fn bytes_of(&self, rank: usize, index: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        Rng::with_seed(self.salt ^ (rank as u64) << 40 ^ index as u64).fill(&mut bytes);
        bytes
    }

    /// This rank's message number `index`.
    pub fn outgoing(&self, index: usize, len: usize) -> Vec<u8> {
        self.bytes_of(self.rank(), index, len)
    }

    /// A buffer at the [near end](Ends::near).
    pub fn near(&self, contents: Vec<u8>) -> Result<Bytes> {
        Bytes::new(self.ends.near, contents)
    }

    /// A buffer at the [far end](Ends::far).
    pub fn far(&self, contents: Vec<u8>) -> Result<Bytes> {
        Bytes::new(self.ends.far, contents)
    }

    /// Checks that `found` is the previous rank's message number `index`, of `len` bytes.
    pub fn expect_incoming(&self, index: usize, len: usize, found: &[u8]) -> Result<()> {
        self.verify(self.previous_rank(), found, &self.bytes_of(self.previous_rank(), index, len))
    }

    /// Checks bytes that came from `rank`.
    pub fn verify(&self, rank: usize, found: &[u8], expected: &[u8]) -> Result<()> {
        self.compare(format_args!("from rank {rank}"), found, expected)
    }

    /// Checks bytes of any `origin`.
    pub fn compare(&self, origin: Arguments, found: &[u8], expected: &[u8]) -> Result<()> {
        if found == expected {
            self.verified.set(self.verified.get() + found.len() as u64);
            return Ok(());
        }
        let len = expected.len();
        match found.iter().zip(expected).position(|(found, expected)| found != expected) {
            Some(at) => bail!(
                "wrong data {origin}: byte {at} of {len} is {:#04x}, not {:#04x}",
                found[at],
                expected[at]
            ),
            None => bail!("wrong data {origin}: {} bytes, not {len}", found.len()),
        }
    }
}
