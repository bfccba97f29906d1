"""Routing for a mixture of experts. A pair is a token and one of its experts; `matmul` runs the pairs."""

import math

from oarlock_kernels.cpu.native import LANES
from oarlock_kernels.cpu.native.language import Floats, Ints, Words, floats, kernel, least
from oarlock_kernels.cpu.native.vectors import exp, fma, lane_max, load_some, splat, store_some


@kernel
def choose_experts(
    token: int,
    scratch: Words,
    scores: Floats,
    scores_stride: int,
    experts: int,
    top_k: int,
    renormalize: bool,
    choices: Ints,
    shares: Floats,
) -> None:
    """NaN scores choose valid experts all the same, with NaN shares."""
    row, left = scores + token * scores_stride, floats(scratch + 8)
    top = -math.inf
    for expert in range(experts):
        left[expert] = row[expert]
        top = row[expert] if row[expert] > top else top
    total = 0.0
    for pair in range(token * top_k, (token + 1) * top_k):
        best = 0
        for expert in range(experts):
            best = expert if left[expert] > left[best] else best
        choices[pair], shares[pair] = best, lane_max(exp(left[best] - top))
        total += shares[pair]
        left[best] = -math.inf
    for expert in range(0 if renormalize else experts):
        total += lane_max(exp(left[expert] - top))
    for pair in range(token * top_k, (token + 1) * top_k):
        shares[pair] /= total


@kernel
def sort_pairs(
    item: int,
    scratch: Words,
    choices: Ints,  # become each pair's row in the sorted order
    pairs: int,
    experts: int,
    block_rows: int,
    blocks: Ints,
    num_blocks: int,
) -> None:
    rows = scratch + 8
    for expert in range(experts):
        rows[expert] = 0
    for pair in range(pairs):
        rows[choices[pair]] += 1
    block = end = 0
    for expert in range(experts):
        rows[expert], end = end, end + rows[expert]
        for first in range(rows[expert], end, block_rows):
            entry = blocks + 3 * block
            entry[0], entry[1], entry[2] = expert, first, least(block_rows, end - first)
            block += 1
    for i in range(3 * block, 3 * num_blocks):
        blocks[i] = 0
    for pair in range(pairs):
        expert = choices[pair]
        choices[pair] = rows[expert]
        rows[expert] += 1


@kernel
def spread_pairs(
    token: int, scratch: Words, places: Ints, top_k: int, size: int, x: Floats, x_stride: int, out: Floats
) -> None:
    for pair in range(token * top_k, (token + 1) * top_k):
        for i in range(0, size, LANES):
            store_some(
                out + (places[pair] * size + i), load_some(x + (token * x_stride + i), size - i), size - i
            )


@kernel
def combine_pairs(
    token: int, scratch: Words, places: Ints, top_k: int, size: int, shares: Floats, y: Floats, out: Floats
) -> None:
    for i in range(0, size, LANES):
        total = splat(0.0)
        for pair in range(token * top_k, (token + 1) * top_k):
            total = fma(shares[pair], load_some(y + (places[pair] * size + i), size - i), total)
        store_some(out + (token * size + i), total, size - i)
