import json
import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.server.errors import BadRequest
from oarlock.server.parsers.reply import ReplyFormat
from oarlock.server.parsers.tools import ToolFields, template_tool_calls

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "ring")]


def plan(form=None, reasoning=None, prompt="", template="", **fields):
    fields = msgspec.convert(({"tools": TOOLS} if form else {}) | fields, ToolFields)
    return ReplyFormat(form, reasoning, template).plan(fields, None, prompt)


def whole(plan, text):
    delta = plan.parser().whole(text)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in delta.tool_calls]
    return delta.reasoning, delta.content, calls


def streamed(plan, chunks):
    """Joined as an OpenAI client joins them."""
    parser = plan.parser()
    deltas = [parser.feed(chunk) for chunk in chunks] + [parser.feed("", final=True)]
    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls):
        if call["index"] == len(calls):
            assert call["id"] and call["type"] == "function"
            calls.append((call["function"]["name"], call["function"]["arguments"]))
        else:
            assert call.keys() == {"index", "function"} and "name" not in call["function"]
            name, arguments = calls[call["index"]]
            calls[call["index"]] = (name, arguments + call["function"]["arguments"])
    return "".join(d.reasoning for d in deltas), "".join(d.content for d in deltas), calls


ADD, RING = ("add", '{"a": [1, {"b": "}"}]}'), ("ring", "{}")
ADD_CALL, RING_CALL = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in (ADD, RING))
REPLIES = [
    ("hermes", f"<tool_call>\n{ADD_CALL}\n</tool_call>", "", [ADD]),
    (
        "hermes",
        f"On it.\n\n<tool_call>{ADD_CALL}</tool_call>\n<tool_call>{RING_CALL}\n",
        "On it.",
        [ADD, RING],
    ),
    ("hermes", f"<tool_call>{RING_CALL}</tool_call>\nDone.", "\nDone.", [RING]),
    ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>', "", [("add", '{"a": 1}')]),
    ("hermes", '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}', "", [("add", '{"a": 1}')]),
    ("hermes", '<tool_call>{"name": "ring"}</tool_call>', "", [RING]),
    ("hermes", '<tool_call>{"name": "add", "arguments": {"a": "cut', "", [("add", '{"a": "cut')]),
    ("llama3_json", ADD_CALL.replace("arguments", "parameters"), "", [ADD]),
    ("llama3_json", f'<|python_tag|>{{"type": "function", {ADD_CALL[1:]}; {RING_CALL}', "", [ADD, RING]),
    ("mistral", f"[TOOL_CALLS] [{ADD_CALL}, {RING_CALL}]", "", [ADD, RING]),
    ("mistral", f"Sure[TOOL_CALLS]add[ARGS]{ADD[1]}[TOOL_CALLS]ring{{}}", "Sure", [ADD, RING]),
]
NOT_CALLS = [
    ("hermes", " a < b, <tool is no tag \n"),
    ("hermes", "Write <tool_call> and then JSON."),
    ("hermes", '<tool_call>{"name": 3}</tool_call>'),
    ("hermes", '<tool_call>{"name": "ad'),
    ("hermes", ADD_CALL),
    ("llama3_json", '{"name": "Ada", "parameters": {}}'),
    ("llama3_json", '[{"city": "Oslo"}]'),
    ("llama3_json", f"For example {ADD_CALL}"),
    ("mistral", "[TOOL] [TOOL_CALLS] none today"),
]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"), REPLIES + [(f, t, t, []) for f, t in NOT_CALLS]
)
def test_a_reply_is_split_into_content_and_calls(form, text, content, calls):
    assert whole(plan(form), text) == streamed(plan(form), text) == ("", content, calls)


PIECES = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<think>",
    "</think>",
    "[ARGS]",
    "add",
]
PIECES += [ADD_CALL, '{"name": "add", "arguments": ', '"name"', '"arguments"', *'{}[]<",:;\\ \nx🦉']


