"""Splits `<think>` text from the answer, as Qwen3 and DeepSeek-R1 write them."""

from typing import Literal

from oarlock.server.grammar.translate import THINK_CLOSE, THINK_OPEN
from oarlock.server.parsers.text import split_at_marker

Reasoning = Literal["open", "possible"]


def reasoning_after(prompt: str) -> Reasoning | None:
    """Templates open the thought themselves, close it to turn reasoning off, or leave it to the model."""
    prompt = prompt.rstrip()
    if prompt.endswith(THINK_CLOSE):
        return None
    return "open" if prompt.endswith(THINK_OPEN) else "possible"


class ReasoningParser:
    def __init__(self, reasoning: Reasoning) -> None:
        self._is_open = reasoning == "open"
        self._state: Literal["start", "thought", "gap", "answer"] = "start"
        self._held = ""

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """The new reasoning, and the new answer."""
        text, self._held, thought = self._held + text, "", ""
        if self._state == "start":
            head = text.lstrip()
            if head.startswith(THINK_OPEN):
                text, self._state = head.removeprefix(THINK_OPEN), "thought"
            elif THINK_OPEN.startswith(head) and not final:
                self._held = text
            else:
                self._state = "thought" if self._is_open else "answer"
        if self._state == "thought":
            thought, closed, text = split_at_marker(text, THINK_CLOSE, final)
            if closed:
                self._state = "gap"
            else:
                self._held = text
        if self._state == "gap" and (text := text.lstrip("\n")):
            self._state = "answer"
        return thought, text if self._state == "answer" else ""
