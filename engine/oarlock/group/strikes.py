"""Finds the request that kills ranks, and counts the restarts that no request explains."""

from dataclasses import dataclass

from oarlock.group.messages import TICK_S

_ALONE_AT = 2
_STEADY_S = 30  # of health ends a run of restarts
_FORGET_S = 900  # of health ends all suspicion; longer than any prefill
_MAX_REMEMBERED = 8192


@dataclass
class _Suspect:
    num_generated: int
    first_epoch: int
    strikes: int = 0


class Strikes:
    def __init__(self) -> None:
        self.condemned: list[int] = []
        # With no step that ended well between them. A bad device makes every request look guilty.
        self.condemned_in_a_row = 0
        self._suspects: dict[int, _Suspect] = {}
        self._unexplained: set[int] = set()  # epochs
        self._healthy_s = 0.0

    @property
    def alone(self) -> list[int]:
        return [request for request, suspect in self._suspects.items() if suspect.strikes >= _ALONE_AT]

    @property
    def restarts_in_a_row(self) -> int:
        return len(self._unexplained)

    def record(self, epoch: int, in_step: dict[int, int]) -> int | None:
        """Counts a failure against the requests in the step. Returns the one that it condemns, if any."""
        self._healthy_s = 0.0
        suspects = {request: self._strike(epoch, request, count) for request, count in in_step.items()}
        self._suspects = dict([*(self._suspects | suspects).items()][-_MAX_REMEMBERED:])
        if all(suspect.strikes != _ALONE_AT for suspect in suspects.values()):
            self._unexplained.add(epoch)
        if len(suspects) != 1:
            return None
        [(request, suspect)] = suspects.items()
        if suspect.strikes <= _ALONE_AT:
            return None
        self._unexplained -= {suspect.first_epoch, epoch}
        del self._suspects[request]
        self.condemned = [*self.condemned, request][-_MAX_REMEMBERED:]
        self.condemned_in_a_row += 1
        return request

    def tick_healthy(self) -> None:
        self._healthy_s += TICK_S
        if self._healthy_s >= _STEADY_S:
            self._unexplained.clear()
        if self._healthy_s >= _FORGET_S:
            self._suspects, self.condemned = {}, []

    def _strike(self, epoch: int, request: int, num_generated: int) -> _Suspect:
        suspect = self._suspects.pop(request, None)
        # One token proves nothing: it comes from the prefill after a restart, and decodes run other code.
        if suspect is None or num_generated > suspect.num_generated + 1:
            suspect = _Suspect(num_generated, epoch)
        suspect.num_generated = num_generated
        suspect.strikes += 1
        return suspect
