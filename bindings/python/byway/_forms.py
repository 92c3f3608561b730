"""The other forms of each `start_` and `prepare_` method, and the context managers.

`_native.pyi` gives their types. asyncio is slow to import, so that waits until a coroutine runs.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ._errors import Error, ForkedError
from ._native import Endpoint, Group, Pages, RemoteWindow, Request, Window

Start = Callable[..., Request[Any]]

# The seconds for which an exception that leaves a `with` block waits for stopped peers.
PATIENCE = 1.0


def starting(prepare: Callable[..., Any], is_blocking: bool) -> Start:
    """What starts a collective. It runs no bytecode, in which a signal could drop the request."""
    return functools.update_wrapper(functools.partial(Group._begin, prepare, is_blocking), prepare)


def as_method(start: Start) -> Start:
    @functools.wraps(start)
    def call(*arguments: Any, **keywords: Any) -> Request[Any]:
        return start(*arguments, **keywords)

    return call


def blocking(start: Start) -> Callable[..., Any]:
    @functools.wraps(start)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return Request._call(start, arguments, keywords)

    return call


def asynchronous(start: Start) -> Callable[..., Any]:
    @functools.wraps(start)
    async def call(*arguments: Any, **keywords: Any) -> Any:
        finish = finisher()
        started: list[Request[Any]] = []
        try:
            Request._start(started, start, arguments, keywords)
            return await finish(started[0])
        except BaseException:
            for request in started:
                request._give_up(is_leaving=True)
            raise

    return call


async def key_async(
    self: Window, rights: str | None = None, *, raw: bool = False, stream: Any = None
) -> bytes:
    """`key`, on a thread of the event loop's executor, since registering memory can take long."""
    import asyncio

    return await asyncio.to_thread(self.key, rights, raw=raw, stream=stream)


def as_array(self: Window, dtype: Any = None, copy: bool | None = None) -> Any:
    """Raises the refusal of a window's buffer, which NumPy would hide in an array of one object."""
    import numpy

    array = numpy.asarray(memoryview(self), dtype)
    return array.copy() if copy else array


@functools.cache
def finisher() -> Callable[..., Any]:
    from ._tasks import finish

    return finish


def await_request(self: Request[Any]) -> Generator[Any, None, Any]:
    return (yield from finisher()(self).__await__())


@contextlib.contextmanager
def closing(failure: object) -> Iterator[float | None]:
    """Gives the timeout for the close that ends a `with` block, which must not hide a failure."""
    with contextlib.suppress(ForkedError if failure is None else Error):
        yield None if failure is None else PATIENCE


def enter(self: Any) -> Any:
    return self


async def enter_async(self: Any) -> Any:
    return self


def leave(self: Endpoint | Window, kind: object, failure: object, traceback: object, /) -> None:
    with closing(failure) as timeout:
        self.close(timeout=timeout)


async def leave_async(
    self: Endpoint | Window, kind: object, failure: object, traceback: object, /
) -> None:
    with closing(failure) as timeout:
        await self.close_async(timeout=timeout)


def detach(self: RemoteWindow, kind: object, failure: object, traceback: object, /) -> None:
    with closing(failure):
        self.close()


def complete_classes() -> None:
    def add(cls: type, **methods: Callable[..., Any]) -> None:
        for name, method in methods.items():
            setattr(cls, name, method)

    for cls in (Endpoint, Group, Pages, RemoteWindow, Window):
        for name, start in list(vars(cls).items()):
            prefix, _, verb = name.lstrip("_").partition("_")
            if prefix not in ("start", "prepare") or not verb:
                continue
            forms, awaited = {}, start
            if prefix == "prepare":
                start, awaited = starting(start, False), starting(start, True)
                forms[f"start_{verb}"] = as_method(start)
            forms |= {verb: blocking(awaited), f"{verb}_async": asynchronous(start)}
            for form, method in forms.items():
                if not hasattr(cls, form):
                    method.__name__, method.__qualname__ = form, f"{cls.__name__}.{form}"
                    method.__doc__ = getattr(cls, verb, start).__doc__
                    setattr(cls, form, method)
    for cls in (Endpoint, Window):
        add(cls, __enter__=enter, __exit__=leave, __aenter__=enter_async, __aexit__=leave_async)
    add(RemoteWindow, __enter__=enter, __exit__=detach)
    add(Window, key_async=key_async, __array__=as_array)
    add(Request, __await__=await_request)
