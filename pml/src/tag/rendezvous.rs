//! The rendezvous: the sender says that it is ready, and the data moves once a receive has matched.
//!
//! ```text
//! sender   -> RTS   with segments, if the data can be got
//! receiver    gets some of the data, and for the rest, if any:
//! receiver -> CTS   with segments, if the data can be put
//! sender   -> Data ..., or puts and then Written
//! receiver -> FIN
//! ```
//!
//! The receiver chooses. It gets everything if it can, unless the moving is done by CPUs. Then an
//! end that can map the other's buffer copies directly, or each takes half if both can. If neither
//! can, a [tuner](super::tuner) decides between halves and a pipeline. Any part that RDMA fails to
//! move is pipelined instead.
//!
//! A long buffer that is not registered yet is put in parts. Each end then registers one part while
//! others are on the wire, and neither has more than a few pinned. Where registering a buffer would
//! take longer than copying it, either end has the message pipelined.
//!
//! A send that may be [withdrawn](super::withdrawal) is *tentative*, and its RTS has no segments.
//! Where CPUs do the moving, the receiver asks for them with `Matched`, so that both ends can work. So
//! it does on a fast link, since a buffer that a peer may write is registered afresh every time.
//! An end whose buffer is recallable never gives segments at all.
//!
//! With a GPU at either end, one end moves it all: the receiver if it can use the sender's segments, and
//! otherwise the sender. [`bulk`] stages what cannot go directly.

use std::time::Instant;

use byway_btl::{Access, Btl, MIN_EAGER_LIMIT};

use super::matching::Node;
use super::receive::Content;
use super::send::{Send, Stage};
use super::tuner::Way;
use super::{Messages, Task, UnexpectedMessage};
use crate::bulk::{self, Direction, Opcode, RemoteBuffer, Transfers};
use crate::channel::{Base, Blocked, LaneSet, Outlet, Rails, start_timing};
use crate::clock::now;
use crate::mem::{CHUNK, MemoryHandle};
use crate::op::{Awaits, Loan, OpRef, Operation};
use crate::types::{
    Context, Error, MAX_LANES, MAX_OUTSTANDING, OpId, Pattern, Peer, Status, Violation,
};
use crate::wire::{Body, Label, Reach, segments};

/// Sends beyond this many to one peer are offered without being registered, which bounds what a
/// flood pins.
const MAX_REGISTERED: usize = 128;
/// A receiver asks for a message in a few ranges at most, each of which may be cut in two.
const MAX_RANGES: u32 = 32;
/// The parts of one message that are under way at once.
const PARTS: usize = 3;
/// The rights of a buffer that the peer gets from, of one that we get into, and of one that the peer
/// puts to.
const READABLE: Access =
    Access { local_write: false, remote_read: true, remote_write: false, remote_atomic: false };
const FILLABLE: Access =
    Access { local_write: true, remote_read: false, remote_write: false, remote_atomic: false };
const WRITABLE: Access =
    Access { local_write: true, remote_read: false, remote_write: true, remote_atomic: false };

/// What an RTS says of the sender's side.
pub(super) struct Rts {
    pub send: OpId,
    /// The serial number of the channel that it came by.
    serial: u32,
    /// That channel has ended, while the RTS was stored.
    pub is_orphaned: bool,
    reach: Reach,
    segments: Vec<u8>,
    is_tentative: bool,
    has_keys: bool,
}

/// What has become of an RTS.
#[derive(Clone, Copy)]
pub(super) enum Offer {
    Stored(Node),
    /// It is out of matching, and has no receive yet.
    Claimed,
    Matched(OpId),
}

/// A receive that has matched an RTS.
pub(super) struct Receive {
    /// When it matched, if it is timed.
    start: Option<Instant>,
    rts: Rts,
    /// The data has been asked for.
    pub is_answered: bool,
    /// The registrations to which the peer may put.
    pub handle: MemoryHandle,
    /// The tuner is timing it.
    is_sampled: bool,
    pub parts: Vec<OpId>,
    pub is_withdrawn: bool,
    /// The pattern that it was posted with, and the count of matches when it had its message.
    pub posted_as: Option<(Pattern, u64)>,
}

/// A receive of its own for every few parts of a long message, one after another.
pub(super) struct Part {
    whole: OpRef,
    send: OpId,
    /// Where in the message the next of them starts.
    offset: usize,
    pub handle: MemoryHandle,
}

