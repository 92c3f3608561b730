//! The XDP program, which sends RoCEv2 to our sockets and everything else to the kernel.
//!
//! It is assembled here, so that building needs no BPF compiler. RFC 9669 gives the encoding.

use std::os::fd::{AsRawFd, BorrowedFd};

use aya_obj::generated::bpf_func_id::BPF_FUNC_redirect_map;
use aya_obj::generated::{
    BPF_ADD, BPF_ALU64, BPF_AND, BPF_B, BPF_CALL, BPF_DW, BPF_EXIT, BPF_IMM, BPF_JGT, BPF_JMP,
    BPF_JNE, BPF_LD, BPF_LDX, BPF_MEM, BPF_MOV, BPF_PSEUDO_MAP_FD, BPF_W, BPF_X, bpf_insn,
};

const ROCE_PORT: [u8; 2] = crate::ROCE_PORT.to_be_bytes();
/// Ethernet, IPv4 and UDP.
const HEADERS_LEN: i32 = 14 + 20 + 8;
/// The bytes that make a frame ours: each one's offset, the bits that matter, and their value.
const PATTERN: [(i16, u8, u8); 8] = [
    (12, 0xff, 0x08), // IPv4,
    (13, 0xff, 0x00),
    (14, 0xff, 0x45), // with no options,
    (20, 0x3f, 0),    // not a fragment,
    (21, 0xff, 0),
    (23, 0xff, libc::IPPROTO_UDP as u8),
    (36, 0xff, ROCE_PORT[0]),
    (37, 0xff, ROCE_PORT[1]),
];

// From `enum xdp_action` and `struct xdp_md` in linux/bpf.h.
const XDP_PASS: i32 = 2;
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const RX_QUEUE_INDEX: i16 = 16;

#[derive(Clone, Copy)]
enum Register {
    /// The result.
    R0,
    /// The first argument, which on entry points to the `xdp_md`.
    R1,
    R2,
    R3,
    R4,
}
use Register::{R0, R1, R2, R3, R4};

fn instruction(code: u32, to: Register, from: u8, off: i16, imm: i32) -> bpf_insn {
    let registers = bpf_insn::new_bitfield_1(to as u8, from);
    bpf_insn { code: code as u8, _bitfield_align_1: [], _bitfield_1: registers, off, imm }
}

fn load(size: u32, to: Register, base: Register, offset: i16) -> bpf_insn {
    instruction(BPF_LDX | BPF_MEM | size, to, base as u8, offset, 0)
}

fn with_constant(operation: u32, to: Register, constant: i32) -> bpf_insn {
    instruction(operation, to, 0, 0, constant)
}

fn with_register(operation: u32, to: Register, from: Register) -> bpf_insn {
    instruction(operation | BPF_X, to, from as u8, 0, 0)
}

/// The program, for a map from each receive queue's index to its socket.
pub fn assemble(sockets: BorrowedFd<'_>) -> Vec<bpf_insn> {
    let mut code = vec![
        with_constant(BPF_ALU64 | BPF_MOV, R0, XDP_PASS),
        load(BPF_W, R2, R1, DATA),
        load(BPF_W, R3, R1, DATA_END),
        with_register(BPF_ALU64 | BPF_MOV, R4, R2),
        with_constant(BPF_ALU64 | BPF_ADD, R4, HEADERS_LEN),
        with_register(BPF_JMP | BPF_JGT, R4, R3),
    ];
    let mut jumps_to_exit = vec![code.len() - 1];
    for (offset, mask, value) in PATTERN {
        code.extend([
            load(BPF_B, R4, R2, offset),
            with_constant(BPF_ALU64 | BPF_AND, R4, mask.into()),
            with_constant(BPF_JMP | BPF_JNE, R4, value.into()),
        ]);
        jumps_to_exit.push(code.len() - 1);
    }
    code.extend([
        load(BPF_W, R2, R1, RX_QUEUE_INDEX),
        // A 64-bit constant fills two instructions.
        instruction(BPF_LD | BPF_IMM | BPF_DW, R1, BPF_PSEUDO_MAP_FD as u8, 0, sockets.as_raw_fd()),
        with_constant(0, R0, 0),
        // The result if the queue has no socket.
        with_constant(BPF_ALU64 | BPF_MOV, R3, XDP_PASS),
        with_constant(BPF_JMP | BPF_CALL, R0, BPF_FUNC_redirect_map as i32),
    ]);
    for jump in jumps_to_exit {
        code[jump].off = (code.len() - (jump + 1)) as i16;
    }
    code.push(with_constant(BPF_JMP | BPF_EXIT, R0, 0));
    code
}
