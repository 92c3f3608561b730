//! Paged transfers: what they move, what they refuse, and how they end early.

use byway::{
    Address, Endpoint, Error, Event, LayoutError, Pages, Paging, RemoteWindow, Rights, Strided,
    Tag, Transfer, Window,
};
use byway_btl::testing::Quirks;
use byway_verbs::fake::{Fabric, Model};
use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};

use crate::rig::isolation::{alone, apart_until_killed};
use crate::rig::{
    MOMENT, Network, Side, Victim, assert_fails, eventually, heap, mock, noise, verbs,
};

on_every_btl!(
    pages_of_any_size_and_layout_move_exactly,
    ranges_of_several_windows_move_before_their_notification,
    an_aborted_transfer_touches_nothing_more_and_the_peer_is_kept,
);
on!([sm, tcp, roce]:
    a_transfer_that_is_refused_moves_nothing,
    a_transfer_that_is_dropped_keeps_its_windows_and_notifies_before_a_goodbye,
    a_window_is_lent_only_between_transfers,
);
on!([sm, tcp]:
    a_stopped_owner_holds_up_no_timeout,
    an_abort_does_not_wait_behind_messages_to_a_stopped_owner,
    a_hundred_dead_owners_each_give_an_error_and_leave_nothing,
    a_hundred_dead_origins_each_let_go_of_the_key_and_leave_nothing,
);

type Heap = Window<Vec<u8>>;

fn window_of(endpoint: &Endpoint, bytes: Vec<u8>) -> Heap {
    endpoint.window_from(bytes, Default::default()).unwrap()
}

fn attach<B>(origin: &Endpoint, window: &Window<B>) -> RemoteWindow {
    origin.attach(window.key(.., Rights::READ | Rights::WRITE).unwrap().as_bytes()).unwrap()
}

fn contents<B>(window: &Window<B>) -> Vec<u8> {
    let mut bytes = vec![0; window.size()];
    window.read(0, &mut bytes).unwrap();
    bytes
}

fn transfer<'a, B>(
    is_read: bool,
    local: &'a Window<B>,
    remote: &'a RemoteWindow,
    pages: &'a Pages,
) -> Transfer<'a> {
    if is_read {
        Transfer::read(local, remote, pages)
    } else {
        Transfer::write(local, remote, pages)
    }
}

/// All the pages of two windows of `size` bytes, of which no two are neighbours at both ends.
fn reversed(size: usize, page: usize) -> Pages {
    let (paging, ours) = (Paging::new(page), Vec::from_iter(0..size / page));
    Pages::by_index((&paging, &ours), (&paging, &Vec::from_iter(ours.iter().rev().copied())))
        .unwrap()
}

/// How one end has its pages, each of which is some equal blocks.
#[derive(Clone, Copy, Debug)]
enum Form {
    Whole,
    /// Each of this many layers has a block of every page.
    Layers(usize),
    /// The page is every other head of a wider one, in two layers.
    Heads(usize),
}

impl Form {
    /// The paging of `count` pages, and the offset of each block of the first.
    fn lay_out(self, page: usize, count: usize) -> (Paging, usize, Vec<usize>) {
        let (block, stride, levels) = match self {
            Self::Whole => (page, page, [(1, 0); 2]),
            Self::Layers(n) => (page / n, page / n, [(n, count * page / n), (1, 0)]),
            Self::Heads(n) => (page / n / 2, page, [(n, page / n), (2, count * page)]),
        };
        let [(inner, near), (outer, far)] = levels;
        let blocks = (0..outer * inner).map(|at| 24 + at / inner * far + at % inner * near);
        (
            Paging::strided(24, stride, &Strided::of::<u8>(block, &levels).unwrap()),
            stride,
            blocks.collect(),
        )
    }
}

