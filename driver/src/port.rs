//! The one interface to every NIC.

use std::fmt;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use crate::pci::IoAddress;
use crate::{Error, Frame, PoolMut, Result};

/// The bytes of an Ethernet header, which an MTU does not count.
pub const HEADER_LEN: usize = 14;
/// The largest MTU of any port.
pub const MAX_MTU: usize = 9000;

/// The UDP port that RoCEv2 is sent to.
pub const ROCE_PORT: u16 = 4791;

/// The numbers that a queue pair may have. 0 and 1 are for management, and the last means multicast.
pub const QUEUE_PAIRS: Range<u32> = 2..0xff_ffff;

/// An Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// How a virtio device's rings are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RingFormat {
    /// Descriptors, available buffers and used buffers, each in a ring of its own.
    Split,
    /// All in one ring.
    Packed,
}

/// How to open a port.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The MTU, from 68 to [`MAX_MTU`]. With none, it is the one that the NIC has or suggests.
    pub mtu: Option<usize>,
    /// The descriptors in each ring: a power of two from 8 to 4,096. A NIC may allow fewer.
    pub ring_size: u16,
    /// The frames that the program can hold while both rings are full.
    pub spare_frames: usize,
    /// For virtio. With none, the rings are packed if the device can.
    pub ring_format: Option<RingFormat>,
    /// For virtio and e1000e: offers the device only this much of each receive buffer, so that it
    /// spreads a longer frame over several. They are joined by a copy, so this is for tests.
    pub receive_piece: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            mtu: None,
            ring_size: 256,
            spare_frames: 128,
            ring_format: None,
            receive_piece: None,
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        let refuse = |what: &str| Err(Error::Invalid(what.into()));
        if self.mtu.is_some_and(|mtu| !(68..=MAX_MTU).contains(&mtu)) {
            return refuse("an MTU is from 68 to 9000 bytes");
        }
        if !self.ring_size.is_power_of_two() || !(8..=4096).contains(&self.ring_size) {
            return refuse("a ring's size is a power of two from 8 to 4096");
        }
        if self.spare_frames > 1 << 18 || self.receive_piece.is_some_and(|piece| piece < 1024) {
            return refuse(
                "a port has at most 262144 spare frames, and pieces of at least 1024 bytes",
            );
        }
        Ok(())
    }
}

/// What a port has done since it opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Frames handed to the program.
    pub received: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// Frames that reached the NIC but not the program, as far as the NIC tells.
    pub dropped: u64,
    /// Frames handed to the NIC.
    pub transmitted: u64,
    /// Their bytes.
    pub transmitted_bytes: u64,
    /// Register writes or system calls that told the NIC of frames to transmit.
    pub transmit_doorbells: u64,
    /// Those that told it of buffers to receive into.
    pub receive_doorbells: u64,
}

/// The answer to [`Port::arm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Armed {
    /// There is work already, so do not sleep.
    Busy,
    /// Sleep until the signal is readable.
    Quiet,
}

/// A caller's memory that a port can transmit from.
#[derive(Debug)]
#[must_use = "memory stays pinned until it is unmapped"]
pub struct Mapping {
    pub(crate) memory: *const [u8],
    /// Where the device sees the first byte, if it reads the memory itself.
    pub(crate) address: IoAddress,
}

/// Some of a [`Mapping`]'s bytes.
#[derive(Clone, Copy, Debug)]
pub struct Payload {
    pub(crate) bytes: *const [u8],
    pub(crate) address: IoAddress,
}

// SAFETY: both only describe memory, and every use of them is `unsafe`.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Send for Payload {}

impl Mapping {
    /// `len` bytes at `offset`, if the mapping has them.
    #[inline]
    pub fn payload(&self, offset: usize, len: usize) -> Option<Payload> {
        offset.checked_add(len).filter(|&end| end <= self.memory.len())?;
        let bytes =
            std::ptr::slice_from_raw_parts(self.memory.cast::<u8>().wrapping_add(offset), len);
        Some(Payload { bytes, address: self.address + offset })
    }
}

/// A frame in three parts: a header, a payload that stays where it is, and perhaps a trailer.
#[derive(Debug)]
pub struct Gathered {
    /// The header and then the trailer.
    pub wrapper: Frame,
    /// The bytes in the header, which has at least the Ethernet one.
    pub header_len: usize,
    /// What goes between them.
    pub payload: Payload,
}

