"""Attention over the pages that `cache` writes.

The softmax is folded in over spans of keys at fixed positions, and a masked key adds an exact zero, so
a query's result does not depend on which other queries share its tile.
"""

import math

from oarlock_kernels.cpu.native import LANES, PANEL, TILE_ROWS
from oarlock_kernels.cpu.native.cache import page_index
from oarlock_kernels.cpu.native.language import (
    Bytes,
    Floats,
    Ints,
    Words,
    floats,
    jit,
    kernel,
    least,
    most,
    raw,
    run_item,
    words,
)
from oarlock_kernels.cpu.native.layout import (
    operand_bytes,
    pack_operand,
    store_operand,
    weight_bytes,
)
from oarlock_kernels.cpu.native.machine import tile
from oarlock_kernels.cpu.native.vectors import (
    LOG2_E,
    exp,
    exp2,
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_some,
)
from oarlock_kernels.cpu.target import SEGMENT

_SPAN = 256
_SCORES_STRIDE = _SPAN + 16  # keeps the rows in different sets of the L1 cache
_LOWEST = -3e38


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

    `state` is the query's weighted values [width], the sum of its weights [LANES], its top score [LANES].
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


@kernel
def attend(
    item: int,
    scratch: Words,
    dtype: int,
    qkv: Floats,
    qkv_stride: int,
    num_query: int,
    num_kv: int,
    group_size: int,
    group_offset: int,
    dim: int,
    width: int,
    cache: Bytes,
    block_shift: int,
    scale: float,
    window: int,
    softcap: float,
    query_starts: Ints,
    context_lens: Ints,
    seats: Ints,
    block_tables: Ints,
    tables_stride: int,
    num_tokens: int,
    num_decodes: int,
    head_items: int,
    prefill_items: int,
    item_tokens: int,
    rotate_and_cache: Words,  # that op, whose decodes are left to this one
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
    if sequence < num_decodes:  # its page is prefetched by now, and nothing else in the step reads it
        run_item(rotate_and_cache, (num_tokens - 1 - token) * num_kv + kv_head, scratch)
    table = block_tables + seats[sequence] * tables_stride
    window = window if window else position + tokens
    rows, size, state_size = tokens * heads, weight_bytes(dtype), width + 2 * LANES

    pages = scratch + 8
    scores = floats(pages + 4 * _SPAN // SEGMENT)
    weights = raw(scores + TILE_ROWS * _SCORES_STRIDE)
    states = floats(weights + operand_bytes(dtype, _SPAN))
    queries = raw(states + (rows + TILE_ROWS) * state_size)
    for row in range(rows):
        query = qkv + ((token + row // heads) * qkv_stride + (head + row % heads) * dim)
        to = queries + row // TILE_ROWS * operand_bytes(dtype, width)
        pack_operand(dtype, to, row % TILE_ROWS, query, dim, width)
        for i in range(0, state_size, LANES):
            store(states + (row * state_size + i), _LOWEST if i > width else 0.0)

    page_bytes, half_page = 2 * SEGMENT * width * size, SEGMENT * width * size
    first_key, last_key = most(position + 1 - window, 0), position + tokens - 1
    for span in range(first_key & -_SPAN, last_key + 1, _SPAN):
        # While it reads keys, a tile prefetches their values. While it reads values, it prefetches the
        # keys that this thread needs next: the next span's, or else the next decode's.
        next_table, next_head, next_span, next_last = table, kv_head, span + _SPAN, last_key
        if next_span > last_key and sequence < num_decodes:
            following = (sequence + 1) % num_decodes
            next_table = block_tables + seats[following] * tables_stride
            next_head = kv_head + (following == 0)
            next_span, next_last = 0, context_lens[following] - 1
        for i in range(_SPAN // SEGMENT + 1):
            key = least(most(span + i * SEGMENT, first_key), last_key)
            pages[2 * i] = (
                page_index(table[key >> block_shift], key, block_shift, kv_head, num_kv) * page_bytes
            )
            key = least(next_span + i * SEGMENT, next_last)
            pages[2 * i + 1] = (
                page_index(next_table[key >> block_shift], key, block_shift, next_head, num_kv) * page_bytes
            )

        for top in range(0, rows, TILE_ROWS):
            count = least(TILE_ROWS, rows - top)
            start = most(position + top // heads + 1 - window - span, 0) & -SEGMENT
            stop = least((position + (top + count - 1) // heads - span + SEGMENT) & -SEGMENT, _SPAN)
            if start >= stop:
                continue
            a = queries + top // TILE_ROWS * operand_bytes(dtype, width)
            second, step = 2 * LANES * size, 2 * SEGMENT * size
            for key in range(start, stop, PANEL):
                page = pages + 2 * key // SEGMENT
                keys, apart = cache + page[0], page[2] - page[0] if LANES == SEGMENT else second
                tile(dtype, count, width // SEGMENT, a, keys, apart, step, 8 * step,
                     keys + half_page, 8 * step, words(0), scores + key, _SCORES_STRIDE, False)  # fmt: skip
            for row in range(count):
                end = position + (top + row) // heads + 1 - span
                own, state = scores + row * _SCORES_STRIDE, states + (top + row) * state_size
                _fold_scores(
                    dtype, own, start, stop, end - window, end, scale, softcap, weights, row, state, width
                )
            segments, seen, step = (stop - start) // SEGMENT, pages + 2 * start // SEGMENT, 2 * PANEL * size
            for i in range(0, width, PANEL):
                keys, sums = cache + i * SEGMENT * size, states + (top * state_size + i)
                tile(dtype, count, segments, weights, keys + half_page, second, step, 0,
                     keys, 0, seen, sums, state_size, True)  # fmt: skip

    for row in range(rows):
        state = states + row * state_size
        result = out + ((token + row // heads) * num_query + head + row % heads) * dim
        share = splat(1.0 / lane_sum(load(state + width)))
        for i in range(0, dim, LANES):
            store_some(result + i, load(state + i) * share, dim - i)
