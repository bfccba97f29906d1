"""What the runner asks of a model."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from oarlock.messages.requests import Span
from oarlock_kernels.ops import Batch


class Model(Protocol):
    """One rank's shard. Every rank makes the same calls in the same order."""

    recordable: bool  # `embed`, `forward` and `logits` use nothing but the kernels' ops
    num_position_axes: int

    def cache_bytes(self, block_size: int) -> tuple[int, int]:
        """For one KV block, and for one seat's recurrent state."""

    def allocate_cache(self, num_blocks: int, block_size: int, num_seats: int) -> None:
        """Replaces any earlier cache."""

    def positions(self, num_tokens: int, spans: list[Span]) -> NDArray[np.int32]:
        """[axes, tokens]. Each later token is one past the largest position before it, on every axis."""

    def encode(self, span: Span) -> Tensor:
        """[span.length, hidden], to take the place of those rows of `embed`."""

    def trial_image(self, max_model_len: int) -> tuple[Span, float] | None:
        """For measuring memory: a small image, and how many times larger the largest admissible one is."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens, hidden]. An id of -1 is harmless."""

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """All layers and the last norm. May overwrite `hidden`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary] with contiguous rows. Only rank 0's is sure to be whole."""
