"""Sampling without a sort: one program makes a few passes over one row of logits.

A row is read in tiles, and a lane is one place in the tile. A draw picks a lane by its mass and then a token
in that lane, so it needs noise for a few thousand candidates and not for the whole vocabulary.
Top-p is by rejection: a token outside the nucleus becomes the floor of the next draw.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import Gpu, ceil_div, pick, power_of_two, take_turn
from oarlock_kernels.ops import Draws

_MOST_LANES = 8192
_MASK_BLOCK = 2048
INFINITY = tl.constexpr(float("inf"))


def sample(gpu: Gpu, logits: Tensor, draws: Draws) -> Tensor:
    rows, vocabulary = logits.shape
    logits = logits.contiguous()  # only some steps' rows are padded, and another stride would compile again
    tokens = logits.new_empty(rows, dtype=torch.int32)
    lanes = min(power_of_two(vocabulary), _MOST_LANES)
    gpu.launch(
        _sample,
        (rows,),
        *(logits, draws.temperature, draws.min_p, draws.top_k, draws.top_p, draws.seeds, draws.positions),
        tokens,
        VOCABULARY=vocabulary,
        LANES=lanes,
        DEPTH=power_of_two(ceil_div(vocabulary, lanes)),
        num_warps=16,
    )
    return tokens


def keep_allowed(gpu: Gpu, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
    vocabulary = logits.shape[1]
    args = (logits, rows, bits, logits.stride(0), bits.stride(0))
    grid = (rows.shape[0], ceil_div(vocabulary, _MASK_BLOCK))
    gpu.launch(_keep_allowed, grid, *args, VOCABULARY=vocabulary, BLOCK=_MASK_BLOCK)


@triton.jit(do_not_specialize=["logits", "rows", "bits", "logits_stride", "bits_stride"])
def _keep_allowed(
    logits,
    rows,
    bits,
    logits_stride,
    bits_stride,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    take_turn(CHAINED)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    octets = tl.load(bits + tl.program_id(0) * bits_stride + ids // 8, ids < VOCABULARY, 255).to(tl.int32)
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    tl.store(logits + row * logits_stride + ids, -INFINITY, (octets >> ids % 8 & 1) == 0)


@triton.jit
def _load(row, ids, VOCABULARY: tl.constexpr):
    return tl.load(row + ids, ids < VOCABULARY, -INFINITY)


@triton.jit
def _order(x):
    """Integers that sort as the floats do, with both zeros alike."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _middle(low, high):
    return (low | high) - ((low ^ high) >> 1)  # rounds up, and cannot overflow


@triton.jit
def _top_k_floor(row, lane_peaks, k, VOCABULARY: tl.constexpr, LANES: tl.constexpr):
    """The `_order` that the k largest logits, and those that tie with them, reach."""
    orders = _order(lane_peaks)
    # The k-th largest of the lanes' peaks is a lower bound, and mostly the answer.
    low, high = tl.full((), -0x7F800000, tl.int32), tl.max(orders)
    while low < high:
        middle = _middle(low, high)
        count = tl.sum((orders >= middle).to(tl.int32))
        low, high = tl.where(count >= k, middle, low), tl.where(count > k, high, middle - (count < k))
    middle, high = low, tl.max(orders)
    while low < high:
        counts = tl.zeros((LANES,), tl.int32)
        for start in range(0, VOCABULARY, LANES):
            counts += _order(_load(row, start + tl.arange(0, LANES), VOCABULARY)) >= middle
        count = tl.sum(counts)
        low, high = tl.where(count >= k, middle, low), tl.where(count > k, high, middle - (count < k))
        middle = _middle(low, high)
    return low


@triton.jit
def _weights(logits, floor, peak, coldness, min_p):
    weights = tl.where(logits == peak, 1.0, tl.exp((logits - peak) * coldness))
    return tl.where((_order(logits) >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _lane_masses(row, floor, peak, coldness, min_p, VOCABULARY: tl.constexpr, LANES: tl.constexpr):
    masses = tl.zeros((LANES,), tl.float32)
    for start in range(0, VOCABULARY, LANES):
        masses += _weights(_load(row, start + tl.arange(0, LANES), VOCABULARY), floor, peak, coldness, min_p)
    return masses


@triton.jit
def _race(weights, seed, position, race):
    """An index drawn in proportion to `weights`: the first of exponential clocks with these rates to ring."""
    ids = tl.arange(0, weights.shape[0])
    zeros = tl.zeros_like(ids)
    bits, _, _, _ = tl.philox(seed, ids, zeros + position, zeros + race, zeros)
    uniform = (bits.to(tl.uint32, bitcast=True).to(tl.float32) + 0.5) * 2.0**-32
    # The winners have the smallest times, where 1 - uniform would round the difference between them away.
    times = tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(tl.maximum(1 - uniform, 1e-10)))
    return tl.argmax(weights / times, 0)


@triton.jit(do_not_specialize=["temperatures", "min_ps", "top_ks", "top_ps", "seeds", "positions"])
def _sample(
    logits,
    temperatures,
    min_ps,
    top_ks,
    top_ps,
    seeds,
    positions,
    tokens,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
):
    take_turn(CHAINED)
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCABULARY
    lanes = tl.arange(0, LANES)
    lane_peaks, lane_tokens = tl.full((LANES,), -INFINITY, tl.float32), lanes
    for start in range(0, VOCABULARY, LANES):
        tile = _load(row, start + lanes, VOCABULARY)
        tile = tl.where(tile == tile, tile, INFINITY)
        lane_tokens = tl.where(tile > lane_peaks, start + lanes, lane_tokens)
        lane_peaks = tl.maximum(tile, lane_peaks)
    peak = tl.max(lane_peaks)
    token = tl.min(tl.where(lane_peaks == peak, lane_tokens, VOCABULARY))

    temperature = tl.load(temperatures + index)
    if tl.abs(peak) == INFINITY:
        token = -1
    elif temperature > 0:
        coldness, min_p = 1 / temperature, tl.load(min_ps + index)
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        seed, position = tl.load(seeds + index), tl.load(positions + index)
        floor = tl.full((), -0x7F800000, tl.int32)
        if (top_k > 0) & (top_k < VOCABULARY):
            floor = _top_k_floor(row, lane_peaks, top_k, VOCABULARY, LANES)
        floor = tl.maximum(floor, 1 - 0x7F800000)  # above minus infinity
        masses = _lane_masses(row, floor, peak, coldness, min_p, VOCABULARY, LANES)
        nucleus = top_p * tl.sum(masses)
        race = 0
        while race >= 0:
            ids = _race(masses, seed, position, race) + tl.arange(0, DEPTH) * LANES
            candidates = _load(row, ids, VOCABULARY)
            depth = _race(_weights(candidates, floor, peak, coldness, min_p), seed, position, race + 1)
            token = pick(ids, tl.arange(0, DEPTH) == depth)
            drawn = tl.load(row + token)
            if (top_p < 1) & (drawn < peak):
                floor = _order(drawn) + 1
                masses = _lane_masses(row, floor, peak, coldness, min_p, VOCABULARY, LANES)
                race = tl.where(tl.sum(masses) < nucleus, -1, race + 2)
            else:
                race = -1
    tl.store(tokens + index, token)
