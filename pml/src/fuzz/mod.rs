//! Harnesses that feed the PML with bytes that no correct peer sends. They follow the rules in
//! [`byway_btl::testing::fuzz`], and damage what real engines say, so they know no wire format.

#[cfg(test)]
mod floods;
mod headers;
mod keys;
#[cfg(test)]
mod refusals;

use std::time::Duration;

use byway_btl::control::Secret;
use byway_btl::testing::fuzz::{Relay, Result, Unstructured, two_rails};
use byway_btl::{Btl, Convertor};

pub use self::headers::headers;
pub use self::keys::keys;
use crate::{Engine, Envelope, Pattern, Settings, Tag};

fn engine<B: Btl>(btls: Vec<B>, credit: u32) -> Engine<B> {
    let (secret, minute) = (Secret::from_phrase(b"fuzz"), Duration::from_secs(60));
    let (incarnation, connect_timeout, silence_timeout) = (None, minute, minute);
    let departed_limit = 1 << 20;
    let settings =
        Settings { incarnation, secret, credit, departed_limit, connect_timeout, silence_timeout };
    // SAFETY: its only peers are the harness's own engines, which lend out no window.
    unsafe { Engine::new(btls, settings) }.expect("an engine")
}

fn turn(engine: &mut Engine<impl Btl>) {
    engine.serve_control();
    engine.progress();
}

/// The messages by which two engines choose their lanes, and a first message over those.
pub fn wireup(input: &mut Unstructured) -> Result<usize> {
    let mut received = [0_u8; 5];
    // SAFETY: an engine gives each card to its peer alone.
    let [mut caller, mut callee] = [(); 2].map(|()| engine(unsafe { two_rails() }, 4096));
    let mut relay = Relay::to(callee.address());
    let peer = caller.add_peer(&relay.address());
    let buffer = Convertor::contiguous(received.as_mut_ptr(), received.len());
    // SAFETY: the buffer outlives the engine, and is read only once the outcome is taken.
    let receive = unsafe { callee.receive(Pattern::ANY, buffer) }.expect("a receive");
    let send = caller.inject(Envelope::new(peer, Tag(1)), b"hello").expect("a send");
    for _ in 0..12 {
        turn(&mut caller);
        relay.serve(input)?;
        turn(&mut callee);
        relay.serve(input)?;
    }
    caller.cut_off(peer);
    assert!(send.is_none_or(|send| caller.take(send).is_some()), "the send never ends");
    let has_arrived = matches!(callee.take(receive), Some(Ok(_)));
    assert!(!has_arrived || received == *b"hello");
    Ok(has_arrived.into())
}

#[cfg(test)]
mod tests {
    use byway_btl::testing::fuzz::seeded;

    #[test]
    fn damaged_headers_touch_no_other_memory_and_leave_no_request_hanging() {
        assert!(seeded(1000, super::headers) > 3000);
    }

    #[test]
    fn a_damaged_key_or_site_leads_nowhere_outside_its_range() {
        assert!(seeded(20_000, super::keys) > 1000);
    }

    #[test]
    fn a_damaged_wire_up_fails_or_carries_the_right_bytes() {
        assert!(seeded(400, super::wireup) > 50);
    }
}
