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

use std::cmp::Reverse;
use std::os::fd::OwnedFd;

use byway_btl::control::{Frame, Incarnation};
use byway_btl::{Btl, Card, Contact, Link, Linked, Path, Role};
use serde::{Deserialize, Serialize};

use super::{Control, Identity, Lane, MAX_LANES, MAX_RAILS, RailIndex, Rails};

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The acceptor's credit, and each rail's kind and locator.
    Rails {
        credit: u32,
        rails: Vec<(String, Vec<u8>)>,
        identity: Identity,
    },
    Offer {
        from: RailIndex,
        to: RailIndex,
        card: Vec<u8>,
    },
    Answer {
        card: Vec<u8>,
    },
    /// From the acceptor, this pair cannot work. From the initiator, none can.
    No {
        reason: String,
    },
    Keep,
    Drop,
    Done {
        credit: u32,
        identity: Identity,
    },
}

/// How far a wire-up has come. Its failure is a sentence that says why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Waiting,
    /// The lanes are ready, and the peer grants this much credit.
    Done {
        credit: u32,
    },
}

pub(super) fn reaches_self(btl: &impl Btl) -> bool {
    btl.affinity(Path::Own, &[]).is_ok()
}

/// The state of one connection's wire-up.
pub struct Wireup {
    contact: Contact,
    /// The pairs still to try, best last.
    candidates: Vec<(RailIndex, RailIndex)>,
    /// The link being tried, and whether it has had the other end's card.
    trial: Option<(Lane, bool)>,
    /// Why pairs were passed over.
    reasons: Vec<String>,
    /// The acceptor's, once the initiator has heard it.
    peer_credit: Option<u32>,
}

/// What a wire-up works on.
pub struct Wiring<'a, B> {
    pub rails: &'a mut Rails<B>,
    pub switchboard: &'a mut dyn Control,
    pub peer: Incarnation,
    pub lanes: &'a mut Vec<Lane>,
    /// The peer's, once it has given it.
    pub identity: &'a mut Option<Identity>,
    /// The credit that this end grants.
    pub credit: u32,
}

impl<B: Btl> Wiring<'_, B> {
    fn say(&mut self, message: Message, descriptors: &[OwnedFd]) -> Result<Progress, String> {
        let sent = self.switchboard.send(self.peer, &message, descriptors);
        sent.map(|()| Progress::Waiting).map_err(|error| error.to_string())
    }

    fn offer(
        &mut self,
        contact: Contact,
        pair: (RailIndex, RailIndex),
    ) -> Result<(Lane, Card), byway_btl::Error> {
        let (link, card) = self.rails.offer(pair.0, contact)?;
        Ok((Lane::new(pair.0, pair.1, link, self.rails.attributes(pair.0)), card))
    }

    /// Links an endpoint to itself, which takes no conversation.
    pub fn link_to_self(&mut self, contact: Contact) -> Result<Progress, String> {
        let own = self.rails.btls().find(|(_, btl)| reaches_self(*btl));
        let rail = own.ok_or("no transport reaches the endpoint itself")?.0;
        let (lane, card) = self.offer(contact, (rail, rail)).map_err(|error| error.to_string())?;
        self.lanes.push(lane);
        self.rails[rail].btl.connect(lane.link, card).map_err(|error| error.to_string())?;
        Ok(self.finish(self.credit))
    }

    fn finish(&mut self, credit: u32) -> Progress {
        let least = |limit: fn(&Lane) -> usize| self.lanes.iter().map(limit).min().unwrap_or(0);
        let limits = (least(|lane| lane.eager_limit), least(|lane| lane.max_fragment));
        for lane in self.lanes.iter_mut() {
            self.rails[lane.rail].counters.links += 1;
            (lane.eager_limit, lane.max_fragment) = limits;
        }
        self.lanes.sort_by_key(|lane| {
            let attributes = self.rails.attributes(lane.rail);
            (Reverse(attributes.exclusivity), attributes.latency, Reverse(attributes.bandwidth))
        });
        Progress::Done { credit }
    }
}

impl Wireup {
    pub fn new(contact: Contact) -> Self {
        Self {
            contact,
            candidates: Vec::new(),
            trial: None,
            reasons: Vec::new(),
            peer_credit: None,
        }
    }

    /// Opens the conversation, once the control channel is established.
    pub fn start<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        if self.contact.role == Role::Initiator {
            return Ok(Progress::Waiting);
        }
        let describe = |(_, btl): (_, &B)| (btl.attributes().kind.into(), btl.locator());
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
        match (self.contact.role, message, self.trial) {
            (Role::Initiator, Message::Rails { credit, rails, identity }, _)
                if self.peer_credit.is_none() =>
            {
                (self.peer_credit, *wiring.identity) = (Some(credit), Some(identity));
                self.pair_up(wiring.rails, &rails);
                self.try_next(wiring)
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
            (Role::Acceptor, Message::Offer { from, to, card: bytes }, None)
                if usize::from(to.0) < wiring.rails.all.len() && wiring.lanes.len() < MAX_LANES =>
            {
                // A failover names a lane by its rail at either end, with a bit for each.
                let is_taken = |lane: &Lane| lane.rail == to || lane.remote_rail == from;
                if usize::from(from.0) >= MAX_RAILS || wiring.lanes.iter().any(is_taken) {
                    return Err("it offered a rail that cannot exist, or has a link already".into());
                }
                match self.accept(wiring, (to, from), card(bytes)) {
                    Ok(ours) => wiring.say(Message::Answer { card: ours.bytes }, &ours.descriptors),
                    Err(error) => wiring.say(Message::No { reason: error.to_string() }, &[]),
                }
            }
            (Role::Acceptor, Message::Keep, Some((lane, _))) => {
                self.trial = None;
                wiring.lanes.push(lane);
                Ok(Progress::Waiting)
            }
            (Role::Acceptor, Message::Drop, _) => {
                self.abandon(wiring.rails);
                Ok(Progress::Waiting)
            }
            (Role::Acceptor, Message::Done { credit, identity }, None)
                if !wiring.lanes.is_empty() =>
            {
                *wiring.identity = Some(identity);
                Ok(wiring.finish(credit))
            }
            (Role::Acceptor, Message::No { reason }, _) => Err(reason),
            _ => Err("it sent a control message out of turn".into()),
        }
    }

