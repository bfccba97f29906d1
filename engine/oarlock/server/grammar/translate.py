"""From a constraint to llguidance's own form: a list of grammars, of which the first starts."""

import json
import re
from typing import Any

import msgspec
from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from msgspec import Struct

from oarlock.server.grammar.constraint import Constraint
from oarlock.server.grammar.schemas import respell

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
# Left free, whitespace lets a weak model spend all its tokens on blank lines.
FIXED_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
TEXT = "TEXT: /(?s:.*)/"

Part = dict[str, Any]


class ForcedCalls(Struct):
    """The source of a `tools` constraint: `start`, calls with `separator` between them, then `end`."""

    schemas: dict[str, dict[str, Any]]  # of the arguments, by function
    arguments_key: str
    start: str
    separator: str | None  # None: exactly one call
    end: str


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
            return [
                _json_part(
                    json.loads(constraint.source), constraint.whitespace_pattern, constraint.closes_objects
                )
            ]
        case "tools":
            return _forced_calls(msgspec.json.decode(constraint.source, type=ForcedCalls), tokenizer)
        case "structural_tag":
            return _tagged_text(
                msgspec.json.decode(constraint.source, type=StructuralTag),
                constraint.closes_objects,
                tokenizer,
            )
        case "choice":
            choices = json.loads(constraint.source)
            return [{"lark_grammar": "start: " + " | ".join(_quote(choice) for choice in choices)}]
        case "regex":  # \d and \w are ASCII, as in a JSON schema
            return [{"lark_grammar": f"start: /{regex_to_lark(constraint.source, 'dw')}/"}]
        case "grammar":
            source = constraint.source
            return [{"lark_grammar": gbnf_to_lark(source) if GBNF_RULE.search(source) else source}]


def _json_part(schema: object, whitespace_pattern: str | None = None, closes_objects: bool = False) -> Part:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    options = {"whitespace_pattern": whitespace_pattern} if whitespace_pattern else FIXED_WHITESPACE
    return {"json_schema": respell({"x-guidance": options} | schema, closes_objects)}


def _forced_calls(calls: ForcedCalls, tokenizer: LLTokenizer) -> list[Part]:
    # Each schema is a grammar of its own, so that its `$ref`s keep their root.
    parts, alternatives = [], []
    for index, (name, schema) in enumerate(calls.schemas.items()):
        parts.append({"name": f"arguments_{index}"} | _json_part(schema))
        head = f'{{"name": {_quote(name)}, "{calls.arguments_key}": '
        alternatives.append(f'{_quote(head)} @arguments_{index} "}}"')
    more = "" if calls.separator is None else f"({_literal(calls.separator, tokenizer)} call)*"
    start = f"start: {_literal(calls.start, tokenizer)} call {more} {_literal(calls.end, tokenizer)}"
    lark = f"{start}\ncall: {' | '.join(alternatives)}"
    return [{"lark_grammar": lark}, *parts]


def _tagged_text(tag: StructuralTag, closes_objects: bool, tokenizer: LLTokenizer) -> list[Part]:
    """Free text, in which a trigger must go on to one of the structures that begin with it."""
    parts, rules = [], []
    for index, structure in enumerate(tag.structures):
        trigger = next((text for text in tag.triggers if text and structure.begin.startswith(text)), None)
        if trigger is None:
            raise ValueError(f"no trigger starts {structure.begin!r}")
        parts.append({"name": f"body_{index}"} | _json_part(structure.schema, None, closes_objects))
        rules.append(_text_until(f"lead_{index}", trigger, tokenizer))
        rest = _literal(structure.begin.removeprefix(trigger), tokenizer)
        rules.append(f"tag_{index}: lead_{index} {rest} @body_{index} {_literal(structure.end, tokenizer)}")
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
    return f"{rule}{'[lazy]' if literal == _quote(marker) else ''}: TEXT {literal}"


def _literal(text: str, tokenizer: LLTokenizer) -> str:
    """A special token never matches as text, so any in `text` is named by its id."""
    pieces = []
    for token in tokenizer.tokenize_str(text, parse_special=True):
        if tokenizer.is_special_token(token) and (name := tokenizer.decode_str([token])) in text:
            before, text = text.split(name, 1)
            pieces += [_quote(before), f"<[{token}]>"]
    return " ".join(piece for piece in [*pieces, _quote(text)] if piece != '""')


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes no bare DEL
