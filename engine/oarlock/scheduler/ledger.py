"""The one owner of all that a request holds.

A seat stands for everything that runners keep for a request besides its KV blocks: recurrent state, image
features, penalty counts. Steps run in the order in which they were planned, so what is released here may go
to the very next plan, and a block may be published as soon as a plan fills it.
"""

from array import array
from collections import Counter
from collections.abc import Iterable
from hashlib import sha256

from oarlock.scheduler.blocks import BlockPool
from oarlock.scheduler.sequence import Sequence


class Ledger:
    def __init__(self, num_blocks: int, block_size: int, num_seats: int, caches_prefixes: bool) -> None:
        self._pool = BlockPool(num_blocks)
        self._num_blocks = num_blocks
        self._block_size = block_size
        self._num_seats = num_seats
        self._free_seats = list(reversed(range(num_seats)))
        self._caches_prefixes = caches_prefixes

    @property
    def num_used_blocks(self) -> int:
        return self._num_blocks - self._pool.num_free

    def seat(self, sequence: Sequence) -> bool:
        """Gives it a seat and blocks for all of its tokens, or nothing.

        Room for only the first chunk would have it preempted again before it made a token.
        """
        if not self._free_seats:
            return False
        cached = self._cached_blocks(sequence)
        num_new = -(-len(sequence.tokens) // self._block_size) - len(cached)
        num_reclaimed = sum(not self._pool.num_holders[block] for block in cached)
        num_to_grow = self._num_seats - len(self._free_seats)  # one for each request that already runs
        if num_new + num_reclaimed + num_to_grow > self._pool.num_free:
            return False
        for block in cached:
            self._pool.share(block)
        sequence.seat = self._free_seats.pop()
        sequence.blocks = cached + [self._pool.take() for _ in range(num_new)]
        sequence.num_published_blocks = len(cached)
        sequence.num_announced_blocks = 0
        sequence.num_planned = len(cached) * self._block_size
        sequence.num_seated_tokens = len(sequence.tokens)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for its next position, if there is any."""
        if sequence.num_planned == len(sequence.blocks) * self._block_size:
            if not self._pool.num_free:
                return False
            sequence.blocks.append(self._pool.take())
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers its full blocks to later requests."""
        num_full = min(sequence.num_planned, len(sequence.tokens)) // self._block_size
        while self._caches_prefixes and sequence.num_published_blocks < num_full:
            index = sequence.num_published_blocks
            self._pool.publish(sequence.blocks[index], self._hash(sequence, index))
            sequence.num_published_blocks += 1

    def release(self, sequence: Sequence) -> None:
        assert sequence.seat is not None
        for block in reversed(sequence.blocks):  # so that a prefix is evicted from its end
            self._pool.release(block)
        self._free_seats.append(sequence.seat)
        sequence.seat = None
        sequence.blocks = []

    def check(self, seated: Iterable[Sequence]) -> None:
        """Asserts that these sequences hold exactly what is not free."""
        seats = list(self._free_seats)
        holders: Counter[int] = Counter()
        for sequence in seated:
            assert sequence.seat is not None
            seats.append(sequence.seat)
            holders.update(sequence.blocks)
        assert sorted(seats) == list(range(self._num_seats))
        assert len(holders) == self.num_used_blocks
        assert all(self._pool.num_holders[block] == count for block, count in holders.items())

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        blocks: list[int] = []
        if self._caches_prefixes and not sequence.scores_prompt:
            # The last token always runs, because its logits are needed.
            for index in range((len(sequence.tokens) - 1) // self._block_size):
                block = self._pool.find(self._hash(sequence, index))
                if block is None:
                    break
                blocks.append(block)
        return blocks

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        """Covers all that shaped the block: the salt, and each token and span up to its end."""
        hashes, request = sequence.block_hashes, sequence.request
        if index == len(hashes):
            start, end = index * self._block_size, (index + 1) * self._block_size
            digest = sha256(hashes[-1] if hashes else sha256(request.cache_salt.encode()).digest())
            digest.update(array("i", sequence.tokens[start:end]))
            for span in request.spans:
                if start <= span.start < end:
                    digest.update(array("i", (span.start, span.length, len(span.digest))))
                    digest.update(span.digest)
            hashes.append(digest.digest())
        return hashes[index]