fn pages_of_any_size_and_layout_move_exactly(network: Network) {
    use Form::*;
    let ([near, far], mut rng) = (network.pair(), Rng::with_seed(1));
    for (page, room, forms) in [
        (1, 3000, [Whole, Whole]),
        (4096, 900, [Whole, Whole]),
        (3 << 19, 2, [Whole, Whole]),
        (16 << 10, 200, [Layers(4), Layers(4)]),
        (16 << 10, 100, [Layers(8), Layers(2)]),
        (8192, 50, [Whole, Heads(64)]),
        (2048, 3, [Heads(1024), Layers(16)]),
    ] {
        for (is_read, is_shuffled) in [(true, true), (true, false), (false, true), (false, false)] {
            let (size, count) = (24 + 2 * room * page, room - room / 3);
            let indices = [0, 1].map(|turn| {
                let mut all = Vec::from_iter(0..room as i32);
                if is_shuffled {
                    rng.shuffle(&mut all)
                } else {
                    all.rotate_left(turn)
                }
                all[..count].to_vec()
            });
            let layouts = forms.map(|form| form.lay_out(page, room));
            let pages = Pages::by_index((&layouts[0].0, &indices[0]), (&layouts[1].0, &indices[1]))
                .unwrap();
            assert_eq!(pages.len(), count * page);

            let mut expected = [noise(size), noise(size + 1)];
            let windows =
                [window_of(&near, expected[0].clone()), window_of(&far, expected[1].clone())];
            let remote = attach(&near, &windows[1]);
            let status =
                near.start_transfer(transfer(is_read, &windows[0], &remote, &pages)).finish().0;
            assert_eq!(status.map(|it| (it.source, it.len)), Ok((near.peer, pages.len())));

            let (to, from) = if is_read { (0, 1) } else { (1, 0) };
            let blocks = |end: usize| {
                let ((_, stride, blocks), len) = (&layouts[end], page / layouts[end].2.len());
                let starts = indices[end]
                    .iter()
                    .flat_map(move |&it| blocks.iter().map(move |at| it as usize * stride + at));
                starts.map(move |start| start..start + len)
            };
            let packed = Vec::from_iter(blocks(from).map(|block| &expected[from][block])).concat();
            for (block, bytes) in blocks(to).zip(packed.chunks(page / layouts[to].2.len())) {
                expected[to][block].copy_from_slice(bytes);
            }
            assert!(
                windows.each_ref().map(contents) == expected,
                "{page}, {forms:?}, {is_read}, {is_shuffled}"
            );
        }
    }
}

fn ranges_of_several_windows_move_before_their_notification(network: Network) {
    let [near, far] = network.pair();
    let ranges = [(0, 700_000, 5), (5, 700_005, 1), (9, 9, 0), (100, 0, 600_000)];
    let (pages, none) = (Pages::by_range(ranges).unwrap(), Pages::by_range([]).unwrap());
    // Peers on this host map the second of each.
    let ours = (window_of(&near, noise(1 << 20)), near.window(1 << 20).unwrap());
    let theirs = (window_of(&far, vec![0; 1 << 20]), far.window(1 << 20).unwrap());
    ours.1.write(0, &noise(1 << 20)).unwrap();
    let remotes = (attach(&near, &theirs.0), attach(&near, &theirs.1));
    let write = Transfer::write(&ours.0, &remotes.0, &pages).and(&ours.0, &remotes.1, &none);
    let request =
        near.start_transfer(write.and(&ours.1, &remotes.1, &pages).notify(Tag(5), b"there"));

    assert_eq!(far.recv_vec(far.tag(5), 9).unwrap().0, b"there");
    let (mut expected, source) = (vec![0; 1 << 20], noise(1 << 20));
    ranges
        .iter()
        .for_each(|&(from, to, len)| expected[to..][..len].copy_from_slice(&source[from..][..len]));
    assert!(contents(&theirs.0) == expected && contents(&theirs.1) == expected);
    assert_eq!(request.finish().0.unwrap().len, 2 * 600_006);

    // The owner reuses its pages the moment that it is told to.
    ours.1.write(0, &vec![0_u8; 1 << 20]).unwrap();
    let request =
        near.start_transfer(Transfer::read(&ours.1, &remotes.0, &pages).notify(Tag(6), &source));
    assert!(far.recv_vec(far.tag(6), 1 << 20).unwrap().0 == source);
    theirs.0.write(0, &vec![9_u8; 1 << 20]).unwrap();
    request.finish().0.unwrap();
    assert!(contents(&ours.1)[100..600_100] == source[100..600_100]);

    near.transfer(Transfer::read(&ours.0, &remotes.0, &none).notify(Tag(7), b"")).unwrap();
    assert_eq!(far.recv_vec(far.tag(7), 0).unwrap().0, b"");
}

