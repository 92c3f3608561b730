//! The acceptor's part in a wire-up: it links each pair that is offered, and keeps those that the
//! initiator chooses. A link that has failed by then opens as lost.

use byway_btl::{Btl, Card, Contact, Error, Link};

use super::message::{Choice, Listing, Pair};
use super::{Message, OUT_OF_TURN, Progress, Terms, Wiring, pairing};
use crate::channel::identity::Identity;
use crate::channel::{Lane, Rails};
use crate::types::{MAX_RAILS, RailIndex};

const NO_ROOM: &str = "it offered a rail that cannot exist, or has a link already";

pub struct Acceptor {
    contact: Contact,
    /// What the initiator last said of the links.
    is_alone: bool,
    /// At most one for each pair.
    trials: Vec<Lane>,
}

/// Turns a pair from a message round, and checks that its rails can exist.
fn ours_first<B: Btl>(rails: &Rails<B>, (theirs, ours): Pair) -> Result<Pair, &'static str> {
    let exists = usize::from(ours.0) < rails.btls().count() && usize::from(theirs.0) < MAX_RAILS;
    exists.then_some((ours, theirs)).ok_or(NO_ROOM)
}

impl Acceptor {
    pub fn new(contact: Contact) -> Self {
        Self { contact, is_alone: false, trials: Vec::new() }
    }

    pub fn list_rails<B: Btl>(wiring: &mut Wiring<B>) -> Result<Progress, String> {
        let describe = |(_, btl): (_, &B)| Listing {
            kind: btl.attributes().kind.into(),
            locator: btl.locator(),
            latency: btl.attributes().latency,
            bandwidth: btl.attributes().bandwidth,
            endures: btl.attributes().endurance >= wiring.silence,
        };
        let rails = wiring.rails.btls().map(describe).collect();
        let identity = Identity::own(wiring.rails);
        wiring.say(Message::Rails { credit: wiring.credit, rails, identity }, &[])
    }

    pub fn answer<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        pair: Pair,
        is_alone: bool,
        can_wait: bool,
        theirs: Card,
    ) -> Result<Progress, String> {
        let pair = ours_first(wiring.rails, pair)?;
        if self.trials.iter().any(|lane| lane.pair() == pair) {
            return Err(NO_ROOM.into());
        }
        self.is_alone = is_alone;
        match self.link(wiring, pair, can_wait, theirs) {
            Ok(ours) => wiring.say(Message::Answer { card: ours.bytes }, &ours.descriptors),
            Err(error) => {
                let may_pass = matches!(error, Error::TimedOut(_));
                wiring.say(Message::Refusal { reason: error.to_string(), may_pass }, &[])
            }
        }
    }

    fn link<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        pair: Pair,
        can_wait: bool,
        theirs: Card,
    ) -> Result<Card, Error> {
        let terms = Terms::new(self.contact, self.is_alone, wiring.silence);
        let (mut lane, ours) = wiring.offer(terms, pair)?;
        let connected = wiring.connect(&lane, can_wait, theirs);
        let _up = connected.inspect_err(|_| wiring.rails.disconnect(&mut lane))?;
        self.trials.push(lane);
        Ok(ours)
    }

    fn take(&mut self, pair: Pair) -> Option<Lane> {
        let index = self.trials.iter().position(|lane| lane.pair() == pair)?;
        Some(self.trials.swap_remove(index))
    }

    pub fn drop_trial<B: Btl>(&mut self, rails: &mut Rails<B>, (theirs, ours): Pair) -> Progress {
        self.take((ours, theirs)).iter_mut().for_each(|lane| rails.disconnect(lane));
        Progress::Waiting
    }

    pub fn lose_link<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        link: (RailIndex, Link),
        reason: &str,
    ) -> Progress {
        let mut living = self.trials.iter_mut().filter(|lane| lane.is_living());
        if let Some(lane) = living.find(|lane| (lane.rail, lane.link) == link) {
            wiring.rails.disconnect(lane);
            wiring.reasons.note(lane.rail, reason);
        }
        Progress::Waiting
    }

    pub fn finish<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        choice: Choice,
    ) -> Result<Progress, String> {
        let Choice { credit, identity, proven, spares, has_failover, reasons } = choice;
        if proven.is_empty() || (!has_failover && proven.len() + spares.len() > 1) {
            return Err(OUT_OF_TURN.into());
        }
        *wiring.identity = Some(identity);
        let mut chosen = Vec::new();
        for &pair in proven.iter().chain(&spares) {
            let pair = ours_first(wiring.rails, pair)?;
            pairing::has_room(wiring.rails, pair, &chosen).then_some(()).ok_or(NO_ROOM)?;
            match chosen.len() < proven.len() {
                true => wiring.keep(self.take(pair).ok_or(OUT_OF_TURN)?),
                false => wiring.keep_spare(pair),
            }
            chosen.push(pair);
        }
        self.abandon(wiring.rails);
        wiring.reasons.adopt(reasons, wiring.rails);
        let terms = Terms::new(self.contact, self.is_alone, wiring.silence);
        Ok(wiring.finish(credit, has_failover.then_some(terms)))
    }

    pub fn abandon<B: Btl>(&mut self, rails: &mut Rails<B>) {
        self.trials.drain(..).for_each(|mut lane| rails.disconnect(&mut lane));
    }
}
