"""Writes the register tile in LLVM's language, once for each dtype and number of rows.

Every matrix product, attention's two included, is `tile`: c[rows, PANEL] (+)= a[rows, k] @ b[k, PANEL].

- `a` is the operand: [k / SEGMENT, TILE_ROWS, SEGMENT], in bfloat16 where the processor multiplies pairs of
  them, and otherwise in float32.
- `b` has the weights' dtype, and is read in steps of two k. bfloat16 is laid out [k / 2, columns, 2], and
  the others [k, columns].
- Each value of c is one chain of multiply-adds in the order of k, whatever `rows` is.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from oarlock_kernels.cpu.native import HAS_DOT, LANES, TARGET, TILE_ROWS
from oarlock_kernels.cpu.native.language import F32, I8, I32, I64, call
from oarlock_kernels.cpu.native.vectors import FLOATS, INTS, broadcast, constant, emit_fma
from oarlock_kernels.cpu.target import BFLOAT16, FLOAT16, FLOAT32, SEGMENT


class _BFloatType(ir.HalfType):  # type: ignore[misc]
    def __str__(self) -> str:
        return "bfloat"


BFLOAT = object.__new__(_BFloatType)
HALVES = ir.VectorType(ir.HalfType(), LANES)
_VOID = ir.VoidType()
_AMX_ROWS = 16
_AMX_A, _AMX_B = 4, 6  # the first of two matrix registers each; 0 to 3 hold the sums


class _Arguments(NamedTuple):
    dtype: Any
    rows: Any
    segments: Any
    a: Any
    b: Any
    second: Any  # bytes from b's first LANES columns to its others
    step: Any  # bytes from k to k + 2
    pages: Any  # null, or for each segment the bytes from `b` to its start, and likewise from `ahead`
    ahead: Any  # memory to prefetch meanwhile, in the same pattern as `b`
    ahead_step: Any
    c: Any
    c_stride: Any
    accumulate: Any


def load_at(builder: Any, pointer: Any, kind: Any, offset: Any = 0) -> Any:
    pointer = builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)


def store_at(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=2)


def define_tile(builder: Any) -> None:
    tile = _Arguments(*builder.function.args)
    builder.function.attributes.add("noinline")
    unreachable = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(tile.dtype, I64(TILE_ROWS)), tile.rows), unreachable)
    ir.IRBuilder(unreachable).unreachable()
    for dtype in (BFLOAT16, FLOAT16, FLOAT32):
        for rows in range(1, TILE_ROWS + 1):
            amx = TARGET.has_amx and dtype == BFLOAT16
            if not amx or rows % _AMX_ROWS == 1:
                builder.position_at_end(builder.append_basic_block())
                start = builder.block
                if amx:
                    _emit_amx_tile(builder, tile, rows // _AMX_ROWS + 1)
                elif rows > TARGET.register_rows:
                    _emit_in_two(builder, tile, rows)
                else:
                    _emit_vector_tile(builder, tile, dtype, rows)
                builder.ret_void()
            switch.add_case(dtype * TILE_ROWS + rows, start)


def _emit_in_two(builder: Any, tile: _Arguments, rows: int) -> None:
    first = rows // -(-rows // TARGET.register_rows)
    a = builder.gep(tile.a, [I64(4 * SEGMENT * first)])
    builder.call(builder.function, tile._replace(rows=I64(first)))
    builder.call(
        builder.function, tile._replace(rows=I64(rows - first), a=a, c=_sums(builder, tile, first, 0))
    )


def _sums(builder: Any, tile: _Arguments, row: int, half: int) -> Any:
    return builder.gep(tile.c, [builder.add(builder.mul(tile.c_stride, I64(row)), I64(half * LANES))])


def _advance(builder: Any, cursor: Any, distance: Any) -> Any:
    pointer = builder.load(cursor)
    builder.store(builder.gep(pointer, [distance]), cursor)
    return pointer


@contextmanager
def _for_segments(builder: Any, tile: _Arguments, a_size: int) -> Iterator[tuple[Any, Any, Any]]:
    """Gives the segment of `a`, and cursors into `b` and `ahead`."""
    b, ahead = (cgutils.alloca_once_value(builder, pointer) for pointer in (tile.b, tile.ahead))
    with cgutils.for_range(builder, tile.segments) as segment:
        with builder.if_then(cgutils.is_not_null(builder, tile.pages)):
            entry = builder.gep(tile.pages, [builder.shl(segment.index, I64(1))])
            builder.store(builder.gep(tile.b, [load_at(builder, entry, I64)]), b)
            builder.store(builder.gep(tile.ahead, [load_at(builder, entry, I64, 1)]), ahead)
        yield builder.gep(tile.a, [builder.mul(segment.index, I64(TILE_ROWS * SEGMENT * a_size))]), b, ahead


def _prefetch_step(builder: Any, tile: _Arguments, dtype: int, ahead: Any) -> None:
    lines = [_advance(builder, ahead, tile.ahead_step)]
    if LANES == 16:
        lines.append(builder.gep(lines[0], [tile.second]))
    if dtype == FLOAT32 or (dtype == FLOAT16 and LANES == 16):
        lines += [builder.gep(line, [builder.lshr(tile.step, I64(1))]) for line in lines]
    for line in lines:
        call(builder, "llvm.prefetch.p0", _VOID, line, I32(0), I32(3), I32(1))


def _emit_vector_tile(builder: Any, tile: _Arguments, dtype: int, rows: int) -> None:
    dot = HAS_DOT and dtype == BFLOAT16
    a_size, a_type, multiply_add = (2, I32, _emit_dot) if dot else (4, F32, emit_fma)
    places = [_sums(builder, tile, row, half) for row in range(rows) for half in range(2)]
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in places]
    with builder.if_then(tile.accumulate):
        for place, total in zip(places, sums, strict=True):
            builder.store(load_at(builder, place, FLOATS), total)
    with (
        _for_segments(builder, tile, a_size) as (a, b, ahead),
        cgutils.for_range(builder, I64(SEGMENT // 2)) as pair,
    ):
        _prefetch_step(builder, tile, dtype, ahead)
        a_pair = builder.gep(a, [builder.mul(pair.index, I64(2 * a_size))])
        b_pair = _advance(builder, b, tile.step)
        for k in range(1 if dot else 2):
            starts = (b_pair, builder.gep(b_pair, [tile.second]))
            columns = [_load_columns(builder, dtype, start, k, tile.step) for start in starts]
            for row in range(rows):
                value = broadcast(builder, load_at(builder, a_pair, a_type, (row * SEGMENT + k) * a_size))
                for column, total in zip(columns, sums[2 * row :], strict=False):
                    builder.store(multiply_add(builder, value, column, builder.load(total)), total)
    for place, total in zip(places, sums, strict=True):
        store_at(builder, place, builder.load(total))


def _load_columns(builder: Any, dtype: int, start: Any, k: int, step: Any) -> Any:
    if dtype != BFLOAT16:
        offset = builder.lshr(step, I64(1)) if k else 0
        if dtype == FLOAT32:
            return load_at(builder, start, FLOATS, offset)
        return builder.fpext(load_at(builder, start, HALVES, offset), FLOATS)
    if HAS_DOT:
        return load_at(builder, start, INTS)
    # A bfloat16 is the upper half of a float32. No register is free to keep the pairs between the two k,
    # so an empty statement that may write to memory makes LLVM load them again.
    builder.asm(ir.FunctionType(_VOID, []), "", "~{memory}", [], side_effect=True)
    pairs = load_at(builder, start, INTS)
    bits = builder.and_(pairs, constant(INTS, -0x10000)) if k else builder.shl(pairs, constant(INTS, 16))
    return builder.bitcast(bits, FLOATS)


def _emit_dot(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    pairs = [builder.bitcast(side, ir.VectorType(BFLOAT, 2 * LANES)) for side in (left, right)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, addend, *pairs)


def configure_amx(builder: Any) -> None:
    """Sets the shapes of this thread's matrix registers, which torch may have changed."""
    rows = [_AMX_ROWS] * 6 + [SEGMENT // 2] * 2
    row_bytes = [4 * LANES] * 4 + [2 * SEGMENT] * 2 + [4 * LANES] * 2
    shapes = bytearray(struct.pack("<B15x8H16x8B8x", 1, *row_bytes, *rows))
    value = cgutils.global_constant(builder, "amx_shapes", ir.ArrayType(I8, len(shapes))(shapes))
    call(builder, "llvm.x86.ldtilecfg", _VOID, value)


def _emit_amx_tile(builder: Any, tile: _Arguments, bands: int) -> None:
    """Computes whole bands of 16 rows. `c` has room for the rows that nobody asked for."""

    def amx(name: str, *values: Any) -> None:
        call(builder, f"llvm.x86.{name}", _VOID, *(I8(v) if isinstance(v, int) else v for v in values))

    stride = builder.shl(tile.c_stride, I64(2))
    places = [_sums(builder, tile, band * _AMX_ROWS, half) for band in range(bands) for half in range(2)]
    places = [builder.bitcast(place, I8.as_pointer()) for place in places]
    with builder.if_else(tile.accumulate) as (resume, begin):
        with resume:
            for register, place in enumerate(places):
                amx("tileloadd64", register, place, stride)
        with begin:
            for register in range(len(places)):
                amx("tilezero", register)
    with _for_segments(builder, tile, 2) as (a, b, ahead):
        for _ in range(SEGMENT // 2):
            _prefetch_step(builder, tile, BFLOAT16, ahead)
        first = _advance(builder, b, builder.mul(tile.step, I64(SEGMENT // 2)))
        for half, columns in enumerate((first, builder.gep(first, [tile.second]))):
            amx("tileloadd64", _AMX_B + half, columns, tile.step)
            for band in range(bands):
                if half == 0:
                    rows = builder.gep(a, [I64(band * _AMX_ROWS * 2 * SEGMENT)])
                    amx("tileloadd64", _AMX_A + band, rows, I64(2 * SEGMENT))
                amx("tdpbf16ps", 2 * band + half, _AMX_A + band, _AMX_B + half)
    for register, place in enumerate(places):
        amx("tilestored64", register, place, stride)
