//! Prometheus's text format.
//!
//! A total and a peer's share of it are different metrics, such as `byway_rail_links_total` and
//! `byway_lane_links_total`. So a sum over either counts nothing twice.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::histogram::BOUNDS;
use super::{Activity, Histogram, PeerTelemetry, Telemetry};
use crate::types::RailCounters;

pub fn render<'a>(snapshots: impl IntoIterator<Item = &'a Telemetry>) -> String {
    let (mut page, mut seen) = (Page::default(), BTreeSet::new());
    for snapshot in snapshots.into_iter().filter(|it| seen.insert(&it.endpoint.id)) {
        page.endpoint(snapshot);
    }
    page.0.into_values().collect()
}

/// What a series is about: how its name starts, and its labels.
#[derive(Clone)]
struct Subject {
    prefix: &'static str,
    labels: String,
}

impl Subject {
    fn with(&self, label: &str, value: impl Display) -> Self {
        let value =
            value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let comma = if self.labels.is_empty() { "" } else { "," };
        Self { prefix: self.prefix, labels: format!("{}{comma}{label}=\"{value}\"", self.labels) }
    }

    fn under(&self, prefix: &'static str) -> Self {
        Self { prefix, ..self.clone() }
    }

    fn line(&self, name: &str, value: impl Display) -> String {
        format!("{}_{name}{{{}}} {value}\n", self.prefix, self.labels)
    }
}

/// The lines of each metric, by its name.
#[derive(Default)]
struct Page(BTreeMap<String, String>);

impl Page {
    fn metric(&mut self, of: &Subject, name: &str, kind: &str, help: &str) -> &mut String {
        let heading = |name: &String| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        self.0.entry(format!("{}_{name}", of.prefix)).or_insert_with_key(heading)
    }

    /// Adds a counter if the name ends as a counter's must, and otherwise a gauge.
    fn add(&mut self, of: &Subject, name: &str, value: u64, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.metric(of, name, kind, help).push_str(&of.line(name, value));
    }

    /// Adds a series for each value of a label.
    fn add_by(&mut self, of: &Subject, [name, label]: [&str; 2], all: &[(&str, u64)], help: &str) {
        all.iter().for_each(|&(which, value)| self.add(&of.with(label, which), name, value, help));
    }

    fn endpoint(&mut self, it: &Telemetry) {
        let of =
            &Subject { prefix: "byway", labels: String::new() }.with("endpoint", &it.endpoint.id);
        let place = of.with("host", &it.endpoint.host).with("process", it.endpoint.process);
        self.add(&place, "endpoint_info", 1, "Where an endpoint is.");
        self.add(of, "connected_peers", it.connected_peers, "Peers that are connected.");
        self.add(of, "lost_peers_total", it.lost_peers, "Connections that broke.");
        let help = "Connections that could not be made.";
        self.add(of, "failed_connections_total", it.failed_connections, help);
        let protocols = &it.counters.protocols.named();
        self.add_by(of, ["protocol_events_total", "event"], protocols, "Uses of each protocol.");
        self.activity(of, &it.totals, true);

        let rails = rail_labels(&it.counters.rails);
        for (label, counters) in rails.iter().zip(&it.counters.rails) {
            let of = &of.under("byway_rail").with("rail", label);
            self.traffic(of, counters);
            for (name, count) in &counters.transport {
                let lines = self.metric(of, "transport", "untyped", "A transport's own figures.");
                lines.push_str(&of.with("name", name).line("transport", count));
            }
        }
        it.peers.iter().for_each(|peer| self.peer(of, peer, &rails));
    }

