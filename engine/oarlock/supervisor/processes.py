"""The supervisor's children, and the channels to them. Nothing here blocks."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import psutil

from oarlock.group.children import die_with_parent
from oarlock.group.verdicts import Vitals

T = TypeVar("T")

Exits = Mapping[int, int]  # exit codes by pid, of the children reaped in this turn of the loop

_STATES = {
    psutil.STATUS_RUNNING: "running",
    psutil.STATUS_DISK_SLEEP: "disk",
    psutil.STATUS_STOPPED: "stopped",
    psutil.STATUS_TRACING_STOP: "stopped",
}


class Channel(Generic[T]):
    """JSON lines on a Unix socket."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        self.socket = sock
        self.ended = False
        self._decoder: msgspec.json.Decoder[T] = msgspec.json.Decoder(incoming)
        self._received = self._unsent = b""
        self._told: object = None
        sock.setblocking(False)

    @property
    def fds(self) -> list[int]:
        return [] if self.ended else [self.socket.fileno()]

    def receive(self) -> list[T]:
        with contextlib.suppress(BlockingIOError):
            while not self.ended:
                try:
                    chunk = self.socket.recv(1 << 16)
                except ConnectionResetError:  # it left messages unread; its own may still be there
                    continue
                self._received += chunk
                self.ended = not chunk
        *lines, self._received = self._received.split(b"\n")
        return [self._decoder.decode(line) for line in lines]

    def tell(self, state: msgspec.Struct) -> None:
        """Call it in every turn. A reader that lags skips to the latest state."""
        if not self._unsent and state != self._told:
            self._told, self._unsent = state, msgspec.json.encode(state) + b"\n"
        if self._unsent:
            with contextlib.suppress(OSError):
                self._unsent = self._unsent[self.socket.send(self._unsent) :]

    def close(self) -> None:
        self.ended = True
        self.socket.close()


class Child(Generic[T]):
    """`python -m module`, with its launch as JSON on stdin. It dies with the supervisor."""

    def __init__(
        self,
        module: str,
        make_launch: Callable[[int], msgspec.Struct],
        incoming: Any,
        *,
        socket_type: int = socket.SOCK_STREAM,
        keep_fds: Sequence[int] = (),
        env: Mapping[str, str] = {},
    ) -> None:
        ours, theirs = socket.socketpair(type=socket_type)
        with theirs:
            self._popen = spawn(
                module,
                make_launch(theirs.fileno()),
                pass_fds=[theirs.fileno(), *keep_fds],
                env={**os.environ, **env},
                preexec_fn=partial(die_with_parent, os.getpid()),
            )
        self.pid = self._popen.pid
        self.channel: Channel[T] = Channel(ours, incoming)

    def collect(self, exits: Exits) -> int | None:
        """Its exit code, in the turn in which it is reaped. Call `channel.receive` first."""
        if self.pid in exits:
            self._popen.returncode = exits[self.pid]
            self.channel.close()
        return exits.get(self.pid)

    def kill(self) -> None:
        if self._popen.returncode is None:
            os.kill(self.pid, signal.SIGKILL)


def spawn(module: str, launch: msgspec.Struct, **options: Any) -> "subprocess.Popen[bytes]":
    """The child leads a process group of its own, out of reach of the terminal's Ctrl-C."""
    with open(os.memfd_create("oarlock-launch"), "w+b") as stdin:
        stdin.write(msgspec.json.encode(launch))
        stdin.seek(0)
        return subprocess.Popen([sys.executable, "-P", "-m", module], stdin=stdin, process_group=0, **options)


def reap() -> Exits:
    """Reaps adopted orphans too, and kills whatever a child left in its process group."""
    exits = {}
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(ended.si_pid, signal.SIGKILL)
            exits[ended.si_pid] = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
    return exits


def read_vitals(pid: int) -> Vitals:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            times = process.cpu_times()
            return Vitals(times.user + times.system, _STATES.get(process.status(), "sleeping"))
    except psutil.NoSuchProcess:  # it is about to be reaped
        return Vitals(0.0, "running")


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"it ended with exit code {code}."
    name = next((number.name for number in signal.Signals if number == -code), f"signal {-code}")
    hint = ", which the kernel also sends when memory runs out" if code == -signal.SIGKILL else ""
    return f"it was killed by {name}{hint}."
