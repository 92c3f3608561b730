//! What every subcommand prints with: results on stdout, and complaints on stderr.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

/// A request that cannot be met as it stands, which gives exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Writes a line to stderr in one piece, since many ranks may do so at once.
pub fn complain(message: std::fmt::Arguments) {
    byway_process::Stderr::print(format!("byway: {message}\n"));
}

/// Nothing, if stdout has been closed: a reader that leaves early, as `head` does, has seen enough.
pub fn unless_closed<T>(outcome: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    match outcome {
        Err(error) if is_broken_pipe(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::BrokenPipe)
}

/// Ends a command whose whole work is to print something.
pub fn print(output: &[u8]) -> anyhow::Result<ExitCode> {
    unless_closed(std::io::stdout().write_all(output).map_err(Into::into))?;
    Ok(ExitCode::SUCCESS)
}
