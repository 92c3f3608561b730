//! Accumulates on a window whose atomics are a NIC's.
//!
//! A NIC adds to, or compares and swaps, an aligned 64-bit word. Everything else is a loop of
//! compare-and-swap on the word that holds the element, so it takes round trips for each.

use byway_btl::Atomic;
use byway_pml::AttachmentId;

use crate::{Endpoint, Number, Op, Place, Result, Source, Target};

const WORD: usize = size_of::<u64>();

impl Endpoint {
    pub(super) fn combine_by_nic<T: Number>(
        &self,
        id: AttachmentId,
        at: Place,
        (op, mut operands): (Op<T>, Source),
        mut old: Option<Target>,
    ) -> Result<()> {
        let len = operands.len();
        self.handle.enter()?.check_accumulate(id, (at, len), op, old.as_ref().map(Target::len))?;
        (0..len).step_by(size_of::<T>()).try_for_each(|position| {
            let mut operand = T::new_zeroed();
            operands.pack(operand.as_mut_bytes());
            let previous = self.update(id, at.offset_of(position), op, operand)?;
            old.iter_mut().for_each(|old| old.unpack(previous.as_bytes()));
            Ok(())
        })
    }

    fn update<T: Number>(
        &self,
        id: AttachmentId,
        offset: usize,
        op: Op<T>,
        operand: T,
    ) -> Result<T> {
        let apply = |atomic| {
            let mut engine = self.handle.enter()?;
            let request = engine.nic_atomic(id, offset - offset % WORD, atomic)?;
            Ok(self.handle.finish_rare(engine, request)?.data.unwrap_or_default())
        };
        let (is_word, shift) = (size_of::<T>() == WORD, offset % WORD * 8);
        match op {
            Op::Sum if is_word && T::IS_INTEGER => apply(Atomic::FetchAdd(operand.to_word())),
            Op::ReplaceIf(expected) if is_word => {
                apply(Atomic::CompareSwap { expected: expected.to_word(), new: operand.to_word() })
            }
            _ => {
                // The first guess is usually wrong, and then serves to read the word.
                let mut expected = 0;
                loop {
                    let old = T::from_word(expected >> shift);
                    let new =
                        expected ^ (old.to_word() ^ op.apply(old, operand).to_word()) << shift;
                    match apply(Atomic::CompareSwap { expected, new }) {
                        Ok(found) if found != expected => expected = found,
                        outcome => break outcome.map(|found| found >> shift),
                    }
                }
            }
        }
        .map(T::from_word)
    }
}
