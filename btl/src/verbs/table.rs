//! A rail's connections, found by link or by queue-pair number, and the failures that reach them
//! from the device: of a request, a queue pair, the port or the device itself.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use byway_verbs::{Completion, Event, Provider, QpNumber, Sge, Status};
use foldhash::HashMap;

use super::connection::Connection;
use super::port::{Port, fault, unreachable};
use super::rdma::OneSided;
use super::send_queue::SendQueue;
use super::shared::Shared;
use super::sizes::Sizes;
use crate::{Card, Contact, Error, Link, Linked};

/// By default the device gives up much sooner. This bounds a probe under any retry timeout.
const PROBE_PATIENCE: Duration = Duration::from_secs(8);
const GUESSES: usize = 256;

type Slot<P> = Option<Box<Connection<P>>>;

#[inline(always)]
fn connection<P: Provider>(slots: &mut [Slot<P>], link: Link) -> &mut Connection<P> {
    slots[link.0 as usize].as_mut().expect("the link exists")
}

pub(super) struct ConnectionTable<P: Provider> {
    /// Indexed by link. First, so that a drop stops every queue pair before it frees any memory.
    connections: Vec<Slot<P>>,
    /// The links of the empty slots. The last is the next to be filled.
    vacant: Vec<Link>,
    numbers: HashMap<QpNumber, Link>,
    /// The last link found for each value of a number's low bits. Devices give out numbers in runs,
    /// so this saves nearly every hash. A guess may be stale, so it is checked against its link.
    guesses: [Link; GUESSES],
    /// The links that have begun a probe, each with its deadline, oldest first.
    probes: VecDeque<(Link, Instant)>,
    shared: Shared<P>,
    port: Port<P>,
    sizes: Sizes,
}

impl<P: Provider> ConnectionTable<P> {
    pub(super) fn new(port: Port<P>, sizes: Sizes) -> Result<Self, Error> {
        let shared = Shared::new(port.domain(), &sizes)?;
        let (connections, vacant, numbers, probes) = Default::default();
        let guesses = [Link(0); _];
        Ok(Self { connections, vacant, numbers, guesses, probes, shared, port, sizes })
    }

    pub(super) fn len(&self) -> usize {
        self.connections.len() - self.vacant.len()
    }

    /// The link that the next [`offer`](Self::offer) is to make.
    pub(super) fn next_link(&self) -> Link {
        self.vacant.last().copied().unwrap_or(Link(self.connections.len() as u32))
    }

    pub(super) fn port(&self) -> &Port<P> {
        &self.port
    }

    pub(super) fn port_mut(&mut self) -> &mut Port<P> {
        &mut self.port
    }

    #[inline(always)]
    pub(super) fn shared(&self) -> &Shared<P> {
        &self.shared
    }

    pub(super) fn shared_mut(&mut self) -> &mut Shared<P> {
        &mut self.shared
    }

    /// A link's connection, with the parts that its methods need.
    #[inline(always)]
    pub(super) fn get(&mut self, link: Link) -> (&mut Connection<P>, &mut Shared<P>) {
        (connection(&mut self.connections, link), &mut self.shared)
    }

