"""Structured output, tools and reasoning through a real server. The model is random, so only a grammar makes
its replies valid."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import jsonschema
import openai
import pydantic
import pytest

HELLO = [{"role": "user", "content": "Good morning"}]
BELL = [{"type": "function", "function": {"name": "ring_bell"}}]
NO_THINKING = {"role": "assistant", "content": "<think></think>"}


class Boat(pydantic.BaseModel):
    seats: Literal[1, 2, 4, 8]
    coxed: bool


class Race(pydantic.BaseModel):
    boat: Boat
    river: Literal["Thames", "Charles"]


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client


def answering(**extra):
    """A request whose prompt has closed its reasoning, as Qwen3's does with thinking turned off."""
    extra |= {"continue_final_message": True, "add_generation_prompt": False}
    return {"model": "tiny", "messages": [*HELLO, NO_THINKING], "temperature": 0, "extra_body": extra}


def chat(client, max_tokens=40, **extra):
    return client.chat.completions.create(**answering(**extra), max_tokens=max_tokens).choices[0]


def test_the_sdk_parses_a_nested_model(client):
    reply = client.chat.completions.parse(**answering(), response_format=Race)
    assert isinstance(reply.choices[0].message.parsed, Race)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of the completions endpoint
def test_each_choice_of_each_prompt_follows_the_grammar_on_its_own(client):
    reply = client.completions.create(
        model="tiny", prompt=["A", "B"], n=3, seed=1, extra_body={"guided_regex": "(a[0-9]{3}|b[x-z]{5})"}
    )
    assert all(re.fullmatch("a[0-9]{3}|b[x-z]{5}", choice.text) for choice in reply.choices)
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    assert len({choice.text for choice in reply.choices}) > 2


def test_constrained_and_free_requests_share_steps_but_not_masks(client, server):
    schemas = [
        {"type": "boolean"},
        {"type": "integer", "minimum": 0, "maximum": 999},
        Boat.model_json_schema(),
    ]
    schemas[2]["additionalProperties"] = False
    requests = [{"guided_json": schema} for schema in schemas]
    requests += [{"guided_choice": ["oar", "sail"]}, {"response_format": {"type": "json_object"}}, {}]
    requests = [request | {"guided_decoding_backend": "lm-format-enforcer"} for request in requests]
    alone = [chat(client, **request).message.content for request in requests]
    epoch = server.status()["epoch"]
    with ThreadPoolExecutor(12) as threads:
        together = list(threads.map(lambda request: chat(client, **request).message.content, requests * 2))
    assert together == alone * 2
    for schema, text in zip(schemas, alone, strict=False):
        jsonschema.validate(json.loads(text), schema)
    assert alone[3] in ("oar", "sail") and alone[4].startswith("{")
    assert server.status()["epoch"] == epoch


def test_hard_schemas_are_answered_or_refused_beside_a_stream(client):
    expected = chat(client, ignore_eos=True).message.content
    with client.chat.completions.create(
        **answering(ignore_eos=True), max_tokens=40, stream=True
    ) as bystander:
        hard = chat(client, guided_json={"type": "string", "pattern": "^[xy]*x[xy]{26}$"})
        with pytest.raises(openai.BadRequestError, match="no text satisfies it"):
            chat(client, guided_json={"$ref": "#"})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in bystander) == expected
    assert re.fullmatch('"[xy]+"?', hard.message.content)


def test_a_required_call_is_made_and_its_result_can_be_sent_back(client):
    reply = chat(client, 100, tools=BELL, tool_choice="required", parallel_tool_calls=False)
    (call,) = reply.message.tool_calls
    assert (call.function.name, call.function.arguments, reply.finish_reason) == (
        "ring_bell",
        "{}",
        "tool_calls",
    )
    assert not reply.message.content
    for content in ({}, {"content": None}):
        turn = {"role": "assistant", "tool_calls": [call.model_dump()]} | content
        messages = [*HELLO, turn, {"role": "tool", "tool_call_id": call.id, "content": "Rung"}]
        answer = client.chat.completions.create(
            model="tiny", messages=messages, tools=BELL, max_tokens=1, extra_body={"return_token_ids": True}
        )
        prompt = client.post(
            "../detokenize", body={"tokens": answer.prompt_token_ids}, cast_to=httpx.Response
        )
        assert "Rung" in prompt.text and "None" not in prompt.text


