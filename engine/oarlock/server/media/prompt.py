"""Joins text, embeddings and images into one prompt and its spans."""

import asyncio
import base64
import io
import json
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from oarlock.messages.launch import Capacity
from oarlock.messages.requests import Span
from oarlock.server.errors import BadRequest, Unavailable
from oarlock.server.helpers.pool import Helpers
from oarlock.server.media import spans
from oarlock.server.media.fetch import Fetcher

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

# Stands for embeddings while the chat template renders. No client can guess it.
EMBEDS_MARKER = f"embeds{secrets.token_hex(16)}"
EMBEDS_TOKEN = 0  # any valid id would do: a span's digest is what tells prompts apart

DEADLINE_S = 20.0
MEMORY_BYTES = 2 << 30
PHOTO_BYTES = 512 << 20  # to decode and resize a large one
MAX_HELPERS = 2
MAX_PROMPTS_IN_PROGRESS = 16
MAX_PROMPT_BYTES = 512 << 20  # of spans
MAX_BYTES_IN_PROGRESS = 768 << 20  # of all prompts together, which the journal does not count yet


class Media:
    def __init__(
        self,
        checkpoint: str,
        capacity: Capacity,
        enable_prompt_embeds: bool,
        allowed_media_domains: list[str],
        max_images: int,
        allowed_local_media_path: str | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._capacity = capacity
        self._takes_embeddings = enable_prompt_embeds
        self._max_images = max_images
        self._image_token = _image_token(checkpoint) if capacity.takes_images else None
        self._fetcher = Fetcher(allowed_media_domains, allowed_local_media_path)
        self._turns = asyncio.Semaphore(MAX_PROMPTS_IN_PROGRESS)
        self._in_progress: dict[object, int] = {}  # bytes so far, for each prompt
        self._pool = Helpers(
            spans.setup,
            checkpoint,
            enable_prompt_embeds,
            capacity.takes_images,
            max_helpers=MAX_HELPERS,
            memory_bytes=MEMORY_BYTES,
            usual_bytes=PHOTO_BYTES,
        )

    async def build_prompt(
        self, pieces: list[list[int]], embeds: list[str], image_urls: list[str], param: str
    ) -> tuple[list[int], list[Span]]:
        """Puts embeddings between the pieces, and an image's tokens in the place of each image token."""
        self._check_counts(pieces, embeds, image_urls, param)
        if not embeds and not image_urls:
            return pieces[0], []
        num_text_tokens, key = sum(map(len, pieces)) - len(image_urls), object()
        async with self._turns:
            try:
                loaded = await self._load(key, num_text_tokens, embeds, image_urls, param)
            finally:
                self._in_progress.pop(key, None)
        embedded, images = iter(loaded[: len(embeds)]), iter(loaded[len(embeds) :])
        tokens: list[int] = []
        placed: list[Span] = []

        def place(span: Span, token: int) -> None:
            placed.append(structs.replace(span, start=len(tokens)))
            tokens.extend([token] * span.length)

        for index, piece in enumerate(pieces):
            if index:
                place(next(embedded), EMBEDS_TOKEN)
            for token in piece:
                if image_urls and token == self._image_token:
                    place(next(images), token)
                else:
                    tokens.append(token)
        return tokens, placed

    def close(self) -> None:
        self._pool.close()

    def _check_counts(
        self, pieces: list[list[int]], embeds: list[str], image_urls: list[str], param: str
    ) -> None:
        if embeds and not self._takes_embeddings:
            raise BadRequest("`prompt_embeds` needs a server started with --enable-prompt-embeds.", param)
        if len(pieces) != len(embeds) + 1:
            raise BadRequest("The chat template drops or repeats a `prompt_embeds` part.", param)
        if not image_urls:
            return
        if self._image_token is None:
            raise BadRequest("This model does not take images.", param)
        if len(image_urls) > self._max_images:
            raise BadRequest(
                f"The prompt has {len(image_urls)} images; --limit-mm-per-prompt allows {self._max_images}.",
                param,
            )
        if (places := sum(piece.count(self._image_token) for piece in pieces)) != len(image_urls):
            raise BadRequest(f"The prompt has {places} image tokens for {len(image_urls)} images.", param)

    async def _load(
        self, key: object, num_tokens: int, embeds: list[str], image_urls: list[str], param: str
    ) -> list[Span]:
        """One at a time, so that a prompt stops costing anything as soon as it is too large."""
        loaded, num_bytes, limit = [], 0, self._capacity.max_model_len
        for index, source in enumerate(embeds + image_urls):
            load = self._load_embeddings if index < len(embeds) else self._load_image
            loaded.append(span := await load(source, limit - num_tokens, param))
            num_tokens += span.length
            num_bytes += len(span.data)
            if num_tokens > limit:
                raise BadRequest(
                    f"This model's maximum context length is {limit} tokens, but with its images and "
                    f"embeddings the prompt has at least {num_tokens}.",
                    param,
                )
            if num_bytes > MAX_PROMPT_BYTES:
                raise BadRequest(
                    f"The prompt's images and embeddings decode to over {MAX_PROMPT_BYTES >> 20} MiB.",
                    param,
                )
            self._in_progress[key] = num_bytes
            if sum(self._in_progress.values()) > MAX_BYTES_IN_PROGRESS:
                raise Unavailable("The server is full: it is decoding too many large images.")
        return loaded

    async def _load_embeddings(self, payload: str, max_tokens: int, param: str) -> Span:
        return await self._pool.run(
            spans.embeddings_span,
            payload,
            self._capacity,
            max_tokens,
            param,
            deadline_s=DEADLINE_S,
            param=param,
        )

    async def _load_image(self, url: str, max_tokens: int, param: str) -> Span:
        if inline := url[:5].lower() == "data:":
            header, _, text = url.partition(",")
            if not header.lower().endswith(";base64"):
                raise BadRequest("An image's data: URL must look like data:image/png;base64,...", param)
            file = text.encode(errors="replace")
        else:
            file = await self._fetcher.fetch(url, param)
        return await self._pool.run(
            spans.image_span,
            file,
            inline,
            self._checkpoint,
            max_tokens,
            param,
            deadline_s=DEADLINE_S,
            param=param,
        )


def _image_token(checkpoint: str) -> int:
    return int(json.loads(Path(checkpoint, "config.json").read_bytes())["image_token_id"])


def embeds_payload(tensor: "Tensor") -> str:
    """A tensor given to `LLM`, as a client would send it."""
    import torch  # the caller has already

    if not isinstance(tensor, torch.Tensor):
        raise BadRequest(f"`prompt_embeds` must be a tensor, not a {type(tensor).__name__}.", "prompt_embeds")
    file = io.BytesIO()
    torch.save(tensor.detach().clone(), file)  # a view would save all of its storage
    return base64.b64encode(file.getbuffer()).decode()


def image_url(image: "Image") -> str:
    """An image given to `LLM`, as a client would send it."""
    from PIL.Image import Image

    if not isinstance(image, Image):
        raise BadRequest(f"An image must be a PIL image, not a {type(image).__name__}.", "multi_modal_data")
    if image.mode not in ("RGB", "RGBA", "P", "L", "LA", "I;16"):
        image = image.convert("RGB")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, exif=image.getexif())
    return "data:image/png;base64," + base64.b64encode(file.getbuffer()).decode()
