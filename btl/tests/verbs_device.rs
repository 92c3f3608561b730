//! The `verbs` BTL on the first real RDMA device, with both ends in this process:
//!
//! ```sh
//! testbed/run --nodes 1 -- TEST_BINARY --ignored --test-threads 1
//! ```

#![cfg(feature = "ibv")]

use byway_btl::testing::Bench;
use byway_btl::verbs::{Ibv, PortOptions, Verbs};
use byway_btl::*;

const PATH: Path = Path::Unix { pid: None };

fn bench() -> Bench<Verbs<Ibv>> {
    let open = || Verbs::open(&Ibv, None, &PortOptions::default()).unwrap();
    Bench::new(open(), open(), PATH)
}

conformance!(
    #[ignore = "needs an RDMA device"]
    first_device,
    bench()
);

#[test]
#[ignore = "needs an RDMA device"]
fn a_vanished_peer_gives_link_down() {
    let mut bench = bench();
    let far = bench.far();
    far.btl.disconnect(far.link);
    bench.send(b"anyone?", Source::EMPTY, Urgency::Now);
    assert!(bench.near().next_failure().1.to_string().contains("retries exceeded"));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_link_takes_at_most_16_kib() {
    const LINKS: usize = 256;
    // One huge page would count as 8 KiB for every link.
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
    let resident = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
    };
    let (mut bench, contact) = (bench(), Contact::new(PeerIndex(0), Role::Acceptor, PATH));
    let before = resident();
    for _ in 0..LINKS {
        bench.near().btl.offer(contact).unwrap();
    }
    let each = resident().saturating_sub(before) / LINKS;
    println!("a link takes {each} bytes");
    assert!(each <= 16 << 10);
}