impl Gathered {
    /// The frame's length, if a port of this MTU can send it.
    pub(crate) fn checked_len(&self, mtu: usize) -> Result<usize> {
        if !(HEADER_LEN..=self.wrapper.len()).contains(&self.header_len) {
            return Err(Error::Invalid(
                "a gathered frame's header does not fit its wrapper".into(),
            ));
        }
        check_len(self.wrapper.len().saturating_add(self.payload.bytes.len()), mtu)
    }
}

/// Refuses a frame that a port of this MTU cannot send.
#[inline(always)]
pub(crate) fn check_len(len: usize, mtu: usize) -> Result<usize> {
    #[cold]
    fn refusal(len: usize, mtu: usize) -> Error {
        let longest = HEADER_LEN + mtu;
        Error::Invalid(format!(
            "a frame has {HEADER_LEN} to {longest} bytes on this port, not {len}"
        ))
    }
    if len.wrapping_sub(HEADER_LEN) <= mtu { Ok(len) } else { Err(refusal(len, mtu)) }
}

/// A NIC. No method blocks, and those that move frames allocate nothing if the vector has room.
///
/// Dropping a port stops its device before any memory is freed.
pub trait Port: Send {
    /// The port as a user would ask for it, such as `vfio/0000:00:05.0`.
    fn name(&self) -> &str;

    /// Its own address.
    fn mac(&self) -> Mac;

    /// The most bytes that a frame has after its Ethernet header.
    fn mtu(&self) -> usize;

    /// The queue pair numbers whose RoCE packets come to this port. Ports that share a NIC have the
    /// same addresses and different numbers, and each passes on a frame that is for another of them.
    fn queue_pairs(&self) -> Range<u32> {
        QUEUE_PAIRS
    }

    /// Whether the link is up. This asks the device, so it is slow.
    fn is_link_up(&mut self) -> Result<bool>;

    /// What it has done. This may ask the device, so it is slow.
    fn counters(&mut self) -> Counters;

    /// The buffers of the frames that it takes and gives.
    fn pool(&mut self) -> PoolMut<'_>;

    /// Appends up to `limit` frames that have arrived, and returns their number.
    fn receive(&mut self, frames: &mut Vec<Frame>, limit: usize) -> Result<usize>;

    /// Takes as many frames from the front of `frames` as the ring has room for, with at most one
    /// doorbell, and returns their number. The rest stay, in order. So does a frame of a bad length,
    /// which is an error once it is first. Even with no frames, this frees those that have left.
    fn transmit(&mut self, frames: &mut Vec<Frame>) -> Result<usize>;

    /// Lets [`transmit_gathered`](Self::transmit_gathered) use a caller's memory.
    ///
    /// # Safety
    /// It must stay mapped in the process until it is [unmapped](Self::unmap) or the port is dropped.
    /// An IOMMU works in whole writable pages, and the device is trusted with the rest of those.
    unsafe fn map(&mut self, memory: *const [u8]) -> Result<Mapping> {
        Ok(Mapping { memory, address: IoAddress(0) })
    }

    /// Ends a mapping, all of whose payloads have been [released](Self::released).
    fn unmap(&mut self, _mapping: Mapping) -> Result<()> {
        Ok(())
    }

    /// As [`transmit`](Self::transmit). A device that reads memory itself gets each payload with no
    /// copy.
    ///
    /// # Safety
    /// Each payload must be of a mapping of this port's, and stay readable until it is released.
    unsafe fn transmit_gathered(&mut self, frames: &mut Vec<Gathered>) -> Result<usize>;

    /// How many of the gathered frames ever taken, counted from the first, the NIC is done with.
    fn released(&mut self) -> Result<u64>;

    /// Prepares to sleep. Until the next `receive`, the [`signal`](Self::signal) becomes readable
    /// when a frame arrives, and, if a transmit was cut short or a payload is not yet released, when
    /// that changes. It may also do so for no reason. A release since the last call of
    /// [`released`](Self::released) makes the port busy, once.
    fn arm(&mut self) -> Result<Armed>;

    /// The descriptor to sleep on. It is always the same one, and only `arm` has to clear it.
    fn signal(&self) -> BorrowedFd<'_>;
}
