import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock_kernels.cpu import NumbaKernels
from oarlock_kernels.reference import allowed_probabilities
from support.op_cases import CASES, Pair, make_batch, make_draws, make_heads

CPU = torch.device("cpu")
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def new_kernels(dtype, threads):
    return NumbaKernels(CPU, dtype, torch.zeros(1, dtype=torch.int64), threads)


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module", params=["bfloat16", "float16", "float32"])
def kernels(request):
    return new_kernels(getattr(torch, request.param), 3)


@pytest.fixture(scope="module")
def serial(kernels):
    return new_kernels(kernels.dtype, 1)


@pytest.mark.parametrize("name", CASES)
def test_op_matches_the_reference(kernels, name):
    CASES[name](kernels)


@quick
@given(rows=st.integers(1, 200), columns=st.integers(1, 90), data=st.data())
def test_a_row_of_a_product_ignores_its_batch_and_the_threads(kernels, serial, rows, columns, data):
    pair, row = Pair(kernels), data.draw(st.integers(0, rows - 1))
    x, scores = pair.activations(rows, columns), pair.floats(rows, 3)
    matrix = kernels.pack(pair.weight(50, columns))
    gated = kernels.pack_gated(pair.weight(20, columns), pair.weight(20, columns))
    stack = kernels.pack_gated(pair.weight(3, 20, columns), pair.weight(3, 20, columns))
    down = kernels.pack(pair.weight(3, columns, 20))
    for op in (
        lambda k, rows: k.linear(x[rows], matrix),
        lambda k, rows: k.gated_linear(x[rows], gated),
        lambda k, rows: k.experts(x[rows], scores[rows], stack, down, 2, True),
    ):
        assert torch.equal(op(kernels, slice(None))[row], op(serial, slice(row, row + 1))[0])


@quick
@given(cuts=st.sets(st.integers(1, 599), max_size=5), window=st.sampled_from([0, 7, 300]))
def test_attention_ignores_how_a_prompt_is_cut(kernels, serial, cuts, window):
    pair = Pair(kernels)
    heads, qkv = make_heads(pair, window=window), pair.activations(600, 320)

    def attend(kernels, bounds):
        cache = kernels.new_cache(160, 16, heads).fill_(math.nan)
        batches = {(a, b): make_batch([(1, a, b - a)], CPU, blocks_per_seat=40) for a, b in pairwise(bounds)}
        return torch.cat(
            [kernels.attention(qkv[a:b].clone(), cache, heads, batches[a, b]) for a, b in batches]
        )

    assert torch.equal(attend(kernels, sorted({0, 599, 600} | cuts)), attend(serial, [0, 600]))


def test_activations_are_accurate_far_from_zero():
    kernels = new_kernels(torch.float32, 1)
    x = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e4, 1e4, -1e30])])[:, None]
    one = torch.ones(1, 1)
    silu = kernels.gated_linear(x[:-1], kernels.pack_gated(one, one))
    expected = torch.nn.functional.silu(x.double()) * x
    torch.testing.assert_close(silu.double(), expected[:-1], rtol=1e-5, atol=1e-28)
    assert kernels.gated_linear(x[-1:], kernels.pack_gated(one, one / 1e30)) == 0


@pytest.mark.parametrize("spread", [0.0, 0.01, 1.0, 5.0])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (50, 1.0), (0, 0.3), (3000, 0.9), (10**6, 0.99)])
def test_sampling_a_large_vocabulary_stays_inside_the_filters(spread, top_k, top_p):
    kernels = new_kernels(torch.float32, 1)
    row, draws = Pair(kernels).floats(20001, scale=spread), make_draws(64, CPU, top_k=top_k, top_p=top_p)
    tokens = kernels.sample(row.repeat(64, 1), draws)
    allowed = allowed_probabilities(row, draws, 0)
    assert (allowed[tokens] > 0).all()
    assert allowed[tokens.unique()].sum() >= min(0.5, 16 * allowed[allowed > 0].min())


def test_nan_in_one_row_reaches_its_result_and_no_other(kernels):
    pair = Pair(kernels)
    heads, qkv = make_heads(pair), pair.activations(8, 320)
    qkv[:4] = math.nan
    batch = make_batch([(0, 0, 4), (1, 0, 4)], CPU)
    out = kernels.attention(qkv, kernels.new_cache(32, 16, heads), heads, batch)
    stack, down = kernels.pack_gated(*pair.weight(2, 3, 8, 192)), kernels.pack(pair.weight(3, 192, 8))
    out = kernels.experts(out, out[:, :3].contiguous(), stack, down, 2, False)
    assert out[:4].isnan().all() and out[4:].isfinite().all()
