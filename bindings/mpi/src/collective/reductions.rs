//! The plans of collectives that combine data.

use std::ffi::c_int;

use byway::Op;
use byway_pml::CollectiveKind::{self, *};
use byway_pml::{Collective, Combiner, Parts};

use super::moves::{Role, check_apart, everyone, rooted};
use super::plan::{Call, Plan};
use super::side::{DeferredCount, DeferredType, buffer, slice};
use crate::abi::*;
use crate::arguments::{Address, Deferred, WideArray};
use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::datatype::{Datatype, fitting, total};
use crate::error::Result;
use crate::handle::Ref;
use crate::reduction::Reduction;

/// The arguments that every reduction has: the buffers to send and to receive, the datatype, and the `MPI_Op`.
#[derive(Clone, Copy)]
pub struct Operands(pub Address, pub Address, pub DeferredType, pub Deferred<MPI_Op>);

/// How many of the result each rank gets in a reduce-scatter.
#[derive(Clone, Copy)]
pub enum Shares<'a> {
    Even(DeferredCount),
    Varying(WideArray<'a>),
}

impl Operands {
    fn is_in_place(self) -> bool {
        self.0.is_in_place()
    }

    fn sent(self, count: usize) -> Result<Buffer> {
        buffer(self.0, count, self.2)
    }

    fn received(self, count: usize) -> Result<Buffer> {
        buffer(self.1, count, self.2)
    }

    /// A call that combines `count` of the datatype, and has no buffers yet.
    fn call(self, collective: Collective, count: usize) -> Result<Call> {
        let reduction = self.3.get::<Ref<Reduction>>()?;
        let datatype = (count > 0).then(|| self.2.get::<Ref<Datatype>>()).transpose()?;
        let (combiner, user) = match datatype.filter(|it| it.size > 0) {
            Some(datatype) => reduction.on(datatype)?,
            // With no data, the ranks need agree on nothing more.
            None => (Combiner::of(Op::<u8>::Or)?, None),
        };
        let collective = Collective { combiner: Some(combiner), ..collective };
        Ok(Call { user, ..Call::new(collective, None, Buffer::EMPTY) })
    }

    /// Its input, unless it is in place, and its output.
    fn buffers(self, [sent, received]: [usize; 2]) -> Result<(Option<Buffer>, Buffer)> {
        let input = (!self.is_in_place()).then(|| self.sent(sent)).transpose()?;
        let output = self.received(received)?;
        input.iter().try_for_each(|input| check_apart(input, &output))?;
        Ok((input, output))
    }

    /// A call within the local group, of an intercommunicator, whose result stays in scratch memory.
    fn local_call(self, kind: CollectiveKind, count: usize, has_result: bool) -> Result<Call> {
        let (call, input) = (self.call(Collective::new(kind), count)?, self.sent(count)?);
        let output = Buffer::scratch(if has_result { input.len() } else { 0 })?;
        Ok(Call { input: Some(input), output, ..call })
    }
}

pub fn reduce(
    plan: &mut Plan,
    comm: &Comm,
    operands: Operands,
    count: DeferredCount,
    root: c_int,
) -> Result {
    if comm.inter.is_some() {
        return reduce_remotely(plan, comm, operands, count, root);
    }
    plan.expect_call();
    let (role, count) = (Role::of(comm, root)?, count.get()?);
    let call = operands.call(rooted(Reduce, root), count)?;
    if !role.is_root {
        return plan.call(Call { input: Some(operands.sent(count)?), ..call });
    }
    match operands.buffers([count; 2]) {
        Ok((input, output)) => plan.call(Call { input, output, ..call }),
        Err(error) => {
            // The program may free its function's state once it has the error.
            if let (Ok(own), None) = (operands.sent(count), &call.user) {
                plan.stand_in(Call { output: own.packed()?, ..call });
            }
            Err(error)
        }
    }
}

