"""x @ weight.T on packed weights. An item is one block of x's rows times one panel of the weight.

A weight is [plane, panel, segment] steps of `machine.tile`, each of a segment's steps in a plane of its own.
So a thread reads eight long runs of memory at once, which is up to half as fast again as reading one.
"""

from oarlock_kernels.cpu.native import LANES, PANEL, TILE_ROWS
from oarlock_kernels.cpu.native.language import (
    Bytes,
    Floats,
    Ints,
    Words,
    address,
    ceil_div,
    copy_bytes,
    floats,
    halves,
    ints,
    kernel,
    least,
    raw,
    words,
)
from oarlock_kernels.cpu.native.layout import operand_bytes, pack_operand, weight_bytes, weight_index
from oarlock_kernels.cpu.native.machine import tile
from oarlock_kernels.cpu.native.vectors import load, load_some, silu, store_some
from oarlock_kernels.cpu.target import BFLOAT16, FLOAT16, PLANES, SEGMENT

_PREFETCH_SEGMENTS = 4


@kernel
def pack(
    item: int,
    scratch: Words,
    dtype: int,
    first: Bytes,
    second: Bytes,
    gated: bool,  # a panel is LANES rows of `first`, then the same rows of `second`
    rows: int,
    depth: int,
    panels: int,
    plane_size: int,
    out: Bytes,
) -> None:
    expert, panel, size = item // panels, item % panels, weight_bytes(dtype)
    segments = ceil_div(depth, SEGMENT)
    padded = raw(scratch + 8)
    for column in range(PANEL):
        row = panel * LANES + column % LANES if gated else panel * PANEL + column
        count = depth * size if row < rows else 0
        copy_bytes(padded, (second if column >= LANES else first) + (expert * rows + row) * count, count)
        for i in range(count, segments * SEGMENT * size):
            padded[i] = 0
        start = expert * PLANES * plane_size + panel * segments * 2 * PANEL
        start += weight_index(dtype, 0, column, PANEL)
        for plane in range(PLANES):
            to, source = out + (start + plane * plane_size) * size, padded + 2 * plane * size
            for segment in range(segments):
                if dtype == BFLOAT16:
                    ints(to)[segment * PANEL] = ints(source)[segment * PLANES]
                    continue
                for k in range(2):
                    if dtype == FLOAT16:
                        halves(to)[segment * 2 * PANEL + k * LANES] = halves(source)[segment * SEGMENT + k]
                    else:
                        ints(to)[segment * 2 * PANEL + k * LANES] = ints(source)[segment * SEGMENT + k]


@kernel
def matmul(
    item: int,
    scratch: Words,
    dtype: int,
    x: Floats,
    x_stride: int,
    num_rows: int,
    depth: int,
    block_rows: int,
    blocks: Ints,  # null, or for a stack of weights each block's (weight, first row, rows)
    weight: Bytes,
    plane_bytes: int,
    panels: int,
    gated: bool,
    bias: Floats,
    out: Floats,
    columns: int,
) -> None:
    block = item // panels
    panel = item - block * panels
    segments = ceil_div(depth, SEGMENT)
    step_bytes = 2 * PANEL * weight_bytes(dtype)
    b = weight + panel * segments * step_bytes
    first = block * block_rows
    rows = least(block_rows, num_rows - first)
    if address(blocks):
        b = b + blocks[3 * block] * PLANES * plane_bytes
        first, rows = blocks[3 * block + 1], blocks[3 * block + 2]
    if rows == 0:
        return
    tiles = ceil_div(rows, TILE_ROWS)
    fewest, fuller = rows // tiles, rows % tiles  # 8 rows run faster as 4 and 4 than as 6 and 2
    sums = floats(scratch + 8)
    a = raw(sums + TILE_ROWS * PANEL)
    a_bytes = operand_bytes(dtype, segments * SEGMENT)

    if scratch[0] != block:
        scratch[0] = block
        source = x + first * x_stride
        for index in range(tiles):
            for row in range(fewest + (index < fuller)):
                pack_operand(dtype, a + index * a_bytes, row, source, depth, segments * SEGMENT)
                source = source + x_stride

    # The first tile reads the whole panel. So that memory is not idle during the others, each tile
    # prefetches an equal share of the next one.
    pace = ceil_div(step_bytes, tiles)
    ahead = b + ((segments + _PREFETCH_SEGMENTS) * step_bytes - segments * pace)
    for index in range(tiles):
        count = fewest + (index < fuller)
        tile(dtype, count, segments, a + index * a_bytes, b, step_bytes // 2, plane_bytes, step_bytes,
             ahead + index * segments * pace, pace, words(0), sums, PANEL, False)  # fmt: skip
        for row in range(count):
            result = sums + row * PANEL
            to_row = out + (first + index * fewest + least(index, fuller) + row) * columns
            if gated:
                column = panel * LANES
                store_some(to_row + column, silu(load(result)) * load(result + LANES), columns - column)
                continue
            for half in range(0, PANEL, LANES):
                column = panel * PANEL + half
                value = load(result + half)
                if address(bias):
                    value += load_some(bias + column, columns - column)
                store_some(to_row + column, value, columns - column)
