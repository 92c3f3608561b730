//! Collectives. One description of each gives its blocking, non-blocking and persistent forms.

use std::ffi::c_int;

use byway_pml::CollectiveKind::*;

use crate::abi::*;
use crate::arguments::{Address, Array, Deferred, Out, WideArray};
use crate::collective::Side::{Even, Typed, Varying};
use crate::collective::{DeferredCount, DeferredType, Operands, Shares, moves, plan, reductions};
use crate::comm::Comm;
use crate::error::Result;
use crate::handle::Ref;
use crate::info::Info;

type Types<'a> = Array<'a, MPI_Datatype>;
type Op = Deferred<MPI_Op>;

/// Each line names a collective's three forms, and describes its plan. Those in one block have the same parameters.
macro_rules! collectives {
    ($($parameters:tt |$plan:ident, $comm:ident| {
        $($blocking:ident, $immediate:ident, $persistent:ident: $describe:expr;)+
    })*) => {$($(
        collectives!(@forms $parameters $plan, $comm, $blocking, $immediate, $persistent, $describe);
    )+)*};
    (@forms ($($name:ident: $type:ty),*) $plan:ident, $comm:ident,
        $blocking:ident, $immediate:ident, $persistent:ident, $describe:expr
    ) => {
        #[inline(never)]
        pub fn $blocking($($name: $type,)* comm: Ref<Comm>) -> Result {
            plan::run(comm, &|$plan, $comm| $describe)
        }

        #[inline(never)]
        pub fn $immediate($($name: $type,)* comm: Ref<Comm>, request: Out<MPI_Request>) -> Result {
            request.give(plan::start(comm, &|$plan, $comm| $describe)?)
        }

        #[inline(never)]
        pub fn $persistent(
            $($name: $type,)* comm: Ref<Comm>, _hints: Option<Ref<Info>>, request: Out<MPI_Request>
        ) -> Result {
            request.give(plan::prepare(comm, &|$plan, $comm| $describe)?)
        }
    };
}

collectives! {
    () |plan, _comm| {
        // The blocking form has no arguments to check, and so never needs its plan.
        _barrier_slowly, ibarrier, barrier_init: moves::barrier(plan);
    }

    (buffer: Address, count: DeferredCount, datatype: DeferredType, root: c_int) |plan, comm| {
        bcast_slowly, ibcast, bcast_init: moves::broadcast(plan, comm, Even(buffer, count, datatype), root);
    }

    (s: Address, sn: DeferredCount, st: DeferredType, r: Address, rn: DeferredCount, rt: DeferredType, root: c_int)
    |plan, comm| {
        gather, igather, gather_init:
            moves::gather_or_scatter(plan, comm, Gather, [Even(s, sn, st), Even(r, rn, rt)], root);
        scatter, iscatter, scatter_init:
            moves::gather_or_scatter(plan, comm, Scatter, [Even(r, rn, rt), Even(s, sn, st)], root);
    }

    (s: Address, sn: DeferredCount, st: DeferredType,
        r: Address, rn: WideArray, rd: WideArray, rt: DeferredType, root: c_int)
    |plan, comm| {
        gatherv, igatherv, gatherv_init:
            moves::gather_or_scatter(plan, comm, Gatherv, [Even(s, sn, st), Varying(r, rn, rd, rt)], root);
    }

    (s: Address, sn: WideArray, sd: WideArray, st: DeferredType,
        r: Address, rn: DeferredCount, rt: DeferredType, root: c_int)
    |plan, comm| {
        scatterv, iscatterv, scatterv_init:
            moves::gather_or_scatter(plan, comm, Scatterv, [Even(r, rn, rt), Varying(s, sn, sd, st)], root);
    }

    (s: Address, sn: DeferredCount, st: DeferredType, r: Address, rn: DeferredCount, rt: DeferredType)
    |plan, comm| {
        allgather, iallgather, allgather_init:
            moves::allgather(plan, comm, Allgather, [Even(s, sn, st), Even(r, rn, rt)]);
        alltoall_slowly, ialltoall, alltoall_init:
            moves::alltoall(plan, comm, Alltoall, [Even(s, sn, st), Even(r, rn, rt)]);
        neighbor_allgather, ineighbor_allgather, neighbor_allgather_init:
            moves::neighbours(plan, comm, Allgather, [Even(s, sn, st), Even(r, rn, rt)]);
        neighbor_alltoall, ineighbor_alltoall, neighbor_alltoall_init:
            moves::neighbours(plan, comm, Alltoall, [Even(s, sn, st), Even(r, rn, rt)]);
    }

    (s: Address, sn: DeferredCount, st: DeferredType, r: Address, rn: WideArray, rd: WideArray, rt: DeferredType)
    |plan, comm| {
        allgatherv, iallgatherv, allgatherv_init:
            moves::allgather(plan, comm, Allgatherv, [Even(s, sn, st), Varying(r, rn, rd, rt)]);
        neighbor_allgatherv, ineighbor_allgatherv, neighbor_allgatherv_init:
            moves::neighbours(plan, comm, Allgather, [Even(s, sn, st), Varying(r, rn, rd, rt)]);
    }

    (s: Address, sn: WideArray, sd: WideArray, st: DeferredType,
        r: Address, rn: WideArray, rd: WideArray, rt: DeferredType)
    |plan, comm| {
        alltoallv, ialltoallv, alltoallv_init:
            moves::alltoall(plan, comm, Alltoallv, [Varying(s, sn, sd, st), Varying(r, rn, rd, rt)]);
        neighbor_alltoallv, ineighbor_alltoallv, neighbor_alltoallv_init:
            moves::neighbours(plan, comm, Alltoall, [Varying(s, sn, sd, st), Varying(r, rn, rd, rt)]);
    }

    (s: Address, sn: WideArray, sd: WideArray, st: Types, r: Address, rn: WideArray, rd: WideArray, rt: Types)
    |plan, comm| {
        alltoallw, ialltoallw, alltoallw_init:
            moves::alltoall(plan, comm, Alltoallv, [Typed(s, sn, sd, st), Typed(r, rn, rd, rt)]);
        neighbor_alltoallw, ineighbor_alltoallw, neighbor_alltoallw_init:
            moves::neighbours(plan, comm, Alltoall, [Typed(s, sn, sd, st), Typed(r, rn, rd, rt)]);
    }

    (s: Address, r: Address, count: DeferredCount, datatype: DeferredType, op: Op, root: c_int) |plan, comm| {
        reduce, ireduce, reduce_init: reductions::reduce(plan, comm, Operands(s, r, datatype, op), count, root);
    }

    (s: Address, r: Address, count: DeferredCount, datatype: DeferredType, op: Op) |plan, comm| {
        allreduce_slowly, iallreduce, allreduce_init:
            reductions::allreduce(plan, comm, Operands(s, r, datatype, op), count);
        scan, iscan, scan_init:
            reductions::scan(plan, comm, Scan, Operands(s, r, datatype, op), count);
        exscan, iexscan, exscan_init:
            reductions::scan(plan, comm, ExclusiveScan, Operands(s, r, datatype, op), count);
        reduce_scatter_block, ireduce_scatter_block, reduce_scatter_block_init:
            reductions::reduce_scatter(plan, comm, Operands(s, r, datatype, op), Shares::Even(count));
    }

    (s: Address, r: Address, counts: WideArray, datatype: DeferredType, op: Op) |plan, comm| {
        reduce_scatter, ireduce_scatter, reduce_scatter_init:
            reductions::reduce_scatter(plan, comm, Operands(s, r, datatype, op), Shares::Varying(counts));
    }
}
