"""Node rank 0: connects the group's `Leader` to its own member, the workers and the API process."""

import logging
import time

import msgspec
import zmq

from oarlock.group import sockets
from oarlock.group.leader import Leader
from oarlock.group.messages import DRAINED, Ending, Heartbeat, Status
from oarlock.messages.launch import GroupState
from oarlock.supervisor.front import ApiProcess
from oarlock.supervisor.member import Member, bind_host
from oarlock.supervisor.network import listen
from oarlock.supervisor.processes import Exits
from oarlock.supervisor.role import Role
from oarlock.supervisor.settings import Settings, core_address

logger = logging.getLogger(__name__)


class Leading(Role):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        engine = settings.engine
        if engine.nnodes > 1:
            host = bind_host(engine.master_addr)
            for port in (engine.master_port, engine.master_port + 1):
                listen("::" if host == "*" else host, port, "--master-port and the next").close()
            address = sockets.tcp_address(host, engine.master_port)
            self.socket = sockets.bind(zmq.ROUTER, address, settings.group_secret)
        self._leader = Leader(settings.instance, engine.nnodes, settings.recovery, self._in_step, time.time)
        self._api = ApiProcess(settings, self._leader) if settings.server else None
        self._leader.api_ready = self._api is None
        self._member = Member(settings)
        self._identities: dict[int, bytes] = {}  # of the seated workers' connections, by node rank
        self._announced: object = None

    @property
    def fds(self) -> list[int]:
        front = self._api or self._caller
        return self._member.fds + (front.channel.fds if front else [])

    @property
    def ending(self) -> Ending | None:
        return self._leader.ending

    def end(self, ending: Ending) -> None:
        self._leader.end(ending.exit_code, ending.message)

    def drain(self) -> None:
        super().drain()
        self._leader.draining = True
        if self.status.phase == "Starting" or not (self._api and self._leader.api_ready):
            self.end(Ending(DRAINED, "Stopped with no request open."))

    def turn(self, exits: Exits, ticks: bool) -> None:
        leader, member = self._leader, self._member
        member.poll(exits)
        if ticks:
            member.tick()
        leader.pin = member.pin
        leader.hear(member.heartbeat())
        if self._api:
            self._api.poll(exits)
            if ticks:
                self._api.tick()
        heard = self._receive(Heartbeat)
        for identity, worker in heard:
            leader.hear(worker)
            if leader.roster.holds_seat(worker):
                self._identities[worker.node_rank] = identity
        if ticks:
            leader.tick()
        if member.ending:
            self.end(member.ending)
        self._check_for_end(ticks)
        leader.hear(own := member.heartbeat())

        status = leader.status()
        order = leader.order(own, status)
        self._tell_front(status)
        self._tell_workers(heard, status)
        member.follow(order)
        if status.phase == "Ready" and self.status.phase == "Starting":
            self._log_ready(status)
        self.status, self.available = status, order.available

    def _in_step(self) -> dict[int, int]:
        return self._member.ranks[0].record.requests if self._member.ranks else {}

    def _tell_front(self, status: Status) -> None:
        leader, checkpoint = self._leader, self._member.checkpoint
        front = self._api or self._caller
        assert front
        front.channel.tell(
            GroupState(
                epoch=status.epoch,
                phase=status.phase,
                message=status.message,
                checkpoint=checkpoint.folder if checkpoint else None,
                tokenizer=checkpoint.tokenizer_folder if checkpoint else None,
                capacity=leader.capacity,
                core_address=core_address(status.instance, status.epoch) if leader.generating else None,
                alone=leader.strikes.alone,
                condemned=leader.strikes.condemned,
            )
        )

    def _tell_workers(self, heard: list[tuple[bytes, Heartbeat]], status: Status) -> None:
        """Each heartbeat is answered, and news does not wait for one."""
        if self.socket is None:
            return
        leader = self._leader
        recipients = dict(heard)
        news = (status.epoch, status.phase, leader.launched, leader.pin, leader.ending)
        if news != self._announced:
            self._announced = news
            for node, identity in self._identities.items():
                if seat := leader.roster.seats.get(node):
                    recipients.setdefault(identity, seat.heartbeat)
        for identity, worker in recipients.items():
            # A ROUTER drops what it cannot deliver, so this never blocks.
            self.socket.send_multipart([identity, msgspec.json.encode(leader.order(worker, status))])

    def _log_ready(self, status: Status) -> None:
        server = self._settings.server
        where = ""
        if server:
            host = f"[{server.host}]" if ":" in server.host else server.host
            where = f" at {'https' if server.ssl_certfile else 'http'}://{host}:{server.port}"
        logger.info("Ready%s, with %d rank(s).", where, len(status.ranks))
