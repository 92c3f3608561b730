//! BPF instructions with labels, so that building needs no BPF compiler. RFC 9669 gives the encoding.

use std::os::fd::{AsRawFd, BorrowedFd};

use aya_obj::generated::{
    BPF_ADD, BPF_ALU64, BPF_ATOMIC, BPF_CALL, BPF_DW, BPF_EXIT, BPF_IMM, BPF_JA, BPF_JMP, BPF_LD,
    BPF_LDX, BPF_MEM, BPF_MOV, BPF_PSEUDO_MAP_FD, BPF_ST, BPF_STX, BPF_X, bpf_func_id, bpf_insn,
};

/// A call takes its arguments from `R1` on, spoils `R1` to `R5`, and leaves its result in `R0`.
#[derive(Clone, Copy)]
pub enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R6 = 6,
    R7,
    R8,
    R9,
    /// Points just past the stack.
    Stack,
}

/// An instruction's second operand.
#[derive(Clone, Copy)]
pub enum Operand {
    Register(Register),
    Constant(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(constant: i32) -> Self {
        Self::Constant(constant)
    }
}

/// A place to jump to.
#[derive(Clone, Copy)]
pub struct Label(usize);

#[derive(Default)]
pub struct Assembler {
    code: Vec<bpf_insn>,
    /// Where each label has been placed.
    places: Vec<Option<usize>>,
    /// Where each jump is, and its label.
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    pub fn labels<const N: usize>(&mut self) -> [Label; N] {
        std::array::from_fn(|_| {
            self.places.push(None);
            Label(self.places.len() - 1)
        })
    }

    /// Makes a label stand for the next instruction.
    pub fn place(&mut self, label: Label) {
        self.places[label.0] = Some(self.code.len());
    }

    pub fn set(&mut self, to: Register, value: impl Into<Operand>) {
        self.compute(BPF_MOV, to, value);
    }

    /// `to = to OPERATION value`, in 64 bits.
    pub fn compute(&mut self, operation: u32, to: Register, value: impl Into<Operand>) {
        self.with_operand(BPF_ALU64 | operation, to, value.into());
    }

    /// `to = base + offset`.
    pub fn sum(&mut self, to: Register, base: Register, offset: impl Into<Operand>) {
        self.set(to, base);
        self.compute(BPF_ADD, to, offset);
    }

    pub fn set_map(&mut self, to: Register, map: BorrowedFd<'_>) {
        // A 64-bit constant fills two instructions.
        self.push(BPF_LD | BPF_IMM | BPF_DW, to, BPF_PSEUDO_MAP_FD as u8, 0, map.as_raw_fd());
        self.push(0, Register::R0, 0, 0, 0);
    }

    pub fn load(&mut self, size: u32, to: Register, base: Register, offset: i16) {
        self.push(BPF_LDX | BPF_MEM | size, to, base as u8, offset, 0);
    }

    pub fn store(&mut self, size: u32, base: Register, offset: i16, value: impl Into<Operand>) {
        match value.into() {
            Operand::Register(it) => self.push(BPF_STX | BPF_MEM | size, base, it as u8, offset, 0),
            Operand::Constant(it) => self.push(BPF_ST | BPF_MEM | size, base, 0, offset, it),
        }
    }

    /// Adds to 64 bits of memory, atomically.
    pub fn add_to_memory(&mut self, base: Register, offset: i16, value: Register) {
        self.push(BPF_STX | BPF_ATOMIC | BPF_DW, base, value as u8, offset, BPF_ADD as i32);
    }

    /// Jumps if `left COMPARISON right`.
    pub fn jump_if(
        &mut self,
        left: Register,
        comparison: u32,
        right: impl Into<Operand>,
        label: Label,
    ) {
        self.jumps.push((self.code.len(), label));
        self.with_operand(BPF_JMP | comparison, left, right.into());
    }

    pub fn jump(&mut self, label: Label) {
        self.jump_if(Register::R0, BPF_JA, 0, label);
    }

    pub fn call(&mut self, helper: bpf_func_id) {
        self.push(BPF_JMP | BPF_CALL, Register::R0, 0, 0, helper as i32);
    }

    pub fn exit(&mut self, result: i32) {
        self.set(Register::R0, result);
        self.push(BPF_JMP | BPF_EXIT, Register::R0, 0, 0, 0);
    }

    pub fn finish(mut self) -> Vec<bpf_insn> {
        for (jump, label) in self.jumps {
            let target = self.places[label.0].expect("every label is placed");
            self.code[jump].off = target as i16 - (jump as i16 + 1);
        }
        self.code
    }

    fn with_operand(&mut self, code: u32, to: Register, operand: Operand) {
        match operand {
            Operand::Register(from) => self.push(code | BPF_X, to, from as u8, 0, 0),
            Operand::Constant(constant) => self.push(code, to, 0, 0, constant),
        }
    }

    fn push(&mut self, code: u32, to: Register, from: u8, off: i16, imm: i32) {
        let (code, _bitfield_1) = (code as u8, bpf_insn::new_bitfield_1(to as u8, from));
        self.code.push(bpf_insn { code, _bitfield_align_1: [], _bitfield_1, off, imm });
    }
}
