//! Choosing a peer's lanes, by trying them.
//!
//! The acceptor lists its rails. The initiator pairs them with its own, most exclusive and likeliest
//! first, and tries one pair at a time:
//!
//! ```text
//! acceptor  -> Rails
//! initiator -> Offer       its card          \
//! acceptor  -> Answer      its card, or No    | for each pair
//! initiator -> Keep or Drop, after a probe   /
//! initiator -> Done, or No
//! ```
//!
//! A rail at either end serves at most one lane, and once one works, lanes of lower exclusivity
//! are tried only to stand by: if both are networks.
//!
//! A network may be down just now. So a pair that fails becomes a *spare*, a lane that starts out
//! lost, if its rails serve no other. And if every probe fails, all are tried again until the silence
//! timeout has passed.

mod message;
mod wiring;

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use byway_btl::control::Frame;
use byway_btl::{Btl, Card, Contact, Link, Linked, Path, Role};

pub use self::message::Message;
use self::message::{Listing, Pair};
pub use self::wiring::Wiring;
use super::identity::Identity;
use super::{Lane, Rails};
use crate::clock::now;
use crate::types::{MAX_RAILS, RailIndex};

/// How long a link may get nothing through, when another could take over.
const PATIENCE: Duration = Duration::from_secs(1);

/// What every link of one connection is made with.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub contact: Contact,
    /// See [`Btl::set_patience`].
    pub patience: Duration,
}

/// How far a wire-up has come. Its failure is a sentence that says why.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    Waiting,
    /// No link could be made yet. It is to be [resumed](Wireup::resume) after a while.
    Paused,
    /// The lanes are ready, and the peer grants this much credit.
    Done {
        credit: u32,
        /// How to relink a lane, if the connection is to survive the loss of one.
        failover: Option<Terms>,
    },
}

pub(super) fn reaches_self(btl: &impl Btl) -> bool {
    btl.affinity(Path::Own, &[]).is_ok()
}

/// The state of one connection's wire-up.
pub struct Wireup {
    terms: Terms,
    /// The pairs that may work, best first, and how many of them this round has come to.
    candidates: Vec<Pair>,
    tried: usize,
    /// Which of the acceptor's rails can wait out the silence timeout.
    endures: Vec<bool>,
    /// The link being tried, and whether it has had the other end's card.
    trial: Option<(Lane, bool)>,
    /// Why pairs were passed over.
    reasons: Vec<String>,
    /// The acceptor's, once the initiator has heard it.
    peer_credit: Option<u32>,
    /// When the first round over the candidates began, and when this one did.
    rounds: Option<(Instant, Instant)>,
    /// A probe of a network has failed in this round.
    may_be_outage: bool,
}

impl Wireup {
    pub fn new(contact: Contact) -> Self {
        Self {
            terms: Terms { contact, patience: PATIENCE },
            candidates: Vec::new(),
            tried: 0,
            endures: Vec::new(),
            trial: None,
            reasons: Vec::new(),
            peer_credit: None,
            rounds: None,
            may_be_outage: false,
        }
    }

    /// Why pairs have been passed over so far.
    pub fn reasons(&self) -> String {
        self.reasons.join("; ")
    }

