//! An engine with one registered region and one completion queue, driven by hand.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::ptr::NonNull;

use byway_driver::{Mac, QUEUE_PAIRS, ROCE_PORT};
use ipnet::IpNet;

use crate::provider::{Psn, Route};
use crate::roce::engine::*;
use crate::roce::link::LIMITS;
use crate::roce::wire::{Envelope, Flow, Header, Packet, Tag, encode};
use crate::*;

pub const DOMAIN: DomainId = DomainId(0);
pub const CAPACITY: SendCapacity = SendCapacity { depth: 32, entries: 3, inline: 300 };
const RECEIVES: ReceiveCapacity = ReceiveCapacity { depth: 64, entries: 2 };

/// Frames, up to a limit.
struct Frames(Vec<Vec<u8>>, usize);

impl Outlet for Frames {
    fn room(&self) -> usize {
        self.1 - self.0.len()
    }

    fn packet(&mut self, path: &Path, len: usize) -> &mut [u8] {
        assert!(self.room() > 0);
        add_frame(&mut self.0, &path.envelope, len)
    }
}

fn add_frame<'a>(frames: &'a mut Vec<Vec<u8>>, envelope: &Envelope, len: usize) -> &'a mut [u8] {
    // Not zeros, since a NIC's buffers are not.
    envelope.wrap(frames.push_mut(vec![0xa5; envelope.len() + len]))
}

pub fn frame(envelope: &Envelope, header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut frames = Vec::new();

    encode(envelope.flow(), header, payload.len(), [payload.into()], |len| {
        add_frame(&mut frames, envelope, len)
    });
    frames.remove(0)
}

pub fn envelope(from: Place, to: Place) -> Envelope {
    let socket = |place: Place| (place.network.addr(), place.udp_port).into();
    let flow = Flow::new(socket(from), socket(to), 0).expect("they have one IP version");
    Envelope::new([from.mac, to.mac], from.vlan.map(|vlan| Tag { vlan, priority: 0 }), flow)
}

/// Looks at a frame's packet, if it has one.
pub fn inspect<T>(frame: &[u8], look: impl FnOnce(Packet<'_>) -> T) -> Option<T> {
    let (_, flow, datagram) = Flow::open(frame).ok()?;
    Packet::parse(&flow, datagram).map(look)
}

pub fn is_roce(frame: &[u8]) -> bool {
    inspect(frame, |_| ()).is_some()
}

pub struct Node {
    pub engine: Engine,
    pub place: Place,
    pub cq: CqId,
    pub keys: (LocalKey, RemoteKey),
    /// A raw box, because the engine writes it too.
    memory: NonNull<[u8]>,
}

/// The `n`th host of 192.0.2.0/24.
pub fn place(n: u8) -> Place {
    let network = IpNet::new_assert(Ipv4Addr::new(192, 0, 2, n).into(), 24);
    Place { mac: Mac([2, 0, 0, 0, 0, n]), vlan: None, network, udp_port: ROCE_PORT }
}

/// The `n`th host of 2001:db8::/64.
pub fn place_on_ipv6(n: u8) -> Place {
    let ip = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, n.into());
    Place { network: IpNet::new_assert(ip.into(), 64), ..place(n) }
}

pub fn ip(n: u8) -> IpAddr {
    place(n).network.addr()
}

pub const OWN: Stack = Stack::Own { gateway: None };

impl Node {
    pub fn new(n: u8, memory: usize) -> Self {
        Self::on(OWN, place(n), memory)
    }

    pub fn on(stack: Stack, place: Place, memory: usize) -> Self {
        let mut engine = Engine::new(Host::new(place, stack), QUEUE_PAIRS, place.mac.0[5].into());
        let memory = NonNull::from(Box::leak(vec![0; memory].into_boxed_slice()));
        // SAFETY: the memory is freed with the engine, and no loan of it outlasts a call to that.
        let keys = unsafe { engine.shared.keys.insert(DOMAIN, memory, Access::all()) }.unwrap();
        let cq = engine.shared.completions.create(256);
        Self { engine, place, cq, keys, memory }
    }

    /// Registers some of its memory again.
    pub fn register(&mut self, range: Range<usize>, domain: DomainId, access: Access) -> RemoteKey {
        self.register_keys(range, domain, access).1
    }

    pub fn register_keys(
        &mut self,
        range: Range<usize>,
        domain: DomainId,
        access: Access,
    ) -> (LocalKey, RemoteKey) {
        assert!(range.end <= self.memory.len());
        // SAFETY: the range is within the memory, and the rest is as in `on`.
        unsafe {
            let part =
                NonNull::slice_from_raw_parts(self.memory.cast().add(range.start), range.len());
            self.engine.shared.keys.insert(domain, part, access).unwrap()
        }
    }