fn check_segments(list: &[u8]) -> Result<(), Violation> {
    segments::is_list(list, MAX_LANES).then_some(()).ok_or(Violation("a garbled list of segments"))
}

fn reach_of<B: Btl>(outlet: &Outlet<B>, id: OpId) -> Reach {
    match outlet.ops[id].memory() {
        None if outlet.ops[id].buffer().is_on_gpu() => Reach::OnGpu,
        None => Reach::Packed,
        Some(memory) if outlet.registry.is_mappable(memory) => Reach::Mappable,
        Some(_) => Reach::Contiguous,
    }
}

/// Whether a receive's buffer can be filled by RDMA.
fn takes_rdma(receive: &Operation) -> bool {
    receive.memory().is_some() || receive.buffer().is_on_gpu()
}

/// Registers an operation's buffer on each of `lanes` that will have it, and lists its segments.
fn expose<B: Btl>(
    outlet: &mut Outlet<B>,
    id: OpId,
    handle: &mut MemoryHandle,
    lanes: LaneSet,
    access: Access,
) -> Vec<u8> {
    let Some(memory) = outlet.ops[id].exposable().filter(|it| !lanes.is_empty() && !it.is_empty())
    else {
        return Vec::new();
    };
    let gpu = outlet.ops[id].gpu();
    // SAFETY: an operation keeps its buffer until it ends, which revokes the handle.
    unsafe { bulk::register(outlet, lanes, handle, (memory, gpu, access)) };
    // The lanes were chosen so that their list fits.
    let mut list = outlet.pool.copy(&[], MIN_EAGER_LIMIT);
    handle.write_segments(outlet.rails.btls(), gpu.is_some(), &mut list);
    list
}

/// Whether a message with a GPU at either end is better put than pipelined. Where CPUs do the moving, both
/// work in a pipeline, and only a put between two GPUs or to memory that can be mapped beats that.
fn is_worth_a_put<B: Btl>(outlet: &Outlet<B>, receive: OpId, theirs: Reach) -> bool {
    outlet.channel.is_network()
        || (theirs == Reach::OnGpu && reach_of(outlet, receive) != Reach::Contiguous)
}

impl Send {
    /// Sends a header, with the segments from which the peer may get if that `is_wanted`.
    fn send_segments<B: Btl>(
        &mut self,
        outlet: &mut Outlet<B>,
        id: OpId,
        body: Body,
        is_wanted: bool,
    ) -> Result<(), Blocked> {
        let is_wanted = is_wanted
            && outlet.channel.operations() <= MAX_REGISTERED
            && !bulk::wants_parts(outlet, id, READABLE);
        let ours = (outlet.ops[id].gpu(), Direction::Read);
        let lanes =
            if is_wanted { bulk::lanes_for(outlet, ours, None) } else { LaneSet::default() };
        let list = expose(outlet, id, &mut self.handle, lanes, READABLE);
        let sent = outlet.send_with(body, self.context, &list);
        outlet.pool.recycle(list);
        sent
    }

    /// Opens a rendezvous. Only a long message is worth RDMA.
    pub(super) fn send_rts<B: Btl>(
        &mut self,
        outlet: &mut Outlet<B>,
        id: OpId,
        is_long: bool,
    ) -> Result<(), Blocked> {
        let (label, loan) = (Label::of(&outlet.ops[id].status()), outlet.ops[id].loan());
        let is_alone = outlet.channel.operations() == 1;
        let is_direct = is_long && !bulk::wants_copy(outlet, id, READABLE, is_alone);
        let reach = if is_direct { reach_of(outlet, id) } else { Reach::Packed };
        let is_on_gpu = reach == Reach::OnGpu;
        let rdma = outlet.channel.first_lane().rdma_for(is_on_gpu);
        let has_keys = loan == Loan::Cancellable
            && reach != Reach::Packed
            && rdma.is_some_and(|it| it.get && (it.cpu_driven || it.break_even > 0 || is_on_gpu));
        let (is_tentative, has_keys) = ((loan != Loan::Firm).into(), has_keys.into());
        let body = Body::Rts { label, send: id, reach: reach as u8, is_tentative, has_keys };
        self.send_segments(outlet, id, body, loan == Loan::Firm && reach != Reach::Packed)?;
        outlet.ops[id].expect(Awaits::Reply);
        self.stage = Stage::Offered;
        Ok(())
    }

