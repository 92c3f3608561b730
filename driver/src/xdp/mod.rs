//! A port on AF_XDP, for any NIC that stays with the kernel.
//!
//! A small program takes RoCEv2 over IPv4 from every receive queue, and leaves all else, ARP
//! included, to the kernel. The port's [`Pool`](crate::Pool) is the memory that the kernel receives into and
//! transmits from.

pub(crate) mod connectx;
mod diagnosis;
mod filter;
pub(crate) mod interface;
pub(crate) mod netlink;
mod program;
mod receiver;
mod ring;
pub(crate) mod signal;
mod socket;
mod transmitter;
mod umem;

use std::os::fd::{AsFd, BorrowedFd};

use self::diagnosis::Step;
use self::interface::Interface;
use self::program::Program;
use self::receiver::Receiver;
use self::signal::Signal;
use self::socket::Socket;
use self::transmitter::Transmitter;
use self::umem::Umem;
use crate::copying::{Burst, Outbox};
use crate::error::During;
use crate::{Armed, Counters, Frame, Gathered, HEADER_LEN, Mac, Options, PoolMut, Port, Result};

/// The RoCEv2 traffic of one of the kernel's interfaces.
#[derive(Debug)]
pub struct Xdp {
    // Fields drop in order: the traffic stops, then the sockets close, then their memory is freed.
    _program: Program,
    signal: Signal,
    transmitter: Transmitter,
    /// One for each queue. The first one's socket is also the transmitter's.
    receivers: Vec<Receiver>,
    umem: Umem,
    interface: Interface,
    name: String,
    mac: Mac,
    counters: Counters,
    outbox: Outbox,
    /// The queue that is read first. They take turns, so that a busy one starves no other.
    turn: usize,
}

impl Xdp {
    /// Takes the RoCEv2 traffic of `interface` until the port is dropped or the process ends.
    ///
    /// Unless the options give an MTU, it is the interface's, or 3,826 if that is less.
    ///
    /// # Errors
    /// [`Unusable`](crate::Error::Unusable), with the remedy, if the interface is unknown or taken,
    /// the MTU is too large, or the process lacks privilege or lockable memory.
    pub fn open(interface: &str, options: &Options) -> Result<Self> {
        options.check()?;
        let interface = Interface::find(interface.split('@').next().unwrap_or_default())?;
        if let Some(card) = connectx::RoceCard::behind(&interface) {
            return Err(
                interface.unusable("the card keeps port 4791 for its own RoCE", card.remedy())
            );
        }
        let not_ethernet = || interface.unusable("it is not Ethernet", "choose one that is");
        let mac = interface.mac()?.ok_or_else(not_ethernet)?;
        let mtu = interface.choose_mtu(options.mtu)?;
        let (index, queues) = (interface.index, interface.receive_queues()?);
        let ring_size = options.ring_size;
        let buffers = (queues as usize + 1) * usize::from(ring_size) + options.spare_frames;
        let mut umem = Umem::new(buffers, mtu)?;

        let failed = |step| {
            let interface = &interface;
            move |error| interface.explain(step, error)
        };
        let program = Program::attach(index, queues).map_err(failed(Step::Attach))?;
        let receivers = (0..queues).map(|_| Receiver::new(Socket::new()?, ring_size));
        let mut receivers: Vec<_> =
            receivers.collect::<Result<_, _>>().map_err(failed(Step::Create))?;
        receivers.iter_mut().for_each(|receiver| receiver.refill(&mut umem));

        let first = &receivers[0].socket;
        first.register(&umem).map_err(failed(Step::Pin { bytes: umem.size(), queues }))?;
        let transmitter = Transmitter::new(first, ring_size).map_err(failed(Step::Create))?;
        for (queue, Receiver { socket, .. }) in (0..).zip(&receivers) {
            let bound = match queue {
                0 => socket.bind_first(index, program.hook),
                _ => socket.bind_beside(first, index, queue),
            };
            bound
                .and_then(|()| program.redirect(queue, socket.as_fd()))
                .map_err(failed(Step::Bind))?;
        }
        let sockets = receivers.iter().map(|receiver| receiver.socket.as_fd());
        let signal = Signal::new(sockets).during("create a port's signal")?;

        let name = format!("xdp/{}", interface.name);
        tracing::debug!(name, mtu, queues, hook = ?program.hook, "opened a port");
        Ok(Self {
            _program: program,
            signal,
            transmitter,
            receivers,
            umem,
            interface,
            name,
            mac,
            counters: Counters::default(),
            outbox: Outbox::new(ring_size.into()),
            turn: 0,
        })
    }

    fn send(&mut self, burst: Burst<'_>) -> Result<usize> {
        self.reap()?;
        let room = self.transmitter.room();
        let count = self.outbox.admit(burst, room, &mut self.umem.pool, &mut self.counters)?;
        if count > 0 {
            self.transmitter.push(self.outbox.frames.drain(..), &mut self.umem);
        }
        self.flush()?;
        Ok(count)
    }

    /// Has the kernel send what is in the ring, which may include frames that it once had no room for.
    fn flush(&mut self) -> Result<()> {
        if self.transmitter.has_backlog() {
            self.counters.transmit_doorbells += 1;
            transmitter::ring_doorbell(&self.receivers[0].socket)
                .map_err(|error| self.interface.explain(Step::Transmit, error))?;
        }
        self.reap()
    }

    fn reap(&mut self) -> Result<()> {
        self.transmitter.reap(&mut self.umem).map_err(|fault| fault.of(&self.name))
    }
}

impl Port for Xdp {
    fn name(&self) -> &str {
        &self.name
    }

    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.umem.pool.capacity() - HEADER_LEN
    }

    fn is_link_up(&mut self) -> Result<bool> {
        self.interface.is_running()
    }

    fn counters(&mut self) -> Counters {
        let by_kernel: u64 = self.receivers.iter().map(|receiver| receiver.socket.dropped()).sum();
        Counters { dropped: self.counters.dropped + by_kernel, ..self.counters }
    }

    fn pool(&mut self) -> PoolMut<'_> {
        PoolMut(&mut self.umem.pool)
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, limit: usize) -> Result<usize> {
        self.flush()?;
        self.turn = if self.turn + 1 < self.receivers.len() { self.turn + 1 } else { 0 };
        let (last, first) = self.receivers.split_at_mut(self.turn);
        first.iter_mut().chain(last).try_fold(0, |count, receiver| {
            let more = receiver.receive(&mut self.umem, frames, limit - count, &mut self.counters);
            Ok(count + more.map_err(|fault| fault.of(&self.name))?)
        })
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
        self.flush()?;
        self.receivers.iter_mut().for_each(|receiver| receiver.refill(&mut self.umem));
        if self.outbox.take_news(self.transmitter.room())
            || self.receivers.iter().any(Receiver::has_frames)
        {
            return Ok(Armed::Busy);
        }
        let is_stalled = self.outbox.was_cut_short() || self.transmitter.has_backlog();
        self.signal.reset_timer(is_stalled).during("set a port's timer")?;
        Ok(Armed::Quiet)
    }

    fn signal(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}
