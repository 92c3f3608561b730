"""`torch.distributed.all_reduce` of float32 between two ranks on one host. `compare/torch` runs it.

The back ends take turns in the same processes, a batch at a time. A batch's time is that of the
slower rank, and a row gives the median batch. The blocking rows have a target. The others wait for
the call's future, as DistributedDataParallel does.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist

TARGET = 3.0
# The bytes in a tensor, and the calls in a batch.
SIZES = {"4 KiB": (4 << 10, 200), "16 MiB": (16 << 20, 8)}


def blocking(tensor: Any, group: Any) -> None:
    dist.all_reduce(tensor, group=group)


def future(tensor: Any, group: Any) -> None:
    dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()


def time_batch(form: Any, tensor: Any, calls: int, group: Any) -> float:
    """The microseconds that a call takes."""
    # Each call doubles the elements, and a float32 holds these from first to last.
    tensor.fill_(2.0**-100)
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        form(tensor, group)
    took = torch.tensor((time.perf_counter() - start) / calls * 1e6)
    dist.all_reduce(took, dist.ReduceOp.MAX, group)
    if not tensor.eq(2.0 ** (calls - 100)).all():
        raise RuntimeError(f"{dist.get_backend(group)} gave a wrong sum")
    return float(took)


def as_rank(rank: int, store: str, batches: int, verdict: Any) -> None:
    """Rank 0 prints the table, and sets the event `verdict` if the targets are met."""
    dist.init_process_group("byway", store, rank=rank, world_size=2)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    lines, is_met = [f"{'µs a call':18}{'byway':>10}{'gloo':>10}{'ratio':>8}{'target':>8}"], True
    for form in (blocking, future):
        for name, (size, calls) in SIZES.items():
            tensor = torch.empty(size // 4)
            rounds = [
                [time_batch(form, tensor, calls, group) for group in groups]
                for _ in range(1 + batches)
            ]
            ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
            row = f"{f'{name}, {form.__name__}':18}{ours:10.1f}{theirs:10.1f}{theirs / ours:8.2f}"
            if form is blocking:
                row += f"{TARGET:8.2f}{'' if theirs >= TARGET * ours else '  missed'}"
                is_met &= theirs >= TARGET * ours
            lines.append(row)
    dist.destroy_process_group()
    if rank == 0:
        print("\n".join(lines), flush=True)
        if is_met:
            verdict.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=25, help="for each back end and row")
    batches = parser.parse_args().batches
    if batches < 1:
        parser.error("--batches must be at least 1")
    verdict = torch.multiprocessing.get_context("spawn").Event()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_rank, (f"file://{folder}/store", batches, verdict), nprocs=2)
    sys.exit(not verdict.is_set())


if __name__ == "__main__":
    # One thread for each rank, as under torchrun.
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    main()
