//! The four collectives that have calls of their own, on every BTL and on groups of every small size.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use byway::{Endpoint, Group, Pattern, Rank};

use crate::rig::{Network, noise};

between_endpoints!(
    each_collective_is_right_on_one_to_nine_members,
    no_receive_matches_a_collective
);

fn each_collective_is_right_on_one_to_nine_members(network: Network) {
    for size in 1..=Network::CAPACITY {
        let (arrived, lengths) = (AtomicU32::new(0), [0, 3, network.long() / 2]);
        network.job(size, |endpoint, group| {
            for round in 1..=3 {
                arrived.fetch_add(1, SeqCst);
                endpoint.barrier(group).unwrap();
                assert!(arrived.load(SeqCst) >= round * group.size(), "a barrier leaked");
            }
            for len in lengths {
                check_broadcast(endpoint, group, len);
                check_allgather(endpoint, group, len);
                check_allreduce(endpoint, group, len.div_ceil(8));
            }
        });
    }
}

fn check_broadcast(endpoint: &Endpoint, group: &Group, len: usize) {
    for root in (0..group.size()).map(Rank) {
        let expected = noise(len + root.0 as usize);
        let mut data =
            if root == group.rank() { expected.clone() } else { vec![0; expected.len()] };
        endpoint.broadcast(group, root, &mut data).unwrap();
        assert!(data == expected, "from root {root} of {}", group.size());
    }
}

fn check_allgather(endpoint: &Endpoint, group: &Group, len: usize) {
    let expected = noise(len * group.size() as usize);
    let mut all = vec![0; expected.len()];
    let part = &expected[len * group.rank().0 as usize..][..len];
    endpoint.allgather(group, part, &mut all).unwrap();
    assert!(all == expected, "on {} members", group.size());
}

/// Joining digits is associative but does not commute, so it shows the order too.
fn check_allreduce(endpoint: &Endpoint, group: &Group, count: usize) {
    let join = |left: u64, right: u64| left * 10_u64.pow(right.ilog10() + 1) + right;
    let mut data = vec![u64::from(group.rank().0) + 1; count];
    endpoint.allreduce(group, &mut data, join).unwrap();
    let expected = 123_456_789 / 10_u64.pow(9 - group.size());
    assert!(data == vec![expected; count], "on {} members", group.size());
}

fn no_receive_matches_a_collective(network: Network) {
    network.job(3, |endpoint, group| {
        let mut greedy = endpoint.start_recv(Pattern::ANY, vec![0_u8; 64]);
        endpoint.barrier(group).unwrap();
        check_broadcast(endpoint, group, 8);
        check_allgather(endpoint, group, 8);
        check_allreduce(endpoint, group, 1);
        assert_eq!(endpoint.test(&mut greedy), None);
        assert_eq!(endpoint.try_probe(Pattern::ANY), Ok(None));
    });
}
