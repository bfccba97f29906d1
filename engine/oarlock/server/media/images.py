"""Decodes and resizes an image, inside a helper. Only helpers import this module."""

import functools
import io

from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from oarlock.server.errors import BadRequest

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow reads dozens more, one through Ghostscript
MAX_PIXELS = 64_000_000

Image.MAX_IMAGE_PIXELS = None  # `_decode` checks, with a clearer message


@functools.cache
def processor_for(checkpoint: str) -> Qwen2VLImageProcessorPil:
    return Qwen2VLImageProcessorPil.from_pretrained(checkpoint, local_files_only=True)


def load_pixels(
    file: bytes, checkpoint: str, max_tokens: int, param: str
) -> tuple[int, bytes, tuple[int, int, int]]:
    """The number of tokens, the RGB pixels at the size that the model takes, and their grid of patches."""
    processor = processor_for(checkpoint)
    patch, size = processor.patch_size, processor.size
    token_side = patch * processor.merge_size
    image = _decode(file, param)
    try:
        height, width = smart_resize(
            image.height, image.width, token_side, size.shortest_edge, size.longest_edge
        )
    except ValueError as error:
        raise BadRequest(
            f"An image of {image.width}x{image.height} cannot be used: {error}.", param
        ) from None
    num_tokens, grid = height * width // token_side**2, (1, height // patch, width // patch)
    if num_tokens > max_tokens:
        return num_tokens, b"", grid
    image = image.resize((width, height), processor.resample)  # frees the original before the next copy
    return num_tokens, image.tobytes(), grid


def _decode(file: bytes, param: str) -> Image.Image:
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadRequest(
                f"An image of {image.width}x{image.height} is over the limit of {MAX_PIXELS} pixels.", param
            )
        ImageOps.exif_transpose(image, in_place=True)  # loads it too
        if image.mode == "I;16":  # conversion would clip it to white
            image = image.point(lambda value: value / 256)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except (BadRequest, MemoryError):
        raise
    except Exception:  # a malformed file raises nearly anything
        raise BadRequest(f"An image is damaged, or is none of {', '.join(FORMATS)}.", param) from None
