//! Generalized requests, whose work the program does itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::*;
use crate::arguments::{Address, Callback, Out};
use crate::error::{Error, Result, Subject};
use crate::library::{Core, Library};
use crate::request::{self, Active, Custom};
use crate::status::{Outcome, Status};

struct Generalized {
    query: Option<Callback<MPI_Grequest_query_function>>,
    free: Option<Callback<MPI_Grequest_free_function>>,
    cancel: Option<Callback<MPI_Grequest_cancel_function>>,
    state: Address,
    is_complete: AtomicBool,
}

impl Custom for Generalized {
    fn is_complete(&self, _: &mut Core) -> bool {
        self.is_complete.load(Ordering::Acquire)
    }

    fn outcome(&self) -> Outcome {
        let mut status = MPI_Status::default();
        Status::EMPTY.store(&mut status);
        // SAFETY: the program has given the function for this, with this state.
        let code =
            self.query.map_or(MPI_SUCCESS, |it| unsafe { it.0(self.state.get(), &mut status) });
        Outcome { status: Status::load(&status), result: Error::check_callback(code, "query") }
    }

    fn cancel(&self) -> Result {
        let is_complete = self.is_complete.load(Ordering::Acquire).into();
        // SAFETY: as above.
        let code =
            self.cancel.map_or(MPI_SUCCESS, |it| unsafe { it.0(self.state.get(), is_complete) });
        Error::check_callback(code, "cancel")
    }

    fn release(&self) -> Result {
        // SAFETY: as above.
        Error::check_callback(
            self.free.map_or(MPI_SUCCESS, |it| unsafe { it.0(self.state.get()) }),
            "free",
        )
    }

    fn declare_complete(&self) -> bool {
        !self.is_complete.swap(true, Ordering::Release)
    }
}

pub fn grequest_start(
    query: Option<Callback<MPI_Grequest_query_function>>,
    free: Option<Callback<MPI_Grequest_free_function>>,
    cancel: Option<Callback<MPI_Grequest_cancel_function>>,
    state: Address,
    request: Out<MPI_Request>,
) -> Result {
    let work = Generalized { query, free, cancel, state, is_complete: false.into() };
    request.give(Active::custom(Arc::new(work)).request(Library::get()?, Subject::None)?)
}

pub fn grequest_complete(request: MPI_Request) -> Result {
    request::declare_complete(Library::get()?, request)
}
