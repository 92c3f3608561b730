//! Receiving: posting, probing, and eager messages as they arrive.

use byway_btl::{Appetite, spill};

use super::Messages;
use super::matching::Node;
use super::rendezvous::{Offer, Rts};
use crate::channel::{Base, Channel};
use crate::op::{Awaits, Lent, Loan, OpRef, Ops};
use crate::types::{Context, Error, OpId, Pattern, Peer, Result, Status, Violation};
use crate::wire::{Body, Eager};

/// A message that no receive has taken yet.
pub struct UnexpectedMessage {
    pub(super) status: Status,
    pub(super) context: Context,
    /// When it arrived, by the count of activity.
    pub(super) time: u64,
    pub(super) content: Content,
}

pub(super) enum Content {
    /// The bytes, and the serial number of the channel whose credit they took.
    Eager(Vec<u8>, u32),
    Rts(Rts),
    /// A receive matched it and was then dropped. This is its index among the returned ones.
    Returned(usize),
}

impl UnexpectedMessage {
    /// Who sent it, its tag and its length.
    pub fn status(&self) -> Status {
        self.status
    }
}

/// An eager message of which some fragments are here. They come one after another.
pub(super) enum Reassembly {
    /// It matched at once, and this many of its bytes have come.
    Matched(OpRef, usize),
    /// It did not. It is matched again when it is whole.
    Stored(Context, Status, Vec<u8>),
}

impl Messages {
    /// Delivers a fragment if it is a whole message, due, and awaited.
    #[inline(always)]
    pub fn deliver_at_once(
        &mut self,
        channel: &mut Channel,
        ops: &mut Ops,
        (header, payload): (&[u8], &[u8]),
    ) -> Option<Appetite> {
        let (prefix, tag, data) = Eager::parse(header)?;
        channel.is_simply_next(&prefix).then_some(())?;
        let status = Status { source: channel.peer(), tag, len: payload.len(), data };
        let (id, _) = self.posted.take(status.key(prefix.context()))?;
        channel.accept(&prefix, payload.len());
        self.matches += 1;
        ops.deliver(id, status, payload);
        Some(if self.posted.is_empty() { Appetite::Sated } else { Appetite::More })
    }

    /// Gives a receive the oldest unexpected message that it accepts, if there is one.
    #[inline(always)]
    pub fn receive_unexpected(
        &mut self,
        base: &mut Base,
        pattern: Pattern,
        buffer: Lent,
        loan: Loan,
    ) -> Option<OpId> {
        #[inline(never)]
        fn search(
            this: &mut Messages,
            base: &mut Base,
            (pattern, buffer, loan): (Pattern, Lent, Loan),
        ) -> Option<OpId> {
            let message = this.take_unexpected(pattern)?;
            let id = base.ops.start(message.status.source, buffer.convertor(), loan).id();
            this.bind(base, id, message, Some(pattern));
            Some(id)
        }
        (!self.unexpected.is_empty()).then(|| search(self, base, spill((pattern, buffer, loan))))?
    }

    /// Has a receive wait for a message that has yet to arrive.
    #[inline(always)]
    pub fn post(
        &mut self,
        base: &mut Base,
        pattern: Pattern,
        buffer: Lent,
        loan: Loan,
    ) -> Result<OpId> {
        Self::watch_source(base, pattern.source)?;
        let receive = base.ops.start(pattern.source, buffer.convertor(), loan);
        receive.expect(Awaits::Match);
        let id = receive.id();
        self.posted.push(pattern, id);
        Ok(id)
    }

    /// Starts a receive.
    #[inline(always)]
    pub fn receive(
        &mut self,
        base: &mut Base,
        pattern: Pattern,
        buffer: Lent,
        loan: Loan,
    ) -> Result<OpId> {
        match self.receive_unexpected(base, pattern, buffer, loan) {
            Some(id) => Ok(id),
            None => self.post(base, pattern, buffer, loan),
        }
    }

    /// Only a channel reveals a peer's death, so whoever waits for a peer needs one.
    #[inline(always)]
    fn watch_source(base: &mut Base, source: Peer) -> Result<()> {
        if base.channels.get(source).is_none() {
            // Otherwise the compiler works out both conditions for every receive.
            std::hint::cold_path();
            if source != Peer::ANY {
                base.channels.connect(source)?;
            }
        }
        Ok(())
    }

