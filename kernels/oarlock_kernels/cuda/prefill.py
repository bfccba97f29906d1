"""Paged attention for chunks of prompts.

A tile's rows are (token, query head) pairs that read one KV head, so each key is loaded once for its group.
When there are too few tiles to fill the card, as for a short turn of a long chat, the context is cut up too.
"""

import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import Gpu, take_turn
from oarlock_kernels.cuda.pieces import merge, new_pieces
from oarlock_kernels.cuda.softmax import Tiles, attend, constants, nothing_seen, padded_dim
from oarlock_kernels.ops import Batch, Heads

_TILES_PER_PIECE = 4  # of keys, at least


def _choose_tiles(gpu: Gpu, head_bytes: int, itemsize: int) -> Tiles:
    if itemsize == 4:  # float32 has no tensor cores to feed
        return Tiles(64, 32, 4, 2) if head_bytes <= 256 else Tiles(32, 16, 4, 2)
    if gpu.shared_bytes < 200 * 1024:
        return Tiles(64, 32, 4, 2)
    return Tiles(256, 64, 8, 3) if head_bytes <= 256 else Tiles(128, 32, 8, 3)


def attend_prompts(gpu: Gpu, qkv: Tensor, cache: Tensor, out: Tensor, heads: Heads, batch: Batch) -> None:
    tiles = _choose_tiles(gpu, padded_dim(heads) * qkv.itemsize, qkv.itemsize)
    first, stop = batch.num_decodes, batch.context_lens.shape[0]
    num_tokens = qkv.shape[0] - first
    num_tiles = num_tokens * heads.group_size // tiles.queries + stop - first
    cuts = 1 if heads.window else max(1, gpu.multiprocessors // (num_tiles * heads.num_kv))
    num_cut_tokens = num_tokens if cuts > 1 else 1  # an empty tensor would have no address
    pieces = new_pieces(qkv.device, heads, num_cut_tokens * cuts, num_cut_tokens)
    gpu.launch(
        _attend_prompts,
        (num_tiles, heads.num_kv, cuts),
        *(qkv, cache, out, *pieces, batch.query_starts, batch.context_lens, batch.seats, batch.block_tables),
        *(qkv.stride(0), batch.block_tables.stride(0), heads.group_offset, first, stop),
        SHORTEST_PIECE=_TILES_PER_PIECE * tiles.keys,
        **constants(heads, cache, tiles),
    )
    if cuts > 1:
        merge(gpu, pieces, out, heads, first_token=first)


@triton.jit
def _first_tile(query_starts, sequence, num_decodes, GROUP: tl.constexpr, TILE_QUERIES: tl.constexpr):
    """A numbering that needs no running sum, at the price of one empty tile a sequence at most."""
    return (tl.load(query_starts + sequence) - num_decodes) * GROUP // TILE_QUERIES + sequence - num_decodes


@triton.jit(
    do_not_specialize=[
        *("query_starts", "context_lens", "seats", "block_tables"),
        *("table_stride", "group_offset", "num_decodes", "num_sequences"),
    ]
)
def _attend_prompts(
    qkv,
    cache,
    out,
    means,
    log_masses,
    spans,
    query_starts,
    context_lens,
    seats,
    block_tables,
    qkv_stride,
    table_stride,
    group_offset,
    num_decodes,
    num_sequences,
    SHORTEST_PIECE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    take_turn(CHAINED)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take longest, so they go first
    sequence, after = num_decodes, num_sequences
    while after - sequence > 1:
        middle = (sequence + after) // 2
        reached = _first_tile(query_starts, middle, num_decodes, GROUP, TILE_QUERIES) <= tile
        sequence, after = tl.where(reached, middle, sequence), tl.where(reached, after, middle)
    first_row = (tile - _first_tile(query_starts, sequence, num_decodes, GROUP, TILE_QUERIES)) * TILE_QUERIES
    first_token = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - first_token
    earlier = tl.load(context_lens + sequence) - length
    piece, cuts = tl.program_id(2), tl.num_programs(2)
    count = tl.minimum(tl.maximum(earlier // SHORTEST_PIECE, 1), cuts)
    if (first_row >= length * GROUP) | (piece >= count):
        return

    rows = first_row + tl.arange(0, TILE_QUERIES)
    tokens = (first_token + rows // GROUP).to(tl.int64)[:, None]
    heads = tl.program_id(1) * GROUP + rows % GROUP - group_offset
    dims = tl.arange(0, PADDED_DIM)[None, :]
    present = (rows < length * GROUP) & (heads >= 0) & (heads < QUERY_HEADS)
    inside = present[:, None] & (dims < DIM)
    q = tl.load(qkv + tokens * qkv_stride + heads[:, None] * DIM + dims, inside, 0.0)

    places = earlier + rows // GROUP
    first_place = earlier + first_row // GROUP
    stop = earlier + tl.minimum((first_row + TILE_QUERIES - 1) // GROUP + 1, length)
    head_cache = cache + tl.program_id(1) * (2 * BLOCK_SIZE * DIM)
    table = block_tables + tl.load(seats + sequence).to(tl.int64) * table_stride
    seen = nothing_seen(q)
    if WINDOW > 0:
        edge = tl.maximum(first_place - WINDOW + 1, 0)
    else:
        # The last piece takes what is left over, and the chunk's own keys.
        piece_len = earlier // (count * TILE_KEYS) * TILE_KEYS
        edge = tl.where(piece == count - 1, first_place // TILE_KEYS * TILE_KEYS, (piece + 1) * piece_len)
        stop = tl.where(piece == count - 1, stop, edge)
        seen = attend(
            seen, q, places, head_cache, table, piece * piece_len, edge,
            KV_HEADS, DIM, SCALE, WINDOW, SOFTCAP, BLOCK_SIZE, TILE_KEYS, MASKED=False,
        )  # fmt: skip
    total, peak, mass = attend(
        seen, q, places, head_cache, table, edge, stop,
        KV_HEADS, DIM, SCALE, WINDOW, SOFTCAP, BLOCK_SIZE, TILE_KEYS, MASKED=True,
    )  # fmt: skip
    total /= mass[:, None]
    if count == 1:
        tl.store(out + (tokens * QUERY_HEADS + heads[:, None]) * DIM + dims, total, inside)
    if cuts > 1:
        cut_tokens = first_token - num_decodes + rows // GROUP
        tl.store(spans + 2 * cut_tokens, cut_tokens * cuts, present)
        tl.store(spans + 2 * cut_tokens + 1, count, present)
        if count > 1:
            cells = (cut_tokens * cuts + piece) * QUERY_HEADS + heads
            tl.store(means + cells[:, None] * DIM + dims, total, inside)
            tl.store(log_masses + cells, peak + tl.log2(mass), present)
