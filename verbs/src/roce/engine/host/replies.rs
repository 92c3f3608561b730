//! The frames that a host has yet to send, other than RoCE's.

use std::collections::VecDeque;

use byway_driver::Mac;
use etherparse::{Ethernet2Header, PacketBuilder, PacketBuilderStep};

use crate::roce::wire::Tag;

/// Frames beyond these are dropped, so that a flood of pings takes no memory.
const MAX_WAITING: usize = 64;

pub struct Replies {
    mac: Mac,
    vlan: Option<u16>,
    waiting: VecDeque<Vec<u8>>,
}

impl Replies {
    pub fn new(mac: Mac, vlan: Option<u16>) -> Self {
        Self { mac, vlan, waiting: VecDeque::new() }
    }

    pub fn mac(&self) -> Mac {
        self.mac
    }

    /// Adds the frame that `finish` writes, given its Ethernet header, if it succeeds.
    pub fn push<E>(
        &mut self,
        to: Mac,
        finish: impl FnOnce(PacketBuilderStep<Ethernet2Header>, &mut Vec<u8>) -> Result<(), E>,
    ) {
        let (start, mut frame) = (PacketBuilder::ethernet2(self.mac.0, to.0), Vec::new());
        if self.waiting.len() < MAX_WAITING && finish(start, &mut frame).is_ok() {
            self.vlan.inspect(|&vlan| Tag { vlan, priority: 0 }.insert(&mut frame));
            self.waiting.push_back(frame);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn pop(&mut self) -> Option<Vec<u8>> {
        self.waiting.pop_front()
    }
}
