"""A vision model's processor: it widens each image's placeholder into tokens, and cuts the image into tiles."""

import hashlib
import io
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import PROCESSOR_MAPPING

from worker.engine.protocol import Images
from worker.text.images import as_seen, check_placeholders, open_image


def load_processor(folder: Path, config: Any, **options: bool) -> Any:
    whole: Any = PROCESSOR_MAPPING[type(config)]
    # A video processor needs torchvision, and we take no video.
    parts = [part for part in whole.get_attributes() if part != "video_processor"]
    images_only: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
    return images_only.from_pretrained(folder, **options)


class ImagePreprocessor:
    def __init__(self, processor: Any, *, max_pixels: int, max_tiles: int) -> None:
        self._processor, self._max_pixels, self._max_tiles = processor, max_pixels, max_tiles
        self._placeholder = str(getattr(processor, "image_token", ""))
        self.token_id: int | None = processor.tokenizer.convert_tokens_to_ids(self._placeholder)
        if hasattr(processor, "full_image_sequence"):  # Gemma's templates write the token that begins an image.
            self._placeholder = processor.boi_token
        # One request at a time, which bounds the memory that decoded images take.
        self._lock = threading.Lock()

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The model's own template knows an image's part."""
        return messages

    def with_own_placeholder(self, prompt: str) -> str:
        """A client that renders its own prompt marks each image with <image>."""
        return prompt.replace("<image>", self._placeholder or "<image>")

    def count_tokens(self, files: list[bytes], max_tiles: int | None) -> int:
        """A lower bound on the images' tokens, from their headers alone."""
        sizes = [open_image(file, number, self._max_pixels).size[::-1] for number, file in enumerate(files, 1)]
        with suppress(AttributeError, KeyError, TypeError):  # Not every processor can say.
            estimate = self._processor._get_num_multimodal_tokens(sizes, **self._tiling(max_tiles))
            return int(sum(estimate.num_image_tokens)) // 2  # Halved, as it ignores a photo's EXIF orientation.
        return len(files)

    def read(
        self, text: str, files: list[bytes], max_tiles: int | None, *, add_special_tokens: bool
    ) -> tuple[list[int], Images]:
        if self._placeholder:
            check_placeholders(text, self._placeholder, len(files))
        with self._lock:
            images = [as_seen(open_image(file, n, self._max_pixels), n) for n, file in enumerate(files, 1)]
            options = {"add_special_tokens": add_special_tokens, "return_tensors": "pt"} | self._tiling(max_tiles)
            inputs = dict(self._processor(text=[text], images=[images], **options))
        ids, pixels = inputs.pop("input_ids")[0].tolist(), inputs.get("pixel_values")
        tiles = pixels.flatten(0, -4) if pixels is not None and pixels.ndim >= 4 else ()
        return ids, Images(inputs, [hashlib.sha256(tile.contiguous().numpy()).digest() for tile in tiles])

    def sample(self, render: Callable[[list[dict[str, Any]]], object] | None) -> tuple[list[int], Images]:
        """A prompt with one small image, for the start-up check of a vision model."""
        file = io.BytesIO()
        Image.new("RGB", (64, 64), "teal").save(file, "PNG")
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]}]
        text = render(chat) if render else f"{self._placeholder} Hello"
        return self.read(str(text), [file.getvalue()], 1, add_special_tokens=False)

    def _tiling(self, asked: int | None) -> dict[str, Any]:
        """The processor's arguments that cap an image's tiles, which differ by family."""
        cap, own = min(asked or self._max_tiles, self._max_tiles), self._processor.image_processor
        if getattr(own, "max_patches", None):
            return {"max_patches": min(cap, own.max_patches)}
        if getattr(own, "do_image_splitting", False) and hasattr(own, "max_image_size"):
            longest = min(math.isqrt(cap) * own.max_image_size["longest_edge"], own.size["longest_edge"])
            return {"size": {"longest_edge": longest}}
        return {}
