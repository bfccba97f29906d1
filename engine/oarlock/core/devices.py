"""Gives a rank its device and its kernels."""

import os
from functools import cache

import torch
from torch import Tensor

from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.config.host import cpu_limit
from oarlock_kernels.ops import Kernels


def device_type(config: EngineConfig) -> str:
    if config.device == "cuda" and not _num_gpus():
        raise StartError("--device is cuda, but torch finds no GPU here.")
    return "cuda" if config.device != "cpu" and _num_gpus() else "cpu"


def claim_device(config: EngineConfig, rank: int) -> tuple[torch.device, int]:
    """The rank's device, and how many of this node's ranks draw on its memory."""
    if device_type(config) == "cpu":
        return torch.device("cpu"), config.ranks_per_node
    device = torch.device("cuda", rank % config.ranks_per_node % _num_gpus())
    torch.cuda.set_device(device)
    return device, len(range(device.index, config.ranks_per_node, _num_gpus()))


def kernels_class(config: EngineConfig) -> type[Kernels]:
    """Imports only the back end that is used."""
    on_gpu = device_type(config) == "cuda"
    if config.kernels == "reference":
        from oarlock_kernels.reference import ReferenceKernels

        return ReferenceKernels
    if config.kernels == "triton" or (config.kernels == "auto" and on_gpu):
        from oarlock_kernels.cuda import TritonKernels

        return TritonKernels
    if on_gpu:
        raise StartError("--kernels numba runs on a CPU only: add --device cpu.")
    from oarlock_kernels.cpu import NumbaKernels

    return NumbaKernels


def new_kernels(config: EngineConfig, device: torch.device, dtype: torch.dtype, progress: Tensor) -> Kernels:
    num_threads = config.num_threads or max(1, cpu_limit() // config.ranks_per_node)
    # The tuned kernels have threads of their own, with which torch's would fight for the cores.
    torch.set_num_threads(num_threads if config.kernels == "reference" else 1)
    return kernels_class(config)(device, dtype, progress, num_threads)


@cache
def _num_gpus() -> int:
    """Asks in a child, because even NVML leaves a thread behind, which a fork server must not have."""
    if not torch.backends.cuda.is_built():
        return 0
    if (child := os.fork()) == 0:
        count = 0
        try:
            count = torch.cuda.device_count()
        finally:
            os._exit(count)
    return max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
