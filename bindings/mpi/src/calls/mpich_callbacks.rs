//! How MPICH's Fortran and C++ libraries have the program's functions called.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use byway_process::lock;

use crate::abi::*;
use crate::arguments::{Address, Out, null};
use crate::attributes::Keyval;
use crate::errhandler::{Errhandler, Function};
use crate::error::Result;
use crate::handle::{Ref, publish};
use crate::library::Library;
use crate::reduction::{Reduction, UserFunction};
use crate::request;

type Pointer = *mut c_void;

/// The function at an address that is not null.
///
/// # Safety
/// `F` must be its type.
unsafe fn function<F>(address: Pointer) -> Option<F> {
    // SAFETY: passed on to the caller.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

pub fn mpii_keyval_set_proxy(keyval: c_int, copy: Pointer, delete: Pointer) {
    if let Some(keyval) = Ref::<Keyval>::find(Handle::from_bits(keyval.cast_unsigned()))
        // SAFETY: MPICH's libraries give functions of the proxies' types.
        && let Some(proxies) = unsafe { function(copy).zip(function(delete)) }
    {
        keyval.proxies.get_or_init(|| proxies);
    }
}

pub fn mpii_grequest_set_lang_f77(handle: MPI_Request) {
    // The Fortran library calls this even if the request could not be started.
    let _no_request = Library::get().and_then(|library| request::declare_fortran(library, handle));
}

pub fn mpii_errhandler_set_cxx(handler: MPI_Errhandler, proxy: Pointer) {
    type Proxy = unsafe extern "C" fn(c_int, Pointer, *mut c_int, ErrhandlerFunction<c_void>);
    if let Some(Errhandler::Function { function: slot, noun }) = Ref::find(handler).map(Ref::get)
        && let slot = &mut *lock(slot)
        && let Function::Plain(plain) = *slot
        // SAFETY: as above.
        && let Some(proxy) = unsafe { function::<Proxy>(proxy) }
    {
        let kind = [MPI_Comm::NOUN, MPI_File::NOUN].iter().position(|it| it == noun).unwrap_or(2);
        // SAFETY: these are the arguments that it expects.
        *slot = Function::Foreign(Arc::new(move |handle, code| unsafe {
            proxy(kind as c_int, handle, code, plain)
        }));
    }
}

pub fn mpii_op_set_cxx(op: MPI_Op, proxy: Pointer) {
    type Proxy = unsafe extern "C" fn(Pointer, Pointer, c_int, MPI_Datatype, MPI_User_function);
    if let Some(Reduction::User { function: slot, .. }) = Ref::find(op).map(Ref::get)
        && let slot = &mut *lock(slot)
        && let UserFunction::Plain(plain) = *slot
        // SAFETY: as above.
        && let Some(proxy) = unsafe { function::<Proxy>(proxy) }
    {
        // SAFETY: these are the arguments that it expects.
        *slot = UserFunction::Foreign(Arc::new(move |[left, right], len, datatype| unsafe {
            proxy(left, right, len, datatype, plain)
        }));
    }
}

/// A function that comes with a state, which is destroyed with it.
struct Closure<F> {
    function: F,
    state: Address,
    destroy: Option<unsafe extern "C" fn(Pointer)>,
}

impl<F: Copy> Closure<F> {
    /// # Safety
    /// `F` must be the type of the function at `call`.
    unsafe fn new(call: Address, destroy: Address, state: Address) -> Result<Self> {
        // SAFETY: passed on to the caller, and MPICH gives every destructor this type.
        let (call, destroy) = unsafe { (function(call.get()), function(destroy.get())) };
        Ok(Self { function: call.ok_or_else(|| null(&"function"))?, state, destroy })
    }

    fn parts(&self) -> (F, Pointer) {
        (self.function, self.state.get())
    }
}

impl<F> Drop for Closure<F> {
    fn drop(&mut self) {
        // SAFETY: the program has given the function for this, with this state.
        self.destroy.inspect(|destroy| unsafe { destroy(self.state.get()) });
    }
}

pub fn mpix_op_create_x(
    call: Address,
    destroy: Address,
    is_commutative: bool,
    state: Address,
    op: Out<MPI_Op>,
) -> Result {
    type Call = unsafe extern "C" fn(Pointer, Pointer, MPI_Count, MPI_Datatype, Pointer);
    // SAFETY: that is the parameter's type in MPICH.
    let closure = unsafe { Closure::<Call>::new(call, destroy, state) }?;
    let function = UserFunction::Foreign(Arc::new(move |[left, right], len, datatype| {
        let (call, state) = closure.parts();
        // SAFETY: these are the arguments that it expects.
        unsafe { call(left, right, len.into(), datatype, state) }
    }));
    super::op_create(function, is_commutative, op)
}

fn create_errhandler<H: Handle>(
    call: Address,
    destroy: Address,
    state: Address,
) -> Result<MPI_Errhandler> {
    // SAFETY: that is the parameter's type in MPICH.
    let closure =
        unsafe { Closure::<unsafe extern "C" fn(H, c_int, Pointer)>::new(call, destroy, state) }?;
    let function = Function::Foreign(Arc::new(move |handle, code| {
        let (call, state) = closure.parts();
        // SAFETY: a handler is given only a handle of its own kind.
        unsafe { call(*handle.cast(), *code, state) }
    }));
    publish(Errhandler::Function { function: function.into(), noun: H::NOUN })
}

macro_rules! constructors {
    ($($name:ident: $handle:ty;)*) => {$(
        pub fn $name(call: Address, destroy: Address, state: Address, to: Out<MPI_Errhandler>) -> Result {
            to.give(create_errhandler::<$handle>(call, destroy, state)?)
        }
    )*};
}

constructors! {
    mpix_comm_create_errhandler_x: MPI_Comm;
    mpix_file_create_errhandler_x: MPI_File;
    mpix_win_create_errhandler_x: MPI_Win;
}
