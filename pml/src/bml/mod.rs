//! The BTL management layer: which rails serve each peer, and the order of what crosses them.
//!
//! A *rail* is one of the endpoint's BTLs. A *lane* is a rail's link to one peer. A peer's active
//! lanes are those of the most exclusive class that reaches it, quickest first. Eager traffic takes
//! the first, and large transfers are striped over all. Less exclusive networks stand by.

mod control;
mod copies;
mod grant;
mod identity;
mod rails;
mod registry;
mod segments;
mod sequence;
mod wireup;

use byway_btl::{Attributes, Link, Rdma};
pub use control::Control;
#[cfg(test)]
pub use copies::Bounds;
pub use copies::{Copies, Store};
pub use grant::Grant;
pub use identity::Identity;
pub use rails::{Rail, Rails};
pub use registry::Registry;
#[cfg(any(test, feature = "testing"))]
pub use segments::begin_entry;
pub use segments::{find_segment, is_segment_list};
pub use sequence::{Early, Sequence, Turn};
pub use wireup::{Message as WireupMessage, Progress, Terms, Wireup, Wiring};

/// The most BTLs that an endpoint may have.
pub const MAX_RAILS: usize = 32;

/// The most lanes to one peer. A segment for each fits the smallest fragment.
pub const MAX_LANES: usize = 4;

const _: () = assert!(MAX_LANES * segments::MAX_ENTRY <= byway_btl::MIN_EAGER_LIMIT);

/// The epoch of each of a connection's lanes, by its number; see [`crate::failover`].
pub type Epochs = [u32; MAX_LANES];

/// The place of a rail among its endpoint's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RailIndex(pub u8);

/// What part a lane plays. It keeps its place among the connection's lanes even when lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Active,
    /// It carries nothing until every more exclusive lane is lost.
    Standby,
    /// It was lost, and a new link is being tried.
    Trial,
    /// Its link is disconnected.
    Lost,
}

/// One rail's link to one peer.
#[derive(Clone, Copy, Debug)]
pub struct Lane {
    pub rail: RailIndex,
    /// The rail at the peer's end, by which the peer labels its segments.
    pub remote_rail: RailIndex,
    /// What both ends call it. Each has its lanes in an order of its own.
    pub number: u8,
    pub epoch: u32,
    pub link: Link,
    pub standing: Standing,
    /// These two are the least of any of the peer's lanes, so a fragment can be sent again on any.
    pub eager_limit: usize,
    pub max_fragment: usize,
    /// The rail's one-sided access, while the lane is active and until that fails on this link.
    pub rdma: Option<Rdma>,
    /// Operations that the rail has yet to complete.
    pub in_flight: u32,
}

impl Lane {
    /// A lane that has no link yet.
    fn new(rail: RailIndex, remote_rail: RailIndex, declared: &Attributes) -> Self {
        Self {
            rail,
            remote_rail,
            number: 0,
            epoch: 1,
            link: Link(0),
            standing: Standing::Lost,
            eager_limit: declared.eager_limit,
            max_fragment: declared.max_fragment,
            rdma: None,
            in_flight: 0,
        }
    }

    /// Whether it is active or stands by.
    pub fn is_living(&self) -> bool {
        matches!(self.standing, Standing::Active | Standing::Standby)
    }
}

/// Some of a connection's lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneSet(u8);

impl LaneSet {
    /// The active lanes that are wanted.
    pub fn of(lanes: &[Lane], mut wanted: impl FnMut(&Lane) -> bool) -> Self {
        Self::of_any(lanes, |lane| lane.standing == Standing::Active && wanted(lane))
    }

    pub fn of_any(lanes: &[Lane], mut wanted: impl FnMut(&Lane) -> bool) -> Self {
        let chosen = lanes.iter().enumerate().filter(|(_, lane)| wanted(lane));
        Self(chosen.fold(0, |set, (index, _)| set | 1 << index))
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, lane: usize) -> bool {
        self.0 & 1 << lane != 0
    }

    pub fn is_several(self) -> bool {
        self.0.count_ones() > 1
    }

    /// The quickest lane alone.
    pub fn first(self) -> Self {
        Self(self.0 & self.0.wrapping_neg())
    }

    pub fn insert(&mut self, lane: usize) {
        self.0 |= 1 << lane;
    }

    pub fn remove(&mut self, lane: usize) {
        self.0 &= !(1 << lane);
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        self.iter_after(MAX_LANES - 1)
    }

    /// Goes round the lanes, starting with the one after `last`.
    pub fn iter_after(self, last: usize) -> impl Iterator<Item = usize> {
        let round = (1..=MAX_LANES).map(move |step| (last + step) % MAX_LANES);
        round.filter(move |&lane| self.contains(lane))
    }
}
