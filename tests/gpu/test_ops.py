"""The Triton kernels against the reference: under the interpreter, and on a GPU."""

import math
from dataclasses import replace

import pytest
import torch

from oarlock_kernels.cuda import TritonKernels, sample
from oarlock_kernels.cuda.launch import Gpu
from oarlock_kernels.reference import allowed_probabilities
from support.op_cases import CASES, Pair, make_batch, make_draws, make_heads

# The interpreter computes the masked-off parts of a tile too, with numpy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

SAMPLE_ROWS = {"cpu": 4, "cuda": 20_000}


def new_kernels(device, dtype):
    return TritonKernels(torch.device(device), getattr(torch, dtype), torch.zeros(1, dtype=torch.int64))


@pytest.fixture(
    params=[
        pytest.param("cpu float32", marks=pytest.mark.triton),
        *(pytest.param(f"cuda {t}", marks=pytest.mark.gpu) for t in ("bfloat16", "float16", "float32")),
    ]
)
def kernels(request):
    return new_kernels(*request.param.split())


@pytest.mark.parametrize("name", CASES)
def test_op_matches_the_reference(kernels, name):
    CASES[name](kernels, sample_rows=SAMPLE_ROWS[kernels.device.type])


@pytest.mark.parametrize("tokens", [1, 20])
def test_products_of_several_tiles(kernels, tokens):
    pair = Pair(kernels)
    rows = 4100 if kernels.device.type == "cuda" else 70
    x, gate, up = pair.activations(tokens, 2100), pair.weight(rows, 2100), pair.weight(rows, 2100)
    pair.check(lambda k: k.linear(x, k.pack(gate)))
    pair.check(lambda k: k.gated_linear(x, k.pack_gated(gate, up)))


@pytest.mark.parametrize("window", [0, 100])
def test_a_long_context_among_short_ones_is_cut_into_pieces(kernels, window):
    pair = Pair(kernels)
    heads = make_heads(pair, query=2, kv=1, group=3, offset=1, axes=0, window=window)
    longest = 6000
    if kernels.device.type == "cpu":
        longest, kernels._gpu = 150 if window else 270, Gpu(multiprocessors=8)
    prompts = [(2, 0, 3), (0, 0, longest), (3, 0, 64)]
    decodes = [(seat, length, 1) for seat, _, length in prompts]
    turns = [(2, 4, 1), (0, longest + 1, 25), (3, 65, 2)]
    caches = {k: k.new_cache(4 * 400, 16, heads).fill_(math.nan) for k in (pair.tuned, pair.reference)}
    for step in (prompts, decodes, turns):
        batch = make_batch(step, kernels.device, blocks_per_seat=400)
        qkv = pair.activations(len(batch.slots), 4 * heads.dim)
        actual, expected = (k.attention(qkv.clone(), cache, heads, batch) for k, cache in caches.items())
        scale = expected.norm(dim=1, keepdim=True)  # a mean over more values is smaller
        pair.assert_close(actual / scale, expected / scale)


def test_a_row_of_nans_harms_no_other_token_of_a_mixture(kernels):
    pair = Pair(kernels)
    x, scores = pair.activations(3, 40), pair.floats(3, 5)
    gate_up = kernels.pack_gated(pair.weight(5, 27, 40), pair.weight(5, 27, 40))
    down = kernels.pack(pair.weight(5, 40, 27))
    healthy = kernels.experts(x, scores, gate_up, down, 3, True)
    x[1], scores[1] = math.nan, math.nan
    assert torch.equal(kernels.experts(x, scores, gate_up, down, 3, True)[::2], healthy[::2])


@pytest.mark.parametrize("filters", [{"top_k": 3}, {"top_k": 70}, {"top_p": 0.6}, {"top_k": 5, "top_p": 0.7}])
def test_filters_hold_when_the_best_tokens_share_a_lane(kernels, filters, monkeypatch):
    monkeypatch.setattr(sample, "_MOST_LANES", 64)
    rows = SAMPLE_ROWS[kernels.device.type] // 2
    row = Pair(kernels).floats(500) - 5
    row[5::64] = torch.tensor([1.0, 0.9, 0.8, 0.8, 0.0, -0.0, -0.1, -0.2])
    draws = make_draws(rows, kernels.device, **filters)
    counts = torch.bincount(kernels.sample(row.repeat(rows, 1), draws).cpu(), minlength=len(row))
    expected = allowed_probabilities(row.cpu(), draws, 0) * rows
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@pytest.mark.triton
def test_marks_are_counted():
    kernels = new_kernels("cpu", "float32")
    kernels.mark()
    kernels.mark()
    assert kernels.progress == 2


@pytest.mark.gpu
def test_marks_wait_for_the_device_and_come_from_inside_a_graph():
    kernels = new_kernels("cuda", "bfloat16")

    def step():
        kernels.mark()
        kernels.call(lambda: torch.cuda._sleep(2_000_000_000))  # about a second
        kernels.mark()

    replay = kernels.record(step)
    torch.cuda.synchronize()
    assert kernels.progress == 0
    replay()
    while not (seen := int(kernels.progress)):
        pass
    assert seen == 1
    torch.cuda.synchronize()
    assert kernels.progress == 2


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 64])
def test_chained_kernels_in_a_graph_give_the_bits_of_unchained_ones(tokens):
    chained, plain = new_kernels("cuda", "bfloat16"), new_kernels("cuda", "bfloat16")
    plain._gpu = replace(plain._gpu, chained=False)
    pair = Pair(chained)
    heads = make_heads(pair, query=32, kv=8, group=4, dim=128)
    qkv, out = chained.pack(pair.weight(6144, 4096)), chained.pack(pair.weight(4096, 4096))
    gate_up = chained.pack_gated(pair.weight(4096, 4096), pair.weight(4096, 4096))
    scales, inputs = 1 + pair.floats(4096, scale=0.1), pair.activations(tokens, 4096)
    cache = chained.new_cache(64 * 32, 16, heads).normal_()
    batch = make_batch([(seat, 500 - seat, 1) for seat in range(tokens)], "cuda", 16, 32, num_seats=64)

    def step(k):
        x, residual = inputs, inputs.clone()
        for _ in range(8):
            x = k.linear(k.add_rms_norm(x, residual, scales, 1e-5), qkv)
            x = k.linear(k.attention(x, cache, heads, batch), out)
            x = k.linear(k.gated_linear(k.add_rms_norm(x, residual, scales, 1e-5), gate_up), out)
        return x

    replay = chained.record(lambda: step(chained))
    for _ in range(50):
        inputs.normal_()
        assert torch.equal(replay(), step(plain))


@pytest.mark.gpu
def test_blocks_past_two_billion_values_are_reached():
    pair = Pair(new_kernels("cuda", "bfloat16"))
    heads = make_heads(pair, query=8, kv=8, group=1, dim=128)
    far = 2**31 // (8 * 2 * 16 * 128)
    cache = pair.tuned.new_cache(far + 32, 16, heads)
    near_cache = pair.reference.new_cache(32, 16, heads)
    for chunks in ([(0, 0, 40)], [(0, 40, 1)]):
        near = make_batch(chunks, "cuda")
        batch = replace(near, slots=near.slots + far * 16, block_tables=near.block_tables + far)
        qkv = pair.activations(len(batch.slots), 24 * 128)
        expected = pair.reference.attention(qkv.clone(), near_cache, heads, near)
        pair.assert_close(pair.tuned.attention(qkv, cache, heads, batch), expected)
