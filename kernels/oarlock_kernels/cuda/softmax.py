"""The inner loop of attention, which prefill and decode share: an online softmax over paged keys."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import power_of_two
from oarlock_kernels.ops import Heads

LOG2_E = tl.constexpr(math.log2(math.e))


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def padded_dim(heads: Heads) -> int:
    return max(16, power_of_two(heads.dim))


def constants(heads: Heads, cache: Tensor, tiles: Tiles) -> dict[str, float]:
    return {
        "QUERY_HEADS": heads.num_query,
        "KV_HEADS": heads.num_kv,
        "GROUP": heads.group_size,
        "DIM": heads.dim,
        "PADDED_DIM": padded_dim(heads),
        "SCALE": heads.scale,
        "WINDOW": heads.window,
        "SOFTCAP": heads.softcap,
        "BLOCK_SIZE": cache.shape[3],
        "TILE_QUERIES": tiles.queries,
        "TILE_KEYS": tiles.keys,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }


@triton.jit
def nothing_seen(q):
    """For each query: the weighted sum of values, the largest score (in bits), and the sum of weights."""
    peak = tl.full((q.shape[0],), -1e30, tl.float32)  # finite, so that a tile with no visible key is harmless
    return tl.zeros(q.shape, tl.float32), peak, tl.zeros_like(peak)


@triton.jit
def attend(
    seen,
    q,
    places,
    head_cache,
    block_table,
    start,
    stop,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Adds keys `start` to `stop` to what the queries at `places` have seen.

    Without MASKED, these must be whole tiles that every query sees.
    """
    total, peak, mass = seen
    dims = tl.arange(0, q.shape[1])[None, :]
    for first in range(start, stop, TILE_KEYS):
        keys = first + tl.arange(0, TILE_KEYS)
        written = (keys < stop) | (not MASKED)
        inside = written[:, None] & ((dims < DIM) | (q.shape[1] == DIM))
        blocks = tl.load(block_table + keys // BLOCK_SIZE, written, 0).to(tl.int64)
        rows = blocks * (KV_HEADS * 2 * BLOCK_SIZE) + keys % BLOCK_SIZE
        pointers = head_cache + rows[:, None] * DIM + dims
        scores = tl.dot(q, tl.trans(tl.load(pointers, inside, 0.0)), input_precision="ieee")
        if SOFTCAP > 0:
            scores = (1 - 2 / (1 + tl.exp(scores * (2 * SCALE / SOFTCAP)))) * (SOFTCAP / SCALE)  # tanh
        if MASKED:
            visible = written[None, :] & (keys[None, :] <= places[:, None])
            if WINDOW > 0:
                visible &= keys[None, :] > places[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        values = tl.load(pointers + BLOCK_SIZE * DIM, inside, 0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        mass = mass * decay + tl.sum(weights, 1)
        peak = new_peak
    return total, peak, mass
