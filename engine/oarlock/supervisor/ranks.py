"""One rank's process, as its supervisor sees it."""

import contextlib
import logging
import os
import signal
import socket

from oarlock.group.children import DUMP_SIGNAL
from oarlock.group.messages import TICK_S, Fault, RankReport
from oarlock.group.record import RankRecord
from oarlock.group.verdicts import Pulse
from oarlock.messages.launch import RankLaunch, RankReady
from oarlock.supervisor.forks import ForkServer
from oarlock.supervisor.processes import Channel, Exits, describe_exit, read_vitals

logger = logging.getLogger(__name__)

_DUMP_WAIT_S = 2 * TICK_S
_MAX_STACK_BYTES = 1 << 14


class Rank:
    def __init__(self, launch: RankLaunch, forks: ForkServer, shard_fd: int, frozen_timeout_s: float) -> None:
        self.number = launch.rank
        self.record = RankRecord.create()
        self.ready: RankReady | None = None
        self.gone = False
        self.doomed_s: float | None = None  # since it was told to end
        self._frozen_timeout_s = frozen_timeout_s
        self._fault: Fault | None = None
        self._pulse = Pulse()
        self._dumping = False
        self._stack = ""
        self._stack_fd = os.memfd_create("oarlock-stack")
        ours, theirs = socket.socketpair()
        self.channel: Channel[RankReady | Fault] = Channel(ours, RankReady | Fault)
        with theirs:
            forks.fork(launch, [self.record.fd, theirs.fileno(), self._stack_fd, shard_fd])
        os.close(self.record.fd)

    @property
    def unforked(self) -> bool:
        return not self.gone and not self.record.pid

    def poll(self, exits: Exits) -> None:
        if self.gone:
            return
        for message in self.channel.receive():
            if isinstance(message, Fault):
                self._note(message)
            else:
                self.ready = message
        if self.record.pid in exits:
            self._finish(describe_exit(exits[self.record.pid]))
        elif self.unforked and self.channel.ended:
            self._finish("the fork server ended before it was forked.")
        elif self.doomed_s is not None and (not self._dumping or self._dump_is_over()):
            self.signal(signal.SIGKILL)

    def tick(self) -> None:
        if self.gone:
            return
        if self.doomed_s is not None:
            self.doomed_s += TICK_S
        elif self.record.pid:
            self._pulse.observe(self.record.num_beats, read_vitals(self.record.pid))
            # While it starts, it may wait long for a GPU's driver with the GIL held.
            lifeless_s = self._pulse.lifeless_s if self.ready else self._pulse.stopped_s
            if lifeless_s >= self._frozen_timeout_s:
                self._note(Fault("Frozen", f"it showed no sign of life for {self._frozen_timeout_s:g} s."))

    def end(self, dump_stack: bool) -> None:
        if self.doomed_s is None:
            self.doomed_s = 0.0
            self._dumping = dump_stack and self.record.num_beats > 0  # its handler is set before it beats
            self.signal(DUMP_SIGNAL if self._dumping else signal.SIGKILL)

    def signal(self, number: int) -> None:
        if not self.gone and self.record.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.record.pid, number)

    def report(self) -> RankReport:
        return RankReport(
            rank=self.number,
            pid=self.record.pid,
            step=self.record.step,
            open=self.record.open,
            num_marks=self.record.num_marks,
            num_advances=self.record.num_advances,
            beat_age_s=self._pulse.beat_age_s,
            starved=self._pulse.starved,
            ready=self.ready,
            fault=self._fault,
            stack=self._stack,
        )

    def _dump_is_over(self) -> bool:
        assert self.doomed_s is not None
        return self.doomed_s >= (TICK_S if os.fstat(self._stack_fd).st_size else _DUMP_WAIT_S)

    def _note(self, fault: Fault) -> None:
        if self.doomed_s is None and (self._fault is None or self._fault.kind == "Symptom"):
            self._fault = fault

    def _finish(self, how: str) -> None:
        stack = _as_traceback(os.pread(self._stack_fd, _MAX_STACK_BYTES, 0).decode(errors="replace"))
        self._note(Fault("Exited", how, stack))
        if self._dumping:
            self._stack = stack
            logger.warning("Rank %d was here when the group stalled:", self.number, extra={"detail": stack})
        self.gone = True
        self.channel.close()
        os.close(self._stack_fd)


def _as_traceback(dump: str) -> str:
    """faulthandler puts the main thread last but its innermost call first. A tail should end on that call."""
    threads = [block.splitlines() for block in dump.split("\n\n") if "most recent call first" in block]
    lines = [line for head, *calls in threads for line in (head.replace("first", "last"), *reversed(calls))]
    return "\n".join(lines)
