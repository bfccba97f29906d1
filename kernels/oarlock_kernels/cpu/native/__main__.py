"""Compiles every kernel for OARLOCK_CPU_TARGET, and writes one object file to standard output.

The file needs neither Numba nor Python. Kernel NAME is `int64 oarlock_NAME(int64 *arguments, item, scratch)`.
"""

import gc
import importlib
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types

from oarlock_kernels.cpu.native import TARGET, machine
from oarlock_kernels.cpu.native.language import F32, I32, I64, KERNELS
from oarlock_kernels.cpu.target import target_machine

_MODULES = ("pool", "rows", "matmul", "cache", "attention", "experts", "recurrent", "sampling", "exchange")


def _define_entry(module: Any, name: str, compiled: Any) -> None:
    """Unpacks a tape's words into the arguments of Numba's function. A float is its float32 bits."""
    context, description = compiled.target_context, compiled.fndesc
    entry = ir.Function(module, ir.FunctionType(I64, [I64.as_pointer(), I64, I64]), f"oarlock_{name}")
    builder = ir.IRBuilder(entry.append_basic_block())
    arguments, *values = entry.args
    for index in range(len(description.argtypes) - 2):
        values.append(builder.load(builder.gep(arguments, [I64(index)])))
    for index, kind in enumerate(map(context.get_value_type, description.argtypes)):
        if kind == F32:
            values[index] = builder.bitcast(builder.trunc(values[index], I32), F32)
        elif kind != I64:
            convert = builder.trunc if isinstance(kind, ir.IntType) else builder.inttoptr
            values[index] = convert(values[index], kind)
    function = context.declare_function(module, description)
    _, result = context.call_conv.call_function(
        builder, function, description.restype, description.argtypes, values
    )
    builder.ret(I64(0) if description.restype == types.none else result)


def link() -> Any:
    for name in _MODULES:
        importlib.import_module(f"oarlock_kernels.cpu.native.{name}")
    entries = ir.Module()
    machine.define(entries)
    compiled = {name: next(iter(kernel.overloads.values())) for name, kernel in KERNELS.items()}
    for name, result in compiled.items():
        _define_entry(entries, name, result)
    module = binding.parse_assembly(str(entries))
    for result in compiled.values():
        module.link_in(binding.parse_assembly(result.library.get_llvm_str()))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and not value.name.startswith("oarlock_"):
            value.linkage = "internal"
    return module


def optimize(module: Any, processor: Any) -> None:
    module.triple, module.data_layout = processor.triple, str(processor.target_data)
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(processor, options)
    passes.getModulePassManager().run(module, passes)
    module.verify()


if __name__ == "__main__":
    gc.disable()  # a short process, which would spend a fifth of its time collecting
    library, processor = link(), target_machine(TARGET)
    optimize(library, processor)
    sys.stdout.buffer.write(processor.emit_object(library))
