"""Mamba's convolution and recurrence. A program walks one sequence's chunk, be it a prompt or one token."""

import triton
import triton.language as tl
from torch import Tensor

from oarlock_kernels.cuda.launch import Gpu, ceil_div, power_of_two, silu, take_turn
from oarlock_kernels.ops import Batch

_CONV_CHANNELS = 128
_CONV_TOKENS = 16
_CONV_PROGRAMS = 16  # for each sequence and tile of channels, at most
_SCAN_CHANNELS = 32
_SCAN_TOKENS = 8
_SCAN_WARPS = 1
_BATCH = ["query_starts", "context_lens", "seats"]


def causal_conv(gpu: Gpu, x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, batch: Batch) -> Tensor:
    width, channels = weight.shape
    out = x.new_empty(x.shape)
    programs = min(ceil_div(batch.max_query_len, 4 * _CONV_TOKENS), _CONV_PROGRAMS)
    gpu.launch(
        _causal_conv,
        (batch.seats.shape[0], ceil_div(channels, _CONV_CHANNELS), programs),
        *(x, weight, bias, state, out, batch.query_starts, batch.context_lens, batch.seats, x.stride(0)),
        WIDTH=width,
        CHANNELS=channels,
        TILE_TOKENS=max(_CONV_TOKENS, power_of_two(width)),
        TILE_CHANNELS=_CONV_CHANNELS,
    )
    return out


def selective_scan(
    gpu: Gpu, inputs: tuple[Tensor, ...], a: Tensor, d: Tensor, state: Tensor, batch: Batch
) -> Tensor:
    """`inputs` are x, dt, b, c and the gate."""
    size, channels = a.shape
    out = inputs[0].new_empty(inputs[0].shape)
    gpu.launch(
        _selective_scan,
        (batch.seats.shape[0], ceil_div(channels, _SCAN_CHANNELS)),
        *(*inputs, a, d, state, out, batch.query_starts, batch.context_lens, batch.seats),
        *(tensor.stride(0) for tensor in inputs),
        SIZE=size,
        PADDED_SIZE=power_of_two(size),
        CHANNELS=channels,
        TILE_CHANNELS=_SCAN_CHANNELS,
        TILE_TOKENS=_SCAN_TOKENS,
        num_warps=_SCAN_WARPS,
    )
    return out


@triton.jit
def _chunk(query_starts, context_lens, seats):
    """This program's first token, number of tokens and seat, and whether the seat's state is its own."""
    sequence = tl.program_id(0)
    first = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - first
    continues = tl.load(context_lens + sequence) > length
    return first.to(tl.int64), length, tl.load(seats + sequence).to(tl.int64), continues


@triton.jit
def _conv_inputs(x, x_stride, state_end, places, wanted, continues, CHANNELS: tl.constexpr):
    """The chunk's inputs at `places`. Those before its start come from the state."""
    new = tl.load(x + places * x_stride, wanted & (places >= 0), 0.0).to(tl.float32)
    old = tl.load(state_end + places * CHANNELS, wanted & (places < 0), 0.0)
    return new + tl.where(continues, old, 0.0)


