//! UDP sockets on a veth pair, where an AF_XDP port sees what is really sent.

use std::process::Command;

use byway_driver::testing::traffic::{collect, eventually};
use byway_driver::udp::{Route, Udp};

use crate::veth::{self, End};

fn open(end: &End) -> (Udp, Route) {
    end.enter();
    let mut udp = Udp::open(veth::NAME, None).unwrap();
    let (from, to) = (udp.lend_source(), "198.51.100.2:4791".parse().unwrap());
    (udp, Route { from, to, traffic_class: 0x6a, may_segment: false })
}

#[test]
#[ignore = "needs root"]
fn datagrams_leave_with_id_0_and_df_and_one_with_no_route_is_lost() {
    let (near, far) = veth::pair(1500, 1);
    let ((mut udp, route), mut observer) = (open(&near), far.open());
    assert_eq!((udp.local().port(), udp.mtu().unwrap()), (4791, 1500));
    udp.push(Route { to: "203.0.113.9:4791".parse().unwrap(), ..route }, 1472).fill(9);
    (0..3).for_each(|number| udp.push(route, 1472).fill(number));
    udp.flush();
    let mut seen = Vec::new();
    eventually("the frames arrived", || {
        seen.extend(collect(&mut observer, 3));
        seen.len() == 3
    });
    for (number, frame) in (0..).zip(seen) {
        // The IP header as far as its flags, the source port, and the payload.
        assert_eq!(frame[14..22], [0x45, 0x6a, 0x05, 0xdc, 0, 0, 0x40, 0]);
        assert_eq!(
            (&frame[34..36], &frame[42..]),
            (&route.from.to_be_bytes()[..], &[number; 1472][..])
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_socket_pushes_back_and_then_recovers() {
    let (near, _far) = veth::pair(4200, 1);
    near.ip("neighbour add 198.51.100.2 lladdr 02:00:00:00:00:09 dev wire");
    let (mut udp, route) = open(&near);
    let tc = |arguments: &str| {
        assert!(Command::new("tc").args(arguments.split(' ')).status().unwrap().success());
    };
    tc("qdisc add dev wire root tbf rate 8kbit burst 5000 limit 100000000");
    eventually("the socket pushed back", || {
        (0..64).for_each(|_| udp.push(route, 4112).fill(0));
        udp.is_blocked()
    });
    udp.flush();
    assert!(udp.is_blocked());

    tc("qdisc delete dev wire root");
    eventually("every datagram left", || {
        udp.flush();
        !udp.is_blocked()
    });
}
