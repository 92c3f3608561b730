//! Who is at each end of a connection, in the words that someone looking for a fault needs.

use std::fmt;

use byway_btl::Btl;
use byway_btl::control::Incarnation;
use serde::{Deserialize, Serialize};

use super::{Channels, Rails};
use crate::types::{EndpointName, RailIndex};

/// A peer's names are cut to this many characters in a message.
const LONGEST_NAME: usize = 80;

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

impl Channels {
    /// This endpoint, as its peers name it.
    pub fn own_name<B: Btl>(&self, rails: &Rails<B>) -> EndpointName {
        Identity::own(rails).name(self.address().incarnation())
    }
}

impl fmt::Display for Identity {
    /// Names a peer, and this host too.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} on {}, seen from {}", self.process, tame(&self.host), this_host())
    }
}
