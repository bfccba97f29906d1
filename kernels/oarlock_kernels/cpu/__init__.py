"""The CPU back end. `backend.NumbaKernels` launches the machine code that Numba compiles from `native`."""

from typing import TYPE_CHECKING, Any

from oarlock_kernels.cpu.library import preload

if TYPE_CHECKING:
    from oarlock_kernels.cpu.backend import NumbaKernels

__all__ = ["NumbaKernels", "preload"]


def __getattr__(name: str) -> Any:
    if name != "NumbaKernels":
        raise AttributeError(name)
    from oarlock_kernels.cpu import backend  # imports torch, which compiling does without

    return backend.NumbaKernels
