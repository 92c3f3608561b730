//! Accumulates, and the atomics on one element, whose commonest have [shortcuts](crate::shortcuts).

use std::ffi::c_int;

use crate::abi::*;
use crate::arguments::{Address, Count, Deferred, Out};
use crate::buffer::Buffer;
use crate::datatype::{Datatype, Element};
use crate::error::{Result, fail, require};
use crate::handle::Ref;
use crate::window::{Pending, Remote, Update, Win};

type Local<'a> = (Address, Count, Ref<'a, Datatype>);

/// Starts any accumulate. A read has no operands.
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

fn checked_element(datatype: Ref<Datatype>) -> Result<Element> {
    match datatype.element() {
        Some(element) if element.size == datatype.size && datatype.true_lb() == 0 => Ok(element),
        _ => fail!(MPI_ERR_TYPE, "an atomic needs a predefined datatype"),
    }
}

pub fn fetch_and_op(
    operand: Address,
    result: Address,
    datatype: Ref<Datatype>,
    rank: c_int,
    displacement: i64,
    op: MPI_Op,
    win: Ref<Win>,
) -> Result {
    checked_element(datatype)?;
    let remote = Remote { rank, displacement, count: Count(1), datatype, win };
    let one = |address| (address, Count(1), datatype);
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
    one(compare)?.read(&mut expected)?;
    remote
        .accumulate(Update::swap_if(element, expected)?, one(operand)?, Some(one(result)?))
        .map(drop)
}
