"""What every member does, the leader too: get ready to fork, follow orders, and report on its ranks."""

import os
import socket

from oarlock.group.children import ChildLaunch
from oarlock.group.messages import FAILED, REFUSED, Ending, Fault, Heartbeat, Order, Pin, next_action
from oarlock.group.sockets import epoch_secret, tcp_address
from oarlock.messages.launch import RankLaunch
from oarlock.supervisor.fetch import Fetched
from oarlock.supervisor.forks import ForkServer
from oarlock.supervisor.network import Router, is_loopback
from oarlock.supervisor.processes import Child, Exits, describe_exit
from oarlock.supervisor.ranks import Rank
from oarlock.supervisor.settings import Settings, core_address

_UNKILLABLE_S = 30


class Member:
    def __init__(self, settings: Settings) -> None:
        self.pin: Pin | None = None
        self.checkpoint: Fetched | None = None
        self.ranks: list[Rank] = []
        self.leaving = False
        self._settings = settings
        self._engine = engine = settings.engine
        self._forks = ForkServer(settings)
        self._fetch: Child[Pin | Fetched | Fault] | None = None
        self._leader = settings.instance if engine.node_rank == 0 else ""
        self._epoch = self._sequence = 0
        self._ending: Ending | None = None
        self._shard_fds: list[int] = []
        if engine.node_rank == 0:
            self._start_fetch(None)
        self.router = Router(engine.master_addr if engine.nnodes > 1 else "127.0.0.1", engine.master_port)
        self._common = settings.common()

    @property
    def ending(self) -> Ending | None:
        """Set when this member cannot go on, whatever its leader says."""
        return self._ending or self._forks.ending

    @property
    def fds(self) -> list[int]:
        fetching = self._fetch.channel.fds if self._fetch else []
        return (
            self._forks.child.channel.fds + fetching + [fd for rank in self.ranks for fd in rank.channel.fds]
        )

    def poll(self, exits: Exits) -> None:
        self._forks.poll(exits)
        self._poll_fetch(exits)
        if self.checkpoint:
            self._forks.prepare(self.checkpoint.folder)
        for rank in self.ranks:
            rank.poll(exits)

    def tick(self) -> None:
        self._forks.tick(owes_rank=any(rank.unforked for rank in self.ranks))
        for rank in self.ranks:
            rank.tick()
            if not rank.gone and (rank.doomed_s or 0) > _UNKILLABLE_S:
                self._ending = Ending(FAILED, f"Rank {rank.number} outlived SIGKILL by {_UNKILLABLE_S} s.")

    def heartbeat(self) -> Heartbeat:
        self._sequence += 1
        return Heartbeat(
            instance=self._settings.instance,
            sequence=self._sequence,
            node_rank=self._engine.node_rank,
            incarnation=self._settings.member.incarnation,
            host=socket.gethostname(),
            settings=self._common,
            leader=self._leader,
            fingerprint=self.checkpoint.fingerprint if self.checkpoint else None,
            preparing=self._preparing(),
            epoch=self._epoch,
            ranks=[rank.report() for rank in self.ranks],
            clear=all(rank.gone for rank in self.ranks),
            leaving=self.leaving,
        )

    def follow(self, order: Order) -> None:
        if order.status.instance != self._leader:
            self._leader, self._epoch, self.checkpoint = order.status.instance, 0, None
        if order.pin and self._engine.node_rank and not (self.checkpoint or self._fetch or self.ending):
            self._start_fetch(order.pin)
        if order.pin and order.pin != self.pin:  # it was fetched for an earlier leader
            self.checkpoint = None
        action = next_action(order, self.heartbeat())
        if action == "kill":
            failure = order.status.last_failure
            stalled = failure is not None and (failure.reason, failure.epoch) == ("Stalled", self._epoch)
            for rank in self.ranks:
                rank.end(dump_stack=stalled)
        elif action == "fork":
            self._epoch = order.status.epoch
            first = self._engine.node_rank * self._engine.ranks_per_node
            self.ranks = [
                Rank(
                    self._launch(first + index, order),
                    self._forks,
                    fd,
                    self._settings.recovery.frozen_timeout,
                )
                for index, fd in enumerate(self._shard_fds)
            ]

    def _preparing(self) -> str:
        if self.router.route is None:
            return f"looking up {self._engine.master_addr}"
        if self.checkpoint is None:
            return f"fetching {self._engine.model}"
        return "" if self._forks.loaded else "importing the engine"

    def _launch(self, rank: int, order: Order) -> RankLaunch:
        assert self.checkpoint and self.router.route
        if self._engine.nnodes == 1:
            plan_address = f"ipc://@oarlock-{self._leader}-{self._epoch}-plan"
        else:
            host = bind_host(self._engine.master_addr) if rank == 0 else self.router.route.leader
            plan_address = tcp_address(host, self._engine.master_port + 1)
        return RankLaunch(
            config=self._engine,
            checkpoint=self.checkpoint.folder,
            epoch=self._epoch,
            rank=rank,
            secret=epoch_secret(self._settings.secret_under(self._leader), self._epoch),
            plan_address=plan_address,
            local_address=self.router.route.local,
            core_address=core_address(self._leader, self._epoch),
            shard_path="",  # the rank names its own copy of the descriptor
            capacity=order.capacity,
        )

    def _start_fetch(self, pin: Pin | None) -> None:
        self._fetch = Child(
            "oarlock.supervisor.fetch",
            lambda fd: ChildLaunch(engine=self._engine, member=self._settings.member, channel_fd=fd, pin=pin),
            Pin | Fetched | Fault,
        )
        for fd in self._shard_fds:
            os.close(fd)
        self._shard_fds = [os.memfd_create("oarlock-shard") for _ in range(self._engine.ranks_per_node)]

    def _poll_fetch(self, exits: Exits) -> None:
        if self._fetch is None:
            return
        for message in self._fetch.channel.receive():
            if isinstance(message, Pin):
                self.pin = message
            elif isinstance(message, Fetched):
                self.checkpoint = message
            else:
                self._ending = Ending(REFUSED if message.kind == "Refused" else FAILED, message.message)
        if (code := self._fetch.collect(exits)) is not None:
            self._fetch = None
            if code and not (self.checkpoint or self._ending):
                self._ending = Ending(FAILED, f"Fetching {self._engine.model} failed: {describe_exit(code)}")


def bind_host(master_addr: str) -> str:
    """The leader may be known by an address that is not its own, such as a Service's."""
    if not is_loopback(master_addr):
        return "*"
    return "127.0.0.1" if master_addr == "localhost" else master_addr
