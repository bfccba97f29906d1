import asyncio
import contextlib
import json
import os
import random
import re
import signal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import msgspec
import pydantic
import pytest
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from oarlock.server.errors import ApiError, BadRequest
from oarlock.server.grammar import masks, matcher
from oarlock.server.grammar.constraint import Constraint, ConstraintFields, read_constraint
from oarlock.server.grammar.masks import Grammars
from oarlock.server.grammar.translate import translate
from oarlock.server.parsers.reply import ReplyFormat
from oarlock.server.parsers.tools import ToolFields

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"]
END = 256
POINT = {
    "$defs": {"Digit": {"type": "integer", "minimum": 0, "maximum": 9}},
    "type": "object",
    "properties": {"x": {"$ref": "#/$defs/Digit"}, "tag": {"enum": ["é", 'a"b']}},
    "required": ["x", "tag"],
}
TOOLS = [{"function": {"name": "plot", "parameters": POINT}}, {"function": {"name": "ring"}}]


class Model:
    """Writes under a grammar, a byte at a time."""

    def __init__(self, run, folder, markers):
        self.run = run
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<|end|>", *markers])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        self.grammars = Grammars(str(folder / "tokenizer.json"), 320, [END])

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    async def allowed(self, grammar, generated, request_id=0):
        answer = asyncio.get_running_loop().create_future()
        grammar.follow(request_id, generated, answer.set_result, answer.set_exception)
        mask = await answer
        assert (mask.request_id, mask.num_generated) == (request_id, len(generated))
        bits = int.from_bytes(mask.bits_at(len(generated)), "little")
        return [token for token in range(bits.bit_length()) if bits >> token & 1]

    def under(self, constraint, action):
        async def scenario():
            grammar = await self.grammars.compile(constraint)
            try:
                return await action(grammar)
            finally:
                grammar.close()

        return self.run(scenario())

    def samples(self, constraint, count=6):
        async def sample(grammar, seed):
            chance, tokens = random.Random(seed), []
            while (token := chance.choice(await self.allowed(grammar, tokens, seed))) != END:
                tokens.append(token)
            return self.tokenizer.decode(tokens, skip_special_tokens=False)

        return self.under(
            constraint, lambda grammar: asyncio.gather(*(sample(grammar, n) for n in range(count)))
        )

    def accepts(self, constraint, text):
        async def walk(grammar):
            tokens = [*self.encode(text), END]
            for index, token in enumerate(tokens):
                if token not in await self.allowed(grammar, tokens[:index]):
                    return False
            return True

        return self.under(constraint, walk)


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    model = Model(run, tmp_path_factory.mktemp("markers"), MARKERS)
    yield model
    model.grammars.close()


@pytest.fixture(scope="module", params=["markers are special tokens", "markers are text"])
def any_model(request, model, run, tmp_path_factory):
    if request.param == "markers are special tokens":
        yield model
    else:
        model = Model(run, tmp_path_factory.mktemp("text"), [])
        yield model
        model.grammars.close()


def constraint(**fields):
    return read_constraint(msgspec.convert(fields, ConstraintFields))


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"properties": {"a": {}}, "required": ["a", "b"]}, '{"a": 1, "b": 2}'),
        ({"properties": {}, "anyOf": [{"properties": {"a": {}}, "required": ["a"]}]}, '{"a": 1}'),
        ({"properties": None, "required": None}, "{}"),
    ],
)
def test_a_call_is_forced_whatever_way_its_arguments_are_listed(model, parameters, arguments):
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    fields = msgspec.convert({"tools": tools, "tool_choice": "required"}, ToolFields)
    forced = ReplyFormat(None, None, None).plan(fields, None, "").constraint
    assert model.accepts(forced, f'{{"name": "f", "arguments": {arguments}}}')


