"""x @ weight.T on packed weights. An item is one block of x's rows times one panel of the weight."""

from oarlock_kernels.cpu.native import LANES, PANEL, TILE_ROWS
from oarlock_kernels.cpu.native.language import (
    Bytes,
    Floats,
    Ints,
    Words,
    address,
    ceil_div,
    floats,
    kernel,
    least,
    raw,
    words,
)
from oarlock_kernels.cpu.native.layout import operand_bytes, pack_operand, weight_bytes, weight_index
from oarlock_kernels.cpu.native.machine import tile
from oarlock_kernels.cpu.native.vectors import load, load_some, silu, store_some
from oarlock_kernels.cpu.target import SEGMENT

_PREFETCH_BYTES = 2048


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
    panels: int,
    gated: bool,  # a panel is LANES columns of the gate, then the same of the up projection
    bias: Floats,
    out: Floats,
    columns: int,
) -> None:
    block = item // panels
    panel = item - block * panels
    segments = ceil_div(depth, SEGMENT)
    panel_bytes = segments * SEGMENT * PANEL * weight_bytes(dtype)
    b = weight + panel * panel_bytes
    first = block * block_rows
    rows = least(block_rows, num_rows - first)
    if address(blocks):
        b = b + blocks[3 * block] * panels * panel_bytes
        first, rows = blocks[3 * block + 1], blocks[3 * block + 2]
    if rows == 0:
        return
    tiles = ceil_div(rows, TILE_ROWS)
    tile_rows = ceil_div(rows, tiles)  # 8 rows run faster as 4 and 4 than as 6 and 2
    sums = floats(scratch + 8)
    a = raw(sums + TILE_ROWS * PANEL)
    a_bytes = operand_bytes(dtype, segments * SEGMENT)

    if scratch[0] != block:
        scratch[0] = block
        for row in range(rows):
            source = x + (first + row) * x_stride
            to = a + row // tile_rows * a_bytes
            pack_operand(dtype, to, row % tile_rows, source, depth, segments * SEGMENT)

    step = 2 * PANEL * weight_bytes(dtype)
    second = weight_index(dtype, 0, LANES, PANEL) * weight_bytes(dtype)
    # Several tiles share the fetching of the next panel, so that memory is busy all the while.
    ahead = b + (panel_bytes if tiles > 1 else _PREFETCH_BYTES)
    ahead_step = ceil_div(step, tiles)
    for index in range(tiles):
        count = least(tile_rows, rows - index * tile_rows)
        share = ahead + index * ahead_step * segments * SEGMENT // 2
        operand = a + index * a_bytes
        tile(dtype, count, segments, operand, b, second, step, words(0),
             share, ahead_step, sums, PANEL, False)  # fmt: skip
        for row in range(count):
            result = sums + row * PANEL
            to_row = out + (first + index * tile_rows + row) * columns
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
