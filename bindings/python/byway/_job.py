"""Joining a job."""

import threading
from typing import TYPE_CHECKING

from ._native import Job, _join

if TYPE_CHECKING:
    from concurrent.futures import Future


def _start(timeout: float | None, options: dict[str, object]) -> "Future[Job]":
    """Joins on a thread of its own, since nothing can interrupt that."""
    from concurrent.futures import Future

    if timeout is not None:
        options["join_timeout"] = timeout
    future: Future[Job] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(_join(options))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="byway-join", daemon=True).start()
    return future


def join(*, timeout: float | None = None, **options: object) -> Job:
    """Joins the job that this process was started in, and returns once every rank has.

    With no launcher, that is a job of one. The options are those of an `Endpoint`.
    """
    return _start(timeout, options).result()


async def join_async(*, timeout: float | None = None, **options: object) -> Job:
    """`join`, as a coroutine."""
    import asyncio

    return await asyncio.wrap_future(_start(timeout, options))
