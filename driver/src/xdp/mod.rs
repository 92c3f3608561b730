//! A port on AF_XDP, for any NIC that stays with the kernel.
//!
//! A small program takes RoCEv2 from every receive queue, and leaves all else, ARP included, to the
//! kernel. The port's [`Pool`](crate::Pool) is the memory that the kernel receives into and
//! transmits from.
//!
//! A queue's AF_XDP sockets must all use one fill ring, which would stop with whichever process
//! was writing it. So only the first port on an interface has such sockets. Later ports share its
//! program, receive from a ring buffer each, and transmit on packet sockets.
//!
//! | Module | Job |
//! |---|---|
//! | `program`, `filter`, `seat` | Dividing the interface's frames among ports and the kernel |
//! | `queues`, `receiver`, `transmitter`, `socket`, `ring`, `umem` | AF_XDP |
//! | `ring_buffer`, `packet` | Receiving and transmitting without it |
//! | `interface`, `netlink`, `connectx`, `diagnosis` | What the kernel knows, and why it refuses |
//! | `bpf`, `assembler` | BPF's system call and instructions |

mod assembler;
mod bpf;
pub(crate) mod connectx;
mod diagnosis;
mod filter;
pub(crate) mod interface;
pub(crate) mod netlink;
mod packet;
mod program;
mod queues;
mod receiver;
mod ring;
mod ring_buffer;
mod seat;
pub(crate) mod signal;
mod socket;
mod transmitter;
mod umem;

use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use self::connectx::RoceCard;
use self::diagnosis::Step;
use self::interface::Interface;
use self::packet::PacketSocket;
use self::program::Program;
use self::queues::Queues;
use self::receiver::{Depth, Receiver};
use self::ring_buffer::RingBuffer;
use self::seat::{Claim, SEATS, Seat};
use self::signal::Signal;
use self::umem::{CHUNK, Umem};
use crate::copying::{Burst, Outbox};
use crate::error::{During, Fault};
use crate::{
    Armed, Counters, Error, Frame, Gathered, HEADER_LEN, Mac, Options, PoolMut, Port, Result,
};

/// The bytes of an 802.1Q tag.
const TAG_LEN: usize = 4;

/// The RoCEv2 traffic of one of the kernel's interfaces, or a share of it.
#[derive(Debug)]
pub struct Xdp {
    // Fields drop in order. The sockets close before their memory is freed, and before another port
    // can take the seat and look for their queues.
    signal: Signal,
    sockets: Sockets,
    seat: Seat,
    program: Program,
    ring_buffer: RingBuffer,
    umem: Umem,
    /// The one that was asked for, which may be a VLAN on the one that has the program.
    interface: Interface,
    name: String,
    mac: Mac,
    counters: Counters,
    /// Between calls, it has the frames that a packet socket has had no room for.
    outbox: Outbox,
    /// The source that is read first. They take turns, so that a busy one starves no other.
    turn: usize,
}

#[derive(Debug)]
enum Sockets {
    Queues(Queues),
    Packet(PacketSocket),
}

impl Sockets {
    /// Those that receive.
    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let receivers = if let Self::Queues(queues) = self { &queues.receivers[..] } else { &[] };
        receivers.iter().map(|receiver| receiver.socket.as_fd())
    }

    /// Whether every receive queue has one, so that the ring buffer gets only what other ports
    /// pass on.
    fn is_complete(&self) -> bool {
        matches!(self, Self::Queues(queues) if queues.is_complete)
    }

    fn receivers(&mut self) -> &mut [Receiver] {
        match self {
            Self::Queues(queues) => &mut queues.receivers,
            Self::Packet(_) => &mut [],
        }
    }
}

