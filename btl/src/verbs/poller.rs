//! Polling and sleeping. All links share one completion queue, so an idle link costs nothing.
//!
//! Completions that must be taken from the device while there is no sink wait in a backlog, which
//! the next poll handles first.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use byway_verbs::{
    Completion, CompletionQueue, Opcode, Provider, QueuePair, QueuePairConfig, ReceiveCapacity,
    Receives, SendCapacity, Wake,
};
use rustix::event::epoll;

use super::receive_queue::{ReceiveQueue, is_receive};
use super::send_queue::SendQueue;
use super::sizes::Sizes;
use super::table::ConnectionTable;
use crate::error::During;
use crate::{Armed, Card, Contact, Error, Link, Sink};

/// The most completions that one poll takes from the device.
const BATCH: usize = 16;
/// How often a poll looks for asynchronous events, late probes, spare send buffers and idle
/// registrations of GPU memory.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
const NOT_A_FRAME: &str = "a message that is not a frame";

pub(super) struct Poller<P: Provider> {
    completions: CompletionQueue<P>,
    /// The entries that the completion queue has, and the most that it can be given.
    depth: u32,
    max_depth: u32,
    batch: [Completion; BATCH],
    backlog: Vec<Completion>,
    receives: ReceiveQueue<P>,
    /// A send has made room since the last `arm`, perhaps on another link, whose sender must hear.
    has_reaped: bool,
    next_review: Instant,
    /// An epoll of the worklist's alarm, the completion queue and the device.
    signal: OwnedFd,
}

impl<P: Provider> Poller<P> {
    pub(super) fn new(table: &ConnectionTable<P>, sizes: &Sizes) -> Result<Self, Error> {
        let device = table.port().device();
        let completions = CompletionQueue::new(device, sizes.completions)?;
        let signal = epoll::create(epoll::CreateFlags::CLOEXEC).during("make an epoll")?;
        for source in [table.shared().work.alarm().as_fd(), completions.as_fd(), device.as_fd()] {
            epoll::add(&signal, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
                .during("watch an RDMA device")?;
        }
        Ok(Self {
            completions,
            depth: sizes.completions,
            max_depth: device.limits().completion_depth,
            batch: [Completion::default(); BATCH],
            backlog: Vec::with_capacity(BATCH),
            receives: ReceiveQueue::new(table.port().domain(), sizes)?,
            has_reaped: false,
            next_review: Instant::now(),
            signal,
        })
    }

    /// Makes one more link. The shared queues grow first, so that the link finds room in them even if
    /// every other link keeps all that it can hold.
    pub(super) fn create_link(
        &mut self,
        contact: Contact,
        table: &mut ConnectionTable<P>,
        sizes: &Sizes,
    ) -> Result<(Link, Card), Error> {
        let (link, reads) = (table.next_link(), sizes.send_queue.depth.div_ceil(2));
        let requests = sizes.send_queue.depth + if sizes.wants_reader() { reads } else { 0 };
        let buffers = self.receives.buffers_with(link);
        // The budget gives receive buffers three entries in four at most.
        let wanted = buffers + (buffers / 2).max((table.len() + 1) * requests as usize);
        let entries = &mut table.shared_mut().entries;
        if wanted > self.depth as usize && self.depth < self.max_depth {
            let depth = self.max_depth.min(self.depth.saturating_mul(2) | 1);
            match self.completions.grow(depth) {
                Ok(()) => entries.grow(depth - mem::replace(&mut self.depth, depth)),
                Err(error) => {
                    tracing::warn!("peers may have to wait for each other's completions: {error}");
                    self.max_depth = self.depth;
                }
            }
        }
        let receives = self.receives.provide_for(link, entries)?;
        let create = |send, receives| {
            let config = QueuePairConfig::new(&self.completions, send, receives);
            QueuePair::new(table.port().domain(), &config)
        };
        let qp = create(sizes.send_queue, receives)?;
        let reader = sizes.wants_reader().then(|| {
            let unused = Receives::Own(ReceiveCapacity { depth: 1, entries: 1 });
            create(SendCapacity { depth: reads, entries: 1, inline: 0 }, unused)
        });
        let is_on_engine = table.port().device().port().engine.is_some();
        let card =
            table.offer(contact, SendQueue::new(qp, reader.transpose()?, link, is_on_engine));
        self.receives.fill(link, table);
        Ok((link, card))
    }

    /// Destroys a link that has quiesced. Afterwards no completion or event of its queue pairs exists
    /// anywhere, so the device may reuse their numbers, and the BTL the link.
    pub(super) fn destroy_link(&mut self, link: Link, table: &mut ConnectionTable<P>) {
        // Some drivers erase a queue pair's completions with it, and their buffers would be lost.
        self.drain(table);
        let numbers = table.remove(link);
        // Other drivers leave them, and may have added some since.
        self.drain(table);
        table.read_events();
        for stale in self.backlog.extract_if(.., |it| numbers.contains(&Some(it.qp()))) {
            discard(&stale, &mut self.receives, table);
        }
        // The next link of this number posts all of its own buffers, so none may still be waiting.
        self.receives.post_used(table);
    }

    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        now: Instant,
        table: &mut ConnectionTable<P>,
        sink: &mut impl Sink,
    ) {
        if table.shared().work.len() + self.backlog.len() != 0 {
            return self.catch_up_and_poll(now, table, sink);
        }
        let count = self.fetch(table);
        // Where latency matters a frame comes alone, and then no loop need keep its state.
        if count == 1
            && let Some(immediate) = frame_immediate(&self.batch[0])
        {
            deliver(&self.batch[0], immediate, &mut self.receives, table, sink);
            table.push();
        } else if count > 0 || now >= self.next_review {
            self.finish_poll(count, now, table, sink);
        }
    }

