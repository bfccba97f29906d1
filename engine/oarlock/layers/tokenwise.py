"""The layers that treat each token alone."""

from dataclasses import dataclass

from torch import Tensor

from oarlock.comm.collectives import Collectives
from oarlock_kernels.ops import Kernels, Matrix


@dataclass
class Norm:
    kernels: Kernels
    weight: Tensor
    eps: float

    def __call__(self, update: Tensor | None, residual: Tensor) -> Tensor:
        """Adds the last layer's output, if any, to the residual stream, and returns the stream's RMS norm."""
        if update is None:
            return self.kernels.rms_norm(residual, self.weight, self.eps)
        return self.kernels.add_rms_norm(update, residual, self.weight, self.eps)


@dataclass
class MLP:
    """This rank's share of the inner width."""

    comm: Collectives
    gate_up: Matrix
    down: Matrix

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.comm.kernels
        return self.comm.all_reduce(ops.linear(ops.gated_linear(x, self.gate_up), self.down))


@dataclass
class MoE:
    """This rank's share of every expert's inner width, so the ranks' load is even whatever the routing."""

    comm: Collectives
    router: Matrix
    gate_up: Matrix
    down: Matrix
    top_k: int
    renormalize: bool

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.comm.kernels
        scores = ops.logits(x, self.router)
        x = ops.experts(x, scores, self.gate_up, self.down, self.top_k, self.renormalize)
        return self.comm.all_reduce(x)


@dataclass
class Vocabulary:
    """This rank's rows of the embedding and of the head. Zero rows pad the last rank's to the same number."""

    comm: Collectives
    size: int
    table: Matrix
    head: Matrix

    def embed(self, token_ids: Tensor) -> Tensor:
        first_id = self.comm.rank * self.table.rows
        return self.comm.all_reduce(self.comm.kernels.embed(token_ids, self.table, first_id))

    def logits(self, x: Tensor) -> Tensor:
        return self.comm.gather_columns(self.comm.kernels.logits(x, self.head))[:, : self.size]
