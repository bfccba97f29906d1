"""The API process's end of its helpers. Only `close` waits on another process."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Hashable
from typing import TypeVar, TypeVarTuple, cast

from msgspec import msgpack

from oarlock.config.host import free_memory_bytes
from oarlock.server.errors import ApiError, BadRequest, Unavailable
from oarlock.server.helpers.calls import FORK, LENGTH, ORDER, Launch, Reply, decoders, pack_call

logger = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

# For each of three pools: text, grammars and media. A CPU's KV cache may take half.
SHARE_OF_FREE_MEMORY = 1 / 8
MIN_ROOM_BYTES = 128 << 20
USUAL_BYTES = 8 << 20  # the pages that one copies from its parent, and a usual grammar
IDLE_LIFE_S = 30.0
SERVER_EXIT_S = 0.5
WALL_TIME_FACTOR = 10  # for a helper that is stopped or starved, and so never reaches its CPU deadline
# The fork server must have no second thread when it forks.
SINGLE_THREADED = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_REPLY = msgpack.Decoder(Reply)


class HelperLost(BadRequest):
    """The helper ended during a call: it passed a limit, unless something outside killed it."""


class Helper(asyncio.Protocol):
    """The connection to one helper."""

    _transport: asyncio.WriteTransport

    def __init__(self) -> None:
        self.pid = 0
        self.topic: Hashable = None
        self.alive = True
        self.reply: asyncio.Future[bytearray | None] = asyncio.get_running_loop().create_future()
        self._received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)

    def send(self, frame: bytes) -> None:
        self.reply = asyncio.get_running_loop().create_future()
        if self.alive:
            self._transport.writelines([LENGTH.pack(len(frame)), frame])
        else:
            self._settle(None)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        if len(received) >= LENGTH.size and len(received) == LENGTH.size + LENGTH.unpack_from(received)[0]:
            del received[: LENGTH.size]
            self._received = bytearray()
            self._settle(received)

    def connection_lost(self, exc: Exception | None) -> None:
        self.alive = False
        self._settle(None)

    def is_reusable(self) -> bool:
        """Not if it has had to give way, because a process cannot raise its priority again."""
        with contextlib.suppress(ProcessLookupError):
            return self.alive and os.getpriority(os.PRIO_PROCESS, self.pid) == os.nice(0)
        return False

    def hang_up(self) -> None:
        self.connection_lost(None)
        self._transport.abort()

    def _settle(self, reply: bytearray | None) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)


class Helpers:
    """Helpers that are forked on demand from a process which has run `setup(*arguments)`.

    Each may allocate `memory_bytes`. If together they pass `total_memory_bytes`, the largest is killed.
    All three bounds shrink where memory is short, because running out would end the whole container:
    only as many run at once as have room for `usual_bytes`, and other calls wait.
    """

    def __init__(
        self,
        setup: Callable[[*Arguments], object],
        *arguments: *Arguments,
        max_helpers: int = 4,
        memory_bytes: int = 1 << 30,
        total_memory_bytes: int | None = None,
        usual_bytes: int = USUAL_BYTES,
    ) -> None:
        room = max(MIN_ROOM_BYTES, int(free_memory_bytes() * SHARE_OF_FREE_MEMORY))
        total_memory_bytes = min(total_memory_bytes or memory_bytes, room)
        self._launch = Launch(pack_call(setup, arguments), min(memory_bytes, room), total_memory_bytes)
        self._vacancies = asyncio.Semaphore(min(max_helpers, max(1, room // usual_bytes)))
        self._forking = asyncio.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._orders: socket.socket | None = None
        self._idle: dict[Helper, asyncio.TimerHandle] = {}
        self._evicted: deque[int] = deque(maxlen=max_helpers)
        self._closed = False

    async def run(
        self,
        function: Callable[[*Arguments], Result],
        *arguments: *Arguments,
        deadline_s: float,
        param: str | None,
    ) -> Result:
        """Calls a module-level function in a helper. `param` is what a 400 blames when a limit is passed."""
        helper = await self.lease()
        try:
            return await self.call(helper, function, *arguments, deadline_s=deadline_s, param=param)
        finally:
            self.release(helper)

    async def lease(self, topic: Hashable = None) -> Helper:
        """A helper for the caller alone until `release`: if possible, one that last had this topic."""
        await self._vacancies.acquire()
        try:
            idle = [helper for helper in reversed(self._idle) if helper.alive]
            if idle:
                helper = next((helper for helper in idle if helper.topic == topic), idle[-1])
                self._idle.pop(helper).cancel()
            else:
                helper = await self._fork()
        except BaseException:
            self._vacancies.release()
            raise
        helper.topic = topic
        return helper

    async def replace(self, helper: Helper) -> Helper:
        """Another helper on the same lease, so that work in progress never waits behind new work."""
        self._kill(helper)
        return await self._fork()

    def release(self, helper: Helper) -> None:
        self._vacancies.release()
        if self._closed or not helper.is_reusable():
            self._kill(helper)
        else:
            self._idle[helper] = asyncio.get_running_loop().call_later(IDLE_LIFE_S, self._kill, helper)

    async def call(
        self,
        helper: Helper,
        function: Callable[[*Arguments], Result],
        *arguments: *Arguments,
        deadline_s: float,
        param: str | None,
    ) -> Result:
        """`deadline_s` counts the helper's CPU time."""
        helper.send(msgpack.encode(pack_call(function, arguments, deadline_s)))
        timer = asyncio.get_running_loop().call_later(deadline_s * WALL_TIME_FACTOR, self._kill, helper)
        try:
            frame = await helper.reply
        except asyncio.CancelledError:
            self._kill(helper)
            raise
        finally:
            timer.cancel()
        if frame is None and self._was_evicted(helper):
            raise Unavailable(f"The server has no memory free for `{param}` now.")
        if frame is None:
            raise HelperLost(
                f"`{param}` is too costly: processing it takes more than {deadline_s:g} s "
                f"or {self._launch.memory_bytes >> 20} MiB.",
                param,
            )
        reply = _REPLY.decode(frame)
        if reply.refusal:
            raise BadRequest(reply.refusal.message, reply.refusal.param)
        if reply.fault:
            logger.error("A helper failed:\n%s", reply.fault)
            raise ApiError(f"The server failed to process `{param}`.", param)
        return cast(Result, decoders(function)[1](reply.result))

    def close(self) -> None:
        self._closed = True
        for helper in list(self._idle):
            self._kill(helper)
        self._end_server()

    async def _fork(self) -> Helper:
        async with self._forking:
            if self._closed:
                raise Unavailable("The server is shutting down.")
            if self._server is None or self._server.poll() is not None:
                self._start_server()
            ours, theirs = socket.socketpair()
            with theirs:
                self._order(FORK, theirs.fileno())
            _, helper = await asyncio.get_running_loop().create_unix_connection(Helper, sock=ours)
            try:
                greeting = await helper.reply
            except asyncio.CancelledError:
                helper.hang_up()
                raise
            if greeting is None:
                raise Unavailable("The server could not start a helper process.")
            helper.pid = int(greeting)
            return helper

    def _kill(self, helper: Helper) -> None:
        if timer := self._idle.pop(helper, None):
            timer.cancel()
        if helper.alive:
            self._order(helper.pid)
            helper.hang_up()

    def _was_evicted(self, helper: Helper) -> bool:
        with contextlib.suppress(OSError):
            while self._orders and (notice := self._orders.recv(ORDER.size)):
                self._evicted.extend(ORDER.unpack(notice))
        return helper.pid in self._evicted

    def _order(self, order: int, *descriptors: int) -> None:
        # An order that is lost leaves a helper without a peer, which both ends notice.
        if self._orders:
            with contextlib.suppress(OSError):
                socket.send_fds(self._orders, [ORDER.pack(order)], descriptors)

    def _start_server(self) -> None:
        self._end_server()
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._orders.setblocking(False)
        with theirs, open(os.memfd_create("launch"), "w+b") as launch:
            launch.write(msgpack.encode(self._launch))
            launch.seek(0)
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "oarlock.server.helpers.forkserver", str(theirs.fileno())],
                stdin=launch,
                pass_fds=[theirs.fileno()],
                env=os.environ | SINGLE_THREADED | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # a Ctrl-C starts a drain, which needs its helpers
            )

    def _end_server(self) -> None:
        if self._server and self._orders:
            self._orders.close()
            try:
                self._server.wait(SERVER_EXIT_S)  # it reaps its helpers first
            except subprocess.TimeoutExpired:  # still in its setup
                self._server.kill()
                self._server.wait()
        self._server = self._orders = None
