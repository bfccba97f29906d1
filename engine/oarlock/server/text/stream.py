"""Turns tokens into text as they come. Streamed and unstreamed answers are both made of its pieces."""

import codecs
from bisect import bisect_left

from msgspec import Struct

from oarlock.server.text.tokenizer import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextOptions(Struct, frozen=True, kw_only=True):
    stop: list[str] = []  # sorted
    include_stop: bool = False
    skipped_ids: frozenset[int] = frozenset()


class TextStream:
    """Holds back the first bytes of a character, and text that may be the start of a stop string."""

    __slots__ = ("_decoder", "_held", "_options", "_tokenizer", "matched_stop")

    def __init__(self, tokenizer: Tokenizer, options: TextOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._decoder = Utf8Decoder(errors="replace")
        self._held = ""
        self.matched_stop: str | None = None

    def push(self, token: int | None, final: bool, may_stop: bool) -> str:
        """Returns the text that is now certain. Once `matched_stop` is set, the text is complete."""
        data = b""
        if token is not None and token not in self._options.skipped_ids:
            data = self._tokenizer.token_bytes(token)
        text = self._decoder.decode(data, final)
        if not self._options.stop:
            return text
        text = self._held + text
        if may_stop and (cut := self._find_stop(text)) is not None:
            return text[:cut]
        certain = len(text) if final else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _find_stop(self, text: str) -> int | None:
        """Of the stop strings that end in the new text, the first to end wins, and then the longest."""
        matches = [
            (start + len(stop), start, stop)
            for stop in self._options.stop
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if not matches:
            return None
        end, start, self.matched_stop = min(matches)
        return end if self._options.include_stop else start

    def _start_of_possible_stop(self, text: str) -> int:
        stops = self._options.stop
        for start in range(len(text)):
            tail = text[start:]
            place = bisect_left(stops, tail)
            if place < len(stops) and stops[place].startswith(tail):
                return start
        return len(text)
