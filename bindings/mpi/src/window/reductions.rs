//! What an accumulate's operation and datatype are to the core.
//!
//! It has vector loops for plain numbers. The rest are custom reductions, which run a collective's loop under the same
//! mutex. So every kind of update is atomic with every other.

use byway::{Op, bf16, f16};
use byway_pml::{Combination, CustomReductions, Reduction};

use crate::abi::*;
use crate::datatype::{Element, Kind, Number};
use crate::error::{Error, Result, fail, require};
use crate::reduction::Operator;

/// The code of each has the handles of its operation and of its datatype.
pub static CUSTOM: CustomReductions =
    CustomReductions { element: |code| decode(code).map(|(_, it)| Update::span(it)), combine };

fn decode(code: u64) -> Option<(Operator, Element)> {
    let (element, _) = Element::named(MPI_Datatype::new(code as u32))?;
    Some((Operator::of(MPI_Op::new((code >> 32) as u32))?, element))
}

fn combine(code: u64, values: &mut [u8], operands: &[u8]) {
    let Some((operator, element)) = decode(code) else { return };
    let combiner = operator.combiner(element);
    let apply = |values: &mut [u8], operands: &[u8]| match &combiner {
        Ok(combiner) => {
            let (to, len) = (values.as_mut_ptr(), values.len());
            // SAFETY: both are that long, and hold whole elements of the combiner's type.
            let _infallible = unsafe {
                combiner.apply(Combination { left: to, right: operands.as_ptr(), to, len })
            };
        }
        Err(_) if operator == Operator::Replace => values.copy_from_slice(operands),
        Err(_) => {}
    };
    if Update::span(element) == element.size {
        return apply(values, operands);
    }
    for (value, operand) in values.as_chunks_mut().0.iter_mut().zip(operands.as_chunks().0) {
        let mut packed = Update::close_hole(*value);
        apply(&mut packed, &Update::close_hole(*operand));
        *value = Update::open_hole(packed, [value[2], value[3]]);
    }
}

/// How an accumulate changes a window.
#[derive(Clone, Copy)]
pub struct Update {
    pub reduction: Reduction,
    /// Its elements are `MPI_SHORT_INT`, the one type that has a hole. To be one atomic element for the core, each has
    /// to go with that.
    pub has_hole: bool,
}

impl Update {
    fn span(element: Element) -> usize {
        if element.kind == Kind::Pair(Number::I16, Number::I32) { 8 } else { element.size }
    }

    pub fn close_hole([a, b, _, _, c, d, e, f]: [u8; 8]) -> [u8; 6] {
        [a, b, c, d, e, f]
    }

    pub fn open_hole([a, b, c, d, e, f]: [u8; 6], [x, y]: [u8; 2]) -> [u8; 8] {
        [a, b, x, y, c, d, e, f]
    }

    /// The update of a datatype that is made of `element`.
    pub fn new(op: MPI_Op, element: Option<Element>) -> Result<Self> {
        let Some(operator) = Operator::of(op) else {
            fail!(MPI_ERR_OP, "an accumulate needs a predefined operation")
        };
        let Some(mut element) = element else {
            fail!(
                MPI_ERR_TYPE,
                "an accumulate needs a datatype that is made of one predefined type"
            )
        };
        // As in MPICH, a byte has the arithmetic of an unsigned character.
        if element.kind == Kind::Byte {
            (element.handle, element.kind) = (MPI_UNSIGNED_CHAR, Kind::CInteger(Number::U8));
        }
        let has_hole = Self::span(element) != element.size;
        let only_moves = matches!(operator, Operator::Replace | Operator::NoOp);
        let is_plain = match only_moves {
            true => element.size.is_power_of_two(),
            false => operator.vector_loop(element).is_some(),
        };
        // The core never parts an element whose size is a power of two, although it takes that for several numbers.
        let plain = is_plain.then(|| match element.kind.number() {
            Number::I8 => on::<i8>(operator),
            Number::I16 => on::<i16>(operator),
            Number::I32 => on::<i32>(operator),
            Number::I64 => on::<i64>(operator),
            Number::U8 => on::<u8>(operator),
            Number::U16 => on::<u16>(operator),
            Number::U32 => on::<u32>(operator),
            Number::F16 => on::<f16>(operator),
            Number::BF16 => on::<bf16>(operator),
            Number::F32 => on::<f32>(operator),
            Number::F64 => on::<f64>(operator),
            Number::U64 | Number::I128 | Number::X87 | Number::F128 => on::<u64>(operator),
        });
        if let Some(reduction) = plain.flatten() {
            return Ok(Self { reduction, has_hole });
        }
        if !only_moves {
            operator.combiner(element)?;
        }
        let code = u64::from(op.bits()) << 32 | u64::from(element.handle.bits());
        let reduction = Reduction::custom(&CUSTOM, code);
        let unknown = || Error::new(MPI_ERR_TYPE, "an accumulate cannot take this datatype");
        Ok(Self { reduction: reduction.ok_or_else(unknown)?, has_hole })
    }

    /// The update of a compare-and-swap, which expects these bytes.
    pub fn swap_if(element: Element, expected: [u8; 8]) -> Result<Self> {
        let is_integral =
            !matches!(element.kind, Kind::Float(_) | Kind::Complex(_) | Kind::Pair(..));
        let cause = "a compare-and-swap needs an integer, a logical or a byte, of up to 64 bits";
        require!(is_integral && element.size <= 8, MPI_ERR_TYPE, "{cause}");
        let expected = u64::from_le_bytes(expected);
        let reduction = match element.size {
            1 => Reduction::of(Op::ReplaceIf(expected as u8)),
            2 => Reduction::of(Op::ReplaceIf(expected as u16)),
            4 => Reduction::of(Op::ReplaceIf(expected as u32)),
            _ => Reduction::of(Op::ReplaceIf(expected)),
        };
        Ok(Self { reduction: reduction?, has_hole: false })
    }
}

fn on<T: byway::Number>(operator: Operator) -> Option<Reduction> {
    Reduction::of(operator.in_core::<T>()?).ok()
}
