"""KV blocks as integers. Each is in use, or cached and reclaimable, or empty."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_holders = [0] * num_blocks
        # A stack, so that memory that was never needed is never touched.
        self._empty = list(reversed(range(num_blocks)))
        self._reclaimable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._reclaimable)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def share(self, block: int) -> None:
        self._reclaimable.pop(block, None)
        self.num_holders[block] += 1

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._reclaimable.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self.num_holders[block] = 1
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        if self._block_by_hash.setdefault(block_hash, block) == block:
            self._hash_by_block[block] = block_hash

    def release(self, block: int) -> None:
        self.num_holders[block] -= 1
        if self.num_holders[block]:
            return
        if block in self._hash_by_block:
            self._reclaimable[block] = None
        else:
            self._empty.append(block)
