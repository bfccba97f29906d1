"""One epoch's connection to rank 0."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

import zmq
from msgspec import msgpack

from oarlock.group.sockets import Socket
from oarlock.messages.requests import Command, Mask, Outputs

_DECODER = msgpack.Decoder(Outputs)
_POLLIN = int(zmq.POLLIN)


class CoreSocket:
    """Reads straight from the event loop, with no future or task for each message."""

    def __init__(self, socket: Socket, deliver: Callable[[Outputs], None]) -> None:
        socket.sndhwm = 0  # the journal is the bound
        self._socket = socket
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._read_is_due = False
        self._masks: list[Mask] = []
        self._loop.add_reader(socket.fileno(), self._read_soon)
        self._read_soon()

    def send(self, commands: Sequence[Command]) -> None:
        with contextlib.suppress(zmq.Again):  # rank 0 is gone, and the next epoch gets everything again
            self._socket.send(msgpack.encode(commands), zmq.NOBLOCK, copy=False)
        self._read_soon()  # ZMQ's descriptor signals only changes, and a send may have used the signal up

    def send_mask(self, mask: Mask) -> None:
        """Those of one turn of the loop go as one message, because each message wakes two threads."""
        if not self._masks:
            self._loop.call_soon(self._send_masks)
        self._masks.append(mask)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _send_masks(self) -> None:
        masks, self._masks = self._masks, []
        if not self._socket.closed:
            self.send(masks)

    def _read_soon(self) -> None:
        if not self._read_is_due:
            self._read_is_due = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        """One message at a time, so that a backlog cannot keep the loop from its other work."""
        self._read_is_due = False
        if not self._socket.closed and int(self._socket.get(zmq.EVENTS)) & _POLLIN:
            self._read_soon()
            self._deliver(_DECODER.decode(self._socket.recv(zmq.NOBLOCK)))
