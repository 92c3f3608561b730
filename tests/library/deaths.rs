//! What a peer's death ends, and what it leaves alone.

use std::sync::Barrier;
use std::time::Duration;

use byway::{Endpoint, Error, Event, Group, Rank, Tag, Transport};
use byway_verbs::fake::{Fabric, Model};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::rig::isolation::apart_until_killed;
use crate::rig::{MOMENT, Network, Side, assert_fails, config, noise, open_on, verbs, worker};

on!([sm, tcp, udp]:
    a_receive_ends_at_whichever_step_its_sender_is_killed,
    a_death_gives_buffers_back_and_leaves_a_receive_from_any_source_waiting,
    a_process_that_forks_and_spawns_stays_correct_and_its_death_is_seen,
);

fn die() {
    kill_process(getpid(), Signal::KILL).unwrap();
}

/// The sender stays in its engine, so no progress thread takes a step for it.
fn die_while_sending(side: &Side) {
    let mut order = [0_usize; 2];
    side.recv(side.tag(0), &mut order).unwrap();
    let [len, steps] = order;
    let _send = side.start_send(byway::Envelope::from(side.tag(1)).synchronous(), noise(len));
    let (mut entered, start) = (worker(side).enter().unwrap(), std::time::Instant::now());
    let mut engine = entered.core();
    for _ in 0..steps {
        let before = engine.activity();
        while engine.activity() == before && start.elapsed() < 10 * MOMENT {
            engine.progress();
        }
    }
    die();
}

fn a_receive_ends_at_whichever_step_its_sender_is_killed(network: Network) {
    let (mut whole, mut lost) = (0, 0);
    for len in [network.attributes.rendezvous_threshold, 3 << 20] {
        for steps in [0, 1, 2, 3, 5, 8, 1000] {
            let receiver = |side: &Side| {
                // With no steps, the sender is dead before its message can match.
                let post = || side.start_recv(side.tag(1), vec![0_u8; len]);
                let early = (steps > 0).then(post);
                side.send(side.tag(0), &[len, steps]).unwrap();
                assert_eq!(side.event().map(|it| matches!(it, Event::Left(..))), Ok(true));
                match early.unwrap_or_else(post).finish() {
                    (Ok(_), bytes) => whole += usize::from(bytes == noise(len)),
                    (Err(Error::PeerLost { peer, .. } | Error::UnknownPeer(peer)), _) => {
                        lost += usize::from(peer == side.peer);
                    }
                    (Err(error), _) => panic!("after {steps} steps: {error}"),
                }
            };
            apart_until_killed(network.config.clone(), receiver, die_while_sending);
        }
    }
    assert!(whole + lost == 14 && lost >= 2, "{whole} whole and {lost} lost");
}

fn a_death_gives_buffers_back_and_leaves_a_receive_from_any_source_waiting(network: Network) {
    let survivor = |side: &Side| {
        let mut from_any = side.start_recv(Tag(1), vec![0_u8; 5]);
        let from_it = side.start_recv(side.tag(2), vec![7_u8; 3]);
        let to_it = side.start_send(side.tag(3), noise(network.long()));
        side.say(1);
        let ((received, untouched), (sent, unsent)) = (from_it.finish(), to_it.finish());
        assert!(untouched == [7; 3] && unsent == noise(network.long()));
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let ends = format!("on {0}, seen from {0}]", host.trim());
        for outcome in [received, sent] {
            assert_fails(outcome, &[&format!("lost {}", side.peer), "died", &ends]);
        }

        assert_eq!(side.test(&mut from_any), None);
        let other = Side::facing(network.open(1), &side.address());
        other.send(other.tag(1), "alive").unwrap();
        assert_eq!(from_any.finish().1, b"alive");
    };
    apart_until_killed(network.config.clone(), survivor, |side| {
        side.hear(1);
        die();
    });
}

/// Makes a child that keeps all that it inherits, for longer than a test may take.
fn fork_a_sleeper() -> i32 {
    // SAFETY: the child makes only async-signal-safe calls.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(150);
            libc::_exit(0);
        }
        child
    }
}

