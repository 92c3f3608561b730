//! Packets against those of Linux's soft-RoCE.

use std::time::Duration;

use byway_driver::Mac;
use pcap_file::pcap::PcapReader;

use super::rig::{self, Peer, inspect, is_roce, place_on_ipv6};
use super::target::Target;
use crate::roce::engine::Place;
use crate::roce::wire::{Envelope, Flaw, Flow, Syndrome, Verb};

/// Unedited traffic between two guests running rxe on Linux 6.1.
fn captured() -> Vec<Vec<u8>> {
    let mut capture = PcapReader::new(&include_bytes!("rxe-rc.pcap")[..]).unwrap();
    std::iter::from_fn(|| Some(capture.next_packet()?.unwrap().data().to_vec())).collect()
}

fn roce_frames() -> impl Iterator<Item = Vec<u8>> {
    captured().into_iter().filter(|frame| frame[12..14] == [8, 0])
}

fn is_intact(frame: &[u8]) -> bool {
    inspect(frame, |packet| packet.is_intact()) == Some(true)
}

#[test]
fn every_frame_from_rxe_parses_verifies_and_encodes_to_the_same_bytes() {
    let mut opcodes = std::collections::BTreeSet::new();
    for frame in roce_frames() {
        let macs = [6, 0].map(|at| Mac(*frame[at..].first_chunk().unwrap()));
        let copy = inspect(&frame, |packet| {
            rig::frame(&Envelope::new(macs, None, *packet.flow), &packet.header, packet.payload)
        });
        assert!(is_intact(&frame));
        assert_eq!(copy.unwrap(), frame);
        opcodes.insert(frame[42]);
    }
    assert_eq!((captured().len(), roce_frames().count()), (55, 53));
    assert!(opcodes.into_iter().eq((0..=20).chain([22, 23])));
}

#[test]
fn the_two_arp_frames_from_rxe_are_another_protocol() {
    let flaws = captured().iter().filter_map(|frame| Flow::open(frame).err()).collect::<Vec<_>>();
    assert_eq!(flaws, [Flaw::OtherProtocol; 2]);
}

#[test]
fn a_flipped_bit_is_caught_wherever_it_matters() {
    // The MAC addresses, the UDP checksum, and the transport's congestion marks.
    let is_unprotected = |byte| matches!(byte, 0..12 | 40 | 41 | 46);
    for mut frame in roce_frames().filter(|frame| frame.len() < 200) {
        for bit in 0..8 * frame.len() {
            frame[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(
                is_intact(&frame),
                is_unprotected(bit / 8),
                "bit {bit} of opcode {}",
                frame[42]
            );
            frame[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

#[test]
fn over_ipv6_and_behind_a_tag_the_icrc_is_that_of_the_specification() {
    let target = Target::of(Peer::Card, |n| Place { vlan: Some(0x123), ..place_on_ipv6(n) });
    for len in [0, 5, 256] {
        let frame = target.frame(0, Verb::Request(target.write(0, len, true)), len);
        assert_eq!(frame[12..19], [0x81, 0, 0x01, 0x23, 0x86, 0xdd, 0x60]);
        let (covered, icrc) = frame[18..].split_last_chunk().unwrap();
        let mut covered = [&[0xff; 8], covered].concat();
        // The traffic class and flow label, the hop limit, the UDP checksum and the congestion marks.
        covered[8] |= 0x0f;
        [1, 2, 3, 7, 46, 47, 52].into_iter().for_each(|at| covered[8 + at] = 0xff);
        assert_eq!(crc32fast::hash(&covered), u32::from_le_bytes(*icrc));
        assert!(is_intact(&frame) && (0..frame.len()).all(|len| !is_roce(&frame[..len])));
    }
}

#[test]
fn a_frame_cut_anywhere_is_refused_and_a_padded_one_is_not() {
    for frame in roce_frames() {
        assert!((0..frame.len()).all(|len| !is_roce(&frame[..len])));
        assert!(is_intact(&[&frame[..], &[7; 5]].concat()));
    }
}

#[test]
fn with_the_ip_id_hidden_a_frame_still_passes_and_a_damaged_one_still_fails() {
    for mut frame in roce_frames() {
        // What is assumed of a socket's datagram. Moving the id into the checksum keeps that right.
        let word = |at: usize| u32::from(u16::from_be_bytes([frame[at], frame[at + 1]]));
        let (id, sum) = (word(18), word(18) + word(24));
        frame[24..26].copy_from_slice(&((sum + (sum >> 16)) as u16).to_be_bytes());
        frame[18..20].fill(0);
        let passes =
            |frame: &[u8]| inspect(frame, |packet| packet.is_intact_but_for_its_id()).unwrap();
        assert!(passes(&frame) && is_intact(&frame) == (id == 0));
        frame[53] ^= 1;
        assert!(!passes(&frame));
    }
}

#[test]
fn not_ready_codes_have_the_delays_of_the_specification() {
    for (code, micros) in
        [(0, 655_360), (1, 10), (2, 20), (3, 30), (5, 60), (12, 640), (31, 491_520)]
    {
        assert_eq!(Syndrome::delay(code), Duration::from_micros(micros), "code {code}");
    }
}
