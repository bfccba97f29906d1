"""Where values lie in the two operands of `machine.tile`, and how they are converted on the way."""

from oarlock_kernels.cpu.native import HAS_DOT, LANES, TILE_ROWS
from oarlock_kernels.cpu.native.language import Bytes, Floats, floats, jit
from oarlock_kernels.cpu.native.machine import store_bfloat16, store_float16
from oarlock_kernels.cpu.native.vectors import Vector, load_some, store
from oarlock_kernels.cpu.target import BFLOAT16, FLOAT16, FLOAT32, SEGMENT


@jit
def weight_bytes(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 2


@jit
def weight_index(dtype: int, k: int, column: int, columns: int) -> int:
    if dtype == BFLOAT16:
        return (k & ~1) * columns + 2 * column + (k & 1)
    return (k & ~1) * columns + 2 * (column & -LANES) + (k & 1) * LANES + (column & (LANES - 1))


@jit
def store_as(dtype: int, to: Bytes, value: Vector) -> None:
    if dtype == BFLOAT16:
        store_bfloat16(to, value)
    elif dtype == FLOAT16:
        store_float16(to, value)
    else:
        store(floats(to), value)


@jit
def store_operand(dtype: int, a: Bytes, row: int, k: int, value: Vector) -> None:
    index = (k & -SEGMENT) * TILE_ROWS + row * SEGMENT + (k & (SEGMENT - 1))
    if HAS_DOT and dtype == BFLOAT16:
        store_bfloat16(a + 2 * index, value)
    else:
        store(floats(a) + index, value)


@jit
def operand_bytes(dtype: int, depth: int) -> int:
    return TILE_ROWS * depth * (2 if HAS_DOT and dtype == BFLOAT16 else 4)


@jit
def pack_operand(dtype: int, a: Bytes, row: int, source: Floats, count: int, depth: int) -> None:
    """Writes `count` values to a row of the operand, and zeros up to `depth`."""
    for k in range(0, depth, LANES):
        store_operand(dtype, a, row, k, load_some(source + k, count - k))
