"""Turns parts of a checkpoint into the kernels' layouts, or finds them ready in the rank's shard file."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oarlock.config.errors import StartError
from oarlock.config.host import free_memory_bytes
from oarlock.models.shard_file import ShardFile
from oarlock.models.sources import Part, Source
from oarlock_kernels.ops import Kernels, Matrix

SPARE_BYTES = 128 << 20


class Weights:
    def __init__(
        self, source: Source, kernels: Kernels, shard: ShardFile | None, advance: Callable[[], None]
    ) -> None:
        self.source = source
        self.kernels = kernels
        self.shard = shard
        self.advance = advance
        self.restored = shard is not None and shard.complete
        self.unchecked_bytes = 0

    def matrix(self, *parts: Part) -> Matrix:
        """The parts' rows, one after another."""
        return self.packed(parts[0].name, lambda: self.kernels.pack(self.read(parts)))

    def gated(self, gate: Part, up: Part) -> Matrix:
        return self.packed(gate.name, lambda: self.kernels.pack_gated(self.read([gate]), self.read([up])))

    def experts(
        self, gates: Sequence[Part], ups: Sequence[Part], downs: Sequence[Part]
    ) -> tuple[Matrix, Matrix]:
        def stack(parts: Sequence[Part]) -> Tensor:
            return self.read(parts).view(len(parts), *parts[0].sliced_shape)

        return (
            self.packed(gates[0].name, lambda: self.kernels.pack_gated(stack(gates), stack(ups))),
            self.packed(downs[0].name, lambda: self.kernels.pack(stack(downs))),
        )

    def tied(self, table: Part, head: Part) -> tuple[Matrix, Matrix]:
        """One matrix for both, under whichever name was saved. If both were and they differ, both count."""

        def saved() -> Part:
            return head if table.name not in self.source and head.name in self.source else table

        shared = self.packed(table.name, lambda: self.kernels.pack(self.read([saved()])))
        if self.shard and self.restored:
            differ = head.name in self.shard.entries
        else:
            both = table.name in self.source and head.name in self.source
            differ = both and not torch.equal(self.read([table]), self.read([head]))
        return shared, self.matrix(head) if differ else shared

    def vector(self, *parts: Part) -> Tensor:
        return self.tensor(parts[0].name, lambda: self.read(parts, torch.float32))

    def read(self, parts: Sequence[Part], dtype: torch.dtype | None = None) -> Tensor:
        lengths = [part.sliced_shape[0] for part in parts]
        shape = (sum(lengths), *parts[0].sliced_shape[1:])
        whole = torch.empty(shape, dtype=dtype or self.kernels.dtype, device=self.kernels.device)
        self.unchecked_bytes += whole.nbytes
        if whole.is_cpu and self.unchecked_bytes > SPARE_BYTES // 4:
            _check_room(whole.nbytes, parts[0].name)
            self.unchecked_bytes = 0
        for part, rows in zip(parts, whole.split(lengths), strict=True):
            self.source.read_into(rows, part)
            self.advance()
        return whole

    def packed(self, key: str, make: Callable[[], Matrix]) -> Matrix:
        self.advance()
        if self.shard is None:
            return make()
        if key not in self.shard.entries:
            matrix = make()
            self.shard.put(key, matrix.packed, (matrix.rows, matrix.columns))
        packed, (rows, columns) = self.shard.get(key)
        return Matrix(packed, rows, columns)

    def tensor(self, key: str, make: Callable[[], Tensor]) -> Tensor:
        return self.packed(key, lambda: Matrix(make(), 0, 0)).packed


def _check_room(num_bytes: int, name: str) -> None:
    """Says so before the kernel ends the container without a word. Packing needs a second copy."""
    if free_memory_bytes() < 2 * num_bytes + SPARE_BYTES:
        raise StartError(
            f"The weights do not fit in memory, which ran out at {name}: raise the memory limit, "
            "or spread the group over more machines."
        )
