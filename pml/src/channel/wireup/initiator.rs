//! The initiator's part in a wire-up: which pair to offer next, and when to stop.
//!
//! A probe that works is answered at once, and one that does not takes seconds to fail. So nothing
//! waits for a failure that can be helped:
//!
//! - At first a rail is in one trial at a time, beginning with its first choice.
//! - When some probes have gone unanswered for a while, the search *widens* to every pair of the
//!   rails that are left. That finds cards that are wired in another order.
//! - When it is quiet again, the channel opens if the answers could change no choice. The pairs that
//!   are unanswered become spares, and join if they turn out to work.
//!
//! A link is disconnected only for its own failure, or at the end. So no news of an old link can be
//! taken for that of a new one with the same number.

use std::cmp::Reverse;
use std::fmt::Display;
use std::time::{Duration, Instant};

use byway_btl::{Btl, Card, Contact, Error, Link, Linked};

use super::message::{Choice, Listing, Pair};
use super::{Message, OUT_OF_TURN, Progress, Terms, Wiring, pairing};
use crate::channel::identity::Identity;
use crate::channel::reasons::Reasons;
use crate::channel::{Lane, Rails};
use crate::clock::now;
use crate::types::RailIndex;

/// The least time without news after which a probe counts as unanswered. Where the round has taken
/// longer than this so far, as on a busy host, it gets as long again.
const LULL: Duration = Duration::from_millis(100);
/// A pair that [times out](Error::TimedOut) has held one end up for seconds. So once this share of the
/// connect timeout has passed, no more pairs of its class are offered.
const SEARCH_SHARE: u32 = 3;
const UNANSWERED: &str = "its probe went unanswered while others were answered";

#[derive(Clone, Copy)]
enum Stage {
    Untried,
    /// The acceptor has yet to answer. One pair at most is at this stage.
    Offered(Lane),
    Probing(Lane),
    Proven(Lane),
    Failed,
}

struct Candidate {
    pair: Pair,
    stage: Stage,
}

impl Candidate {
    fn lane(&mut self) -> Option<&mut Lane> {
        match &mut self.stage {
            Stage::Offered(lane) | Stage::Probing(lane) | Stage::Proven(lane) => Some(lane),
            Stage::Untried | Stage::Failed => None,
        }
    }
}

/// One pass over the candidates.
struct Round {
    began: Instant,
    /// When an offer or a probe was last answered.
    heard_at: Instant,
    is_wide: bool,
    /// A probe of a network has failed.
    may_be_outage: bool,
}

impl Round {
    fn beginning(began: Instant) -> Self {
        Self { began, heard_at: began, is_wide: false, may_be_outage: false }
    }
}

pub struct Initiator {
    terms: Terms,
    /// Whether the networks can give only one lane, as one end has only one rail on them.
    is_alone: bool,
    /// Whether a pair may be put off after [timeouts](crate::channel::timeouts). That is so in the
    /// first round, if there is another way.
    can_wait: bool,
    /// In the order in which they are tried.
    candidates: Vec<Candidate>,
    /// The acceptor's credit, which of its rails can wait out the silence timeout, and why some have
    /// no link.
    their_credit: u32,
    their_endurance: Vec<bool>,
    their_reasons: Reasons,
    began: Instant,
    round: Round,
    /// The exclusivity of the last pair that timed out.
    slow_class: Option<u8>,
    has_retried: bool,
}

