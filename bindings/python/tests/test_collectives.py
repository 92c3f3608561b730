"""Collectives and groups. Each member is an endpoint of this process, with a thread."""

import array
import asyncio
import os
import threading
import weakref

import numpy as np
import pytest
from rig import LONG, command, ctrl_c, eventually, members, output_of, together

import byway

SIZE = 3
COUNTS = [2, 0, 3]


@pytest.fixture
def team():
    with members(SIZE, "sm") as team:
        yield team


def values(rank, count=6, dtype="f8"):
    return np.random.default_rng(rank).integers(0, 5, count).astype(dtype)


def everyone(count=6, dtype="f8"):
    return np.stack([values(rank, count, dtype) for rank in range(SIZE)])


def spread(array):
    """The same values with gaps between them."""
    return np.repeat(array, 2)[::2]


def blocking(group, name, *arguments, **keywords):
    getattr(group, name)(*arguments, **keywords)


def started(group, name, *arguments, **keywords):
    getattr(group, f"start_{name}")(*arguments, **keywords).wait()


def awaited(group, name, *arguments, **keywords):
    asyncio.run(getattr(group, f"{name}_async")(*arguments, **keywords))


def prepared(group, name, *arguments, **keywords):
    getattr(group, f"prepare_{name}")(*arguments, **keywords).start().wait()


@pytest.mark.parametrize(
    ("form", "lay", "btl"),
    [
        (blocking, np.copy, "sm"),
        (started, spread, "sm"),
        (awaited, lambda it: it[::-1].copy()[::-1], "sm"),
        (prepared, spread, "tcp:lo"),
    ],
)
def test_each_collective_fills_its_output(form, lay, btl):
    def member(group):
        rank, all = group.rank, everyone()
        is_root, own = rank == 2, slice(2 * rank, 2 * rank + 2)
        uneven = np.concatenate([all[it, :count] for it, count in enumerate(COUNTS)])
        part = slice(sum(COUNTS[:rank]), sum(COUNTS[: rank + 1]))
        for name, count, keywords, expected in [
            ("gather", 6, {"root": 2}, all.ravel() if is_root else []),
            ("gather", COUNTS[rank], {"root": 2, "counts": COUNTS}, uneven if is_root else []),
            ("scatter", 6, {"root": 2}, all[2, own]),
            ("scatter", 5, {"root": 2, "counts": COUNTS}, all[2, part]),
            ("allgather", 6, {}, all.ravel()),
            ("allgather", COUNTS[rank], {"counts": np.array(COUNTS)}, uneven),
            ("alltoall", 6, {}, all[:, own].ravel()),
            ("alltoall", 5, {"counts": COUNTS, "out_counts": [COUNTS[rank]] * 3}, all[:, part]),
            ("reduce", 6, {"root": 2, "op": "max"}, all.max(0) if is_root else []),
            ("allreduce", 6, {}, all.sum(0)),
            ("reduce_scatter", 6, {}, all.sum(0)[own]),
            ("reduce_scatter", 5, {"counts": COUNTS}, all.sum(0)[part]),
            ("scan", 6, {}, all[: rank + 1].sum(0)),
            ("exclusive_scan", 6, {}, all[:rank].sum(0) if rank else [-1] * 6),
        ]:
            data, out = lay(all[rank, :count]), lay(np.full(np.size(expected), -1.0))
            data.flags.writeable = False
            form(group, name, data, out=out, **keywords)
            assert out.tolist() == np.ravel(expected).tolist(), (name, keywords)
            assert data.tolist() == all[rank, :count].tolist()
        form(group, "broadcast", data := lay(all[rank]), 1)
        assert data.tolist() == all[1].tolist()
        form(group, "barrier")

    with members(SIZE, btl) as team:
        together(team, member)


