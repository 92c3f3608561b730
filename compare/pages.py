"""Moves scattered pages between two processes, as KV-cache transfer does. `compare/pages` runs it.

Each process has a cache of 256 MiB in an ordinary NumPy array. The origin moves a random quarter
of the pages to or from other random pages of an owner that makes no call. Every transfer has new
indices, its time includes describing it, and the last one is verified. Rows are the median
transfer, and a ratio is between the best launches.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

CACHE = 256 << 20
PAGES = (4 << 10, 32 << 10, 256 << 10)
LINKS = ("host", "tcp")
VERBS = ("read", "write")

Cache = NDArray[np.uint64]
Indices = NDArray[np.int32]


class End(Protocol):
    """One process's use of a library."""

    def card(self) -> Any:
        """What the owner tells the origin."""

    def meet(self, card: Any) -> None: ...
    def set_page(self, page: int) -> None: ...
    def move(self, verb: str, ours: Indices, theirs: Indices) -> None: ...


class Byway:
    def __init__(self, name: str, link: str, cache: Cache) -> None:
        import byway

        self.endpoint = byway.Endpoint(btl="tcp:lo" if link == "tcp" else "sm")
        self.window = self.endpoint.window(cache)
        self.key = self.window.key()

    def card(self) -> Any:
        return self.endpoint.address, self.key

    def meet(self, card: Any) -> None:
        self.endpoint.add_peer(card[0])
        self.remote = self.endpoint.attach(card[1])

    def set_page(self, page: int) -> None:
        self.ours, self.theirs = self.window.pages(size=page), self.remote.pages(size=page)

    def move(self, verb: str, ours: Indices, theirs: Indices) -> None:
        getattr(self.ours, verb)(ours, self.theirs, theirs)


