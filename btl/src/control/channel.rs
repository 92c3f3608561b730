//! One control socket: a preamble that states the version, then frames that may carry descriptors.
//!
//! The conversation goes in turns of a few short frames, so a socket always has room for one.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use byway_process::{Plugged, Uninherited};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use super::handshake::Medium;
use super::silence::Silence;
use super::{ControlError, PROTOCOL_VERSION};
use crate::Path;

/// The first bytes each way, in every version; the version follows.
const MAGIC: &[u8] = b"BYWAY\0";
/// A frame starts with its length in two bytes, and its number of descriptors in one.
const FRAME_HEAD: usize = 3;
const MAX_FRAME: usize = 8 << 10;
const MAX_DESCRIPTORS: usize = 4;
/// In place of a frame: the sender has run out of descriptors, and is hanging up.
const NO_DESCRIPTORS: [u8; FRAME_HEAD] = [0, 0, u8::MAX];

/// The process at the other end of a Unix socket, unless it is outside our PID namespace. The kernel
/// then gives 0, which rustix's wrapper cannot represent.
pub fn peer_pid(socket: impl AsFd) -> Option<Pid> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&credentials) as libc::socklen_t;
    let (fd, out) = (socket.as_fd().as_raw_fd(), &raw mut credentials);
    // SAFETY: the option is a `ucred`, and `len` is the size of ours. Failure leaves it zero.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out.cast(), &mut len) };
    Pid::from_raw(credentials.pid)
}

/// A message that has arrived.
#[derive(Debug)]
pub struct Frame {
    pub(super) bytes: Vec<u8>,
    /// The descriptors that came with it.
    pub descriptors: Vec<OwnedFd>,
}

impl Frame {
    /// The frame that a peer's `message` would arrive as.
    #[cfg(feature = "testing")]
    pub fn of(message: &impl Serialize) -> Self {
        let bytes = postcard::to_stdvec(message).expect("plain data can be encoded");
        Self { bytes, descriptors: Vec::new() }
    }

    /// Reads the message.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, ControlError> {
        postcard::from_bytes(&self.bytes).map_err(|_| ControlError::Garbled)
    }
}

pub struct Channel {
    socket: Uninherited<Socket>,
    inbox: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    sent_preamble: bool,
    read_preamble: bool,
    /// Until the other end is authenticated, it cannot make us hold descriptors.
    pub is_authenticated: bool,
}

impl Channel {
    pub fn new(socket: Socket) -> Self {
        let (socket, (inbox, descriptors)) = (Uninherited::new(socket), Default::default());
        Self {
            socket,
            inbox,
            descriptors,
            sent_preamble: false,
            read_preamble: false,
            is_authenticated: false,
        }
    }

    pub fn medium(&self) -> io::Result<Medium> {
        Ok(if self.socket.local_addr()?.is_unix() { Medium::Host } else { Medium::Network })
    }

    /// Starts to watch the other end's host if it is not ours, and says where it is.
    pub fn watch(&self, silence: Silence) -> io::Result<Path> {
        match (self.socket.local_addr()?.as_socket(), self.socket.peer_addr()?.as_socket()) {
            (Some(local), Some(remote)) => {
                self.socket.set_tcp_nodelay(true)?;
                silence.watch(&self.socket)?;
                Ok(Path::Ip {
                    local: local.ip().to_canonical(),
                    remote: remote.ip().to_canonical(),
                })
            }
            _ => Ok(Path::Unix { pid: peer_pid(&self.socket).map(|pid| pid.as_raw_pid() as u32) }),
        }
    }

