//! `byway bench`: times the workloads between two ranks, through the public API.

mod buffers;
mod chart;
mod pages;
mod report;
mod timing;
mod workloads;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use byway::{Gpu, Job, Rank};
use clap::builder::PossibleValuesParser;
use indicatif::{ProgressBar, ProgressStyle};
use rustix::thread::sched_setaffinity;

use self::pages::Caches;
use self::report::{Format, Report, Row};
use self::workloads::{Bench, Unit, WORKLOADS, Work, Workload};
use crate::memory::{Memory, Paths};
use crate::output::{Usage, unless_closed};
use crate::quantity;
use crate::ranks::{Transports, as_rank};

/// It has fewer than 2³² pages of any size.
const MAX_CACHE: usize = 16 << 30;

#[derive(clap::Args)]
pub struct Options {
    /// What to measure
    #[arg(default_value = "all", ignore_case = true, value_parser = names())]
    workload: String,
    #[command(flatten)]
    transports: Transports,
    /// Where both ranks' buffers, windows and caches are
    #[arg(long, value_name = "KIND", default_value = "host", ignore_case = true)]
    memory: Memory,
    /// About how long to spend on each row
    #[arg(long, value_name = "MS", default_value = "250", value_parser = quantity::milliseconds)]
    ms: Duration,
    /// The sizes to measure in place of each workload's own, such as `8,4K` or, doubling, `8-1M`
    #[arg(long, value_name = "LIST", value_parser = quantity::sizes)]
    // Spelt out, so that clap takes the list as one value.
    sizes: Option<std::vec::Vec<usize>>,
    /// Leave out the rows of more bytes than this
    #[arg(long, value_name = "BYTES", value_parser = quantity::bytes)]
    max_bytes: Option<usize>,
    /// The size of each rank's cache, for `read-pages` and `write-pages`
    #[arg(long, value_name = "BYTES", default_value = "256M", value_parser = quantity::bytes)]
    cache: usize,
    /// Use buffers that Byway allocates, in place of the heap's
    #[arg(long)]
    registered: bool,
    /// Print rows of workload,bytes,value,unit
    #[arg(long)]
    csv: bool,
    /// Print one JSON object
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Also draw the results in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(WORKLOADS.iter().map(|workload| workload.name).chain(["all"]))
}

impl Options {
    fn format(&self) -> Format {
        match (self.csv, self.json) {
            (true, _) => Format::Csv,
            (_, true) => Format::Json,
            _ => Format::Table,
        }
    }

    /// The rows to measure. Under `all`, a workload leaves out the sizes that it cannot take. Those of pages
    /// are no part of it, as they need so much memory, and nor are `overlap` and atomics on a GPU.
    fn plan(&self) -> Result<Vec<(&'static Workload, usize)>, Usage> {
        let is_named = |name: &str| self.workload.eq_ignore_ascii_case(name);
        let (mut plan, is_on_gpu) = (Vec::new(), self.memory == Memory::Gpu);
        if is_on_gpu && self.registered {
            return Err(Usage("--registered is for host memory, not --memory gpu".into()));
        }
        let is_paged = |it: &Workload| matches!(it.work, Work::Pages { .. });
        let is_in_all = |it: &Workload| is_named("all") && matches!(it.work, Work::Steps(_));
        for workload in WORKLOADS.iter().filter(|it| is_named(it.name) || is_in_all(it)) {
            if is_paged(workload) && (self.registered || self.cache > MAX_CACHE) {
                return Err(Usage(format!(
                    "{} takes a --cache of up to 16 GiB, and no --registered",
                    workload.name
                )));
            }
            if is_on_gpu && workload.is_atomic {
                if is_named("all") {
                    continue;
                }
                return Err(Usage(format!(
                    "{} needs atomics, and GPU memory has none",
                    workload.name
                )));
            }
            let sizes = self.sizes.as_deref().unwrap_or(workload.sizes).iter();
            for &bytes in sizes.filter(|&&bytes| self.max_bytes.is_none_or(|most| bytes <= most)) {
                match workload.check(bytes, self.cache) {
                    Ok(()) => plan.push((workload, bytes)),
                    Err(_) if is_named("all") => {}
                    Err(rule) => {
                        return Err(Usage(format!("{} takes {rule}, not {bytes}", workload.name)));
                    }
                }
            }
        }
        if plan.is_empty() {
            return Err(Usage(
                "no row is left; sizes are multiples of 8 bytes, up to --max-bytes".into(),
            ));
        }
        Ok(plan)
    }
}

