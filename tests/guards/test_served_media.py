"""Embeddings and images through a real server of a tiny Qwen2.5-VL, checked against transformers."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from oarlock import LLM, SamplingParams, StructuredOutputsParams
from support.checkpoints import HIDDEN_SIZE, IMAGE_TOKEN
from support.media_inputs import data_url, image_file, noise, payload
from support.servers import wait_for

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=200, trust_env=False) as http:
        yield http


class Oracle:
    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def embeddings(self, text):
        return self.model.get_input_embeddings()(torch.tensor(self.tokenizer.encode(text))).detach()

    def check(self, reply, images):
        """The reply's logprobs are transformers' for these images, whatever the server had cached."""
        prompt, (choice,) = reply["prompt_token_ids"], reply["choices"]
        ids = torch.tensor([prompt + choice["token_ids"][:-1]])
        is_image = (ids == IMAGE_TOKEN).int()
        with torch.no_grad():
            features = self.processor(images=images, return_tensors="pt")
            logits = self.model(input_ids=ids, mm_token_type_ids=is_image, **features).logits[0]
        expected = logits[len(prompt) - 1 :].log_softmax(-1).max(-1)
        assert choice["token_ids"] == expected.indices.tolist()
        assert logprobs(reply) == pytest.approx(expected.values.tolist(), abs=1e-3)


@pytest.fixture(scope="module")
def oracle(vision_checkpoint):
    return Oracle(vision_checkpoint)


def part(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if isinstance(item, torch.Tensor):
        return {"type": "prompt_embeds", "data": payload(item)}
    return {
        "type": "image_url",
        "image_url": {"url": data_url(item if type(item) is bytes else image_file(item))},
    }


def chat_body(*items, **fields):
    return (
        GREEDY
        | {"messages": [{"role": "user", "content": list(map(part, items))}], "logprobs": True}
        | fields
    )


def chat(http, *items, **fields):
    return http.post("/v1/chat/completions", json=chat_body(*items, **fields)).json()


def complete(http, **fields):
    return http.post("/v1/completions", json=GREEDY | fields).json()


def logprobs(reply):
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]


def cached(reply):
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def test_embeddings_alone_are_answered_as_their_text_is(http, oracle):
    text = complete(http, prompt="A river is wide", logprobs=0)["choices"][0]
    embedded = complete(http, prompt_embeds=payload(oracle.embeddings("A river is wide")), logprobs=0)[
        "choices"
    ][0]
    assert embedded["token_ids"] == text["token_ids"]
    assert embedded["logprobs"]["token_logprobs"] == pytest.approx(
        text["logprobs"]["token_logprobs"], abs=1e-4
    )


def test_embeddings_beside_text_and_an_image_take_the_positions_of_text(http, oracle):
    picture = noise(112, 56)
    text = chat(http, "See:", picture, "WHAT", "?")
    embedded = chat(http, "See:", picture, oracle.embeddings("WHAT"), "?")
    oracle.check(text, [picture])
    assert logprobs(embedded) == pytest.approx(logprobs(text), abs=1e-4)


def test_bad_embeddings_and_images_get_a_400_and_the_next_request_is_answered(http):
    clean = torch.ones(4, HIDDEN_SIZE)
    for tensor, cause in [
        (clean[:, 1:], f"(tokens, {HIDDEN_SIZE})"),
        (clean[0], f"(tokens, {HIDDEN_SIZE})"),
        (clean[:0], f"(tokens, {HIDDEN_SIZE})"),
        (clean * torch.nan, "NaN"),
        (clean[:1].expand(1 << 40, -1), "maximum context length is 480 tokens"),
    ]:
        error = complete(http, prompt_embeds=payload(tensor))["error"]
        assert (error["code"], error["param"]) == (400, "prompt_embeds") and cause in error["message"]
    assert "damaged" in chat(http, b"no picture")["error"]["message"]
    assert (
        "maximum context length is 480 tokens" in chat(http, Image.new("RGB", (896, 896)))["error"]["message"]
    )
    assert complete(http, prompt_embeds=payload(clean))["usage"]["prompt_tokens"] == 4


def test_embeddings_share_cached_blocks_only_with_themselves(http):
    first, second = map(payload, torch.randn(2, 64, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0)))
    prompts = [
        {"prompt_embeds": first},
        {"prompt_embeds": second},
        {"prompt": [0] * 64},
        {"prompt_embeds": first},
    ]
    replies = [complete(http, **prompt) for prompt in prompts]
    assert [cached(reply) for reply in replies] == [0, 0, 0, 48]
    for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        cold = complete(http, **prompt, cache_salt=str(index))
        assert reply["choices"][0]["token_ids"] == cold["choices"][0]["token_ids"]


def test_images_share_cached_blocks_only_with_themselves(http, oracle):
    sizes = [(224, 224), (224, 224), (224, 224), (112, 448), (448, 112)]
    hits = []
    for size, colour in zip(sizes, ["red", "blue", "red", "red", "red"], strict=True):
        reply = chat(http, picture := Image.new("RGB", size, colour), "What is this?")
        oracle.check(reply, [picture])
        hits.append(cached(reply) > 0)
    assert hits == [False, False, True, False, False]


def test_one_picture_at_two_sizes_keeps_each_length(http, oracle):
    small = noise(224, 224)
    large = small.resize((224, 252))
    for pictures, num_tokens in [([small], 64), ([large], 72), ([small, large], 136), ([large, small], 136)]:
        reply = chat(http, *pictures, "Compare.")
        assert reply["prompt_token_ids"].count(IMAGE_TOKEN) == num_tokens
        oracle.check(reply, pictures)


@pytest.mark.parametrize("size", [(333, 150), (9, 20)])
def test_an_image_is_resized_as_transformers_does(http, oracle, size):
    oracle.check(chat(http, picture := noise(*size), "Is it sharp?"), [picture])


def test_an_image_larger_than_a_step_is_split_over_steps(http, oracle):
    oracle.check(chat(http, picture := noise(448, 448), "And this?"), [picture])


def test_images_that_overfill_the_pool_are_all_answered_or_freed(http):
    def ask(seed):
        body = chat_body(noise(224, 224, seed), max_tokens=100, logprobs=False, stream=seed < 2)
        with http.stream("POST", "/v1/chat/completions", json=body) as response:
            if body["stream"]:
                return next(response.iter_lines()).startswith("data:")
            response.read()
            return response.json()["usage"]["completion_tokens"]

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(ask, range(6))) == [True, True, 100, 100, 100, 100]
    wait_for(lambda: re.search(r"^vllm:kv_cache_usage_perc\S* 0\.0$", http.get("/metrics").text, re.M))


def test_llm_takes_embeddings_images_and_constraints(vision_checkpoint, http, oracle):
    picture, rows = noise(112, 56), oracle.embeddings("A river is wide")
    served = chat(http, picture, "What?")
    greedy = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["oar", "sail"]))
    image_tokens = "<|vision_start|><|image_pad|><|vision_end|>"
    text = f"<|im_start|>user\n{image_tokens}What?<|im_end|>\n<|im_start|>assistant\n"
    settings = {"dtype": "float32", "kernels": "reference", "num_threads": 1, "enable_prompt_embeds": True}
    with LLM(vision_checkpoint, **settings) as llm:
        with pytest.raises(ValueError, match="multi_modal_data"):
            llm.generate({"prompt_embeds": rows, "multi_modal_data": {"image": picture}})
        prompts = [
            "A river is wide",
            {"prompt_embeds": rows},
            {"prompt": text, "multi_modal_data": {"image": picture}},
        ]
        replies = llm.generate([*prompts, "Row or"], [greedy, greedy, greedy, choice], use_tqdm=False)
        parts = [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": "What?"}]
        [chatted] = llm.chat([{"role": "user", "content": parts}], greedy, use_tqdm=False)
    plain, embedded, seen, chosen = (reply.outputs[0] for reply in replies)
    assert embedded.token_ids == plain.token_ids
    assert seen.token_ids == chatted.outputs[0].token_ids == served["choices"][0]["token_ids"]
    assert chosen.text in ("oar", "sail")
