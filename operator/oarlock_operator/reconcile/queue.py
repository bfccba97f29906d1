"""Runs one pass at a time for each key. Requests that arrive meanwhile become a single pass."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.1
_LAST_RETRY_S = 10


class Queue:
    """Every key has a task of its own, so a slow or broken one delays no other."""

    def __init__(self, work: Callable[[str], Awaitable[float | None]]) -> None:
        """`work` returns the seconds until it wants to run again, or None if the key is gone."""
        self._work = work
        self._workers: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}

    def add(self, key: str) -> None:
        if key in self._workers:
            self._workers[key][1].set()
        else:
            wanted = asyncio.Event()
            self._workers[key] = asyncio.create_task(self._serve(key, wanted)), wanted

    async def close(self) -> None:
        tasks = [task for task, _ in self._workers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._workers.clear()

    async def _serve(self, key: str, wanted: asyncio.Event) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            wanted.clear()
            try:
                delay_s = await self._work(key)
                retry_s = _FIRST_RETRY_S
            except Exception:
                logger.exception("A pass failed; trying again in %.1f s", retry_s)
                delay_s, retry_s = retry_s, min(2 * retry_s, _LAST_RETRY_S)
            if delay_s is None and not wanted.is_set():
                del self._workers[key]
                return
            await asyncio.sleep(0)  # Lets a burst of events arrive, and other keys run.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    await wanted.wait()
