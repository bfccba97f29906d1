"""Runs a tape of ops on the calling thread, with whichever workers have a core at the time.

Every item that is ever offered has a ticket, and tickets only grow. An op's tickets are dealt into one lane
for each thread, so that a thread reads one run of memory; a thread that has emptied its lane takes from the
others. An op ends when its items are done, so nobody waits for a thread that holds no ticket, and a thread
that wakes late finds that its tickets are gone.
"""

from oarlock_kernels.cpu.native.language import (
    Words,
    address,
    atomic_load,
    atomic_store,
    compare_and_swap,
    jit,
    kernel,
    most,
    run_item,
    syscall,
    words,
)
from oarlock_kernels.cpu.native.machine import prepare_thread
from oarlock_kernels.cpu.native.signals import SYS_YIELD, post, spin_until, wait_until
from oarlock_kernels.cpu.target import LINE_WORDS

# The pool's words. The first two are the signal that counts the tickets offered.
_FIRST_TICKET, _OP, _CLOSED = 2, 3, 4
_DONE = LINE_WORDS  # the signal that counts the tickets done
_LANES = 2 * LINE_WORDS  # each lane's next ticket, a line apart

_CALLER_SPINS = 4000
_WORKER_SPINS, _WORKER_ROUNDS = 200, 40  # between rounds, an idle worker offers its core to others


@jit
def _take_part(thread: int, scratch: Words, pool: Words, threads: int, first: int, end: int) -> None:
    scratch[0] = -1
    done = 0
    for turn in range(threads):
        lane = (thread + turn) % threads
        counter = pool + (_LANES + lane * LINE_WORDS)
        lane_first = first + (end - first) * lane // threads
        lane_end = first + (end - first) * (lane + 1) // threads
        while True:
            seen = atomic_load(counter)
            ticket = most(seen, lane_first)
            if ticket >= lane_end:
                break
            if compare_and_swap(counter, seen, ticket + 1):
                run_item(words(pool[_OP]), ticket - first, scratch)  # the ticket keeps the op in place
                done += 1
    if done:
        post(pool + _DONE, done)


@kernel
def run_tape(length: int, scratch: Words, pool: Words, threads: int, tape: Words) -> int:
    """Stops at the first op of one item that returns an error, and returns that."""
    prepare_thread()
    at = 0
    while at < length:
        op = tape + at
        at += op[0]
        if op[2] <= 1 or threads == 1:
            scratch[0] = -1
            for item in range(op[2]):
                error: int = run_item(op, item, scratch)
                if error:
                    return error
            continue
        first = pool[0]
        pool[_OP] = address(op)
        atomic_store(pool + _FIRST_TICKET, first)
        post(pool, op[2])
        _take_part(0, scratch, pool, threads, first, first + op[2])
        wait_until(pool + _DONE, first + op[2], _CALLER_SPINS)
    return 0


@kernel
def work(thread: int, scratch: Words, pool: Words, threads: int) -> None:
    prepare_thread()
    end = 0
    while True:
        for _ in range(_WORKER_ROUNDS):
            if spin_until(pool, end + 1, _WORKER_SPINS):
                break
            syscall(SYS_YIELD, 0, 0, 0, 0)
        wait_until(pool, end + 1, 0)
        end = atomic_load(pool)
        first = atomic_load(pool + _FIRST_TICKET)  # if it is a later op's, it is at least `end`
        if atomic_load(pool + _CLOSED):
            return
        if first < end:
            _take_part(thread, scratch, pool, threads, first, end)


@kernel
def close(item: int, scratch: Words, pool: Words) -> None:
    atomic_store(pool + _CLOSED, 1)
    post(pool, 1)


@kernel
def mark(item: int, scratch: Words, progress: Words) -> None:
    atomic_store(progress, progress[0] + 1)
