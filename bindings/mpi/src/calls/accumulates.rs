//! Accumulates, and the atomics on one element.

use std::ffi::c_int;

use byway::{Number, Op};

use crate::abi::*;
use crate::arguments::{Address, Count, Deferred, Out};
use crate::buffer::Buffer;
use crate::datatype::{self, Datatype, Element};
use crate::error::{Result, fail, require};
use crate::gpu;
use crate::handle::{Ref, is_predefined};
use crate::window::{Pending, Remote, Update, Win, over};

type Local<'a> = (Address, Count, Ref<'a, Datatype>);

/// Starts any accumulate. A read has no operands.
#[inline(never)]
fn start(
    operands: Option<Local>,
    old: Option<Local>,
    remote: Remote,
    op: MPI_Op,
) -> Result<Pending> {
    let form = |it: Element| (it.size, it.kind.number());
    let buffer = |(address, count, datatype): Local| {
        let is_alike = datatype.element().map(form) == remote.datatype.element().map(form);
        let is_empty = datatype.len(count.0)? == 0 || remote.datatype.size == 0;
        let cause = "the datatypes of an accumulate must be made of the same predefined type";
        require!(is_alike || is_empty, MPI_ERR_TYPE, "{cause}");
        Buffer::new(address, count, datatype)
    };
    let (operands, old) = (operands.map(buffer).transpose()?, old.map(buffer).transpose()?);
    let Some(operands) = operands.or_else(|| old.clone()) else {
        fail!(MPI_ERR_OP, "MPI_NO_OP is only for the calls that fetch")
    };
    if remote.datatype.size == 0 {
        return remote.put(operands);
    }
    remote.accumulate(Update::new(op, remote.datatype.element())?, operands, old)
}

macro_rules! accumulates {
    ($($plain:ident, $fetching:ident, ($($request:ident)?);)*) => {$(
        pub fn $plain(
            address: Address,
            origin_count: Count,
            origin_datatype: Ref<Datatype>,
            rank: c_int,
            displacement: i64,
            count: Count,
            datatype: Ref<Datatype>,
            op: MPI_Op,
            win: Ref<Win>,
            $($request: Out<MPI_Request>)?
        ) -> Result {
            let operands = (op != MPI_NO_OP).then_some((address, origin_count, origin_datatype));
            let _pending = start(operands, None, Remote { rank, displacement, count, datatype, win }, op)?;
            $($request.set(_pending.request(win.handle())?);)?
            Ok(())
        }

        pub fn $fetching<C>(
            address: Address,
            origin_count: Deferred<C>,
            origin_datatype: Deferred<MPI_Datatype>,
            result: Address,
            result_count: Count,
            result_datatype: Ref<Datatype>,
            rank: c_int,
            displacement: i64,
            count: Count,
            datatype: Ref<Datatype>,
            op: MPI_Op,
            win: Ref<Win>,
            $($request: Out<MPI_Request>)?
        ) -> Result
        where
            Count: crate::arguments::FromC<C>,
        {
            let operands = match op {
                MPI_NO_OP => None,
                _ => Some((address, origin_count.get()?, origin_datatype.get()?)),
            };
            let old = Some((result, result_count, result_datatype));
            let _pending = start(operands, old, Remote { rank, displacement, count, datatype, win }, op)?;
            $($request.set(_pending.request(win.handle())?);)?
            Ok(())
        }
    )*};
}

accumulates! {
    accumulate, get_accumulate, ();
    raccumulate, rget_accumulate, (request);
}

/// The size of a predefined integer, which is all that a sum or a swap needs to know of it.
#[inline(always)]
fn integer_size(datatype: Ref<Datatype>) -> Option<usize> {
    use datatype::Kind::{CInteger, FortranInteger, MultiLanguage};
    let Element { kind, size, .. } =
        datatype.element().filter(|_| is_predefined(datatype.handle()))?;
    matches!(kind, CInteger(_) | FortranInteger(_) | MultiLanguage(_)).then_some(size)
}

