//! Sends, tagged or not.

use byway::{Envelope, Error, Tag};
use byway_btl::Convertor;
use byway_pml::{Context, Loan, Mode, Started};

use super::completion::{Operation, Purpose};
use super::{Entered, Side};
use crate::errno::{Errno, Result};
use crate::info::{INJECT_SIZE, MAX_MESSAGE};
use crate::sys::*;

/// A flag of our own for the inject calls, whose success never has an entry.
pub const QUIET: u64 = 1 << 62;

pub struct Send {
    pub bytes: iovec,
    pub to: fi_addr_t,
    pub tag: Option<u64>,
    pub data: Option<u64>,
    pub context: usize,
}

impl Side {
    /// The record of an operation of this `kind` that was posted with these flags.
    #[inline(always)]
    pub(super) fn operation(&self, kind: u64, flags: u64, context: usize) -> Operation {
        let entry = if flags & QUIET == 0 { (flags | self.implied) & FI_COMPLETION } else { 0 };
        Operation { context, flags: kind | entry }
    }
}

/// Checks what is to be sent or written.
#[inline(always)]
pub(super) fn check_outbound(bytes: iovec, flags: u64) -> Result<()> {
    Errno::MSGSIZE
        .unless(bytes.iov_len <= if flags & FI_INJECT == 0 { MAX_MESSAGE } else { INJECT_SIZE })
}

/// Describes a buffer of the application's, which may be null if it is empty.
#[inline(always)]
pub(super) fn convertor(bytes: iovec) -> Result<Convertor> {
    match bytes.iov_base.is_null() {
        false => Ok(Convertor::contiguous(bytes.iov_base.cast(), bytes.iov_len)),
        true => Errno::INVAL.unless(bytes.iov_len == 0).map(|()| Convertor::EMPTY),
    }
}

impl Entered<'_> {
    /// No send is delayed for coalescing, since an MPI's blocking send looks like any other here.
    ///
    /// # Safety
    /// The bytes must stay readable until the completion, or with `FI_INJECT` for the call.
    #[inline(always)]
    pub unsafe fn send(&mut self, send: Send, flags: u64) -> Result<()> {
        let kind = FI_SEND | send.tag.map_or(FI_MSG, |_| FI_TAGGED);
        self.state.check(kind)?;
        check_outbound(send.bytes, flags)?;
        let operation = self.state.tx.operation(kind, flags, send.context);
        let mut envelope = Envelope::new(self.state.peer(send.to)?, Tag(send.tag.unwrap_or(0)));
        envelope = send.tag.map_or(Context::UNTAGGED.envelope(envelope), |_| envelope);
        envelope = send.data.map_or(envelope, |data| envelope.with_data(data));
        if flags & FI_MATCH_COMPLETE != 0 {
            envelope = envelope.synchronous();
        } else if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0 {
            envelope = envelope.confirmed();
        }
        let data = convertor(send.bytes)?;
        let mode = if flags & FI_INJECT == 0 { Mode::Blocking } else { Mode::Inject };
        // SAFETY: passed on to the caller.
        match unsafe { self.core.send(envelope, data, mode, Loan::Firm) } {
            Ok(Started::Done) => self.succeed(operation.entry()),
            Ok(Started::Pending(id)) => self.track(id, Purpose::Send(operation)),
            Err(Error::Backlog(_)) => return Err(Errno::AGAIN),
            Err(error) => self.conclude(Purpose::Send(operation), Err(error)),
        }
        Ok(())
    }
}