    pub(super) fn send_keys<B: Btl>(
        &mut self,
        outlet: &mut Outlet<B>,
        id: OpId,
        (receive, total): (OpId, usize),
    ) -> Result<(), Blocked> {
        let is_wanted = total > 0 && outlet.ops[id].loan() != Loan::Recallable;
        self.send_segments(outlet, id, Body::Keys { receive }, is_wanted)?;
        self.stage = Stage::Matched(total);
        Ok(())
    }
}

impl Messages {
    pub(super) fn hear_rts(
        &mut self,
        base: &mut Base,
        (peer, context): (Peer, Context),
        body: Body,
        list: &[u8],
    ) -> Result<(), Violation> {
        let (Body::Rts { label, send, reach, is_tentative, has_keys }, Some(channel)) =
            (body, base.channels.get(peer))
        else {
            return Ok(());
        };
        check_segments(list)?;
        let offers = &mut self.partners.of(peer).offers;
        if offers.len() >= MAX_OUTSTANDING || offers.insert(send, Offer::Claimed).is_some() {
            return Err(Violation("too many announcements"));
        }
        let content = Content::Rts(Rts {
            send,
            serial: channel.serial(),
            is_orphaned: false,
            reach: reach.into(),
            segments: base.pool.copy(list, list.len()),
            is_tentative: is_tentative != 0,
            has_keys: has_keys != 0,
        });
        let time = base.ops.note_activity();
        self.offer(base, UnexpectedMessage { status: label.status(peer), context, time, content });
        Ok(())
    }

    /// Gives a receive the message of an RTS. The data is asked for once the rails can be had.
    pub(super) fn match_rts(
        &mut self,
        base: &mut Base,
        id: OpId,
        (status, rts): (Status, Rts),
        pattern: Option<Pattern>,
    ) {
        let peer = status.source;
        base.ops[id].set_status(status);
        if base.channels.get(peer).is_none_or(|channel| channel.serial() != rts.serial) {
            return base.ops.abort(id, base.channels.ending_of(peer));
        }
        let Some(offer) = self.partners.of(peer).offers.get_mut(&rts.send) else {
            return base.ops.abort(id, Error::Withdrawn(peer));
        };
        *offer = Offer::Matched(id);
        let posted_as = pattern.filter(|_| rts.is_tentative).map(|pattern| (pattern, self.matches));
        let (is_answered, handle, is_sampled, parts, is_withdrawn) = Default::default();
        let start = start_timing(base.ops[id].received_len());
        let receive =
            Receive { rts, is_answered, handle, is_sampled, parts, is_withdrawn, posted_as, start };
        base.adopt(id, self.add_task(Task::Receive(receive)));
        base.ops.stop_waiting(id);
    }

    /// Takes a receiver's word that a tentative send has matched, and queues the send's keys.
    pub(super) fn hear_match(
        &mut self,
        base: &mut Base,
        peer: Peer,
        (id, receive): (OpId, OpId),
        total: usize,
    ) -> Result<(), Violation> {
        let send = self.send_named_by(&mut base.ops, peer, id)?;
        match send.stage {
            Stage::Recalled | Stage::Withdrawn => {}
            Stage::Offered => {
                send.stage = Stage::Asked(total, receive);
                base.channels.post_operation(peer, base.ops.hold(id));
            }
            _ => return Err(Violation("a request for data that was not offered")),
        }
        Ok(())
    }

    pub(super) fn hear_keys(
        &mut self,
        base: &mut Base,
        peer: Peer,
        id: OpId,
        list: &[u8],
    ) -> Result<(), Violation> {
        check_segments(list)?;
        base.ops.named_by(peer, id)?;
        let Some(Task::Receive(receive)) = self.task(&base.ops, id) else {
            return Err(Violation("an answer to no question"));
        };
        receive.rts.segments = base.pool.copy(list, list.len());
        base.ops.hear_reply(peer, id)
    }

