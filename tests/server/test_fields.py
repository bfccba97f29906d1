"""Each request field has its effect, and answers have vLLM's shapes."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.api import CHAT, COMPLETIONS, user
from support.checkpoints import END_TOKEN, VOCAB_SIZE

PROMPT = [40, 41, 42, 43, 44]


@pytest.fixture(scope="module")
def oracle(tiny):
    """transformers' logprobs after each of some tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def test_echo_scores_the_prompt_and_the_answer_as_transformers_does(api, oracle):
    choice = api.choice(prompt=PROMPT, echo=True, logprobs=2, return_tokens_as_token_ids=True, max_tokens=3)
    scores = choice["logprobs"]
    tokens = [int(label.removeprefix("token_id:")) for label in scores["tokens"]]
    assert tokens[:5] == PROMPT and len(tokens) == 8
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    for place, row in enumerate(oracle(tokens[:-1]), 1):
        expected = {f"token_id:{id}": float(row[id]) for id in [*row.topk(2).indices.tolist(), tokens[place]]}
        assert scores["top_logprobs"][place] == pytest.approx(expected, abs=1e-3)
        assert scores["token_logprobs"][place] == pytest.approx(float(row[tokens[place]]), abs=1e-3)


def test_echo_of_ids_equals_echo_of_their_text_even_from_the_cache(api):
    text = "Bees make honey in hives, and more than one block of it"
    answers = [api.answer(prompt=p, echo=True, logprobs=1, max_tokens=1) for p in (text, api.tokenize(text))]
    assert answers[0]["choices"] == answers[1]["choices"]
    [choice] = answers[0]["choices"]
    assert choice["text"].startswith(text)
    assert len(choice["logprobs"]["tokens"]) == answers[0]["usage"]["prompt_tokens"] + 1
    pieces = zip(choice["logprobs"]["text_offset"], choice["logprobs"]["tokens"][:-1], strict=False)
    assert all(text.startswith(token, offset) for offset, token in pieces)


def test_the_tokens_of_one_character_share_its_offset(api):
    scores = api.choice(prompt="é!", echo=True, logprobs=0, max_tokens=0, return_tokens_as_token_ids=True)
    assert scores["logprobs"]["text_offset"] == [0, 0, 1]


def test_an_offer_of_http2_is_declined_and_the_request_answered(api):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    expected = api.choice()
    for padding in ("", "x" * 300_000):
        assert api.post(headers=offer, user=padding).json()["choices"] == [expected]
    assert api.http.request("CONNECT", "/").status_code == 400


@pytest.mark.parametrize("prompt", ["Two plus two is four", "T"])
def test_a_prompt_is_scored_with_no_new_tokens(api, prompt):
    answer = api.answer(prompt=prompt, max_tokens=0, echo=True, logprobs=2)
    assert answer["choices"][0]["text"] == prompt
    assert len(answer["choices"][0]["logprobs"]["tokens"]) == answer["usage"]["prompt_tokens"]
    assert answer["usage"]["completion_tokens"] == 0


def test_prompt_logprobs_are_ranked(api, oracle):
    first, *positions = api.choice(prompt=PROMPT, prompt_logprobs=1)["prompt_logprobs"]
    assert first is None
    for token, position, row in zip(PROMPT[1:], positions, oracle(PROMPT[:-1]), strict=True):
        assert position[str(token)]["rank"] == int((row >= row[token]).sum())
        assert position[str(int(row.argmax()))]["rank"] == 1
    chat = api.answer(CHAT, prompt_logprobs=0)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_the_bytes_of_chat_logprobs_spell_the_answer(api):
    choice = api.choice(CHAT, logprobs=True, top_logprobs=3, max_tokens=24, skip_special_tokens=False)
    content = choice["logprobs"]["content"]
    assert all(len(entry["top_logprobs"]) == 3 for entry in content)
    assert all(entry["top_logprobs"][0]["logprob"] == entry["logprob"] for entry in content)
    spelled = b"".join(bytes(entry["bytes"]) for entry in content)
    assert spelled.decode(errors="replace") == choice["message"]["content"]


def test_choices_are_ordered_by_prompt_and_seeded_in_turn(api):
    sampled = {"temperature": 1, "ignore_eos": True}
    answer = api.answer(prompt=["one", "three"], n=2, seed=7, return_token_ids=True, **sampled)
    alone = [
        api.tokens(prompt=prompt, seed=seed, **sampled) for prompt in ("one", "three") for seed in (7, 8)
    ]
    assert [(choice["index"], choice["token_ids"]) for choice in answer["choices"]] == list(enumerate(alone))
    assert len(set(map(tuple, alone))) == 4
    num_prompt = len(api.tokenize("one") + api.tokenize("three"))
    assert answer["usage"].items() >= {"prompt_tokens": num_prompt, "completion_tokens": 32}.items()


def test_requests_without_a_seed_differ(api):
    sampled = {"temperature": 2, "max_tokens": 32, "ignore_eos": True, "seed": -1}
    assert api.tokens(**sampled) != api.tokens(**sampled)


