//! What a device says about itself: its limits and its ports, as plain data.

use std::fmt;

use crate::GidEntry;

/// The most that a device allows. The largest message is a property of the port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of inline data in a request. Verbs has no query for this, so it is found by trial,
    /// and on a card it is 0 unless a real send proves it.
    pub inline: u32,
    /// Scatter entries in a send, a write, or a receive on a queue pair's own queue.
    pub send_entries: u32,
    /// Scatter entries in a read.
    pub read_entries: u32,
    /// Scatter entries in a receive on a shared receive queue.
    pub shared_entries: u32,
    /// Requests in a queue pair's send or receive queue.
    pub queue_depth: u32,
    /// Requests in a shared receive queue; 0 if the device has none, or none that is safe to use.
    pub shared_depth: u32,
    /// Completions in a completion queue.
    pub completion_depth: u32,
    /// Queue pairs on the device.
    pub queue_pairs: u32,
    /// Bytes in a memory region.
    pub region_size: u64,
    /// Reads and atomics that a queue pair may have in flight.
    pub initiator_reads: u8,
    /// Reads and atomics that a queue pair can serve at once.
    pub responder_reads: u8,
    /// What its atomics are atomic against.
    pub atomics: Atomics,
    /// Whether sends, writes and reads can use memory that is paged in on demand, and not pinned.
    pub on_demand_paging: bool,
}

/// The reach of a device's atomic operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Atomics {
    /// It has none.
    None,
    /// Atomic against others through the same device, but not against the CPU.
    Device,
    /// Atomic against the CPU and other devices too.
    Global,
}

impl fmt::Display for Atomics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Device => "device",
            Self::Global => "global",
        })
    }
}

/// One port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub state: PortState,
    /// What it is plugged into.
    pub link: Link,
    /// Its InfiniBand address; meaningless on Ethernet.
    pub lid: Lid,
    /// Whether every packet must carry a global route header, as on InfiniBand virtual functions.
    pub grh_required: bool,
    /// The largest packet payload that its link carries now.
    pub mtu: Mtu,
    /// The bits of data that its link carries in a second, if the port says. A device that is
    /// software has no speed.
    pub speed: Option<u64>,
    /// The traffic class that the host's administrator has set for RoCE on it, if any.
    pub traffic_class: Option<u8>,
    /// Bytes in the largest message.
    pub max_message: u32,
    /// The entries of its GID table that are in use. Their indices may have gaps.
    pub gids: Vec<GidEntry>,
    /// Its partition table, by index.
    pub partitions: Vec<PartitionKey>,
    /// What is particular to it, if it is Byway's own RoCE engine.
    pub engine: Option<EnginePort>,
}

/// A port of Byway's own RoCE engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EnginePort {
    /// Where it listens. Other devices can send only to 4791, but an engine can send to any.
    pub udp_port: u16,
    /// The leading bits of its IP address that name its subnet.
    pub prefix: u8,
    /// Whether it runs on a UDP socket, and not on a NIC.
    pub is_socket: bool,
}

/// Whether a port can carry traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortState {
    /// It has no link.
    Down,
    /// It has a link, which no subnet manager has finished configuring.
    Initialising,
    /// It can.
    Active,
}

impl PortState {
    pub(crate) fn remedy(self) -> &'static str {
        match self {
            Self::Initialising => "start a subnet manager, such as opensm, on the fabric",
            _ => "check the cable, and on Ethernet run `ip link set INTERFACE up`",
        }
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Initialising => "initialising",
            Self::Active => "active",
        })
    }
}

/// A port's link layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// Peers are addressed by LID.
    InfiniBand,
    /// RoCE: peers are addressed by GID.
    Ethernet,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
        })
    }
}

/// A port's address within an InfiniBand subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lid(pub u16);

impl Lid {
    pub(crate) fn is_unicast(self) -> bool {
        (1..0xc000).contains(&self.0)
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A partition's 15-bit number, with the top bit set for a full member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionKey(pub u16);

impl PartitionKey {
    const FULL_MEMBER: u16 = 0x8000;

    /// The partition, where 0 marks an unused table entry.
    pub(crate) fn partition(self) -> u16 {
        self.0 & !Self::FULL_MEMBER
    }

    pub(crate) fn is_full_member(self) -> bool {
        self.0 & Self::FULL_MEMBER != 0
    }

    /// Two limited members of a partition cannot talk to each other.
    pub(crate) fn admits(self, other: Self) -> bool {
        self.partition() == other.partition() && (self.is_full_member() || other.is_full_member())
    }
}

impl fmt::Display for PartitionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06x}", self.0)
    }
}

/// The payload of one packet: a power of two from 256 to 4096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u16);

impl Mtu {
    /// Every MTU, from the smallest.
    pub const ALL: [Self; 5] = [Self(256), Self(512), Self(1024), Self(2048), Self(4096)];

    /// The MTU of this many bytes, if there is one.
    pub fn new(bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes)
    }

    /// Its size.
    pub fn bytes(self) -> u32 {
        self.0.into()
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
