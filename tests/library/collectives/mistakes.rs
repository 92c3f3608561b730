//! Members that disagree, and calls that are refused or given up.

use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;

use byway::{Collective, Endpoint, Error, Group, Op, Parts, Rank, Reduction, Result};
use byway::{Source, Strided};

use super::{LONG, sum};
use crate::rig::{MOMENT, Network, assert_fails, in_threads};

on!([sm, tcp, udp]: every_member_is_told_what_they_disagree_on);

const SIZE: usize = 5;
const ROOT: Rank = Rank(1);

/// A call with an input and an output of so many elements.
#[derive(Clone)]
struct Call(Collective<u32>, usize, usize);

impl Call {
    fn make(&self, end: &Endpoint, group: &Group) -> Result<()> {
        end.collective(group, &self.0, (&vec![1_u32; self.1], &mut vec![0_u32; self.2]))
    }
}

/// A call of each kind that has two buffers, with parts of `unit` elements.
fn calls(unit: usize, root: Rank, op: Op<u32>) -> [Call; 14] {
    let (all, parts) = (SIZE * unit, [unit; SIZE]);
    [
        Call(Collective::gather(root), unit, all),
        Call(Collective::gatherv(root, parts), unit, all),
        Call(Collective::scatter(root), all, unit),
        Call(Collective::scatterv(root, parts), all, unit),
        Call(Collective::reduce(root, op), unit, unit),
        Call(Collective::allreduce(op), unit, unit),
        Call(Collective::reduce_scatter(op), all, unit),
        Call(Collective::reduce_scatterv(op, parts), all, unit),
        Call(Collective::scan(op), unit, unit),
        Call(Collective::exclusive_scan(op), unit, unit),
        Call(Collective::allgather(), unit, all),
        Call(Collective::allgatherv(parts), unit, all),
        Call(Collective::alltoall(), all, all),
        Call(Collective::alltoallv(parts, parts), all, all),
    ]
}

/// Asserts that a call fails at every member when one is odd, and that the group is then closed.
#[track_caller]
fn assert_all_fail(
    (end, world): (&Endpoint, &Group),
    (odd, phrase): (usize, &str),
    call: impl Fn(&Group, bool) -> Result<()>,
) {
    let group = end.duplicate(world).unwrap();
    assert_fails(call(&group, group.rank().0 as usize == odd % SIZE), &[phrase]);
    assert!(end.barrier(&group).is_err());
}

fn every_member_is_told_what_they_disagree_on(network: Network) {
    network.job(SIZE as u8, |end, world| {
        let mut turn = 0;
        let mut check = |phrase, usual: &[Call], odd: &[Call]| {
            for (usual, odd) in usual.iter().zip(odd) {
                turn += 1;
                let call = |group: &_, is_odd| if is_odd { odd } else { usual }.make(end, group);
                assert_all_fail((end, world), (turn, phrase), call);
            }
        };
        // The lengths choose different algorithms.
        let [none, short, longer, long] = [0, 2, 3, LONG / 8].map(|it| calls(it, ROOT, Op::Sum));
        for (usual, odd) in [(&short, &longer), (&short, &long), (&long, &short), (&short, &none)] {
            check("different lengths", usual, odd);
        }
        for (unit, usual) in [(2, &short), (LONG / 8, &long)] {
            check("different collectives", usual, &usual[1..]);
            check("different roots", &usual[..5], &calls(unit, Rank(3), Op::Sum));
            check("different reductions", &usual[4..10], &calls(unit, ROOT, Op::Max)[4..]);
        }
        let [twice, thrice] = [2, 3].map(|it| calls(2, ROOT, Op::ScaledSum(it)));
        check("different reductions", &twice[5..6], &thrice[5..]);
    });
}

#[test]
fn a_broadcast_and_a_barrier_are_checked_like_the_rest() {
    Network::sm().job(SIZE as u8, |end, world| {
        let broadcast =
            |group: &_, root, len| end.broadcast(group, Rank(root), &mut vec![0_u32; len]);
        for (odd, len) in (0..SIZE).flat_map(|odd| [(odd, 1), (odd, LONG)]) {
            assert_all_fail((end, world), (odd, "different lengths"), |group, is_odd| {
                broadcast(group, 1, if is_odd { 2 } else { len })
            });
            assert_all_fail((end, world), (odd, "different roots"), |group, is_odd| {
                broadcast(group, is_odd.into(), len)
            });
            assert_all_fail((end, world), (odd, "different collectives"), |group, is_odd| {
                if is_odd { end.barrier(group) } else { broadcast(group, 1, len) }
            });
        }
    });
}

