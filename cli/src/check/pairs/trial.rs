//! Timing one pair on one rail. One end leads, and the other answers each message with an empty one.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use byway::{Endpoint, Peer, Tag};
use serde::{Deserialize, Serialize};

use crate::check::round::LONGEST;

/// How often a trial may run out of patience: in its traffic, in cutting that off, and in leaving.
/// One more is to spare.
pub const MOST_STEPS: u32 = 4;

const SHORT: usize = 8;
/// Each length is sent for this long, and at least this often.
const SPELL: Duration = Duration::from_millis(50);
const FEWEST: usize = 3;
const MORE: Tag = Tag(1);
const DONE: Tag = Tag(2);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Speed {
    pub latency_ns: f64,
    pub bandwidth_gb_per_s: f64,
}

/// Plays one end, and then forgets the partner. The leader gets the result.
pub fn run(
    endpoint: &Endpoint,
    partner: Peer,
    leads: bool,
    patience: Duration,
) -> Result<Option<Speed>> {
    let mut bytes = vec![0; LONGEST];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    let timed = endpoint.within(patience);
    let outcome = match leads {
        true => lead(&timed, partner, &bytes).map(Some),
        false => echo(&timed, partner, &bytes).map(|()| None),
    };
    let removed = endpoint.remove_peer(partner);
    outcome.and_then(|speed| Ok(removed.map(|()| speed)?))
}

fn lead(endpoint: &Endpoint, partner: Peer, bytes: &[u8]) -> Result<Speed> {
    let round_trip = |tag, len| {
        let start = Instant::now();
        endpoint.send((partner, tag), &bytes[..len])?;
        endpoint.recv(partner, &mut [0_u8; 0]).map(|_| start.elapsed())
    };
    let median = |len| {
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < FEWEST || start.elapsed() < SPELL {
            times.push(round_trip(MORE, len)?);
        }
        times.sort();
        anyhow::Ok(times[times.len() / 2].as_secs_f64() * 1e9)
    };
    endpoint.transports_to(partner)?;
    let (short, long) = (median(SHORT)?, median(LONGEST)?);
    round_trip(DONE, LONGEST)?;
    Ok(Speed { latency_ns: short / 2.0, bandwidth_gb_per_s: LONGEST as f64 / long })
}

/// Only the last message is verified, so that the others are timed alone.
fn echo(endpoint: &Endpoint, partner: Peer, expected: &[u8]) -> Result<()> {
    let mut found = vec![0_u8; LONGEST];
    while endpoint.recv(partner, &mut found)?.tag == MORE {
        endpoint.send((partner, MORE), "")?;
    }
    endpoint.send((partner, DONE), "")?;
    ensure!(found == expected, "wrong data arrived");
    Ok(())
}
