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

MAX_TOKENS = 64  # cuBLAS is faster above this


class Tiles(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int
    prefetch_bytes: int = 0  # of each row
    late: bool = False


@cache
def choose_tiles(gpu: Gpu, tokens: int, rows: int, columns: int, gated: bool, itemsize: int) -> Tiles:
    return Tiles(max(16, tokens), 32, max(16, min(256 // itemsize, power_of_two(columns))), 4, 4)


def skinny_product(
    gpu: Gpu, x: Tensor, weight: Matrix, bias: Tensor | None, gated: bool, dtype: torch.dtype
) -> Tensor:
    tokens = x.shape[0]
    out = x.new_empty(tokens, weight.rows, dtype=dtype)
    tiles = choose_tiles(gpu, power_of_two(tokens), weight.rows, weight.columns, gated, x.itemsize)
    gpu.launch(
        _skinny_product,
        (ceil_div(weight.rows, tiles.rows),),
        *(x, weight.packed, bias, out, x.stride(0), tokens),
        ROWS=weight.rows,
        COLUMNS=weight.columns,
        GATED=gated,
        TILE_TOKENS=tiles.tokens,
        TILE_ROWS=tiles.rows,
        TILE_COLUMNS=tiles.columns,
        PREFETCH_BYTES=tiles.prefetch_bytes,
        LATE=tiles.late,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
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
def vector_product(
    x,
    weight,
    rows,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    columns = tl.arange(0, TILE_COLUMNS)[None, :]
    weights = weight + (rows % ROWS).to(tl.int64)[:, None] * COLUMNS + columns
    total = tl.zeros((rows.shape[0], TILE_COLUMNS), tl.float32)
    up = tl.zeros_like(total)
    for start in range(0, COLUMNS, TILE_COLUMNS):
        inside = (columns < COLUMNS - start) | (COLUMNS % TILE_COLUMNS == 0)
        values = tl.load(x + start + columns, inside, 0.0).to(tl.float32)
        total += tl.load(weights + start, inside, 0.0, eviction_policy="evict_first").to(tl.float32) * values
        if GATED:
            up += (
                tl.load(weights + ROWS * COLUMNS + start, inside, 0.0, eviction_policy="evict_first").to(
                    tl.float32
                )
                * values
            )
    result = tl.sum(total, 1)
    if GATED:
        result = silu(result) * tl.sum(up, 1)
    return result[:, None]


@triton.jit
def _prefetch(
    weight, first_row, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr, BYTES: tl.constexpr
):
    """Starts to bring the first bytes of a tile's rows into L2, a piece for each of 128 threads."""
    piece_bytes: tl.constexpr = BYTES * TILE_ROWS // 128
    threads = tl.arange(0, 128)
    rows = ((first_row + threads % TILE_ROWS) % ROWS).to(tl.int64)
    addresses = (weight + rows * COLUMNS).to(tl.int64) + threads // TILE_ROWS * piece_bytes
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [addresses, tl.full((128,), piece_bytes, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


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
    PREFETCH_BYTES: tl.constexpr,
    LATE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    first_row = tl.program_id(0) * TILE_ROWS
    if CHAINED:
        # Memory stays busy with these weights while the small kernels before this one run.
        if PREFETCH_BYTES > 0:
            _prefetch(weight, first_row, ROWS, COLUMNS, TILE_ROWS, PREFETCH_BYTES)
            if GATED:
                _prefetch(weight + ROWS * COLUMNS, first_row, ROWS, COLUMNS, TILE_ROWS, PREFETCH_BYTES)
        gdc_wait()
        if not LATE:
            gdc_launch_dependents()
    rows = first_row + tl.arange(0, TILE_ROWS)
    tokens = tl.arange(0, TILE_TOKENS)
    present = tokens < num_tokens
    if TILE_TOKENS == 1:
        total = vector_product(x, weight, rows, ROWS, COLUMNS, GATED, TILE_COLUMNS)
    else:
        total = tile_product(x + tokens * x_stride, present, weight, rows, ROWS, COLUMNS, GATED, TILE_COLUMNS)
    if CHAINED and LATE:
        gdc_launch_dependents()
    if bias is not None:
        total += tl.load(bias + rows % ROWS)[:, None]
    tl.store(out + tokens[None, :] * ROWS + rows[:, None], total, present[None, :] & (rows < ROWS)[:, None])
