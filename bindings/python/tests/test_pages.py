"""Paged transfers."""

import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from rig import child, stop

import byway


def cache(pages, heads, seed):
    """Layers, key or value, pages, tokens, heads, and the head's dimension."""
    return np.random.default_rng(seed).integers(1, 30000, (3, 2, pages, 4, heads, 16), np.int16)


@pytest.mark.parametrize("verb", ["read", "write"])
def test_some_heads_of_scattered_pages_move_and_nothing_else_does(pair, verb):
    ours, theirs, here, there = cache(9, 2, 1), cache(20, 6, 2), [8, 0, 1, 2], [3, 17, 18, 0]
    expected = [ours.copy(), theirs.copy()]
    if verb == "read":
        expected[0][:, :, here] = theirs[:, :, there, :, 2:4]
    else:
        expected[1][:, :, there, :, 2:4] = ours[:, :, here]
    local, remote = pair.here.window(ours).pages(2), pair.expose(theirs)[..., 2:4, :].pages(-4)
    assert (len(local), len(remote), remote.page_size) == (9, 20, ours[:, :, 0].nbytes)
    request = getattr(local, f"start_{verb}")(here, remote, there, notify="déjà", tag=5)
    text, status = pair.there.recv_bytes()
    assert (text.decode(), status.tag, status.source) == ("déjà", 5, pair.to_here)
    assert np.array_equal(theirs, expected[1])
    request.wait()
    assert np.array_equal(ours, expected[0])


def test_a_page_can_have_a_part_in_each_layers_window(pair):
    ours, theirs = cache(5, 2, 1), cache(7, 2, 2)
    local = byway.Pages(pair.here.window(layer).pages(1) for layer in ours)
    remote = byway.RemotePages(pair.expose(layer).pages(1) for layer in theirs)
    local.write([4, 1], remote, [0, 6])
    assert np.array_equal(theirs[:, :, [0, 6]], ours[:, :, [4, 1]])
    with pytest.raises(ValueError, match="1 windows here and in 3 there"):
        pair.here.window(ours).pages(2).write([0], remote, [0])


