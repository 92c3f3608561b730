//! UDP sockets, for a host that allows nothing better. They need no privilege.
//!
//! The kernel owns the headers, so this is no [`Port`](crate::Port): it moves datagrams and not
//! frames. A trip through the kernel costs microseconds, so datagrams of one length to one place
//! make it together, as a *train*, which the kernel or the NIC splits (`UDP_SEGMENT`) and the
//! receiving kernel joins again (`UDP_GRO`).

mod message;
mod socket;
mod sources;
mod train;

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::{iter, mem};

use byway_process::Uninherited;
use ipnet::IpNet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::sources::Sources;
pub use self::train::Route;
use self::train::Train;
use crate::error::During;
use crate::host::address::addressed;
use crate::xdp::{interface::Interface, signal::Signal};
use crate::{Armed, ROCE_PORT, Result};

/// A datagram that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a> {
    /// Its source address and port.
    pub from: SocketAddr,
    /// IPv6's traffic class, or IPv4's type of service.
    pub traffic_class: u8,
    /// Its payload.
    pub bytes: &'a [u8],
}

/// UDP from and to one address of the kernel's. No method blocks.
///
/// A datagram that the kernel will not send is lost with no error.
#[derive(Debug)]
pub struct Udp {
    listener: Uninherited<UdpSocket>,
    local: SocketAddr,
    network: IpNet,
    interface: Interface,
    sources: Sources,
    signal: Signal,
    arrived: Box<[u8]>,
    /// The train that is being filled, and those that a socket has had no room for.
    train: Train,
    backlog: VecDeque<Train>,
    can_segment: bool,
    sends: u64,
}

impl Udp {
    /// Listens on `address`, or else on the interface's first, at port 4791. If that is taken, or
    /// the NIC keeps it for its own RoCE, any other serves.
    ///
    /// # Errors
    /// [`Unusable`](crate::Error::Unusable), with the remedy, if the interface is unknown or has no
    /// such address.
    pub fn open(interface: &str, address: Option<IpAddr>) -> Result<Self> {
        let port = if crate::host::keeps_roce_port(interface) { 0 } else { ROCE_PORT };
        let (interface, network) = addressed(&format!("udp/{interface}"), interface, address)?;
        let mut local = SocketAddr::new(network.addr(), port);
        if let SocketAddr::V6(local) = &mut local {
            local.set_scope_id(interface.index);
        }
        let (listener, can_segment) = socket::listener(local).during("open a UDP socket")?;
        local.set_port(listener.local_addr().during("read a socket's address")?.port());
        tracing::debug!(interface.name, %local, can_segment, "opened a UDP socket");
        Ok(Self {
            signal: Signal::new(iter::empty()).during("create a port's signal")?,
            listener,
            local,
            network,
            interface,
            sources: Sources::default(),
            arrived: vec![0; 1 << 16].into(),
            train: Train::new(local),
            backlog: VecDeque::new(),
            can_segment,
            sends: 0,
        })
    }

    /// Its address, with the interface's prefix.
    pub fn network(&self) -> IpNet {
        self.network
    }

    /// Where it listens.
    pub fn local(&self) -> SocketAddr {
        self.local
    }

    /// The interface's MTU.
    pub fn mtu(&self) -> Result<usize> {
        self.interface.mtu()
    }

    /// Whether the interface is up and has a carrier.
    pub fn is_link_up(&self) -> Result<bool> {
        self.interface.is_running()
    }

    /// The datagrams and trains that the socket has had no room to receive.
    pub fn dropped(&self) -> u64 {
        socket::dropped(&self.listener)
    }

    /// The system calls that it has made to send.
    pub fn sends(&self) -> u64 {
        self.sends
    }

    /// A port for a flow to send from, since switches spread flows over their links by that. Past
    /// 32 flows they share ports, and with no socket to be had they use the one that it listens on.
    pub fn lend_source(&mut self) -> u16 {
        self.sources.lend(self.local).unwrap_or(self.local.port())
    }

