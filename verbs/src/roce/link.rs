//! An open port with the engine that runs on it: frames are moved between the two here.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use byway_driver::host::Neighbours;
use byway_driver::udp::Udp;
use byway_driver::{Frame, Options, PoolMut, Port, ROCE_PORT};
use ipnet::Ipv4Net;

use super::engine::{self, Engine, Host, Outlet, Stack, Time};
use super::name::{IpSettings, LinkName};
use super::wire::OVERHEAD;
use crate::{
    Atomics, DeviceInfo, Error, GidEntry, GidKind, Lid, Limits, Mtu, PartitionKey, PortInfo,
    PortState, Result,
};

/// The most frames in one call to the port.
const BURST: usize = 32;
/// The most bursts that one call sends, so that a long response does not keep out what arrives.
const BURSTS: usize = 4;
/// How long deadlines wait while frames keep coming.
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

pub struct Link {
    pub name: String,
    pub engine: Engine,
    pub port: Box<dyn Port>,
    mac: [u8; 6],
    mtu: Mtu,
    /// The kernel's table, if the kernel does ARP for the port.
    neighbours: Option<Neighbours>,
    /// The interface, if the kernel has it.
    interface: Option<String>,
    arrived: Vec<Frame>,
    /// Frames that the port has yet to take.
    leaving: Vec<Frame>,
}

impl Link {
    pub fn open(name: &LinkName) -> Result<Self> {
        let options = Options::default();
        let link = match name {
            LinkName::Vfio(address, ip) => {
                let mut port = byway_driver::open(&address.to_string(), &options)?;
                let deadline = Instant::now() + LINK_PATIENCE;
                while !port.is_link_up()? && Instant::now() < deadline {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Self::on(port, *ip)?
            }
            LinkName::Vhost(port, ip, mtu) => {
                let mut options = options;
                options.mtu = *mtu;
                Self::on(byway_driver::open(port, &options)?, *ip)?
            }
            LinkName::Xdp(interface) => {
                let port = byway_driver::open(&name.to_string(), &options)?;
                let neighbours = Neighbours::open(interface, None)?;
                let ipnet::IpNet::V4(network) = neighbours.network() else {
                    let (device, reason) = (name.to_string(), "it has no IPv4 address".into());
                    return Err(Error::Unusable { device, reason, remedy: "give it one" });
                };
                let link = Self::new(port, network, ROCE_PORT, Stack::Kernel)?;
                Self { neighbours: Some(neighbours), interface: Some(interface.clone()), ..link }
            }
            LinkName::Udp(interface) => {
                let port = Udp::open(interface, &options)?;
                let (network, udp_port) = (port.network(), port.udp_port());
                let link = Self::new(Box::new(port), network, udp_port, Stack::Socket)?;
                Self { interface: Some(interface.clone()), ..link }
            }
        };
        Ok(Self { name: name.to_string(), ..link })
    }

    pub fn on(port: Box<dyn Port>, IpSettings { network, gateway }: IpSettings) -> Result<Self> {
        Self::new(port, network, ROCE_PORT, Stack::Own { gateway })
    }

    fn new(port: Box<dyn Port>, network: Ipv4Net, udp_port: u16, stack: Stack) -> Result<Self> {
        let name = port.name().to_owned();
        let fits = |mtu: &Mtu| mtu.bytes() as usize + OVERHEAD <= port.mtu();
        let mtu = Mtu::ALL.into_iter().rfind(fits).ok_or_else(|| Error::Unusable {
            device: name.clone(),
            reason: format!("its MTU of {} bytes is too small for RoCE", port.mtu()),
            remedy: "raise it to at least 320",
        })?;
        Ok(Self {
            name,
            engine: Engine::new(Host::new(port.mac(), network, udp_port, stack), fastrand::u64(..)),
            mac: port.mac().0,
            mtu,
            port,
            neighbours: None,
            interface: None,
            arrived: Vec::with_capacity(BURST),
            leaving: Vec::with_capacity(BURST),
        })
    }

    pub fn describe(&mut self) -> byway_driver::Result<DeviceInfo> {
        let (network, udp_port) = (self.engine.host.network(), self.engine.host.socket().port());
        let gid = IpAddr::V4(network.addr()).into();
        let port = PortInfo {
            speed: None,
            traffic_class: None,
            number: 1,
            state: if self.port.is_link_up()? { PortState::Active } else { PortState::Down },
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
            engine: Some(crate::EnginePort { udp_port, prefix: network.prefix_len() }),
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
            limits: LIMITS,
            ports: vec![port],
        })
    }

