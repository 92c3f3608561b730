//! The commonest sends and receives: of a predefined datatype in the host's memory, with a rank and a tag.
//!
//! An entry point tries its shortcut first. That gives nothing, and has done nothing, unless every argument is valid and
//! ordinary. Otherwise it jumps to a function that is the engine's fast path, with most arguments still in the registers
//! that they came in. Such a function has C's convention, whose promise not to unwind is what allows a jump.
//!
//! # Safety
//! Each shortcut's arguments must be those of its call.

#![allow(improper_ctypes_definitions, reason = "C never calls these")]

mod windows;

use std::ffi::{c_int, c_void};

use byway::{Envelope, Pattern, Peer, Target};
use byway_btl::Convertor;
use byway_pml::{Loan, Mode, OpId, Started};

pub use self::windows::{compare_and_swap, fetch_and_op, get, put};
use crate::abi::*;
use crate::arguments::is_special;
use crate::boundary::run;
use crate::comm::{Comm, Traffic};
use crate::datatype::Element;
use crate::error::Result;
use crate::handle::Ref;
use crate::library::Library;
use crate::request::{self, Work};
use crate::status::{Outcome, Status, StatusOut};
use crate::{gpu, task};

/// A message of up to this many bytes is short. Told so, the compiler leaves much out of its path.
const SHORT: usize = 32;
const ANY: usize = isize::MAX as usize;

/// Whether an address is sure to be in the host's memory.
#[inline(always)]
fn is_ordinary(address: *const c_void) -> bool {
    !is_special(address) && gpu::is_ruled_out()
}

/// The bytes in a message, and its communicator.
#[inline(always)]
fn check<'a>(
    (buf, count, datatype): (*const c_void, c_int, MPI_Datatype),
    (rank, tag, comm): (c_int, c_int, MPI_Comm),
) -> Option<(usize, Ref<'a, Comm>)> {
    (is_ordinary(buf) && count | tag >= 0).then_some(())?;
    let comm = Ref::<Comm>::look_up(comm).filter(|it| it.peer(rank).is_some())?;
    Some((Element::dense_size(datatype)? * count as u32 as usize, comm))
}

/// # Safety
/// The rank must have been [checked](check).
#[inline(always)]
unsafe fn peer(comm: &Comm, rank: c_int) -> Peer {
    // SAFETY: passed on to the caller.
    unsafe { comm.peer(rank).unwrap_unchecked() }
}

/// # Safety
/// The arguments must have been [checked](check), and the length must be at most `LONGEST`.
#[inline(always)]
unsafe fn outgoing<const LONGEST: usize>(
    (buf, len): (*const c_void, usize),
    (dest, tag, comm): (c_int, c_int, &Comm),
) -> (Envelope, Convertor) {
    // SAFETY: passed on to the caller.
    unsafe {
        std::hint::assert_unchecked(len <= LONGEST);
        let envelope = comm.envelope(peer(comm, dest), Traffic::Program, tag as u32);
        (envelope, Convertor::contiguous(buf.cast_mut().cast(), len))
    }
}

/// # Safety
/// The arguments must have been [checked](check).
#[inline(always)]
unsafe fn incoming(
    (buf, len): (*mut c_void, usize),
    (source, tag, comm): (c_int, c_int, &Comm),
) -> (Pattern, Convertor) {
    // SAFETY: passed on to the caller.
    let pattern = comm.pattern(unsafe { peer(comm, source) }, Traffic::Program, tag as u32);
    (pattern, Convertor::contiguous(buf.cast(), len))
}

#[inline(always)]
pub unsafe fn send(
    buf: *const c_void,
    count: c_int,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    handle: MPI_Comm,
) -> Option<c_int> {
    let (len, comm) = check((buf, count, datatype), (dest, tag, handle))?;
    // SAFETY: the arguments are checked, and the program lends its data.
    Some(unsafe {
        match len <= SHORT {
            true => send_checked::<SHORT>(buf, len, comm, dest, tag, handle),
            false => send_checked::<ANY>(buf, len, comm, dest, tag, handle),
        }
    })
}

#[inline(never)]
unsafe extern "C" fn send_checked<const LONGEST: usize>(
    buf: *const c_void,
    len: usize,
    comm: Ref<Comm>,
    dest: c_int,
    tag: c_int,
    handle: MPI_Comm,
) -> c_int {
    // SAFETY: passed on to the caller.
    let (envelope, data) = unsafe { outgoing::<LONGEST>((buf, len), (dest, tag, &comm)) };
    let library = comm.library;
    run(
        "MPI_Send",
        handle,
        #[inline(always)]
        || {
            let mut entered = library.worker().enter()?;
            // SAFETY: the caller lends the data until this returns.
            match unsafe { entered.core().send(envelope, data, Mode::Blocking, Loan::Firm) }? {
                Started::Done => Ok(()),
                Started::Pending(id) => {
                    drop(entered);
                    finish_sending(library, id)
                }
            }
        },
    )
}

#[inline(never)]
fn finish_sending(library: Library, id: OpId) -> Result {
    Ok(task::finish(library, id)?.map(drop)?)
}

