"""Moves small values to and from the device without ever waiting for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that can be copied asynchronously. torch keeps it until the copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: ArrayLike, dtype: type[np.generic], device: torch.device) -> Tensor:
    return staged(np.ascontiguousarray(values, dtype), device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result may be read once the step has been waited for."""
    return tensor.to("cpu", non_blocking=True)
