"""The answer of /v1/completions."""

import codecs
from collections import defaultdict

from oarlock.messages.requests import Logprobs
from oarlock.server.admission.bodies import CompletionBody
from oarlock.server.http.reply import Context, Reply
from oarlock.server.http.shapes import CompletionChoice, CompletionLogprobs
from oarlock.server.journal.job import Choice, Piece, ranked
from oarlock.server.pacing import paced
from oarlock.server.text.stream import Utf8Decoder


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = event_object = "text_completion"

    def __init__(self, context: Context, body: CompletionBody) -> None:
        super().__init__(context, body)
        self._echo = body.echo
        self._num_top = self.job.order.requests[0].sampling.logprobs
        self._text_offsets = [0] * len(self.job.choices)
        self._decoders = defaultdict[int, codecs.IncrementalDecoder](lambda: Utf8Decoder("replace"))
        self._openings: dict[int, CompletionChoice] = {}

    async def whole_choice(self, choice: Choice, pieces: list[Piece]) -> CompletionChoice:
        shape = await self._opening(choice)
        shape.text += "".join([piece.text for piece in pieces])
        if shape.logprobs:
            async for piece in paced(pieces):
                self._add_logprobs(shape, piece.token, piece.logprobs)
        shape.finish_reason, shape.stop_reason = choice.finish_reason, choice.stop_reason
        shape.token_ids = choice.generated if self.returns_ids else None
        shape.prompt_token_ids = shape.prompt_token_ids or None
        shape.prompt_logprobs = await self.prompt_logprobs(choice)
        return shape

    async def begin(self, choice: Choice) -> bytes:
        self._openings[choice.index] = await self._opening(choice)
        return b""

    def piece_choice(self, choice: Choice, piece: Piece) -> CompletionChoice:
        shape = self._openings.pop(piece.index, None) or self._empty(choice)
        shape.text += piece.text
        if piece.logprobs:
            self._add_logprobs(shape, piece.token, piece.logprobs)
        if piece.finish_reason:
            shape.finish_reason, shape.stop_reason = piece.finish_reason, choice.stop_reason
        if self.returns_ids:
            shape.token_ids = [] if piece.token is None else [piece.token]
        return shape

    def _empty(self, choice: Choice) -> CompletionChoice:
        return CompletionChoice(choice.index, "", None if self._num_top is None else CompletionLogprobs())

    async def _opening(self, choice: Choice) -> CompletionChoice:
        """All that a choice says of its prompt."""
        shape, prompt = self._empty(choice), choice.prompt
        if self.returns_ids:
            shape.prompt_token_ids = prompt.tokens
        if self._echo:
            shape.text = prompt.text or ""
            if shape.logprobs:
                scores = [None, *(choice.prompt_logprobs or [])]
                async for token, logprobs in paced(zip(prompt.tokens, scores, strict=True)):
                    self._add_logprobs(shape, token, logprobs)
        return shape

    def _add_logprobs(self, shape: CompletionChoice, token: int | None, logprobs: Logprobs | None) -> None:
        if token is None or shape.logprobs is None:
            return
        label = self.token_label(token)
        top: dict[str, float] = {}
        for id, logprob, _ in ranked(token, logprobs, self._num_top) if logprobs else ():
            # Parts of characters all look alike, and the likeliest stays.
            top.setdefault(self.token_label(id), logprob)
        shape.logprobs.tokens.append(label)
        shape.logprobs.token_logprobs.append(logprobs.logprob if logprobs else None)
        shape.logprobs.top_logprobs.append(top or None)
        shape.logprobs.text_offset.append(self._text_offsets[shape.index])
        decoder = self._decoders[shape.index]  # the tokens of one character share its offset
        self._text_offsets[shape.index] += len(decoder.decode(self.tokenizer.token_bytes(token)))