    /// The status of the message that a receive with this pattern would take.
    pub fn peek(&mut self, pattern: Pattern) -> Option<Status> {
        self.unexpected.find(&pattern).map(|node| self.unexpected.get(node).status)
    }

    /// As [`peek`](Self::peek), and fails if the source is gone and has left no such message.
    pub fn probe(&mut self, base: &mut Base, pattern: Pattern) -> Result<Option<Status>> {
        self.peek(pattern).map_or_else(
            || Self::watch_source(base, pattern.source).map(|()| None),
            |it| Ok(Some(it)),
        )
    }

    /// Takes that message out of matching, for [`receive_claimed`](Self::receive_claimed).
    pub fn claim(
        &mut self,
        base: &mut Base,
        pattern: Pattern,
    ) -> Result<Option<UnexpectedMessage>> {
        match self.take_unexpected(pattern) {
            None => Self::watch_source(base, pattern.source).map(|()| None),
            claimed => Ok(claimed),
        }
    }

    pub(super) fn take_unexpected(&mut self, pattern: Pattern) -> Option<UnexpectedMessage> {
        self.unexpected.find(&pattern).map(|node| self.remove_unexpected(node))
    }

    pub(super) fn remove_unexpected(&mut self, node: Node) -> UnexpectedMessage {
        let message = self.unexpected.remove(node);
        if let Some(offer) = Self::offer_of(&mut self.partners, &message) {
            *offer = Offer::Claimed;
        }
        message
    }

    /// Starts to receive a message that this endpoint has claimed.
    pub fn receive_claimed(
        &mut self,
        base: &mut Base,
        message: UnexpectedMessage,
        buffer: Lent,
        loan: Loan,
    ) -> OpId {
        let id = base.ops.start(message.status.source, buffer.convertor(), loan).id();
        self.bind(base, id, message, None);
        id
    }

    /// Gives up a message. Its sender gets its credit or its buffer back, as after a truncated receive.
    pub fn discard(&mut self, base: &mut Base, message: UnexpectedMessage) {
        if let Content::Returned(index) = message.content {
            return self.discard_returned(base, index);
        }
        let id = base.ops.start_local(None);
        self.bind(base, id, message, None);
        base.ops.forget(id);
    }

    /// Discards every message that `is_doomed` picks.
    pub fn discard_all(&mut self, base: &mut Base, is_doomed: impl Fn(&Status, Context) -> bool) {
        let doomed = self.unexpected.iter().filter(|(_, it)| is_doomed(&it.status, it.context));
        for node in Vec::from_iter(doomed.map(|(node, _)| node)) {
            let message = self.remove_unexpected(node);
            self.discard(base, message);
        }
    }

    /// Gives a message to a receive, which was posted with `pattern` unless it claimed the message.
    pub(super) fn bind(
        &mut self,
        base: &mut Base,
        id: OpId,
        message: UnexpectedMessage,
        pattern: Option<Pattern>,
    ) {
        let UnexpectedMessage { status, context, time, content } = message;
        self.matches += 1;
        base.ops[id].set_arrival(context, time);
        match content {
            Content::Eager(bytes, serial) => {
                base.ops.deliver(id, status, &bytes);
                base.pool.recycle(bytes);
                if let Some(channel) =
                    base.channels.get(status.source).filter(|it| it.serial() == serial)
                {
                    channel.unstore(status.len);
                    base.channels.give_back(status.source, status.len);
                }
            }
            Content::Rts(rts) => self.match_rts(base, id, (status, rts), pattern),
            Content::Returned(index) => self.inherit(base, index, id),
        }
    }

    /// The key under which a peer's message is matched and stored.
    pub(super) fn key(&mut self, context: Context, status: &Status) -> Pattern {
        status.key(self.partners.get(status.source).map_or(context, |it| it.file(context)))
    }

