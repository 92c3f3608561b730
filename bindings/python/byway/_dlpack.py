"""Getting a DLPack capsule from an array that has no buffer protocol."""

import sys
from typing import Any

from ._errors import Error, UsageError

# DLPack's kinds of device whose memory is the host's: plain, and pinned by CUDA or by ROCm.
HOST = {1, 3, 11}
DEVICES = {2: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 13: "CUDA", 14: "oneAPI"}


def export(array: Any, refusal: BaseException | None) -> tuple[object, bool]:
    """Gives a capsule, and whether it may be written if it is of the kind that does not say."""
    if isinstance(refusal, Error) or not hasattr(array, "__dlpack__"):
        raise refusal or TypeError(
            f"expected bytes or an array, but a `{type(array).__name__}` has neither the buffer "
            "protocol nor DLPack"
        )
    kind, number = array.__dlpack_device__()
    if kind not in HOST:
        device = DEVICES.get(kind, f"kind {int(kind)}")
        raise UsageError(
            f"the array is on {device} device {number}, and Byway cannot move GPU memory yet; "
            "copy it to the CPU"
        )
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(array, torch.Tensor)
    if is_tensor:
        array = pinned(torch, array)
    try:
        return array.__dlpack__(max_version=(1, 0)), is_tensor
    except TypeError:
        return array.__dlpack__(), is_tensor


def pinned(torch: Any, tensor: Any) -> Any:
    """Another tensor of the same elements, whose memory PyTorch will not free while it lives.

    A capsule keeps only its tensor. That would lose its storage to `set_`, and the storage its
    memory to `resize_`.
    """
    if tensor.is_neg():
        raise UsageError("the tensor's memory holds its negation; call resolve_neg() first")
    alias = tensor.detach()
    if alias.layout == torch.strided and alias.untyped_storage().resizable():
        # Showing a storage to NumPy is PyTorch's one public way to fix its size.
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(alias.untyped_storage()).numpy()
    return alias