@pytest.mark.parametrize(
    "fields",
    [{"temperature": t} for t in (3e-5, 1e-20, 1e-320)]
    + [{"temperature": 2} | cut for cut in ({"top_k": 1}, {"top_p": 1e-320}, {"min_p": 1})],
    ids=str,
)
def test_degenerate_distributions_are_greedy(api, fields):
    assert api.choice(logprobs=1, **fields) == api.choice(logprobs=1)


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}], ids=str
)
def test_penalties_reduce_repetition(api, penalty):
    long = {"max_tokens": 100, "ignore_eos": True}
    assert len(set(api.tokens(**long, **penalty))) > len(set(api.tokens(**long)))


def test_bias_allow_lists_and_bad_words_steer_the_tokens(api):
    [x], [y] = api.tokenize("x"), api.tokenize("y")
    assert api.choice(logit_bias={x: 1e300})["text"] == "x" * 8
    assert set(api.tokens(allowed_token_ids=[x, y], temperature=2, seed=1, max_tokens=40)) == {x, y}
    assert api.choice(logit_bias={x: 100, y: 50}, bad_words=["xx"])["text"] == "xy" * 4


def test_an_answer_ends_at_an_end_token_unless_told_otherwise(api):
    ends = {"logit_bias": {END_TOKEN: 100}}
    choice = api.choice(**ends)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("", "stop", None)
    assert api.tokens(min_tokens=3, **ends)[3:] == [END_TOKEN]
    assert api.choice(ignore_eos=True, **ends)["text"] == ""
    assert api.choice(ignore_eos=True, skip_special_tokens=False, **ends)["text"] == "<|im_end|>" * 8


def test_stop_ids_and_stop_strings_are_reported(api):
    [x] = api.tokenize("x")

    def ending(**fields):
        choice = api.choice(logit_bias={x: 100}, **fields)
        return choice["text"], choice["finish_reason"], choice["stop_reason"]

    assert ending(stop_token_ids=[x]) == ("", "stop", x)
    assert ending(stop_token_ids=[x], include_stop_str_in_output=True) == ("x", "stop", x)
    assert ending(stop="xxx") == ("", "stop", "xxx")
    assert ending(stop="xxx", include_stop_str_in_output=True) == ("xxx", "stop", "xxx")
    assert ending(stop="xx", min_tokens=4) == ("xxx", "stop", "xx")
    assert ending(stop="xxy") == ("x" * 8, "length", None)


def test_prompts_are_cut_on_request(api):
    def kept(prompt, **fields):
        return api.choice(prompt=prompt, return_token_ids=True, **fields)["prompt_token_ids"]

    assert kept(PROMPT, truncate_prompt_tokens=2) == PROMPT[-2:]
    assert kept(PROMPT, truncate_prompt_tokens=2, truncation_side="right") == PROMPT[:2]
    assert kept("x" * 1_000_000 + "yz", truncate_prompt_tokens=-1) == api.tokenize("x" * 246 + "yz")
    assert api.choice(prompt="vwxyz", truncate_prompt_tokens=2, echo=True, max_tokens=0)["text"] == "yz"


def test_a_cache_salt_separates_cached_prompts(api):
    def cached(salt):
        usage = api.answer(prompt=[50] * 40, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("b"), cached("a")] == [0, 0, 32]


def test_lengths_have_their_defaults(api):
    assert len(api.tokens(max_tokens=None, ignore_eos=True)) == 16
    assert len(api.tokens(prompt=[50] * 250, max_tokens=None, ignore_eos=True)) == 6
    assert api.answer(CHAT, max_tokens=None, ignore_eos=True)["usage"]["total_tokens"] == 256
    assert len(api.tokens(CHAT, max_completion_tokens=3, max_tokens=20, ignore_eos=True)) == 3


def test_bodies_as_clients_really_write_them_mean_the_same(api):
    clean = api.choice()
    nulls = dict.fromkeys(["n", "stop", "echo", "top_p", "logit_bias", "stream", "model", "suffix", "seed"])
    assert api.choice(**nulls, user="me", best_of=1, use_beam_search=False, stop_token_ids=[]) == clean
    assert api.choice(max_tokens=8.0, temperature="0", echo="false", model="alias", top_k=-1) == clean
    saved_on_windows = '\ufeff{\r\n"prompt": "A river is", "max_tokens": 8, "temperature": 0}\r\n'.encode()
    assert api.http.post(COMPLETIONS, content=saved_on_windows).json()["choices"] == [clean]


def test_a_chats_prompt_is_its_rendered_messages(api):
    def prompt(messages, **fields):
        return api.answer(CHAT, messages=messages, return_prompt_text=True, **fields)["prompt_text"]

    turn = "<|im_start|>{}\n{}<|im_end|>\n".format
    answer = "<|im_start|>assistant\n"
    parts = [{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}]
    assert prompt(user(parts)) == turn("user", "a\nb") + answer
    assert prompt([{"role": "developer", "content": "a"}]) == turn("system", "a") + answer
    assert prompt([{"role": "tool", "content": None}], stream_options={}) == turn("tool", "") + answer
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    for absent in ({}, {"content": None}):
        assert (
            prompt([{"role": "assistant", "tool_calls": [call]} | absent]) == turn("assistant", "") + answer
        )
    begun = {"messages": [{"role": "assistant", "content": "So "}], "add_generation_prompt": False}
    assert prompt(**begun, continue_final_message=True) == answer + "So "
    echoed = api.choice(CHAT, **begun, continue_final_message=True, echo=True)
    assert echoed["message"]["content"].startswith("So ")


