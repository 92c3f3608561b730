//! The program's own reductions, and reducing within one process.

use std::ffi::c_int;

use byway_pml::Combination;

use crate::abi::*;
use crate::arguments::{Address, Count, InOut, Out};
use crate::buffer::Buffer;
use crate::collective::{DeferredType, buffer, moves};
use crate::error::Result;
use crate::handle::{Ref, publish};
use crate::reduction::{Operator, Reduction, UserFunction};

pub fn op_create(function: UserFunction, is_commutative: bool, op: Out<MPI_Op>) -> Result {
    op.give(publish(Reduction::User { function: function.into(), is_commutative })?)
}

pub fn op_free(op: InOut<MPI_Op>) -> Result {
    Ref::<Reduction>::named(op.get(), &"op")?.take_back()?;
    op.set(MPI_OP_NULL);
    Ok(())
}

pub fn op_commutative(op: Ref<Reduction>, commute: Out<c_int>) -> Result {
    commute.give(match *op {
        Reduction::Predefined(operator) => !matches!(operator, Operator::Replace | Operator::NoOp),
        Reduction::User { is_commutative, .. } => is_commutative,
    })
}

pub fn reduce_local(
    inbuf: Address,
    inoutbuf: Address,
    Count(count): Count,
    datatype: DeferredType,
    op: Ref<Reduction>,
) -> Result {
    let (left, right) = (buffer(inbuf, count, datatype)?, buffer(inoutbuf, count, datatype)?);
    moves::check_apart(&left, &right)?;
    match *op {
        _ if left.len() == 0 => return Ok(()),
        // Windows use these two, and MPICH lets a program do so here.
        Reduction::Predefined(Operator::Replace) => return right.fill(&left),
        Reduction::Predefined(Operator::NoOp) => return Ok(()),
        _ => {}
    }
    let (combiner, user) = op.on(datatype.get()?)?;
    if let Some(user) = user {
        if left.convertor.is_on_gpu() || right.convertor.is_on_gpu() {
            return user.call_on_copies([&left, &right], count);
        }
        // SAFETY: the program has lent both.
        unsafe { user.call([inbuf.get(), inoutbuf.get()], count) };
        return Ok(());
    }
    let dense =
        |it: &Buffer| if it.convertor.address().is_some() { Ok(it.clone()) } else { it.packed() };
    let copies = [dense(&left)?, dense(&right)?];
    let [from, to] = copies.each_ref().map(|it| it.convertor.address().expect("it is dense"));
    // SAFETY: each is the program's or a copy, and holds `count` of the datatype's elements.
    unsafe { combiner.apply(Combination { left: from, right: to, to, len: right.len() })? };
    if right.convertor.address().is_none() { right.fill(&copies[1]) } else { Ok(()) }
}
