"""Whole tiny models through real ranks and the Triton back end, against transformers."""

import json
import random
import shutil

import pytest
import torch
from PIL import Image
from transformers import AutoConfig
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.messages.requests import Request, Sampling, Span
from support.checkpoints import (
    CONFIGS,
    IMAGE_TOKEN,
    VISION_END,
    VISION_START,
    VOCAB_SIZE,
    auto_class,
    tiny_checkpoint,
)
from support.media_inputs import noise
from support.offline import Ranks, assert_late_masks_change_nothing, generate

# The mean error of a log-probability.
TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.08}
LENGTHS = [1, 2, 15, 16, 17, 40, 130, 300]


def requests_of(lengths, max_tokens, **sampling):
    """They end at different steps, so the batch passes through many sizes."""
    rng = random.Random(0)
    return [
        Request(
            id=index,
            prompt=rng.choices(range(7, VOCAB_SIZE), k=length),
            sampling=Sampling(max_tokens=max_tokens + index, seed=index, logprobs=0, **sampling),
        )
        for index, length in enumerate(lengths)
    ]


def image_request(rows, columns):
    """The image's size is in tokens."""
    length, data = rows * columns, noise(28 * columns, 28 * rows).tobytes()
    return Request(
        id=length,
        prompt=[9, VISION_START, *[IMAGE_TOKEN] * length, VISION_END],
        # transformers would take a generated image token for a part of an image.
        sampling=Sampling(max_tokens=8, temperature=1.0, logprobs=0, logit_bias={IMAGE_TOKEN: -100}),
        spans=[Span(start=2, length=length, digest=data[:32], data=data, grid=(1, 2 * rows, 2 * columns))],
    )


def image_inputs(folder, request, ids):
    if not request.spans:
        return {}
    [span] = request.spans
    image = Image.frombytes("RGB", (14 * span.grid[2], 14 * span.grid[1]), span.data)
    pixels = Qwen2VLImageProcessorPil.from_pretrained(folder)(image, do_resize=False, return_tensors="pt")
    return {**pixels, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}


def config_of(folder, **settings):
    defaults = {"device": "cuda", "dtype": "float32", "num_gpu_blocks_override": 512, "max_model_len": 512}
    return EngineConfig(model=str(folder), **defaults | {"max_num_batched_tokens": 128} | settings)


def assert_matches_transformers(folder, requests, answers, dtype="float32", device="cpu"):
    model = (
        auto_class(AutoConfig.from_pretrained(folder))
        .from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        .to(device)
    )
    errors = []
    for request, answer in zip(requests, answers, strict=True):
        assert len(answer.tokens) == request.sampling.max_tokens
        with torch.no_grad():
            ids = torch.tensor([request.prompt + answer.tokens[:-1]], device=device)
            logits = model(ids, use_cache=False, **image_inputs(folder, request, ids)).logits.cpu()
        logprobs = logits[0, len(request.prompt) - 1 :].log_softmax(-1)
        expected = logprobs[range(len(answer.tokens)), answer.tokens]
        errors += (torch.tensor([entry.logprob for entry in answer.logprobs]) - expected).abs()
        if not request.sampling.temperature:
            errors += logprobs.amax(-1) - expected
    assert torch.stack(errors).mean() < TOLERANCES[dtype]


@pytest.mark.triton
def test_a_hybrid_model_matches_transformers_under_the_interpreter(checkpoint):
    folder, requests = checkpoint("jamba"), requests_of([3, 9], 2)
    config = config_of(folder, device="cpu", kernels="triton", max_num_batched_tokens=8, max_num_seqs=2)
    assert_matches_transformers(folder, requests, generate(config, requests))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype"), [("jamba", "float16"), *((name, "bfloat16") for name in CONFIGS)]
)
def test_a_model_matches_transformers_in_half_precision(checkpoint, family, dtype):
    folder, requests = checkpoint(family), requests_of(LENGTHS, 12)
    answers = generate(config_of(folder, dtype=dtype), requests)
    assert_matches_transformers(folder, requests, answers, dtype)


@pytest.mark.gpu
def test_layers_of_full_width_match_transformers(tmp_path):
    shape = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    folder = tiny_checkpoint("llama", tmp_path, tie_word_embeddings=False, **shape)
    requests = requests_of([1900, 700, *LENGTHS * 5], 4)
    config = config_of(folder, dtype="bfloat16", max_model_len=2048, max_num_batched_tokens=1024)
    assert_matches_transformers(folder, requests, generate(config, requests), "bfloat16", "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "jamba"])
def test_graphs_give_the_tokens_of_eager_steps(checkpoint, family):
    requests = requests_of(LENGTHS * 6, 20, temperature=1.0, top_p=0.9, repetition_penalty=1.2)
    recorded, eager = (
        generate(config_of(checkpoint(family), enforce_eager=flag), requests) for flag in (False, True)
    )
    assert [answer.tokens for answer in recorded] == [answer.tokens for answer in eager]


@pytest.mark.gpu
def test_late_masks_change_nothing(checkpoint):
    with Ranks(config_of(checkpoint("jamba"))) as ranks:
        assert_late_masks_change_nothing(ranks, list(range(7, 60)))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_images_match_transformers_and_compile_nothing(checkpoint, family, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    folder = checkpoint(family)
    requests = [image_request(*size) for size in [(1, 1), (2, 2), (2, 4), (4, 8), (17, 16)]]
    with Ranks(config_of(folder, dtype="bfloat16")) as ranks:
        compiled = set(tmp_path.glob("*/*.cubin"))
        assert_matches_transformers(folder, requests, ranks.generate(requests), "bfloat16")
    assert compiled and set(tmp_path.glob("*/*.cubin")) == compiled


@pytest.mark.gpu
def test_two_ranks_share_a_card_over_gloo(checkpoint, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    folder, requests = checkpoint("jamba"), requests_of(LENGTHS, 12)
    with Ranks(config_of(folder, dtype="bfloat16", tensor_parallel_size=2)) as ranks:
        assert ranks.ready.transport == "gloo"
        assert_matches_transformers(folder, requests, ranks.generate(requests), "bfloat16")


@pytest.mark.gpu
def test_a_model_too_large_for_the_card_is_a_permanent_error(checkpoint):
    overrides = {"vocab_size": 1 << 30}
    with pytest.raises(StartError, match="ran out of GPU memory"):
        Ranks(config_of(checkpoint("llama"), load_format="dummy", hf_overrides=overrides))


@pytest.mark.gpu
def test_too_small_a_share_of_the_card_is_a_permanent_error(checkpoint):
    with pytest.raises(StartError, match="--gpu-memory-utilization"):
        Ranks(config_of(checkpoint("llama"), num_gpu_blocks_override=None, gpu_memory_utilization=0.001))


@pytest.mark.gpu
def test_the_pool_leaves_room_for_the_largest_image(checkpoint, tmp_path):
    folder = checkpoint("qwen2_vl")
    roomy = shutil.copytree(folder, tmp_path / "large images")
    settings = roomy / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"max_pixels": 2048 * 28 * 28}))

    def pool_blocks(path):
        limits = {"num_gpu_blocks_override": None, "max_model_len": 2048}
        share = 1.4 * 2**30 / torch.cuda.get_device_properties(0).total_memory
        with Ranks(config_of(path, gpu_memory_utilization=share, **limits)) as ranks:
            return ranks.ready.capacity.num_blocks

    assert pool_blocks(roomy) < pool_blocks(folder)