#[inline(always)]
pub unsafe fn isend(
    buf: *const c_void,
    count: c_int,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    handle: MPI_Comm,
    request: *mut MPI_Request,
) -> Option<c_int> {
    let (len, comm) = check((buf, count, datatype), (dest, tag, handle))?;
    // SAFETY: the arguments are checked, and the program lends its data and the place.
    Some(unsafe {
        match (len <= SHORT, request.as_mut()?) {
            (true, request) => isend_checked::<SHORT>(buf, len, comm, dest, tag, handle, request),
            (false, request) => isend_checked::<ANY>(buf, len, comm, dest, tag, handle, request),
        }
    })
}

#[inline(never)]
unsafe extern "C" fn isend_checked<const LONGEST: usize>(
    buf: *const c_void,
    len: usize,
    comm: Ref<Comm>,
    dest: c_int,
    tag: c_int,
    handle: MPI_Comm,
    request: &mut MPI_Request,
) -> c_int {
    // SAFETY: passed on to the caller.
    let (envelope, data) = unsafe { outgoing::<LONGEST>((buf, len), (dest, tag, &comm)) };
    run(
        "MPI_Isend",
        handle,
        #[inline(always)]
        || {
            let mut entered = comm.library.worker().enter()?;
            let core = &mut entered.core();
            // SAFETY: the caller lends the data until the request is complete.
            *request = match unsafe { core.send(envelope, data, Mode::NonBlocking, Loan::Firm) }? {
                Started::Done => request::COMPLETE,
                Started::Pending(id) => request::add_in(core, Work::Operation(id), handle)?,
            };
            Ok(())
        },
    )
}

#[inline(always)]
pub unsafe fn recv(
    buf: *mut c_void,
    count: c_int,
    datatype: MPI_Datatype,
    source: c_int,
    tag: c_int,
    handle: MPI_Comm,
    status: *mut MPI_Status,
) -> Option<c_int> {
    task::are_none().then_some(())?;
    let (len, comm) = check((buf, count, datatype), (source, tag, handle))?;
    // SAFETY: the arguments are checked, and the program lends its buffer and its status.
    Some(unsafe {
        match StatusOut::new(status) {
            status if status.is_wanted() => {
                recv_with_status(buf, len, comm, source, tag, handle, status)
            }
            _ => recv_checked(buf, len, comm, source, tag, handle),
        }
    })
}

/// # Safety
/// The arguments must have been [checked](check), and the buffer must be writable.
#[inline(always)]
unsafe fn receive(
    bytes: (*mut c_void, usize),
    from: (c_int, c_int, &Comm),
) -> byway::Result<byway::Status> {
    // SAFETY: passed on to the caller.
    unsafe {
        let (pattern, buffer) = incoming(bytes, from);
        from.2.library.worker().receive_inline(pattern, Target::from_convertor(buffer))
    }
}

#[inline(never)]
unsafe extern "C" fn recv_checked(
    buf: *mut c_void,
    len: usize,
    comm: Ref<Comm>,
    source: c_int,
    tag: c_int,
    handle: MPI_Comm,
) -> c_int {
    // SAFETY: passed on to the caller.
    let outcome = unsafe { receive((buf, len), (source, tag, &comm)) };
    run("MPI_Recv", handle, || Ok(outcome.map(drop)?))
}

#[inline(never)]
unsafe extern "C" fn recv_with_status(
    buf: *mut c_void,
    len: usize,
    comm: Ref<Comm>,
    source: c_int,
    tag: c_int,
    handle: MPI_Comm,
    status: StatusOut,
) -> c_int {
    // SAFETY: passed on to the caller.
    match unsafe { receive((buf, len), (source, tag, &comm)) } {
        Ok(message) => {
            status.set(Status::of_message(source, &message));
            MPI_SUCCESS
        }
        Err(error) => run("MPI_Recv", handle, || report_failure(error, source, status)),
    }
}

#[cold]
#[inline(never)]
fn report_failure(error: byway::Error, source: c_int, status: StatusOut) -> Result {
    status.report(Outcome::of(Err(error), |_| source))
}

#[inline(always)]
pub unsafe fn irecv(
    buf: *mut c_void,
    count: c_int,
    datatype: MPI_Datatype,
    source: c_int,
    tag: c_int,
    handle: MPI_Comm,
    request: *mut MPI_Request,
) -> Option<c_int> {
    let (len, comm) = check((buf, count, datatype), (source, tag, handle))?;
    // SAFETY: the arguments are checked, and the program lends its buffer and the place.
    unsafe { Some(irecv_checked(buf, len, comm, source, tag, handle, request.as_mut()?)) }
}

#[inline(never)]
unsafe extern "C" fn irecv_checked(
    buf: *mut c_void,
    len: usize,
    comm: Ref<Comm>,
    source: c_int,
    tag: c_int,
    handle: MPI_Comm,
    request: &mut MPI_Request,
) -> c_int {
    // SAFETY: passed on to the caller.
    let (pattern, buffer) = unsafe { incoming((buf, len), (source, tag, &comm)) };
    run(
        "MPI_Irecv",
        handle,
        #[inline(always)]
        || {
            let mut entered = comm.library.worker().enter()?;
            let core = &mut entered.core();
            // SAFETY: the caller lends the buffer until the request is complete.
            let id = unsafe { core.receive(pattern, buffer, Loan::Firm) }?;
            *request = request::add_in(core, Work::Receive(id, source), handle)?;
            Ok(())
        },
    )
}
