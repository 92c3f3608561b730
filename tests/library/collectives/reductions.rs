//! The ways of combining, and the bits that they give.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use byway::{Atomics, Rank, Rights, SharedEndpoint};
use byway::{Collective, Element, Endpoint, Group, Located, Number, Op, Reduction, bf16, f16};

use super::{LONG, sum};
use crate::rig::{Network, assert_fails, eventually};

on!([sm, tcp, udp]: a_sum_of_floats_has_the_same_bits_everywhere_and_on_a_rerun);

/// Asserts what comes of each member's giving its own of `values`, in a short call and in a long one.
#[track_caller]
fn assert_gives<T: Element + PartialEq>(
    (end, group): (&Endpoint, &Group),
    how: impl Into<Reduction<T>>,
    values: [T; 3],
    expected: T,
) {
    let call = Collective::allreduce(how);
    for count in [1, 67, 40_001] {
        let mut data = vec![values[group.rank().0 as usize]; count];
        end.collective(group, &call, &mut data).unwrap();
        assert!(data == vec![expected; count], "with {count} elements");
    }
}

fn check_arithmetic<T: Number>(member: (&Endpoint, &Group), of: fn(u8) -> T) {
    let (scaled, last, first) = (Op::ScaledSum(of(2)), Op::Replace, Op::Read);
    for (op, expected) in [
        (Op::Sum, 10),
        (scaled, 20),
        (Op::Product, 30),
        (Op::Min, 2),
        (Op::Max, 5),
        (last, 2),
        (first, 3),
    ] {
        assert_gives(member, op, [3, 5, 2].map(of), of(expected));
    }
}

#[test]
fn the_operations_of_one_sided_access_reduce_integers_and_floats_of_every_width() {
    Network::sm().job(3, |end, group| {
        check_arithmetic((end, group), |it| it as i8);
        check_arithmetic((end, group), u64::from);
        check_arithmetic((end, group), f16::from);
        check_arithmetic((end, group), bf16::from);
        check_arithmetic((end, group), f32::from);
        check_arithmetic((end, group), f64::from);
        for (op, expected) in [(Op::And, 0b0001), (Op::Or, 0b1111), (Op::Xor, 0b1101)] {
            assert_gives((end, group), op, [0b0011_u16, 0b0111, 0b1001], expected);
        }
    });
}

#[test]
fn min_loc_and_max_loc_take_the_lower_index_of_a_tie() {
    Network::sm().job(3, |end, group| {
        let at = |(value, index)| Located::<f64> { value, index };
        let values = [(2.5, 9), (-1.0, 4), (2.5, 7)].map(at);
        assert_gives((end, group), Reduction::min_loc(), values, at((-1.0, 4)));
        assert_gives((end, group), Reduction::max_loc(), values, at((2.5, 7)));
    });
}

#[test]
fn a_users_own_reduction_takes_elements_of_any_size() {
    Network::sm().job(3, |end, group| {
        let ends = Reduction::ordered(|left: [u8; 7], right: [u8; 7]| {
            std::array::from_fn(|at| if at < 3 { left[at] } else { right[at] })
        });
        assert_gives((end, group), ends, [[1; 7], [2; 7], [3; 7]], [1, 1, 1, 3, 3, 3, 3]);
    });
}

#[test]
fn a_reduction_that_panics_fails_its_call_and_harms_no_other_group() {
    Network::sm().job(3, |end, world| {
        for count in [1, LONG] {
            let group = end.duplicate(world).unwrap();
            let faulty = Reduction::commutative(|_, _: u32| panic!("as planned"));
            let outcome =
                end.collective(&group, &Collective::allreduce(faulty), &mut vec![0_u32; count]);
            let error = outcome.unwrap_err().to_string();
            let panics = sum(end, world, error.contains("panicked").into()).unwrap();
            assert!(panics > 0, "no member was told of the panic: {error}");
            assert_fails(end.barrier(&group), &[]);
        }
    });
}

#[test]
fn a_reduction_is_refused_its_own_endpoint_and_may_still_drop_what_is_that_ones() {
    Network::sm().job(2, |end, world| {
        let (kept, memory) = (end.window(8).unwrap(), Arc::new(AtomicU64::new(0)));
        let bytes = std::ptr::slice_from_raw_parts_mut(memory.as_ptr().cast(), 8);
        // SAFETY: the window keeps the word, which nothing else uses.
        let dropped =
            unsafe { end.window_keeping(bytes, memory.clone(), Atomics::default()) }.unwrap();
        let _key = dropped.key(.., Rights::READ).unwrap();
        let (kept, dropped) = (Arc::new(kept), Mutex::new(Some(dropped)));
        let (own, other) = (kept.clone(), Network::sm().open(2));
        let foreign = other.window(8).unwrap();
        let how = Reduction::commutative(move |left: u32, right| {
            assert_fails(own.users(), &["must not use its own endpoint"]);
            foreign.users().unwrap();
            dropped.lock().unwrap().take();
            left + right
        });
        let (call, mut values) = (Collective::allreduce(how), [1]);
        end.collective(world, &call, &mut values).unwrap();
        // Its key would keep the memory, if that had not been revoked.
        eventually(|| Arc::strong_count(&memory) == 1);
        assert_eq!((values, kept.users().unwrap()), ([2], vec![]));
    });
}

#[test]
fn a_reduction_may_drop_the_last_of_a_shared_endpoint() {
    static OWN: Mutex<Option<SharedEndpoint>> = Mutex::new(None);
    let [first, second] = [0, 1].map(|n| Network::sm().open(n));
    let addresses = [first.address(), second.address()];
    let group = |end: &Endpoint, rank| {
        Group::new(0, addresses.iter().map(|it| end.add_peer(it)).collect(), Rank(rank)).unwrap()
    };
    let (ours, theirs, first) = (group(&first, 0), group(&second, 1), first.share());
    let call = Collective::allreduce(Reduction::commutative(|left: u32, right| {
        assert_fails(OWN.lock().unwrap().take().unwrap().close(), &["its own endpoint"]);
        left + right
    }));
    std::mem::forget(first.start_collective(&ours, &call, vec![1]));
    *OWN.lock().unwrap() = Some(first);
    let add = Collective::allreduce(Reduction::commutative(u32::wrapping_add));
    let mut values = [1];
    second.collective(&theirs, &add, &mut values).unwrap();
    assert_eq!(values, [2]);
    eventually(|| second.barrier(&theirs).is_err_and(|it| it.gone_peer().is_some()));
}

fn a_sum_of_floats_has_the_same_bits_everywhere_and_on_a_rerun(network: Network) {
    let results = Mutex::new(Vec::new());
    for run in 0..2 {
        network.job(5, |end, group| {
            let mut rng = fastrand::Rng::with_seed(group.rank().0.into());
            let mut bits = Vec::new();
            for count in [9, 3000, LONG / 4] {
                // Magnitudes so far apart that every order of adding rounds in its own way.
                let number = |_| (rng.f32() - 0.5) * 2_f32.powi(rng.i32(-12..12));
                let mut data = Vec::from_iter((0..count).map(number));
                if group.rank().0 == 4 * run {
                    std::thread::sleep(crate::rig::MOMENT);
                }
                end.collective(group, &Collective::allreduce(Op::<f32>::Sum), &mut data).unwrap();
                bits.extend(data.into_iter().map(f32::to_bits));
            }
            results.lock().unwrap().push(bits);
        });
    }
    let results = results.into_inner().unwrap();
    assert!(results.len() == 10 && results.iter().all(|it| *it == results[0]));
}