/// The group that has the data reduces it to its rank 0, which sends it to the root.
fn reduce_remotely(
    plan: &mut Plan,
    comm: &Comm,
    operands: Operands,
    count: DeferredCount,
    root: c_int,
) -> Result {
    plan.number(comm);
    match Role::of(comm, root)? {
        Role { is_root: true, .. } => {
            plan.exchange([0], []);
            plan.fill(vec![operands.received(count.get()?)?], Vec::new())
        }
        Role { root: None, .. } => Ok(()),
        Role { root, .. } => {
            plan.exchange([], root.filter(|_| comm.rank() == 0));
            plan.expect_call();
            let call = operands.local_call(Reduce, count.get()?, comm.rank() == 0)?;
            plan.fill(Vec::new(), vec![call.output.clone()])?;
            plan.call(call)
        }
    }
}

/// Between two groups each reduces its own data, and its ranks share the work of sending that to the other's.
fn expect_trade(plan: &mut Plan, comm: &Comm) {
    plan.number(comm);
    let served = everyone(comm).skip(comm.rank() as usize).step_by(comm.size());
    plan.exchange([comm.rank() % everyone(comm).end], served);
}

fn trade(plan: &mut Plan, comm: &Comm, operands: Operands, count: usize, room: Buffer) -> Result {
    let call = operands.local_call(Allreduce, count, true)?;
    plan.fill(vec![room], vec![call.output.clone(); everyone(comm).len().div_ceil(comm.size())])?;
    plan.call(call)
}

pub fn allreduce(plan: &mut Plan, comm: &Comm, operands: Operands, count: DeferredCount) -> Result {
    plan.expect_call();
    comm.inter.is_some().then(|| expect_trade(plan, comm));
    let count = count.get()?;
    if comm.inter.is_some() {
        return trade(plan, comm, operands, count, operands.received(count)?);
    }
    let (call, (input, output)) =
        (operands.call(Collective::new(Allreduce), count)?, operands.buffers([count; 2])?);
    plan.call(Call { input, output, ..call })
}

pub fn scan(
    plan: &mut Plan,
    comm: &Comm,
    kind: CollectiveKind,
    operands: Operands,
    count: DeferredCount,
) -> Result {
    comm.check_intra()?;
    plan.expect_call();
    let count = count.get()?;
    let call = operands.call(Collective::new(kind), count)?;
    let (input, output) = match kind == ExclusiveScan && comm.rank() == 0 && !operands.is_in_place()
    {
        // It gets no result, so its receive buffer may be anything, and in place the core only reads.
        true => (None, operands.sent(count)?),
        false => operands.buffers([count; 2])?,
    };
    plan.call(Call { input, output, ..call })
}

pub fn reduce_scatter(plan: &mut Plan, comm: &Comm, operands: Operands, shares: Shares) -> Result {
    plan.expect_call();
    comm.inter.is_some().then(|| expect_trade(plan, comm));
    let (kind, counts) = match shares {
        Shares::Even(count) => (ReduceScatter, vec![count.get()?; comm.size()]),
        Shares::Varying(counts) => (ReduceScatterv, counts.counts(comm.size())?),
    };
    let count = fitting(total(counts.iter().try_fold(0_usize, |sum, &it| sum.checked_add(it))))?;
    let rank = comm.rank() as usize;
    let (input, output) = operands.buffers([count, counts[rank]])?;
    let is_in_place = input.is_none() && comm.inter.is_none();
    let input = match input {
        None if is_in_place => operands.received(count)?,
        _ => operands.sent(count)?,
    };
    let size = input.len().checked_div(count).unwrap_or(0);
    if comm.inter.is_some() {
        // The other group does not know these shares, so it sends each rank the whole.
        let (whole, start) =
            (Buffer::scratch(input.len())?, counts[..rank].iter().sum::<usize>() * size);
        plan.after.push([slice(&whole, start..start + output.len()), output]);
        return trade(plan, comm, operands, count, whole);
    }
    let mut call = operands.call(Collective::new(kind), count)?;
    let element = call.collective.combiner.as_ref().map_or(1, |it| it.element().size().max(1));
    call.collective.sent = Parts::from_counts(counts.iter().map(|count| count * size / element));
    // In place, the core would leave the result in the rank's own part, where MPI has it at the start.
    call.output = if is_in_place { Buffer::scratch(output.len())? } else { output.clone() };
    plan.after.extend(is_in_place.then(|| [call.output.clone(), output]));
    plan.call(Call { input: Some(input), ..call })
}
