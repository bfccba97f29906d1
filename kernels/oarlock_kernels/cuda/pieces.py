"""Attention over a context that was cut into pieces, each for a program of its own (split KV)."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import Gpu, take_turn
from oarlock_kernels.cuda.softmax import padded_dim
from oarlock_kernels.ops import Heads


class Pieces(NamedTuple):
    """A token with one piece has its result in the output already, and none here."""

    means: Tensor  # [pieces, heads, dim]
    log_masses: Tensor  # [pieces, heads], base 2
    spans: Tensor  # [tokens, 2]: each one's first piece, and its number of pieces


def new_pieces(device: torch.device, heads: Heads, num_pieces: int, num_tokens: int) -> Pieces:
    return Pieces(
        torch.empty(num_pieces, heads.num_query, heads.dim, dtype=torch.float32, device=device),
        torch.empty(num_pieces, heads.num_query, dtype=torch.float32, device=device),
        torch.empty(num_tokens, 2, dtype=torch.int32, device=device),
    )


def merge(gpu: Gpu, pieces: Pieces, out: Tensor, heads: Heads, first_token: int) -> None:
    gpu.launch(
        _merge_pieces,
        (pieces.spans.shape[0], heads.num_query),
        *(*pieces, out, first_token),
        QUERY_HEADS=heads.num_query,
        DIM=heads.dim,
        PADDED_DIM=padded_dim(heads),
        TILE_PIECES=32,
    )


@triton.jit(do_not_specialize=["first_token"])
def _merge_pieces(
    means,
    log_masses,
    spans,
    out,
    first_token,
    QUERY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE_PIECES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    take_turn(CHAINED)
    token, head = tl.program_id(0), tl.program_id(1)
    first_piece, count = tl.load(spans + 2 * token), tl.load(spans + 2 * token + 1)
    if count == 1:
        return
    dims = tl.arange(0, PADDED_DIM)
    total, peak, mass = tl.zeros((PADDED_DIM,), tl.float32), -1e30, 0.0
    for start in range(0, count, TILE_PIECES):
        pieces = start + tl.arange(0, TILE_PIECES)
        rows = (first_piece + pieces) * QUERY_HEADS + head
        logs = tl.load(log_masses + rows, pieces < count, -float("inf"))
        inside = (pieces < count)[:, None] & (dims < DIM)[None, :]
        values = tl.load(means + rows[:, None] * DIM + dims[None, :], inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(values * weights[:, None], 0)
        mass = mass * decay + tl.sum(weights)
        peak = new_peak
    tl.store(out + ((first_token + token) * QUERY_HEADS + head) * DIM + dims, total / mass, dims < DIM)
