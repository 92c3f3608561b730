//! Two ranks pass a counter back and forth.
//!
//! Usage: `byway run -n 2 -- ping_pong [ROUNDS]`

use std::num::NonZeroU32;
use std::time::Instant;

use anyhow::{Result, ensure};
use byway::{Job, Rank, Tag};

const BALL: Tag = Tag(1);

fn main() -> Result<()> {
    let rounds = std::env::args()
        .nth(1)
        .map_or(Ok(10_000), |text| text.parse::<NonZeroU32>().map(u32::from))?;
    let job = Job::join()?;
    ensure!(job.size() == 2, "run this with `byway run -n 2 --`");
    let serves = job.rank() == Rank(0);
    let other = job.peer(Rank(serves.into()))?;

    job.barrier(job.world())?;
    let (start, mut ball) = (Instant::now(), [0_u64]);
    for _ in 0..rounds {
        if serves {
            job.send((other, BALL), &ball)?;
            job.recv((other, BALL), &mut ball)?;
        } else {
            job.recv((other, BALL), &mut ball)?;
            job.send((other, BALL), &[ball[0] + 1])?;
        }
    }
    if serves {
        let (each, over) = (start.elapsed() / rounds, job.transports_to(other)?.join(", "));
        println!("the ball came back {} times over {over}, in {each:?} each", ball[0]);
    }
    Ok(job.close()?)
}
