"""Paged attention. The cache is [block, KV head, block_size / SEGMENT, 2, SEGMENT * width].

So a page holds SEGMENT tokens of one head: their keys as the `b` of `machine.tile` with k over the head's
dimensions, then their values as a `b` with k over the tokens. `width` is the head's size, padded to panels.

The softmax is folded in over spans of keys at fixed positions, and a masked key adds an exact zero, so
a query's result does not depend on which other queries share its tile.
"""

import math

from oarlock_kernels.cpu.native import LANES, PANEL, TILE_ROWS
from oarlock_kernels.cpu.native.language import (
    Bytes,
    Floats,
    Ints,
    Words,
    address,
    ceil_div,
    floats,
    halves,
    ints,
    jit,
    kernel,
    least,
    most,
    prefetch,
    raw,
    words,
)
from oarlock_kernels.cpu.native.layout import (
    operand_bytes,
    pack_operand,
    store_as,
    store_operand,
    weight_bytes,
    weight_index,
)
from oarlock_kernels.cpu.native.machine import tile
from oarlock_kernels.cpu.native.rows import normalize
from oarlock_kernels.cpu.native.vectors import (
    LOG2_E,
    exp,
    exp2,
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    splat,
    store,
    store_some,
)
from oarlock_kernels.cpu.target import BFLOAT16, FLOAT32, SEGMENT

_SPAN = 256
_SCORES_STRIDE = _SPAN + 16  # keeps the rows in different sets of the L1 cache
_LOWEST = -3e38


