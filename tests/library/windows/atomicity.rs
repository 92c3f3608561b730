//! Accumulates and atomics from many peers at once, by the lock and by a NIC.

use byway::{Atomics, Endpoint, Group, LockKind, Op, Placement, Rank, RemoteWindow, Transport};
use byway_verbs::fake::{Fabric, Model};

use super::{accept, attach, contents, offer, open};
use crate::rig::isolation::apart_until_killed;
use crate::rig::{Network, Side, assert_fails, config, loopback, open_on, verbs};

const ROUNDS: u64 = 300;

/// An owner with three rails, and a peer that prefers each: `sm`, `tcp` and `verbs`.
fn mixed_endpoints() -> Vec<Endpoint> {
    let fabric = Fabric::new((0..4).map(Model::roce));
    let (with_sm, without) = (config(&[Transport::Sm, loopback()]), config(&[loopback()]));
    let open = |n| {
        let nic = [0, 3].contains(&n).then(|| verbs(&fabric, n));
        open_on(if n < 2 { &with_sm } else { &without }, Vec::from_iter(nic))
    };
    (0..4).map(open).collect()
}

/// Has the ranks from `first` on add to every word of rank 0's window, and draw tickets from its
/// first. No sum may lose a term, and no ticket may be drawn twice.
fn contend(end: &Endpoint, group: &Group, (atomics, words): (Atomics, usize), first: u32) {
    let atomics = if group.rank() == Rank(0) { atomics } else { Atomics::Lock };
    let window = end.window_with(8 * words, Placement::default(), atomics).unwrap();
    let windows = end.group_window(group, window).unwrap();
    let (shared, ones) = (end.window_at(&windows, Rank(0)).unwrap(), vec![1_u32; 2 * words - 2]);
    let round = |_| {
        end.accumulate(shared, 8, Op::Sum, &ones).unwrap();
        end.fetch_op(shared, 8, Op::Sum, 1_u32).unwrap();
        end.fetch_op(shared, 0, Op::Sum, 1_u64).unwrap()
    };
    end.fence(&windows).unwrap();
    let mut tickets = [if group.rank().0 < first { 0 } else { (0..ROUNDS).map(round).sum() }];
    end.fence(&windows).unwrap();
    end.allreduce(group, &mut tickets, |a, b| a + b).unwrap();

    let total = ROUNDS * u64::from(4 - first);
    assert_eq!(tickets, [(0..total).sum::<u64>()]);
    if group.rank() == Rank(0) {
        let mut expected = vec![total as u32; 2 * words];
        expected[1..3].copy_from_slice(&[0, 2 * total as u32]);
        assert!(contents::<u32>(&windows) == expected);
    }
}

#[test]
fn four_ranks_on_mixed_btls_get_the_exact_sum() {
    Network::job_of(mixed_endpoints(), |end, group| {
        contend(end, group, (Atomics::Lock, 3000), 0);
        let (rank, owner) = (group.rank().0 as usize, group.peer(Rank(0)).unwrap());
        let way = &end.transports_to(owner).unwrap()[0];
        assert!(way.starts_with(["self", "sm", "tcp", "verbs"][rank]), "{rank} went by {way}");
        assert_eq!(end.counters().protocols.window_mapped > 0, rank < 2);
    });
}

#[test]
fn three_peers_get_the_exact_sum_from_a_nic() {
    Network::roce().job(4, |end, group| contend(end, group, (Atomics::Nic, 3), 1));
}

#[test]
fn a_nics_atomics_are_refused_to_all_who_are_not_linked_through_it() {
    let ends = mixed_endpoints();
    let window = ends[0].window_with(16, Placement::default(), Atomics::Nic).unwrap();
    assert_fails(window.fetch_op(0, Op::Sum, 1_u64), &["NIC"]);
    for origin in &ends[..3] {
        origin.add_peer(&ends[0].address());
        let remote = attach(origin, &window);
        let unlinked = &["no link through that NIC"];
        assert_fails(origin.fetch_op(&remote, 0, Op::Sum, 1_u64), unlinked);
        assert_fails(origin.put_signal(&remote, 8, &[1_u64], (0, Op::Sum, 1)), unlinked);
        origin.flush(remote.owner()).unwrap();
        assert_eq!(origin.start_get(&remote, 0, vec![7_u64; 2]).finish().1, [0, 0]);
    }
}

on!([sm, tcp, meagre]: an_endpoint_with_no_atomic_nic_says_so);

fn an_endpoint_with_no_atomic_nic_says_so(network: Network) {
    let window = network.open(0).window_with(8, Placement::default(), Atomics::Nic);
    assert_fails(window, &["no NIC with atomics"]);
}

on!([sm, tcp, roce]: long_fetches_both_ways_do_not_wait_for_each_other);

fn long_fetches_both_ways_do_not_wait_for_each_other(network: Network) {
    let [near, far] = &network.pair();
    let ones = vec![1_u64; 400_000];
    let [(there, out), (here, back)] = [open(near, far, 3_200_000), open(far, near, 3_200_000)];
    let [mut first, mut second] = [ones.clone(), ones.clone()];
    let both = near.scope(|scope| {
        scope.get_accumulate(&out, 0, Op::Sum, &ones, &mut first)?;
        far.get_accumulate(&back, 0, Op::Sum, &ones, &mut second)
    });
    both.unwrap();
    assert!(first.iter().chain(&second).all(|&old| old == 0));
    assert!(contents::<u64>(&there) == ones && contents::<u64>(&here) == ones);
}

/// Longer than a page on any machine.
const HALF: usize = 64 << 10;

/// Adds ones to a mapped window, and is killed on reaching the second half of them.
fn die_while_accumulating(side: &Side, remote: &RemoteWindow) {
    extern "C" fn die(_: libc::c_int) {
        // SAFETY: a signal handler may call this.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    let mut ones = side.allocate::<u8>(2 * HALF).unwrap();
    ones.fill(1);
    // SAFETY: the pages are the buffer's alone, and the process ends at its first touch of them.
    unsafe {
        libc::signal(libc::SIGSEGV, die as *const () as libc::sighandler_t);
        libc::mprotect(ones[HALF..].as_mut_ptr().cast(), HALF, libc::PROT_NONE);
    }
    side.accumulate(remote, 0, Op::Sum, &ones[..]).unwrap();
}

#[test]
fn a_process_that_is_killed_while_it_holds_both_locks_lets_go_of_them() {
    let owner = |side: &Side| {
        let window = side.window(2 * HALF).unwrap();
        offer(side, &window);
        assert!(side.recv(side.tag(0), &mut [0_u8]).is_err());
        let halves = [0, HALF].map(|offset| window.fetch_op(offset, Op::Sum, 1_u8));
        assert_eq!(halves, [Ok(1), Ok(0)], "it should have died half way");
        side.lock(&attach(side, &window), LockKind::Exclusive).unwrap().unlock().unwrap();
    };
    apart_until_killed(config(&[Transport::Sm]), owner, |side| {
        let remote = accept(side);
        let _lock = side.lock(&remote, LockKind::Exclusive).unwrap();
        die_while_accumulating(side, &remote);
    });
}
