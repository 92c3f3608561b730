//! The receiving half of a link: it cuts the stream into frames.
//!
//! Reads go to a scratch area that all links share, and every whole frame there is delivered before
//! the next read. A link keeps only the frame that a read cut short. The rest of that frame's
//! payload is read straight to where it belongs, in the sink's memory if the sink has a place.

use super::buffer::{Buffer, Pool};
use super::frame::{COPY_LIMIT, MAX_BLOCKS, MAX_HEAD, Prefix, SHORTEST_BLOCK};
use super::socket::Socket;
use super::stream::Shared;
use crate::iovecs::Iovecs;
use crate::{Appetite, Convertor, Error, PeerIndex, Sink};

/// The length of the scratch area, which holds the longest burst that a sender coalesces.
pub(super) const SCRATCH: usize = 136 << 10;
/// The most that is read ahead after a large frame. Another is likely to follow, and whatever of
/// it passes through the scratch area is copied twice.
const GLANCE: usize = 2 << 10;
/// The most reads that one poll spends on one link.
const READS: usize = 4;

/// A payload that has partly arrived.
struct Body {
    /// Where it starts, unless it is scattered, and the sink must be asked before each read.
    start: Option<*mut u8>,
    len: usize,
    arrived: usize,
    /// What `start` points into, unless the sink gave a place.
    buffer: Option<Buffer>,
}

// SAFETY: the memory is the body's own buffer, or is kept writable by the sink on any thread.
unsafe impl Send for Body {}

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
        if self.body.is_some() {
            return self.read_body(socket, window, shared, sink);
        }
        let (kept, room) = shared.scratch[..window].split_at_mut(self.head_len);
        let read = socket.read(room)?;
        if read == 0 {
            return Ok(0);
        }
        shared.counters.reads += 1;
        if !kept.is_empty() {
            kept.copy_from_slice(&self.head[..self.head_len]);
        }
        Ok(self.head_len + read)
    }

    /// As [`read`](Self::read), when the rest of a payload comes first.
    #[inline(never)]
    fn read_body(
        &mut self,
        socket: &Socket,
        window: usize,
        shared: &mut Shared,
        sink: &mut impl Sink,
    ) -> Result<usize, Error> {
        let body = self.body.as_mut().expect("the caller has seen it");
        let (header, missing) = (&self.head[Prefix::LEN..self.head_len], body.len - body.arrived);
        let mut place = match body.start {
            Some(start) => Convertor::contiguous(start.wrapping_add(body.arrived), missing),
            None => sink
                .scattering(self.peer, header, body.len, body.arrived)
                .unwrap_or(Convertor::EMPTY),
        };
        let (mut parts, scratch) = (Iovecs::new(), shared.scratch.as_mut_ptr());
        // SAFETY: the sink keeps the description until it is next called.
        let room = unsafe { parts.extend(place.slice(0, missing), MAX_BLOCKS) };
        if room == missing {
            parts.push(scratch, window);
        } else if room == 0 {
            // The sink has taken its memory back, so the bytes are discarded.
            parts.push(scratch, missing.min(SCRATCH));
        }
        // SAFETY: each part is in the body's buffer or the scratch area, or the sink keeps it writable.
        let read = unsafe { socket.scatter(parts.entries())? };
        let placed = read.min(missing);
        body.arrived += placed;
        shared.counters.reads += u64::from(read > 0);
        if body.buffer.is_none() {
            shared.counters.bytes_landed_in_place += placed.min(room) as u64;
        }
        if let Some(Body { len, buffer, .. }) = self.body.take_if(|body| body.arrived == body.len) {
            self.head_len = 0;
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
        let start = sink.landing(self.peer, header, len);
        let mut body = Body { start, len, arrived: arrived.len(), buffer: None };
        // SAFETY: the sink keeps its memory and the description for now, and a buffer is the body's.
        unsafe {
            if start.is_none()
                && let Some(mut place) = sink.scattering(self.peer, header, len, 0)
                && place.slice(0, len).has_blocks_of(SHORTEST_BLOCK)
            {
                place.unpack(arrived);
                return body;
            }
            let buffer = || body.buffer.insert(pool.take()).extend(len).as_mut_ptr();
            let start = body.start.get_or_insert_with(buffer);
            start.copy_from_nonoverlapping(arrived.as_ptr(), arrived.len());
        }
        body
    }
}
