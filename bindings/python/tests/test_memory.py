"""No program can free memory that is in use."""

import array
import mmap
import os
import weakref

import numpy as np
import pytest
from rig import LONG, child, command, eventually, output_of

import byway


def grow(array):
    array.resize(LONG, refcheck=False)


# What owns the memory, what Byway is given of it, and how a program would free it.
OWNERS = {
    "bytearray": (lambda: bytearray(64), lambda it: it, bytearray.clear),
    "array": (lambda: array.array("b", bytes(64)), lambda it: it, lambda it: it.append(0)),
    "mmap": (lambda: mmap.mmap(-1, 64), lambda it: it, mmap.mmap.close),
    "ndarray": (lambda: np.zeros(8), lambda it: it, grow),
    "view of an ndarray": (lambda: np.zeros(8), lambda it: it[::2], grow),
    "memoryview of a view": (lambda: np.zeros(8), lambda it: memoryview(it[1:]), grow),
    "as_strided": (lambda: np.zeros(8), np.lib.stride_tricks.as_strided, grow),
    "ndarray over an mmap": (
        lambda: mmap.mmap(-1, 64),
        lambda it: np.ndarray(8, buffer=it),
        mmap.mmap.close,
    ),
    "frombuffer": (lambda: bytearray(64), np.frombuffer, bytearray.clear),
}


@pytest.mark.parametrize("name", OWNERS)
def test_memory_cannot_be_freed_until_byway_is_done_with_it(alone, name):
    (endpoint, peer), (make, lend, free) = alone, OWNERS[name]
    for use, end in [
        (endpoint.start_recv, lambda request: (endpoint.send(peer, b""), request.wait())),
        (endpoint.window, byway.Window.close),
    ]:
        owner = make()
        user = use(lend(owner))
        with pytest.raises((BufferError, ValueError)):
            free(owner)
        end(user)
        free(owner)


def test_an_array_over_a_window_outlives_the_window(alone):
    with alone[0].allocate(LONG) as window:
        # This keeps the window, but not its export.
        over = np.ndarray(LONG, np.uint8, window)
        over[:] = 1
    del window
    assert over.sum() == LONG


def test_a_send_whose_array_and_request_are_deleted_still_arrives(pair):
    data = np.arange(LONG)
    ghost = weakref.ref(data)
    pair.here.start_send(pair.to_there, data)
    del data
    assert ghost() is not None
    assert pair.there.recv_bytes()[0] == np.arange(LONG).tobytes()
    eventually(lambda: pair.here.flush() or ghost() is None)


def test_a_transfer_outlives_everything_that_started_it(pair):
    ours, theirs = np.arange(4 * LONG), np.zeros(4 * LONG, int)
    ghost, every = weakref.ref(ours), range(8192)
    remote = pair.expose(theirs).pages(size=4096)
    pair.here.window(ours).pages(size=4096).start_write(every, remote, every, tag=1)
    del ours, remote
    pair.there.recv_bytes(tag=1)
    assert np.array_equal(theirs, np.arange(4 * LONG))
    eventually(lambda: pair.here.flush() or ghost() is None)


def test_a_finaliser_of_an_array_may_use_the_endpoint(pair):
    data = np.zeros(8)
    weakref.finalize(data, pair.there.send, pair.to_here, b"freed")
    notice = pair.here.start_recv(bytearray(5))
    remote = pair.expose(data)
    del data, pair.windows[:]
    eventually(lambda: pair.there.flush() or notice.done())
    with pytest.raises(byway.AccessError):
        remote.put(np.ones(8))


def test_a_forked_child_cannot_use_or_harm_what_it_inherits(btl):
    program = """
        import gc
        here, there = byway.Endpoint(btl=sys.argv[1]), byway.Endpoint(btl=sys.argv[1])
        peer, theirs, every = here.add_peer(there.address), bytearray(8 << 20), range(2048)
        with there.window(theirs) as window:
            remote = here.attach(window.key())
            local = here.window(b"\\1" * len(theirs)).pages(size=4096)
            receive = there.start_recv(bytearray(4))
            transfer = local.start_write(every, remote.pages(size=4096), every)
            if (pid := os.fork()) == 0:
                send = lambda: here.send(peer, b"")
                for call in (transfer.wait, receive.cancel, window.key, remote.flush, send):
                    try:
                        call()
                        os._exit(1)
                    except byway.ForkedError:
                        pass
                del here, there, remote, local, receive, transfer
                gc.collect()
                with byway.Endpoint(btl="sm") as own:
                    own.send(own.add_peer(own.address), b"mine")
                    sys.exit(own.recv_bytes()[0] != b"mine")
            assert os.waitpid(pid, 0)[1] == 0
            transfer.wait()
            here.send(peer, b"fine")
            print(receive.wait().nbytes, theirs.count(1) == len(theirs))
    """
    assert output_of(command(program, btl)) == "4 True\n"


def test_a_process_exits_cleanly_with_transfers_and_daemon_threads_under_way(btl):
    program = """
        import threading
        remote = endpoint.attach(endpoint.recv_bytes(parent)[0]).pages(size=4096)
        window, every = endpoint.window(bytearray(8 << 20)), range(2048)
        local = window.pages(size=4096)
        def read():
            while True:
                local.read(every, remote, every)
        for work in (read, lambda: endpoint.recv(bytearray(8), tag=5)):
            threading.Thread(target=work, daemon=True).start()
        endpoint.send(parent, window.key())
        endpoint.recv_bytes(parent, tag=1)
        pending = [local.start_read(every, remote, every) for _ in range(5)]
        endpoint.send(parent, b"last words")
    """
    with byway.Endpoint(btl=btl) as endpoint, child(endpoint, btl, program) as (process, peer):
        window, every = endpoint.allocate(8 << 20), range(2048)
        endpoint.send(peer, window.key())
        remote = endpoint.attach(endpoint.recv_bytes(peer)[0]).pages(size=4096)
        local = window.pages(size=4096)

        def write_until_it_has_gone():
            local.write(every, remote, every, tag=1)
            while True:
                local.write(every, remote, every)

        with pytest.raises((ConnectionError, byway.AccessError)):
            write_until_it_has_gone()
        assert process.wait(60) == os.EX_OK
        assert endpoint.recv_bytes(timeout=30)[0] == b"last words"
