"""What a supervisor and its children agree on."""

import ctypes
import os
import signal
import socket
import sys

import msgspec
from msgspec import Struct

from oarlock.config.engine import EngineConfig
from oarlock.config.logs import configure_logging
from oarlock.config.recovery import MemberConfig
from oarlock.group.messages import Pin

DUMP_SIGNAL = signal.SIGUSR1  # makes a rank write its stack

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


class ChildLaunch(Struct, frozen=True, kw_only=True):
    engine: EngineConfig
    member: MemberConfig
    channel_fd: int
    pin: Pin | None = None  # the leader's, for a worker's fetch


class Preload(Struct, frozen=True, tag=True):
    """Asks the fork server to import what a checkpoint needs. It is sent back once that is done."""

    checkpoint: str


def begin_child(name: str) -> tuple[ChildLaunch, socket.socket]:
    launch = msgspec.json.decode(sys.stdin.buffer.read(), type=ChildLaunch)
    configure_logging(launch.member, name)
    channel = socket.socket(fileno=launch.channel_fd)
    channel.set_inheritable(False)
    return launch, channel


def report(channel: socket.socket, message: Struct) -> None:
    channel.sendall(msgspec.json.encode(message) + b"\n")


def die_with_parent(parent_pid: int) -> None:
    """The kernel does the killing, so it works on a process that is stopped or stuck."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(1)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
