//! A send and a receive in one call.

use std::ffi::c_int;

use super::receives::Incoming;
use super::sends::Outgoing;
use crate::abi::*;
use crate::arguments::{Address, Count, Out};
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::Result;
use crate::handle::Ref;
use crate::request::Active;
use crate::status::{Outcome, StatusOut};

type Exchange = (Outgoing, Incoming);

/// An exchange in which the message that comes replaces the one that goes.
fn replacing(
    buffer: (Address, Count, Option<Ref<Datatype>>),
    (dest, sendtag): (c_int, c_int),
    (source, recvtag): (c_int, c_int),
    comm: Ref<Comm>,
) -> Result<Exchange> {
    let send = Outgoing::new(buffer, (dest, sendtag, comm))?;
    let receive = Incoming::new(buffer, (source, recvtag, comm))?;
    Ok((Outgoing { data: send.data.packed()?, ..send }, receive))
}

/// If the send has failed, no message may ever come, and the receive must give its buffer back.
fn both(sent: Result, received: Outcome) -> Outcome {
    Outcome { status: received.status, result: sent.and(received.result) }
}

fn run((send, receive): Exchange, comm: Ref<Comm>, status: StatusOut) -> Result {
    let (comm, receive) = (comm.keep(), receive.start()?);
    let sent = send.run().or_else(|error| receive.cancel(comm.library).and(Err(error)));
    status.report(both(sent, receive.finish(comm.library, Some(comm.as_ref()))?))
}

fn start((send, receive): Exchange, comm: Ref<Comm>) -> Result<MPI_Request> {
    let (library, kept, receive) = (comm.library, comm.keep(), receive.start()?);
    let exchange = Active::task(library, async move {
        let sent = async { send.start()?.outcome(library, None).await.result }.await;
        let sent = sent.or_else(|error| receive.cancel(library).and(Err(error)));
        both(sent, receive.outcome(library, Some(kept.as_ref())).await)
    });
    exchange.request(library, comm.handle())
}

pub fn sendrecv(
    sendbuf: Address,
    sendcount: Count,
    sendtype: Option<Ref<Datatype>>,
    dest: c_int,
    sendtag: c_int,
    recvbuf: Address,
    recvcount: Count,
    recvtype: Option<Ref<Datatype>>,
    source: c_int,
    recvtag: c_int,
    comm: Ref<Comm>,
    status: StatusOut,
) -> Result {
    let send = Outgoing::new((sendbuf, sendcount, sendtype), (dest, sendtag, comm))?;
    let receive = Incoming::new((recvbuf, recvcount, recvtype), (source, recvtag, comm))?;
    run((send, receive), comm, status)
}

pub fn isendrecv(
    sendbuf: Address,
    sendcount: Count,
    sendtype: Option<Ref<Datatype>>,
    dest: c_int,
    sendtag: c_int,
    recvbuf: Address,
    recvcount: Count,
    recvtype: Option<Ref<Datatype>>,
    source: c_int,
    recvtag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    let send = Outgoing::new((sendbuf, sendcount, sendtype), (dest, sendtag, comm))?;
    let receive = Incoming::new((recvbuf, recvcount, recvtype), (source, recvtag, comm))?;
    request.give(start((send, receive), comm)?)
}

pub fn sendrecv_replace(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    sendtag: c_int,
    source: c_int,
    recvtag: c_int,
    comm: Ref<Comm>,
    status: StatusOut,
) -> Result {
    run(replacing((buf, count, datatype), (dest, sendtag), (source, recvtag), comm)?, comm, status)
}

pub fn isendrecv_replace(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    sendtag: c_int,
    source: c_int,
    recvtag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    let exchange = replacing((buf, count, datatype), (dest, sendtag), (source, recvtag), comm)?;
    request.give(start(exchange, comm)?)
}
