//! An engine to aim packets at.

use super::rig::*;
use crate::provider::{Psn, Route};
use crate::roce::engine::{Place, Time};
use crate::roce::wire::*;
use crate::*;

pub const MTU: usize = 256;
pub const MEMORY: usize = 4096;
pub const NOW: Time = Time::ZERO;

/// A node that is connected to a peer which the test plays.
pub struct Target {
    pub node: Node,
    pub qp: QpNumber,
    /// How the peer's packets are addressed.
    pub envelope: Envelope,
    pub partition: PartitionKey,
    pub wants_ack: bool,
}

impl Target {
    pub fn new() -> Self {
        Self::of(Peer::Card, place)
    }

    pub fn of(kind: Peer, place: fn(u8) -> Place) -> Self {
        let (mut node, peer) = (Node::on(OWN, place(1), MEMORY), place(2));
        let (qp, route) =
            (node.create_qp(), route(peer.network.addr(), QpNumber(7), MTU as u32, [0, 0]));
        node.connect(qp, &Route { engine_port: kind.engine_port(), ..route }).unwrap();
        node.engine.learn(peer.network.addr(), peer.mac);
        node.transmit(NOW, 8);
        Self {
            node,
            qp,
            envelope: envelope(peer, place(1)),
            partition: PartitionKey(0x7fff),
            wants_ack: true,
        }
    }

    pub fn frame(&self, psn: u32, verb: Verb, len: usize) -> Vec<u8> {
        self.frame_with(psn, verb, &vec![0xee; len])
    }

    pub fn frame_with(&self, psn: u32, verb: Verb, payload: &[u8]) -> Vec<u8> {
        let (partition, destination, psn) = (self.partition, self.qp, Psn(psn & 0xff_ffff));
        let header = Header {
            verb,
            partition,
            destination,
            psn,
            wants_ack: self.wants_ack,
            is_solicited: false,
        };
        frame(&self.envelope, &header, payload)
    }

    /// Gives it a frame, and gives back what it says.
    pub fn give(&mut self, frame: &[u8]) -> Vec<(u32, Verb)> {
        self.node.engine.receive(NOW, frame);
        let frames = self.node.transmit(NOW, 64);
        let headers = frames.iter().filter_map(|frame| inspect(frame, |packet| packet.header));
        headers.map(|header| (header.psn.0, header.verb)).collect()
    }

    /// Makes a request, and gives the verdict on it.
    pub fn ask(&mut self, psn: u32, request: Request, len: usize) -> Option<(u32, Syndrome)> {
        self.give(&self.frame(psn, Verb::Request(request), len)).pop().map(|(psn, verb)| match verb
        {
            Verb::Response(
                Response::Ack(aeth) | Response::Read(_, aeth) | Response::Atomic(aeth, _),
            ) => (psn, aeth.syndrome),
            other => panic!("{other:?}"),
        })
    }

    pub fn write(&self, offset: usize, len: usize, is_last: bool) -> Request {
        Request::Write { to: Some(self.extent(offset, len)), is_last, immediate: None }
    }

    pub fn extent(&self, offset: usize, len: usize) -> Extent {
        Extent { at: self.node.at(offset), len: len as u32 }
    }

    pub fn is_untouched(&mut self) -> bool {
        self.node.memory().iter().all(|&byte| byte == 0)
    }
}
