//! Control channels within one process, for the simulator and for models of large jobs.
//!
//! Their engines need no socket and no thread, may be on any host, and move only when they are polled.

use std::collections::{BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use byway_btl::control::{
    Address, ControlError, Event, Frame, Incarnation, Listen, PROTOCOL_VERSION, Reach, Secret,
};
use byway_btl::{Btl, Path, Role};
use parking_lot::Mutex;

use crate::channel::{Control, ControlMessage};
use crate::engine::Engine;
use crate::{Core, Result, Settings};

/// The control channels between the ranks of a job. Clones share them.
#[derive(Clone)]
pub struct Switchboard(Arc<Mutex<Lines>>);

struct Lines {
    desks: Vec<Desk>,
    tick: u64,
    delay: Box<dyn FnMut() -> u64 + Send>,
}

/// One rank's end of its calls.
#[derive(Default)]
struct Desk {
    host: usize,
    is_closed: bool,
    calls: BTreeSet<usize>,
    /// When each is due, and from whom.
    events: VecDeque<(u64, usize, Event)>,
}

fn incarnation_of(rank: usize) -> Incarnation {
    zerocopy::transmute!(rank)
}

fn rank_of(incarnation: Incarnation) -> usize {
    zerocopy::transmute!(incarnation)
}

impl Lines {
    fn path(&self, a: usize, b: usize) -> Path {
        let [local, remote] = [Ipv4Addr::LOCALHOST.into(); 2];
        match self.desks[a].host == self.desks[b].host {
            true => Path::Unix { pid: Some(std::process::id()) },
            false => Path::Ip { local, remote },
        }
    }

    fn tell(&mut self, from: usize, to: usize, event: Event) {
        let due = self.tick + (self.delay)();
        if self.desks[to].calls.contains(&from) {
            self.desks[to].events.push_back((due, from, event));
        }
    }

    fn hang_up(&mut self, from: usize, to: usize) {
        self.desks[from].events.retain(|&(_, about, _)| about != to);
        if self.desks[from].calls.remove(&to) {
            self.tell(from, to, Event::Ended(ControlError::HungUp));
        }
    }
}

impl Switchboard {
    /// `hosts` has the host of each rank, and `delay` gives the ticks that the next event takes.
    pub fn new(hosts: &[usize], delay: impl FnMut() -> u64 + Send + 'static) -> Self {
        let desks = hosts.iter().map(|&host| Desk { host, ..Desk::default() }).collect();
        Self(Arc::new(Lines { desks, tick: 0, delay: Box::new(delay) }.into()))
    }

    /// A rank's address.
    pub fn address(&self, rank: usize) -> Address {
        // A host of 0 is one that is not known.
        let (mut bytes, host) = ([0; Address::LEN], self.0.lock().desks[rank].host + 1);
        bytes[0] = PROTOCOL_VERSION;
        bytes[4..20].copy_from_slice([host, rank].map(usize::to_le_bytes).as_flattened());
        Address::from_bytes(&bytes).expect("it has this version, and no candidates")
    }

    /// Opens a rank's endpoint, whose only timeout is that for silence.
    pub fn open<B: Btl>(
        &self,
        rank: usize,
        btls: Vec<B>,
        credit: u32,
        silence_timeout: Duration,
    ) -> Result<Polled<B>> {
        let settings = Settings {
            secret: Secret::from_phrase(b""),
            incarnation: None,
            credit,
            departed_limit: 0,
            connect_timeout: Duration::MAX,
            silence_timeout,
            close_timeout: Duration::MAX,
        };
        Engine::new(btls, settings, Box::new(Calls { rank, board: self.clone() })).map(Polled)
    }
}

#[cfg(test)]
impl Switchboard {
    pub(crate) fn tick(&self) {
        self.0.lock().tick += 1;
    }

    pub(crate) fn has_event(&self, rank: usize) -> bool {
        let lines = self.0.lock();
        lines.desks[rank].events.front().is_some_and(|&(due, ..)| due <= lines.tick)
    }

    /// Gives a connection a new stream, and counts the messages that are lost with the old one.
    pub(crate) fn reroute(&self, a: usize, b: usize) -> usize {
        let (mut lines, mut lost) = (self.0.lock(), 0);
        for (from, to) in [(a, b), (b, a)] {
            let (path, events) = (lines.path(a, b), &mut lines.desks[to].events);
            let before = events.len();
            events
                .retain(|(_, about, event)| *about != from || !matches!(event, Event::Message(_)));
            lost += before - events.len();
            lines.tell(from, to, Event::Rerouted(path));
        }
        lost
    }
}

/// An engine that has no progress thread.
pub struct Polled<B>(pub(crate) Engine<B>);

impl<B: Btl> Polled<B> {
    /// Its calls.
    pub fn core(&mut self) -> Core<'_, B> {
        self.0.core()
    }

    /// Serves its control channels, and polls every rail once.
    pub fn poll(&mut self) {
        self.0.serve_control();
        self.0.progress();
    }
}

struct Calls {
    rank: usize,
    board: Switchboard,
}

impl Control for Calls {
    fn address(&self) -> Address {
        self.board.address(self.rank)
    }

    fn listen(&mut self, _: Listen, _: &Reach) -> Result<(), byway_btl::Error> {
        Ok(())
    }

    fn stop_listening(&mut self) {
        self.board.0.lock().desks[self.rank].is_closed = true;
    }

    fn dial(&mut self, callee: &Address) -> Result<(), ControlError> {
        let (mut lines, from, to) = (self.board.0.lock(), self.rank, rank_of(callee.incarnation()));
        if !lines.desks[from].calls.insert(to) {
            return Ok(());
        }
        if lines.desks[to].is_closed {
            lines.tell(to, from, Event::Ended(ControlError::NotListening));
        } else {
            let path = lines.path(from, to);
            lines.desks[to].calls.insert(from);
            lines.tell(to, from, Event::Established(Role::Initiator, path));
            lines.tell(from, to, Event::Established(Role::Acceptor, path));
        }
        Ok(())
    }

    fn send(
        &mut self,
        peer: Incarnation,
        message: &ControlMessage,
        descriptors: &[OwnedFd],
    ) -> Result<(), ControlError> {
        let mut frame = Frame::of(message);
        frame.descriptors = descriptors.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?;
        self.board.0.lock().tell(self.rank, rank_of(peer), Event::Message(frame));
        Ok(())
    }

    fn settle(&mut self, _: Incarnation) {}

    fn hang_up(&mut self, peer: Incarnation) {
        self.board.0.lock().hang_up(self.rank, rank_of(peer));
    }

    fn poll(&mut self) -> Option<(Incarnation, Event)> {
        let Lines { desks, tick, .. } = &mut *self.board.0.lock();
        let (_, from, event) = desks[self.rank].events.pop_front_if(|it| it.0 <= *tick)?;
        Some((incarnation_of(from), event))
    }

    fn signal(&self) -> BorrowedFd<'_> {
        unreachable!("an engine that is polled sleeps on no descriptor")
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        self.stop_listening();
        let mut lines = self.board.0.lock();
        for peer in lines.desks[self.rank].calls.clone() {
            lines.hang_up(self.rank, peer);
        }
    }
}
