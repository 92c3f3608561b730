//! A packet socket, on which a port with no AF_XDP socket transmits. It receives nothing.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::{Frame, Pool};

/// The most frames in one system call.
pub const BURST: usize = 32;

#[derive(Debug)]
pub struct PacketSocket(OwnedFd);

impl PacketSocket {
    pub fn bind(interface_index: u32) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
        // SAFETY: it holds only integers.
        let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
        (address.sll_family, address.sll_ifindex) = (libc::AF_PACKET as _, interface_index as _);
        let len = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the address has the length that is given.
        checked(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) })?;
        Ok(Self(socket))
    }

    /// Sends and frees frames from the front of `frames`. Those that find no room stay.
    pub fn send(&self, frames: &mut Vec<Frame>, pool: &mut Pool) -> Result<()> {
        let count = frames.len().min(BURST);
        let mut parts = [MaybeUninit::<libc::iovec>::uninit(); BURST];
        let mut messages = [MaybeUninit::<libc::mmsghdr>::uninit(); BURST];
        for ((frame, part), message) in frames.iter().zip(&mut parts).zip(&mut messages) {
            let whole = libc::iovec { iov_base: pool.start_of(frame).cast(), iov_len: frame.len() };
            // SAFETY: it holds only integers and raw pointers.
            let header = &mut message.write(unsafe { std::mem::zeroed() }).msg_hdr;
            (header.msg_iov, header.msg_iovlen) = (part.write(whole), 1);
        }
        let (socket, messages) = (self.0.as_raw_fd(), messages.as_mut_ptr().cast());
        // SAFETY: that many messages are filled in, and each points to a frame that we hold.
        let gone = match checked(unsafe { libc::sendmmsg(socket, messages, count as u32, 0) }) {
            Ok(sent) => sent,
            // The socket is full, or the interface is down.
            Err(Errno::AGAIN | Errno::NETDOWN | Errno::INTR) => 0,
            // The kernel dropped the first, and might do so however often it was sent.
            Err(Errno::NOBUFS | Errno::NOMEM | Errno::MSGSIZE) => 1,
            Err(error) => return Err(error),
        };
        frames.drain(..gone).for_each(|frame| pool.give(frame));
        Ok(())
    }
}

fn checked(result: libc::c_int) -> Result<usize> {
    let error = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    result.try_into().map_err(error)
}