    /// Gives a message to the oldest posted receive that accepts it, or else stores it in its place
    /// by time of arrival.
    pub fn offer(&mut self, base: &mut Base, message: UnexpectedMessage) {
        let (key, time) = (self.key(message.context, &message.status), message.time);
        if let Some((receive, pattern)) = self.posted.take(key) {
            return self.bind(base, receive, message, Some(pattern));
        }
        let node = match message.content {
            Content::Returned(_) => self.unexpected.insert(key, message, |other| other.time > time),
            _ => {
                base.counters.unexpected += 1;
                self.unexpected.push(key, message)
            }
        };
        if let Some(offer) = Self::offer_of(&mut self.partners, self.unexpected.get(node)) {
            *offer = Offer::Stored(node);
        }
    }

    /// Takes the first fragment of an eager message, which may be all of it.
    pub fn open_eager(
        &mut self,
        base: &mut Base,
        context: Context,
        status: Status,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (peer, key) = (status.source, self.key(context, &status));
        let partner = self.partners.of(peer);
        if partner.reassembly.is_some() {
            return Err(Violation("a message inside another"));
        }
        partner.reassembly = Some(match (self.posted.take(key), base.channels.get(peer)) {
            (Some((id, _)), _) => {
                self.matches += 1;
                let (time, receive) = (base.ops.note_activity(), &mut base.ops[id]);
                receive.set_arrival(context, time);
                receive.set_status(status);
                receive.expect(Awaits::Nothing);
                Reassembly::Matched(base.ops.hold(id), 0)
            }
            (None, channel) => {
                channel.map_or(Ok(()), |channel| channel.store(status.len))?;
                Reassembly::Stored(context, status, base.pool.copy(&[], status.len))
            }
        });
        self.continue_eager(base, peer, bytes)
    }

    /// Takes the next bytes of the eager message under way.
    pub(super) fn continue_eager(
        &mut self,
        base: &mut Base,
        peer: Peer,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let partner = self.partners.of(peer);
        let left = match &mut partner.reassembly {
            Some(Reassembly::Matched(receive, past)) => {
                let receive = &mut base.ops[receive.id()];
                match receive.buffer().is_on_gpu() {
                    true => receive.keep(bytes.into()),
                    false if self.merges.take(receive.id(), *past, bytes) => {}
                    // SAFETY: the receive is held, and what it gives ends within its buffer.
                    false => unsafe { receive.fill(*past, bytes.len()).unpack(bytes) },
                }
                *past += bytes.len();
                receive.status().len.checked_sub(*past)
            }
            Some(Reassembly::Stored(_, status, stored)) => {
                let left = (status.len - stored.len()).checked_sub(bytes.len());
                left.inspect(|_| stored.extend_from_slice(bytes))
            }
            None => None,
        };
        if left.ok_or(Violation("more of a message than it has"))? > 0 {
            return Ok(());
        }
        if let Some(send) = partner.unconfirmed.take() {
            base.channels.post(peer, Body::Fin { send });
        }
        match (partner.reassembly.take(), base.channels.get(peer)) {
            (Some(Reassembly::Matched(receive, len)), _) => {
                if base.ops[receive.id()].buffer().is_on_gpu() {
                    base.ops.hand_to_gpu(receive.id());
                }
                base.ops.release(receive);
                base.channels.give_back(peer, len);
            }
            (Some(Reassembly::Stored(context, status, stored)), Some(channel)) => {
                let (content, time) =
                    (Content::Eager(stored, channel.serial()), base.ops.note_activity());
                self.offer(base, UnexpectedMessage { status, context, time, content });
            }
            _ => {}
        }
        Ok(())
    }

    /// Fails every receive that has no message yet.
    pub fn unpost_all(&mut self, ops: &mut Ops, error: &Error) {
        if !self.posted.is_empty() {
            ops.active(|_| true).into_iter().for_each(|id| _ = self.unpost(ops, id, error));
        }
    }

    /// Takes a receive out of matching, and fails it, if it has no message yet.
    pub fn unpost(&mut self, ops: &mut Ops, id: OpId, error: &Error) -> bool {
        let is_posted = ops.is_pending(id) && ops[id].awaits() == Awaits::Match;
        if is_posted {
            self.posted.remove(id);
            ops.abort(id, error.clone());
        }
        is_posted
    }
}
