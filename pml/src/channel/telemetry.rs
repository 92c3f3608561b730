//! Adding the channels' [meters](super::meter) up, and keeping the counts of those that have ended.

use std::collections::VecDeque;
use std::time::Instant;

use byway_btl::Btl;
use byway_btl::control::Incarnation;

use super::identity::Identity;
use super::{Channel, Channels, Rails};
use crate::clock::now;
use crate::types::{
    Activity, Counters, Error, Histogram, LaneTelemetry, Peer, PeerTelemetry, Queues, RailCounters,
    Telemetry, TransferTimes,
};

/// The lost peers that keep their own entries, so that an operator can see who they were.
const MAX_LOST: usize = 32;
/// A shorter transfer is not worth two readings of the clock.
const SHORTEST_TIMED: usize = 64 << 10;

/// The start of a transfer of `len` bytes, if that is long enough to be timed.
pub fn start_timing(len: usize) -> Option<Instant> {
    (len >= SHORTEST_TIMED).then(now)
}

/// What is left of the channels that have ended. Their rails keep the rest.
#[derive(Default)]
pub struct History {
    activity: Activity,
    lost_peers: u64,
    failed_connections: u64,
    lost: VecDeque<(Incarnation, PeerTelemetry)>,
}

impl History {
    /// Notes that a channel has opened, whose entry takes the place of any that its peer had.
    pub(super) fn welcome(&mut self, incarnation: Incarnation) {
        self.lost.retain(|&(lost, _)| lost != incarnation);
    }

    /// Takes over the counts of a channel that has ended with `error`, and has let go of its links.
    pub(super) fn absorb<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        channel: &mut Channel,
        error: &Error,
    ) {
        channel.settle();
        channel.meter.add_to(&mut rails.past);
        self.activity.add(&channel.meter.activity);
        match error {
            Error::PeerLost { cause, .. } if channel.has_broken => {
                self.lost_peers += 1;
                if self.lost.len() == MAX_LOST {
                    self.lost.pop_front();
                }
                let lost = Some(cause.to_string());
                let entry = PeerTelemetry { lost, ..channel.telemetry(rails, Queues::default()) };
                self.lost.push_back((channel.incarnation, entry));
            }
            Error::Unreachable { .. } => self.failed_connections += 1,
            _ => {}
        }
    }
}

impl Channel {
    /// The channel must be settled, and have been open.
    fn telemetry<B: Btl>(&mut self, rails: &Rails<B>, queues: Queues) -> PeerTelemetry {
        // Only an endpoint's channel to itself has been told no identity.
        let own = self.identity.is_none().then(|| Identity::own(rails));
        let identity = self.identity.as_ref().or(own.as_ref()).expect("it has one or the other");
        let lanes = self.lanes.iter().enumerate().map(|(index, lane)| LaneTelemetry {
            rail: lane.rail.0.into(),
            remote_rail: identity.rail(lane.remote_rail),
            state: lane.state(),
            in_flight: self.in_flight.on(index) as u64,
            counters: RailCounters {
                name: rails.attributes(lane.rail).name.clone(),
                ..self.meter.on(lane.rail).clone()
            },
        });
        PeerTelemetry {
            lanes: lanes.collect(),
            peer: Some(self.peer),
            number: self.peer.index().0,
            endpoint: identity.name(self.incarnation),
            lost: None,
            activity: Activity { queues, ..self.meter.activity.clone() },
        }
    }
}

impl Channels {
    /// What each rail has carried.
    pub fn rail_counters<B: Btl>(&mut self, rails: &Rails<B>) -> Vec<RailCounters> {
        let mut counters = rails.past.clone();
        for (counters, (_, btl)) in counters.iter_mut().zip(rails.btls()) {
            counters.name.clone_from(&btl.attributes().name);
            counters.transport.extend(btl.counters().into_iter().map(|(name, n)| (name.into(), n)));
        }
        for channel in self.peers.channels() {
            channel.settle();
            channel.meter.add_to(&mut counters);
        }
        counters
    }

    /// A snapshot around `counters`, which have just been taken. `above` gives the depths of a peer's
    /// queues in the layers above.
    pub fn telemetry<B: Btl>(
        &mut self,
        rails: &Rails<B>,
        counters: Counters,
        mut above: impl FnMut(Peer) -> Queues,
    ) -> Telemetry {
        let (mut totals, mut peers) = (self.history.activity.clone(), Vec::new());
        for channel in self.peers.channels() {
            let (operations, fragments) = (channel.operations as u64, channel.queue.len() as u64);
            let queues = Queues { operations, fragments, ..above(channel.peer) };
            totals.add(&Activity { queues, ..channel.meter.activity.clone() });
            peers.extend(channel.is_open().then(|| channel.telemetry(rails, queues)));
        }
        let connected_peers = peers.len() as u64;
        peers.extend(self.history.lost.iter().map(|(_, entry)| entry.clone()));
        Telemetry {
            endpoint: Identity::own(rails).name(self.address().incarnation()),
            counters,
            totals,
            connected_peers,
            lost_peers: self.history.lost_peers,
            failed_connections: self.history.failed_connections,
            peers,
        }
    }

    /// Records the time of a transfer that has succeeded, if it was timed, in the histogram of its `kind`.
    pub fn record_time(
        &mut self,
        peer: Peer,
        kind: fn(&mut TransferTimes) -> &mut Histogram,
        start: Option<Instant>,
    ) {
        if let Some((start, channel)) = start.zip(self.get(peer)) {
            kind(&mut channel.meter.activity.times).record(now().saturating_duration_since(start));
        }
    }

    /// Counts an operation that has given the program an error. It depended on `peer`.
    pub fn count_failure(&mut self, peer: Peer, error: &Error) {
        let peer = error.gone_peer().unwrap_or(peer);
        if matches!(error, Error::Cancelled | Error::Aborted) {
            return;
        }
        if let Some(channel) = self.get(peer) {
            channel.meter.activity.failed_operations += 1;
        } else {
            self.history.activity.failed_operations += 1;
            let lost = self.history.lost.iter_mut().find(|(_, entry)| entry.peer == Some(peer));
            lost.into_iter().for_each(|(_, entry)| entry.activity.failed_operations += 1);
        }
    }
}
