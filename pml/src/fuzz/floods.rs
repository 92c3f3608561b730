//! Peers whose every fragment is sound, but that ignore their own limits. No harness runs this long.

use std::sync::atomic::Ordering::Relaxed;

use byway_btl::Convertor;
use byway_btl::testing::{Mock, Quirks};

use super::{engine, turn};
use crate::header::Body;
use crate::{Context, Engine, Envelope, Event, MAX_OUTSTANDING, Mode, Peer, Tag};

const BURST: usize = 1000;

/// Repeats `misbehave` at an engine that cannot send. It gives the count at which that one cut the
/// connection, and why.
fn flood(mut misbehave: impl FnMut(&mut Engine<Mock<0>>, Peer)) -> (usize, String) {
    let quirks = [(); 2].map(|()| Quirks { depth: BURST, ..Quirks::default() });
    let [mut rogue, mut victim] = quirks.clone().map(|it| engine(vec![Mock::new(it)], 4096));
    let peer = rogue.add_peer(&victim.address());
    while rogue.is_connected(peer) == Ok(false) {
        turn(&mut victim);
        turn(&mut rogue);
    }
    turn(&mut victim);
    assert!(matches!(victim.next_event(), Some(Event::Joined(_))));
    quirks[1].probe.held.store(true, Relaxed);
    for count in (0..5 * MAX_OUTSTANDING).step_by(BURST) {
        (0..BURST).for_each(|_| misbehave(&mut rogue, peer));
        rogue.progress();
        victim.progress();
        victim.next_call(1, &mut Vec::new());
        if let Some(Event::Left(_, error)) = victim.next_event() {
            return (count, error.to_string());
        }
    }
    panic!("the victim takes it all");
}

#[test]
fn a_peer_that_asks_without_reading_the_answers_is_cut_off() {
    let (count, error) = flood(|rogue, peer| {
        let connection = rogue.state.peers.connection(peer).unwrap();
        let request = zerocopy::transmute!(0_u64);
        connection.reply(Body::Flush { request }, &mut rogue.state.agenda);
    });
    assert!(count >= 4 * MAX_OUTSTANDING && error.contains("reads no answer"), "{count}: {error}");
}

#[test]
fn a_peer_that_piles_calls_behind_an_unfinished_one_is_cut_off() {
    let (count, error) = flood(|rogue, peer| {
        rogue.state.peers.connection(peer).unwrap().operations = 0;
        let call = Context::ACTIVE.envelope(Envelope::new(peer, Tag(1)).synchronous());
        let data = Convertor::contiguous(b"x".as_ptr().cast_mut(), 1);
        // SAFETY: the data is static.
        unsafe { rogue.send(call, data, Mode::Blocking) }.unwrap();
    });
    assert!(count >= 3 * MAX_OUTSTANDING && error.contains("too many calls"), "{count}: {error}");
}
