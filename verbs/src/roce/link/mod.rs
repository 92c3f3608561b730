//! An engine with what carries its packets, which is a `nic` or a `socket`.

mod nic;
mod socket;

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use byway_driver::host::Neighbours;
use byway_driver::udp::Udp;
use byway_driver::{Armed, Mac, Options, Port, QUEUE_PAIRS, ROCE_PORT};

use self::nic::Nic;
use super::engine::{self, Engine, Host, Place, Stack, Time};
use super::name::{IpSettings, LinkName};
use super::wire::{self, TAG_LEN};
use crate::provider::Route;
use crate::{
    Atomics, DeviceInfo, Error, GidEntry, GidKind, Lid, Limits, Mtu, PartitionKey, PortInfo,
    PortSettings, PortState, QpNumber, Result,
};

/// How long deadlines wait while packets keep coming.
const BACKLOG_GRACE: Duration = Duration::from_millis(1);
/// A card that has just been reset takes a few seconds to find its link.
const LINK_PATIENCE: Duration = Duration::from_secs(8);

pub const LIMITS: Limits = Limits {
    inline: 512,
    send_entries: engine::MAX_ENTRIES,
    read_entries: engine::MAX_ENTRIES,
    shared_entries: engine::MAX_ENTRIES,
    queue_depth: 1 << 14,
    shared_depth: 1 << 16,
    completion_depth: 1 << 20,
    queue_pairs: engine::MAX_QUEUE_PAIRS,
    region_size: u64::MAX,
    initiator_reads: engine::MAX_FETCHES,
    responder_reads: engine::MAX_FETCHES,
    atomics: Atomics::Global,
    on_demand_paging: false,
};

enum Carrier {
    Nic(Nic),
    Socket(Box<Udp>),
}

/// What a carrier has just given the engine.
#[derive(Clone, Copy)]
enum Arrivals {
    None,
    /// All that was waiting, at this time.
    All(Time),
    /// Perhaps only a part of that.
    Some(Time),
}

pub struct Link {
    pub name: String,
    pub engine: Engine,
    carrier: Carrier,
    mtu: Mtu,
    /// When a turn first found the engine's deadline passed, which is late if its thread was away.
    overdue_since: Option<Time>,
    /// The interface, if the kernel has it.
    interface: Option<String>,
}

