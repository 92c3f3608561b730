//! A rail's links, each on its way from an offer through a handshake to an open stream.
//!
//! A link's socket is in the rail's epoll set, under the link's number, from when the link gets it
//! until the link fails or is removed. A failed link has no socket, and reports nothing more.

use std::collections::{HashSet, VecDeque};
use std::mem::{MaybeUninit, replace};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use slab::Slab;

use super::accept_queue::AcceptQueue;
use super::handshake::{CardBody, Probe, TIMEOUT, Ticket};
use super::route::Site;
use super::socket::{Epoll, Socket};
use super::stream::{Shared, Stream};
use crate::*;

/// Up to this many links, to read each is quicker than to ask epoll first.
const FEW: usize = 2;
/// How many callers may wait in the accept queue, beyond one for each link that is not open yet.
const SPARE_CALLERS: usize = 32;
/// The accept queue's key in the epoll set, which no link has.
const ACCEPT_QUEUE: u64 = u64::MAX;

enum State {
    Offered {
        contact: Contact,
        ours: Ticket,
    },
    /// An acceptor waits for the initiator to connect.
    Expecting {
        ours: Ticket,
        theirs: Ticket,
    },
    Probing(Box<Probe>),
    Open(Box<Stream>),
    Failed,
}

struct Entry {
    peer: PeerIndex,
    state: State,
    patience: Duration,
}

pub(super) struct Links {
    entries: Slab<Entry>,
    open: Vec<Link>,
    /// The links that are probing, each with its deadline, oldest first.
    probing: VecDeque<(Instant, Link)>,
    /// The addresses on the way to which something drops full-sized packets without a word.
    narrow: HashSet<IpAddr>,
    accept_queue: AcceptQueue,
}

impl Links {
    pub fn new(epoll: &Epoll, ports: ip::Ports) -> Result<Self, Error> {
        let accept_queue = AcceptQueue::new(ports)?;
        epoll.add(&accept_queue, ACCEPT_QUEUE, EventFlags::IN)?;
        let (entries, open, probing, narrow) = Default::default();
        Ok(Self { entries, open, probing, narrow, accept_queue })
    }

    /// The link's stream, if it is open.
    #[inline]
    pub fn stream(&mut self, link: Link) -> Option<&mut Stream> {
        match &mut self.entries.get_mut(link.0 as usize)?.state {
            State::Open(stream) => Some(stream),
            _ => None,
        }
    }

    pub fn offer(&mut self, contact: Contact, site: &Site) -> Result<(Link, Card), Error> {
        let link = Link(self.entries.vacant_key() as u32);
        let (local, ours) = (site.local(contact.path)?, Ticket::new(link)?);
        let mut body = CardBody { ticket: ours, addresses: vec![], ports: vec![] };
        if contact.role == Role::Acceptor {
            // A call that could not be taken would only time out, and not say why.
            Signal::new()?;
            // One address may be unfit to bind, as a tentative IPv6 one is, while others work.
            let mut refusal = None;
            for address in local {
                match self.accept_queue.port(address.ip) {
                    Ok(port) => {
                        body.ports.push(port);
                        body.addresses.extend(site.is_named().then_some(address));
                    }
                    Err(error) => refusal = Some(error),
                }
            }
            if let Some(error) = refusal.filter(|_| body.ports.is_empty()) {
                return Err(error);
            }
        }
        let state = State::Offered { contact, ours };
        self.entries.insert(Entry { peer: contact.peer, state, patience: Duration::MAX });
        Ok((link, body.card()))
    }

    pub fn connect(
        &mut self,
        link: Link,
        card: &Card,
        site: &Site,
        epoll: &Epoll,
    ) -> Result<Linked, Error> {
        let state = &mut self.entries[link.0 as usize].state;
        let State::Offered { contact, ours } = *state else { panic!("the link is not on offer") };
        let CardBody { ticket: theirs, addresses, ports } = CardBody::parse(card)?;
        if contact.role == Role::Acceptor {
            *state = State::Expecting { ours, theirs };
            return Ok(Linked::Up);
        }
        let route = site.route(contact.path, &addresses)?;
        let port = ports.get(route.index).ok_or(Error::Malformed("a TCP card with no port"))?;
        let to = match contact.path {
            Path::Ip { local, .. } => ip::on_link_of(local, (route.to, *port).into()),
            _ => (route.to, *port).into(),
        };
        let max_segment = self.narrow.contains(&route.to).then_some(ip::SAFE_SEGMENT);
        let probe = Probe::start((route.from, to, max_segment), ours, theirs, epoll)?;
        *state = State::Probing(Box::new(probe));
        self.probing.push_back((Instant::now() + TIMEOUT, link));
        Ok(Linked::Probing)
    }

    pub fn set_patience(&mut self, link: Link, patience: Duration) {
        self.entries[link.0 as usize].patience = patience;
    }

    /// Gives up the links that are cut, and says whether any needs another look.
    #[cold]
    pub fn look_for_cuts(&mut self, now: Instant) -> bool {
        let mut is_sending = false;
        for (_, Entry { state, patience, .. }) in &mut self.entries {
            if let State::Open(stream) = state {
                is_sending |= stream.look(now, *patience);
            }
        }
        is_sending
    }

