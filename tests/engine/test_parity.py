"""SmolLM2-135M-Instruct against transformers."""

from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from oarlock.config.checkpoint import fetch
from oarlock.config.engine import EngineConfig
from oarlock.messages.requests import Request, Sampling
from support.offline import Ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The river rose all night, and by morning the ferryman knew that he would have to choose between the",
    "def fibonacci(n):\n    '''Returns the nth Fibonacci number, counting from zero.'''\n    if n <",
    "Three things that every rower should check before leaving the dock, in order of importance, are",
]
NUM_TOKENS = 32
ids = count()


@pytest.fixture(scope="module")
def folder():
    return fetch(EngineConfig(model=MODEL)).folder


@pytest.fixture(scope="module")
def cases(folder):
    """Prompts, each with transformers' greedy answer in float32."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = [tokenizer.encode(text) for text in TEXTS]
    options = dict(max_new_tokens=NUM_TOKENS, do_sample=False, eos_token_id=None)
    return [(p, model.generate(torch.tensor([p]), **options)[0, len(p) :].tolist()) for p in prompts]


def greedy(prompt, salt):
    return Request(id=next(ids), prompt=prompt, sampling=Sampling(max_tokens=NUM_TOKENS), cache_salt=salt)


@pytest.mark.parametrize("num_ranks", [1, 2, 3])
def test_float32_greedy_output_equals_transformers(folder, cases, num_ranks):
    prompts, expected = map(list, zip(*cases, strict=True))
    config = EngineConfig(
        model=str(folder),
        dtype="float32",
        device="cpu",
        tensor_parallel_size=num_ranks,
        max_num_batched_tokens=16,
        num_gpu_blocks_override=12,
    )
    with Ranks(config) as ranks:
        [alone] = ranks.generate([greedy(prompts[0], "alone")])
        assert (alone.tokens, alone.num_cached) == (expected[0], 0)

        [hit] = ranks.generate([greedy(prompts[0], "alone")])
        assert (hit.tokens, hit.num_cached) == (expected[0], 16)

        batch = ranks.generate([greedy(prompt, "batch") for prompt in prompts])
        assert [answer.tokens for answer in batch] == expected
        assert ranks.num_preemptions == 0

        crowd = ranks.generate([greedy(prompt, salt) for salt in "ab" for prompt in prompts])
        assert [answer.tokens for answer in crowd] == expected * 2
        assert ranks.num_preemptions > 0


def test_bfloat16_is_as_close_to_float32_as_that_of_transformers(folder, cases):
    tokens = cases[0][0] + cases[0][1]
    sampling = Sampling(max_tokens=0, prompt_logprobs=100)
    with Ranks(EngineConfig(model=str(folder), device="cpu")) as ranks:
        assert ranks.ready.capacity.dtype == "bfloat16"
        [answer] = ranks.generate([Request(id=0, prompt=tokens, sampling=sampling)])
    ours = torch.tensor([position.top_logprobs for position in answer.prompt_logprobs])
    top_ids = torch.tensor([position.top_ids for position in answer.prompt_logprobs])

    @torch.no_grad()
    def theirs(dtype):
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(torch.tensor([tokens])).logits
        return logits[0, :-1].float().log_softmax(1).gather(1, top_ids)

    exact = theirs(torch.float32)
    assert (ours - exact).norm() <= 1.2 * (theirs(torch.bfloat16) - exact).norm()
