//! Sleeping and sharing: the user's own epoll, idle endpoints, and many threads on one endpoint.

use std::mem::MaybeUninit;
use std::thread;
use std::time::Duration;

use byway::{Error, Tag};
use rustix::event::{Timespec, epoll};

use crate::rig::{MOMENT, Network, noise};

between_endpoints!(
    the_descriptor_wakes_the_users_own_epoll_for_each_message,
    many_threads_converse_through_two_shared_endpoints,
);
on!([sm, tcp, roce]: an_idle_waiter_sleeps);

fn the_descriptor_wakes_the_users_own_epoll_for_each_message(network: Network) {
    let lengths = network.lengths().repeat(3);
    network.duet(|side, leads| {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        epoll::add(&set, &**side, epoll::EventData::new_u64(0), epoll::EventFlags::IN).unwrap();
        let is_woken = || {
            let (mut events, patience) =
                ([MaybeUninit::uninit()], Timespec { tv_sec: 30, tv_nsec: 0 });
            !epoll::wait(&set, &mut events, Some(&patience)).unwrap().0.is_empty()
        };
        for (&len, pause) in lengths.iter().zip([0, 1, 12].into_iter().cycle()) {
            if leads {
                // The sleeper's progress thread has taken over by the end of the longest pause.
                thread::sleep(Duration::from_millis(pause));
                side.send(side.tag(1), &noise(len)).unwrap();
                side.hear(0);
                continue;
            }
            let (mut receive, mut sleeps) = (side.start_recv(side.tag(1), vec![0_u8; len]), 0);
            while side.test(&mut receive).is_none() {
                if side.arm() {
                    assert!(is_woken(), "a message of {len} bytes woke nobody");
                    sleeps += 1;
                }
            }
            assert!(sleeps < 1000, "the descriptor stays readable with no news");
            assert!(receive.finish().1 == noise(len));
            side.say(0);
        }
    });
}

fn many_threads_converse_through_two_shared_endpoints(network: Network) {
    let ends = [0, 1].map(|n| network.open(n).share());
    let lengths = network.lengths().repeat(10);
    let converse = |tag, n: usize| {
        let (endpoint, peer) = (&ends[n], ends[n].add_peer(&ends[1 - n].address()));
        for len in lengths.iter().map(|len| len + tag as usize) {
            let (sent, mut received) = (noise(len), vec![0_u8; len]);
            endpoint.send_recv((peer, Tag(tag)), &sent, Tag(tag), &mut received).unwrap();
            assert!(received == sent, "thread {tag} got another's bytes");
        }
    };
    thread::scope(|scope| {
        for (tag, n) in (0..6).flat_map(|tag| [(tag, 0), (tag, 1)]) {
            scope.spawn(move || converse(tag, n));
        }
    });
}

/// A thread that only spins or yields never gives up its CPU of its own accord, and one that polls
/// on a timer does so again and again.
fn an_idle_waiter_sleeps(network: Network) {
    let sleeps = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        line.unwrap().trim().parse::<u64>().unwrap()
    };
    let [near, far] = &network.pair();
    near.carry(far, 8);
    let before = sleeps();
    assert_eq!(far.within(25 * MOMENT).recv(Tag(1), &mut [0_u8]), Err(Error::TimedOut));
    let count = sleeps() - before;
    assert!((1..50).contains(&count), "it slept {count} times");
}

#[test]
fn eight_ranks_on_one_core_pass_a_token_round_a_ring() {
    let mut one = rustix::thread::CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    // The ranks and their progress threads inherit this thread's affinity.
    rustix::thread::sched_setaffinity(None, &one).unwrap();
    Network::sm().job(8, |endpoint, group| {
        let (rank, mut token) = (group.rank().0 as usize, [0_usize]);
        let [next, previous] = [1, 7].map(|step| (group.members()[(rank + step) % 8], Tag(1)));
        for lap in 1..=200 {
            endpoint.send_recv(next, &[lap * 8 + rank], previous, &mut token).unwrap();
            assert_eq!(token, [lap * 8 + (rank + 7) % 8]);
        }
    });
}
