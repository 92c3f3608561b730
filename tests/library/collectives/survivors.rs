//! A death fails a call at every member, and the survivors go on in a smaller group.

use std::sync::Barrier;
use std::time::Duration;

use byway::{Address, Collective, Endpoint, Error, Group, Op, Peer, Rank};
use rustix::process::{Signal, getpid, kill_process};

use super::{LONG, sum};
use crate::rig::isolation::apart_until_killed;
use crate::rig::model::Case;
use crate::rig::{MOMENT, Network, Side, Victim, assert_fails, in_threads};

on!([sm, tcp, udp]:
    survivors_shrink_after_a_death_in_a_call,
    survivors_agree_although_a_member_dies_while_they_do,
);

const SIZE: usize = 5;

fn group_of(end: &Endpoint, addresses: &[Address], rank: usize) -> Group {
    let members = addresses.iter().map(|address| end.add_peer(address)).collect();
    Group::new(0, members, Rank(rank as u32)).unwrap()
}

fn all_but(group: &Group, rank: usize) -> Vec<Peer> {
    [&group.members()[..rank], &group.members()[rank + 1..]].concat()
}

/// Runs `work` on every member of a group but `absent`, whose address is `stranger`, and closes them in good order.
fn around(
    network: &Network,
    (absent, stranger): (usize, Address),
    publish: impl FnOnce(&[Address]),
    work: impl Fn(&Endpoint, &Group) + Sync,
) {
    let ends = Vec::from_iter((1..SIZE as u8).map(|n| network.open(n)));
    let mut addresses = Vec::from_iter(ends.iter().map(Endpoint::address));
    addresses.insert(absent, stranger);
    publish(&addresses);
    in_threads(ends, |n, end| {
        work(&end, &group_of(&end, &addresses, n + usize::from(n >= absent)));
        assert_eq!(end.close(), Ok(()));
    });
}

/// Runs `doomed` on one member, in a process that is then killed, and `survivor` on the rest. The process takes its
/// rank and a number from each of `rounds` in turn.
fn with_a_death(
    network: &Network,
    rounds: impl IntoIterator<Item = [usize; 2]>,
    doomed: impl Fn(&Endpoint, &Group, usize),
    survivor: impl Fn(&Endpoint, &Group, usize) + Sync,
) {
    for round in rounds {
        let here = |side: &Side| {
            let theirs = Address::from_bytes(&side.recv_vec(side.tag(0), 4096).unwrap().0).unwrap();
            let publish = |addresses: &[Address]| {
                side.send(side.tag(0), &round).unwrap();
                addresses.iter().for_each(|it| side.send(side.tag(0), &it.to_bytes()).unwrap());
            };
            around(network, (round[0], theirs), publish, |end, group| {
                survivor(end, group, round[0])
            });
        };
        apart_until_killed(network.config.clone(), here, |side| {
            let (end, mut round) = (network.open(0), [0_usize; 2]);
            side.send(side.tag(0), &end.address().to_bytes()).unwrap();
            side.recv(side.tag(0), &mut round).unwrap();
            let hear =
                |_| Address::from_bytes(&side.recv_vec(side.tag(0), 4096).unwrap().0).unwrap();
            doomed(&end, &group_of(&end, &Vec::from_iter((0..SIZE).map(hear)), round[0]), round[1]);
            kill_process(getpid(), Signal::KILL).unwrap();
        });
    }
}

fn survivors_shrink_after_a_death_in_a_call(network: Network) {
    let call = Collective::allreduce(Op::<u32>::Sum);
    let doomed = |end: &Endpoint, group: &Group, calls| {
        for _ in 0..calls {
            end.collective(group, &call, &mut vec![1_u32; LONG]).unwrap();
        }
        std::mem::forget(end.start_collective(group, &call, vec![1_u32; LONG]));
    };
    with_a_death(&network, [[0, 1], [2, 0], [4, 1]], doomed, |end, group, dead| {
        let error = loop {
            let mut data = vec![1_u32; LONG];
            match end.collective(group, &call, &mut data) {
                Ok(()) => assert!(data == vec![5; LONG]),
                Err(error) => break error,
            }
        };
        assert_eq!(error.gone_peer(), Some(group.members()[dead]), "{error}");
        let rest = end.shrink(group).unwrap();
        assert_eq!((rest.members(), sum(end, &rest, 1)), (&all_but(group, dead)[..], Ok(4)));
    });
}

/// The member may die before the decision or after it, and so may be in the new group at all survivors or at none.
fn survivors_agree_although_a_member_dies_while_they_do(network: Network) {
    let doomed = |end: &Endpoint, group: &Group, micros| {
        end.barrier(group).unwrap();
        drop(end.within(Duration::from_micros(micros as u64)).shrink(group));
    };
    let rounds = [[0, 0], [0, 300], [0, 20_000], [1, 0], [3, 300]];
    with_a_death(&network, rounds, doomed, |end, group, dead| {
        drop(end.barrier(group));
        let mut rest = end.shrink(group).unwrap();
        let first_size = rest.size();
        if rest.members() == group.members() {
            assert_eq!(sum(end, &rest, 1).unwrap_err().gone_peer(), Some(group.members()[dead]));
            rest = end.shrink(&rest).unwrap();
        }
        assert_eq!(rest.members(), all_but(group, dead));
        assert_eq!(sum(end, &rest, first_size.into()), Ok(4 * u64::from(first_size)));
    });
}

