//! Peers that have the secret, and that an engine must turn away all the same.

use std::time::{Duration, Instant};

use byway_btl::control::{self, ConnectionManager};
use byway_btl::testing::{Mock, Quirks};
use byway_btl::{Btl, Contact, PeerIndex};
use zerocopy::IntoBytes;

use super::{engine, turn};
use crate::channel::{Choice, ControlMessage};
use crate::engine::Engine;
use crate::types::{Event, KeyId, MAX_RAILS, RailIndex, Rights};
use crate::wire::Body;
use crate::wire::key::Head;

/// Well short of the engines' own timeouts.
const PATIENCE: Duration = Duration::from_secs(20);

fn mock() -> Mock<0> {
    Mock::new(Quirks::default())
}

fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        assert!(start.elapsed() < PATIENCE, "the caller was not turned away");
        if let Some(outcome) = step() {
            return outcome;
        }
    }
}

/// Offers and keeps a link for each pair of rails, ours first, and gives why the callee hung up.
fn refusal_of(pairs: &[(u8, u8)]) -> String {
    let mut callee = engine(vec![mock(), mock()], 4096);
    let (address, mut rail) = (callee.core().address(), mock());
    let mut caller =
        ConnectionManager::open(None, callee.core().settings().secret, PATIENCE, PATIENCE).unwrap();
    caller.dial(&address).unwrap();
    until(|| {
        if let Some((peer, control::Event::Established(role, path))) = caller.poll() {
            for &(from, to) in pairs {
                let (_, card) = rail.offer(Contact::new(PeerIndex(0), role, path)).unwrap();
                let (pair, card) = ((RailIndex(from), RailIndex(to)), card.bytes);
                caller
                    .send(
                        peer,
                        &ControlMessage::Offer { pair, is_alone: false, can_wait: false, card },
                        &[],
                    )
                    .unwrap();
            }
            let choice = Choice {
                credit: 0,
                identity: Default::default(),
                proven: pairs.iter().map(|&(from, to)| (RailIndex(from), RailIndex(to))).collect(),
                spares: Vec::new(),
                has_failover: true,
                reasons: Default::default(),
            };
            caller.send(peer, &ControlMessage::Done(choice), &[]).unwrap();
        }
        turn(&mut callee);
        let Ok(Event::Left(_, error)) = callee.core().next_event()? else { return None };
        Some(error.to_string())
    })
}

#[test]
fn an_offer_of_a_rail_that_is_taken_or_past_the_limit_is_refused() {
    let past_the_limit = [vec![(MAX_RAILS as u8, 0)], vec![(0, 2)]];
    let taken = [(0, 0), (1, 0), (0, 1)].map(|second| vec![(0, 0), second]);
    for pairs in past_the_limit.iter().chain(&taken) {
        let error = refusal_of(pairs);
        assert!(error.contains("it offered a rail"), "{pairs:?}: {error}");
    }
}

#[test]
fn a_closing_engine_answers_calls_until_it_has_closed_but_takes_no_new_peer() {
    let call = |callee: &mut Engine<Mock<0>>| {
        let mut caller = engine(vec![mock()], 4096);
        let peer = caller.core().add_peer(&callee.core().address());
        until(|| {
            turn(callee);
            turn(&mut caller);
            caller.core().is_connected(peer).err().map(|error| error.to_string())
        })
    };
    let mut callee = engine(vec![mock()], 4096);
    // A peer that does not answer the goodbye keeps the callee from closing.
    let mut silent = engine(vec![mock()], 4096);
    let peer = callee.core().add_peer(&silent.core().address());
    until(|| {
        turn(&mut silent);
        turn(&mut callee);
        callee.core().is_connected(peer).unwrap().then_some(())
    });
    let closing = callee.core().close();
    let error = call(&mut callee);
    assert!(error.contains("it hung up, so it has closed its endpoint"), "{error}");
    assert!(callee.core().abandon(closing).is_some());
    let error = call(&mut callee);
    assert!(error.contains("does not answer"), "{error}");
}

#[test]
fn a_key_whose_atomics_would_straddle_words_is_refused() {
    let [mut origin, mut owner] = [(); 2].map(|()| engine(vec![mock()], 4096));
    let address = owner.core().address();
    let (peer, caller) =
        (origin.core().add_peer(&address), owner.core().add_peer(&origin.core().address()));
    let (_, op) = origin.core().attach_by_id(peer, KeyId(1)).unwrap();
    let mut head = Head::new(address.incarnation(), KeyId(1), 4, 64, Rights::all());
    head.nic = 0;
    until(|| {
        turn(&mut origin);
        turn(&mut owner);
        owner.core().next_event()
    })
    .unwrap();
    owner.parts().0.channels.post_with(caller, Body::Attached { op }, head.as_bytes().into());
    let outcome = until(|| {
        turn(&mut owner);
        turn(&mut origin);
        origin.core().take(op)
    });
    let cause = origin.core().is_connected(peer).unwrap_err().to_string();
    assert!(outcome.is_err() && cause.contains("a key that was not asked for"), "{cause}");
}
