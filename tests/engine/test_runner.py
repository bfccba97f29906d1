"""Sampling rules and pool sizing, on real ranks and a tiny model."""

from collections import Counter
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.messages.requests import Abort, Mask, Request, Sampling
from support.checkpoints import VOCAB_SIZE, tiny_checkpoint
from support.offline import Ranks, assert_late_masks_change_nothing

PROMPT = [7 * n % VOCAB_SIZE for n in range(1, 151)]
ids = count()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tiny_checkpoint("llama", tmp_path_factory.mktemp("runner"))
    return EngineConfig(model=str(folder), device="cpu", max_num_batched_tokens=140)


@pytest.fixture(scope="module")
def ranks(config):
    with Ranks(replace(config, dtype="float32")) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def logits_of(config):
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0]


def ask(ranks, **sampling):
    return ranks.generate([Request(id=next(ids), prompt=PROMPT, sampling=Sampling(**sampling))])[0]


@pytest.mark.parametrize(
    "rules",
    [
        dict(repetition_penalty=1.8),
        dict(presence_penalty=-2, frequency_penalty=0.7),
        dict(logit_bias={9: 6.0, 12: 5.0}, frequency_penalty=1, repetition_penalty=1.2),
        dict(allowed_token_ids=[5, 7, 330], presence_penalty=2, frequency_penalty=2),
    ],
)
def test_rules_change_the_logits_as_documented(ranks, logits_of, rules):
    sampling, expected = Sampling(max_tokens=20, **rules), []
    for _ in range(20):
        logits = logits_of(PROMPT + expected)[-1].tolist()
        for token, bias in sampling.logit_bias.items():
            logits[token] += bias
        for token in {*PROMPT, *expected}:
            logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, times in Counter(expected).items():
            logits[token] -= sampling.presence_penalty + times * sampling.frequency_penalty
        expected.append(max(sampling.allowed_token_ids or range(VOCAB_SIZE), key=logits.__getitem__))
    assert ask(ranks, max_tokens=20, **rules).tokens == expected
    assert ask(ranks, max_tokens=20).tokens != expected


def test_logprobs_are_those_before_any_rule(ranks, logits_of):
    ask(ranks, max_tokens=1)  # a cached prompt must be scored all the same
    answer = ask(ranks, max_tokens=3, logprobs=2, prompt_logprobs=2, logit_bias={9: 100.0})
    tokens = PROMPT + answer.tokens
    expected = logits_of(tokens[:-1]).log_softmax(1)
    for entry, row, token in zip(answer.prompt_logprobs + answer.logprobs, expected, tokens[1:], strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert abs(entry.rank - 1 - (row > row[token]).sum()) <= 1
        assert entry.top_ids == row.topk(2).indices.tolist()


def test_a_request_with_no_possible_token_fails_alone(ranks):
    impossible = Sampling(max_tokens=4, allowed_token_ids=[8], bad_words=[[8, 8]], presence_penalty=1)
    failed, bystander = ranks.generate(
        [Request(id=next(ids), prompt=PROMPT, sampling=s) for s in (impossible, Sampling(max_tokens=4))]
    )
    assert (failed.tokens, failed.finish) == ([8], "error")
    assert bystander.tokens == ask(ranks, max_tokens=4).tokens


def test_each_token_obeys_its_mask_and_an_abort_is_reported(ranks):
    request = Request(id=next(ids), prompt=PROMPT, sampling=Sampling(max_tokens=9), constrained=True)
    ranks.send([request])
    for position, token in enumerate([330, 0, 17]):
        ranks.send([Mask(request.id, position, (1 << token).to_bytes(token // 8 + 1, "little"))])
        while not (outputs := ranks.receive().outputs):
            pass
        assert [output.token for output in outputs] == [token]
    ranks.send([Abort(request.id)])
    while ranks.receive().load.num_running:
        pass
    assert ranks.load.num_used_blocks == 0


@pytest.mark.parametrize("lagging", [False, True])
def test_logits_that_wait_for_a_mask_outlast_the_steps_of_others(tmp_path, lagging):
    config = EngineConfig(model=str(tiny_checkpoint("jamba", tmp_path)), device="cpu", tensor_parallel_size=2)
    with Ranks(config, lagging) as ranks:
        assert_late_masks_change_nothing(ranks, PROMPT)


def test_two_steps_in_flight_change_no_answer(config, ranks):
    sampling = Sampling(max_tokens=40, temperature=1.0, presence_penalty=1, logprobs=1, min_tokens=3)
    rules = dict(stop_token_ids=list(range(0, VOCAB_SIZE, 9)), bad_words=[[n, n + 1] for n in range(300)])
    requests = [
        Request(
            id=next(ids), prompt=PROMPT[n:], sampling=replace(sampling, seed=n, **rules), cache_salt=str(n)
        )
        for n in range(1, 150, 12)
    ]
    small_pool = replace(config, dtype="float32", num_gpu_blocks_override=14)
    with Ranks(small_pool, lagging=True) as overlapping:
        answers = overlapping.generate(requests)
    assert "stop" in {answer.finish for answer in answers}
    assert [(a.tokens, a.logprobs) for a in answers] == [
        (a.tokens, a.logprobs) for a in ranks.generate(requests)
    ]


samplings = st.builds(
    Sampling,
    max_tokens=st.integers(1, 12),
    seed=st.integers(-(2**63), 2**63 - 1),
    temperature=st.sampled_from([0, 0.01, 1, 2]),
    top_k=st.sampled_from([0, 5]),
    top_p=st.sampled_from([1, 0.6]),
    min_p=st.sampled_from([0, 0.1]),
    repetition_penalty=st.sampled_from([1, 1.3]),
    frequency_penalty=st.sampled_from([0, 0.5]),
    logit_bias=st.sampled_from([{}, {3: 4.0}]),
    logprobs=st.sampled_from([None, 0, 3]),
)


@pytest.mark.parametrize("options", [{}, dict(tensor_parallel_size=3, disable_custom_all_reduce=True)])
def test_neither_batch_mates_nor_a_replay_change_a_bit(config, options):
    @settings(max_examples=8)
    @given(st.lists(st.tuples(st.integers(1, len(PROMPT)), samplings), min_size=2, max_size=5))
    def check(cases):
        requests = [Request(id=next(ids), prompt=PROMPT[-n:], sampling=sampling) for n, sampling in cases]
        for request, batched in zip(requests, ranks.generate(requests), strict=True):
            sent = len(batched.tokens) // 2
            [solo] = ranks.generate([replace(request, id=next(ids))])
            [replayed] = ranks.generate([replace(request, id=next(ids), generated=batched.tokens[:sent])])
            assert solo == batched
            assert (replayed.tokens, replayed.logprobs) == (solo.tokens[sent:], solo.logprobs[sent:])

    with Ranks(replace(config, enable_prefix_caching=False, **options)) as ranks:
        check()


def test_a_small_pool_lowers_the_context_limit_or_refuses_the_start(config):
    with Ranks(replace(config, num_gpu_blocks_override=32)) as ranks:
        assert ranks.ready.capacity.max_model_len == 512
    with pytest.raises(StartError, match="1024 tokens but the KV cache holds only 512"):
        Ranks(replace(config, num_gpu_blocks_override=32, max_model_len=1024))
    with pytest.raises(StartError, match="No memory is left"):
        Ranks(replace(config, kv_cache_memory_bytes=1))
