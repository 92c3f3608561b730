//! How the ports on one interface divide its RoCE traffic.
//!
//! Each has a seat, and the top byte of a packet's queue pair number names the seat. Seat 0 has the
//! lower half of the numbers, the packets for vacant seats, and the interface's AF_XDP sockets.
//!
//! A port holds its seat by putting an unbound AF_XDP socket in a map. The kernel takes that out
//! when it closes, so a seat is vacant however its process ends. All that ports share is in the
//! kernel and changes only by system calls, so none ever waits for another.

use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use aya_obj::generated::bpf_map_type::{
    BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_ARRAY_OF_MAPS, BPF_MAP_TYPE_XSKMAP,
};
use rustix::io::Result;

use super::bpf::{self, Map, Plain};
use super::socket::Socket;

/// The top byte of seat 1's queue pair numbers. Each later seat has the next.
pub const FIRST_SHARED_BYTE: u32 = 0x80;
pub const SEATS: u32 = 1 + 0x100 - FIRST_SHARED_BYTE;
/// The receive queues that can have an AF_XDP socket.
pub const MOST_QUEUES: u32 = 1024;

/// From linux/bpf.h.
const BPF_RB_NO_WAKEUP: i32 = 1;

/// The frames that a seat takes. The XDP program reads it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Claim {
    /// Their destination, with IPv4 mapped into IPv6.
    pub address: [u8; 16],
    /// Not 0 if any destination will do.
    pub is_for_any: u32,
    /// Their VLAN id, as 16 bits in network order, or 0.
    pub vlan: u32,
    /// Those that the program had no room for in the seat's ring buffer.
    pub dropped: u64,
}

// SAFETY: it has only integers.
unsafe impl Plain for Claim {}

impl Claim {
    pub fn new(address: Option<IpAddr>, vlan: Option<u16>) -> Self {
        let mapped = match address {
            Some(IpAddr::V4(address)) => address.to_ipv6_mapped(),
            Some(IpAddr::V6(address)) => address,
            None => Ipv6Addr::UNSPECIFIED,
        };
        let (is_for_any, vlan) = (address.is_none().into(), vlan.unwrap_or(0).to_be().into());
        Self { address: mapped.octets(), is_for_any, vlan, dropped: 0 }
    }
}

/// The XDP program's maps.
#[derive(Debug)]
pub struct Maps {
    /// By seat: the socket that holds it, its claim, its ring buffer, and the flags that records are
    /// submitted to that with.
    pub holders: Map<RawFd>,
    pub claims: Map<Claim>,
    pub ring_buffers: Map<RawFd>,
    pub submit_flags: Map<i32>,
    /// By receive queue.
    pub sockets: Map<RawFd>,
}

impl Maps {
    pub fn new() -> Result<Self> {
        let example = bpf::ring_buffer(rustix::param::page_size())?;
        let inner = Some(example.as_fd());
        Ok(Self {
            holders: Map::new(BPF_MAP_TYPE_XSKMAP, "holders", SEATS, None)?,
            claims: Map::new(BPF_MAP_TYPE_ARRAY, "claims", SEATS, None)?,
            ring_buffers: Map::new(BPF_MAP_TYPE_ARRAY_OF_MAPS, "ring_buffers", SEATS, inner)?,
            submit_flags: Map::new(BPF_MAP_TYPE_ARRAY, "submit_flags", SEATS, None)?,
            sockets: Map::new(BPF_MAP_TYPE_XSKMAP, "sockets", MOST_QUEUES, None)?,
        })
    }

    /// Those of a program that another port loaded.
    pub fn of(program: BorrowedFd<'_>) -> Result<Self> {
        Ok(Self {
            holders: Map::of(program, "holders")?,
            claims: Map::of(program, "claims")?,
            ring_buffers: Map::of(program, "ring_buffers")?,
            submit_flags: Map::of(program, "submit_flags")?,
            sockets: Map::of(program, "sockets")?,
        })
    }
}

/// A seat, which is held until this is dropped.
#[derive(Debug)]
pub struct Seat {
    pub number: u32,
    _holder: Socket,
}

impl Seat {
    /// Takes the first that is vacant, if any is.
    pub fn take(maps: &Maps, claim: Claim) -> Result<Option<Self>> {
        let holder = Socket::placeholder()?;
        for number in 0..SEATS {
            if maps.holders.insert(number, holder.as_fd().as_raw_fd())? {
                maps.claims.set(number, claim)?;
                return Ok(Some(Self { number, _holder: holder }));
            }
        }
        Ok(None)
    }

    /// Says whether a frame in its ring buffer is to wake it, which takes an interrupt.
    pub fn set_waking(&self, maps: &Maps, is_waking: bool) -> Result<()> {
        maps.submit_flags.set(self.number, if is_waking { 0 } else { BPF_RB_NO_WAKEUP })
    }

    /// Whether it may have the AF_XDP sockets.
    pub fn is_first(&self) -> bool {
        self.number == 0
    }

    /// Its queue pair numbers, less those for management and multicast.
    pub fn queue_pairs(&self) -> Range<u32> {
        let end = (FIRST_SHARED_BYTE + self.number) << 16;
        if self.is_first() { 2..end } else { end - (1 << 16)..end.min(0xff_ffff) }
    }
}