    pub fn remove(&mut self, link: Link, epoll: &Epoll) {
        self.close(link, epoll);
        self.entries.remove(link.0 as usize);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether `poll_each` would miss nothing, and be the quicker way.
    #[inline]
    pub fn are_few_and_open(&self) -> bool {
        self.entries.len() <= FEW && self.open.len() == self.entries.len()
    }

    /// Tries every open link.
    #[inline]
    pub fn poll_each(&mut self, shared: &mut Shared, sink: &mut impl Sink) {
        // Backwards, since a link that fails leaves the list.
        for at in (0..self.open.len()).rev() {
            self.poll(self.open[at], EventFlags::IN | EventFlags::OUT, shared, sink);
        }
    }

    /// Serves a batch of the sockets that epoll finds ready.
    pub fn poll_ready(&mut self, now: Instant, shared: &mut Shared, sink: &mut impl Sink) {
        for event in shared.epoll.ready(&mut [MaybeUninit::uninit(); _]) {
            match event.data.u64() {
                ACCEPT_QUEUE => self.serve_accept_queue(now, &shared.epoll),
                link => self.poll(Link(link as u32), event.flags, shared, sink),
            }
        }
    }

    /// When the next handshake runs out of time.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let probe = self.probing.front().map(|&(deadline, _)| deadline);
        probe.into_iter().chain(self.accept_queue.deadline()).min()
    }

    /// Ends the handshakes whose time is up.
    #[cold]
    pub fn expire(&mut self, now: Instant, shared: &mut Shared, sink: &mut impl Sink) {
        self.serve_accept_queue(now, &shared.epoll);
        while let Some((_, link)) = self.probing.pop_front_if(|(deadline, _)| *deadline <= now) {
            // The answer may be here, behind a full batch of other events.
            self.poll(link, EventFlags::IN, shared, sink);
            if let State::Probing(probe) = &self.entries[link.0 as usize].state {
                self.fail(link, probe.timed_out(), &shared.epoll, sink);
            }
        }
    }

    /// Closes the callers of a rail that has no link. Such a rail is not polled, so they would leave
    /// its signal raised for ever.
    pub fn close_callers_if_unused(&mut self) {
        if self.entries.is_empty() {
            self.accept_queue.serve(Instant::now(), 0);
        }
    }

    #[inline]
    fn poll(&mut self, link: Link, ready: EventFlags, shared: &mut Shared, sink: &mut impl Sink) {
        let outcome = match self.stream(link) {
            Some(stream) => stream.poll(ready, shared, sink),
            None => self.advance_probe(link, &shared.epoll, sink),
        };
        if let Err(error) = outcome {
            self.fail(link, error, &shared.epoll, sink);
        }
    }

    #[cold]
    fn advance_probe(
        &mut self,
        link: Link,
        epoll: &Epoll,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        let Entry { peer, state, .. } = &mut self.entries[link.0 as usize];
        if let State::Probing(probe) = state
            && probe.advance(epoll)?
            && let State::Probing(probe) = replace(state, State::Failed)
        {
            sink.link_up(*peer, link);
            self.probing.retain(|&(_, probing)| probing != link);
            self.begin_stream(link, probe.callee.socket);
        }
        Ok(())
    }

    /// Gives each caller with a good ticket to its link, and hangs up on the rest.
    #[cold]
    fn serve_accept_queue(&mut self, now: Instant, epoll: &Epoll) {
        let limit = SPARE_CALLERS + self.entries.len() - self.open.len();
        for (ticket, socket) in self.accept_queue.serve(now, limit) {
            if let Some(entry) = self.entries.get(ticket.link as usize)
                && let State::Expecting { ours, theirs } = entry.state
                && ticket == ours
                && epoll.add(&socket, ticket.link.into(), EventFlags::IN).is_ok()
            {
                if !theirs.answer(&socket) {
                    // The first read then reports the link down.
                    socket.shut_down();
                }
                self.begin_stream(Link(ticket.link), socket);
            }
        }
    }

    fn begin_stream(&mut self, link: Link, socket: Socket) {
        let Entry { peer, state, patience } = &mut self.entries[link.0 as usize];
        ip::retransmission::bound_back_off(&socket, *patience);
        *state = State::Open(Box::new(Stream::new(socket, link, *peer)));
        self.open.push(link);
    }

    #[cold]
    fn fail(&mut self, link: Link, mut error: Error, epoll: &Epoll, sink: &mut impl Sink) {
        // Either end may be the first to give such a probe up.
        if let State::Probing(probe) = &self.entries[link.0 as usize].state
            && let Some((to, cause)) = probe.black_hole()
        {
            if self.narrow.insert(to) {
                tracing::warn!("{cause}; sending it small packets from now on, which is slower");
            }
            error = cause;
        }
        self.close(link, epoll);
        sink.link_down(self.entries[link.0 as usize].peer, link, error);
    }

    fn close(&mut self, link: Link, epoll: &Epoll) {
        match replace(&mut self.entries[link.0 as usize].state, State::Failed) {
            State::Probing(probe) => {
                epoll.remove(&probe.callee.socket);
                self.probing.retain(|&(_, probing)| probing != link);
            }
            State::Open(stream) => {
                epoll.remove(&stream.socket);
                self.open.retain(|&open| open != link);
            }
            State::Offered { .. } | State::Expecting { .. } | State::Failed => {}
        }
    }
}
