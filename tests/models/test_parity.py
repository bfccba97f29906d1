"""Real ranks on the tuned kernels against transformers, in float32."""

import hashlib

import pytest
import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from oarlock.config.checkpoint import fetch
from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.messages.requests import Request, Sampling, Span
from oarlock.models.families import FAMILIES
from oarlock.models.spec import read_spec
from support.checkpoints import HIDDEN_SIZE, IMAGE_TOKEN, VISION_END, VISION_START, VOCAB_SIZE
from support.media_inputs import noise
from support.offline import Ranks, generate
from support.oracle import assert_same_logits, expected_logits, random_tokens, transformers_model

NUM_NEW = 24
SCORED = Sampling(max_tokens=NUM_NEW, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE)
UNSCORED_PROMPT = Sampling(max_tokens=NUM_NEW, logprobs=VOCAB_SIZE)
GROUPS = [(family, size) for family in FAMILIES for size in (1, 2, 3)] + [("gpt2", 1), ("gemma2", 1)]


def cramped(folder, size):
    """Every prompt is cut into chunks, and three requests outgrow the pool."""
    return EngineConfig(
        model=str(folder),
        dtype="float32",
        tensor_parallel_size=size,
        max_num_batched_tokens=19,
        max_num_seqs=3,
        num_gpu_blocks_override=8,
    )


def whole_logprobs(rows):
    ids, values = (
        torch.tensor([row.top_ids for row in rows]),
        torch.tensor([row.top_logprobs for row in rows]),
    )
    return torch.zeros_like(values).scatter(1, ids, values)


def assert_follows(answer, logits):
    """`logits` are transformers' over the prompt and the answer, so equal choices mean equal greedy text."""
    assert answer.tokens == logits[-NUM_NEW - 1 : -1].argmax(1).tolist()
    rows = (answer.prompt_logprobs or []) + answer.logprobs
    assert_same_logits(whole_logprobs(rows), logits[-len(rows) - 1 : -1].log_softmax(1))


def span(start, length, data, grid=None):
    return Span(start=start, length=length, digest=hashlib.sha256(data).digest(), data=data, grid=grid)


@pytest.mark.parametrize(("family", "size"), GROUPS)
def test_family_equals_transformers_chunked_batched_and_preempted(tiny, family, size):
    folder = tiny(family)
    prompts = [random_tokens(length, seed=length) for length in (45, 27, 30)]
    with Ranks(cramped(folder, size)) as ranks:
        answers = ranks.generate([Request(id=i, prompt=p, sampling=SCORED) for i, p in enumerate(prompts)])
        assert ranks.num_preemptions > 0
        for prompt, answer in zip(prompts, answers, strict=True):
            assert len(answer.prompt_logprobs) == len(prompt) - 1
            assert_follows(answer, expected_logits(folder, prompt + answer.tokens))
        check_embeddings_as_input(ranks, folder)
        if ranks.ready.capacity.takes_images:
            check_two_images_across_chunks(ranks, folder)


def check_embeddings_as_input(ranks, folder):
    model, prompt = transformers_model(folder), random_tokens(30)
    rows = torch.randn(22, HIDDEN_SIZE, generator=torch.Generator().manual_seed(1))
    [answer] = ranks.generate(
        [Request(id=10, prompt=prompt, sampling=UNSCORED_PROMPT, spans=[span(4, 22, rows.numpy().tobytes())])]
    )
    embeddings = model.get_input_embeddings()(torch.tensor([prompt + answer.tokens]))
    embeddings[0, 4:26] = rows
    assert_follows(answer, model(inputs_embeds=embeddings, use_cache=False).logits[0])


def check_two_images_across_chunks(ranks, folder):
    grids, prompt, spans, images = [(1, 8, 12), (1, 10, 4)], [], [], []
    for seed, grid in enumerate(grids):
        num_patches = grid[1] * grid[2]
        images.append(noise(14 * grid[2], 14 * grid[1], seed))
        prompt += [*random_tokens(3, seed), VISION_START]
        spans.append(span(len(prompt), num_patches // 4, images[-1].tobytes(), grid))
        prompt += [IMAGE_TOKEN] * (num_patches // 4) + [VISION_END]
    # transformers would take a generated image token for a part of an image.
    sampling = Sampling(max_tokens=NUM_NEW, logprobs=VOCAB_SIZE, logit_bias={IMAGE_TOKEN: -100})
    [answer] = ranks.generate([Request(id=11, prompt=prompt, sampling=sampling, spans=spans)])
    tokens = prompt + answer.tokens
    logits = expected_logits(
        folder,
        tokens,
        **Qwen2VLImageProcessorPil.from_pretrained(folder)(images=images, return_tensors="pt"),
        mm_token_type_ids=(torch.tensor([tokens]) == IMAGE_TOKEN).int(),
    )
    assert_follows(answer, logits)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("openai-community/gpt2", 1),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", 2),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", 1, marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", 3, marks=pytest.mark.slow),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 4),  # 9 heads over 3 KV heads
    ],
)
def test_published_model_equals_transformers(name, size):
    from tokenizers import Tokenizer

    config = EngineConfig(model=name, dtype="float32", tensor_parallel_size=size, max_num_batched_tokens=8)
    folder = fetch(config).folder
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    prompts = [
        tokenizer.encode(text).ids for text in ("A river is", "The rowers pulled hard, and by dusk the")
    ]
    sampling = Sampling(max_tokens=10, logprobs=5)
    answers = generate(config, [Request(id=i, prompt=p, sampling=sampling) for i, p in enumerate(prompts)])
    model = transformers_model(folder)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
        assert answer.tokens == logits.argmax(1).tolist()
        likeliest = torch.tensor([row.top_logprobs for row in answer.logprobs])
        assert_same_logits(likeliest, logits.log_softmax(1).topk(5).values)


def test_more_ranks_than_heads_are_refused_from_the_config_alone(edited):
    folder = edited("llama")
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartError, match="size 7 is more than the model's 6 attention heads"):
        read_spec(folder, EngineConfig(model=str(folder), tensor_parallel_size=7))
