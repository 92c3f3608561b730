//! Moving data between a buffer and the runs of a view.

use std::ops::Range;

use super::storage::Storage;
use super::view::Runs;
use crate::buffer::{Buffer, zeroed};
use crate::datatype::Datatype;
use crate::error::Result;
use crate::external32;

/// A buffer that is not one block of the host's memory goes through a copy, of this much at a time.
const STAGE: usize = 4 << 20;
/// Copying this many bytes costs about what a system call does. Runs that start closer together are read in one call.
const NEAR: i64 = 4 << 10;
/// The most that is read for that.
const SIEVE: i64 = 256 << 10;

/// A write of this many runs is slow, if they are on average shorter than [`SHORT_RUN`].
const MANY_RUNS: usize = 1 << 16;
const SHORT_RUN: usize = 256;

/// Gives the number of bytes read. The first run that goes past the end of the file is the last.
fn read_runs(storage: &Storage, mut runs: Runs, to: &mut [u8]) -> Result<usize> {
    let (mut done, mut sieve) = (0, Vec::new());
    while let Some(first) = runs.next() {
        let (mut rest, mut last, mut count) = (runs, first.clone(), 0);
        let is_near = |last: &Range<i64>, next: &Range<i64>| {
            next.start >= last.end
                && next.start - last.start < NEAR
                && next.end - first.start <= SIEVE
        };
        while let Some(next) = rest.next().filter(|next| is_near(&last, next)) {
            (last, count) = (next, count + 1);
        }
        let wanted = (last.end - first.start) as usize;
        let got = if count == 0 {
            let got = storage.read(first.start, &mut to[done..][..wanted])?;
            done += got;
            got
        } else {
            sieve.resize(wanted, 0);
            let got = storage.read(first.start, &mut sieve)?;
            for run in std::iter::once(first.clone()).chain(runs.by_ref().take(count)) {
                let [start, end] =
                    [run.start, run.end].map(|it| got.min((it - first.start) as usize));
                to[done..][..end - start].copy_from_slice(&sieve[start..end]);
                done += end - start;
            }
            got
        };
        if got < wanted {
            break;
        }
    }
    Ok(done)
}

/// Other ranks may be writing the gaps, so each run takes a call.
fn write_runs(storage: &Storage, runs: Runs, mut from: &[u8]) -> Result {
    let len = from.len();
    for (count, run) in runs.enumerate() {
        if count == MANY_RUNS && len - from.len() < MANY_RUNS * SHORT_RUN {
            byway_process::warn_once("short file runs", || {
                "a file's view has many short runs, and writing each takes a system call. Gather the data, so that each rank writes longer ones".into()
            });
        }
        let (bytes, rest) = from.split_at((run.end - run.start) as usize);
        storage.write(run.start, bytes)?;
        from = rest;
    }
    Ok(())
}

/// Writes a buffer. If it comes with its datatype, it is written in external32.
pub fn write(
    storage: &Storage,
    mut runs: Runs,
    from: &Buffer,
    external: Option<&Datatype>,
) -> Result {
    if let Some(datatype) = external {
        return write_runs(storage, runs, &external32::encode(from, datatype)?);
    }
    if let Some(start) = from.convertor.address() {
        // SAFETY: the program has lent the block.
        return write_runs(storage, runs, unsafe { std::slice::from_raw_parts(start, from.len()) });
    }
    let (mut stage, mut rest) = (zeroed(from.len().min(STAGE))?, from.clone());
    while let len @ 1.. = rest.len().min(STAGE) {
        rest.read(&mut stage[..len])?;
        write_runs(storage, runs.split_off(len), &stage[..len])?;
        rest.convertor.skip(len);
    }
    Ok(())
}

/// The reverse of [`write`]. It gives the number of bytes read.
pub fn read(
    storage: &Storage,
    mut runs: Runs,
    to: &Buffer,
    external: Option<&Datatype>,
) -> Result<usize> {
    let mut rest = to.clone();
    if let Some(datatype) = external {
        let mut bytes = zeroed(to.len())?;
        // Only whole ones can be converted.
        let len = read_runs(storage, runs, &mut bytes)? / datatype.size * datatype.size;
        // SAFETY: the buffer keeps its description.
        rest.convertor = unsafe { rest.convertor.slice(0, len) };
        let fetch = |room: &mut [u8]| {
            room.copy_from_slice(&bytes[..len]);
            Ok(())
        };
        return external32::decode(&rest, datatype, fetch).map(|()| len);
    }
    if let Some(start) = to.convertor.address() {
        // SAFETY: the program has lent the block.
        return read_runs(storage, runs, unsafe {
            std::slice::from_raw_parts_mut(start, to.len())
        });
    }
    let mut stage = zeroed(to.len().min(STAGE))?;
    while let len @ 1.. = rest.len().min(STAGE) {
        let got = read_runs(storage, runs.split_off(len), &mut stage[..len])?;
        rest.write(&stage[..got])?;
        rest.convertor.skip(got);
        if got < len {
            break;
        }
    }
    Ok(to.len() - rest.len())
}
