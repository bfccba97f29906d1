"""A worker: sends heartbeats to its leader, and follows the orders that come back."""

import contextlib
import logging

import msgspec
import zmq
from msgspec.structs import replace

from oarlock.group import sockets
from oarlock.group.messages import DRAINED, TICK_S, Ending, Heartbeat, Order
from oarlock.messages.launch import GroupState, Phase
from oarlock.supervisor.member import Member
from oarlock.supervisor.processes import Exits
from oarlock.supervisor.role import Role
from oarlock.supervisor.settings import SECRET_VARIABLE, Settings

logger = logging.getLogger(__name__)

_RECONNECT_S = 1  # after a blip, a new connection is faster than TCP's backoff on the old one
_HINT_S = 20


class Following(Role):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._member = Member(settings)
        self._order: Order | None = None
        self._ending: Ending | None = None
        self._silent_s = self._unanswered_s = 0.0
        self._has_stepped = False
        self._reported: object = None

    @property
    def fds(self) -> list[int]:
        return self._member.fds + (self._caller.channel.fds if self._caller else [])

    @property
    def ending(self) -> Ending | None:
        return self._ending

    def end(self, ending: Ending) -> None:
        self._ending = self._ending or ending

    def drain(self) -> None:
        super().drain()
        self._member.leaving = True

    def turn(self, exits: Exits, ticks: bool) -> None:
        member = self._member
        member.poll(exits)
        if ticks:
            member.tick()
            self._silent_s += TICK_S
            self._unanswered_s += TICK_S
            if self._silent_s == _HINT_S:
                logger.warning("%s Check that it runs, and has the same %s.", self._waiting, SECRET_VARIABLE)
        for _, order in self._receive(Order):
            self._order = order
            self._silent_s = self._unanswered_s = 0.0
        if self._order:
            member.follow(self._order)
        if ending := member.ending or (self._order.ending if self._order else None):
            self.end(ending)
        if self.draining and self._leaderless:
            self.end(Ending(DRAINED, "Stopped with no leader to serve."))
        self._check_for_end(ticks)
        self._has_stepped |= any(rank.ready for rank in member.ranks)
        self._send(member.heartbeat(), ticks)
        self._update_status()

    @property
    def _leaderless(self) -> bool:
        return self._order is None or self._silent_s > self._settings.recovery.unreachable_timeout

    @property
    def _waiting(self) -> str:
        engine = self._settings.engine
        return f"Waiting for the leader at {engine.master_addr} port {engine.master_port}."

    def _send(self, heartbeat: Heartbeat, ticks: bool) -> None:
        route = self._member.router.route
        if route is None:
            return
        # Until the first answer, a handshake on a slow link gets longer.
        if self.socket is None or self._unanswered_s > _RECONNECT_S * (3 if self._leaderless else 1):
            if self.socket is not None:
                self.socket.close()
                self._member.router.refresh()
            address = sockets.tcp_address(route.leader, self._settings.engine.master_port)
            self.socket = sockets.connect(zmq.DEALER, address, self._settings.group_secret)
            self._unanswered_s = 0.0
        ranks = [(rank.ready, rank.fault) for rank in heartbeat.ranks]
        news = (
            heartbeat.leader,
            heartbeat.preparing,
            heartbeat.epoch,
            heartbeat.clear,
            heartbeat.leaving,
            ranks,
        )
        if ticks or news != self._reported:
            self._reported = news
            with contextlib.suppress(zmq.Again):
                self.socket.send(msgspec.json.encode(heartbeat), zmq.NOBLOCK)

    def _update_status(self) -> None:
        order = self._order
        group = order.status if order else self.status
        phase: Phase = group.phase
        message = self._waiting if self._leaderless else group.message
        if self._ending:
            phase, message = (
                "Draining" if self._ending.exit_code == DRAINED else "Failed",
                self._ending.message,
            )
        elif self.draining:
            phase = "Draining"
        elif not self._has_stepped:
            phase = "Starting"
        elif self._leaderless:
            phase = "Recovering"
        self.status = replace(
            group,
            instance=self._settings.instance,
            node_rank=self._settings.engine.node_rank,
            phase=phase,
            message=message,
            leader_age=self._silent_s if order else None,
        )
        waited_out = self._silent_s >= self._settings.recovery.recovery_timeout
        self.available = (
            bool(order and order.available) and phase in ("Ready", "Recovering") and not waited_out
        )
        if self._caller:
            self._caller.channel.tell(GroupState(epoch=group.epoch, phase=phase, message=message))
