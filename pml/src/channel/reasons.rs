//! Why rails have no link to a peer.

use std::fmt::Display;

use byway_btl::Btl;
use serde::{Deserialize, Serialize};

use super::Rails;
use crate::types::RailIndex;

/// With this many bytes in all, the reasons fit a control message.
const ROOM: usize = 4096;
/// A reason is cut to about this many bytes.
const LONGEST: usize = 400;

/// One reason for each of some rails. The first is kept, as it is that of the rail's likeliest pair.
#[derive(Default, Serialize, Deserialize)]
pub struct Reasons(Vec<(RailIndex, Box<str>)>);

impl Reasons {
    pub fn of(&self, rail: RailIndex) -> Option<&str> {
        self.0.iter().find(|it| it.0 == rail).map(|it| &*it.1)
    }

    /// The reason may be a peer's, so nothing is kept that could flood or steer a terminal.
    pub fn note(&mut self, rail: RailIndex, reason: impl Display) {
        if self.of(rail).is_none() {
            let reason = reason.to_string().replace(char::is_control, " ");
            let used: usize = self.0.iter().map(|it| it.1.len()).sum();
            let len = reason.floor_char_boundary(LONGEST.min(ROOM - used));
            self.0.extend((len > 0).then(|| (rail, reason[..len].into())));
        }
    }

    /// Notes a reason that is in the other end's words.
    pub fn note_from_peer(&mut self, rail: RailIndex, reason: impl Display) {
        self.note(rail, format_args!("at the peer, {reason}"));
    }

    pub fn replace(&mut self, rail: RailIndex, reason: impl Display) {
        self.0.retain(|it| it.0 != rail);
        self.note(rail, reason);
    }

    /// Takes over what the peer has found of our `rails`.
    pub fn adopt<B: Btl>(&mut self, found: Self, rails: &Rails<B>) {
        for (rail, _) in rails.btls() {
            found.of(rail).into_iter().for_each(|reason| self.note(rail, reason));
        }
    }

    pub fn retain(&mut self, mut is_wanted: impl FnMut(RailIndex) -> bool) {
        self.0.retain(|it| is_wanted(it.0));
        self.0.shrink_to_fit();
    }

    /// Each reason after its rail's name, on one line.
    pub fn list<B: Btl>(&self, rails: &Rails<B>) -> String {
        let line = |(rail, reason): &(_, _)| format!("{}: {reason}", rails.attributes(*rail).name);
        Vec::from_iter(self.0.iter().map(line)).join("; ")
    }
}
