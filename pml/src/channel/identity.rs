//! Who is at each end of a connection, in the words that someone looking for a fault needs.

use std::fmt;

use byway_btl::Btl;
use byway_btl::control::Incarnation;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Channel, Channels, Rails};
use crate::types::{EndpointName, Error, Peer, RailIndex};

/// A peer's names are cut to this many characters in a message.
const LONGEST_NAME: usize = 80;
/// Pruning looks at every unread message, so it waits for at least this many peers to go.
const FEWEST_PRUNED: usize = 64;

/// An endpoint's host, process and rails, as it names them itself.
#[derive(Default, Serialize, Deserialize)]
pub struct Identity {
    host: String,
    process: u32,
    rails: Vec<String>,
}

fn this_host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A name that cannot flood or steer a terminal.
fn tame(name: &str) -> String {
    name.chars().take(LONGEST_NAME).flat_map(char::escape_debug).collect()
}

impl Identity {
    pub fn own<B: Btl>(rails: &Rails<B>) -> Self {
        let rails = rails.btls().map(|(_, btl)| btl.attributes().name.clone()).collect();
        Self { host: this_host(), process: std::process::id(), rails }
    }

    pub fn name(&self, incarnation: Incarnation) -> EndpointName {
        let id: u64 = zerocopy::transmute!(incarnation);
        EndpointName { host: tame(&self.host), process: self.process, id: format!("{id:016x}") }
    }

    pub fn rail(&self, rail: RailIndex) -> String {
        self.rails.get(usize::from(rail.0)).map_or("an unnamed rail".into(), |name| tame(name))
    }
}

/// The identities of peers that have gone, for as long as the log may have to speak of them.
#[derive(Default)]
pub struct Names {
    gone: HashMap<Peer, Identity>,
    /// How many were left by the last pruning.
    kept: usize,
}

impl Names {
    pub(super) fn keep(&mut self, peer: Peer, identity: Identity) {
        self.gone.insert(peer, Identity { rails: Vec::new(), ..identity });
    }
}

fn who(peer: Peer, identity: Option<&Identity>) -> String {
    identity.map_or_else(|| peer.to_string(), |identity| format!("{peer} [{identity}]"))
}

impl Channel {
    /// Names the peer in a line of the log, with its host and process if it has given them.
    pub fn who(&self) -> String {
        who(self.peer, self.identity.as_ref())
    }
}

impl Channels {
    /// A number that endpoints have in common if they share a kernel and a network namespace. The host's name is in
    /// it too, since hosts that were restored from one snapshot may differ in nothing else.
    pub fn host(&self) -> u64 {
        let hash = blake3::Hasher::new()
            .update(&self.address().host_id().to_le_bytes())
            .update(this_host().as_bytes())
            .finalize();
        u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
    }

    /// As [`Channel::who`], for a peer that may have gone.
    pub fn who(&mut self, peer: Peer) -> String {
        let given = self.peers.channel(peer).and_then(|channel| channel.identity.as_ref());
        who(peer, given.or(self.names.gone.get(&peer)))
    }

    /// An error as a line of the log. That of a broken connection has the peer's identity already.
    pub fn explain(&mut self, error: &Error) -> String {
        let text = error.to_string();
        let Some(peer) = error.gone_peer() else { return text };
        let (bare, who) = (peer.to_string(), self.who(peer));
        if text.ends_with(&who[bare.len()..]) { text } else { text.replacen(&bare, &who, 1) }
    }

    /// Now and then, drops the identities of the peers that are forgotten and have left nothing behind.
    /// `unread` counts the unread messages of each peer.
    pub fn prune_names(&mut self, unread: impl FnOnce() -> HashMap<Peer, u64>) {
        let Self { names, peers, log, .. } = self;
        if names.gone.len() >= 2 * names.kept + FEWEST_PRUNED {
            let unread = unread();
            names.gone.retain(|peer, _| {
                peers.known(*peer).is_ok() || unread.contains_key(peer) || log.is_undelivered(*peer)
            });
            names.kept = names.gone.len();
        }
    }
}

impl fmt::Display for Identity {
    /// Names a peer, and this host too.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} on {}, seen from {}", self.process, tame(&self.host), this_host())
    }
}
