//! Attribute keys, and the attributes of communicators.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use crate::abi::*;
use crate::arguments::{Address, Callback, InOut, Out};
use crate::attributes::{self, Keyval};
use crate::codes;
use crate::comm::Comm;
use crate::error::Result;
use crate::handle::Ref;
use crate::library::Library;

pub use self::{
    comm_create_keyval as keyval_create, comm_delete_attr as attr_delete,
    comm_free_keyval as keyval_free, comm_get_attr as attr_get, comm_set_attr as attr_put,
};

macro_rules! keyvals {
    ($($handle:ty: $create:ident, $free:ident;)*) => {$(
        pub fn $create(
            copy: Option<Callback<CopyFunction<$handle>>>,
            delete: Option<Callback<DeleteFunction<$handle>>>,
            keyval: Out<c_int>,
            state: Address,
        ) -> Result {
            keyval.give(Keyval::create(copy.map(|it| it.0), delete.map(|it| it.0), state)?)
        }

        pub fn $free(keyval: InOut<c_int>) -> Result {
            // Delete functions often free their own key, which is harmless for as long as some attribute has it.
            let _freed_before = Keyval::find(keyval.get(), <$handle>::NOUN)?.take_back();
            keyval.set(MPI_KEYVAL_INVALID);
            Ok(())
        }
    )*};
}

keyvals! {
    MPI_Comm: comm_create_keyval, comm_free_keyval;
    MPI_Datatype: type_create_keyval, type_free_keyval;
    MPI_Win: win_create_keyval, win_free_keyval;
}

/// Where the value of a predefined attribute is. Every communicator has them, as programs expect.
pub(super) fn predefined(library: Library, keyval: c_int) -> Option<*const c_int> {
    static SIZE: OnceLock<c_int> = OnceLock::new();
    Some(match keyval {
        MPI_TAG_UB => &c_int::MAX,
        MPI_HOST => &MPI_PROC_NULL,
        MPI_IO => &MPI_ANY_SOURCE,
        MPI_WTIME_IS_GLOBAL | MPI_APPNUM => &0,
        MPI_UNIVERSE_SIZE => SIZE.get_or_init(|| library.world().size() as c_int),
        MPI_LASTUSEDCODE => codes::LAST_USED.as_ptr(),
        _ => return None,
    })
}

pub fn comm_get_attr(
    comm: Ref<Comm>,
    keyval: c_int,
    value: Out<*mut c_void>,
    flag: Out<c_int>,
) -> Result {
    match predefined(comm.library, keyval) {
        Some(place) => attributes::give(Some(place.cast_mut().cast()), value, flag),
        None => comm.attributes.get(keyval, value, flag),
    }
}

pub fn comm_set_attr(comm: Ref<Comm>, keyval: c_int, value: Address) -> Result {
    comm.attributes.set(comm.handle(), keyval, value)
}

pub fn comm_delete_attr(comm: Ref<Comm>, keyval: c_int) -> Result {
    comm.attributes.delete(comm.handle(), keyval)
}
