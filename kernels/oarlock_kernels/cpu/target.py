"""The kinds of processor that the kernels are compiled for, and sizes that Python and they both rely on."""

import ctypes
import os
import platform
from dataclasses import dataclass

from llvmlite import binding

BFLOAT16, FLOAT16, FLOAT32 = range(3)
SUM, GATHER, BROADCAST = range(3)
SEGMENT = 16  # a product's inner dimension is padded to this, and the KV cache groups this many tokens
PLANES = SEGMENT // 2  # of a packed weight
SCRATCH_BYTES = 16 << 20  # each thread's own; only the part that is used becomes resident
LINE_WORDS = 16  # int64s between counters that different threads write
SLOT_BYTES = 256 << 10  # what a rank offers the others at a time
MAILBOX_BYTES = 8 * LINE_WORDS + 2 * SLOT_BYTES


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    machine: str
    cpu: str
    features: tuple[str, ...] = ()
    lanes: int = 8  # float32s in a vector; LLVM splits it where registers are narrower
    register_rows: int = 6  # as many rows of sums as leave vector registers for the operands

    @property
    def panel(self) -> int:
        """The columns of a register tile."""
        return 2 * self.lanes

    @property
    def has_amx(self) -> bool:
        """Intel's matrix registers, which multiply bfloat16s."""
        return "amx-bf16" in self.features

    @property
    def tile_rows(self) -> int:
        return 32 if self.has_amx else self.register_rows

    @property
    def has_dot(self) -> bool:
        """One instruction multiplies pairs of bfloat16s and adds them to float32s."""
        return "avx512bf16" in self.features


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "movbe", "lzcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

TARGETS = (  # the fastest first
    Target("amx", "x86_64", "x86-64-v4", (*_AVX512, "avx512bf16", "amx-tile", "amx-bf16"), 16, 12),
    Target("avx512bf16", "x86_64", "x86-64-v4", (*_AVX512, "avx512bf16"), lanes=16, register_rows=12),
    Target("avx512", "x86_64", "x86-64-v4", _AVX512, lanes=16, register_rows=12),
    Target("avx2", "x86_64", "x86-64-v3", _AVX2),
    Target("sse2", "x86_64", "x86-64", register_rows=3),
    Target("neon", "aarch64", "generic"),
)


def runnable_targets() -> list[Target]:
    features = binding.get_host_cpu_features()
    targets = [
        target
        for target in TARGETS
        if target.machine == platform.machine() and all(features.get(name) for name in target.features)
    ]
    if features.get("amx-tile"):
        # Linux lends the registers only to a process that asks: arch_prctl(REQ_XCOMP_PERM, XTILEDATA).
        if ctypes.CDLL(None).syscall(158, 0x1023, 18):
            targets = [target for target in targets if not target.has_amx]
        # Here the vector dot product has half the rate of float32 multiply-adds.
        targets.sort(key=lambda target: target.has_dot and not target.has_amx)
    return targets


def host_target() -> Target:
    """The first that this processor runs, unless OARLOCK_CPU_TARGET names another."""
    targets = runnable_targets()
    if not targets:
        raise ValueError(f"The Numba kernels do not run on {platform.machine()}. Use --kernels reference.")
    wanted = os.environ.get("OARLOCK_CPU_TARGET") or targets[0].name
    for target in targets:
        if target.name == wanted:
            return target
    names = ", ".join(target.name for target in targets)
    raise ValueError(f"OARLOCK_CPU_TARGET is {wanted!r}, but this processor runs only {names}.")


def target_machine(target: Target) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(f"{target.machine}-unknown-linux-gnu").create_target_machine(
        cpu=target.cpu, features=",".join(f"+{name}" for name in target.features), reloc="pic", jit=True
    )
