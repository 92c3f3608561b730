//! Harnesses that feed the parsers with bytes that no correct peer sends, and their common tools.
//!
//! A harness takes every choice from its input, so it serves as a target in `fuzz/` and as a
//! [seeded] test. It damages what real ends say, since noise alone fails the first check.
//! It panics at a finding, and counts what was accepted, so that a test can tell how deep it went.

use std::time::Instant;

pub use arbitrary::{Result, Unstructured};
use byway_verbs::fake::{Fabric, Model};

use super::bench::PEER;
use super::{End, Record};
pub use crate::control::fuzz::{Relay, address, handshake};
use crate::sm::Sm;
pub use crate::tcp::fuzz::{tcp_cards, tcp_frames};
pub use crate::verbs::fuzz::verbs_frames;
use crate::verbs::{PortOptions, Verbs};
use crate::*;

/// Makes the choices of one run from `input`, and says how much was accepted.
pub type Harness = fn(input: &mut Unstructured) -> Result<usize>;

const PATH: Path = Path::Unix { pid: None };

/// Runs a harness on random inputs that never change, and adds up what it says.
pub fn seeded(runs: u64, harness: Harness) -> usize {
    let run = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; random.usize(..1024)];
        random.fill(&mut bytes);
        let outcome = std::panic::catch_unwind(|| harness(&mut Unstructured::new(&bytes)));
        outcome.unwrap_or_else(|_| panic!("a finding at seed {seed}")).unwrap_or(0)
    };
    (0..runs).map(run).sum()
}

/// True once in `times`, and never when the input has run out.
pub fn one_in(input: &mut Unstructured, times: u8) -> Result<bool> {
    Ok(input.int_in_range(1..=times)? == times)
}

/// Up to `limit` bytes of the input.
pub fn some_bytes<'a>(input: &mut Unstructured<'a>, limit: usize) -> Result<&'a [u8]> {
    let len = input.int_in_range(0..=limit)?;
    input.bytes(len.min(input.len()))
}

/// A number that is small, or close to a power of two, where bounds and overflows are.
pub fn edgy(input: &mut Unstructured) -> Result<u64> {
    let power = 1_u64.unbounded_shl(input.int_in_range(0..=64)?);
    let base = if input.arbitrary()? { power } else { 0 };
    Ok(base.wrapping_add_signed(input.int_in_range(-2..=17)?))
}

/// Makes a few edits to `bytes`.
pub fn mangle(input: &mut Unstructured, bytes: &mut Vec<u8>) -> Result<()> {
    loop {
        let at = input.int_in_range(0..=bytes.len())?;
        let width = 1 << input.int_in_range(0..=3)?;
        let field = bytes.iter_mut().skip(at / width * width).take(width);
        match input.int_in_range(0..=7)? {
            0..=2 => field.zip(edgy(input)?.to_le_bytes()).for_each(|(old, new)| *old = new),
            3 | 4 => {
                let step = input.int_in_range(-8..=8)?;
                field.take(1).for_each(|byte| *byte = byte.wrapping_add_signed(step));
            }
            5 => field.zip(some_bytes(input, 8)?).for_each(|(old, new)| *old = *new),
            6 => drop(bytes.splice(at..at, some_bytes(input, 32)?.iter().copied())),
            _ => drop(bytes.splice(at.., some_bytes(input, 128)?.iter().copied())),
        }
        if !one_in(input, 2)? {
            return Ok(());
        }
    }
}

/// [Mangles](mangle) `bytes` once in `times`.
pub fn sometimes_mangle(input: &mut Unstructured, times: u8, bytes: &mut Vec<u8>) -> Result<()> {
    if one_in(input, times)? { mangle(input, bytes) } else { Ok(()) }
}

/// Damages a fragment as `recipe` says, within what a BTL may deliver.
pub(super) fn mangle_fragment(recipe: &[u8], header: &mut Vec<u8>, payload: &mut Vec<u8>) {
    let Some((choice, recipe)) = recipe.split_first() else { return };
    // An input that runs out only ends the edits.
    let _ = mangle(&mut Unstructured::new(recipe), if choice % 4 == 0 { payload } else { header });
    header.resize(header.len().clamp(1, MAX_HEADER), 0);
}

fn offer<B: Btl>(mut btl: B, role: Role) -> (End<B>, Card) {
    let (link, card) = btl.offer(Contact { peer: PEER, role, path: PATH }).expect("an offer");
    (End { btl, link, record: Record::default() }, card)
}

