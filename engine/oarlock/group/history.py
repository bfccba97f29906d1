"""The evidence of a group's latest failures."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from oarlock.group.messages import Failure, Heartbeat

logger = logging.getLogger(__name__)

_MAX_FAILURES = 10
# With these, a failure fits in a pod's termination message, which holds 4 KiB.
_MAX_MESSAGE_BYTES = 500
_MAX_TRACEBACK_BYTES = 2000


class History:
    def __init__(self, unix_time: Callable[[], float]) -> None:
        self.failures: list[Failure] = []
        self._unix_time = unix_time

    @property
    def open(self) -> bool:
        return bool(self.failures) and self.failures[-1].recovered_in is None

    def add(self, failure: Failure, epoch: int) -> None:
        logger.error("%s: %s", failure.reason, failure.message, extra={"detail": failure.traceback})
        # Readers tell failures apart by their times.
        time = max(self._unix_time(), self.failures[-1].time + 0.001 if self.failures else 0)
        message = failure.message.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        failure = replace(
            failure, epoch=epoch, time=time, message=message, traceback=_tail(failure.traceback)
        )
        self.failures = [*self.failures, failure][-_MAX_FAILURES:]

    def add_stacks(self, member: Heartbeat) -> None:
        """A stalled rank's stack is dumped after the verdict. If no rank is named, the first will do."""
        if not self.failures or (last := self.failures[-1]).traceback or last.epoch != member.epoch:
            return
        for rank in member.ranks:
            if rank.stack and rank.rank == (last.rank or 0):
                self.failures = [*self.failures[:-1], replace(last, traceback=_tail(rank.stack))]

    def close(self) -> None:
        if not self.open:
            return
        now = self._unix_time()
        self.failures = [
            replace(failure, recovered_in=round(max(0, now - failure.time), 3))
            if failure.recovered_in is None
            else failure
            for failure in self.failures
        ]
        logger.info("Recovered in %.2f s.", self.failures[-1].recovered_in)


def _tail(text: str) -> str:
    return text.encode()[-_MAX_TRACEBACK_BYTES:].decode(errors="ignore")