    /// Starts to move the range of a send that its receiver has asked for.
    pub(super) fn hear_cts(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        peer: Peer,
        body: Body,
        list: &[u8],
    ) -> Result<(), Violation> {
        let Body::Cts { send: id, receive, offset, len, base: start, total } = body else {
            return Ok(());
        };
        check_segments(list)?;
        let send = self.send_named_by(&mut base.ops, peer, id)?;
        let (range, operation) = (offset..offset.saturating_add(len), &base.ops[id]);
        let is_valid = !range.is_empty()
            && start <= offset
            && range.end <= operation.buffer().remaining()
            && operation.references() <= MAX_RANGES;
        match send.stage {
            Stage::Recalled | Stage::Withdrawn => {}
            Stage::Offered | Stage::Matched(_) if is_valid => {
                send.stage = Stage::Matched(total);
                transfers.start(
                    base,
                    (id, Opcode::Put, range),
                    (RemoteBuffer::Message(receive, start), list),
                );
            }
            _ => return Err(Violation("a request for data that was not offered")),
        }
        Ok(())
    }

    pub(super) fn resume_receive<B: Btl>(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        rails: &mut Rails<B>,
        id: OpId,
        index: usize,
    ) {
        let Task::Receive(receive) = &mut self.tasks[index] else {
            unreachable!("it is a receive")
        };
        let (peer, len, is_severed) =
            (base.ops[id].peer(), base.ops[id].received_len(), base.ops[id].is_severed());
        if !receive.is_answered && !receive.is_withdrawn && !is_severed {
            // A sender that may withdraw must know of the match before its message can count as
            // delivered. A CTS tells it, unless there is no data to ask for.
            let wants_keys = std::mem::take(&mut receive.rts.has_keys) && takes_rdma(&base.ops[id]);
            if std::mem::take(&mut receive.rts.is_tentative) && (wants_keys || len == 0) {
                base.ops[id].expect(Awaits::Reply);
                return base
                    .channels
                    .post(peer, Body::Matched { send: receive.rts.send, receive: id, total: len });
            }
            return self.answer((base, transfers), rails, id, index);
        }
        let Task::Receive(receive) = self.tasks.remove(index) else {
            unreachable!("it is a receive")
        };
        if !receive.handle.is_empty() && !is_severed {
            bulk::flush_gpu(base, id, base.ops[id].gpu());
        }
        base.revoke(rails, receive.handle);
        base.pool.recycle(receive.rts.segments);
        if !is_severed {
            let partner = self.partners.of(peer);
            partner.offers.remove(&receive.rts.send);
            if let Some(tuner) = partner.tuner.as_mut().filter(|_| receive.is_sampled) {
                tuner.finish(len, now());
            }
            base.channels.post(peer, Body::Fin { send: receive.rts.send });
            if !receive.is_withdrawn && !base.ops[id].is_given_up() {
                base.channels.record_time(peer, |times| &mut times.rendezvous, receive.start);
            }
        }
        base.disown(id);
        match receive.is_withdrawn && !is_severed {
            true => self.receive_another(base, id, receive.posted_as),
            false => base.ops.complete(id),
        }
    }

