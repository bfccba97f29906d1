"""Paged attention for sequences with one new token.

The contexts are cut into pieces of one size, which the device works out from their lengths. So one graph
fills the card for a lone stream and for a full batch, and one long context among short ones delays nobody.
"""

import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import Gpu, ceil_div, pick, power_of_two, take_turn
from oarlock_kernels.cuda.pieces import merge, new_pieces
from oarlock_kernels.cuda.softmax import Tiles, attend, constants, nothing_seen, padded_dim
from oarlock_kernels.ops import Batch, Heads

_PROGRAMS_PER_MULTIPROCESSOR = 4
_KEY_TILE_BYTES = 16384


def attend_decodes(gpu: Gpu, qkv: Tensor, cache: Tensor, out: Tensor, heads: Heads, batch: Batch) -> None:
    keys = min(64, _KEY_TILE_BYTES // (padded_dim(heads) * qkv.itemsize))
    tiles = Tiles(max(16, power_of_two(heads.group_size)), keys, warps=2, stages=3)
    count = batch.num_decodes
    cuts = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, heads.num_kv)
    pieces = new_pieces(qkv.device, heads, count + cuts, count)
    gpu.launch(
        _attend_pieces,
        ((count + cuts) * heads.num_kv,),
        *(qkv, cache, out, *pieces, batch.context_lens, batch.seats, batch.block_tables),
        *(qkv.stride(0), batch.block_tables.stride(0), heads.group_offset, count, cuts),
        MOST_SEQUENCES=power_of_two(max(count, batch.block_tables.shape[0], 128)),
        **constants(heads, cache, tiles),
    )
    merge(gpu, pieces, out, heads, first_token=0)


@triton.jit(
    do_not_specialize=[
        *("context_lens", "seats", "block_tables"),
        *("table_stride", "group_offset", "num_decodes", "cuts"),
    ]
)
def _attend_pieces(
    qkv,
    cache,
    out,
    means,
    log_masses,
    spans,
    context_lens,
    seats,
    block_tables,
    qkv_stride,
    table_stride,
    group_offset,
    num_decodes,
    cuts,
    MOST_SEQUENCES: tl.constexpr,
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
    piece, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequences = tl.arange(0, MOST_SEQUENCES)
    lengths = tl.load(context_lens + sequences, sequences < num_decodes, 0)
    if WINDOW > 0:
        lengths = tl.minimum(lengths, WINDOW)
    piece_len = tl.cdiv(tl.sum(lengths), cuts * TILE_KEYS) * TILE_KEYS
    counts = tl.cdiv(lengths, piece_len)
    ends = tl.cumsum(counts, 0)
    sequence = tl.sum((ends <= piece).to(tl.int32))
    if sequence >= num_decodes:
        return

    context_len = tl.load(context_lens + sequence)
    table = block_tables + tl.load(seats + sequence).to(tl.int64) * table_stride
    members = tl.arange(0, TILE_QUERIES)
    heads = kv_head * GROUP + members - group_offset
    present = (members < GROUP) & (heads >= 0) & (heads < QUERY_HEADS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    inside = present[:, None] & (dims < DIM)
    q = tl.load(qkv + sequence * qkv_stride + heads[:, None] * DIM + dims, inside, 0.0)

    oldest = tl.maximum(context_len - WINDOW, 0) if WINDOW > 0 else 0
    count = tl.cdiv(context_len - oldest, piece_len)
    first_piece = pick(ends, sequences == sequence) - count
    start = oldest + (piece - first_piece) * piece_len
    stop = tl.minimum(start + piece_len, context_len)
    places = tl.zeros_like(members) + context_len - 1
    total, peak, mass = attend(
        nothing_seen(q), q, places, cache + kv_head * (2 * BLOCK_SIZE * DIM), table, start, stop,
        KV_HEADS, DIM, SCALE, 0, SOFTCAP, BLOCK_SIZE, TILE_KEYS, MASKED=True,
    )  # fmt: skip
    total /= mass[:, None]
    tl.store(spans + 2 * sequence, first_piece)
    tl.store(spans + 2 * sequence + 1, count)
    if count == 1:
        tl.store(out + (sequence * QUERY_HEADS + heads[:, None]) * DIM + dims, total, inside)
    else:
        tl.store(means + (piece * QUERY_HEADS + heads[:, None]) * DIM + dims, total, inside)
        tl.store(log_masses + piece * QUERY_HEADS + heads, peak + tl.log2(mass), present)
