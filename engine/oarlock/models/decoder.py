"""The one decoder that every family is built from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock.layers.mixers import Attention, Mamba
from oarlock.layers.tokenwise import MLP, MoE, Norm, Vocabulary
from oarlock.messages.requests import Span
from oarlock_kernels.ops import Batch, Kernels

if TYPE_CHECKING:
    from oarlock.models.vision import VisionTower


@dataclass
class Block:
    mixer_norm: Norm
    mixer: Attention | Mamba
    mlp_norm: Norm | None
    mlp: MLP | MoE | None

    def __call__(self, update: Tensor | None, residual: Tensor, batch: Batch) -> Tensor:
        """Each norm first adds the update before it to `residual`. All are [tokens, hidden]."""
        update = self.mixer(self.mixer_norm(update, residual), batch)
        if self.mlp and self.mlp_norm:
            update = self.mlp(self.mlp_norm(update, residual))
        return update


@dataclass
class Decoder:
    """Implements `Model`."""

    kernels: Kernels
    vocabulary: Vocabulary
    blocks: list[Block]
    norm: Norm
    vision: "VisionTower | None" = None

    def __post_init__(self) -> None:
        self.recordable = True
        self.num_position_axes = 3 if self.vision else 1

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.vocabulary.embed(token_ids)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        update = None
        for block in self.blocks:
            update = block(update, hidden, batch)
        return self.norm(update, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(hidden)

    def encode(self, span: Span) -> Tensor:
        if self.vision and span.grid:
            return self.vision(span.data, span.grid)
        return span_rows(span, self.kernels)

    def trial_image(self, max_model_len: int) -> tuple[Span, float] | None:
        if not self.vision:
            return None
        span = self.vision.blank_image()
        return span, min(max_model_len, self.vision.max_image_tokens) / span.length

    def positions(self, num_tokens: int, spans: list[Span]) -> NDArray[np.int32]:
        positions = np.tile(np.arange(num_tokens, dtype=np.int32), (self.num_position_axes, 1))
        for span in spans:
            if self.vision and span.grid:
                # An image's tokens are placed by their row and column, so it uses up few positions.
                grid = self.vision.token_grid(span.grid)
                end = span.start + span.length
                positions[:, span.start : end] = positions[0, span.start] + np.indices(grid).reshape(3, -1)
                positions[:, end:] -= span.length - max(grid)
        return positions

    def cache_bytes(self, block_size: int) -> tuple[int, int]:
        sizes = [block.mixer.cache_bytes(block_size) for block in self.blocks]
        return sum(kv for kv, _ in sizes), sum(state for _, state in sizes)

    def allocate_cache(self, num_blocks: int, block_size: int, num_seats: int) -> None:
        for block in self.blocks:
            block.mixer.allocate_cache(num_blocks, block_size, num_seats)


def span_rows(span: Span, kernels: Kernels) -> Tensor:
    values = torch.frombuffer(bytearray(span.data), dtype=torch.float32)
    return values.view(span.length, -1).to(kernels.device, kernels.activation_dtype)
