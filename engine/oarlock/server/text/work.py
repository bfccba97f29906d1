"""Tokenizing and templating, whose cost the client chooses: small jobs run here, others in a helper."""

import asyncio
import contextlib

import msgspec

from oarlock.server.errors import BadRequest
from oarlock.server.helpers.pool import Helpers
from oarlock.server.limits import (
    INLINE_CHARS,
    INLINE_ITEMS,
    LARGE_TEXT_CHARS,
    MAX_TEXT_CHARS,
    MAX_TOKENIZED,
    TEXT_DEADLINE_S,
)
from oarlock.server.text import template
from oarlock.server.text.template import Conversation
from oarlock.server.text.tokenizer import Tokenizer, TokenizerSource

_helpers_tokenizer: Tokenizer


def _set_up_helper(source: TokenizerSource) -> None:
    global _helpers_tokenizer
    _helpers_tokenizer = Tokenizer(source)


def _encode(texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    encoded = [_helpers_tokenizer.encode(text, add_special_tokens) for text in texts]
    if (count := sum(map(len, encoded))) > MAX_TOKENIZED:
        raise BadRequest(f"The request's text has {count} tokens, and the limit is {MAX_TOKENIZED}.")
    return encoded


def _decode(ids: list[int]) -> str:
    text = _helpers_tokenizer.decode(ids)
    if len(text) > MAX_TEXT_CHARS:
        raise BadRequest(f"The tokens spell more than {MAX_TEXT_CHARS} characters.")
    return text


def _names(ids: list[int]) -> list[str]:
    return _helpers_tokenizer.names(ids)


def _render(conversation_json: bytes) -> str:
    text = template.render(msgspec.json.decode(conversation_json, type=Conversation))
    if len(text) > MAX_TEXT_CHARS:
        raise BadRequest(f"The chat renders to more than {MAX_TEXT_CHARS} characters.", "messages")
    return text


class TextWork:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._helpers = Helpers(_set_up_helper, tokenizer.source)
        self._large_text = asyncio.Lock()

    async def encode(self, texts: list[str], add_special_tokens: bool, param: str) -> list[list[int]]:
        num_chars = sum(map(len, texts))
        if len(texts) <= INLINE_ITEMS and num_chars <= INLINE_CHARS:
            return [self.tokenizer.encode(text, add_special_tokens) for text in texts]
        async with self._large_text if num_chars > LARGE_TEXT_CHARS else contextlib.nullcontext():
            return await self._helpers.run(
                _encode, texts, add_special_tokens, deadline_s=TEXT_DEADLINE_S, param=param
            )

    async def decode(self, ids: list[int], param: str) -> str:
        if len(ids) <= INLINE_CHARS:
            return self.tokenizer.decode(ids)
        return await self._helpers.run(_decode, ids, deadline_s=TEXT_DEADLINE_S, param=param)

    async def names(self, ids: list[int], param: str) -> list[str]:
        if len(ids) <= INLINE_CHARS:
            return self.tokenizer.names(ids)
        return await self._helpers.run(_names, ids, deadline_s=TEXT_DEADLINE_S, param=param)

    async def render(self, conversation: Conversation, steered_by_client: bool) -> str:
        """A client steers a template by sending it, or by sending variables that its loops may use."""
        as_json = msgspec.json.encode(conversation)  # unlike msgpack, it takes integers of any size
        is_small = len(as_json) - len(conversation.template) <= INLINE_CHARS
        if is_small and len(conversation.messages) <= INLINE_ITEMS and not steered_by_client:
            return template.render(conversation)
        return await self._helpers.run(_render, as_json, deadline_s=TEXT_DEADLINE_S, param="messages")

    def close(self) -> None:
        self._helpers.close()
