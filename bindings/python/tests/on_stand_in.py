"""GPU memory. `test_gpu.py` runs this in a process that finds the stand-in driver."""

import asyncio
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import small_cuda as cuda
from rig import LONG, child, eventually, members, together
from small_cuda import Stream, Tensor

import byway

PLACES = {"gpu": Tensor, "host": np.array}
ENDS = [("gpu", "gpu"), ("gpu", "host"), ("host", "gpu")]


def values(array):
    return array.numpy() if isinstance(array, Tensor) else array


def zeros(size, **options):
    return Tensor(np.zeros(size, np.uint8), **options)


def stays_pending(*requests):
    time.sleep(0.03)
    return not any(request.done() for request in requests)


@pytest.fixture(autouse=True)
def _the_driver_has_no_complaint():
    yield
    assert cuda.count("violations") == 0


@pytest.mark.parametrize(("source", "target"), ENDS)
def test_messages_move_in_each_form(pair, source, target):
    async def exchange(data, buffer):
        send = pair.here.send_async(pair.to_there, data)
        return (await asyncio.gather(pair.there.recv_async(buffer), send))[0]

    def receive_first(data, buffer):
        request = pair.there.start_recv(buffer)
        pair.here.send(pair.to_there, data)
        return request.wait()

    def send_first(data, buffer):
        pair.here.start_send(pair.to_there, data)
        return pair.there.recv(buffer)

    for move in (receive_first, send_first, lambda *arrays: asyncio.run(exchange(*arrays))):
        for size in (0, 1, 1000, LONG // 8):
            data = np.random.rand(size)
            buffer = PLACES[target](np.zeros(size))
            assert move(PLACES[source](data), buffer).nbytes == data.nbytes
            assert np.array_equal(values(buffer), data)


VIEWS = {
    "rows": lambda it: it[1::2],
    "transposed": lambda it: it[0].T,
    "reversed": lambda it: it[::-1, :, ::-1],
    "four levels": lambda it: it[::2, ::2, ::2, ::3],
    "scalar": lambda it: it[1, 2, 3, 4, ...],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_moves_and_its_gaps_do_not(pair, name):
    data, view = np.random.rand(5, 5, 5, 70), VIEWS[name]
    buffer, expected = Tensor(np.zeros_like(data)), np.zeros_like(data)
    pair.here.start_send(pair.to_there, Tensor(data).view(view))
    assert pair.there.recv_bytes()[0] == view(data).tobytes()
    pair.here.start_send(pair.to_there, view(data).copy())
    pair.there.recv(buffer.view(view))
    view(expected)[...] = view(data)
    assert np.array_equal(buffer.numpy(), expected)


def test_elements_that_overlap_are_read_and_never_written(alone):
    (endpoint, peer), row = alone, np.arange(4.0)

    def repeated(times):
        return Tensor(row).view(lambda it: np.lib.stride_tricks.as_strided(it, (times, 4), (0, 8)))

    endpoint.send(peer, repeated(3))
    assert endpoint.recv_bytes()[0] == 3 * row.tobytes()
    with pytest.raises(byway.UsageError, match="overlap"):
        endpoint.recv(repeated(3))
    with pytest.raises(byway.UsageError, match="on a GPU with elements that overlap"):
        endpoint.send(peer, repeated(20_000))


@pytest.mark.parametrize(("here", "there"), ENDS)
def test_puts_gets_and_pages_move(pair, here, there):
    model = np.random.rand(2, 9, 4, 128)
    theirs, ours = PLACES[there](model), PLACES[here](np.zeros((2, 5, 2, 128)))
    remote, column = pair.expose(theirs), PLACES[here](np.zeros((9, 128)))
    remote[1, :, 2].get(column)
    assert np.array_equal(values(column), model[1, :, 2])
    remote[0, :, 3].put(column)
    remote.flush()
    model[0, :, 3] = model[1, :, 2]
    assert np.array_equal(values(theirs), model)

    local, pages = pair.here.window(ours).pages(1), remote[:, :, 2:].pages(1)
    local.read([4, 0], pages, [1, 7])
    assert np.array_equal(values(ours)[:, [4, 0]], model[:, [1, 7], 2:])
    asyncio.run(local.write_async([0], pages, [3], notify=b"written"))
    assert pair.there.recv_bytes()[0] == b"written"
    model[:, 3, 2:] = model[:, 7, 2:]
    assert np.array_equal(values(theirs), model)


def test_another_process_is_reached_directly_where_that_can_be_and_the_path_is_counted(btl):
    program = """
        import numpy, small_cuda
        window = endpoint.window(small_cuda.Tensor(numpy.arange(1 << 17)))
        endpoint.send(parent, window.key())
        sys.stdin.read()
    """
    with byway.Endpoint(btl=btl) as endpoint, child(endpoint, btl, program) as (_, peer):
        remote, ours = endpoint.attach(endpoint.recv_bytes(peer)[0]), Tensor(np.zeros(1 << 17, int))
        remote.get(ours)
        assert np.array_equal(ours.numpy(), np.arange(1 << 17))
        counts = endpoint.telemetry()["counters"]["protocols"]
    used = [name for name in ("gpu_ipc", "gpu_rdma", "gpu_staged") if counts[name]]
    assert used == ["gpu_ipc" if btl == "sm" else "gpu_staged"]


@pytest.mark.parametrize("size", [8, LONG])
def test_by_default_nothing_is_touched_until_every_stream_is_done_with_it(pair, size):
    side, data, buffer = Stream(), zeros(size, current=Stream()), zeros(size)
    theirs = np.zeros((3, size), np.uint8)
    theirs[2] = 9
    remote, pages = pair.expose(theirs), pair.here.window(data).pages(size=size)
    with side.stalled():
        side.fill(data, 7)
        side.fill(buffer, 1)
        requests = [
            pair.here.start_send(pair.to_there, data),
            remote[0].start_put(data),
            pages.start_write([0], remote.pages(), [1]),
            remote[2].start_get(buffer),
        ]
        assert stays_pending(*requests)
    assert pair.there.recv_bytes()[0] == b"\7" * size
    for request in requests:
        request.wait()
    remote.flush()
    side.synchronize()
    assert (theirs[:2] == 7).all()
    assert (buffer.numpy() == 9).all()


def test_a_key_is_not_made_until_its_window_is_written(alone):
    (endpoint, _), side, data = alone, Stream(), zeros(64)
    window = endpoint.window(data)

    async def key_after_slow_work():
        with side.stalled():
            side.fill(data, 7)
            assert window.key(stream=-1) != window.key(stream=Stream())
            key = asyncio.ensure_future(window.key_async())
            assert not (await asyncio.wait([key], timeout=0.05))[0]
        return await key

    endpoint.attach(asyncio.run(key_after_slow_work())).get(seen := bytearray(64))
    assert seen == b"\7" * 64


def test_work_that_a_producer_queues_only_when_it_exports_is_waited_for(alone):
    class Lazy(Tensor):
        def __dlpack__(self, *, stream=None, max_version=None):
            # As for JAX, only a real stream will do.
            assert stream > 2
            self.current.fill(self, 7)
            return super().__dlpack__(stream=stream, max_version=max_version)

    (endpoint, peer), data = alone, Lazy(np.zeros(8, np.uint8), current=Stream())
    with data.current.stalled():
        assert stays_pending(endpoint.start_send(peer, data))
    assert endpoint.recv_bytes()[0] == b"\7" * 8


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_library_exports_with_the_arrays_device_current(alone, monkeypatch, library):
    class Mimic(Tensor):
        """It has what Byway uses of either library's arrays."""

        is_cpu, is_neg, detach = False, lambda _: False, lambda it: it
        device = property(lambda it: cuda.device(it.memory.gpu))

        def __dlpack__(self, *, stream):
            assert cuda.make("cuCtxGetCurrent") == cuda.CONTEXTS[1]
            return super().__dlpack__(stream=stream, max_version=(1, 0))

    module = SimpleNamespace(Tensor=Mimic, ndarray=Mimic, cuda=cuda)
    monkeypatch.setitem(sys.modules, library, module)
    (endpoint, peer), buffer = alone, Mimic(np.zeros(3, np.uint8), gpu=1)
    endpoint.send(peer, b"\1\2\3")
    endpoint.recv(buffer)
    assert buffer.numpy().tolist() == [1, 2, 3]


SPELLINGS = {
    "handle": lambda it: it.ptr,
    "CuPy": lambda it: SimpleNamespace(ptr=it.ptr, device_id=-1),
    "PyTorch": lambda it: SimpleNamespace(cuda_stream=it.ptr, device_index=0),
    "cuda.core": lambda it: SimpleNamespace(__cuda_stream__=lambda: (0, it.ptr)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_stream_that_is_named_is_the_only_one_waited_for(alone, spelling):
    (endpoint, peer), named, other = alone, Stream(), Stream()
    data, buffer, theirs = zeros(8, current=other), zeros(8), np.zeros((2, 8), np.uint8)
    window, stream = endpoint.window(theirs), SPELLINGS[spelling](named)
    remote, pages = endpoint.attach(window.key()), endpoint.window(data).pages(size=8)
    with other.stalled():
        with named.stalled():
            named.fill(data, 7)
            requests = [
                endpoint.start_send(peer, data, stream=stream),
                remote[0].start_put(data, stream=stream),
                pages.start_write([0], remote.pages(), [1], stream=stream),
            ]
            assert stays_pending(*requests)
        endpoint.recv(buffer, stream=-1, timeout=20)
        for request in requests:
            request.wait(20)
        remote.flush()
        assert (theirs == 7).all()
        assert (buffer.numpy() == 7).all()


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_held_stream_runs_on_when_the_message_has_come(pair, is_dropped):
    stream, buffer, copy = Stream(), zeros(LONG), zeros(LONG)
    request = pair.there.start_recv(buffer)
    request.hold_stream(stream)
    stream.copy(copy, buffer)
    assert stays_pending(request)
    assert not stream.is_idle()
    if is_dropped:
        del request
    pair.here.send(pair.to_there, b"\7" * LONG, timeout=20)
    eventually(stream.is_idle)
    assert (copy.numpy() == 7).all()
    request = None
    with pytest.raises(byway.TimeoutError):
        pair.there.probe(timeout=0.01)


@pytest.mark.parametrize("size", [8, LONG])
def test_a_dropped_receive_leaves_its_message_to_the_next(pair, size):
    request = pair.there.start_recv(zeros(size))
    pair.here.send(pair.to_there, b"\7" * size, synchronous=True)
    del request
    assert pair.there.recv_bytes(timeout=20)[0] == b"\7" * size


def test_a_request_that_ends_in_any_way_lets_its_stream_go(alone):
    (endpoint, _), stream, flag = alone, Stream(), zeros(1)
    request = endpoint.start_recv(bytearray(8))
    with pytest.raises(byway.UsageError, match="no GPU memory"):
        request.hold_stream(stream.ptr)
    request.hold_stream(SPELLINGS["PyTorch"](stream))
    stream.fill(flag, 1)
    assert stays_pending(request)
    assert not stream.is_idle()
    request.cancel()
    with pytest.raises(byway.CancelledError):
        request.wait()
    request.hold_stream(SPELLINGS["PyTorch"](stream))
    eventually(stream.is_idle)


def test_a_tensor_is_deleted_once_nothing_can_touch_it_and_outside_the_engine(pair):
    side, data = Stream(), zeros(LONG)
    # A deleter that ran inside the engine could not use the endpoint.
    deleted = weakref.finalize(data.twin, pair.here.flush)
    with side.stalled():
        side.fill(data, 7)
        pair.here.start_send(pair.to_there, data)
        del data
        receive = pair.there.start_recv(seen := bytearray(LONG))
        assert stays_pending(receive)
        assert deleted.alive
    receive.wait()
    assert seen == b"\7" * LONG
    eventually(lambda: pair.here.flush() or not deleted.alive)

    data = zeros(8)
    ghost, window = weakref.ref(data.twin), pair.here.window(data)
    del data
    assert ghost() is not None
    window.close()
    assert ghost() is None


def test_a_receive_that_times_out_leaves_its_tensor_and_its_message_alone(pair):
    side, buffer = Stream(), zeros(LONG)
    with side.stalled(), pytest.raises(byway.TimeoutError):
        pair.there.recv(buffer, timeout=0.02)
    pair.here.start_send(pair.to_there, b"\7" * LONG)
    assert pair.there.recv_bytes()[0] == b"\7" * LONG
    assert not buffer.numpy().any()


def test_managed_memory_is_a_gpus_and_so_is_an_empty_tensor(alone):
    (endpoint, peer), side, managed = alone, Stream(), zeros(8)
    with cuda.device():
        managed.memory.address = cuda.make("cuMemAllocManaged", 8, 1)
    managed.__dlpack_device__ = lambda: (13, 0)
    with endpoint.window(zeros(0)) as empty, side.stalled():
        side.fill(managed, 7)
        assert empty.__dlpack_device__() == (2, 0)
        endpoint.attach(empty.key(stream=-1)).put(zeros(0), stream=Stream(), timeout=20)
        assert stays_pending(endpoint.start_send(peer, managed))
    assert endpoint.recv_bytes()[0] == b"\7" * 8


def test_a_window_is_shared_by_dlpack_alone(alone):
    (endpoint, peer), data = alone, np.arange(12.0).reshape(3, 4)
    tensor = Tensor(data, gpu=1)
    window = endpoint.window(tensor)
    endpoint.send(peer, window[1:, 2])
    assert endpoint.recv_bytes()[0] == data[1:, 2].tobytes()
    capsule = window[1].__dlpack__(stream=1, max_version=(1, 0))
    shared = cuda.described(capsule)
    assert tuple(shared.device) == window.__dlpack_device__() == (2, 1)
    assert shared.data == tensor.memory.address + 32
    for share in (memoryview, np.asarray, lambda it: it.__dlpack__(dl_device=(1, 0))):
        with pytest.raises(BufferError, match="GPU memory"):
            share(window)


@pytest.mark.parametrize(("source", "target"), ENDS)
def test_collectives_move_and_combine_gpu_memory(source, target):
    def member(group):
        own = np.arange(8.0) + 10 * group.rank
        for call, expected in [
            (group.allreduce, 2 * np.arange(8) + 10),
            (
                lambda data, out: group.scan(data, np.subtract, out=out),
                [own, [-10] * 8][group.rank],
            ),
            (group.allgather, [*range(8), *range(10, 18)]),
            (group.alltoall, np.add.outer([0, 10], range(4)).ravel() + 4 * group.rank),
        ]:
            out = PLACES[target](np.zeros(2 * len(expected)))[::2]
            call(PLACES[source](own), out=out)
            assert values(out).tolist() == list(expected)
        group.allreduce((shifted := Tensor(own))[1:], out=shifted[:-1])
        assert shifted.numpy()[:-1].tolist() == list(range(12, 26, 2))

    with members(2, "sm") as team:
        together(team, member)


def test_a_collective_follows_one_stream_and_holds_another():
    with members(2, "sm") as team:
        together(team, byway.Group.barrier)
        before, after, data, later = Stream(), Stream(), zeros(64), zeros(64)
        with before.stalled():
            before.fill(data, 3)
            ours = team[0][1].start_allreduce(data, stream=before)
            ours.hold_stream(after)
            after.copy(later, data)
            theirs = team[1][1].start_allreduce(np.ones(64, np.uint8))
            assert stays_pending(ours, theirs)
        ours.wait()
        theirs.wait()
        after.synchronize()
        assert (later.numpy() == 4).all()


def test_what_the_cpu_would_have_to_touch_is_refused_by_name(pair):
    tensor, array = Tensor(np.arange(4)), np.arange(4)
    on_gpu, on_host = pair.expose(tensor), pair.expose(array)
    pages = pair.here.window(np.arange(4)).pages()
    for refused in [
        lambda: on_host.accumulate(tensor),
        lambda: on_host.accumulate(array, old=tensor),
        lambda: (on_gpu.accumulate(array), on_gpu.flush()),
        lambda: on_gpu[0].fetch_op(1),
        lambda: on_gpu[0].compare_swap(0, 1),
        lambda: pages.read(tensor, on_host.pages(), array),
        lambda: pages.read(array, on_host.pages(), tensor),
    ]:
        with pytest.raises(byway.UsageError, match="GPU memory"):
            refused()
    assert tensor.numpy().tolist() == array.tolist() == [0, 1, 2, 3]


def test_a_bad_stream_or_tensor_is_refused(alone):
    (endpoint, peer), stream, on_host, too_long = alone, Stream(), zeros(8), zeros(8)
    on_host.memory.address = on_host.whole.ctypes.data
    too_long.twin = np.lib.stride_tricks.as_strided(too_long.twin, (1 << 30,), (1,))
    for error, cause, data, named in [
        (TypeError, "expected a CUDA stream", zeros(8), "default"),
        (TypeError, "expected a CUDA stream", zeros(8), -2),
        (TypeError, "expected a CUDA stream", zeros(8), True),
        (ValueError, "the memory is the host's", b"host", stream),
        (
            ValueError,
            "GPU 0's, and the memory GPU 1's",
            zeros(8, gpu=1),
            SPELLINGS["PyTorch"](stream),
        ),
        (ValueError, "host", on_host, None),
        (ValueError, "alloc", too_long, None),
    ]:
        with pytest.raises(error, match=cause):
            endpoint.send(peer, data, stream=named)
    with pytest.raises(byway.UsageError, match="-1 is no stream"):
        endpoint.start_recv(zeros(8)).hold_stream(-1)
