"""A mixture of experts in four kernels, with no count ever read by the host.

A pick is one of a token's `top_k` choices, numbered token * top_k + choice. Each expert has a queue of its
picks, and each program of a product takes one tile of one queue.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import Gpu, ceil_div, pick, power_of_two, take_turn
from oarlock_kernels.cuda.matmul import MAX_TOKENS, Tiles, tile_product
from oarlock_kernels.ops import Matrix

_SUM_BLOCK = 1024


def experts(
    gpu: Gpu, x: Tensor, scores: Tensor, gate_up: Matrix, down: Matrix, top_k: int, renormalize: bool
) -> Tensor:
    tokens, num_experts = scores.shape
    picks = tokens * top_k
    lengths = x.new_zeros(num_experts, dtype=torch.int32)
    queues = x.new_empty(num_experts, tokens, dtype=torch.int32)
    shares = scores.new_empty(picks)
    sizes = {"EXPERTS": num_experts, "PADDED_EXPERTS": power_of_two(num_experts)}
    args = (scores, lengths, queues, shares, scores.stride(0), tokens)
    gpu.launch(_route, (tokens,), *args, **sizes, TOP_K=top_k, RENORMALIZE=renormalize, num_warps=1)

    columns = 128 // x.itemsize
    tiles = Tiles(16, 64, 2 * columns, 4, 3) if tokens <= MAX_TOKENS else Tiles(64, 128, columns, 8, 3)
    most_tiles = min(picks, picks // tiles.tokens + num_experts)

    def product(inputs: Tensor, weight: Matrix, gated: bool) -> Tensor:
        out = x.new_empty(picks, weight.rows)
        gpu.launch(
            _grouped_product,
            (most_tiles * ceil_div(weight.rows, tiles.rows),),
            *(inputs, weight.packed, lengths, queues, out, inputs.stride(0), tokens),
            **sizes,
            **tiles.constants(gpu, weight, gated),
            PICKS_PER_INPUT=top_k if gated else 1,
        )
        return out

    results = product(product(x, gate_up, gated=True), down, gated=False)
    out = x.new_empty(tokens, down.rows)
    grid = (tokens, ceil_div(down.rows, _SUM_BLOCK))
    gpu.launch(_weighted_sum, grid, results, shares, out, TOP_K=top_k, WIDTH=down.rows, BLOCK=_SUM_BLOCK)
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _route(
    scores,
    lengths,
    queues,
    shares,
    scores_stride,
    num_tokens,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    take_turn(CHAINED)
    token = tl.program_id(0)
    ids = tl.arange(0, PADDED_EXPERTS)
    row = tl.load(scores + token * scores_stride + ids, ids < EXPERTS, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    # Even a row of NaNs must pick `top_k` different experts that exist, or a queue would overflow.
    left = tl.where(ids < EXPERTS, tl.where(weights >= 0, weights, 0.0), -1.0)
    choices = tl.full((PADDED_EXPERTS,), -1, tl.int32)
    for choice in range(TOP_K):
        best = ids == tl.argmax(left, 0)
        choices = tl.where(best, choice, choices)
        left = tl.where(best, -1.0, left)
    chosen = choices >= 0
    total = tl.sum(tl.where(chosen, weights, 0.0) if RENORMALIZE else weights)
    picks = token * TOP_K + choices
    tl.store(shares + picks, weights / total, chosen)
    places = tl.atomic_add(lengths + ids, 1, chosen, sem="relaxed")
    tl.store(queues + ids * num_tokens + places, picks, chosen)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_product(
    x,
    weight,
    lengths,
    queues,
    out,
    x_stride,
    num_tokens,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PICKS_PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    take_turn(CHAINED)
    row_tiles: tl.constexpr = (ROWS + TILE_ROWS - 1) // TILE_ROWS
    ids = tl.arange(0, PADDED_EXPERTS)
    queue_lengths = tl.load(lengths + ids, ids < EXPERTS, 0)
    programs = tl.cdiv(queue_lengths, TILE_TOKENS) * row_tiles
    before = tl.cumsum(programs, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        # Neighbouring programs share their weights, so that L2 serves all but the first.
        program = tl.program_id(0) - tl.sum(tl.where(before, programs, 0))
        length = pick(queue_lengths, ids == expert)
        token_tiles = tl.cdiv(length, TILE_TOKENS)
        places = program % token_tiles * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
        rows = program // token_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS)
        present = places < length
        picks = tl.load(queues + expert * num_tokens + places, present, 0).to(tl.int64)
        matrix = weight + expert.to(tl.int64) * ((2 if GATED else 1) * ROWS * COLUMNS)
        inputs = x + picks // PICKS_PER_INPUT * x_stride
        total = tile_product(inputs, present, matrix, rows, ROWS, COLUMNS, GATED, TILE_COLUMNS)
        tl.store(
            out + picks[None, :] * ROWS + rows[:, None], total, present[None, :] & (rows < ROWS)[:, None]
        )


@triton.jit
def _weighted_sum(
    results, shares, out, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        result = tl.load(results + (token * TOP_K + choice) * WIDTH + columns, columns < WIDTH)
        total += result.to(tl.float32) * tl.load(shares + token * TOP_K + choice)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
