//! A port on a UDP socket, which needs no privilege.
//!
//! The kernel owns the real headers. So a frame's own only say where its payload is to go, and a
//! datagram that arrives gets made-up ones.

mod batch;
mod headers;
mod socket;

use std::io::ErrorKind;
use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::{iter, mem, ptr};

use byway_process::Uninherited;
use ipnet::Ipv4Net;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::batch::Batch;
use crate::copying::{Burst, Outbox};
use crate::error::During;
use crate::host::address::addressed;
use crate::xdp::{interface::Interface, signal::Signal};
use crate::{
    Armed, Counters, Error, Frame, Gathered, HEADER_LEN, Mac, Options, Pool, PoolMut, Port, Result,
};

/// Enough for RoCE's largest path MTU and its headers.
const MAX_MTU: usize = 4200;
/// The most datagrams in one system call.
const MAX_BURST: usize = 64;

/// UDP over IPv4, from and to one address and port of the kernel's.
///
/// A frame that is anything else, or that the kernel will not send, is lost with no error.
#[derive(Debug)]
pub struct Udp {
    socket: Uninherited<UdpSocket>,
    signal: Signal,
    interface: Interface,
    name: String,
    network: Ipv4Net,
    udp_port: u16,
    pool: Pool,
    /// The buffers that `incoming` points to: always a burst's worth.
    posted: Vec<Frame>,
    incoming: Batch,
    outgoing: Batch,
    /// Between calls, it has the frames that the socket has had no room for.
    outbox: Outbox,
    counters: Counters,
}

impl Udp {
    /// Binds the interface's first IPv4 address, at port 4791 or, if that is taken, at any other.
    ///
    /// Unless the options give an MTU, it is the interface's, or 4,200 if that is less.
    ///
    /// # Errors
    /// [`Unusable`](Error::Unusable), with the remedy, if the interface is unknown or has no IPv4
    /// address, or the MTU is too large.
    pub fn open(interface: &str, options: &Options) -> Result<Self> {
        options.check()?;
        let name = format!("udp/{interface}");
        let (interface, network) = addressed(&name, interface, None)?;
        let ipnet::IpNet::V4(network) = network else {
            return Err(Error::unusable(name, "the interface has no IPv4 address", "give it one"));
        };
        let most = interface.mtu()?.min(MAX_MTU);
        let mtu = options.mtu.unwrap_or(most);
        if mtu > most {
            let cause = format!("an MTU of {mtu} is more than it can carry");
            return Err(Error::unusable(name, cause, format!("ask for at most {most}")));
        }
        let socket = socket::bind(network.addr()).during("open a UDP socket")?;
        let udp_port = socket.local_addr().during("read a socket's address")?.port();
        let signal = Signal::new(iter::once(socket.as_fd())).during("create a port's signal")?;

        let (ring_size, longest) = (usize::from(options.ring_size), HEADER_LEN + mtu);
        let buffers = 2 * ring_size + options.spare_frames;
        let mut pool = Pool::new(buffers, longest.next_multiple_of(64), 0, longest)?;
        let depth = ring_size.min(MAX_BURST);
        let posted: Vec<_> = iter::from_fn(|| pool.take(longest)).take(depth).collect();
        let mut incoming = Batch::new(depth);
        for (index, frame) in posted.iter().enumerate() {
            incoming.point(index, payload_of(frame, &pool));
        }
        tracing::debug!(name, mtu, %network, udp_port, "opened a port");
        Ok(Self {
            socket,
            signal,
            interface,
            name,
            network,
            udp_port,
            pool,
            posted,
            incoming,
            outgoing: Batch::new(depth),
            outbox: Outbox::new(depth),
            counters: Counters::default(),
        })
    }

    /// The address that it is bound to, with the interface's prefix.
    pub fn network(&self) -> Ipv4Net {
        self.network
    }

    /// The port that it is bound to, which is also the source port of all that it sends.
    pub fn udp_port(&self) -> u16 {
        self.udp_port
    }

    fn room(&self) -> usize {
        self.posted.len() - self.outbox.frames.len()
    }

    fn send(&mut self, burst: Burst<'_>) -> Result<usize> {
        let count = self.outbox.admit(burst, self.room(), &mut self.pool, &mut self.counters)?;
        self.flush();
        Ok(count)
    }

