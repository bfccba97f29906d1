"""What a rank reads, what it holds, and what it leaves for the next one."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from oarlock.config.errors import StartError
from oarlock.models import weights
from oarlock.models.sharding import TILE, share
from oarlock_kernels.cpu import NumbaKernels
from support.offline import forks
from support.oracle import load_rank, peak_bytes_while_loading, random_tokens, rank_logits

PROMPT = random_tokens(20)


@pytest.fixture
def shard_path():
    fd = os.memfd_create("shard")
    yield f"/proc/self/fd/{fd}"
    os.close(fd)


@given(st.integers(1, 16), st.integers(0, 30_000), st.sampled_from([1, TILE]))
def test_shares_cover_everything_once_and_evenly(num_ranks, extra, tile):
    total = num_ranks + extra
    shares = [share(total, rank, num_ranks, tile) for rank in range(num_ranks)]
    assert (shares[0].start, shares[-1].stop) == (0, total)
    assert all(first.stop == second.start for first, second in pairwise(shares))
    assert min(map(len, shares)) > max(0, max(map(len, shares)) - 2 * tile)


@pytest.mark.parametrize("family", ["llama", "jamba", "qwen2_vl", "gemma2"])
def test_restarted_rank_needs_no_weight_file(edited, shard_path, family):
    folder = edited(family)
    first = rank_logits(load_rank(folder, shard_path=shard_path, kernels=NumbaKernels), PROMPT)
    (folder / "model.safetensors").unlink()
    assert torch.equal(
        rank_logits(load_rank(folder, shard_path=shard_path, kernels=NumbaKernels), PROMPT), first
    )


def test_shard_of_a_rank_that_died_while_loading_is_not_trusted(tiny, shard_path):
    steps = iter(range(12))
    with pytest.raises(StopIteration):
        load_rank(tiny("llama"), shard_path=shard_path, advance=lambda: next(steps))
    assert os.stat(shard_path).st_size > 0
    reloaded = load_rank(tiny("llama"), shard_path=shard_path)
    assert torch.equal(rank_logits(reloaded, PROMPT), rank_logits(load_rank(tiny("llama")), PROMPT))


@pytest.mark.parametrize("other", [{"rank": 1, "size": 2}, {"dtype": "bfloat16"}, {"load_format": "dummy"}])
def test_shard_made_under_other_settings_is_not_trusted(tiny, shard_path, other):
    load_rank(tiny("llama"), shard_path=shard_path, **other)
    reloaded = load_rank(tiny("llama"), shard_path=shard_path)
    assert torch.equal(rank_logits(reloaded, PROMPT), rank_logits(load_rank(tiny("llama")), PROMPT))


@pytest.mark.parametrize("family", ["qwen3_moe", "jamba", "qwen2_5_vl", "gpt2"])
def test_dummy_weights_need_no_file_and_are_the_same_at_every_start(edited, family):
    folder = edited(family)
    (folder / "model.safetensors").unlink()
    first, second = (rank_logits(load_rank(folder, load_format="dummy"), PROMPT) for _ in range(2))
    assert torch.equal(first, second)
    assert 0.3 < first.std() < 3


def test_trial_image_scales_to_the_largest_that_processor_and_context_allow(tiny):
    model = load_rank(tiny("qwen2_5_vl"))
    span, growth = model.trial_image(2048)
    assert len(model.encode(span)) * growth == (896 // 28) ** 2
    assert span.length * model.trial_image(512)[1] == 512


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A Llama of 232 MiB in one file."""
    folder, width, num_layers = tmp_path_factory.mktemp("large"), 1024, 16
    sizes = {"hidden_size": width, "intermediate_size": width, "vocab_size": 2 * width}
    config = {"model_type": "llama", "num_hidden_layers": num_layers, "num_attention_heads": 8} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": (2 * width, width), "lm_head": (2 * width, width), "norm": (width,)}
    for layer in range(num_layers):
        shapes |= {f"layers.{layer}.{name}_layernorm": (width,) for name in ("input", "post_attention")}
        shapes |= {f"layers.{layer}.self_attn.{name}_proj": (width, width) for name in "qkvo"}
        shapes |= {f"layers.{layer}.mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
    tensors = {f"{name}.weight": torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    yield folder
    (folder / "model.safetensors").unlink()


def test_peak_memory_while_loading_stays_near_the_shard(tiny, large):
    with ProcessPoolExecutor(1, forks) as fresh:  # this process's heap has a history
        fresh.submit(peak_bytes_while_loading, tiny("llama")).result()  # so that no code is loaded below
        peak_bytes = fresh.submit(peak_bytes_while_loading, large, rank=1, size=2).result()
    shard_bytes = (large / "model.safetensors").stat().st_size / 2
    assert shard_bytes / 2 < peak_bytes < shard_bytes + (48 << 20)


def test_weights_that_outgrow_the_memory_limit_are_refused(large, monkeypatch):
    monkeypatch.setattr(weights, "free_memory_bytes", lambda: 100 << 20)
    with pytest.raises(StartError, match="do not fit in memory"):
        load_rank(large)
