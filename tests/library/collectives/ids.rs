//! A collective gives the right result or an error, whatever ids and members its group was given.

use std::sync::Barrier;

use byway::{Error, Group, Peer, Rank};

use super::sum;
use crate::rig::{MOMENT, Network, assert_fails};

on!([sm, tcp, udp]:
    a_retry_under_the_same_id_gets_nothing_of_the_attempt_that_timed_out,
    groups_with_one_id_on_two_threads_never_mix,
    one_id_serves_groups_one_after_another_and_with_other_members,
);

fn like(group: &Group, id: u32) -> Group {
    Group::new(id, group.members().into(), group.rank()).unwrap()
}

fn a_retry_under_the_same_id_gets_nothing_of_the_attempt_that_timed_out(network: Network) {
    network.job(3, |end, world| {
        if world.rank() == Rank(0) {
            assert_eq!(sum(&end.within(MOMENT), &like(world, 1), 1000), Err(Error::TimedOut));
        }
        end.barrier(world).unwrap();
        let attempts = [(); 2].into_iter().map(|()| sum(end, &like(world, 1), 1));
        assert_eq!(attempts.flatten().next(), Some(3));
    });
}

fn groups_with_one_id_on_two_threads_never_mix(network: Network) {
    let ends = [0, 1].map(|n| network.open(n).share());
    let (ends, all_made) = (&ends, &Barrier::new(4));
    std::thread::scope(|threads| {
        for (rank, value) in [(0, 1), (0, 100), (1, 100), (1, 1)] {
            threads.spawn(move || {
                let end = &ends[rank];
                let members = ends.iter().map(|it| end.add_peer(&it.address())).collect();
                let group = Group::new(1, members, Rank(rank as u32)).unwrap();
                all_made.wait();
                assert!(matches!(sum(end, &group, value), Err(Error::Misuse(_))));
            });
        }
    });
}

fn one_id_serves_groups_one_after_another_and_with_other_members(network: Network) {
    network.job(3, |end, world| {
        let (rank, size) = (world.rank(), u64::from(world.size()));
        let pair = (rank.0 < 2).then(|| Group::new(7, world.members()[..2].into(), rank).unwrap());
        let mut kept = Vec::new();
        for value in 1..4 {
            assert_eq!(sum(end, kept.push_mut(like(world, 7)), value), Ok(size * value));
            pair.iter().for_each(|pair| assert_eq!(sum(end, pair, value), Ok(2 * value)));
        }
        kept.iter().for_each(|group| assert_eq!(sum(end, group, 1), Ok(size)));
    });
}

#[test]
fn an_id_serves_again_after_only_some_members_have_made_a_subgroup() {
    Network::sm().job(3, |end, world| {
        let sum_of_pair = |parent: &Group| {
            let pair = end.subgroup(parent, &[Rank(0), Rank(1)]);
            pair.iter().for_each(|pair| assert_eq!(sum(end, pair, 1), Ok(2)));
        };
        (0..2).for_each(|_| sum_of_pair(&like(world, 7)));
        // One makes its subgroup before the parent's first call, and the other after it.
        let (parent, rank) = (like(world, 7), world.rank().0);
        let early = (rank == 0).then(|| end.subgroup(&parent, &[Rank(0), Rank(1)]).unwrap());
        assert_eq!(sum(&end.within(500 * MOMENT), &parent, 1), Ok(3));
        match early {
            Some(pair) => assert_eq!(sum(end, &pair, 1), Ok(2)),
            None => sum_of_pair(&parent),
        }
    });
}

#[test]
fn a_group_refuses_a_member_twice_a_rank_that_is_anothers_and_another_endpoints_peers() {
    Network::sm().job(2, |end, world| {
        let &[first, second]: &[Peer; 2] = world.members().try_into().unwrap();
        assert_fails(Group::new(1, vec![first, second, first], world.rank()), &["twice"]);
        assert_fails(byway_pml::job_group(vec![first, second, first], world.rank()), &["twice"]);

        let both_first = Group::new(1, vec![first, second], Rank(0)).unwrap();
        let cause = ["out of step", "not this endpoint"][world.rank().0 as usize];
        assert_fails(sum(end, &both_first, 1), &[cause]);

        let stranger = Network::sm().open(2);
        (0..2).for_each(|_| _ = stranger.add_peer(&Network::sm().open(3).address()));
        assert_fails(sum(&stranger, &like(world, 2), 1), &["not known"]);
    });
}

#[test]
fn a_reduction_that_panics_leaves_nobody_waiting() {
    Network::sm().job(2, |end, world| {
        let (group, is_faulty) = (like(world, 1), world.rank() == Rank(0));
        let reduce = || {
            end.allreduce(&group, &mut [1], |a, _| if is_faulty { panic!("as planned") } else { a })
        };
        assert_eq!(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(reduce)).is_err(),
            is_faulty
        );
        assert_fails(end.barrier(&group), &["out of step"]);
    });
}
