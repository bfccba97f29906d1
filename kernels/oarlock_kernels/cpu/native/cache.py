"""Writes the KV cache, which is [block, KV head, block_size / SEGMENT] pages.

A page holds SEGMENT tokens of one head, laid out as the `b` of `machine.tile`: first their keys, with k over
the head's dimensions, then panels of their values, with k over the tokens. `width` is the head's size, padded
to whole panels.
"""

from oarlock_kernels.cpu.native import LANES, PANEL
from oarlock_kernels.cpu.native.language import (
    Bytes,
    Floats,
    Ints,
    Words,
    address,
    floats,
    halves,
    ints,
    jit,
    kernel,
    least,
    most,
    raw,
)
from oarlock_kernels.cpu.native.layout import store_as, weight_bytes, weight_index
from oarlock_kernels.cpu.native.rows import normalize
from oarlock_kernels.cpu.native.vectors import load, load_some, store_some
from oarlock_kernels.cpu.target import BFLOAT16, FLOAT16, SEGMENT


@jit
def page_index(block: int, position: int, block_shift: int, kv_head: int, num_kv: int) -> int:
    """A block has 2 ** block_shift tokens."""
    return (((block * num_kv + kv_head) << block_shift) + (position & ((1 << block_shift) - 1))) // SEGMENT


@jit
def _write_key(dtype: int, key: Floats, dim: int, width: int, spare: Bytes, page: Bytes, place: int) -> None:
    size = weight_bytes(dtype)
    for i in range(0, width, LANES):
        store_as(dtype, spare + i * size, load_some(key + i, dim - i))
    if dtype == BFLOAT16:
        for pair in range(width // 2):
            ints(page)[pair * SEGMENT + place] = ints(spare)[pair]
    elif dtype == FLOAT16:
        for i in range(width):
            halves(page)[weight_index(dtype, i, place, SEGMENT)] = halves(spare)[i]
    else:
        for i in range(width):
            ints(page)[weight_index(dtype, i, place, SEGMENT)] = ints(spare)[i]


@jit
def _write_value(
    dtype: int, value: Floats, dim: int, width: int, spare: Bytes, page: Bytes, place: int
) -> None:
    for i in range(0, width, LANES):
        index = (width + (i & -PANEL)) * SEGMENT + weight_index(dtype, place, i & (PANEL - 1), PANEL)
        to = page + index * weight_bytes(dtype)
        store_as(dtype, spare if dtype == BFLOAT16 else to, load_some(value + i, dim - i))
        if dtype == BFLOAT16:  # the other half of each pair is another token's, and maybe another thread's
            for lane in range(LANES):
                halves(to)[2 * lane] = halves(spare)[lane]


@jit
def _rotate(x: Floats, dim: int, norm: Floats, eps: float, angles: Floats) -> None:
    if address(norm):
        normalize(x, norm, eps, x, dim)
    half = dim // 2
    for i in range(0, half if address(angles) else 0, LANES):
        cos, sin = load(angles + i), load(angles + (half + i))
        low, high = load_some(x + i, half - i), load_some(x + (half + i), half - i)
        store_some(x + i, low * cos - high * sin, half - i)
        store_some(x + (half + i), high * cos + low * sin, half - i)


@kernel
def rotate_and_cache(
    item: int,
    scratch: Words,
    dtype: int,
    qkv: Floats,
    qkv_stride: int,
    num_query: int,
    num_kv: int,
    group_size: int,
    group_offset: int,
    dim: int,
    width: int,
    cache: Bytes,
    block_shift: int,
    slots: Ints,
    num_tokens: int,
    positions: Ints,
    positions_stride: int,
    cos_sin: Floats,  # or null, as may be the norms
    axes: Ints,
    query_norm: Floats,
    key_norm: Floats,
    eps: float,
) -> None:
    """An item is one KV head of one token, and its query heads. Tokens run backwards: decodes are last."""
    token, kv_head = num_tokens - 1 - item // num_kv, item % num_kv
    row, spare = qkv + token * qkv_stride, scratch + 8
    angles = floats(spare) if address(cos_sin) else cos_sin
    for i in range(dim // 2 if address(cos_sin) else 0):
        entry = cos_sin + (positions[axes[i] * positions_stride + token] * dim + i)
        angles[i], angles[dim // 2 + i] = entry[0], entry[dim // 2]
    first_head = kv_head * group_size - group_offset
    for head in range(most(first_head, 0), least(first_head + group_size, num_query)):
        _rotate(row + head * dim, dim, query_norm, eps, angles)
    key = row + (num_query + kv_head) * dim
    _rotate(key, dim, key_norm, eps, angles)

    slot = slots[token]
    place, index = slot % SEGMENT, page_index(slot >> block_shift, slot, block_shift, kv_head, num_kv)
    page = cache + index * 2 * SEGMENT * width * weight_bytes(dtype)
    _write_key(dtype, key, dim, width, raw(spare), page, place)
    # `attend` multiplies whole pages of values. So when a page is begun, its sequence's last token in
    # this step clears the rest: a weight of zero would not hide a NaN.
    begun = token >= place and slots[token - place] == slot - place
    is_last = token + 1 == num_tokens or slots[token + 1] != slot + 1
    for later in range(place, SEGMENT if begun and is_last else place + 1):
        _write_value(dtype, key + num_kv * dim, dim if later == place else 0, width, raw(spare), page, later)
