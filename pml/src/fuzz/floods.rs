//! Peers whose every fragment is sound, but that ignore their own limits. No harness runs this long.

use std::sync::atomic::Ordering::Relaxed;

use byway_btl::testing::{Mock, Quirks};

use super::{engine, turn};
use crate::wire::{Body, Label};
use crate::{Context, Event, MAX_OUTSTANDING, OpId, Tag};

const BURST: usize = 1000;

/// Sends numbered fragments to an engine that cannot send. It gives the count at which that one cut
/// the connection, and why.
fn flood(fragments: fn(usize) -> Vec<Body>) -> (usize, String) {
    let quirks = [(); 2].map(|()| Quirks { depth: 4 * BURST, ..Quirks::default() });
    let [mut rogue, mut victim] = quirks.clone().map(|it| engine(vec![Mock::<0>::new(it)], 4096));
    let peer = rogue.core().add_peer(&victim.core().address());
    while rogue.core().is_connected(peer) == Ok(false) {
        turn(&mut victim);
        turn(&mut rogue);
    }
    turn(&mut victim);
    assert!(matches!(victim.core().next_event(), Some(Ok(Event::Joined(_)))));
    quirks[1].probe.held.store(true, Relaxed);
    for count in (0..5 * MAX_OUTSTANDING).step_by(BURST) {
        let (base, rails) = rogue.parts();
        let mut outlet = base.outlet(rails, peer).unwrap();
        for body in (count..count + BURST).flat_map(fragments) {
            assert!(outlet.send_with(body, Context::ACTIVE, &[]).is_ok());
        }
        rogue.progress();
        victim.progress();
        victim.core().next_call(1, &mut Vec::new());
        if let Some(Ok(Event::Left(_, error))) = victim.core().next_event() {
            return (count + BURST, error.to_string());
        }
    }
    panic!("the victim takes it all");
}

fn id(number: usize) -> OpId {
    zerocopy::transmute!(number)
}

fn rts(number: usize) -> Body {
    let label = Label { tag: Tag(1), len: 1, data: 0, has_data: 0 };
    Body::Rts { label, send: id(number), reach: 0, is_tentative: 1, has_keys: 0 }
}

#[test]
fn a_peer_that_asks_without_reading_the_answers_is_cut_off() {
    let (count, error) = flood(|number| vec![Body::Flush { op: id(number) }]);
    assert!(count >= 4 * MAX_OUTSTANDING && error.contains("reads no answer"), "{count}: {error}");
}

#[test]
fn a_peer_that_offers_more_sends_than_it_may_have_is_cut_off() {
    let (count, error) = flood(|number| vec![rts(number)]);
    assert!(
        count >= MAX_OUTSTANDING && error.contains("too many announcements"),
        "{count}: {error}"
    );
}

#[test]
fn a_peer_that_piles_calls_behind_an_unfinished_one_is_cut_off() {
    // Each but the first is withdrawn once it is in line, so that it counts as an offer no longer.
    let (count, error) = flood(|number| {
        let earlier = number.checked_sub(2 * BURST).filter(|&earlier| earlier > 0);
        let withdrawal = earlier.map(|it| Body::Withdraw { send: id(it), is_final: 1 });
        [rts(number)].into_iter().chain(withdrawal).collect()
    });
    assert!(count >= 3 * MAX_OUTSTANDING && error.contains("too many calls"), "{count}: {error}");
}
