//! The `verbs` BTL on the strict fake provider: the conformance suite under every odd limit, and
//! what only a provider that counts and can be broken shows.

#[path = "verbs_fake/failures.rs"]
mod failures;
#[path = "verbs_fake/lists.rs"]
mod lists;
#[path = "verbs_fake/memory.rs"]
mod memory;
#[path = "verbs_fake/stalls.rs"]
mod stalls;
#[path = "verbs_fake/traffic.rs"]
mod traffic;

use byway_btl::testing::{Bench, End};
use byway_btl::verbs::{PortOptions, Verbs};
use byway_btl::*;
use byway_verbs::Atomics;
use byway_verbs::fake::{Fabric, Model};

type Pair = Bench<Verbs<Fabric>>;

const PATH: Path = Path::Unix { pid: None };
/// As long as the PML's usual header.
const HEADER: &[u8; 24] = &[7; 24];

fn open(fabric: &Fabric, device: &str) -> Verbs<Fabric> {
    Verbs::open(fabric, Some(device), &PortOptions::default()).unwrap()
}

fn bench(fabric: &Fabric) -> Pair {
    Bench::new(open(fabric, "fake0"), open(fabric, "fake1"), PATH)
}

fn offer(btl: &mut impl Btl, role: Role) -> (Link, Card) {
    btl.offer(Contact::new(PeerIndex(7), role, PATH)).unwrap()
}

/// Joins a bench's ends by one more link, and gives its near and far names.
fn add_link(bench: &mut Bench<impl Btl>) -> (Link, Link) {
    let (near, call) = offer(&mut bench.near().btl, Role::Initiator);
    let (far, answer) = offer(&mut bench.far().btl, Role::Acceptor);
    assert_eq!(bench.far().btl.connect(far, call).unwrap(), Linked::Up);
    assert_eq!(bench.near().btl.connect(near, answer).unwrap(), Linked::Probing);
    assert_eq!(bench.until(|bench| bench.near().record.up.pop()), near);
    (near, far)
}

/// Sends one fragment without polling, unless the link is busy.
fn try_send(btl: &mut impl Btl, link: Link, payload: &[u8], urgency: Urgency) -> bool {
    match btl.sendi(link, HEADER, &mut payload.into(), urgency) {
        Sendi::Sent => true,
        // SAFETY: the descriptor is fresh, and is not in place.
        Sendi::Prepared(ready) => unsafe {
            btl.send(link, ready, Token(0), urgency) == Posted::Done
        },
        Sendi::Busy => false,
    }
}

fn counter(end: &End<Verbs<Fabric>>, name: &str) -> u64 {
    end.btl.counters().into_iter().find(|&(found, _)| found == name).unwrap().1
}

/// Registers memory that is never freed, and gives the local side and the segment.
fn expose(btl: &mut impl Btl, len: usize, access: Access) -> (Local, Vec<u8>) {
    let words = vec![0_u64; len / 8].leak();
    let memory = std::ptr::slice_from_raw_parts_mut(words.as_mut_ptr().cast(), len);
    // SAFETY: the memory is leaked.
    let registration = unsafe { btl.register(Region::new(memory, None, access)) }.unwrap();
    let mut segment = Vec::new();
    btl.segment(registration, &mut segment);
    (Local::new(memory, Some(registration)), segment)
}

const EVERYTHING: Access =
    Access { local_write: true, remote_read: true, remote_write: true, remote_atomic: true };

/// Two devices of one model, with one change.
fn fabric(model: fn(u8) -> Model, change: fn(&mut Model)) -> Fabric {
    Fabric::new([0, 1].map(model).map(|mut model| {
        change(&mut model);
        model
    }))
}

fn rxe(n: u8) -> Model {
    let mut model = Model::roce(n);
    let limits = &mut model.info.limits;
    (limits.inline, limits.completion_depth) = (512, 32_767);
    (limits.initiator_reads, limits.responder_reads) = (128, 128);
    model.info.ports[0].max_message = 8 << 20;
    model
}

/// A card of 400 Gb/s.
fn card(n: u8) -> Model {
    let mut model = Model::roce(n);
    model.info.ports[0].speed = Some(400_000_000_000);
    model
}

fn no_shared_queue(model: &mut Model) {
    model.info.limits.shared_depth = 0;
}

fn one_entry(model: &mut Model) {
    let limits = &mut model.info.limits;
    (limits.send_entries, limits.read_entries, limits.shared_entries) = (1, 1, 1);
}

fn tiny(model: &mut Model) {
    let limits = &mut model.info.limits;
    (limits.queue_depth, limits.shared_depth, limits.completion_depth) = (2, 4, 8);
}

fn short(model: &mut Model) {
    model.info.ports[0].max_message = 4096;
}

fn tiny_and_short(model: &mut Model) {
    tiny(model);
    short(model);
}

conformance!(like_rxe, bench(&fabric(rxe, |_| {})));
conformance!(fast_card, bench(&fabric(card, |_| {})));
conformance!(own_receive_queues, bench(&fabric(card, no_shared_queue)));
conformance!(meagre_own_receive_queues, bench(&fabric(Model::meagre, no_shared_queue)));
conformance!(unlike_cards, bench(&Fabric::new([card(0), rxe(1)])));
conformance!(lid_addressing, bench(&fabric(Model::infiniband, |_| {})));
conformance!(no_inline_data, bench(&fabric(rxe, |model| model.info.limits.inline = 0)));
conformance!(one_scatter_entry, bench(&fabric(rxe, one_entry)));
conformance!(tiny_queues, bench(&fabric(rxe, tiny)));
conformance!(short_messages, bench(&fabric(rxe, short)));
conformance!(no_atomics, bench(&fabric(rxe, |model| model.info.limits.atomics = Atomics::None)));
conformance!(meagre, bench(&fabric(Model::meagre, |_| {})));
conformance!(every_limit_at_once, bench(&fabric(Model::meagre, tiny_and_short)));
