"""Running a user's function on the bytes that a collective combines, which it sees as arrays."""

import contextvars
import sys
import threading
from collections.abc import Callable
from typing import Any

from ._errors import DTypeError
from ._native import _Combinations


def server(
    function: Callable[[Any, Any], Any], data: Any, format: Any
) -> Callable[[_Combinations], None]:
    """Gives what starts a thread that makes a run's combinations, of arrays like `data`."""
    view = viewer(data, format)

    def combine(left: bytearray, right: bytearray) -> bytearray:
        result = function(view(left), view(right))
        to = view(left)
        # Assignment would spread a scalar, or store `None` as NaN.
        if not hasattr(result, "__len__") or len(result) != len(to):
            raise ValueError(f"it must return {len(to)} elements, and gave {result!r:.80}")
        if isinstance(to, memoryview):
            for index, value in enumerate(result):
                to[index] = value
        else:
            to[:] = result
        return left

    def serve(combinations: _Combinations) -> None:
        try:
            while operands := combinations.next():
                combinations.finish(combine(*operands))
        except BaseException as error:
            combinations.fail(error)
        # The exception's traceback keeps this frame, and no collector could undo that cycle.
        del combinations

    def start(combinations: _Combinations) -> None:
        run = contextvars.copy_context().run
        threading.Thread(None, run, "byway-reduce", (serve, combinations), daemon=True).start()

    return start


def viewer(data: Any, format: Any) -> Callable[[bytearray], Any]:
    """Gives what makes a flat array on the CPU of some bytes, of `data`'s library if possible."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    dtype = getattr(data, "dtype", None)
    if torch is not None and isinstance(dtype, torch.dtype):
        return lambda buffer: torch.frombuffer(buffer, dtype=dtype)
    if numpy is not None and isinstance(dtype, numpy.dtype):
        return lambda buffer: numpy.frombuffer(buffer, dtype)
    try:
        memoryview(b"").cast(format)
    except (TypeError, ValueError):
        raise DTypeError(
            f"a function cannot be given the elements of this `{type(data).__name__}`; "
            "make it a NumPy array"
        ) from None
    return lambda buffer: memoryview(buffer).cast(format)
