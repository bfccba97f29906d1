"""transformers' answers in float32, and one rank's, for the same input."""

import functools
import re
from pathlib import Path

import torch

from oarlock.comm.collectives import Collectives
from oarlock.config.engine import EngineConfig
from oarlock.models.load import load_model
from oarlock.models.spec import read_spec
from oarlock_kernels.ops import Batch
from oarlock_kernels.reference import ReferenceKernels
from support.checkpoints import VOCAB_SIZE, auto_class


def random_tokens(length, seed=0):
    return torch.randint(7, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def transformers_model(folder):
    from transformers import AutoConfig

    cls = auto_class(AutoConfig.from_pretrained(folder))
    return cls.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)


@functools.lru_cache(maxsize=1)
def _last_model(folder):
    return transformers_model(folder)


def expected_logits(folder, tokens, **inputs):
    return _last_model(folder)(torch.tensor([tokens]), use_cache=False, **inputs).logits[0]


def load_rank(
    folder, rank=0, size=1, shard_path=None, advance=lambda: None, kernels=ReferenceKernels, **flags
):
    """One rank's model in this process. Its collectives do nothing, so only a group of one can answer."""
    config = EngineConfig(model=str(folder), tensor_parallel_size=size, **{"dtype": "float32"} | flags)
    spec = read_spec(folder, config)
    ops = kernels(torch.device("cpu"), spec.dtype, torch.zeros(1, dtype=torch.int64))
    return load_model(spec, folder, config, Collectives(ops, rank, size), shard_path, advance)


@torch.no_grad()
def rank_logits(model, tokens):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32)

    length, num_blocks = len(tokens), -(-len(tokens) // 16)
    model.allocate_cache(num_blocks, 16, 1)
    batch = Batch(
        positions=torch.from_numpy(model.positions(length, [])),
        slots=ints(range(length)),
        query_starts=ints([0, length]),
        context_lens=ints([length]),
        seats=ints([0]),
        block_tables=ints([range(num_blocks)]),
        num_decodes=0,
        max_query_len=length,
    )
    return model.logits(model.forward(model.embed(ints(tokens)), batch)).clone()


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def peak_bytes_while_loading(folder, **settings):
    def status_bytes(field):
        return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    load_rank(folder, dtype="bfloat16", **settings)
    return status_bytes("VmHWM") - before
