"""Decodes the picture that a job edits, and its mask."""

from contextlib import suppress

from PIL import Image, ImageOps

from shared.errors import Code, RequestError
from worker.text.images import as_seen, open_image


def refusal(field: str, problem: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{field}: {problem}.", field)


def read_image(file: bytes, field: str, max_pixels: int) -> Image.Image:
    try:
        return as_seen(open_image(file, 1, max_pixels), 1)
    except RequestError as error:
        raise refusal(field, error.failure.message.replace("Image 1", "It", 1).removesuffix(".")) from None


def read_mask(file: bytes, image: Image.Image, max_pixels: int) -> Image.Image:
    """White where the picture is to be redrawn. OpenAI's masks are transparent there, and LocalAI's are white."""
    mask = read_image(file, "mask", max_pixels).convert("L")
    if mask.size != image.size:
        raise refusal("mask", f"It is {mask.width}x{mask.height}, but the image is {image.width}x{image.height}")
    with open_image(file, 1, max_pixels) as original:
        if original.has_transparency_data:
            with suppress(Exception):  # Damaged EXIF is ignored, as it is in the image.
                ImageOps.exif_transpose(original, in_place=True)
            transparency = ImageOps.invert(original.convert("RGBA").getchannel("A"))
            mask = transparency.resize(mask.size) if transparency.getbbox() else mask
    if not any(mask.histogram()[128:]):
        raise refusal("mask", "It marks nothing to redraw; make that part transparent, or white on black")
    return mask
