//! Reading and writing files.

use byway_process::lock;

use crate::abi::*;
use crate::arguments::{Address, Count, Out, Unused};
use crate::datatype::Datatype;
use crate::error::{Result, fail, require};
use crate::file::{File, Start};
use crate::handle::Ref;
use crate::request::Active;
use crate::status::{Status, StatusOut};

pub use self::{
    end as file_read_all_end, end as file_read_at_all_end, end as file_read_ordered_end,
    end as file_write_all_end, end as file_write_at_all_end, end as file_write_ordered_end,
};

const READ: bool = false;
const WRITE: bool = true;

type Access<'a> = &'a dyn Fn() -> Result<Status>;

fn blocking(_: Ref<File>, access: Access, status: StatusOut) -> Result {
    status.report(access().into())
}

fn immediate(file: Ref<File>, access: Access, request: Out<MPI_Request>) -> Result {
    request.set(MPI_REQUEST_NULL);
    request.give(Active::done(access()?).request(file.comm.library, file.handle())?)
}

fn begin(file: Ref<File>, access: Access) -> Result {
    require!(
        lock(&file.begun).is_none(),
        MPI_ERR_IO,
        "a split collective has begun on the file already"
    );
    *lock(&file.begun) = Some(access()?);
    Ok(())
}

pub fn end(file: Ref<File>, _buf: Unused, status: StatusOut) -> Result {
    let Some(begun) = lock(&file.begun).take() else {
        fail!(MPI_ERR_IO, "no split collective has begun on the file")
    };
    status.set(begun);
    Ok(())
}

/// A line has a form and its last parameter, then where the access starts, and the calls that read and write so.
macro_rules! accesses {
    ($($form:ident $last:tt $start:ident $offset:tt: $($read:ident $write:ident),+;)*) => {$($(
        accesses!(@one $read, READ, $form $last $start $offset);
        accesses!(@one $write, WRITE, $form $last $start $offset);
    )+)*};
    (@one $name:ident, $is_writing:ident, $form:ident($($last:ident: $kind:ty)?) $start:ident($($offset:ident)?)) => {
        pub fn $name(
            file: Ref<File>,
            $($offset: i64,)?
            buf: Address,
            count: Count,
            datatype: Ref<Datatype>,
            $($last: $kind)?
        ) -> Result {
            let access = || file.access(Start::$start$(($offset))?, (buf, count, datatype), $is_writing);
            $form(file, &access, $($last)?)
        }
    };
}

accesses! {
    blocking(status: StatusOut) At(offset): file_read_at file_write_at, file_read_at_all file_write_at_all;
    blocking(status: StatusOut) Own(): file_read file_write, file_read_all file_write_all;
    blocking(status: StatusOut) Shared(): file_read_shared file_write_shared;
    blocking(status: StatusOut) Ordered(): file_read_ordered file_write_ordered;
    immediate(to: Out<MPI_Request>) At(offset): file_iread_at file_iwrite_at, file_iread_at_all file_iwrite_at_all;
    immediate(to: Out<MPI_Request>) Own(): file_iread file_iwrite, file_iread_all file_iwrite_all;
    immediate(to: Out<MPI_Request>) Shared(): file_iread_shared file_iwrite_shared;
    begin() At(offset): file_read_at_all_begin file_write_at_all_begin;
    begin() Own(): file_read_all_begin file_write_all_begin;
    begin() Ordered(): file_read_ordered_begin file_write_ordered_begin;
}
