//! The results of `--pairs`, and which of them stand out.

use std::collections::BTreeMap;
use std::io::{Write, stdout};

use serde::Serialize;

use super::trial::Speed;

/// An outlier is this many times worse than the median of its like.
const FACTOR: f64 = 2.0;

#[derive(Serialize)]
pub struct Row {
    ranks: [u32; 2],
    rails: [String; 2],
    same_host: bool,
    #[serde(flatten)]
    speed: Option<Speed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    outlier: bool,
}

impl Row {
    pub fn new(
        ranks: [u32; 2],
        rails: [&str; 2],
        same_host: bool,
        outcome: Result<Speed, String>,
    ) -> Self {
        let (rails, speed) = (rails.map(String::from), outcome.as_ref().ok().copied());
        Self { ranks, rails, same_host, speed, error: outcome.err(), outlier: false }
    }
}

#[derive(Serialize)]
pub struct Table {
    pub passed: bool,
    pairs: Vec<Row>,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

impl Table {
    /// Rows are alike if they have the same rails, and all or none stay on one host.
    pub fn new(mut pairs: Vec<Row>) -> Self {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for row in &mut pairs {
            if let Some(speed) = row.speed {
                alike
                    .entry((&row.rails, row.same_host))
                    .or_default()
                    .push((speed, &mut row.outlier));
            }
        }
        for rows in alike.into_values() {
            let latency = median(rows.iter().map(|(speed, _)| speed.latency_ns));
            let bandwidth = median(rows.iter().map(|(speed, _)| speed.bandwidth_gb_per_s));
            for (speed, outlier) in rows {
                *outlier = speed.latency_ns > latency * FACTOR
                    || speed.bandwidth_gb_per_s < bandwidth / FACTOR;
            }
        }
        Self { passed: pairs.iter().all(|row| row.error.is_none()), pairs }
    }

    pub fn print(&self, as_json: bool) -> std::io::Result<()> {
        let mut out = stdout();
        if as_json {
            return writeln!(out, "{:#}", serde_json::json!(self));
        }
        writeln!(out, "{:<12}{:<28}{:>12}{:>14}", "ranks", "rail", "latency", "bandwidth")?;
        for Row { ranks: [low, high], rails: [ours, theirs], speed, error, outlier, .. } in
            &self.pairs
        {
            let rail = if ours == theirs { ours.clone() } else { format!("{ours} to {theirs}") };
            write!(out, "{:<12}{rail:<28}", format!("{low} and {high}"))?;
            if let Some(Speed { latency_ns, bandwidth_gb_per_s }) = speed {
                let note = if *outlier { "  outlier" } else { "" };
                writeln!(out, "{:>9.2} µs{bandwidth_gb_per_s:>9.3} GB/s{note}", latency_ns / 1e3)?;
            }
            error.iter().try_for_each(|error| writeln!(out, " FAILED: {error}"))?;
        }
        let failed = self.pairs.iter().filter(|row| row.error.is_some()).count();
        let outliers = self.pairs.iter().filter(|row| row.outlier).count();
        let (verdict, timed) =
            (if self.passed { "passed" } else { "FAILED" }, self.pairs.len() - failed);
        writeln!(out, "{verdict}: {timed} timed, {outliers} of them outliers, and {failed} failed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_is_twice_as_bad_as_the_median_of_the_rows_like_it() {
        let cases = [
            ("tcp", false, 10.0, 1000.0, false),
            ("tcp", false, 9.0, 1100.0, false),
            ("tcp", false, 19.0, 510.0, false),
            ("tcp", false, 21.0, 1000.0, true),
            ("tcp", false, 10.0, 490.0, true),
            ("tcp", true, 50.0, 100.0, false),
            ("tcp:slow", false, 50.0, 100.0, false),
        ];
        let rows = cases.map(|(rail, same_host, latency_ns, bandwidth_gb_per_s, _)| {
            Row::new([0, 1], [rail; 2], same_host, Ok(Speed { latency_ns, bandwidth_gb_per_s }))
        });
        let table = Table::new(rows.into());
        assert!(table.passed);
        assert!(table.pairs.iter().map(|row| row.outlier).eq(cases.map(|case| case.4)));
    }
}