    /// Chooses how a matched message comes, and sets that going.
    fn answer<B: Btl>(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        rails: &mut Rails<B>,
        id: OpId,
        index: usize,
    ) {
        let Task::Receive(receive) = &mut self.tasks[index] else {
            unreachable!("it is a receive")
        };
        let Rts { send, reach, .. } = receive.rts;
        let (peer, len) = (base.ops[id].peer(), base.ops[id].received_len());
        receive.is_answered = true;
        let is_direct = reach != Reach::Packed && len > 0 && takes_rdma(&base.ops[id]);
        let may_expose = is_direct && base.ops[id].loan() != Loan::Recallable;
        let (mut ours, mut list) = (0, Vec::new());
        // A message can arrive just before the channel opens. It is then pipelined.
        if let Some(mut outlet) = base.outlet(rails, peer).filter(|_| is_direct) {
            let (gpu, theirs) = (outlet.ops[id].gpu(), Some(&receive.rts.segments[..]));
            let mut gets_into =
                |gpu| !bulk::lanes_for(&mut outlet, (gpu, Direction::Read), theirs).is_empty();
            let mut can_get = gets_into(gpu) || (gpu.is_some() && gets_into(None));
            let access = if can_get { FILLABLE } else { WRITABLE };
            let is_copied = bulk::wants_copy(&mut outlet, id, access, false);
            let may_expose = may_expose && !is_copied;
            can_get &= !is_copied;
            if may_expose && !can_get && bulk::wants_parts(&mut outlet, id, WRITABLE) {
                tracing::trace!(peer = %outlet.channel.who(), len, "matched a rendezvous, in parts");
                return self.begin_parts(base, id, (index, send));
            }
            let lanes = outlet.channel.lanes();
            let can_map = lanes.iter().any(|lane| lane.can(|it| it.map));
            let mut put_lanes = LaneSet::of(lanes, |lane| {
                may_expose && lane.can(|it| it.put && (it.cpu_driven || !can_get))
            });
            if gpu.is_some() || reach == Reach::OnGpu {
                let is_put = may_expose && !can_get && is_worth_a_put(&outlet, id, reach);
                put_lanes = match is_put {
                    true => bulk::lanes_for(&mut outlet, (gpu, Direction::Write), None),
                    false => LaneSet::default(),
                };
            } else if can_get && !put_lanes.is_empty() {
                let [theirs, ours] =
                    [reach, reach_of(&outlet, id)].map(|it| can_map && it == Reach::Mappable);
                // In a collective's exchange each CPU has a message of its own to move, so halves gain nothing.
                let is_exchange = outlet.channel.operations() > 1
                    && outlet.ops[id].arrival().is_some_and(|it| it.0 == Context::COLLECTIVE);
                receive.is_sampled = !theirs && !ours && !is_exchange;
                let tuner = &mut self.partners.of(peer).tuner;
                let is_split = receive.is_sampled
                    && tuner.get_or_insert_default().enter(len, now()) == Way::Split;
                can_get = theirs || is_split;
                put_lanes = if ours || is_split { put_lanes } else { LaneSet::default() };
            }
            list = expose(&mut outlet, id, &mut receive.handle, put_lanes, WRITABLE);
            if can_get {
                ours = if list.is_empty() { len } else { (len / 2) & !4095 };
            }
        }
        let (by_get, by_put) = (ours, !list.is_empty());
        tracing::trace!(peer = %base.channels.who(peer), len, by_get, by_put, "matched a rendezvous");
        base.ops[id].expect_bytes(len);
        if ours < len {
            let cts =
                Body::Cts { send, receive: id, offset: ours, len: len - ours, base: 0, total: len };
            base.channels.post_with(peer, cts, list);
        }
        if ours > 0 {
            transfers.start(
                base,
                (id, Opcode::Get, 0..ours),
                (RemoteBuffer::Message(send, 0), &receive.rts.segments),
            );
        }
        base.ops.settle(id);
    }

    fn begin_parts(&mut self, base: &mut Base, whole: OpId, (index, send): (usize, OpId)) {
        let (peer, buffer) = (base.ops[whole].peer(), base.ops[whole].buffer());
        let parts = (0..PARTS).map(|number| {
            let (handle, offset) = (MemoryHandle::default(), number * CHUNK);
            let then = self.add_task(Task::Part(Part {
                whole: base.ops.hold(whole),
                send,
                offset,
                handle,
            }));
            let part = base.ops.start_with((peer, buffer, Loan::Firm), Some(then));
            base.ops.forget(part);
            base.ops.settle(part);
            part
        });
        let parts = parts.collect();
        if let Task::Receive(receive) = &mut self.tasks[index] {
            receive.parts = parts;
        }
    }

    /// Lets go of the part that has arrived, and asks for the next.
    pub(super) fn resume_part<B: Btl>(
        &mut self,
        base: &mut Base,
        rails: &mut Rails<B>,
        id: OpId,
        index: usize,
    ) {
        let Task::Part(Part { whole, send, offset, handle }) = &mut self.tasks[index] else {
            unreachable!("it is a part")
        };
        base.revoke(rails, std::mem::take(handle));
        let (peer, total) = (base.ops[id].peer(), base.ops[whole.id()].received_len());
        if *offset >= total || base.ops[id].is_given_up() {
            let Task::Part(Part { whole, .. }) = self.tasks.remove(index) else {
                unreachable!("it is a part")
            };
            base.ops.complete(id);
            return base.ops.release(whole);
        }
        let len = CHUNK.min(total - *offset);
        let buffer = base.ops[whole.id()].slice(*offset, len);
        base.ops[id].set_buffer(buffer);
        base.ops[id].expect_bytes(len);
        let list = base.outlet(rails, peer).map(|mut outlet| {
            let lanes = LaneSet::of(outlet.channel.lanes(), |lane| lane.can(|it| it.put));
            expose(&mut outlet, id, handle, lanes, WRITABLE)
        });
        let cts =
            Body::Cts { send: *send, receive: id, offset: *offset, len, base: *offset, total };
        base.channels.post_with(peer, cts, list.unwrap_or_default());
        *offset += PARTS * CHUNK;
    }
}
