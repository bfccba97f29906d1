"""What the supervisor's loop drives: a member that leads, or one that follows."""

import logging
from abc import ABC, abstractmethod
from typing import TypeVar

import msgspec
import zmq

from oarlock.group.messages import DRAINED, TICK_S, Ending, Status
from oarlock.group.sockets import Socket
from oarlock.supervisor.front import Caller
from oarlock.supervisor.processes import Exits
from oarlock.supervisor.settings import Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DRAIN_MARGIN_S = 5  # the API process keeps the drain's bound itself, if it can
_MAX_MESSAGES_A_TURN = 1000


class Role(ABC):
    def __init__(self, settings: Settings) -> None:
        self.status = Status(instance=settings.instance, node_rank=settings.engine.node_rank)
        self.available = False
        self.socket: Socket | None = None
        self._settings = settings
        self._caller = None if settings.link_fd is None else Caller(settings.link_fd)
        self._draining_s: float | None = None

    @property
    @abstractmethod
    def fds(self) -> list[int]:
        """Those that should wake the loop, beside `socket`."""

    @property
    @abstractmethod
    def ending(self) -> Ending | None: ...

    @abstractmethod
    def end(self, ending: Ending) -> None: ...

    @abstractmethod
    def turn(self, exits: Exits, ticks: bool) -> None:
        """Takes in what has happened, acts on it, and sets `status` and `available`."""

    def drain(self) -> None:
        if self._draining_s is None:
            self._draining_s = 0.0
            logger.info("Draining. Ctrl-C ends it at once.")

    @property
    def draining(self) -> bool:
        return self._draining_s is not None

    def _check_for_end(self, ticks: bool) -> None:
        if self._caller and self._caller.has_left():
            self.end(Ending(DRAINED, "Closed."))
        if ticks and self._draining_s is not None:
            self._draining_s += TICK_S
            config = self._settings.recovery
            if self._draining_s > config.shutdown_delay + config.shutdown_timeout + _DRAIN_MARGIN_S:
                self.end(Ending(DRAINED, "The drain ran out of time."))

    def _receive(self, kind: type[T]) -> list[tuple[bytes, T]]:
        """Each with its sender's ZMQ identity, on the leader."""
        messages: list[tuple[bytes, T]] = []
        while self.socket is not None and len(messages) < _MAX_MESSAGES_A_TURN:
            try:
                frames = self.socket.recv_multipart(zmq.NOBLOCK)
                messages.append((frames[0], msgspec.json.decode(frames[-1], type=kind)))
            except zmq.Again:
                break
            except msgspec.DecodeError as error:
                logger.warning("A member sent what this version cannot read: %s.", error)
        return messages
