"""Awaiting a request under asyncio.

An event loop has one descriptor for all its requests. Whichever thread completes one makes that
readable, and needs no interpreter for it.
"""

import asyncio
import contextlib
import itertools
import math
import weakref
from typing import TypeVar

from ._native import Request, _Wakeups

T = TypeVar("T")

_tokens = itertools.count()


class Sleepers:
    """The tasks of one event loop that wait for a request. The loop's reader keeps it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups = _Wakeups()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self.wake_all)

    def wake_all(self) -> None:
        for token in self.wakeups.take():
            self.wake(token)

    def wake(self, token: int) -> None:
        future = self.futures.get(token)
        if future is not None and not future.done():
            future.set_result(None)


# It is weak at both ends, since a task that still sleeps leads from the value back to the key.
_sleepers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[Sleepers]]
_sleepers = weakref.WeakKeyDictionary()


async def until_over(request: Request[T]) -> None:
    loop, token = asyncio.get_running_loop(), next(_tokens)
    known = _sleepers.get(loop)
    if known is None or (sleepers := known()) is None:
        sleepers = Sleepers(loop)
        _sleepers[loop] = weakref.ref(sleepers)
    while (seconds := request._poll(sleepers.wakeups, token)) is not None:
        timer = None if math.isinf(seconds) else loop.call_later(seconds, sleepers.wake, token)
        future = sleepers.futures[token] = loop.create_future()
        try:
            await future
        finally:
            del sleepers.futures[token]
            if timer is not None:
                timer.cancel()


async def finish(request: Request[T]) -> T:
    """Gives a request's result. If the task is cancelled, so is the request."""
    try:
        try:
            await until_over(request)
        except asyncio.CancelledError:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(request._give_up(is_leaving=False)):
                    await until_over(request)
            raise
    except BaseException:
        request._give_up(is_leaving=True)
        raise
    return request.wait()
