"""Flags derived from the fields of the settings structs, with vLLM's spellings."""

import argparse
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn

import msgspec
from msgspec import Struct, inspect

from oarlock.config.errors import StartError
from oarlock.config.vllm import IGNORED_OPTIONS, IGNORED_SWITCHES, LIMITED_OPTIONS, REFUSED

_SHORT = {"tensor_parallel_size": ["-tp"], "nnodes": ["-n"], "node_rank": ["-r"]}
_VLLM_SHORT = {
    "--data-parallel-size": ["-dp"],
    "--pipeline-parallel-size": ["-pp"],
    "--quantization": ["-q"],
    "--compilation-config": ["-cc"],
    "--optimization-level": ["-O"],
}
_SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "max_model_len": {"-1": None, "auto": None},
    "device": {"gpu": "cuda"},
}
_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message[0].upper()}{message[1:].rstrip('.')}.")


class Setting(NamedTuple):
    name: str
    annotation: Any
    kind: inspect.Type  # without its description, and without None
    description: str
    default: Any

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


def settings_of(struct: type[Struct]) -> Iterator[Setting]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    for field, described in zip(msgspec.structs.fields(struct), info.fields, strict=True):
        assert isinstance(described.type, inspect.Metadata), f"{field.name} needs a description"
        kind = described.type.type
        if isinstance(kind, inspect.UnionType):
            [kind] = [option for option in kind.types if not isinstance(option, inspect.NoneType)]
        description = (described.type.extra_json_schema or {})["description"]
        yield Setting(field.name, field.type, kind, description, field.default)


def add_flags(parser: Parser, title: str, struct: type[Struct]) -> None:
    group = parser.add_argument_group(title)
    for setting in settings_of(struct):
        kind, default = setting.kind, setting.default
        text = setting.description
        if default not in (None, "", msgspec.NODEFAULT):
            text += f" Default: {('on' if default else 'off') if isinstance(default, bool) else default}."
        options: dict[str, Any] = {"metavar": _placeholder(kind)}
        if isinstance(kind, inspect.BoolType):
            options = {"action": argparse.BooleanOptionalAction}
        elif isinstance(kind, inspect.ListType):
            options |= {"nargs": "+", "action": "extend"}
        names = [setting.flag, *_SHORT.get(setting.name, [])]
        group.add_argument(*names, help=text.replace("%", "%%"), **options)


def add_vllm_flags(parser: Parser) -> None:
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS}
    for flag in IGNORED_SWITCHES:
        parser.add_argument(flag, dest=flag, action=argparse.BooleanOptionalAction, **hidden)
    for flag in (*IGNORED_OPTIONS, *LIMITED_OPTIONS):
        parser.add_argument(flag, *_VLLM_SHORT.get(flag, []), dest=flag, **hidden)
    for flag in REFUSED:
        parser.add_argument(flag, dest=flag, nargs="*", **hidden)
    parser.add_argument("--no-enable-lora", dest="--enable-lora", action="store_false", **hidden)


def read_values(struct: type[Struct], given: dict[str, Any]) -> dict[str, Any]:
    """The struct's fields among the parsed flags, each converted and checked."""
    values = {}
    for setting in settings_of(struct):
        if setting.name in given:
            try:
                values[setting.name] = msgspec.convert(
                    _parse(setting, given[setting.name]), setting.annotation
                )
                msgspec.json.encode(values[setting.name])  # bytes that are no UTF-8 reach no child
            except ValueError:
                # A list may be of keys.
                shown = "" if isinstance(setting.kind, inspect.ListType) else f", not {given[setting.name]!r}"
                raise StartError(f"{setting.flag} takes {_allowed(setting.kind)}{shown}.") from None
    return values


def _parse(setting: Setting, text: Any) -> Any:
    kind = setting.kind
    if isinstance(kind, inspect.ListType):
        return msgspec.json.decode(text[0]) if len(text) == 1 and text[0].startswith("[") else text
    text = _SYNONYMS.get(setting.name, {}).get(text, text)
    if text is None or isinstance(kind, inspect.BoolType | inspect.StrType):
        return text
    if isinstance(kind, inspect.DictType):
        return msgspec.json.decode(text)
    if isinstance(kind, inspect.FloatType):
        return float(text)
    if isinstance(kind, inspect.LiteralType):
        return {str(value).lower(): value for value in kind.values}.get(text.lower(), text)
    if scaled := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text):
        return int(Decimal(scaled[1]) * _SCALES[scaled[2]])
    return int(text)


def _placeholder(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.LiteralType):
        return "{" + ",".join(map(str, kind.values)) + "}"
    return {inspect.IntType: "N", inspect.FloatType: "X", inspect.DictType: "JSON"}.get(type(kind), "TEXT")


def _allowed(kind: inspect.Type) -> str:
    match kind:
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, kind.values))
        case inspect.IntType() | inspect.FloatType():
            bounds = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
            limits = " and ".join(f"{word} {bound}" for word, bound in bounds.items() if bound is not None)
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            return f"{noun} that is {limits}" if limits else noun
        case inspect.DictType():
            return "a JSON object" + (
                " of whole numbers" if isinstance(kind.value_type, inspect.IntType) else ""
            )
        case inspect.ListType():
            return "words that are not empty, or a JSON list of them"
    return "text that is not empty"
