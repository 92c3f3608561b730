//! One direction of a simulated connection: random requests, and checks on what comes of each.
//!
//! Every request has a slot of its own in each node's memory. A slot is wiped once its request has
//! completed, so that a packet that is built or carried out again afterwards shows.

use fastrand::Rng;

use super::rig::{CAPACITY, Node};
use crate::roce::engine::Time;
use crate::*;

const REQUESTS: usize = 12;
/// Each direction has the atomics' word and then its slots.
const WORD: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap,
}

struct Step {
    kind: Kind,
    immediate: Option<u32>,
    flags: SendFlags,
    is_inline: bool,
    offset: usize,
    /// What it moves. For an atomic, that is the word as it should find it.
    bytes: Vec<u8>,
    /// Where its scatter lists are split.
    cut: usize,
}

impl Step {
    fn takes_a_receive(&self) -> bool {
        self.kind == Kind::Send || self.immediate.is_some()
    }

    fn slot<'a>(&self, node: &'a mut Node) -> &'a mut [u8] {
        &mut node.memory()[self.offset..][..self.bytes.len()]
    }

    fn list(&self, node: &Node) -> [Sge; 2] {
        [
            node.sge(self.offset, self.cut),
            node.sge(self.offset + self.cut, self.bytes.len() - self.cut),
        ]
    }
}

pub struct Schedule {
    steps: Vec<Step>,
    word: usize,
    atomics: u64,
    /// How many steps have been posted, completed, given their receive, and received.
    posted: usize,
    completed: usize,
    offered: usize,
    received: usize,
}

impl Schedule {
    /// Takes its memory from `*offset` on.
    pub fn new(random: &mut Rng, mtu: usize, offset: &mut usize) -> Self {
        let (word, mut atomics) = (offset.next_multiple_of(WORD), 0_u64);
        *offset = word + WORD;
        let mut step = |is_last: bool| {
            let kinds = [Kind::Send, Kind::Write, Kind::Read, Kind::FetchAdd, Kind::CompareSwap];
            let kind = kinds[random.usize(..8) % 5];
            let len = match random.u8(..16) {
                0 => random.usize(..40 * mtu).min(20_000),
                1..4 => random.usize(..4) * mtu,
                4..8 => random.usize(..3 * mtu),
                _ => random.usize(..=CAPACITY.inline as usize),
            };
            let mut bytes = vec![0; len];
            random.fill(&mut bytes);
            if matches!(kind, Kind::FetchAdd | Kind::CompareSwap) {
                bytes = atomics.to_ne_bytes().into();
                atomics += 1;
            }
            let has_data = matches!(kind, Kind::Send | Kind::Write);
            let mut flags = SendFlags::empty();
            flags.set(SendFlags::SIGNALLED, is_last || random.bool());
            flags.set(SendFlags::FENCE, random.u8(..8) == 0);
            *offset += bytes.len();
            Step {
                kind,
                immediate: (has_data && random.bool()).then(|| random.u32(..)),
                flags,
                is_inline: has_data && len <= CAPACITY.inline as usize && random.bool(),
                offset: *offset - bytes.len(),
                cut: random.usize(..=bytes.len()),
                bytes,
            }
        };
        let steps = (1..=REQUESTS).map(|number| step(number == REQUESTS)).collect();
        Self { steps, word, atomics, posted: 0, completed: 0, offered: 0, received: 0 }
    }

    pub fn has_more_to_post(&self) -> bool {
        self.posted < REQUESTS || self.offered < REQUESTS
    }

    pub fn post(&mut self, now: Time, qp: QpNumber, near: &mut Node, far: &mut Node) {
        let Some(step) = self.steps.get(self.posted) else { return };
        let (list, inline) = (step.list(near), [&step.bytes[..step.cut], &step.bytes[step.cut..]]);
        let data =
            if step.is_inline { Payload::Inline(&inline) } else { Payload::Registered(&list) };
        let (there, at, old) = (far.at(step.offset), far.at(self.word), near.sge(step.offset, 8));
        let (operation, source) = match step.kind {
            Kind::Send => (Operation::Send { data, immediate: step.immediate }, Some(&mut *near)),
            Kind::Write => {
                (Operation::Write { data, to: there, immediate: step.immediate }, Some(&mut *near))
            }
            Kind::Read => (Operation::Read { into: &list, from: there }, Some(far)),
            Kind::FetchAdd => (Operation::FetchAdd { at, add: 1, old }, None),
            Kind::CompareSwap => {
                let expected = u64::from_ne_bytes(step.bytes[..].try_into().unwrap());
                (Operation::CompareSwap { at, expected, new: expected + 1, old }, None)
            }
        };
        if let Some(source) = source {
            step.slot(source).copy_from_slice(&step.bytes);
        }
        near.post(now, qp, self.posted as u64, step.flags, operation).unwrap();
        self.posted += 1;
    }

    /// Posts the next step's receive, if it takes one.
    pub fn offer(&mut self, qp: QpNumber, far: &mut Node) {
        if let Some(step) = self.steps.get(self.offered) {
            if step.takes_a_receive() {
                far.post_receive(qp, self.offered as u64, step.list(far));
            }
            self.offered += 1;
        }
    }

    /// A completion stands for every step up to its own.
    pub fn complete(&mut self, completion: Completion, near: &mut Node, far: &mut Node) {
        let index = completion.id() as usize;
        let is_signalled = |step: &Step| step.flags.contains(SendFlags::SIGNALLED);
        let unreported = self.steps[self.completed..].iter().position(is_signalled);
        assert_eq!(Some(index), unreported.map(|unreported| self.completed + unreported));
        for (index, step) in self.steps.iter().enumerate().take(index + 1).skip(self.completed) {
            let has_data = matches!(step.kind, Kind::Send | Kind::Write);
            assert!(step.slot(if has_data { far } else { near }) == step.bytes, "step {index}");
            assert!(!step.takes_a_receive() || index < self.received, "step {index}");
            step.slot(near).fill(0);
            step.slot(far).fill(0);
        }
        self.completed = index + 1;
    }

    pub fn receive(&mut self, completion: Completion, far: &mut Node) {
        let index = self.received
            + self.steps[self.received..].iter().position(Step::takes_a_receive).unwrap();
        let step = &self.steps[index];
        let opcode = if step.kind == Kind::Send { Opcode::Receive } else { Opcode::ReceiveWrite };
        assert_eq!((completion.id(), completion.opcode()), (index as u64, opcode));
        assert_eq!(
            (completion.byte_len() as usize, completion.immediate()),
            (step.bytes.len(), step.immediate)
        );
        // It has overtaken no write.
        let mut unfinished = self.steps[self.completed..=index].iter();
        assert!(
            unfinished.all(|step| !matches!(step.kind, Kind::Send | Kind::Write)
                || step.slot(far) == step.bytes)
        );
        self.received = index + 1;
    }

    /// Checks that everything completed, and that nothing happened twice.
    pub fn finish(self, near: &mut Node, far: &mut Node) {
        assert_eq!(self.completed, REQUESTS);
        assert_eq!(far.memory()[self.word..][..WORD], self.atomics.to_ne_bytes());
        for node in [near, far] {
            assert!(self.steps.iter().all(|step| step.slot(node).iter().all(|&byte| byte == 0)));
        }
    }
}
