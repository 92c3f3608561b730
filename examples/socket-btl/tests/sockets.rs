//! The transport on its own, through the conformance suite, and then under two endpoints.

use std::time::Duration;

use byway::{Config, Endpoint, Op, Rights, StartError, Tag, Transport};
use byway_btl::testing::Bench;
use byway_btl::{Path, conformance};
use socket_btl::Sockets;

fn bench() -> Bench<Sockets> {
    Bench::new(Sockets::open().unwrap(), Sockets::open().unwrap(), Path::Unix { pid: None })
}

conformance!(suite, bench());

#[test]
fn endpoints_send_put_get_and_accumulate_over_it() -> Result<(), StartError> {
    let mut config = Config::default();
    config.transports = vec![Transport::external("sockets", || Ok(Box::new(Sockets::open()?)))];
    let ends = [Endpoint::open(&config)?, Endpoint::open(&config)?];
    let [near, far] = ends.each_ref().map(|end| end.within(Duration::from_secs(60)));
    let peer = near.add_peer(&far.address());
    assert_eq!(near.transports_to(peer)?, ["sockets"]);

    let numbers: Vec<u64> = (0..1 << 17).collect();
    // A receive with a deadline would keep its buffer from the peer, and take the message in fragments.
    let receive = ends[1].start_recv(Tag(1), vec![0_u64; numbers.len()]);
    near.send((peer, Tag(1)), &numbers)?;
    let (outcome, mut received) = receive.finish();
    assert_eq!(outcome?.len, 1 << 20);
    assert!(received == numbers);

    let window = far.window(1 << 20)?;
    let remote = near.attach(window.key(.., Rights::all())?.as_bytes())?;
    near.put(&remote, 0, &numbers)?;
    near.flush(peer)?;
    assert_eq!(near.fetch_op(&remote, 56, Op::Sum, 100_u64)?, 7);
    near.get(&remote, 0, &mut received)?;
    assert_eq!(received[6..9], [6, 107, 8]);
    assert_eq!(near.counters().rails[0].put_bytes, 2 << 20);
    Ok(())
}
