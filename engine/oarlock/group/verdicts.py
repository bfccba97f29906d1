"""Whether a process is frozen or a group is stalled, and whom to name. No clock and no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.group.messages import TICK_S, RankReport

_STRETCH = 3  # a stall is this many times longer than any wait that ended well
_STARVED_WEIGHT = 0.1


class Vitals(NamedTuple):
    cpu_s: float
    state: str  # "running", "disk", "stopped" or "sleeping"


class Pulse:
    """One process's signs of life, sampled at each tick."""

    def __init__(self) -> None:
        self.beat_age_s = 0.0
        self.lifeless_s = 0.0  # no beat, no CPU time, and neither runnable nor waiting on a disk
        self.hung_s = 0.0  # no beat, though it had the chance
        self.stopped_s = 0.0
        self.starved = False
        self._num_beats = 0
        self._cpu_s = 0.0

    def observe(self, num_beats: int, vitals: Vitals) -> None:
        beating = num_beats != self._num_beats
        used_s = vitals.cpu_s - self._cpu_s
        waiting = vitals.state in ("running", "disk")
        self.beat_age_s = 0.0 if beating else self.beat_age_s + TICK_S
        self.lifeless_s = 0.0 if beating or used_s > 0 or waiting else self.lifeless_s + TICK_S
        self.starved = waiting and used_s < TICK_S / 10
        self.hung_s = 0.0 if beating else self.hung_s + _weigh_tick(self.starved)
        self.stopped_s = self.lifeless_s if vitals.state == "stopped" else 0.0
        self._num_beats, self._cpu_s = num_beats, vitals.cpu_s


class StallWatch:
    """How long ranks with work to do have made no progress."""

    def __init__(self) -> None:
        self.stuck_s = 0.0
        self.longest_wait_s = 0.0
        self._progress: object = None

    def observe(self, ranks: Sequence[RankReport]) -> None:
        progress = [(rank.num_marks, rank.num_advances, rank.step, rank.ready) for rank in ranks]
        if progress != self._progress or not any(map(_is_busy, ranks)):
            self.longest_wait_s = max(self.longest_wait_s, self.stuck_s)
            self.stuck_s = 0.0
        else:
            self.stuck_s += _weigh_tick(any(rank.starved for rank in ranks))
        self._progress = progress

    def stretch(self, bound_s: float) -> float:
        return max(bound_s, _STRETCH * self.longest_wait_s)


def find_laggard(ranks: Sequence[RankReport]) -> RankReport | None:
    """The rank that the others wait for, or None if all are stuck in the same place."""

    def place(rank: RankReport) -> tuple[int, bool, int]:
        # Among ranks that entered the same collectives, one that has gone to rest holds nobody up.
        return rank.num_marks, not _is_busy(rank), 0 if rank.ready else rank.num_advances

    last = min(ranks, key=place)
    return last if len(ranks) == 1 or any(place(rank) > place(last) for rank in ranks) else None


def _is_busy(rank: RankReport) -> bool:
    return rank.open or rank.ready is None


def _weigh_tick(starved: bool) -> float:
    """A process that is kept from running is slow, not stuck. But a disk may never answer."""
    return TICK_S * (_STARVED_WEIGHT if starved else 1)
