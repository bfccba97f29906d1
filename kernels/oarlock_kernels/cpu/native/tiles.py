"""Writes the register tile in LLVM's language, once for each dtype and number of rows.

Every matrix product, attention's two included, is `tile`: c[rows, PANEL] (+)= a[rows, k] @ b[k, PANEL].

- `a` is the operand: [k / SEGMENT, TILE_ROWS, SEGMENT], in bfloat16 where the processor multiplies pairs of
  them, and otherwise in float32.
- `b` has the weights' dtype, and is read in steps of two k. A step is two halves of LANES columns each:
  [LANES, 2] in bfloat16, and otherwise [2, LANES].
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
    second: Any  # bytes from a step's first half to its second
    step: Any  # bytes from one step of a segment to the next
    advance: Any  # bytes from one segment to the next
    ahead: Any  # memory to prefetch meanwhile, in the same pattern as `b`
    ahead_advance: Any
    pages: Any  # null, or in place of the advances, each segment's offsets from `b` and from `ahead`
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


@contextmanager
def _for_segments(builder: Any, tile: _Arguments, a_size: int) -> Iterator[tuple[Any, Any, Any]]:
    """Gives the segment's start in `a`, `b` and `ahead`."""
    with cgutils.for_range(builder, tile.segments) as segment:
        advances = (I64(TILE_ROWS * SEGMENT * a_size), tile.advance, tile.ahead_advance)
        offsets = [cgutils.alloca_once_value(builder, builder.mul(segment.index, n)) for n in advances]
        with builder.if_then(cgutils.is_not_null(builder, tile.pages)):
            entry = builder.gep(tile.pages, [builder.shl(segment.index, I64(1))])
            for index, offset in enumerate(offsets[1:]):
                builder.store(load_at(builder, entry, I64, index), offset)
        starts = zip((tile.a, tile.b, tile.ahead), offsets, strict=True)
        a, b, ahead = (builder.gep(start, [builder.load(offset)]) for start, offset in starts)
        yield a, b, ahead


def _halves(builder: Any, tile: _Arguments, segment: Any, step: Any) -> list[Any]:
    first = builder.gep(segment, [builder.mul(step, tile.step)])
    return [first, builder.gep(first, [tile.second])]


def _prefetch(builder: Any, dtype: int, halves: list[Any]) -> None:
    half_bytes = 2 * LANES * (4 if dtype == FLOAT32 else 2)
    for offset in range(0, 2 * half_bytes, 64):
        line = builder.gep(halves[offset // half_bytes], [I64(offset % half_bytes)])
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
        _prefetch(builder, dtype, _halves(builder, tile, ahead, pair.index))
        a_pair = builder.gep(a, [builder.mul(pair.index, I64(2 * a_size))])
        starts = _halves(builder, tile, b, pair.index)
        for k in range(1 if dot else 2):
            columns = [_load_columns(builder, dtype, start, k) for start in starts]
            for row in range(rows):
                value = broadcast(builder, load_at(builder, a_pair, a_type, (row * SEGMENT + k) * a_size))
                for column, total in zip(columns, sums[2 * row :], strict=False):
                    builder.store(multiply_add(builder, value, column, builder.load(total)), total)
    for place, total in zip(places, sums, strict=True):
        store_at(builder, place, builder.load(total))


def _load_columns(builder: Any, dtype: int, start: Any, k: int) -> Any:
    if dtype == FLOAT32:
        return load_at(builder, start, FLOATS, 4 * LANES * k)
    if dtype == FLOAT16:
        return builder.fpext(load_at(builder, start, HALVES, 2 * LANES * k), FLOATS)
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
        for step in range(SEGMENT // 2):
            _prefetch(builder, BFLOAT16, _halves(builder, tile, ahead, I64(step)))
        for half, columns in enumerate(_halves(builder, tile, b, I64(0))):
            amx("tileloadd64", _AMX_B + half, columns, tile.step)
            for band in range(bands):
                if half == 0:
                    rows = builder.gep(a, [I64(band * _AMX_ROWS * 2 * SEGMENT)])
                    amx("tileloadd64", _AMX_A + band, rows, I64(2 * SEGMENT))
                amx("tdpbf16ps", 2 * band + half, _AMX_A + band, _AMX_B + half)
    for register, place in enumerate(places):
        amx("tilestored64", register, place, stride)
