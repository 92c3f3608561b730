//! Where an error leaves the library.

use std::ffi::c_int;
use std::sync::Mutex;

use byway_process::lock;

use crate::abi::*;
use crate::codes;
use crate::comm::Comm;
use crate::errhandler::{Errhandler, ErrhandlerSlot};
use crate::error::{Error, Result, Subject};
use crate::file::{self, File};
use crate::handle::{Kept, Ref};
use crate::library::{self, Library};
use crate::window::Win;

/// Runs a call, and gives the code that it returns.
#[inline(always)]
pub fn run(
    name: &'static str,
    subject: impl Into<Subject>,
    call: impl FnOnce() -> Result,
) -> c_int {
    match call() {
        Ok(()) => MPI_SUCCESS,
        Err(error) => raise(name, subject.into(), error),
    }
}

#[cold]
pub fn left_out(name: &'static str, subject: Subject) -> c_int {
    let cause = format_args!("Byway's MPI library does not have {name}");
    raise(name, subject, Error::new(MPI_ERR_UNSUPPORTED_OPERATION, cause))
}

/// Who hears of an error.
struct Recipient {
    subject: Subject,
    handler: Kept<Errhandler>,
    rank: Option<byway::Rank>,
}

/// The recipient of an error of `MPI_Finalize`, after which no communicator is left to have one.
static FINAL: Mutex<Option<Recipient>> = Mutex::new(None);

/// The error handler of an object, if there is such an object.
fn slot(subject: Subject) -> Option<ErrhandlerSlot> {
    match subject {
        Subject::Comm(handle) => Some(Ref::<Comm>::find(handle)?.errhandler.clone()),
        Subject::File(handle) => {
            let own = Ref::<File>::find(handle).map(|it| it.errhandler.clone());
            own.or_else(|| Library::get().ok().map(|_| file::DEFAULT_ERRHANDLER.clone()))
        }
        Subject::Win(handle) => Some(Ref::<Win>::find(handle)?.errhandler.clone()),
        Subject::None => None,
    }
}

impl Recipient {
    /// An error that has no valid object is `MPI_COMM_SELF`'s. Before MPI 4 it was `MPI_COMM_WORLD`'s, and it still is
    /// in a program that has not set the other's handler.
    fn of(subject: Subject) -> Self {
        let with_slot = |subject| Some((subject, slot(subject)?));
        let (subject, slot) = with_slot(subject)
            .or_else(|| with_slot(MPI_COMM_SELF.into()).filter(|it| it.1.was_set()))
            .or_else(|| with_slot(MPI_COMM_WORLD.into()))
            .unwrap_or((Subject::None, ErrhandlerSlot::default()));
        let rank = Library::get().ok().map(|it| it.world().rank());
        Self { subject, handler: slot.handler(), rank }
    }

    /// Ends the job if the handler is fatal, and otherwise gives the code that the call returns.
    fn tell(self, call: &str, error: &Error) -> c_int {
        if let Errhandler::Fatal = *self.handler {
            let rank = self.rank.map_or(String::new(), |rank| format!(" at rank {rank}"));
            library::abort(error.class(), format_args!("{call} failed{rank}: {error}"))
        }
        self.handler.call(self.subject, codes::of(error, call))
    }
}

pub fn prepare_to_finalize() {
    *lock(&FINAL) = Some(Recipient::of(Subject::None));
}

#[cold]
#[inline(never)]
fn raise(name: &str, subject: Subject, mut error: Error) -> c_int {
    // No such object can exist then, which is the real cause.
    if let MPI_ERR_COMM | MPI_ERR_GROUP | MPI_ERR_WIN | MPI_ERR_FILE = error.class()
        && !error.is_bare()
        && let Err(not_running) = Library::get()
    {
        error = not_running;
    }
    let prepared = lock(&FINAL).take_if(|_| name == "MPI_Finalize");
    prepared.unwrap_or_else(|| Recipient::of(error.subject().unwrap_or(subject))).tell(name, &error)
}

/// Runs an object's error handler, as the program may ask. `name` is that of the call.
pub fn call_errhandler(name: &str, subject: impl Into<Subject>, code: c_int) -> Result {
    let text = codes::text(code).unwrap_or_default();
    let cause =
        format_args!("the program raised error {code} ({})", String::from_utf8_lossy(&text));
    Recipient::of(subject.into()).tell(name, &Error::bare(code, cause));
    Ok(())
}
