//! Reading and changing a status.

use std::ffi::c_int;

use crate::abi::MPI_Status;
use crate::arguments::Out;
use crate::error::Result;
use crate::status::Status;

pub fn test_cancelled(status: &MPI_Status, flag: Out<c_int>) -> Result {
    flag.give(Status::load(status).is_cancelled)
}

pub fn status_set_cancelled(status: &mut MPI_Status, is_cancelled: bool) -> Result {
    Status { is_cancelled, ..Status::load(status) }.store(status);
    Ok(())
}

macro_rules! fields {
    ($($field:ident: $get:ident, $set:ident;)*) => {$(
        pub fn $get(status: &MPI_Status, $field: Out<c_int>) -> Result {
            $field.give(status.$field)
        }

        pub fn $set(status: &mut MPI_Status, $field: c_int) -> Result {
            status.$field = $field;
            Ok(())
        }
    )*};
}

fields! {
    source: status_get_source, status_set_source;
    tag: status_get_tag, status_set_tag;
    error: status_get_error, status_set_error;
}
