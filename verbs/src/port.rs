//! Choosing a port and how to use it: [`PortOptions`] go in, [`PortSettings`] come out.
//!
//! This is a pure function of a [`DeviceInfo`], so what is reported is what a queue pair gets.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::error::list;
use crate::{
    DeviceInfo, EnginePort, Error, GidEntry, Lid, Link, Mtu, PartitionKey, PortInfo, PortState,
    Result, gid,
};

/// 268 ms a try, so a silent peer is given up after about 2 s. Less mistakes a congested fabric for
/// a dead one; more makes every lost last packet a long stall.
const DEFAULT_RETRY_EXPONENT: u8 = 16;
/// 4.3 s a try, the longest stall for a lost packet that patience is worth.
const MAX_PATIENT_EXPONENT: u8 = 20;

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
    /// A partition, by its key and not its index; the membership bit is ignored. By default, the
    /// first of which the port is a full member.
    pub partition_key: Option<u32>,
    /// The service level, 0 to 15. By default 0.
    pub service_level: Option<u32>,
    /// The traffic class, 0 to 255; on RoCEv2 it is four times the DSCP. By default 0.
    pub traffic_class: Option<u32>,
    /// The MTU in bytes. By default the port's.
    pub mtu: Option<u32>,
    /// An unacknowledged packet is sent again after 4.096 µs × 2ⁿ, for n from 1 to 31.
    /// By default 16, or up to 20 for a [patient](crate::QueuePair::set_patience) queue pair.
    pub retry_exponent: Option<u32>,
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
    /// Bytes in the largest message.
    pub max_message: u32,
    /// What is particular to the port, if it is Byway's own RoCE engine.
    pub engine: Option<EnginePort>,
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

impl DeviceInfo {
    /// The values that [`Device::open`](crate::Device::open) puts in force, given these options.
    ///
    /// # Errors
    ///
    /// If the port is down or has no address, or an option does not suit it.
    pub fn settings(&self, options: &PortOptions) -> Result<PortSettings> {
        let port = self.choose_port(options.port)?;
        let (partition_index, partition_key) =
            self.choose_partition(port, options.partition_key)?;
        let service_level = self.in_range("service level", options.service_level, 0..=15)?;
        let traffic_class = self.in_range("traffic class", options.traffic_class, 0..=255)?;
        // The field's 0 means no timeout, under which a dead peer would never be noticed.
        let retry_exponent = self.in_range("retry exponent", options.retry_exponent, 1..=31)?;
        Ok(PortSettings {
            number: port.number,
            link: port.link,
            lid: port.lid,
            gid: self.choose_gid(port, options.gid_index)?.clone(),
            global: port.link == Link::Ethernet
                || port.grh_required
                || options.gid_index.is_some()
                || traffic_class.is_some(),
            partition_key,
            partition_index,
            service_level: service_level.unwrap_or(0),
            traffic_class: traffic_class.unwrap_or(0),
            mtu: self.choose_mtu(port, options.mtu)?,
            retry_exponent: retry_exponent.unwrap_or(DEFAULT_RETRY_EXPONENT),
            max_retry_exponent: retry_exponent.unwrap_or(MAX_PATIENT_EXPONENT),
            max_message: port.max_message,
            engine: port.engine,
        })
    }

    fn choose_port(&self, wanted: Option<u32>) -> Result<&PortInfo> {
        let mut ports = self.ports.iter();
        let port = match wanted {
            Some(number) => ports.find(|port| u32::from(port.number) == number).ok_or_else(|| {
                self.bad_option("port", number, list(self.ports.iter().map(|port| port.number)))
            }),
            // With none active, the one nearest to working has the most useful remedy.
            None => ports
                .min_by_key(|port| (port.state != PortState::Active, port.state == PortState::Down))
                .ok_or_else(|| self.unusable("it has no port".into(), "choose another device")),
        }?;
        match port.state {
            PortState::Active => Ok(port),
            state => Err(Error::PortDown { device: self.name.clone(), port: port.number, state }),
        }
    }

    fn choose_gid<'a>(&self, port: &'a PortInfo, wanted: Option<u32>) -> Result<&'a GidEntry> {
        let usable = || port.gids.iter().filter(|entry| entry.gid.is_unicast());
        match wanted {
            Some(index) => usable()
                .find(|entry| u32::from(entry.index) == index)
                .ok_or_else(|| self.bad_option("GID index", index, list(usable()))),
            None => gid::best(usable()).ok_or_else(|| {
                let reason = format!("port {} has no GID", port.number);
                self.unusable(reason, "give its network interface an IP address")
            }),
        }
    }

    fn choose_partition(
        &self,
        port: &PortInfo,
        wanted: Option<u32>,
    ) -> Result<(u16, PartitionKey)> {
        let table = (0..=u16::MAX).zip(port.partitions.iter().copied());
        let usable = table.filter(|(_, key)| key.partition() != 0);
        let suits = |key: PartitionKey| {
            wanted.is_none_or(|wanted| wanted & !0x8000 == u32::from(key.partition()))
        };
        let candidates = usable.clone().filter(|&(_, key)| suits(key));
        candidates.min_by_key(|(_, key)| !key.is_full_member()).ok_or_else(|| match wanted {
            Some(key) => {
                let valid = list(usable.map(|(_, key)| key));
                self.bad_option("partition key", format!("{key:#06x}"), valid)
            }
            None => {
                let reason = format!("port {} is in no partition", port.number);
                self.unusable(reason, "add it to one in the subnet manager")
            }
        })
    }

    fn choose_mtu(&self, port: &PortInfo, wanted: Option<u32>) -> Result<Mtu> {
        let Some(bytes) = wanted else { return Ok(port.mtu) };
        let fits = |mtu: &Mtu| *mtu <= port.mtu;
        Mtu::new(bytes)
            .filter(fits)
            .ok_or_else(|| self.bad_option("MTU", bytes, list(Mtu::ALL.into_iter().filter(fits))))
    }

    fn in_range(
        &self,
        option: &'static str,
        wanted: Option<u32>,
        valid: RangeInclusive<u8>,
    ) -> Result<Option<u8>> {
        let Some(wanted) = wanted else { return Ok(None) };
        match u8::try_from(wanted) {
            Ok(value) if valid.contains(&value) => Ok(Some(value)),
            _ => Err(self.bad_option(
                option,
                wanted,
                format!("{} to {}", valid.start(), valid.end()),
            )),
        }
    }

    fn bad_option(&self, option: &'static str, value: impl Display, valid: String) -> Error {
        Error::BadOption { device: self.name.clone(), option, value: value.to_string(), valid }
    }

    fn unusable(&self, reason: String, remedy: &'static str) -> Error {
        Error::Unusable { device: self.name.clone(), reason, remedy }
    }
}
