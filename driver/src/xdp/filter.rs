//! The XDP program, which sends RoCEv2 to the [seat](super::seat) that it is for, and everything
//! else to the kernel.
//!
//! A frame for seat 0 goes to the AF_XDP socket of the queue that it arrived on. If there is none,
//! or the frame is for another seat, it is copied to the seat's [ring buffer](super::ring_buffer).

use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};

use aya_obj::generated::bpf_func_id::{
    BPF_FUNC_map_lookup_elem, BPF_FUNC_redirect_map, BPF_FUNC_ringbuf_reserve,
    BPF_FUNC_ringbuf_submit,
};
use aya_obj::generated::{
    BPF_ADD, BPF_AND, BPF_B, BPF_DW, BPF_H, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JLE, BPF_JLT, BPF_JNE,
    BPF_SUB, BPF_W, bpf_insn,
};

use super::assembler::Register::{self, R0, R1, R2, R3, R4, R6, R7, R8, R9, Stack};
use super::assembler::{Assembler, Label};
use super::ring_buffer::PREFIX_LEN;
use super::seat::{Claim, FIRST_SHARED_BYTE, Maps};
use super::umem::LARGEST_MTU;
use crate::{HEADER_LEN, ROCE_PORT};

// From `enum xdp_action` and `struct xdp_md` in linux/bpf.h.
const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
const XDP_REDIRECT: i32 = 4;
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const INGRESS_IFINDEX: i16 = 12;
const RX_QUEUE_INDEX: i16 = 16;
/// The index of every network namespace's loopback interface.
const LOOPBACK: i32 = 1;

/// Points to the `xdp_md`.
const CONTEXT: Register = R6;
/// Points to the seat's [`Claim`], once that is known.
const CLAIM: Register = R9;
// The stack, which has the last two as a `Claim` does.
const SEAT: i16 = -4;
const VLAN: i16 = -8;
const ADDRESS: i16 = -24;

/// The bytes that are copied at a time. No RoCE frame is shorter.
const STEP: i32 = 32;
/// The kernel wants a record's size to be a constant, so a frame gets the least of these that holds
/// it. They suit control packets and the path MTUs of 1024 and 2048, and are multiples of a step.
const RECORD_SIZES: [i32; 4] = [256, 1152, 2176, (HEADER_LEN + LARGEST_MTU) as i32];

/// What a load of these 16 bits from a frame gives.
fn on_wire(value: impl Into<i32>) -> i32 {
    (value.into() as u16).to_be().into()
}

pub fn assemble(maps: &Maps) -> Vec<bpf_insn> {
    let mut assembler = Assembler::default();
    let [pass] = assembler.labels();
    let mut filter = Filter { code: assembler, maps, pass };
    filter.code.set(CONTEXT, R1);
    filter.parse();
    filter.find_seat();
    filter.check_claim();
    filter.redirect();
    filter.copy_to_ring_buffer();
    filter.code.place(pass);
    filter.code.exit(XDP_PASS);
    filter.code.finish()
}

/// Each step leaves a frame to the kernel by jumping to `pass`. While a frame is read, `R1` points
/// into it and `R2` to its end.
struct Filter<'a> {
    code: Assembler,
    maps: &'a Maps,
    pass: Label,
}