    pub fn memory(&mut self) -> &mut [u8] {
        // SAFETY: the engine cannot run while the node is borrowed.
        unsafe { self.memory.as_mut() }
    }

    pub fn at(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { address: (self.memory.addr().get() + offset) as u64, key: self.keys.1 }
    }

    pub fn sge(&self, offset: usize, len: usize) -> Sge {
        Sge { address: self.at(offset).address, len: len as u32, key: self.keys.0 }
    }

    pub fn create_qp(&mut self) -> QpNumber {
        self.engine.create_qp(DOMAIN, CAPACITY, [self.cq; 2], ReceiveQueue::Own(RECEIVES)).unwrap()
    }

    pub fn connect(&mut self, qp: QpNumber, route: &Route) -> std::io::Result<()> {
        let gid = self.place.network.addr().into();
        let port = PortSettings {
            number: 1,
            link: Link::Ethernet,
            lid: Lid(0),
            gid: GidEntry { index: 0, gid, kind: GidKind::RoceV2, interface: None },
            global: true,
            partition_key: PartitionKey(0xffff),
            partition_index: 0,
            service_level: 0,
            traffic_class: 0,
            mtu: route.connection.mtu,
            retry_exponent: 16,
            max_retry_exponent: 16,
            speed: None,
            max_message: route.connection.max_message,
            engine: None,
            cache: None,
        };
        self.engine.connect(qp, 0xc000, &port, route)
    }

    pub fn post(
        &mut self,
        now: Time,
        qp: QpNumber,
        id: u64,
        flags: SendFlags,
        what: Operation,
    ) -> Result<(), Refusal> {
        send::post(id, flags, what, &CAPACITY, |requests| self.engine.post_send(now, qp, requests))
    }

    pub fn post_receive<const N: usize>(&mut self, qp: QpNumber, id: u64, list: [Sge; N]) {
        receive::post([(id, list)], RECEIVES, |chain| self.engine.post_receive(qp, chain)).unwrap();
    }

    pub fn completion(&mut self) -> Option<Completion> {
        let mut batch = [Completion::default()];
        (self.engine.shared.completions.poll(self.cq, &mut batch).unwrap() == 1).then_some(batch[0])
    }

    /// Acts on its deadline if that has passed, and takes up to `room` frames from it.
    pub fn transmit(&mut self, now: Time, room: usize) -> Vec<Vec<u8>> {
        if now >= self.engine.deadline() {
            self.engine.expire(now);
        }
        let of_the_host = std::iter::from_fn(|| self.engine.host.transmit()).take(room);
        let mut frames = Frames(of_the_host.collect(), room);
        self.engine.transmit(now, &mut frames);
        frames.0
    }

    /// Whether its NIC takes a frame.
    pub fn hears(&self, frame: &[u8]) -> bool {
        frame.starts_with(&self.place.mac.0) || frame[0] & 1 == 1
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the engine does not run again.
        drop(unsafe { Box::from_raw(self.memory.as_ptr()) });
    }
}

/// The way to a queue pair, with the first packet of each direction.
pub fn route(ip: IpAddr, number: QpNumber, mtu: u32, [send, receive]: [u32; 2]) -> Route {
    Route {
        number,
        lid: Lid(0),
        gid: Some(ip.into()),
        engine_port: None,
        is_socket: false,
        send_psn: Psn(send),
        receive_psn: Psn(receive),
        connection: Connection {
            mtu: Mtu::new(mtu).unwrap(),
            max_message: 1 << 30,
            initiator_reads: LIMITS.initiator_reads,
            responder_reads: LIMITS.responder_reads,
            atomics: true,
        },
    }
}

/// What each end of a connection takes the other for, which decides how they recover from a loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Card,
    Engine,
}

impl Peer {
    pub fn engine_port(self) -> Option<u16> {
        (self == Self::Engine).then_some(ROCE_PORT)
    }
}

/// Connects a new queue pair on each node.
pub fn join(
    [a, b]: [&mut Node; 2],
    peer: Peer,
    mtu: u32,
    reads: u8,
    [from_a, from_b]: [u32; 2],
) -> [QpNumber; 2] {
    let qps = [a.create_qp(), b.create_qp()];
    let (ip_a, ip_b) = (a.place.network.addr(), b.place.network.addr());
    let routes =
        [route(ip_b, qps[1], mtu, [from_a, from_b]), route(ip_a, qps[0], mtu, [from_b, from_a])];
    for ((node, qp), mut route) in [a, b].into_iter().zip(qps).zip(routes) {
        (route.connection.initiator_reads, route.connection.responder_reads) = (reads, reads);
        route.engine_port = peer.engine_port();
        node.connect(qp, &route).unwrap();
    }
    qps
}