    #[inline(never)]
    fn catch_up_and_poll(
        &mut self,
        now: Instant,
        table: &mut ConnectionTable<P>,
        sink: &mut impl Sink,
    ) {
        table.push();
        self.handle_backlog(table, sink);
        let count = self.fetch(table);
        self.finish_poll(count, now, table, sink);
    }

    /// Handles the first `count` completions of the batch, and then whatever has become due.
    #[inline(never)]
    fn finish_poll(
        &mut self,
        count: usize,
        now: Instant,
        table: &mut ConnectionTable<P>,
        sink: &mut impl Sink,
    ) {
        for completion in &self.batch[..count] {
            handle(completion, &mut self.receives, table, sink);
        }
        table.push();
        if now >= self.next_review {
            self.review(now, table);
        }
        if table.shared().work.has_failures() {
            self.report_failures(table, sink);
        }
    }

    #[cold]
    fn review(&mut self, now: Instant, table: &mut ConnectionTable<P>) {
        self.next_review = now + REVIEW_INTERVAL;
        table.read_events();
        table.expire_probes(now);
        table.shared_mut().buffers.review();
        table.port_mut().gpus().expire(now);
    }

    /// Reports each failure after all that its link had received.
    #[cold]
    fn report_failures(&mut self, table: &mut ConnectionTable<P>, sink: &mut impl Sink) {
        // A link that fails from here on may receive after the drain, so it waits for the next.
        let failures = table.shared_mut().work.take_failures();
        self.drain(table);
        self.handle_backlog(table, sink);
        for (link, error) in failures {
            table.get(link).0.report_failure(error, sink);
        }
    }

    #[inline(never)]
    fn handle_backlog(&mut self, table: &mut ConnectionTable<P>, sink: &mut impl Sink) {
        for completion in self.backlog.drain(..) {
            handle(&completion, &mut self.receives, table, sink);
        }
    }

    /// Fills the front of the batch, and says how much of it.
    #[inline(always)]
    fn fetch(&mut self, table: &mut ConnectionTable<P>) -> usize {
        self.completions.poll(&mut self.batch).unwrap_or_else(|error| {
            table.fail_device(error.into());
            0
        })
    }

    /// Moves every completion to the backlog. It ends, since nothing is posted meanwhile.
    fn drain(&mut self, table: &mut ConnectionTable<P>) {
        while let count @ 1.. = self.fetch(table) {
            self.backlog.extend_from_slice(&self.batch[..count]);
        }
    }

    /// Takes back the slots, buffers and credits that have come free, so that a sender that finds
    /// no room need not leave for a poll. Whatever a sink must hear of goes to the backlog.
    #[inline(never)]
    pub(super) fn reap(&mut self, table: &mut ConnectionTable<P>) {
        if !self.backlog.is_empty() {
            return;
        }
        let count = self.fetch(table);
        self.has_reaped |= count > 0;
        let batch = &self.batch[..count];
        if let Some(at) = batch.iter().position(|it| !absorb(it, &mut self.receives, table)) {
            self.backlog.extend_from_slice(&batch[at..]);
        }
    }

