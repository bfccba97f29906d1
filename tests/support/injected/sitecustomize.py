"""Faults inside a rank. support.faults puts this folder on a server's PYTHONPATH, and arms them by files."""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

POISON = [101, 102, 103, 104, 105]  # a prompt with these tokens makes the last rank raise
DECODE_POISON = [101, 101, 102, 102, 103]  # these, but only in a decode
SCHEDULER_POISON = [105, 104, 103, 102, 101]  # and these, rank 0 before they are in a step


def injected_raise():
    raise ArithmeticError("an injected fault")


def injected_spin():
    while True:
        pass


def injected_sleep():
    time.sleep(3600)


def injected_hold_gil():
    """Busy, and without a beat."""
    sum(range(1 << 60))


def injected_segfault():
    ctypes.CDLL(None).prctl(4, 0)  # no core file
    ctypes.string_at(8)


def injected_kill():
    os.kill(os.getpid(), signal.SIGKILL)


def injected_freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def injected_device_assert():
    import torch

    torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.int64, device="cuda")]


def injected_hang_device():
    import torch

    torch.cuda._sleep(1 << 42)  # clock cycles: over half an hour


class Injector:
    def __init__(self, folder):
        self.folder = folder
        self.launch = self.record = None
        self.ready = False
        self.passed = 0
        self.seated = {}

    def reach(self, point):
        path = self.folder / f"rank{self.launch.rank}"
        try:
            fault = json.loads(path.read_text())
        except FileNotFoundError:
            return
        if fault["at"] != point:
            return
        self.passed += 1
        if self.passed <= fault["after"]:
            return
        self.passed = 0
        (self.folder / "fired").write_text(repr(time.monotonic()))
        if not fault.get("always"):
            path.unlink()
        if fault["action"] == "crawl":  # slow, but advancing
            for _ in range(int(fault["seconds"] / 0.2)):
                time.sleep(0.2)
                self.record.advance()
        else:
            globals()[f"injected_{fault['action']}"]()

    def install(self):
        from oarlock.core import rank
        from oarlock.runner.runner import Runner
        from oarlock.scheduler.ledger import Ledger

        run_rank, load_model, submit = rank.run_rank, rank.load_model, Runner.submit
        seat = Ledger.seat

        def faulty_run_rank(launch, record, report_ready):
            def note_ready(ready):
                self.ready = True
                report_ready(ready)

            self.launch, self.record = launch, record
            run_rank(launch, record, note_ready)

        def faulty_load_model(*args, **kwargs):
            self.reach("load")
            return load_model(*args, **kwargs)

        def faulty_submit(runner, plan):
            if plan.chunks:
                self.reach("step" if self.ready else "warm_up")
            if self.ready and (self.folder / "pace").exists():
                time.sleep(0.01)
            last = self.launch.rank == self.launch.config.tensor_parallel_size - 1
            if last and any(request.prompt == POISON for request in plan.seated.values()):
                injected_raise()
            self.seated |= plan.seated
            for chunk in plan.chunks:
                if last and chunk.seat not in plan.seated and self.seated[chunk.seat].prompt == DECODE_POISON:
                    injected_raise()
            submit(runner, plan)

        def faulty_seat(ledger, sequence):
            if sequence.request.prompt == SCHEDULER_POISON:
                injected_raise()
            return seat(ledger, sequence)

        rank.run_rank, rank.load_model, Runner.submit = faulty_run_rank, faulty_load_model, faulty_submit
        Ledger.seat = faulty_seat


if "oarlock.server" in sys.orig_argv:
    signal.signal(signal.SIGUSR2, lambda *_: injected_spin())  # hangs the event loop
if "oarlock.core.forkserver" in sys.orig_argv:
    _uninstalled = [Injector(Path(os.environ["INJECTED_FAULTS"]))]
    os.register_at_fork(before=lambda: _uninstalled and _uninstalled.pop().install())
if "oarlock.cli" in sys.orig_argv and "INJECTED_IMPATIENCE" in os.environ:  # for waits that have no flag
    from oarlock.supervisor import loop, member, role

    member._UNKILLABLE_S = role._DRAIN_MARGIN_S = loop._REAP_TIMEOUT_S = loop._FAILED_LINGER_S = 1
