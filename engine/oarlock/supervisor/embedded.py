"""A supervisor for `LLM`: the caller's process takes the place of the API process."""

import socket
import subprocess
import sys

import msgspec

from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.config.recovery import MemberConfig, RecoveryConfig
from oarlock.group.children import report
from oarlock.group.link import Link
from oarlock.group.messages import REFUSED
from oarlock.messages.launch import GroupState
from oarlock.supervisor.loop import supervise
from oarlock.supervisor.processes import spawn
from oarlock.supervisor.settings import Settings

_CLOSE_TIMEOUT_S = 20


class EmbeddedSupervisor:
    """It ends, with its ranks, on `close` or when the caller's process does."""

    def __init__(self, engine: EngineConfig, recovery: RecoveryConfig, member: MemberConfig) -> None:
        settings = Settings.create(engine, recovery, member, server=None)
        self._socket, theirs = socket.socketpair()
        with theirs:
            settings = msgspec.structs.replace(settings, link_fd=theirs.fileno())
            self.process = spawn(__name__, settings, pass_fds=[theirs.fileno()])
        self.link = Link(self._socket.dup().detach(), settings.secret_under(settings.instance))

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        self._socket.shutdown(socket.SHUT_RDWR)  # reaches every copy of the descriptor
        self._socket.close()
        self.link.close()
        try:
            self.process.wait(_CLOSE_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def _main() -> int:
    settings = msgspec.json.decode(sys.stdin.buffer.read(), type=Settings)
    assert settings.link_fd is not None
    with socket.fromfd(settings.link_fd, socket.AF_UNIX, socket.SOCK_STREAM) as link:
        try:
            return supervise(settings)
        except StartError as error:
            report(link, GroupState(epoch=0, phase="Failed", message=str(error)))
            return REFUSED


if __name__ == "__main__":
    sys.exit(_main())
