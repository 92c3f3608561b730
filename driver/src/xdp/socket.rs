//! Setting up AF_XDP sockets: one for each receive queue, all on the same memory.
//!
//! The first socket registers the memory, and is the only one that transmits.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use byway_process::Uninherited;
use libc::xdp_desc;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::addr::SocketAddrArg;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem, XDP_PGOFF_RX_RING,
    XDP_PGOFF_TX_RING, XDP_UMEM_PGOFF_COMPLETION_RING, XDP_UMEM_PGOFF_FILL_RING, XdpOptionsFlags,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use super::ring::{Consumer, Producer, Ring};
use super::umem::Umem;

/// How long a queue may stay taken after its socket is closed, since the kernel frees it later.
const LINGER: Duration = Duration::from_secs(3);

/// Where the kernel runs the XDP program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// In the NIC's driver.
    Native,
    /// In the network stack, which is slower but suits any driver and any MTU.
    Generic,
}

/// An AF_XDP socket. It is given its rings and then bound.
#[derive(Debug)]
pub struct Socket(Uninherited<OwnedFd>);

impl Socket {
    pub fn new() -> Result<Self> {
        socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
            .map(|socket| Self(Uninherited::new(socket)))
    }

    /// One that is never bound, to put in a map. Recent kernels take none without a receive ring.
    pub fn placeholder() -> Result<Self> {
        let socket = Self::new()?;
        sockopt::set_xdp_rx_ring_size(&socket, 1).map(|()| socket)
    }

    /// Shares the pool with the kernel, which pins its pages for as long as it may use them.
    pub fn register(&self, umem: &Umem) -> Result<()> {
        sockopt::set_xdp_umem_reg(self, umem.registration())
    }

    /// The ring for `lent` empty buffers, and a ring of `size` for the frames that arrive in them.
    pub fn receive_rings(
        &self,
        lent: u32,
        size: u32,
    ) -> Result<(Producer<u64>, Consumer<xdp_desc>)> {
        // The kernel may hand over a frame before it frees the buffer's entry in the fill ring.
        let fill_size = (2 * lent).next_power_of_two();
        sockopt::set_xdp_umem_fill_ring_size(self, fill_size)?;
        sockopt::set_xdp_rx_ring_size(self, size)?;
        let layout = sockopt::xdp_mmap_offsets(self)?;
        // SAFETY: both rings were just made with these sizes, and linux/if_xdp.h gives the types.
        unsafe {
            let fill = Ring::map(self.as_fd(), XDP_UMEM_PGOFF_FILL_RING, layout.fr, fill_size)?;
            let arrived = Ring::map(self.as_fd(), XDP_PGOFF_RX_RING, layout.rx, size)?;
            Ok((Producer::new(fill), Consumer::new(arrived)))
        }
    }

    /// The ring of frames to send, and the ring of buffers that have been sent.
    pub fn transmit_rings(&self, size: u32) -> Result<(Producer<xdp_desc>, Consumer<u64>)> {
        sockopt::set_xdp_tx_ring_size(self, size)?;
        sockopt::set_xdp_umem_completion_ring_size(self, size)?;
        let layout = sockopt::xdp_mmap_offsets(self)?;
        // SAFETY: both rings were just made with this size, and linux/if_xdp.h gives the types.
        unsafe {
            let waiting = Ring::map(self.as_fd(), XDP_PGOFF_TX_RING, layout.tx, size)?;
            let sent = Ring::map(self.as_fd(), XDP_UMEM_PGOFF_COMPLETION_RING, layout.cr, size)?;
            Ok((Producer::new(waiting), Consumer::new(sent)))
        }
    }

    /// Binds the socket that registered the memory to queue 0.
    pub fn bind_first(&self, interface_index: u32, hook: Hook) -> Result<()> {
        let flags = match hook {
            // The NIC uses our buffers itself if its driver can, and otherwise the kernel copies.
            Hook::Native => SocketAddrXdpFlags::empty(),
            Hook::Generic => SocketAddrXdpFlags::XDP_COPY,
        };
        // Without this, a driver that is out of buffers polls for more without end. The sockets
        // that are bound beside this one inherit it.
        let flags = flags | SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
        self.bind(&SocketAddrXdp::new(flags, interface_index, 0))
    }

    /// Binds a socket that only receives, into the memory of the `first`.
    pub fn bind_beside(&self, first: &Self, interface_index: u32, queue: u32) -> Result<()> {
        // The kernel demands this ring even of a socket that never transmits.
        sockopt::set_xdp_umem_completion_ring_size(self, 1)?;
        let addr = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_SHARED_UMEM, interface_index, queue);
        self.bind(&SocketAddrXdpWithSharedUmem { addr, shared_umem_fd: first.as_fd() })
    }

    fn bind(&self, address: &impl SocketAddrArg) -> Result<()> {
        let start = Instant::now();
        loop {
            match bind(self, address) {
                Err(Errno::BUSY) if start.elapsed() < LINGER => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                outcome => return outcome,
            }
        }
    }

    /// Whether it is bound, and the NIC uses our buffers itself.
    pub fn is_zero_copy(&self) -> bool {
        sockopt::xdp_options(self)
            .is_ok_and(|it| it.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
    }

    /// Has the NIC's driver look at the fill ring again. A failure leaves the ring's flag set, so
    /// it is tried again.
    #[cold]
    pub fn wake_driver(&self) {
        let _ = poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default()));
    }

    /// The frames that were meant for it, but had no buffer or did not fit one.
    pub fn dropped(&self) -> u64 {
        let statistics = sockopt::xdp_statistics(self);
        statistics.map_or(0, |counts| counts.rx_dropped + counts.rx_ring_full.unwrap_or(0))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
