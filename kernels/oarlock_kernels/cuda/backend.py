"""The op interface on a GPU. With TRITON_INTERPRET=1 it also runs, slowly, on a CPU."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from triton.runtime.cache import triton_key

from oarlock_kernels.cuda import decode, experts, mamba, matmul, prefill, rotary, rows, sample
from oarlock_kernels.cuda.graphs import Graphs, Progress
from oarlock_kernels.cuda.launch import Gpu, ceil_div, power_of_two
from oarlock_kernels.ops import Batch, Draws, Heads, Kernels, Matrix

T = TypeVar("T")


class TritonKernels(Kernels):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, progress: Tensor, num_threads: int = 1
    ) -> None:
        super().__init__(device, dtype, progress, num_threads)
        self.activation_dtype = dtype
        self._gpu = Gpu.of(device)
        self._graphs = None
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)  # Triton launches on the current device
            self._graphs = Graphs(device)
        self._marks = Progress(self._gpu, device, progress)
        self._recording = False

    @classmethod
    def preload(cls) -> None:
        triton_key()  # part of every key of the compile cache: a hash of the whole compiler

    def pack(self, weight: Tensor) -> Matrix:
        return Matrix(weight.clone(memory_format=torch.contiguous_format), *weight.shape[-2:])

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return Matrix(torch.cat([gate, up], dim=-2).contiguous(), *gate.shape[-2:])

    def new_cache(self, num_blocks: int, block_size: int, heads: Heads) -> Tensor:
        shape = (num_blocks, heads.num_kv, 2, block_size, heads.dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int) -> Tensor:
        return rows.embed(self._gpu, token_ids, table.packed, first_id)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(self._gpu, x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(self._gpu, x, residual, weight, eps)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if x.shape[0] <= matmul.MAX_TOKENS:
            return matmul.skinny_product(self._gpu, x, weight, bias, False, self.dtype)
        return torch.nn.functional.linear(x, weight.packed, None if bias is None else bias.to(self.dtype))

    def gated_linear(self, x: Tensor, gate_up: Matrix) -> Tensor:
        if x.shape[0] <= matmul.MAX_TOKENS:
            return matmul.skinny_product(self._gpu, x, gate_up, None, True, self.dtype)
        return rows.activate(self._gpu, torch.nn.functional.linear(x, gate_up.packed))

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        if x.shape[0] <= matmul.MAX_TOKENS:
            return matmul.skinny_product(self._gpu, x, head, None, False, torch.float32)
        if self.dtype == torch.float32 or not x.is_cuda:  # only cuBLAS has `out_dtype`
            return torch.mm(x.float(), head.packed.T.float())
        return torch.mm(x, head.packed.T, out_dtype=torch.float32)

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> Tensor:
        rotary.rotate_and_cache(self._gpu, qkv, cache, heads, batch)
        out = qkv.new_empty(qkv.shape[0], heads.num_query * heads.dim)
        if batch.num_decodes:
            decode.attend_decodes(self._gpu, qkv, cache, out, heads, batch)
        if batch.num_decodes < qkv.shape[0]:
            prefill.attend_prompts(self._gpu, qkv, cache, out, heads, batch)
        return out

    def experts(
        self, x: Tensor, scores: Tensor, gate_up: Matrix, down: Matrix, top_k: int, renormalize: bool
    ) -> Tensor:
        return experts.experts(self._gpu, x, scores, gate_up, down, top_k, renormalize)

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, batch: Batch) -> Tensor:
        return mamba.causal_conv(self._gpu, x, weight, bias, state, batch)

    def selective_scan(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor,
        gate: Tensor,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        return mamba.selective_scan(self._gpu, (x, dt, b, c, gate), a, d, state, batch)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sample.sample(self._gpu, logits, draws)

    def keep_allowed(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        sample.keep_allowed(self._gpu, logits, rows, bits)

    def mark(self) -> None:
        # A recording sends its marks before each collective and at its end. Between those, nothing can
        # wait on another rank, so a lone rank pays for one kernel a step.
        self._marks.add()
        if not self._recording:
            self._marks.send()

    def call(self, function: Callable[[], object]) -> None:
        self._marks.send()
        function()

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        if self._graphs is None:
            return step

        def marked_step() -> T:
            result = step()
            self._marks.send()
            return result

        self._recording = True
        try:
            return self._graphs.record(marked_step)
        finally:
            self._recording = False

    def recorded_size(self, num_sequences: int) -> int:
        return power_of_two(num_sequences) if num_sequences <= 32 else 32 * ceil_div(num_sequences, 32)
