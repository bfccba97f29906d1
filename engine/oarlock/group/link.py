"""The link between the leader's supervisor and its API process: JSON lines on an inherited socket."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import msgspec
import zmq
from msgspec import Struct

from oarlock.config.engine import EngineConfig
from oarlock.config.recovery import MemberConfig, RecoveryConfig
from oarlock.config.server import ServerConfig
from oarlock.group import sockets
from oarlock.messages.launch import GroupState

_BEAT_S = 0.5
_MAX_LINE_BYTES = 1 << 22


class ApiLaunch(Struct, frozen=True, kw_only=True):
    """What `python -m oarlock.server` reads from stdin, as JSON."""

    engine: EngineConfig
    server: ServerConfig
    recovery: RecoveryConfig
    member: MemberConfig
    secret: str
    link_fd: int
    listen_fd: int  # the supervisor keeps it open, so clients wait out a restart of the API process


class Beat(Struct, frozen=True, kw_only=True):
    ready: bool = False
    refusal: str | None = None


class Link:
    """The API process's end."""

    def __init__(self, fd: int, secret: str) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._secret = secret
        self._ready = False

    async def states(self) -> AsyncIterator[GroupState]:
        """The group's state, now and at each change, until the supervisor ends.

        Meanwhile it beats from the caller's event loop: a loop that stops turning gets its process replaced.
        """
        reader, writer = await asyncio.open_unix_connection(sock=self._socket.dup(), limit=_MAX_LINE_BYTES)
        beating = asyncio.create_task(self._beat())
        try:
            with contextlib.suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    yield msgspec.json.decode(line, type=GroupState)
        finally:
            beating.cancel()
            writer.close()

    def connect_core(self, state: GroupState) -> sockets.Socket:
        """A PAIR socket to rank 0 of this state's epoch."""
        assert state.core_address is not None
        return sockets.connect(zmq.PAIR, state.core_address, sockets.epoch_secret(self._secret, state.epoch))

    def report_ready(self) -> None:
        """Requests are now answered. The group is not Ready before this."""
        self._ready = True
        self._send(Beat(ready=True))

    def refuse(self, sentence: str) -> None:
        """Ends the start with a permanent error. The caller then exits."""
        self._send(Beat(refusal=sentence))

    def close(self) -> None:
        self._socket.close()

    async def _beat(self) -> None:
        while True:
            self._send(Beat(ready=self._ready))
            await asyncio.sleep(_BEAT_S)

    def _send(self, beat: Beat) -> None:
        with contextlib.suppress(OSError):  # the supervisor is stopped or gone; `states` finds out which
            self._socket.send(msgspec.json.encode(beat) + b"\n", socket.MSG_DONTWAIT)