    fn peer(&mut self, endpoint: &Subject, it: &PeerTelemetry, rails: &[String]) {
        let of = &(endpoint.under("byway_peer").with("peer", it.number))
            .with("peer_host", &it.endpoint.host)
            .with("peer_process", it.endpoint.process)
            .with("peer_endpoint", &it.endpoint.id);
        self.add(of, "up", it.lost.is_none().into(), "1 while connected, and 0 once lost.");
        self.activity(of, &it.activity, false);
        for lane in &it.lanes {
            let rail = rails.get(lane.rail).unwrap_or(&lane.counters.name);
            let of = &of.under("byway_lane").with("rail", rail);
            let part = of.with("remote_rail", &lane.remote_rail).with("state", lane.state);
            self.add(&part, "info", 1, "The part that a lane plays.");
            self.add(of, "in_flight", lane.in_flight, "Operations that the transport has.");
            self.traffic(of, &lane.counters);
        }
    }

    /// A histogram is many series, so one that is empty is left out unless `is_total`.
    fn activity(&mut self, of: &Subject, it: &Activity, is_total: bool) {
        let help = "Operations that ended in an error.";
        self.add(of, "failed_operations_total", it.failed_operations, help);
        for (whose, bytes) in [("ours", it.our_windows), ("theirs", it.their_windows)] {
            self.add_by(
                &of.with("window", whose),
                ["window_bytes_total", "access"],
                &[
                    ("read", bytes.read),
                    ("write", bytes.written),
                    ("accumulate", bytes.accumulated),
                ],
                "Bytes of one-sided operations.",
            );
        }
        let queues = [
            ("operations", it.queues.operations),
            ("fragments", it.queues.fragments),
            ("transfers", it.queues.transfers),
            ("unexpected", it.queues.unexpected),
        ];
        self.add_by(of, ["queue_depth", "queue"], &queues, "What is waiting.");
        let times = &it.times;
        for (kind, times) in
            [("paged", &times.paged), ("rendezvous", &times.rendezvous), ("window", &times.window)]
        {
            if is_total || times.count > 0 {
                self.histogram(&of.with("kind", kind), times);
            }
        }
    }

    fn histogram(&mut self, of: &Subject, it: &Histogram) {
        let lines = self.metric(of, "transfer_seconds", "histogram", "How long transfers took.");
        let counts = it.buckets.iter().map(|bucket| bucket.count).chain(std::iter::repeat(0));
        let buckets = BOUNDS.iter().map(f64::to_string).zip(counts);
        for (bound, count) in buckets.chain([("+Inf".into(), it.count)]) {
            lines.push_str(&of.with("le", bound).line("transfer_seconds_bucket", count));
        }
        lines.push_str(&of.line("transfer_seconds_sum", it.seconds));
        lines.push_str(&of.line("transfer_seconds_count", it.count));
    }

    fn traffic(&mut self, of: &Subject, it: &RailCounters) {
        let sent = [
            ("fragments", it.fragment_bytes),
            ("rdma", it.put_bytes.saturating_add(it.peer_get_bytes)),
            ("mapping", it.mapped_out_bytes),
        ];
        let received = [
            ("fragments", it.received_bytes),
            ("rdma", it.get_bytes.saturating_add(it.peer_put_bytes)),
            ("mapping", it.mapped_in_bytes),
        ];
        let help = "Payload bytes that left, whichever end moved them.";
        self.add_by(of, ["sent_bytes_total", "by"], &sent, help);
        let help = "Payload bytes that arrived, whichever end moved them.";
        self.add_by(of, ["received_bytes_total", "by"], &received, help);
        self.add(of, "sent_fragments_total", it.fragments, "Fragments sent.");
        self.add(of, "received_fragments_total", it.received_fragments, "Fragments received.");
        self.add(of, "links_total", it.links, "Links made.");
        self.add(of, "lost_links_total", it.lost_links, "Links that failed.");
    }
}

/// The rails' names. One that an earlier rail has too is followed by the rail's place.
fn rail_labels(rails: &[RailCounters]) -> Vec<String> {
    let mut taken = BTreeSet::new();
    let label = |(place, rail): (usize, &RailCounters)| {
        let mut label = rail.name.clone();
        while !taken.insert(label.clone()) {
            label = format!("{label}#{place}");
        }
        label
    };
    rails.iter().enumerate().map(label).collect()
}