@given(
    st.sampled_from(["hermes", "llama3_json", "mistral"]),
    st.sampled_from(["", "<think>\n", "</think>"]),
    st.lists(st.sampled_from(PIECES), max_size=20).map("".join),
    st.integers(1, 9),
)
def test_a_stream_joins_to_the_whole_reply(form, prompt, text, size):
    reply = plan(form, "qwen3", prompt)
    assert streamed(reply, [text[i : i + size] for i in range(0, len(text), size)]) == whole(reply, text)


@given(st.dictionaries(st.text(), st.recursive(st.text() | st.sampled_from(PIECES), st.lists, max_leaves=4)))
def test_any_arguments_come_through_unchanged(arguments):
    text = json.dumps(arguments, ensure_ascii=False)
    reply = f'<tool_call>\n{{"name": "add", "arguments": {text}}}\n</tool_call>'
    assert streamed(plan("hermes"), reply) == ("", "", [("add", text)])


def test_content_and_arguments_are_sent_as_they_come():
    parser = plan("hermes").parser()
    assert parser.feed("Let me <tool").content == "Let me"
    assert (
        parser.feed('_call>{"name": "add", "arguments": {"a').tool_calls[0]["function"]["arguments"] == '{"a'
    )
    assert (parser.finish_reason("stop"), parser.finish_reason("length")) == ("tool_calls", "length")


def test_an_answer_in_json_streams_though_a_call_would_start_the_same():
    assert plan("llama3_json").parser().feed('{"city": "Os').content == '{"city": "Os'


def test_mistral_ids_are_what_its_template_accepts():
    (call,) = plan("mistral").parser().whole(f"[TOOL_CALLS] [{ADD_CALL}]").tool_calls
    assert re.fullmatch("[A-Za-z0-9]{9}", call["id"])


def test_only_the_first_call_is_given_without_parallel_calls():
    assert whole(plan("llama3_json", parallel_tool_calls=False), f"{ADD_CALL}; {RING_CALL}")[2] == [ADD]


def test_tool_choice_none_reads_no_calls():
    assert whole(plan("llama3_json", tool_choice="none"), ADD_CALL) == ("", ADD_CALL, [])


@pytest.mark.parametrize(
    ("prompt", "text", "thought", "content"),
    [
        ("assistant\n", "<think>\nHm.\n</think>\n\nYes", "\nHm.\n", "Yes"),
        ("assistant\n", " No <think> here", "", " No <think> here"),
        ("assistant\n", "<thin", "", "<thin"),
        ("<think>\n", "Hm.</think>Yes</think>", "Hm.", "Yes</think>"),
        ("<think>\n", "Cut short </thi", "Cut short </thi", ""),
        ("<think>\n\n</think>\n\n", "<think>Yes", "", "<think>Yes"),
    ],
)
def test_reasoning_is_split_from_where_the_prompt_left_off(prompt, text, thought, content):
    reply = plan(reasoning="qwen3", prompt=prompt)
    assert whole(reply, text) == streamed(reply, text) == (thought, content, [])


def test_a_call_inside_a_thought_is_not_made():
    thought = f"<tool_call>{ADD_CALL}</tool_call>"
    text = f"{thought}</think>\n<tool_call>{RING_CALL}"
    assert whole(plan("hermes", "deepseek_r1", "<think>"), text) == (thought, "", [RING])


def test_the_format_is_recognised_from_the_chat_template():
    reply = plan(template="Put each call in <tool_call></tool_call> tags.", tools=TOOLS)
    assert whole(reply, f"<tool_call>{ADD_CALL}")[2] == [ADD]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "needs `tools`"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "sing"}}}, "'sing', which is not in"),
        ({"tools": TOOLS}, "--tool-call-parser"),
    ],
)
def test_a_tool_choice_that_cannot_be_honoured_is_refused(fields, cause):
    with pytest.raises(BadRequest, match=cause):
        plan(**fields)


def test_past_arguments_reach_the_template_decoded():
    calls = [{"id": None, "function": {"name": "add", "arguments": text}} for text in ('{"a": 1}', "", None)]
    assert [call["function"]["arguments"] for call in template_tool_calls(calls, "messages")] == [
        {"a": 1},
        {},
        {},
    ]
    with pytest.raises(BadRequest, match="not JSON"):
        template_tool_calls([{"function": {"name": "add", "arguments": "{"}}], "messages")
