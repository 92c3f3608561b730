//! Writing long payloads into a ring: through the caches, or around them.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as streaming ones. Between
//! chiplets each must first take its line from the other core, and streaming to memory is several
//! times faster. The scheduler may change the distance at any time, so the sender times a few
//! payloads each way, and lets the winner write the next few hundred.

use std::time::Instant;

use byway_process::racy;

use super::streaming;
use crate::Source;

/// A shorter payload does not repay the wait for streamed stores to drain.
const SHORTEST: usize = 4 << 10;
/// The payloads that each way is timed on. It is judged by its best, as any may be interrupted.
const TRIAL: u32 = 3;
/// The payloads from one pair of trials to the next.
const ROUND: u32 = 512;
/// Streaming must win by this much, since the receiver then has to read from memory.
const MARGIN: f32 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stores {
    Cached,
    Streamed,
}

/// Fills the payloads of one ring.
#[derive(Default)]
pub struct PayloadWriter {
    /// How far the round has come.
    turn: u32,
    /// Each way's best in this round, in bytes a second.
    rates: [f32; 2],
}

impl PayloadWriter {
    /// Packs `data` into all of `room`.
    #[inline(always)]
    pub fn fill(&mut self, data: &mut Source, room: &mut [u8]) {
        if room.len() < SHORTEST {
            data.pack(room);
        } else {
            // Passed by value, so that the short path can keep it in registers.
            *data = self.fill_long(*data, room);
        }
    }

    #[inline(never)]
    fn fill_long<'a>(&mut self, mut data: Source<'a>, room: &mut [u8]) -> Source<'a> {
        let trial = self.next_trial();
        let start = trial.map(|_| settled_time());
        match trial.unwrap_or(self.leader()) {
            Stores::Cached => _ = data.pack(room),
            Stores::Streamed => pack_streamed(&mut data, room),
        }
        if let Some((stores, start)) = trial.zip(start) {
            self.record(stores, room.len() as f32 / (settled_time() - start).as_secs_f32());
        }
        data
    }

    /// Takes a turn, and says which way is on trial in it.
    fn next_trial(&mut self) -> Option<Stores> {
        let turn = self.turn;
        self.turn = (turn + 1) % ROUND;
        if turn == 0 {
            self.rates = [0.0; 2];
        }
        [Stores::Cached, Stores::Streamed].get((turn / TRIAL) as usize).copied()
    }

    fn record(&mut self, stores: Stores, rate: f32) {
        self.rates[stores as usize] = self.rates[stores as usize].max(rate);
    }

    fn leader(&self) -> Stores {
        let [cached, streamed] = self.rates;
        if streamed > MARGIN * cached { Stores::Streamed } else { Stores::Cached }
    }
}

/// The time at which every store so far has landed.
fn settled_time() -> Instant {
    streaming::settle();
    Instant::now()
}

fn pack_streamed(data: &mut Source, room: &mut [u8]) {
    use streaming::Vector;

    assert!(room.len() <= data.len());
    // SAFETY: any bytes are a vector.
    let (head, vectors, tail) = unsafe { room.align_to_mut::<Vector>() };
    data.pack(head);
    // Data that is not contiguous is packed here first.
    let mut stage = None;
    for part in vectors.chunks_mut(SHORTEST / size_of::<Vector>()) {
        let len = size_of_val(part);
        let from = data.take_in_place(len).unwrap_or_else(|| {
            let stage = &mut stage.get_or_insert([0; SHORTEST])[..len];
            data.pack(stage);
            stage
        });
        for (i, to) in part.iter_mut().enumerate() {
            let from = from.cast::<Vector>().wrapping_add(i).cast::<u8>();
            // SAFETY: `from` has as many bytes as the part, which nothing touches before the finish.
            unsafe { streaming::store(to, racy::load::<_, false>(from)) };
        }
    }
    streaming::finish();
    data.pack(tail);
}

#[cfg(test)]
mod tests {
    use std::io::IoSlice;

    use super::*;

    #[test]
    fn streaming_is_exact_at_any_alignment_from_any_layout() {
        let bytes: Vec<u8> = (0..10_000).map(|i| (i % 251) as u8).collect();
        let slices = [IoSlice::new(&bytes[..4001]), IoSlice::new(&bytes[4001..])];
        for (offset, len) in (0..33).flat_map(|at| [(at, SHORTEST), (at, 8195), (at, 9999)]) {
            for mut data in [Source::from(&bytes), Source::gather(&slices).unwrap()] {
                let mut room = vec![0; offset + len + 32];
                pack_streamed(&mut data, &mut room[offset..][..len]);
                assert!(room == [&[0; 32][..offset], &bytes[..len], &[0; 32]].concat());
                assert_eq!(data.len(), bytes.len() - len);
            }
        }
    }

    #[test]
    fn streaming_takes_over_only_while_it_is_clearly_the_faster() {
        let mut writer = PayloadWriter::default();
        let mut streamed_in_a_round = |rates: [f32; 2]| {
            let is_streamed = |_: &u32| {
                let trial = writer.next_trial();
                trial.inspect(|&stores| writer.record(stores, rates[stores as usize]));
                trial.unwrap_or(writer.leader()) == Stores::Streamed
            };
            (0..ROUND).filter(is_streamed).count() as u32
        };
        assert_eq!(streamed_in_a_round([25.0, 11.0]), TRIAL);
        assert_eq!(streamed_in_a_round([2.5, 11.0]), ROUND - TRIAL);
        assert_eq!(streamed_in_a_round([9.0, 11.0]), TRIAL);
    }
}
