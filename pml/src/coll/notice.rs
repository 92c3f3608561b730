//! Notices: how the failure of a call reaches every member.
//!
//! A member whose call fails closes the group from that call on, and tells its [neighbours]. Each closes the
//! group and tells its own in turn, whether or not its program is in a call. Those who have finished the call may
//! have left, so each also tells the *partners* of the calls that it stops, who could be waiting for it.

use std::collections::BTreeSet;

use super::group::{Group, Rank, loss_of};
use crate::channel::Channels;
use crate::types::{Error, Peer};
use crate::wire::Body;

/// Why a group was closed. Its number on the wire is its place here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A member gave up, or failed for a reason of its own.
    OutOfStep,
    /// The notice's rank is that of a member that was lost, or that has left.
    Lost,
    Left,
    Refused,
    Kinds,
    Roots,
    Types,
    Reductions,
    Lengths,
}

const FAULTS: [(Fault, &str); 9] = [
    (Fault::OutOfStep, "a member's collective timed out or failed, so the group is out of step"),
    (Fault::Lost, ""),
    (Fault::Left, ""),
    (
        Fault::Refused,
        "one member's arguments for a collective were refused, and another's were not",
    ),
    (Fault::Kinds, "the members of a group made different collectives"),
    (Fault::Roots, "the members of a group gave a collective different roots"),
    (Fault::Types, "the members of a group gave a collective different types"),
    (Fault::Reductions, "the members of a group gave a collective different reductions"),
    (Fault::Lengths, "the members of a group gave a collective different lengths"),
];

impl Fault {
    /// The error of a fault that names no member.
    pub const fn error(self) -> Error {
        Error::Misuse(FAULTS[self as usize].1)
    }
}

/// The word that a group is closed from some call on.
#[derive(Clone, Copy, Debug)]
pub struct Notice {
    pub key: u64,
    pub call: u64,
    fault: Fault,
    rank: Rank,
}

impl Notice {
    /// The notice of a call that has failed here, and the error that later calls get.
    pub fn of(group: &Group, (key, call): (u64, u64), error: &Error) -> (Self, Error) {
        let (fault, rank) = match (error, error.gone_peer().and_then(|it| group.rank_of(it))) {
            (Error::PeerLost { .. } | Error::Unreachable { .. }, Some(rank)) => (Fault::Lost, rank),
            (_, Some(rank)) => (Fault::Left, rank),
            (_, None) => {
                let told = FAULTS.iter().find(|(fault, _)| fault.error() == *error);
                (told.map_or(Fault::OutOfStep, |it| it.0), group.rank())
            }
        };
        let is_gone = matches!(fault, Fault::Lost | Fault::Left);
        (Self { key, call, fault, rank }, if is_gone { error.clone() } else { fault.error() })
    }

    pub fn read(body: Body) -> Option<Self> {
        let Body::Notice { group: key, call, rank, fault } = body else { return None };
        Some(Self { key, call, fault: FAULTS.get(usize::from(fault))?.0, rank: Rank(rank) })
    }

    /// The error of the calls that a notice from `teller` ends.
    pub fn error(&self, channels: &mut Channels, group: &Group, teller: Peer) -> Error {
        let peer = group.peer(self.rank).unwrap_or(teller);
        match self.fault {
            Fault::Left => Error::PeerLeft(peer),
            Fault::Lost => loss_of(channels, peer).unwrap_or_else(|| {
                let cause = format!("{teller} says that a collective has missed it").into();
                Error::PeerLost { peer, cause }
            }),
            fault => fault.error(),
        }
    }

    /// Tells this member's neighbours, and these partners. One that cannot be told has lost us, and needs no telling.
    pub fn spread(
        &self,
        channels: &mut Channels,
        group: &Group,
        partners: impl Iterator<Item = usize>,
    ) {
        let Self { key, call, fault, rank: Rank(rank) } = *self;
        // The fault may be that the group has this member's rank wrong.
        let own = channels.own_peer().and_then(|own| group.rank_of(own)).unwrap_or(group.rank());
        let told = neighbours(own.0 as usize, group.members().len()).chain(partners);
        for &peer in BTreeSet::from_iter(told).into_iter().flat_map(|it| group.members().get(it)) {
            // To meet a peer's failure here would count as telling the program of it.
            if channels.failure_of(peer) == Ok(None)
                && channels.connect(peer).is_ok_and(|it| !it.is_closing())
            {
                channels.post(peer, Body::Notice { group: key, call, rank, fault: fault as u8 });
            }
        }
    }
}

/// The ranks that lie a power of two away, either way round. A group's introduction has connected them.
fn neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let around = move |distance| [rank + distance, rank + size - distance].map(|it| it % size);
    super::schedule::doublings(size).flat_map(around)
}
