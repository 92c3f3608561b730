//! Passes 8 bytes back and forth between two endpoints of one thread, for callgrind to count.
//! A message is always there before its receive, so no count includes waiting.
//!
//! Usage: `BYWAY_BTL=sm message_cost [IDLE_PEERS]`. `docs/performance.md` has the method.

use anyhow::{Result, ensure};
use byway::{Config, Endpoint, Peer, Tag};

const BALL: Tag = Tag(1);
const ROUNDS: u64 = 50_000;
/// Long enough for an endpoint to stop polling the peers that are silent.
const WARM_UP: u64 = 300_000;

type Side = (Endpoint, Peer);

#[inline(always)]
fn play([near, far]: &[Side; 2], rounds: u64) -> Result<u64> {
    let mut ball = [0_u64];
    for _ in 0..rounds {
        for ((from, receiver), (to, sender)) in [(near, far), (far, near)] {
            from.send((*receiver, BALL), &[ball[0] + 1])?;
            to.recv((*sender, BALL), &mut ball)?;
        }
    }
    Ok(ball[0])
}

#[inline(never)]
fn counted_rounds(sides: &[Side; 2]) -> Result<u64> {
    play(sides, ROUNDS)
}

fn main() -> Result<()> {
    let config = Config::from_env()?;
    let (near, far) = (Endpoint::open(&config)?, Endpoint::open(&config)?);
    let (to_far, to_near) = (near.add_peer(&far.address()), far.add_peer(&near.address()));
    let over = near.transports_to(to_far)?.join(", ");
    far.transports_to(to_near)?;
    let mut idle = Vec::new();
    for _ in 0..std::env::args().nth(1).map_or(Ok(0), |count| count.parse())? {
        let address = idle.push_mut(Endpoint::open(&config)?).address();
        near.transports_to(near.add_peer(&address))?;
        far.transports_to(far.add_peer(&address))?;
    }
    let sides = [(near, to_far), (far, to_near)];
    play(&sides, if idle.is_empty() { 0 } else { WARM_UP })?;
    let messages = counted_rounds(&sides)?;
    ensure!(messages == 2 * ROUNDS, "the ball was lost");
    println!("{messages} messages over {over}");
    Ok(())
}
