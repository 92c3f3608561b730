//! The last that was seen of a rank's endpoint, which outlives the endpoint and its connections.

use std::fmt::{self, Display, Formatter};

use byway::{Counters, Endpoint, Error, Monitor, Peer, RailChoice};
use serde_json::{Value, json};

/// What is known of the connection to one rank.
#[derive(PartialEq)]
struct Connection {
    choices: Vec<RailChoice>,
    failure: Option<String>,
}

pub struct View {
    monitor: Monitor,
    ranks: Vec<(Peer, Connection)>,
    counters: Counters,
}

impl View {
    pub fn of(endpoint: &Endpoint, members: &[Peer]) -> Self {
        let unknown = |&peer| (peer, Connection { choices: Vec::new(), failure: None });
        let ranks = members.iter().map(unknown).collect();
        Self { monitor: endpoint.monitor(), ranks, counters: endpoint.counters() }
    }

    pub fn update(&mut self) {
        for (peer, connection) in &mut self.ranks {
            match self.monitor.rail_choices(*peer) {
                Ok(choices) => connection.choices = choices,
                Err(error @ (Error::PeerLost { .. } | Error::Unreachable { .. })) => {
                    connection.failure = Some(error.to_string());
                }
                // One end or the other has closed.
                Err(_) => {}
            }
        }
        if let Ok(counters) = self.monitor.counters() {
            self.counters = counters;
        }
    }
}

impl Display for View {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.counters.rails.iter().map(|rail| &*rail.name));
        writeln!(f, "Rails: {}", names.join(", "))?;
        let mut first = 0;
        for alike in self.ranks.chunk_by(|a, b| a.1 == b.1) {
            match alike.len() {
                1 => write!(f, "To rank {first}\n{}", alike[0].1)?,
                len => write!(f, "To ranks {first} to {}\n{}", first + len - 1, alike[0].1)?,
            }
            first += alike.len();
        }
        writeln!(f, "Counters")?;
        counts(f, "protocols", &json!(self.counters.protocols))?;
        self.counters.rails.iter().try_for_each(|rail| counts(f, &rail.name, &json!(rail)))
    }
}

impl Display for Connection {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for RailChoice { rail, remote_rail, state, reason, .. } in &self.choices {
            write!(f, "  {rail:<24} {state}")?;
            remote_rail.iter().try_for_each(|theirs| write!(f, ", to its {theirs}"))?;
            reason.iter().try_for_each(|reason| write!(f, ": {reason}"))?;
            writeln!(f)?;
        }
        match &self.failure {
            Some(failure) => writeln!(f, "  FAILED: {failure}"),
            None if self.choices.is_empty() => writeln!(f, "  not connected"),
            None => Ok(()),
        }
    }
}

/// One line of all the counts that are not zero, a transport's own among them.
fn counts(f: &mut Formatter<'_>, name: &str, counts: &Value) -> fmt::Result {
    let fields = [counts, &counts["transport"]].into_iter().filter_map(Value::as_object).flatten();
    let moved = fields.filter(|(_, count)| count.as_u64().is_some_and(|count| count > 0));
    let words = Vec::from_iter(moved.map(|(name, count)| format!("{name}={count}")));
    writeln!(f, "  {name:<24} {}", if words.is_empty() { "unused".into() } else { words.join(" ") })
}
