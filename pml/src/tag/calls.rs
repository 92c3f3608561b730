//! Active messages, received whole before they are handed out.
//!
//! A long call must be fetched from its sender, who may be slow or stopped. Only that sender's later
//! calls wait for it.

use std::collections::VecDeque;

use byway_btl::Convertor;

use super::{Hold, Messages, UnexpectedMessage};
use crate::channel::Base;
use crate::op::{Lent, Loan, Notify};
use crate::types::{Context, Error, MAX_OUTSTANDING, OpId, Pattern, Peer, Result, Status};

/// More than a sender's outstanding operations and the largest credit allow together.
const MAX_WAITING: usize = 3 * MAX_OUTSTANDING;

/// One sender's calls that have been taken out of matching.
pub struct Line {
    sender: Peer,
    /// The receive of the first, and its buffer.
    first: (OpId, Vec<u8>),
    rest: VecDeque<UnexpectedMessage>,
}

impl Messages {
    /// The next call that is all here. Its bytes, cut to `limit`, replace those in `bytes`.
    pub fn next_call(
        &mut self,
        base: &mut Base,
        limit: usize,
        bytes: &mut Vec<u8>,
    ) -> Option<Result<Status>> {
        loop {
            match self.take_whole_call(base, limit, bytes) {
                Some(Err(Error::Withdrawn(_))) => continue,
                Some(outcome) => return Some(outcome),
                None => {}
            }
            let message = self.take_unexpected(Context::ACTIVE.pattern(Pattern::ANY))?;
            let sender = message.status.source;
            match self.calls.iter_mut().find(|line| line.sender == sender) {
                Some(line) if line.rest.len() >= MAX_WAITING => {
                    let cause = "it sent too many calls behind one that is unfinished";
                    base.channels.fail(sender, cause.into());
                }
                Some(line) => line.rest.push_back(message),
                None => {
                    let first = self.fetch_call(base, message, limit);
                    self.calls.push(Line { sender, first, rest: VecDeque::new() });
                }
            }
        }
    }

    fn take_whole_call(
        &mut self,
        base: &mut Base,
        limit: usize,
        bytes: &mut Vec<u8>,
    ) -> Option<Result<Status>> {
        let at = self.calls.iter().position(|line| {
            !base.ops.is_pending(line.first.0)
                && self.partners.get(line.sender).is_none_or(|it| it.hold == Hold::Nothing)
        })?;
        let Line { sender, first: (receive, buffer), mut rest } = self.calls.remove(at);
        base.pool.recycle(std::mem::replace(bytes, buffer));
        if let Some(next) = rest.pop_front() {
            let first = self.fetch_call(base, next, limit);
            self.calls.push(Line { sender, first, rest });
        }
        base.ops.take(receive)
    }

    /// Discards the calls that have been taken from a sender and not handed out.
    pub(super) fn discard_calls(&mut self, base: &mut Base, sender: Peer) {
        let at = self.calls.iter().position(|line| line.sender == sender);
        if let Some(Line { first: (receive, buffer), rest, .. }) =
            at.map(|at| self.calls.remove(at))
        {
            base.ops.notify(receive, Notify::Forget(Box::new(buffer)));
            rest.into_iter().for_each(|message| self.discard(base, message));
        }
    }

    fn fetch_call(
        &mut self,
        base: &mut Base,
        message: UnexpectedMessage,
        limit: usize,
    ) -> (OpId, Vec<u8>) {
        let len = message.status.len.min(limit);
        let mut buffer = base.pool.copy(&[], len);
        buffer.resize(len, 0);
        // SAFETY: the call's line keeps the buffer, unread, until the outcome is taken.
        let target = unsafe { Lent::new(Convertor::contiguous(buffer.as_mut_ptr(), len)) };
        (self.receive_claimed(base, message, target, Loan::Firm), buffer)
    }
}
