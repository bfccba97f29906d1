"""Products of a few tokens with a weight, whose time is that of reading the weight once."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from oarlock_kernels.cuda.launch import Gpu, ceil_div, power_of_two, silu
from oarlock_kernels.ops import Matrix

MAX_TOKENS = 32  # cuBLAS is as fast or faster above this


class Tiles(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int

    def constants(self, gpu: Gpu, weight: Matrix, gated: bool) -> dict[str, int]:
        """With no more stages than the card's shared memory holds."""
        stage_bytes = (self.tokens + self.rows * (1 + gated)) * self.columns * weight.packed.itemsize
        return {
            "ROWS": weight.rows,
            "COLUMNS": weight.columns,
            "GATED": gated,
            "TILE_TOKENS": self.tokens,
            "TILE_ROWS": self.rows,
            "TILE_COLUMNS": self.columns,
            "num_warps": self.warps,
            "num_stages": min(self.stages, gpu.shared_bytes // stage_bytes),
        }


@cache
def _choose_tiles(gpu: Gpu, tokens: int, rows: int, columns: int, gated: bool, itemsize: int) -> Tiles:
    if tokens == 1:
        width = min(2048, power_of_two(columns))
        return Tiles(1, min(64, 4096 // width), width, 4, 1)
    if rows >= 24 * gpu.multiprocessors:
        return Tiles(max(16, tokens), 64, 256 // itemsize, 4, 4 if gated else 6)
    return Tiles(max(16, tokens), 16, 512 // itemsize, 2, 4)  # tall tiles would leave most of the card idle


def skinny_product(
    gpu: Gpu, x: Tensor, weight: Matrix, bias: Tensor | None, gated: bool, dtype: torch.dtype
) -> Tensor:
    tokens = x.shape[0]
    out = x.new_empty(tokens, weight.rows, dtype=dtype)
    tiles = _choose_tiles(gpu, power_of_two(tokens), weight.rows, weight.columns, gated, x.itemsize)
    gpu.launch(
        _skinny_product,
        (ceil_div(weight.rows, tiles.rows),),
        *(x, weight.packed, bias, out, x.stride(0), tokens),
        **tiles.constants(gpu, weight, gated),
    )
    return out


@triton.jit
def tile_product(
    inputs,
    present,
    weight,
    rows,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """float32 [rows, tokens], from a pointer to each token's input. A gate's rows lie before the up rows."""
    columns = tl.arange(0, TILE_COLUMNS)
    inputs = inputs[None, :] + columns[:, None]
    # Rows past the end wrap around, which is cheaper than a mask. The caller drops their results.
    weights = weight + (rows % ROWS).to(tl.int64)[:, None] * COLUMNS + columns[None, :]
    total = tl.zeros((rows.shape[0], present.shape[0]), tl.float32)
    up = tl.zeros_like(total)
    for start in range(0, COLUMNS, TILE_COLUMNS):
        inside = (columns < COLUMNS - start) | (COLUMNS % TILE_COLUMNS == 0)
        x = tl.load(inputs + start, inside[:, None] & present[None, :], 0.0)
        tile = tl.load(weights + start, inside[None, :], 0.0)
        total = tl.dot(tile, x, total, input_precision="ieee")
        if GATED:
            tile = tl.load(weights + ROWS * COLUMNS + start, inside[None, :], 0.0)
            up = tl.dot(tile, x, up, input_precision="ieee")
    if GATED:
        total = silu(total) * up
    return total


@triton.jit
def _stream(weights, inside):
    return tl.load(weights, inside, 0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def _vector_product(
    x,
    weight,
    rows,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """`tile_product` for one token. Without tensor cores, tiles can be tiny and load the card evenly."""
    columns = tl.arange(0, TILE_COLUMNS)[None, :]
    weights = weight + (rows % ROWS).to(tl.int64)[:, None] * COLUMNS + columns
    total = tl.zeros((rows.shape[0], TILE_COLUMNS), tl.float32)
    up = tl.zeros_like(total)
    for start in range(0, COLUMNS, TILE_COLUMNS):
        inside = (columns < COLUMNS - start) | (COLUMNS % TILE_COLUMNS == 0)
        values = tl.load(x + start + columns, inside, 0.0).to(tl.float32)
        total += _stream(weights + start, inside) * values
        if GATED:
            up += _stream(weights + ROWS * COLUMNS + start, inside) * values
    result = tl.sum(total, 1)
    if GATED:
        result = silu(result) * tl.sum(up, 1)
    return result[:, None]


@triton.jit(do_not_specialize=["num_tokens"])
def _skinny_product(
    x,
    weight,
    bias,
    out,
    x_stride,
    num_tokens,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    if CHAINED:
        gdc_wait()
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    tokens = tl.arange(0, TILE_TOKENS)
    present = tokens < num_tokens
    if TILE_TOKENS == 1:
        total = _vector_product(x, weight, rows, ROWS, COLUMNS, GATED, TILE_COLUMNS)
    else:
        total = tile_product(x + tokens * x_stride, present, weight, rows, ROWS, COLUMNS, GATED, TILE_COLUMNS)
    if CHAINED:
        gdc_launch_dependents()  # not sooner, or the next kernels would wait in this one's place
    if bias is not None:
        total += tl.load(bias + rows % ROWS)[:, None]
    tl.store(out + tokens[None, :] * ROWS + rows[:, None], total, present[None, :] & (rows < ROWS)[:, None])
