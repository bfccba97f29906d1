"""From a constraint to llguidance's own form: a list of grammars, of which the first starts."""

import json
from typing import Any

import msgspec
from llguidance import LLTokenizer, grammar_from
from msgspec import Struct

from oarlock.server.grammar.constraint import Constraint

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
# Left free, whitespace lets a weak model spend all its tokens on blank lines.
FIXED_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

TEXT = "TEXT: /(?s:.*)/"

Part = dict[str, Any]


class ForcedCalls(Struct):
    """The source of a `tools` constraint: `start`, calls with `separator` between them, then `end`.

    Each of the three is a list of texts, so that a marker can be matched as the special token it may be.
    """

    schemas: dict[str, dict[str, Any]]  # of the arguments, by function
    arguments_key: str
    start: list[str]
    separator: list[str] | None  # None: exactly one call
    end: list[str]


class Structure(Struct):
    begin: str
    schema: dict[str, Any]
    end: str


class StructuralTag(Struct):
    structures: list[Structure]
    triggers: list[str]


def translate(constraint: Constraint, tokenizer: LLTokenizer) -> str:
    """Raises ValueError for a source that is malformed."""
    parts = _parts(constraint, tokenizer)
    if constraint.reasoning:
        parts[0]["name"] = "answer"
        parts.insert(0, {"lark_grammar": _reasoning_first(constraint.reasoning == "open", tokenizer)})
    return json.dumps({"grammars": parts})


def _parts(constraint: Constraint, tokenizer: LLTokenizer) -> list[Part]:
    match constraint.kind:
        case "json":
            return [_json_part(json.loads(constraint.source), constraint.whitespace_pattern)]
        case "tools":
            return _forced_calls(msgspec.json.decode(constraint.source, type=ForcedCalls), tokenizer)
        case "structural_tag":
            return _tagged_text(msgspec.json.decode(constraint.source, type=StructuralTag), tokenizer)
        case "choice":
            choices = json.loads(constraint.source)
            return [{"lark_grammar": "start: " + " | ".join(_quote(choice) for choice in choices)}]
        case "regex" | "grammar":
            return _split(grammar_from(constraint.kind, constraint.source))


def _split(grammar: str) -> list[Part]:
    return (
        json.loads(grammar)["grammars"] if grammar.lstrip().startswith("{") else [{"lark_grammar": grammar}]
    )


def _json_part(schema: object, whitespace_pattern: str | None = None) -> Part:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    options = {"whitespace_pattern": whitespace_pattern} if whitespace_pattern else FIXED_WHITESPACE
    return {"json_schema": {"x-guidance": options} | schema}


def _forced_calls(calls: ForcedCalls, tokenizer: LLTokenizer) -> list[Part]:
    def sequence(texts: list[str]) -> str:
        return " ".join(_literal(text, tokenizer) for text in texts)

    # Each schema is a grammar of its own, so that its `$ref`s keep their root.
    parts, alternatives = [], []
    for index, (name, schema) in enumerate(calls.schemas.items()):
        parts.append({"name": f"arguments_{index}"} | _json_part(schema))
        head = f'{{"name": {_quote(name)}, "{calls.arguments_key}": '
        alternatives.append(f'{_quote(head)} @arguments_{index} "}}"')
    more = "" if calls.separator is None else f"({sequence(calls.separator)} call)*"
    lark = (
        f"start: {sequence(calls.start)} call {more} {sequence(calls.end)}\ncall: {' | '.join(alternatives)}"
    )
    return [{"lark_grammar": lark}, *parts]


def _tagged_text(tag: StructuralTag, tokenizer: LLTokenizer) -> list[Part]:
    """Free text, in which a trigger must go on to one of the structures that begin with it."""
    parts, rules = [], []
    for index, structure in enumerate(tag.structures):
        trigger = next((text for text in tag.triggers if text and structure.begin.startswith(text)), None)
        if trigger is None:
            raise ValueError(f"no trigger starts {structure.begin!r}")
        parts.append({"name": f"body_{index}"} | _json_part(structure.schema))
        rules.append(_text_until(f"lead_{index}", trigger, tokenizer))
        rest, end = _quote(structure.begin.removeprefix(trigger)), _literal(structure.end, tokenizer)
        rules.append(f"tag_{index}: lead_{index} {rest} @body_{index} {end}")
    if not parts:
        raise ValueError("`structures` is empty")
    tags = " | ".join(f"tag_{index}" for index in range(len(parts)))
    return [{"lark_grammar": "\n".join([f"start: ({tags})* TEXT", *rules, TEXT])}, *parts]


def _reasoning_first(is_open: bool, tokenizer: LLTokenizer) -> str:
    opening = "" if is_open else _literal(THINK_OPEN, tokenizer)
    start = f"start: ({opening} thought /\\n{{0,2}}/){'' if is_open else '?'} @answer"
    return "\n".join([start, _text_until("thought", THINK_CLOSE, tokenizer), TEXT])


def _text_until(rule: str, marker: str, tokenizer: LLTokenizer) -> str:
    literal = _literal(marker, tokenizer)
    return f"{rule}{'' if literal.startswith('<') else '[lazy]'}: TEXT {literal}"


def _literal(text: str, tokenizer: LLTokenizer) -> str:
    """A special token never matches as text, so it is named by its id."""
    ids = tokenizer.tokenize_str(text, parse_special=True)
    if ids and tokenizer.is_special_token(ids[-1]) and tokenizer.decode_bytes(ids[-1:]) == text.encode():
        return f"<[{ids[-1]}]>"
    return _quote(text)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
