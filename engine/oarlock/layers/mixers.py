"""The layers that carry information between tokens, and so keep something for each sequence."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from oarlock.comm.collectives import Collectives
from oarlock_kernels.ops import Batch, Heads, Kernels, Matrix


def kv_block_bytes(heads: Heads, block_size: int, kernels: Kernels) -> int:
    return kernels.new_cache(1, block_size, heads).nbytes  # a back end may pad each head


@dataclass
class Attention:
    """This rank's query heads, and every KV head that they read."""

    comm: Collectives
    heads: Heads
    qkv: Matrix
    qkv_bias: Tensor | None
    out: Matrix
    out_bias: Tensor | None  # on one rank only, since the ranks' results are added
    cache: Tensor = field(init=False)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops = self.comm.kernels
        x = ops.attention(ops.linear(x, self.qkv, self.qkv_bias), self.cache, self.heads, batch)
        return self.comm.all_reduce(ops.linear(x, self.out, self.out_bias))

    def cache_bytes(self, block_size: int) -> tuple[int, int]:
        return kv_block_bytes(self.heads, block_size, self.comm.kernels), 0

    def allocate_cache(self, num_blocks: int, block_size: int, num_seats: int) -> None:
        self.cache = self.comm.kernels.new_cache(num_blocks, block_size, self.heads)


@dataclass
class Mamba:
    """This rank's channels of a selective state-space layer."""

    comm: Collectives
    x_gate: Matrix
    x_gate_bias: Tensor | None
    conv: Tensor  # [width, channels]
    conv_bias: Tensor
    selection: Matrix  # to the step size's low-rank form, B and C
    selection_norms: list[Tensor] | None  # Jamba norms each of the three
    norm_eps: float
    dt: Matrix
    dt_bias: Tensor
    a: Tensor  # [state size, channels]
    d: Tensor
    out: Matrix
    out_bias: Tensor | None
    conv_state: Tensor = field(init=False)
    scan_state: Tensor = field(init=False)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops = self.comm.kernels
        x, gate = ops.linear(x, self.x_gate, self.x_gate_bias).chunk(2, dim=1)
        x = ops.causal_conv(x, self.conv, self.conv_bias, self.conv_state, batch)
        selection = self.comm.all_reduce(ops.linear(x, self.selection))
        dt, b, c = selection.split([self.dt.columns, len(self.a), len(self.a)], dim=1)
        if self.selection_norms:
            parts = zip((dt, b, c), self.selection_norms, strict=True)
            dt, b, c = (ops.rms_norm(part, weight, self.norm_eps) for part, weight in parts)
        dt = ops.linear(dt, self.dt, self.dt_bias)
        x = ops.selective_scan(x, dt, self.a, b, c, self.d, gate, self.scan_state, batch)
        return self.comm.all_reduce(ops.linear(x, self.out, self.out_bias))

    def cache_bytes(self, block_size: int) -> tuple[int, int]:
        return 0, self.conv[1:].nbytes + self.a.nbytes

    def allocate_cache(self, num_blocks: int, block_size: int, num_seats: int) -> None:
        self.conv_state = torch.empty(num_seats, *self.conv[1:].shape, device=self.a.device)
        self.scan_state = torch.empty(num_seats, *self.a.shape, device=self.a.device)