    pub(super) fn arm(&mut self, table: &mut ConnectionTable<P>) -> Armed {
        table.push();
        table.shared().work.alarm().clear();
        table.read_events();
        let queue = &mut self.completions;
        if let Err(error) = queue.acknowledge().and_then(|_| queue.arm(Wake::Always)) {
            table.fail_device(error.into());
        }
        // A completion from before the queue was armed notifies no one.
        if self.backlog.is_empty() {
            let count = self.fetch(table);
            self.backlog.extend_from_slice(&self.batch[..count]);
        }
        if table.port().check().is_err() {
            // A failed device's descriptors may stay readable for good.
            for source in [self.completions.as_fd(), table.port().device().as_fd()] {
                // It fails only if an earlier call has removed the descriptor.
                let _ = epoll::delete(&self.signal, source);
            }
        }
        let has_news = !self.backlog.is_empty() || table.shared().work.has_failures();
        if mem::take(&mut self.has_reaped) || has_news {
            return Armed::Busy;
        }
        // A poll looks at these deadlines only in a review.
        let deadlines = [table.probe_deadline(), table.port_mut().gpus().next_expiry()];
        Armed::Until(deadlines.into_iter().flatten().min().map(|it| it.max(self.next_review)))
    }

    pub(super) fn signal(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

/// The immediate value of a frame, if this is the completion of one.
#[inline(always)]
fn frame_immediate(completion: &Completion) -> Option<u32> {
    let is_message = completion.succeeded() && completion.opcode() == Opcode::Receive;
    if is_message { completion.immediate() } else { None }
}

#[inline(always)]
fn handle<P: Provider>(
    completion: &Completion,
    receives: &mut ReceiveQueue<P>,
    table: &mut ConnectionTable<P>,
    sink: &mut impl Sink,
) {
    if let Some(immediate) = frame_immediate(completion) {
        deliver(completion, immediate, receives, table, sink);
    } else if !completion.succeeded() || is_receive(completion) {
        handle_fault(completion, receives, table);
    } else if let Some((connection, shared)) = table.find(completion.qp()) {
        connection.retire(completion.id(), shared, sink);
    }
}

/// Hands a frame to its connection.
#[inline(always)]
fn deliver<P: Provider>(
    completion: &Completion,
    immediate: u32,
    receives: &mut ReceiveQueue<P>,
    table: &mut ConnectionTable<P>,
    sink: &mut impl Sink,
) {
    receives.complete(
        completion.id(),
        table,
        #[inline(always)]
        |buffer, table| {
            let Some((connection, shared)) = table.find(completion.qp()) else { return };
            match buffer.get(..completion.byte_len() as usize) {
                Some(frame) => connection.receive(frame, immediate, shared, sink),
                None => connection.reject(NOT_A_FRAME, shared),
            }
        },
    );
}

/// Handles a request that failed, or a receive that holds no frame.
#[cold]
#[inline(never)]
fn handle_fault<P: Provider>(
    completion: &Completion,
    receives: &mut ReceiveQueue<P>,
    table: &mut ConnectionTable<P>,
) {
    if !completion.succeeded() {
        table.fail_request(completion);
    } else if let Some((connection, shared)) = table.find(completion.qp()) {
        connection.reject(NOT_A_FRAME, shared);
    }
    discard(completion, receives, table);
}

/// Handles a completion if all that it does is make room, and says whether it did.
#[inline(always)]
fn absorb<P: Provider>(
    completion: &Completion,
    receives: &mut ReceiveQueue<P>,
    table: &mut ConnectionTable<P>,
) -> bool {
    let Some((connection, shared)) = table.find(completion.qp()) else { return false };
    if !is_receive(completion) {
        return completion.succeeded() && connection.retire_quietly(completion.id(), shared);
    }
    let update = frame_immediate(completion).filter(|_| completion.byte_len() == 0);
    let is_absorbed = update.is_some_and(|immediate| connection.absorb_update(immediate));
    if is_absorbed {
        discard(completion, receives, table);
    }
    is_absorbed
}

/// Has the buffer of a completion posted again unread, if it has one.
#[inline(always)]
fn discard<P: Provider>(
    completion: &Completion,
    receives: &mut ReceiveQueue<P>,
    table: &mut ConnectionTable<P>,
) {
    if is_receive(completion) {
        receives.complete(completion.id(), table, |_, _| ());
    }
}
