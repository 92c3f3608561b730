//! The results as an SVG: a panel for each workload, with its result against its size.

use anyhow::Result;
use plotters::prelude::*;

use super::report::{Report, Row};

const PANEL: (u32, u32) = (420, 300);
const COLUMNS: usize = 3;
const TITLE_HEIGHT: u32 = 40;
/// Where a share of zero is drawn, for which a logarithmic axis has no place.
const ZERO: f64 = 0.1;

pub fn draw(report: &Report) -> Result<String> {
    let workloads = Vec::from_iter(report.rows.chunk_by(|a, b| a.workload == b.workload));
    let (columns, rows) = (workloads.len().min(COLUMNS), workloads.len().div_ceil(COLUMNS));
    let size = (PANEL.0 * columns as u32, PANEL.1 * rows as u32 + TITLE_HEIGHT);
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let panels =
            page.titled(&report.title(), ("sans-serif", 20))?.split_evenly((rows, columns));
        panels.iter().zip(workloads).try_for_each(|(panel, rows)| plot(panel, rows))?;
        page.present()?;
    }
    Ok(svg)
}

/// Both axes are logarithmic.
fn plot(panel: &DrawingArea<SVGBackend, plotters::coord::Shift>, rows: &[Row]) -> Result<()> {
    let place = |row: &Row| (row.bytes as f64).log2();
    let height = |row: &Row| if row.value > 0.0 { row.value } else { ZERO };
    let results = Vec::from_iter(rows.iter().map(|row| (place(row), height(row))));
    let tails =
        Vec::from_iter(rows.iter().filter_map(|row| Some((place(row), row.percentiles?.p99))));
    let values = || results.iter().chain(&tails).map(|&(_, value)| value);
    // Whole decades, since only those are sure to be labelled.
    let (low, high) = (values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max));
    let range = 10_f64.powf(low.log10().floor())..10_f64.powf(high.log10().floor() + 1.0);
    let (least, most) = (results[0].0.floor(), results[results.len() - 1].0.ceil());

    let mut chart = ChartBuilder::on(panel)
        .caption(rows[0].workload, ("sans-serif", 16))
        .margin(12)
        .margin_right(28)
        .x_label_area_size(36)
        .y_label_area_size(64)
        .build_cartesian_2d(least - 1.0..most + 1.0, range.log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_labels(6)
        .y_labels(6)
        .x_label_formatter(&size_label)
        .y_label_formatter(&|value| super::report::four_digits(*value).to_string())
        .x_desc("size")
        .y_desc(rows[0].unit)
        .draw()?;
    for (name, points, colour) in [("result", &results, BLUE), ("p99", &tails, RED)] {
        if !points.is_empty() {
            let line = LineSeries::new(points.iter().copied(), colour.filled()).point_size(3);
            let key = move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour);
            chart.draw_series(line)?.label(name).legend(key);
        }
    }
    if !tails.is_empty() {
        chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).draw()?;
    }
    Ok(())
}

/// Names the size whose logarithm this is, if it is a power of two.
fn size_label(exponent: &f64) -> String {
    let whole = *exponent as usize;
    match ["B", "KiB", "MiB", "GiB"].get(whole / 10) {
        Some(unit) if exponent.fract() == 0.0 => format!("{} {unit}", 1 << (whole % 10)),
        _ => String::new(),
    }
}
