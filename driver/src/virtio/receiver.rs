//! The receive queue (§5.1.6.3, §5.1.6.4).
//!
//! Each buffer can hold a whole frame. A device that merges buffers may spread a frame over several
//! all the same, and the later ones are then copied into the first.

use super::NET_HEADER;
use super::local::locally;
use super::ring::{Buffers, Doorbell, Part, Queue, Ring, Used};
use crate::error::Fault;
use crate::frame::Buffer;
use crate::{Counters, Frame, HEADER_LEN, Pool};

/// A frame of which more buffers are to come.
struct Partial {
    frame: Frame,
    /// The bytes so far. Past the pool's capacity they are only counted, and the frame is dropped.
    len: usize,
    missing: u16,
}

/// How many buffers a merging device says that the frame which starts in this one has.
#[inline(always)]
fn claimed_buffers(pool: &Pool, first: &Buffer) -> u16 {
    // SAFETY: the count ends the header, for which each of the pool's buffers has room.
    unsafe { pool.memory().byte_add(first.offset() - 2).cast::<u16>().read_volatile() }
}

pub struct Receiver<R, D> {
    queue: Queue<R, D>,
    is_merging: bool,
    /// The most of a buffer that is offered.
    piece: usize,
    partial: Option<Partial>,
    frames: u64,
    bytes: u64,
    dropped: u64,
}

impl<R: Ring, D: Doorbell> Receiver<R, D> {
    pub fn new(queue: Queue<R, D>, is_merging: bool, piece: Option<usize>) -> Self {
        let piece = piece.unwrap_or(usize::MAX);
        Self { queue, is_merging, piece, partial: None, frames: 0, bytes: 0, dropped: 0 }
    }

    /// Takes over the counts and the buffers of one whose device has gone.
    pub fn succeed(&mut self, old: Receiver<impl Ring, D>, pool: &mut Pool) {
        (self.frames, self.bytes, self.dropped) = (old.frames, old.bytes, old.dropped);
        if let Some(partial) = old.partial {
            self.dropped += 1;
            pool.give(partial.frame);
        }
        // SAFETY: the buffers came from this pool, the only one that the port has.
        unsafe { self.queue.succeed(old.queue, pool) };
    }

    fn offered(&self, pool: &Pool) -> usize {
        self.piece.min(NET_HEADER + pool.capacity())
    }

    /// Gives the device as many buffers as there is room for.
    #[inline]
    pub fn refill(&mut self, Buffers { pool, base, .. }: &mut Buffers) {
        let (count, len) = (self.queue.ring.room().min(pool.available()), self.offered(pool));
        if count == 0 {
            return;
        }
        let base = *base;
        locally(&mut self.queue.ring, |ring| {
            for buffer in pool.take_buffers(count) {
                let address = base + (buffer.offset() - NET_HEADER);
                ring.push::<true>(buffer, &[Part { address, len }]);
            }
        });
        self.queue.kick();
    }

    #[inline(always)]
    pub fn receive(
        &mut self,
        buffers: &mut Buffers,
        frames: &mut Vec<Frame>,
        limit: usize,
    ) -> Result<usize, Fault> {
        self.queue.disarm();
        let (pool, first) = (&mut buffers.pool, frames.len());
        let end = first.saturating_add(limit);
        if self.partial.is_none()
            && let Some((odd, len)) = self.take_whole(pool, frames, end.min(frames.capacity()))?
        {
            frames.extend(self.assemble(pool, odd, len)?);
        }
        // Whatever is left goes the slow way, on which the vector may grow.
        while frames.len() < end
            && let Some(Used { buffer, len, .. }) = self.queue.ring.pop::<true>()?
        {
            frames.extend(self.assemble(pool, buffer, len)?);
        }
        self.frames += (frames.len() - first) as u64;
        self.refill(buffers);
        Ok(frames.len() - first)
    }

    /// Takes buffers that are each simply a frame, until there are `end` frames, for which the
    /// vector has room. Returns the first buffer that is anything else, and its length.
    #[inline(never)]
    fn take_whole(
        &mut self,
        pool: &Pool,
        frames: &mut Vec<Frame>,
        end: usize,
    ) -> Result<Option<(Buffer, usize)>, Fault> {
        let longest = self.offered(pool) - NET_HEADER;
        let (mut filled, mut bytes, is_merging) = (frames.len(), 0, self.is_merging);
        let places = &mut frames.spare_capacity_mut()[..end - filled];
        let odd = locally(&mut self.queue.ring, |ring| {
            for place in places {
                let Some(used) = ring.pop::<true>()? else { break };
                let len = used.len.wrapping_sub(NET_HEADER);
                if len.wrapping_sub(HEADER_LEN) > longest - HEADER_LEN
                    || is_merging && claimed_buffers(pool, &used.buffer) != 1
                {
                    return Ok(Some((used.buffer, used.len)));
                }
                // SAFETY: the buffer came from this pool, and the length is within its capacity.
                place.write(unsafe { pool.frame_in(used.buffer, len) });
                (filled, bytes) = (filled + 1, bytes + len);
            }
            Ok(None)
        });
        // SAFETY: that many places have been filled.
        unsafe { frames.set_len(filled) };
        self.bytes += bytes as u64;
        odd
    }

    /// Takes any buffer, and gives a frame if it ends one.
    #[cold]
    fn assemble(
        &mut self,
        pool: &mut Pool,
        buffer: Buffer,
        len: usize,
    ) -> Result<Option<Frame>, Fault> {
        let count = if self.is_merging { claimed_buffers(pool, &buffer) } else { 1 };
        if len > self.offered(pool) {
            return Err(Fault("more bytes than a buffer holds"));
        }
        // SAFETY: the buffer came from this pool.
        let buffer = unsafe { pool.frame_in(buffer, 0) };
        let partial = match self.partial.take() {
            None => {
                let len = len.checked_sub(NET_HEADER).ok_or(Fault("a frame with no header"))?;
                let missing = count.checked_sub(1).ok_or(Fault("a frame in no buffers"))?;
                Partial { frame: buffer, len, missing }
            }
            Some(Partial { frame, len: so_far, missing }) => {
                if so_far + len <= pool.capacity() {
                    // SAFETY: both buffers are ours, and hold these ranges. Only the first of a
                    // frame's buffers has a header, so this one's data starts in its place.
                    unsafe {
                        pool.start_of(&buffer)
                            .sub(NET_HEADER)
                            .copy_to(pool.start_of(&frame).add(so_far), len)
                    };
                }
                pool.give(buffer);
                Partial { frame, len: so_far + len, missing: missing - 1 }
            }
        };
        if partial.missing > 0 {
            self.partial = Some(partial);
        } else if (HEADER_LEN..=pool.capacity()).contains(&partial.len) {
            self.bytes += partial.len as u64;
            // SAFETY: the length is within the capacity.
            return Ok(Some(unsafe { partial.frame.with_len(partial.len) }));
        } else {
            self.dropped += 1;
            pool.give(partial.frame);
        }
        Ok(None)
    }

    /// Says whether it is safe to sleep.
    pub fn arm(&mut self, buffers: &mut Buffers) -> bool {
        self.refill(buffers);
        self.queue.arm()
    }

    pub fn count(&self, counters: &mut Counters) {
        (counters.received, counters.received_bytes) = (self.frames, self.bytes);
        (counters.dropped, counters.receive_doorbells) = (self.dropped, self.queue.doorbells);
    }
}
