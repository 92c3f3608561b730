//! Buffered sends, and their buffers.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use byway_pml::{Mode, Started};
use byway_process::lock;

use super::sends::Outgoing;
use crate::abi::*;
use crate::arguments::{Address, Count, Out, Wide};
use crate::buffered::{Allowance, SHARED};
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::{Result, fail, require};
use crate::handle::Ref;
use crate::library::Library;
use crate::request::{self, Active};
use crate::status::Status;
use crate::task::{self, Task};

type Attached = Mutex<Option<Allowance>>;

fn send_a_copy(send: &Outgoing, comm: &Comm) -> Result {
    let (library, Some(_)) = (send.library, send.envelope) else { return Ok(()) };
    let allowance = lock(&comm.allowance).clone().or_else(|| lock(&SHARED).clone());
    let Some(allowance) = allowance else { fail!(MPI_ERR_BUFFER, "no buffer has been attached") };
    // Earlier messages may have left since their tasks were last polled.
    let reservation = allowance.reserve(send.data.len()).or_else(|_| {
        task::test(library, |_| None::<()>)?;
        task::test(library, |_| Some(()))?;
        allowance.reserve(send.data.len())
    })?;
    let copy = Outgoing { data: send.data.packed()?, ..*send };
    if let started @ Started::Pending(_) = copy.begin(Mode::Blocking)? {
        Task::spawn(library, async move {
            let _kept = (copy, reservation);
            task::completion(library, started).await.map(|()| Status::EMPTY)
        });
    }
    Ok(())
}

pub fn bsend(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
) -> Result {
    send_a_copy(&Outgoing::new((buf, count, datatype), (dest, tag, comm))?, &comm)
}

pub fn ibsend(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    bsend(buf, count, datatype, dest, tag, comm)?;
    request.give(request::COMPLETE)
}

pub fn bsend_init(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    let (send, kept) = (Outgoing::new((buf, count, datatype), (dest, tag, comm))?, comm.keep());
    let start = move || send_a_copy(&send, &kept).map(|()| Active::done(Status::EMPTY));
    request.give(request::persistent(comm.library, comm.handle(), start)?)
}

fn attach(to: &Attached, buffer: Address, size: i64) -> Result {
    let is_automatic = buffer.get::<u8>().addr() == MPI_BUFFER_AUTOMATIC;
    require!(is_automatic || size >= 0, MPI_ERR_ARG, "`size` is {size}, which is negative");
    let mut attached = lock(to);
    require!(attached.is_none(), MPI_ERR_BUFFER, "a buffer is attached already");
    *attached = Some(Allowance::new(buffer, size as usize));
    Ok(())
}

pub(super) fn flush(
    library: Library,
    attached: &Attached,
) -> impl Future<Output = Result<Status>> + use<> {
    let allowance = lock(attached).clone();
    async move {
        if let Some(allowance) = allowance {
            allowance.flush(library).await?;
        }
        Ok(Status::EMPTY)
    }
}

fn detach(library: Library, from: &Attached, address: Out<*mut c_void>, size: Wide) -> Result {
    task::block_on(library, flush(library, from))?;
    let allowance = lock(from).take();
    address.set(allowance.as_ref().map_or(std::ptr::null_mut(), |it| it.address.get()));
    size.give(Some(allowance.map_or(0, |it| it.size)))
}

pub fn buffer_attach(buffer: Address, size: i64) -> Result {
    attach(&SHARED, buffer, size)
}

pub fn buffer_detach(address: Out<*mut c_void>, size: Wide) -> Result {
    detach(Library::get()?, &SHARED, address, size)
}

pub fn buffer_flush() -> Result {
    let library = Library::get()?;
    task::block_on(library, flush(library, &SHARED)).map(drop)
}

pub fn buffer_iflush(request: Out<MPI_Request>) -> Result {
    let library = Library::get()?;
    request.give(Active::task(library, flush(library, &SHARED)).request(library, MPI_COMM_SELF)?)
}

pub fn comm_attach_buffer(comm: Ref<Comm>, buffer: Address, size: i64) -> Result {
    attach(&comm.allowance, buffer, size)
}

pub fn comm_detach_buffer(comm: Ref<Comm>, address: Out<*mut c_void>, size: Wide) -> Result {
    detach(comm.library, &comm.keep().allowance, address, size)
}

pub fn comm_flush_buffer(comm: Ref<Comm>) -> Result {
    task::block_on(comm.library, flush(comm.library, &comm.allowance)).map(drop)
}

pub fn comm_iflush_buffer(comm: Ref<Comm>, request: Out<MPI_Request>) -> Result {
    let flush = Active::task(comm.library, flush(comm.library, &comm.allowance));
    request.give(flush.request(comm.library, comm.handle())?)
}
