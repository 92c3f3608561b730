"""An 8-byte ping-pong between two ranks on shared memory. `compare/ping_pong` runs it.

Each library sends and receives an array, on a core of its own. A launch gives half the round trip
of its median batch, and the ratio is between the best launches.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

BATCH = 2000
MPIRUN = ["mpirun", "--allow-run-as-root", "-n", "2", "--bind-to", "none"]
LAUNCHERS = {
    "byway": ["byway", "run", "-n", "2", "--"],
    "mpi4py-ob1": [*MPIRUN, "--mca", "pml", "ob1", "--mca", "btl", "self,sm"],
    "mpi4py-ucx": [
        *MPIRUN,
        *("--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"),
        *("-x", "UCX_TLS=self,sm"),
    ],
}
ARRAYS: dict[str, Callable[[], Any]] = {
    "ndarray": lambda: np.zeros(8, np.uint8),
    "bytearray": lambda: bytearray(8),
}


def batch_on_byway() -> tuple[int, Callable[[Any], None]]:
    import byway

    job = byway.join(btl="sm")
    send, recv, peer = job.send, job.recv, 1 - job.rank

    def batch(array: Any) -> None:
        for _ in range(BATCH):
            if peer:
                send(peer, array, 7)
                recv(array, peer, 7)
            else:
                recv(array, peer, 7)
                send(peer, array, 7)

    return job.rank, batch


def batch_on_mpi() -> tuple[int, Callable[[Any], None]]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    send, recv, peer = world.Send, world.Recv, 1 - world.rank

    def batch(array: Any) -> None:
        for _ in range(BATCH):
            if peer:
                send(array, peer, 7)
                recv(array, peer, 7)
            else:
                recv(array, peer, 7)
                send(array, peer, 7)

    return world.rank, batch


def as_rank(library: str, batches: int) -> None:
    rank, batch = batch_on_byway() if library == "byway" else batch_on_mpi()
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    for make in ARRAYS.values():
        array, times = make(), []
        for _ in range(batches):
            start = time.perf_counter_ns()
            batch(array)
            times.append((time.perf_counter_ns() - start) / BATCH / 2)
        if rank == 0:
            print(statistics.median(times), flush=True)


def compare(rounds: int, batches: int) -> bool:
    """Prints the table, and says whether Byway is at least as quick in every row."""
    launches: dict[str, list[list[float]]] = {library: [] for library in LAUNCHERS}
    for _ in range(rounds):
        for library, launcher in LAUNCHERS.items():
            rank = [sys.executable, __file__, "--rank-of", library, "--batches", str(batches)]
            output = subprocess.check_output([*launcher, *rank], timeout=600)
            launches[library].append([float(word) for word in output.split()])
    print(f"{'ns, one way':12}{''.join(f'{library:>12}' for library in LAUNCHERS)}{'ratio':>8}")
    ratios = []
    for row, name in enumerate(ARRAYS):
        best = [min(launch[row] for launch in launches[library]) for library in LAUNCHERS]
        ratios.append(min(best[1:]) / best[0])
        print(f"{name:12}{''.join(f'{time:12.0f}' for time in best)}{ratios[-1]:8.2f}")
    return min(ratios) >= 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="the launches of each library")
    parser.add_argument("--batches", type=int, default=100, help=f"each is {BATCH} round trips")
    parser.add_argument("--rank-of", choices=LAUNCHERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        as_rank(options.rank_of, options.batches)
    else:
        sys.exit(not compare(options.rounds, options.batches))


if __name__ == "__main__":
    main()