#[test]
fn every_collective_names_the_member_that_is_dead() {
    let network = Network::sm();
    Victim::with(&network.config, |victim| {
        victim.kill();
        for dead in [0, 3] {
            around(
                &network,
                (dead, victim.address),
                |_| (),
                |end, world| {
                    let everyone = Vec::from_iter((0..world.size()).map(Rank));
                    for case in Case::all(world, 3, 0) {
                        let (share, group) =
                            (case.share(world), end.subgroup(world, &everyone).unwrap());
                        let mut output = share.output.clone();
                        let outcome = match &share.input {
                            Some(input) => {
                                end.collective(&group, &share.collective, (input, &mut output))
                            }
                            None => end.collective(&group, &share.collective, &mut output),
                        };
                        assert_eq!(outcome.unwrap_err().gone_peer(), Some(world.members()[dead]));
                    }
                    assert_eq!(sum(end, &end.shrink(world).unwrap(), 1), Ok(4));
                },
            );
        }
    });
}

#[test]
fn a_shrink_that_timed_out_on_a_stalled_member_goes_on_once_that_is_cut_off() {
    let (network, all_late) = (Network::sm(), Barrier::new(SIZE - 1));
    Victim::with(&network.config, |victim| {
        victim.stop();
        for stalled in [0, 2] {
            around(
                &network,
                (stalled, victim.address),
                |_| (),
                |end, group| {
                    assert_eq!(end.within(MOMENT).shrink(group).err(), Some(Error::TimedOut));
                    all_late.wait();
                    end.cut_off(group.members()[stalled]);
                    let rest = end.shrink(group).unwrap();
                    assert_eq!(
                        (rest.members(), sum(end, &rest, 1)),
                        (&all_but(group, stalled)[..], Ok(4))
                    );
                },
            );
        }
    });
}

#[test]
fn shrinking_ends_the_calls_that_wait_and_is_done_once() {
    Network::sm().job(3, |end, world| {
        let group = end.duplicate(world).unwrap();
        let call = Collective::allreduce(Op::<u32>::Sum);
        let lone =
            (group.rank() == Rank(1)).then(|| end.start_collective(&group, &call, vec![1_u32]));
        let rest = end.shrink(&group).unwrap();
        lone.into_iter().for_each(|it| assert_fails(it.finish().0, &["out of step"]));
        assert_fails(end.barrier(&group), &["out of step"]);
        assert_fails(end.shrink(&group), &["already"]);
        assert_eq!(sum(end, &rest, 1), Ok(3));
    });
}

/// The one that is left out asks only when the others have finished.
#[test]
fn of_two_members_that_have_lost_each_other_one_is_told_that_it_is_out() {
    for (kept, out) in [(0, 1), (0, 3), (2, 1)] {
        let (network, turn) = (Network::sm(), Barrier::new(4));
        let ends = Vec::from_iter((0..4).map(|n| network.open(n)));
        let addresses = Vec::from_iter(ends.iter().map(Endpoint::address));
        in_threads(ends, |rank, end| {
            let group = group_of(&end, &addresses, rank);
            group.members().iter().for_each(|&peer| _ = end.transports_to(peer).unwrap());
            end.barrier(&group).unwrap();
            turn.wait();
            (rank == kept).then(|| end.cut_off(group.members()[out]));
            if rank != out {
                let rest = end.shrink(&group).unwrap();
                assert_eq!(
                    (rest.members(), sum(&end, &rest, 1)),
                    (&all_but(&group, out)[..], Ok(3))
                );
            }
            turn.wait();
            if rank == out {
                assert_fails(end.shrink(&group), &["without this one"]);
            }
            turn.wait();
        });
    }
}

/// The member that is cut off never calls, and the one that cuts it off is not waiting for it.
#[test]
fn one_survivor_can_evict_a_member_and_the_calls_that_waited_for_it_end() {
    let (network, all_done) = (Network::sm(), Barrier::new(4));
    let ends = Vec::from_iter((0..4).map(|n| network.open(n)));
    let addresses = Vec::from_iter(ends.iter().map(Endpoint::address));
    in_threads(ends, |rank, end| {
        let group = group_of(&end, &addresses, rank);
        end.barrier(&group).unwrap();
        all_done.wait();
        if rank != 2 {
            let call = Collective::allreduce(Op::<u32>::Sum);
            let stuck = end.start_collective(&group, &call, vec![1_u32]);
            (rank == 1).then(|| end.cut_off(group.members()[2]));
            let rest = end.shrink(&group).unwrap();
            assert_eq!(stuck.finish().0.unwrap_err().gone_peer(), Some(group.members()[2]));
            assert_eq!((rest.members(), sum(&end, &rest, 1)), (&all_but(&group, 2)[..], Ok(3)));
        }
        all_done.wait();
    });
}