@pytest.mark.parametrize("closed", [False, True])
def test_objects_can_be_closed_to_keys_that_they_do_not_list(model, closed):
    schema = {"properties": {"in": {"properties": {}}, "any": {"type": "object"}}}
    asked = constraint(structured_outputs={"json": schema, "disable_additional_properties": closed})
    assert model.accepts(asked, '{"in": {}, "any": {"x": 1}}')
    assert model.accepts(asked, '{"x": 1}') == model.accepts(asked, '{"in": {"x": 1}}') == (not closed)


@pytest.mark.parametrize(
    "fields",
    [
        lambda schema: {"guided_json": schema, "guided_decoding_backend": "lm-format-enforcer"},
        lambda schema: {"guided_json": json.dumps(schema)},
        lambda schema: {"guided_json": schema, "response_format": {"type": "json_object"}},
        lambda schema: {"response_format": {"type": "json_object", "schema": schema}},
        lambda schema: {"structured_outputs": {"json": schema, "disable_additional_properties": None}},
        lambda schema: {"structured_outputs": {"json": schema}, "guided_json": schema},
        lambda schema: {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ],
)
def test_every_spelling_of_a_schema_is_obeyed(model, fields):
    schema = POINT | {"additionalProperties": False}
    texts = model.samples(constraint(**fields(schema)))
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    assert len(set(texts)) > 1


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{3}/[a-c]"}, "[0-9]{3}/[a-c]"),
        ({"guided_choice": ["🦉", 'a"\\|', "a\nb", ""]}, r'🦉|a"\\\||a\nb|'),
        ({"structured_outputs": {"choice": ["yes", "yes sir"]}}, "yes( sir)?"),
        ({"guided_regex": "<think>[ab]</think>!"}, "<think>[ab]</think>!"),
        ({"guided_choice": ["\x00\x7f"]}, "\x00\x7f"),
        ({"guided_choice": ["say <|end|>"]}, r"say <\|end\|>"),
        ({"guided_grammar": 'root ::= "(" [ab] ")"'}, r"\([ab]\)"),
        ({"structured_outputs": {"grammar": 'start: "n=" N\nN: /[12]/'}}, "n=[12]"),
        ({"guided_grammar": '\n  ?start: N "::=" N\n  N: /[12]/'}, "[12]::=[12]"),
        ({"guided_json": {"type": "string", "pattern": "^[xy]{0,3}x[xy]{26}$"}}, '"[xy]*x[xy]{26}"'),
    ],
)
def test_regexes_choices_and_grammars_are_obeyed(model, fields, pattern):
    for text in model.samples(constraint(**fields)):
        assert re.fullmatch(pattern, text)


class Oar(pydantic.BaseModel):
    kind: Literal["oar"] = "oar"


class Sail(pydantic.BaseModel):
    kind: Literal["sail"] = "sail"


TAGGED_UNION = Annotated[Oar | Sail, pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("schema", "fits", "breaks"),
    [
        (pydantic.TypeAdapter(TAGGED_UNION).json_schema(), {"kind": "sail"}, {}),
        (pydantic.TypeAdapter(list[Path]).json_schema(), ["/a"], [1]),
        ({"type": "string", "format": "date"}, "2024-02-29", "today"),
        ({"properties": {"format": {"const": {"format": "a"}}}}, {"format": {"format": "a"}}, {"format": {}}),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(10**17), 2**63),
        ({"type": "number", "minimum": -1.79e308, "maximum": 1.79e308}, 1.5, "1"),
        (
            {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
            {"a": None},
            {"a": 1},
        ),
        ({"anyOf": [{"not": {}}, {"type": "array", "uniqueItems": False}]}, [1, 1], 1),
    ],
)
def test_schemas_are_taken_as_generators_write_them(model, schema, fits, breaks):
    assert model.accepts(constraint(guided_json=schema), json.dumps(fits))
    assert not model.accepts(constraint(guided_json=schema), json.dumps(breaks))


