"""Kernels that treat each token's row by itself: the embedding, norms and the gated activation."""

import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import Gpu, ceil_div, power_of_two, silu, take_turn

_BLOCK = 1024


def embed(gpu: Gpu, token_ids: Tensor, table: Tensor, first_id: int) -> Tensor:
    rows, width = table.shape
    out = table.new_empty(token_ids.shape[0], width)
    grid = (out.shape[0], ceil_div(width, _BLOCK))
    gpu.launch(_embed, grid, token_ids, table, out, first_id, rows, WIDTH=width, BLOCK=_BLOCK)
    return out


def rms_norm(gpu: Gpu, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    block = power_of_two(width)
    warps = min(max(block // 512, 1), 16)
    args = (x, residual, weight, out, x.stride(0), eps)
    gpu.launch(_rms_norm, (tokens,), *args, WIDTH=width, BLOCK=block, num_warps=warps)
    return out


def activate(gpu: Gpu, gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    gpu.launch(
        _activate, (tokens * ceil_div(width, 2 * _BLOCK),), gate_up, out, WIDTH=width, BLOCK=2 * _BLOCK
    )
    return out


@triton.jit(do_not_specialize=["token_ids", "first_id", "rows"])
def _embed(
    token_ids, table, out, first_id, rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(token_ids + token).to(tl.int64) - first_id
    width = tl.where((row >= 0) & (row < rows), WIDTH, 0)
    values = tl.load(table + row * WIDTH + columns, columns < width, 0.0)
    tl.store(out + token * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _rms_norm(
    x, residual, weight, out, x_stride, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    scales = tl.load(weight + columns, inside)
    take_turn(CHAINED)
    row = tl.load(x + token * x_stride + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + token * WIDTH + columns, inside, 0.0).to(tl.float32)
        tl.store(residual + token * WIDTH + columns, row, inside)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(out + token * WIDTH + columns, row * scales, inside)


@triton.jit
def _activate(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    take_turn(CHAINED)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + columns, silu(gate) * up, columns < WIDTH)
