//! The variables, statuses and attributes that MPICH's Fortran library needs from the C library beneath it.

#![allow(non_upper_case_globals, reason = "they are MPICH's names")]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, AtomicPtr};

use super::attributes::predefined;
use crate::abi::*;
use crate::arguments::{Address, Out, from_c, null};
use crate::attributes::{self, Form};
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::Result;
use crate::handle::Ref;
use crate::window::Win;

pub use super::{
    remove_error_class as mpix_delete_error_class, remove_error_code as mpix_delete_error_code,
    remove_error_string as mpix_delete_error_string,
};

type Words = [AtomicI32; MPI_F_STATUS_SIZE as usize];

/// The library never reads these. A program may have copies of its own, and the Fortran library fills some in.
macro_rules! variables {
    ($($name:ident: $kind:ty = $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        static $name: $kind = $value;
    )*};
}

variables! {
    MPIR_fortran_true: c_int = 1;
    MPIR_fortran_false: c_int = 0;
    MPI_F_STATUS_IGNORE: AtomicPtr<MPI_Fint> = AtomicPtr::new(null_mut());
    MPI_F_STATUSES_IGNORE: AtomicPtr<MPI_Fint> = AtomicPtr::new(null_mut());
    MPIR_F08_MPI_STATUS_IGNORE_OBJ: Words = [const { AtomicI32::new(0) }; _];
    MPIR_F08_MPI_STATUSES_IGNORE_OBJ: Words = [const { AtomicI32::new(0) }; _];
    MPI_F08_STATUS_IGNORE: AtomicPtr<Words> = AtomicPtr::new((&raw const MPIR_F08_MPI_STATUS_IGNORE_OBJ).cast_mut());
    MPI_F08_STATUSES_IGNORE: AtomicPtr<Words> = AtomicPtr::new((&raw const MPIR_F08_MPI_STATUSES_IGNORE_OBJ).cast_mut());
    MPI_T_PVAR_ALL_HANDLES: usize = 1;
}

/// A status in any language. All have the same five words.
pub struct AnyStatus(*mut MPI_Status);

from_c! {
    [] AnyStatus, from *const MPI_Status, *mut MPI_Status, *const MPI_Fint, *mut MPI_Fint: |it, name| {
        if it.addr() > MPI_STATUS_IGNORE { Ok(Self(it as _)) } else { Err(null(name)) }
    };
    [] Form, from c_int: |it, _| Ok(Self(it));
}

pub fn status_c2f(from: AnyStatus, to: AnyStatus) -> Result {
    // SAFETY: the program has lent both.
    unsafe { *to.0 = *from.0 };
    Ok(())
}

pub use self::{
    status_c2f as status_c2f08, status_c2f as status_f082c, status_c2f as status_f082f,
    status_c2f as status_f2c, status_c2f as status_f2f08,
};

/// Fortran's number for a predefined key is one more than C's, and Fortran gets the value where C gets its address.
fn as_in_c(keyval: c_int) -> c_int {
    if keyval >> 30 == 1 { (keyval - 1) | 1 } else { keyval }
}

fn integer(value: i64) -> *mut c_void {
    std::ptr::without_provenance_mut(value as usize)
}

pub fn mpii_comm_get_attr(
    comm: Ref<Comm>,
    keyval: c_int,
    value: Out<*mut c_void>,
    flag: Out<c_int>,
    form: Form,
) -> Result {
    let found = match predefined(comm.library, as_in_c(keyval)) {
        Some(place) if form == Form::POINTER => Some(place.cast_mut().cast()),
        // SAFETY: it is a static's address.
        Some(place) => Some(integer(unsafe { *place }.into())),
        None => comm.attributes.value(keyval, form)?,
    };
    attributes::give(found, value, flag)
}

pub fn mpii_comm_set_attr(comm: Ref<Comm>, keyval: c_int, value: Address, form: Form) -> Result {
    comm.attributes.set_as(comm.handle(), keyval, value, form)
}

pub fn mpii_type_get_attr(
    datatype: Ref<Datatype>,
    keyval: c_int,
    value: Out<*mut c_void>,
    flag: Out<c_int>,
    form: Form,
) -> Result {
    attributes::give(datatype.attributes.value(keyval, form)?, value, flag)
}

pub fn mpii_type_set_attr(
    datatype: Ref<Datatype>,
    keyval: c_int,
    value: Address,
    form: Form,
) -> Result {
    datatype.attributes.set_as(datatype.handle(), keyval, value, form)
}

pub fn mpii_win_get_attr(
    win: Ref<Win>,
    keyval: c_int,
    value: Out<*mut c_void>,
    flag: Out<c_int>,
    form: Form,
) -> Result {
    let found = match win.predefined_attribute(as_in_c(keyval)) {
        Some((in_c, _)) if form == Form::POINTER => Some(in_c),
        Some((_, in_fortran)) => Some(integer(in_fortran)),
        None => win.attributes.value(keyval, form)?,
    };
    attributes::give(found, value, flag)
}

pub fn mpii_win_set_attr(win: Ref<Win>, keyval: c_int, value: Address, form: Form) -> Result {
    win.attributes.set_as(win.handle(), keyval, value, form)
}
