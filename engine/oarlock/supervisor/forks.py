"""The supervisor's end of the fork server. Running ranks do not need it, so it is quietly replaced."""

import logging
import socket

import msgspec

from oarlock.group.children import ChildLaunch, Preload
from oarlock.group.messages import FAILED, REFUSED, Ending, Fault
from oarlock.group.verdicts import Pulse
from oarlock.messages.launch import RankLaunch
from oarlock.supervisor.processes import Child, Exits, describe_exit, read_vitals
from oarlock.supervisor.settings import Settings

logger = logging.getLogger(__name__)

_MAX_DEATHS_IN_A_ROW = 3
# With these, importing numpy starts no thread, and asking for a GPU does not initialize CUDA.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class ForkServer:
    def __init__(self, settings: Settings) -> None:
        self.ending: Ending | None = None
        self._settings = settings
        self._deaths = 0
        self._wanted: Preload | None = None
        self._preloaded: Preload | None = None
        self._start()

    def prepare(self, checkpoint: str) -> None:
        """Call it in every turn."""
        self._wanted = Preload(checkpoint)
        self.child.channel.tell(self._wanted)

    @property
    def loaded(self) -> bool:
        return self._preloaded is not None and self._preloaded == self._wanted

    def fork(self, launch: RankLaunch, fds: list[int]) -> None:
        """If the request is lost, so are the descriptors, and the rank's channel ends."""
        try:
            socket.send_fds(self.child.channel.socket, [msgspec.json.encode(launch)], fds)
        except OSError as error:
            logger.warning("The fork server took no request: %s.", error)

    def poll(self, exits: Exits) -> None:
        for message in self.child.channel.receive():
            if isinstance(message, Fault):
                self.ending = Ending(REFUSED, message.message)
            else:
                self._preloaded, self._deaths = message, 0
        if (code := self.child.collect(exits)) is None or self.ending:
            return
        self._deaths += 1
        if self._deaths >= _MAX_DEATHS_IN_A_ROW:
            self.ending = Ending(FAILED, f"The fork server cannot start: {describe_exit(code)}")
        else:
            logger.warning("Starting a new fork server: %s", describe_exit(code))
            self._start()

    def tick(self, owes_rank: bool) -> None:
        if self.ending:
            return
        config = self._settings.recovery
        # At rest it needs no sign of life.
        self._rests += self._wanted is None or (self.loaded and not owes_rank)
        vitals = read_vitals(self.child.pid)
        self._pulse.observe(self._rests, vitals)
        patient = not self.loaded and vitals.state != "stopped"
        if self._pulse.lifeless_s >= (config.startup_timeout if patient else config.frozen_timeout):
            logger.warning("The fork server froze.")
            self.child.kill()

    def _start(self) -> None:
        self._preloaded = None
        self._pulse = Pulse()
        self._rests = 0
        self.child: Child[Preload | Fault] = Child(
            "oarlock.core.forkserver",
            lambda fd: ChildLaunch(engine=self._settings.engine, member=self._settings.member, channel_fd=fd),
            Preload | Fault,
            socket_type=socket.SOCK_SEQPACKET,
            env=_ENVIRONMENT,
        )
