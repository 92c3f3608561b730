//! Waiting for requests, and testing them.
//!
//! A plain send or receive that has succeeded is finished inside the engine, as soon as it is seen. Any other request
//! is only seen to be complete there, and is [finished](finish) outside, where the program's functions may run.

use std::cell::Cell;
use std::sync::Arc;

use super::table::{COMPLETE, Slot, Table, in_table, with_table};
use super::{Active, Work};
use crate::abi::*;
use crate::codes;
use crate::error::{Error, Result};
use crate::library::{Core, Library};
use crate::status::{Status, StatusOut};
use crate::task;

type Request = Cell<MPI_Request>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    Wait,
    Test,
}

impl Patience {
    /// Waits until `ready` yields something, or tests whether it does.
    #[inline(always)]
    pub fn attend<T>(
        self,
        library: Library,
        ready: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        match self {
            Self::Wait => task::wait(library, ready).map(Some),
            Self::Test => task::test(library, ready),
        }
    }
}

/// What becomes of a request that is found to be complete.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Afterwards {
    /// It is freed, or made inactive if it is persistent.
    Release,
    /// It stays as it is.
    Keep,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It is null or inactive.
    Idle,
    Pending,
    /// A handle that is not valid counts as complete, so that finishing it gives the error.
    Complete,
}

#[inline(always)]
fn state(core: &mut Core, table: &mut Table, handle: MPI_Request) -> State {
    let Some(slot) = table.find(handle) else {
        return if handle == MPI_REQUEST_NULL { State::Idle } else { State::Complete };
    };
    slot.work.heed_losses(core, || slot.comm());
    let is_complete = match slot.work {
        Work::Inactive => return State::Idle,
        Work::Operation(id) | Work::Receive(id, _) => !core.is_pending(id),
        Work::Custom => slot.custom().is_none_or(|it| it.is_complete(core)),
    };
    if is_complete { State::Complete } else { State::Pending }
}

/// The state of each request, if any has failed.
#[cold]
fn states_after_failure(
    core: &mut Core,
    table: &mut Table,
    requests: &[Request],
) -> Option<Vec<State>> {
    let states = Vec::from_iter(requests.iter().map(|it| state(core, table, it.get())));
    let has_failed = |request: &Request| match table.find(request.get()) {
        Some(Slot { work: Work::Operation(id) | Work::Receive(id, _), .. }) => core.has_failed(*id),
        slot => slot.is_some_and(|it| it.custom().is_some_and(|it| it.has_failed())),
    };
    let mut complete =
        requests.iter().zip(&states).filter(|it| *it.1 == State::Complete).map(|it| it.0);
    complete.any(has_failed).then_some(states)
}

/// Releases a request if it is plain and has succeeded, and says whether it has.
#[inline(always)]
fn release_quickly(core: &mut Core, table: &mut Table, request: &Request, to: StatusOut) -> bool {
    let handle = request.get();
    if handle == COMPLETE {
        to.set(Status::EMPTY);
    } else {
        let Some(slot) = table.find(handle).filter(|it| it.extra.is_none()) else { return false };
        let (Work::Operation(id) | Work::Receive(id, _)) = slot.work else { return false };
        let Some(message) = core.take_success(id) else { return false };
        if to.is_wanted() {
            to.set(match slot.work {
                Work::Receive(_, source @ 0..) => Status::of_message(source, &message),
                work => work.outcome(Ok(message), slot.comm().as_deref()).status,
            });
        }
        std::mem::forget(table.remove(handle));
    }
    request.set(MPI_REQUEST_NULL);
    true
}

/// Reports on a request that is not pending.
#[inline(never)]
fn finish(library: Library, request: &Request, to: StatusOut, afterwards: Afterwards) -> Result {
    let handle = request.get();
    let is_released = afterwards == Afterwards::Release;
    if handle == MPI_REQUEST_NULL || handle == COMPLETE {
        if handle == COMPLETE {
            to.set(Status::EMPTY)
        } else {
            to.set_empty()
        }
        is_released.then(|| request.set(MPI_REQUEST_NULL));
        return Ok(());
    }
    // The core gives an outcome only once, so the request keeps it from here on.
    let (subject, custom, _over) = with_table(library, |core, table| {
        let slot = table.get(handle)?;
        let mut over = None;
        if let Work::Operation(id) | Work::Receive(id, _) = slot.work
            && let Some(outcome) = core.take(id)
        {
            let outcome = slot.work.outcome(outcome, slot.comm().as_deref());
            over = Some(slot.replace(Active::custom(Arc::new(outcome))));
        }
        Ok((slot.subject, slot.custom().cloned(), over))
    })?;
    let Some(custom) = custom else {
        to.set_empty();
        return Ok(());
    };
    let mut result = to.report(custom.outcome());
    if is_released {
        let (_work, extra) = with_table(library, |_, table| {
            let slot = table.get(handle)?;
            let work = slot.replace(Active::INACTIVE);
            if slot.extra.as_ref().is_some_and(|it| it.restart.is_some()) {
                return Ok((work, None));
            }
            request.set(MPI_REQUEST_NULL);
            Ok((work, table.remove(handle)?))
        })?;
        result = custom.release().and(result);
        // The error handler is that of the communicator, which this may be the last to keep.
        let comm = extra.and_then(|it| it.comm);
        result = result.map_err(|error| error.keeping(comm));
    }
    result.map_err(|error| error.on(subject))
}

