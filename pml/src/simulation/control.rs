//! Simulated control channels, which are slow at random, and lose messages when they are rerouted.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{BorrowedFd, OwnedFd};

use byway_btl::control::{
    Address, ControlError, Event, Frame, Incarnation, Listen, PROTOCOL_VERSION, Reach,
};
use byway_btl::{Path, Role};
use zerocopy::IntoBytes;

use super::network::{Network, Shared};
use crate::channel::{Control, ControlMessage};

/// A rank's address, all of whose bytes but the version and the count of candidates are its number.
pub fn address_of(rank: usize) -> Address {
    let mut bytes = [rank as u8; Address::LEN];
    (bytes[0], bytes[1]) = (PROTOCOL_VERSION, 0);
    Address::from_bytes(&bytes).unwrap()
}

fn rank_of(incarnation: Incarnation) -> usize {
    incarnation.as_bytes()[0].into()
}

/// One rank's end of its calls.
#[derive(Default)]
pub struct Desk {
    is_closed: bool,
    calls: BTreeSet<usize>,
    /// When each is due, and from whom.
    events: VecDeque<(u64, usize, Event)>,
}

impl Network {
    fn tell(&mut self, from: usize, to: usize, event: Event) {
        let due = self.tick + self.rng.u64(..4);
        if self.desks[to].calls.contains(&from) {
            self.desks[to].events.push_back((due, from, event));
        }
    }

    pub fn has_control_event(&self, rank: usize) -> bool {
        self.desks[rank].events.front().is_some_and(|&(due, ..)| due <= self.tick)
    }

    pub fn reroute(&mut self, a: usize, b: usize) {
        for (from, to) in [(a, b), (b, a)] {
            let events = &mut self.desks[to].events;
            let before = events.len();
            events
                .retain(|(_, about, event)| *about != from || !matches!(event, Event::Message(_)));
            self.tally.add("fault: control message lost", (before - events.len()) as u64);
            self.tell(from, to, Event::Rerouted(Path::Unix { pid: None }));
        }
    }

    fn hang_up(&mut self, from: usize, to: usize) {
        self.desks[from].events.retain(|&(_, about, _)| about != to);
        if self.desks[from].calls.remove(&to) {
            self.tell(from, to, Event::Ended(ControlError::HungUp));
        }
    }
}

pub struct Calls {
    pub rank: usize,
    pub network: Shared,
}

impl Control for Calls {
    fn address(&self) -> Address {
        address_of(self.rank)
    }

    fn listen(&mut self, _: Listen, _: &Reach) -> Result<(), byway_btl::Error> {
        Ok(())
    }

    fn stop_listening(&mut self) {
        self.network.get().desks[self.rank].is_closed = true;
    }

    fn dial(&mut self, callee: &Address) -> Result<(), ControlError> {
        let (mut network, from, to) =
            (self.network.get(), self.rank, rank_of(callee.incarnation()));
        if !network.desks[from].calls.insert(to) {
            return Ok(());
        }
        if network.desks[to].is_closed {
            network.tell(to, from, Event::Ended(ControlError::NotListening));
        } else {
            network.desks[to].calls.insert(from);
            network.tell(to, from, Event::Established(Role::Initiator, Path::Unix { pid: None }));
            network.tell(from, to, Event::Established(Role::Acceptor, Path::Unix { pid: None }));
        }
        Ok(())
    }

    fn send(
        &mut self,
        peer: Incarnation,
        message: &ControlMessage,
        _: &[OwnedFd],
    ) -> Result<(), ControlError> {
        self.network.get().tell(self.rank, rank_of(peer), Event::Message(Frame::of(message)));
        Ok(())
    }

    fn settle(&mut self, _: Incarnation) {}

    fn hang_up(&mut self, peer: Incarnation) {
        self.network.get().hang_up(self.rank, rank_of(peer));
    }

    fn poll(&mut self) -> Option<(Incarnation, Event)> {
        let mut network = self.network.get();
        let tick = network.tick;
        let (_, from, event) = network.desks[self.rank].events.pop_front_if(|it| it.0 <= tick)?;
        Some((address_of(from).incarnation(), event))
    }

    fn signal(&self) -> BorrowedFd<'_> {
        unreachable!("a simulated rank sleeps on no descriptor")
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        self.stop_listening();
        let mut network = self.network.get();
        (0..network.desks.len()).for_each(|peer| network.hang_up(self.rank, peer));
    }
}