def test_usage_comes_in_the_chunks_that_are_asked_for(api):
    stream = {"stream": True, "max_tokens": 3, "ignore_eos": True}
    assert not any("usage" in event for event in api.answer(**stream))
    *events, last = api.answer(
        **stream, stream_options={"include_usage": True, "continuous_usage_stats": True}
    )
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)


def join(pieces):
    """Concatenates what streams, and keeps the last of everything else."""
    given = [piece for piece in pieces if piece is not None]
    if not given or isinstance(given[0], int):
        return given[-1] if given else None
    if isinstance(given[0], dict):
        return {key: join([piece.get(key) for piece in given]) for key in {key for p in given for key in p}}
    return "".join(given) if isinstance(given[0], str) else [item for piece in given for item in piece]


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    path=st.sampled_from([COMPLETIONS, CHAT]),
    fields=st.fixed_dictionaries(
        {"seed": st.integers(0, 99), "temperature": st.just(1.5), "max_tokens": st.integers(1, 40)},
        optional={
            "n": st.integers(1, 3),
            "stop": st.lists(st.text("aeiotnsr \ufffd", min_size=1, max_size=3), max_size=4),
            "allowed_token_ids": st.just([END_TOKEN, *range(250, VOCAB_SIZE)]),
            "min_tokens": st.just(1),
            **dict.fromkeys(["echo", "logprobs", "return_token_ids"], st.just(True)),
            **dict.fromkeys(["include_stop_str_in_output", "skip_special_tokens"], st.booleans()),
        },
    ),
)
def test_a_stream_joins_to_the_unstreamed_answer(api, path, fields):
    whole = api.answer(path, **fields)
    *events, last = api.answer(path, **fields, stream=True, stream_options={"include_usage": True})
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for choice in whole["choices"]:
        joined = join([c for event in events for c in event["choices"] if c["index"] == choice["index"]])
        if path == CHAT:
            joined["message"] = {"reasoning": None, "refusal": None} | joined.pop("delta")
        assert dict.fromkeys(choice) | joined == choice


def test_tokenize_and_detokenize_agree_with_generation_at_any_length(api):
    chat = api.http.post(
        "/tokenize", json={"messages": user("Good morning"), "return_token_strs": True}
    ).json()
    assert chat["tokens"] == api.answer(CHAT, return_token_ids=True)["prompt_token_ids"]
    assert (chat["count"], chat["max_model_len"]) == (len(chat["tokens"]), 256)
    assert chat["token_strs"][0] == "<|im_start|>"
    for text in ("An owl 🦉", "An owl 🦉" * 4000):
        assert api.http.post("/detokenize", json={"tokens": api.tokenize(text)}).json() == {"prompt": text}
    long_chat = api.http.post("/tokenize", json={"messages": user("x") * 200}).json()
    assert long_chat["tokens"] == api.tokenize(
        "<|im_start|>user\nx<|im_end|>\n" * 200 + "<|im_start|>assistant\n"
    )


def test_the_server_describes_itself(api):
    cards = api.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("tiny", 256), ("alias", 256)]
    assert api.http.get("/v1/models/alias").json() == cards[1]
    assert api.answer(model="alias")["model"] == "tiny"
    assert [api.http.get("/health").status_code, api.http.post("/ping").status_code] == [200, 200]
    assert api.http.get("/version").json()["version"]
    page = api.http.get("/openapi.json").json()
    assert page["components"]["schemas"]["ChatBody"]["required"] == ["messages"]
    assert "requestBody" in page["paths"][CHAT]["post"]
    assert api.http.get("/docs").status_code == 200


def test_metrics_count_a_request(api):
    expected = {
        "vllm:prompt_tokens_total": 10,
        "vllm:generation_tokens_total": 16,
        "vllm:prefix_cache_queries_total": 10,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 14,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:request_generation_tokens_sum": 16,
        "vllm:request_max_num_generation_tokens_sum": 8,
        "vllm:request_params_n_sum": 2,
    }

    def read():
        values = {name: api.metric(name, model_name="tiny", engine="0") for name in expected}
        return values | {
            "length": api.metric("vllm:request_success_total", finished_reason="length"),
            "up to 5": api.metric("vllm:request_prompt_tokens_bucket", le="5.0"),
            "up to 2": api.metric("vllm:request_prompt_tokens_bucket", le="2.0"),
        }

    before = read()
    api.answer(prompt=PROMPT, n=2, temperature=1, ignore_eos=True)
    api.wait_until_empty()
    changes = {name: value - before[name] for name, value in read().items()}
    assert changes == expected | {"length": 2, "up to 5": 2, "up to 2": 0}
    assert api.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="64") == 1
    assert api.metric("http_requests_total", handler=COMPLETIONS, method="POST", status="2xx") >= 1
