//! What [`Config::log`](crate::Config::log) prints: diagnostics, and a summary of each endpoint.
//!
//! Like stderr and `tracing`'s subscriber, this belongs to the process: the first endpoint that
//! asks turns it on for all. Every line carries the process id, since ranks share a terminal.

use std::fmt;
use std::sync::Once;
use std::time::Instant;

use byway_process::Stderr;
use serde_json::{Value, json};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;
use tracing_subscriber::layer::SubscriberExt;

use crate::Counters;

/// How much is logged. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogLevel {
    /// Failures that no call can report.
    Error,
    /// Trouble that Byway works around.
    Warn,
    /// Notable changes.
    Info,
    /// Choices, and their reasons.
    Debug,
    /// Single transfers.
    Trace,
}

impl LogLevel {
    fn threshold(self) -> Level {
        match self {
            Self::Error => Level::ERROR,
            Self::Warn => Level::WARN,
            Self::Info => Level::INFO,
            Self::Debug => Level::DEBUG,
            Self::Trace => Level::TRACE,
        }
    }
}

static STARTED: Once = Once::new();

/// Turns logging on, if there is a level.
pub fn start(level: Option<LogLevel>) {
    let Some(level) = level else { return };
    STARTED.call_once(|| {
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(|| Stderr)
            // Any other crate in the program can turn on the feature that makes colour the default.
            .with_ansi(false)
            .with_timer(Stamp(Instant::now()));
        // A target is a prefix, so this one covers all of Byway's crates.
        let ours = Targets::new().with_target("byway", level.threshold());
        let subscriber = tracing_subscriber::registry().with(lines).with(ours);
        // This fails if the program has a subscriber, which then gets the diagnostics.
        let _ = tracing::subscriber::set_global_default(subscriber);
    });
}

/// Prints a closing endpoint's counters, if logging is on. They bypass the subscriber, which may
/// be the program's and filter them out.
pub fn summarise(counters: impl FnOnce() -> Counters) {
    if STARTED.is_completed() {
        Stderr::print(summary(&counters()));
    }
}

/// The counts go through their serialised form, so that a new one appears here unaided.
fn summary(counters: &Counters) -> String {
    let line = |name: &str, counts: Value| {
        let counts = nonzero(&counts);
        let counts = if counts.is_empty() { "unused".into() } else { counts.join(" ") };
        format!("{Process} summary of {name}: {counts}\n")
    };
    let rails = counters.rails.iter().map(|rail| line(&rail.name, json!(rail)));
    std::iter::once(line("protocols", json!(counters.protocols))).chain(rails).collect()
}

/// `name=count` for each count but those of zero, and `group.name=count` within a group.
fn nonzero(counts: &Value) -> Vec<String> {
    let fields = counts.as_object().into_iter().flatten();
    let words = fields.flat_map(|(name, value)| match value.as_u64() {
        Some(0) => Vec::new(),
        Some(count) => vec![format!("{name}={count}")],
        None => nonzero(value).iter().map(|word| format!("{name}.{word}")).collect(),
    });
    words.collect()
}

/// How every line starts.
struct Process;

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "byway[{}]", std::process::id())
    }
}

/// How a diagnostic starts: the process, and the time since logging began.
struct Stamp(Instant);

impl FormatTime for Stamp {
    fn format_time(&self, line: &mut Writer<'_>) -> fmt::Result {
        write!(line, "{Process} {:.6}s", self.0.elapsed().as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RailCounters;

    #[test]
    fn a_summary_has_the_counts_that_are_not_zero_by_protocol_and_by_rail() {
        let mut counters = Counters::default();
        (counters.protocols.eager, counters.protocols.inline) = (2, 5);
        counters.rails = vec![RailCounters::default(); 2];
        counters.rails[0].name = "verbs:rxe0".into();
        counters.rails[0].fragments = 7;
        counters.rails[0].transport = [("doorbells".into(), 3), ("stalls".into(), 0)].into();
        counters.rails[1].name = "tcp".into();
        let expected = format!(
            "{Process} summary of protocols: eager=2 inline=5\n\
             {Process} summary of verbs:rxe0: fragments=7 transport.doorbells=3\n\
             {Process} summary of tcp: unused\n"
        );
        assert_eq!(summary(&counters), expected);
    }
}
