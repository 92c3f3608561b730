//! One link's socket, which keeps packets whole and in order, and the one packet that may wait for it.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

pub struct Line {
    pub socket: OwnedFd,
    outbox: Vec<u8>,
}

impl Line {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, outbox: Vec::new() }
    }

    pub fn is_stalled(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Starts a packet of these parts and `len` more bytes, unless the last one has yet to leave.
    pub fn compose(&mut self, parts: &[&[u8]], len: usize) -> Option<&mut [u8]> {
        if self.is_stalled() {
            return None;
        }
        parts.iter().for_each(|part| self.outbox.extend_from_slice(part));
        let start = self.outbox.len();
        self.outbox.resize(start + len, 0);
        Some(&mut self.outbox[start..])
    }

    /// Sends the waiting packet, if there is room. A broken socket loses it, and then reads as ended.
    pub fn dispatch(&mut self) {
        if self.is_stalled() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match rustix::net::send(&self.socket, &self.outbox, flags) {
                Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => self.outbox.clear(),
                Err(_) => {}
            }
        }
    }

    /// The next packet, which is empty at the end of the stream.
    pub fn receive<'a>(&self, inbox: &'a mut [u8]) -> Result<Option<&'a [u8]>, Errno> {
        match rustix::net::recv(&self.socket, &mut *inbox, RecvFlags::DONTWAIT) {
            Ok((len, _)) => Ok(Some(&inbox[..len])),
            // A reset is reported once, ahead of the packets that came before it.
            Err(Errno::AGAIN | Errno::CONNRESET) => Ok(None),
            Err(errno) => Err(errno),
        }
    }
}
