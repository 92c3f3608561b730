//! The `tcp` BTL: a connection per link, and a system call per burst.
//!
//! Small fragments are coalesced, and large ones leave from and land in the caller's memory. A
//! rail with a link or two reads them directly; a larger one asks epoll, so idle links are free.
//! It listens only where an acceptor has needed to, and a handshake proves each connection.

mod accept_queue;
mod buffer;
mod frame;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
mod handshake;
mod inbound;
mod interface;
mod links;
mod outbound;
mod route;
mod socket;
mod stream;
mod watch;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use self::frame::{COPY_LIMIT, MAX_PAYLOAD, SHORTEST_BLOCK};
pub use self::interface::{Address, Interface, interfaces};
use self::links::Links;
use self::route::Site;
use self::stream::Shared;
use crate::*;

const EAGER_LIMIT: usize = 64 << 10;

/// The `tcp` BTL.
pub struct Tcp {
    links: Links,
    shared: Shared,
    site: Site,
    /// Whether the caller may have slept since the last poll.
    was_armed: bool,
    /// When the links that are sending are next looked at.
    next_look: Instant,
    attributes: Attributes,
}

impl Tcp {
    /// Opens a rail on the named interface, or else on whichever address reaches each peer.
    pub fn open(interface: Option<&str>) -> Result<Self, Error> {
        Self::open_within(interface, None)
    }

    /// The same, for a rail that may listen only on these ports.
    pub fn open_within(interface: Option<&str>, ports: ip::Ports) -> Result<Self, Error> {
        let site = Site::new(interface)?;
        let shared = Shared::new()?;
        let attributes = Attributes {
            kind: "tcp",
            name: interface.map_or("tcp".into(), |name| format!("tcp:{name}")),
            eager_limit: EAGER_LIMIT,
            max_fragment: MAX_PAYLOAD,
            rendezvous_threshold: 256 << 10,
            latency: Duration::from_micros(20),
            bandwidth: 1_250_000_000,
            exclusivity: 50,
            is_network: true,
            shares_memory: false,
            endurance: watch::ENDURANCE,
            rdma: None,
        };
        let (links, next_look) = (Links::new(&shared.epoll, ports)?, Instant::now());
        Ok(Self { links, shared, site, was_armed: false, next_look, attributes })
    }

    /// Starts a frame with up to `limit` bytes of `data`, in place if that is worth a write.
    fn prepare(
        &mut self,
        link: Link,
        header: &[u8],
        data: &mut Source,
        limit: usize,
    ) -> Option<Descriptor> {
        let outbound = self.links.stream(link)?.outbound()?;
        let len = data.len().min(limit);
        let in_place = if len > COPY_LIMIT { data.take_in_place(len) } else { None };
        if in_place.is_some() {
            outbound.frame(&mut self.shared.pool, header, len, 0);
        } else {
            data.pack(outbound.frame(&mut self.shared.pool, header, len, len));
        }
        Some(Descriptor { slot: 0, len, in_place: in_place.map(|bytes| bytes.cast()) })
    }
}

