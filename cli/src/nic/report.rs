//! What `pktgen` and `forward` print at the end, for people or as JSON.

use std::fmt::{self, Display};
use std::io::{Write, stdout};
use std::time::Duration;

use byway_driver::Counters;
use serde::Serialize;

/// The figures that both commands give.
#[derive(Serialize)]
pub struct Traffic {
    port: String,
    seconds: f64,
    packets_per_second: f64,
    bursts: u64,
    doorbells_per_burst: f64,
    pub counters: Counters,
}

impl Traffic {
    pub fn new(port: &str, counters: Counters, bursts: u64, packets: u64, time: Duration) -> Self {
        Self {
            port: port.into(),
            seconds: time.as_secs_f64(),
            packets_per_second: ratio(packets, time.as_secs_f64()),
            bursts,
            doorbells_per_burst: ratio(counters.transmit_doorbells, bursts as f64),
            counters,
        }
    }
}

/// What became of the frames. Each command counts in its own way.
pub trait Tally: Serialize + Display {
    /// The frames that were lost, and out of how many.
    fn loss(&self, counters: &Counters) -> (u64, u64);
}

#[derive(Serialize)]
struct Report<'a, T> {
    #[serde(flatten)]
    tally: &'a T,
    lost: u64,
    loss_percent: f64,
    #[serde(flatten)]
    traffic: &'a Traffic,
}

pub fn print(tally: &impl Tally, traffic: &Traffic, as_json: bool) -> anyhow::Result<()> {
    let (lost, total) = tally.loss(&traffic.counters);
    let report = Report { tally, lost, loss_percent: 100.0 * ratio(lost, total as f64), traffic };
    let text = if as_json { serde_json::to_string(&report)? } else { report.to_string() };
    Ok(writeln!(stdout(), "{text}")?)
}

impl<T: Display> Display for Report<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Traffic { port, seconds, packets_per_second, bursts, doorbells_per_burst, .. } =
            self.traffic;
        writeln!(f, "port       {port}")?;
        writeln!(f, "frames     {}", self.tally)?;
        writeln!(f, "rate       {packets_per_second:.0} packets/s over {seconds:.2} s")?;
        writeln!(f, "loss       {} ({:.3}%)", self.lost, self.loss_percent)?;
        write!(f, "doorbells  {doorbells_per_burst:.2} per burst, in {bursts} bursts")
    }
}

/// Zero where there is nothing to divide by, since JSON has no NaN.
fn ratio(count: u64, per: f64) -> f64 {
    if per > 0.0 { count as f64 / per } else { 0.0 }
}
