//! The benchmark's results, and the ways of printing them.

use std::io::{Result, Write, stderr, stdout};

use serde::Serialize;

use super::workloads::{Unit, Workload};

/// The spread of single steps' times, in nanoseconds for each operation.
#[derive(Clone, Copy, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub p99_9: f64,
    /// The steps that were timed.
    pub samples: u64,
}

#[derive(Clone, Copy, Serialize)]
pub struct Row {
    pub workload: &'static str,
    pub bytes: usize,
    pub value: f64,
    pub unit: &'static str,
    #[serde(flatten)]
    pub percentiles: Option<Percentiles>,
}

impl Row {
    /// The result of operations that took `seconds` each.
    pub fn new(
        workload: &Workload,
        bytes: usize,
        seconds: f64,
        percentiles: Option<Percentiles>,
    ) -> Self {
        let (value, unit) = match workload.unit {
            Unit::Nanoseconds => (seconds * 1e9, "ns"),
            Unit::MessageRate => (1e-6 / seconds, "Mmsg/s"),
            Unit::Bandwidth => (bytes as f64 / seconds / 1e9, "GB/s"),
        };
        Self { workload: workload.name, bytes, value: four_digits(value), unit, percentiles }
    }
}

pub fn four_digits(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    Csv,
    Json,
}

/// A table or CSV is printed as it grows, and JSON at the end.
#[derive(Serialize)]
pub struct Report {
    #[serde(skip)]
    format: Format,
    transports: Vec<String>,
    pub rows: Vec<Row>,
}

impl Report {
    pub fn begin(format: Format, transports: Vec<String>) -> Result<Self> {
        let report = Self { format, transports, rows: Vec::new() };
        match format {
            Format::Table => writeln!(
                stdout(),
                "{}\n{:<20}{:>11}{:>11}{:>18}{:>11}{:>11}",
                report.title(),
                "workload",
                "bytes",
                "result",
                "median",
                "p99",
                "p99.9"
            )?,
            Format::Csv => writeln!(stderr(), "{}", report.title())?,
            Format::Json => {}
        }
        Ok(report)
    }

    pub fn title(&self) -> String {
        format!("2 ranks over {}", self.transports.join(", "))
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        let Row { workload, bytes, value, unit, percentiles } = *self.rows.push_mut(row);
        match (self.format, percentiles) {
            (Format::Table, None) => {
                writeln!(stdout(), "{workload:<20}{bytes:>11}{value:>11} {unit}")
            }
            (Format::Table, Some(Percentiles { p50, p99, p99_9, .. })) => writeln!(
                stdout(),
                "{workload:<20}{bytes:>11}{value:>11} {unit:<6}{p50:>11}{p99:>11}{p99_9:>11}"
            ),
            (Format::Csv, _) => writeln!(stdout(), "{workload},{bytes},{value},{unit}"),
            (Format::Json, _) => Ok(()),
        }
    }

    pub fn end(&self) -> Result<()> {
        match self.format {
            Format::Json => writeln!(stdout(), "{}", serde_json::to_string_pretty(self)?),
            Format::Table | Format::Csv => Ok(()),
        }
    }
}