@pytest.mark.parametrize(("tool_choice", "reason"), [("required", "tool_calls"), (BELL[0], "stop")])
def test_no_stop_cuts_a_forced_call(client, tool_choice, reason):
    brace = client.post("../tokenize", body={"prompt": "}"}, cast_to=httpx.Response).json()["tokens"]
    request = answering(stop=["\n", "bell"], stop_token_ids=brace, parallel_tool_calls=False)
    request |= {"tools": BELL, "tool_choice": tool_choice}
    (whole,) = client.chat.completions.create(**request).choices
    with client.chat.completions.stream(**request) as stream:
        (joined,) = stream.get_final_completion().choices
    for choice in (whole, joined):
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments, choice.finish_reason) == (
            "ring_bell",
            "{}",
            reason,
        )


def test_tool_choice_none_makes_no_call_and_an_unknown_function_is_refused(client):
    assert not chat(client, 4, tools=BELL, tool_choice="none").message.tool_calls
    with pytest.raises(openai.BadRequestError, match="not in `tools`"):
        chat(client, tools=BELL, tool_choice={"type": "function", "function": {"name": "sing"}})
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": None}])


def test_the_sdk_joins_a_streamed_call_to_the_unstreamed_one(client):
    request = answering() | {"tools": [openai.pydantic_function_tool(Race)]}
    request["tool_choice"] = {"type": "function", "function": {"name": "Race"}}
    (whole,) = client.chat.completions.parse(**request).choices[0].message.tool_calls
    with client.chat.completions.stream(**request) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (joined,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(whole.function.parsed_arguments, Race)
    assert joined.function.arguments == whole.function.arguments == "".join(p.arguments_delta for p in pieces)


def test_a_call_is_read_after_reasoning_though_its_markers_are_special_tokens(client, vision_checkpoint):
    vocabulary = json.loads((vision_checkpoint / "tokenizer.json").read_text())["model"]["vocab"]
    # The penalty lets each favoured token win once, in this order. The tag then writes the call's JSON.
    bias = {vocabulary["Z"]: 100, vocabulary["</think>"]: 80, vocabulary["<tool_call>"]: 60}
    call = {"begin": '<tool_call>{"name": "ring_bell", "arguments": ', "schema": {"const": {}}, "end": "}$"}
    request = answering(repetition_penalty=100) | {
        "messages": [*HELLO, {"role": "assistant", "content": "<think>"}],
        "response_format": {"type": "structural_tag", "structures": [call], "triggers": ["<tool_call>"]},
        "logit_bias": bias,
        "tools": BELL,
        "stop": "$",
    }
    (whole,) = client.chat.completions.create(**request).choices
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert (
        whole.message.reasoning == "".join(getattr(c.delta, "reasoning", None) or "" for c in chunks) == "Z"
    )
    assert whole.message.tool_calls[0].function.name == "ring_bell"
    assert whole.finish_reason == chunks[-1].finish_reason == "tool_calls"
    assert not whole.message.content and not any(chunk.delta.content for chunk in chunks)


def test_a_constrained_stream_goes_on_through_a_recovery(client, server):
    request = answering(guided_regex="([a-f]{3}-[0-9]{2};){25}") | {"max_tokens": 300}
    expected = client.chat.completions.create(**request).choices[0].message.content
    status, text = server.status(), ""
    for chunk in client.chat.completions.create(**request, stream=True):
        if (piece := chunk.choices[0].delta.content) and not text:
            os.kill(status["ranks"][0]["pid"], signal.SIGKILL)
        text += piece or ""
    server.wait_ready(after_epoch=status["epoch"])
    assert text == expected and re.fullmatch("([a-f]{3}-[0-9]{2};){25}", text)
