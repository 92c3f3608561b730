"""Ctrl-C, asyncio and threads."""

import asyncio
import ctypes
import gc
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rig import LONG, child, ctrl_c, eventually, stop

import byway


@pytest.mark.parametrize("size", [8, LONG, None])
def test_ctrl_c_loses_no_message_that_comes_with_it(pair, size):
    message, buffer = os.urandom(size or 8), bytearray(size or 0)

    def send():
        pair.here.send(pair.to_there, message, confirmed=True)

    with ctrl_c(first=send):
        pair.there.recv(buffer) if size else pair.there.recv_bytes()
    buffer.clear()
    assert pair.there.recv_bytes(timeout=30)[0] == message


def test_ctrl_c_takes_a_send_back_but_leaves_a_started_request(pair):
    with ctrl_c():
        pair.here.send(pair.to_there, bytes(LONG))
    request = pair.there.start_recv(bytearray(LONG))
    with ctrl_c():
        request.wait()
    pair.here.send(pair.to_there, b"next")
    assert request.wait().nbytes == 4


def test_ctrl_c_is_answered_though_the_peer_is_stopped():
    owner = """
        window = endpoint.allocate(1 << 20)
        endpoint.send(parent, window.key())
        sys.stdin.read()
    """
    with (
        byway.Endpoint(btl="tcp:lo") as endpoint,
        child(endpoint, "tcp:lo", owner) as (process, peer),
    ):
        key = endpoint.recv_bytes(peer)[0]
        remote, local = (
            endpoint.attach(key).pages(size=4096),
            endpoint.allocate(4096).pages(size=4096),
        )
        stop(process)
        for call in (lambda: endpoint.attach(key), lambda: local.read([0], remote, [0])):
            with ctrl_c():
                call()
        endpoint.cut_off(peer)


ECHOING_OWNER = """
    window = endpoint.window(b"\\1" * (1 << 20))
    endpoint.send(parent, window.key())
    endpoint.send(parent, endpoint.recv_bytes()[0])
    sys.stdin.read()
"""


@pytest.mark.parametrize("form", ["read", "read_async"])
def test_a_signal_that_comes_as_a_transfer_starts_aborts_it(form):
    with (
        byway.Endpoint(btl="tcp:lo") as endpoint,
        child(endpoint, "tcp:lo", ECHOING_OWNER) as (process, peer),
    ):
        remote = endpoint.attach(endpoint.recv_bytes(peer)[0]).pages(size=4096)
        local = endpoint.allocate(4096).pages(size=4096)
        # Reading these raises the signal, and runs no bytecode that would handle it.
        raising = filter(None, map(ctypes.CDLL(None)["raise"], [signal.SIGUSR1]))
        stop(process)
        with ctrl_c(after=None):
            asyncio.run(getattr(local, form)([0], remote, itertools.chain([0], raising), tag=1))
        process.send_signal(signal.SIGCONT)
        local.read([0], remote, [0], notify=b"second")
        assert endpoint.recv_bytes(peer, timeout=30)[0] == b"second"


def test_a_request_outlives_a_cancelled_task_and_gives_its_real_outcome():
    with (
        byway.Endpoint(btl="tcp:lo") as endpoint,
        child(endpoint, "tcp:lo", ECHOING_OWNER) as (process, peer),
    ):
        remote = endpoint.attach(endpoint.recv_bytes(peer)[0])
        stop(process)
        request = remote.start_get(ours := np.zeros(1 << 20, np.uint8))
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(request, 0.02))
        assert not request.done()
        process.send_signal(signal.SIGCONT)
        request.wait(30)
        assert ours.all()


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_receive_that_is_given_up_part_way_frees_its_buffer_at_once(btl, is_dropped):
    sender = 'endpoint.send(parent, b"\\1" * (64 << 20), timeout=60); sys.stdin.read()'
    with byway.Endpoint(btl=btl) as endpoint, child(endpoint, btl, sender) as (process, peer):
        buffer = np.zeros(64 << 20, np.uint8)
        endpoint.probe(peer)
        stop(process)
        if is_dropped:
            request = endpoint.start_recv(buffer)
            process.send_signal(signal.SIGCONT)
            eventually(lambda: buffer[0])
            stop(process)
            del request
        else:
            with ctrl_c():
                endpoint.recv(buffer)
        buffer[:] = 2
        process.send_signal(signal.SIGCONT)
        endpoint.recv(whole := np.zeros_like(buffer), timeout=30)
        assert (whole == 1).all()
        assert (buffer == 2).all()


