//! A window at each member of a group: fences, and computing in place between them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use byway::{Endpoint, Error, Group, GroupWindow, Rank, Rights};

use super::contents;
use crate::rig::{MOMENT, Network, assert_fails};

between_endpoints!(each_computation_sees_the_puts_before_it_and_none_after);
on!([sm, tcp]:
    mismatched_calls_close_every_members_window,
    the_fences_of_two_windows_never_meet_however_the_program_seeds_its_generator,
    a_panic_while_computing_closes_every_members_window,
    a_fence_that_times_out_closes_the_window,
    a_second_key_refuses_the_slice_until_it_is_revoked,
);

fn windows(end: &Endpoint, group: &Group) -> GroupWindow {
    end.group_window(group, end.window(16).unwrap()).unwrap()
}

fn assert_closed(end: &Endpoint, windows: &mut GroupWindow) {
    assert_fails(end.window_at(windows, Rank(0)), &["closed for good"]);
    assert_fails(end.fence(windows), &["closed for good"]);
    assert_fails(end.compute(windows, |_: &mut [u8]| ()), &["closed for good"]);
}

fn the_fences_of_two_windows_never_meet_however_the_program_seeds_its_generator(network: Network) {
    network.job(2, |end, group| {
        let mut both = [(); 2].map(|()| {
            fastrand::seed(1);
            windows(end, group)
        });
        let (own, hasty) = (&mut both[group.rank().0 as usize], end.within(MOMENT));
        let outcome = hasty.compute(own, |_: &mut [u8]| panic!("it was lent"));
        assert_eq!(outcome, Err::<(), _>(Error::TimedOut));
        end.barrier(group).unwrap();
    });
}

fn each_computation_sees_the_puts_before_it_and_none_after(network: Network) {
    network.job(3, |end, group| {
        let (mut windows, next) = (windows(end, group), Rank((group.rank().0 + 1) % 3));
        for round in 0..20_u64 {
            let neighbour = end.window_at(&windows, next).unwrap();
            end.put(neighbour, 8, windows.source(0, 8).unwrap()).unwrap();
            let step = |cells: &mut [u64]| {
                cells[0] = cells[1] + 1;
                cells[1]
            };
            assert_eq!(end.compute(&mut windows, step), Ok(round));
        }
        drop(end.start_put(end.window_at(&windows, next).unwrap(), 8, vec![99_u64]));
        end.fence(&windows).unwrap();
        assert_eq!(contents::<u64>(&windows), [20, 99]);
    });
}

fn mismatched_calls_close_every_members_window(network: Network) {
    network.job(3, |end, group| {
        let mut windows = windows(end, group);
        let outcome = match group.rank() {
            Rank(0) => end.fence(&windows),
            _ => end.compute(&mut windows, |_: &mut [u8]| panic!("it must not get the slice")),
        };
        assert_fails(outcome, &["`fence`", "`compute`"]);
        assert_closed(end, &mut windows);
    });
}

fn a_panic_while_computing_closes_every_members_window(network: Network) {
    network.job(3, |end, group| {
        let mut windows = windows(end, group);
        let work = |_: &mut [u8]| assert!(group.rank() != Rank(1), "on purpose");
        match catch_unwind(AssertUnwindSafe(|| end.compute(&mut windows, work))) {
            Ok(outcome) => assert_fails(outcome, &["panicked"]),
            Err(_) => assert_eq!(group.rank(), Rank(1)),
        }
        assert_closed(end, &mut windows);
    });
}

fn a_fence_that_times_out_closes_the_window(network: Network) {
    network.job(2, |end, group| {
        let mut windows = windows(end, group);
        if group.rank() == Rank(0) {
            assert_eq!(end.within(MOMENT).fence(&windows), Err(Error::TimedOut));
            assert_closed(end, &mut windows);
        }
    });
}

fn a_second_key_refuses_the_slice_until_it_is_revoked(network: Network) {
    network.job(2, |end, group| {
        let mut windows = windows(end, group);
        let key = windows.key(..1, Rights::READ).unwrap();
        assert_fails(end.compute(&mut windows, |_: &mut [u8]| ()), &["a key besides"]);
        end.revoke(&key).unwrap();
        assert_eq!(end.compute(&mut windows, |bytes: &mut [u8]| bytes.len()), Ok(16));
    });
}