    /// Takes back a port that it has [lent](Self::lend_source).
    pub fn return_source(&mut self, port: u16) {
        self.sources.take_back(port);
    }

    /// Gives `take` the next datagram, or each one of the next train. Says whether there was any.
    #[inline]
    pub fn receive(&mut self, mut take: impl FnMut(Datagram<'_>)) -> Result<bool> {
        let arrival = match message::receive(&self.listener, &mut self.arrived) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            other => other.during("receive from a UDP socket")?,
        };
        let message::Arrival { from, traffic_class, len, segment } = arrival;
        for bytes in self.arrived[..len].chunks(segment.max(1)) {
            take(Datagram { from, traffic_class, bytes });
        }
        if self.signal.note_arrivals(1) {
            self.signal
                .ignore(iter::once(self.listener.as_fd()))
                .during("stop a socket's wake-ups")?;
        }
        Ok(true)
    }

    /// Whether a socket has had no room. The caller should then push no more for now.
    pub fn is_blocked(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Adds a datagram of `len` bytes, for the caller to fill. It leaves at the next
    /// [`flush`](Self::flush) at the latest.
    ///
    /// # Panics
    /// If `len` is 0, or more than a datagram can have.
    #[inline]
    pub fn push(&mut self, route: Route, len: usize) -> &mut [u8] {
        if !self.train.takes(route, len) {
            self.flush();
        }
        self.train.push(route, len)
    }

    /// Sends all that has been pushed, as far as the sockets have room.
    pub fn flush(&mut self) {
        while let Some(mut train) = self.backlog.pop_front() {
            if !self.send(&mut train) {
                self.backlog.push_front(train);
                break;
            }
        }
        if !self.train.is_empty() {
            let mut train = mem::replace(&mut self.train, Train::without_room(self.local));
            if self.is_blocked() || !self.send(&mut train) {
                self.backlog.push_back(train.take_rest());
            }
            self.train = train;
        }
    }

    /// Sends as much of a train as the socket has room for, and says whether that was all.
    fn send(&mut self, train: &mut Train) -> bool {
        let Route { from, mut to, traffic_class, may_segment } = train.route();
        let socket = self.sources.socket(from).unwrap_or(&self.listener);
        if let SocketAddr::V6(to) = &mut to {
            to.set_scope_id(self.interface.index);
        }
        while !train.is_empty() {
            let (bytes, segment) = train.next(may_segment && self.can_segment);
            self.sends += 1;
            match message::send(socket, to, traffic_class, bytes, segment) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                // Before Linux 6.11, this is the answer on an interface with no checksum offload.
                Err(error) if segment.is_some() && error.raw_os_error() == Some(libc::EIO) => {
                    let name = &self.interface.name;
                    byway_process::warn_once("UDP segmentation", || {
                        format!(
                            "the kernel will not segment UDP on {name}, so long messages are slow; \
                             try `ethtool -K {name} tx on`"
                        )
                    });
                    self.can_segment = false;
                    continue;
                }
                Err(error) => tracing::debug!(%to, %error, "the kernel refused a datagram"),
            }
            train.advance(bytes.len());
        }
        true
    }

    /// Prepares to sleep. Until the next `receive`, the [`signal`](Self::signal) becomes readable
    /// when a datagram arrives, and when it is time to flush again.
    pub fn arm(&mut self) -> Result<Armed> {
        self.flush();
        if poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], Some(&Timespec::default()))
            != Ok(0)
        {
            return Ok(Armed::Busy);
        }
        if self.signal.note_sleep(1) {
            self.signal.watch(iter::once(self.listener.as_fd())).during("watch a socket")?;
        }
        self.signal.reset_timer(self.is_blocked()).during("set a port's timer")?;
        Ok(Armed::Quiet)
    }

    /// The descriptor to sleep on.
    pub fn signal(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}
