//! Setting up AF_XDP sockets: one for each receive queue, all on the same memory.
//!
//! The first socket registers the memory, and is the only one that transmits.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use byway_process::Uninherited;
use libc::xdp_desc;
use rustix::io::{Errno, Result};
use rustix::net::addr::SocketAddrArg;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem, XDP_PGOFF_RX_RING,
    XDP_PGOFF_TX_RING, XDP_UMEM_PGOFF_COMPLETION_RING, XDP_UMEM_PGOFF_FILL_RING,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use super::program::Hook;
use super::ring::{Consumer, Producer, Ring};
use super::umem::Umem;

/// How long a queue may stay taken after its socket is closed, since the kernel frees it later.
const LINGER: Duration = Duration::from_secs(3);

/// An AF_XDP socket. It is given its rings and then bound.
#[derive(Debug)]
pub struct Socket(Uninherited<OwnedFd>);

impl Socket {
    pub fn new() -> Result<Self> {
        socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
            .map(|socket| Self(Uninherited::new(socket)))
    }

    /// Shares the pool with the kernel, which pins its pages for as long as it may use them.
    pub fn register(&self, umem: &Umem) -> Result<()> {
        sockopt::set_xdp_umem_reg(self, umem.registration())
    }

    /// The ring of empty buffers, and the ring of frames that have arrived in them.
    pub fn receive_rings(&self, size: u32) -> Result<(Producer<u64>, Consumer<xdp_desc>)> {
        // The kernel may hand over a frame before it frees the buffer's entry in the fill ring.
        let fill_size = 2 * size;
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
