//! Broken queue pairs, devices and peers: what is reported, and what survives.

use std::time::{Duration, Instant};

use byway_verbs::{
    CompletionQueue, Device, Event, Operation, Payload, ProtectionDomain, QpAddress, QueuePair,
    QueuePairConfig, ReceiveCapacity, Receives, SendCapacity, SendFlags,
};
use zerocopy::{FromBytes, IntoBytes};

use super::*;

/// Disconnects the next link that goes down, and gives it and the error's text.
fn next_failure(end: &mut End<Verbs<Fabric>>) -> (Link, String) {
    let (link, error) = end.next_failure();
    end.btl.disconnect(link);
    (link, error.to_string())
}

#[test]
fn a_failed_queue_pair_takes_down_only_its_link_after_what_it_received() {
    for change in [|_: &mut Model| {}, no_shared_queue] {
        fail_one_of_two_links(fabric(rxe, change));
    }
}

#[test]
fn a_failed_reader_takes_down_its_link() {
    let fabric = fabric(card, |_| {});
    let mut bench = bench(&fabric);
    assert!(fabric.fail_queue_pair(fabric.queue_pairs("fake0")[1]));
    assert!(next_failure(bench.near()).1.starts_with("fake0: queue pair"));
    assert_eq!(fabric.queue_pairs("fake0"), []);
}

fn fail_one_of_two_links(fabric: Fabric) {
    let mut bench = bench(&fabric);
    let (near, far) = add_link(&mut bench);
    for _ in 0..2 {
        for _ in 0..12 {
            assert!(try_send(&mut bench.near().btl, near, &[1; 500], Urgency::Now));
        }
        bench.near().poll();
    }
    assert!(fabric.fail_queue_pair(fabric.queue_pairs("fake1")[1]));
    let (link, error) = next_failure(bench.far());
    assert!(link == far && error.starts_with("fake1: queue pair"), "{error}");
    assert_eq!(bench.far().record.fragments.drain(..).count(), 24);
    bench.send(b"alive", Source::EMPTY, Urgency::Now);
    assert_eq!(bench.receive().0, b"alive");
}

#[test]
fn an_unreachable_probe_gives_link_down() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    let (near, _) = offer(&mut bench.near().btl, Role::Initiator);
    let (far, card) = offer(&mut bench.far().btl, Role::Acceptor);
    bench.far().btl.disconnect(far);
    assert_eq!(bench.near().btl.connect(near, card).unwrap(), Linked::Probing);
    let (link, error) = next_failure(bench.near());
    assert!(link == near && error.contains("fake0") && error.contains("retries exceeded"));
}

#[test]
fn a_probe_that_the_device_never_gives_up_has_a_deadline() {
    let fabric = fabric(rxe, |_| {});
    let mut patient = PortOptions::default();
    patient.retry_exponent = Some(31);
    let near = Verbs::open(&fabric, Some("fake0"), &patient).unwrap();
    let mut bench = Bench::new(near, open(&fabric, "fake1"), PATH);
    let (_, card) = offer(&mut bench.far().btl, Role::Acceptor);
    let End { btl, record, .. } = bench.near();
    let (link, _) = offer(btl, Role::Initiator);
    assert_eq!(btl.connect(link, card).unwrap(), Linked::Probing);
    let Armed::Until(Some(deadline)) = btl.arm() else { panic!("a probe sets a timer") };
    assert!(deadline < Instant::now() + Duration::from_secs(10));
    btl.poll(deadline, record);
    assert!(matches!(record.down[..], [(down, Error::Unreachable(_))] if down == link));
}

#[test]
fn port_and_device_events_take_down_every_link() {
    let events = [Event::PortDown(1), Event::CompletionQueueOverrun, Event::DeviceFailed];
    for (event, recovers) in events.into_iter().zip([true, false, false]) {
        let fabric = fabric(rxe, |_| {});
        let mut bench = bench(&fabric);
        add_link(&mut bench);
        fabric.raise("fake0", Event::PortDown(2));
        assert_eq!(bench.near().btl.arm(), Armed::Until(None));
        fabric.raise("fake0", event);
        for _ in 0..2 {
            let (_, error) = next_failure(bench.near());
            assert!(error.starts_with(&format!("fake0: {event} (likely cause")), "{error}");
        }
        let contact = Contact::new(PeerIndex(7), Role::Initiator, PATH);
        assert_eq!(bench.near().btl.offer(contact).is_ok(), recovers);
    }
}

#[test]
fn a_port_refuses_new_links_while_its_address_is_not_the_one_it_was_opened_with() {
    let fabric = fabric(Model::infiniband, |_| {});
    let mut btl = open(&fabric, "fake0");
    let own = btl.device().port().lid;
    let mut offer_at = |lid| {
        fabric.reassign("fake0", lid);
        let _ = btl.arm();
        btl.offer(Contact::new(PeerIndex(7), Role::Initiator, PATH)).map(drop)
    };
    let refusal = offer_at(byway_verbs::Lid(99)).unwrap_err().to_string();
    assert!(refusal.contains("its LID, GID or partition has changed"), "{refusal}");
    offer_at(own).unwrap();
}

