//! The `byway` command.

use std::ffi::OsString;
use std::process::ExitCode;

use pyo3::prelude::*;

/// Runs the command, and gives its exit status. `program` starts another copy of it.
#[pyfunction]
pub fn _command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let status = py.detach(|| byway_cli::main(Some(program), arguments));
    // An exit code can be compared, but not read.
    (0..=u8::MAX).find(|&number| ExitCode::from(number) == status).unwrap_or(1)
}
