"""Bad input gets a 4xx that names the cause. The `api` fixture checks that it harms nothing."""

import json
import socket

import pytest

from oarlock.server import limits
from oarlock.server.admission.bodies import NOT_IMPLEMENTED
from support.api import CHAT, COMPLETIONS, user
from support.checkpoints import END_TOKEN, VOCAB_SIZE

ENDLESS = "{% for a in range(40000) %}{% for b in range(40000) %}{% endfor %}{% endfor %}"
ON_BOTH = [
    {"logit_bias": {str(VOCAB_SIZE): 3}},
    {"logit_bias": {"-2": 3}},
    {"logit_bias": {"river": 3}},
    {"logit_bias": {"5": "NaN"}},
    {"temperature": "NaN"},
    {"temperature": -0.1},
    {"temperature": 2.1},
    {"top_p": 0},
    {"top_k": -2},
    {"top_k": 1.5},
    {"min_p": 1.1},
    {"repetition_penalty": "inf"},
    {"repetition_penalty": 1e-300},
    {"presence_penalty": 3},
    {"seed": 2**63},
    {"priority": -(2**64)},
    {"max_tokens": -3},
    {"max_tokens": 0},
    {"min_tokens": 9},
    {"n": 0},
    {"n": 2},
    {"n": 3_000_000},
    {"best_of": 3},
    {"stop": ""},
    {"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)},
    {"stop_token_ids": [VOCAB_SIZE]},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [-1]},
    {"allowed_token_ids": [END_TOKEN], "min_tokens": 3},
    {"bad_words": [""]},
    {"prompt_logprobs": 21},
    {"prompt_logprobs": -1},
    {"prompt_logprobs": 1, "stream": True},
    {"stream_options": {"include_usage": True}},
    {"truncate_prompt_tokens": 0},
    {"cache_salt": ""},
    *({name: "x"} for name in NOT_IMPLEMENTED),
]
ON_COMPLETIONS = [
    *(
        {"prompt": p}
        for p in ([40, -7, 41], [40, VOCAB_SIZE], [2**70], [[40], []], ["a", 1], [], "", None, 5)
    ),
    {"logprobs": 21},
]
ON_CHAT = [
    *({"messages": m} for m in ([], None, "hi", user(None), user(5), [{"content": "a"}])),
    {"messages": user([{"type": "input_audio", "input_audio": {}}])},
    {"messages": user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}])},
    {"top_logprobs": 2},
    {"top_logprobs": 21, "logprobs": True},
    {"max_completion_tokens": 0},
    {"add_generation_prompt": True, "continue_final_message": True},
    {"chat_template": ENDLESS},
    {"chat_template": None, "chat_template_kwargs": {"chat_template": ENDLESS}},
    {"chat_template_kwargs": dict.fromkeys(range(limits.MAX_TEMPLATE_VARIABLES + 1), True)},
    {"tools": []},
    {"response_format": {"type": "structural_tag", "format": {}}},
]


@pytest.mark.parametrize(
    ("path", "cases"),
    [(COMPLETIONS, ON_BOTH + ON_COMPLETIONS), (CHAT, ON_BOTH + ON_CHAT)],
    ids=["text", "chat"],
)
def test_a_bad_value_is_refused_by_name(api, path, cases):
    for fields in cases:
        assert api.refusal(path, **fields)["param"] == next(iter(fields)), fields


