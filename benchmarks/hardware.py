"""Measures what this processor can do at best, with loops that share no code with the kernels."""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from llvmlite import binding

from oarlock.config.host import cpu_limit
from oarlock_kernels.cpu.tape import reserve
from oarlock_kernels.cpu.target import Target, host_target, target_machine

READ_BYTES = 512 << 20
STREAMS = (1, 4, 8)


@dataclass(frozen=True)
class Hardware:
    name: str
    cores: int
    target: str
    bytes_per_s: float
    flops_per_s: float

    def __str__(self) -> str:
        rates = f"{self.bytes_per_s / 1e9:.0f} GB/s of reads and {self.flops_per_s / 1e9:,.0f} GFLOP/s"
        return f"{self.cores} cores of {self.name} ({self.target}), measured at {rates}"


@dataclass(frozen=True)
class Costs:
    """The least work that a dense decoder does."""

    weight_bytes: int
    kv_bytes: int  # for each token of context
    layer_flops: int  # for each token
    head_flops: int  # for each sampled token
    attention_flops: int  # for each token and each token of its context

    @classmethod
    def of(cls, config: dict[str, int], itemsize: int) -> "Costs":
        hidden, layers, heads = (
            config["hidden_size"],
            config["num_hidden_layers"],
            config["num_attention_heads"],
        )
        dim, kv_heads = config.get("head_dim") or hidden // heads, config.get("num_key_value_heads", heads)
        in_layers = layers * hidden * (2 * dim * (heads + kv_heads) + 3 * config["intermediate_size"])
        in_head = hidden * config["vocab_size"]
        kv_bytes = 2 * layers * kv_heads * dim * itemsize
        return cls(
            (in_layers + in_head) * itemsize, kv_bytes, 2 * in_layers, 2 * in_head, 4 * layers * heads * dim
        )

    def prefill_s(self, hardware: Hardware, tokens: int, before: int = 0) -> float:
        flops = tokens * (self.layer_flops + self.attention_flops * (before + tokens / 2)) + self.head_flops
        return flops / hardware.flops_per_s

    def decode_s(self, hardware: Hardware, streams: int, context: float) -> float:
        """Reading and arithmetic overlap perfectly."""
        flops = streams * (self.layer_flops + self.head_flops + self.attention_flops * context)
        read = self.weight_bytes + streams * context * self.kv_bytes
        return max(flops / hardware.flops_per_s, read / hardware.bytes_per_s)


def measure(dtype: str = "bfloat16", cores: int | None = None) -> Hardware:
    target, cores = host_target(), cores or cpu_limit()
    dot = target.has_dot and dtype == "bfloat16"
    chains, rounds = 2 * target.register_rows, 4_000_000
    flops, arithmetic = chains * target.lanes * (4 if dot else 2), _arithmetic(target, chains, dot)
    if dot and target.has_amx:
        flops, arithmetic, rounds = 4 * 2 * 16 * 16 * 32, _amx_arithmetic(), rounds // 8
    source = arithmetic + "".join(_reads(streams) for streams in STREAMS)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(source), target_machine(target))
    engine.finalize_object()
    memory, share = reserve(READ_BYTES, huge=True).fill_(0), READ_BYTES // cores // 4096 * 4096

    def best_s(name: str, count: int) -> float:
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address(name))
        return _best_s(lambda core: function(memory.data_ptr() + core * share, count), cores)

    # Runs that are a power of two apart would share cache sets.
    read_s = min(best_s(f"read{streams}", share // streams - 576) for streams in STREAMS)
    flops *= cores * rounds
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), target.machine)
    return Hardware(name, cores, target.name, share * cores / read_s, flops / best_s("multiply", rounds))


def _best_s(work: Callable[[int], None], cores: int, passes: int = 4) -> float:
    allowed = sorted(os.sched_getaffinity(0))

    def run(core: int) -> None:
        if cores == len(allowed):
            os.sched_setaffinity(0, {allowed[core]})
        for _ in range(passes):
            work(core)

    times = []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(run, range(cores)))
            times.append((time.perf_counter() - start) / passes)
    return min(times)


def _loop(name: str, step: int, before: str, body: str, after: str) -> str:
    return f"""
        define void @{name}(ptr %memory, i64 %count) {{
        entry: {before}
          br label %loop
        loop: {body}
          %next = add i64 %i, {step}
          %more = icmp ult i64 %next, %count
          br i1 %more, label %loop, label %exit
        exit: {after}
          ret void
        }}"""


_COUNTER = "%i = phi i64 [0, %entry], [%next, %loop]\n"


def _reads(streams: int) -> str:
    """Touches each cache line of `streams` runs of `count` bytes, with a prefetch well ahead."""
    body = _COUNTER + "".join(
        f"""%start{s} = mul i64 %count, {s}
            %offset{s} = add i64 %start{s}, %i
            %line{s} = getelementptr i8, ptr %memory, i64 %offset{s}
            %ahead{s} = getelementptr i8, ptr %line{s}, i64 {2048 // streams}
            call void @llvm.prefetch.p0(ptr %ahead{s}, i32 0, i32 3, i32 1)
            load volatile i64, ptr %line{s}
        """
        for s in range(streams)
    )
    declaration = "\ndeclare void @llvm.prefetch.p0(ptr, i32, i32, i32)" if streams == STREAMS[0] else ""
    return _loop(f"read{streams}", 64, "", body, "") + declaration


def _arithmetic(target: Target, chains: int, dot: bool) -> str:
    """Independent chains of multiply-adds in registers."""
    sums = f"<{target.lanes} x float>"
    factor = "<32 x bfloat>" if dot else sums
    name = "llvm.x86.avx512bf16.dpbf16ps.512" if dot else f"llvm.fmuladd.v{target.lanes}f32"
    before, phis, body, after = f"%x = load volatile {factor}, ptr %memory\n", _COUNTER, "", ""
    for c in range(chains):
        arguments = [f"{sums} %sum{c}", f"{factor} %x", f"{factor} %x"]
        before += f"%first{c} = load volatile {sums}, ptr %memory\n"
        phis += f"%sum{c} = phi {sums} [%first{c}, %entry], [%new{c}, %loop]\n"
        body += f"%new{c} = call {sums} @{name}({', '.join(arguments if dot else arguments[::-1])})\n"
        after += f"store volatile {sums} %new{c}, ptr %memory\n"
    declaration = f"\ndeclare {sums} @{name}({sums}, {factor}, {factor})"
    return _loop("multiply", 1, before, phis + body, after) + declaration


def _amx_arithmetic() -> str:
    """Four independent products of whole matrix registers."""
    shapes = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])
    products = (f"call void @llvm.x86.tdpbf16ps(i8 {c}, i8 {4 + c // 2}, i8 {6 + c % 2})\n" for c in range(4))
    loop = _loop(
        "multiply", 1, "call void @llvm.x86.ldtilecfg(ptr @shapes)", _COUNTER + "".join(products), ""
    )
    return f"""{loop}
        @shapes = private constant [64 x i8] [{", ".join(f"i8 {byte}" for byte in shapes)}]
        declare void @llvm.x86.ldtilecfg(ptr)
        declare void @llvm.x86.tdpbf16ps(i8, i8, i8)"""


if __name__ == "__main__":
    print(measure())