def test_json_whitespace_is_fixed_unless_a_pattern_is_given(model):
    fixed = constraint(response_format={"type": "json_object"})
    assert model.accepts(fixed, '{"a": [1, 2]}')
    assert not model.accepts(fixed, '{\n"a": 1}')
    assert not model.accepts(fixed, "[1]")
    free = constraint(structured_outputs={"json_object": True, "whitespace_pattern": r"[ \n]+"})
    assert model.accepts(free, '{\n  "a":1}')


@pytest.mark.parametrize("look_ahead_s", [0, 600])
def test_looking_ahead_through_forced_tokens_changes_no_mask(monkeypatch, look_ahead_s):
    monkeypatch.setattr(matcher, "LOOK_AHEAD_S", look_ahead_s)
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer = LLTokenizer(Path(path).read_text("utf-8"), eos_token=2)
    schema = POINT | {"properties": POINT["properties"] | {"the river's length in km": {"type": "integer"}}}
    constraint = Constraint("json", json.dumps(schema | {"required": [*schema["properties"]]}), "x")
    follower = matcher.Follower(tokenizer, tokenizer.vocab_size)
    follower.start(constraint)
    plain = LLMatcher(tokenizer, translate(constraint, tokenizer))
    chance, generated, num_calls = random.Random(0), [], 1
    mask = follower.advance(matcher.Advance(0, 0, []))
    while generated[-1:] != [2] and len(generated) < 40:
        if not mask.covers(len(generated)):
            mask, num_calls = (
                follower.advance(matcher.Advance(0, len(generated) - 1, generated[-1:])),
                num_calls + 1,
            )
        replayed = follower.advance(matcher.Advance(1, 0, generated))
        bits = int.from_bytes(plain.compute_bitmask(), "little")
        assert {int.from_bytes(m.bits_at(len(generated)), "little") for m in (mask, replayed)} == {bits}
        generated.append(chance.choice([t for t, bit in enumerate(f"{bits:b}"[::-1]) if bit == "1"]))
        plain.consume_token(generated[-1])
    assert (num_calls < len(generated)) == bool(look_ahead_s)


