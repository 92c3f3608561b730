"""What the ranks of `pytorch_distributed.py` run under torchrun. Each argument names a function."""

import gc
import os
import sys
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
NEXT, PREVIOUS, LAST = (RANK + 1) % SIZE, (RANK - 1) % SIZE, SIZE - 1
PATIENCE = timedelta(seconds=60)


def values(*shape, dtype=torch.float32, rank=RANK):
    """Small whole numbers, so that every order of adding them gives the same bits."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 5, shape, generator=generator).to(dtype)


def same(ours, theirs, case=""):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text: f"{case}: {text}")


def each_call(group, is_async):
    """Yields the name and the results of each call."""

    def run(call, *arguments, **keywords):
        work = call(*arguments, **keywords, group=group, async_op=is_async)
        if is_async:
            work.wait()

    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int32, torch.int64]
    for names, dtypes in [
        (["SUM", "PRODUCT", "MIN", "MAX"], floats + integers),
        (["BAND", "BOR", "BXOR"], integers),
        (["PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"], [torch.bool]),
        (["AVG"], floats),
        (["SUM"], [torch.complex64]),
    ]:
        for name in names:
            for dtype in dtypes:
                run(dist.all_reduce, tensor := values(37, dtype=dtype), getattr(ReduceOp, name))
                yield f"all_reduce {name} {dtype}", tensor
    for tensor in [values(), values(0), values(1 << 20), values(3, 4, 5, 6).permute(3, 1, 2, 0)]:
        run(dist.all_reduce, tensor)
        yield f"all_reduce {tensor.shape}", tensor
    run(dist.all_reduce_coalesced, tensors := [values(3), values(2, 5).T, values(70000)])
    yield "all_reduce_coalesced", tensors
    run(dist.reduce, tensor := values(9), LAST, ReduceOp.MAX)
    yield "reduce", tensor if RANK == LAST else None
    run(dist.broadcast, tensor := values(4, 3).T, LAST)
    yield "broadcast", tensor

    run(dist.all_gather, parts := [torch.empty(3, 2) for _ in range(SIZE)], values(2, 3).T)
    yield "all_gather", parts
    run(dist.all_gather_single, whole := torch.empty(SIZE * 4), values(4))
    yield "all_gather_single", whole
    run(dist.all_gather_single, whole := values(SIZE * 4), whole.chunk(SIZE)[RANK])
    yield "all_gather_single in place", whole
    lists = [[torch.empty(2), torch.empty(3, 2)] for _ in range(SIZE)]
    run(dist.all_gather_coalesced, lists, [values(2), values(3, 2)])
    yield "all_gather_coalesced", lists
    parts = [torch.empty(5) for _ in range(SIZE)] if RANK == LAST else None
    run(dist.gather, values(5), parts, LAST)
    yield "gather", parts
    parts = list(values(SIZE, 5)) if RANK == LAST else None
    run(dist.scatter, tensor := torch.empty(5), parts, LAST)
    yield "scatter", tensor

    run(dist.reduce_scatter, tensor := torch.empty(4), list(values(SIZE, 4)))
    yield "reduce_scatter", tensor
    run(dist.reduce_scatter_single, tensor := torch.empty(4), whole := values(SIZE * 4))
    yield "reduce_scatter_single", [tensor, whole]
    run(dist.all_to_all_single, tensor := torch.empty(SIZE * 2, 3), values(SIZE * 2, 3))
    yield "all_to_all_single", tensor
    sent, received = [2 * RANK + it for it in range(SIZE)], [2 * it + RANK for it in range(SIZE)]
    tensor = torch.empty(sum(received), 3)
    run(dist.all_to_all_single, tensor, values(sum(sent), 3), received, sent)
    yield "all_to_all_single with splits", tensor
    run(dist.barrier)

    outputs = [torch.empty(SIZE * 2), torch.empty(SIZE * 3)]
    with dist._coalescing_manager(group, async_ops=is_async) as calls:
        for output in outputs:
            dist.all_gather_single(output, values(len(output) // SIZE), group)
    calls.wait()
    yield "coalesced all_gather_single", outputs
    parts = [torch.empty(2), torch.empty(3)]
    with dist._coalescing_manager(group, async_ops=is_async) as calls:
        for part in parts:
            dist.reduce_scatter_single(part, values(SIZE * len(part)), group=group)
    calls.wait()
    yield "coalesced reduce_scatter_single", parts

    send = dist.isend(values(1 << 18), NEXT, group, tag=3)
    source = dist.recv(tensor := torch.empty(1 << 18), None if is_async else PREVIOUS, group, tag=3)
    send.wait()
    yield "send and recv", [source, tensor]
    ring = [(dist.isend, values(6), NEXT), (dist.irecv, tensor := torch.empty(6), PREVIOUS)]
    for work in dist.batch_isend_irecv([dist.P2POp(*it, group) for it in ring]):
        work.wait()
    yield "batch_isend_irecv", tensor
    dist.all_gather_object(objects := [None] * SIZE, list(range(RANK + 1)), group)
    yield "all_gather_object", objects
    yield "future", dist.all_reduce(values(5), group=group, async_op=True).get_future().wait()
    yield "functional all_reduce", functional.all_reduce(values(5), "sum", group) + 0
    yield "functional all_gather", functional.all_gather_tensor(values(5), 0, group) + 0
    yield "functional scatter", functional.reduce_scatter_tensor(values(SIZE), "sum", 0, group) + 0


def calls():
    gloo = dist.new_group(backend="gloo", timeout=PATIENCE)
    for is_async in (False, True):
        ours, theirs = (dict(each_call(group, is_async)) for group in (dist.group.WORLD, gloo))
        for case, result in ours.items():
            same(result, theirs[case], case)


def beyond_gloo():
    everyone = torch.stack([values(6, rank=rank) for rank in range(SIZE)])
    dist.all_reduce(tensor := values(6, dtype=torch.bool))
    same(tensor.view(torch.uint8), everyone.any(0).byte())
    dist.all_reduce(tensor := values(6, dtype=torch.int16), ReduceOp.AVG)
    same(tensor, everyone.sum(0).short() // SIZE)
    dist.all_reduce(tensor := values(6), dist._make_nccl_premul_sum(0.5))
    same(tensor, everyone.sum(0) / 2)
    dist.reduce(tensor := values(6), 0, ReduceOp.AVG)
    same(tensor, everyone[RANK] if RANK else everyone.sum(0) / SIZE)
    dist.reduce_scatter_single((tensor := values(6)).chunk(SIZE)[RANK], tensor)
    same(tensor.chunk(SIZE)[RANK], everyone.sum(0).chunk(SIZE)[RANK])

    dist.all_gather(parts := [torch.empty(rank) for rank in range(SIZE)], values(RANK))
    same(parts, [values(rank, rank=rank) for rank in range(SIZE)])
    dist.reduce_scatter(tensor := torch.empty(RANK), [torch.ones(it) for it in range(SIZE)])
    same(tensor, torch.full([RANK], float(SIZE)))
    dist.all_to_all(parts, [torch.full([RANK], 10.0 * RANK + rank) for rank in range(SIZE)])
    same(parts, [torch.full([rank], 10.0 * rank + RANK) for rank in range(SIZE)])

    # A dropped call runs on, and is over after a barrier. Its tensors need not be plain ones.
    with torch.inference_mode():
        parts = [torch.empty(6) for _ in range(SIZE)]
    dist.all_gather(parts, values(6).requires_grad_(), async_op=True)
    gc.collect()
    dist.barrier()
    same(torch.stack(parts), everyone)
    # Sharded training frees a tensor's memory like this.
    dist.all_reduce(tensor := values(6))
    tensor.untyped_storage().resize_(0)

    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch:
        dist.irecv((grid := torch.zeros(6, 2))[:, 1], PREVIOUS)
        dist.isend(values(6), NEXT)
    batch.wait()
    same(grid[:, 1], everyone[PREVIOUS])
    future = dist.irecv(torch.empty(6), PREVIOUS).get_future()
    dist.send(values(6), NEXT)
    same(future.wait(), [everyone[PREVIOUS]])


def groups():
    ends, twin = dist.new_group([0, LAST]), dist.new_group()
    first = dist.all_reduce(total := torch.ones(1), group=twin, async_op=True)
    if RANK in (0, LAST):
        dist.broadcast(tensor := values(4), LAST, ends)
        same(tensor, values(4, rank=LAST))
    dist.isend(torch.tensor(1), NEXT, twin)
    dist.isend(torch.tensor(2), NEXT)
    for group, expected in [(None, 2), (twin, 1)]:
        dist.recv(tensor := torch.tensor(0), PREVIOUS, group)
        assert tensor == expected
    first.wait()
    assert (total, first.is_completed()) == (SIZE, True)
    assert twin.endpoint is dist.group.WORLD.endpoint
    dist.destroy_process_group(twin)
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        twin.barrier()
    mesh = dist.init_device_mesh("cpu", (1, SIZE))
    dist.all_reduce(total, group=mesh.get_group(1))
    assert total == SIZE * SIZE


def layers_of(seed=RANK):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(16, 300), torch.nn.BatchNorm1d(300), torch.nn.ReLU()]
    layers += [torch.nn.Linear(300, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1)]
    return torch.nn.Sequential(*layers)


def model_on(group, **options):
    return DistributedDataParallel(layers_of(), process_group=group, bucket_cap_mb=0.01, **options)


def loss_of(model):
    inputs = torch.randn(32, 16)
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def train(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    return model.state_dict()


def training():
    both = [dist.group.WORLD, dist.new_group(backend="gloo", timeout=PATIENCE)]
    for options in [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}]:
        same(*(train(model_on(group, **options)) for group in both))
    models = [model_on(group) for group in both]
    weights = []
    for model in models:
        model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
        torch.manual_seed(RANK)
        weights.append(train(model))
    same(*weights)

    weights = []
    for group in both:
        model = layers_of(seed=0)
        for part in (model[3], model):
            fully_shard(part, mesh=dist.DeviceMesh.from_group(group, "cpu"))
        torch.manual_seed(RANK)
        train(model)
        weights.append([it.full_tensor() for it in model.parameters()])
    same(*weights)

    # This hook's callbacks start collectives, and wait for them. One bucket keeps them in order.
    model = DistributedDataParallel(layers_of())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, matrix_approximation_rank=4)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model)
    dist.all_gather(weights := [torch.empty(300, 300) for _ in range(SIZE)], model.module[3].weight)
    same(*weights)


def overlap():
    """The last layer's gradients are summed while the backward pass is still in the first."""
    model, futures = model_on(None), []

    def hook(state, bucket):
        futures.append(default_hooks.allreduce_hook(None, bucket))
        return futures[-1]

    def compute(gradient):
        deadline = time.monotonic() + 30
        while not futures[0].done():
            assert time.monotonic() < deadline

    # The first pass has one bucket, and learns the order for the rest.
    loss_of(model).backward()
    model.register_comm_hook(None, hook)
    model.module[0].weight.register_hook(compute)
    loss_of(model).backward()
    assert len(futures) > 1


