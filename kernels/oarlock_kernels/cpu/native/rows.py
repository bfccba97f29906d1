"""Ops on one token's row at a time."""

import math

from oarlock_kernels.cpu.native import LANES, PANEL
from oarlock_kernels.cpu.native.language import (
    Bytes,
    Floats,
    Ints,
    Words,
    address,
    bits_float,
    ceil_div,
    floats,
    halves,
    jit,
    kernel,
    least,
)
from oarlock_kernels.cpu.native.layout import weight_index
from oarlock_kernels.cpu.native.machine import load_float16
from oarlock_kernels.cpu.native.vectors import fma, lane_sum, load_some, splat, store_some
from oarlock_kernels.cpu.target import BFLOAT16, FLOAT16, PLANES, SEGMENT


@jit
def normalize(x: Floats, weight: Floats, eps: float, out: Floats, size: int) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        value = load_some(x + i, size - i)
        squares = fma(value, value, squares)
    scale = splat(1.0 / math.sqrt(lane_sum(squares) / size + eps))
    for i in range(0, size, LANES):
        store_some(out + i, load_some(x + i, size - i) * scale * load_some(weight + i, size - i), size - i)


@kernel
def rms_norm(
    item: int,
    scratch: Words,
    item_rows: int,
    rows: int,
    size: int,
    x: Floats,
    x_stride: int,
    residual: Floats,  # or null
    residual_stride: int,
    weight: Floats,
    eps: float,
    out: Floats,
) -> None:
    for row in range(item * item_rows, least((item + 1) * item_rows, rows)):
        source = x + row * x_stride
        if address(residual):
            total = residual + row * residual_stride
            for i in range(0, size, LANES):
                store_some(
                    total + i, load_some(total + i, size - i) + load_some(source + i, size - i), size - i
                )
            source = total
        normalize(source, weight, eps, out + row * size, size)


@kernel
def embed(
    token: int,
    scratch: Words,
    dtype: int,
    token_ids: Ints,
    first_id: int,
    table: Bytes,
    plane_size: int,
    rows: int,
    size: int,
    out: Floats,
) -> None:
    row = token_ids[token] - first_id
    to = out + token * size
    panel_start = row // PANEL * ceil_div(size, SEGMENT)
    for k in range(size):
        index = k // 2 % PLANES * plane_size + (panel_start + k // SEGMENT) * 2 * PANEL
        index += weight_index(dtype, k & 1, row % PANEL, PANEL)
        if row < 0 or row >= rows:
            to[k] = 0.0
        elif dtype == BFLOAT16:
            to[k] = bits_float(halves(table)[index] << 16)
        elif dtype == FLOAT16:
            to[k] = load_float16(table + 2 * index)
        else:
            to[k] = floats(table)[index]
