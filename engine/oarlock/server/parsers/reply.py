"""Decides how a chat reply is constrained, and splits it into reasoning, content and tool calls."""

from dataclasses import dataclass
from typing import Any

from msgspec import structs

from oarlock.server.errors import BadRequest
from oarlock.server.grammar.constraint import Constraint, to_json
from oarlock.server.grammar.translate import THINK_CLOSE, THINK_OPEN, ForcedCalls
from oarlock.server.parsers.calls import HERMES, LLAMA, MISTRAL, PLAIN, CallFormat, CallParser
from oarlock.server.parsers.reasoning import Reasoning, ReasoningParser, reasoning_after
from oarlock.server.parsers.text import Delta
from oarlock.server.parsers.tools import Function, Tool, ToolFields

__all__ = ["Delta", "ReplyFormat", "ReplyParser", "ReplyPlan"]

CALL_FORMATS = {"hermes": HERMES, "llama3_json": LLAMA, "mistral": MISTRAL}


class ReplyParser:
    """For one choice."""

    def __init__(
        self,
        reasoning: ReasoningParser | None,
        calls: CallParser | None,
        max_calls: int | None,
        is_named: bool,
    ) -> None:
        self._reasoning = reasoning
        self._calls = calls
        self._max_calls = max_calls
        self._is_named = is_named

    def feed(self, text: str, final: bool = False) -> Delta:
        thought = ""
        if self._reasoning:
            thought, text = self._reasoning.feed(text, final)
        delta = self._calls.feed(text, final) if self._calls else Delta(content=text)
        delta.reasoning = thought
        if self._max_calls:
            delta.tool_calls = [call for call in delta.tool_calls if call["index"] < self._max_calls]
        return delta

    def whole(self, text: str) -> Delta:
        delta = self.feed(text, final=True)
        for call in delta.tool_calls:
            del call["index"]
        return delta

    def finish_reason(self, reason: str) -> str:
        """As in OpenAI's API, a call that the request named just stops."""
        has_chosen = self._calls and self._calls.num_calls and not self._is_named
        return "tool_calls" if reason == "stop" and has_chosen else reason


@dataclass(frozen=True)
class ReplyPlan:
    """For one request."""

    constraint: Constraint | None
    reasoning: Reasoning | None = None
    call_format: CallFormat | None = None
    names: frozenset[str] = frozenset()
    max_calls: int | None = None
    is_named: bool = False

    @property
    def markers(self) -> frozenset[str]:
        """Texts that the parser must see even if they are special tokens."""
        of_calls = [self.call_format.marker, "</tool_call>", "[ARGS]"] if self.call_format else []
        return frozenset(of_calls + ([THINK_OPEN, THINK_CLOSE] if self.reasoning else []))

    def parser(self) -> ReplyParser:
        reasoning = ReasoningParser(self.reasoning) if self.reasoning else None
        calls = CallParser(self.call_format, self.names) if self.call_format else None
        return ReplyParser(reasoning, calls, self.max_calls, self.is_named)


class ReplyFormat:
    """For one model."""

    def __init__(
        self, tool_call_parser: str | None, reasoning_parser: str | None, chat_template: str | None
    ) -> None:
        self._call_format = (
            CALL_FORMATS[tool_call_parser] if tool_call_parser else _taught_by(chat_template or "")
        )
        self._reasons = reasoning_parser is not None

    def plan(self, fields: ToolFields, constraint: Constraint | None, prompt_tail: str) -> ReplyPlan:
        functions = {tool.function.name: tool.function for tool in fields.tools or []}
        choice = fields.tool_choice or "auto"
        is_named = isinstance(choice, Tool)
        max_calls = 1 if fields.parallel_tool_calls is False or is_named else None
        call_format = None
        if is_named or choice == "required":
            # A response format describes the final answer, which a turn that must call does not give.
            call_format = self._call_format or PLAIN
            constraint = _force(_chosen(functions, choice), call_format, max_calls)
        elif choice == "auto" and functions and (constraint is None or constraint.kind == "structural_tag"):
            if self._call_format is None:
                raise BadRequest(
                    "This model's tool call format is not known, so `tool_choice` cannot be auto. Use "
                    "required or name a function, or start the server with --tool-call-parser.",
                    "tool_choice",
                )
            call_format = self._call_format
        reasoning = reasoning_after(prompt_tail) if self._reasons else None
        if constraint:
            constraint = structs.replace(constraint, reasoning=reasoning)
        return ReplyPlan(constraint, reasoning, call_format, frozenset(functions), max_calls, is_named)


def _taught_by(template: str) -> CallFormat | None:
    if HERMES.marker in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    if MISTRAL.marker in template:
        return MISTRAL
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return LLAMA
    return None


def _chosen(functions: dict[str, Function], choice: Tool | str) -> list[Function]:
    if not functions:
        raise BadRequest("`tool_choice` needs `tools`.", "tool_choice")
    if isinstance(choice, str):
        return list(functions.values())
    if choice.function.name not in functions:
        raise BadRequest(
            f"`tool_choice` names {choice.function.name!r}, which is not in `tools`.", "tool_choice"
        )
    return [functions[choice.function.name]]


def _force(functions: list[Function], form: CallFormat, max_calls: int | None) -> Constraint:
    calls = ForcedCalls(
        schemas={function.name: _arguments_schema(function) for function in functions},
        arguments_key=form.arguments_key,
        start=form.start,
        separator=None if max_calls == 1 else form.separator,
        end=form.end,
    )
    return Constraint("tools", to_json(calls, "tools"), "tools")


def _arguments_schema(function: Function) -> dict[str, Any]:
    """A function takes no argument that it does not list, unless its schema says otherwise."""
    schema = function.parameters or {}
    listed, required = schema.get("properties") or {}, schema.get("required") or []
    lists_all = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    if isinstance(listed, dict) and isinstance(required, list):  # or else llguidance names the fault
        lists_all &= all(isinstance(name, str) and name in listed for name in required)
    is_closed = lists_all and ("properties" in schema or not schema)
    return {"type": "object", "additionalProperties": not is_closed} | schema
