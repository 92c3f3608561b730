"""The process's one endpoint, and how the members of a process group find each other."""

import contextlib
import os
import threading
import zlib
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._errors import Error
from .._native import Endpoint, Group


class Shared:
    """An endpoint that is open while any process group uses it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.endpoint: Endpoint | None = None
        self.users = 0

    def take(self, is_for_one_host: bool) -> Endpoint:
        with self.lock:
            if self.endpoint is None:
                is_chosen = is_for_one_host or os.environ.get("BYWAY_LISTEN", "").strip()
                self.endpoint = Endpoint(listen=None if is_chosen else "any")
            self.users += 1
            return self.endpoint

    def give_back(self, endpoint: Endpoint) -> None:
        with self.lock:
            if endpoint is not self.endpoint:
                return
            self.users -= 1
            if self.users:
                return
            self.endpoint = None
        # A peer that has died is reported by the calls that need it.
        with contextlib.suppress(Error):
            endpoint.close()


shared = Shared()
# A forked child cannot use its parent's endpoint, and may find the lock held.
os.register_at_fork(after_in_child=lambda: Shared.__init__(shared))


def host() -> bytes:
    """What is the same for exactly the processes that can meet on a Unix socket."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return boot + os.readlink(b"/proc/self/ns/net")


def meet(options: Any) -> tuple[Endpoint, Group, int]:
    """Gives the endpoint, a new process group's members, and 32 bits that tell it from others."""
    store, rank, size = options.store, options.group_rank, options.group_size
    # A store outlives `destroy_process_group`, after which the groups' names are used again.
    use = store.add(f"byway/uses/{rank}", 1)

    def exchange(name: str, value: bytes) -> list[bytes]:
        keys = [f"byway/{use}/{name}/{member}" for member in range(size)]
        store.set(keys[rank], value)
        store.wait(keys, options.timeout)
        return list(store.multi_get(keys))

    hosts = set(exchange("host", host()))
    is_whole_job = not dist.is_initialized() or size == dist.get_world_size()
    is_launched_here = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    endpoint = shared.take(len(hosts) == 1 and (is_whole_job or is_launched_here))
    try:
        members = map(endpoint.add_peer, exchange("address", bytes(endpoint.address)))
        number = zlib.crc32(f"{options.group_id}/{use}".encode())
        group = endpoint.group(members, rank, number)
        group.barrier(timeout=options.timeout.total_seconds())
    except BaseException:
        shared.give_back(endpoint)
        raise
    return endpoint, group, number
