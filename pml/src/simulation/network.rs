//! The simulated network: what is on each link, and what a cut does to it.
//!
//! It is as unhelpful as the BTL contract allows. An operation reads the caller's memory late, a put
//! completes before it lands, and what is in flight may land after its sender has disconnected. A
//! link that is draining goes on reading and writing the memory at its end.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use byway_btl::{Access, Atomic, PeerIndex, Token};
use fastrand::Rng;

use super::Tally;

pub const MAX_RAILS: usize = 3;
/// Longer than all of a run's pauses and passing cuts together.
pub const SILENCE: Duration = Duration::from_millis(1200);
/// The end of a cut that has none.
pub const FOR_GOOD: u64 = u64::MAX;

#[derive(Clone)]
pub struct Shared(Rc<RefCell<Network>>);

// SAFETY: an engine must be `Send`, but a run keeps all of its engines on one thread.
unsafe impl Send for Shared {}

impl Shared {
    pub fn new(rng: Rng, ranks: usize) -> Self {
        let (ends, regions, tally) = Default::default();
        let cuts = vec![vec![[0; MAX_RAILS]; ranks]; ranks];
        Self(Rc::new(Network { rng, tick: 0, ends, regions, cuts, tally }.into()))
    }

    pub fn get(&self) -> RefMut<'_, Network> {
        self.0.borrow_mut()
    }
}

/// A place in a registration.
#[derive(Clone, Copy)]
pub struct Spot {
    pub key: usize,
    pub address: usize,
}

pub enum Packet {
    Fragment(Vec<u8>, Vec<u8>),
    Write(Spot, Vec<u8>),
    Read(Spot, *mut [u8], Token),
    Atomic(Spot, Atomic, Token),
    Flush(Token),
    Probe,
    Answer(Answer),
}

pub enum Answer {
    Done(Token, u64),
    Read(*mut [u8], Vec<u8>, Token),
    Probed,
}

/// A payload that is still in the caller's memory.
pub type Loan = Option<(*const [u8], Token)>;

/// How a rail's links carry.
#[derive(Clone, Copy)]
pub struct Medium {
    /// The most ticks that a packet takes.
    pub delay: u64,
    /// The packets that wait to leave, and that are on their way, before a link is busy.
    pub depth: usize,
    /// An end learns that the other has disconnected, even with nothing to send.
    pub tells_of_closing: bool,
    /// The most ticks that a link takes to drain.
    pub drain: u64,
}

/// One end of a link.
pub struct End {
    pub rank: usize,
    pub rail: usize,
    pub peer: PeerIndex,
    pub medium: Medium,
    pub far: Option<usize>,
    pub is_open: bool,
    /// It waits out any cut that is not for good.
    pub is_patient: bool,
    pub queued: VecDeque<(Packet, Loan)>,
    /// On the way to the far end, each with the tick of its arrival.
    pub flying: VecDeque<(u64, Packet)>,
    /// Fragments and answers, for the next poll.
    pub arrived: VecDeque<Packet>,
    /// Where the first of those has begun to land.
    pub landing: Option<*mut u8>,
    /// The tick at which it reports a failure.
    pub fails_at: Option<u64>,
    /// Once it has been asked to quiesce, the tick at which it has drained.
    pub quiet_at: Option<u64>,
    /// It has refused something since it was last polled.
    pub was_busy: bool,
}

impl End {
    /// The caller's memory that it has yet to read or write, given what is on its way here.
    fn loans<'a>(&'a self, far: &'a Self) -> impl Iterator<Item = *const u8> {
        let asked = self.queued.iter().map(|it| &it.0).chain(self.flying.iter().map(|it| &it.1));
        let asked =
            asked.filter_map(|it| if let Packet::Read(_, to, _) = it { Some(to) } else { None });
        let answered = far.flying.iter().map(|it| &it.1).chain(&self.arrived).filter_map(|it| {
            if let Packet::Answer(Answer::Read(to, ..)) = it { Some(to) } else { None }
        });
        let written = asked.chain(answered).map(|to| to.cast()).chain(self.landing);
        written
            .map(<*mut u8>::cast_const)
            .chain(self.queued.iter().filter_map(|it| Some(it.1?.0.cast())))
    }
}

