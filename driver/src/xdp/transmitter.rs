//! The transmit queue: frames go to the kernel, and their buffers come back once they have left.

use libc::xdp_desc;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use super::ring::{Consumer, Producer};
use super::socket::Socket;
use super::umem::Umem;
use crate::Frame;
use crate::error::Fault;

/// The frames that the kernel copies for one system call (`TX_BATCH_SIZE` in net/xdp/xsk.c). Any
/// more would lie in the ring until the next one.
const KERNEL_BATCH: usize = 32;

#[derive(Debug)]
pub struct Transmitter {
    waiting: Producer<xdp_desc>,
    sent: Consumer<u64>,
    /// How many more frames the kernel may hold before either ring could overflow.
    vacant: usize,
    /// How many it sends for one doorbell.
    batch: usize,
}

impl Transmitter {
    pub fn new(socket: &Socket, ring_size: u16) -> rustix::io::Result<Self> {
        let (waiting, sent) = socket.transmit_rings(ring_size.into())?;
        Ok(Self { waiting, sent, vacant: ring_size.into(), batch: KERNEL_BATCH })
    }

    /// For a NIC that reads the ring itself.
    pub fn lift_batch_limit(&mut self) {
        self.batch = usize::MAX;
    }

    /// How many frames can be pushed, and then all be sent by one doorbell.
    pub fn room(&self) -> usize {
        self.vacant.min(self.batch.saturating_sub(self.waiting.backlog()))
    }

    /// Whether the kernel has yet to pick up some frames.
    pub fn has_backlog(&self) -> bool {
        self.waiting.backlog() > 0
    }

    /// Whether it will not pick them up unless it is told. A driver may say so just after this has
    /// looked, so ask again for as long as there is a backlog.
    pub fn needs_doorbell(&self) -> bool {
        self.has_backlog() && self.waiting.needs_wakeup()
    }

    /// Lends the kernel frames to send, for which there must be [`room`](Self::room).
    pub fn push(&mut self, frames: impl Iterator<Item = Frame>, umem: &mut Umem) {
        let describe =
            |frame: Frame| xdp_desc { len: frame.len() as u32, addr: umem.lend(frame), options: 0 };
        self.vacant -= self.waiting.produce(frames.map(describe));
    }

    /// Frees the buffers of the frames that have left.
    pub fn reap(&mut self, umem: &mut Umem) -> Result<(), Fault> {
        while let Some(offset) = self.sent.pop() {
            let frame = umem.reclaim(offset)?;
            umem.pool.give(frame);
            self.vacant += 1;
        }
        Ok(())
    }
}

/// Tells the kernel to send what is in the socket's ring.
pub fn ring_doorbell(socket: &Socket) -> rustix::io::Result<()> {
    match send(socket, &[], SendFlags::DONTWAIT) {
        // The NIC is full or down, or it dropped a frame. Those that are left wait in the ring.
        Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::NETDOWN | Errno::BUSY) => Ok(()),
        Err(error) => Err(error),
    }
}