#[test]
fn types_must_agree_unless_one_is_bytes_and_nothing_is_combined() {
    Network::sm().job(SIZE as u8, |end, world| {
        assert_all_fail((end, world), (2, "different types"), |group, is_odd| match is_odd {
            true => end.broadcast(group, ROOT, &mut [0.0_f32]),
            false => end.broadcast(group, ROOT, &mut [0_u32]),
        });
        assert_all_fail((end, world), (4, "different types"), |group, is_odd| match is_odd {
            true => end.collective(group, &Collective::allreduce(Op::<u8>::Sum), &mut [0_u8; 4]),
            false => end.collective(group, &Collective::allreduce(Op::<u32>::Sum), &mut [0_u32]),
        });
        let (mut bytes, mut number) = ([0_u8; 4], [0x0403_0201_u32]);
        match world.rank() {
            ROOT => end.broadcast(world, ROOT, &mut number).unwrap(),
            _ => {
                assert_eq!(end.broadcast(world, ROOT, &mut bytes).map(|()| bytes), Ok([1, 2, 3, 4]))
            }
        }
    });
}

#[test]
fn counts_that_differ_for_one_pair_of_members_fail_at_all_of_them() {
    Network::sm().job(SIZE as u8, |end, world| {
        for (odd, uneven) in [(0, [2, 2, 2, 1, 3]), (3, [4, 0, 2, 2, 2])] {
            let calls: [fn([usize; SIZE]) -> Call; 3] = [
                |parts| Call(Collective::alltoallv(parts, [2; SIZE]), 10, 10),
                |parts| Call(Collective::alltoallv([2; SIZE], parts), 10, 10),
                |parts| Call(Collective::allgatherv(parts), 2, 10),
            ];
            for call in calls {
                assert_all_fail((end, world), (odd, "different lengths"), |group, is_odd| {
                    call(if is_odd { uneven } else { [2; SIZE] }).make(end, group)
                });
            }
        }
    });
}

#[test]
fn a_part_so_long_that_the_whole_would_overflow_is_only_a_wrong_length() {
    Network::sm().job(4, |end, world| {
        assert_all_fail((end, world), (2, "different lengths"), |group, is_odd| {
            let layout = Strided::of::<u8>(1, &[(if is_odd { 1 << 62 } else { 2 }, 0)]).unwrap();
            let part = Source::strided(&[7_u8], &layout).unwrap();
            end.collective(group, &Collective::<u8>::gather(ROOT), (part, &mut [0_u8; 8]))
        });
    });
}

/// Of eight members, rank 4 is no power of two from the root, and yet is its child.
#[test]
fn a_failure_reaches_a_member_that_waits_although_all_between_have_finished_and_left() {
    let ends = [0, 1, 2, 3, 4, 5, 6, 7].map(|n| Network::sm().open(n));
    let (addresses, both_have_failed) = (ends.each_ref().map(Endpoint::address), Barrier::new(2));
    in_threads(ends, |rank, end| {
        let members = addresses.iter().map(|address| end.add_peer(address)).collect();
        let group = Group::new(0, members, Rank(rank as u32)).unwrap();
        let reduce = |is_faulty| {
            let how = Reduction::commutative(move |left: u32, right| {
                if is_faulty {
                    sleep(10 * MOMENT);
                    panic!("as planned");
                }
                left + right
            });
            end.within(500 * MOMENT).collective(&group, &Collective::reduce(ROOT, how), &mut [1])
        };
        reduce(false).unwrap();
        (rank == 4).then(|| sleep(5 * MOMENT));
        let outcome = reduce(rank == 4);
        if let 1 | 4 = rank {
            both_have_failed.wait();
            assert_fails(outcome, &[if rank == 4 { "panicked" } else { "out of step" }]);
        }
    });
}

