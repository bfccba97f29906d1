"""What the answers of both endpoints share: the envelope, usage, and the events of a stream."""

import asyncio
import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import Raw, Struct
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from oarlock.config.server import ServerConfig
from oarlock.server.admission.bodies import GenerationBody, StreamOptions
from oarlock.server.errors import ApiError
from oarlock.server.frontend import Model
from oarlock.server.http.shapes import Answer, PromptLogprobs, PromptTokensDetails, RankedLogprob, Usage
from oarlock.server.journal.job import Choice, Job, Piece, by_choice, ranked
from oarlock.server.pacing import paced

EVENTS_PER_WRITE = 64
_encode = msgspec.json.Encoder().encode


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, {"Retry-After": "1"} if error.status == 503 else None)


class Context(Struct, frozen=True):
    model: Model
    config: ServerConfig
    model_name: str
    request_id: str
    job: Job


class Reply(ABC):
    id_prefix: str
    whole_object: str
    event_object: str

    def __init__(self, context: Context, body: GenerationBody) -> None:
        """Keeps only settings from the body, whose other parts the journal does not count."""
        config = context.config
        self.returns_ids = body.return_token_ids
        self.num_prompt_top = body.prompt_logprobs
        self.job = context.job
        self.tokenizer = context.model.tokenizer
        self._journal = context.model.journal
        self._id = self.id_prefix + context.request_id
        self._name = context.model_name
        self._created = int(time.time())
        self._reports_cached = config.enable_prompt_tokens_details
        options = body.stream_options or StreamOptions()
        self._final_usage = config.enable_force_include_usage or options.include_usage
        self._running_usage = config.enable_force_include_usage or (
            options.include_usage and options.continuous_usage_stats
        )
        as_ids = body.return_tokens_as_token_ids
        as_ids = config.return_tokens_as_token_ids if as_ids is None else as_ids
        self.token_label = "token_id:{}".format if as_ids else self.tokenizer.token_text
        self._num_sent = [0] * len(self.job.choices)

    @abstractmethod
    async def whole_choice(self, choice: Choice, pieces: list[Piece]) -> object: ...

    @abstractmethod
    async def begin(self, choice: Choice) -> bytes:
        """The event, if any, that precedes the choice's first piece."""

    @abstractmethod
    def piece_choice(self, choice: Choice, piece: Piece) -> object | None: ...

    async def extras(self) -> dict[str, Any]:
        """Fields of a whole answer, beside its choices."""
        return {}

    async def respond(self) -> Response:
        if self.job.streams:
            return _EventStream(self)
        groups = by_choice(self.job, await self._journal.take(self.job))
        choices = [Raw(_encode(await self.whole_choice(*group))) async for group in paced(groups)]
        answer = Answer(
            self._id,
            self.whole_object,
            self._created,
            self._name,
            choices,
            self._usage(),
            **await self.extras(),
        )
        return json_response(answer)

    async def stream(self, send: Send) -> None:
        begun: set[int] = set()
        events: list[bytes] = []
        try:
            while pieces := await self._journal.take(self.job):
                for piece in pieces:
                    choice = self.job.choices[piece.index]
                    if piece.index not in begun:
                        begun.add(piece.index)
                        events.append(await self.begin(choice))
                    self._num_sent[piece.index] += piece.token is not None
                    if shape := self.piece_choice(choice, piece):
                        events.append(self.event(choice, shape))
                    if len(events) >= EVENTS_PER_WRITE:
                        await _write(send, events)
                        await asyncio.sleep(0)
                if self.job.num_open:
                    await _write(send, events)
            if self._final_usage:
                usage = Answer[None](
                    self._id, self.event_object, self._created, self._name, [], self._usage()
                )
                events.append(b"data: %b\n\n" % _encode(usage))
        except ApiError as error:
            events.append(b"data: %b\n\n" % _encode(error.body()))
        await send({"type": "http.response.body", "body": b"".join([*events, b"data: [DONE]\n\n"])})

    def event(self, choice: Choice, shape: object, **extras: Any) -> bytes:
        answer = Answer(self._id, self.event_object, self._created, self._name, [shape], **extras)
        if self._running_usage:
            prompt, sent = len(choice.prompt.tokens), self._num_sent[choice.index]
            answer.usage = Usage(prompt, sent, prompt + sent)
        return b"data: %b\n\n" % _encode(answer)

    async def prompt_logprobs(self, choice: Choice) -> PromptLogprobs | None:
        if (num_top := self.num_prompt_top) is None:
            return None
        scored = zip(choice.prompt.tokens[1:], choice.prompt_logprobs or [], strict=True)
        positions: PromptLogprobs = [None]
        async for token, logprobs in paced(scored):
            entries = ranked(token, logprobs, None if num_top == -1 else num_top)
            positions.append(
                {id: RankedLogprob(value, rank, self.tokenizer.token_text(id)) for id, value, rank in entries}
            )
        return positions

    def _usage(self) -> Usage:
        firsts = self.job.choices[:: self.job.order.n]
        prompt = sum(len(choice.prompt.tokens) for choice in firsts)
        generated = sum(len(choice.generated) for choice in self.job.choices)
        usage = Usage(prompt, generated, prompt + generated)
        if self._reports_cached:
            usage.prompt_tokens_details = PromptTokensDetails(sum(c.num_cached_tokens for c in firsts))
        return usage


async def _write(send: Send, events: list[bytes]) -> None:
    if events:
        await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
        events.clear()


class _EventStream(Response):
    """Starlette's own streaming response would add a task group and a generator to every request."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._reply.stream(send)
