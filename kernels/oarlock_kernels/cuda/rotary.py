"""All that comes before attention, in one kernel: head norms, the rotation and the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import Gpu, ceil_div, power_of_two, take_turn
from oarlock_kernels.ops import Batch, Heads

_TILE_HEADS = 16


def rotate_and_cache(gpu: Gpu, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> None:
    """Queries are rewritten in place. The cache is [blocks, KV heads, key or value, block size, dim]."""
    rotary = heads.rotary
    gpu.launch(
        _rotate_and_cache,
        (qkv.shape[0], ceil_div(heads.num_query + 2 * heads.num_kv, _TILE_HEADS)),
        *(qkv, cache, batch.slots, batch.positions),
        *((rotary.cos_sin, rotary.axes) if rotary else (None, None)),
        *(heads.query_norm, heads.key_norm, heads.norm_eps, qkv.stride(0), batch.positions.stride(0)),
        QUERY_HEADS=heads.num_query,
        KV_HEADS=heads.num_kv,
        DIM=heads.dim,
        PADDED_HALF=power_of_two(heads.dim // 2),
        ONE_AXIS=batch.positions.shape[0] == 1,
        BLOCK_SIZE=cache.shape[3],
        TILE_HEADS=_TILE_HEADS,
    )


@triton.jit
def _norm_heads(first, second, chosen, weight, eps, pairs, DIM: tl.constexpr):
    scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / DIM + eps)[:, None]
    first = tl.where(chosen, first * scale * tl.load(weight + pairs, pairs < DIM // 2, 0.0), first)
    second = tl.where(
        chosen, second * scale * tl.load(weight + DIM // 2 + pairs, pairs < DIM // 2, 0.0), second
    )
    return first, second


@triton.jit(do_not_specialize=["slots", "positions", "positions_stride"])
def _rotate_and_cache(
    qkv,
    cache,
    slots,
    positions,
    cos_sin,
    axes,
    query_norm,
    key_norm,
    eps,
    qkv_stride,
    positions_stride,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    ONE_AXIS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    is_query = heads < QUERY_HEADS
    is_value = heads >= QUERY_HEADS + KV_HEADS
    inside = (heads < QUERY_HEADS + 2 * KV_HEADS) & (pairs < DIM // 2)
    source = qkv + token * qkv_stride + heads * DIM + pairs
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + DIM // 2, inside, 0.0).to(tl.float32)
    slot = tl.load(slots + token).to(tl.int64)

    if query_norm is not None:
        first, second = _norm_heads(first, second, is_query, query_norm, eps, pairs, DIM)
    if key_norm is not None:
        first, second = _norm_heads(first, second, ~is_query & ~is_value, key_norm, eps, pairs, DIM)
    if cos_sin is not None:
        axis = 0 if ONE_AXIS else tl.load(axes + pairs, pairs < DIM // 2, 0)
        angles = cos_sin + tl.load(positions + axis * positions_stride + token) * DIM + pairs
        cos = tl.where(is_value, 1.0, tl.load(angles, pairs < DIM // 2))
        sin = tl.where(is_value, 0.0, tl.load(angles + DIM // 2, pairs < DIM // 2))
        first, second = first * cos - second * sin, second * cos + first * sin

    tl.debug_barrier()  # where several threads hold one value, all must have read it
    tl.store(source, first, inside & is_query)
    tl.store(source + DIM // 2, second, inside & is_query)
    kv_heads = heads - QUERY_HEADS - tl.where(is_value, KV_HEADS, 0)
    page = (slot // BLOCK_SIZE * KV_HEADS + kv_heads) * 2 + is_value.to(tl.int32)
    target = cache + (page * BLOCK_SIZE + slot % BLOCK_SIZE) * DIM + pairs
    tl.store(target, first, inside & ~is_query)
    tl.store(target + DIM // 2, second, inside & ~is_query)