@jit
def _scatter(dtype: int, source: Floats, size: int, width: int, spare: Bytes, to: Bytes, by_k: bool) -> None:
    """Writes one token's key (`by_k`) or value into a page, with zeros from `size` on."""
    for i in range(0, width, LANES):
        store_as(dtype, spare + i * weight_bytes(dtype), load_some(source + i, size - i))
    stride = SEGMENT if by_k else 2 if dtype == BFLOAT16 else 1
    if dtype == FLOAT32 or (dtype == BFLOAT16 and by_k):
        for i in range(width * weight_bytes(dtype) // 4):
            ints(to)[i * stride] = ints(spare)[i]
    else:
        for i in range(width):
            halves(to)[i * stride] = halves(spare)[i]


@kernel
def rotate_and_cache(
    token: int,
    scratch: Words,
    dtype: int,
    qkv: Floats,
    qkv_stride: int,
    num_query: int,
    num_kv: int,
    dim: int,
    width: int,
    cache: Bytes,
    block_size: int,
    slots: Ints,
    num_tokens: int,
    positions: Ints,
    positions_stride: int,
    cos_sin: Floats,  # or null, as may be the norms
    axes: Ints,
    query_norm: Floats,
    key_norm: Floats,
    eps: float,
) -> None:
    row = qkv + token * qkv_stride
    half = dim // 2
    angles = floats(scratch + 8)
    if address(cos_sin):
        for i in range(half):
            entry = cos_sin + (positions[axes[i] * positions_stride + token] * dim + i)
            angles[i], angles[half + i] = entry[0], entry[half]
    for head in range(num_query + num_kv):
        x = row + head * dim
        norm = query_norm if head < num_query else key_norm
        if address(norm):
            normalize(x, norm, eps, x, dim)
        for i in range(0, half if address(cos_sin) else 0, LANES):
            cos, sin = load(angles + i), load(angles + (half + i))
            low, high = load_some(x + i, half - i), load_some(x + (half + i), half - i)
            store_some(x + i, low * cos - high * sin, half - i)
            store_some(x + (half + i), high * cos + low * sin, half - i)

    slot = slots[token]
    place = slot % SEGMENT
    # `attend` multiplies whole pages of values. So when a page is begun, its sequence's last token in
    # this step clears the rest: a weight of zero would not hide a NaN.
    begun = token >= place and slots[token - place] == slot - place
    is_last = token + 1 == num_tokens or slots[token + 1] != slot + 1
    size, spare = weight_bytes(dtype), raw(angles)
    for head in range(num_kv):
        page = (slot // block_size * num_kv + head) * block_size + slot % block_size - place
        keys = cache + 2 * page * width * size
        key = row + (num_query + head) * dim
        _scatter(dtype, key, dim, width, spare, keys + weight_index(dtype, 0, place, SEGMENT) * size, True)
        for later in range(place, SEGMENT if begun and is_last else place + 1):
            to = keys + (SEGMENT * width + weight_index(dtype, later, 0, width)) * size
            _scatter(dtype, key + num_kv * dim, dim if later == place else 0, width, spare, to, False)


@jit
def _fold_scores(
    dtype: int,
    scores: Floats,
    start: int,
    stop: int,
    first: int,
    end: int,
    scale: float,
    softcap: float,
    weights: Bytes,
    row: int,
    state: Floats,
    width: int,
) -> None:
    """Turns scores[start:stop] into a row of `weights`, for a query that sees [first, end) of them.

    `state` is the query's weighted values [width], then the sum of its weights and its top score, a vector each.
    """
    if softcap:
        for i in range(start, stop, LANES):
            store(scores + i, 1.0 - 2.0 / (1.0 + exp(load(scores + i) * (2.0 * scale / softcap))))
        scale = softcap
    for i in range(start, least(first, stop), LANES):
        store(scores + i, first_lanes(first - i, -math.inf, load(scores + i)))
    for i in range(most(end & -LANES, start), stop, LANES):
        store(scores + i, first_lanes(end - i, load(scores + i), -math.inf))
    old_top = tops = load(state + (width + LANES))
    for i in range(start, stop, SEGMENT):
        tops = maximum(tops, maximum(load(scores + i), load(scores + (i + SEGMENT - LANES))))
    top, factor = splat(lane_max(tops)), splat(scale * LOG2_E)
    shrink = exp2((old_top - top) * factor)
    for i in range(0, width, LANES):
        store(state + i, load(state + i) * shrink)
    total = splat(0.0)
    for i in range(start, stop, LANES):
        weight = exp2((load(scores + i) - top) * factor)
        total += weight
        store_operand(dtype, weights, row, i - start, weight)
    store(state + width, fma(load(state + width), shrink, total))
    store(state + (width + LANES), top)


@jit
def _score(
    dtype: int,
    rows: int,
    queries: Bytes,
    width: int,
    cache: Bytes,
    pages: Words,
    start: int,
    stop: int,
    cold: bool,
    scores: Floats,
) -> None:
    size = weight_bytes(dtype)
    for key in range(start, stop, PANEL):
        page = pages + key // SEGMENT
        for later in range(PANEL // SEGMENT if cold else 0):
            for line in range(0, 2 * SEGMENT * width * size, 64):
                prefetch(cache + (page[PANEL // SEGMENT + later] + line))
        second = page[1] - page[0] if LANES == SEGMENT else weight_index(dtype, 0, LANES, SEGMENT) * size
        keys, step, to = cache + page[0], 2 * SEGMENT * size, scores + key
        tile(
            dtype,
            rows,
            width // SEGMENT,
            queries,
            keys,
            second,
            step,
            words(0),
            keys,
            0,
            to,
            _SCORES_STRIDE,
            False,
        )


@kernel
def attend(
    item: int,
    scratch: Words,
    dtype: int,
    qkv: Floats,
    qkv_stride: int,
    num_query: int,
    num_kv: int,
    dim: int,
    width: int,
    cache: Bytes,
    block_size: int,
    group_size: int,
    group_offset: int,
    scale: float,
    window: int,
    softcap: float,
    query_starts: Ints,
    context_lens: Ints,
    seats: Ints,
    block_tables: Ints,
    tables_stride: int,
    num_decodes: int,
    head_items: int,
    prefill_items: int,
    item_tokens: int,
    out: Floats,
) -> None:
    """An item is up to `item_tokens` of one sequence, for the query heads of one KV head."""
    kv_head, sequence, skipped = item // head_items, item % head_items, 0
    if sequence >= num_decodes:
        skipped = (sequence - num_decodes) % prefill_items * item_tokens
        sequence = num_decodes + (sequence - num_decodes) // prefill_items
    token = query_starts[sequence] + skipped
    position = context_lens[sequence] - (query_starts[sequence + 1] - token)
    tokens = least(item_tokens, query_starts[sequence + 1] - token)
    head = most(kv_head * group_size - group_offset, 0)
    heads = least((kv_head + 1) * group_size - group_offset, num_query) - head
    if tokens <= 0 or heads <= 0:
        return
    table = block_tables + seats[sequence] * tables_stride
    window = window if window else position + tokens
    rows, size, state_size = tokens * heads, weight_bytes(dtype), width + 2 * LANES

    pages = scratch + 8
    scores = floats(pages + 2 * _SPAN // SEGMENT)
    weights = raw(scores + TILE_ROWS * _SCORES_STRIDE)
    states = floats(weights + operand_bytes(dtype, _SPAN))
    queries = raw(states + rows * state_size)
    for row in range(rows):
        query = qkv + ((token + row // heads) * qkv_stride + (head + row % heads) * dim)
        to = queries + row // TILE_ROWS * operand_bytes(dtype, width)
        pack_operand(dtype, to, row % TILE_ROWS, query, dim, width)
        for i in range(0, state_size, LANES):
            store(states + (row * state_size + i), _LOWEST if i > width else 0.0)

    first_key, last_key = most(position + 1 - window, 0), position + tokens - 1
    for span in range(first_key & -_SPAN, last_key + 1, _SPAN):
        for i in range((_SPAN + 2 * PANEL) // SEGMENT):
            key = least(most(span + i * SEGMENT, first_key), last_key) & -SEGMENT
            page = (table[key // block_size] * num_kv + kv_head) * block_size + (key & (block_size - 1))
            pages[i] = 2 * page * width * size
        for top in range(0, rows, TILE_ROWS):
            count = least(TILE_ROWS, rows - top)
            start = most(position + top // heads + 1 - window - span, 0) & -SEGMENT
            stop = least((position + (top + count - 1) // heads - span + SEGMENT) & -SEGMENT, _SPAN)
            if start >= stop:
                continue
            tile_queries = queries + top // TILE_ROWS * operand_bytes(dtype, width)
            _score(dtype, count, tile_queries, width, cache, pages, start, stop, top == 0, scores)
            for row in range(count):
                end = position + (top + row) // heads + 1 - span
                own, state = scores + row * _SCORES_STRIDE, states + (top + row) * state_size
                _fold_scores(
                    dtype, own, start, stop, end - window, end, scale, softcap, weights, row, state, width
                )
            second, step = weight_index(dtype, 0, LANES, width) * size, 2 * width * size
            segments, seen = (stop - start) // SEGMENT, pages + start // SEGMENT
            for i in range(0, width, PANEL):
                values = cache + (SEGMENT * width + weight_index(dtype, 0, i, width)) * size
                sums = states + (top * state_size + i)
                tile(
                    dtype,
                    count,
                    segments,
                    weights,
                    values,
                    second,
                    step,
                    seen,
                    weights,
                    0,
                    sums,
                    state_size,
                    True,
                )

    for row in range(rows):
        state = states + row * state_size
        result = out + ((token + row // heads) * num_query + head + row % heads) * dim
        share = splat(1.0 / lane_sum(load(state + width)))
        for i in range(0, dim, LANES):
            store_some(result + i, load(state + i) * share, dim - i)
