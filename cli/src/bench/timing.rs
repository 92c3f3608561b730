//! Timing a row. Rank 0's clock decides, and both ranks take the same steps.

use std::time::{Duration, Instant};

use byway::{Collective, Job, Op, Rank, Result};
use hdrhistogram::Histogram;

use super::report::{Percentiles, four_digits};
use super::workloads::{Bench, COMPUTING, Steps};

/// A row is the median of this many timed batches.
const BATCHES: u32 = 5;
/// The tries of `overlap`, at least.
const TRIES: u64 = 25;

pub struct Timing {
    /// Of one operation, in the median batch.
    pub seconds: f64,
    /// In a batch.
    steps: u64,
}

/// Times batches that together take about `budget`.
pub fn batches(
    job: &Job,
    bench: &mut Bench,
    Steps { step, per_step }: Steps,
    budget: Duration,
) -> Result<Timing> {
    let mut batch = |steps: u64| {
        job.barrier(job.world())?;
        let start = Instant::now();
        step(bench, steps)?;
        let mut elapsed = [start.elapsed().as_secs_f64()];
        job.broadcast(job.world(), Rank(0), &mut elapsed).map(|()| elapsed[0])
    };
    // To connect, register, and fault pages in.
    batch(2)?;
    let mut steps = 1;
    while batch(steps)? < (budget / BATCHES / 2).as_secs_f64() {
        steps *= 2;
    }
    let mut samples = (0..BATCHES).map(|_| batch(steps)).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    let seconds = samples[samples.len() / 2] / (steps * per_step as u64) as f64;
    Ok(Timing { seconds, steps })
}

/// The share of tries, of as many as `budget` has room for, in which both ranks found their allreduce complete.
pub fn overlap(job: &Job, bench: &mut Bench, budget: Duration) -> Result<f64> {
    let mut tries = [TRIES.max(budget.div_duration_f64(COMPUTING) as u64)];
    job.broadcast(job.world(), Rank(0), &mut tries)?;
    // To connect, register, and fault pages in.
    bench.overlaps()?;
    let (at_both, mut complete) = (Collective::<u8>::allreduce(Op::And), 0);
    for _ in 0..tries[0] {
        job.barrier(job.world())?;
        let mut is_complete = [u8::from(bench.overlaps()?)];
        job.collective(job.world(), &at_both, &mut is_complete)?;
        complete += u64::from(is_complete[0]);
    }
    Ok(complete as f64 / tries[0] as f64)
}

/// Times single steps, as many as two batches have. Each time includes one reading of the clock,
/// which is why the batches are timed apart.
pub fn single_steps(
    job: &Job,
    bench: &mut Bench,
    Steps { step, per_step }: Steps,
    timing: &Timing,
) -> Result<Percentiles> {
    let hour = Duration::from_secs(3600).as_nanos() as u64;
    let mut times = Histogram::<u64>::new_with_max(hour, 3).expect("these bounds are valid");
    let samples = 2 * timing.steps;
    job.barrier(job.world())?;
    if job.rank() == Rank(0) {
        let mut last = Instant::now();
        for _ in 0..samples {
            step(bench, 1)?;
            let start = std::mem::replace(&mut last, Instant::now());
            times.saturating_record((last - start).as_nanos() as u64);
        }
    } else {
        step(bench, samples)?;
    }
    let at = |quantile| four_digits(times.value_at_quantile(quantile) as f64 / per_step as f64);
    Ok(Percentiles { p50: at(0.5), p99: at(0.99), p99_9: at(0.999), samples })
}
