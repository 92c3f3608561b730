"""The process group, which translates each of PyTorch's calls into Byway's."""

import atexit
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from .. import _errors
from .._native import Collective, Peer, Request, Status
from .meeting import meet, shared
from .tensors import counts_of, join
from .work import Finisher, Work, failure

T = TypeVar("T")
Plan = Callable[..., list[Collective]]
Lists = list[list[Tensor]]
Counts = dict[str, Any]

OPS: dict[str, Any] = {
    "SUM": "sum",
    "AVG": "sum",
    "PREMUL_SUM": "sum",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
# PyTorch is slow to give a kind's name, and quick to give its number.
KINDS = {getattr(dist.ReduceOp, name).value: name for name in OPS}
# The seconds for which an abort waits for the collectives that it has cancelled.
PATIENCE = 1.0


def collective(options: Callable[[], Any], plan: Plan) -> Callable[..., Work]:
    """Makes a process group's method of one that prepares Byway's collectives for a `Work`."""
    # The plan's are `self`, the work, these, and the options.
    arity = plan.__code__.co_argcount - 3

    @functools.wraps(plan)
    def call(self: "ProcessGroup", *arguments: Any, opts: Any = None) -> Work:
        if len(arguments) > arity:
            arguments, opts = arguments[:arity], arguments[arity]
        elif opts is None:
            opts = options()
        if not self.is_open:
            raise dist.DistBackendError("byway: the process group has been destroyed")
        seconds = opts.timeout.total_seconds()
        work = Work([], seconds if seconds > 0 else self.timeout)
        try:
            try:
                prepared = plan(self, work, *arguments, opts)
            except Exception:
                self.group._refuse()
                raise
            is_waited_for = not opts.asyncOp and self.batch is None
            # No collective can be started beside a blocking one.
            work.requests = [it._start(is_waited_for and it is prepared[-1]) for it in prepared]
        except _errors.Error as error:
            raise failure(error) from error
        if is_waited_for:
            work.wait()
            return work
        if self.batch is not None:
            self.batch.append(work)
        self.finisher.watch(work)
        return work

    return call


def taking(options: Any) -> Callable[[Plan], Callable[..., Work]]:
    """`collective` as a decorator, for a call whose options are of this class."""
    return functools.partial(collective, options)


def only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise ValueError(f"Byway takes one tensor from each process, not {len(items)}")
    return items[0]


def uneven(tensors: Sequence[Tensor]) -> list[int] | None:
    """The counts of some parts, unless they are equal."""
    counts = counts_of(tensors)
    return None if len(set(counts)) == 1 else counts


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """A `byway.Group`, as PyTorch sees one. PyTorch's C++ looks for the names in camel case."""

    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        try:
            self.endpoint, self.group, number = meet(options)
        except _errors.Error as error:
            raise failure(error) from error
        self.peers, self.context = self.group.peers, number << 32
        self.timeout: float = options.timeout.total_seconds()
        self.store, self.label, self.description = options.store, "", ""
        # The calls since `start_coalescing`.
        self.batch: list[Work] | None = None
        self.is_open = True
        # A thread that is in PyTorch's C++ while Python exits would abort the process.
        atexit.register(self.abort)

    @functools.cached_property
    def finisher(self) -> Finisher:
        return Finisher()

    def pending(self) -> list[Work]:
        return list(self.finisher.pending) if "finisher" in vars(self) else []

    def reduction(
        self, work: Work, opts: Any, data: Tensor, result: Tensor | None, is_kept: bool = True
    ) -> tuple[Any, Any, Any]:
        """Gives a reduction's `data`, `op` and `out`. With no `result`, it is in place."""
        kind, tensors = KINDS[opts.reduceOp.op.value], work.tensors
        target = data if result is None else result
        work.results.append(target)
        if kind == "PREMUL_SUM":
            data, result = (data.detach() * opts.reduceOp.factor).to(data.dtype), target
        elif kind == "AVG" and data.dtype is torch.bool:
            raise ValueError("booleans have no average")
        if not is_kept:
            return tensors.read(data), OPS[kind], None
        out = tensors.write(target)
        if kind == "AVG":
            rounding = None if data.is_floating_point() or data.is_complex() else "trunc"
            tensors.steps.append(lambda: target.div_(self.group.size, rounding_mode=rounding))
        return (out, OPS[kind], None) if result is None else (tensors.read(data), OPS[kind], out)

    def prepare_allreduce(self, work: Work, tensor: Tensor, opts: Any) -> Collective:
        data, op, out = self.reduction(work, opts, tensor, None)
        return self.group.prepare_allreduce(data, op, out=out, stream=work.tensors.stream)

    @taking(dist.AllreduceOptions)
    def allreduce(self, work: Work, tensors: list[Tensor], opts: Any) -> list[Collective]:
        return [self.prepare_allreduce(work, only(tensors), opts)]

    @taking(dist.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, work: Work, tensors: list[Tensor], opts: Any) -> list[Collective]:
        return [self.prepare_allreduce(work, tensor, opts) for tensor in tensors]

    @taking(dist.ReduceOptions)
    def reduce(self, work: Work, tensors: list[Tensor], opts: Any) -> list[Collective]:
        root = opts.rootRank
        data, op, out = self.reduction(work, opts, only(tensors), None, root == self.group.rank)
        return [self.group.prepare_reduce(data, op, root, out=out, stream=work.tensors.stream)]

    def prepare_reduce_scatter(
        self, work: Work, output: Tensor, input: Tensor, opts: Any, counts: list[int] | None = None
    ) -> Collective:
        data, op, out = self.reduction(work, opts, input, output)
        stream = work.tensors.stream
        return self.group.prepare_reduce_scatter(data, op, out=out, counts=counts, stream=stream)

    @taking(dist.ReduceScatterOptions)
    def reduce_scatter(
        self, work: Work, outputs: list[Tensor], inputs: Lists, opts: Any
    ) -> list[Collective]:
        parts = self.one_each(only(inputs))
        return [self.prepare_reduce_scatter(work, only(outputs), join(parts), opts, uneven(parts))]

    @taking(dist.ReduceScatterOptions)
    def reduce_scatter_single(
        self, work: Work, output: Tensor, input: Tensor, opts: Any
    ) -> list[Collective]:
        return [self.prepare_reduce_scatter(work, output, input, opts)]

    @taking(dist.ReduceScatterOptions)
    def reduce_scatter_single_coalesced(
        self, work: Work, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> list[Collective]:
        pairs = zip(outputs, inputs, strict=True)
        return [self.prepare_reduce_scatter(work, output, input, opts) for output, input in pairs]

    @taking(dist.BroadcastOptions)
    def broadcast(self, work: Work, tensors: list[Tensor], opts: Any) -> list[Collective]:
        work.results, root = tensors, opts.rootRank
        data = (work.tensors.read if root == self.group.rank else work.tensors.write)(only(tensors))
        return [self.group.prepare_broadcast(data, root, stream=work.tensors.stream)]

    def prepare_allgather(
        self, work: Work, output: Tensor | list[Tensor], input: Tensor
    ) -> Collective:
        data, counts = work.tensors.read(input), None
        if isinstance(output, list):
            out, counts = work.tensors.write_all(self.one_each(output)), uneven(output)
            work.results += output
        else:
            out = work.tensors.write(output)
            work.results.append(output)
        return self.group.prepare_allgather(data, out, counts=counts, stream=work.tensors.stream)

    @taking(AllgatherOptions)
    def allgather(
        self, work: Work, outputs: Lists, inputs: list[Tensor], opts: Any
    ) -> list[Collective]:
        return [self.prepare_allgather(work, only(outputs), only(inputs))]

    @taking(AllgatherOptions)
    def allgather_coalesced(
        self, work: Work, outputs: Lists, inputs: list[Tensor], opts: Any
    ) -> list[Collective]:
        """Here `outputs` has a list for each rank."""
        pairs = zip(zip(*outputs, strict=True), inputs, strict=True)
        return [self.prepare_allgather(work, list(output), input) for output, input in pairs]

    @taking(AllgatherOptions)
    def all_gather_single(
        self, work: Work, output: Tensor, input: Tensor, opts: Any
    ) -> list[Collective]:
        return [self.prepare_allgather(work, output, input)]

    @taking(AllgatherOptions)
    def all_gather_single_coalesced(
        self, work: Work, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> list[Collective]:
        return [self.prepare_allgather(work, *pair) for pair in zip(outputs, inputs, strict=True)]

    @taking(dist.GatherOptions)
    def gather(
        self, work: Work, outputs: Lists, inputs: list[Tensor], opts: Any
    ) -> list[Collective]:
        data, out, root = work.tensors.read(only(inputs)), None, opts.rootRank
        if root == self.group.rank:
            work.results = self.one_each(only(outputs))
            out = work.tensors.write_all(work.results)
        counts, stream = counts_of(work.results), work.tensors.stream
        return [self.group.prepare_gather(data, out, root, counts=counts, stream=stream)]

    @taking(dist.ScatterOptions)
    def scatter(
        self, work: Work, outputs: list[Tensor], inputs: Lists, opts: Any
    ) -> list[Collective]:
        work.results, root = outputs, opts.rootRank
        parts = self.one_each(only(inputs)) if root == self.group.rank else []
        data = work.tensors.read(join(parts)) if parts else None
        out, counts, stream = (
            work.tensors.write(only(outputs)),
            counts_of(parts),
            work.tensors.stream,
        )
        return [self.group.prepare_scatter(data, out, root, counts=counts, stream=stream)]

    @taking(dist.AllToAllOptions)
    def alltoall(
        self, work: Work, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> list[Collective]:
        work.results = self.one_each(outputs)
        data, out = work.tensors.read(join(self.one_each(inputs))), work.tensors.write_all(outputs)
        counts: Counts = {"counts": counts_of(inputs), "out_counts": counts_of(outputs)}
        return [self.group.prepare_alltoall(data, out, **counts, stream=work.tensors.stream)]

    @taking(dist.AllToAllOptions)
    def all_to_all_single(
        self,
        work: Work,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any,
    ) -> list[Collective]:
        work.results = [output]
        sent, received = self.split(input, input_splits), self.split(output, output_splits)
        is_equal = not input_splits and not output_splits
        counts: Counts = {} if is_equal else {"counts": sent, "out_counts": received}
        data, out = work.tensors.read(input), work.tensors.write(output)
        return [self.group.prepare_alltoall(data, out, **counts, stream=work.tensors.stream)]

    @taking(dist.BarrierOptions)
    def barrier(self, work: Work, opts: Any) -> list[Collective]:
        work.earlier = self.pending()
        return [self.group.prepare_barrier()]

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def one_each(self, tensors: list[Tensor]) -> list[Tensor]:
        if len(tensors) != self.group.size:
            raise ValueError(f"{self.group.size} ranks need as many tensors, not {len(tensors)}")
        return tensors

    def split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The elements in each rank's part of a tensor. With no `rows`, the parts are equal."""
        rows = rows or [len(tensor) // self.group.size] * self.group.size
        if len(rows) != self.group.size or sum(rows) != len(tensor):
            raise ValueError(f"{len(tensor)} rows cannot go to {self.group.size} ranks as {rows}")
        return [count * math.prod(tensor.shape[1:]) for count in rows]

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        with self.message(tensors) as work:
            data, peer = work.tensors.read(only(tensors)), self.peer(dstRank)
            stream = work.tensors.stream
            work.requests = [self.endpoint.start_send(peer, data, self.tag(tag), stream=stream)]
        return work

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> Work:
        with self.message(tensors) as work:
            tensor, peer = only(tensors), None if srcRank is None else self.peer(srcRank)
            buffer, stream = work.tensors.write(tensor), work.tensors.stream
            request = self.endpoint.start_recv(buffer, peer, self.tag(tag), stream=stream)
            work.requests = [request]
            work.tensors.steps.insert(0, functools.partial(check_length, request, tensor.nbytes))
            work.source = lambda: self.peers.index(request.wait().source)
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    @contextlib.contextmanager
    def message(self, tensors: list[Tensor]) -> Iterator[Work]:
        work = Work(tensors, self.timeout)
        try:
            yield work
        except _errors.Error as error:
            raise failure(error) from error
        if self.batch is not None:
            self.batch.append(work)

    def peer(self, rank: int) -> Peer:
        if not 0 <= rank < len(self.peers):
            raise ValueError(f"there is no rank {rank} in a group of {len(self.peers)}")
        return self.peers[rank]

    def tag(self, tag: int) -> int:
        """The groups share an endpoint, so each has tags of its own."""
        if not 0 <= tag < 1 << 32:
            raise ValueError(f"a tag must be from 0 to 2**32 - 1, not {tag}")
        return self.context | tag

    def start_coalescing(self, device: object) -> None:
        self.batch = []

    def end_coalescing(self, device: object) -> Work:
        batch, self.batch = self.batch or [], None
        work = Work([tensor for work in batch for tensor in work.results], self.timeout)
        work.earlier = batch
        return work

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Waits for the collectives that are under way, and leaves the group."""
        self.leave(None)

    def abort(self) -> None:
        for work in self.pending():
            work.cancel()
        self.leave(PATIENCE)

    def leave(self, patience: float | None) -> None:
        if not self.is_open:
            return
        self.is_open = False
        atexit.unregister(self.abort)
        self.group._leave()
        if "finisher" in vars(self):
            self.finisher.stop(patience)
        shared.give_back(self.endpoint)

    def _get_backend(self, device: object) -> "ProcessGroup":
        """PyTorch asks for this when it is given a `device_id`."""
        return self

    def get_group_store(self) -> Any:
        return self.store

    def getBackendName(self) -> str:
        return "byway"

    def getGroupName(self) -> str:
        return self.label

    def setGroupName(self, name: str) -> None:
        self.label = name

    def getGroupDesc(self) -> str:
        return self.description

    def setGroupDesc(self, description: str) -> None:
        self.description = description


def check_length(request: Request[Status], expected: int) -> None:
    if (length := request.wait().nbytes) != expected:
        raise ValueError(f"the message has {length} bytes, and the tensor {expected}")