@triton.jit(do_not_specialize=_BATCH)
def _causal_conv(
    x,
    weight,
    bias,
    state,
    out,
    query_starts,
    context_lens,
    seats,
    x_stride,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    take_turn(CHAINED)
    first, length, seat, continues = _chunk(query_starts, context_lens, seats)
    channels = (tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS))[None, :]
    tokens = tl.arange(0, TILE_TOKENS).to(tl.int64)[:, None]
    inputs = x + first * x_stride + channels
    state_end = state + (seat + 1) * (WIDTH - 1) * CHANNELS + channels
    for start in range(tl.program_id(2) * TILE_TOKENS, length, tl.num_programs(2) * TILE_TOKENS):
        places = start + tokens
        inside = (places < length) & (channels < CHANNELS)
        total = tl.zeros(inside.shape, tl.float32) + tl.load(bias + channels, channels < CHANNELS)
        for tap in tl.static_range(WIDTH):
            values = _conv_inputs(
                inputs, x_stride, state_end, places + tap + 1 - WIDTH, inside, continues, CHANNELS
            )
            total += values * tl.load(weight + tap * CHANNELS + channels, channels < CHANNELS)
        tl.store(out + (first + places) * CHANNELS + channels, silu(total), inside)

    if tl.program_id(2) == 0:  # no other reads the old state
        kept = (tokens < WIDTH - 1) & (channels < CHANNELS)
        last = _conv_inputs(
            inputs, x_stride, state_end, length + tokens + 1 - WIDTH, kept, continues, CHANNELS
        )
        tl.debug_barrier()  # every thread has read it
        tl.store(state_end + (tokens + 1 - WIDTH) * CHANNELS, last, kept)


@triton.jit
def _softplus(x):
    # The series keeps the precision of small steps, which 1 + exp(x) would round away.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def _scan_tokens(
    h, rates, skip, inputs, strides, outputs, first, masks, CHANNELS: tl.constexpr, COUNT: tl.constexpr
):
    """All loads come first, so that these tokens wait for memory once and not once each."""
    is_channel, is_mode = masks
    loaded: tl.tuple = ()
    for index in tl.static_range(COUNT):
        token = first + index
        loaded += (
            (
                tl.load(inputs[0] + token * strides[0], is_channel, 0.0).to(tl.float32),
                tl.load(inputs[1] + token * strides[1], is_channel, 0.0).to(tl.float32),
                tl.load(inputs[2] + token * strides[2], is_mode, 0.0).to(tl.float32),
                tl.load(inputs[3] + token * strides[3], is_mode, 0.0).to(tl.float32),
                tl.load(inputs[4] + token * strides[4], is_channel, 0.0).to(tl.float32),
            ),
        )
    for index in tl.static_range(COUNT):
        x, dt, b, c, gate = loaded[index]
        step = _softplus(dt)
        h = tl.exp(step * rates) * h + b * (step * x)
        y = tl.sum(c * h, 0, keep_dims=True) + skip * x
        tl.store(outputs + (first + index) * CHANNELS, y * silu(gate), is_channel)
    return h


@triton.jit(do_not_specialize=_BATCH)
def _selective_scan(
    x,
    dt,
    b,
    c,
    gate,
    a,
    d,
    state,
    out,
    query_starts,
    context_lens,
    seats,
    x_stride,
    dt_stride,
    b_stride,
    c_stride,
    gate_stride,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    take_turn(CHAINED)
    first, length, seat, continues = _chunk(query_starts, context_lens, seats)
    channels = (tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS))[None, :]
    modes = tl.arange(0, PADDED_SIZE)[:, None]
    is_channel, is_mode = channels < CHANNELS, modes < SIZE
    cells = modes * CHANNELS + channels
    rates = tl.load(a + cells, is_channel & is_mode, 0.0)
    skip = tl.load(d + channels, is_channel)
    h = tl.where(continues, tl.load(state + seat * SIZE * CHANNELS + cells, is_channel & is_mode, 0.0), 0.0)
    inputs = (x + channels, dt + channels, b + modes, c + modes, gate + channels)
    strides = (x_stride, dt_stride, b_stride, c_stride, gate_stride)
    outputs, masks = out + channels, (is_channel, is_mode)
    whole = length // TILE_TOKENS * TILE_TOKENS
    for place in range(0, whole, TILE_TOKENS):
        h = _scan_tokens(
            h, rates, skip, inputs, strides, outputs, first + place, masks, CHANNELS, TILE_TOKENS
        )
    for place in range(whole, length):
        h = _scan_tokens(h, rates, skip, inputs, strides, outputs, first + place, masks, CHANNELS, 1)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(state + seat * SIZE * CHANNELS + cells, h, is_channel & is_mode)
