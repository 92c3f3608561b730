//! The way in: the sink that every BTL polls into.
//!
//! A whole message that is next in sequence goes straight from the BTL's memory to its receive.
//! Anything else is put in order by its channel, and then routed to the layer that it belongs to.
//! Whatever a header names is checked first, and a header that fails costs the peer its connection.

use byway_btl::{Appetite, Batch, Convertor, Error, Link, PeerIndex, Sink, Token};

use super::Layers;
use crate::channel::{Arrival, Channel, Payload};
use crate::op::{Layer, Ops};
use crate::tag::Messages;
use crate::types::{Peer, RailIndex, Status, Violation};
use crate::wire::{Body, Eager, GARBLED};

pub struct Inbound<'a> {
    pub layers: &'a mut Layers,
    /// The rail that is being polled.
    pub rail: RailIndex,
}

/// As a function of its own, this loop has all the registers, and knows that its parts lie apart.
#[inline(never)]
fn deliver_batch(
    messages: &mut Messages,
    channel: &mut Channel,
    ops: &mut Ops,
    batch: &mut impl Batch,
) -> Appetite {
    batch.offer(
        #[inline(always)]
        |header, payload| messages.deliver_at_once(channel, ops, (header, payload)),
    )
}

// SAFETY: `landing` holds the operation that owns the memory, until `landed` is called or the link
// has drained. The operation that `scattering` names has no outcome, and gets none until the next call.
unsafe impl Sink for Inbound<'_> {
    #[inline(always)]
    fn fragment(&mut self, peer: PeerIndex, header: &[u8], payload: &[u8]) -> Appetite {
        let Layers { base, messages, .. } = &mut *self.layers;
        if let Some((channel, credit)) = base.channels.at(peer)
            && let Some(appetite) =
                messages.deliver_at_once(channel, &mut base.ops, (header, payload))
        {
            credit.run(channel);
            return appetite;
        }
        self.layers.take_in((peer, self.rail), header, Payload::Here(payload));
        // A collective is about to post its next receives. A message that came before them would be copied twice.
        match self.layers.base.ops.is_newest_ready_in(Layer::Coll) {
            true => Appetite::Sated,
            false => Appetite::More,
        }
    }

    #[inline(always)]
    fn skim(&mut self, peer: PeerIndex, batch: &mut impl Batch) -> Appetite {
        let Layers { base, messages, .. } = &mut *self.layers;
        let Some((channel, credit)) = base.channels.at(peer) else { return Appetite::More };
        let appetite = deliver_batch(messages, channel, &mut base.ops, batch);
        credit.run(channel);
        appetite
    }

    fn landing(&mut self, peer: PeerIndex, header: &[u8], len: usize) -> Option<*mut u8> {
        let peer = self.layers.peer_at(peer)?;
        self.layers.base.landing((peer, self.rail), header, len)
    }

    fn scattering(
        &mut self,
        peer: PeerIndex,
        header: &[u8],
        len: usize,
        offset: usize,
    ) -> Option<Convertor> {
        // This is no activity. Every poll asks it while a peer is stopped in mid-frame.
        let peer = self.layers.base.channels.at(peer)?.0.peer();
        let (_, mut destination) = self.layers.base.destination(peer, header, len)?;
        // SAFETY: the operation waits for these bytes, so its buffer's description is alive.
        Some(unsafe { destination.slice(offset, usize::MAX) })
    }

    fn landed(&mut self, index: PeerIndex, header: &[u8], len: usize) {
        self.layers.take_in((index, self.rail), header, Payload::Landed(len));
        if let Some(peer) = self.layers.peer_at(index) {
            self.layers.base.landed((peer, self.rail), header);
        }
    }

    fn completed(&mut self, peer: PeerIndex, token: Token, value: u64) {
        if let Some(peer) = self.layers.peer_at(peer) {
            self.layers.base.completed(peer, token, value);
        }
    }

    fn link_up(&mut self, peer: PeerIndex, link: Link) {
        if let Some(peer) = self.layers.peer_at(peer) {
            self.layers.base.channels.report_link(peer, (self.rail, link), None);
        }
    }

    fn link_down(&mut self, peer: PeerIndex, link: Link, error: Error) {
        if let Some(peer) = self.layers.peer_at(peer) {
            self.layers.base.channels.report_link(peer, (self.rail, link), Some(error));
        }
    }
}

