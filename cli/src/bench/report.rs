//! The benchmark's results, and the ways of printing them.

use std::io::{Result, Write, stderr, stdout};

use serde::Serialize;

use super::workloads::{Unit, Workload};
use crate::memory::{Memory, Paths};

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
    /// Only GPU memory has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<Paths>,
}

impl Row {
    /// What is `measured` is the seconds of one operation, or a share of 0 to 1.
    pub fn new(
        workload: &Workload,
        bytes: usize,
        measured: f64,
        percentiles: Option<Percentiles>,
        paths: Option<Paths>,
    ) -> Self {
        let (value, unit) = match workload.unit {
            Unit::Nanoseconds => (measured * 1e9, "ns"),
            Unit::MessageRate => (1e-6 / measured, "Mmsg/s"),
            Unit::Bandwidth => (bytes as f64 / measured / 1e9, "GB/s"),
            Unit::Share => (measured * 100.0, "%"),
        };
        Self { workload: workload.name, bytes, value: four_digits(value), unit, percentiles, paths }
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
    memory: Memory,
    transports: Vec<String>,
    pub rows: Vec<Row>,
}

impl Report {
    pub fn begin(format: Format, memory: Memory, transports: Vec<String>) -> Result<Self> {
        let report = Self { format, memory, transports, rows: Vec::new() };
        match format {
            Format::Table => writeln!(
                stdout(),
                "{}\n{:<20}{:>11}{:>11}{:>18}{:>11}{:>11}{}",
                report.title(),
                "workload",
                "bytes",
                "result",
                "median",
                "p99",
                "p99.9",
                if memory == Memory::Gpu { "  path" } else { "" }
            )?,
            Format::Csv => writeln!(stderr(), "{}", report.title())?,
            Format::Json => {}
        }
        Ok(report)
    }

    pub fn title(&self) -> String {
        let memory = if self.memory == Memory::Gpu { ", in GPU memory" } else { "" };
        format!("2 ranks over {}{memory}", self.transports.join(", "))
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        let Row { workload, bytes, value, unit, percentiles, paths } = *self.rows.push_mut(row);
        match self.format {
            Format::Table => {
                let spread = percentiles.map(|Percentiles { p50, p99, p99_9, .. }| {
                    format!("{p50:>11}{p99:>11}{p99_9:>11}")
                });
                let (spread, paths) = (spread.unwrap_or_default(), paths.map(|it| it.to_string()));
                let line = format!(
                    "{workload:<20}{bytes:>11}{value:>11} {unit:<6}{spread:33}  {}",
                    paths.unwrap_or_default()
                );
                writeln!(stdout(), "{}", line.trim_end())
            }
            Format::Csv => writeln!(stdout(), "{workload},{bytes},{value},{unit}"),
            Format::Json => Ok(()),
        }
    }

    pub fn end(&self) -> Result<()> {
        match self.format {
            Format::Json => writeln!(stdout(), "{}", serde_json::to_string_pretty(self)?),
            Format::Table | Format::Csv => Ok(()),
        }
    }
}
