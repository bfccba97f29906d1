"""What the parsers share."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


def split_at_marker(text: str, marker: str, final: bool) -> tuple[str, bool, str]:
    """The text before the marker, whether it was found, and the text after it.

    If it was not, the last is the end of the text that may yet become the marker.
    """
    before, found, after = text.partition(marker)
    if found or final:
        return before, bool(found), after
    start = next(
        i for i in range(max(0, len(text) - len(marker)), len(text) + 1) if marker.startswith(text[i:])
    )
    return text[:start], False, text[start:]
