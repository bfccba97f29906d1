"""Reads a client's tensor, inside a helper. Only helpers import this module, and with it torch."""

import base64
import io

import torch

from oarlock.server.errors import BadRequest

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_VALUE = 1e15  # a norm sums squares in float32


def load_rows(payload: str, hidden_size: int, dtype: str, max_tokens: int, param: str) -> tuple[int, bytes]:
    """The number of rows, and their values as float32."""
    try:
        file = base64.b64decode(payload)
        tensor = torch.load(io.BytesIO(file), map_location="cpu", weights_only=True)
    except Exception:  # a malformed archive or pickle raises nearly anything
        raise BadRequest("`prompt_embeds` must be the base64 of `torch.save` of one tensor.", param) from None
    if not isinstance(tensor, torch.Tensor):
        raise BadRequest(f"`prompt_embeds` must hold a tensor, not a {type(tensor).__name__}.", param)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise BadRequest("`prompt_embeds` must be a dense tensor: not sparse, nested or without data.", param)
    if tensor.dtype not in DTYPES:
        raise BadRequest(f"`prompt_embeds` must be float32, float16 or bfloat16, not {tensor.dtype}.", param)
    shape = tuple(tensor.shape)
    rows = tensor.detach()[0] if len(shape) == 3 and shape[0] == 1 else tensor.detach()
    if rows.dim() != 2 or rows.shape[1] != hidden_size or not len(rows):
        raise BadRequest(
            f"`prompt_embeds` must have the shape (tokens, {hidden_size}), tokens > 0, not {shape}.",
            param,
        )
    if len(rows) > max_tokens:  # before any copy: a few bytes can describe a view of any size
        return len(rows), b""
    if rows.nbytes > len(file):  # or a small request could fill the server's memory
        raise BadRequest("`prompt_embeds` is larger than its payload: save `tensor.contiguous()`.", param)
    if not rows.isfinite().all():
        raise BadRequest("`prompt_embeds` holds a NaN or an infinity.", param)
    if (largest := rows.abs().max().item()) > (
        limit := min(torch.finfo(getattr(torch, dtype)).max, MAX_VALUE)
    ):
        raise BadRequest(f"`prompt_embeds` holds a value of size {largest:g}; the limit is {limit:g}.", param)
    return len(rows), rows.float().resolve_neg().numpy().tobytes()
