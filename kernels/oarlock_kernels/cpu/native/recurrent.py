"""Mamba's convolution and scan. An item is `item_channels` channels of one sequence."""

from oarlock_kernels.cpu.native import LANES
from oarlock_kernels.cpu.native.language import Floats, Ints, Words, ceil_div, jit, kernel, least
from oarlock_kernels.cpu.native.vectors import Vector, exp, fma, load_some, maximum, silu, splat, store_some


@jit
def _softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + exp(-|x|)), with the logarithm as a series of atanh."""
    small = exp(0.0 - maximum(x, 0.0 - x))
    z = small / (2.0 + small)
    series = splat(0.0)
    for power in range(15, 0, -2):
        series = fma(series, z * z, 2.0 / power)
    return fma(series, z, maximum(x, 0.0))


@jit
def _clear(state: Floats, rows: int, stride: int, count: int) -> None:
    for row in range(rows):
        store_some(state + row * stride, 0.0, count)


@kernel
def causal_conv(
    item: int,
    scratch: Words,
    item_channels: int,
    channels: int,
    query_starts: Ints,
    context_lens: Ints,
    seats: Ints,
    state: Floats,
    past: int,
    out: Floats,
    x: Floats,
    x_stride: int,
    weight: Floats,
    bias: Floats,
) -> None:
    sequence, part = divmod(item, ceil_div(channels, item_channels))
    first, end = query_starts[sequence], query_starts[sequence + 1]
    for i in range(part * item_channels, least((part + 1) * item_channels, channels), LANES):
        count, inputs = channels - i, state + (seats[sequence] * past * channels + i)
        if context_lens[sequence] == end - first:
            _clear(inputs, past, channels, count)
        for token in range(first, end):
            value = load_some(x + (token * x_stride + i), count)
            total = fma(value, load_some(weight + (past * channels + i), count), load_some(bias + i, count))
            for tap in range(past - 1, -1, -1):
                older = load_some(inputs + tap * channels, count)
                store_some(inputs + tap * channels, value, count)
                total = fma(older, load_some(weight + (tap * channels + i), count), total)
                value = older
            store_some(out + (token * channels + i), silu(total), count)


@kernel
def selective_scan(
    item: int,
    scratch: Words,
    item_channels: int,
    channels: int,
    query_starts: Ints,
    context_lens: Ints,
    seats: Ints,
    state: Floats,
    size: int,
    out: Floats,
    x: Floats,
    x_stride: int,
    dt: Floats,
    dt_stride: int,
    b: Floats,
    b_stride: int,
    c: Floats,
    c_stride: int,
    gate: Floats,
    gate_stride: int,
    a: Floats,
    d: Floats,
) -> None:
    sequence, part = divmod(item, ceil_div(channels, item_channels))
    first, end = query_starts[sequence], query_starts[sequence + 1]
    for i in range(part * item_channels, least((part + 1) * item_channels, channels), LANES):
        count, hidden = channels - i, state + (seats[sequence] * size * channels + i)
        if context_lens[sequence] == end - first:
            _clear(hidden, size, channels, count)
        for token in range(first, end):
            value = load_some(x + (token * x_stride + i), count)
            time = _softplus(load_some(dt + (token * dt_stride + i), count))
            y = value * load_some(d + i, count)
            for n in range(size):
                decay = exp(time * load_some(a + (n * channels + i), count))
                h = fma(
                    decay, load_some(hidden + n * channels, count), time * value * b[token * b_stride + n]
                )
                store_some(hidden + n * channels, h, count)
                y = fma(h, c[token * c_stride + n], y)
            y = y * silu(load_some(gate + (token * gate_stride + i), count))
            store_some(out + (token * channels + i), y, count)