def test_indices_are_any_integers_in_any_container(alone):
    endpoint, _ = alone
    window = endpoint.window(np.arange(100, dtype=np.uint64))
    remote, ours = endpoint.attach(window.key()).pages(size=8), np.zeros(3, np.uint64)
    local, wanted = endpoint.window(ours).pages(), [90, 50, 10]
    arrays = [np.array(wanted, f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
    others = [tuple(wanted), range(90, 0, -40), iter(wanted), list(arrays[0])]
    for indices in [*arrays, *others, np.arange(100)[90::-40]]:
        ours[:] = 0
        local.read(range(3), remote, indices)
        assert ours.tolist() == wanted
    local.read([], remote, np.array([]), tag=3)
    assert endpoint.recv_bytes(tag=3)[0] == b""


def test_a_bad_transfer_moves_nothing_and_notifies_nobody(pair):
    ours, theirs = cache(4, 2, 1), cache(4, 2, 2)
    window, exposed = pair.here.window(ours), pair.expose(theirs)
    local, remote = window.pages(2), exposed.pages(2)
    for error, cause, arguments in [
        # That page would still lie within the window, in the next layer.
        (byway.RangeError, "no page 4 among 4", ([0, 1], exposed[:2].pages(2), [0, 4])),
        (byway.RangeError, "no page -1", (np.array([0, -1], np.int8), remote, [0, 1])),
        (byway.RangeError, f"no page {2**64}", ([0, 2**64], remote, [0, 1])),
        (byway.DTypeError, "float64", (np.zeros(1), remote, [0])),
        (byway.DTypeError, "1.0", ([1.0], remote, [0])),
        (byway.DTypeError, "bool", (np.array([True]), remote, [0])),
        (byway.DTypeError, "True", ([True], remote, [0])),
        (byway.DTypeError, "int16 .* bfloat16", ([0], exposed.view("bfloat16").pages(2), [0])),
        (byway.UsageError, "one dimension", (np.zeros((1, 1), int), remote, [0])),
        (byway.UsageError, "differ in length", ([0, 1], remote, [0])),
        (byway.UsageError, "bytes", ([0], exposed.pages(0), [0])),
        (byway.UsageError, "twice", ([1, 1], remote, [2, 2])),
        (byway.AccessError, "right", ([0], pair.expose(theirs, "a").pages(2), [0])),
        (TypeError, "RemotePages", ([0], local, [0])),
    ]:
        for move in (local.read, local.write):
            with pytest.raises(error, match=cause):
                move(*arguments, notify=b"moved")
    frozen = ours.view()
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        pair.here.window(frozen).pages(2).read([0], remote, [0])
    with pytest.raises(IndexError, match="no axis 6"):
        window.pages(6)
    pair.here.send(pair.to_there, b"nothing")
    assert pair.there.recv_bytes()[0] == b"nothing"
    assert np.array_equal(ours, cache(4, 2, 1))
    assert np.array_equal(theirs, cache(4, 2, 2))


OWNER = """
    window = endpoint.window(bytearray(b"\\1") * (32 << 20))
    endpoint.send(parent, window.key())
    sys.stdin.read()
"""
EVERY = np.arange(8192)[::-1]


def pages_of(endpoint, peer):
    ours = np.zeros(32 << 20, np.uint8)
    remote = endpoint.attach(endpoint.recv_bytes(peer)[0])
    return ours, endpoint.window(ours).pages(size=4096), remote.pages(size=4096)


def test_an_abort_ends_one_transfer_and_keeps_its_peer(btl):
    with byway.Endpoint(btl=btl) as endpoint, child(endpoint, btl, OWNER) as (_, peer):
        ours, local, remote = pages_of(endpoint, peer)

        def abort_one_in_time():
            while True:
                request = local.start_read(EVERY, remote, EVERY)
                request.cancel()
                request.wait()

        with pytest.raises(byway.CancelledError, match="aborted"):
            abort_one_in_time()
        ours[:] = 0
        local.read([7], remote, [9])
        assert ours.sum() == ours[7 * 4096 :][:4096].sum() == 4096


def test_a_transfer_that_times_out_on_a_stopped_owner_has_no_later_effect():
    btl = "tcp:lo"
    with byway.Endpoint(btl=btl) as endpoint, child(endpoint, btl, OWNER) as (owner, peer):
        ours, local, remote = pages_of(endpoint, peer)
        stop(owner)
        with pytest.raises(byway.TimeoutError):
            local.write(EVERY, remote, EVERY, timeout=0.05)
        owner.send_signal(signal.SIGCONT)
        local.read(EVERY, remote, EVERY, timeout=60)
        assert ours.all()


@pytest.mark.parametrize("verb", ["start_read", "start_write"])
def test_killing_the_owner_fails_its_transfers(btl, verb):
    with byway.Endpoint(btl=btl) as endpoint, child(endpoint, btl, OWNER) as (owner, peer):
        _, local, remote = pages_of(endpoint, peer)

        def kill_it_part_way():
            while True:
                requests = [getattr(local, verb)(EVERY, remote, EVERY) for _ in range(20)]
                requests[0].wait()
                owner.kill()
                requests[-1].wait()

        with pytest.raises(byway.PeerLostError) as caught:
            kill_it_part_way()
        assert caught.value.peer == peer


def test_nothing_starts_on_a_window_once_another_thread_has_closed_it(alone):
    endpoint, _ = alone
    # So many pages take a while to pair, which is when the window is closed.
    every = np.random.default_rng(1).permutation(1 << 17)
    with endpoint.window(b"\1" * len(every)) as theirs, ThreadPoolExecutor(1) as pool:
        remote = endpoint.attach(theirs.key()).pages()
        for delay in (0.002, 0.005, 0.01, 0.02):
            window = endpoint.window(ours := np.zeros(len(every), np.uint8))
            reading = pool.submit(window.pages().read, every, remote, every)
            time.sleep(delay)
            window.close()
            ours[:] = 0
            assert isinstance(reading.exception(), byway.ClosedError | None)
            assert not ours.any()


VICTIMS = """
    import signal
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while endpoint.recv_bytes(parent)[0]:
        if os.fork() == 0:
            signal.alarm(60)
            endpoint = byway.Endpoint(btl=sys.argv[1])
            parent, window = endpoint.add_peer(sys.argv[2]), endpoint.window(bytearray(1 << 20))
            endpoint.send(parent, window.key(), user_data=os.getpid())
            remote = endpoint.attach(endpoint.recv_bytes(parent)[0]).pages(size=4096)
            while True:
                window.pages(size=4096).write(range(256), remote, range(256), tag=1)
"""


@pytest.mark.parametrize("victim", ["owner", "origin"])
def test_a_hundred_peers_killed_in_mid_transfer_leave_nothing_behind(btl, victim):
    def kill_one():
        memory, every = bytearray(1 << 20), range(256)
        endpoint.send(forker, b"fork", confirmed=True)
        key, status = endpoint.recv_bytes(tag=0, timeout=30)
        with endpoint.window(memory) as window:
            if victim == "owner":
                local, remote = window.pages(size=4096), endpoint.attach(key).pages(size=4096)
                requests = [local.start_read(every, remote, every) for _ in range(8)]
            else:
                endpoint.send(status.source, window.key())
                endpoint.recv_bytes(status.source, tag=1, timeout=30)
            os.kill(status.user_data, signal.SIGKILL)
            with pytest.raises(byway.PeerLostError):
                endpoint.recv_bytes(status.source, tag=2, timeout=30)
            if victim == "owner":
                assert all(request.done() for request in requests)
        memory.clear()

    def usage_after(deaths):
        for _ in range(deaths):
            kill_one()
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return np.array([len(os.listdir("/proc/self/fd")), resident])

    with byway.Endpoint(btl=btl) as endpoint, child(endpoint, btl, VICTIMS) as (_, forker):
        before = usage_after(20)
        descriptors, memory = usage_after(80) - before
    # The last peer's may not have been closed yet. A window for each death would be 80 MiB.
    assert descriptors < 8
    assert memory < 16 << 20


def test_killing_the_origin_frees_the_owners_array(btl):
    origin = """
        remote = endpoint.attach(endpoint.recv_bytes(parent)[0]).pages(size=4096)
        local, every = endpoint.allocate(8 << 20).pages(size=4096), range(2048)
        local.write(every, remote, every, tag=1)
        while True:
            local.write(every, remote, every)
    """
    memory = bytearray(8 << 20)
    with byway.Endpoint(btl=btl) as endpoint, endpoint.window(memory) as window:
        with child(endpoint, btl, origin) as (_, peer):
            endpoint.send(peer, window.key())
            endpoint.recv_bytes(peer, tag=1)
        assert [endpoint.event().kind for _ in range(2)] == ["joined", "left"]
    memory.clear()
