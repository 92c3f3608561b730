"""Getting a DLPack capsule from an array that has no buffer protocol."""

import functools
import sys
from typing import Any

from ._errors import Error, UsageError
from ._native import Window, _new_stream

# DLPack's kinds of device whose memory is the host's: plain, and pinned by CUDA or by ROCm.
HOST = {1, 3, 11}
# CUDA's device memory, and its managed memory.
CUDA = {2, 13}
OTHERS = {4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI"}
# It asks a producer to put no stream in order.
NO_STREAM = -1

# The stream that a producer makes wait for its array. Nothing else is ever queued on it.
our_stream = functools.cache(_new_stream)


class Lent:
    """A tensor's capsule, on `torch.distributed`'s terms: its caller leaves the storage alone.

    So that is not `pinned`, and can be resized afterwards, as sharded training needs.
    """

    __slots__ = ("__weakref__", "capsule")
    # It is a view of nothing. Saying so spares whoever asks an exception.
    base = None

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule


def export(array: Any, refusal: BaseException | None) -> tuple[object, bool]:
    """Gives a capsule, and whether it may be written if it is of the kind that does not say."""
    if type(array) is Lent:
        return array.capsule, True
    if isinstance(refusal, Error) or not hasattr(array, "__dlpack__"):
        raise refusal or TypeError(
            f"expected bytes or an array, but a `{type(array).__name__}` has neither the buffer "
            "protocol nor DLPack"
        )
    kind, number = array.__dlpack_device__()
    if kind not in HOST and kind not in CUDA:
        device = OTHERS.get(kind, f"kind {int(kind)}")
        raise UsageError(
            f"the array is on {device} device {number}, and the only GPU memory that Byway moves "
            "is CUDA's; copy it to the CPU"
        )
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        if kind in HOST:
            return capsule(pinned(torch, array)), True
        # PyTorch exports only from the current device. It has queued all its work already.
        with torch.cuda.device(number):
            return capsule(pinned(torch, array), stream=NO_STREAM), True
    if kind in HOST:
        return capsule(array), False
    # JAX may have yet to queue its work. It blocks if given no stream, and takes -1 for a handle.
    stream = NO_STREAM if isinstance(array, Window) else our_stream(number)
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        # CuPy would order the current device's stream, and may be too old to say "writable".
        with array.device:
            return capsule(array, stream=stream), True
    return capsule(array, stream=stream), False


def capsule(array: Any, **order: int) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0), **order)
    except TypeError:
        return array.__dlpack__(**order)


def pinned(torch: Any, tensor: Any) -> Any:
    """Another tensor of the same elements, whose memory PyTorch will not free while it lives.

    A capsule keeps only its tensor. That would lose its storage to `set_`, and the storage its
    memory to `resize_`. Nothing prevents the latter on a GPU.
    """
    if tensor.is_neg():
        raise UsageError("the tensor's memory holds its negation; call resolve_neg() first")
    alias = tensor.detach()
    if alias.is_cpu and alias.layout == torch.strided and alias.untyped_storage().resizable():
        # Showing a storage to NumPy is PyTorch's one public way to fix its size.
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(alias.untyped_storage()).numpy()
    return alias
