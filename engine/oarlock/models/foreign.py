"""Runs transformers' modules with our weights, our matrix kernels and an attention function of ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.pytorch_utils import Conv1D

from oarlock.models.sources import Part
from oarlock.models.weights import Weights
from oarlock_kernels.ops import Kernels, Matrix


class PackedLinear(nn.Module):
    def __init__(self, kernels: Kernels, matrix: Matrix, bias: Tensor | None, is_head: bool) -> None:
        super().__init__()
        self.kernels, self.matrix, self.bias, self.is_head = kernels, matrix, bias, is_head
        # Some modules ask a layer's weight for its dtype or device.
        self.weight = torch.empty(0, dtype=kernels.activation_dtype, device=kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        ops = self.kernels
        rows = x.reshape(-1, x.shape[-1]).to(ops.activation_dtype).contiguous()
        if self.is_head:
            y = ops.logits(rows, self.matrix)
            y = y if self.bias is None else y + self.bias
        else:
            y = ops.linear(rows, self.matrix, self.bias)
        ops.mark()
        return y.view(*x.shape[:-1], self.matrix.rows)


def adopt(
    model: Any, weights: Weights, prefix: str = "", loaded: bool = False, table: Any = None, head: Any = None
) -> None:
    """Moves every tensor to the device or the shard file, and packs the linear layers.

    Parameters come from `weights.source` unless the model is `loaded` already.
    """
    ops = weights.kernels

    def value(name: str, own: Tensor, dtype: torch.dtype) -> Tensor:
        if loaded or not isinstance(own, nn.Parameter):
            return own.detach().to(ops.device, dtype)
        return weights.read([Part(name, tuple(own.shape or [1]))], dtype).view(own.shape)

    def keep(name: str, own: Tensor, dtype: torch.dtype) -> Tensor:
        return weights.tensor(name, partial(value, name, own, dtype))

    def pack(name: str, layer: Any) -> Matrix:
        weight = value(name, layer.weight, ops.dtype)
        return ops.pack(weight.T.contiguous() if isinstance(layer, Conv1D) else weight.flatten(1))

    for path in [path for path, _ in model.named_modules(remove_duplicate=False)]:
        module, at = model.get_submodule(path), f"{prefix}{path}." if path else prefix
        if type(module) in (nn.Linear, Conv1D, nn.Conv3d):  # a vision tower's spans a whole patch
            matrix = weights.packed(f"{at}weight", partial(pack, f"{at}weight", module))
            bias = None if module.bias is None else keep(f"{at}bias", module.bias, torch.float32)
            model.set_submodule(path, PackedLinear(ops, matrix, bias, is_head=module is head))
            continue
        dtype = ops.dtype if module is table else ops.activation_dtype
        for name, own in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(keep(at + name, own, dtype), requires_grad=False))
        for name, own in list(module.named_buffers(recurse=False)):
            setattr(module, name, keep(at + name, own, own.dtype))
    model.eval()


def route_attention(
    model: Any, attend: Callable[..., object], mask: Callable[..., object] | None = None
) -> None:
    name = f"oarlock_{id(model)}"
    AttentionInterface.register(name, attend)
    if mask:
        AttentionMaskInterface.register(name, mask)
    model.config._attn_implementation = name
