//! Error handlers and codes.

use std::ffi::{CStr, c_int};

use crate::abi::*;
use crate::arguments::{Callback, InOut, Out, TextOut};
use crate::comm::Comm;
use crate::errhandler::Errhandler;
use crate::error::{Result, require};
use crate::handle::{Ref, is_predefined, publish};
use crate::{boundary, codes};

#[cfg(not(standard_abi))]
pub use self::{
    comm_create_errhandler as errhandler_create, comm_get_errhandler as errhandler_get,
    comm_set_errhandler as errhandler_set,
};

macro_rules! constructors {
    ($($name:ident: $handle:ty),*) => {$(
        pub fn $name(function: Callback<ErrhandlerFunction<$handle>>, to: Out<MPI_Errhandler>) -> Result {
            to.give(publish(Errhandler::new(function.0))?)
        }
    )*};
}

constructors!(comm_create_errhandler: MPI_Comm, file_create_errhandler: MPI_File, win_create_errhandler: MPI_Win);

/// A predefined handler may be freed too, since a program cannot know what it has been given.
pub fn errhandler_free(handle: InOut<MPI_Errhandler>) -> Result {
    let handler = Ref::<Errhandler>::named(handle.get(), &"errhandler")?;
    if !is_predefined(handle.get()) {
        handler.take_back()?;
    }
    handle.set(MPI_ERRHANDLER_NULL);
    Ok(())
}

pub fn comm_get_errhandler(comm: Ref<Comm>, to: Out<MPI_Errhandler>) -> Result {
    comm.errhandler.get(to)
}

pub fn comm_set_errhandler(comm: Ref<Comm>, handler: Ref<Errhandler>) -> Result {
    comm.errhandler.set::<MPI_Comm>(handler)
}

pub fn comm_call_errhandler(comm: Ref<Comm>, code: c_int) -> Result {
    boundary::call_errhandler("MPI_Comm_call_errhandler", comm.handle(), code)
}

pub fn error_class(code: c_int, class: Out<c_int>) -> Result {
    class.give(codes::class(code)?)
}

pub fn error_string(code: c_int, to: TextOut, len: Out<c_int>) -> Result {
    len.give(to.write_text(codes::text(code)?, MPI_MAX_ERROR_STRING as usize)?)
}

pub fn add_error_class(class: Out<c_int>) -> Result {
    class.give(codes::add(None)?)
}

pub fn add_error_code(class: c_int, code: Out<c_int>) -> Result {
    code.give(codes::add(Some(class))?)
}

pub fn add_error_string(code: c_int, text: &CStr) -> Result {
    let (len, most) = (text.count_bytes(), MPI_MAX_ERROR_STRING as usize);
    require!(len <= most, MPI_ERR_ARG, "an error string has at most {most} bytes, not {len}");
    codes::set_text(code, Some(text.to_bytes()))
}

pub fn remove_error_class(class: c_int) -> Result {
    codes::remove(class, true)
}

pub fn remove_error_code(code: c_int) -> Result {
    codes::remove(code, false)
}

pub fn remove_error_string(code: c_int) -> Result {
    codes::set_text(code, None)
}