impl Layers {
    /// The peer that a BTL reports on. Any report counts as activity.
    fn peer_at(&mut self, index: PeerIndex) -> Option<Peer> {
        self.base.ops.note_activity();
        self.base.channels.at(index).map(|(channel, _)| channel.peer())
    }

    /// Acts on a fragment and on those that waited for it, or keeps it for its turn.
    #[inline(never)]
    fn take_in(&mut self, (index, rail): (PeerIndex, RailIndex), header: &[u8], payload: Payload) {
        let Some(peer) = self.peer_at(index) else { return };
        let mut outcome = match self.base.arrive((peer, rail), header, payload) {
            Ok(Arrival::Usable) => self.route(peer, header, payload),
            other => other.map(drop),
        };
        while outcome.is_ok()
            && let Some([header, payload]) = self.base.channels.take_due(peer)
        {
            outcome = self.route(peer, &header, Payload::Here(&payload));
        }
        self.base.channels.after_arrival(peer, outcome);
    }

    /// Hands a fragment to the layer that it belongs to.
    fn route(&mut self, peer: Peer, header: &[u8], payload: Payload) -> Result<(), Violation> {
        let Self { base, transfers, messages, origin, owner, collectives } = self;
        if let (Some((prefix, tag, data)), Payload::Here(bytes)) = (Eager::parse(header), payload) {
            let status = Status { source: peer, tag, len: bytes.len(), data };
            return messages.open_eager(base, prefix.context(), status, bytes);
        }
        let (prefix, body) = Body::decode(header).ok_or(GARBLED)?;
        let bytes = match (payload, body) {
            (Payload::Here(bytes), _) => bytes,
            (Payload::Landed(len), Body::Data { op, .. }) => {
                return base.ops.count_bytes(peer, op, len);
            }
            (Payload::Landed(_), _) => return Err(GARBLED),
        };
        match body {
            Body::Data { op, offset } => {
                let mut destination =
                    base.ops.named_by(peer, op)?.destination(offset, bytes.len())?;
                // SAFETY: the operation waits for these bytes, so its buffer is ours to write while it is held.
                unsafe {
                    match destination.gpu() {
                        Some(gpu) => base.upload((peer, op), (gpu, destination), bytes),
                        None => destination.unpack(bytes),
                    }
                }
                base.ops.count_bytes(peer, op, bytes.len())?;
            }
            Body::Written { op, len } => base.ops.count_written(peer, op, len)?,
            Body::Ack {} => {}
            Body::Report { .. } => base.channels.hear_report(peer, body)?,
            Body::AckRequest {} => base.channels.acknowledge(peer),
            Body::Epochs { .. } => return Err(Violation("word that its only link is lost")),
            Body::Goodbye {} => {
                base.channels.hear_goodbye(peer);
                origin.unmap_windows_of(base, peer, true);
            }
            Body::First { .. }
            | Body::More {}
            | Body::Confirm { .. }
            | Body::Rts { .. }
            | Body::Cts { .. }
            | Body::Matched { .. }
            | Body::Keys { .. }
            | Body::Fin { .. }
            | Body::Withdraw { .. }
            | Body::Withdrawn { .. } => {
                messages.hear((base, transfers), (peer, prefix.context()), body, bytes)?
            }
            Body::Notice { .. } => collectives.hear(base, messages, peer, body)?,
            Body::Attached { op } => origin.hear_attached(base, peer, op, bytes)?,
            Body::Revoke { key } => origin.hear_revocation(base, peer, key),
            Body::Applied { cost } => origin.hear_applied(&mut base.ops, peer, cost)?,
            Body::Reply { op } | Body::Room { op, .. } | Body::Declined { op } => {
                origin.hear_answer((base, transfers), (peer, op), body)?
            }
            Body::Attach { .. }
            | Body::AttachCovering { .. }
            | Body::Detach { .. }
            | Body::Put { .. }
            | Body::Get { .. }
            | Body::Accumulate { .. }
            | Body::GetPages { .. }
            | Body::PutPages { .. }
            | Body::CopyPages { .. }
            | Body::Skip { .. }
            | Body::Flush { .. }
            | Body::Lock { .. }
            | Body::Unlock { .. } => owner.hear((base, transfers), peer, body, bytes)?,
        }
        Ok(())
    }
}