#[inline(always)]
fn attend<T>(
    (library, patience): (Library, Patience),
    mut ready: impl FnMut(&mut Core, &mut Table) -> Option<T>,
) -> Result<Option<T>> {
    patience.attend(
        library,
        #[inline(always)]
        |core| in_table(core, &mut ready),
    )
}

/// Finishes several requests, whose statuses follow each other. If any has failed, each status gets an error code.
fn finish_each<'a>(
    library: Library,
    requests: impl Iterator<Item = (usize, &'a Request)>,
    (to, count): (StatusOut, usize),
    afterwards: Afterwards,
) -> Result {
    let mut first: Option<Error> = None;
    for (at, request) in requests {
        if let Err(error) = finish(library, request, to.at(at), afterwards) {
            if first.is_none() {
                (0..count).for_each(|at| to.at(at).set_error(MPI_SUCCESS));
            }
            to.at(at).set_error(codes::of(&error, "A request"));
            first.get_or_insert(error);
        }
    }
    first.map_or(Ok(()), |error| Err(error.in_status()))
}

/// Finishes the requests once all are complete, or once any has failed, since the rest might then wait for ever. It says
/// whether all were complete, and the result is their own.
#[inline(always)]
pub fn finish_all(
    how: (Library, Patience),
    requests: &[Request],
    to: StatusOut,
    afterwards: Afterwards,
) -> Result<(bool, Result)> {
    // A test must leave them all as they are, unless it finishes them.
    let is_eager = how.1 == Patience::Wait && afterwards == Afterwards::Release;
    let (mut next, mut failures_seen, mut left, mut pending) = (0, 0, Vec::new(), Vec::new());
    let found = attend(how, |core, table| {
        while let Some(request) = requests.get(next) {
            if !(is_eager && release_quickly(core, table, request, to.at(next))) {
                if state(core, table, request.get()) == State::Pending {
                    (std::mem::replace(&mut failures_seen, core.failures()) != failures_seen)
                        .then_some(())?;
                    let states = states_after_failure(core, table, requests)?;
                    for (at, &state) in states.iter().enumerate().skip(next) {
                        if state == State::Pending { pending.push(at) } else { left.push(at) }
                    }
                    break;
                }
                left.push(next);
            }
            next += 1;
        }
        Some(())
    })?;
    if found.is_none() || left.is_empty() {
        return Ok((found.is_some(), Ok(())));
    }
    let left = left.into_iter().map(|at| (at, &requests[at]));
    let result = finish_each(how.0, left, (to, requests.len()), afterwards);
    pending.iter().for_each(|&at| to.at(at).set_error(MPI_ERR_PENDING));
    Ok((pending.is_empty(), result))
}

/// Finishes one request, unless all that are active are pending. With none active it gives no index. The result is the
/// request's own.
#[inline(always)]
pub fn finish_any(
    how: (Library, Patience),
    requests: &[Request],
    to: StatusOut,
    afterwards: Afterwards,
) -> Result<Option<(Option<usize>, Result)>> {
    let found = attend(how, |core, table| {
        let mut is_any_pending = false;
        for (at, request) in requests.iter().enumerate() {
            if afterwards == Afterwards::Release && release_quickly(core, table, request, to) {
                return Some(Some((at, true)));
            }
            match state(core, table, request.get()) {
                State::Complete => return Some(Some((at, false))),
                state => is_any_pending |= state == State::Pending,
            }
        }
        (!is_any_pending).then_some(None)
    })?;
    Ok(found.map(|found| match found {
        Some((at, true)) => (Some(at), Ok(())),
        Some((at, false)) => (Some(at), finish(how.0, &requests[at], to, afterwards)),
        None => {
            to.set_empty();
            (None, Ok(()))
        }
    }))
}

/// Finishes the requests that are complete, and gives their indices, unless none is active.
pub fn finish_some(
    how: (Library, Patience),
    requests: &[Request],
    to: StatusOut,
    afterwards: Afterwards,
) -> Result<(Option<Vec<usize>>, Result)> {
    let found = attend(how, |core, table| {
        let (mut complete, mut left, mut is_any_pending) = (Vec::new(), Vec::new(), false);
        for (at, request) in requests.iter().enumerate() {
            let to = to.at(complete.len());
            if afterwards == Afterwards::Keep || !release_quickly(core, table, request, to) {
                match state(core, table, request.get()) {
                    State::Complete => left.push((complete.len(), request)),
                    state => {
                        is_any_pending |= state == State::Pending;
                        continue;
                    }
                }
            }
            complete.push(at);
        }
        (!complete.is_empty() || !is_any_pending).then_some((complete, left))
    })?;
    let Some((complete, left)) = found else { return Ok((Some(Vec::new()), Ok(()))) };
    let result = finish_each(how.0, left.into_iter(), (to, complete.len()), afterwards);
    Ok((Some(complete).filter(|it| !it.is_empty()), result))
}
