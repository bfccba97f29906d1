"""Lets long walks over an answer share the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

Item = TypeVar("Item")

TURN_S = 0.002


async def paced(items: Iterable[Item]) -> AsyncIterator[Item]:
    turn_ends = time.monotonic() + TURN_S
    for item in items:
        yield item
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + TURN_S