fn a_process_that_forks_and_spawns_stays_correct_and_its_death_is_seen(network: Network) {
    let survivor = |side: &Side| {
        let (mut sleeper, mut address) = ([0], [0_u8; byway::Address::LEN]);
        side.expect(1, network.long());
        network.lengths().into_iter().for_each(|len| side.ping_pong(false, len));
        side.recv(side.tag(2), &mut sleeper).unwrap();
        side.recv(side.tag(2), &mut address).unwrap();
        side.say(1);
        let outcome = side.within(Duration::from_secs(30)).recv(side.peer, &mut [0_u8]);
        let again = side.add_peer(&byway::Address::from_bytes(&address).unwrap());
        let call = side.within(Duration::from_secs(10)).transports_to(again);
        kill_process(Pid::from_raw(sleeper[0]).unwrap(), Signal::KILL).unwrap();
        assert_fails(outcome, &["lost peer", "died"]);
        assert_fails(call, &["cannot connect"]);
    };
    apart_until_killed(network.config.clone(), survivor, |side| {
        let under_way = side.start_send(side.tag(1), noise(network.long()));
        let sleeper = fork_a_sleeper();
        assert!(std::process::Command::new("true").status().unwrap().success());
        under_way.finish().0.unwrap();
        network.lengths().into_iter().for_each(|len| side.ping_pong(true, len));
        side.send(side.tag(2), &[sleeper]).unwrap();
        side.send(side.tag(2), &side.address().to_bytes()).unwrap();
        side.hear(1);
        die();
    });
}

/// Ends every connection with no goodbye, as a death does.
fn vanish(endpoint: Endpoint, group: &Group) {
    group.members().iter().for_each(|&peer| endpoint.cut_off(peer));
}

/// Runs `work` on all of a group but `victim`, which vanishes after `prepare`. The others keep their
/// endpoints open until all are done, so that none is released by another's leaving.
fn without<T>(
    (size, victim): (u8, usize),
    prepare: impl Fn(&Endpoint, &Group) -> T + Sync,
    work: impl Fn(&Endpoint, &Group, T) + Sync,
) {
    let network = Network::sm();
    let ends: Vec<_> = (0..size).map(|n| network.open(n)).collect();
    let addresses: Vec<_> = ends.iter().map(Endpoint::address).collect();
    let (ready, done) = (Barrier::new(ends.len()), Barrier::new(ends.len()));
    let member = |rank: usize, end: Endpoint| {
        let members = addresses.iter().map(|address| end.add_peer(address)).collect();
        let group = Group::new(0, members, Rank(rank as u32)).unwrap();
        // Nobody calls before all have added all, which makes each peer's number its rank.
        ready.wait();
        let prepared = prepare(&end, &group);
        ready.wait();
        let mut survivor = Some(end);
        if let Some(end) = survivor.take_if(|_| rank == victim) {
            vanish(end, &group);
        }
        ready.wait();
        if let Some(end) = &survivor {
            work(end, &group, prepared);
        }
        done.wait();
    };
    std::thread::scope(|threads| {
        for (rank, end) in ends.into_iter().enumerate() {
            let member = &member;
            threads.spawn(move || member(rank, end));
        }
    });
}

#[test]
fn every_collective_ends_at_every_member_whichever_is_missing() {
    let collectives: [fn(&Endpoint, &Group) -> byway::Result<()>; 4] = [
        |end, group| end.barrier(group),
        |end, group| end.allreduce(group, &mut vec![1_u8; 200_000], u8::max),
        |end, group| end.allgather(group, &[1_u8], &mut vec![0; group.members().len()]),
        // Some members get the data, and find out in the call after.
        |end, group| {
            end.broadcast(group, Rank(0), &mut vec![1_u8; 200_000]).and(end.barrier(group))
        },
    ];
    for (size, victim) in [(3, 0), (6, 1), (7, 4), (9, 0), (9, 8)] {
        for collective in collectives {
            let survive = |end: &Endpoint, group: &Group, ()| {
                let error = collective(end, group).unwrap_err();
                let (Error::PeerLost { peer, .. } | Error::Unreachable { peer, .. }) = error else {
                    panic!("{error}");
                };
                assert_eq!(peer, group.members()[victim]);
                assert_eq!(end.barrier(group), Err(error));

                let mut rest = group.members().to_vec();
                rest.remove(victim);
                let rank = group.rank().0 - u32::from(group.rank().0 as usize > victim);
                end.barrier(&Group::new(1, rest, Rank(rank)).unwrap()).unwrap();
            };
            without((size, victim), |_, _| (), survive);
        }
    }
}

