//! The arguments of `sendmmsg` and `recvmmsg`, kept from one call to the next.
//!
//! The crates that wrap these calls either allocate or fill in every message each time.

use std::cell::Cell;
use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use super::headers::Envelope;

/// Room for some datagrams' addresses, but not for their bytes.
#[derive(Debug)]
pub struct Batch {
    messages: Vec<libc::mmsghdr>,
    /// Cells, because each message points into its own.
    slots: Vec<Cell<Slot>>,
}

#[derive(Clone, Copy, Debug)]
struct Slot {
    peer: libc::sockaddr_in,
    bytes: libc::iovec,
    control: Control,
}

/// An `IP_TOS` control message.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    tos: u8,
}

// SAFETY: its pointers are to its own heap memory, or are followed only by its `unsafe` methods.
unsafe impl Send for Batch {}

impl Batch {
    pub fn new(depth: usize) -> Self {
        // SAFETY: both hold only integers and raw pointers.
        let (message, slot) = unsafe { mem::zeroed::<(libc::mmsghdr, Slot)>() };
        Self { messages: vec![message; depth], slots: vec![Cell::new(slot); depth] }
    }

    /// Makes the datagram at `index` one to send.
    pub fn address(&mut self, index: usize, Envelope { peer, tos }: Envelope, bytes: &[u8]) {
        let mut slot = self.slots[index].get();
        slot.peer.sin_family = libc::AF_INET as _;
        slot.peer.sin_addr.s_addr = peer.ip().to_bits().to_be();
        slot.peer.sin_port = peer.port().to_be();
        slot.control.header.cmsg_len = (mem::offset_of!(Control, tos) + 1) as _;
        slot.control.header.cmsg_level = libc::IPPROTO_IP;
        slot.control.header.cmsg_type = libc::IP_TOS;
        slot.control.tos = tos;
        self.slots[index].set(slot);
        self.point(index, ptr::from_ref(bytes).cast_mut());
    }

    /// Says where the bytes of the datagram at `index` are, or are to go.
    pub fn point(&mut self, index: usize, bytes: *mut [u8]) {
        let (slot, message) = (self.slots[index].as_ptr(), &mut self.messages[index].msg_hdr);
        // SAFETY: the slot is ours, and nothing refers into its cell.
        unsafe {
            (*slot).bytes = libc::iovec { iov_base: bytes.cast(), iov_len: bytes.len() };
            message.msg_name = (&raw mut (*slot).peer).cast();
            message.msg_iov = &raw mut (*slot).bytes;
            message.msg_control = (&raw mut (*slot).control).cast();
        }
        message.msg_namelen = size_of::<libc::sockaddr_in>() as _;
        message.msg_iovlen = 1;
        message.msg_controllen = size_of::<Control>() as _;
    }

    /// Sends some of the first `count` datagrams. An error is about the very first.
    ///
    /// # Safety
    /// The bytes of each must be readable.
    pub unsafe fn send(&mut self, socket: &UdpSocket, count: usize) -> io::Result<usize> {
        let messages = self.messages[..count].as_mut_ptr();
        // SAFETY: the messages point to our slots, and to bytes that the caller vouches for.
        let sent = unsafe { libc::sendmmsg(socket.as_raw_fd(), messages, count as _, 0) };
        sent.try_into().map_err(|_| io::Error::last_os_error())
    }

    /// Receives up to `count` datagrams, each of which must then be [pointed](Self::point) again.
    ///
    /// # Safety
    /// The bytes of each must be writable.
    pub unsafe fn receive(&mut self, socket: &UdpSocket, count: usize) -> io::Result<usize> {
        let (socket, messages) = (socket.as_raw_fd(), self.messages[..count].as_mut_ptr());
        // SAFETY: as for `send`.
        let received = unsafe { libc::recvmmsg(socket, messages, count as _, 0, ptr::null_mut()) };
        received.try_into().map_err(|_| io::Error::last_os_error())
    }

    /// The origin and length of the datagram received at `index`, unless it did not fit.
    pub fn arrival(&self, index: usize) -> Option<(Envelope, usize)> {
        let (Slot { peer, control, .. }, message) =
            (self.slots[index].get(), &self.messages[index]);
        let address = u32::from_be(peer.sin_addr.s_addr).into();
        let peer = SocketAddrV4::new(address, u16::from_be(peer.sin_port));
        let is_whole = message.msg_hdr.msg_flags & libc::MSG_TRUNC == 0;
        is_whole.then_some((Envelope { peer, tos: control.tos }, message.msg_len as usize))
    }
}
