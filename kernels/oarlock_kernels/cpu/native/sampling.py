"""Sampling without a sort: each filter is a floor under the tokens' weights, found by bisection."""

import math

import numpy as np

from oarlock_kernels.cpu.native import LANES
from oarlock_kernels.cpu.native.language import (
    Bytes,
    Floats,
    Ints,
    Words,
    bits_float,
    float_bits,
    floats,
    jit,
    kernel,
    least,
    single,
)
from oarlock_kernels.cpu.native.vectors import (
    LOG2_E,
    exp2,
    first_lanes,
    if_bit,
    if_less,
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    splat,
    store,
)

_RUN = 256  # weights are summed in float32 over a run, and the runs in float64
_SMALLEST = 2.0**-60  # a lighter token, beside the heaviest one's 1, is beyond the reach of the noise


@jit
def _measure(weights: Floats, size: int, floor: float, by_count: bool) -> float:
    """The number or the sum of the weights that reach the floor."""
    total = 0.0
    for start in range(0, size, _RUN):
        run = splat(0.0)
        for i in range(start, least(start + _RUN, size), LANES):
            weight = load(weights + i)
            run += if_less(weight, floor, 0.0, splat(1.0) if by_count else weight)
        total += lane_sum(run)
    return total


@jit
def _raise_floor(
    weights: Floats, size: int, floor: float, needed: float, by_count: bool, spare: Floats
) -> float:
    """The highest floor, from `floor` up, that keeps the `needed` measure."""
    low, high = float_bits(floor), float_bits(1.0) + 1  # positive floats are in the order of their bits
    while high - low > 1:
        middle = (low + high) // 2
        if _measure(weights, size, bits_float(middle), by_count) < needed:
            high = middle
            continue
        low, floor = middle, bits_float(middle)
        if size > _RUN and 8 * _measure(weights, size, floor, True) < size:  # go on with the few that remain
            kept = 0
            for start in range(0, size, LANES):
                for i in range(start, start + LANES if lane_max(load(weights + start)) >= floor else 0):
                    spare[kept] = weights[i]
                    kept += weights[i] >= floor
            store(spare + kept, 0.0)
            weights, size = spare, kept
    return floor


@jit
def _noise(seed: int, position: int) -> int:
    """53 bits of SplitMix64, from a stream that the seed picks."""
    bits = np.uint64(seed)
    for count in (1, position + 1):
        bits += np.uint64(count) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
    return int(bits >> np.uint64(11))


@jit
def _first_largest(logits: Floats, size: int) -> int:
    top, best = single(-math.inf), -1
    for start in range(0, size, _RUN):
        tops, nans = splat(-math.inf), splat(0.0)
        for i in range(start, least(start + _RUN, size), LANES):
            value = first_lanes(size - i, load_some(logits + i, size - i), -math.inf)
            tops = maximum(tops, value)
            nans += if_less(value, math.inf, 0.0, 1.0)
        if lane_sum(nans):
            return -1
        if lane_max(tops) > top:
            top, best = lane_max(tops), start
    while best >= 0 and logits[best] != top:
        best += 1
    return best


@kernel
def sample(
    row: int,
    scratch: Words,
    all_logits: Floats,
    stride: int,
    size: int,
    temperature: Floats,
    min_p: Floats,
    top_k: Ints,
    top_p: Floats,
    seeds: Words,
    positions: Ints,
    out: Ints,
) -> None:
    logits = all_logits + row * stride
    out[row] = best = _first_largest(logits, size)
    if best < 0 or temperature[row] == 0:
        return
    weights = floats(scratch + 8)
    spare = weights + (size + LANES)
    top, heat = splat(logits[best]), splat(temperature[row])
    for i in range(0, size, LANES):
        weight = exp2((load_some(logits + i, size - i) - top) / heat * LOG2_E)
        store(weights + i, first_lanes(size - i, weight, 0.0))

    floor = single(min_p[row] if min_p[row] > _SMALLEST else _SMALLEST)
    if 0 < top_k[row] < size:
        floor = _raise_floor(weights, size, floor, top_k[row], True, spare)
    if top_p[row] < 1:
        floor = _raise_floor(
            weights, size, floor, top_p[row] * _measure(weights, size, floor, False), False, spare
        )

    left = _noise(seeds[row], positions[row]) * 2.0**-53 * _measure(weights, size, floor, False)
    for start in range(0, size, _RUN):
        run = _measure(weights + start, least(_RUN, size - start), floor, False)
        if left >= run:
            left -= run
            continue
        for token in range(start, least(start + _RUN, size)):
            if weights[token] >= floor and left >= 0:
                out[row] = token
                left -= weights[token]
        return


@kernel
def keep_allowed(
    item: int,
    scratch: Words,
    all_logits: Floats,
    stride: int,
    size: int,
    rows: Ints,
    bits: Bytes,
    bits_stride: int,
) -> None:
    logits, allowed = all_logits + rows[item] * stride, bits + item * bits_stride
    for i in range(0, size & -LANES, LANES):
        store(logits + i, if_bit(allowed + (i >> 3), load(logits + i), -math.inf))
    for i in range(size & -LANES, size):
        if not allowed[i >> 3] >> (i & 7) & 1:
            logits[i] = -math.inf