// SAFETY: the kernel touches the caller's memory only during a read or write. The pointers kept for
// those are dropped when the payload is complete, and with the link.
unsafe impl Btl for Tcp {
    #[inline]
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let counters = &self.shared.counters;
        vec![
            ("writes", counters.writes),
            ("reads", counters.reads),
            ("bytes_landed_in_place", counters.bytes_landed_in_place),
        ]
    }

    fn locator(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.site.addresses).expect("plain data can be encoded")
    }

    fn affinity(&self, path: Path, locator: &[u8]) -> Result<u8, Error> {
        let theirs: Vec<Address> = postcard::from_bytes(locator)
            .map_err(|_| Error::Malformed("an incomplete TCP locator"))?;
        Ok(self.site.route(path, &theirs)?.affinity)
    }

    fn offer(&mut self, contact: Contact) -> Result<(Link, Card), Error> {
        self.links.offer(contact, &self.site)
    }

    fn connect(&mut self, link: Link, card: Card) -> Result<Linked, Error> {
        self.links.connect(link, &card, &self.site, &self.shared.epoll)
    }

    fn set_patience(&mut self, link: Link, patience: Duration) {
        self.links.set_patience(link, patience);
    }

    fn disconnect(&mut self, link: Link) {
        self.links.remove(link, &self.shared.epoll);
    }

    #[inline]
    fn sendi(&mut self, link: Link, header: &[u8], data: &mut Source, urgency: Urgency) -> Sendi {
        let len = data.len();
        if len > COPY_LIMIT {
            return self
                .prepare(link, header, data, EAGER_LIMIT)
                .map_or(Sendi::Busy, Sendi::Prepared);
        }
        let Some(stream) = self.links.stream(link) else { return Sendi::Busy };
        let Some(outbound) = stream.outbound() else { return Sendi::Busy };
        data.pack(outbound.frame(&mut self.shared.pool, header, len, len));
        stream.commit(&mut self.shared, urgency);
        Sendi::Sent
    }

    fn alloc(&mut self, link: Link, header: &[u8], len: usize) -> Option<(Descriptor, &mut [u8])> {
        let outbound = self.links.stream(link)?.outbound()?;
        let payload = outbound.frame(&mut self.shared.pool, header, len, len);
        Some((Descriptor { slot: 0, len, in_place: None }, payload))
    }

    fn prepare_src(&mut self, link: Link, header: &[u8], data: &mut Source) -> Option<Descriptor> {
        self.prepare(link, header, data, MAX_PAYLOAD)
    }

    unsafe fn send(
        &mut self,
        link: Link,
        descriptor: Descriptor,
        token: Token,
        urgency: Urgency,
    ) -> Posted {
        let stream = self.links.stream(link).expect("the descriptor is this link's");
        let Descriptor { in_place, len, .. } = descriptor;
        let in_place = in_place.map(|start| Convertor::contiguous(start.cast_mut(), len));
        // SAFETY: passed on to the caller.
        unsafe { stream.send(&mut self.shared, in_place, token, urgency) }
    }

    unsafe fn send_gathered(
        &mut self,
        link: Link,
        header: &[u8],
        data: &mut Source,
        token: Token,
        urgency: Urgency,
    ) -> Option<Posted> {
        let stream = self.links.stream(link)?;
        let (outbound, len) = (stream.outbound()?, data.len().min(MAX_PAYLOAD));
        // SAFETY: the caller keeps the data and its description.
        unsafe {
            let payload = data.convertor().slice(0, len);
            let is_in_place = len > COPY_LIMIT && payload.has_blocks_of(SHORTEST_BLOCK);
            let copied = if is_in_place { 0 } else { len };
            data.pack(outbound.frame(&mut self.shared.pool, header, len, copied));
            data.skip(len - copied);
            Some(stream.send(&mut self.shared, is_in_place.then_some(payload), token, urgency))
        }
    }

    #[inline]
    fn push(&mut self) {
        while let Some(link) = self.shared.holding.pop() {
            if let Some(stream) = self.links.stream(link) {
                stream.push(&mut self.shared);
            }
        }
    }

    #[inline]
    fn poll(&mut self, now: Instant, sink: &mut impl Sink) {
        self.push();
        if now >= self.next_look {
            self.next_look = now + watch::INTERVAL;
            self.shared.is_sending = self.links.look_for_cuts(now);
        }
        // Whatever ended a sleep must be served, and only epoll knows if it was a listener.
        if std::mem::take(&mut self.was_armed) || !self.links.are_few_and_open() {
            self.links.poll_ready(now, &mut self.shared, sink);
        } else {
            self.links.poll_each(&mut self.shared, sink);
        }
        if self.links.deadline().is_some_and(|deadline| deadline <= now) {
            self.links.expire(now, &mut self.shared, sink);
        }
    }

    fn arm(&mut self) -> Armed {
        self.push();
        self.links.close_callers_if_unused();
        self.was_armed = true;
        let look = (self.shared.is_sending && !self.links.is_empty()).then_some(self.next_look);
        Armed::Until(self.links.deadline().into_iter().chain(look).min())
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shared.epoll.as_fd())
    }
}
