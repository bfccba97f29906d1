"""A vector of LANES float32s for Numba, with arithmetic operators. Numbers beside a vector fill every lane.

Nothing here lets LLVM reorder a sum, so a result depends only on the order that a kernel spells out.
"""

import math
import operator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from oarlock_kernels.cpu.native import LANES
from oarlock_kernels.cpu.native.language import F32, I32, I64, Bytes, Floats, call, instruction, jit

FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
LOG2_E = math.log2(math.e)
_SUFFIX = f"v{LANES}f32"


class _VectorType(types.Type):  # type: ignore[misc]
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return context.can_convert(other, types.float32)


_VECTOR = _VectorType("Vector")
Vector = Annotated[Any, _VECTOR]
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def constant(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, INTS(None))


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.{_SUFFIX}", FLOATS, left, right, addend)


def _lower_number(context: Any, builder: Any, source: Any, _: Any, value: Any) -> Any:
    return broadcast(builder, context.cast(builder, value, source, types.float32))


def _define_operator(symbols: tuple[Any, ...], name: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return getattr(builder, name)(*(context.cast(builder, *pair, _VECTOR) for pair in pairs))

    for symbol in symbols:
        type_callable(symbol)(lambda _: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
        for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(symbol, *kinds)(lower)


lower_cast(types.Number, _VectorType)(_lower_number)
_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub,), "fsub")
_define_operator((operator.mul,), "fmul")
_define_operator((operator.truediv,), "fdiv")

splat = instruction(Vector, float)(broadcast)
fma = instruction(Vector, Vector, Vector, Vector)(emit_fma)


def _lanes_below(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


@instruction(Vector, Floats)
def load(builder: Any, source: Any) -> Any:
    return builder.load(builder.bitcast(source, FLOATS.as_pointer()), align=4)


@instruction(None, Floats, Vector)
def store(builder: Any, to: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(to, FLOATS.as_pointer()), align=4)


@instruction(Vector, Floats, int)
def _load_masked(builder: Any, source: Any, count: Any) -> Any:
    mask = _lanes_below(builder, count)
    return call(builder, f"llvm.masked.load.{_SUFFIX}.p0", FLOATS, source, I32(4), mask, FLOATS(None))


@instruction(None, Floats, Vector, int)
def _store_masked(builder: Any, to: Any, value: Any, count: Any) -> None:
    mask = _lanes_below(builder, count)
    call(builder, f"llvm.masked.store.{_SUFFIX}.p0", ir.VoidType(), value, to, I32(4), mask)


@jit
def load_some(source: Floats, count: int) -> Vector:
    """At most `count` values, then zeros."""
    return load(source) if count >= LANES else _load_masked(source, count)


@jit
def store_some(to: Floats, value: Vector, count: int) -> None:
    if count >= LANES:
        store(to, value)
    else:
        _store_masked(to, value, count)


@instruction(Vector, int, Vector, Vector)
def first_lanes(builder: Any, count: Any, value: Any, rest: Any) -> Any:
    """`count` lanes of `value`, and the others of `rest`."""
    return builder.select(_lanes_below(builder, count), value, rest)


@instruction(Vector, Vector, Vector, Vector, Vector)
def if_less(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


@instruction(Vector, Bytes, Vector, Vector)
def if_bit(builder: Any, bits: Any, then: Any, otherwise: Any) -> Any:
    """Chooses each lane by a bit, the lowest first."""
    mask = builder.load(builder.bitcast(bits, ir.IntType(LANES).as_pointer()), align=1)
    return builder.select(builder.bitcast(mask, ir.VectorType(ir.IntType(1), LANES)), then, otherwise)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    """`left` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", left, right), right, left)


def _fold(builder: Any, value: Any, combine: Any) -> Any:
    distance = LANES // 2
    while distance:
        partners = INTS([lane ^ distance for lane in range(LANES)])
        value = combine(value, builder.shuffle_vector(value, value, partners))
        distance //= 2
    return builder.extract_element(value, I64(0))


maximum = instruction(Vector, Vector, Vector)(_emit_maximum)


@instruction(float, Vector)
def lane_sum(builder: Any, value: Any) -> Any:
    return _fold(builder, value, builder.fadd)


@instruction(float, Vector)
def lane_max(builder: Any, value: Any) -> Any:
    return _fold(builder, value, lambda left, right: _emit_maximum(builder, left, right))


@instruction(Vector, Vector)
def exp2(builder: Any, x: Any) -> Any:
    """2 ** x for x <= 128, to 3e-7. It is exactly 1 at 0, 0 below -126.5 and infinite above 127.5."""
    x = _emit_maximum(builder, x, constant(FLOATS, -127.0))
    rounder = constant(
        FLOATS, 1.5 * 2**23 + 127
    )  # a sum with it ends in the biased exponent of 2 ** round(x)
    rounded = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(rounded, rounder))
    series = constant(FLOATS, 1.3264727e-3)
    for coefficient in (9.6715126e-3, 5.5507336e-2, 2.4022242e-1, 6.9314698e-1, 1.0):
        series = emit_fma(builder, series, fraction, constant(FLOATS, coefficient))
    power = builder.shl(builder.bitcast(rounded, INTS), constant(INTS, 23))
    return builder.fmul(series, builder.bitcast(power, FLOATS))


@jit
def exp(x: Vector) -> Vector:
    power = x * LOG2_E
    return exp2(if_less(128.0, power, 128.0, power))


@jit
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))
