//! Harnesses that feed the PML with bytes that no correct peer sends. They follow the rules in
//! [`byway_btl::testing::fuzz`], and damage what real engines say, so they know no wire format.

#[cfg(test)]
mod floods;
mod headers;
mod keys;
#[cfg(test)]
mod refusals;

use std::time::Duration;

use byway_btl::control::{ConnectionManager, Secret};
use byway_btl::testing::fuzz::{Relay, Result, Unstructured, two_rails};
use byway_btl::{Btl, Convertor};

pub use self::headers::headers;
pub use self::keys::keys;
use crate::engine::Engine;
use crate::{Envelope, Loan, Mode, Pattern, Settings, Started, Tag};

fn engine<B: Btl>(btls: Vec<B>, credit: u32) -> Engine<B> {
    let (secret, minute) = (Secret::from_phrase(b"fuzz"), Duration::from_secs(60));
    let settings = Settings {
        incarnation: None,
        secret,
        credit,
        departed_limit: 1 << 20,
        connect_timeout: minute,
        silence_timeout: minute,
        close_timeout: minute,
    };
    let control = ConnectionManager::open(None, secret, minute, minute).expect("a listener");
    Engine::new(btls, settings, Box::new(control)).expect("an engine")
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
    let mut relay = Relay::to(callee.core().address());
    let peer = caller.core().add_peer(&relay.address());
    let buffer = Convertor::contiguous(received.as_mut_ptr(), received.len());
    // SAFETY: the buffer outlives the engine, and is read only once the outcome is taken.
    let receive =
        unsafe { callee.core().receive(Pattern::ANY, buffer, Loan::Firm) }.expect("a receive");
    let (envelope, data) =
        (Envelope::new(peer, Tag(1)), Convertor::contiguous(b"hello".as_ptr().cast_mut(), 5));
    // SAFETY: the data is static.
    let send = unsafe { caller.core().send(envelope, data, Mode::Inject, Loan::Firm) };
    let Ok(Started::Pending(send)) = send else { panic!("a first send waits for its channel") };
    for _ in 0..12 {
        turn(&mut caller);
        relay.serve(input)?;
        turn(&mut callee);
        relay.serve(input)?;
    }
    caller.core().cut_off(peer);
    assert!(caller.core().take(send).is_some(), "the send never ends");
    let has_arrived = matches!(callee.core().take(receive), Some(Ok(_)));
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