impl Initiator {
    pub fn new<B: Btl>(
        wiring: &mut Wiring<B>,
        contact: Contact,
        their_credit: u32,
        theirs: &[Listing],
    ) -> Self {
        let mut their_reasons = Reasons::default();
        let reasons = [&mut *wiring.reasons, &mut their_reasons];
        let pairs = pairing::pair_up(wiring.rails, (contact.path, theirs), reasons);
        let networks = || pairs.iter().filter(|pair| wiring.is_network(pair.0));
        let is_alone = networks().next().is_none_or(|first| {
            networks().all(|pair| pair.0 == first.0) || networks().all(|pair| pair.1 == first.1)
        });
        Self {
            terms: Terms::new(contact, is_alone, wiring.silence),
            is_alone,
            can_wait: !is_alone,
            candidates: pairs
                .iter()
                .map(|&pair| Candidate { pair, stage: Stage::Untried })
                .collect(),
            their_credit,
            their_endurance: theirs.iter().map(|listing| listing.endures).collect(),
            their_reasons,
            began: now(),
            round: Round::beginning(now()),
            slow_class: None,
            has_retried: false,
        }
    }

    /// Takes the acceptor's card for the pair that is on offer.
    pub fn probe<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        card: Card,
    ) -> Result<Progress, String> {
        let (index, lane) = self.on_offer().ok_or(OUT_OF_TURN)?;
        let linked = match lane.is_living() {
            true => wiring.connect(&lane, self.can_wait, card),
            false => Err(Error::Unreachable("the link failed before its probe".into())),
        };
        match linked {
            Ok(Linked::Probing) => self.candidates[index].stage = Stage::Probing(lane),
            Ok(Linked::Up) => self.candidates[index].stage = Stage::Proven(lane),
            Err(error) => {
                self.fail(wiring, index, &error)?;
                if let Error::TimedOut(_) = error {
                    self.note_timeout(wiring, index);
                }
            }
        }
        self.go_on(wiring)
    }

    pub fn hear_refusal<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        reason: &str,
        may_pass: bool,
    ) -> Result<Progress, String> {
        let (index, mut lane) = self.on_offer().ok_or(OUT_OF_TURN)?;
        wiring.reasons.note_from_peer(lane.rail, reason);
        self.their_reasons.note(lane.remote_rail, reason);
        wiring.rails.disconnect(&mut lane);
        self.candidates[index].stage = Stage::Failed;
        if may_pass {
            self.note_timeout(wiring, index);
        }
        self.go_on(wiring)
    }

    pub fn link_changed<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        link: (RailIndex, Link),
        failure: Option<String>,
    ) -> Result<Progress, String> {
        let is_it = |lane: &mut Lane| lane.is_living() && (lane.rail, lane.link) == link;
        let Some(index) = self.candidates.iter_mut().position(|it| it.lane().is_some_and(is_it))
        else {
            return Ok(Progress::Waiting);
        };
        match (&mut self.candidates[index].stage, failure) {
            (&mut Stage::Probing(lane), None) => self.candidates[index].stage = Stage::Proven(lane),
            (_, None) => {}
            (stage, Some(reason)) => {
                self.round.may_be_outage |= wiring.is_network(link.0);
                if let Stage::Offered(lane) = stage {
                    wiring.reasons.note(lane.rail, reason);
                    wiring.rails.disconnect(lane);
                } else {
                    self.fail(wiring, index, reason)?;
                }
            }
        }
        self.go_on(wiring)
    }

    pub fn abandon<B: Btl>(&mut self, rails: &mut Rails<B>) {
        for mut candidate in self.candidates.drain(..) {
            candidate.lane().into_iter().for_each(|lane| rails.disconnect(lane));
        }
    }

    /// Makes the next offer, or says how long to wait, or ends the round.
    pub fn advance<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        if self.on_offer().is_some() {
            return Ok(Progress::Waiting);
        }
        if now() < self.round.began {
            return Ok(Progress::Until(self.round.began));
        }
        while let Some(index) = self.next_to_offer(wiring) {
            let pair = self.candidates[index].pair;
            match wiring.offer(self.terms, pair) {
                Ok((lane, Card { bytes: card, descriptors })) => {
                    self.candidates[index].stage = Stage::Offered(lane);
                    let Self { is_alone, can_wait, .. } = *self;
                    let offer = Message::Offer { pair, is_alone, can_wait, card };
                    return wiring.say(offer, &descriptors);
                }
                Err(error) => self.fail(wiring, index, error)?,
            }
        }

        let (rails, proven) = (&*wiring.rails, self.proven(wiring.rails));
        let probing = self.pairs_at(|stage| matches!(stage, Stage::Probing(_)));
        let awaited = Vec::from_iter(probing.filter(|&pair| could_join(rails, pair, &proven)));
        let Round { began, heard_at, is_wide, .. } = self.round;
        let lull_ends = heard_at + LULL.max(heard_at.saturating_duration_since(began));
        if awaited.is_empty() {
            if proven.is_empty() { self.pause(wiring) } else { self.finish(wiring, proven) }
        } else if now() < lull_ends {
            Ok(Progress::Until(lull_ends))
        } else if !is_wide {
            self.round.is_wide = true;
            self.advance(wiring)
        } else if self.can_do_without(rails, &awaited, &proven) {
            for (ours, theirs) in awaited {
                wiring.reasons.note(ours, UNANSWERED);
                self.their_reasons.note(theirs, UNANSWERED);
            }
            self.finish(wiring, proven)
        } else {
            Ok(Progress::Waiting)
        }
    }

    fn go_on<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        self.round.heard_at = now();
        self.advance(wiring)
    }

    fn on_offer(&self) -> Option<(usize, Lane)> {
        self.candidates.iter().enumerate().find_map(|(index, it)| match it.stage {
            Stage::Offered(lane) => Some((index, lane)),
            _ => None,
        })
    }

    fn pairs_at(&self, is_wanted: fn(&Stage) -> bool) -> impl Iterator<Item = Pair> {
        self.candidates.iter().filter(move |it| is_wanted(&it.stage)).map(|it| it.pair)
    }

    /// The pairs that would be the lanes, if no other came to work. The most exclusive are first.
    fn proven<B: Btl>(&self, rails: &Rails<B>) -> Vec<Pair> {
        let mut all = Vec::from_iter(self.pairs_at(|stage| matches!(stage, Stage::Proven(_))));
        all.sort_by_key(|pair| Reverse(rails.attributes(pair.0).exclusivity));
        let mut chosen = Vec::new();
        pairing::choose(rails, &mut chosen, all.into_iter());
        chosen
    }

    /// The likeliest pairs of the networks' rails that the `proven` ones leave free.
    fn spares<B: Btl>(&self, rails: &Rails<B>, proven: &[Pair]) -> Vec<Pair> {
        let networks = self.pairs_at(|_| true).filter(|pair| rails.attributes(pair.0).is_network);
        let mut all = proven.to_vec();
        pairing::choose(rails, &mut all, networks);
        all.split_off(proven.len())
    }

    /// Whether the channel can open without knowing if the `awaited` pairs work: each would be a spare
    /// anyway, and is no better than the lanes that would carry the traffic meanwhile.
    fn can_do_without<B: Btl>(&self, rails: &Rails<B>, awaited: &[Pair], proven: &[Pair]) -> bool {
        let class = |pair: &Pair| rails.attributes(pair.0).exclusivity;
        let (spares, best) = (self.spares(rails, proven), proven.first().map(class));
        awaited.iter().all(|pair| spares.contains(pair) && Some(class(pair)) <= best)
    }

    fn next_to_offer<B: Btl>(&self, wiring: &Wiring<B>) -> Option<usize> {
        let mut taken = self.proven(wiring.rails);
        let probing = self.pairs_at(|stage| matches!(stage, Stage::Probing(_)));
        taken.extend(probing.filter(|pair| !self.round.is_wide || !wiring.is_network(pair.0)));
        let is_late = now() - self.began > wiring.connect_timeout / SEARCH_SHARE;
        self.candidates.iter().position(|it| {
            matches!(it.stage, Stage::Untried)
                && !(is_late
                    && self.slow_class == Some(wiring.rails.attributes(it.pair.0).exclusivity))
                && could_join(wiring.rails, it.pair, &taken)
        })
    }

    /// Gives a pair up for a reason that this end has found.
    fn fail<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        index: usize,
        reason: impl Display,
    ) -> Result<(), String> {
        let candidate = &mut self.candidates[index];
        let (pair, lane) = (candidate.pair, candidate.lane().copied());
        candidate.stage = Stage::Failed;
        wiring.reasons.note(pair.0, &reason);
        self.their_reasons.note_from_peer(pair.1, &reason);
        if let Some(mut lane) = lane {
            wiring.rails.disconnect(&mut lane);
            wiring.say(Message::Drop { pair }, &[])?;
        }
        Ok(())
    }

    /// Notes that a pair has timed out. The likeliest of any network's is offered once more, at once:
    /// if a switch was only slow to answer, the other first choices then work too.
    fn note_timeout<B: Btl>(&mut self, wiring: &Wiring<B>, index: usize) {
        self.round.may_be_outage = true;
        self.slow_class = Some(wiring.rails.attributes(self.candidates[index].pair.0).exclusivity);
        let likeliest = self.candidates.iter().position(|it| wiring.is_network(it.pair.0));
        if likeliest == Some(index) && !std::mem::replace(&mut self.has_retried, true) {
            self.candidates[index].stage = Stage::Untried;
        }
    }

    /// Ends a round in which no pair has worked. Another follows if the network may come back.
    fn pause<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        if self.round.may_be_outage && self.round.began - self.began < wiring.silence {
            self.candidates.iter_mut().for_each(|it| it.stage = Stage::Untried);
            self.can_wait = false;
            self.round = Round::beginning(now() + wiring.pause);
            return Ok(Progress::Until(self.round.began));
        }
        let reasons = wiring.reasons.list(wiring.rails);
        let reason = format!("no transport joins the two endpoints ({reasons})");
        // The peer learns of the failure from the hang-up in any case.
        let _ = wiring.say(Message::No { reason: reason.clone() }, &[]);
        Err(reason)
    }

    /// Keeps the `proven` pairs, and the spares beside them.
    fn finish<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        proven: Vec<Pair>,
    ) -> Result<Progress, String> {
        let spares = self.spares(wiring.rails, &proven);
        for &pair in &proven {
            let candidate = self.candidates.extract_if(.., |it| it.pair == pair).next();
            candidate.and_then(|mut it| it.lane().copied()).inspect(|&lane| wiring.keep(lane));
        }
        spares.iter().for_each(|&pair| wiring.keep_spare(pair));
        self.abandon(wiring.rails);

        // A lone link that waits out the silence timeout itself can do without copies.
        let (rail, remote_rail) = proven[0];
        let endures = self.is_alone
            && wiring.rails.attributes(rail).endurance >= wiring.silence
            && self.their_endurance[usize::from(remote_rail.0)];
        let has_failover = wiring.lanes.len() > 1 || (wiring.is_network(rail) && !endures);
        let mut reasons = std::mem::take(&mut self.their_reasons);
        reasons.retain(|rail| proven.iter().all(|pair| pair.1 != rail));
        let (credit, identity) = (wiring.credit, Identity::own(wiring.rails));
        let choice = Choice { credit, identity, proven, spares, has_failover, reasons };
        wiring.say(Message::Done(choice), &[])?;
        Ok(wiring.finish(self.their_credit, has_failover.then_some(self.terms)))
    }
}

/// Whether `pair` would be a lane if it worked, beside the `taken` ones or in place of a less
/// exclusive one.
fn could_join<B: Btl>(rails: &Rails<B>, pair: Pair, taken: &[Pair]) -> bool {
    let class = |pair: &Pair| rails.attributes(pair.0).exclusivity;
    let rivals = taken.iter().copied().filter(|other| class(other) >= class(&pair));
    pairing::has_use(rails, pair, &Vec::from_iter(rivals))
}