fn an_aborted_transfer_touches_nothing_more_and_the_peer_is_kept(network: Network) {
    const SIZE: usize = 24 << 20;
    let ([near, far], pages) = (network.pair(), reversed(SIZE, 8192));
    for is_read in [true, false] {
        let windows = [(&near, !is_read), (&far, is_read)]
            .map(|(side, is_full)| window_of(side, vec![is_full.into(); SIZE]));
        let (remote, written) = (attach(&near, &windows[1]), &windows[usize::from(!is_read)]);
        let [mut first, mut queued] = [(); 2].map(|()| {
            near.start_transfer(
                endless(is_read, &windows[0], &remote, &pages).notify(Tag(1), b"done"),
            )
        });
        queued.cancel();
        first.cancel();
        assert_eq!(
            [queued.finish().0, first.finish().0],
            [Err(Error::Aborted), Err(Error::Aborted)]
        );

        written.write(0, &vec![7_u8; SIZE]).unwrap();
        near.carry(&far, network.long());
        far.carry(&near, network.long());
        assert!(contents(written) == vec![7; SIZE]);
        assert_eq!(far.try_probe(Tag(1)), Ok(None));

        near.transfer(transfer(is_read, &windows[0], &remote, &pages).notify(Tag(1), b"done"))
            .unwrap();
        assert!(contents(written) == vec![1; SIZE]);
        far.recv_vec(Tag(1), 4).unwrap();
    }
}

fn a_transfer_that_is_refused_moves_nothing(network: Network) {
    let ([near, far], paging) = (network.pair(), Paging::new(100));
    let (ours, theirs) = (window_of(&near, vec![1; 1000]), window_of(&far, vec![2; 2000]));
    let (remote, list) = (attach(&near, &theirs), |a: &[i64], b: &[i64]| {
        Pages::by_index((&paging, a), (&paging, b))
    });
    let refusal = |is_read, remote: &RemoteWindow, pages: byway::Result<Pages>| {
        near.transfer(transfer(is_read, &ours, remote, &pages?).notify(Tag(1), b""))
    };
    assert_eq!(
        refusal(true, &remote, list(&[0, 10], &[0, 1])),
        Err(Error::OutsideWindow { offset: 1000, len: 100, size: 1000 })
    );
    assert_eq!(
        refusal(false, &remote, list(&[0, 1], &[0, 20])),
        Err(Error::OutsideWindow { offset: 2000, len: 100, size: 2000 })
    );
    assert_fails(list(&[0, -1], &[0, 1]), &["no page -1"]);
    assert_fails(list(&[0], &[i64::MAX]), &["no page 9223372036854775807"]);
    assert_fails(list(&[0, 1], &[0]), &["differ in length"]);
    assert_eq!(
        refusal(true, &remote, list(&[3, 4, 3], &[0, 1, 2])),
        Err(Error::RepeatedPage { index: 3 })
    );
    assert_eq!(
        refusal(false, &remote, list(&[0, 1, 2], &[6, 5, 6])),
        Err(Error::RepeatedPage { index: 6 })
    );
    let other = |theirs: Paging| Pages::by_index((&paging, &[0, 1]), (&theirs, &[0, 1]));
    assert_eq!(
        other(Paging::new(99)).err(),
        Some(Error::LengthMismatch { origin: 100, target: 99 })
    );
    let crowded = other(Paging::strided(0, 50, &Strided::contiguous(100)));
    assert_eq!(refusal(false, &remote, crowded), Err(LayoutError::Overlap.into()));
    assert_eq!(Pages::by_range([(usize::MAX, 0, 2)]).err(), Some(LayoutError::Overflow.into()));

    let key = theirs.key(.., Rights::READ).unwrap();
    let read_only = near.attach(key.as_bytes()).unwrap();
    assert_eq!(refusal(false, &read_only, list(&[0], &[0])), Err(Error::Forbidden(Rights::WRITE)));
    far.revoke(&key).unwrap();
    assert_eq!(refusal(true, &read_only, list(&[0], &[0])), Err(Error::Revoked(near.peer)));

    let (pages, own) = (list(&[0], &[0]).unwrap(), attach(&near, &ours));
    assert_fails(near.transfer(Transfer::read(&theirs, &remote, &pages)), &["another endpoint's"]);
    assert_fails(far.transfer(Transfer::read(&ours, &remote, &pages)), &["another endpoint's"]);
    assert_fails(
        near.transfer(Transfer::read(&ours, &remote, &pages).and(&ours, &own, &pages)),
        &["one owner"],
    );
    near.carry(&far, 1);
    assert!(
        contents(&ours) == [1; 1000]
            && contents(&theirs) == [2; 2000]
            && far.try_probe(Tag(1)) == Ok(None)
    );

    // One page may be read any number of times.
    refusal(true, &remote, list(&[0, 9], &[19, 19])).unwrap();
    assert!(contents(&ours)[900..] == [2; 100]);
}

