"""The tools of a chat request, and the calls in its history."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from oarlock.server.errors import BadRequest

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class Function(Struct, kw_only=True, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class ToolFields(Struct, kw_only=True):
    tools: Annotated[list[Tool], Meta(min_length=1, max_length=1024)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    function: PastFunction
    id: str | None = None


def template_tools(fields: ToolFields) -> list[dict[str, Any]] | None:
    if not fields.tools:
        return None
    return [msgspec.to_builtins(tool) for tool in fields.tools]


def template_tool_calls(raw_calls: object, param: str) -> list[dict[str, Any]]:
    """Templates write the arguments as JSON themselves, so they are given decoded."""
    try:
        calls = msgspec.convert(raw_calls, list[PastCall])
    except msgspec.ValidationError as error:
        raise BadRequest(f"`tool_calls` is malformed: {error}", param) from None
    return [
        {"id": call.id or "", "type": "function", "function": _decoded(call.function, param)}
        for call in calls
    ]


def _decoded(function: PastFunction, param: str) -> dict[str, Any]:
    arguments = function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (ValueError, RecursionError) as error:
            raise BadRequest(
                f"The `arguments` of a call in `tool_calls` are not JSON: {error}", param
            ) from None
    return {"name": function.name, "arguments": arguments}