pub struct Network {
    pub rng: Rng,
    pub tick: u64,
    /// Neither these nor the regions are ever reused, so a stale name is caught.
    pub ends: Vec<End>,
    pub regions: Vec<Option<(*mut [u8], Access)>>,
    /// By sender, receiver and rail: the tick until which nothing arrives.
    pub cuts: Vec<Vec<[u64; MAX_RAILS]>>,
    pub tally: Tally,
}

impl Network {
    /// Has an end notice, sooner or later, that its link is broken.
    pub fn doom(&mut self, end: usize) {
        if self.ends[end].fails_at.is_none() {
            self.ends[end].fails_at = Some(self.tick + self.rng.u64(..20));
        }
    }

    pub fn close(&mut self, end: usize) {
        let end = &mut self.ends[end];
        self.tally.add("fault: landing cut short", end.landing.take().is_some().into());
        (end.is_open, end.queued, end.arrived) = Default::default();
    }

    /// Whether a registration or a link could still touch any of these bytes.
    pub fn can_reach(&self, bytes: &[u8]) -> bool {
        let is_within = |at: *const u8| bytes.as_ptr_range().contains(&at);
        let mut open = self.ends.iter().filter(|end| end.is_open);
        self.regions.iter().flatten().any(|(memory, _)| is_within(memory.cast_const().cast()))
            || open.any(|end| end.far.is_some_and(|far| end.loans(&self.ends[far]).any(is_within)))
    }

