"""From text, token ids and media to a prompt that fits the context."""

from collections.abc import Collection

from oarlock.messages.launch import Capacity
from oarlock.server.admission.bodies import GenerationBody
from oarlock.server.admission.order import Prompt
from oarlock.server.errors import BadRequest
from oarlock.server.media.prompt import EMBEDS_MARKER, Media
from oarlock.server.text.work import TextWork


def check_token_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
    for id in (min(ids), max(ids)) if ids else ():
        if not 0 <= id < vocab_size:
            raise BadRequest(f"`{param}` has the token id {id}, outside 0 to {vocab_size - 1}.", param)


def too_long(max_model_len: int, cause: str, param: str) -> BadRequest:
    return BadRequest(f"This model's maximum context length is {max_model_len} tokens, but {cause}.", param)


class PromptReader:
    def __init__(self, text: TextWork, media: Media, capacity: Capacity) -> None:
        self._text = text
        self._media = media
        self._capacity = capacity
        self._max_chars = capacity.max_model_len * text.tokenizer.max_token_chars

    async def from_texts(
        self, texts: list[str], body: GenerationBody, add_special_tokens: bool, param: str
    ) -> list[Prompt]:
        bounded = [self._bound(text, body, param) for text in texts]
        encoded = await self._text.encode(bounded, add_special_tokens, param)
        return [Prompt(tokens, text) for tokens, text in zip(encoded, texts, strict=True)]

    async def with_media(
        self,
        text: str,
        embeds: list[str],
        image_urls: list[str],
        body: GenerationBody,
        add_special_tokens: bool,
        param: str,
    ) -> Prompt:
        """`text` has EMBEDS_MARKER in the place of each of `embeds`, and the model's token for each image."""
        if embeds and (body.echo or body.prompt_logprobs is not None):
            field = "echo" if body.echo else "prompt_logprobs"
            raise BadRequest(f"`{field}` cannot be used with embeddings, which have no tokens.", field)
        first, *others = [self._bound(piece, body, param) for piece in text.split(EMBEDS_MARKER)]
        pieces = await self._text.encode([first], add_special_tokens, param)
        pieces += await self._text.encode(others, False, param)
        tokens, spans = await self._media.build_prompt(pieces, embeds, image_urls, param)
        return Prompt(tokens, None if embeds else text, spans)

    async def with_images(self, prompt: Prompt, image_urls: list[str]) -> Prompt:
        tokens, spans = await self._media.build_prompt([prompt.tokens], [], image_urls, "multi_modal_data")
        return Prompt(tokens, prompt.text, spans)

    def fit(self, prompt: Prompt, body: GenerationBody, num_new_tokens: int, param: str) -> Prompt:
        """Every prompt passes through here, whatever it was made from."""
        limit = self._capacity.max_model_len
        check_token_ids(prompt.tokens, self._capacity.vocab_size, param)
        if not prompt.tokens:
            raise BadRequest("The prompt has no tokens.", param)
        if (keep := body.truncate_prompt_tokens) is not None:
            if prompt.spans:
                raise BadRequest(
                    "A prompt with images or embeddings cannot be cut.", "truncate_prompt_tokens"
                )
            if keep == 0:
                raise BadRequest("`truncate_prompt_tokens` must be -1 or above 0.", "truncate_prompt_tokens")
            keep = max(1, limit - num_new_tokens) if keep == -1 else keep
            if len(prompt.tokens) > keep:
                prompt = Prompt(
                    prompt.tokens[-keep:] if body.truncation_side == "left" else prompt.tokens[:keep]
                )
        length = len(prompt.tokens)
        if length + num_new_tokens > limit:
            cause = f"the prompt has {length} and the answer needs {num_new_tokens} more"
            raise too_long(limit, f"{cause}, {length + num_new_tokens} in all", param)
        return prompt

    def _bound(self, text: str, body: GenerationBody, param: str) -> str:
        """Spares tokenizing what could not fit even if every token were the vocabulary's longest."""
        if len(text) <= self._max_chars:
            return text
        if body.truncate_prompt_tokens is None:
            at_least = -(-len(text) // self._text.tokenizer.max_token_chars)
            cause = f"the prompt has {len(text)} characters, which is at least {at_least} tokens"
            raise too_long(self._capacity.max_model_len, cause, param)
        keep = 2 * self._max_chars  # so that the cut lies far outside the tokens that stay
        return text[-keep:] if body.truncation_side == "left" else text[:keep]