class Nixl:
    def __init__(self, name: str, link: str, cache: Cache, backend: str = "UCX") -> None:
        if backend == "BYWAY":
            os.environ["NIXL_PLUGIN_DIR"] = os.environ["PLUGIN_DIR"]
            os.environ["BYWAY_BTL"] = "tcp:lo" if link == "tcp" else "sm"
        elif link == "tcp":
            os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo")
        os.environ["NIXL_LOG_LEVEL"] = "ERROR"
        from nixl_cu12 import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(backends=[backend]))
        self.base = cache.ctypes.data
        self.agent.register_memory([(self.base, cache.nbytes, 0, "")], "DRAM")

    def card(self) -> Any:
        return self.agent.get_agent_metadata(), self.base

    def meet(self, card: Any) -> None:
        self.peer, self.peer_base = self.agent.add_remote_agent(card[0]), card[1]

    def set_page(self, page: int) -> None:
        def pages(agent: str, base: int) -> Any:
            strided = np.array([[base, page, 0, page, CACHE // page]], dtype=np.uint64)
            return self.agent.prep_xfer_dlist(agent, strided, "DRAM")

        self.ours, self.theirs = pages("", self.base), pages(self.peer, self.peer_base)

    def move(self, verb: str, ours: Indices, theirs: Indices) -> None:
        handle = self.agent.make_prepped_xfer(verb.upper(), self.ours, ours, self.theirs, theirs)
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        handle.release()
        if state != "DONE":
            raise RuntimeError(f"the transfer ended as {state}")


class Mooncake:
    """With no RDMA device it has only TCP, so both links give the same."""

    def __init__(self, name: str, link: str, cache: Cache) -> None:
        os.environ.update(MC_TCP_ENABLE_CONNECTION_POOL="1", MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR")
        # The default refuses these batches.
        os.environ["MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER"] = "32768"
        from mooncake.engine import TransferEngine

        self.engine, self.base = TransferEngine(), cache.ctypes.data
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise RuntimeError("the engine did not start")
        self.engine.register_memory(self.base, cache.nbytes)

    def card(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.base

    def meet(self, card: Any) -> None:
        self.peer, self.peer_base = card

    def set_page(self, page: int) -> None:
        self.page = page

    def move(self, verb: str, ours: Indices, theirs: Indices) -> None:
        def addresses(base: int, indices: Indices) -> Any:
            return (base + indices.astype(np.int64) * self.page).tolist()

        call = getattr(self.engine, f"batch_transfer_sync_{verb}")
        here, there = addresses(self.base, ours), addresses(self.peer_base, theirs)
        if call(self.peer, here, there, [self.page] * len(ours)):
            raise RuntimeError("the transfer failed")


LIBRARIES: dict[str, Callable[[str, str, Cache], End]] = {
    "byway": Byway,
    "nixl": Nixl,
    "nixl-byway": partial(Nixl, backend="BYWAY"),
    "mooncake": Mooncake,
}


class Contest(NamedTuple):
    """Whom a library must beat, and by how much on each link at each size of page."""

    peers: tuple[str, ...]
    targets: dict[str, tuple[float, ...]]


CONTESTS = {
    "byway": Contest(("nixl", "mooncake"), {"host": (8, 3, 2), "tcp": (5, 2.5, 1.5)}),
    "nixl-byway": Contest(("nixl",), dict.fromkeys(LINKS, (1.5, 1.5, 1.5))),
}


def refill(cache: Cache, salt: int) -> None:
    cache[:] = np.arange(salt << 40, (salt << 40) + len(cache), dtype=np.uint64)


def digest(cache: Cache, page: int, indices: Indices) -> bytes:
    return bytes(cache.reshape(-1, page // 8)[indices].sum(axis=1))


def own(library: str, link: str, pipe: Connection) -> None:
    cache = np.zeros(CACHE // 8, dtype=np.uint64)
    end = LIBRARIES[library]("owner", link, cache)
    pipe.send(end.card())
    while request := pipe.recv():
        if request == "refill":
            refill(cache, 1)
        pipe.send(None if request == "refill" else digest(cache, *request))


def measure(library: str, link: str, seconds: float) -> None:
    """Prints one library's rows on one link, as CSV, and ends the process."""
    context = multiprocessing.get_context("spawn")
    pipe, other = context.Pipe()
    owner = context.Process(target=own, args=(library, link, other), daemon=True)
    owner.start()
    other.close()
    cache, random = np.zeros(CACHE // 8, dtype=np.uint64), np.random.default_rng(1)
    end = LIBRARIES[library]("origin", link, cache)
    end.meet(pipe.recv())
    for verb, page in product(VERBS, PAGES):
        refill(cache, 2)
        pipe.send("refill")
        pipe.recv()
        end.set_page(page)
        count = CACHE // page
        times: list[float] = []
        while len(times) < 4 or sum(times) < seconds:
            ours, theirs = (random.permutation(count)[: count // 4].astype(np.int32) for _ in "ab")
            start = time.perf_counter()
            end.move(verb, ours, theirs)
            times.append(time.perf_counter() - start)
        pipe.send((page, theirs))
        if pipe.recv() != digest(cache, page, ours):
            sys.exit(f"{verb}-pages,{page}: wrong bytes")
        rate = CACHE / 4 / statistics.median(times[1:]) / 1e9
        print(f"{verb}-pages,{page},{rate:.4g},GB/s", flush=True)
    owner.kill()
    # NIXL crashes if the interpreter drops its objects in the wrong order.
    os._exit(0)


def launch(library: str, link: str, seconds: float) -> dict[tuple[str, int], float]:
    command = [sys.executable, __file__, "--only", library, link, "--seconds", str(seconds)]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120 + 20 * seconds)
    if output.returncode:
        sys.exit(f"{library} failed on {link}:\n{output.stdout}{output.stderr}")
    rows = (line.split(",") for line in output.stdout.splitlines() if line.endswith(",GB/s"))
    return {(name.removesuffix("-pages"), int(page)): float(rate) for name, page, rate, _ in rows}


def compare(names: list[str], rounds: int, seconds: float) -> bool:
    """Prints a table for each contest, and says whether every row has met its target."""
    libraries = dict.fromkeys(it for name in names for it in (name, *CONTESTS[name].peers))
    best: defaultdict[tuple[str, str, str, int], float] = defaultdict(float)
    for _, link, library in product(range(rounds), LINKS, libraries):
        print(f"Running {library} on {link}", file=sys.stderr)
        for row, rate in launch(library, link, seconds).items():
            best[library, link, *row] = max(best[library, link, *row], rate)
    misses = 0
    for name in names:
        peers, targets = CONTESTS[name]
        columns = "".join(f"{library:>12}" for library in (name, *peers))
        print(f"\n{'GB/s':21}{columns}{'ratio':>8}{'target':>8}")
        for link, verb in product(LINKS, VERBS):
            for page, target in zip(PAGES, targets[link], strict=True):
                rates = [best[library, link, verb, page] for library in (name, *peers)]
                ratio = rates[0] / max(rates[1:])
                misses += ratio < target
                figures = "".join(f"{rate:12.2f}" for rate in rates)
                verdict = f"{ratio:8.2f}{target:8g}{'  MISSED' * (ratio < target)}"
                print(f"{link:6}{verb:6}{page >> 10:5} KiB{figures}{verdict}")
    return not misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contest", action="append", choices=CONTESTS, help="the default is all")
    parser.add_argument("--only", nargs=2, metavar=("LIBRARY", "LINK"), help="print its rows")
    parser.add_argument("--rounds", type=int, default=2, help="the launches of each library")
    parser.add_argument("--seconds", type=float, default=1, help="the time for each row")
    options = parser.parse_args()
    if options.only:
        library, link = options.only
        if library not in LIBRARIES or link not in LINKS:
            parser.error(f"--only takes one of {', '.join(LIBRARIES)}, and then host or tcp")
        measure(library, link, options.seconds)
    sys.exit(not compare(options.contest or list(CONTESTS), options.rounds, options.seconds))


if __name__ == "__main__":
    main()