    /// Has a draining end finish one of the writes that it had begun, and report nothing.
    fn drain(&mut self, near: usize) {
        let end = &mut self.ends[near];
        let (to, bytes) = match (end.arrived.pop_front(), end.landing.take()) {
            (Some(Packet::Fragment(_, bytes)), Some(place)) => (place, bytes),
            (Some(Packet::Answer(Answer::Read(to, bytes, _))), _) => (to.cast(), bytes),
            _ => return,
        };
        // SAFETY: the memory is lent until the link is disconnected.
        unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) };
        self.tally.add("fault: draining link wrote a buffer", 1);
    }

    /// Whether a CPU can copy across a link now. If it never will, the link fails.
    pub fn can_copy(&mut self, near: usize) -> bool {
        let far = self.ends[near].far.expect("it is connected");
        let is_clear = self.ends[far].is_open && !self.is_cut(near, far);
        if !is_clear && !self.will_pass(near, far) {
            self.doom(near);
        }
        self.ends[near].was_busy |= !is_clear;
        is_clear
    }

    /// Whether an end will wait out the cut that holds it up.
    fn will_pass(&self, near: usize, far: usize) -> bool {
        self.ends[near].is_patient
            && self.ends[far].is_open
            && self.cut_until(near, far) != FOR_GOOD
    }

    pub fn step(&mut self) {
        self.tick += 1;
        for near in 0..self.ends.len() {
            let Some(far) = self.ends[near].far else { continue };
            if self.ends[near].quiet_at.is_some() {
                self.drain(near);
            }
            if !self.ends[near].queued.is_empty() {
                self.depart(near, far);
            }
            if !self.ends[near].flying.is_empty() {
                self.arrive(near, far);
            } else if !self.ends[near].is_open
                && self.ends[near].medium.tells_of_closing
                && !self.is_cut(near, far)
            {
                self.doom(far);
            }
        }
    }

    fn cut_until(&self, near: usize, far: usize) -> u64 {
        let (near, far) = (&self.ends[near], &self.ends[far]);
        self.cuts[near.rank][far.rank][near.rail]
    }

    fn is_cut(&self, near: usize, far: usize) -> bool {
        self.cut_until(near, far) > self.tick
    }

    fn launch(&mut self, from: usize, packet: Packet) {
        let end = &mut self.ends[from];
        end.flying.push_back((self.tick + self.rng.u64(..=end.medium.delay), packet));
    }

    fn depart(&mut self, near: usize, far: usize) {
        while self.ends[near].flying.len() + self.ends[far].arrived.len()
            < self.ends[near].medium.depth
            && self.rng.u8(..8) > 0
            && let Some((mut packet, loan)) = self.ends[near].queued.pop_front()
        {
            if let (Packet::Fragment(_, bytes) | Packet::Write(_, bytes), Some((memory, token))) =
                (&mut packet, loan)
            {
                // SAFETY: the memory is lent until the completion below is reported.
                *bytes = unsafe { &*memory }.into();
                self.ends[near].arrived.push_back(Packet::Answer(Answer::Done(token, 0)));
            }
            self.launch(near, packet);
        }
    }

    fn arrive(&mut self, near: usize, far: usize) {
        if !self.ends[far].is_open && !self.ends[near].is_open {
            let is_put = |(_, packet): &(_, Packet)| matches!(packet, Packet::Write(..));
            let puts = self.ends[near].flying.drain(..).filter(is_put).count();
            return self.tally.add("fault: put lost after its local completion", puts as u64);
        }
        if self.is_cut(near, far) || !self.ends[far].is_open {
            if self.will_pass(near, far) {
                return self.tally.add("recovery: cut waited out", 1);
            }
            // Whoever waits for a packet to be answered gives up in the end.
            for index in 0..self.ends[near].flying.len() {
                let is_answer = matches!(self.ends[near].flying[index].1, Packet::Answer(_));
                self.doom(if is_answer { far } else { near });
            }
            return;
        }
        let tick = self.tick;
        while let Some((_, packet)) = self.ends[near].flying.pop_front_if(|it| it.0 <= tick) {
            if matches!(packet, Packet::Write(..)) && !self.ends[near].is_open {
                self.tally.add("fault: write arrived after its sender gave up", 1);
            }
            if let Packet::Fragment(..) | Packet::Answer(_) = packet {
                self.ends[far].arrived.push_back(packet);
            } else if let Some(answer) = self.serve(packet) {
                self.launch(far, Packet::Answer(answer));
            }
        }
    }

    /// Does what the target's NIC would.
    fn serve(&self, packet: Packet) -> Option<Answer> {
        // SAFETY: `open` checks that the range is in memory that is registered now.
        unsafe {
            Some(match packet {
                Packet::Write(spot, bytes) => {
                    (*self.open(spot, bytes.len(), |it| it.remote_write)).copy_from_slice(&bytes);
                    return None;
                }
                Packet::Read(spot, to, token) => {
                    let bytes = &*self.open(spot, to.len(), |it| it.remote_read);
                    Answer::Read(to, bytes.into(), token)
                }
                Packet::Atomic(spot, op, token) => {
                    let Atomic::FetchAdd(amount) = op else { unreachable!("the model only adds") };
                    let word = self.open(spot, 8, |it| it.remote_atomic).cast::<u64>();
                    Answer::Done(token, word.replace(*word + amount))
                }
                Packet::Flush(token) => Answer::Done(token, 0),
                Packet::Probe => Answer::Probed,
                Packet::Fragment(..) | Packet::Answer(_) => unreachable!("those are for a poll"),
            })
        }
    }

    pub fn open(&self, spot: Spot, len: usize, allows: fn(Access) -> bool) -> *mut [u8] {
        let (memory, access) = self.regions[spot.key].expect("RDMA reached revoked memory");
        let offset = spot.address.wrapping_sub(memory.addr());
        assert!(allows(access) && offset <= memory.len() && len <= memory.len() - offset);
        std::ptr::slice_from_raw_parts_mut(memory.cast::<u8>().wrapping_add(offset), len)
    }
}
