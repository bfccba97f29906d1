"""Lays a plan's chunks out as the tensors that the model reads."""

from array import array
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock.messages.requests import Request
from oarlock.messages.steps import Chunk
from oarlock.models.interface import Model
from oarlock.runner.transfer import staged, upload
from oarlock_kernels.ops import Batch

ALIGNMENT = 4  # in int32: Triton compiles anew for pointers that are not multiples of 16 bytes


@dataclass(slots=True)
class Seat:
    request: Request
    tokens: NDArray[np.int32]  # those that it was seated with; later ones never leave the device
    positions: NDArray[np.int32]
    position_shift: int  # from a later token's index to its position
    blocks: list[int] = field(default_factory=list)
    features: dict[int, Tensor] = field(default_factory=dict)  # of a span that a chunk ended in


class Inputs:
    """Owns one buffer, so that batches of one shape are the same tensors and a recording can read them."""

    def __init__(
        self,
        model: Model,
        device: torch.device,
        *,
        num_seats: int,
        num_blocks: int,
        block_size: int,
        max_model_len: int,
        max_tokens: int,
    ) -> None:
        self._model = model
        self._device = device
        self._block_size = block_size
        self.seats: dict[int, Seat] = {}
        # Padding rows have a seat and a block of their own, past those that the scheduler knows.
        self._spare_seat = num_seats
        self._spare_slot = num_blocks * block_size
        width = -(-max_model_len // block_size)
        self._block_tables = torch.full((num_seats + 1, width), num_blocks, dtype=torch.int32, device=device)
        self.last_tokens = torch.zeros(num_seats + 1, dtype=torch.int32, device=device)
        size = self._offsets(max_tokens, max_tokens)[-1]
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def seat(self, index: int, request: Request) -> None:
        tokens = np.array(request.prompt + request.generated, np.int32)
        positions = self._model.positions(len(tokens), request.spans)
        self.seats[index] = Seat(request, tokens, positions, int(positions.max()) + 1 - len(tokens))

    def count_decodes(self, chunks: list[Chunk]) -> int:
        """Plans put these first."""
        return sum(chunk.start >= len(self.seats[chunk.seat].tokens) for chunk in chunks)

    def views(
        self, num_tokens: int, num_sequences: int, num_decodes: int, max_query_len: int
    ) -> tuple[Tensor, Batch]:
        offsets = self._offsets(num_tokens, num_sequences)
        sizes = self._sizes(num_tokens, num_sequences)
        token_ids, positions, *rest = (self._buffer[o : o + n] for o, n in zip(offsets, sizes, strict=False))
        slots, query_starts, context_lens, seats = rest
        return token_ids, Batch(
            positions.view(-1, num_tokens),
            slots,
            query_starts,
            context_lens,
            seats,
            self._block_tables,
            num_decodes,
            max_query_len,
        )

    def fill(self, chunks: list[Chunk], num_decodes: int, token_ids: Tensor, batch: Batch) -> None:
        """Writes what `views` of this shape will read. Sequences past the chunks are padding."""
        self._extend_block_tables(chunks)
        # Lists, because a CPU's step leaves every cache cold, and each new numpy or torch call costs more.
        size, num_padding = self._block_size, batch.seats.shape[0] - len(chunks)
        decodes = [(self.seats[chunk.seat], chunk.start) for chunk in chunks[:num_decodes]]
        ids = [0] * num_decodes
        axes = [
            [index + seat.position_shift for seat, index in decodes]
            for _ in range(self._model.num_position_axes)
        ]
        slots = [seat.blocks[index // size] * size + index % size for seat, index in decodes]
        for chunk in chunks[num_decodes:]:
            seat, indices = self.seats[chunk.seat], np.arange(chunk.start, chunk.start + chunk.length)
            ids += seat.tokens[indices].tolist()
            for axis, positions in zip(axes, seat.positions[:, indices].tolist(), strict=True):
                axis += positions
            slots += (np.array(seat.blocks)[indices // size] * size + indices % size).tolist()
        zeros, ones = [0] * num_padding, [1] * num_padding
        host = array("i")
        for values in (
            ids + zeros,
            list(chain.from_iterable(axis + zeros for axis in axes)),
            slots + [self._spare_slot] * num_padding,
            list(accumulate([chunk.length for chunk in chunks] + ones, initial=0)),
            [chunk.start + chunk.length for chunk in chunks] + ones,
            [chunk.seat for chunk in chunks] + [self._spare_seat] * num_padding,
        ):
            host.fromlist(values + [0] * (-len(values) % ALIGNMENT))

        self._buffer[: len(host)].copy_(
            staged(np.frombuffer(host, np.int32), self._device), non_blocking=True
        )
        if num_decodes:
            torch.index_select(self.last_tokens, 0, batch.seats[:num_decodes], out=token_ids[:num_decodes])

    def splice_spans(self, chunks: list[Chunk], hidden: Tensor) -> None:
        """Puts embeddings and image features in the place of their placeholders' rows."""
        row = 0
        for chunk in chunks:
            seat, chunk_end = self.seats[chunk.seat], chunk.start + chunk.length
            for span in seat.request.spans:
                start, end = max(span.start, chunk.start), min(span.start + span.length, chunk_end)
                if start < end:
                    features = seat.features.pop(span.start, None)
                    if features is None:
                        features = self._model.encode(span)
                    first = row + start - chunk.start
                    hidden[first : first + end - start] = features[start - span.start : end - span.start]
                    if end < span.start + span.length:
                        seat.features[span.start] = features
            row += chunk.length

    def _extend_block_tables(self, chunks: list[Chunk]) -> None:
        cells: list[int] = []
        blocks: list[int] = []
        for chunk in chunks:
            if chunk.new_blocks:
                seat = self.seats[chunk.seat]
                first = chunk.seat * self._block_tables.shape[1] + len(seat.blocks)
                cells += range(first, first + len(chunk.new_blocks))
                blocks += chunk.new_blocks
                seat.blocks += chunk.new_blocks
        if blocks:
            self._block_tables.view(-1).index_copy_(
                0, upload(cells, np.int64, self._device), upload(blocks, np.int32, self._device)
            )

    def _sizes(self, num_tokens: int, num_sequences: int) -> list[int]:
        num_positions = self._model.num_position_axes * num_tokens
        return [num_tokens, num_positions, num_tokens, num_sequences + 1, num_sequences, num_sequences]

    def _offsets(self, num_tokens: int, num_sequences: int) -> list[int]:
        sizes = self._sizes(num_tokens, num_sequences)
        return list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
