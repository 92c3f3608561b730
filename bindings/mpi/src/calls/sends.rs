//! Standard, synchronous and ready sends. A ready send is a standard one.

use std::ffi::c_int;

use byway::Envelope;
use byway_pml::{Loan, Mode, Started};

pub use self::{isend as irsend, send as rsend, send_init as rsend_init};
use crate::abi::*;
use crate::arguments::{Address, Count, Out};
use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::Result;
use crate::handle::Ref;
use crate::library::Library;
use crate::request::{self, Active};
use crate::status::Status;
use crate::task;

/// A send whose arguments have been checked.
#[derive(Clone)]
pub(super) struct Outgoing {
    pub library: Library,
    /// There is none for `MPI_PROC_NULL`.
    pub envelope: Option<Envelope>,
    pub data: Buffer,
}

impl Outgoing {
    pub fn new(
        (buf, count, datatype): (Address, Count, Option<Ref<Datatype>>),
        (dest, tag, comm): (c_int, c_int, Ref<Comm>),
    ) -> Result<Self> {
        let (envelope, data) = (comm.to(dest, tag)?, Buffer::of_message(buf, count, datatype)?);
        Ok(Self { library: comm.library, envelope, data })
    }

    fn synchronous(self) -> Self {
        Self { envelope: self.envelope.map(Envelope::synchronous), ..self }
    }

    pub fn begin(&self, mode: Mode) -> Result<Started> {
        let Some(envelope) = self.envelope else { return Ok(Started::Done) };
        // SAFETY: the program lends its data until the send is complete, and the callers keep the description.
        self.library
            .with(|core| unsafe { core.send(envelope, self.data.convertor, mode, Loan::Firm) })
    }

    pub fn start(&self) -> Result<Active> {
        match self.envelope {
            Some(_) => {
                Ok(Active::operation(self.begin(Mode::NonBlocking)?, self.data.description.clone()))
            }
            None => Ok(Active::done(Status::FROM_NOBODY)),
        }
    }

    pub fn run(&self) -> Result {
        if let Started::Pending(id) = self.begin(Mode::Blocking)? {
            task::finish(self.library, id)??;
        }
        Ok(())
    }
}

pub fn send(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
) -> Result {
    Outgoing::new((buf, count, datatype), (dest, tag, comm))?.run()
}

pub fn isend(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    let send = Outgoing::new((buf, count, datatype), (dest, tag, comm))?;
    request.give(send.start()?.request(comm.library, comm.handle())?)
}

pub fn send_init(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    let send = Outgoing::new((buf, count, datatype), (dest, tag, comm))?;
    request.give(request::persistent(comm.library, comm.handle(), move || send.start())?)
}

pub fn ssend(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
) -> Result {
    Outgoing::new((buf, count, datatype), (dest, tag, comm))?.synchronous().run()
}

pub fn issend(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    let send = Outgoing::new((buf, count, datatype), (dest, tag, comm))?.synchronous();
    request.give(send.start()?.request(comm.library, comm.handle())?)
}

pub fn ssend_init(
    buf: Address,
    count: Count,
    datatype: Option<Ref<Datatype>>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    request: Out<MPI_Request>,
) -> Result {
    let send = Outgoing::new((buf, count, datatype), (dest, tag, comm))?.synchronous();
    request.give(request::persistent(comm.library, comm.handle(), move || send.start())?)
}