    /// What starts a one-sided operation on a link.
    pub(super) fn one_sided(&mut self, link: Link) -> OneSided<'_, P> {
        connection(&mut self.connections, link).one_sided(&mut self.shared, &self.port)
    }

    /// As [`get`](Self::get), for the queue pair that a completion or an event names.
    #[inline(always)]
    pub(super) fn find(&mut self, qp: QpNumber) -> Option<(&mut Connection<P>, &mut Shared<P>)> {
        let guess = self.guesses[qp.0 as usize % GUESSES];
        if matches!(self.connections.get(guess.0 as usize), Some(Some(it)) if it.number() == qp) {
            return Some(self.get(guess));
        }
        let link = self.look_up(qp)?;
        Some(self.get(link))
    }

    #[cold]
    fn look_up(&mut self, qp: QpNumber) -> Option<Link> {
        let link = *self.numbers.get(&qp)?;
        self.guesses[qp.0 as usize % GUESSES] = link;
        Some(link)
    }

    pub(super) fn offer(&mut self, contact: Contact, queue: SendQueue<P>) -> Card {
        let link = self.next_link();
        if self.vacant.pop().is_none() {
            self.connections.push(None);
        }
        let (connection, card) =
            Connection::offer(link, contact, queue, self.port.scratch(), &self.sizes);
        self.numbers.extend(connection.numbers().into_iter().flatten().map(|it| (it, link)));
        self.connections[link.0 as usize] = Some(Box::new(connection));
        self.shared.work.reserve(self.connections.len());
        card
    }

    /// Posts receives on a link's own queue, unless the link has stopped or gone.
    ///
    /// # Safety
    /// As for [`byway_verbs::QueuePair::post_receives`].
    pub(super) unsafe fn post_receives(
        &mut self,
        link: Link,
        receives: impl Iterator<Item = (u64, [Sge; 1])>,
    ) {
        if let Some(Some(connection)) = self.connections.get_mut(link.0 as usize) {
            // SAFETY: passed on to the caller.
            unsafe { connection.post_receives(receives, &mut self.shared) };
        }
    }

    pub(super) fn connect(&mut self, link: Link, card: &Card) -> Result<Linked, Error> {
        let linked =
            connection(&mut self.connections, link).connect(card, &self.sizes, &mut self.shared)?;
        if linked == Linked::Probing {
            self.probes.push_back((link, Instant::now() + PROBE_PATIENCE));
            self.push();
        }
        Ok(linked)
    }

    /// Destroys a connection that has quiesced, and gives the numbers that its queue pairs had.
    pub(super) fn remove(&mut self, link: Link) -> [Option<QpNumber>; 2] {
        let connection = self.connections[link.0 as usize].take().expect("the link exists");
        let numbers = connection.numbers();
        numbers.iter().flatten().for_each(|number| _ = self.numbers.remove(number));
        // The lowest is filled first, since those have the widest windows.
        self.vacant.insert(self.vacant.partition_point(|other| other.0 > link.0), link);
        self.probes.retain(|&(probing, _)| probing != link);
        connection.destroy(&mut self.shared);
        // A busy link may have room now.
        self.shared.work.alarm().raise();
        numbers
    }

    /// Posts what the due links have waiting.
    #[inline(always)]
    pub(super) fn push(&mut self) {
        if self.shared.work.has_due() {
            self.push_due();
        }
    }

    #[inline(never)]
    fn push_due(&mut self) {
        let mut due = self.shared.work.replace_due(Vec::new());
        due.retain(|&link| connection(&mut self.connections, link).push(&mut self.shared));
        self.shared.work.replace_due(due);
    }

    /// When the oldest unanswered probe runs out of time.
    pub(super) fn probe_deadline(&mut self) -> Option<Instant> {
        while let Some(&(link, _)) = self.probes.front()
            && !self.get(link).0.is_probing()
        {
            self.probes.pop_front();
        }
        self.probes.front().map(|&(_, deadline)| deadline)
    }

    pub(super) fn expire_probes(&mut self, now: Instant) {
        while self.probe_deadline().is_some_and(|deadline| deadline <= now) {
            let cause = Status::RetryExceeded.likely_cause();
            let why = format_args!("no answer in {PROBE_PATIENCE:?} (likely cause: {cause})");
            let error = unreachable(self.port.device(), why);
            connection(&mut self.connections, self.probes[0].0).fail(error, &mut self.shared);
        }
    }

    /// Fails the link of a request that did not succeed.
    #[cold]
    pub(super) fn fail_request(&mut self, completion: &Completion) {
        let (qp, status, code) = (completion.qp(), completion.status(), completion.vendor_error());
        if self.find(qp).is_some_and(|(connection, _)| !connection.has_stopped()) {
            if status == Status::Flushed {
                // This is only an effect, and an event may have the cause.
                self.read_events();
            }
            let what = format_args!("queue pair {qp}: {status}, vendor code {code:#x}");
            self.fail_queue_pair(qp, fault(self.port.device(), what));
        }
    }

    fn fail_queue_pair(&mut self, qp: QpNumber, error: Error) {
        if let Some((connection, shared)) = self.find(qp) {
            connection.fail(error, shared);
        }
    }

    fn fail_links(&mut self, error: &Error, is_spared: fn(&Connection<P>) -> bool) {
        for connection in self.connections.iter_mut().flatten().filter(|it| !is_spared(it)) {
            connection.fail(Error::Device(error.to_string().into()), &mut self.shared);
        }
    }

    /// Fails every link, and every later offer.
    #[cold]
    #[inline(never)]
    pub(super) fn fail_device(&mut self, error: Error) {
        if self.port.check().is_ok() {
            self.port.fail(&error);
            self.fail_links(&error, |_| false);
        }
    }

    /// Acts on the device's asynchronous events, which takes a system call.
    pub(super) fn read_events(&mut self) {
        loop {
            match self.port.device().next_event() {
                Ok(Some(event)) => self.handle_event(event),
                Ok(None) => return,
                Err(error) => return self.fail_device(error.into()),
            }
        }
    }

    fn handle_event(&mut self, event: Event) {
        let device = self.port.device();
        let explain = |cause| fault(device, format_args!("{event} (likely cause: {cause})"));
        let like = |status: Status| explain(status.likely_cause());
        match event {
            Event::QueuePairFailed(qp) => self.fail_queue_pair(qp, like(Status::Fatal)),
            Event::AccessViolation(qp) => self.fail_queue_pair(qp, like(Status::RemoteAccess)),
            Event::InvalidRequest(qp) => {
                self.fail_queue_pair(qp, like(Status::RemoteInvalidRequest));
            }
            Event::LastReceiveTaken(qp) => {
                if let Some((connection, _)) = self.find(qp) {
                    connection.mark_drained();
                }
            }
            Event::PortDown(port) if port == device.port().number => {
                let error = explain("a cable, a switch or the network interface is down");
                self.fail_links(&error, Connection::outlasts_port_outage);
            }
            Event::AddressChanged(port) if port == device.port().number => {
                self.port.doubt_address()
            }
            Event::CompletionQueueOverrun
            | Event::SharedReceiveQueueFailed
            | Event::DeviceFailed => self.fail_device(like(Status::Fatal)),
            _ => tracing::debug!(device = device.name(), %event, "an RDMA event"),
        }
    }
}