def test_threads_share_an_endpoint_while_others_block(pair):
    def echo(tag):
        for _ in range(50):
            pair.there.send(pair.to_here, pair.there.recv_bytes(tag=tag)[0], tag)

    def ask(tag):
        for turn in range(50):
            question = np.full(1 if turn % 10 else 50_000, tag * 100 + turn)
            pair.here.send(pair.to_there, question, tag)
            pair.here.recv(answer := np.zeros_like(question), tag=tag)
            assert np.array_equal(answer, question)

    with ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(role, tag) for role in (echo, ask) for tag in range(4)]:
            future.result()


def test_one_thread_cancels_what_others_wait_for(pair):
    endpoint = pair.here
    group = endpoint.group([endpoint.add_peer(endpoint.address), pair.to_there], 0)
    with ThreadPoolExecutor(2) as pool:
        for request in (endpoint.start_recv(bytearray(1)), group.start_allreduce(np.ones(1))):
            waits = [pool.submit(request.wait) for _ in range(2)]
            time.sleep(0.02)
            request.cancel()
            assert all(isinstance(wait.exception(), byway.CancelledError) for wait in waits)


def test_many_tasks_wait_at_once(pair):
    async def main():
        buffers = [bytearray(1) for _ in range(200)]
        receives = [pair.there.recv_async(it, tag=tag) for tag, it in enumerate(buffers)]
        sends = [pair.here.send_async(pair.to_there, bytes([tag]), tag) for tag in range(200)]
        await asyncio.gather(*receives, *reversed(sends))
        assert b"".join(buffers) == bytes(range(200))

        async with pair.there.window(theirs := bytearray(8)) as window:
            remote = await pair.here.attach_async(window.key())
            local = pair.here.window(b"12345678").pages(size=4)
            notice = pair.there.start_recv(text := bytearray(4))
            writing = local.write_async([0, 1], remote.pages(size=4), [1, 0], notify=b"done")

            async def watch():
                await notice
                return text, bytes(theirs)

            results = await asyncio.gather(watch(), watch(), writing)
            assert results[:2] == [(b"done", b"56781234")] * 2
        with pytest.raises(byway.TimeoutError):
            await pair.there.recv_async(bytearray(1), timeout=0.01)

    asyncio.run(main())


@pytest.mark.parametrize("size", [8, LONG])
def test_a_cancelled_task_loses_no_message_and_is_done_with_its_buffer(pair, size):
    async def main():
        for turns in range(12):
            buffer, message = bytearray(size), os.urandom(size)
            task = asyncio.create_task(pair.there.recv_async(buffer))
            await asyncio.sleep(0)
            sending = pair.here.start_send(pair.to_there, message)
            # The cancellation comes before, during or after the message's arrival.
            time.sleep(turns**2 / 20_000)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            buffer[:] = bytes(size)
            assert (await pair.there.recv_bytes_async(timeout=30))[0] == message
            await sending
            assert not any(buffer)

    asyncio.run(main())


def test_an_event_loop_leaves_no_descriptor_behind(alone):
    endpoint, _ = alone

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(endpoint.recv_async(bytearray(1)), 0.001)

    def count_after(loops):
        for _ in range(loops):
            asyncio.run(give_up())
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    assert count_after(1) >= count_after(10)
