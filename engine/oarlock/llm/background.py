"""Runs the front end on a thread of its own, so that callers may block, even inside a notebook's loop."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.config.recovery import MemberConfig, RecoveryConfig
from oarlock.config.server import ServerConfig
from oarlock.messages.launch import GroupState
from oarlock.server.frontend import Frontend, Model
from oarlock.supervisor.embedded import EmbeddedSupervisor

Result = TypeVar("Result")


class Background:
    def __init__(
        self, engine: EngineConfig, server: ServerConfig, recovery: RecoveryConfig, member: MemberConfig
    ) -> None:
        self._owner_pid = os.getpid()
        self._supervisor = EmbeddedSupervisor(engine, recovery, member)
        self._frontend = Frontend(engine, server, recovery, self._supervisor.link)
        self._has_settled = threading.Event()
        self._error: Exception | None = None
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="oarlock", daemon=True)
        self._thread.start()

    @property
    def state(self) -> GroupState:
        return self._frontend.state

    def wait_for_model(self) -> Model | None:
        """None on a member that does not lead, once its leader has ended."""
        self._has_settled.wait()
        if self._error:
            raise self._error
        if self.state.phase == "Failed":
            raise StartError(self.state.message)
        if not self._frontend.model and self._frontend.engine.node_rank == 0:
            raise RuntimeError("The supervisor ended before the model was ready.")
        return self._frontend.model

    def call(self, work: Coroutine[Any, Any, Result]) -> Result:
        if self._loop.is_closed() or os.getpid() != self._owner_pid:
            work.close()
            raise RuntimeError("This LLM is closed, or belongs to the process that this one was forked from.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after a Ctrl-C, this frees the requests

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return
        with contextlib.suppress(RuntimeError):  # the loop has closed already
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the garbage collector may call from there
            self._thread.join()

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._live())
        finally:
            self._supervisor.close()

    async def _live(self) -> None:
        following = asyncio.create_task(self._follow())
        await self._closing.wait()
        following.cancel()
        await asyncio.wait([following])

    async def _follow(self) -> None:
        try:
            await self._frontend.follow(self._on_state)
        except Exception as error:
            self._error = error
        finally:
            self._frontend.close()
            self._has_settled.set()

    def _on_state(self, state: GroupState) -> None:
        if state.phase == "Failed" or (state.phase == "Ready" and self._frontend.model):
            self._has_settled.set()
