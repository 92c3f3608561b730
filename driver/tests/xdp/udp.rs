//! A UDP port on a veth pair, where an AF_XDP port sees what is really sent.

use std::process::Command;

use byway_driver::testing::traffic::{collect, eventually, numbered, pooled, send, sleep};
use byway_driver::udp::Udp;
use byway_driver::{Armed, Options, Port};

use crate::veth::{self, End};

fn open(end: &End) -> Udp {
    end.enter();
    Udp::open(veth::NAME, &Options::default()).unwrap()
}

#[test]
#[ignore = "needs root"]
fn datagrams_leave_with_id_0_and_df_and_one_with_no_route_is_lost() {
    let (near, far) = veth::pair(1500, 1);
    let (mut port, mut observer) = (open(&near), far.open());
    assert_eq!((port.udp_port(), port.mtu()), (4791, 1500));
    let mut frame = numbered(port.mac(), observer.mac(), 0, 1514);
    frame[15] = 0x6a;
    let mut unroutable = frame.clone();
    unroutable[30..34].copy_from_slice(&[203, 0, 113, 9]);
    for _ in 0..3 {
        send(&mut port, &[unroutable.clone(), frame.clone()]);
        let mut seen = Vec::new();
        eventually("the frame arrived", || {
            seen = collect(&mut observer, 1).concat();
            !seen.is_empty()
        });
        // The IP header as far as its flags, the source port, and the payload.
        assert_eq!((&seen[14..22], &seen[34..36]), (&frame[14..22], &4791u16.to_be_bytes()[..]));
        assert_eq!(seen[42..], frame[42..]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_socket_pushes_back_and_then_recovers() {
    let (near, _far) = veth::pair(4200, 1);
    near.ip("neighbour add 198.51.100.2 lladdr 02:00:00:00:00:09 dev wire");
    let mut port = open(&near);
    let tc = |arguments: &str| {
        assert!(Command::new("tc").args(arguments.split(' ')).status().unwrap().success());
    };
    tc("qdisc add dev wire root tbf rate 8kbit burst 5000 limit 100000000");
    let free = port.pool().available();
    let frames = vec![numbered(port.mac(), port.mac(), 0, 4214); 64];
    let mut burst = Vec::new();
    eventually("the port pushed back", || {
        burst = pooled(&mut port, &frames);
        port.transmit(&mut burst).unwrap();
        port.transmit(&mut burst).unwrap();
        !burst.is_empty()
    });
    eventually("the port could sleep", || port.arm().unwrap() == Armed::Quiet);

    tc("qdisc delete dev wire root");
    sleep(&port);
    eventually("every frame left", || {
        port.transmit(&mut burst).unwrap();
        port.pool().available() == free
    });
}
