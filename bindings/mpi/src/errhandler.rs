//! Error handlers.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, OnceLock};

use crate::abi::*;
use crate::arguments::Out;
use crate::error::{Result, Subject, require};
use crate::handle::{Kept, Object, Ref, lock, table};

/// With this, MPICH's C++ library has calls return their codes, which it then throws.
#[cfg(not(standard_abi))]
const THROW_EXCEPTIONS: MPI_Errhandler = MPI_Errhandler::new(0x5400_0002);

/// How MPICH's C++ library has a handler called. It is told whether the handle is a communicator, a file or a window.
pub type Proxy = unsafe extern "C" fn(c_int, *mut c_void, *mut c_int, ErrhandlerFunction<c_void>);

pub enum Errhandler {
    /// It ends the job.
    Fatal,
    Return,
    Function {
        function: ErrhandlerFunction<c_void>,
        /// That of the handles that it is for.
        noun: &'static str,
        proxy: OnceLock<Proxy>,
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
        Self::Function { function, noun: H::NOUN, proxy: OnceLock::new() }
    }

    /// Runs its function, if it has one, and gives the code as that has left it.
    pub fn call(&self, mut subject: Subject, mut code: c_int) -> c_int {
        let Self::Function { function, proxy, .. } = self else { return code };
        let (kind, handle): (_, *mut c_void) = match &mut subject {
            Subject::None => return code,
            Subject::Comm(handle) => (0, (&raw mut *handle).cast()),
            Subject::File(handle) => (1, (&raw mut *handle).cast()),
            Subject::Win(handle) => (2, (&raw mut *handle).cast()),
        };
        // SAFETY: the program has given the function for this, and a slot takes only one for its kind of handle. A
        // Fortran function reads the handle's first four bytes, which are its integer.
        unsafe {
            match proxy.get() {
                Some(proxy) => proxy(kind, handle, &mut code, *function),
                None => function(handle, &mut code, std::ptr::null::<c_void>()),
            }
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
        *lock(&self.0) = Some(handler.keep());
        Ok(())
    }
}
