"""Reads tool calls from text as it arrives. The result does not depend on where the text is cut."""

import re
import secrets
import string
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import msgspec

from oarlock.server.parsers.text import Delta

CALL_KEYS = ("name", "arguments", "parameters", "type", "id")
FUNCTION_NAME = re.compile(r"[\w.:/-]")
PLAIN_CONTENT = re.compile(r"[^<\[]*[^<\[\s]")
PLAIN_JSON = re.compile(r'[^"\\{}\[\]]+')


@dataclass(frozen=True)
class CallFormat:
    """How a family of models writes calls: JSON objects with a name and arguments, between these texts."""

    marker: str  # announces calls
    start: str
    separator: str
    end: str
    arguments_key: str = "arguments"
    may_omit_marker: bool = False  # at the start of the reply
    id_prefix: str = "call_"
    id_length: int = 24


HERMES = CallFormat("<tool_call>", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA = CallFormat("<|python_tag|>", "", "; ", "", arguments_key="parameters", may_omit_marker=True)
# Mistral's templates refuse a history whose ids are not nine letters or digits.
MISTRAL = CallFormat("[TOOL_CALLS]", "[TOOL_CALLS] [", ", ", "]", id_prefix="", id_length=9)
PLAIN = CallFormat("<tool_call>", "", "\n", "", may_omit_marker=True)  # forced on a model that has none

Reading = Generator[None, None, Any]  # yields when it needs more text


class _NotACall(Exception):
    pass


class CallParser:
    """A recursive-descent parser that pauses when it runs out of text.

    Text that may be a call is held until a function's name and the start of its arguments have been
    read. If it turns out otherwise, it becomes content, so nothing that the model wrote is lost.
    """

    def __init__(self, form: CallFormat, names: frozenset[str]) -> None:
        self.num_calls = 0
        self._form = form
        self._names = names
        self._text = ""
        self._taken = 0  # what lies before this has been given out or dropped
        self._at = 0
        self._final = False
        self._delta = Delta()
        self._reading = self._reply()

    def feed(self, text: str, final: bool) -> Delta:
        self._text, self._at, self._taken = self._text[self._taken :] + text, self._at - self._taken, 0
        self._final = final
        self._delta = Delta()
        next(self._reading, None)
        return self._delta

    def _reply(self) -> Reading:
        may_be_call = self._form.may_omit_marker
        while True:
            yield from self._skip(string.whitespace)  # held, and dropped if it only leads up to a call
            if (yield from self._accept(self._form.marker)) or may_be_call:
                may_be_call = False
                try:
                    yield from self._calls()
                except _NotACall:
                    if self._text[self._taken : self._at].strip():
                        self._delta.content += self._take()
            elif (yield from self._peek()):
                self._at += 1
                self._pass_over(PLAIN_CONTENT)
                self._delta.content += self._take()
            else:
                self._delta.content += "" if self.num_calls else self._take()
                return

    def _calls(self) -> Reading:
        """One call, or a list of them, with the punctuation that any of the formats puts around them."""
        yield from self._skip(string.whitespace + "[")
        yield from self._call()
        while True:
            yield from self._skip(string.whitespace + ",;]")
            yield from self._accept("</tool_call>")
            self._take()
            if (yield from self._peek()) != "{":
                return
            yield from self._call()

    def _call(self) -> Reading:
        if (yield from self._peek()) != "{":
            yield from self._bare_call()
            return
        self._at += 1
        name, arguments, announced = None, None, False
        while (yield from self._next_member()):
            key = yield from self._string()
            yield from self._skip(string.whitespace + ":")
            if key == "name" and name is None:
                name = yield from self._string()
                if name not in self._names and self._form.may_omit_marker:
                    raise _NotACall  # an answer in JSON
            elif key not in CALL_KEYS and self._form.may_omit_marker and not announced:
                raise _NotACall  # an answer in JSON, which should stream
            elif key not in ("arguments", "parameters") or announced:
                yield from self._value()
            elif name is not None and (yield from self._peek()) == "{":
                announced = True
                self._announce(name)
                yield from self._value(streamed=True)
            elif (yield from self._peek()) == '"':
                arguments = yield from self._string()
            else:
                arguments = yield from self._value()
        if not announced:
            if name is None or not (yield from self._accept("}")):
                raise _NotACall
            self._announce(name)
            self._add_arguments("{}" if arguments in (None, "null") else arguments)
        else:
            yield from self._accept("}")
        self._take()

    def _bare_call(self) -> Reading:
        """`name[ARGS]{...}`, as Mistral's later models write it."""
        name = ""
        while self._form is MISTRAL and FUNCTION_NAME.match(char := (yield from self._peek())):
            name += char
            self._at += 1
        if name:
            yield from self._accept("[ARGS]")
        if not name or (yield from self._peek()) != "{":
            raise _NotACall
        self._announce(name)
        yield from self._value(streamed=True)

    def _next_member(self) -> Reading:
        yield from self._skip(string.whitespace + ",")
        return (yield from self._peek()) == '"'

    def _string(self) -> Reading:
        if (yield from self._peek()) != '"':
            raise _NotACall
        try:
            return msgspec.json.decode((yield from self._value()), type=str)
        except ValueError:
            raise _NotACall from None

    def _value(self, streamed: bool = False) -> Reading:
        """The text of one JSON value. Only its extent is checked."""
        start, depth, in_string, escaped = self._at - self._taken, 0, False, False
        while (char := (yield from self._peek())) and (depth or in_string or char not in ",]}"):
            self._at += 1
            if in_string:
                in_string, escaped = escaped or char != '"', not escaped and char == "\\"
            else:
                in_string = char == '"'
                depth += (char in "{[") - (char in "}]")
            if (depth or in_string) and not escaped:
                self._pass_over(PLAIN_JSON)
            has_ended = not depth and not in_string and char in '"}]'
            if streamed and (has_ended or self._at == len(self._text)):  # each addition copies them
                self._add_arguments(self._take())
            if has_ended:
                break
        return self._text[self._taken + start : self._at]

    def _announce(self, name: str) -> None:
        self._take()
        form = self._form
        letters = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(form.id_length))
        call = {"index": self.num_calls, "id": form.id_prefix + letters, "type": "function"}
        self._delta.tool_calls.append(call | {"function": {"name": name, "arguments": ""}})
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._delta.tool_calls:
            self._delta.tool_calls.append({"index": self.num_calls - 1, "function": {"arguments": ""}})
        self._delta.tool_calls[-1]["function"]["arguments"] += text

    def _peek(self, ahead: int = 0) -> Reading:
        """A character, or "" at the end of the reply."""
        while self._at + ahead >= len(self._text) and not self._final:
            yield
        return self._text[self._at + ahead : self._at + ahead + 1]

    def _accept(self, expected: str) -> Reading:
        for ahead, char in enumerate(expected):
            if (yield from self._peek(ahead)) != char:
                return False
        self._at += len(expected)
        return True

    def _skip(self, chars: str) -> Reading:
        while (char := (yield from self._peek())) and char in chars:
            self._at += 1

    def _take(self) -> str:
        start, self._taken = self._taken, self._at
        return self._text[start : self._at]

    def _pass_over(self, plain: re.Pattern[str]) -> None:
        """Only for speed: characters that would change nothing if they were read one by one."""
        if run := plain.match(self._text, self._at):
            self._at = run.end()
