"""Functions for the pool's tests. A helper imports a function, so it cannot live in a test file."""

import os
import signal
import time
from pathlib import Path

from oarlock.messages.requests import Span
from oarlock.server.errors import BadRequest

_held = []


def setup(greeting: str) -> None:
    _held.append((greeting, os.getpid()))


def inherited() -> tuple[str, int]:
    return _held[0]


def pid() -> int:
    return os.getpid()


def echo(span: Span) -> Span:
    return span


def refuse() -> None:
    raise BadRequest("No good.", "field")


def crash(secret: str) -> None:
    raise KeyError(secret)


def spin(pid_file: str) -> None:
    Path(pid_file).write_text(str(os.getpid()))
    sum(range(1 << 62))  # native code, which no Python signal handler interrupts


def freeze() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def hold(num_bytes: int, seconds: float) -> None:
    _held.append(bytes(num_bytes))
    time.sleep(seconds)
