"""Renders chat templates in Jinja's sandbox, in the dialect of transformers."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from oarlock.server.errors import BadRequest

_END_OF_OPEN_MESSAGE = "\ue000open\ue000"


class Conversation(msgspec.Struct, frozen=True):
    template: str
    messages: list[dict[str, Any]]
    variables: dict[str, Any]
    continue_final_message: bool


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML and sorts keys


@lru_cache(maxsize=4)
def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def render(conversation: Conversation) -> str:
    messages = conversation.messages
    if conversation.continue_final_message:
        messages = [*messages[:-1], _leave_open(messages[-1])]
    try:
        text = compile_template(conversation.template).render(conversation.variables | {"messages": messages})
    except Exception as error:  # a template can raise anything on messages that it does not expect
        raise BadRequest(f"The chat template refused these messages: {error!s:.500}", "messages") from None
    if not conversation.continue_final_message:
        return text
    start, mark, rest = text.rpartition(_END_OF_OPEN_MESSAGE)
    if not mark:
        raise BadRequest("The chat template drops the message to continue.", "continue_final_message")
    return start if rest.startswith(" ") else start.rstrip()  # as the template trims messages, or not


def _leave_open(message: dict[str, Any]) -> dict[str, Any]:
    mark = _END_OF_OPEN_MESSAGE + " "
    content = message["content"]
    content = content + mark if isinstance(content, str) else [*content, {"type": "text", "text": mark}]
    return message | {"content": content}
