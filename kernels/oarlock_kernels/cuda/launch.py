"""How kernels are launched, and the rules that all of them keep.

- A model's shapes are compile-time constants. Whatever a request can change is named in
  `do_not_specialize`, or else Triton would compile again for a count of 1 or an odd address.
- On Hopper and later, kernels are chained: each starts while the one before it still runs, which hides the
  gap between them. So each waits its turn before it writes anything, or reads anything but weights.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Gpu:
    """What tile sizes and grids depend on. The defaults stand in for a card under Triton's interpreter."""

    multiprocessors: int = 2
    shared_bytes: int = 227 * 1024
    chained: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls()
        card: Any = torch.cuda.get_device_properties(device)
        return cls(card.multi_processor_count, card.shared_memory_per_block_optin, chained=card.major >= 9)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **constants: object) -> None:
        kernel[grid](*args, **constants, CHAINED=self.chained, launch_pdl=self.chained)


# Triton's own versions of these two cost microseconds a call.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@triton.jit
def take_turn(CHAINED: tl.constexpr):
    """Lets the next kernel start, then waits until all earlier ones have finished."""
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def silu(x):
    return x / (1 + tl.exp(-x))


@triton.jit
def pick(values, chosen):
    """The one of `values` at which `chosen` is true."""
    return tl.sum(tl.where(chosen, values, 0))
