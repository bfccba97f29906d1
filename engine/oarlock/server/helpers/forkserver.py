"""The parent of a pool's helpers. It pays for imports and setup once, so a killed helper costs only a fork.

It also holds the helpers to what they may take together, and ends when the pool's process does.
"""

import gc
import os
import select
import signal
import socket
import sys
import time
from dataclasses import dataclass

import psutil
from msgspec import msgpack

from oarlock.group.children import die_with_parent
from oarlock.server.helpers.calls import FORK, ORDER, Launch, perform
from oarlock.server.helpers.helper import serve

PATROL_INTERVAL_S = 0.25
FREE_CPU_SHARE = 0.1  # a helper may use this much of a core for ever,
FREE_CPU_BURST_S = 0.3  # and this much more at once, before it gives way to the ranks
GIVE_WAY_NICENESS = 10


@dataclass
class Child:
    process: psutil.Process
    cpu_s: float = 0.0
    cpu_debt_s: float = 0.0


class ForkServer:
    def __init__(self, orders: socket.socket, launch: Launch) -> None:
        self._orders = orders
        self._launch = launch
        self._children: dict[int, Child] = {}  # not reaped yet, so their pids cannot be anyone else's
        self._patrolled_at = time.monotonic()

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._orders, select.POLLIN)
        while True:
            if poller.poll(PATROL_INTERVAL_S * 1000 if self._children else None):
                order, descriptors, _, _ = socket.recv_fds(self._orders, ORDER.size, 1)
                if not order:
                    return
                (pid,) = ORDER.unpack(order)
                if pid == FORK:
                    self._fork(descriptors[0])
                elif pid in self._children:
                    os.kill(pid, signal.SIGKILL)
            if time.monotonic() - self._patrolled_at >= PATROL_INTERVAL_S:
                self._patrol()

    def end_children(self) -> None:
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
        for pid in self._children:
            os.waitpid(pid, 0)

    def _fork(self, descriptor: int) -> None:
        parent = os.getpid()
        if pid := os.fork():
            os.close(descriptor)
            self._children[pid] = Child(psutil.Process(pid))
            return
        try:
            die_with_parent(parent)
            self._orders.close()
            serve(socket.socket(fileno=descriptor), self._launch.memory_bytes)
        finally:
            os._exit(0)

    def _patrol(self) -> None:
        elapsed_s = time.monotonic() - self._patrolled_at
        self._patrolled_at += elapsed_s
        inherited = psutil.Process().memory_info().data
        grown = {}
        for pid, child in list(self._children.items()):
            if os.waitpid(pid, os.WNOHANG)[0]:
                del self._children[pid]
                continue
            grown[pid] = max(0, child.process.memory_info().data - inherited)
            used_s = sum(child.process.cpu_times()[:2]) - child.cpu_s
            child.cpu_s += used_s
            child.cpu_debt_s = max(0, child.cpu_debt_s + used_s - FREE_CPU_SHARE * elapsed_s)
            if child.cpu_debt_s > FREE_CPU_BURST_S:
                child.process.nice(os.nice(0) + GIVE_WAY_NICENESS)
        while sum(grown.values()) > self._launch.total_memory_bytes:
            largest = max(grown, key=grown.__getitem__)
            os.kill(largest, signal.SIGKILL)
            del grown[largest]


def main() -> None:
    orders = socket.socket(fileno=int(sys.argv[1]))
    launch = msgpack.decode(sys.stdin.buffer.read(), type=Launch)
    perform(launch.setup)
    gc.freeze()  # or a helper's first collection would copy every inherited page
    server = ForkServer(orders, launch)
    server.run()
    server.end_children()
    os._exit(0)


if __name__ == "__main__":
    main()
