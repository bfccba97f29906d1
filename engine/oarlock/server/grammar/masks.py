"""A mask for each token of a constrained request.

Each request has a helper to itself, so a slow grammar holds up nobody else and can be killed alone.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from oarlock.messages.requests import Mask
from oarlock.server.errors import ApiError
from oarlock.server.grammar import matcher
from oarlock.server.grammar.constraint import Constraint
from oarlock.server.helpers.pool import Helper, HelperLost, Helpers

COMPILE_DEADLINE_S = 5.0
MASK_DEADLINE_S = 2.0
MAX_OPEN_GRAMMARS = 256  # more wait their turn
MEMORY_BYTES = 512 << 20
TOTAL_MEMORY_BYTES = 1 << 30


@dataclass
class _Wish:
    generated: list[int]
    send: Callable[[Mask], None]
    fail: Callable[[ApiError], None]


class Grammar:
    """A compiled constraint, shared by the choices of one request."""

    def __init__(self, pool: Helpers, helper: Helper, constraint: Constraint) -> None:
        self._pool = pool
        self._constraint = constraint
        self._helper = helper
        self._num_consumed: dict[int, int] = {}  # by the helper, for each choice
        self._wishes: dict[int, _Wish] = {}
        self._task: asyncio.Task[None] | None = None
        self._may_replace_helper = True
        self._closed = False

    def follow(
        self,
        request_id: int,
        generated: list[int],
        send: Callable[[Mask], None],
        fail: Callable[[ApiError], None],
    ) -> None:
        """Has the mask that comes after `generated` sent, or the choice failed. Asking twice is harmless."""
        if self._closed:
            return
        self._wishes[request_id] = _Wish(generated, send, fail)
        if self._task is None:
            self._task = asyncio.create_task(self._grant_wishes())

    def has_covered(self, request_id: int, num_generated: int) -> bool:
        """Whether the choice's last mask reaches this far, through tokens that it forced."""
        return num_generated <= self._num_consumed.get(request_id, -1)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._wishes.clear()
        if self._task is None:
            self._pool.release(self._helper)
        else:
            self._task.cancel()
            self._task.add_done_callback(lambda _: self._pool.release(self._helper))

    async def compile(self) -> None:
        self._num_consumed.clear()
        await self._pool.call(
            self._helper, matcher.start, self._constraint, deadline_s=COMPILE_DEADLINE_S, param=self._param
        )

    @property
    def _param(self) -> str:
        return self._constraint.param

    async def _grant_wishes(self) -> None:
        try:
            while self._wishes:
                wishes, self._wishes = self._wishes, {}
                try:
                    masks = await self._masks(wishes)
                except ApiError as error:
                    for wish in wishes.values():
                        wish.fail(error)
                else:
                    for mask in masks:
                        wishes[mask.request_id].send(mask)
        finally:
            self._task = None

    async def _masks(self, wishes: dict[int, _Wish]) -> list[Mask]:
        steps = []
        for request_id, wish in wishes.items():
            start = self._num_consumed.get(request_id, 0)
            if start > len(wish.generated):  # new ranks resume among forced tokens
                start = 0
            steps.append(matcher.Advance(request_id, start, wish.generated[start:]))
        try:
            masks = await self._pool.call(
                self._helper,
                matcher.advance,
                steps,
                deadline_s=MASK_DEADLINE_S * len(steps),
                param=self._param,
            )
        except HelperLost:
            # Something outside may have killed it. A grammar that is to blame ends the next one too.
            if not self._may_replace_helper:
                raise
            self._may_replace_helper = False
            self._helper = await self._pool.replace(self._helper)
            await self.compile()
            return await self._masks(wishes)
        for mask in masks:
            self._num_consumed[mask.request_id] = mask.reach
        return masks


class Grammars:
    def __init__(self, tokenizer_path: str, vocab_size: int, end_token_ids: list[int]) -> None:
        self._pool = Helpers(
            matcher.setup,
            tokenizer_path,
            vocab_size,
            end_token_ids,
            max_helpers=MAX_OPEN_GRAMMARS,
            memory_bytes=MEMORY_BYTES,
            total_memory_bytes=TOTAL_MEMORY_BYTES,
        )

    async def compile(self, constraint: Constraint) -> Grammar:
        """The caller closes the result, on every path."""
        grammar = Grammar(self._pool, await self._pool.lease(hash(constraint)), constraint)
        try:
            await grammar.compile()
        except BaseException:
            grammar.close()
            raise
        return grammar

    def close(self) -> None:
        self._pool.close()
