"""Which member holds each node rank. No clock and no I/O."""

import logging
from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from oarlock.group.messages import DRAINED, FAILED, REFUSED, TICK_S, Ending, Heartbeat

logger = logging.getLogger(__name__)


@dataclass
class Seat:
    heartbeat: Heartbeat
    silent_s: float = 0.0


class Roster:
    def __init__(self, instance: str, nnodes: int, unreachable_s: float) -> None:
        self.seats: dict[int, Seat] = {}
        self.refusal = ""  # the latest, for as long as a seat is empty
        self._instance = instance
        self._nnodes = nnodes
        self._unreachable_s = unreachable_s
        self._incarnations: dict[int, int] = {}
        self._dismissed: deque[str] = deque(maxlen=1024)  # instances

    @property
    def missing(self) -> list[int]:
        return [node for node in range(self._nnodes) if node not in self.seats or self._is_silent(node)]

    def holds_seat(self, member: Heartbeat) -> bool:
        seat = self.seats.get(member.node_rank)
        return seat is not None and seat.heartbeat.instance == member.instance

    def hear(self, member: Heartbeat, group_generates: bool) -> Heartbeat | None:
        """Seats the member if it may sit. Returns the member that it displaces."""
        if member.leader != self._instance:
            member = replace(member, fingerprint=None, preparing="joining", epoch=0, ranks=[])
        node, seat = member.node_rank, self.seats.get(member.node_rank)
        if ending := self.dismissal(member):
            if ending.exit_code == REFUSED and ending.message != self.refusal:
                logger.error("%s", ending.message)
                self.refusal = ending.message
            if self.holds_seat(member):
                del self.seats[node]
            return None
        if seat and self.holds_seat(member):
            if member.sequence > seat.heartbeat.sequence:  # an old connection may deliver late
                self.seats[node] = Seat(member)
            return None
        if seat and not self._is_silent(node):
            outranks = member.incarnation > seat.heartbeat.incarnation or seat.heartbeat.leaving
            # The holder serves on while its successor fetches and imports.
            if not outranks or member.leaving or (group_generates and member.preparing):
                return None
        self.seats[node] = Seat(member)
        self._incarnations[node] = member.incarnation
        self.refusal = ""
        if node:
            logger.info("Member %d joined from %s.", node, member.host)
        if seat:
            self._dismissed.append(seat.heartbeat.instance)
        return seat.heartbeat if seat else None

    def tick(self) -> list[Heartbeat]:
        """Returns the members that have just become unreachable."""
        heard = [node for node in self.seats if node and not self._is_silent(node)]
        for node, seat in self.seats.items():
            seat.silent_s += TICK_S if node else 0
        return [self.seats[node].heartbeat for node in heard if self._is_silent(node)]

    def dismissal(self, member: Heartbeat) -> Ending | None:
        if member.instance == self._instance:
            return None
        name = f"Member {member.node_rank} on {member.host}"
        leader = self.seats[0].heartbeat
        for setting, wanted in leader.settings.items():
            if (value := member.settings.get(setting)) != wanted:
                return Ending(REFUSED, f"{name} has {setting} {value}, but the leader has {wanted}.")
        if not 0 < member.node_rank < self._nnodes:
            return Ending(REFUSED, f"{name} needs a --node-rank from 1 to {self._nnodes - 1}.")
        fetched = member.leader == self._instance and member.fingerprint and leader.fingerprint
        if fetched and member.fingerprint != leader.fingerprint:
            return Ending(REFUSED, f"{name} has a checkpoint that differs from the leader's.")
        outranked = member.incarnation < self._incarnations.get(member.node_rank, 0)
        if outranked or member.instance in self._dismissed:
            return Ending(DRAINED if member.leaving else FAILED, f"{name} has been replaced.")
        return None

    def _is_silent(self, node: int) -> bool:
        return self.seats[node].silent_s > self._unreachable_s