    /// Gives the engine what has arrived and the time, and sends what it then has to send.
    #[inline]
    pub fn turn(&mut self, clock: impl Fn() -> Time) -> byway_driver::Result<()> {
        let count = self.port.receive(&mut self.arrived, BURST)?;
        if count == 0 && !self.has_output() && self.engine.deadline() == Time::NEVER {
            return Ok(());
        }
        let now = clock();
        self.deliver(now);
        // The answer that a timer waits for may be in the next burst.
        let grace = if count == BURST { BACKLOG_GRACE } else { Duration::ZERO };
        if now >= self.engine.deadline() + grace {
            self.engine.expire(now);
        }
        self.flush(now)
    }

    fn deliver(&mut self, now: Time) {
        let mut pool = self.port.pool();
        for frame in self.arrived.drain(..) {
            self.engine.receive(now, pool.bytes(&frame));
            pool.give(frame);
        }
    }

    fn has_output(&self) -> bool {
        self.engine.has_output() || !self.leaving.is_empty()
    }

    /// Whether a turn would do something although no frame arrives and the port frees no room.
    pub fn is_busy(&self) -> bool {
        self.engine.has_output() && self.leaving.is_empty()
    }

    /// Sends what the engine has to send, or as much as the port takes.
    #[inline]
    pub fn flush(&mut self, now: Time) -> byway_driver::Result<()> {
        for _ in 0..BURSTS {
            if !self.has_output() {
                break;
            }
            let mut burst = Burst { pool: self.port.pool(), frames: &mut self.leaving };
            self.engine.transmit(now, &mut burst);
            let pool = self.port.pool();
            // A switch does not send a frame back where it came from.
            let is_ours = |frame: &Frame| pool.bytes(frame).starts_with(&self.mac);
            if self.leaving.iter().any(is_ours) {
                self.arrived.extend(self.leaving.extract_if(.., |frame| is_ours(frame)));
                self.deliver(now);
            }
            if !self.engine.host.questions.is_empty() {
                self.ask_kernel();
            }
            if !self.leaving.is_empty() && self.port.transmit(&mut self.leaving)? == 0 {
                break;
            }
        }
        Ok(())
    }

    #[cold]
    fn ask_kernel(&mut self) {
        while let Some(peer) = self.engine.host.questions.pop() {
            match self.neighbours.as_mut().map(|neighbours| neighbours.find(peer.into())) {
                Some(Ok(Some(mac))) => self.engine.learn(peer, mac),
                // It is asked again, and other peers are none the worse.
                Some(Err(error)) => tracing::warn!(%peer, %error, "cannot find a next hop"),
                _ => {}
            }
        }
    }
}

/// The frames for one doorbell.
struct Burst<'a> {
    pool: PoolMut<'a>,
    frames: &'a mut Vec<Frame>,
}

impl Outlet for Burst<'_> {
    fn room(&self) -> usize {
        (BURST - self.frames.len()).min(self.pool.available())
    }

    #[inline]
    fn frame(&mut self, len: usize) -> &mut [u8] {
        let frame = self.pool.take(len).expect("there is room, and no frame exceeds the MTU");
        self.pool.bytes_mut(self.frames.push_mut(frame))
    }
}
