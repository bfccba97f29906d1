"""Decodes an image and cuts it into patches, inside a helper. Only helpers import this module."""

import functools
import io

from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from oarlock.server.errors import BadRequest

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow reads dozens more, one through Ghostscript
MAX_PIXELS = 64_000_000

Image.MAX_IMAGE_PIXELS = None  # `_decode` checks, with a clearer message


@functools.cache
def processor_for(checkpoint: str) -> Qwen2VLImageProcessorPil:
    return Qwen2VLImageProcessorPil.from_pretrained(checkpoint, local_files_only=True)


def load_patches(
    file: bytes, checkpoint: str, max_tokens: int, param: str
) -> tuple[int, bytes, tuple[int, int, int] | None]:
    """The number of tokens, the patches as float32, and their grid."""
    processor = processor_for(checkpoint)
    image = _decode(file, param)
    try:
        num_tokens = (
            processor.get_number_of_image_patches(image.height, image.width, {}) // processor.merge_size**2
        )
    except ValueError as error:
        raise BadRequest(
            f"An image of {image.width}x{image.height} cannot be used: {error}.", param
        ) from None
    if num_tokens > max_tokens:
        return num_tokens, b"", None
    features = processor(images=[image], return_tensors="np")
    time, height, width = features["image_grid_thw"][0].tolist()
    patches = features["pixel_values"].astype("float32", copy=False)
    return time * height * width // processor.merge_size**2, patches.tobytes(), (time, height, width)


def _decode(file: bytes, param: str) -> Image.Image:
    try:
        opened = Image.open(io.BytesIO(file), formats=FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise BadRequest(
                f"An image of {opened.width}x{opened.height} is over the limit of {MAX_PIXELS} pixels.", param
            )
        image = ImageOps.exif_transpose(opened)
        if image.mode == "I;16":  # conversion would clip it to white
            image = image.point(lambda value: value / 256)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (BadRequest, MemoryError):
        raise
    except Exception:  # a malformed file raises nearly anything
        raise BadRequest(f"An image is damaged, or is none of {', '.join(FORMATS)}.", param) from None
