"""The functions that are written in LLVM's own terms, for the target: above all, the register tile.

Every matrix product, attention's two included, is `tile`: c[rows, PANEL] (+)= a[rows, k] @ b[k, PANEL].

- `a` is the operand: [k / SEGMENT, TILE_ROWS, SEGMENT], in bfloat16 where the processor multiplies pairs of
  them, and otherwise in float32.
- `b` has the weights' dtype, and is read in steps of two k. bfloat16 is laid out [k / 2, columns, 2], and
  the others [k, columns].
- Each value of c is one chain of multiply-adds in the order of k, whatever `rows` is.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from oarlock_kernels.cpu.native import HAS_DOT, LANES, TARGET, TILE_ROWS
from oarlock_kernels.cpu.native.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Bytes,
    Floats,
    Words,
    call,
    instruction,
    linked_later,
)
from oarlock_kernels.cpu.native.vectors import FLOATS, INTS, Vector, broadcast, constant, emit_fma
from oarlock_kernels.cpu.target import BFLOAT16, FLOAT16, FLOAT32, SEGMENT

_VOID = ir.VoidType()
_BYTES = I8.as_pointer()
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_SHORTS = ir.VectorType(I16, LANES)


class _BFloatType(ir.HalfType):  # type: ignore[misc]
    def __str__(self) -> str:
        return "bfloat"


_BFLOAT = object.__new__(_BFloatType)


def _forward(name: str, result: Any = _VOID) -> Callable[..., Any]:
    return lambda builder, *values: call(builder, linked_later(name), result, *values)


# tile(dtype, rows, segments, a, b, second, step, pages, ahead, ahead_step, c, c_stride, accumulate)
#   second: bytes from b's first LANES columns to its others.    step: bytes from k to k + 2.
#   ahead, ahead_step: memory to prefetch meanwhile, in the same pattern as `b` and `step`.
#   pages: null, or for each segment the bytes from `b` to its start, and likewise from `ahead`.
tile = instruction(None, int, int, int, Bytes, Bytes, int, int, Words, Bytes, int, Floats, int, bool)(
    _forward("tile")
)
store_bfloat16 = instruction(None, Bytes, Vector)(_forward("store_bfloat16"))
store_float16 = instruction(None, Bytes, Vector)(_forward("store_float16"))
load_float16 = instruction(float, Bytes)(_forward("load_float16", F32))


def define(module: Any) -> None:
    def function(name: str, result: Any, *arguments: Any) -> tuple[Any, Any]:
        made = ir.Function(module, ir.FunctionType(result, arguments), name)
        return ir.IRBuilder(made.append_basic_block()), made.args

    builder, _ = function("relax", _VOID)
    if TARGET.machine == "x86_64":
        call(builder, "llvm.x86.sse2.pause", _VOID)
    else:
        call(builder, "llvm.aarch64.isb", _VOID, I32(15))
    builder.ret_void()

    builder, (to, value) = function("store_bfloat16", _VOID, _BYTES, FLOATS)
    _store(builder, to, _round_to_bfloat16(builder, value))
    builder.ret_void()

    builder, (to, value) = function("store_float16", _VOID, _BYTES, FLOATS)
    _store(builder, to, builder.fptrunc(value, _HALVES))
    builder.ret_void()

    builder, (source,) = function("load_float16", F32, _BYTES)
    builder.ret(builder.fpext(_load(builder, source, ir.HalfType()), F32))

    arguments = (I64, I64, I64, _BYTES, _BYTES, I64, I64, I64.as_pointer(), _BYTES, I64, F32.as_pointer())
    builder, (dtype, rows, *rest) = function("tile", _VOID, *arguments, I64, ir.IntType(1))
    builder.function.attributes.add("noinline")
    unreachable = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(dtype, I64(TILE_ROWS)), rows), unreachable)
    ir.IRBuilder(unreachable).unreachable()
    for kind in (BFLOAT16, FLOAT16, FLOAT32):
        for count in range(1, TILE_ROWS + 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(kind * TILE_ROWS + count, builder.block)
            _emit_tile(builder, kind, count, *rest)
            builder.ret_void()


def _load(builder: Any, pointer: Any, kind: Any, offset: Any = 0) -> Any:
    pointer = builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)


def _store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=2)


def _round_to_bfloat16(builder: Any, value: Any) -> Any:
    if HAS_DOT:
        return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOAT, LANES), value)
    bits = builder.bitcast(value, INTS)
    odd = builder.and_(builder.lshr(bits, constant(INTS, 16)), constant(INTS, 1))
    rounded = builder.lshr(builder.add(builder.add(bits, constant(INTS, 0x7FFF)), odd), constant(INTS, 16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, constant(INTS, 0x7FC0), rounded), _SHORTS)


def _emit_tile(builder: Any, dtype: int, rows: int, *arguments: Any) -> None:
    segments, a, b, second, step, pages, ahead, ahead_step, c, c_stride, accumulate = arguments
    dot = HAS_DOT and dtype == BFLOAT16
    a_size = 2 if dot else 4
    places = [
        builder.gep(c, [builder.add(builder.mul(c_stride, I64(row)), I64(half * LANES))])
        for row in range(rows)
        for half in range(2)
    ]
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in places]
    with builder.if_then(accumulate):
        for place, total in zip(places, sums, strict=True):
            builder.store(_load(builder, place, FLOATS), total)
    b_cursor, ahead_cursor = (cgutils.alloca_once_value(builder, pointer) for pointer in (b, ahead))

    def advance(cursor: Any, distance: Any) -> Any:
        pointer = builder.load(cursor)
        builder.store(builder.gep(pointer, [distance]), cursor)
        return pointer

    with cgutils.for_range(builder, segments) as segment:
        with builder.if_then(cgutils.is_not_null(builder, pages)):
            entry = builder.gep(pages, [builder.shl(segment.index, I64(1))])
            builder.store(builder.gep(b, [_load(builder, entry, I64)]), b_cursor)
            builder.store(builder.gep(ahead, [_load(builder, entry, I64, 1)]), ahead_cursor)
        a_segment = builder.gep(a, [builder.mul(segment.index, I64(TILE_ROWS * SEGMENT * a_size))])
        with cgutils.for_range(builder, I64(SEGMENT // 2)) as pair:
            lines = [advance(ahead_cursor, ahead_step)]
            if LANES == 16:
                lines.append(builder.gep(lines[0], [second]))
            if dtype == FLOAT32 or (dtype == FLOAT16 and LANES == 16):
                lines += [builder.gep(line, [builder.lshr(step, I64(1))]) for line in lines]
            for line in lines:
                call(builder, "llvm.prefetch.p0", _VOID, line, I32(0), I32(3), I32(1))
            a_pair = builder.gep(a_segment, [builder.mul(pair.index, I64(2 * a_size))])
            b_pair = advance(b_cursor, step)
            for k in range(1 if dot else 2):
                starts = (b_pair, builder.gep(b_pair, [second]))
                columns = [_load_columns(builder, dtype, start, k, step) for start in starts]
                for row in range(rows):
                    offset = (row * SEGMENT + k) * a_size
                    value = broadcast(builder, _load(builder, a_pair, I32 if dot else F32, offset))
                    for column, total in zip(columns, sums[2 * row :], strict=False):
                        multiply_add = _emit_dot if dot else emit_fma
                        builder.store(multiply_add(builder, value, column, builder.load(total)), total)
    for place, total in zip(places, sums, strict=True):
        _store(builder, place, builder.load(total))


def _load_columns(builder: Any, dtype: int, start: Any, k: int, step: Any) -> Any:
    if dtype != BFLOAT16:
        offset = builder.lshr(step, I64(1)) if k else 0
        if dtype == FLOAT32:
            return _load(builder, start, FLOATS, offset)
        return builder.fpext(_load(builder, start, _HALVES, offset), FLOATS)
    if HAS_DOT:
        return _load(builder, start, INTS)
    # A bfloat16 is the upper half of a float32. No register is free to keep the pairs between the two k,
    # so an empty statement that may write to memory makes LLVM load them again.
    builder.asm(ir.FunctionType(_VOID, []), "", "~{memory}", [], side_effect=True)
    pairs = _load(builder, start, INTS)
    bits = builder.and_(pairs, constant(INTS, -0x10000)) if k else builder.shl(pairs, constant(INTS, 16))
    return builder.bitcast(bits, FLOATS)


def _emit_dot(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    pairs = [builder.bitcast(side, ir.VectorType(_BFLOAT, 2 * LANES)) for side in (left, right)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, addend, *pairs)