impl Xdp {
    /// Takes RoCEv2 traffic until the port is dropped or the process ends. `name` is `INTERFACE`
    /// for all of that interface's, or `INTERFACE@ADDRESS` for what is sent to one IP address.
    ///
    /// With an address, a VLAN's port runs on the VLAN's parent. Its frames then carry their tag,
    /// unless the NIC has stripped that, and its MTU counts the tag.
    ///
    /// Unless the options give an MTU, it is the interface's, or 3,826 if that is less.
    ///
    /// # Errors
    /// [`Unusable`](Error::Unusable), with the remedy, if the interface is unknown or has another
    /// program, the MTU is too large, or the process lacks privilege.
    pub fn open(name: &str, options: &Options) -> Result<Self> {
        options.check()?;
        let (interface, address) = split(name)?;
        let interface = Interface::find(interface)?;
        let not_ethernet = || interface.unusable("it is not Ethernet", "choose one that is");
        let mac = interface.mac()?.ok_or_else(not_ethernet)?;
        if let Some(card) = RoceCard::behind(&interface)? {
            let cause = "the card keeps port 4791 for its own RoCE";
            return Err(interface.unusable(cause, card.remedy()));
        }
        // Where the NIC strips tags, only an address tells a VLAN's frames from its parent's.
        let vlan = if address.is_some() { interface.vlan()? } else { None };
        let mtu = interface.choose_mtu(options.mtu, if vlan.is_some() { TAG_LEN } else { 0 })?;
        let nic = vlan.as_ref().map_or(&interface, |vlan| &vlan.parent);
        let failed = |error| nic.explain(Step::Create, error);

        let program = Program::attach_or_join(nic)?;
        let claim = Claim::new(address, vlan.as_ref().map(|vlan| vlan.id));
        let seat = Seat::take(&program.maps, claim).map_err(failed)?.ok_or_else(|| {
            nic.unusable(format!("{SEATS} ports share it already"), "use another NIC, or udp/")
        })?;
        let queues =
            if seat.is_first() { Queues::open(nic, &program, mtu, options)? } else { None };
        let (sockets, umem) = match queues {
            Some((queues, umem)) => (Sockets::Queues(queues), umem),
            None => (
                Sockets::Packet(PacketSocket::bind(nic.index).map_err(failed)?),
                Umem::new(Umem::own_buffers(options), mtu)?,
            ),
        };

        let frames = Depth::new(options.ring_size, 0).waiting;
        let frames = if sockets.is_complete() { frames / 4 } else { frames };
        let ring_buffer = RingBuffer::new(frames * CHUNK).map_err(failed)?;
        let ring_buffers = &program.maps.ring_buffers;
        ring_buffers.set(seat.number, ring_buffer.as_fd().as_raw_fd()).map_err(failed)?;
        seat.set_waking(&program.maps, sockets.is_complete()).map_err(failed)?;
        let signal =
            Signal::new(std::iter::once(ring_buffer.as_fd())).during("create a port's signal")?;

        let name = format!("xdp/{name}");
        tracing::debug!(name, mtu, seat = seat.number, hook = ?program.hook, "opened a port");
        Ok(Self {
            signal,
            sockets,
            seat,
            program,
            ring_buffer,
            umem,
            interface,
            name,
            mac,
            counters: Counters::default(),
            outbox: Outbox::new(options.ring_size.max(packet::BURST as u16).into()),
            turn: 0,
        })
    }

    fn room(&self) -> usize {
        match &self.sockets {
            Sockets::Queues(queues) => queues.transmitter.room(),
            Sockets::Packet(_) => packet::BURST - self.outbox.frames.len(),
        }
    }

    fn has_backlog(&self) -> bool {
        match &self.sockets {
            Sockets::Queues(queues) => queues.transmitter.has_backlog(),
            Sockets::Packet(_) => !self.outbox.frames.is_empty(),
        }
    }

    fn send(&mut self, burst: Burst<'_>) -> Result<usize> {
        self.reap()?;
        let (room, pool) = (self.room(), &mut self.umem.pool);
        let count = self.outbox.admit(burst, room, pool, &mut self.counters)?;
        let is_local =
            |pool: &crate::Pool, frame: &Frame| pool.bytes(frame).starts_with(&self.mac.0);
        while let Some(index) = self.outbox.frames.iter().position(|frame| is_local(pool, frame)) {
            let frame = self.outbox.frames.remove(index);
            self.program.pass_on(pool.bytes(&frame));
            pool.give(frame);
        }
        if count > 0
            && let Sockets::Queues(queues) = &mut self.sockets
        {
            queues.transmitter.push(self.outbox.frames.drain(..), &mut self.umem);
        }
        self.flush()?;
        Ok(count)
    }

    /// Has the kernel send what is waiting, which may include frames that it once had no room for.
    #[inline]
    fn flush(&mut self) -> Result<()> {
        let rung = match &self.sockets {
            Sockets::Queues(queues) if queues.transmitter.needs_doorbell() => {
                transmitter::ring_doorbell(&queues.receivers[0].socket)
            }
            Sockets::Packet(socket) if !self.outbox.frames.is_empty() => {
                socket.send(&mut self.outbox.frames, &mut self.umem.pool)
            }
            _ => return self.reap(),
        };
        self.counters.transmit_doorbells += 1;
        rung.map_err(|error| self.interface.explain(Step::Transmit, error))?;
        self.reap()
    }