pub fn main(options: Options) -> Result<ExitCode> {
    let plan = options.plan()?;
    let config = options.transports.config()?;
    options.memory.require()?;
    as_rank(&config, 2, |job| {
        if job.size() != 2 {
            return Err(Usage(format!("bench needs exactly 2 ranks, not {}", job.size())).into());
        }
        let gpu = options.memory.choose(&job, job.world())?;
        pin(job.rank())?;
        measure(&job, gpu, &options, &plan)?;
        job.close()?;
        Ok(ExitCode::SUCCESS)
    })
}

/// Gives each rank's thread a CPU of its own, as `mpirun` does.
fn pin(rank: Rank) -> std::io::Result<()> {
    let cpus = crate::cpus::allowed()?;
    let own = crate::cpus::set_of(&[cpus[rank.0 as usize % cpus.len()]]);
    Ok(sched_setaffinity(None, &own)?)
}

fn measure(
    job: &Job,
    gpu: Option<Gpu>,
    options: &Options,
    plan: &[(&'static Workload, usize)],
) -> Result<()> {
    let mut bench = Bench::new(job, plan, gpu, options.registered)?;
    let (transports, mut caches) = (job.transports_to(bench.peer())?, None);
    let is_first = job.rank() == Rank(0);
    let begin = || unless_closed(Output::begin(options, transports, plan.len()));
    let mut output = is_first.then(begin).transpose()?.flatten();
    for &(workload, bytes) in plan {
        let mut has_reader = [u8::from(output.is_some())];
        job.broadcast(job.world(), Rank(0), &mut has_reader)?;
        if has_reader == [0] {
            break;
        }
        if let Some(output) = &output {
            output.progress.set_message(format!("{} at {bytes} bytes", workload.name));
        }
        let before = gpu.map(|_| job.counters().protocols);
        let (measured, percentiles) = match workload.work {
            Work::Steps(steps) => {
                bench.prepare(workload, bytes)?;
                let timing = timing::batches(job, &mut bench, steps, options.ms)?;
                let is_shown = matches!(workload.unit, Unit::Nanoseconds)
                    && (!options.csv || options.svg.is_some());
                let spread =
                    is_shown.then(|| timing::single_steps(job, &mut bench, steps, &timing));
                let spread = spread.transpose()?;
                bench.verify(workload)?;
                (timing.seconds, spread)
            }
            Work::Overlap => {
                bench.prepare(workload, bytes)?;
                let share = timing::overlap(job, &mut bench, options.ms)?;
                bench.verify(workload)?;
                (share, None)
            }
            Work::Pages { is_read } => {
                let caches = match &caches {
                    Some(caches) => caches,
                    None => caches.insert(Caches::new(job, bench.peer(), gpu, options.cache)?),
                };
                (caches.measure(job, (is_read, bytes), options.ms)?, None)
            }
        };
        let paths = before.map(|before| Paths::since(job, before)).transpose()?;
        let row = Row::new(workload, bytes, measured, percentiles, paths);
        output = output.map(|output| unless_closed(output.add(row))).transpose()?.flatten();
    }
    // A window must outlive the last operation on it.
    job.barrier(job.world())?;
    unless_closed(output.map_or(Ok(()), Output::end)).map(drop)
}

/// What rank 0 shows. The progress bar is drawn only between rows, and only on a terminal.
struct Output {
    report: Report,
    progress: ProgressBar,
    svg: Option<File>,
}

impl Output {
    fn begin(options: &Options, transports: Vec<String>, rows: usize) -> Result<Self> {
        // Opened now, so that a bad path does not cost a run, and emptied only at the end.
        let open = |path: &PathBuf| {
            let file = File::options().write(true).create(true).truncate(false).open(path);
            file.with_context(|| format!("cannot write {}", path.display()))
        };
        let svg = options.svg.as_ref().map(open).transpose()?;
        let report = Report::begin(options.format(), options.memory, transports)?;
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {msg}")?;
        Ok(Self { report, progress: ProgressBar::new(rows as u64).with_style(style), svg })
    }

    fn add(mut self, row: Row) -> Result<Self> {
        self.progress.inc(1);
        self.progress.suspend(|| self.report.add(row))?;
        Ok(self)
    }

    fn end(self) -> Result<()> {
        self.progress.finish_and_clear();
        self.report.end()?;
        let Some(mut file) = self.svg else { return Ok(()) };
        let svg = chart::draw(&self.report)?;
        if file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        file.write_all(svg.as_bytes()).context("cannot write the SVG")
    }
}
