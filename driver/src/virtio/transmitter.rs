//! The transmit queue (§5.1.6.2).

use std::collections::VecDeque;
use std::mem;

use super::NET_HEADER;
use super::local::locally;
use super::ring::{Buffers, Doorbell, Id, Part, Queue, Ring};
use crate::copying::join;
use crate::error::Fault;
use crate::frame::Buffer;
use crate::port::check_len;
use crate::{Counters, Frame, Gathered, HEADER_LEN, Pool, Result};

/// The descriptors of a gathered frame that has a trailer.
const MAX_PARTS: usize = 3;

/// Something that can be transmitted.
pub trait Outgoing: Sized {
    /// The most descriptors that one takes.
    const PARTS: usize;
    const IS_GATHERED: bool = Self::PARTS > 1;

    fn len(&self) -> usize;

    fn checked_len(&self, mtu: usize) -> Result<usize>;

    fn has_bad_len(&self, mtu: usize) -> bool {
        self.checked_len(mtu).is_err()
    }

    /// Adds it to the ring, and gives its id if it has a payload to release.
    fn push<D: Doorbell>(self, ring: &mut impl Ring, buffers: &Buffers) -> Option<Id>;
}

/// Clears a frame's header, and describes that with the first `len` bytes of the frame.
#[inline(always)]
fn head<D: Doorbell>(
    frame: Frame,
    len: usize,
    Buffers { pool, base, .. }: &Buffers,
) -> (Buffer, Part) {
    let buffer = pool.buffer_of(frame);
    let header = buffer.offset() - NET_HEADER;
    // SAFETY: we hold the buffer, which has room for a header before its frame.
    unsafe {
        let bytes = pool.memory().byte_add(header).cast::<[u8; NET_HEADER]>();
        // DPDK too writes a header only to change it, so the line stays in both caches.
        if !D::IS_TO_PROCESS || *bytes != [0; NET_HEADER] {
            *bytes = [0; NET_HEADER];
        }
    }
    (buffer, Part { address: *base + header, len: NET_HEADER + len })
}

impl Outgoing for Frame {
    const PARTS: usize = 1;

    #[inline(always)]
    fn len(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn checked_len(&self, mtu: usize) -> Result<usize> {
        check_len(self.len(), mtu)
    }

    /// The pool has no frame that is too long, and `head` refuses another pool's.
    #[inline(always)]
    fn has_bad_len(&self, _mtu: usize) -> bool {
        self.len() < HEADER_LEN
    }

    #[inline(always)]
    fn push<D: Doorbell>(self, ring: &mut impl Ring, buffers: &Buffers) -> Option<Id> {
        let len = self.len();
        let (buffer, whole) = head::<D>(self, len, buffers);
        ring.push::<false>(buffer, &[whole]);
        None
    }
}

impl Outgoing for Gathered {
    const PARTS: usize = MAX_PARTS;

    fn len(&self) -> usize {
        self.wrapper.len() + self.payload.bytes.len()
    }

    fn checked_len(&self, mtu: usize) -> Result<usize> {
        self.checked_len(mtu)
    }

    fn push<D: Doorbell>(self, ring: &mut impl Ring, buffers: &Buffers) -> Option<Id> {
        if D::IS_TO_PROCESS {
            // SAFETY: the port's caller vouches for the payload, and the length has been checked.
            return unsafe { join(self, &buffers.pool) }.push::<D>(ring, buffers);
        }
        let Self { wrapper, header_len, payload } = self;
        let trailer = Part {
            address: buffers.base + (wrapper.offset() + header_len),
            len: wrapper.len() - header_len,
        };
        let (buffer, header) = head::<D>(wrapper, header_len, buffers);
        let payload = Part { address: payload.address, len: payload.bytes.len() };
        let mut parts = [header, payload, trailer];
        // Devices refuse an empty descriptor.
        parts.sort_by_key(|part| part.len == 0);
        let parts = &parts[..parts.partition_point(|part| part.len > 0)];
        Some(ring.push::<false>(buffer, parts))
    }
}

/// Frees a frame that has left, and gives its id.
#[inline(always)]
fn free_next(ring: &mut impl Ring, pool: &mut Pool) -> Result<Option<Id>, Fault> {
    let Some(used) = ring.pop::<false>()? else { return Ok(None) };
    // SAFETY: `head` found the buffer to be of this pool, the only one that the port has.
    unsafe { pool.give_buffer(used.buffer) };
    Ok(Some(used.id))
}

/// Frees every frame that has left.
#[inline(never)]
fn free_all(ring: &mut impl Ring, pool: &mut Pool) -> Result<(), Fault> {
    locally(ring, |ring| {
        locally(pool, |pool| {
            while free_next(ring, pool)?.is_some() {}
            Ok(())
        })
    })
}

pub struct Transmitter<R, D> {
    queue: Queue<R, D>,
    /// The gathered frames from the first that is not released: each one's id while it is in flight.
    /// A device may use chains in any order.
    gathered: VecDeque<Option<Id>>,
    /// The payloads that the device is done with, and those that the program knows to be so.
    released: u64,
    announced: u64,
    /// The last burst was cut short.
    is_blocked: bool,
    frames: u64,
    bytes: u64,
}

impl<R: Ring, D: Doorbell> Transmitter<R, D> {
    pub fn new(queue: Queue<R, D>) -> Self {
        let gathered = VecDeque::with_capacity(queue.ring.room());
        Self { queue, gathered, released: 0, announced: 0, is_blocked: false, frames: 0, bytes: 0 }
    }

