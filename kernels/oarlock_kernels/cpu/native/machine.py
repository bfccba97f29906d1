"""The functions that are written in LLVM's own terms, for the target, and linked to the kernels."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from oarlock_kernels.cpu.native import HAS_DOT, LANES, TARGET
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
from oarlock_kernels.cpu.native.tiles import BFLOAT, HALVES, configure_amx, define_tile, load_at, store_at
from oarlock_kernels.cpu.native.vectors import FLOATS, INTS, Vector, constant

_VOID = ir.VoidType()
_BYTES = I8.as_pointer()
_SHORTS = ir.VectorType(I16, LANES)


def _forward(name: str, result: Any = _VOID) -> Callable[..., Any]:
    return lambda builder, *values: call(builder, linked_later(name), result, *values)


# Its arguments are `tiles._Arguments`.
tile = instruction(None, int, int, int, Bytes, Bytes, int, int, int, Bytes, int, Words, Floats, int, bool)(
    _forward("tile")
)
prepare_thread = instruction(None)(_forward("prepare_thread"))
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
    store_at(builder, to, _round_to_bfloat16(builder, value))
    builder.ret_void()

    builder, (to, value) = function("store_float16", _VOID, _BYTES, FLOATS)
    store_at(builder, to, builder.fptrunc(value, HALVES))
    builder.ret_void()

    builder, (source,) = function("load_float16", F32, _BYTES)
    builder.ret(builder.fpext(load_at(builder, source, ir.HalfType()), F32))

    builder, _ = function("prepare_thread", _VOID)
    if TARGET.has_amx:
        configure_amx(builder)
    builder.ret_void()

    arguments = (I64, I64, I64, _BYTES, _BYTES, I64, I64, I64, _BYTES, I64, I64.as_pointer())
    builder, _ = function("tile", _VOID, *arguments, F32.as_pointer(), I64, ir.IntType(1))
    define_tile(builder)


def _round_to_bfloat16(builder: Any, value: Any) -> Any:
    if HAS_DOT:
        return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), value)
    bits = builder.bitcast(value, INTS)
    odd = builder.and_(builder.lshr(bits, constant(INTS, 16)), constant(INTS, 1))
    rounded = builder.lshr(builder.add(builder.add(bits, constant(INTS, 0x7FFF)), odd), constant(INTS, 16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, constant(INTS, 0x7FC0), rounded), _SHORTS)
