"""Turning a call's tensors into the flat arrays that Byway moves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .._dlpack import Lent


class Tensors:
    """The tensors of one call. Those that are plain and contiguous are used where they lie."""

    def __init__(self) -> None:
        # What brings the results to the caller's tensors, once Byway is done.
        self.steps: list[Callable[[], object]] = []
        # The stream on which the caller queued its work, if any tensor is a GPU's.
        self.stream: Any = None

    def read(self, tensor: Tensor) -> Lent:
        return self.lend(plain(tensor))

    def write(self, tensor: Tensor) -> Lent:
        """For a tensor that is filled, and may be read first."""
        staged = plain(tensor)
        if staged is not tensor:
            self.steps.append(lambda: tensor.copy_(staged))
        return self.lend(staged)

    def write_all(self, tensors: Sequence[Tensor]) -> Lent:
        counts = counts_of(tensors)
        staged = tensors[0].new_empty(sum(counts))

        def unpack() -> None:
            for tensor, part in zip(tensors, staged.split(counts), strict=True):
                tensor.copy_(part.view(tensor.shape))

        self.steps.append(unpack)
        return self.lend(staged)

    def lend(self, tensor: Tensor) -> Lent:
        if not tensor.is_cpu:
            if not tensor.is_cuda or torch.version.hip:
                raise ValueError(f"Byway moves CPU and CUDA tensors, not one on {tensor.device}")
            self.stream = torch.cuda.current_stream(tensor.device)
        return Lent(to_dlpack(tensor.detach()))

    def finish(self) -> None:
        """Takes the steps, on any thread. The results are in place when it returns."""
        # The tensors may need gradients, or have been made in this mode.
        with torch.inference_mode():
            if self.stream is None:
                self.take_steps()
                return
            # The caller's own stream may have far more work on it by now.
            with torch.cuda.stream(side := torch.cuda.Stream(self.stream.device)):
                self.take_steps()
            side.synchronize()

    def take_steps(self) -> None:
        for step in self.steps:
            step()


def plain(tensor: Tensor) -> Tensor:
    """The tensor, or a copy unless its memory holds its elements in order."""
    if tensor.layout is not torch.strided:
        raise ValueError(f"Byway moves dense tensors, not one that is {tensor.layout}")
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


def join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]
