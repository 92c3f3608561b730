//! Reports: telling a peer of the traffic that a NIC, the kernel or a mapping has hidden from its CPU.
//!
//! A peer is told before a notification, a detach or a goodbye, and otherwise by a timer that runs only
//! while something is untold. A flush tells nothing, since it need not wake the owner at all.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use byway_btl::Btl;

use super::state::Queued;
use super::{Channel, Channels, Outlet};
use crate::clock::now;
use crate::types::{Peer, Violation, WindowBytes};
use crate::wire::Body;

/// How long traffic stays untold.
const DELAY: Duration = Duration::from_millis(100);

/// When the next reports go.
#[derive(Default)]
pub struct ReportTimer {
    pub(super) due: Option<Instant>,
    /// How many operations had been done on mapped windows when it was last asked.
    mapped: u64,
}

impl ReportTimer {
    pub(super) fn start(&mut self) {
        self.due.get_or_insert_with(|| now() + DELAY);
    }
}

impl Channel {
    fn queue_reports(&mut self, ready_peers: &mut VecDeque<Peer>) {
        while self.is_open()
            && !self.is_closing()
            && let Some(report) = self.next_report()
        {
            self.enqueue(Queued::Control(report, Vec::new()));
            self.schedule(ready_peers);
        }
    }
}

impl Channels {
    /// Counts accesses to a peer's windows that have succeeded.
    pub fn count_accesses(&mut self, peer: Peer, bytes: WindowBytes, is_mapped: bool) {
        if let Some(channel) = self.get(peer).filter(|_| bytes != WindowBytes::default()) {
            channel.count_accesses(bytes, is_mapped);
            self.reports.start();
        }
    }

    /// Queues a report of all that a peer has yet to hear, if there is anything.
    pub fn report(&mut self, peer: Peer) {
        if let Some(channel) = self.peers.channel(peer) {
            channel.queue_reports(&mut self.ready_peers);
        }
    }

    /// Whether it is time to [report to all](Self::report_to_all). Operations on mapped windows cannot
    /// afford to start the timer, so a change in their count, which is `mapped`, does that here.
    pub fn is_time_to_report(&mut self, now: Instant, mapped: u64) -> bool {
        if std::mem::replace(&mut self.reports.mapped, mapped) != mapped {
            self.reports.start();
        }
        self.reports.due.is_some_and(|due| due <= now)
    }

    /// Tells each peer what it has yet to hear. One that has not had room for the last report gets no
    /// other, and the end of its turn starts the timer again.
    #[cold]
    pub fn report_to_all(&mut self) {
        self.reports.due = None;
        let is_report = |queued: &Queued| matches!(queued, Queued::Control(Body::Report { .. }, _));
        for channel in self.peers.channels() {
            if channel.meter.has_news && !channel.queue.iter().any(is_report) {
                channel.queue_reports(&mut self.ready_peers);
            }
        }
    }

    pub fn hear_report(&mut self, peer: Peer, report: Body) -> Result<(), Violation> {
        let is_valid = self.get(peer).is_none_or(|channel| channel.take_report(report));
        is_valid.then_some(()).ok_or(Violation("a report on a rail that it has no lane on"))
    }
}

impl<B: Btl> Outlet<'_, B> {
    /// Sends the last reports, as far as there is room. A goodbye must not wait for them.
    pub(super) fn send_last_reports(&mut self) {
        while let Some(report) =
            self.channel.meter.unsent.take().or_else(|| self.channel.next_report())
        {
            if self.send_control(report).is_err() {
                return self.channel.meter.unsent = Some(report);
            }
        }
    }
}
