"""What admission makes of a request. It holds no resource, and nothing in it needs checking again."""

from msgspec import Struct

from oarlock.messages.requests import Request, Span
from oarlock.server.grammar.constraint import Constraint
from oarlock.server.text.stream import TextOptions


class Prompt(Struct, frozen=True):
    tokens: list[int]
    text: str | None = None  # None unless the tokens are exactly this text's
    spans: list[Span] = []


class Order(Struct, frozen=True, kw_only=True):
    prompts: list[Prompt]
    requests: list[Request]  # n for each prompt, in the order of the answer's choices
    text_options: TextOptions
    constraint: Constraint | None
    named_stop_ids: frozenset[int]  # those that `stop_reason` reports, unlike the model's end tokens
    echo_bytes: int = 0  # of the request's own text, which the answer repeats in each choice

    @property
    def n(self) -> int:
        return len(self.requests) // len(self.prompts)
