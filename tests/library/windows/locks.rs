//! Shared and exclusive locks: whom they keep out, in what order, and how they end.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use byway::LockKind::{self, Exclusive, Shared};
use byway::{Endpoint, Error, Rank, RemoteWindow, Window, WindowLock};
use byway_btl::testing::Quirks;

use super::{accept, attach, contents, offer, open};
use crate::rig::{MOMENT, Network, Side, eventually, mock};

on_every_btl!(only_shared_locks_are_held_together_and_a_wait_that_times_out_leaves_nothing);
on!([sm, tcp, roce]:
    an_exclusive_lock_makes_a_get_and_a_put_one_step,
    a_shared_lock_does_not_overtake_an_exclusive_one,
    a_lock_is_released_when_its_holders_endpoint_goes,
    revoking_a_key_turns_away_both_the_holder_and_the_waiter,
);

/// Whether a lock is still not granted after a moment.
fn is_kept_out(origin: &Endpoint, remote: &RemoteWindow, kind: LockKind) -> bool {
    matches!(origin.within(MOMENT).lock(remote, kind), Err(Error::TimedOut))
}

fn only_shared_locks_are_held_together_and_a_wait_that_times_out_leaves_nothing(network: Network) {
    let [near, far] = &network.pair();
    let (window, remote) = open(near, far, 8);
    let own = attach(far, &window);
    for (held, wanted) in [(Exclusive, Exclusive), (Exclusive, Shared), (Shared, Exclusive)] {
        let lock = far.lock(&own, held).unwrap();
        assert!(is_kept_out(near, &remote, wanted), "{held:?} let {wanted:?} in");
        lock.unlock().unwrap();
    }
    let _together = [far.lock(&own, Shared).unwrap(), near.lock(&remote, Shared).unwrap()];
}

fn an_exclusive_lock_makes_a_get_and_a_put_one_step(network: Network) {
    network.job(4, |end, group| {
        let windows = end.group_window(group, end.window(8).unwrap()).unwrap();
        let (counter, mut value) = (end.window_at(&windows, Rank(0)).unwrap(), [0_u64]);
        for _ in 0..50 {
            let _lock = end.lock(counter, Exclusive).unwrap();
            end.get(counter, 0, &mut value).unwrap();
            end.put(counter, 0, &[value[0] + 1]).unwrap();
        }
        end.fence(&windows).unwrap();
        assert_eq!(contents::<u64>(&windows), [if group.rank() == Rank(0) { 200 } else { 0 }]);
    });
}

/// The owner holds a shared lock. Once a peer waits for an exclusive one, `then` gets the owner's
/// side, its window and that lock; `waiter` gets the peer's outcome.
fn with_a_waiter(
    network: &Network,
    then: impl Fn(&Side, &Window, &RemoteWindow, WindowLock) + Sync,
    waiter: impl Fn(&Side, &RemoteWindow, byway::Result<WindowLock>) + Sync,
) {
    network.duet(|side, is_owner| {
        if is_owner {
            let (window, own) = open(side, side, 8);
            let lock = side.lock(&own, Shared).unwrap();
            offer(side, &window);
            // A second sharer is kept out only by a waiter ahead of it, or once by a slow machine.
            eventually(|| (0..3).all(|_| is_kept_out(side, &own, Shared)));
            then(side, &window, &own, lock);
            side.hear(1);
        } else {
            let remote = accept(side);
            waiter(side, &remote, side.lock(&remote, Exclusive));
            side.say(1);
        }
    });
}

fn a_shared_lock_does_not_overtake_an_exclusive_one(network: Network) {
    let owner = |side: &Side, window: &Window, own: &RemoteWindow, lock: WindowLock| {
        lock.unlock().unwrap();
        let _after = side.lock(own, Shared).unwrap();
        assert_eq!(contents::<u64>(window), [7]);
    };
    with_a_waiter(&network, owner, |side, remote, lock| {
        side.put(remote, 0, &[7_u64]).unwrap();
        lock.unwrap().unlock().unwrap();
    });
}

fn revoking_a_key_turns_away_both_the_holder_and_the_waiter(network: Network) {
    let owner = |side: &Side, window: &Window, own: &RemoteWindow, lock: WindowLock| {
        side.revoke_all(window).unwrap();
        assert_eq!(side.put(own, 0, &[1_u8]), Err(Error::Revoked(own.owner())));
        lock.unlock().unwrap();
        side.lock(&attach(side, window), Exclusive).unwrap().unlock().unwrap();
    };
    with_a_waiter(&network, owner, |side, _, lock| {
        assert_eq!(lock.err(), Some(Error::Revoked(side.peer)));
    });
}

fn a_lock_is_released_when_its_holders_endpoint_goes(network: Network) {
    let [near, far] = network.pair();
    let (window, remote) = open(&near, &far, 8);
    let own = attach(&far, &window);
    std::mem::forget(near.lock(&remote, Exclusive).unwrap());
    assert!(is_kept_out(&far, &own, Shared));
    drop(near);
    far.lock(&own, Exclusive).unwrap().unlock().unwrap();
}

#[test]
fn an_unlock_that_times_out_keeps_the_lock_until_an_earlier_get_is_over() {
    let quirks = [(); 2].map(|()| Quirks { put: false, get: false, ..Quirks::default() });
    let owners_rail = quirks[1].probe.clone();
    let [near, far] = &Network::of(move |n| vec![mock::<0>(&quirks[usize::from(n)])]).pair();
    let (window, remote) = open(near, far, 8);
    let own = attach(far, &window);
    let hurried = near.within(Duration::from_secs(3));
    let lock = hurried.lock(&remote, Exclusive).unwrap();
    owners_rail.held.store(true, Relaxed);
    let get = near.start_get(&remote, 0, vec![1_u8; 8]);
    let unlocked = lock.unlock();
    let is_kept = (0..10).all(|_| is_kept_out(far, &own, Exclusive));
    owners_rail.held.store(false, Relaxed);
    assert_eq!((unlocked, is_kept), (Err(Error::TimedOut), true));
    let _next = far.lock(&own, Exclusive).unwrap();
    assert_eq!(get.finish().1, [0; 8]);
}