#[test]
fn what_a_member_sends_before_it_hears_of_a_failure_is_not_kept() {
    static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);
    let has_counted = Barrier::new(2);
    Network::sm().job(2, |end, world| {
        let (group, is_slow) = (end.duplicate(world).unwrap(), world.rank() == ROOT);
        let call = Collective::allreduce(Reduction::commutative(move |left: u32, right| {
            while is_slow && !HAS_GIVEN_UP.load(Relaxed) {
                sleep(MOMENT);
            }
            left + right
        }));
        let patience = if is_slow { 500 } else { 5 } * MOMENT;
        let _failed = end.within(patience).collective(&group, &call, &mut [1; 4096]);
        HAS_GIVEN_UP.store(true, Relaxed);
        (0..2).for_each(|_| end.barrier(world).unwrap());
        let kept = end.telemetry().totals.queues.unexpected;
        has_counted.wait();
        assert_eq!(kept, 0);
    });
}

/// Calls whose arguments do not fit together, at any member.
fn refusable() -> [Call; 8] {
    let overlapping = Parts::from_ranges([0..2, 1..3, 4..6, 6..8, 8..10]);
    [
        Call(Collective::reduce(Rank(SIZE as u32), Op::Sum), 2, 2),
        Call(Collective::allreduce(Op::ReplaceIf(0)), 2, 2),
        Call(Collective::allreduce(Op::Sum), 2, 3),
        Call(Collective::allgather(), 2, 9),
        Call(Collective::alltoall(), 7, 7),
        Call(Collective::allgatherv([2; SIZE - 1]), 2, 10),
        Call(Collective::allgatherv([2; SIZE]), 2, 9),
        Call(Collective::allgatherv(overlapping), 2, 10),
    ]
}

#[test]
fn a_call_that_one_member_has_refused_fails_at_the_others() {
    Network::sm().job(SIZE as u8, |end, world| {
        for (odd, call) in refusable().iter().enumerate() {
            let group = end.duplicate(world).unwrap();
            if group.rank().0 as usize == odd % SIZE {
                assert!(call.make(end, &group).is_err() && end.barrier(&group).is_err());
            } else {
                assert_fails(sum(end, &group, 1), &["refused"]);
            }
        }
    });
}

#[test]
fn a_group_goes_on_after_a_call_that_every_member_has_refused() {
    Network::sm().job(SIZE as u8, |end, world| {
        for call in refusable() {
            assert!(call.make(end, world).is_err());
            assert_eq!(sum(end, world, 1), Ok(5));
        }
        let bitwise = Collective::allreduce(Op::<f32>::Xor);
        assert_fails(
            end.start_collective(world, &bitwise, vec![0.0_f32]).finish().0,
            &["integers"],
        );
    });
}

#[test]
fn a_call_that_is_cancelled_or_dropped_fails_the_later_ones_and_not_the_earlier() {
    Network::sm().job(3, |end, world| {
        for is_dropped in [false, true] {
            let (group, call) =
                (end.duplicate(world).unwrap(), Collective::allreduce(Op::<u32>::Sum));
            let start = || end.start_collective(&group, &call, vec![1_u32; LONG]);
            end.barrier(&group).unwrap();
            let earlier = start();
            if group.rank() == ROOT {
                let mut request = start();
                if !is_dropped {
                    request.cancel();
                    assert_eq!(request.finish().0, Err(Error::Cancelled));
                }
            }
            end.barrier(world).unwrap();
            assert_fails(start().finish().0, &["out of step"]);
            let (outcome, data) = earlier.finish();
            assert!(outcome.is_ok() && data == vec![3; LONG]);
        }
    });
}

#[test]
fn no_call_succeeds_until_every_member_has_started_it() {
    Network::sm().job(SIZE as u8, |end, world| {
        let calls = calls(2, ROOT, Op::Sum);
        let start = |Call(call, input, output): &Call| {
            let pair = byway::Pair { input: vec![1_u32; *input], output: vec![0_u32; *output] };
            end.start_collective(world, call, pair)
        };
        let (is_late, meeting) = (world.rank().0 == 4, end.duplicate(world).unwrap());
        let mut requests = Vec::from_iter(calls.iter().filter(|_| !is_late).map(start));
        if !is_late {
            assert_eq!(end.within(MOMENT).wait_any(&mut requests).err(), Some(Error::TimedOut));
        }
        end.barrier(&meeting).unwrap();
        requests.extend(calls.iter().filter(|_| is_late).map(start));
        end.wait_all(&mut requests).unwrap();
    });
}
