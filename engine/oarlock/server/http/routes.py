"""The endpoints."""

import time
from importlib.metadata import version
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from oarlock.server import metrics
from oarlock.server.admission.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    ModelBody,
    TokenizeBody,
)
from oarlock.server.admission.decoding import decode_fields, read_body
from oarlock.server.admission.order import Order
from oarlock.server.admission.prompts import check_token_ids
from oarlock.server.errors import BadRequest, NotFound, Unavailable
from oarlock.server.frontend import Frontend, Model
from oarlock.server.http import shapes
from oarlock.server.http.chat import ChatReply
from oarlock.server.http.completions import CompletionReply
from oarlock.server.http.gate import Exchange
from oarlock.server.http.reply import Context, Reply, json_response
from oarlock.server.parsers.tools import ToolFields

COMPLETION_MAX_TOKENS = 16
VERSION = version("oarlock")


class Routes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._started = int(time.time())

    async def completions(self, request: Request) -> Response:
        """Continues each prompt."""
        return await (await self._admit_completion(request.scope["exchange"])).respond()

    async def chat(self, request: Request) -> Response:
        """Answers a conversation."""
        return await (await self._admit_chat(request.scope["exchange"])).respond()

    async def tokenize(self, request: Request) -> Response:
        """The tokens of a text or a conversation, which may be longer than the context."""
        model, fields = self._read(request.scope["exchange"])
        body, admission = read_body(fields, TokenizeBody), model.admission
        if (body.prompt is None) == (body.messages is None):
            raise BadRequest("Give either `prompt` or `messages`.", "prompt")
        if body.prompt is None:
            tokens = await admission.chat_tokens(read_body(fields, ChatBody), read_body(fields, ToolFields))
        else:
            add_special_tokens = body.add_special_tokens is not False
            [tokens] = await admission.text.encode([body.prompt], add_special_tokens, "prompt")
        names = await admission.text.names(tokens, "return_token_strs") if body.return_token_strs else None
        return _held(request, shapes.Tokenized(len(tokens), admission.capacity.max_model_len, tokens, names))

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""
        model, fields = self._read(request.scope["exchange"])
        tokens = read_body(fields, DetokenizeBody).tokens
        check_token_ids(tokens, model.admission.capacity.vocab_size, "tokens")
        return _held(request, shapes.Detokenized(await model.admission.text.decode(tokens, "tokens")))

    async def models(self) -> Response:
        """The names of the served model."""
        return json_response(shapes.ModelList([self._card(name) for name in self._frontend.names]))

    async def model(self, name: str) -> Response:
        """One of the names of the served model."""
        if f"{name}/" in self._frontend.names:  # a folder's, whose slash the gate has taken off
            name += "/"
        self._check_name(name)
        return json_response(self._card(name))

    async def health(self) -> Response:
        """200 while the group can generate and is not draining, else 503."""
        model, phase = self._frontend.model, self._frontend.state.phase
        if model and model.journal.can_generate and phase != "Draining":
            return Response()
        raise Unavailable(f"The group is in phase {phase}.")

    async def metrics(self) -> Response:
        """Prometheus metrics."""
        model = self._model()
        model.journal.update_gauges()
        return Response(model.metrics.text(), media_type=metrics.CONTENT_TYPE)

    async def version(self) -> Response:
        """oarlock's version."""
        return json_response(shapes.Version(VERSION))

    # Admission has functions of its own, so that the parsed body is freed before the answer is awaited.

    async def _admit_completion(self, exchange: Exchange) -> Reply:
        model, fields = self._read(exchange)
        body = read_body(fields, CompletionBody)
        order = await model.admission.completion(body, COMPLETION_MAX_TOKENS)
        return CompletionReply(await self._start(exchange, model, body, order), body)

    async def _admit_chat(self, exchange: Exchange) -> Reply:
        model, fields = self._read(exchange)
        body, admission = read_body(fields, ChatBody), model.admission
        order, plan = await admission.chat(body, read_body(fields, ToolFields), admission.defaults.max_tokens)
        return ChatReply(await self._start(exchange, model, body, order), body, plan)

    async def _start(self, exchange: Exchange, model: Model, body: GenerationBody, order: Order) -> Context:
        exchange.request_id = exchange.headers_id or body.request_id or exchange.request_id
        job = await exchange.cleanup.enter_async_context(model.run(order, exchange.arrived_at, body.stream))
        exchange.drop_body()  # the journal now counts what stays of it
        return Context(model, self._frontend.config, self._frontend.names[0], exchange.request_id, job)

    def _read(self, exchange: Exchange) -> tuple[Model, dict[str, Any]]:
        fields = decode_fields(exchange.body)
        if name := read_body(fields, ModelBody).model:
            self._check_name(name)
        return self._model(), fields

    def _model(self) -> Model:
        if not self._frontend.model:
            raise Unavailable("The model is still loading.")
        return self._frontend.model

    def _check_name(self, name: str) -> None:
        if name not in self._frontend.names:
            served = ", ".join(self._frontend.names)
            raise NotFound(f"The model `{name:.200}` does not exist. This server has {served}.", "model")

    def _card(self, name: str) -> shapes.ModelCard:
        limit = self._model().admission.capacity.max_model_len
        root = self._frontend.engine.model
        return shapes.ModelCard(id=name, created=self._started, root=root, max_model_len=limit)


def _held(request: Request, answer: object) -> Response:
    """An answer may be many times its request, and its client may be slow to read it."""
    response = json_response(answer)
    request.scope["exchange"].hold(len(response.body))
    return response
