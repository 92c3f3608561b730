//! Puts and gets. The commonest have [shortcuts](crate::shortcuts).

use std::ffi::c_int;

use crate::abi::*;
use crate::arguments::{Address, Count, Out};
use crate::buffer::Buffer;
use crate::datatype::Datatype;
use crate::error::Result;
use crate::handle::Ref;
use crate::window::{Remote, Win};

macro_rules! copies {
    ($($name:ident($($request:ident)?): $start:ident;)*) => {$(
        pub fn $name(
            address: Address,
            origin_count: Count,
            origin_datatype: Ref<Datatype>,
            rank: c_int,
            displacement: i64,
            count: Count,
            datatype: Ref<Datatype>,
            win: Ref<Win>,
            $($request: Out<MPI_Request>)?
        ) -> Result {
            let local = Buffer::new(address, origin_count, origin_datatype)?;
            let _pending = Remote { rank, displacement, count, datatype, win }.$start(local)?;
            $($request.set(_pending.request(win.handle())?);)?
            Ok(())
        }
    )*};
}

copies! {
    put(): put;
    get(): get;
    rput(request): put;
    rget(request): get;
}
