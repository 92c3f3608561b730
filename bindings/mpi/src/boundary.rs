//! Where an error leaves the library.

use std::ffi::c_int;

use crate::abi::*;
use crate::error::{Error, Result, Subject};
use crate::library::{self, Library};

/// Runs a call, and gives the code that it returns.
#[inline(always)]
pub fn run(name: &'static str, subject: Subject, call: impl FnOnce() -> Result) -> c_int {
    match call() {
        Ok(()) => MPI_SUCCESS,
        Err(error) => raise(name, subject, error),
    }
}

#[cold]
pub fn left_out(name: &'static str, subject: Subject) -> c_int {
    let cause = format_args!("Byway's MPI library does not have {name}");
    raise(name, subject, Error::new(MPI_ERR_UNSUPPORTED_OPERATION, cause))
}

#[cold]
#[inline(never)]
fn raise(name: &str, subject: Subject, error: Error) -> c_int {
    let _subject = error.subject().unwrap_or(subject);
    let rank = Library::get().map_or(String::new(), |it| format!(" at rank {}", it.world().rank()));
    eprintln!("byway: {name} failed{rank}: {error}");
    library::abort(error.class())
}
