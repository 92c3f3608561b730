//! The types and constants of `mpi.h`, under its names.

#![allow(non_camel_case_types, dead_code, reason = "they are the header's")]

use std::ffi::{c_int, c_void};
use std::fmt::Debug;

include!(concat!(env!("OUT_DIR"), "/constants.rs"));

pub type MPI_Aint = i64;
pub type MPI_Count = i64;
pub type MPI_Offset = i64;
pub type MPI_Fint = c_int;

/// Names an object. Any that is valid fits in 32 bits.
pub trait Handle: Copy + Eq + Debug + Send + Sync + 'static {
    const NULL: Self;
    /// What MPICH has in bits 26 to 29 of such a handle. Ours have it in both interfaces, so that no handle can be
    /// taken for one of another kind.
    const KIND: u32;
    /// The error class for one that is not valid.
    const CLASS: c_int;
    /// What a message calls the object.
    const NOUN: &str;

    fn from_bits(bits: u32) -> Self;
    fn bits(self) -> u32;
}

#[cfg(not(standard_abi))]
type Bits = u32;
#[cfg(standard_abi)]
type Bits = usize;

macro_rules! handles {
    ($($name:ident($bits:ty): $null:ident, $kind:literal, $class:ident, $noun:literal;)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name($bits);

        impl $name {
            pub const fn new(bits: u32) -> Self {
                Self(bits as _)
            }
        }

        impl Handle for $name {
            const NULL: Self = $null;
            const KIND: u32 = $kind;
            const CLASS: c_int = $class;
            const NOUN: &str = $noun;

            #[inline(always)]
            fn from_bits(bits: u32) -> Self {
                Self::new(bits)
            }

            #[inline(always)]
            fn bits(self) -> u32 {
                self.0 as _
            }
        }
    )*};
}

/// The program has attribute keys as plain `int`s.
const KEYVAL_NULL: KeyvalHandle = KeyvalHandle::new(MPI_KEYVAL_INVALID as u32);

handles! {
    MPI_Comm(Bits): MPI_COMM_NULL, 1, MPI_ERR_COMM, "communicator";
    MPI_Group(Bits): MPI_GROUP_NULL, 2, MPI_ERR_GROUP, "group";
    MPI_Datatype(Bits): MPI_DATATYPE_NULL, 3, MPI_ERR_TYPE, "datatype";
    MPI_File(usize): MPI_FILE_NULL, 4, MPI_ERR_FILE, "file";
    MPI_Errhandler(Bits): MPI_ERRHANDLER_NULL, 5, MPI_ERR_ERRHANDLER, "error handler";
    MPI_Op(Bits): MPI_OP_NULL, 6, MPI_ERR_OP, "reduction";
    MPI_Info(Bits): MPI_INFO_NULL, 7, MPI_ERR_INFO, "info object";
    MPI_Win(Bits): MPI_WIN_NULL, 8, MPI_ERR_WIN, "window";
    KeyvalHandle(u32): KEYVAL_NULL, 9, MPI_ERR_KEYVAL, "attribute key";
    MPI_Request(Bits): MPI_REQUEST_NULL, 11, MPI_ERR_REQUEST, "request";
    MPI_Message(Bits): MPI_MESSAGE_NULL, 12, MPI_ERR_REQUEST, "message";
    MPI_Session(Bits): MPI_SESSION_NULL, 14, MPI_ERR_SESSION, "session";
}

impl MPI_Datatype {
    #[inline(always)]
    pub const fn last_byte(self) -> usize {
        self.0 as u8 as usize
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct MPI_Status {
    /// The low half of the length in bytes, and then twice its high half, plus 1 if the request was cancelled.
    #[cfg(not(standard_abi))]
    pub hidden: [u32; 2],
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    #[cfg(standard_abi)]
    pub hidden: [u32; 5],
}

pub type MPI_F08_status = MPI_Status;

type State = *mut c_void;

pub type MPI_User_function = UserFunction<c_int>;
pub type MPI_User_function_c = UserFunction<MPI_Count>;
pub type UserFunction<C> =
    unsafe extern "C" fn(*mut c_void, *mut c_void, *mut C, *mut MPI_Datatype);

pub type MPI_Grequest_query_function = unsafe extern "C" fn(State, *mut MPI_Status) -> c_int;
pub type MPI_Grequest_free_function = unsafe extern "C" fn(State) -> c_int;
pub type MPI_Grequest_cancel_function = unsafe extern "C" fn(State, c_int) -> c_int;

pub type MPI_Copy_function = CopyFunction<MPI_Comm>;
pub type MPI_Comm_copy_attr_function = CopyFunction<MPI_Comm>;
pub type MPI_Type_copy_attr_function = CopyFunction<MPI_Datatype>;
pub type MPI_Win_copy_attr_function = CopyFunction<MPI_Win>;
pub type CopyFunction<H> =
    unsafe extern "C" fn(H, c_int, State, *mut c_void, *mut c_void, *mut c_int) -> c_int;

pub type MPI_Delete_function = DeleteFunction<MPI_Comm>;
pub type MPI_Comm_delete_attr_function = DeleteFunction<MPI_Comm>;
pub type MPI_Type_delete_attr_function = DeleteFunction<MPI_Datatype>;
pub type MPI_Win_delete_attr_function = DeleteFunction<MPI_Win>;
pub type DeleteFunction<H> = unsafe extern "C" fn(H, c_int, *mut c_void, State) -> c_int;

pub type MPI_Comm_errhandler_function = ErrhandlerFunction<MPI_Comm>;
pub type MPI_File_errhandler_function = ErrhandlerFunction<MPI_File>;
pub type MPI_Win_errhandler_function = ErrhandlerFunction<MPI_Win>;
pub type ErrhandlerFunction<H> = unsafe extern "C" fn(*mut H, *mut c_int, ...);
