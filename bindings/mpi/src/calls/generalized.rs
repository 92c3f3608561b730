//! Generalized requests, whose work the program does itself.

use std::ffi::{c_int, c_void};
use std::mem::transmute_copy;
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
    is_fortran: AtomicBool,
}

/// Fortran's functions are passed only pointers, and leave their code behind the last.
type Subroutine = unsafe extern "C" fn(*mut c_void, *mut c_int);
type SubroutineWithArgument = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_int);

impl Generalized {
    /// Runs one of the program's functions, if it has given it. Fortran's is passed the state and any `argument`.
    ///
    /// # Safety
    /// `in_c` must be sound if the function is C's, and `argument` must be what Fortran's expects.
    unsafe fn call<F: Copy>(
        &self,
        (function, name): (Option<Callback<F>>, &str),
        argument: Option<*mut c_void>,
        in_c: impl FnOnce(F) -> c_int,
    ) -> Result {
        let Some(Callback(function)) = function else { return Ok(()) };
        if !self.is_fortran.load(Ordering::Relaxed) {
            return Error::check_callback(in_c(function), name);
        }
        let mut code = MPI_SUCCESS;
        let (state, last) = (self.state.get(), &raw mut code);
        // SAFETY: passed on to the caller.
        unsafe {
            match argument {
                Some(argument) => {
                    transmute_copy::<F, SubroutineWithArgument>(&function)(state, argument, last)
                }
                None => transmute_copy::<F, Subroutine>(&function)(state, last),
            }
        }
        Error::check_callback(code, name)
    }
}

impl Custom for Generalized {
    fn is_complete(&self, _: &mut Core) -> bool {
        self.is_complete.load(Ordering::Acquire)
    }

    fn outcome(&self) -> Outcome {
        let mut status = MPI_Status::default();
        Status::EMPTY.store(&mut status);
        let (state, to) = (self.state.get(), &raw mut status);
        // SAFETY: the program has given the function for this, with this state. Fortran's status is laid out as C's.
        let result =
            unsafe { self.call((self.query, "query"), Some(to.cast()), |it| it(state, to)) };
        Outcome { status: Status::load(&status), result }
    }

    fn cancel(&self) -> Result {
        let (state, mut flag) =
            (self.state.get(), c_int::from(self.is_complete.load(Ordering::Acquire)));
        // SAFETY: as above.
        unsafe {
            self.call((self.cancel, "cancel"), Some((&raw mut flag).cast()), move |it| {
                it(state, flag)
            })
        }
    }

    fn release(&self) -> Result {
        // SAFETY: as above.
        unsafe { self.call((self.free, "free"), None, |it| it(self.state.get())) }
    }

    #[cfg(not(standard_abi))]
    fn declare_fortran(&self) {
        self.is_fortran.store(true, Ordering::Relaxed);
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
    let work = Generalized {
        query,
        free,
        cancel,
        state,
        is_complete: false.into(),
        is_fortran: false.into(),
    };
    request.give(Active::custom(Arc::new(work)).request(Library::get()?, Subject::None)?)
}

pub fn grequest_complete(request: MPI_Request) -> Result {
    request::declare_complete(Library::get()?, request)
}