def mistakes():
    def fails(match, call):
        with pytest.raises((dist.DistBackendError, ValueError), match=match):
            call(dist.new_group())

    fails("different lengths", lambda it: dist.all_reduce(torch.ones(3 + RANK), group=it))
    fails("different roots", lambda it: dist.broadcast(torch.ones(3), RANK, it))
    op, dtype = [(ReduceOp.SUM, torch.float32), (ReduceOp.MAX, torch.int32)][RANK]
    fails("different reductions", lambda it: dist.all_reduce(torch.ones(3), op, it))
    fails("different types", lambda it: dist.all_reduce(torch.ones(3, dtype=dtype), group=it))
    tensor = torch.eye(2).to_sparse() if RANK else torch.eye(2)
    fails("dense" if RANK else "refused", lambda it: dist.all_reduce(tensor, group=it))
    fails("integers", lambda it: dist.all_reduce(torch.ones(3), ReduceOp.BXOR, it))
    fails("3 rows", lambda it: dist.all_to_all_single(torch.ones(3), torch.ones(3), group=it))
    fails("tag", lambda it: dist.isend(torch.ones(3), NEXT, it, tag=-1))
    for length in (2, 4):
        dist.isend(torch.ones(length), NEXT)
        with pytest.raises(dist.DistBackendError, match=f"{4 * length} bytes"):
            dist.recv(torch.ones(3), PREVIOUS)
    work = dist.all_reduce(torch.ones(3 + RANK), group=dist.new_group(), async_op=True)
    with pytest.raises(RuntimeError, match="different lengths"):
        work.get_future().wait()
    assert work.is_completed()
    assert not work.is_success()


def timeouts():
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.2))
    if RANK == 0:
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(seconds=0.01))
        with pytest.raises(RuntimeError, match="timed out"):
            dist.barrier(group, async_op=True).get_future().wait()
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.recv(torch.ones(1), 1, group)
        dist.send(torch.ones(1), 1)
        work.wait()
    else:
        dist.recv(torch.ones(1), 0)
        dist.all_reduce(total := torch.ones(1))
        with pytest.raises(dist.DistBackendError, match="out of step"):
            dist.barrier(group, timeout=PATIENCE)
    assert total == 2


def restart():
    dist.destroy_process_group()
    dist.init_process_group("byway", timeout=PATIENCE)
    dist.all_reduce(total := torch.ones(1))
    assert total == SIZE


def death():
    model = model_on(None)
    for _ in range(2):
        loss_of(model).backward()
    loss = loss_of(model)
    dist.barrier()
    if RANK == 1:
        # With any other status, torchrun would end the survivor too.
        print("passed", flush=True)
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"byway: .*peer"):
        loss.backward()


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("byway", timeout=PATIENCE)
    for name in sys.argv[1:]:
        globals()[name]()
    dist.destroy_process_group()
    print("passed", flush=True)
