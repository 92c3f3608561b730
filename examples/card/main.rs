//! Byway's targets on a modelled 400 Gb/s card. `compare/card` runs this, and `docs/performance.md`
//! has the model.

mod bare;
mod cluster;
mod collectives;
mod hosts;
mod pages;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;

use self::hosts::{Buffers, Hosts, LINK, Policy};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Prints a row, and says whether it met its target.
fn row(title: &str, figure: String, target: String, is_met: bool) -> bool {
    println!("{title:<48}{figure:>14}   {target}{}", if is_met { "" } else { "  MISSED" });
    is_met
}

fn at_least(title: &str, rate: f64, least: f64, why: &str) -> bool {
    row(title, format!("{rate:.1} GB/s"), format!("at least {least:.1}: {why}"), rate >= least)
}

fn at_most(title: &str, time: f64, most: f64, why: &str) -> bool {
    let (figure, most_us) = (format!("{:.3} µs", time / 1e3), most / 1e3);
    row(title, figure, format!("at most {most_us:.3}: {why}"), time <= most)
}

/// Streams and lone messages from buffers that are used once, beside each fixed way to move them.
fn fresh_buffers() -> Result<bool> {
    let measure = |policy| -> Result<_> {
        // The allocator may give one run the addresses of the last, so each has hosts of its own.
        let hosts = || Hosts::new(1, policy);
        Ok((hosts()?.stream(MIB, Buffers::Fresh)?, hosts()?.lone(MIB, Buffers::Fresh)?))
    };
    let [ours, copying, registering] =
        [measure(Policy::Default)?, measure(Policy::Copy)?, measure(Policy::Register)?];
    // Two runs of one protocol differ by a little, as polls fall between events.
    let slack = 1.001;
    let stream = at_least(
        "A stream of 1 MiB buffers that are never reused",
        ours.0,
        copying.0.max(registering.0) / slack,
        &format!("copying has {:.1}, registering {:.1}", copying.0, registering.0),
    );
    let lone = at_most(
        "One such message",
        ours.1,
        copying.1.min(registering.1) * slack,
        &format!("copying takes {:.1}, registering {:.1}", copying.1 / 1e3, registering.1 / 1e3),
    );
    Ok(stream && lone)
}

fn scattered_pages(hosts: &Hosts, cards: &str) -> Result<bool> {
    let mut are_met = true;
    for (verb, is_read) in [("Reading", true), ("Writing", false)] {
        let (title, rate) =
            (format!("{verb} 16 KiB pages, {cards}"), pages::rate(hosts, 16 * KIB, is_read)?);
        are_met &= at_least(&title, rate, 0.85 * LINK * hosts.lanes as f64, "85% of the limit");
    }
    Ok(are_met)
}

fn isolated_rails() -> Result<bool> {
    let start = Instant::now();
    let (paired, time) = (Hosts::new(8, Policy::Default)?.lanes, start.elapsed().as_secs_f64());
    Ok(row(
        "Two hosts of eight cards on isolated rails",
        format!("{paired} in {time:.3} s"),
        "all 8 paired, within 1 s of real time".into(),
        paired == 8 && time <= 1.0,
    ))
}

fn main() -> Result<ExitCode> {
    println!("{:<48}{:>14}   Target", "Modelled 400 Gb/s card; not hardware", "Modelled");
    let (one, four) = (Hosts::new(1, Policy::Default)?, Hosts::new(4, Policy::Default)?);
    let single = one.stream(MIB, Buffers::Reused)?;
    let rows = [
        at_least("A stream of 1 MiB messages, one card", single, 0.9 * LINK, "90% of the link"),
        at_least(
            "The same, four cards",
            four.stream(MIB, Buffers::Reused)?,
            3.5 * single,
            "3.5 times one card",
        ),
        at_least(
            "A stream of 64 KiB messages",
            one.stream(64 * KIB, Buffers::Reused)?,
            0.75 * LINK,
            "75% of the link",
        ),
        at_most(
            "One 1 MiB message",
            one.lone(MIB, Buffers::Reused)?,
            1.25 * MIB as f64 / LINK,
            "25% over its time on the wire",
        ),
        fresh_buffers()?,
        scattered_pages(&one, "one card")?,
        scattered_pages(&four, "four cards")?,
        at_most(
            "Latency, 8 B",
            one.lone(8, Buffers::Reused)?,
            bare::latency()? + 150.0,
            "150 ns over a bare inline send",
        ),
        isolated_rails()?,
        collectives::rows()?,
    ];
    Ok(if rows.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
