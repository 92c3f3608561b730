//! What cannot be done in a GPU's memory must be refused by name, and change nothing.

use std::fmt::Debug;

use anyhow::{Result, bail};
use byway::{BufferMut, Error, Op};

use super::{allocated, link, settle};
use crate::check::round::Round;

fn refused<T: Debug>(what: &str, outcome: byway::Result<T>) -> Result<()> {
    match outcome {
        Err(Error::Misuse(reason)) if reason.contains("GPU") => Ok(()),
        Err(error) if error.gone_peer().is_some() => Err(error.into()),
        other => bail!("{what} gave {other:?}, and no refusal that names GPU memory"),
    }
}

pub fn refusals(round: &mut Round) -> Result<()> {
    let (endpoint, ends, model) = (round.endpoint, round.ends, round.outgoing(0, 64));
    let mut window = allocated(round, ends.far, &model)?;
    if ends.far.is_some() {
        refused("a slice of a window", window.slice::<u8>(..))?;
        refused("the owner's atomic", window.fetch_op(0, Op::Sum, 1_u64))?;
        refused("a wait for a signal", endpoint.wait_signal(&window, 0, |_| true))?;
    }
    let (remote, word) = (link(round, &window)?, &[1_u64]);
    if ends.far.is_some() {
        refused("a fetch-and-add", endpoint.fetch_op(&remote, 0, Op::Sum, 1_u64))?;
        refused("a compare-and-swap", endpoint.compare_swap(&remote, 0, 0, 1_u64))?;
        refused("an accumulate", endpoint.accumulate(&remote, 0, Op::Sum, word))?;
        refused("a signal", endpoint.put_signal(&remote, 8, word, (0, Op::Sum, 1)))?;
    }
    let mut old = round.near(vec![0; 8])?;
    let fetched = endpoint.get_accumulate(&remote, 0, Op::Sum, word, old.target());
    refused("an accumulate that fetches", fetched)?;
    settle(round, &window, remote, &model)
}
