"""Whoever holds the requests: the API process under `oarlock serve`, or the caller's own under `LLM`."""

import os
import socket

from oarlock.group.leader import Leader
from oarlock.group.link import ApiLaunch, Beat
from oarlock.group.messages import DRAINED, FAILED, REFUSED, Reason
from oarlock.group.verdicts import Pulse
from oarlock.supervisor.network import listen
from oarlock.supervisor.processes import Channel, Child, Exits, describe_exit, read_vitals
from oarlock.supervisor.settings import Settings


class Caller:
    """Its beats are not judged: between calls it may do anything."""

    def __init__(self, link_fd: int) -> None:
        self.channel: Channel[Beat] = Channel(socket.socket(fileno=link_fd), Beat)
        self.channel.socket.set_inheritable(False)
        self._pid = os.getppid()

    def has_left(self) -> bool:
        self.channel.receive()
        return self.channel.ended or os.getppid() != self._pid  # its forks may hold the link open


class ApiProcess:
    def __init__(self, settings: Settings, leader: Leader) -> None:
        assert settings.server
        self._settings = settings
        self._leader = leader
        self._listener = listen(settings.server.host, settings.server.port, "--port")
        self._condemned = False
        self._start()

    @property
    def channel(self) -> Channel[Beat]:
        return self._child.channel

    def poll(self, exits: Exits) -> None:
        leader = self._leader
        for beat in self.channel.receive():
            if beat.refusal is not None:
                leader.end(REFUSED, beat.refusal)
            elif not self._condemned:
                self._num_beats += 1
                leader.api_ready = beat.ready
        if leader.draining:
            self._listener.close()  # no successor will need it
        if (code := self._child.collect(exits)) is None or leader.ending:
            return
        if leader.draining and code == 0:
            leader.end(DRAINED, "Drained.")
            return
        self._fail("Exited", f"exited: {describe_exit(code)}")
        if leader.draining:
            leader.end(FAILED, "The API process failed during the drain.")
        elif not leader.ending:
            self._start()

    def tick(self) -> None:
        if self._condemned or self._leader.ending:
            return
        config = self._settings.recovery
        self._pulse.observe(self._num_beats, read_vitals(self._child.pid))
        # Its death costs every stream, so only a stopped process gets the short bound.
        hung_bound_s = config.stalled_timeout if self._leader.api_ready else config.startup_timeout
        if self._pulse.stopped_s >= config.frozen_timeout:
            self._fail("Frozen", f"froze: it showed no sign of life for {config.frozen_timeout:g} s.")
        elif self._pulse.hung_s >= hung_bound_s:
            self._fail("Stalled", f"hung: its event loop stood still for {hung_bound_s:g} s.")

    def _fail(self, reason: Reason, what: str) -> None:
        if not self._condemned:
            self._condemned = True
            self._child.kill()
            self._leader.api_failed(reason, f"The API process {what}")

    def _start(self) -> None:
        self._condemned = False
        self._num_beats = 0
        self._pulse = Pulse()
        self._child: Child[Beat] = Child(
            "oarlock.server", self._launch, Beat, keep_fds=[self._listener.fileno()]
        )

    def _launch(self, link_fd: int) -> ApiLaunch:
        settings = self._settings
        assert settings.server
        return ApiLaunch(
            engine=settings.engine,
            server=settings.server,
            recovery=settings.recovery,
            member=settings.member,
            secret=settings.secret_under(settings.instance),
            link_fd=link_fd,
            listen_fd=self._listener.fileno(),
        )
