"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

Factor = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True, kw_only=True):
    """config.json's `rope_parameters`."""

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"] = "default"
    rope_theta: Annotated[float, Meta(gt=1)]
    factor: Factor = 1.0
    original_max_position_embeddings: Annotated[int, Meta(ge=1)]
    low_freq_factor: Factor = 1.0
    high_freq_factor: Factor = 4.0
    beta_fast: Factor = 32.0
    beta_slow: Factor = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    mrope_section: tuple[int, int, int] | None = None  # how many pairs follow time, height and width

    def context_limit(self, max_position_embeddings: int) -> int:
        # Past its trained length, dynamic scaling changes the angles of keys that are already cached.
        # Up to that length it changes nothing, so that is the limit.
        if self.rope_type in ("linear", "yarn"):
            return max(max_position_embeddings, int(self.original_max_position_embeddings * self.factor))
        return max_position_embeddings

    def cos_sin(self, head_dim: int, num_positions: int, device: torch.device) -> Tensor:
        positions = torch.arange(num_positions, dtype=torch.float32, device=device)
        angles = torch.outer(positions, self._frequencies(head_dim).to(device))
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self._amplitude())

    def axes(self, head_dim: int, device: torch.device) -> Tensor:
        sections = self.mrope_section or (head_dim // 2,)
        axes = [axis for axis, num_pairs in enumerate(sections) for _ in range(num_pairs)]
        return torch.tensor(axes, dtype=torch.int32, device=device)

    def _frequencies(self, head_dim: int) -> Tensor:
        """Each pair's radians per position: a blend of the trained rate and one `factor` times slower."""
        pairs = torch.arange(head_dim // 2, dtype=torch.float32)
        trained: Tensor = 1.0 / self.rope_theta ** (2 * pairs / head_dim)
        if self.rope_type == "linear":
            slowed = torch.ones_like(pairs)
        elif self.rope_type == "llama3":
            turns = trained * self.original_max_position_embeddings / (2 * math.pi)
            slowed = 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        elif self.rope_type == "yarn":
            first, last = (self._pair_with(turns, head_dim) for turns in (self.beta_fast, self.beta_slow))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            slowed = _ramp(pairs, max(first, 0), min(last, head_dim - 1))
        else:
            return trained
        return trained / self.factor * slowed + trained * (1 - slowed)

    def _pair_with(self, turns: float, head_dim: int) -> float:
        """The pair that turns this many times over the trained context."""
        period = self.original_max_position_embeddings / (2 * math.pi * turns)
        return head_dim / 2 * math.log(period, self.rope_theta)

    def _amplitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / (high - low or 0.001)).clamp(0, 1)