impl Filter<'_> {
    /// Notes a RoCE frame's VLAN and destination, and leaves `R1` at its UDP header.
    fn parse(&mut self) {
        let [network, ipv6, udp] = self.code.labels();
        let pass = self.pass;
        self.point_at_frame();
        self.unless_it_has(14 + 4, pass);
        self.code.store(BPF_W, Stack, VLAN, 0);
        self.unless_it_is(BPF_H, 12, on_wire(libc::ETH_P_8021Q), network);
        self.code.load(BPF_H, R4, R1, 14);
        self.code.compute(BPF_AND, R4, on_wire(0xfff));
        self.code.store(BPF_W, Stack, VLAN, R4);
        self.code.compute(BPF_ADD, R1, 4);

        // IPv4 with no options, and not a fragment.
        self.code.place(network);
        self.unless_it_has(14 + 20, pass);
        self.unless_it_is(BPF_H, 12, on_wire(libc::ETH_P_IP), ipv6);
        self.unless_it_is(BPF_B, 14, 0x45, pass);
        self.unless_it_is(BPF_B, 14 + 9, libc::IPPROTO_UDP, pass);
        self.code.load(BPF_H, R4, R1, 14 + 6);
        self.code.compute(BPF_AND, R4, on_wire(0x3fff));
        self.code.jump_if(R4, BPF_JNE, 0, pass);
        self.code.store(BPF_DW, Stack, ADDRESS, 0);
        self.code.store(BPF_W, Stack, ADDRESS + 8, 0xffff_i32.to_be());
        self.code.load(BPF_W, R4, R1, 14 + 16);
        self.code.store(BPF_W, Stack, ADDRESS + 12, R4);
        self.code.compute(BPF_ADD, R1, 14 + 20);
        self.code.jump(udp);

        // IPv6 with no extension header.
        self.code.place(ipv6);
        self.unless_it_has(14 + 40, pass);
        self.unless_it_is(BPF_H, 12, on_wire(libc::ETH_P_IPV6), pass);
        self.unless_it_is(BPF_B, 14 + 6, libc::IPPROTO_UDP, pass);
        for half in [0, 8] {
            self.code.load(BPF_DW, R4, R1, 14 + 24 + half);
            self.code.store(BPF_DW, Stack, ADDRESS + half, R4);
        }
        self.code.compute(BPF_ADD, R1, 14 + 40);

        self.code.place(udp);
        self.unless_it_has(8, pass);
        self.unless_it_is(BPF_H, 2, on_wire(ROCE_PORT), pass);
    }

    /// Notes the seat that the destination queue pair names, or seat 0 if that one is vacant.
    fn find_seat(&mut self) {
        let [first, found] = self.code.labels();
        // The top byte of the number is the sixth of the base transport header.
        self.unless_it_has(8 + 6, first);
        self.code.load(BPF_B, R4, R1, 8 + 5);
        self.code.jump_if(R4, BPF_JLT, FIRST_SHARED_BYTE as i32, first);
        self.code.compute(BPF_SUB, R4, FIRST_SHARED_BYTE as i32 - 1);
        self.code.store(BPF_W, Stack, SEAT, R4);
        self.look_up_seat(self.maps.holders.as_fd(), first);
        self.code.jump(found);

        self.code.place(first);
        self.code.store(BPF_W, Stack, SEAT, 0);
        self.look_up_seat(self.maps.holders.as_fd(), self.pass);
        self.code.place(found);
    }

    /// Many NICs strip a tag before XDP sees it. So a frame with none may be of any VLAN, and only
    /// its destination tells whose it is.
    fn check_claim(&mut self) {
        let [destination, claimed] = self.code.labels();
        self.look_up_seat(self.maps.claims.as_fd(), self.pass);
        self.code.set(CLAIM, R0);
        self.code.load(BPF_W, R3, Stack, VLAN);
        self.code.jump_if(R3, BPF_JEQ, 0, destination);
        self.code.load(BPF_W, R4, CLAIM, offset_of!(Claim, vlan) as i16);
        self.code.jump_if(R3, BPF_JNE, R4, self.pass);

        self.code.place(destination);
        self.code.load(BPF_W, R4, CLAIM, offset_of!(Claim, is_for_any) as i16);
        self.code.jump_if(R4, BPF_JNE, 0, claimed);
        for half in [0, 8] {
            self.code.load(BPF_DW, R3, Stack, ADDRESS + half);
            self.code.load(BPF_DW, R4, CLAIM, offset_of!(Claim, address) as i16 + half);
            self.code.jump_if(R3, BPF_JNE, R4, self.pass);
        }
        self.code.place(claimed);
    }

    /// Ends the program if an AF_XDP socket takes the frame. None can take one that another port
    /// [passed on](super::bpf::run).
    fn redirect(&mut self) {
        let [no_socket] = self.code.labels();
        self.code.load(BPF_W, R4, Stack, SEAT);
        self.code.jump_if(R4, BPF_JNE, 0, no_socket);
        self.code.load(BPF_W, R4, CONTEXT, INGRESS_IFINDEX);
        self.code.jump_if(R4, BPF_JEQ, LOOPBACK, no_socket);
        self.code.set_map(R1, self.maps.sockets.as_fd());
        self.code.load(BPF_W, R2, CONTEXT, RX_QUEUE_INDEX);
        // The result if the queue has no socket.
        self.code.set(R3, XDP_PASS);
        self.code.call(BPF_FUNC_redirect_map);
        self.code.jump_if(R0, BPF_JNE, XDP_REDIRECT, no_socket);
        self.code.exit(XDP_REDIRECT);
        self.code.place(no_socket);
    }

    /// The copy is a loop, because the helper that would make it needs Linux 5.18.
    fn copy_to_ring_buffer(&mut self) {
        let [sized, again, copied, flagged, dropped] = self.code.labels();
        let (len, room) = (R7, R8);
        self.look_up_seat(self.maps.ring_buffers.as_fd(), self.pass);
        self.point_at_frame();
        self.code.set(len, R2);
        self.code.compute(BPF_SUB, len, R1);
        self.code.jump_if(len, BPF_JLT, STEP, self.pass);
        for size in RECORD_SIZES {
            self.code.set(room, size);
            self.code.jump_if(len, BPF_JLE, size, sized);
        }
        self.code.jump(dropped);

        self.code.place(sized);
        self.code.set(R1, R0);
        self.code.sum(R2, room, PREFIX_LEN as i32);
        self.code.set(R3, 0);
        self.code.call(BPF_FUNC_ringbuf_reserve);
        self.code.jump_if(R0, BPF_JEQ, 0, dropped);
        self.code.store(BPF_DW, R0, 0, len);

        // First the step that ends with the frame, and then whole steps from its start.
        self.code.compute(BPF_SUB, len, STEP);
        self.point_at_frame();
        self.code.compute(BPF_ADD, R1, len);
        self.code.sum(R3, R0, len);
        self.copy_step(copied);
        self.point_at_frame();
        self.code.set(R3, R0);
        self.code.place(again);
        self.copy_step(copied);
        self.code.compute(BPF_ADD, R1, STEP);
        self.code.compute(BPF_ADD, R3, STEP);
        self.code.compute(BPF_SUB, room, STEP);
        self.code.jump_if(room, BPF_JGE, STEP, again);

        self.code.place(copied);
        let (record, flags) = (R7, R8);
        self.code.set(record, R0);
        self.code.set(flags, 0);
        self.look_up_seat(self.maps.submit_flags.as_fd(), flagged);
        self.code.load(BPF_W, flags, R0, 0);
        self.code.place(flagged);
        self.code.set(R1, record);
        self.code.set(R2, flags);
        self.code.call(BPF_FUNC_ringbuf_submit);
        self.code.exit(XDP_DROP);

        self.code.place(dropped);
        self.code.set(R4, 1);
        self.code.add_to_memory(CLAIM, offset_of!(Claim, dropped) as i16, R4);
        self.code.exit(XDP_DROP);
    }

    /// Copies a step from `R1` to a record's prefix past `R3`, or jumps if the frame ends first.
    fn copy_step(&mut self, ended: Label) {
        self.unless_it_has(STEP, ended);
        for offset in (0..STEP as i16).step_by(8) {
            self.code.load(BPF_DW, R4, R1, offset);
            self.code.store(BPF_DW, R3, PREFIX_LEN as i16 + offset, R4);
        }
    }

    fn point_at_frame(&mut self) {
        self.code.load(BPF_W, R1, CONTEXT, DATA);
        self.code.load(BPF_W, R2, CONTEXT, DATA_END);
    }

    /// Jumps unless the frame has `len` bytes from `R1` on.
    fn unless_it_has(&mut self, len: i32, label: Label) {
        self.code.sum(R4, R1, len);
        self.code.jump_if(R4, BPF_JGT, R2, label);
    }

    /// Jumps unless the field at `offset` from `R1` has this value.
    fn unless_it_is(&mut self, size: u32, offset: i16, value: i32, label: Label) {
        self.code.load(size, R4, R1, offset);
        self.code.jump_if(R4, BPF_JNE, value, label);
    }

    /// Puts a map's entry for the seat in `R0`, or jumps if it has none.
    fn look_up_seat(&mut self, map: BorrowedFd<'_>, missing: Label) {
        self.code.set_map(R1, map);
        self.code.sum(R2, Stack, i32::from(SEAT));
        self.code.call(BPF_FUNC_map_lookup_elem);
        self.code.jump_if(R0, BPF_JEQ, 0, missing);
    }
}
