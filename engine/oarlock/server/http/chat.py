"""The answer of /v1/chat/completions."""

from typing import Any

from msgspec import UNSET

from oarlock.server.admission.bodies import ChatBody
from oarlock.server.http.reply import Context, Reply
from oarlock.server.http.shapes import (
    ChatChoice,
    ChatDelta,
    ChatLogprobs,
    ChatMessage,
    TokenLogprob,
    TopLogprob,
)
from oarlock.server.journal.job import Choice, Piece
from oarlock.server.pacing import paced
from oarlock.server.parsers.reply import ReplyPlan


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatBody, plan: ReplyPlan) -> None:
        super().__init__(context, body)
        self._includes_reasoning = body.include_reasoning
        self._returns_prompt_text = body.return_prompt_text
        if body.echo and body.logprobs and body.prompt_logprobs is None:
            self.num_prompt_top = body.top_logprobs
        self._parsers = [plan.parser() for _ in self.job.choices]
        self._is_plain = not (plan.reasoning or plan.call_format)
        self._role, self._echo = body.answer_role, body.echoed_text

    async def whole_choice(self, choice: Choice, pieces: list[Piece]) -> ChatChoice:
        parser = self._parsers[choice.index]
        parsed = parser.whole("".join([piece.text for piece in pieces]))
        content = self._echo + parsed.content
        message = ChatMessage(
            role=self._role,
            content=content if content or not (parsed.tool_calls or parsed.reasoning) else None,
            reasoning=parsed.reasoning if parsed.reasoning and self._includes_reasoning else None,
            tool_calls=parsed.tool_calls or UNSET,
        )
        shape = ChatChoice(choice.index, message)
        self._finish(shape, choice)
        if pieces[0].logprobs:
            shape.logprobs = ChatLogprobs([self._token_logprob(piece) async for piece in paced(pieces)])
        shape.token_ids = choice.generated if self.returns_ids else None
        return shape

    async def extras(self) -> dict[str, Any]:
        first = self.job.choices[0]
        fields = {name: value or None for name, value in self._prompt_fields(first).items()}
        return fields | {"prompt_logprobs": await self.prompt_logprobs(first)}

    async def begin(self, choice: Choice) -> bytes:
        shape = ChatChoice(choice.index, delta=ChatDelta(role=self._role, content=self._echo))
        return self.event(choice, shape, **self._prompt_fields(choice))

    def piece_choice(self, choice: Choice, piece: Piece) -> ChatChoice | None:
        if self._is_plain:
            delta = ChatDelta(content=piece.text)
        else:
            parsed = self._parsers[piece.index].feed(piece.text, piece.finish_reason is not None)
            reasoning = parsed.reasoning if self._includes_reasoning else ""
            delta = ChatDelta(None, parsed.content or None, reasoning or None, parsed.tool_calls)
            if delta == _NOTHING and not (piece.finish_reason or piece.logprobs or self.returns_ids):
                return None
        shape = ChatChoice(piece.index, delta=delta)
        if piece.finish_reason:
            self._finish(shape, choice)
        if piece.logprobs:
            shape.logprobs = ChatLogprobs([self._token_logprob(piece)])
        if self.returns_ids and piece.token is not None:
            shape.token_ids = [piece.token]
        return shape

    def _finish(self, shape: ChatChoice, choice: Choice) -> None:
        assert choice.finish_reason
        shape.finish_reason = self._parsers[choice.index].finish_reason(choice.finish_reason)
        shape.stop_reason = choice.stop_reason

    def _prompt_fields(self, choice: Choice) -> dict[str, Any]:
        return {
            "prompt_token_ids": choice.prompt.tokens if self.returns_ids else UNSET,
            "prompt_text": choice.prompt.text or UNSET if self._returns_prompt_text else UNSET,
        }

    def _token_logprob(self, piece: Piece) -> TokenLogprob:
        token, logprobs = piece.token, piece.logprobs
        assert token is not None and logprobs  # a chat generates at least one token
        label, token_bytes = self.token_label, self.tokenizer.token_bytes
        top = [
            TopLogprob(label(id), logprob, list(token_bytes(id)))
            for id, logprob in zip(logprobs.top_ids, logprobs.top_logprobs, strict=True)
        ]
        return TokenLogprob(label(token), logprobs.logprob, list(token_bytes(token)), top)


_NOTHING = ChatDelta()