def test_the_extremes_of_each_range_are_served(api):
    extremes = [
        {"prompt": [0, VOCAB_SIZE - 1]},
        {"seed": 2**63 - 1, "n": 2, "top_k": 2**63 - 1, "priority": 2**63 - 1},
        {"seed": -(2**63), "repetition_penalty": 1e-6, "temperature": 0.01, "presence_penalty": -2},
        {"repetition_penalty": 1e6, "frequency_penalty": 2, "min_p": 1e-320, "logprobs": 20},
        {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -1e308), "temperature": 0.01},
    ]
    for fields in extremes:
        assert (
            api.answer(**{"temperature": 2, "ignore_eos": True} | fields)["usage"]["completion_tokens"] >= 8
        )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt":"a","temperature":NaN}', "temperature"),
        (b'{"prompt":"a","repetition_penalty":Infinity}', "repetition_penalty"),
        (b'{"prompt":"a","temperature":1e999}', "finite"),
        (b'{"prompt":"a","seed":' + b"9" * 401 + b"}", "400 digits"),
        (b'{"prompt":[["' + b"9" * 4000 + b'"]]}', "`int` <= "),
        (b'{"prompt":"\xff"}', "not JSON"),
        (b'{"prompt":"\\ud83d"}', "not JSON"),
        (b'{"prompt":', "not JSON"),
        (b"", "not JSON"),
        (b"[]", "object"),
        (b'{"x":' + b"[" * 50_000 + b"]" * 50_000 + b"}", "nesting"),
        (b'{"x":[' + b"{}," * 200_000 + b"{}]}", "objects"),
        (b'{"prompt":[' + b"1," * 2_100_000 + b"1]}", "values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused_with_the_cause(api, body, cause):
    response = api.http.post(COMPLETIONS, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_the_arguments_of_past_calls_are_bounded_as_a_body_is(api):
    call = {"function": {"name": "f", "arguments": "[" + "{}," * 200_000 + "{}]"}}
    assert "objects" in api.refusal(CHAT, messages=[{"role": "assistant", "tool_calls": [call]}])["message"]
    assert "parts" in api.refusal(CHAT, messages=user(["a"] * 20_000))["message"]


def test_brackets_inside_strings_are_no_nesting(api):
    assert api.choice(user='\\"[{,\\' * 1000, other=["\\", "[1" * 1000, "1" * 1000, 10**399]) == api.choice()


def test_the_context_limit_is_exact(api):
    assert api.answer(prompt=[50] * 255, max_tokens=1)["usage"]["total_tokens"] == 256
    assert api.answer(prompt=[50] * 256, max_tokens=0, echo=True, logprobs=0)["usage"]["total_tokens"] == 256
    full = api.answer(prompt=[50] * 248, max_tokens=8, ignore_eos=True)
    assert (full["usage"]["total_tokens"], full["choices"][0]["finish_reason"]) == (256, "length")
    for length, max_tokens in ((256, 1), (257, 1), (249, 8), (256, None)):
        message = api.refusal(prompt=[50] * length, max_tokens=max_tokens)["message"]
        assert "maximum context length is 256 tokens" in message and f"has {length}" in message
    assert "250" in api.refusal(CHAT, min_tokens=250, max_tokens=None)["message"]


@pytest.mark.parametrize("text", ["river " * 1_000_000, "r" * 6_000_000], ids=["words", "one word"])
def test_a_huge_message_is_refused(api, text):
    assert "maximum context length is 256" in api.refusal(CHAT, messages=user(text))["message"]


def test_an_echo_counts_in_each_choice_though_the_prompt_is_cut(api):
    messages = [{"role": "assistant", "content": "x" * 200_000}]
    fields = {"messages": messages, "echo": True, "truncate_prompt_tokens": 5, "temperature": 1}
    assert api.choice(CHAT, **fields)["message"]["content"].startswith(messages[0]["content"])
    assert "--max-journal-bytes" in api.refusal(CHAT, 413, **fields, n=2048)["message"]


def test_the_cap_on_choices_covers_prompts_times_n(api):
    assert "50000 choices" in api.refusal(prompt=["a"] * 500, n=100, temperature=1)["message"]


def test_a_request_with_no_possible_token_fails_alone(api):
    [x] = api.tokenize("x")
    assert api.refusal(allowed_token_ids=[x], bad_words=["x"])["param"] == "allowed_token_ids"
    cornered = {"allowed_token_ids": [x], "bad_words": ["xxx"]}
    assert "No token is left" in api.refusal(**cornered)["message"]
    *events, error = api.answer(**cornered, stream=True)
    assert [event["choices"][0]["text"] for event in events] == ["x", "x"]
    assert error["error"]["code"] == 400


def test_unknown_models_paths_and_methods_get_errors_of_one_shape(api):
    assert api.refusal(status=404, model="other")["type"] == "NotFoundError"
    assert api.http.get("/v1/models/an/other").json()["error"]["code"] == 404
    assert api.http.post("/v1/embeddings").json()["error"]["code"] == 404
    assert api.http.get(COMPLETIONS).json()["error"]["code"] == 405
    assert api.http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"
    assert api.http.post("/tokenize", json={}).json()["error"]["param"] == "prompt"


def test_a_path_may_end_with_a_slash(api):
    assert api.post(f"{COMPLETIONS}/").json()["choices"] == api.answer()["choices"]
    assert api.http.get("/v1/models/").json() == api.http.get("/v1/models").json()
    assert api.http.get("/metrics/").is_success


def test_a_request_id_stays_text(api):
    response = api.post(request_id="a\r\nSet-Cookie: b=é")
    assert response.json()["id"] == "cmpl-a\r\nSet-Cookie: b=é"
    assert response.headers["x-request-id"] == "a%0D%0ASet-Cookie: b=%C3%A9"
    assert "set-cookie" not in response.headers
    assert api.post(CHAT, {"X-Request-Id": "wins"}, request_id="loses").json()["id"] == "chatcmpl-wins"
    api.refusal(headers={"X-Request-Id": "x" * 257})


def test_an_oversized_body_is_refused_before_it_is_sent(api):
    with socket.create_connection(("127.0.0.1", api.server.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.makefile("rb").readline().split()[1] == b"413"


def test_endless_headers_are_refused(api):
    with socket.create_connection(("127.0.0.1", api.server.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(limits.MAX_HEAD_BYTES + 1, b"a"))
        assert connection.makefile("rb").readline().split()[1] == b"400"


def test_a_client_may_leave_halfway_through_its_body(api):
    with socket.create_connection(("127.0.0.1", api.server.port)) as connection:
        body = json.dumps({"prompt": "a"}).encode()
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n" + body)
    assert api.choice()["finish_reason"]
