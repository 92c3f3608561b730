//! An engine to aim packets at.

use super::rig::{Frames, Node, place, route};
use crate::provider::Psn;
use crate::roce::engine::{Outlet, Time};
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
        let (mut node, peer) = (Node::new(1, MEMORY), place(2));
        let qp = node.create_qp();
        node.connect(qp, &route(*peer.socket.ip(), QpNumber(7), MTU as u32, [0, 0])).unwrap();
        node.engine.learn(*peer.socket.ip(), peer.mac);
        node.transmit(NOW, 8);
        Self {
            node,
            qp,
            envelope: Envelope::new(peer, place(1), 0),
            partition: PartitionKey(0x7fff),
            wants_ack: true,
        }
    }

    pub fn frame(&self, psn: u32, verb: Verb, len: usize) -> Vec<u8> {
        let (partition, destination, psn) = (self.partition, self.qp, Psn(psn & 0xff_ffff));
        let header = Header {
            verb,
            partition,
            destination,
            psn,
            wants_ack: self.wants_ack,
            is_solicited: false,
        };
        let mut frames = Frames(Vec::new(), 1);
        encode(&self.envelope, &header, len, |len| frames.frame(len), |payload| payload.fill(0xee));
        frames.0.remove(0)
    }

    /// Gives it a frame, and gives back what it says.
    pub fn give(&mut self, frame: &[u8]) -> Vec<(u32, Verb)> {
        self.node.engine.receive(NOW, frame);
        let frames = self.node.transmit(NOW, 64);
        let packets = frames.iter().filter_map(|frame| Packet::parse(frame).ok());
        packets.map(|packet| (packet.header.psn.0, packet.header.verb)).collect()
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
