"""A function call as bytes. Values travel as msgpack and are typed again by the function's annotations."""

import functools
import importlib
import struct
from collections.abc import Callable
from typing import Any, get_type_hints

from msgspec import Raw, Struct, msgpack

LENGTH = struct.Struct("<Q")  # precedes each call and reply
# To the fork server: FORK with a socket attached, or the pid to kill. From it: a pid killed to make room.
ORDER = struct.Struct("<q")
FORK = 0


class Call(Struct, array_like=True):
    module: str
    name: str
    arguments: list[Raw]
    deadline_s: float = 0.0


class Launch(Struct):
    """What a fork server reads from its standard input."""

    setup: Call
    memory_bytes: int
    total_memory_bytes: int


class Refusal(Struct, array_like=True):
    message: str
    param: str | None


class Reply(Struct, array_like=True):
    result: Raw = Raw(msgpack.encode(None))
    refusal: Refusal | None = None
    fault: str | None = None  # an exception that the function was not written to raise


def pack_call(function: Callable[..., object], arguments: tuple[object, ...], deadline_s: float = 0) -> Call:
    packed = [Raw(msgpack.encode(argument)) for argument in arguments]
    return Call(function.__module__, function.__qualname__, packed, deadline_s)


def perform(call: Call) -> object:
    function = _find(call.module, call.name)
    parameters, _ = decoders(function)
    return function(*(decoder.decode(raw) for decoder, raw in zip(parameters, call.arguments, strict=False)))


@functools.cache
def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


@functools.cache
def decoders(function: Callable[..., object]) -> tuple[list[msgpack.Decoder[Any]], Callable[[Raw], Any]]:
    """For the function's parameters, and for its result."""
    hints = get_type_hints(function)
    result = hints.pop("return")
    return [msgpack.Decoder(hint) for hint in hints.values()], lambda raw: msgpack.decode(raw, type=result)
