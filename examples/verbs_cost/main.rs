//! Sends 8 bytes and receives them, between two endpoints of one thread, for callgrind to count.
//! A message is always there before its receive, so no count includes waiting.
//!
//! Usage: `verbs_cost ping-pong|one-way`. The script `count`, beside this file, runs it on a device
//! that does next to nothing.

use std::hint::black_box;

use anyhow::{Result, bail, ensure};
use byway::{Config, Endpoint, Peer, Tag};

const BALL: Tag = Tag(1);
const MESSAGES: u64 = 100_000;

#[inline(never)]
fn counted_send(endpoint: &Endpoint, to: Peer, data: &[u64]) -> Result<()> {
    Ok(endpoint.send((to, BALL), data)?)
}

#[inline(never)]
fn counted_recv(endpoint: &Endpoint, from: Peer, buffer: &mut [u64]) -> Result<usize> {
    Ok(endpoint.recv((from, BALL), buffer)?.len)
}

fn main() -> Result<()> {
    let takes_turns = match std::env::args().nth(1).as_deref() {
        Some("ping-pong") => true,
        Some("one-way") => false,
        _ => bail!("usage: verbs_cost ping-pong|one-way"),
    };
    let config = Config::from_env()?;
    let (near, far) = (Endpoint::open(&config)?, Endpoint::open(&config)?);
    let (to_far, to_near) = (near.add_peer(&far.address()), far.add_peer(&near.address()));
    let over = near.transports_to(to_far)?.join(", ");
    far.transports_to(to_near)?;

    let mut sides = [(&near, to_far), (&far, to_near)];
    for number in 1..=MESSAGES {
        let ([(sender, to), (receiver, from)], mut ball) = (sides, [0]);
        // The compiler is not told the length, as it seldom is in a real program.
        counted_send(sender, to, black_box(&[number]))?;
        let len = counted_recv(receiver, from, black_box(&mut ball))?;
        ensure!((len, ball) == (8, [number]), "the ball was lost");
        if takes_turns {
            sides.reverse();
        }
    }
    println!("{MESSAGES} messages over {over}");
    Ok(())
}