    /// Whether this is the link being tried.
    pub fn is_trying(&self, rail: RailIndex, link: Link) -> bool {
        self.trial.is_some_and(|(lane, _)| (lane.rail, lane.link) == (rail, link))
    }

    /// Takes the news that the link being tried works, or has failed.
    pub fn probed<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        failure: Option<String>,
    ) -> Result<Progress, String> {
        match (self.contact.role, self.trial, failure) {
            (Role::Initiator, Some((lane, true)), failure) => self.conclude(wiring, lane, failure),
            (Role::Initiator, _, Some(failure)) => Err(failure),
            (Role::Acceptor, _, Some(_)) => {
                self.abandon(wiring.rails);
                Ok(Progress::Waiting)
            }
            (_, _, None) => Ok(Progress::Waiting),
        }
    }

    /// Disconnects the link being tried, if there is one.
    pub fn abandon<B: Btl>(&mut self, rails: &mut Rails<B>) {
        if let Some((mut lane, _)) = self.trial.take() {
            rails.disconnect(&mut lane);
        }
    }

    fn pair_up<B: Btl>(&mut self, rails: &Rails<B>, theirs: &[(String, Vec<u8>)]) {
        let mut scored = Vec::new();
        for (ours, btl) in rails.btls().filter(|(_, btl)| !reaches_self(*btl)) {
            let attributes = btl.attributes();
            let listed = (0..MAX_RAILS as u8).map(RailIndex).zip(theirs);
            let mut alike = listed.filter(|(_, (kind, _))| kind == attributes.kind).peekable();
            if alike.peek().is_none() {
                self.reasons.push(format!("{}: the peer does not have it", attributes.name));
            }
            for (rail, (_, locator)) in alike {
                match btl.affinity(self.contact.path, locator) {
                    Ok(affinity) => scored.push(((attributes.exclusivity, affinity), (ours, rail))),
                    Err(error) => self.reasons.push(format!("{}: {error}", attributes.name)),
                }
            }
        }
        scored.sort_by_key(|&(score, _)| Reverse(score));
        self.candidates = scored.into_iter().rev().map(|(_, pair)| pair).collect();
    }

    fn try_next<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        while let Some((from, to)) = self.candidates.pop() {
            let new = wiring.rails.attributes(from);
            let excludes = |lane: &Lane| {
                let old = wiring.rails.attributes(lane.rail);
                lane.rail == from
                    || lane.remote_rail == to
                    || (old.exclusivity > new.exclusivity && !(old.is_network && new.is_network))
            };
            if wiring.lanes.len() == MAX_LANES || wiring.lanes.iter().any(excludes) {
                continue;
            }
            match wiring.offer(self.contact, (from, to)) {
                Ok((lane, card)) => {
                    self.trial = Some((lane, false));
                    return wiring
                        .say(Message::Offer { from, to, card: card.bytes }, &card.descriptors);
                }
                Err(error) => {
                    self.reasons.push(format!("{}: {error}", wiring.rails.attributes(from).name))
                }
            }
        }
        let reasons = self.reasons.join("; ");
        if wiring.lanes.is_empty() {
            let reason = format!("no transport joins the two endpoints ({reasons})");
            // The peer learns of the failure from the hang-up in any case.
            let _ = wiring.say(Message::No { reason: reason.clone() }, &[]);
            return Err(reason);
        }
        if !reasons.is_empty() {
            tracing::info!(peer = self.contact.peer.0, "passed over {reasons}");
        }
        let identity = Identity::own(wiring.rails);
        wiring.say(Message::Done { credit: wiring.credit, identity }, &[])?;
        Ok(wiring.finish(self.peer_credit.unwrap_or(0)))
    }

    /// Ends the initiator's trial, and goes on to the next.
    fn conclude<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        lane: Lane,
        failure: Option<String>,
    ) -> Result<Progress, String> {
        if let Some(reason) = failure {
            self.reasons.push(format!("{}: {reason}", wiring.rails.attributes(lane.rail).name));
            self.abandon(wiring.rails);
            wiring.say(Message::Drop, &[])?;
        } else {
            self.trial = None;
            wiring.lanes.push(lane);
            wiring.say(Message::Keep, &[])?;
        }
        self.try_next(wiring)
    }

    fn accept<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        pair: (RailIndex, RailIndex),
        theirs: Card,
    ) -> Result<Card, byway_btl::Error> {
        let (lane, ours) = wiring.offer(self.contact, pair)?;
        self.trial = Some((lane, true));
        let connected = wiring.rails[lane.rail].btl.connect(lane.link, theirs);
        connected.map(|_| ours).inspect_err(|_| self.abandon(wiring.rails))
    }
}
