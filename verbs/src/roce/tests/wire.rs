//! Packets against those of Linux's soft-RoCE.

use std::time::Duration;

use pcap_file::pcap::PcapReader;

use super::rig::Frames;
use crate::roce::engine::Outlet;
use crate::roce::wire::{Flaw, Packet, Syndrome, encode};

/// Unedited traffic between two guests running rxe on Linux 6.1.
fn captured() -> Vec<Vec<u8>> {
    let mut capture = PcapReader::new(&include_bytes!("rxe-rc.pcap")[..]).unwrap();
    std::iter::from_fn(|| Some(capture.next_packet()?.unwrap().data().to_vec())).collect()
}

fn roce_frames() -> impl Iterator<Item = Vec<u8>> {
    captured().into_iter().filter(|frame| frame[12..14] == [8, 0])
}

#[test]
fn every_frame_from_rxe_parses_verifies_and_encodes_to_the_same_bytes() {
    let mut opcodes = std::collections::BTreeSet::new();
    for frame in roce_frames() {
        let packet = Packet::parse(&frame).unwrap();
        assert!(packet.is_intact(), "{packet:?}");
        let mut copy = Frames(Vec::new(), 1);
        let fill = |payload: &mut [u8]| payload.copy_from_slice(packet.payload);
        encode(packet.envelope, &packet.header, packet.payload.len(), |len| copy.frame(len), fill);
        assert_eq!(copy.0[0], frame, "{:?}", packet.header);
        opcodes.insert(frame[42]);
    }
    assert_eq!((captured().len(), roce_frames().count()), (55, 53));
    assert!(opcodes.into_iter().eq((0..=20).chain([22, 23])));
}

#[test]
fn the_two_arp_frames_from_rxe_are_another_protocol() {
    let flaws =
        captured().iter().filter_map(|frame| Packet::parse(frame).err()).collect::<Vec<_>>();
    assert_eq!(flaws, [Flaw::OtherProtocol; 2]);
}

#[test]
fn a_flipped_bit_is_caught_wherever_it_matters() {
    // The MAC addresses, the UDP checksum, and the transport's congestion marks.
    let is_unprotected = |byte| matches!(byte, 0..12 | 40 | 41 | 46);
    for mut frame in roce_frames().filter(|frame| frame.len() < 200) {
        for bit in 0..8 * frame.len() {
            frame[bit / 8] ^= 1 << (bit % 8);
            let passes = Packet::parse(&frame).is_ok_and(|packet| packet.is_intact());
            assert_eq!(passes, is_unprotected(bit / 8), "bit {bit} of opcode {}", frame[42]);
            frame[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

#[test]
fn a_frame_cut_anywhere_is_refused_and_a_padded_one_is_not() {
    for frame in roce_frames() {
        assert!((0..frame.len()).all(|len| Packet::parse(&frame[..len]).is_err()));
        assert!(Packet::parse(&[&frame[..], &[7; 5]].concat()).unwrap().is_intact());
    }
}

#[test]
fn with_the_ip_id_hidden_a_frame_still_passes_and_a_damaged_one_still_fails() {
    for mut frame in roce_frames() {
        // What a UDP port makes up. Moving the id into the checksum keeps that right.
        let word = |at: usize| u32::from(u16::from_be_bytes([frame[at], frame[at + 1]]));
        let (id, sum) = (word(18), word(18) + word(24));
        frame[24..26].copy_from_slice(&((sum + (sum >> 16)) as u16).to_be_bytes());
        frame[18..20].fill(0);
        let packet = Packet::parse(&frame).unwrap();
        assert!(packet.is_intact_but_for_its_id() && packet.is_intact() == (id == 0));
        frame[53] ^= 1;
        assert!(!Packet::parse(&frame).unwrap().is_intact_but_for_its_id());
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