    /// Opens the conversation, once the control channel is established.
    pub fn start<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        if self.terms.contact.role == Role::Initiator {
            return Ok(Progress::Waiting);
        }
        let describe = |(_, btl): (_, &B)| Listing {
            kind: btl.attributes().kind.into(),
            locator: btl.locator(),
            endures: btl.attributes().endurance >= wiring.silence,
        };
        let rails = wiring.rails.btls().map(describe).collect();
        let identity = Identity::own(wiring.rails);
        wiring.say(Message::Rails { credit: wiring.credit, rails, identity }, &[])
    }

    /// Takes the peer's next message.
    pub fn hear<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        frame: Frame,
    ) -> Result<Progress, String> {
        let message = frame.decode().map_err(|error| error.to_string())?;
        let card = |bytes| Card { bytes, descriptors: frame.descriptors };
        const NO_ROOM: &str = "it offered a rail that cannot exist, or has a link already";
        match (self.terms.contact.role, message, self.trial) {
            (Role::Initiator, Message::Rails { credit, rails, identity }, _)
                if self.peer_credit.is_none() =>
            {
                (self.peer_credit, *wiring.identity) = (Some(credit), Some(identity));
                self.pair_up(wiring.rails, &rails);
                self.rounds = Some((now(), now()));
                self.try_next(wiring)
            }
            (Role::Initiator, Message::Answer { .. }, Some((lane, false))) if !lane.is_living() => {
                self.conclude(wiring, lane, Some("the link failed before its probe".into()))
            }
            (Role::Initiator, Message::Answer { card: bytes }, Some((lane, false))) => {
                self.trial = Some((lane, true));
                match wiring.rails[lane.rail].btl.connect(lane.link, card(bytes)) {
                    Ok(Linked::Probing) => Ok(Progress::Waiting),
                    Ok(Linked::Up) => self.conclude(wiring, lane, None),
                    Err(error) => self.conclude(wiring, lane, Some(error.to_string())),
                }
            }
            (Role::Initiator, Message::No { reason }, Some((lane, false))) => {
                self.conclude(wiring, lane, Some(format!("at the peer, {reason}")))
            }
            (Role::Acceptor, Message::Offer { pair: (from, to), is_alone, card: bytes }, None) => {
                wiring.has_room_for((to, from)).then_some(()).ok_or(NO_ROOM)?;
                self.terms.patience = if is_alone { wiring.silence } else { PATIENCE };
                match self.accept(wiring, (to, from), card(bytes)) {
                    Ok(ours) => wiring.say(Message::Answer { card: ours.bytes }, &ours.descriptors),
                    Err(error) => wiring.say(Message::No { reason: error.to_string() }, &[]),
                }
            }
            (Role::Acceptor, Message::Keep, Some((lane, _))) => {
                self.trial = None;
                wiring.keep(lane);
                Ok(Progress::Waiting)
            }
            (Role::Acceptor, Message::Drop, _) => {
                self.abandon(wiring.rails);
                Ok(Progress::Waiting)
            }
            (Role::Acceptor, Message::Done { credit, identity, spares, has_failover }, None)
                if !wiring.lanes.is_empty()
                    && (has_failover || wiring.lanes.len() + spares.len() == 1) =>
            {
                *wiring.identity = Some(identity);
                for (from, to) in spares {
                    wiring.has_room_for((to, from)).then_some(()).ok_or(NO_ROOM)?;
                    wiring.keep_spare((to, from));
                }
                Ok(wiring.finish(credit, has_failover.then_some(self.terms)))
            }
            (Role::Acceptor, Message::No { reason }, _) => Err(reason),
            _ => Err("it sent a control message out of turn".into()),
        }
    }

    /// Takes the news that a link works, or has failed. One that has been kept opens as lost.
    pub fn link_changed<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        (rail, link): (RailIndex, Link),
        failure: Option<String>,
    ) -> Result<Progress, String> {
        let is_it = |lane: &Lane| lane.is_living() && (lane.rail, lane.link) == (rail, link);
        if let (Role::Initiator, Some((lane, true))) = (self.terms.contact.role, self.trial)
            && is_it(&lane)
        {
            self.may_be_outage |= failure.is_some() && wiring.is_network(rail);
            return self.conclude(wiring, lane, failure);
        }
        let mut lanes = wiring.lanes.iter_mut().chain(self.trial.as_mut().map(|(lane, _)| lane));
        if let Some((lane, reason)) = lanes.find(|lane| is_it(lane)).zip(failure) {
            wiring.rails.disconnect(lane);
            self.note(&wiring.rails.attributes(rail).name, reason);
        }
        Ok(Progress::Waiting)
    }

    /// Starts another round over the candidates, if the wire-up is [paused](Progress::Paused).
    pub fn resume<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        let (Some((_, latest)), None) = (&mut self.rounds, self.trial) else {
            return Ok(Progress::Waiting);
        };
        (*latest, self.tried, self.may_be_outage) = (now(), 0, false);
        self.try_next(wiring)
    }

    /// Disconnects the link being tried, if there is one.
    pub fn abandon<B: Btl>(&mut self, rails: &mut Rails<B>) {
        if let Some((mut lane, _)) = self.trial.take() {
            rails.disconnect(&mut lane);
        }
    }

    fn note(&mut self, rail: &str, why: impl std::fmt::Display) {
        let reason = format!("{rail}: {why}");
        if self.reasons.len() < MAX_RAILS && !self.reasons.contains(&reason) {
            self.reasons.push(reason);
        }
    }

    fn pair_up<B: Btl>(&mut self, rails: &Rails<B>, theirs: &[Listing]) {
        let mut scored = Vec::new();
        for (ours, btl) in rails.btls().filter(|(_, btl)| !reaches_self(*btl)) {
            let attributes = btl.attributes();
            let listed = (0..MAX_RAILS as u8).map(RailIndex).zip(theirs);
            let mut alike = listed.filter(|(_, it)| it.kind == attributes.kind).peekable();
            if alike.peek().is_none() {
                self.note(&attributes.name, "the peer does not have it");
            }
            for (rail, listing) in alike {
                match btl.affinity(self.terms.contact.path, &listing.locator) {
                    Ok(affinity) => scored.push(((attributes.exclusivity, affinity), (ours, rail))),
                    Err(error) => self.note(&attributes.name, error),
                }
            }
        }
        scored.sort_by_key(|&(score, _)| Reverse(score));
        self.candidates = scored.into_iter().map(|(_, pair)| pair).collect();
        self.endures = theirs.iter().map(|listing| listing.endures).collect();
    }

    /// Whether the networks can give only one lane, as one end has only one rail on them.
    fn is_alone<B: Btl>(&self, wiring: &Wiring<B>) -> bool {
        let pairs = || self.candidates.iter().filter(|pair| wiring.is_network(pair.0));
        pairs().next().is_none_or(|first| {
            pairs().all(|pair| pair.0 == first.0) || pairs().all(|pair| pair.1 == first.1)
        })
    }

    fn try_next<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        let is_alone = self.is_alone(wiring);
        self.terms.patience = if is_alone { wiring.silence } else { PATIENCE };
        while let Some(&pair) = self.candidates.get(self.tried) {
            self.tried += 1;
            if !wiring.has_use_for(pair) {
                continue;
            }
            match wiring.offer(self.terms, pair) {
                Ok((lane, Card { bytes: card, descriptors })) => {
                    self.trial = Some((lane, false));
                    return wiring.say(Message::Offer { pair, is_alone, card }, &descriptors);
                }
                Err(error) => self.note(&wiring.rails.attributes(pair.0).name, error),
            }
        }
        if !wiring.lanes.is_empty() {
            return self.complete(wiring);
        }
        let is_early = self.rounds.is_some_and(|(first, latest)| latest - first < wiring.silence);
        if self.may_be_outage && is_early {
            return Ok(Progress::Paused);
        }
        let reason = format!("no transport joins the two endpoints ({})", self.reasons());
        // The peer learns of the failure from the hang-up in any case.
        let _ = wiring.say(Message::No { reason: reason.clone() }, &[]);
        self.reasons.clear();
        Err(reason)
    }

    /// Ends the initiator's part, now that it has a lane and has tried every pair.
    fn complete<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        if !self.reasons.is_empty() {
            tracing::info!(peer = self.terms.contact.peer.0, "passed over {}", self.reasons());
        }
        let Lane { rail, remote_rail, .. } = wiring.lanes[0];
        let mut spares = Vec::new();
        for &pair in &self.candidates {
            if wiring.is_network(pair.0) && wiring.has_use_for(pair) {
                wiring.keep_spare(pair);
                spares.push(pair);
            }
        }
        // A lone link that waits out the silence timeout itself can do without copies.
        let endures = self.is_alone(wiring)
            && wiring.rails.attributes(rail).endurance >= wiring.silence
            && self.endures[usize::from(remote_rail.0)];
        let has_failover = wiring.lanes.len() > 1 || (wiring.is_network(rail) && !endures);
        let (credit, identity) = (wiring.credit, Identity::own(wiring.rails));
        wiring.say(Message::Done { credit, identity, spares, has_failover }, &[])?;
        Ok(wiring.finish(self.peer_credit.unwrap_or(0), has_failover.then_some(self.terms)))
    }

    /// Ends the initiator's trial, and goes on to the next.
    fn conclude<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        lane: Lane,
        failure: Option<String>,
    ) -> Result<Progress, String> {
        if let Some(reason) = failure {
            self.note(&wiring.rails.attributes(lane.rail).name, reason);
            self.abandon(wiring.rails);
            wiring.say(Message::Drop, &[])?;
        } else {
            self.trial = None;
            wiring.keep(lane);
            wiring.say(Message::Keep, &[])?;
        }
        self.try_next(wiring)
    }

    fn accept<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        pair: Pair,
        theirs: Card,
    ) -> Result<Card, byway_btl::Error> {
        let (lane, ours) = wiring.offer(self.terms, pair)?;
        self.trial = Some((lane, true));
        let connected = wiring.rails[lane.rail].btl.connect(lane.link, theirs);
        connected.map(|_| ours).inspect_err(|_| self.abandon(wiring.rails))
    }
}
