//! Two ranks pass a counter back and forth.
//!
//! Usage: `byway run -n 2 -- ping_pong`

use std::time::Instant;

use anyhow::{Result, ensure};
use byway::{Job, Rank, Tag};

const BALL: Tag = Tag(1);
const ROUNDS: u64 = 10_000;

fn main() -> Result<()> {
    let job = Job::join()?;
    ensure!(job.size() == 2, "run this with `byway run -n 2 --`");
    let serves = job.rank() == Rank(0);
    let other = job.peer(Rank(serves.into()))?;

    job.barrier(job.world())?;
    let (start, mut ball) = (Instant::now(), [0_u64]);
    for _ in 0..ROUNDS {
        if serves {
            job.send((other, BALL), &ball)?;
            job.recv((other, BALL), &mut ball)?;
        } else {
            job.recv((other, BALL), &mut ball)?;
            job.send((other, BALL), &[ball[0] + 1])?;
        }
    }
    if serves {
        let (each, over) = (start.elapsed() / ROUNDS as u32, job.transports_to(other)?.join(", "));
        println!("the ball came back {} times over {over}, in {each:?} each", ball[0]);
    }
    Ok(job.close()?)
}