fn a_transfer_that_is_dropped_keeps_its_windows_and_notifies_before_a_goodbye(network: Network) {
    const SIZE: usize = 20 << 20;
    let (near, far) = (network.open(0), network.open(1));
    near.add_peer(&far.address());
    let (ours, theirs) = (window_of(&near, vec![1; SIZE]), window_of(&far, vec![0; SIZE]));
    let (remote, pages) = (attach(&near, &theirs), reversed(SIZE, 4096));
    drop(near.start_transfer(Transfer::write(&ours, &remote, &pages).notify(Tag(1), b"done")));
    drop((ours, remote, pages));
    near.close().unwrap();
    assert_eq!(far.try_probe(Tag(1)).unwrap().unwrap().len, 4);
    assert!(contents(&theirs) == vec![1; SIZE]);
}

fn a_window_is_lent_only_between_transfers(network: Network) {
    const SIZE: usize = 20 << 20;
    let [near, far] = network.pair();
    let (mut ours, theirs) = (window_of(&near, vec![0; SIZE]), window_of(&far, vec![1; SIZE]));
    let (remote, pages) = (attach(&near, &theirs), reversed(SIZE, 4096));
    let mut request = near.start_transfer(Transfer::read(&ours, &remote, &pages));
    // It may have ended at any moment, but then it is whole.
    let is_whole = ours.slice::<u8>(..).map(|bytes| bytes == vec![1; SIZE]);
    assert!(matches!(is_whole, Ok(true) | Err(Error::Misuse(_))));
    near.flush(near.peer).unwrap();
    assert!(near.test(&mut request).unwrap().is_ok());
    assert!(ours.slice::<u8>(..).unwrap() == vec![1; SIZE]);
    assert!(ours.into_vec().unwrap() == vec![1; SIZE]);
}

#[test]
fn neighbours_merge_and_the_rest_go_in_chains_on_every_card() {
    const SIZE: usize = 8 << 20;
    let fabric = Fabric::new((0..8).map(Model::roce));
    let [near, far] =
        Network::of(move |n| vec![verbs(&fabric, 2 * n), verbs(&fabric, 2 * n + 1)]).pair();
    let (ours, theirs) = (window_of(&near, vec![0; SIZE]), window_of(&far, noise(SIZE)));
    let remote = attach(&near, &theirs);
    let total = |name: &str| (0..2).map(|n| near.rail(n).transport[name]).sum::<u64>();
    let (paging, all) = (Paging::new(4096), Vec::from_iter(0..SIZE / 4096));
    let in_order = Pages::by_index((&paging, &all), (&paging, &all)).unwrap();
    near.transfer(Transfer::read(&ours, &remote, &in_order)).unwrap();
    assert!(contents(&ours) == noise(SIZE) && total("rdma_reads") <= 256);

    let doorbells = total("doorbells");
    near.transfer(Transfer::write(&ours, &remote, &reversed(SIZE, 4096))).unwrap();
    assert_eq!(total("rdma_writes"), 2048);
    assert!(total("doorbells") - doorbells < 512, "the writes were not chained");
    assert!((0..2).all(|n| near.rail(n).put_bytes > 0) && near.protocols().window_emulated == 0);
}

