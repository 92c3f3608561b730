"""What the tests share."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import dataclass, field

import pytest

import byway

# Longer than any transport sends unasked.
LONG = 1 << 20


@dataclass
class Pair:
    here: byway.Endpoint
    there: byway.Endpoint
    to_there: byway.Peer
    to_here: byway.Peer
    windows: list = field(default_factory=list)

    def expose(self, array, rights=None):
        """Makes a window there, and attaches it here."""
        self.windows.append(self.there.window(array))
        return self.here.attach(self.windows[-1].key(rights))


@contextlib.contextmanager
def members(size, btl):
    """Gives that many endpoints, each with its end of one group."""
    with contextlib.ExitStack() as stack:
        ends = [stack.enter_context(byway.Endpoint(btl=btl, close_timeout=5)) for _ in range(size)]
        yield [
            (end, end.group([end.add_peer(other.address) for other in ends], rank))
            for rank, end in enumerate(ends)
        ]


def together(team, member):
    """Calls `member` with each group at once. If one fails, the rest are not left waiting."""
    with concurrent.futures.ThreadPoolExecutor(len(team)) as pool:
        futures = [pool.submit(member, group) for _, group in team]
        done, waiting = concurrent.futures.wait(futures, 60, concurrent.futures.FIRST_EXCEPTION)
        for endpoint, _ in team if waiting else ():
            endpoint.start_close()
        for future in done:
            future.result()
        return [future.result() for future in futures]


def command(program, *arguments):
    return [sys.executable, "-c", "import byway, os, sys\n" + textwrap.dedent(program), *arguments]


def output_of(words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def child(endpoint, btl, program):
    """Runs a program that has an `endpoint` and its `parent`. This gives its process and peer."""
    start = """
        endpoint = byway.Endpoint(btl=sys.argv[1])
        parent = endpoint.add_peer(sys.argv[2])
        endpoint.send(parent, b"", tag=999)
    """
    words = command(textwrap.dedent(start) + textwrap.dedent(program), btl, str(endpoint.address))
    with subprocess.Popen(words, stdin=subprocess.PIPE) as process:
        try:
            yield process, endpoint.recv_bytes(tag=999, timeout=60)[1].source
        finally:
            process.kill()


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


@contextlib.contextmanager
def ctrl_c(after=0.03, first=lambda: None):
    """Expects the block to be interrupted as by Ctrl-C, once the handler has done `first`.

    If `after` is `None`, the block raises SIGUSR1 itself.
    """

    def handle(number, frame):
        first()
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, handle)
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGUSR1))
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            if after is not None:
                timer.start()
            yield
    finally:
        if after is not None:
            timer.join()
        signal.signal(signal.SIGUSR1, before)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