    pub fn send(&mut self, message: &impl Serialize, fds: &[OwnedFd]) -> Result<(), ControlError> {
        let body = postcard::to_stdvec(message).map_err(|_| ControlError::Garbled)?;
        let fds: Vec<BorrowedFd> = fds.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        let fits = fds.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(&fds));
        if !fits || body.len() > MAX_FRAME {
            return Err(io::Error::from(Errno::MSGSIZE).into());
        }
        let mut bytes = self.take_preamble();
        bytes.extend((body.len() as u16).to_le_bytes());
        bytes.push(fds.len() as u8);
        bytes.extend(body);
        match sendmsg(&self.socket, &[IoSlice::new(&bytes)], &mut ancillary, SendFlags::NOSIGNAL) {
            Ok(sent) if sent == bytes.len() => Ok(()),
            Ok(_) => Err(io::Error::from(Errno::NOBUFS).into()),
            Err(Errno::PIPE) => Err(ControlError::HungUp),
            Err(Errno::CONNRESET) => Err(ControlError::Reset),
            Err(errno) => Err(io::Error::from(errno).into()),
        }
    }

    fn take_preamble(&mut self) -> Vec<u8> {
        match std::mem::replace(&mut self.sent_preamble, true) {
            true => Vec::new(),
            false => [MAGIC, &[PROTOCOL_VERSION]].concat(),
        }
    }

    /// Tells the other end that we are about to hang up for want of descriptors.
    pub fn send_no_descriptors(&mut self) {
        let bytes = [&self.take_preamble()[..], &NO_DESCRIPTORS].concat();
        // It will see the hang-up in any case.
        let _ = rustix::net::send(&self.socket, &bytes, SendFlags::NOSIGNAL);
    }

    /// Whether the other end's kernel has accepted the connection.
    pub fn is_connected(&self) -> bool {
        self.socket.peer_addr().is_ok()
    }

    /// The other end of a TCP channel.
    pub fn remote(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported.into())
    }

    /// The next frame, or `None` if the socket would block.
    pub fn receive(&mut self) -> Result<Option<Frame>, ControlError> {
        loop {
            if let Some(frame) = self.parse()? {
                return Ok(Some(frame));
            }
            if !self.fill()? {
                return Ok(None);
            }
        }
    }

    fn parse(&mut self) -> Result<Option<Frame>, ControlError> {
        if !self.read_preamble {
            match self.inbox.get(..=MAGIC.len()).and_then(<[u8]>::split_last) {
                None => return Ok(None),
                Some((&PROTOCOL_VERSION, MAGIC)) => self.inbox.drain(..=MAGIC.len()),
                Some((&theirs, MAGIC)) => return Err(ControlError::Version { theirs }),
                Some(_) => return Err(ControlError::NotByway),
            };
            self.read_preamble = true;
        }
        if self.inbox.starts_with(&NO_DESCRIPTORS) {
            return Err(ControlError::OutOfDescriptors);
        }
        let Some(&[low, high, count]) = self.inbox.first_chunk() else { return Ok(None) };
        let (len, count) = (usize::from(u16::from_le_bytes([low, high])), usize::from(count));
        // Descriptors arrive with their frame's first byte.
        if len > MAX_FRAME || count > self.descriptors.len() {
            return Err(ControlError::Garbled);
        }
        Ok((self.inbox.len() >= FRAME_HEAD + len).then(|| Frame {
            bytes: self.inbox.drain(..FRAME_HEAD + len).skip(FRAME_HEAD).collect(),
            descriptors: self.descriptors.drain(..count).collect(),
        }))
    }

    /// Reads what the socket has, and says whether that was anything.
    fn fill(&mut self) -> Result<bool, ControlError> {
        let mut bytes = [0; 512];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let plugged = Plugged::streams();
        let slices = &mut [IoSliceMut::new(&mut bytes)];
        let read = match recvmsg(&self.socket, slices, &mut ancillary, RecvFlags::CMSG_CLOEXEC) {
            Ok(read) if read.bytes > 0 => read,
            Ok(_) => return Err(ControlError::HungUp),
            Err(Errno::CONNRESET) => return Err(ControlError::Reset),
            Err(Errno::AGAIN) => return Ok(false),
            Err(Errno::INTR) => return Ok(true),
            Err(errno) => return Err(io::Error::from(errno).into()),
        };
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                for descriptor in fds {
                    self.descriptors.push(plugged.lift(descriptor)?);
                }
            }
        }
        if read.flags.contains(ReturnFlags::CTRUNC) {
            // The kernel drops the descriptors that we have no room for.
            self.send_no_descriptors();
            return Err(io::Error::from(Errno::MFILE).into());
        }
        if self.descriptors.len() > if self.is_authenticated { 2 * MAX_DESCRIPTORS } else { 0 } {
            return Err(ControlError::Garbled);
        }
        self.inbox.extend_from_slice(&bytes[..read.bytes]);
        Ok(true)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Channel {
    /// A child that has yet to `exec` may hold a copy, and the peer must see the end all the same.
    fn drop(&mut self) {
        // It fails only if the socket is disconnected already.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}
