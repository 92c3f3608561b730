//! How a port is to be used: the [`PortOptions`] that a user gives, and the [`PortSettings`] in force.

use std::time::Duration;

use crate::{EnginePort, GidEntry, Lid, Link, Mtu, PartitionKey, Subnets};

/// Overrides for what is otherwise chosen unaided.
///
/// The fields are wide, so that any number that a user types is answered with the valid choices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortOptions {
    /// The port's number. By default, the first that is active.
    pub port: Option<u32>,
    /// An index in the GID table. By default RoCEv2 is preferred to RoCEv1, and then IPv4 to global
    /// IPv6 to link-local addresses.
    pub gid_index: Option<u32>,
    /// The subnets in which a RoCE port's GID must lie. By default, any. InfiniBand ignores them.
    pub subnets: Option<Subnets>,
    /// A partition, by its key and not its index; the membership bit is ignored. By default, the
    /// first of which the port is a full member.
    pub partition_key: Option<u32>,
    /// The service level, 0 to 15. By default 0.
    pub service_level: Option<u32>,
    /// The traffic class, 0 to 255; on RoCEv2 it is four times the DSCP. By default the one that
    /// the host has set for the port, or else 0.
    pub traffic_class: Option<u32>,
    /// The MTU in bytes. By default the port's.
    pub mtu: Option<u32>,
    /// An unacknowledged packet is sent again after 4.096 µs × 2ⁿ, for n from 1 to 31.
    /// By default 16, or up to 20 for a [patient](crate::QueuePair::set_patience) queue pair.
    pub retry_exponent: Option<u32>,
    /// The bytes that the process's cached registrations may pin; 0 keeps none. By default half of the
    /// locked-memory limit, and at most an eighth of the host's memory.
    pub cache: Option<usize>,
}

/// The port that a device uses, and the values in force on it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortSettings {
    /// The port's number.
    pub number: u8,
    /// Its link layer.
    pub link: Link,
    /// Its LID, on InfiniBand.
    pub lid: Lid,
    /// The source address.
    pub gid: GidEntry,
    /// Whether packets need a global route header: always on RoCE, and on InfiniBand if the port
    /// requires one or an option that only it carries was set.
    pub global: bool,
    /// The partition.
    pub partition_key: PartitionKey,
    /// Where the partition is in the port's table.
    pub partition_index: u16,
    /// The service level.
    pub service_level: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The largest MTU that this end offers. A connection takes the smaller of its two ends'.
    pub mtu: Mtu,
    /// The exponent of [`retry_interval`](Self::retry_interval).
    pub retry_exponent: u8,
    /// The most that a patient queue pair may raise that to.
    pub max_retry_exponent: u8,
    /// The bits of data that its link carries in a second, if the port says.
    pub speed: Option<u64>,
    /// Bytes in the largest message.
    pub max_message: u32,
    /// What is particular to the port, if it is Byway's own RoCE engine.
    pub engine: Option<EnginePort>,
    /// The size of the registration cache, if [`PortOptions::cache`] set one.
    pub cache: Option<usize>,
}

impl PortSettings {
    /// How often a packet is sent again before its queue pair fails. The field holds up to 7, but
    /// soft-RoCE takes 7 to mean for ever.
    pub const RETRIES: u8 = 6;

    /// How long a packet waits for its acknowledgement before it is sent again.
    pub fn retry_interval(&self) -> Duration {
        Duration::from_nanos(4096 << self.retry_exponent.min(31))
    }

    /// The longest outage that a queue pair can outlast. Byway's own engine promises none, as it
    /// answers nothing while its process is stopped.
    pub fn endurance(&self) -> Duration {
        self.engine.map_or(self.with_patience(Duration::MAX).last_try(), |_| Duration::ZERO)
    }

    /// How long after a packet's first try its last is made.
    fn last_try(&self) -> Duration {
        self.retry_interval() * Self::RETRIES.into()
    }

    /// These settings, with retries that go on for `patience` if they may.
    pub(crate) fn with_patience(&self, patience: Duration) -> Self {
        let mut port = self.clone();
        while port.last_try() < patience && port.retry_exponent < port.max_retry_exponent {
            port.retry_exponent += 1;
        }
        port
    }
}