def test_a_structural_tag_constrains_only_what_follows_a_trigger(any_model):
    structures = [
        {"begin": "<f=add>", "schema": {"type": "integer"}, "end": "</f>"},
        {"begin": "<tool_call>\n", "schema": {"type": "boolean"}, "end": "\n</tool_call>"},
    ]
    form = {"type": "structural_tag", "structures": structures, "triggers": ["<f=", "<tool_call>"]}
    tagged = constraint(response_format=form)
    assert any_model.accepts(tagged, "Free <f=add>3</f> text <tool_call>\ntrue\n</tool_call>")
    assert not any_model.accepts(tagged, "Free <f=add>x</f>")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": {"$ref": "#"}}, "no text satisfies it"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"$ref": "other.json"}}, "other.json"),
        ({"guided_json": "{"}, "Expecting property name"),
        ({"guided_json": "[" * 100_000}, "recursion"),
        ({"guided_json": False}, "must be an object"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_grammar": "root ::= missing"}, "missing"),
        ({"guided_grammar": '{"grammars": 3}'}, "guided_grammar"),
        ({"guided_choice": []}, "must not be empty"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "Only one constraint"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "Only one constraint"),
        ({"structured_outputs": {}}, "needs one of"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structures"),
        ({"response_format": {"type": "json_schema"}}, "needs `json_schema`"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_with_its_cause(model, fields, cause):
    with pytest.raises(BadRequest, match=cause):
        model.samples(constraint(**fields))


def test_a_long_list_of_choices_compiles(model):
    choices = constraint(guided_choice=[f"product {n * 7919}" for n in range(10_000)])
    assert model.accepts(choices, "product 7919")


@pytest.mark.parametrize("form", ["hermes", "llama3_json", "mistral", None])
@pytest.mark.parametrize("choice", ["required", {"function": {"name": "plot"}}])
def test_whatever_a_model_samples_a_forced_call_parses_and_fits(any_model, form, choice):
    fields = msgspec.convert({"tools": TOOLS, "tool_choice": choice}, ToolFields)
    plan = ReplyFormat(form, None, "").plan(fields, None, "")
    replies = [plan.parser().whole(text) for text in any_model.samples(plan.constraint)]
    assert all(reply.tool_calls and not reply.content for reply in replies)
    calls = [call["function"] for reply in replies for call in reply.tool_calls]
    assert {call["name"] for call in calls} == ({"plot", "ring"} if choice == "required" else {"plot"})
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), POINT if call["name"] == "plot" else {"const": {}})


@pytest.mark.parametrize(
    ("prompt", "text", "is_accepted"),
    [
        ("<think>\n", "Hm, 7?\n</think>\n\n42", True),
        ("<think>\n", "Hm</think>no", False),
        ("<think>\n", "42", False),
        ("assistant\n", "<think>Hm</think>42", True),
        ("assistant\n", "42", True),
        ("assistant\n", "Hm", False),
        ("</think>\n\n", "<think>Hm</think>42", False),
    ],
)
def test_a_constraint_starts_after_the_reasoning(any_model, prompt, text, is_accepted):
    plan = ReplyFormat(None, "qwen3", "").plan(ToolFields(), constraint(guided_regex="[0-9]+"), prompt)
    assert any_model.accepts(plan.constraint, text) == is_accepted


def test_a_mask_can_be_asked_for_again_or_far_into_a_reply(model):
    async def replay(grammar):
        return [await model.allowed(grammar, model.encode("abc"), request_id) for request_id in (1, 1, 2)]

    assert model.under(constraint(guided_regex="abcd"), replay) == [model.encode("d")] * 3


def test_a_killed_helper_is_replaced_once_and_the_reply_goes_on(model):
    async def scenario(grammar):
        await model.allowed(grammar, model.encode("a"))
        os.kill(grammar._helper.pid, signal.SIGKILL)
        assert await model.allowed(grammar, model.encode("ab")) == model.encode("c")
        os.kill(grammar._helper.pid, signal.SIGKILL)
        with pytest.raises(ApiError, match="too costly"):
            await model.allowed(grammar, model.encode("abc"))

    model.under(constraint(guided_regex="abcd"), scenario)


def test_a_mask_that_is_late_holds_up_no_other_request(model):
    async def scenario(slow):
        os.kill(slow._helper.pid, signal.SIGSTOP)
        late = asyncio.create_task(model.allowed(slow, []))
        other = await model.grammars.compile(constraint(guided_regex="xy"))
        assert await model.allowed(other, model.encode("x")) == model.encode("y")
        other.close()
        assert not late.done()
        os.kill(slow._helper.pid, signal.SIGCONT)
        assert await late == model.encode("a")

    model.under(constraint(guided_regex="ab"), scenario)


def test_a_grammar_that_takes_too_long_to_compile_is_refused(model, monkeypatch):
    monkeypatch.setattr(masks, "COMPILE_DEADLINE_S", 0.05)
    rules = "\n".join(f'r{n} ::= "a" r{n + 1}' for n in range(100_000))
    with pytest.raises(BadRequest, match="`guided_grammar` is too costly"):
        model.samples(constraint(guided_grammar=f"root ::= r0\n{rules}"))


def test_closing_at_any_moment_gives_the_helper_to_the_next_request(run, tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "MAX_OPEN_GRAMMARS", 1)
    model, letters = Model(run, tmp_path, []), constraint(guided_regex="ab")

    async def scenario():
        for turns in range(6):
            grammar = await model.grammars.compile(letters)
            waiting = asyncio.create_task(model.grammars.compile(constraint(guided_regex="(")))
            grammar.follow(0, [], lambda mask: None, pytest.fail)
            for _ in range(turns):
                await asyncio.sleep(0)
            assert not waiting.done()
            grammar.close()
            grammar.close()
            with pytest.raises(BadRequest, match="unclosed group"):
                await waiting

    with contextlib.closing(model.grammars):
        run(scenario())
        assert model.accepts(letters, "ab")
