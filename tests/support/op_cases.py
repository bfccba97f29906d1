"""Each op against the reference. A tuned back end runs every one of CASES, as `case(kernels)`."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch

from oarlock_kernels.ops import Batch, Draws, Heads, Rotary
from oarlock_kernels.reference import ReferenceKernels, allowed_probabilities

CASES = {}
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def case(**variants):
    def register(function):
        for name, arguments in (variants or {"": {}}).items():
            CASES[f"{function.__name__} {name}".strip()] = partial(_run, function, arguments)
        return function

    return register


def _run(function, arguments, kernels, sample_rows=2000):
    function(Pair(kernels, sample_rows), **arguments)


class Pair:
    """A back end and the reference on one device, with seeded inputs that both can hold exactly."""

    def __init__(self, kernels, sample_rows=2000):
        self.sample_rows = sample_rows  # draws behind each check of a distribution
        self.tuned = kernels
        self.reference = ReferenceKernels(kernels.device, kernels.dtype, torch.zeros(1, dtype=torch.int64))
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape, scale=1.0):
        return (torch.randn(shape, generator=self.generator) * scale).to(self.tuned.device)

    def weight(self, *shape):
        return self.floats(*shape, scale=shape[-1] ** -0.5).to(self.tuned.dtype)

    def activations(self, rows, columns, sliced=False):
        x = self.floats(rows, columns + 6 * sliced).to(self.tuned.activation_dtype)
        return x[:, 3:-3] if sliced else x

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.tuned.device)

    def check(self, op):
        self.assert_close(op(self.tuned), op(self.reference))

    def assert_close(self, actual, expected):
        tolerance = TOLERANCES[self.tuned.dtype]
        scale = float(expected.float().square().mean().sqrt()) if expected.numel() else 1.0
        torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance * scale)


def make_batch(chunks, device, block_size=16, blocks_per_seat=8, num_seats=4):
    """From (seat, first position, length). Seats' blocks are interleaved, and run backwards in the pool."""
    tables = torch.arange(num_seats * blocks_per_seat).flip(0).view(-1, num_seats).T.contiguous()
    positions = torch.cat([torch.arange(start, start + length) for _, start, length in chunks])
    seats = torch.tensor([seat for seat, _, _ in chunks])
    lengths = [length for _, _, length in chunks]
    blocks = tables[seats.repeat_interleave(torch.tensor(lengths)), positions // block_size]
    tensors = (
        torch.stack([positions, positions // 2, positions % 5]),
        blocks * block_size + positions % block_size,
        torch.tensor([0, *accumulate(lengths)]),
        torch.tensor([start + length for _, start, length in chunks]),
        seats,
        tables,
    )
    decodes = [start > 0 and length == 1 for _, start, length in chunks]
    return Batch(*(t.to(device, torch.int32) for t in tensors), [*decodes, False].index(False), max(lengths))


def make_heads(pair, query=6, kv=2, dim=32, group=3, offset=0, axes=1, norms=False, **options):
    angles = torch.arange(1024)[:, None] * 1000.0 ** -torch.linspace(0, 1, dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(pair.tuned.device)
    if axes:
        options["rotary"] = Rotary(cos_sin, pair.ints([i % axes for i in range(dim // 2)]))
    if norms:
        options |= {name: 1 + pair.floats(dim, scale=0.1) for name in ("query_norm", "key_norm")}
    return Heads(query, kv, dim, group, offset, dim**-0.5, norm_eps=1e-6, **options)


def make_draws(rows, device, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    filters = [
        torch.full((rows,), value, dtype=dtype, device=device)
        for value, dtype in zip(
            (temperature, min_p, top_k, top_p),
            (torch.float32, torch.float32, torch.int32, torch.float32),
            strict=True,
        )
    ]
    index = torch.arange(rows, device=device)
    return Draws(*filters, seeds=(index // 8 - 3) * 2**40 + 7, positions=(index % 8).int())


# Steps of three sequences: first chunks, then decodes beside a later chunk, then decodes alone.
STEPS = [
    [(2, 0, 21), (0, 0, 1), (3, 0, 16)],
    [(0, 1, 1), (3, 16, 1), (2, 21, 30)],
    [(2, 51, 1), (0, 2, 1), (3, 17, 1)],
]
LONG_STEPS = [[(1, 0, 250)], [(1, 250, 40), (0, 0, 3)], [(1, 290, 1), (0, 3, 1)]]

SHAPES = {
    "one row": {"tokens": 1, "rows": 96, "columns": 64},
    "ragged": {"tokens": 7, "rows": 37, "columns": 51},
    "many rows": {"tokens": 110, "rows": 70, "columns": 130},
    "one by one": {"tokens": 2, "rows": 1, "columns": 1},
}


@case(**SHAPES)
def linear(pair, tokens, rows, columns):
    x, weight = pair.activations(tokens, columns, sliced=True), pair.weight(rows, columns)
    bias = pair.floats(rows)
    pair.check(lambda k: k.linear(x, k.pack(weight)))
    pair.check(lambda k: k.linear(x, k.pack(weight), bias))


@case(**SHAPES)
def gated_linear(pair, tokens, rows, columns):
    x, gate, up = pair.activations(tokens, columns), pair.weight(rows, columns), pair.weight(rows, columns)
    pair.check(lambda k: k.gated_linear(x, k.pack_gated(gate, up)))


@case()
def logits(pair):
    x, head = pair.activations(3, 48), pair.weight(301, 48)
    assert pair.tuned.logits(x, pair.tuned.pack(head)).dtype == torch.float32
    pair.check(lambda k: k.logits(x, k.pack(head)))


@case()
def embed(pair):
    table, ids = pair.weight(45, 35), pair.ints([100, 144, 99, 145, -1, 117, 133])
    actual, expected = (k.embed(ids, k.pack(table), 100) for k in (pair.tuned, pair.reference))
    assert torch.equal(actual.float(), expected)


@case(narrow={"size": 5}, wide={"size": 1100})
def norms(pair, size):
    x, residual, weight = (
        pair.activations(19, size, sliced=True),
        pair.activations(19, size),
        pair.floats(size),
    )
    pair.check(lambda k: k.rms_norm(x, weight, 1e-2))

    def add(kernels):
        total = residual.clone()
        return torch.cat([kernels.add_rms_norm(x.contiguous(), total, weight, 1e-5).float(), total.float()])

    pair.check(add)


@case(
    grouped={},
    unrotated={"query": 2, "kv": 2, "group": 1, "axes": 0, "dim": 64},
    uneven_shard={"query": 4, "kv": 2, "offset": 2},
    odd_head={"dim": 22, "norms": True, "axes": 3},
    wide_head={"query": 2, "kv": 1, "group": 2, "dim": 256},
    windowed={"window": 9, "softcap": 2.0},
    large_blocks={"block_size": 64},
    long={"steps": LONG_STEPS, "query": 2, "kv": 1, "group": 2, "block_size": 128},
    long_windowed={"steps": LONG_STEPS, "query": 1, "kv": 1, "group": 1, "block_size": 64, "window": 20},
)
def attention(pair, steps=STEPS, block_size=16, **shape):
    heads = make_heads(pair, **shape)
    caches = {k: k.new_cache(32, block_size, heads).fill_(math.nan) for k in (pair.tuned, pair.reference)}
    for chunks in steps:
        batch = make_batch(chunks, pair.tuned.device, block_size)
        qkv = pair.activations(len(batch.slots), (heads.num_query + 2 * heads.num_kv) * heads.dim)
        pair.assert_close(*(k.attention(qkv.clone(), cache, heads, batch) for k, cache in caches.items()))


@case(
    decode={"tokens": 1, "top_k": 3, "renormalize": True},
    prefill={"tokens": 130, "top_k": 4, "renormalize": False},
)
def experts(pair, tokens, top_k, renormalize):
    x, scores = pair.activations(tokens, 40), pair.floats(tokens, 5)
    gate, up, down = pair.weight(5, 27, 40), pair.weight(5, 27, 40), pair.weight(5, 40, 27)
    pair.check(lambda k: k.experts(x, scores, k.pack_gated(gate, up), k.pack(down), top_k, renormalize))


@case()
def causal_conv(pair):
    weight, bias = pair.floats(4, 75), pair.floats(75)
    states = {k: pair.floats(4, 3, 75).fill_(math.nan) for k in (pair.tuned, pair.reference)}
    for chunks in STEPS:
        batch = make_batch(chunks, pair.tuned.device)
        x = pair.activations(len(batch.slots), 75, sliced=True)
        pair.assert_close(*(k.causal_conv(x, weight, bias, state, batch) for k, state in states.items()))


@case()
def selective_scan(pair):
    a, d = -pair.floats(6, 75).exp(), pair.floats(75)
    states = {k: pair.floats(4, 6, 75).fill_(math.nan) for k in (pair.tuned, pair.reference)}
    for chunks in STEPS:
        batch = make_batch(chunks, pair.tuned.device)
        x, dt, gate, b, c = pair.activations(len(batch.slots), 237).split([75, 75, 75, 6, 6], dim=1)
        dt *= 4
        pair.assert_close(*(k.selective_scan(x, dt, a, b, c, d, gate, h, batch) for k, h in states.items()))


@case()
def greedy_sample_takes_the_first_largest(pair):
    logits = pair.floats(4, 1010)[:, :1003]
    logits[1, [700, 40, 1002]] = 9
    logits[2, 1002] = 9
    logits[3, :1000] = -math.inf
    draws = make_draws(4, pair.tuned.device, temperature=0.0)
    assert torch.equal(pair.tuned.sample(logits, draws), pair.reference.sample(logits, draws))


@case(greedy={"temperature": 0.0}, random={"temperature": 1.0})
def sample_refuses_broken_rows(pair, temperature):
    logits = pair.floats(5, 601)
    logits[0, 600], logits[1, 3], logits[2], logits[3] = math.nan, math.inf, -math.inf, math.nan
    tokens = pair.tuned.sample(logits, make_draws(5, pair.tuned.device, temperature)).tolist()
    assert tokens[:4] == [-1] * 4 and tokens[4] >= 0


@case(
    plain={"temperature": 0.7},
    cold={"temperature": 1e-30},
    min_p={"min_p": 0.2},
    top_k={"top_k": 4},
    top_p={"top_p": 0.7},
    tiny_top_p={"top_p": 1e-9},
    every_filter={"temperature": 1.5, "min_p": 0.01, "top_k": 9, "top_p": 0.8},
)
def sample_follows_the_distribution(pair, **filters):
    rows = pair.sample_rows
    row = pair.floats(601) - 6
    row[torch.arange(12) * 54 + 6] = torch.linspace(3, 0, 12, device=row.device)
    draws = make_draws(rows, row.device, **filters)
    tokens = pair.tuned.sample(row.repeat(rows, 1), draws)
    expected = allowed_probabilities(row.cpu(), draws, 0) * rows
    counts = torch.bincount(tokens.cpu(), minlength=len(row))
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@case()
def sample_depends_on_seed_and_position_alone(pair):
    logits, draws = pair.floats(16, 300), make_draws(16, pair.tuned.device, top_p=0.95)
    backwards = replace(draws, seeds=draws.seeds.flip(0), positions=draws.positions.flip(0))
    tokens = pair.tuned.sample(logits, draws)
    assert torch.equal(pair.tuned.sample(logits.flip(0), backwards).flip(0), tokens)
    assert len(pair.tuned.sample(logits[:1].repeat(16, 1), draws).unique()) > 8


@case()
def keep_allowed(pair):
    logits, rows = pair.floats(4, 310), pair.ints([3, 1])
    bits = torch.randint(256, (2, 38), generator=pair.generator).to(logits.device, torch.uint8)
    actual, expected = logits.clone(), logits.clone()
    pair.tuned.keep_allowed(actual[:, :301], rows, bits)
    pair.reference.keep_allowed(expected[:, :301], rows, bits)
    assert torch.equal(actual, expected)