#[test]
fn a_window_that_cannot_be_registered_is_copied() {
    let rail = |n| vec![mock::<8>(&Quirks { can_register: n == 1, ..Quirks::default() })];
    let [near, far] = Network::of(rail).pair();
    let (ours, theirs) = (window_of(&near, vec![0; 4 << 20]), window_of(&far, vec![1; 4 << 20]));
    near.transfer(Transfer::read(&ours, &attach(&near, &theirs), &reversed(4 << 20, 1 << 16)))
        .unwrap();
    assert!(contents(&ours) == vec![1; 4 << 20] && near.protocols().window_rdma == 0);
}

#[test]
fn the_owner_copies_a_share_on_one_host() {
    const SIZE: usize = 32 << 20;
    let [near, far] = Network::sm().pair();
    let (ours, theirs) = (window_of(&near, vec![0; SIZE]), window_of(&far, vec![1; SIZE]));
    let (remote, pages) = (attach(&near, &theirs), reversed(SIZE, 4096));
    // It gets none in a transfer that ends before its thread has had a CPU.
    eventually(|| {
        ours.write(0, &vec![0_u8; SIZE]).unwrap();
        near.transfer(Transfer::read(&ours, &remote, &pages)).unwrap();
        assert!(contents(&ours) == vec![1; SIZE]);
        near.protocols().window_delegated > 0
    });
    assert!(far.rail(0).put_bytes > 0 && near.protocols().window_emulated == 0);
}

/// A transfer that goes over the same pages so often that no test sees its end.
fn endless<'a>(
    is_read: bool,
    ours: &'a Heap,
    remote: &'a RemoteWindow,
    pages: &'a Pages,
) -> Transfer<'a> {
    (1..30_000).fold(transfer(is_read, ours, remote, pages), |it, _| it.and(ours, remote, pages))
}

fn a_stopped_owner_holds_up_no_timeout(network: Network) {
    Victim::with(&network.config, |victim| {
        let side = Side::facing(network.open(0), &victim.address);
        let (remote, pages) = (side.attach(&victim.key).unwrap(), reversed(1 << 20, 4096));
        let (ours, mut theirs) = (window_of(&side, vec![1; 1 << 20]), vec![0_u8; 1 << 20]);
        let endless = |is_read| endless(is_read, &ours, &remote, &pages);
        for (is_read, is_stopped_first) in
            [(true, true), (false, true), (true, false), (false, false)]
        {
            let request = (!is_stopped_first)
                .then(|| side.start_transfer(endless(is_read).timeout(10 * MOMENT)));
            std::thread::sleep(MOMENT);
            victim.stop();
            let outcome = match request {
                Some(request) => request.finish().0.map(drop),
                None => side.within(MOMENT).transfer(endless(is_read)),
            };
            let may_doubt = !is_stopped_first && (!is_read || network.attributes.kind == "sm");
            assert!(
                outcome == Err(Error::TimedOut)
                    || (may_doubt && outcome == Err(Error::InDoubt(side.peer))),
                "{outcome:?}"
            );
            if outcome != Err(Error::TimedOut) {
                assert_eq!(side.within(MOMENT).flush(side.peer), Err(Error::TimedOut));
                victim.resume();
                side.flush(side.peer).unwrap();
            }
            ours.write(0, &vec![7_u8; 1 << 20]).unwrap();
            victim.resume();
            side.get(&remote, 0, &mut theirs).unwrap();
            assert!(contents(&ours) == vec![7; 1 << 20] && !theirs.contains(&7));
            ours.write(0, &vec![1_u8; 1 << 20]).unwrap();
        }
    });
}

