"""From bytes, or from a Python caller's values, to a typed body."""

import codecs
import re
from array import array
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from oarlock.server import limits
from oarlock.server.admission.bodies import NOT_IMPLEMENTED
from oarlock.server.errors import BadRequest

Body = TypeVar("Body")

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},0123456789'))
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def decode_fields(data: bytes | bytearray) -> dict[str, Any]:
    data = data.removeprefix(codecs.BOM_UTF8)
    check_structure(data)
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.ValidationError as error:
        raise BadRequest(f"The body must be a JSON object, with finite numbers: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        near = data[max(0, int(place[1]) - 30) : int(place[1]) + 10] if place else data[-30:]
        raise BadRequest(f"The body is not JSON: {error}, near `{near.decode(errors='replace')}`.") from None


def read_body(fields: dict[str, Any], body_type: type[Body]) -> Body:
    """A null means the default. Numbers and booleans may come as strings, as vLLM allows."""
    for name in NOT_IMPLEMENTED:
        value = fields.get(name)
        if value or type(value) is int:
            raise BadRequest(f"`{name}` is not implemented.", name)
    known: tuple[str, ...] = body_type.__struct_fields__  # type: ignore[attr-defined]
    given = {name: value for name in known if (value := fields.get(name)) is not None}
    try:
        return msgspec.convert(given, body_type, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        param = re.search(r"`\$\.(\w+)[^`]*`$", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise BadRequest(f"{error!s:.500}.".replace("`$.", "`"), param[1] if param else None) from None


def check_structure(data: bytes | bytearray) -> None:
    """Bounds what parsing would build, and so every later walk over it, in a few passes at C's speed."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    marks = marks.translate(_DIGITS_TO_ZERO, _ALL_BUT_STRUCTURE)
    check_count(marks.count(b'"'), limits.MAX_JSON_QUOTES, "quotation marks")
    outside_strings = b"".join(bytes(marks).split(b'"')[::2])
    check_count(outside_strings.count(b","), limits.MAX_JSON_VALUES, "values")
    if b"0" * (limits.MAX_JSON_DIGITS + 1) in outside_strings:  # an integer costs the square of its length
        raise BadRequest(f"The body has a number of more than {limits.MAX_JSON_DIGITS} digits.")
    depth_changes = outside_strings.translate(_DEPTH_CHANGES, b",0")
    check_count(len(depth_changes) // 2, limits.MAX_JSON_CONTAINERS, "arrays and objects")
    depth = max(accumulate(array("b", depth_changes)), default=0)
    check_count(depth, limits.MAX_JSON_DEPTH, "levels of nesting")


def check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise BadRequest(f"The body has {count} {things}, and the limit is {limit}.")