#[test]
fn a_barrier_ends_although_the_member_that_it_awaits_never_calls() {
    let connect_all = |end: &Endpoint, group: &Group| {
        group.members().iter().for_each(|&peer| _ = end.transports_to(peer).unwrap());
    };
    without((4, 2), connect_all, |end, group, ()| {
        if group.rank() == Rank(0) {
            assert_fails(end.barrier(group), &["lost peer 2"]);
        }
    });
}

#[test]
fn a_fence_ends_at_every_member_when_one_cannot_flush() {
    let prepare = |end: &Endpoint, group: &Group| {
        let windows = end.group_window(group, end.window(8).unwrap()).unwrap();
        if group.rank() == Rank(0) {
            end.put(end.window_at(&windows, Rank(3)).unwrap(), 0, &[1_u8]).unwrap();
        }
        windows
    };
    without((8, 3), prepare, |end, _, windows| assert_fails(end.fence(&windows), &["peer 3"]));
}

#[test]
fn a_member_whose_collective_timed_out_does_not_keep_the_others_waiting() {
    let network = Network::sm();
    let [near, far] = [0, 1].map(|n| network.open(n));
    let [near_group, far_group] = [(&near, 0), (&far, 1)].map(|(end, rank)| {
        let members = [&near, &far].map(|it| end.add_peer(&it.address())).into();
        Group::new(1, members, Rank(rank)).unwrap()
    });
    assert_eq!(near.within(MOMENT).broadcast(&near_group, Rank(1), &mut [0]), Err(Error::TimedOut));
    assert_fails(far.broadcast(&far_group, Rank(1), &mut noise(1 << 20)), &["out of step"]);
}

#[test]
fn a_restarted_peer_is_a_new_one_and_gets_nothing_that_was_meant_for_the_old() {
    let config = crate::rig::with_secret(config(&[Transport::Sm]));
    let client = Endpoint::open(&config).unwrap();
    let old = client.add_peer(&Endpoint::open(&config).unwrap().address());
    let restarted = Endpoint::open(&config).unwrap();
    assert_fails(client.send((old, Tag(1)), "old"), &["cannot connect"]);
    client.send((client.add_peer(&restarted.address()), Tag(1)), "new").unwrap();
    assert_eq!(restarted.recv_vec(Tag(1), 8).unwrap().0, b"new");
}

#[test]
fn a_dead_queue_pair_fails_one_peer_and_the_error_names_both_ends_and_the_cause() {
    let fabric = Fabric::new([0, 1, 2].map(Model::roce));
    let open = |n| open_on(&config(&[]), vec![verbs(&fabric, n)]);
    let [hub, doomed, healthy] = [0, 1, 2].map(open);
    let [to_doomed, to_healthy] = [&doomed, &healthy].map(|it| hub.add_peer(&it.address()));
    [to_doomed, to_healthy].into_iter().for_each(|peer| _ = hub.transports_to(peer).unwrap());

    // Its progress thread would otherwise see the failure first, and hang up.
    let _asleep = worker(&doomed).enter().unwrap();
    assert!(fabric.fail_queue_pair(fabric.queue_pairs("fake1")[0]));
    let sent = hub.send(byway::Envelope::new(to_doomed, Tag(1)).synchronous(), "lost");
    let devices = "from verbs:fake0 to its verbs:fake1";
    assert_fails(sent, &["lost peer", devices, "retries exceeded", "likely cause", "seen from"]);
    hub.send((to_healthy, Tag(1)), "kept").unwrap();
    assert_eq!(healthy.recv_vec(Tag(1), 4).unwrap().0, b"kept");
}
