"""A vision model's processor: it widens each image's placeholder into tokens, and cuts the image into tiles."""

import io
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import PROCESSOR_MAPPING, AutoTokenizer

from shared.errors import Code, RequestError, brief
from worker.engine.bridge.vision_families import digest_of_tile, vision_family
from worker.engine.protocol import Images
from worker.text.images import as_seen, check_placeholders, open_image

# Where an image keeps its own size, the cap on tiles is one on its area. The tower reads such an image in one pass,
# whose time grows with the square of that area.
_PIXELS_PER_TILE = 256**2
_LOW_DETAIL_PIXELS = 512**2


def load_processor(folder: Path, config: Any, **options: bool) -> Any:
    whole: Any = PROCESSOR_MAPPING[type(config)]
    if config.model_type in ("gemma4", "gemma4_unified"):
        return _load_gemma4(whole, folder, is_unified=config.model_type == "gemma4_unified")
    # A video processor needs torchvision, and we take no video.
    parts = [part for part in whole.get_attributes() if part != "video_processor"]
    images_only: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
    return images_only.from_pretrained(folder, **options)


def _load_gemma4(whole: Any, folder: Path, *, is_unified: bool) -> Any:
    """Its class insists on processors for video and audio, so it is put together here without them."""
    from transformers import Gemma4ImageProcessorPil

    images: Any = Gemma4ImageProcessorPil.from_pretrained(folder)
    if is_unified:  # Its own image processor needs torchvision, and only merges each square of these patches into one.
        images.patch_size, images.pooling_kernel_size = images.patch_size * images.pooling_kernel_size, 1
    unchecked = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(
        feature_extractor=None,
        image_processor=images,
        tokenizer=AutoTokenizer.from_pretrained(folder),
        video_processor=None,
        chat_template=whole.get_processor_dict(folder)[0].get("chat_template"),
    )


class ImagePreprocessor:
    def __init__(self, processor: Any, config: Any, *, max_pixels: int, max_tiles: int) -> None:
        self._processor, self.max_pixels, self._max_tiles = processor, max_pixels, max_tiles
        self._family = vision_family(config)
        self.placeholder = self._token = str(getattr(processor, "image_token", ""))
        if hasattr(processor, "full_image_sequence"):  # Gemma's templates write the token that begins an image.
            self.placeholder, self._token = processor.boi_token, processor.tokenizer.image_token
        self.token_id: int | None = processor.tokenizer.convert_tokens_to_ids(self._token)
        # One request at a time, which bounds the memory that decoded images take.
        self._lock = threading.Lock()

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The model's own template knows an image's part."""
        return messages

    def with_own_placeholder(self, prompt: str) -> str:
        """A client that renders its own prompt marks each image with <image>."""
        return prompt.replace("<image>", self.placeholder or "<image>")

    def count_tokens(self, files: list[bytes], max_tiles: int | None) -> int:
        """A lower bound on the images' tokens, from their headers alone."""
        sizes = [open_image(file, number, self.max_pixels).size[::-1] for number, file in enumerate(files, 1)]
        with suppress(AttributeError, KeyError, TypeError):  # Not every processor can say.
            estimate = self._processor._get_num_multimodal_tokens(sizes, **self._tiling(max_tiles))
            return int(sum(estimate.num_image_tokens)) // 2  # Halved, as it ignores a photo's EXIF orientation.
        return len(files)

    def read(
        self, text: str, files: list[bytes], max_tiles: int | None, *, add_special_tokens: bool
    ) -> tuple[list[int], Images]:
        if self.placeholder:
            check_placeholders(text.replace(self._token, self.placeholder), self.placeholder, len(files))
        with self._lock:
            images = [as_seen(open_image(file, n, self.max_pixels), n) for n, file in enumerate(files, 1)]
            options = {"add_special_tokens": add_special_tokens, "return_tensors": "pt"} | self._tiling(max_tiles)
            try:
                inputs = dict(self._processor(text=[text], images=[images], **options))
            except ValueError as error:
                message = f"The model's processor refuses these images: {brief(error)}."
                raise RequestError(Code.INVALID_REQUEST, message, "messages") from error
        ids, tiles = inputs.pop("input_ids")[0].tolist(), self._family.cut(inputs) if self._family else []
        return ids, Images(inputs, list(map(digest_of_tile, tiles)))

    def sample(self, render: Callable[[list[dict[str, Any]]], object] | None) -> tuple[list[int], Images]:
        """A prompt with one small image, for the start-up check of a vision model."""
        file = io.BytesIO()
        Image.new("RGB", (64, 64), "teal").save(file, "PNG")
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]}]
        text = render(chat) if render else f"{self.placeholder} Hello"
        return self.read(str(text), [file.getvalue()], 1, add_special_tokens=False)

    def _tiling(self, asked: int | None) -> dict[str, Any]:
        """The processor's arguments that cap an image's tiles, which differ by family."""
        cap, own = min(asked or self._max_tiles, self._max_tiles), self._processor.image_processor
        if self._family and self._family.has_grid:
            most = min(max(cap * _PIXELS_PER_TILE, _LOW_DETAIL_PIXELS), own.size["longest_edge"])
            return {"size": {"shortest_edge": min(own.size["shortest_edge"], most), "longest_edge": most}}
        if getattr(own, "max_patches", None):
            return {"max_patches": min(cap, own.max_patches)}
        if getattr(own, "do_image_splitting", False) and hasattr(own, "max_image_size"):
            longest = min(math.isqrt(cap) * own.max_image_size["longest_edge"], own.size["longest_edge"])
            return {"size": {"longest_edge": longest}}
        return {}
