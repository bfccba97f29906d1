"""The parent of a pool's helpers. It pays for imports and setup once, so a killed helper costs only a fork.

It also holds the helpers to what they may take together, and ends when the pool's process does.
"""

import contextlib
import gc
import math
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
PATROL_INTERVAL_PER_HELPER_S = 0.004  # keeps the patrol's own cost to a few percent of a core
QUICK_CALL_S = 0.003
MAX_DEBT_S = 0.3  # a helper that has been slow for longer gives way to the ranks
GIVE_WAY_NICENESS = 10
WEIGHT_PER_NICENESS = 1.25  # Linux's


@dataclass
class Child:
    process: psutil.Process
    charged_at: float
    cpu_s: float = 0.0
    num_sleeps: int = 0  # about one for each call
    debt_s: float = 0.0

    def charge(self) -> None:
        """By CPU time for each call and not by share of a core, which is small for each of many."""
        elapsed_s = time.monotonic() - self.charged_at
        self.charged_at += elapsed_s
        with self.process.oneshot():
            cpu_s, num_sleeps = sum(self.process.cpu_times()[:2]), self.process.num_ctx_switches().voluntary
            never_slept = num_sleeps == self.num_sleeps and self.process.status() == psutil.STATUS_RUNNING
        excess_s = cpu_s - self.cpu_s - QUICK_CALL_S * (num_sleeps - self.num_sleeps)
        self.debt_s = max(0, self.debt_s + (elapsed_s if never_slept else excess_s))
        self.cpu_s, self.num_sleeps = cpu_s, num_sleeps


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
                try:
                    order, descriptors, _, _ = socket.recv_fds(self._orders, ORDER.size, 1)
                except ConnectionResetError:  # the pool has ended with a notice unread
                    return
                if not order:
                    return
                (pid,) = ORDER.unpack(order)
                if pid == FORK:
                    self._fork(descriptors[0])
                elif pid in self._children:
                    os.kill(pid, signal.SIGKILL)
            interval_s = max(PATROL_INTERVAL_S, PATROL_INTERVAL_PER_HELPER_S * len(self._children))
            if time.monotonic() - self._patrolled_at >= interval_s:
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
            self._children[pid] = Child(psutil.Process(pid), time.monotonic())
            return
        try:
            die_with_parent(parent)
            self._orders.close()
            serve(socket.socket(fileno=descriptor), self._launch.memory_bytes)
        finally:
            os._exit(0)

    def _patrol(self) -> None:
        self._patrolled_at = time.monotonic()
        for pid in list(self._children):
            if os.waitpid(pid, os.WNOHANG)[0]:
                del self._children[pid]
        self._make_slow_helpers_give_way()
        self._hold_to_memory_limit()

    def _make_slow_helpers_give_way(self) -> None:
        for child in self._children.values():
            child.charge()
        slow = [child.process for child in self._children.values() if child.debt_s > MAX_DEBT_S]
        for process in slow:  # together they weigh what one would, as far as niceness goes
            niceness = os.nice(0) + GIVE_WAY_NICENESS + round(math.log(len(slow), WEIGHT_PER_NICENESS))
            process.nice(max(niceness, process.nice()))

    def _hold_to_memory_limit(self) -> None:
        inherited = psutil.Process().memory_info().data
        grown = {pid: max(0, c.process.memory_info().data - inherited) for pid, c in self._children.items()}
        while sum(grown.values()) > self._launch.total_memory_bytes:
            largest = max(grown, key=grown.__getitem__)
            with contextlib.suppress(OSError):  # first, so that the pool knows why the helper ended
                self._orders.send(ORDER.pack(largest), socket.MSG_DONTWAIT)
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