def test_each_collective_works_in_place(team):
    def member(group):
        rank, all = group.rank, everyone().reshape(3, 3, 2)
        diagonal = all[range(3), range(3)]
        for call, place, expected in [
            (group.allgather, ..., diagonal),
            (group.alltoall, ..., all[:, rank]),
            (group.allreduce, ..., all.sum(0)),
            (group.reduce, ..., all[rank] if rank else all.sum(0)),
            (group.reduce_scatter, rank, all.sum(0)[rank]),
            (group.scan, ..., all[: rank + 1].sum(0)),
            (group.exclusive_scan, ..., all[: max(rank, 1)].sum(0)),
        ]:
            call(data := all[rank].copy())
            assert np.array_equal(data[place], expected), call
        group.gather(data := all[rank, rank].copy() if rank else all[0].copy())
        assert np.array_equal(data, diagonal[rank] if rank else diagonal)
        group.scatter(data := np.zeros(2) if rank else all[0].tobytes())
        assert rank == 0 or np.array_equal(data, all[0, rank])
        group.scatter(None if rank else all[0], out := np.zeros(2))
        assert np.array_equal(out, all[0, rank])

    together(team, member)


def test_an_input_may_overlap_the_output(team):
    def member(group):
        rank, all = group.rank, everyone(LONG // 8 * 3)
        group.allreduce(data := all[rank].copy(), out=data)
        assert np.array_equal(data, all.sum(0))
        group.allreduce((data := all[rank].copy())[1:], out=data[:-1])
        assert np.array_equal(data[:-1], all.sum(0)[1:])
        group.alltoall(data := all[rank].copy(), data.reshape(3, -1))
        assert np.array_equal(data, all.reshape(3, 3, -1)[:, rank].ravel())
        for places in ([0, 1, 2], [1, 0, 0]):
            group.allgather((data := all[rank].reshape(3, -1).copy())[places[rank]], data)
            assert np.array_equal(data, all.reshape(3, 3, -1)[range(3), places])

    together(team, member)


def test_ranges_say_where_the_parts_lie(team):
    def member(group):
        counts, out = [range(5, 7), range(1, 2), 2], np.zeros(8, np.int16)
        group.allgather(np.full(2 - group.rank % 2, group.rank + 1, np.int16), out, counts=counts)
        assert out.tolist() == [0, 2, 3, 3, 0, 1, 1, 0]

    together(team, member)


def test_each_op_combines_each_type_as_numpy_does(team):
    ops = {" Sum\n": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
    bitwise = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    cases = [(dtype, ops) for dtype in ["f2", "f4", "f8"]] + [("c8", {"sum": np.add})]
    cases += [(dtype, ops | bitwise) for dtype in ["?", "i1", "u2", "i4", "u8"]]

    def member(group):
        for dtype, known in cases:
            for name, function in known.items():
                group.allreduce(data := values(group.rank, 40, dtype), name)
                expected = function.reduce(everyone(40, dtype), dtype=dtype)
                assert data.tobytes() == expected.tobytes(), (dtype, name)
        data, out = np.arange(5) * (1 + 2j), np.zeros(COUNTS[group.rank], complex)
        group.reduce_scatter(data, out=out, counts=COUNTS)
        assert out.tolist() == [[0, 3 + 6j], [], [6 + 12j, 9 + 18j, 12 + 24j]][group.rank]

    together(team, member)


@pytest.mark.parametrize("kind", ["f4", "i4", "u4", "f8", "i8", "u8"])
def test_the_least_and_the_greatest_are_located(team, kind):
    def member(group):
        for op, find in [("minloc", np.argmin), ("MaxLoc", np.argmax)]:
            data = np.zeros(20, [("value", kind), ("index", f"u{kind[1]}")])
            data["value"], data["index"] = values(group.rank, 20), group.rank
            group.allreduce(data, op)
            assert np.array_equal(data["index"], find(everyone(20), 0))
            assert np.array_equal(data["value"], everyone(20)[data["index"], range(20)])

    together(team, member)


def test_a_function_combines_in_order_of_rank(team):
    def member(group):
        digits = np.full(LONG // 8, group.rank + 1)

        def append(left, right):
            return left * np.where(right < 10, 10, 100) + right

        group.allreduce(digits, append, out=(out := np.empty_like(digits)))
        assert (out == 123).all()
        group.scan(digits[:3], append)
        assert digits[0] == [1, 12, 123][group.rank]
        group.allreduce(plain := array.array("i", [group.rank, 5]), lambda a, b: [*map(max, a, b)])
        assert plain.tolist() == [2, 5]

    together(team, member)


@pytest.mark.parametrize("op", ["sum", np.add])
def test_a_started_collective_needs_no_call_to_move_on(team, op):
    arrays = [np.ones(LONG) for _ in team]
    requests = [group.start_allreduce(it, op) for (_, group), it in zip(team, arrays, strict=True)]
    eventually(lambda: all((it == SIZE).all() for it in arrays))
    assert [request.wait() for request in requests] == [None] * SIZE


@pytest.mark.parametrize(
    ("function", "cause"), [(lambda a, b: 1 // 0, ZeroDivisionError), (lambda a, b: 7, ValueError)]
)
def test_a_function_that_fails_ends_the_call_everywhere(team, function, cause):
    def member(group):
        with pytest.raises(byway.Error) as caught:
            group.allreduce(np.ones(4), function)
        return type(caught.value.__cause__)

    assert cause in together(team, member)


def test_a_timeout_does_not_wait_for_a_function(team):
    go_on, threads = threading.Event(), len(os.listdir("/proc/self/task"))

    def member(group):
        group.barrier()
        with pytest.raises(byway.Error):
            group.allreduce(data := np.ones(4), lambda a, b: go_on.wait() * a + b, timeout=0.05)
        data[:] = 7
        return data

    arrays = together(team, member)
    go_on.set()
    eventually(lambda: len(os.listdir("/proc/self/task")) <= threads)
    assert all((it == 7).all() for it in arrays)


def test_a_program_can_exit_while_its_function_runs():
    program = """
        import threading, time
        ends, is_running = [byway.Endpoint(btl="sm") for _ in range(2)], threading.Event()
        def never(left, right):
            while True:
                is_running.set()
                time.sleep(0.001)
        groups = [
            end.group([end.add_peer(it.address) for it in ends], rank)
            for rank, end in enumerate(ends)
        ]
        requests = [group.start_allreduce(bytearray(4), never) for group in groups]
        is_running.wait()
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        sys.slow = Slow()
    """
    assert output_of(command(program)) == ""


def test_a_prepared_collective_runs_again_and_keeps_its_arrays(team):
    def member(group):
        data = np.zeros(3)
        ghost, total = weakref.ref(data), group.prepare_allreduce(data)
        del data
        for step in range(4):
            ghost()[:] = step
            request = total.start()
            with pytest.raises(byway.UsageError, match="must be waited for"):
                total.start()
            request.wait()
            assert ghost().tolist() == [3 * step] * 3
        del total
        eventually(lambda: ghost() is None)

    together(team, member)


def test_many_collectives_are_under_way_at_once(team):
    async def member(group):
        arrays = [np.full(10**power, power) for power in range(6)]
        await asyncio.gather(*(group.allreduce_async(it) for it in reversed(arrays)))
        assert all((it == 3 * power).all() for power, it in enumerate(arrays))

    together(team, lambda group: asyncio.run(member(group)))


def test_groups_are_made_of_groups(team):
    def ranks_in(group, own):
        group.allgather(np.array(own), ranks := np.zeros(group.size, int))
        return ranks.tolist()

    def member(group):
        rank = group.rank
        assert ranks_in(group.split(-(rank % 2), -rank), rank) == [[2, 0], [1]][rank % 2]
        assert (asyncio.run(group.split_async(rank or None)) is None) == (rank == 0)
        assert ranks_in(group.split_by_host(), rank) == [0, 1, 2]
        twin = group.duplicate()
        requests = [it.start_barrier() for it in ([twin, group] if rank else [group, twin])]
        assert [request.wait() for request in requests] == [None, None]
        if rank:
            assert ranks_in(group.subgroup(np.array([2, 1])), rank) == [2, 1]

    together(team, member)


def test_survivors_shrink_their_group_and_go_on(team):
    together(team, byway.Group.barrier)
    team[1][0].close()

    def member(group):
        with pytest.raises(byway.Error):
            group.barrier()
        smaller = group.shrink()
        smaller.allreduce(total := np.array([group.rank + 1]))
        return smaller.rank, total[0]

    assert together([team[0], team[2]], member) == [(0, 4), (1, 4)]


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("different collectives", lambda it, odd: (it.scan if odd else it.allreduce)(np.ones(2))),
        ("different roots", lambda it, odd: it.broadcast(np.ones(2), odd)),
        ("different types", lambda it, odd: it.broadcast(np.ones(2, "i8" if odd else "f8"))),
        ("different reductions", lambda it, odd: it.allreduce(np.ones(2), ["min", "max"][odd])),
        ("different lengths", lambda it, odd: it.allreduce(np.ones(2 + odd))),
        ("refused|no op", lambda it, odd: it.allreduce(np.ones(2), ["sum", "mean"][odd])),
    ],
)
def test_members_that_disagree_all_fail(team, cause, call):
    def member(group):
        with pytest.raises(byway.UsageError, match=cause):
            call(group, group.rank % 2)

    together(team, member)


def test_bad_input_is_refused_and_the_group_lives_on(team):
    def member(group):
        six, floats = np.ones(6), np.ones(2)
        for error, cause, call in [
            (byway.RangeError, "rank 3", lambda: group.broadcast(floats, 3)),
            (byway.RangeError, "rank -1", lambda: group.reduce(floats, root=-1)),
            (byway.RangeError, "rank 7", lambda: group.subgroup([group.rank, 7])),
            (byway.UsageError, "read-only", lambda: group.allreduce(b"ab")),
            (byway.UsageError, "integers", lambda: group.allreduce(floats, "xor")),
            (TypeError, "name of an op", lambda: group.allreduce(floats, floats)),
            (TypeError, "argument", lambda: group.allreduce()),
            (byway.DTypeError, "complex", lambda: group.allreduce(floats * 1j, "max")),
            (byway.DTypeError, "`index`", lambda: group.allreduce(floats, "minloc")),
            (byway.DTypeError, "float32", lambda: group.allreduce(floats, out=np.ones(4, "f4"))),
            (byway.DTypeError, "int64", lambda: group.allgather(floats, np.ones(6, "i8"))),
            (byway.DTypeError, "no bytes", lambda: group.allgather(np.zeros(3, []))),
            (byway.UsageError, "not -1", lambda: group.allgather(six, counts=[1, -1, 1])),
            (byway.UsageError, "step", lambda: group.allgather(six, counts=[range(0, 4, 2)] * 3)),
            (byway.UsageError, "host's", lambda: group.allreduce(floats, stream=5)),
            (byway.Error, None, lambda: group.allgather(floats, np.ones(5))),
            (byway.Error, None, lambda: group.allgather(six, counts=[3, 3])),
            (byway.Error, None, lambda: group.allgather(six, counts=[1, 1, 1 << 62])),
        ]:
            with pytest.raises(error, match=cause):
                call()
        group.allreduce(floats)
        assert floats.tolist() == [3, 3]

    together(team, member)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_collective_that_is_given_up_closes_its_group(team, is_interrupted):
    with ctrl_c() if is_interrupted else pytest.raises(TimeoutError):
        team[0][1].allreduce(np.ones(2), timeout=None if is_interrupted else 0.02)

    def member(group):
        with pytest.raises(byway.Error):
            group.allreduce(np.ones(2))

    together(team, member)
