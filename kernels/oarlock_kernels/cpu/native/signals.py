"""A counter that threads or processes can wait on: they spin for a moment, then sleep in the kernel.

A signal is two words: the count, and a futex that is odd while anyone sleeps on it.
"""

from oarlock_kernels.cpu.native import TARGET
from oarlock_kernels.cpu.native.language import (
    Words,
    address,
    atomic_add,
    atomic_load,
    atomic_or,
    compare_and_swap,
    jit,
    relax,
    syscall,
)

SYS_FUTEX, SYS_YIELD, SYS_SEND, SYS_RECEIVE, SYS_POLL = {
    "x86_64": (202, 24, 44, 45, 271),
    "aarch64": (98, 124, 206, 207, 73),
}[TARGET.machine]
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_EVERYONE = 2**31 - 1


@jit
def post(signal: Words, amount: int) -> None:
    atomic_add(signal, amount)
    futex = atomic_load(signal + 1)
    if futex & 1 and compare_and_swap(signal + 1, futex, futex + 1):
        syscall(SYS_FUTEX, address(signal + 1), _FUTEX_WAKE, _EVERYONE, 0)


@jit
def spin_until(signal: Words, count: int, spins: int) -> bool:
    """A spin takes 20 to 50 ns."""
    while atomic_load(signal) < count:
        if spins == 0:
            return False
        spins -= 1
        relax()
    return True


@jit
def wait_until(signal: Words, count: int, spins: int) -> None:
    while not spin_until(signal, count, spins):
        futex = atomic_or(signal + 1, 1) | 1
        if atomic_load(signal) < count:
            syscall(SYS_FUTEX, address(signal + 1), _FUTEX_WAIT, futex & 0xFFFFFFFF, 0)
