"""Windows, keys, puts, gets and atomics."""

import asyncio

import numpy as np
import pytest

import byway


@pytest.mark.parametrize("is_allocated", [False, True])
def test_views_of_a_window_are_put_and_got_as_numpy_would(pair, is_allocated):
    model, random = np.zeros((4, 5, 6), np.float32), np.random.default_rng(1)
    window = (
        pair.there.allocate((4, 5, 6), np.float32) if is_allocated else pair.there.window(model + 0)
    )
    remote = pair.here.attach(window.key())
    assert (remote.owner, remote.dtype, remote.nbytes) == (pair.to_there, "float32", 480)
    s = np.s_
    for index in [s[...], s[-1], s[:, 2], s[..., 1::2], s[1:3, ..., 0], s[1, 2, 3], s[9:], s[::9]]:
        model[index] = data = random.random(model[index].shape, np.float32)
        assert remote[index].shape == window[index].shape == data.shape
        remote[index].put(data)
        remote.flush()
        assert np.array_equal(np.asarray(window), model)
        assert np.array_equal(np.asarray(window[index]), data)
        remote[index].get(back := np.zeros_like(data))
        assert np.array_equal(back, data)


def test_a_key_opens_its_view_and_a_raw_one_says_only_how_long_that_is(pair):
    window = pair.there.window(numbers := np.arange(8, dtype=np.int32))
    remote = pair.here.attach(window[2:6].key(raw=True))
    assert (remote.shape, remote.dtype) == ((16,), "uint8")
    remote.put(b"\x09\0\0\0", offset=4)
    pair.here.flush()
    assert remote.view("int32", (2, -1))[1, 0].fetch_op(0, "read") == 4
    assert numbers.tolist() == [0, 1, 2, 9, 4, 5, 6, 7]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "float32", "float64"])
def test_numbers_are_combined_in_their_own_type(pair, dtype):
    remote = pair.expose(numbers := np.array([1, 2, 3, 4], dtype))
    remote.accumulate(np.array([10, 20, 30, 40], dtype)[::-1])
    remote[::2].accumulate(np.array([5, 99], dtype), "min", old=(old := np.zeros(2, dtype)))
    assert old.tolist() == [41, 23]
    assert remote[1].fetch_op(2, "product") == 32
    assert [remote[3].compare_swap(14, new) for new in (7, 8)] == [14, 7]
    assert numbers.tolist() == [5, 64, 23, 7]


def test_halves_are_accumulated(pair):
    remote = pair.expose(numbers := np.array([1, 2.5], np.float16))
    remote.accumulate(np.array([0.5, 4], np.float16))
    remote.flush()
    assert numbers.tolist() == [1.5, 6.5]


def test_a_bad_access_changes_nothing(pair):
    remote = pair.expose(numbers := np.zeros((2, 4), np.float32))
    ones, unwritable = np.ones((2, 4), np.float32), pair.expose(numbers, "r")
    for error, cause, call in [
        (byway.DTypeError, "int32 .* float32", lambda: remote.put(ones.astype("i4"))),
        (byway.DTypeError, "float32", lambda: remote.put(ones.astype(">f4"))),
        (byway.DTypeError, "float64", lambda: remote.get(np.zeros(4))),
        (byway.DTypeError, "uint8", lambda: remote.accumulate(bytes(32))),
        (byway.DTypeError, "float16", lambda: remote.view("float16")[0, 0].fetch_op(1)),
        (byway.DTypeError, "no dtype `quad`", lambda: remote.view("quad")),
        (byway.UsageError, "16 bytes .* 32", lambda: remote.put(ones[0])),
        (byway.UsageError, "read-only", lambda: remote.get(bytes(32))),
        (byway.UsageError, "contiguous", lambda: remote[:, 0].put(b"1", offset=0)),
        (byway.UsageError, "one element", lambda: remote.fetch_op(1)),
        (byway.UsageError, "bitwise", lambda: remote.accumulate(ones, "xor")),
        (byway.UsageError, "holds", lambda: remote.accumulate(ones, old=ones[0].copy())),
        (byway.UsageError, "backwards", lambda: remote[::-1]),
        (byway.UsageError, "cannot be seen as", lambda: remote.view(shape=(3, -1))),
        (byway.RangeError, "do not fit", lambda: remote[0].put(ones[0], offset=4)),
        (byway.RangeError, "do not fit", lambda: remote[1].put(ones[0], offset=-4)),
        (byway.RangeError, "no index 2", lambda: remote[2]),
        (byway.RangeError, "too many", lambda: remote[0, 0, 0]),
        (byway.AccessError, "WRITE", lambda: unwritable.put(ones)),
        (TypeError, "integer", lambda: remote[1.0]),
    ]:
        with pytest.raises(error, match=cause):
            call()
    remote.flush()
    assert not numbers.any()


