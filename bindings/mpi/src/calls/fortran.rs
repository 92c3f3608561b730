//! Handles and statuses as Fortran has them, and questions about the binary interface.

use std::ffi::c_int;

use crate::abi::*;
use crate::arguments::{Address, Out, Unused};
use crate::datatype::Datatype;
use crate::error::{Result, fail, require};
use crate::handle::{Ref, publish};
use crate::info::Info;

macro_rules! conversions {
    ($($handle:ty: $to:ident $from:ident $c2f:ident $f2c:ident;)*) => {$(
        pub fn $to(handle: $handle) -> c_int {
            handle.bits().cast_signed()
        }

        pub fn $from(number: c_int) -> $handle {
            Handle::from_bits(number.cast_unsigned())
        }

        #[cfg(not(standard_abi))]
        pub use self::{$from as $f2c, $to as $c2f};
    )*};
}

conversions! {
    MPI_Comm: comm_toint comm_fromint comm_c2f comm_f2c;
    MPI_Datatype: type_toint type_fromint type_c2f type_f2c;
    MPI_Errhandler: errhandler_toint errhandler_fromint errhandler_c2f errhandler_f2c;
    MPI_File: file_toint file_fromint file_c2f file_f2c;
    MPI_Group: group_toint group_fromint group_c2f group_f2c;
    MPI_Info: info_toint info_fromint info_c2f info_f2c;
    MPI_Message: message_toint message_fromint message_c2f message_f2c;
    MPI_Op: op_toint op_fromint op_c2f op_f2c;
    MPI_Request: request_toint request_fromint request_c2f request_f2c;
    MPI_Session: session_toint session_fromint session_c2f session_f2c;
    MPI_Win: win_toint win_fromint win_c2f win_f2c;
}

pub fn abi_get_info(to: Out<MPI_Info>) -> Result {
    let info = Info::default();
    info.set("mpi_aint_size", size_of::<MPI_Aint>().to_string());
    info.set("mpi_count_size", size_of::<MPI_Count>().to_string());
    info.set("mpi_offset_size", size_of::<MPI_Offset>().to_string());
    to.give(publish(info)?)
}

pub fn abi_get_fortran_info(to: Out<MPI_Info>) -> Result {
    macro_rules! named {
        ($($handle:ident)*) => { [$((stringify!($handle).to_lowercase(), Ref::<Datatype>::find($handle))),*] };
    }
    let info = Info::default();
    for (name, datatype) in named!(MPI_LOGICAL MPI_INTEGER MPI_REAL MPI_DOUBLE_PRECISION) {
        info.set(name + "_size", datatype.map_or(0, |it| it.size).to_string());
    }
    let optional = named! {
        MPI_LOGICAL1 MPI_LOGICAL2 MPI_LOGICAL4 MPI_LOGICAL8 MPI_LOGICAL16
        MPI_INTEGER1 MPI_INTEGER2 MPI_INTEGER4 MPI_INTEGER8 MPI_INTEGER16
        MPI_REAL2 MPI_REAL4 MPI_REAL8 MPI_REAL16
        MPI_COMPLEX4 MPI_COMPLEX8 MPI_COMPLEX16 MPI_COMPLEX32 MPI_DOUBLE_COMPLEX
    };
    for (name, datatype) in optional {
        info.set(name + "_supported", datatype.is_some().to_string());
    }
    to.give(publish(info)?)
}

pub fn abi_get_fortran_booleans(
    size: c_int,
    truth: Address,
    falsehood: Address,
    is_set: Out<c_int>,
) -> Result {
    require!([1, 2, 4, 8, 16].contains(&size), MPI_ERR_ARG, "there is no LOGICAL of {size} bytes");
    for (place, value) in [(truth.get::<u8>(), 1_u128), (falsehood.get(), 0)] {
        require!(!place.is_null(), MPI_ERR_ARG, "the place for a LOGICAL is null");
        // SAFETY: the program has lent a LOGICAL of that size.
        unsafe { place.copy_from(value.to_le_bytes().as_ptr(), size as usize) };
    }
    is_set.give(true)
}

/// The standard lets these be set only once, and this library is built with gfortran's.
pub fn abi_set_fortran_info(_info: Unused) -> Result {
    fail!(MPI_ERR_ABI, "the sizes of Fortran's types are set already")
}

pub fn abi_set_fortran_booleans(_size: Unused, _truth: Unused, _falsehood: Unused) -> Result {
    fail!(MPI_ERR_ABI, "Fortran's .TRUE. and .FALSE. are set already, to 1 and 0")
}