    /// Takes over the counts and the buffers of one whose device has gone.
    pub fn succeed(&mut self, old: Transmitter<impl Ring, D>, pool: &mut Pool) {
        (self.released, self.announced) = (old.released + old.gathered.len() as u64, old.announced);
        (self.is_blocked, self.frames, self.bytes) = (old.is_blocked, old.frames, old.bytes);
        // SAFETY: `head` found the buffers to be of this pool, the only one that the port has.
        unsafe { self.queue.succeed(old.queue, pool) };
    }

    /// Frees the frames that have left.
    #[inline]
    pub fn reclaim(&mut self, pool: &mut Pool) -> Result<(), Fault> {
        while !self.gathered.is_empty() {
            let Some(id) = free_next(&mut self.queue.ring, pool)? else { return Ok(()) };
            self.release(id);
        }
        if self.queue.ring.has_used() { free_all(&mut self.queue.ring, pool) } else { Ok(()) }
    }

    pub fn released(&mut self) -> u64 {
        self.announced = self.released;
        self.released
    }

    fn release(&mut self, id: Id) {
        self.gathered.iter_mut().find(|it| **it == Some(id)).map(Option::take);
        while self.gathered.pop_front_if(|it| it.is_none()).is_some() {
            self.released += 1;
        }
    }

    #[inline(always)]
    pub fn transmit<T: Outgoing>(
        &mut self,
        buffers: &Buffers,
        frames: &mut Vec<T>,
    ) -> Result<usize> {
        let Some(first) = frames.first() else { return Ok(0) };
        first.checked_len(buffers.mtu)?;
        let room = self.queue.ring.room() / T::PARTS;
        let fitting = &frames[..room.min(frames.len())];
        // The first loop has no way out, and so is unrolled.
        let count = match fitting.iter().fold(false, |any, it| any | it.has_bad_len(buffers.mtu)) {
            false => fitting.len(),
            true => fitting.iter().take_while(|it| !it.has_bad_len(buffers.mtu)).count(),
        };
        self.is_blocked = count < frames.len();
        if count == 0 {
            return Ok(0);
        }
        self.push_all(buffers, frames, count);
        if T::IS_GATHERED && D::IS_TO_PROCESS {
            self.released += count as u64;
        }
        self.queue.kick();
        Ok(count)
    }

    /// Adds the first `count` frames, which must have sound lengths and fit the ring.
    #[inline(never)]
    fn push_all(&mut self, buffers: &Buffers, frames: &mut Vec<impl Outgoing>, count: usize) {
        self.frames += count as u64;
        let mut bytes = 0;
        locally(&mut self.queue.ring, |ring| {
            for frame in frames.drain(..count) {
                bytes += frame.len();
                if let Some(id) = frame.push::<D>(ring, buffers) {
                    self.gathered.push_back(Some(id));
                }
            }
        });
        self.bytes += bytes as u64;
    }

    /// Says whether it is safe to sleep: not if room or a release has come since the program last
    /// heard. Frames that merely leave are not worth waking for.
    pub fn arm(&mut self) -> bool {
        let has_room = self.queue.ring.room() >= MAX_PARTS && mem::take(&mut self.is_blocked);
        let announced = self.announced;
        if self.released() > announced || has_room {
            return false;
        }
        !self.is_blocked && self.gathered.is_empty() || self.queue.arm()
    }

    #[inline(always)]
    pub fn disarm(&mut self) {
        self.queue.disarm();
    }

    pub fn count(&self, counters: &mut Counters) {
        (counters.transmitted, counters.transmitted_bytes) = (self.frames, self.bytes);
        counters.transmit_doorbells = self.queue.doorbells;
    }
}
