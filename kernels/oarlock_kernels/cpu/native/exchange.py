"""Collectives between ranks, in rounds of at most SLOT_BYTES from each.

Every rank has a mailbox: a signal that counts its rounds, then two slots that the rounds use in turn. Ranks
of one host read each other's mailboxes, and none starts a round before the others have started the last, so
a slot is never written while it is read. The mailbox of a rank on another host is a private copy, which is
filled from a socket. `peers` is each rank's (mailbox, socket), the socket being -1 on this host.
"""

import errno
import select
import socket

from oarlock_kernels.cpu.native import LANES
from oarlock_kernels.cpu.native.language import (
    Bytes,
    Words,
    address,
    copy_bytes,
    floats,
    jit,
    kernel,
    least,
    raw,
    syscall,
    words,
)
from oarlock_kernels.cpu.native.signals import SYS_POLL, SYS_RECEIVE, SYS_SEND, post, wait_until
from oarlock_kernels.cpu.native.vectors import load, store_some
from oarlock_kernels.cpu.target import BROADCAST, GATHER, LINE_WORDS, SLOT_BYTES, SUM

_SPINS = 8000
_SOCKET_TRIES = 400  # of about 0.5 microseconds each, before sleeping
_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


@jit
def _is_needed(kind: int, sender: int, receiver: int) -> bool:
    return kind == SUM or (kind == GATHER and receiver == 0) or (kind == BROADCAST and sender == 0)


@jit
def _transfer(scratch: Words, kind: int, peers: Words, rank: int, size: int, slot: int, count: int) -> int:
    """Sends and receives at once, so that full buffers block nobody. An error is 256 * peer + errno."""
    left, polls = scratch, scratch + 2 * size  # for each peer, bytes to send and then bytes to receive
    for peer in range(size):
        remote = peers[2 * peer + 1] >= 0
        left[2 * peer] = count if remote and _is_needed(kind, rank, peer) else 0
        left[2 * peer + 1] = count if remote and _is_needed(kind, peer, rank) else 0
    idle = 0
    while True:
        waiting = 0
        for way in range(2 * size):
            if left[way] == 0:
                continue
            peer, receiving = way >> 1, way & 1
            at = peers[2 * (peer if receiving else rank)] + slot + count - left[way]
            moved = syscall(
                SYS_RECEIVE if receiving else SYS_SEND, peers[2 * peer + 1], at, left[way], _FLAGS
            )
            if moved > 0:
                left[way] -= moved
                idle = 0
            elif moved != -errno.EAGAIN and moved != -errno.EINTR:
                return 256 * peer + (-moved if moved else errno.ECONNRESET)
            if left[way]:
                polls[waiting] = peers[2 * peer + 1] | (select.POLLIN if receiving else select.POLLOUT) << 32
                waiting += 1
        if waiting == 0:
            return 0
        idle += waiting
        if idle > _SOCKET_TRIES:
            syscall(SYS_POLL, address(polls), waiting, 0, 0)


@kernel
def exchange(
    item: int,
    scratch: Words,
    kind: int,
    peers: Words,
    rank: int,
    size: int,
    x: Bytes,
    x_stride: int,
    rows: int,
    row_bytes: int,
    out: Bytes,  # [rows, size, row_bytes] for GATHER; the others overwrite x
) -> int:
    signal = words(peers[2 * rank])
    for row in range(rows):
        for start in range(0, row_bytes, SLOT_BYTES):
            count, part = least(SLOT_BYTES, row_bytes - start), x + (row * x_stride + start)
            slot = 8 * LINE_WORDS + (signal[0] & 1) * SLOT_BYTES
            copy_bytes(raw(signal) + slot, part, count)
            post(signal, 1)
            error = _transfer(scratch, kind, peers, rank, size, slot, count)
            if error:
                return error
            for peer in range(size):
                if peers[2 * peer + 1] < 0:
                    wait_until(words(peers[2 * peer]), signal[0], _SPINS)

            if kind == BROADCAST:
                copy_bytes(part, raw(peers[0] + slot), count)
            for peer in range(size if kind == GATHER and rank == 0 else 0):
                to = out + ((row * size + peer) * row_bytes + start)
                copy_bytes(to, raw(peers[2 * peer] + slot), count)
            for i in range(0, count if kind == SUM else 0, 4 * LANES):
                total = load(floats(peers[0] + slot + i))
                for peer in range(1, size):
                    total += load(floats(peers[2 * peer] + slot + i))
                store_some(floats(part + i), total, (count - i) >> 2)
    return 0
