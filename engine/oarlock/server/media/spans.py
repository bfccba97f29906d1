"""What the media helpers are asked to do. torch and transformers are imported there, and only there."""

import base64
import hashlib
import importlib

from oarlock.messages.launch import Capacity
from oarlock.messages.requests import Span
from oarlock.server.errors import BadRequest


def setup(checkpoint: str, takes_embeddings: bool, takes_images: bool) -> None:
    if takes_embeddings:
        importlib.import_module("oarlock.server.media.embeddings")
    if takes_images:
        from oarlock.server.media.images import processor_for

        processor_for(checkpoint)


def embeddings_span(payload: str, capacity: Capacity, max_tokens: int, param: str) -> Span:
    """A span that is longer than `max_tokens` comes without its data."""
    from oarlock.server.media.embeddings import load_rows

    length, data = load_rows(payload, capacity.hidden_size, capacity.dtype, max_tokens, param)
    return _span(length, data, None)


def image_span(file: bytes, is_base64: bool, checkpoint: str, max_tokens: int, param: str) -> Span:
    """A span that is longer than `max_tokens` comes without its data."""
    from oarlock.server.media.images import load_pixels

    if is_base64:
        try:
            file = base64.b64decode(file)
        except ValueError:
            raise BadRequest("An image's data: URL does not hold valid base64.", param) from None
    return _span(*load_pixels(file, checkpoint, max_tokens, param))


def _span(length: int, data: bytes, grid: tuple[int, int, int] | None) -> Span:
    digest = hashlib.sha256(repr((length, grid)).encode())
    digest.update(data)
    return Span(start=0, length=length, digest=digest.digest(), data=data, grid=grid)
