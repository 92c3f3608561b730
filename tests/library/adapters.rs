//! What an adapter such as the libfabric provider needs: injected and confirmed sends, a queue of
//! outcomes, and keys by id.

use byway::{Envelope, Error, Event, Op, Rights, Source, Tag};
use byway_btl::{Convertor, Placement};
use byway_pml::{Atomics, KeyId, Loan, Memory, Mode};

use crate::rig::{MOMENT, Network, Side, assert_fails, noise, worker};

on_every_btl!(
    an_injected_buffer_is_free_at_once,
    a_confirmed_send_completes_with_no_receive,
    a_key_can_be_fetched_by_its_id_until_it_is_revoked,
);

fn inject(side: &Side, bytes: &[u8]) -> byway::Result<()> {
    let (envelope, data) = (side.tag(0).into(), Source::from(bytes).convertor());
    worker(side).with(|core| {
        // SAFETY: an injected send needs its data only for the call.
        let started = unsafe { core.send(envelope, data, Mode::Inject, Loan::Firm) }?;
        core.forget(Ok(started));
        Ok(())
    })?
}

fn an_injected_buffer_is_free_at_once(network: Network) {
    let [near, far] = &network.pair();
    // The first ones go at once, perhaps in place, and the later ones find the link full.
    let lengths = [[network.lengths()[1]; 40].to_vec(), network.lengths().repeat(3)].concat();
    for &len in &lengths {
        let mut bytes = noise(len);
        inject(near, &bytes).unwrap();
        std::hint::black_box(&mut bytes).fill(0);
    }
    lengths.into_iter().for_each(|len| far.expect(0, len));
}

#[test]
fn injection_is_refused_while_too_much_is_copied() {
    let ([near, far], bytes) = (&Network::sm().pair(), noise(1 << 20));
    (0..64).for_each(|_| inject(near, &bytes).unwrap());
    assert_eq!(inject(near, &bytes), Err(Error::Backlog(near.peer)));
    (0..64).for_each(|_| far.expect(0, bytes.len()));
    far.carry(near, 8);
    inject(near, &bytes).unwrap();
    far.expect(0, bytes.len());
}

fn a_confirmed_send_completes_with_no_receive(network: Network) {
    let [near, far] = &network.pair();
    for (count, &len) in (1..).zip(&network.lengths()[..3]) {
        near.send(Envelope::from(near.tag(0)).confirmed(), &noise(len)).unwrap();
        // Looking at the counters does not poll.
        assert_eq!(far.protocols().unexpected, count);
        far.expect(0, len);
    }
    let both = Envelope::from(near.tag(0)).synchronous().confirmed();
    assert_eq!(near.within(MOMENT).send(both, "unread"), Err(Error::TimedOut));
}

#[test]
fn a_send_is_confirmed_by_a_peer_that_closes_as_soon_as_it_has_received() {
    for _ in 0..20 {
        Network::sm().duet(|side, is_sender| {
            side.ping_pong(is_sender, 1);
            match is_sender {
                true => side.send(Envelope::from(side.tag(0)).confirmed(), &noise(8)).unwrap(),
                false => side.expect(0, 8),
            }
        });
    }
}

#[test]
fn queued_outcomes_come_once_each_in_the_order_of_completion() {
    let [near, far] = &Network::sm().pair();
    near.send(near.tag(3), "").unwrap();
    far.probe(far.tag(3)).unwrap();
    let receives = [0, 1, 2, 3].map(|tag| {
        let mut entered = worker(far).enter().unwrap();
        // SAFETY: an empty buffer cannot dangle.
        let id =
            unsafe { entered.core().receive(far.tag(tag).into(), Convertor::EMPTY, Loan::Firm) }
                .unwrap();
        entered.core().queue_outcome(id);
        id
    });
    worker(far).enter().unwrap().core().cancel(receives[1]);
    [2, 0].into_iter().for_each(|tag| near.send(near.tag(tag), "").unwrap());
    for (n, expected) in
        [(3, Ok(Tag(3))), (1, Err(Error::Cancelled)), (2, Ok(Tag(2))), (0, Ok(Tag(0)))]
    {
        let (id, outcome) = worker(far).wait(|core| core.next_finished()).unwrap();
        assert_eq!((id, outcome.map(|status| status.tag)), (receives[n], expected));
    }
    near.carry(far, 8);
    assert_eq!(worker(far).enter().unwrap().core().next_finished(), None);
}

#[test]
fn a_kept_guest_can_be_added_and_heard_after_it_has_left() {
    let network = Network::sm();
    let host = network.open(0);
    worker(&host).enter().unwrap().core().keep_guests();
    let guest = Side::facing(network.open(1), &host.address());
    let address = guest.address();
    guest.say(8);
    drop(guest);
    while !matches!(host.event().unwrap(), Event::Left(..)) {}
    Side::facing(host, &address).hear(8);
}

fn a_key_can_be_fetched_by_its_id_until_it_is_revoked(network: Network) {
    let [near, far] = &network.pair();
    let (window, data) = (far.window(100_008).unwrap(), noise(100_000));
    let key = window.key(8.., Rights::READ | Rights::WRITE).unwrap();
    assert_fails(near.attach_by_id(near.peer, !key.id()), &["never made it"]);

    let remote = near.attach_by_id(near.peer, key.id()).unwrap();
    assert_eq!(remote.size(), data.len());
    near.put(&remote, 0, &data).unwrap();
    near.flush(near.peer).unwrap();
    let mut found = vec![0_u8; data.len()];
    window.read(8, &mut found).unwrap();
    assert!(found == data);
    let is_direct = network.attributes.rdma.is_some_and(|rdma| rdma.put);
    assert_eq!(near.protocols().window_emulated == 0, is_direct);
    assert_eq!(near.fetch_op(&remote, 0, Op::Sum, 1_u8), Err(Error::Forbidden(Rights::ATOMIC)));

    far.revoke(&key).unwrap();
    assert_fails(near.attach_by_id(near.peer, key.id()), &["revoked it"]);
}

#[test]
fn a_chosen_id_names_one_key_at_a_time() {
    let ([near, far], id) = (&Network::sm().pair(), KeyId(7));
    let memory = Memory::allocate(16, Placement::default(), Atomics::Lock).unwrap().into();
    let open =
        |len| worker(far).enter().unwrap().core().open_key(Some(id), &memory, 0..len, Rights::READ);
    for len in [8, 16] {
        open(len).unwrap();
        assert_fails(open(4), &["another key has that id"]);
        let remote = near.attach_by_id(near.peer, id.0).unwrap();
        assert_eq!(remote.size(), len);
        worker(far).run(|core, _| core.revoke(&[id])).unwrap();
    }
}
