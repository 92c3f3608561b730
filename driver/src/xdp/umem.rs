//! A pool that the kernel shares, and the record of which buffers it holds.
//!
//! The kernel names a buffer by its offset. The [`Frame`] waits here meanwhile, so an offset that
//! was never lent, or comes back twice, finds nothing.

use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};

use crate::error::Fault;
use crate::{Frame, HEADER_LEN, Options, Pool, Result};

/// The size of a buffer. The kernel allows no more than a page.
pub const CHUNK: usize = 4096;
/// `XDP_PACKET_HEADROOM`, which the kernel leaves before each frame that it receives.
const HEADROOM: usize = 256;
/// The largest MTU whose frames fit a buffer.
pub const LARGEST_MTU: usize = CHUNK - HEADROOM - HEADER_LEN;

#[derive(Debug)]
pub struct Umem {
    pub pool: Pool,
    /// By chunk.
    lent: Vec<Option<Frame>>,
}

impl Umem {
    /// `count` buffers, for an MTU of at most [`LARGEST_MTU`].
    pub fn new(count: usize, mtu: usize) -> Result<Self> {
        let pool = Pool::new(count, CHUNK, HEADROOM, HEADER_LEN + mtu)?;
        Ok(Self { pool, lent: (0..count).map(|_| None).collect() })
    }

    /// The buffers that a port needs besides those of its receive queues.
    pub fn own_buffers(options: &Options) -> usize {
        usize::from(options.ring_size) + options.spare_frames
    }

    pub fn registration(&self) -> XdpUmemReg {
        XdpUmemReg {
            addr: self.pool.memory().cast::<u8>() as u64,
            len: (self.lent.len() * CHUNK) as u64,
            chunk_size: CHUNK as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        }
    }

    /// Gives up a frame, and returns the kernel's name for it.
    ///
    /// # Panics
    /// If it is another pool's.
    pub fn lend(&mut self, frame: Frame) -> u64 {
        let offset = self.pool.start_of(&frame).addr() - self.pool.memory().addr();
        self.lent[offset / CHUNK] = Some(frame);
        offset as u64
    }

    /// Lends a free buffer to receive into.
    pub fn lend_empty(&mut self) -> Option<u64> {
        let frame = self.pool.take(0)?;
        Some(self.lend(frame) - HEADROOM as u64)
    }

    /// Takes back the frame that starts at `offset`.
    pub fn reclaim(&mut self, offset: u64) -> Result<Frame, Fault> {
        let offset = offset as usize;
        let slot = self.lent.get_mut(offset / CHUNK);
        slot.and_then(|slot| slot.take_if(|frame| frame.offset() == offset))
            .ok_or(Fault("a buffer that it was not given"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lent_frame_comes_back_and_only_once() {
        let mut umem = Umem::new(2, 1500).unwrap();
        let frame = umem.pool.take(60).unwrap();
        let offset = umem.lend(frame);
        for wrong in [offset + 1, offset + CHUNK as u64, u64::MAX] {
            assert!(umem.reclaim(wrong).is_err());
        }
        assert_eq!(umem.reclaim(offset).unwrap().len(), 60);
        assert!(umem.reclaim(offset).is_err());
    }
}
