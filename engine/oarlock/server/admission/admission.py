"""Turns a typed body into an `Order`. HTTP and `LLM` both come through here."""

import itertools
import random
import time
from typing import Any

import msgspec
from msgspec.structs import replace

from oarlock.config.server import ServerConfig
from oarlock.messages.launch import Capacity
from oarlock.messages.requests import Request
from oarlock.server import limits
from oarlock.server.admission.bodies import ChatBody, CompletionBody, GenerationBody, StreamOptions
from oarlock.server.admission.chat import ChatRenderer, RenderedChat
from oarlock.server.admission.defaults import read_defaults
from oarlock.server.admission.order import Order, Prompt
from oarlock.server.admission.prompts import PromptReader
from oarlock.server.admission.sampling import SamplingReader
from oarlock.server.errors import BadRequest
from oarlock.server.grammar.constraint import Constraint, read_constraint
from oarlock.server.media.prompt import EMBEDS_MARKER, Media
from oarlock.server.pacing import paced
from oarlock.server.parsers.reply import ReplyFormat, ReplyPlan
from oarlock.server.parsers.tools import ToolFields
from oarlock.server.text.stream import TextOptions
from oarlock.server.text.tokenizer import Tokenizer
from oarlock.server.text.work import TextWork


class Admission:
    def __init__(
        self, config: ServerConfig, checkpoint: str, tokenizer: Tokenizer, capacity: Capacity
    ) -> None:
        self.capacity = capacity
        self.defaults = defaults = read_defaults(checkpoint, config, tokenizer.eos_token_id)
        self.text = TextWork(tokenizer)
        self._media = Media(
            checkpoint,
            capacity,
            config.enable_prompt_embeds,
            config.allowed_media_domains,
            config.limit_mm_per_prompt.get("image", 999),
            config.allowed_local_media_path,
        )
        self.prompts = PromptReader(self.text, self._media, capacity)
        self.sampling = SamplingReader(self.text, defaults, capacity.vocab_size, config.max_logprobs)
        self.chats = ChatRenderer(self.text, config, capacity.takes_images)
        self._reply_format = ReplyFormat(
            config.tool_call_parser, config.reasoning_parser, "".join(self.chats.templates.values())
        )
        self._seeds = random.Random(config.seed)
        self._ids = itertools.count(time.time_ns())  # so that no earlier API process has used them

    async def completion(
        self, body: CompletionBody, unset_max_tokens: int | None, image_urls: list[str] | None = None
    ) -> Order:
        """Only `LLM` gives images, for a prompt that has the model's image tokens in their places."""
        embeds = [body.prompt_embeds] if isinstance(body.prompt_embeds, str) else body.prompt_embeds
        texts, id_lists = ([], []) if embeds and not body.prompt else _split_prompt(body.prompt)
        _check_num_choices(len(embeds) + len(texts) + len(id_lists), body.n)
        if body.max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
            raise BadRequest("`max_tokens` may be 0 only with `echo` or `prompt_logprobs`.", "max_tokens")
        prompts = [
            await self.prompts.with_media(EMBEDS_MARKER, [payload], [], body, False, "prompt_embeds")
            for payload in embeds
        ]
        prompts += await self.prompts.from_texts(texts, body, body.add_special_tokens, "prompt")
        prompts += map(Prompt, id_lists)
        if image_urls:
            prompts = [await self.prompts.with_images(prompt, image_urls) for prompt in prompts]
        logprobs = None if body.logprobs is False else body.logprobs
        return await self.order(body, prompts, logprobs, read_constraint(body), unset_max_tokens)

    async def chat(
        self, body: ChatBody, tools: ToolFields, unset_max_tokens: int | None
    ) -> tuple[Order, ReplyPlan]:
        param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        if getattr(body, param) == 0:
            raise BadRequest(f"`{param}` must be at least 1.", param)
        if body.top_logprobs and not body.logprobs:
            raise BadRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        constraint = read_constraint(body)
        chat = await self.chats.render(body, tools)
        plan = self._reply_format.plan(tools, constraint, chat.text[-100:])
        prompt = await self._chat_prompt(chat, body)
        body = replace(body, max_tokens=getattr(body, param))
        if plan.constraint and plan.constraint.kind == "tools":
            # The grammar ends a forced call. A stop could only cut it, even at the format's own newlines.
            body = replace(body, stop=[], stop_token_ids=[])
        logprobs = body.top_logprobs if body.logprobs else None
        order = await self.order(body, [prompt], logprobs, plan.constraint, unset_max_tokens, plan.markers)
        return order, plan

    async def chat_tokens(self, body: ChatBody, tools: ToolFields) -> list[int]:
        """For counting, so a text may be longer than the context."""
        chat = await self.chats.render(body, tools)
        if chat.embeds or chat.image_urls:
            return (await self._chat_prompt(chat, body)).tokens
        return (await self.text.encode([chat.text], body.add_special_tokens, "messages"))[0]

    async def order(
        self,
        body: GenerationBody,
        prompts: list[Prompt],
        logprobs: int | None,
        constraint: Constraint | None,
        unset_max_tokens: int | None,
        markers: frozenset[str] = frozenset(),
    ) -> Order:
        """`body.max_tokens` must fit the context. `unset_max_tokens` stands in for it, and shrinks to fit.

        `markers` are special tokens that a parser of the text must see.
        """
        _check_streaming(body)
        is_chat = isinstance(body, ChatBody)
        num_choices = len(prompts) * body.n
        logprobs = self.sampling.logprobs(logprobs, num_choices, "top_logprobs" if is_chat else "logprobs")
        prompt_logprobs = self.sampling.logprobs(body.prompt_logprobs, num_choices, "prompt_logprobs")
        if body.echo and logprobs is not None:
            prompt_logprobs = max(logprobs, prompt_logprobs or 0)
        shared = await self.sampling.read(body, constraint is not None)
        shared = replace(shared, logprobs=logprobs, prompt_logprobs=prompt_logprobs)

        needed = max(1, body.min_tokens) if body.max_tokens is None else body.max_tokens
        wanted = unset_max_tokens if body.max_tokens is None else body.max_tokens
        bounds = [bound for bound in (wanted, self.defaults.max_tokens_cap) if bound is not None]
        if bounds and body.min_tokens > min(bounds):
            raise BadRequest(
                f"`min_tokens` {body.min_tokens} is above `max_tokens` {min(bounds)}.", "min_tokens"
            )

        fitted, requests = [], []
        async for prompt in paced(prompts):
            prompt = self.prompts.fit(prompt, body, needed, "messages" if is_chat else "prompt")
            if body.echo and prompt.text is None:
                prompt = replace(prompt, text=await self.text.decode(prompt.tokens, "echo"))
            fitted.append(prompt)
            max_tokens = min([self.capacity.max_model_len - len(prompt.tokens), *bounds])
            requests += [
                Request(
                    id=next(self._ids),
                    prompt=prompt.tokens,
                    sampling=replace(shared, max_tokens=max_tokens, seed=self._seed(body.seed, choice)),
                    spans=prompt.spans,
                    cache_salt=body.cache_salt or "",
                    priority=body.priority,
                    constrained=constraint is not None,
                )
                for choice in range(body.n)
            ]
        echoed = [body.echoed_text] if isinstance(body, ChatBody) else [p.text for p in fitted if body.echo]
        special_ids = self.text.tokenizer.special_ids_but(markers)
        return Order(
            prompts=fitted,
            requests=requests,
            text_options=TextOptions(
                stop=sorted([body.stop] if isinstance(body.stop, str) else body.stop),
                include_stop=body.include_stop_str_in_output,
                skipped_ids=special_ids if body.skip_special_tokens else frozenset(),
            ),
            constraint=constraint,
            named_stop_ids=frozenset(body.stop_token_ids),
            echo_bytes=body.n * len(msgspec.json.encode(echoed)),
        )

    def close(self) -> None:
        self.text.close()
        self._media.close()

    async def _chat_prompt(self, chat: RenderedChat, body: ChatBody) -> Prompt:
        if chat.embeds or chat.image_urls:
            return await self.prompts.with_media(
                chat.text, chat.embeds, chat.image_urls, body, body.add_special_tokens, "messages"
            )
        return (await self.prompts.from_texts([chat.text], body, body.add_special_tokens, "messages"))[0]

    def _seed(self, asked: int | None, choice: int) -> int:
        return self._seeds.getrandbits(63) if asked is None or asked == -1 else (asked + choice) % 2**63


def _split_prompt(prompt: str | list[Any] | None) -> tuple[list[str], list[list[int]]]:
    """Into texts, or else lists of token ids."""
    if isinstance(prompt, str):
        return [prompt], []
    if not prompt:
        raise BadRequest("`prompt` is missing or empty.", "prompt")
    kinds = set(map(type, prompt))
    if len(kinds) > 1:
        raise BadRequest("`prompt` must be all texts, all token ids, or all lists of token ids.", "prompt")
    return (prompt, []) if str in kinds else ([], [prompt] if int in kinds else prompt)


def _check_num_choices(num_prompts: int, n: int) -> None:
    if num_prompts * n > limits.MAX_CHOICES:
        raise BadRequest(
            f"{num_prompts} prompts with `n` {n} are {num_prompts * n} choices, "
            f"and the limit is {limits.MAX_CHOICES}.",
            "n" if n > 1 else "prompt",
        )


def _check_streaming(body: GenerationBody) -> None:
    if body.stream_options not in (None, StreamOptions()) and not body.stream:
        raise BadRequest("`stream_options` needs `stream` to be true.", "stream_options")
    if body.stream and body.prompt_logprobs:
        raise BadRequest("`prompt_logprobs` cannot be streamed.", "prompt_logprobs")
