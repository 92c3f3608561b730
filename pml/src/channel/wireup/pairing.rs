//! Which rails of two endpoints may be paired, in what order to try them, and which pairs can be
//! lanes together. It goes by what the rails declare, and by nothing else.

use std::cmp::Reverse;

use byway_btl::{Attributes, Btl, Path};

use super::message::{Listing, Pair};
use super::reaches_self;
use crate::channel::Rails;
use crate::channel::reasons::Reasons;
use crate::types::{MAX_ACTIVE_LANES, MAX_LANES, MAX_RAILS, RailIndex};
use crate::wire::segments;

/// The reason for a rail of whose kind the peer has none.
pub const ABSENT: &str = "the peer does not have it";

/// The pairs that may work, in the order in which to try them. It notes why a rail at either end has
/// no possible partner.
///
/// The *first choices* lead: the likeliest partner for as many rails as possible, with the fastest and
/// nearest pair first. If the network is what it seems, none of the others is tried.
///
/// The transport's affinity counts most. Then a rail goes with the one that has the same place among
/// the peer's of its kind, since a host's nth card is wired to the other hosts' nth. Nearness comes
/// last, or ranks on different sockets would pair their cards across the rails.
pub fn pair_up<B: Btl>(
    rails: &Rails<B>,
    (path, theirs): (Path, &[Listing]),
    [our_reasons, their_reasons]: [&mut Reasons; 2],
) -> Vec<Pair> {
    let listed = || (0..MAX_RAILS as u8).map(RailIndex).zip(theirs);
    let (mut scored, mut refused) = (Vec::new(), Vec::new());
    for (ours, btl) in rails.btls().filter(|(_, btl)| !reaches_self(*btl)) {
        let near = btl.attributes();
        let earlier = rails.btls().take(ours.0.into());
        let place = earlier.filter(|(_, it)| it.attributes().kind == near.kind).count();
        let mut alike = listed().filter(|(_, it)| it.kind == near.kind).enumerate().peekable();
        if alike.peek().is_none() {
            our_reasons.note(ours, ABSENT);
        }
        for (their_place, (rail, far)) in alike {
            let latency = near.latency.saturating_add(far.latency);
            let merit = (near.exclusivity, near.bandwidth.min(far.bandwidth), Reverse(latency));
            match btl.affinity(path, &far.locator) {
                Ok(affinity) => {
                    let odds = (near.exclusivity, affinity, place == their_place);
                    scored.push(((ours, rail), odds, merit));
                }
                Err(error) => refused.push(((ours, rail), error)),
            }
        }
    }
    for (rail, listing) in listed() {
        if rails.btls().all(|(_, btl)| btl.attributes().kind != listing.kind) {
            their_reasons.note(rail, ABSENT);
        }
    }
    for ((ours, rail), error) in refused {
        if scored.iter().all(|(pair, ..)| pair.0 != ours) {
            our_reasons.note(ours, &error);
        }
        if scored.iter().all(|(pair, ..)| pair.1 != rail) {
            their_reasons.note_from_peer(rail, &error);
        }
    }

    scored.sort_by_key(|&(_, odds, merit)| Reverse((odds, merit)));
    let (mut firsts, mut others) = (Vec::new(), Vec::new());
    for (pair, _, merit) in scored {
        match firsts.iter().any(|&(first, _)| share_a_rail(pair, first)) {
            true => others.push(pair),
            false => firsts.push((pair, merit)),
        }
    }
    firsts.sort_by_key(|&(_, merit)| Reverse(merit));
    firsts.into_iter().map(|(pair, _)| pair).chain(others).collect()
}

fn share_a_rail(a: Pair, b: Pair) -> bool {
    a.0 == b.0 || a.1 == b.1
}

/// Whether there is room for a lane on `pair`, `beside` some others. Our rails must exist.
pub fn has_room<B: Btl>(rails: &Rails<B>, pair: Pair, beside: &[Pair]) -> bool {
    let all = || beside.iter().chain([&pair]).map(|it| rails.attributes(it.0));
    let class = rails.attributes(pair.0).exclusivity;
    beside.len() < MAX_LANES
        && !beside.iter().any(|&other| share_a_rail(pair, other))
        && all().filter(|it| it.exclusivity == class).count() <= MAX_ACTIVE_LANES
        && segments::fit_a_fragment(all().filter_map(|it| Some(it.rdma?.segment_len)))
}

/// Whether a lane on one rail leaves a lane on another nothing to do, not even to stand by.
pub fn excludes(one: &Attributes, other: &Attributes) -> bool {
    one.exclusivity > other.exclusivity && !(one.is_network && other.is_network)
}

/// Whether there is room for such a lane, and it would be of any use.
pub fn has_use<B: Btl>(rails: &Rails<B>, pair: Pair, beside: &[Pair]) -> bool {
    let new = rails.attributes(pair.0);
    has_room(rails, pair, beside) && !beside.iter().any(|it| excludes(rails.attributes(it.0), new))
}

/// Adds each of the `pairs` in turn to the `chosen` ones, if it is of use beside them.
pub fn choose<B: Btl>(rails: &Rails<B>, chosen: &mut Vec<Pair>, pairs: impl Iterator<Item = Pair>) {
    for pair in pairs {
        if has_use(rails, pair, chosen) {
            chosen.push(pair);
        }
    }
}
