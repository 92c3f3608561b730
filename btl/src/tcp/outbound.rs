//! The sending half of a link: frames wait in a buffer, and leave together in one write.
//!
//! What waits is the buffer and then at most one payload that is still in the caller's memory.
//! Nothing is queued behind such a payload, or behind a full buffer, so order is kept and memory
//! is bounded.

use std::mem::take;

use zerocopy::IntoBytes;

use super::buffer::{Buffer, Pool};
use super::frame::{MAX_BLOCKS, Prefix};
use super::socket::Socket;
use crate::iovecs::Iovecs;
use crate::{Convertor, Error, Token};

/// A buffer this long is written without waiting for more. It is just under two offloaded
/// segments, so that the receiver starts early and no runt segment follows.
const FULL: usize = 120 << 10;

/// The unwritten end of a payload that is sent in place.
struct Tail {
    bytes: Convertor,
    token: Token,
}

impl Tail {
    /// Writes what is `buffered` and then the tail, and says how much of both that was.
    #[inline(never)]
    fn write(&mut self, socket: &Socket, buffered: &[u8]) -> Result<usize, Error> {
        let mut parts = Iovecs::new();
        parts.push(buffered.as_ptr().cast_mut(), buffered.len());
        // SAFETY: the caller of `attach` vouched for the bytes and their description.
        unsafe {
            parts.extend(self.bytes, MAX_BLOCKS);
            let written = socket.gather(parts.entries())?;
            self.bytes = self.bytes.slice(written.saturating_sub(buffered.len()), usize::MAX);
            Ok(written)
        }
    }
}

#[derive(Default)]
pub(super) struct Outbound {
    buffer: Buffer,
    tail: Option<Tail>,
}

impl Outbound {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffer.len() == 0 && self.tail.is_none()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.buffer.len() >= FULL || self.tail.is_some()
    }

    /// Starts a frame with `len` bytes of payload, and returns room for the first `copied`.
    #[inline]
    pub fn frame(
        &mut self,
        pool: &mut Pool,
        header: &[u8],
        len: usize,
        copied: usize,
    ) -> &mut [u8] {
        let prefix = Prefix::new(header.len(), len);
        if self.buffer.len() == 0 {
            self.buffer = pool.take();
        }
        let frame = self.buffer.extend(prefix.head_len() + copied);
        let (head, payload) = frame.split_at_mut(prefix.head_len());
        head[..Prefix::LEN].copy_from_slice(prefix.as_bytes());
        head[Prefix::LEN..].copy_from_slice(header);
        payload
    }

    /// Ends the last frame with a payload that stays where it is.
    ///
    /// # Safety
    /// The bytes and their description must stay readable until `write` returns the token, or this
    /// is dropped.
    pub unsafe fn attach(&mut self, bytes: Convertor, token: Token) {
        self.tail = Some(Tail { bytes, token });
    }

    /// Offers the kernel all that waits. Returns the token of a payload that has left for good.
    #[inline]
    pub fn write(&mut self, socket: &Socket, pool: &mut Pool) -> Result<Option<Token>, Error> {
        let written = match &mut self.tail {
            None => socket.write(self.buffer.bytes())?,
            Some(tail) => tail.write(socket, self.buffer.bytes())?,
        };
        if written < self.buffer.len() {
            self.buffer.consume(written);
            return Ok(None);
        }
        pool.give(take(&mut self.buffer));
        Ok(self.tail.take_if(|tail| tail.bytes.remaining() == 0).map(|tail| tail.token))
    }
}