/// Sends a fragment each way if the link takes it, and says how many arrived.
fn talk<B: Btl>(input: &mut Unstructured, ends: &mut [End<B>; 2]) -> Result<usize> {
    let (header, payload) = (vec![1; input.int_in_range(1..=MAX_HEADER)?], some_bytes(input, 99)?);
    let mut arrived = 0;
    for End { btl, link, record } in ends.iter_mut().filter(|end| end.record.down.is_empty()) {
        if let Sendi::Prepared(ready) = btl.sendi(*link, &header, &mut payload.into(), Urgency::Now)
        {
            // SAFETY: the descriptor is fresh, and the input outlives the link.
            let _posted = unsafe { btl.send(*link, ready, Token(0), Urgency::Now) };
        }
        btl.poll(Instant::now(), record);
        for (header, payload) in record.fragments.drain(..) {
            assert!(header.len() <= MAX_HEADER && payload.len() <= btl.attributes().max_fragment);
            arrived += 1;
        }
    }
    Ok(arrived)
}

/// Links two BTLs by damaged cards, and uses the link if both agree to it.
fn link_by_cards<B: Btl>(input: &mut Unstructured, near: B, far: B) -> Result<usize> {
    let mut locator = far.locator();
    mangle(input, &mut locator)?;
    let _affinity = near.affinity(PATH, &locator);
    let ((near, call), (far, answer)) = (offer(near, Role::Initiator), offer(far, Role::Acceptor));
    let mut ends = [far, near];
    for (end, mut card) in ends.iter_mut().zip([call, answer]) {
        sometimes_mangle(input, 2, &mut card.bytes)?;
        if one_in(input, 16)? {
            card.descriptors.pop();
        }
        if end.btl.connect(end.link, card).is_err() {
            end.btl.disconnect(end.link);
            return Ok(0);
        }
    }
    ends.iter_mut().rev().for_each(End::poll);
    Ok(talk(input, &mut ends)? + talk(input, &mut ends)?)
}

fn sm() -> Sm {
    // SAFETY: the harness passes each card's descriptors to one other end at most.
    unsafe { Sm::open(4) }.expect("shared memory")
}

/// The cards of `sm`.
pub fn sm_cards(input: &mut Unstructured) -> Result<usize> {
    link_by_cards(input, sm(), sm())
}

/// The locators and cards of `verbs`, on the fake provider, which is strict about what it is given.
pub fn verbs_cards(input: &mut Unstructured) -> Result<usize> {
    let fabric =
        Fabric::new([0, 1].map(input.choose(&[Model::roce, Model::infiniband, Model::meagre])?));
    let open = |name| Verbs::open(&fabric, Some(name), &PortOptions::default()).expect("a device");
    link_by_cards(input, open("fake0"), open("fake1"))
}

/// The rings of `sm`, while a peer scribbles on their flags, positions and slots.
pub fn sm_rings(input: &mut Unstructured) -> Result<usize> {
    let ((near, call), (far, answer)) = (offer(sm(), Role::Initiator), offer(sm(), Role::Acceptor));
    let file = call.descriptors.last().expect("the initiator makes the rings");
    let memory = SharedMemory::map(file, 640).expect("the start of the rings");
    let mut ends = [far, near];
    for (end, card) in ends.iter_mut().zip([call, answer]) {
        end.btl.connect(end.link, card).expect("a link");
    }
    let mut arrived = 0;
    while !input.is_empty() {
        arrived += talk(input, &mut ends)?;
        // SAFETY: the memory is mapped, and neither end is running.
        let shared = unsafe { &mut *memory.as_ptr() };
        let mut bytes = shared.to_vec();
        mangle(input, &mut bytes)?;
        shared.iter_mut().zip(bytes).for_each(|(old, new)| *old = new);
    }
    Ok(arrived)
}

/// Two small rails that reach this host, and whose cards carry descriptors.
///
/// # Safety
/// As for [`Sm::open`].
pub unsafe fn two_rails() -> Vec<impl Btl> {
    // SAFETY: passed on to the caller.
    [4, 8].map(|slots| unsafe { Sm::open(slots) }.expect("shared memory")).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_addresses_and_cards_are_refused_or_harmless() {
        assert!(seeded(5000, address) > 1000);
        assert!(seeded(5000, tcp_cards) > 500);
        assert!(seeded(300, sm_cards) > 100);
        assert!(seeded(300, verbs_cards) > 100);
    }

    #[test]
    fn damaged_frames_yield_only_fragments_within_the_limits() {
        assert!(seeded(1000, tcp_frames) > 1000);
        assert!(seeded(5000, verbs_frames) > 5000);
        assert!(seeded(300, sm_rings) > 1000);
    }

    #[test]
    fn a_damaged_handshake_never_admits_an_end_without_the_secret() {
        assert!(seeded(1500, handshake) > 200);
    }
}
