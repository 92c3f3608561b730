//! Error handlers.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use byway_process::lock;

use crate::abi::*;
use crate::arguments::Out;
use crate::error::{Result, Subject, require};
use crate::handle::{Kept, Object, Ref, table};

/// With this, MPICH's C++ library has calls return their codes, which it then throws.
#[cfg(not(standard_abi))]
const THROW_EXCEPTIONS: MPI_Errhandler = MPI_Errhandler::new(0x5400_0002);

/// A function of the program's. It is given the addresses of a handle and of a code.
#[derive(Clone)]
pub enum Function {
    Plain(ErrhandlerFunction<c_void>),
    /// It is called as one of MPICH's libraries for other languages asks.
    #[cfg(not(standard_abi))]
    Foreign(std::sync::Arc<Closure>),
}

#[cfg(not(standard_abi))]
type Closure = dyn Fn(*mut c_void, &mut c_int) + Send + Sync;

pub enum Errhandler {
    /// It ends the job.
    Fatal,
    Return,
    Function {
        function: Mutex<Function>,
        /// That of the handles that it is for.
        noun: &'static str,
    },
}

impl Object for Errhandler {
    type Handle = MPI_Errhandler;
    table!(Errhandler);

    fn predefined(handle: MPI_Errhandler) -> Option<Self> {
        match handle {
            MPI_ERRORS_ARE_FATAL | MPI_ERRORS_ABORT => Some(Self::Fatal),
            MPI_ERRORS_RETURN => Some(Self::Return),
            #[cfg(not(standard_abi))]
            THROW_EXCEPTIONS => Some(Self::Return),
            _ => None,
        }
    }
}

impl Errhandler {
    pub fn new<H: Handle>(function: ErrhandlerFunction<H>) -> Self {
        // SAFETY: only the type behind a pointer differs.
        let function = unsafe {
            std::mem::transmute::<ErrhandlerFunction<H>, ErrhandlerFunction<c_void>>(function)
        };
        Self::Function { function: Function::Plain(function).into(), noun: H::NOUN }
    }

    /// Runs its function, if it has one, and gives the code as that has left it.
    pub fn call(&self, mut subject: Subject, mut code: c_int) -> c_int {
        let Self::Function { function, .. } = self else { return code };
        let handle: *mut c_void = match &mut subject {
            Subject::None => return code,
            Subject::Comm(handle) => (&raw mut *handle).cast(),
            Subject::File(handle) => (&raw mut *handle).cast(),
            Subject::Win(handle) => (&raw mut *handle).cast(),
        };
        let function = lock(function).clone();
        match function {
            // SAFETY: the program has given the function for this, and a slot takes only one for its kind of handle.
            // Fortran's reads the handle's first four bytes, which are its integer.
            Function::Plain(it) => unsafe { it(handle, &mut code, std::ptr::null::<c_void>()) },
            #[cfg(not(standard_abi))]
            Function::Foreign(it) => it(handle, &mut code),
        }
        code
    }
}

/// An object's error handler. It is `MPI_ERRORS_ARE_FATAL` until it is set, and a clone inherits it.
#[derive(Default)]
pub struct ErrhandlerSlot(Mutex<Option<Kept<Errhandler>>>);

impl Clone for ErrhandlerSlot {
    fn clone(&self) -> Self {
        Self(lock(&self.0).clone().into())
    }
}

impl ErrhandlerSlot {
    /// One that has `MPI_ERRORS_RETURN`.
    pub fn returning() -> Self {
        Self(Ref::find(MPI_ERRORS_RETURN).map(Ref::keep).into())
    }

    pub fn was_set(&self) -> bool {
        lock(&self.0).is_some()
    }

    pub fn is_fatal(&self) -> bool {
        lock(&self.0).as_deref().is_none_or(|it| matches!(it, Errhandler::Fatal))
    }

    pub fn handler(&self) -> Kept<Errhandler> {
        let fatal =
            || Ref::<Errhandler>::find(MPI_ERRORS_ARE_FATAL).expect("it is predefined").keep();
        lock(&self.0).clone().unwrap_or_else(fatal)
    }

    /// Gives the program a reference to the handler.
    pub fn get(&self, to: Out<MPI_Errhandler>) -> Result {
        to.give(self.handler().share())
    }

    /// Sets the handler of an object whose handles are `H`.
    pub fn set<H: Handle>(&self, handler: Ref<Errhandler>) -> Result {
        if let Errhandler::Function { noun, .. } = *handler {
            let own = H::NOUN;
            require!(noun == own, MPI_ERR_ARG, "the error handler is for a {noun}, not a {own}");
        }
        // Dropping the old one may run a function of the program's, so the lock is released first.
        let _old = lock(&self.0).replace(handler.keep());
        Ok(())
    }
}
