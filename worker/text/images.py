"""Decodes image files into what a person would see on opening them."""

import io
import warnings
from importlib.util import find_spec

import numpy as np
from PIL import Image, ImageOps

from shared.errors import Code, RequestError, brief

MAX_ASPECT = 200  # Processors scale the short side up, and the long one would take gigabytes.
LONGEST_SIDE = 4096  # No model uses more detail, so a larger image is scaled down as soon as it is decoded.
# Pillow's name for each, and people's.
_FORMATS = {"PNG": "PNG", "JPEG": "JPEG", "WEBP": "WebP", "GIF": "GIF", "AVIF": "AVIF", "BMP": "BMP", "TIFF": "TIFF"}

if find_spec("pi_heif"):  # It has no build for Python 3.15.
    from pi_heif import register_heif_opener

    register_heif_opener()
    _FORMATS["HEIF"] = "HEIC"
Image.MAX_IMAGE_PIXELS = None  # Our own limit is checked before any pixel is decoded.
warnings.filterwarnings("ignore", module=r"PIL\.")  # Broken metadata is common, and harmless.


class DamagedImageError(RequestError):
    """Its header is sound, but its pixels are not."""


def open_image(file: bytes, number: int, max_pixels: int) -> Image.Image:
    """Reads only the header."""
    try:
        image = Image.open(io.BytesIO(file), formats=list(_FORMATS))
    except Exception:
        raise _refusal(number, f"is not a whole file in one of the formats {', '.join(_FORMATS.values())}") from None
    width, height = image.size
    if width * height > max_pixels:
        raise _refusal(number, f"has {width}x{height} pixels, over the limit of {max_pixels}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise _refusal(number, f"has {width}x{height} pixels; one side may be at most {MAX_ASPECT} times the other")
    return image


def as_seen(image: Image.Image, number: int) -> Image.Image:
    """Upright, in RGB, on white where it is transparent. Of an animation, the first frame."""
    try:
        image.load()
    except Exception as error:
        raise DamagedImageError.of(_refusal(number, f"cannot be decoded: {brief(error)}").failure) from None
    try:
        seen = ImageOps.exif_transpose(image)
    except Exception:  # A viewer shows a photo whose EXIF is damaged all the same.
        seen = image.copy()
    image.close()
    if seen.mode.startswith("I"):  # Converting 16 bits would clip them, not scale them.
        seen = Image.fromarray((np.asarray(seen) >> 8).astype(np.uint8))
    if seen.has_transparency_data:
        seen = Image.alpha_composite(Image.new("RGBA", seen.size, "white"), seen.convert("RGBA"))
    seen = seen.convert("RGB")
    seen.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return seen


def check_placeholders(prompt: str, placeholder: str, num_images: int) -> None:
    if (count := prompt.count(placeholder)) != num_images:
        message = f"The prompt has {count} image placeholders ({placeholder}) for {num_images} images."
        raise RequestError(Code.INVALID_REQUEST, f"{message} The text itself must not hold any more.", "messages")


def _refusal(number: int, problem: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"Image {number} {problem}.", "messages")
