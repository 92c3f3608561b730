//! Active messages, received whole before they are handed out.
//!
//! A long call must be fetched from its sender, who may be slow or stopped. Only that sender's later
//! calls wait for it.

use std::collections::VecDeque;

use byway_btl::{Btl, Convertor};

use super::{Arrival, Hold};
use crate::engine::State;
use crate::{Context, Engine, Pattern, Peer, RequestId, Result, Status};

/// More than a sender's outstanding operations and the largest credit allow together.
const MAX_WAITING: usize = 3 * crate::MAX_OUTSTANDING;

/// One sender's calls that have been taken out of matching.
pub struct Line {
    sender: Peer,
    /// The receive of the first, and its buffer.
    first: (RequestId, Vec<u8>),
    rest: VecDeque<Arrival>,
}

impl<B: Btl> Engine<B> {
    /// The next call that is all here. Its bytes, cut to `limit`, replace those in `bytes`.
    pub fn next_call(&mut self, limit: usize, bytes: &mut Vec<u8>) -> Option<Result<Status>> {
        loop {
            if let Some(outcome) = self.take_whole_call(limit, bytes) {
                return Some(outcome);
            }
            let arrival = self.take_arrival(Context::ACTIVE.pattern(Pattern::ANY))?;
            let sender = arrival.status.source;
            match self.state.calls.iter_mut().find(|line| line.sender == sender) {
                Some(line) if line.rest.len() >= MAX_WAITING => {
                    self.fail(
                        sender,
                        "it sent too many calls behind one that is unfinished".into(),
                    );
                }
                Some(line) => line.rest.push_back(arrival),
                None => {
                    let first = self.fetch_call(arrival, limit);
                    self.state.calls.push(Line { sender, first, rest: VecDeque::new() });
                }
            }
        }
    }

    fn take_whole_call(&mut self, limit: usize, bytes: &mut Vec<u8>) -> Option<Result<Status>> {
        let State { calls, peers, requests, .. } = &mut self.state;
        let at = calls.iter().position(|line| {
            !requests.is_pending(line.first.0)
                && peers.connection(line.sender).is_none_or(|it| it.hold == Hold::Nothing)
        })?;
        let Line { sender, first: (receive, buffer), mut rest } = self.state.calls.remove(at);
        self.state.pool.recycle(std::mem::replace(bytes, buffer));
        if let Some(next) = rest.pop_front() {
            let first = self.fetch_call(next, limit);
            self.state.calls.push(Line { sender, first, rest });
        }
        self.take(receive)
    }

    /// Discards the calls that have been taken from a sender and not handed out.
    pub(super) fn discard_calls(&mut self, sender: Peer) {
        let at = self.state.calls.iter().position(|line| line.sender == sender);
        if let Some(Line { first: (receive, buffer), rest, .. }) =
            at.map(|at| self.state.calls.remove(at))
        {
            self.state.requests.orphan(receive, Box::new(buffer));
            rest.into_iter().for_each(|arrival| self.state.discard(arrival));
        }
    }

    fn fetch_call(&mut self, arrival: Arrival, limit: usize) -> (RequestId, Vec<u8>) {
        let len = arrival.status.len.min(limit);
        let mut buffer = self.state.pool.copy(&[], len);
        buffer.resize(len, 0);
        let target = Convertor::contiguous(buffer.as_mut_ptr(), len);
        // SAFETY: the call's line keeps the buffer, unread, until the outcome is taken.
        (unsafe { self.receive_arrival(arrival, target) }, buffer)
    }
}
