//! Starting, completing, cancelling and freeing requests.

use std::cell::Cell;
use std::ffi::c_int;

use crate::abi::*;
use crate::arguments::{Array, Count, InOut, Out};
use crate::error::Result;
use crate::library::Library;
use crate::request::Afterwards::{self, Keep, Release};
use crate::request::Patience::{self, Test, Wait};
use crate::request::{self, finish_all, finish_any, finish_some};
use crate::status::StatusOut;

type Requests<'a> = Array<'a, MPI_Request>;

/// Finishes one request, and tells `report` whether it did, and which.
#[inline(always)]
fn any(
    (patience, afterwards): (Patience, Afterwards),
    requests: &[Cell<MPI_Request>],
    status: StatusOut,
    report: impl FnOnce(bool, c_int),
) -> Result {
    let found = finish_any((Library::get()?, patience), requests, status, afterwards)?;
    let index = found.as_ref().and_then(|it| it.0);
    report(found.is_some(), index.map_or(MPI_UNDEFINED, |it| it as c_int));
    found.map_or(Ok(()), |it| it.1)
}

fn some(
    (patience, afterwards): (Patience, Afterwards),
    requests: &[Cell<MPI_Request>],
    (count, indices, statuses): (Out<c_int>, Array<c_int>, StatusOut),
) -> Result {
    let indices = indices.cells(requests.len())?;
    let (found, result) = finish_some((Library::get()?, patience), requests, statuses, afterwards)?;
    count.set(found.as_ref().map_or(MPI_UNDEFINED, |it| it.len() as c_int));
    indices.iter().zip(found.iter().flatten()).for_each(|(to, &at)| to.set(at as c_int));
    result
}

fn test_all(
    afterwards: Afterwards,
    requests: &[Cell<MPI_Request>],
    flag: Out<c_int>,
    statuses: StatusOut,
) -> Result {
    let (are_complete, result) =
        finish_all((Library::get()?, Test), requests, statuses, afterwards)?;
    flag.set(are_complete);
    result
}

pub fn wait(request: InOut<MPI_Request>, status: StatusOut) -> Result {
    any((Wait, Release), std::slice::from_ref(request), status, |_, _| ())
}

pub fn test(request: InOut<MPI_Request>, flag: Out<c_int>, status: StatusOut) -> Result {
    any((Test, Release), std::slice::from_ref(request), status, |is_done, _| flag.set(is_done))
}

pub fn request_get_status(request: MPI_Request, flag: Out<c_int>, status: StatusOut) -> Result {
    any((Test, Keep), &[request.into()], status, |is_done, _| flag.set(is_done))
}

pub fn waitany(count: Count, requests: Requests, index: Out<c_int>, status: StatusOut) -> Result {
    any((Wait, Release), requests.cells(count.0)?, status, |_, at| index.set(at))
}

pub fn testany(
    count: Count,
    requests: Requests,
    index: Out<c_int>,
    flag: Out<c_int>,
    status: StatusOut,
) -> Result {
    let report = |is_done, at| _ = (flag.set(is_done), index.set(at));
    any((Test, Release), requests.cells(count.0)?, status, report)
}

pub fn request_get_status_any(
    count: Count,
    requests: Requests,
    index: Out<c_int>,
    flag: Out<c_int>,
    status: StatusOut,
) -> Result {
    let report = |is_done, at| _ = (flag.set(is_done), index.set(at));
    any((Test, Keep), requests.cells(count.0)?, status, report)
}

pub fn waitall(count: Count, requests: Requests, statuses: StatusOut) -> Result {
    finish_all((Library::get()?, Wait), requests.cells(count.0)?, statuses, Release)?.1
}

pub fn testall(count: Count, requests: Requests, flag: Out<c_int>, statuses: StatusOut) -> Result {
    test_all(Release, requests.cells(count.0)?, flag, statuses)
}

pub fn request_get_status_all(
    count: Count,
    requests: Requests,
    flag: Out<c_int>,
    statuses: StatusOut,
) -> Result {
    test_all(Keep, requests.cells(count.0)?, flag, statuses)
}

pub fn waitsome(
    count: Count,
    requests: Requests,
    outcount: Out<c_int>,
    indices: Array<c_int>,
    statuses: StatusOut,
) -> Result {
    some((Wait, Release), requests.cells(count.0)?, (outcount, indices, statuses))
}

pub fn testsome(
    count: Count,
    requests: Requests,
    outcount: Out<c_int>,
    indices: Array<c_int>,
    statuses: StatusOut,
) -> Result {
    some((Test, Release), requests.cells(count.0)?, (outcount, indices, statuses))
}

pub fn request_get_status_some(
    count: Count,
    requests: Requests,
    outcount: Out<c_int>,
    indices: Array<c_int>,
    statuses: StatusOut,
) -> Result {
    some((Test, Keep), requests.cells(count.0)?, (outcount, indices, statuses))
}

pub fn start(request: InOut<MPI_Request>) -> Result {
    request::start(Library::get()?, request.get())
}

pub fn startall(count: Count, requests: Requests) -> Result {
    requests.cells(count.0)?.iter().try_for_each(start)
}

pub fn cancel(request: InOut<MPI_Request>) -> Result {
    request::cancel(Library::get()?, request.get())
}

pub fn request_free(request: InOut<MPI_Request>) -> Result {
    request::free(Library::get()?, request.replace(MPI_REQUEST_NULL))
}