fn an_abort_does_not_wait_behind_messages_to_a_stopped_owner(network: Network) {
    Victim::with(&network.config, |victim| {
        let side = Side::facing(network.open(0), &victim.address);
        let (remote, pages) = (side.attach(&victim.key).unwrap(), reversed(1 << 20, 4096));
        let ours = window_of(&side, vec![1; 1 << 20]);
        victim.stop();
        (0..2000).for_each(|_| drop(side.start_send(side.tag(1), vec![0_u8; 4000])));
        for is_read in [true, false] {
            let transfer = endless(is_read, &ours, &remote, &pages).timeout(MOMENT);
            let mut request = side.start_transfer(transfer);
            request.cancel();
            assert_eq!(request.finish().0, Err(Error::Aborted));
        }
    });
}

/// Asserts that a hundred `deaths` leave no descriptor behind, and no memory to speak of.
fn assert_nothing_grows(mut death: impl FnMut(bool)) {
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let mut deaths = |count| (0..count).for_each(|n| death(n % 2 == 0));
    // Telemetry remembers the last 32 peers that were lost.
    deaths(36);
    let (before, growth) = (descriptors(), heap::growth(|| deaths(100)));
    // Pools of buffers fill up, but those are few. A leak would be a block for each death.
    assert!(growth.blocks < 50, "{growth:?}");
    eventually(|| descriptors() <= before);
}

fn a_hundred_dead_owners_each_give_an_error_and_leave_nothing(network: Network) {
    alone(|| {
        let (endpoint, pages) = (network.open(0), reversed(1 << 20, 4096));
        let ours = window_of(&endpoint, vec![1; 1 << 20]);
        assert_nothing_grows(|is_read| {
            Victim::with(&network.config, |victim| {
                let peer = endpoint.add_peer(&victim.address);
                let remote = endpoint.attach(&victim.key).unwrap();
                let mut request = endpoint.start_transfer(endless(is_read, &ours, &remote, &pages));
                assert_eq!(endpoint.within(MOMENT / 10).wait(&mut request), Err(Error::TimedOut));
                victim.kill();
                assert_fails(request.finish().0, &[&format!("lost {peer}")]);
                endpoint.remove_peer(peer).unwrap();
                while endpoint.try_event().is_some() {}
            });
        });
    });
}

fn a_hundred_dead_origins_each_let_go_of_the_key_and_leave_nothing(network: Network) {
    alone(|| {
        let owner = network.open(0);
        let window = window_of(&owner, vec![1; 1 << 20]);
        assert_nothing_grows(|is_read| {
            let here = |side: &Side| {
                let key = window.key(.., Rights::all()).unwrap();
                for bytes in [&owner.address().to_bytes()[..], key.as_bytes(), &[is_read.into()]] {
                    side.send(side.tag(0), bytes).unwrap();
                }
                assert!(matches!(owner.event(), Ok(Event::Joined(_))));
                assert!(matches!(owner.event(), Ok(Event::Left(_, Error::PeerLost { .. }))));
                owner.revoke(&key).unwrap();
            };
            apart_until_killed(network.config.clone(), here, |side| {
                let [address, key, is_read] =
                    [(); 3].map(|()| side.recv_vec(side.tag(0), 4096).unwrap().0);
                side.add_peer(&Address::from_bytes(&address).unwrap());
                let (ours, remote) =
                    (window_of(side, vec![2; 1 << 20]), side.attach(&key).unwrap());
                let pages = reversed(1 << 20, 4096);
                let mut request =
                    side.start_transfer(endless(is_read == [1], &ours, &remote, &pages));
                assert_eq!(side.within(MOMENT / 10).wait(&mut request), Err(Error::TimedOut));
                kill_process(getpid(), Signal::KILL).unwrap();
            });
        });
    });
}
