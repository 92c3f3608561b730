//! Receives, and peeking at, claiming and discarding tagged messages.

use byway::{Error, Pattern, Tag};
use byway_btl::Convertor;
use byway_pml::{Context, Loan};

use super::Entered;
use super::completion::{Operation, Purpose};
use super::send::convertor;
use crate::errno::{Errno, Result};
use crate::sys::*;

pub struct Receive {
    pub bytes: iovec,
    pub from: fi_addr_t,
    /// And the bits of it to ignore.
    pub tag: Option<(u64, u64)>,
    pub context: usize,
}

impl Entered<'_> {
    /// What a receive accepts, and what it is for.
    #[inline(always)]
    fn interpret(&self, receive: &Receive, operation: Operation) -> Result<(Pattern, Purpose)> {
        let (tag, ignore) = receive.tag.unwrap_or((0, 0));
        let is_directed = receive.from != FI_ADDR_UNSPEC && self.state.caps & FI_DIRECTED_RECV != 0;
        let (pattern, purpose): (Pattern, _) = match is_directed {
            true => {
                ((self.state.peer(receive.from)?, Tag(tag)).into(), Purpose::ReceiveFrom(operation))
            }
            false => (Tag(tag).into(), Purpose::Receive(operation)),
        };
        let context = receive.tag.map_or(Context::UNTAGGED, |_| Context::USER);
        Ok((context.pattern(pattern.ignoring(ignore)), purpose))
    }

    /// # Safety
    /// The bytes must stay writable until the completion.
    #[inline(always)]
    pub unsafe fn receive(&mut self, receive: Receive, flags: u64) -> Result<()> {
        let kind = FI_RECV | receive.tag.map_or(FI_MSG, |_| FI_TAGGED);
        self.state.check(kind)?;
        let operation = self.state.rx.operation(kind, flags, receive.context);
        let ((pattern, purpose), buffer) =
            (self.interpret(&receive, operation)?, convertor(receive.bytes)?);
        // SAFETY: passed on to the caller.
        unsafe {
            if receive.tag.is_none()
                && (flags & FI_MULTI_RECV != 0 || self.state.multi.is_holding())
            {
                self.hold(pattern, buffer, (operation, purpose), flags & FI_MULTI_RECV != 0);
            } else {
                self.post(pattern, buffer, purpose);
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`receive`](Self::receive).
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, pattern: Pattern, buffer: Convertor, purpose: Purpose) {
        // SAFETY: passed on to the caller.
        match unsafe { self.core.receive(pattern, buffer, Loan::Firm) } {
            Ok(id) => self.track(id, purpose),
            Err(error) => self.conclude(purpose, Err(error)),
        }
    }

    /// A tagged receive that has `FI_PEEK`, `FI_CLAIM` or `FI_DISCARD`.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    pub unsafe fn probe(&mut self, receive: Receive, flags: u64) -> Result<()> {
        self.state.check(FI_RECV | FI_TAGGED)?;
        let operation = self.state.rx.operation(FI_RECV | FI_TAGGED, flags, receive.context);
        let [peeks, claims, discards] = [FI_PEEK, FI_CLAIM, FI_DISCARD].map(|it| flags & it != 0);
        Errno::BADFLAGS.unless(peeks || claims)?;
        if !peeks {
            let buffer = if discards { Convertor::EMPTY } else { convertor(receive.bytes)? };
            let message = self.state.claims.remove(&receive.context).ok_or(Errno::INVAL)?;
            if discards {
                self.push_entry(operation.entry_for(message.status()), None);
                self.core.discard(message);
            } else {
                // SAFETY: passed on to the caller.
                let id = unsafe { self.core.receive_claimed(message, buffer, Loan::Firm) };
                self.track(id, Purpose::Receive(operation));
            }
            return Ok(());
        }

        let can_claim = receive.context != 0 && !self.state.claims.contains_key(&receive.context);
        Errno::INVAL.unless(!claims || can_claim)?;
        let (pattern, _) = self.interpret(&receive, operation)?;
        match self.core.probe(pattern).transpose() {
            Ok(Some(status)) => self.push_entry(operation.entry_for(status), None),
            Ok(None) | Err(Error::PeerLeft(_)) => {
                self.push_entry(operation.entry(), Some(Errno::NOMSG.into()))
            }
            Err(error) => self.report(operation.entry(), Err(error)),
        }
        if (claims || discards)
            && let Some(Ok(message)) = self.core.claim(pattern)
        {
            match discards {
                true => self.core.discard(message),
                false => _ = self.state.claims.insert(receive.context, message),
            }
        }
        Ok(())
    }
}
