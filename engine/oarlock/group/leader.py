"""The group's epochs: heartbeats and ticks go in, orders come out. No I/O, and time only labels failures."""

import logging
from collections.abc import Callable

from oarlock.config.recovery import RecoveryConfig
from oarlock.group.history import History
from oarlock.group.messages import (
    DRAINED,
    FAILED,
    REFUSED,
    TICK_S,
    Ending,
    Failure,
    Heartbeat,
    Order,
    Pin,
    RankReport,
    RankStatus,
    Reason,
    Status,
)
from oarlock.group.roster import Roster
from oarlock.group.strikes import Strikes
from oarlock.group.verdicts import StallWatch, find_laggard
from oarlock.messages.launch import Capacity, Phase

logger = logging.getLogger(__name__)

_FIRST_START_RETRIES = 2
_CAUSE_WAIT_S = 0.75  # from a collective's error to the news of what caused it
_HEARD_S = 2 * TICK_S
_MAX_STEPS_IN_FLIGHT = 2
_RESTART_STRETCH = 3  # a rank that starts marks its progress less often than one that steps


class Leader:
    def __init__(
        self,
        instance: str,
        nnodes: int,
        config: RecoveryConfig,
        requests_in_step: Callable[[], dict[int, int]],
        unix_time: Callable[[], float],
    ) -> None:
        self.instance = instance
        self.roster = Roster(instance, nnodes, config.unreachable_timeout)
        self.strikes = Strikes()
        self.history = History(unix_time)
        self.epoch = 1
        self.launched = False
        self.generating = False  # this epoch's ranks are ready, and none has a fault
        self.capacity: Capacity | None = None  # set once the ranks have been ready
        self.pin: Pin | None = None
        self.api_ready = False
        self.draining = False
        self.ending: Ending | None = None
        self._config = config
        self._requests_in_step = requests_in_step
        self._was_ready = False
        self._transport: str | None = None
        self._devices: dict[int, str] = {}
        self._veterans: set[str] = set()  # instances whose ranks have been ready
        self._watch = StallWatch()
        self._restart_stall_s = _RESTART_STRETCH * config.stalled_timeout
        self._overrun_s = config.recovery_timeout
        self._symptom_s = self._outage_s = self._restarting_s = self._launched_s = 0.0

    def hear(self, member: Heartbeat) -> None:
        displaced = self.roster.hear(member, self.generating)
        if displaced and self.launched:
            message = f"Member {member.node_rank} on {displaced.host} was replaced by {member.host}."
            self._restart(self._blame("Exited", message, displaced), counts=False)
        if self.roster.holds_seat(member):
            self.history.add_stacks(member)
        self._decide()

    def tick(self) -> None:
        for member in self.roster.tick():
            if self.launched or self.capacity:
                silence = f"has been silent for {self._config.unreachable_timeout:g} s"
                message = f"Member {member.node_rank} on {member.host} {silence}."
                self._restart(self._blame("Unreachable", message, member))
        if self.launched and all(seat.silent_s <= _HEARD_S for seat in self.roster.seats.values()):
            self._judge_progress()
        if self.generating and self.api_ready:
            self.strikes.tick_healthy()
        else:
            self._outage_s += TICK_S
        self._judge_overrun()
        self._decide()

    def api_failed(self, reason: Reason, message: str, traceback: str = "") -> None:
        """The ranks hold requests that nobody waits for any more, so they restart too."""
        self.api_ready = False
        host = self.roster.seats[0].heartbeat.host
        self._restart(Failure(node_rank=0, host=host, reason=reason, message=message, traceback=traceback))

    def end(self, exit_code: int, message: str) -> None:
        if self.ending is None:
            self.ending = Ending(exit_code, message)
            self.launched = self.generating = False

    @property
    def phase(self) -> Phase:
        if self.ending and self.ending.exit_code != DRAINED:
            return "Failed"
        if self.draining or self.ending:
            return "Draining"
        if self._was_ready and not self.history.open:
            return "Ready"
        return "Recovering" if self._was_ready else "Starting"

    def order(self, member: Heartbeat, status: Status) -> Order:
        seated = self.roster.holds_seat(member)
        ending = self.roster.dismissal(member) or self.ending
        if not ending and member.leaving and not (seated and self.capacity):
            ending = Ending(DRAINED, f"Member {member.node_rank} served nothing.")
        waited_out = self._outage_s >= self._config.recovery_timeout
        return Order(
            status=status,
            launch=seated and self.launched,
            available=seated and status.phase in ("Ready", "Recovering") and not waited_out,
            pin=self.pin,
            capacity=self.capacity,
            ending=ending,
        )

    def status(self) -> Status:
        ranks = [
            RankStatus(
                rank=rank.rank,
                node_rank=member.node_rank,
                pid=rank.pid,
                host=member.host,
                step=rank.step,
                heartbeat_age=rank.beat_age_s + max(0, self.roster.seats[member.node_rank].silent_s - TICK_S),
            )
            for member, rank in self._ranks()
            if rank.pid
        ]
        failures = self.history.failures
        return Status(
            instance=self.instance,
            epoch=self.epoch,
            phase=self.phase,
            message=self.ending.message if self.ending else self._awaited(),
            restarts=self.epoch - 1,
            missing=self.roster.missing,
            transport=self._transport,
            ranks=ranks,
            last_failure=failures[-1] if failures else None,
            failures=failures,
        )

    def _members(self) -> list[Heartbeat]:
        return [seat.heartbeat for _, seat in sorted(self.roster.seats.items())]

    def _ranks(self) -> list[tuple[Heartbeat, RankReport]]:
        return [
            (member, rank)
            for member in self._members()
            if member.epoch == self.epoch
            for rank in member.ranks
        ]

    def _awaited(self) -> str:
        if missing := self.roster.missing:
            return f"Waiting for node rank {', '.join(map(str, missing))}. {self.roster.refusal}".strip()
        if self.generating:
            return "" if self.api_ready else "Waiting for the API process."
        if self.launched:
            return "The ranks are loading the model." if not self._symptom_s else "A collective failed."
        for member in self._members():
            if member.preparing or not member.clear:
                return f"Member {member.node_rank} is {member.preparing or 'ending its old ranks'}."
        return ""

    def _decide(self) -> None:
        if self.ending:
            return
        members, ranks = self._members(), self._ranks()
        if faulty := [
            (member, rank) for member, rank in ranks if rank.fault and rank.fault.kind != "Symptom"
        ]:
            self._judge_fault(*faulty[0])
        elif not self.launched:
            agreed = len({member.fingerprint for member in members}) == 1 and not self.roster.missing
            self.launched = agreed and all(member.clear and not member.preparing for member in members)
        elif any(rank.fault for _, rank in ranks):
            self.generating = False
        elif not self.generating and self._all_forked() and all(rank.ready for _, rank in ranks):
            self._begin_generating()
        if self.generating and self.api_ready:
            self._was_ready, self._outage_s = True, 0.0
            self.history.close()

    def _judge_fault(self, member: Heartbeat, rank: RankReport) -> None:
        fault = rank.fault
        assert fault and fault.kind != "Symptom"
        if fault.kind == "Refused" and self.capacity is None:
            self.end(REFUSED, fault.message)
            return
        reason: Reason = "Raised" if fault.kind == "Refused" else fault.kind
        verb = "froze" if reason == "Frozen" else reason.lower()
        message = f"Rank {rank.rank} on {member.host} {verb}: {fault.message}"
        failure = self._blame(reason, message, member, rank.rank, fault.traceback)
        self._restart(failure, suspects_requests=reason != "Frozen")

    def _all_forked(self) -> bool:
        return all(member.epoch == self.epoch for member in self._members())

    def _begin_generating(self) -> None:
        for member, rank in self._ranks():
            assert rank.ready
            self.capacity = self.capacity or rank.ready.capacity
            self._transport = rank.ready.transport
            self._devices[rank.rank] = rank.ready.device
            self._veterans.add(member.instance)
        self._restart_stall_s = self._watch.stretch(_RESTART_STRETCH * self._config.stalled_timeout)
        self._overrun_s = max(self._overrun_s, _RESTART_STRETCH * self._launched_s)
        self._watch = StallWatch()
        self._restarting_s = 0.0
        self.generating = True

    def _has_newcomer(self) -> bool:
        return any(member.instance not in self._veterans for member in self._members())

    def _judge_progress(self) -> None:
        ranks = self._ranks()
        if symptom := next((rank.fault for _, rank in ranks if rank.fault), None):
            self._symptom_s += TICK_S
            if self._symptom_s >= _CAUSE_WAIT_S:
                message = f"A collective failed, and no rank is at fault: {symptom.message}"
                failure = Failure(reason="Raised", message=message, traceback=symptom.traceback)
                self._restart(failure, suspects_requests=True)
            return
        self._launched_s += TICK_S
        reports = [rank for _, rank in ranks]
        self._watch.observe(reports)
        if self.generating:
            bound_s = self._watch.stretch(self._config.stalled_timeout)
        else:
            bound_s = self._config.startup_timeout if self._has_newcomer() else self._restart_stall_s
        if self._watch.stuck_s < bound_s:
            return
        stuck = f"made no progress for {bound_s:g} s " + (
            "in a step" if self.generating else "while starting"
        )
        if laggard := find_laggard(reports):
            member = next(member for member, rank in ranks if rank is laggard)
            message = f"Rank {laggard.rank} on {member.host} {stuck}."
            failure = self._blame("Stalled", message, member, laggard.rank)
        else:
            failure = Failure(reason="Stalled", message=f"The ranks {stuck}, and none is behind the others.")
        self._restart(failure, suspects_requests=True)

    def _judge_overrun(self) -> None:
        """Time spent waiting for a member, or for its first load, is not the restart's."""
        if self.capacity and not (self.generating or self.roster.missing or self._has_newcomer()):
            self._restarting_s += TICK_S
            if self._restarting_s > self._overrun_s:
                self.end(FAILED, f"The ranks did not restart in place within {self._overrun_s:g} s.")

    def _blame(
        self, reason: Reason, message: str, member: Heartbeat, rank: int | None = None, traceback: str = ""
    ) -> Failure:
        if rank is None and member.ranks:
            rank = member.ranks[0].rank
        return Failure(
            rank=rank,
            node_rank=member.node_rank,
            host=member.host,
            device=None if rank is None else self._devices.get(rank),
            reason=reason,
            message=message,
            traceback=traceback,
        )

    def _restart(self, failure: Failure, suspects_requests: bool = False, counts: bool = True) -> None:
        if self.ending:
            return
        self.history.add(failure, self.epoch)
        if any(rank.step > _MAX_STEPS_IN_FLIGHT for _, rank in self._ranks()):  # so one has ended well
            self.strikes.condemned_in_a_row = 0
        if counts:
            in_step = self._requests_in_step() if suspects_requests else {}
            if (request := self.strikes.record(self.epoch, in_step)) is not None:
                logger.error("Request %d failed the ranks while it ran alone, and is dropped.", request)
        allowed = self._config.max_restarts
        if not self._was_ready:
            allowed = min(allowed, _FIRST_START_RETRIES)
        if self._config.restart_policy == "RecreateGroup":
            self.end(FAILED, failure.message)
        elif self.strikes.restarts_in_a_row > allowed:
            self.end(FAILED, f"{allowed} in-place restarts in a row did not help. {failure.message}")
        elif (count := self.strikes.condemned_in_a_row) > allowed:
            self.end(FAILED, f"{count} requests in a row failed alone, and no step works. {failure.message}")
        else:
            self.epoch += 1
            self.launched = self.generating = False
            self._watch = StallWatch()
            self._symptom_s = self._launched_s = 0.0