def test_a_window_refuses_what_its_memory_cannot_do(alone):
    endpoint, _ = alone
    window = endpoint.window(b"constant")
    endpoint.attach(window.key()).get(text := bytearray(8))
    assert text == b"constant"
    assert memoryview(window).readonly
    for error, cause, call in [
        (ValueError, "read-only", lambda: window.key("rw")),
        (ValueError, "`x` is not", lambda: window.key("x")),
        (ValueError, "negative stride", lambda: endpoint.window(np.zeros(4)[::-1])),
        (ValueError, "not a shape", lambda: endpoint.allocate(-1)),
        (ValueError, "overflow", lambda: endpoint.allocate((1 << 40, 1 << 40))),
        (TypeError, "Python objects", lambda: endpoint.window(np.array([None]))),
        (BufferError, "bfloat16", lambda: memoryview(endpoint.allocate(2, "bfloat16"))),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_a_damaged_key_is_refused_or_stays_within_its_window(alone):
    endpoint, _ = alone
    window = endpoint.allocate((4, 4), "int32")
    key, refused = window.key(), 0
    for at in range(len(key)):
        for damaged in (key[:at], key[:at] + bytes([key[at] ^ 0x83]) + key[at + 1 :]):
            try:
                assert endpoint.attach(damaged).nbytes <= 64
            except byway.Error:
                refused += 1
    assert refused > len(key)


def test_revoking_ends_one_key_and_closing_ends_all(pair):
    window = pair.there.window(bytearray(4))
    keys = [window.key(), window.key()]
    first, second = map(pair.here.attach, keys)
    window.revoke(keys[0])
    with pytest.raises(PermissionError, match="revoked"):
        first.put(b"1234")
    with pytest.raises(ValueError, match="has been revoked"):
        window.revoke(keys[0])
    second.put(b"5678")
    seen = memoryview(window)
    window.close()
    assert seen == b"5678"
    with pytest.raises(byway.AccessError):
        second.put(b"1234")
    with second:
        pass
    for call in (window[1:].key, lambda: second.put(b"1234")):
        with pytest.raises(byway.ClosedError):
            call()


def test_dtypes_that_have_no_name_match_only_their_like(pair):
    kinds = [">i8", ">f8", "S8", "U2", "i4,f4", "f4,i4", ">i4,f4", [("a", "i8")], [("b", "i8")]]
    for theirs in kinds:
        remote = pair.expose(np.zeros(2, theirs))
        remote.put(np.frombuffer(bytes(17), theirs, offset=1))
        for ours in kinds:
            if ours != theirs:
                with pytest.raises(byway.DTypeError):
                    remote.put(np.zeros(2, ours))


def test_a_window_is_shared_by_dlpack(alone):
    endpoint, peer = alone
    window = endpoint.allocate((3, 4), "int16")
    shared, whole = np.from_dlpack(window[1:, ::2]), np.asarray(window)
    shared[:] = 7
    assert whole.tolist() == [[0] * 4, [7, 0, 7, 0], [7, 0, 7, 0]]
    endpoint.send(peer, window.view("bfloat16")[1])
    assert endpoint.recv_bytes()[0] == whole[1].tobytes()
    window.close()
    del window, whole
    assert shared.sum() == 28

    read_only = endpoint.window(b"12")
    assert not np.from_dlpack(read_only).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        read_only.__dlpack__()
    with endpoint.window(memory := bytearray(2)) as window:
        for version in (None, (1, 0)):
            window.__dlpack__(max_version=version)
    memory.clear()


def test_a_task_makes_a_key(alone):
    endpoint, _ = alone
    with endpoint.window(b"12") as window:
        endpoint.attach(asyncio.run(window.key_async("r"))).get(ours := bytearray(2))
    assert ours == b"12"