impl Link {
    pub fn open(name: &LinkName) -> Result<Self> {
        let open = |port: &str, mtu| {
            let mut options = Options::default();
            options.mtu = mtu;
            byway_driver::open(port, &options)
        };
        let link = match name {
            LinkName::Vfio(address, ip) => {
                let mut port = open(&address.to_string(), ip.mtu)?;
                let deadline = Instant::now() + LINK_PATIENCE;
                while !port.is_link_up()? && Instant::now() < deadline {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Self::on(port, *ip)?
            }
            LinkName::Vhost(port, ip) => Self::on(open(port, ip.mtu)?, *ip)?,
            LinkName::Xdp(interface, address) => {
                let neighbours = Neighbours::open(interface, *address)?;
                let (network, vlan) = (neighbours.network(), neighbours.vlan());
                let port = open(&format!("xdp/{interface}@{}", network.addr()), None)?;
                let place = Place { mac: port.mac(), vlan, network, udp_port: ROCE_PORT };
                let link =
                    Self::on_nic(Nic::new(port, Some(neighbours)), place, None, Stack::Kernel)?;
                Self { interface: Some(interface.clone()), ..link }
            }
            LinkName::Udp(interface, address) => {
                let udp = Udp::open(interface, *address)?;
                let (network, udp_port) = (udp.network(), udp.local().port());
                let host = Host::new(
                    Place { mac: Mac([0; 6]), vlan: None, network, udp_port },
                    Stack::Socket,
                );
                Self {
                    name: name.to_string(),
                    mtu: path_mtu(&name.to_string(), udp.mtu()?, host.place())?,
                    engine: Engine::new(host, QUEUE_PAIRS, fastrand::u64(..)),
                    carrier: Carrier::Socket(udp.into()),
                    overdue_since: None,
                    interface: Some(interface.clone()),
                }
            }
        };
        Ok(Self { name: name.to_string(), ..link })
    }

    pub fn on(
        port: Box<dyn Port>,
        IpSettings { network, gateway, vlan, mtu }: IpSettings,
    ) -> Result<Self> {
        let place = Place { mac: port.mac(), vlan, network, udp_port: ROCE_PORT };
        Self::on_nic(Nic::new(port, None), place, mtu, Stack::Own { gateway })
    }

    fn on_nic(nic: Nic, place: Place, mtu: Option<usize>, stack: Stack) -> Result<Self> {
        Ok(Self {
            name: nic.port.name().into(),
            engine: Engine::new(Host::new(place, stack), nic.port.queue_pairs(), fastrand::u64(..)),
            mtu: path_mtu(nic.port.name(), nic.port.mtu().min(mtu.unwrap_or(usize::MAX)), &place)?,
            carrier: Carrier::Nic(nic),
            overdue_since: None,
            interface: None,
        })
    }

    pub fn describe(&mut self) -> byway_driver::Result<DeviceInfo> {
        let Place { network, udp_port, .. } = *self.engine.host.place();
        let (gid, is_socket) = (network.addr().into(), self.engine.host.is_socket());
        let is_up = match &mut self.carrier {
            Carrier::Nic(nic) => nic.port.is_link_up()?,
            Carrier::Socket(udp) => udp.is_link_up()?,
        };
        let port = PortInfo {
            speed: None,
            traffic_class: None,
            number: 1,
            state: if is_up { PortState::Active } else { PortState::Down },
            link: crate::Link::Ethernet,
            lid: Lid(0),
            grh_required: true,
            mtu: self.mtu,
            max_message: 1 << 30,
            gids: vec![GidEntry {
                index: 0,
                gid,
                kind: GidKind::RoceV2,
                interface: self.interface.clone(),
            }],
            partitions: vec![PartitionKey(0xffff)],
            engine: Some(crate::EnginePort { udp_port, prefix: network.prefix_len(), is_socket }),
        };
        Ok(DeviceInfo {
            pci_path: Vec::new(),
            pci_devices: None,
            is_card: false,
            takes_dma_buf: false,
            pins_pages: false,
            is_fork_safe: true,
            name: self.name.clone(),
            numa_node: None,
            limits: Limits { queue_pairs: self.engine.max_queue_pairs(), ..LIMITS },
            ports: vec![port],
        })
    }

    /// What arrived and found no room.
    pub fn dropped(&mut self) -> u64 {
        match &mut self.carrier {
            Carrier::Nic(nic) => nic.port.counters().dropped,
            Carrier::Socket(udp) => udp.dropped(),
        }
    }

    /// Connects a queue pair, with a source port of its own. Switches spread flows by that.
    pub fn connect(&mut self, qp: QpNumber, port: &PortSettings, route: &Route) -> io::Result<()> {
        let source = match &mut self.carrier {
            Carrier::Nic(_) => 0xc000 | qp.0 as u16,
            Carrier::Socket(udp) => udp.lend_source(),
        };
        self.engine.connect(qp, source, port, route).inspect_err(|_| self.return_source(source))
    }

    pub fn destroy_qp(&mut self, qp: QpNumber) {
        self.engine.destroy_qp(qp).into_iter().for_each(|source| self.return_source(source));
    }

    fn return_source(&mut self, source: u16) {
        if let Carrier::Socket(udp) = &mut self.carrier {
            udp.return_source(source);
        }
    }

    /// Gives the engine what has arrived and the time, and sends what it then has to send.
    #[inline]
    pub fn turn(&mut self, clock: impl Fn() -> Time) -> byway_driver::Result<()> {
        let (arrivals, is_blocked) = match &mut self.carrier {
            Carrier::Nic(nic) => (nic.receive(&mut self.engine, &clock)?, nic.is_blocked()),
            Carrier::Socket(udp) => {
                (socket::receive(udp, &mut self.engine, &clock)?, udp.is_blocked())
            }
        };
        let has_work =
            is_blocked || self.engine.has_output() || self.engine.deadline() != Time::NEVER;
        let (now, grace) = match arrivals {
            Arrivals::None if !has_work => return Ok(()),
            Arrivals::None => (clock(), Duration::ZERO),
            Arrivals::All(now) => (now, Duration::ZERO),
            // The answer that a timer waits for may be among the rest.
            Arrivals::Some(now) => (now, BACKLOG_GRACE),
        };
        if now < self.engine.deadline() {
            self.overdue_since = None;
        } else if now >= *self.overdue_since.get_or_insert(now) + grace {
            self.overdue_since = None;
            self.engine.expire(now);
        }
        self.flush(now)
    }

    /// Sends what the engine has to send, or as much as the carrier takes.
    #[inline]
    pub fn flush(&mut self, now: Time) -> byway_driver::Result<()> {
        match &mut self.carrier {
            Carrier::Nic(nic) => nic.flush(&mut self.engine, now),
            Carrier::Socket(udp) => socket::flush(udp, &mut self.engine, now),
        }
    }

    /// Prepares to sleep on the [`signal`](Self::signal), unless a turn has something to do already.
    pub fn arm(&mut self) -> byway_driver::Result<Armed> {
        let (armed, is_blocked) = match &mut self.carrier {
            Carrier::Nic(nic) => (nic.port.arm()?, nic.is_blocked()),
            Carrier::Socket(udp) => (udp.arm()?, udp.is_blocked()),
        };
        Ok(if self.engine.has_output() && !is_blocked { Armed::Busy } else { armed })
    }

    pub fn signal(&self) -> BorrowedFd<'_> {
        match &self.carrier {
            Carrier::Nic(nic) => nic.port.signal(),
            Carrier::Socket(udp) => udp.signal(),
        }
    }
}

/// The largest whose packets fit a link's MTU.
fn path_mtu(device: &str, link_mtu: usize, place: &Place) -> Result<Mtu> {
    let overhead = wire::overhead(place.network.addr()) + place.vlan.map_or(0, |_| TAG_LEN);
    let fits = |mtu: &Mtu| mtu.bytes() as usize + overhead <= link_mtu;
    Mtu::ALL.into_iter().rfind(fits).ok_or_else(|| Error::Unusable {
        device: device.into(),
        reason: format!("its MTU of {link_mtu} bytes is too small for RoCE"),
        remedy: "raise it to at least 320, and by 20 more for IPv6 and 4 for a VLAN",
    })
}