    #[inline]
    fn reap(&mut self) -> Result<()> {
        let Sockets::Queues(queues) = &mut self.sockets else { return Ok(()) };
        queues.transmitter.reap(&mut self.umem).map_err(|fault| fault.of(&self.name))
    }

    /// Starts or stops the kernel's wake-ups. Those of a ring buffer that is seldom used stay on.
    #[cold]
    fn set_waking(&mut self, is_waking: bool) -> Result<()> {
        let sockets = self.sockets.descriptors();
        let mut outcome =
            if is_waking { self.signal.watch(sockets) } else { self.signal.ignore(sockets) };
        if !self.sockets.is_complete() {
            outcome = outcome.and_then(|()| self.seat.set_waking(&self.program.maps, is_waking));
        }
        outcome.during("change a port's signal")
    }

    /// Copies frames from the ring buffer until `frames` has `end`, or no buffer is free.
    fn copy_arrivals(&mut self, frames: &mut Vec<Frame>, end: usize) -> Result<(), Fault> {
        let (pool, counters) = (&mut self.umem.pool, &mut self.counters);
        while frames.len() < end
            && self.ring_buffer.read(|bytes| {
                // The interface's MTU may be larger than the port's.
                if bytes.len() > pool.capacity() {
                    counters.dropped += 1;
                    return true;
                }
                let Some(frame) = pool.copy(bytes) else { return false };
                frames.push(frame);
                counters.received += 1;
                counters.received_bytes += bytes.len() as u64;
                true
            })?
        {}
        Ok(())
    }
}

/// The interface and the address of `INTERFACE[@ADDRESS]`.
fn split(name: &str) -> Result<(&str, Option<IpAddr>)> {
    let Some((interface, address)) = name.rsplit_once('@') else { return Ok((name, None)) };
    let invalid = |_| Error::Invalid(format!("xdp/{name}: {address:?} is not an IP address"));
    Ok((interface, Some(address.trim().parse().map_err(invalid)?)))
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

    fn queue_pairs(&self) -> Range<u32> {
        self.seat.queue_pairs()
    }

    fn is_link_up(&mut self) -> Result<bool> {
        self.interface.is_running()
    }

    fn counters(&mut self) -> Counters {
        let by_sockets: u64 = self.sockets.receivers().iter().map(|it| it.socket.dropped()).sum();
        let by_program = self.program.maps.claims.get(self.seat.number).map_or(0, |it| it.dropped);
        Counters { dropped: self.counters.dropped + by_sockets + by_program, ..self.counters }
    }

    fn pool(&mut self) -> PoolMut<'_> {
        PoolMut(&mut self.umem.pool)
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, limit: usize) -> Result<usize> {
        self.flush()?;
        let (before, sources) = (frames.len(), self.sockets.receivers().len() + 1);
        let end = before.saturating_add(limit);
        self.turn = if self.turn + 1 < sources { self.turn + 1 } else { 0 };
        for source in (self.turn..sources).chain(0..self.turn) {
            match self.sockets.receivers().get_mut(source) {
                Some(receiver) => receiver.receive(&mut self.umem, frames, end, &mut self.counters),
                None if self.ring_buffer.is_empty() => continue,
                None => self.copy_arrivals(frames, end),
            }
            .map_err(|fault| fault.of(&self.name))?;
        }
        if self.signal.note_arrivals(frames.len() - before) {
            self.set_waking(false)?;
        }
        Ok(frames.len() - before)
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
        let was_polling = self.signal.note_sleep(self.sockets.receivers().len() + 1);
        if was_polling {
            self.set_waking(true)?;
        }
        let (mut has_frames, mut is_starved) = (!self.ring_buffer.is_quiet(), false);
        for receiver in self.sockets.receivers() {
            is_starved |= receiver.refill(&mut self.umem, &mut self.counters);
            has_frames |= receiver.has_frames();
        }
        if self.outbox.take_news(self.room()) || has_frames {
            return Ok(Armed::Busy);
        }
        // Another CPU may be writing a record that we cannot see yet, and that will not wake us.
        let may_have_missed = was_polling && !self.sockets.is_complete();
        let is_stalled =
            may_have_missed || is_starved || self.outbox.was_cut_short() || self.has_backlog();
        self.signal.reset_timer(is_stalled).during("set a port's timer")?;
        Ok(Armed::Quiet)
    }

    fn signal(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}
