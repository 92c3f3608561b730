//! `byway check --report`: the check, and one file that says all that a bug report needs.
//!
//! Rank 0 gathers each rank's part by its [`Orders`], which do not depend on the rails under test.
//! It writes the file before each step that could crash or hang, and again at the end. A process
//! that cannot join its job writes what it knows itself.

mod document;
mod host;
mod view;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use byway::{Address, Config, Endpoint, Group, Job, Rank, Tag};
use serde::{Deserialize, Serialize};

use self::document::{Document, Part};
use self::view::View;
use super::orders::{Orders, absence};
use super::report::{self, Report};
use super::{Options, Plan, conclude, supervise};
use crate::output::{Usage, complain};

/// The tag of an empty message which says that the check has failed.
const ALARM: Tag = Tag(1);
const UNFINISHED: &str = "FAILED: the check was cut short, as by a crash or a signal";

/// What a rank tells rank 0 before the check.
#[derive(Serialize, Deserialize)]
struct Opening {
    part: Part,
    /// Nothing if its endpoint did not open.
    address: Option<Vec<u8>>,
}

/// Every rank's address, or why the check cannot begin.
type Roll = Result<Vec<Vec<u8>>, String>;

pub fn main(config: &Config, options: &Options, plan: Plan, path: &Path) -> Result<ExitCode> {
    let write_alone = |result: &str| {
        Document::create(path)?.write(result, &[])?;
        let part =
            Part { title: host::title(None), host: host::describe(config), ..Part::default() };
        Document::create(path)?.write(result, &[part])
    };
    if !Job::is_launched() {
        write_alone("FAILED: no rank has reported")?;
    }
    let mut has_joined = false;
    let outcome = Orders::as_rank(config, options.ranks as u32, options.timeout, |orders| {
        has_joined = true;
        match orders.job.rank() {
            Rank(0) => lead(&orders, config, plan, (path, options.json)),
            _ => follow(&orders, config, plan),
        }
    });
    if let (Err(error), false) = (&outcome, has_joined) {
        let written = write_alone(&format!("FAILED: the job did not start: {error:#}"));
        written.unwrap_or_else(|error| complain(format_args!("{error:#}")));
    }
    outcome
}

/// Rank 0's part.
fn lead(
    orders: &Orders,
    config: &Config,
    plan: Plan,
    (path, as_json): (&Path, bool),
) -> Result<ExitCode> {
    let others = || 1..orders.job.size();
    // A rank that cannot be told is missed when it is next listened for.
    let begun = Document::create(path).and_then(|it| it.write(UNFINISHED, &[]).map(|()| it));
    let refusal = begun.as_ref().err().map(|error| format!("at rank 0, {error:#}"));
    others().for_each(|rank| _ = orders.tell(rank, &refusal));
    let document = begun?;

    let (own, endpoint) = open(orders, config);
    let opening_of = |rank| {
        orders.hear(rank, plan.timeout).unwrap_or_else(|error| {
            let (title, error) = (format!("Rank {rank}"), Some(absence(rank, &error)));
            Opening { part: Part { title, error, ..Part::default() }, address: None }
        })
    };
    let openings = [own].into_iter().chain(others().map(opening_of));
    let (mut parts, addresses): (Vec<_>, Vec<_>) = openings.map(|it| (it.part, it.address)).unzip();
    document.write(UNFINISHED, &parts)?;
    let cause = |rank: usize| parts[rank].error.as_deref().unwrap_or_default();
    let listed = addresses.into_iter().enumerate().map(|(rank, address)| {
        address.ok_or_else(|| format!("rank {rank} did not start: {}", cause(rank)))
    });
    let roll: Roll = listed.collect();
    others().for_each(|rank| _ = orders.tell(rank, &roll));

    let has_begun = roll.is_ok();
    let outcome = check(orders, endpoint, roll, plan, &mut parts[0]);
    let result = report::text(&outcome);
    document.write(&result, &parts)?;
    for rank in others().filter(|_| has_begun) {
        let part = &mut parts[rank as usize];
        match orders.hear(rank, orders.patience) {
            Ok(findings) => (part.findings, part.error) = findings,
            Err(error) => part.error = Some(absence(rank, &error)),
        }
    }
    document.write(&result, &parts)?;
    others().for_each(|rank| _ = orders.tell(rank, &()));
    complain(format_args!("wrote {}", path.display()));
    conclude(Rank(0), outcome, as_json)
}

/// The part of every other rank.
fn follow(orders: &Orders, config: &Config, plan: Plan) -> Result<ExitCode> {
    const SILENT: &str = "rank 0 gives no orders";
    if let Some(refusal) = orders.hear(0, Duration::MAX).context(SILENT)? {
        return Err(Usage(refusal).into());
    }
    let (opening, endpoint) = open(orders, config);
    orders.tell(0, &opening).context(SILENT)?;
    let roll: Roll = orders.hear(0, Duration::MAX).context(SILENT)?;
    let (has_begun, mut part) = (roll.is_ok(), opening.part);
    let outcome = check(orders, endpoint, roll, plan, &mut part);
    // A launcher may end the whole job when one rank fails, so this one stays until the file is whole.
    let told = if has_begun { orders.tell(0, &(part.findings, part.error)) } else { Ok(()) };
    let _gone = told.and_then(|()| orders.hear::<()>(0, Duration::MAX));
    conclude(orders.job.rank(), outcome, false)
}

/// Describes this rank's host, and opens the endpoint that is to be checked.
fn open(orders: &Orders, config: &Config) -> (Opening, Option<Endpoint>) {
    let (title, host) = (host::title(Some(orders.job.rank())), host::describe(config));
    let opened = Endpoint::open(&orders.beside(config));
    let error = opened.as_ref().err().map(ToString::to_string);
    let endpoint = opened.ok();
    let findings = endpoint.as_ref().map(|it| View::of(it, &[]).to_string()).unwrap_or_default();
    let address = endpoint.as_ref().map(|it| it.address().to_bytes().into());
    (Opening { part: Part { title, host, findings, error }, address }, endpoint)
}

/// Runs the check if every rank can, and notes in `part` how it went here. It ends at every rank
/// soon after it has failed at one.
fn check(
    orders: &Orders,
    endpoint: Option<Endpoint>,
    roll: Roll,
    plan: Plan,
    part: &mut Part,
) -> Result<Report> {
    let (job, roll) = (&orders.job, roll.map_err(|cause| anyhow!(cause))?);
    let endpoint = endpoint.context("this rank did not start")?;
    let add = |bytes: &Vec<u8>| Address::from_bytes(bytes).map(|it| endpoint.add_peer(&it));
    let members = roll.iter().map(add).collect::<Result<Vec<_>, _>>()?;
    let mut view = View::of(&endpoint, &members);
    let outcome = supervise(endpoint, Group::new(0, members, job.rank())?, plan, || {
        view.update();
        ensure!(job.try_probe(ALARM)?.is_none(), "another rank has failed");
        Ok(())
    });
    if outcome.is_err() {
        let listeners = if job.rank() == Rank(0) { 1..job.size() } else { 0..1 };
        for peer in listeners.filter_map(|rank| job.peer(Rank(rank)).ok()) {
            let _gone = job.within(orders.patience).send((peer, ALARM), "");
        }
    }
    part.findings = view.to_string();
    part.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
    outcome
}
