//! Datagrams that can go to the kernel as one: they have one route, and all but the last have one
//! length.

use std::net::SocketAddr;

/// The most bytes in a datagram over IPv4, and so in a train.
const MAX_BYTES: usize = 65_507;
/// What every kernel that can split a train allows.
const MAX_DATAGRAMS: usize = 64;

/// How a datagram is addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Its source port, which is one that was [lent](super::Udp::lend_source).
    pub from: u16,
    /// Its destination.
    pub to: SocketAddr,
    /// IPv6's traffic class, or IPv4's type of service.
    pub traffic_class: u8,
    /// Whether it may go in a train. Otherwise its IPv4 id is sure to be 0.
    pub may_segment: bool,
}

#[derive(Debug)]
pub(super) struct Train {
    route: Route,
    /// The datagrams that have yet to leave are in `start..end`.
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
    /// The length of each, and the most that `end` may come to.
    segment: usize,
    limit: usize,
}

impl Train {
    pub fn new(to: SocketAddr) -> Self {
        Self { bytes: vec![0; MAX_BYTES].into(), ..Self::without_room(to) }
    }

    pub fn without_room(to: SocketAddr) -> Self {
        let route = Route { from: 0, to, traffic_class: 0, may_segment: false };
        Self { route, bytes: Box::default(), start: 0, end: 0, segment: 0, limit: 0 }
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// Whether a datagram can join those that it has.
    #[inline]
    pub fn takes(&self, route: Route, len: usize) -> bool {
        self.is_empty()
            || len <= self.segment && self.end + len <= self.limit && route == self.route
    }

    /// Adds a datagram that it [`takes`](Self::takes).
    #[inline]
    pub fn push(&mut self, route: Route, len: usize) -> &mut [u8] {
        assert!(len > 0, "a datagram is not empty");
        if self.is_empty() {
            (self.route, self.start, self.end, self.segment) = (route, 0, 0, len);
            self.limit = MAX_BYTES.min(MAX_DATAGRAMS * len);
        }
        self.end += len;
        if len < self.segment {
            self.limit = self.end;
        }
        &mut self.bytes[self.end - len..self.end]
    }

    /// What to send next, and the length of each datagram if that is several.
    pub fn next(&self, may_segment: bool) -> (&[u8], Option<u16>) {
        let rest = &self.bytes[self.start..self.end];
        match rest.split_at_checked(self.segment) {
            Some((_, [_, ..])) if may_segment => (rest, Some(self.segment as u16)),
            Some((first, _)) => (first, None),
            None => (rest, None),
        }
    }

    /// Forgets `len` bytes that have left.
    pub fn advance(&mut self, len: usize) {
        self.start += len;
    }

    /// Moves what has yet to leave into a train of just that size.
    pub fn take_rest(&mut self) -> Self {
        let bytes = Box::<[u8]>::from(&self.bytes[self.start..self.end]);
        self.start = self.end;
        Self { start: 0, end: bytes.len(), limit: 0, bytes, ..*self }
    }
}
