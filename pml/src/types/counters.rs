//! What an endpoint has done, by protocol and by rail.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A snapshot of an endpoint's counts since it opened.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Counters {
    /// How messages and one-sided operations travelled.
    pub protocols: Protocols,
    /// What each rail carried.
    pub rails: Vec<RailCounters>,
}

/// How often each protocol ran. A rendezvous may use more than one of its three ways.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Protocols {
    /// Messages that a transport took at once, with no descriptor.
    pub inline: u64,
    /// Other messages sent unasked, in one fragment or several.
    pub eager: u64,
    /// Messages announced, to be moved once a receive matched.
    pub rendezvous: u64,
    /// Of those, the ones that would have been eager had there been credit.
    pub short_of_credit: u64,
    /// Announced messages, or parts of them, sent as a pipeline of fragments.
    pub pipelined: u64,
    /// Announced messages, or parts of them, that this endpoint put to the receiver.
    pub rendezvous_put: u64,
    /// Announced messages, or parts of them, that this endpoint got from the sender.
    pub rendezvous_get: u64,
    /// Messages that arrived before their receive.
    pub unexpected: u64,
    /// Fragments that arrived ahead of an earlier one on another rail.
    pub reordered: u64,
    /// Fragments sent again, because their rail failed before they were acknowledged.
    pub resent: u64,
    /// Fragments that arrived a second time after a failover, and were dropped.
    pub duplicates: u64,
    /// RDMA transfers, or parts of them, that were started over because their rail failed.
    pub redone: u64,
    /// One-sided operations that this CPU did on a mapped window.
    pub window_mapped: u64,
    /// One-sided operations, or parts of them, that went by RDMA.
    pub window_rdma: u64,
    /// One-sided operations, or parts of them, that went in fragments.
    pub window_emulated: u64,
    /// Parts of paged transfers that the owner's CPU was asked to copy, beside this one.
    pub window_delegated: u64,
    /// Transfers, or parts of them, that this endpoint had a GPU copy to or from another endpoint on this host.
    pub gpu_ipc: u64,
    /// Transfers, or parts of them, that this endpoint had a card move, with a GPU's memory at either end.
    pub gpu_rdma: u64,
    /// Copies between a GPU and this endpoint's pinned host memory.
    pub gpu_staged: u64,
}

impl Protocols {
    /// Each count, with the name of its field.
    pub(crate) fn named(self) -> Vec<(&'static str, u64)> {
        macro_rules! named {
            ($($field:ident)*) => {{
                let Self { $($field),* } = self;
                vec![$((stringify!($field), $field)),*]
            }};
        }
        named!(
            inline eager rendezvous short_of_credit pipelined rendezvous_put rendezvous_get
            unexpected reordered resent duplicates redone window_mapped window_rdma window_emulated
            window_delegated gpu_ipc gpu_rdma gpu_staged
        )
    }
}

/// What one rail has carried. What a peer moves without this CPU is counted when the peer reports it,
/// which is within about 0.1 s.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RailCounters {
    /// The rail, such as `verbs:mlx5_0`.
    pub name: String,
    /// The links that it has had.
    pub links: u64,
    /// Those that failed.
    pub lost_links: u64,
    /// Those that failed, and whose peers were kept on other rails.
    pub failovers: u64,
    /// Fragments sent.
    pub fragments: u64,
    /// Their header bytes.
    pub header_bytes: u64,
    /// Their payload bytes.
    pub fragment_bytes: u64,
    /// Fragments received.
    pub received_fragments: u64,
    /// Their payload bytes.
    pub received_bytes: u64,
    /// Bytes that this endpoint wrote by RDMA.
    pub put_bytes: u64,
    /// Bytes that it read by RDMA.
    pub get_bytes: u64,
    /// Bytes that peers wrote here by RDMA.
    pub peer_put_bytes: u64,
    /// Bytes that they read from here by RDMA.
    pub peer_get_bytes: u64,
    /// Bytes that left through a mapped window: this endpoint's puts and accumulates, and peers' gets.
    pub mapped_out_bytes: u64,
    /// Bytes that arrived through one: this endpoint's gets, and peers' puts and accumulates.
    pub mapped_in_bytes: u64,
    /// The bytes of large transfers that this endpoint moved, by any means: the traffic that is
    /// striped over rails.
    pub bulk_bytes: u64,
    /// The transport's own counts.
    pub transport: BTreeMap<String, u64>,
}

impl RailCounters {
    /// Adds all but the transport's own counts. It saturates, since some of the numbers are a peer's.
    pub(crate) fn add(&mut self, other: &Self) {
        macro_rules! add {
            ($($field:ident)*) => {
                let Self { $($field,)* name: _, transport: _ } = other;
                $(self.$field = self.$field.saturating_add(*$field);)*
            };
        }
        add!(
            links lost_links failovers fragments header_bytes fragment_bytes received_fragments
            received_bytes put_bytes get_bytes peer_put_bytes peer_get_bytes mapped_out_bytes
            mapped_in_bytes bulk_bytes
        );
    }
}
