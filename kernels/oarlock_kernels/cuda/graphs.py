"""CUDA graphs, and the progress counter that they write as they run."""

import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import Gpu, take_turn

T = TypeVar("T")


class Progress:
    """A count of marks that the device itself writes to host memory, so it stops when the device does."""

    def __init__(self, gpu: Gpu, device: torch.device, watched: Tensor) -> None:
        self._gpu = gpu
        self._watched = watched
        self._count = watched.to(device, copy=True)  # spares each mark a read over the bus
        self._unsent = 0
        if device.type == "cuda" and not watched.is_pinned():
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(watched.data_ptr(), watched.nbytes, 0))
            weakref.finalize(self, _unregister, watched).atexit = False

    def add(self) -> None:
        self._unsent += 1

    def send(self) -> None:
        if self._unsent:
            self._gpu.launch(_add_marks, (1,), self._count, self._watched, self._unsent, num_warps=1)
            self._unsent = 0


def _unregister(watched: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(watched.data_ptr())


class Graphs:
    """Records steps into one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # a pool whose graphs are all gone cannot be used again
        # cuBLAS makes its handle and each stream's workspace at their first use, which must not be recorded.
        with torch.cuda.stream(self._stream):
            square = torch.zeros(16, 16, device=device)
            torch.addmm(square[0], square, square)
            torch.mm(square, square)

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        # Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache.
        # NCCL's watchdog thread polls events meanwhile, which only the thread-local mode allows.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        self._graphs[:] = [graph]

        def replay() -> T:
            graph.replay()
            return result

        return replay


@triton.jit(do_not_specialize=["count", "watched", "marks"])
def _add_marks(count, watched, marks, CHAINED: tl.constexpr):
    take_turn(CHAINED)
    total = tl.load(count) + marks
    tl.store(count, total)
    tl.store(watched, total, cache_modifier=".wt")
