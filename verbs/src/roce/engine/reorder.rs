//! Packets that have overtaken a lost one, and wait for it.
//!
//! InfiniBand drops them, and has the peer send them all again. Between two engines they are kept,
//! so that only the lost one is sent again. They are still carried out in order.

use std::collections::VecDeque;
use std::ops::Range;

use super::sequence::Sequence;

/// How far past the oldest missing packet a requester starts a new one.
pub const REACH: u32 = 4096;
/// How far ahead the numbers of a kept packet may end. A read takes many numbers at once.
pub const HORIZON: u32 = 2 * REACH;
const _: () = assert!(HORIZON <= u16::MAX as u32, "a report counts in 16 bits");
/// The most packets that all of an engine's queue pairs keep, which take up to 16 MiB.
const MAX_KEPT: usize = 4096;

/// The buffers that kept packets are copied to. They are allocated at a loss, and used again.
#[derive(Default)]
pub struct Spares {
    free: Vec<Vec<u8>>,
    lent: usize,
}

impl Spares {
    pub fn give_back(&mut self, buffer: Vec<u8>) {
        self.lent -= 1;
        self.free.push(buffer);
    }
}

struct Kept<H> {
    /// Its sequence numbers. A request to read has those of its response.
    numbers: Range<Sequence>,
    header: H,
    payload: Vec<u8>,
}

/// In order, with none twice.
pub struct Reorder<H>(VecDeque<Kept<H>>);

impl<H> Reorder<H> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The number after the last that it has.
    pub fn end(&self) -> Option<Sequence> {
        self.0.back().map(|last| last.numbers.end)
    }

    pub fn has(&self, packet: Sequence) -> bool {
        self.find(packet).is_ok()
    }

    fn find(&self, packet: Sequence) -> Result<usize, usize> {
        match self.0.back() {
            Some(last) if last.numbers.start < packet => Err(self.0.len()),
            _ => self.0.binary_search_by_key(&packet, |kept| kept.numbers.start),
        }
    }

    /// Keeps a packet, unless there is no buffer for it. Says whether it now has it.
    pub fn keep(
        &mut self,
        numbers: Range<Sequence>,
        header: H,
        bytes: &[u8],
        spares: &mut Spares,
    ) -> bool {
        let Err(place) = self.find(numbers.start) else { return true };
        if spares.lent == MAX_KEPT {
            return false;
        }
        spares.lent += 1;
        let mut payload = spares.free.pop().unwrap_or_default();
        payload.clear();
        payload.reserve_exact(bytes.len());
        payload.extend_from_slice(bytes);
        self.0.insert(place, Kept { numbers, header, payload });
        true
    }

    /// Takes a packet whose turn has come, and drops any before it. The payload must be
    /// [given back](Spares::give_back).
    pub fn take(&mut self, packet: Sequence, spares: &mut Spares) -> Option<(H, Vec<u8>)> {
        loop {
            let kept = self.0.pop_front_if(|kept| kept.numbers.start <= packet)?;
            if kept.numbers.start == packet {
                return Some((kept.header, kept.payload));
            }
            spares.give_back(kept.payload);
        }
    }

    pub fn clear(&mut self, spares: &mut Spares) {
        self.0.drain(..).for_each(|kept| spares.give_back(kept.payload));
    }

    /// The numbers of each packet that it has.
    pub fn numbers(&self) -> impl Iterator<Item = Range<Sequence>> {
        self.0.iter().map(|kept| kept.numbers.clone())
    }
}
