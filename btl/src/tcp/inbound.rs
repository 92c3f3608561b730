//! The receiving half of a link: it cuts the stream into frames.
//!
//! Reads go to a scratch area that all links share, and every whole frame there is delivered before
//! the next read. A link keeps only the frame that a read cut short. The rest of that frame's
//! payload is read straight to where it belongs, in the sink's memory if the sink has a place.

use std::ptr::slice_from_raw_parts_mut;

use super::buffer::{Buffer, Pool};
use super::frame::{COPY_LIMIT, MAX_HEAD, Prefix};
use super::socket::Socket;
use super::stream::Shared;
use crate::{Appetite, Error, PeerIndex, Sink};

/// The length of the scratch area, which holds the longest burst that a sender coalesces.
pub(super) const SCRATCH: usize = 136 << 10;
/// The most that is read ahead after a large frame. Another is likely to follow, and whatever of
/// it passes through the scratch area is copied twice.
const GLANCE: usize = 2 << 10;
/// The most reads that one poll spends on one link.
const READS: usize = 4;

/// A payload that has partly arrived.
struct Body {
    /// Where the missing part goes.
    missing: *mut [u8],
    len: usize,
    /// What `missing` points into, unless the sink gave a place.
    buffer: Option<Buffer>,
}

// SAFETY: the memory is the body's own buffer, or is kept writable by the sink on any thread.
unsafe impl Send for Body {}

impl Body {
    fn advance(&mut self, len: usize) {
        let rest = self.missing.cast::<u8>().wrapping_add(len);
        self.missing = slice_from_raw_parts_mut(rest, self.missing.len() - len);
    }
}

pub(super) struct Inbound {
    pub peer: PeerIndex,
    /// The prefix and header of the unfinished frame. They are whole if there is a body.
    head: [u8; MAX_HEAD],
    head_len: usize,
    body: Option<Body>,
    last_was_large: bool,
    appetite: Appetite,
}

impl Inbound {
    pub fn new(peer: PeerIndex) -> Self {
        let (head, appetite) = ([0; MAX_HEAD], Appetite::More);
        Self { peer, head, head_len: 0, body: None, last_was_large: false, appetite }
    }

    /// Delivers what has arrived. An error comes only after every whole frame before it.
    #[inline]
    pub fn receive(
        &mut self,
        socket: &Socket,
        shared: &mut Shared,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        self.appetite = Appetite::More;
        for _ in 0..READS {
            let window = if self.last_was_large { GLANCE } else { SCRATCH };
            let filled = self.read(socket, window, shared, sink)?;
            if filled > 0 {
                self.split(&shared.scratch[..filled], &mut shared.pool, sink)?;
            }
            // A short read has emptied the socket.
            if filled < window || self.appetite == Appetite::Sated {
                break;
            }
        }
        Ok(())
    }

    /// Reads once. Returns how much of the scratch area is filled, from the start of a frame.
    #[inline]
    fn read(
        &mut self,
        socket: &Socket,
        window: usize,
        shared: &mut Shared,
        sink: &mut impl Sink,
    ) -> Result<usize, Error> {
        let scratch = &mut shared.scratch[..window];
        let Some(body) = &mut self.body else {
            let (kept, room) = scratch.split_at_mut(self.head_len);
            let read = socket.read(room)?;
            if read == 0 {
                return Ok(0);
            }
            shared.counters.reads += 1;
            if !kept.is_empty() {
                kept.copy_from_slice(&self.head[..self.head_len]);
            }
            return Ok(self.head_len + read);
        };
        // SAFETY: the missing part is in the body's buffer, or the sink keeps it writable.
        let read = unsafe { socket.scatter(body.missing, scratch)? };
        let placed = read.min(body.missing.len());
        body.advance(placed);
        shared.counters.reads += u64::from(read > 0);
        if body.buffer.is_none() {
            shared.counters.bytes_landed_in_place += placed as u64;
        }
        if let Some(Body { len, buffer, .. }) = self.body.take_if(|body| body.missing.is_empty()) {
            let header = &self.head[Prefix::LEN..std::mem::take(&mut self.head_len)];
            match buffer {
                None => sink.landed(self.peer, header, len),
                Some(buffer) => {
                    self.appetite = sink.fragment(self.peer, header, buffer.bytes());
                    shared.pool.give(buffer);
                }
            }
        }
        Ok(read - placed)
    }

    /// Delivers the whole frames in `bytes`, and keeps the one that is cut short.
    #[inline]
    fn split(
        &mut self,
        mut bytes: &[u8],
        pool: &mut Pool,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        while let Some(prefix) = Prefix::parse(bytes)?
            && let Some((head, rest)) = bytes.split_at_checked(prefix.head_len())
        {
            let (header, len) = (&head[Prefix::LEN..], prefix.payload_len());
            self.last_was_large = len > COPY_LIMIT;
            let Some((payload, rest)) = rest.split_at_checked(len) else {
                self.body = Some(self.begin_body(header, rest, len, pool, sink));
                bytes = head;
                break;
            };
            if sink.fragment(self.peer, header, payload) == Appetite::Sated {
                self.appetite = Appetite::Sated;
            }
            bytes = rest;
        }
        if !bytes.is_empty() {
            self.head[..bytes.len()].copy_from_slice(bytes);
        }
        self.head_len = bytes.len();
        Ok(())
    }

    /// Finds a place for a payload of `len` bytes, and moves there what has `arrived` of it.
    fn begin_body(
        &self,
        header: &[u8],
        arrived: &[u8],
        len: usize,
        pool: &mut Pool,
        sink: &mut impl Sink,
    ) -> Body {
        let mut buffer = None;
        let place = sink
            .landing(self.peer, header, len)
            .unwrap_or_else(|| buffer.insert(pool.take()).extend(len).as_mut_ptr());
        // SAFETY: the place holds `len` bytes, more than have arrived, and is not the scratch area.
        unsafe { place.copy_from_nonoverlapping(arrived.as_ptr(), arrived.len()) };
        let mut body = Body { missing: slice_from_raw_parts_mut(place, len), len, buffer };
        body.advance(arrived.len());
        body
    }
}
