"""Calls that are under way, and the threads that finish those that nobody waits for.

The engine moves a call on by itself. What is left is to notice its end, copy results that were
staged, and complete its future, and whichever thread is first does that.
"""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _errors
from .._native import Request
from .tensors import Tensors


class Work(dist.Work):  # type: ignore[misc]
    """One call of a process group, which may be several of Byway's."""

    def __init__(self, results: list[Tensor], timeout: float) -> None:
        super().__init__()
        self.results, self.timeout, self.tensors = results, timeout, Tensors()
        self.requests: list[Request[Any]] = []
        # Other calls, which end before this one does.
        self.earlier: Sequence[Work] = ()
        # It gives the rank that a receive's message came from.
        self.source: Callable[[], int] | None = None
        # Some thread will finish it, whether or not the caller does.
        self.is_watched = False
        self.lock = threading.Lock()
        self.is_over = False
        self.error: Exception | None = None
        self.futures: list[Any] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A `timeout` ends only the wait. The process group's ends the call."""
        if not self.is_over:
            self.finish(timeout.total_seconds() if timeout else None)
        if self.error is not None:
            raise failure(self.error) from self.error
        return True

    def finish(self, patience: float | None = None) -> None:
        error: Exception | None = None
        seconds = self.timeout if patience is None else patience
        try:
            for work in self.earlier:
                work.finish(patience)
                error = error or work.error
            for request in self.requests:
                request.wait(seconds)
        except _errors.TimeoutError:
            error = _errors.TimeoutError(f"timed out after {seconds:g} s")
            if patience is not None:
                raise failure(error) from error
        except _errors.Error as raised:
            error = raised.with_traceback(None)
        self.settle(error)

    def settle(self, error: Exception | None) -> None:
        with self.lock:
            if self.is_over:
                return
            if error is None and self.tensors.steps:
                try:
                    self.tensors.finish()
                except Exception as raised:
                    error = raised
            self.error, self.is_over, self.earlier = error, True, ()
            self.tensors.steps.clear()
        if error is not None:
            self.cancel()
        # None is added from now on.
        for future in self.futures:
            future.set_result(error or self.results)

    def cancel(self) -> None:
        with contextlib.suppress(_errors.ForkedError):
            for request in self.requests:
                request.cancel()

    def get_future(self) -> Any:
        stream = self.tensors.stream
        future = torch.futures.Future(devices=stream and [stream.device])
        # C++ takes what `set_exception` is given for a value, and DistributedDataParallel would
        # crash on that. Only a callback that raises gives a future a true error.
        chained = future.then(unwrap)
        if self.is_watched and isinstance(threading.current_thread(), Finisher):
            # A callback may wait for a call of its own, which this same thread has to finish.
            self.finish()
        with self.lock:
            if not self.is_over:
                self.futures.append(future)
                if not self.is_watched:
                    self.is_watched = True
                    threading.Thread(target=self.finish, name="byway-work", daemon=True).start()
                return chained
        future.set_result(self.error or self.results)
        return chained

    def is_completed(self) -> bool:
        if all(it.is_completed() for it in self.earlier) and all(it.done() for it in self.requests):
            self.finish()
        return self.is_over

    def is_success(self) -> bool:
        return self.is_completed() and self.error is None

    def exception(self) -> Exception | None:
        return failure(self.error) if self.is_completed() and self.error is not None else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self.results

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        self.wait()
        if self.source is None:
            raise RuntimeError("only a receive has a source")
        return self.source()

    source_rank = _source_rank
    block_current_stream = synchronize


def failure(error: Exception) -> Exception:
    """The exception that PyTorch's programs expect of a back end."""
    raised: Exception = dist.DistBackendError(f"byway: {error}")
    return raised


def unwrap(future: Any) -> Any:
    outcome = future.value()
    if isinstance(outcome, Exception):
        raise failure(outcome) from outcome
    return outcome


class Finisher(threading.Thread):
    """Finishes a group's asynchronous collectives in order, and keeps them until then."""

    def __init__(self) -> None:
        super().__init__(name="byway-finisher", daemon=True)
        self.pending: collections.deque[Work] = collections.deque()
        # It has an item for each of those, and then a false one to end the thread.
        self.news: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.start()

    def watch(self, work: Work) -> None:
        work.is_watched = True
        self.pending.append(work)
        self.news.put(True)

    def run(self) -> None:
        while self.news.get():
            self.pending[0].finish()
            self.pending.popleft()

    def stop(self, patience: float | None) -> None:
        self.news.put(False)
        if threading.current_thread() is not self:
            self.join(patience)
