//! Receives and probes.

use std::ffi::c_int;
use std::sync::Mutex;

use byway::Pattern;
use byway_pml::{Loan, UnexpectedMessage};
use byway_process::lock;

use crate::abi::*;
use crate::arguments::{Address, Count, InOut, Out};
use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::{Result, Subject};
use crate::handle::{Kept, Object, Ref, invalid, publish, table};
use crate::library::{Core, Library};
use crate::request::{self, Active, Patience};
use crate::status::{Status, StatusOut};

/// A receive whose arguments have been checked.
#[derive(Clone)]
pub(super) struct Incoming {
    library: Library,
    source: c_int,
    /// There is none for `MPI_PROC_NULL`.
    pub pattern: Option<Pattern>,
    buffer: Buffer,
}

impl Incoming {
    pub fn new(
        (buf, count, datatype): (Address, Count, Option<Ref<Datatype>>),
        (source, tag, comm): (c_int, c_int, Ref<Comm>),
    ) -> Result<Self> {
        let (pattern, buffer) =
            (comm.from(source, tag)?, Buffer::of_message(buf, count, datatype)?);
        Ok(Self { library: comm.library, source, pattern, buffer })
    }

    pub fn start(&self) -> Result<Active> {
        let Some(pattern) = self.pattern else { return Ok(Active::done(Status::FROM_NOBODY)) };
        let Buffer { convertor, description } = self.buffer.clone();
        // SAFETY: the program lends its buffer until the receive is complete, and the result keeps the description.
        let id =
            self.library.with(|core| unsafe { core.receive(pattern, convertor, Loan::Firm) })?;
        Ok(Active::receive(id, self.source, description))
    }
}

pub fn recv(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    source: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    status: StatusOut,
) -> Result {
    let receive = Incoming::new((buf, count, datatype), (source, tag, comm))?;
    status.report(receive.start()?.finish(comm.library, Some(comm))?)
}

pub fn irecv(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    source: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    let receive = Incoming::new((buf, count, datatype), (source, tag, comm))?;
    request.give(receive.start()?.request(comm.library, comm.handle())?)
}

pub fn recv_init(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    source: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    let receive = Incoming::new((buf, count, datatype), (source, tag, comm))?;
    request.give(request::persistent(comm.library, comm.handle(), move || receive.start())?)
}

/// Has `look` find a message, and reports its status. It gives nothing if a test has found none, and nothing within
/// that if the source is `MPI_PROC_NULL`.
fn search<T>(
    (source, tag, comm): (c_int, c_int, &Comm),
    (patience, status): (Patience, StatusOut),
    look: impl Fn(&mut Core, Pattern) -> Option<byway::Result<(byway::Status, T)>>,
) -> Result<Option<Option<T>>> {
    let Some(pattern) = comm.from(source, tag)? else {
        status.set(Status::FROM_NOBODY);
        return Ok(Some(None));
    };
    let found = patience.attend(comm.library, |core| {
        let loss = (source == MPI_ANY_SOURCE).then(|| comm.lost_source(core)).flatten();
        look(core, pattern).or(loss.map(Err))
    })?;
    Ok(found.transpose()?.map(|(message, found)| {
        let source = if source == MPI_ANY_SOURCE { comm.rank_of(message.source) } else { source };
        status.set(Status::of_message(source, &message));
        Some(found)
    }))
}

fn peek(core: &mut Core, pattern: Pattern) -> Option<byway::Result<(byway::Status, ())>> {
    Some(core.probe(pattern)?.map(|it| (it, ())))
}

pub fn probe(source: c_int, tag: c_int, comm: Ref<Comm>, status: StatusOut) -> Result {
    search((source, tag, &comm.keep()), (Patience::Wait, status), peek).map(drop)
}

pub fn iprobe(
    source: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    flag: Out<c_int>,
    status: StatusOut,
) -> Result {
    flag.give(search((source, tag, &comm), (Patience::Test, status), peek)?.is_some())
}

/// A message that a matched probe has taken, until it is received.
struct Message {
    claimed: Mutex<Option<UnexpectedMessage>>,
    comm: Kept<Comm>,
}

impl Object for Message {
    type Handle = MPI_Message;
    table!(Message);
}

fn claim(
    (source, tag, comm): (c_int, c_int, Kept<Comm>),
    how: (Patience, StatusOut),
) -> Result<Option<MPI_Message>> {
    let take = |core: &mut Core, pattern| Some(core.claim(pattern)?.map(|it| (it.status(), it)));
    search((source, tag, &comm), how, take)?
        .map(|found| match found {
            Some(message) => publish(Message { claimed: Some(message).into(), comm }),
            None => Ok(MPI_MESSAGE_NO_PROC),
        })
        .transpose()
}

pub fn mprobe(
    source: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    message: Out<MPI_Message>,
    status: StatusOut,
) -> Result {
    let claimed = claim((source, tag, comm.keep()), (Patience::Wait, status))?;
    message.give(claimed.unwrap_or(MPI_MESSAGE_NULL))
}

pub fn improbe(
    source: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    flag: Out<c_int>,
    message: Out<MPI_Message>,
    status: StatusOut,
) -> Result {
    let claimed = claim((source, tag, comm.keep()), (Patience::Test, status))?;
    flag.set(claimed.is_some());
    message.give(claimed.unwrap_or(MPI_MESSAGE_NULL))
}

/// Starts to receive a claimed message. The result keeps its communicator, and comes with that as a subject.
fn receive_claimed(
    library: Library,
    (buf, count, datatype): (Address, Count, Option<Ref<Datatype>>),
    handle: InOut<MPI_Message>,
) -> Result<(Active, Option<Kept<Comm>>)> {
    if handle.get() == MPI_MESSAGE_NO_PROC {
        handle.set(MPI_MESSAGE_NULL);
        return Ok((Active::done(Status::FROM_NOBODY), None));
    }
    let message = Ref::<Message>::named(handle.get(), &"message")?;
    let Buffer { convertor, description } = Buffer::of_message(buf, count, datatype)
        .map_err(|error| error.on(message.comm.handle().into()))?;
    let message = message.take_back()?;
    let claimed = lock(&message.claimed).take().ok_or_else(|| invalid(handle.get(), &"message"))?;
    handle.set(MPI_MESSAGE_NULL);
    let source = message.comm.rank_of(claimed.status().source);
    let id = library.worker().with(|core| {
        // SAFETY: the program lends its buffer until the receive is complete, and the result keeps the description.
        let id = unsafe { core.receive_claimed(claimed, convertor, Loan::Firm) };
        // Programs expect one test to see that a matched receive from their own rank is done.
        core.settle_loopback(id);
        id
    })?;
    let keep = std::sync::Arc::new((description, message.comm.clone()));
    Ok((Active::receive(id, source, Some(keep)), Some(message.comm.clone())))
}

fn subject_of(comm: &Option<Kept<Comm>>) -> Subject {
    comm.as_ref().map_or(Subject::None, |it| it.handle().into())
}

pub fn mrecv(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    message: InOut<MPI_Message>,
    status: StatusOut,
) -> Result {
    let library = Library::get()?;
    let (receive, comm) = receive_claimed(library, (buf, count, datatype), message)?;
    let result = status.report(receive.finish(library, None)?);
    result.map_err(|error| error.on(subject_of(&comm)).keeping(comm))
}

pub fn imrecv(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    message: InOut<MPI_Message>,
    request: Out<MPI_Request>,
) -> Result {
    let library = Library::get()?;
    let (receive, comm) = receive_claimed(library, (buf, count, datatype), message)?;
    request.give(receive.request(library, subject_of(&comm))?)
}
