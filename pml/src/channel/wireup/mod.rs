//! Choosing a peer's lanes, by trying them.
//!
//! The acceptor lists its rails. The [initiator] [pairs](pairing) them with its own, and offers one
//! pair after another. It probes each link as soon as the offer is answered, so the probes overlap.
//!
//! ```text
//! acceptor  -> Rails
//! initiator -> Offer       its card               \
//! acceptor  -> Answer      its card, or Refusal    | for each pair
//! initiator -> Drop        whenever a probe fails /
//! initiator -> Done        the pairs to keep, or No
//! ```
//!
//! A rail at either end serves at most one lane, and once one works, lanes of lower exclusivity
//! are tried only to stand by: if both are networks.
//!
//! A network may be down just now. So a pair that fails becomes a *spare*, a lane that starts out
//! lost, if its rails serve no other. And if every probe fails, all are tried again until the silence
//! timeout has passed.

mod acceptor;
mod initiator;
mod message;
mod pairing;
mod wiring;

use std::time::{Duration, Instant};

use byway_btl::control::Frame;
use byway_btl::{Btl, Card, Contact, Link, Path, Role};

use self::acceptor::Acceptor;
use self::initiator::Initiator;
#[cfg(test)]
pub use self::message::Choice;
pub use self::message::Message;
pub use self::pairing::ABSENT;
pub use self::wiring::Wiring;
use super::Rails;
use crate::types::RailIndex;

pub const OUT_OF_TURN: &str = "it sent a control message out of turn";

/// How long a link may get nothing through, when another could take over.
const PATIENCE: Duration = Duration::from_secs(1);

/// What every link of one connection is made with.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub contact: Contact,
    /// See [`Btl::set_patience`].
    pub patience: Duration,
}

impl Terms {
    /// A link that `is_alone` has no other to take over from it, so it waits out the `silence`.
    fn new(contact: Contact, is_alone: bool, silence: Duration) -> Self {
        Self { contact, patience: if is_alone { silence } else { PATIENCE } }
    }
}

/// How far a wire-up has come. Its failure is a sentence that says why.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    Waiting,
    /// If nothing else happens, it is to be [resumed](Wireup::resume) at this time.
    Until(Instant),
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
pub enum Wireup {
    /// An initiator that has yet to hear of the acceptor's rails.
    Calling(Contact),
    Initiator(Initiator),
    Acceptor(Acceptor),
}

impl Wireup {
    pub fn new(contact: Contact) -> Self {
        match contact.role {
            Role::Initiator => Self::Calling(contact),
            Role::Acceptor => Self::Acceptor(Acceptor::new(contact)),
        }
    }

    /// Opens the conversation, once the control channel is established.
    pub fn start<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        match self {
            Self::Acceptor(_) => Acceptor::list_rails(wiring),
            _ => Ok(Progress::Waiting),
        }
    }

    /// Takes the peer's next message.
    pub fn hear<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        frame: Frame,
    ) -> Result<Progress, String> {
        let message = frame.decode().map_err(|error| error.to_string())?;
        let card = |bytes| Card { bytes, descriptors: frame.descriptors };
        match (&mut *self, message) {
            (&mut Self::Calling(contact), Message::Rails { credit, rails, identity }) => {
                *wiring.identity = Some(identity);
                *self = Self::Initiator(Initiator::new(wiring, contact, credit, &rails));
                self.resume(wiring)
            }
            (Self::Initiator(it), Message::Answer { card: bytes }) => it.probe(wiring, card(bytes)),
            (Self::Initiator(it), Message::Refusal { reason, may_pass }) => {
                it.hear_refusal(wiring, &reason, may_pass)
            }
            (Self::Acceptor(it), Message::Offer { pair, is_alone, can_wait, card: bytes }) => {
                it.answer(wiring, pair, is_alone, can_wait, card(bytes))
            }
            (Self::Acceptor(it), Message::Drop { pair }) => Ok(it.drop_trial(wiring.rails, pair)),
            (Self::Acceptor(it), Message::Done(choice)) => it.finish(wiring, choice),
            (Self::Acceptor(_), Message::No { reason }) => Err(reason),
            _ => Err(OUT_OF_TURN.into()),
        }
    }

    /// Takes the news that a link works, or has failed.
    pub fn link_changed<B: Btl>(
        &mut self,
        wiring: &mut Wiring<B>,
        link: (RailIndex, Link),
        failure: Option<String>,
    ) -> Result<Progress, String> {
        match (self, failure) {
            (Self::Initiator(it), failure) => it.link_changed(wiring, link, failure),
            (Self::Acceptor(it), Some(reason)) => Ok(it.lose_link(wiring, link, &reason)),
            _ => Ok(Progress::Waiting),
        }
    }

    /// Does whatever has become due. It may be called at any time.
    pub fn resume<B: Btl>(&mut self, wiring: &mut Wiring<B>) -> Result<Progress, String> {
        match self {
            Self::Initiator(it) => it.advance(wiring),
            _ => Ok(Progress::Waiting),
        }
    }

    /// Disconnects the links that are being tried.
    pub fn abandon<B: Btl>(&mut self, rails: &mut Rails<B>) {
        match self {
            Self::Calling(_) => {}
            Self::Initiator(it) => it.abandon(rails),
            Self::Acceptor(it) => it.abandon(rails),
        }
    }
}
