//! What two ends exchange to connect a queue pair, and what they agree on from it.
//!
//! Each end works the agreement out alone from the same two addresses, so one exchange is enough.
//! A peer's address is bytes from outside: every field is checked before a device sees it.

use std::fmt;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use byway_driver::ROCE_PORT;

use crate::{Atomics, Gid, GidKind, Lid, Limits, Mtu, PartitionKey, PortSettings};

/// Queue pair numbers and packet sequence numbers have 24 bits.
const MAX_24_BITS: u32 = (1 << 24) - 1;

/// Identifies a queue pair on its device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct QpNumber(pub u32);

impl fmt::Display for QpNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// A packet sequence number, of 24 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Psn(pub u32);

/// All that a peer needs to connect to a queue pair, in the form that crosses the wire.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct QpAddress {
    gid: [u8; 16],
    number: U32,
    psn: U32,
    max_message: U32,
    mtu: U32,
    lid: U16,
    partition_key: U16,
    gid_kind: u8,
    flags: u8,
    initiator_reads: u8,
    responder_reads: u8,
    /// Where it listens if it is Byway's own engine, and otherwise 0.
    engine_port: U16,
}

/// What both ends of a connection can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Connection {
    /// The smaller of the two ends' MTUs.
    pub mtu: Mtu,
    /// Bytes in the largest message.
    pub max_message: u32,
    /// Reads and atomics that this end has in flight at once. More may be posted; they wait.
    pub initiator_reads: u8,
    /// Reads and atomics that this end serves at once.
    pub responder_reads: u8,
    /// Whether both devices have atomics.
    pub atomics: bool,
}

/// The checked way to a peer's queue pair.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Route {
    /// The peer's queue pair.
    pub number: QpNumber,
    /// The peer's LID, on InfiniBand.
    #[cfg_attr(not(feature = "ibv"), allow(dead_code, reason = "our own RoCE has no LIDs"))]
    pub lid: Lid,
    /// The peer's GID, if packets are to carry a global route header.
    pub gid: Option<Gid>,
    /// The UDP port that the peer listens on, if it is Byway's own engine.
    pub engine_port: Option<u16>,
    /// Whether that engine runs on a UDP socket.
    pub is_socket: bool,
    /// The first packet that this end sends.
    pub send_psn: Psn,
    /// The first packet that this end expects.
    pub receive_psn: Psn,
    /// What was agreed.
    pub connection: Connection,
}

impl QpAddress {
    const GLOBAL: u8 = 1 << 0;
    const ATOMICS: u8 = 1 << 1;
    const SOCKET: u8 = 1 << 2;

    pub(crate) fn new(number: QpNumber, port: &PortSettings, limits: &Limits) -> Self {
        let global = if port.global { Self::GLOBAL } else { 0 };
        let atomics = if limits.atomics == Atomics::None { 0 } else { Self::ATOMICS };
        let socket =
            if port.engine.is_some_and(|engine| engine.is_socket) { Self::SOCKET } else { 0 };
        Self {
            gid: port.gid.gid.0,
            number: number.0.into(),
            // Random, so that a late packet for an earlier holder of the number is out of sequence.
            psn: fastrand::u32(..=MAX_24_BITS).into(),
            max_message: port.max_message.into(),
            mtu: port.mtu.bytes().into(),
            lid: port.lid.0.into(),
            partition_key: port.partition_key.0.into(),
            gid_kind: port.gid.kind as u8,
            flags: global | atomics | socket,
            initiator_reads: limits.initiator_reads,
            responder_reads: limits.responder_reads,
            engine_port: port.engine.map_or(0, |engine| engine.udp_port).into(),
        }
    }

    /// The queue pair's number.
    pub fn number(&self) -> QpNumber {
        QpNumber(self.number.get())
    }

    /// The GID of its port.
    pub fn gid(&self) -> Gid {
        Gid(self.gid)
    }

    /// The way from this address, which is on `port`, to `peer`; or why there is none.
    pub(crate) fn route(&self, port: &PortSettings, peer: &Self) -> Result<Route, String> {
        let (kind, mtu) = peer.check().map_err(|field| format!("its address has a bad {field}"))?;
        if kind != port.gid.kind || peer.gid().ip().is_ipv4() != self.gid().ip().is_ipv4() {
            return Err(format!(
                "it uses {kind} {} and this end {} {}; choose ports and GID indices of one kind",
                peer.gid(),
                port.gid.kind,
                self.gid()
            ));
        }
        let key = PartitionKey(peer.partition_key.get());
        if !port.partition_key.admits(key) {
            return Err(format!(
                "its partition key is {key} and this end's {}; choose a partition that holds both, \
                 with at least one as a full member",
                port.partition_key
            ));
        }
        if let (0, odd) | (odd, 0) = (self.engine_port.get(), peer.engine_port.get())
            && ![0, ROCE_PORT].contains(&odd)
        {
            return Err(format!(
                "one end listens on UDP port {odd}, since {ROCE_PORT} is taken on its host, and the \
                 other is an RDMA device, which can send only to {ROCE_PORT}"
            ));
        }
        Ok(Route {
            number: peer.number(),
            lid: Lid(peer.lid.get()),
            gid: ((self.flags | peer.flags) & Self::GLOBAL != 0).then(|| peer.gid()),
            engine_port: Some(peer.engine_port.get()).filter(|&port| port != 0),
            is_socket: peer.flags & Self::SOCKET != 0,
            send_psn: Psn(self.psn.get()),
            receive_psn: Psn(peer.psn.get()),
            connection: Connection {
                mtu: mtu.min(port.mtu),
                max_message: self.max_message.get().min(peer.max_message.get()),
                initiator_reads: self.initiator_reads.min(peer.responder_reads),
                responder_reads: self.responder_reads.min(peer.initiator_reads),
                atomics: self.flags & peer.flags & Self::ATOMICS != 0,
            },
        })
    }

    /// Decodes the coded fields, or names the first field that no queue pair could have.
    fn check(&self) -> Result<(GidKind, Mtu), &'static str> {
        let require = |valid: bool, field| if valid { Ok(()) } else { Err(field) };
        let kind = GidKind::from_code(self.gid_kind).ok_or("GID type")?;
        // Queue pairs 0 and 1 carry management traffic, and the last number means multicast.
        require((2..MAX_24_BITS).contains(&self.number.get()), "queue pair number")?;
        require(self.psn.get() <= MAX_24_BITS, "sequence number")?;
        require(self.gid().is_unicast(), "GID")?;
        require(kind != GidKind::InfiniBand || Lid(self.lid.get()).is_unicast(), "LID")?;
        require(self.max_message.get() > 0, "largest message")?;
        require(self.flags & !(Self::GLOBAL | Self::ATOMICS | Self::SOCKET) == 0, "flag")?;
        Ok((kind, Mtu::new(self.mtu.get()).ok_or("MTU")?))
    }
}
