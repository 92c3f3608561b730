//! Opening and closing files, and their sizes, views, pointers and error handlers.

use std::ffi::{CStr, c_int};

use crate::abi::*;
use crate::arguments::{InOut, Out, TextOut};
use crate::boundary;
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::errhandler::{Errhandler, ErrhandlerSlot};
use crate::error::Result;
use crate::file::{self, File};
use crate::handle::{Ref, publish};
use crate::info::Info;
use crate::library::Library;

/// No hint is used.
type Hints<'a> = Option<Ref<'a, Info>>;

pub fn file_open(
    comm: Ref<Comm>,
    name: &CStr,
    mode: c_int,
    _: Hints,
    file: Out<MPI_File>,
) -> Result {
    file.set(MPI_FILE_NULL);
    file.give(publish(File::open(&comm, name, mode)?)?)
}

/// The file is closed even if that fails.
pub fn file_close(handle: InOut<MPI_File>) -> Result {
    let file = Ref::<File>::named(handle.get(), &"fh")?.take_back()?;
    handle.set(MPI_FILE_NULL);
    file.close().map_err(|error| error.keeping(file))
}

pub fn file_delete(name: &CStr, _: Hints) -> Result {
    File::delete(name)
}

/// It waits for no other rank.
pub fn file_sync(file: Ref<File>) -> Result {
    file.storage.sync()
}

pub fn file_get_size(file: Ref<File>, size: Out<i64>) -> Result {
    size.give(file.storage.size()?)
}

pub fn file_set_size(file: Ref<File>, size: i64) -> Result {
    file.resize(size, |storage, size| storage.set_size(size))
}

pub fn file_preallocate(file: Ref<File>, size: i64) -> Result {
    file.resize(size, |storage, size| storage.preallocate(size))
}

pub fn file_get_amode(file: Ref<File>, mode: Out<c_int>) -> Result {
    mode.give(file.mode.0)
}

pub fn file_get_group(file: Ref<File>, group: Out<MPI_Group>) -> Result {
    group.give(file.comm.processes().clone().publish()?)
}

pub fn file_get_info(_: Ref<File>, used: Out<MPI_Info>) -> Result {
    used.give(publish(Info::default())?)
}

pub fn file_set_info(_: Ref<File>, _: Hints) -> Result {
    Ok(())
}

pub fn file_get_atomicity(file: Ref<File>, flag: Out<c_int>) -> Result {
    flag.give(file.is_atomic())
}

pub fn file_set_atomicity(file: Ref<File>, is_atomic: bool) -> Result {
    file.set_atomic(is_atomic)
}

pub fn file_set_view(
    file: Ref<File>,
    displacement: i64,
    etype: Ref<Datatype>,
    filetype: Ref<Datatype>,
    representation: &CStr,
    _: Hints,
) -> Result {
    file.set_view(displacement, [etype, filetype], representation)
}

pub fn file_get_view(
    file: Ref<File>,
    displacement: Out<i64>,
    etype: Out<MPI_Datatype>,
    filetype: Out<MPI_Datatype>,
    representation: TextOut,
) -> Result {
    let view = file.view();
    representation.write_text(view.representation, MPI_MAX_DATAREP_STRING as usize)?;
    etype.set(view.etype.share());
    filetype.set(view.filetype.share());
    displacement.give(view.displacement)
}

pub fn file_get_type_extent(file: Ref<File>, datatype: Ref<Datatype>, extent: Out<i64>) -> Result {
    file.view().converts(&datatype)?;
    extent.give(datatype.extent())
}

pub fn file_get_byte_offset(file: Ref<File>, position: i64, offset: Out<i64>) -> Result {
    offset.give(file.view().byte_offset(position)?)
}

pub fn file_get_position(file: Ref<File>, position: Out<i64>) -> Result {
    position.give(file.position())
}

pub fn file_get_position_shared(file: Ref<File>, position: Out<i64>) -> Result {
    position.give(file.shared_position()?)
}

pub fn file_seek(file: Ref<File>, offset: i64, whence: c_int) -> Result {
    file.seek(offset, whence)
}

pub fn file_seek_shared(file: Ref<File>, offset: i64, whence: c_int) -> Result {
    file.seek_shared(offset, whence)
}

fn slot(file: Option<Ref<'_, File>>) -> Result<&ErrhandlerSlot> {
    Library::get()?;
    Ok(file.map_or(&file::DEFAULT_ERRHANDLER, |it| &it.get().errhandler))
}

pub fn file_get_errhandler(file: Option<Ref<File>>, to: Out<MPI_Errhandler>) -> Result {
    slot(file)?.get(to)
}

pub fn file_set_errhandler(file: Option<Ref<File>>, handler: Ref<Errhandler>) -> Result {
    slot(file)?.set::<MPI_File>(handler)
}

pub fn file_call_errhandler(file: Option<Ref<File>>, code: c_int) -> Result {
    boundary::call_errhandler(
        "MPI_File_call_errhandler",
        file.map_or(MPI_FILE_NULL, Ref::handle),
        code,
    )
}
