"""What the kernels add to Numba: signatures from annotations, raw pointers, atomics and foreign calls."""

import inspect
import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast, get_args

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import intrinsic, lower_builtin, type_callable

F = TypeVar("F", bound=Callable[..., Any])

# `pointer + n` is n elements on. A null pointer's `address` is 0.
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Words = Annotated[Any, types.CPointer(types.int64)]
Halves = Annotated[Any, types.CPointer(types.uint16)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
KERNELS: dict[str, Any] = {}

_SCALARS = {int: types.int64, float: types.float32, bool: types.boolean, None: types.none}


def _numba_type(annotation: Any) -> Any:
    return _SCALARS[annotation] if annotation in _SCALARS else get_args(annotation)[1]


def _signature(function: Callable[..., Any]) -> Any:
    *arguments, result = map(_numba_type, inspect.get_annotations(function).values())
    return result(*arguments)


def jit(function: F) -> F:
    """Compiles a function for its annotations, in which `float` is float32. It cannot raise or allocate."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False, "error_model": "numpy"}
    return cast(F, numba.njit(_signature(function), **options)(function))


def kernel(function: F) -> F:
    """A function of (item, scratch, *arguments) that a tape can name. Threads share out its items.

    `scratch` is the thread's own memory. Its first word is -1 at the thread's first item of each op.
    """
    KERNELS[function.__name__] = compiled = jit(function)
    return compiled


def instruction(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns a function of (LLVM builder, *values) into one that kernels can call, with these types."""
    signature = _numba_type(result)(*map(_numba_type, arguments))

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is None else value

        def stub() -> None:
            raise NotImplementedError("only kernels can call an instruction")

        infer_global(stub, types.Function(make_concrete_template(emit.__name__, stub, [signature])))
        lower_builtin(stub, *signature.args)(lower)
        return stub

    return decorate


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def linked_later(name: str) -> str:
    """Names a function of `machine`. Numba wants an address for it, though what Numba loads is never run."""
    binding.add_symbol(name, 1)
    return name


def _type_pointer_sum(_: Any) -> Any:
    return lambda left, right: left if isinstance(left, types.CPointer) else None


def _lower_pointer_sum(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


type_callable(operator.add)(_type_pointer_sum)
lower_builtin(operator.add, types.CPointer, types.Integer)(_lower_pointer_sum)


def _reinterpret(annotation: Any) -> Callable[[Any], Any]:
    result = _numba_type(annotation)

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        word = values[0] if values[0].type == I64 else builder.ptrtoint(values[0], I64)
        return word if annotation is int else builder.inttoptr(word, context.get_value_type(result))

    return cast(Callable[[Any], Any], intrinsic(lambda _, pointer: (result(pointer), lower)))


address, floats, ints, words, halves, raw = map(_reinterpret, (int, Floats, Ints, Words, Halves, Bytes))


@instruction(float, float)
def single(builder: Any, value: Any) -> Any:
    """Rounds to float32. Numba widens arithmetic with a Python number to float64."""
    return value


@instruction(int, float)
def float_bits(builder: Any, value: Any) -> Any:
    return builder.zext(builder.bitcast(value, I32), I64)


@instruction(float, int)
def bits_float(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, I32), F32)


@instruction(int, int, int)
def least(builder: Any, left: Any, right: Any) -> Any:
    """`min`, which takes Numba far longer to compile."""
    return call(builder, "llvm.smin.i64", I64, left, right)


@instruction(int, int, int)
def most(builder: Any, left: Any, right: Any) -> Any:
    return call(builder, "llvm.smax.i64", I64, left, right)


@instruction(int, int, int)
def ceil_div(builder: Any, value: Any, divisor: Any) -> Any:
    return builder.udiv(builder.add(value, builder.sub(divisor, I64(1))), divisor)


@instruction(int, Words)
def atomic_load(builder: Any, word: Any) -> Any:
    return builder.load_atomic(word, "seq_cst", 8)


@instruction(None, Words, int)
def atomic_store(builder: Any, word: Any, value: Any) -> None:
    builder.store_atomic(value, word, "release", 8)


@instruction(int, Words, int)
def atomic_add(builder: Any, word: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", word, value, "seq_cst")


@instruction(int, Words, int)
def atomic_or(builder: Any, word: Any, value: Any) -> Any:
    return builder.atomic_rmw("or", word, value, "seq_cst")


@instruction(bool, Words, int, int)
def compare_and_swap(builder: Any, word: Any, expected: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(word, expected, value, "seq_cst"), 1)


@instruction(None, Bytes, Bytes, int)
def copy_bytes(builder: Any, to: Any, source: Any, size: Any) -> None:
    cgutils.raw_memcpy(builder, to, source, size, 1)


@instruction(None)
def relax(builder: Any) -> None:
    """Tells the processor that this is a spin loop."""
    call(builder, linked_later("relax"), ir.VoidType())


@instruction(int, int, int, int, int, int)
def syscall(builder: Any, *values: Any) -> Any:
    """Linux's call `number` with four arguments, then two zeros. An error is minus its errno."""
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(I64, [I64], True), "syscall")
    result = builder.call(function, [*values, I64(0), I64(0)])
    errno = builder.sext(builder.load(call(builder, "__errno_location", I32.as_pointer())), I64)
    return builder.select(builder.icmp_signed("<", result, I64(0)), builder.neg(errno), result)


@instruction(int, Words, int, Words)
def run_item(builder: Any, op: Any, item: Any, scratch: Any) -> Any:
    """Calls the kernel of an op on a tape: [length, kernel, items, *arguments]."""
    kind = ir.FunctionType(I64, [op.type, I64, op.type])
    function = builder.inttoptr(builder.load(builder.gep(op, [I64(1)])), kind.as_pointer())
    return builder.call(function, [builder.gep(op, [I64(3)]), item, scratch])
