//! Waiting for a word to change, and reading one without writing it.

use byway::{Atomics, Error, Op, Rights};

use crate::rig::{MOMENT, Network};

between_endpoints!(
    a_waiter_that_is_asleep_sees_any_change_of_its_word,
    an_atomic_that_changes_nothing_stores_nothing,
);

fn a_waiter_that_is_asleep_sees_any_change_of_its_word(network: Network) {
    let (owner, origin) = (network.open(0), network.open(1).share());
    origin.add_peer(&owner.address());
    let window = owner.window(16).unwrap();
    let remote = origin.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
    for value in 1..=6_u64 {
        std::thread::scope(|threads| {
            threads.spawn(|| {
                std::thread::sleep(MOMENT);
                let changed = match value {
                    1 => origin.put_signal(&remote, 8, &[0_u8], (0, Op::Sum, 1)),
                    2 => origin.put(&remote, 0, &[value]),
                    3 => origin.fetch_op(&remote, 0, Op::Sum, 1_u64).map(drop),
                    4 => origin.accumulate(&remote, 0, Op::Sum, &[1_u64]),
                    5 => window.write(0, &[value]),
                    _ => window.fetch_op(0, Op::Sum, 1_u64).map(drop),
                };
                changed.and(origin.flush(remote.owner())).unwrap();
            });
            assert_eq!(owner.wait_signal(&window, 0, |word| word == value), Ok(value));
        });
    }
}

fn an_atomic_that_changes_nothing_stores_nothing(network: Network) {
    static READ_ONLY: [u64; 9] = [5; 9];
    let [near, far] = &network.pair();
    let bytes = std::ptr::slice_from_raw_parts_mut((&raw const READ_ONLY).cast_mut().cast(), 72);
    // SAFETY: the memory is static, and none of the operations below writes it.
    let window = unsafe { far.window_over(bytes, Atomics::Lock) }.unwrap();
    let remote = near.attach(window.key(.., Rights::READ).unwrap().as_bytes()).unwrap();
    let mut old = [0_u64; 9];
    near.get_accumulate(&remote, 0, Op::Read, &[0_u64; 9], &mut old).unwrap();
    assert_eq!(old, READ_ONLY);
    assert_eq!(near.fetch_op(&remote, 0, Op::Or, 0_u64), Err(Error::Forbidden(Rights::ATOMIC)));
    for op in [Op::Read, Op::Min, Op::ReplaceIf(6)] {
        assert_eq!(window.fetch_op(0, op, 7_u64), Ok(5));
    }
}
