//! Which frames a port takes, by their IP version, destination and VLAN.

use byway_driver::Port;
use byway_driver::host::Neighbours;
use byway_driver::testing::Xdp;
use byway_driver::testing::traffic::{collect, eventually, expect, send};

use crate::{ROCE, frames_for, kernel_delivers, udp, veth};

#[track_caller]
fn takes(port: &mut Xdp, headers_len: usize, datagram: &[u8]) {
    eventually("the datagram arrived", || {
        collect(port, 1)
            .pop()
            .inspect(|frame| assert_eq!(&frame[headers_len..], datagram))
            .is_some()
    });
}

/// A datagram that starts as a RoCE packet for this port does.
fn datagram_for(port: &Xdp) -> Vec<u8> {
    [&[0; 4][..], &port.queue_pairs().start.to_be_bytes(), b"payload"].concat()
}

fn tagged(frame: &[u8], control: u16) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &control.to_be_bytes(), &frame[12..]].concat()
}

#[test]
#[ignore = "needs root"]
fn a_port_takes_only_what_is_for_its_address_of_either_version() {
    let (near, far) = veth::pair(1500, 1);
    near.ip("address add 2001:db8::1/64 dev wire nodad");
    // Each half of an IPv6 address differs once.
    for address in ["2001:db8::2/64", "2001:db8::3/64", "2001:db8:1::2/64"] {
        far.ip(&format!("address add {address} dev wire nodad"));
    }
    far.ip("address add 198.51.100.3/24 dev wire");
    near.ip("route add 2001:db8:1::/64 dev wire");
    let (four, six) = (udp(&near, "198.51.100.1:0"), udp(&near, "[2001:db8::1]:0"));
    let (mut a, mut b) = (far.open_named("wire@2001:db8::2"), far.open_named("wire@198.51.100.2"));
    let (for_a, for_b) = (datagram_for(&a), datagram_for(&b));

    for other in ["[2001:db8::3]:4791", "[2001:db8:1::2]:4791", "[2001:db8::2]:4792"] {
        kernel_delivers(&six, &udp(&far, other), &for_a);
    }
    let roce = udp(&far, "[2001:db8::2]:4791");
    // It has a fragment header.
    kernel_delivers(&six, &roce, &[0; 4000]);
    kernel_delivers(&six, &roce, &for_b);
    kernel_delivers(&four, &udp(&far, "198.51.100.3:4791"), &for_b);
    kernel_delivers(&four, &udp(&far, ROCE), &for_a);

    six.send_to(&for_a, "[2001:db8::2]:4791").unwrap();
    takes(&mut a, 62, &for_a);
    four.send_to(&for_b, ROCE).unwrap();
    takes(&mut b, 42, &for_b);
}

#[test]
#[ignore = "needs root"]
fn an_untagged_port_takes_a_frame_with_only_a_priority_and_none_of_a_vlans() {
    let (near, far) = veth::pair(1500, 1);
    let (mut sender, ports) = (near.open(), [far.open(), far.open_named("wire@198.51.100.2")]);
    for mut port in ports {
        let frame = frames_for(&sender, &port, port.queue_pairs().start, [100]).remove(0);
        let frames = [1, 0x100, 0x6000].map(|control| tagged(&frame, control));
        send(&mut sender, &frames);
        expect(&mut port, &frames[2..]);
    }
}

#[test]
#[ignore = "needs root, and a kernel with 802.1Q"]
fn a_vlans_port_runs_on_the_parent_and_takes_its_own_tag_even_if_that_was_stripped() {
    let (near, far) = veth::pair(1500, 1);
    for (end, host) in [(&near, 1), (&far, 2)] {
        end.ip("link add link wire name wire.100 up type vlan id 100");
        end.ip(&format!("address add 203.0.113.{host}/24 dev wire.100"));
    }
    let untagged = far.open_named("wire@198.51.100.2");
    // The kernel keeps the tag beside a frame that crosses a veth, where XDP does not see it.
    let (kernel, datagram) = (udp(&near, "203.0.113.1:0"), datagram_for(&untagged));
    kernel_delivers(&kernel, &udp(&far, "203.0.113.2:4791"), &datagram);
    assert_eq!(Neighbours::open("wire.100", None).unwrap().vlan(), Some(100));
    drop(untagged);
    eventually("the program went", || !far.has_program());

    let (mut sender, ports) = (
        near.open_named("wire.100@203.0.113.1"),
        [(); 2].map(|()| far.open_named("wire.100@203.0.113.2")),
    );
    assert!(far.has_program() && !far.ip("link show wire.100").contains("xdp"));
    for mut port in ports {
        assert_eq!(port.mtu(), 1504);
        let datagram = datagram_for(&port);
        kernel.send_to(&datagram, "203.0.113.2:4791").unwrap();
        takes(&mut port, 42, &datagram);

        let mut frame = frames_for(&sender, &port, port.queue_pairs().start, [1514]).remove(0);
        frame[30..34].copy_from_slice(&[203, 0, 113, 2]);
        let frames = [101, 100, 0x6000 + 100].map(|control| tagged(&frame, control));
        send(&mut sender, &frames);
        expect(&mut port, &frames[1..]);

        let mut answer = frames_for(&port, &sender, 2, [1514]).remove(0);
        answer[30..34].copy_from_slice(&[203, 0, 113, 1]);
        let answer = [tagged(&answer, 100)];
        send(&mut port, &answer);
        expect(&mut sender, &answer);
    }

    // Byway writes no other kind of tag, so it leaves those to the kernel.
    far.ip("link add link wire name outer up type vlan proto 802.1ad id 7");
    far.ip("link add link wire.100 name inner up type vlan id 8");
    for name in ["outer", "inner"] {
        far.ip(&format!("address add 192.0.2.2/24 dev {name}"));
        assert_eq!(Neighbours::open(name, None).unwrap().vlan(), None);
        assert_eq!(far.open_named(&format!("{name}@192.0.2.2")).mtu(), 1500);
    }
}