/// The program's one number at an address, unless that is null or may be a GPU's.
#[inline(always)]
fn number<T>(address: Address) -> Option<*mut T> {
    Some(address.get::<T>()).filter(|it| it.addr() as isize > 2 && gpu::is_ruled_out())
}

/// Updates one number of a mapped window at once, if that can be done.
#[inline(always)]
fn update_plainly<T: Number>(
    op: Op<T>,
    operand: Address,
    result: Address,
    remote: Remote,
) -> Option<()> {
    let (operand, result) = (number::<T>(operand)?, number::<T>(result)?);
    let (window, offset) =
        remote.win.epochs.plainly_at(remote.rank, remote.displacement, size_of::<T>())?;
    let mut entered = remote.win.library().worker().enter().ok()?;
    // SAFETY: the program has lent a number at each address.
    unsafe {
        let old = entered.core().fetch_op_mapped(window, offset, (op, operand.read_unaligned()));
        result.write_unaligned(old.ok()??);
    }
    Some(())
}

#[inline(always)]
fn fetch_plainly<T: Number>(
    op: MPI_Op,
    operand: Address,
    result: Address,
    remote: Remote,
) -> Option<()> {
    match op {
        MPI_SUM => update_plainly(Op::<T>::Sum, operand, result, remote),
        MPI_REPLACE => update_plainly(Op::<T>::Replace, operand, result, remote),
        MPI_NO_OP => update_plainly(Op::<T>::Read, result, result, remote),
        _ => None,
    }
}

fn checked_element(datatype: Ref<Datatype>) -> Result<Element> {
    match datatype.element() {
        Some(element) if element.size == datatype.size && datatype.true_lb() == 0 => Ok(element),
        _ => fail!(MPI_ERR_TYPE, "an atomic needs a predefined datatype"),
    }
}

#[inline(always)]
pub fn fetch_and_op(
    operand: Address,
    result: Address,
    datatype: Ref<Datatype>,
    rank: c_int,
    displacement: i64,
    op: MPI_Op,
    win: Ref<Win>,
) -> Result {
    let remote = || Remote { rank, displacement, count: Count(1), datatype, win };
    let done = match integer_size(datatype) {
        Some(8) => fetch_plainly::<u64>(op, operand, result, remote()),
        Some(4) => fetch_plainly::<u32>(op, operand, result, remote()),
        _ => None,
    };
    if done.is_some() { Ok(()) } else { fetch_slowly(operand, result, remote(), op) }
}

#[inline(never)]
fn fetch_slowly(operand: Address, result: Address, remote: Remote, op: MPI_Op) -> Result {
    checked_element(remote.datatype)?;
    let one = |address| (address, Count(1), remote.datatype);
    start((op != MPI_NO_OP).then(|| one(operand)), Some(one(result)), remote, op).map(drop)
}

pub fn compare_and_swap(
    operand: Address,
    compare: Address,
    result: Address,
    datatype: Ref<Datatype>,
    rank: c_int,
    displacement: i64,
    win: Ref<Win>,
) -> Result {
    let (element, mut expected) = (checked_element(datatype)?, [0; 8]);
    let remote = Remote { rank, displacement, count: Count(1), datatype, win };
    let one = |address| Buffer::new(address, Count(1), datatype);
    over(&mut expected).fill(&one(compare)?)?;
    let (update, word) = (Update::swap_if(element, expected)?, u64::from_le_bytes(expected));
    let done = match element.size {
        8 => update_plainly(Op::ReplaceIf(word), operand, result, remote),
        4 => update_plainly(Op::ReplaceIf(word as u32), operand, result, remote),
        _ => None,
    };
    if done.is_none() {
        remote.accumulate(update, one(operand)?, Some(one(result)?))?;
    }
    Ok(())
}
