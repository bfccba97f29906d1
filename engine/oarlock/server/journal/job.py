"""A request's state in the journal."""

import asyncio
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from oarlock.messages.requests import Logprobs, Output, Request
from oarlock.server.admission.order import Order, Prompt
from oarlock.server.errors import ApiError
from oarlock.server.grammar.masks import Grammar
from oarlock.server.text.stream import TextStream
from oarlock.server.text.tokenizer import Tokenizer

# Python's sizes, rounded up.
CHOICE_BYTES = 2048
NUMBER_BYTES = 40
PIECE_BYTES = 160


class Piece(Struct, gc=False):
    """What one step added to a choice."""

    index: int
    text: str
    token: int | None
    logprobs: Logprobs | None
    finish_reason: str | None


class Choice:
    def __init__(self, job: "Job", index: int, request: Request, prompt: Prompt, text: TextStream) -> None:
        self.job = job
        self.index = index
        self.request = request
        self.prompt = prompt
        self.generated: list[int] = []
        self.prompt_logprobs: list[Logprobs] | None = None
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.num_cached_tokens = 0
        self.started_at = self.first_token_at = self.last_token_at = 0.0
        self._text = text

    def advance(self, output: Output) -> Piece:
        token = shown = output.token
        finish: str | None = output.finish
        if token is not None:
            self.generated.append(token)
        if self.prompt_logprobs is None:
            self.prompt_logprobs = output.prompt_logprobs
        if finish == "stop":
            order = self.job.order
            self.stop_reason = token if token in order.named_stop_ids else None
            shown = token if order.text_options.include_stop else None
        may_stop = len(self.generated) > self.request.sampling.min_tokens
        text = self._text.push(shown, finish is not None, may_stop)
        if self._text.matched_stop is not None:
            finish, self.stop_reason = "stop", self._text.matched_stop
        self.finish_reason = finish
        return Piece(self.index, text, token, output.logprobs, finish)

    def resumed(self, alone: bool) -> Request:
        """The request that makes new ranks go on from here."""
        sampling = self.request.sampling
        if self.generated:
            sampling = replace(sampling, prompt_logprobs=None)
        return replace(self.request, sampling=sampling, generated=self.generated, alone=alone)


class Job:
    """All the choices of one request. They fail together, and one reader takes their pieces."""

    def __init__(self, order: Order, tokenizer: Tokenizer, arrived_at: float, streams: bool) -> None:
        self.order = order
        self.arrived_at = arrived_at
        self.streams = streams
        self.grammar: Grammar | None = None
        self.num_started = 0  # choices
        self.num_taken = 0  # pieces, at the last `take`
        self.choices = [
            Choice(self, i, request, order.prompts[i // order.n], TextStream(tokenizer, order.text_options))
            for i, request in enumerate(order.requests)
        ]
        self.num_open = len(self.choices)
        self.num_bytes = 0  # what the journal has counted for it
        logprobs = order.requests[0].sampling.logprobs
        self.piece_bytes = PIECE_BYTES + _logprobs_bytes(logprobs)
        self._pieces: list[Piece] = []
        self._error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def add(self, piece: Piece) -> None:
        self._pieces.append(piece)
        if piece.finish_reason:
            self.num_open -= 1
        if self.streams or not self.num_open:
            self._wake()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._wake()

    def discard_pieces(self) -> None:
        self._pieces = []

    async def take(self) -> list[Piece]:
        """A stream's next pieces, or else all of them at the end. After the last comes an empty list."""
        while self.num_open and not (self.streams and self._pieces) and not self._error:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error and not (self.streams and self._pieces):
            raise self._error
        pieces, self._pieces = self._pieces, []
        self.num_taken = len(pieces)
        return pieces

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def order_bytes(order: Order) -> int:
    """Each choice counts in full, because rank 0 keeps a copy of each."""
    sampling = order.requests[0].sampling
    num_settings = 3 * len(sampling.logit_bias) + len(sampling.allowed_token_ids or ())
    num_settings += len(sampling.stop_token_ids) + sum(map(len, sampling.bad_words))
    token_bytes = NUMBER_BYTES + _logprobs_bytes(sampling.prompt_logprobs)
    texts = [*order.text_options.stop, order.constraint.source if order.constraint else ""]
    text_bytes = order.echo_bytes + sum(map(len, texts))
    return text_bytes + sum(
        len(prompt.text or "")
        + order.n * (CHOICE_BYTES + num_settings * NUMBER_BYTES + len(prompt.tokens) * token_bytes)
        + order.n * sum(len(span.data) for span in prompt.spans)
        for prompt in order.prompts
    )


def _logprobs_bytes(num_top: int | None) -> int:
    return 0 if num_top is None else 256 + 2 * NUMBER_BYTES * num_top


def by_choice(job: Job, pieces: list[Piece]) -> list[tuple[Choice, list[Piece]]]:
    groups: list[tuple[Choice, list[Piece]]] = [(choice, []) for choice in job.choices]
    for piece in pieces:
        groups[piece.index][1].append(piece)
    return groups


def ranked(token: int, logprobs: Logprobs, num_top: int | None = None) -> Iterator[tuple[int, float, int]]:
    """The likeliest tokens and then the chosen one, each once, with logprob and rank."""
    top_ids = logprobs.top_ids[:num_top]
    for rank, (id, logprob) in enumerate(zip(top_ids, logprobs.top_logprobs, strict=False), 1):
        yield id, logprob, rank
    if token not in top_ids:
        yield token, logprobs.logprob, logprobs.rank