#[test]
fn a_revoked_key_fails_the_link_at_both_ends_with_the_cause() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    let (theirs, segment) = expose(&mut bench.far().btl, 64, EVERYTHING);
    bench.far().btl.revoke(theirs.registration.unwrap());
    let (local, _) = expose(&mut bench.near().btl, 64, EVERYTHING);
    let End { btl, link, .. } = bench.near();
    // SAFETY: the memory is leaked, and the device checks the key.
    let _ = unsafe { btl.put(*link, local, Remote::new(&segment, 0), Token(0)) };
    assert!(next_failure(bench.near()).1.contains("wrong or revoked"));
    assert!(next_failure(bench.far()).1.contains("misused a key"));
}

#[test]
fn a_key_that_cannot_be_revoked_takes_down_every_link() {
    let fabric = fabric(rxe, |_| {});
    let mut bench = bench(&fabric);
    let (local, _) = expose(&mut bench.near().btl, 64, EVERYTHING);
    fabric.refuse_deregistration(true);
    bench.near().btl.revoke(local.registration.unwrap());
    assert!(next_failure(bench.near()).1.contains("cannot deregister"));
}

#[test]
fn a_misaligned_atomic_is_refused_and_the_link_survives() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    let (_, segment) = expose(&mut bench.far().btl, 64, EVERYTHING);
    let (End { btl, link, .. }, at) = (bench.near(), Remote::new(&segment, 4));
    // SAFETY: the memory is leaked and registered.
    assert!(unsafe { btl.atomic(*link, Atomic::FetchAdd(1), at, Token(0)) }.is_err());
    bench.send(b"alive", Source::EMPTY, Urgency::Now);
    assert_eq!(bench.receive().0, b"alive");
}

#[test]
fn a_malformed_card_is_refused() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    let good = offer(&mut bench.far().btl, Role::Initiator).1.bytes;
    let btl = &mut bench.near().btl;
    for bytes in [vec![], good[1..].to_vec(), vec![0; good.len()], vec![0xff; good.len()]] {
        let (link, _) = offer(btl, Role::Acceptor);
        assert!(btl.connect(link, Card { bytes, descriptors: Vec::new() }).is_err());
        btl.disconnect(link);
    }
}

/// Links the near end to a bare queue pair, which sends a message twice. With `is_sending`, the
/// near end runs out of room before it polls. Gives the number of fragments delivered, and the
/// failure.
fn receive_raw(message: &[u8], immediate: Option<u32>, is_sending: bool) -> (usize, String) {
    let fabric = fabric(rxe, |_| {});
    let mut bench = bench(&fabric);
    let device = Device::open(&fabric, Some("fake1"), &PortOptions::default()).unwrap();
    let completions = CompletionQueue::new(&device, 128).unwrap();
    let config = QueuePairConfig::new(
        &completions,
        SendCapacity { depth: 2, entries: 1, inline: 256 },
        Receives::Own(ReceiveCapacity { depth: 1, entries: 1 }),
    );
    let mut qp = QueuePair::new(&ProtectionDomain::new(&device).unwrap(), &config).unwrap();
    let (link, mut card) = offer(&mut bench.near().btl, Role::Acceptor);
    qp.connect(&QpAddress::read_from_prefix(&card.bytes).unwrap().0).unwrap();
    qp.address().write_to_prefix(&mut card.bytes).unwrap();
    bench.near().btl.connect(link, card).unwrap();
    for _ in 0..2 {
        let send = Operation::Send { data: Payload::Inline(&[message]), immediate };
        qp.post(0, SendFlags::empty(), send).unwrap();
    }
    let End { btl, link: other, .. } = bench.near();
    while is_sending && try_send(btl, *other, b"flood", Urgency::Now) {}
    let (down, error) = next_failure(bench.near());
    assert_eq!(down, link);
    (bench.near().record.fragments.len(), error)
}

#[test]
fn a_malformed_frame_fails_its_link_and_nothing_after_it_is_delivered() {
    let long_header = [&[129, 0, 0, 0], &[0; 129][..]].concat();
    const LIST: u32 = 1 << 31;
    let cases: [(&[u8], _, _); 11] = [
        (&[], Some(LIST | 1), 0),
        (&[1], Some(LIST), 0),
        (&[2, 0, 0, 0, 9], Some(LIST), 0),
        (&[1, 0, 0, 0, 9, 1, 0, 255, 255, 9], Some(LIST), 1),
        (&[0, 0, 1, 0, 9], Some(LIST), 0),
        (&long_header, Some(LIST), 0),
        (&[1, 0, 0, 0, 9], Some(LIST | 1), 0),
        (&[], Some(0), 0),
        (&HEADER[1..], Some(0), 0),
        (HEADER, Some(1), 0),
        (&[1, 0, 0, 0, 9], None, 0),
    ];
    for (message, immediate, delivered) in cases {
        for is_sending in [false, true] {
            let (received, error) = receive_raw(message, immediate, is_sending);
            assert!(
                received == delivered && error.starts_with("the peer sent"),
                "{message:?}: {error}"
            );
        }
    }
}
