"""The ops, as launches of the kernels in `native`. Activations are float32."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from oarlock_kernels.cpu.library import preload
from oarlock_kernels.cpu.tape import Launcher, reserve
from oarlock_kernels.cpu.target import BFLOAT16, FLOAT16, FLOAT32, PLANES, SCRATCH_BYTES, SEGMENT
from oarlock_kernels.ops import Batch, Draws, Heads, Kernels, Matrix

T = TypeVar("T")

_DTYPES = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
_BLOCK_ROWS = 96  # of activations, which stay in a core's L2 cache while the weights stream past
_ATTENTION_ROWS = 48
_ITEM_VALUES = 4096  # less work than this is not worth handing to another thread
_ITEM_CHANNELS = 64
_MAX_VOCABULARY = SCRATCH_BYTES // 8 - 1024
_MAX_COLUMNS = SCRATCH_BYTES // 4 // 32 - 256


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class NumbaKernels(Kernels):
    activation_dtype = torch.float32

    def __init__(
        self, device: torch.device, dtype: torch.dtype, progress: Tensor, num_threads: int = 1
    ) -> None:
        super().__init__(device, dtype, progress, num_threads)
        library = preload()
        self.target = library.target
        self.launcher = Launcher(library, num_threads)
        self._launch, self._empty = self.launcher.launch, self.launcher.empty
        self._dtype = _DTYPES[dtype]

    @classmethod
    def preload(cls) -> None:
        preload()

    def pack(self, weight: Tensor) -> Matrix:
        return self._pack([weight])

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self._pack([gate, up])

    def _pack(self, parts: list[Tensor]) -> Matrix:
        *stack, rows, columns = parts[0].shape
        if columns > _MAX_COLUMNS:
            raise ValueError(f"A weight has {columns} columns; the CPU kernels take {_MAX_COLUMNS}.")
        assert all(part.dtype == self.dtype and part.shape == parts[0].shape for part in parts)
        gated = len(parts) == 2
        panels, panel_size = self._panels(rows, gated), _ceil_div(columns, SEGMENT) * 2 * self.target.panel
        # Planes a power of two apart would compete for the same sets of every cache.
        plane_size = (panels | 1) * panel_size + 512 // self.dtype.itemsize
        packed = torch.empty(*stack, PLANES, plane_size, dtype=self.dtype)
        packed[..., panels * panel_size :] = 0
        sources = [part.contiguous() for part in parts]
        shape = (rows, columns, panels, plane_size)
        self._launch(
            "pack", math.prod(stack) * panels, self._dtype, sources[0], sources[-1], gated, *shape, packed
        )
        return Matrix(packed, rows, columns)

    def _panels(self, rows: int, gated: bool) -> int:
        return _ceil_div(rows, self.target.lanes if gated else self.target.panel)

    def new_cache(self, num_blocks: int, block_size: int, heads: Heads) -> Tensor:
        width = _ceil_div(heads.dim, self.target.panel) * self.target.panel
        shape = (num_blocks, heads.num_kv, block_size, 2, width)
        return reserve(math.prod(shape) * self.dtype.itemsize, huge=True).view(self.dtype).view(shape)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int) -> Tensor:
        out = self._empty(len(token_ids), table.columns)
        rows = (table.packed, table.packed.shape[-1], table.rows, table.columns)
        self._launch("embed", len(out), self._dtype, token_ids, first_id, *rows, out)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, 0, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, residual, residual.stride(0), weight, eps)

    def _norm(self, x: Tensor, residual: Tensor | None, stride: int, weight: Tensor, eps: float) -> Tensor:
        rows, size = x.shape
        out = self._empty(rows, size)
        item_rows = _ceil_div(_ITEM_VALUES, size)
        inputs = (x, x.stride(0), residual, stride, weight, float(eps))
        self._launch("rms_norm", _ceil_div(rows, item_rows), item_rows, rows, size, *inputs, out)
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return self._matmul(x, weight, bias=bias)

    def gated_linear(self, x: Tensor, gate_up: Matrix) -> Tensor:
        return self._matmul(x, gate_up, gated=True)

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        return self._matmul(x, head)

    def _block_rows(self, depth: int) -> int:
        fitting = SCRATCH_BYTES // (4 * depth + 1024)
        return min(_BLOCK_ROWS, fitting - fitting % self.target.tile_rows)

    def _matmul(
        self,
        x: Tensor,
        weight: Matrix,
        gated: bool = False,
        bias: Tensor | None = None,
        blocks: Tensor | None = None,
    ) -> Tensor:
        rows, depth = x.shape
        assert depth == weight.columns and x.dtype == torch.float32
        out = self._empty(rows, weight.rows)
        block_rows, panels = self._block_rows(depth), self._panels(weight.rows, gated)
        items = panels * (_ceil_div(rows, block_rows) if blocks is None else len(blocks))
        left = (x, x.stride(0), rows, depth, block_rows, blocks)
        right = (weight.packed, weight.packed.shape[-1] * self.dtype.itemsize, panels, gated, bias)
        self._launch("matmul", items, self._dtype, *left, *right, out, weight.rows)
        return out

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> Tensor:
        tokens = qkv.shape[0]
        _, _, block_size, _, width = cache.shape
        block_shift = block_size.bit_length() - 1
        groups = (heads.num_query, heads.num_kv, heads.group_size, heads.group_offset)
        shared = (self._dtype, qkv, qkv.stride(0), *groups, heads.dim, width, cache, block_shift)
        places = (batch.slots, tokens, batch.positions, batch.positions.stride(0))
        rotary = (heads.rotary.cos_sin, heads.rotary.axes) if heads.rotary else (None, None)
        norms = (heads.query_norm, heads.key_norm, float(heads.norm_eps))
        prefilled = (tokens - batch.num_decodes) * heads.num_kv
        caching = self._launch("rotate_and_cache", prefilled, *shared, *places, *rotary, *norms)

        out = self._empty(tokens, heads.num_query * heads.dim)
        item_tokens = _ceil_div(_ATTENTION_ROWS, heads.group_size)
        prefill_items = _ceil_div(batch.max_query_len, item_tokens)
        head_items = batch.num_decodes + (batch.seats.shape[0] - batch.num_decodes) * prefill_items
        scoring = (float(heads.scale), heads.window, float(heads.softcap))
        tables = (*_sequences(batch), batch.block_tables, batch.block_tables.stride(0))
        items = (tokens, batch.num_decodes, head_items, prefill_items, item_tokens)
        self._launch("attend", heads.num_kv * head_items, *shared, *scoring, *tables, *items, caching, out)
        return out

    def experts(
        self, x: Tensor, scores: Tensor, gate_up: Matrix, down: Matrix, top_k: int, renormalize: bool
    ) -> Tensor:
        (tokens, size), experts = x.shape, scores.shape[1]
        pairs = tokens * top_k
        block_rows = self._block_rows(max(size, down.columns))
        places, shares = self._empty(tokens, top_k, torch.int32), self._empty(tokens, top_k)
        blocks = self._empty(min(experts, pairs) + pairs // block_rows, 3, torch.int32)
        spread, out = self._empty(pairs, size), self._empty(tokens, down.rows)
        self._launch(
            "choose_experts", tokens, scores, scores.stride(0), experts, top_k, renormalize, places, shares
        )
        self._launch("sort_pairs", 1, places, pairs, experts, block_rows, blocks, len(blocks))
        self._launch("spread_pairs", tokens, places, top_k, size, x, x.stride(0), spread)
        y = self._matmul(self._matmul(spread, gate_up, gated=True, blocks=blocks), down, blocks=blocks)
        self._launch("combine_pairs", tokens, places, top_k, down.rows, shares, y, out)
        return out

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, batch: Batch) -> Tensor:
        assert weight.is_contiguous()
        return self._recur("causal_conv", state, batch, len(x), x, x.stride(0), weight, bias)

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
        assert a.is_contiguous()
        strided: list[Tensor | int] = [word for t in (x, dt, b, c, gate) for word in (t, t.stride(0))]
        return self._recur("selective_scan", state, batch, len(x), *strided, a, d)

    def _recur(self, kernel: str, state: Tensor, batch: Batch, tokens: int, *inputs: Tensor | int) -> Tensor:
        _, size, channels = state.shape
        out = self._empty(tokens, channels)
        items = len(batch.seats) * _ceil_div(channels, _ITEM_CHANNELS)
        self._launch(kernel, items, _ITEM_CHANNELS, channels, *_sequences(batch), state, size, out, *inputs)
        return out

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows, size = logits.shape
        if size > _MAX_VOCABULARY:
            raise ValueError(f"The vocabulary has {size} tokens; the CPU kernels take {_MAX_VOCABULARY}.")
        out = self._empty(rows, 1, torch.int32)
        filters = (draws.temperature, draws.min_p, draws.top_k, draws.top_p)
        self._launch(
            "sample", rows, logits, logits.stride(0), size, *filters, draws.seeds, draws.positions, out
        )
        return out.view(rows)

    def keep_allowed(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        self._launch(
            "keep_allowed", len(rows), logits, logits.stride(0), logits.shape[1], rows, bits, bits.stride(0)
        )

    def mark(self) -> None:
        self._launch("mark", 1, self.progress)

    def call(self, function: Callable[[], object]) -> None:
        self.launcher.call(function)

    def run(self, step: Callable[[], T]) -> T:
        return self.record(step)()

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        return self.launcher.record(step)


def _sequences(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    return batch.query_starts, batch.context_lens, batch.seats
