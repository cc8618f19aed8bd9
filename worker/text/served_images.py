"""Images for a model on llama.cpp, which cuts and embeds them itself, and takes such a prompt only as text."""

import base64
import io
import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from PIL import Image

from worker.engine.external.llama_images import PLACEHOLDER, ImagePrompt
from worker.engine.protocol import Images
from worker.text.images import as_seen, check_placeholders, open_image
from worker.text.vocabulary import Vocabulary

# llama.cpp takes no cap on a request's tiles, so an image is scaled down to the area of that many of this size.
_TILE_PIXELS = 512 * 512


class ServedImages:
    # Stands in a prompt's ids for each of an image's tokens, so that their number is right. The server never sees it.
    token_id: int | None = 0
    placeholder = PLACEHOLDER

    def __init__(
        self, vocabulary: Vocabulary, measure: Callable[[str], int], *, max_pixels: int, max_tiles: int
    ) -> None:
        """`measure` gives the number of tokens that an image takes, from its file in base64."""
        self._vocabulary, self.max_pixels, self._max_tiles = vocabulary, max_pixels, max_tiles
        # That number depends only on the image's size.
        self._tokens_of = lru_cache(4096)(lambda size: measure(_encoded(Image.new("RGB", size))))
        # The server adds the tokeniser's special tokens to such a prompt, even if the template has written them.
        self._start = vocabulary.decode(vocabulary.encode("", add_special_tokens=True)[:1])
        # One request at a time, which bounds the memory that decoded images take.
        self._lock = threading.Lock()

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The template must not write the model's own tokens around an image, because llama.cpp adds those."""

        def as_text(content: Any) -> Any:
            if not isinstance(content, list):
                return content
            return "".join(PLACEHOLDER if part["type"] == "image" else part["text"] for part in content)

        return [message | {"content": as_text(message["content"])} for message in messages]

    def with_own_placeholder(self, prompt: str) -> str:
        return prompt.replace("<image>", PLACEHOLDER)

    def count_tokens(self, files: list[bytes], max_tiles: int | None) -> int:
        return len(files)

    def read(
        self, text: str, files: list[bytes], max_tiles: int | None, *, add_special_tokens: bool
    ) -> tuple[list[int], Images]:
        check_placeholders(text, PLACEHOLDER, len(files))
        text, area = text.removeprefix(self._start), min(max_tiles or self._max_tiles, self._max_tiles) * _TILE_PIXELS
        first, *others = text.split(PLACEHOLDER)
        ids, encoded = self._vocabulary.encode(first, add_special_tokens=True), []
        with self._lock:
            for number, (file, after) in enumerate(zip(files, others, strict=True), 1):
                image = _within(as_seen(open_image(file, number, self.max_pixels), number), area)
                encoded.append(_encoded(image))
                ids += [0] * self._tokens_of(image.size) + self._vocabulary.encode(after, add_special_tokens=False)
        return ids, Images({"prompt": ImagePrompt(text, encoded)}, [])

    def sample(self, render: Callable[[list[dict[str, Any]]], object] | None) -> tuple[list[int], Images]:
        """Some models scale every image up to their longest side, so a strip makes the fewest tiles."""
        file, text = io.BytesIO(), f"{PLACEHOLDER}Hello"
        Image.new("RGB", (256, 64), "teal").save(file, "PNG")
        prompt = render([{"role": "user", "content": text}]) if render else text
        return self.read(str(prompt), [file.getvalue()], 1, add_special_tokens=False)


def _within(image: Image.Image, area: int) -> Image.Image:
    if (scale := math.sqrt(area / (image.width * image.height))) >= 1:
        return image
    return image.resize((int(image.width * scale), int(image.height * scale)), Image.Resampling.LANCZOS)


def _encoded(image: Image.Image) -> str:
    """llama.cpp reads neither WebP nor EXIF, so it is given our pixels, and never the client's file."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
