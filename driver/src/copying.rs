//! The transmitting half of a port that copies: bursts of either kind become whole frames.
//!
//! Such a port hands each [`Burst`] to its [`Outbox`], and sends the frames that it then finds
//! there. A gathered payload is copied into its wrapper on the way, and so is released at once.

use std::ptr;

use crate::port::check_len;
use crate::{Counters, Frame, Gathered, HEADER_LEN, Pool, Result};

/// What a program has asked a port to transmit.
pub(crate) struct Burst<'a>(Kind<'a>);

enum Kind<'a> {
    Whole(&'a mut Vec<Frame>),
    Gathered(&'a mut Vec<Gathered>),
}

impl<'a> Burst<'a> {
    pub fn whole(frames: &'a mut Vec<Frame>) -> Self {
        Self(Kind::Whole(frames))
    }

    /// # Safety
    /// Each payload must be readable for as long as the burst lasts.
    pub unsafe fn gathered(frames: &'a mut Vec<Gathered>) -> Self {
        Self(Kind::Gathered(frames))
    }
}

#[derive(Debug)]
pub(crate) struct Outbox {
    /// Taken from the program and counted, and the port's to send and free.
    pub frames: Vec<Frame>,
    /// The payloads that have been copied, and those that the program knows to be so.
    released: u64,
    announced: u64,
    was_cut_short: bool,
}

impl Outbox {
    /// One that holds `depth` frames without allocating.
    pub fn new(depth: usize) -> Self {
        Self { frames: Vec::with_capacity(depth), released: 0, announced: 0, was_cut_short: false }
    }

    /// Takes up to `room` frames as [`Port::transmit`](crate::Port::transmit) says, for an MTU
    /// that fills the pool's buffers, and returns their number.
    pub fn admit(
        &mut self,
        Burst(burst): Burst<'_>,
        room: usize,
        pool: &mut Pool,
        counters: &mut Counters,
    ) -> Result<usize> {
        let (mtu, before) = (pool.capacity() - HEADER_LEN, self.frames.len());
        match burst {
            Kind::Whole(burst) => {
                let count = self.sendable(burst, room, |frame| check_len(frame.len(), mtu))?;
                self.frames.extend(burst.drain(..count));
            }
            Kind::Gathered(burst) => {
                let count = self.sendable(burst, room, |frame| frame.checked_len(mtu))?;
                // SAFETY: the burst's maker vouches for each payload, and the lengths are checked.
                self.frames.extend(burst.drain(..count).map(|frame| unsafe { join(frame, pool) }));
                self.released += count as u64;
            }
        }
        let taken = &self.frames[before..];
        counters.transmitted += taken.len() as u64;
        counters.transmitted_bytes += taken.iter().map(|frame| frame.len() as u64).sum::<u64>();
        Ok(taken.len())
    }

    /// How many frames to take from the front of a burst: up to `room`, and up to one of a bad
    /// length, which is an error if it is first.
    fn sendable<T>(
        &mut self,
        burst: &[T],
        room: usize,
        check: impl Fn(&T) -> Result<usize>,
    ) -> Result<usize> {
        let Some(first) = burst.first() else { return Ok(0) };
        check(first)?;
        let count = burst.iter().take(room).take_while(|frame| check(frame).is_ok()).count();
        self.was_cut_short = count < burst.len();
        Ok(count)
    }

    /// The answer to [`Port::released`](crate::Port::released).
    pub fn released(&mut self) -> u64 {
        self.announced = self.released;
        self.released
    }

    /// Whether the program may be waiting for room.
    pub fn was_cut_short(&self) -> bool {
        self.was_cut_short
    }

    /// Whether the room that the program waits for has come, or a release that it has not heard of.
    pub fn take_news(&mut self, room: usize) -> bool {
        let has_room = room > 0 && std::mem::take(&mut self.was_cut_short);
        let announced = self.announced;
        self.released() > announced || has_room
    }
}

/// The whole frame, in the wrapper's own buffer.
///
/// # Safety
/// The payload must be readable, and all three parts must fit one of the pool's buffers.
pub unsafe fn join(Gathered { wrapper, header_len, payload }: Gathered, pool: &Pool) -> Frame {
    let (wrapper_len, payload_len) = (wrapper.len(), payload.bytes.len());
    // SAFETY: the buffer is ours through `wrapper`, and the caller vouches for the rest.
    unsafe {
        let gap = pool.start_of(&wrapper).add(header_len);
        ptr::copy(gap, gap.add(payload_len), wrapper_len - header_len);
        ptr::copy(payload.bytes.cast(), gap, payload_len);
        wrapper.with_len(wrapper_len + payload_len)
    }
}
