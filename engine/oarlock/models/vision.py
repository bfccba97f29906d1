"""transformers' vision tower. Every rank holds all of it, so an image needs no collective."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.initialization import no_init_weights

from oarlock.config.checkpoint import read_json
from oarlock.messages.requests import Span
from oarlock.models.fallback_spec import read_model_config
from oarlock.models.families import FAMILIES
from oarlock.models.foreign import adopt, route_attention
from oarlock.models.spec import DecoderSpec
from oarlock.models.weights import Weights

QUERIES_PER_MARK = 1024
PUBLISHED_MAX_PIXELS = 12_845_056

Grid = tuple[int, int, int]


def tower_class(model_type: str) -> Any:
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    return getattr(module, str(FAMILIES[model_type].vision_tower))


class VisionTower:
    def __init__(self, spec: DecoderSpec, weights: Weights) -> None:
        self.kernels = weights.kernels
        config = read_model_config(spec.raw).vision_config
        with no_init_weights():
            self.tower = tower_class(spec.raw["model_type"])._from_config(config, dtype=torch.float32)
        adopt(self.tower, weights, prefix="visual.")
        route_attention(self.tower, self._attend)
        self.max_image_tokens = (
            _max_pixels(spec.folder) // (config.patch_size * config.spatial_merge_size) ** 2
        )

    def blank_image(self) -> Span:
        config = self.tower.config
        side = 16 * config.spatial_merge_size
        num_values = side**2 * config.in_channels * config.temporal_patch_size * config.patch_size**2
        return Span(start=0, length=16**2, digest=b"", data=bytes(4 * num_values), grid=(1, side, side))

    def token_grid(self, grid: Grid) -> Grid:
        merge = self.tower.spatial_merge_size
        return grid[0], grid[1] // merge, grid[2] // merge

    def __call__(self, patches: Tensor, grid: Grid) -> Tensor:
        """[patches, patch values] -> [tokens, hidden]"""
        features: Tensor = self.tower(patches, torch.tensor([grid], device=patches.device)).pooler_output
        return features

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *, scaling: float, **_: Any
    ) -> tuple[Tensor, None]:
        """In pieces, because one large image's attention would pass for a stalled step on a CPU."""
        pieces = []
        for queries in query.split(QUERIES_PER_MARK, dim=2):
            pieces.append(scaled_dot_product_attention(queries, key, value, scale=scaling).transpose(1, 2))
            if queries.shape[2] == QUERIES_PER_MARK:
                self.kernels.mark()
        return torch.cat(pieces, dim=1), None


def _max_pixels(folder: Path) -> int:
    """The size to which the image processor shrinks any larger image."""
    for name in ("processor_config.json", "preprocessor_config.json"):
        if (folder / name).exists():
            settings = read_json(folder / name)
            settings = settings.get("image_processor", settings)
            if pixels := settings.get("max_pixels") or (settings.get("size") or {}).get("longest_edge"):
                return int(pixels)
    return PUBLISHED_MAX_PIXELS
