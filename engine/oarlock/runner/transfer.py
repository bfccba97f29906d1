"""Moves small values to and from the device without ever waiting for it.

That takes pinned buffers. They are reused and never freed: torch aborts a process that frees one after a
CUDA error, and the rank would end before it could say why.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

_free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size, a power of two
_borrowed: list[Tensor] = []


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that can be copied asynchronously, in this step."""
    tensor = torch.from_numpy(array)
    return _pinned_like(tensor).copy_(tensor) if device.type == "cuda" else tensor


def upload(values: ArrayLike, dtype: type[np.generic], device: torch.device) -> Tensor:
    tensor = staged(np.ascontiguousarray(values, dtype), device)
    return tensor.to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """The result may be read once the step has been waited for, until its buffers are given back."""
    return _pinned_like(tensor).copy_(tensor, non_blocking=True) if tensor.is_cuda else tensor


def take_borrowed() -> list[Tensor]:
    """The buffers that have been used since the last call."""
    buffers = _borrowed.copy()
    _borrowed.clear()
    return buffers


def give_back(buffers: list[Tensor]) -> None:
    for buffer in buffers:
        _free[buffer.nbytes].append(buffer)


def _pinned_like(tensor: Tensor) -> Tensor:
    size = 1 << max(tensor.nbytes - 1, 4095).bit_length()
    buffer = _free[size].pop() if _free[size] else torch.empty(size, dtype=torch.uint8, pin_memory=True)
    _borrowed.append(buffer)
    return buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