    /// Empties the outbox, as far as the socket has room. Only a lost frame costs a second call.
    fn flush(&mut self) {
        while !self.outbox.frames.is_empty() {
            let mut count = 0;
            for frame in &self.outbox.frames {
                let Some((envelope, bytes)) = headers::strip(self.pool.bytes(frame)) else { break };
                self.outgoing.address(count, envelope, bytes);
                count += 1;
            }
            self.counters.transmit_doorbells += 1;
            // SAFETY: the bytes are those of frames that the outbox still has.
            let done = match unsafe { self.outgoing.send(&self.socket, count) } {
                // With none sent, the first frame is not UDP.
                Ok(sent) => sent.max(1),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    tracing::debug!(self.name, %error, "the kernel refused a datagram");
                    1
                }
            };
            self.outbox.frames.drain(..done).for_each(|frame| self.pool.give(frame));
        }
    }

    /// Takes the datagram at `index` as a frame, and posts a free buffer in its place.
    fn take_arrival(&mut self, index: usize) -> Option<Frame> {
        let (envelope, len) = self.incoming.arrival(index)?;
        let fresh = self.pool.take(self.pool.capacity())?;
        let full = mem::replace(&mut self.posted[index], fresh);
        // SAFETY: the datagram fitted the part of the buffer that follows the headers.
        let mut frame = unsafe { full.with_len(headers::LEN + len) };
        let local = SocketAddrV4::new(self.network.addr(), self.udp_port);
        headers::make_up(self.pool.bytes_mut(&mut frame), envelope, local);
        Some(frame)
    }
}

/// What follows the headers in a frame. The least MTU leaves room for them.
fn payload_of(frame: &Frame, pool: &Pool) -> *mut [u8] {
    let start = pool.start_of(frame).wrapping_add(headers::LEN);
    ptr::slice_from_raw_parts_mut(start, frame.len() - headers::LEN)
}

impl Port for Udp {
    fn name(&self) -> &str {
        &self.name
    }

    fn mac(&self) -> Mac {
        headers::OWN_MAC
    }

    fn mtu(&self) -> usize {
        self.pool.capacity() - HEADER_LEN
    }

    fn is_link_up(&mut self) -> Result<bool> {
        self.interface.is_running()
    }

    fn counters(&mut self) -> Counters {
        Counters { dropped: self.counters.dropped + socket::dropped(&self.socket), ..self.counters }
    }

    fn pool(&mut self) -> PoolMut<'_> {
        PoolMut(&mut self.pool)
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, limit: usize) -> Result<usize> {
        self.flush();
        let limit = limit.min(self.posted.len()).min(self.pool.available());
        // SAFETY: each datagram points into a posted frame, which the program cannot reach.
        let arrived = match unsafe { self.incoming.receive(&self.socket, limit) } {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
            other => other.during("receive from a UDP socket")?,
        };
        let before = frames.len();
        for index in 0..arrived {
            if let Some(frame) = self.take_arrival(index) {
                self.counters.received_bytes += frame.len() as u64;
                frames.push(frame);
            }
            self.incoming.point(index, payload_of(&self.posted[index], &self.pool));
        }
        let count = frames.len() - before;
        self.counters.received += count as u64;
        self.counters.dropped += (arrived - count) as u64;
        Ok(count)
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>) -> Result<usize> {
        self.send(Burst::whole(frames))
    }

    unsafe fn transmit_gathered(&mut self, frames: &mut Vec<Gathered>) -> Result<usize> {
        // SAFETY: our caller vouches for the payloads.
        self.send(unsafe { Burst::gathered(frames) })
    }

    fn released(&mut self) -> Result<u64> {
        Ok(self.outbox.released())
    }

    fn arm(&mut self) -> Result<Armed> {
        self.flush();
        let mut socket = [PollFd::new(&self.socket, PollFlags::IN)];
        if self.outbox.take_news(self.room())
            || poll(&mut socket, Some(&Timespec::default())) != Ok(0)
        {
            return Ok(Armed::Busy);
        }
        self.signal.reset_timer(!self.outbox.frames.is_empty()).during("set a port's timer")?;
        Ok(Armed::Quiet)
    }

    fn signal(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}
