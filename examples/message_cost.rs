//! Passes 8 bytes back and forth between two endpoints of one thread, for callgrind to count.
//! A message is always there before its receive, so no count includes waiting.
//!
//! Usage: `BYWAY_BTL=sm message_cost`. `docs/performance.md` has the method.

use anyhow::{Result, ensure};
use byway::{Config, Endpoint, Peer, Tag};

const BALL: Tag = Tag(1);
const ROUNDS: u64 = 50_000;

type Side = (Endpoint, Peer);

#[inline(never)]
fn counted_rounds([near, far]: &[Side; 2]) -> Result<u64> {
    let mut ball = [0_u64];
    for _ in 0..ROUNDS {
        for ((from, receiver), (to, sender)) in [(near, far), (far, near)] {
            from.send((*receiver, BALL), &[ball[0] + 1])?;
            to.recv((*sender, BALL), &mut ball)?;
        }
    }
    Ok(ball[0])
}

fn main() -> Result<()> {
    let config = Config::from_env()?;
    let (near, far) = (Endpoint::open(&config)?, Endpoint::open(&config)?);
    let (to_far, to_near) = (near.add_peer(&far.address()), far.add_peer(&near.address()));
    let over = near.transports_to(to_far)?.join(", ");
    far.transports_to(to_near)?;
    let messages = counted_rounds(&[(near, to_far), (far, to_near)])?;
    ensure!(messages == 2 * ROUNDS, "the ball was lost");
    println!("{messages} messages over {over}");
    Ok(())
}
