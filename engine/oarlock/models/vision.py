"""transformers' vision tower. Every rank holds all of it, so an image needs no collective."""

import importlib
import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.initialization import no_init_weights
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from oarlock.config.errors import StartError
from oarlock.messages.requests import Span
from oarlock.models.fallback_spec import read_model_config
from oarlock.models.families import FAMILIES
from oarlock.models.foreign import adopt, route_attention
from oarlock.models.spec import DecoderSpec
from oarlock.models.weights import Weights

QUERIES_PER_MARK = 1024

Grid = tuple[int, int, int]


def tower_class(model_type: str) -> Any:
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    return getattr(module, str(FAMILIES[model_type].vision_tower))


class VisionTower:
    def __init__(self, spec: DecoderSpec, weights: Weights) -> None:
        self.kernels = weights.kernels
        try:
            self.processor = Qwen2VLImageProcessorPil.from_pretrained(spec.folder, local_files_only=True)
        except OSError:
            raise StartError(f"{spec.folder} has no readable preprocessor_config.json.") from None
        config = read_model_config(spec.raw).vision_config
        with no_init_weights():
            self.tower = tower_class(spec.raw["model_type"])._from_config(config, dtype=torch.float32)
        adopt(self.tower, weights, prefix="visual.")
        # As a matrix product. cuDNN's convolution would round float32 to ten bits.
        self.tower.patch_embed = self.tower.patch_embed.proj
        route_attention(self.tower, self._attend)
        self.max_image_tokens = (
            self.processor.size.longest_edge // (config.patch_size * config.spatial_merge_size) ** 2
        )
        if self.kernels.device.type == "cuda":
            self._warm_up()

    def _warm_up(self) -> None:
        """A GPU has kernels for each small number of rows. None may be compiled under a request."""
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile for each new size of image
        for columns in (1, 5, 17):
            span = self.blank_image(1, columns)
            self(span.data, cast(Grid, span.grid))

    def blank_image(self, rows: int = 16, columns: int = 16) -> Span:
        """Its size is in tokens."""
        merge, size = self.tower.config.spatial_merge_size, self.tower.config.patch_size
        grid = (1, rows * merge, columns * merge)
        data = bytes(3 * math.prod(grid) * size**2)
        return Span(start=0, length=rows * columns, digest=b"", data=data, grid=grid)

    def token_grid(self, grid: Grid) -> Grid:
        merge = self.tower.spatial_merge_size
        return grid[0], grid[1] // merge, grid[2] // merge

    def __call__(self, pixels: bytes, grid: Grid) -> Tensor:
        """[tokens, hidden]"""
        patches = self._patches(pixels, grid)
        features: Tensor = self.tower(patches, torch.tensor([grid], device=patches.device)).pooler_output
        return features

    def _patches(self, pixels: bytes, grid: Grid) -> Tensor:
        """As the image processor makes them. At 8 times the pixels' size, they never travel."""
        processor, config, device = self.processor, self.tower.config, self.kernels.device
        merge, size = config.spatial_merge_size, config.patch_size
        _, rows, columns = self.token_grid(grid)
        image = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).to(device).float()
        image = image.view(rows, merge, size, columns, merge, size, 3)
        if processor.do_rescale:
            image *= processor.rescale_factor
        if processor.do_normalize:
            image -= torch.tensor(processor.image_mean, device=device)
            image /= torch.tensor(processor.image_std, device=device)
        frame = image.to(self.kernels.activation_dtype).permute(0, 3, 1, 4, 6, 2, 5).flatten(0, 3)
        return frame[:, :, None].expand(-1, -1, config.temporal_patch_size, -1, -1).flatten(1)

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
