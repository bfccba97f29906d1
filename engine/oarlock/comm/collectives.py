"""The collectives that a step uses, and their plain form on torch.distributed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from oarlock_kernels.ops import Kernels


class CollectiveError(RuntimeError):
    """A collective failed. This is a symptom: the cause is most likely on another rank."""


@contextmanager
def as_symptom() -> Iterator[None]:
    try:
        yield
    except (torch.AcceleratorError, torch.OutOfMemoryError):
        raise  # this rank's own device failed
    except RuntimeError as error:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().query()  # raises that, if the library has put it in its own words
        raise CollectiveError(str(error)) from error


class Collectives:
    """A group of one. Each collective marks progress first, so the rank that never entered it is behind."""

    transport = "none"
    recordable = True

    def __init__(self, kernels: Kernels, rank: int = 0, size: int = 1) -> None:
        self.kernels = kernels
        self.rank = rank
        self.size = size

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks of a contiguous tensor, which it may overwrite."""
        self.kernels.mark()
        return x

    def gather_columns(self, x: Tensor) -> Tensor:
        """[rows, n] from each rank, n the same on all -> [rows, size * n], whole on rank 0 at least."""
        self.kernels.mark()
        return x

    def broadcast(self, x: Tensor) -> None:
        """Overwrites a contiguous tensor with rank 0's."""
        self.kernels.mark()


class TorchCollectives(Collectives):
    def __init__(self, kernels: Kernels, backend: Any, transport: str) -> None:
        super().__init__(kernels, backend.rank(), backend.size())
        self.backend = backend
        self.transport = transport
        # gloo moves GPU tensors through the host, which a CUDA graph cannot hold.
        self.recordable = kernels.device.type == "cpu" or transport != "gloo"

    def all_reduce(self, x: Tensor) -> Tensor:
        if x.is_cuda or self.size == 2:
            self._run(lambda: self.backend.allreduce([x]))
        else:
            # gloo's ring adds in an order that depends on a value's place in the batch.
            parts = self._gather(x)
            self.kernels.call(lambda: _add_in_order(parts, x))
        return x

    def gather_columns(self, x: Tensor) -> Tensor:
        parts = self._gather(x)
        whole = x.new_empty(len(x), self.size, x.shape[1])
        self.kernels.call(lambda: whole.copy_(parts.transpose(0, 1)))
        return whole.flatten(1)

    def broadcast(self, x: Tensor) -> None:
        self._run(lambda: self.backend.broadcast(x, 0))

    def _gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty(self.size, *x.shape)
        self._run(lambda: self.backend.allgather([list(parts)], [x.contiguous()]))
        return parts

    def _run(self, start: Callable[[], Any]) -> None:
        def run() -> None:
            if not self.recordable:
                torch.cuda.synchronize()  # gloo would wait too, but it aborts on a CUDA error
            with as_symptom():
                start().wait()

        self.kernels.mark()
        self.kernels.call(run)


def _add_in_order(parts: Tensor, total: Tensor) -> None:
    total.copy_(parts[0])
    for part in parts[1:]:
        total.add_(part)
