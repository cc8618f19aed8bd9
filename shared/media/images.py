"""The job that draws pictures, and the records in which a worker reports them."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from shared.blobs import Blob
from shared.chunks import Delta
from shared.errors import Code, RequestError
from shared.jobs import Job

ImageFormat = Literal["png", "jpeg", "webp"]

PIXELS_PER_TOKEN = 256
_USUAL_PIXELS = 1024 * 1024
_USUAL_STEPS = 30
_LONGEST_SIDE = 16383  # WebP's.


class Size(NamedTuple):
    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> "Size":
        return cls(*map(int, text.split("x")))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def pixels(self) -> int:
        return self.width * self.height

    @property
    def tokens(self) -> int:
        return -(-self.pixels // PIXELS_PER_TOKEN)

    def check(self, multiple: int, max_pixels: int) -> None:
        if self.pixels > max_pixels:
            problem = f"{self} is {self.pixels} pixels, over the limit of {max_pixels} (--max-output-pixels)"
        elif max(self) > _LONGEST_SIDE:
            problem = f"A side may have {_LONGEST_SIDE} pixels at most"
        elif not self.pixels or self.width % multiple or self.height % multiple:
            problem = f"This model cannot draw {self}; each side must be a positive multiple of {multiple}"
        else:
            return
        raise RequestError(Code.INVALID_REQUEST, f"size: {problem}.", "size")


class DrawJob(Job, frozen=True, kw_only=True):
    """Its one choice draws `n` pictures in turn. None leaves a value to the model."""

    kind = "draw"

    prompt: str
    negative_prompt: str | None = None
    n: int = 1
    size: Size | None = None
    steps: int | None = None
    guidance: float | None = None
    # The picture to start from, the part of it to redraw, and how far to depart from it.
    image: Blob | None = None
    mask: Blob | None = None
    strength: float | None = None
    output_format: ImageFormat = "png"
    # Of a JPEG or WebP file, from 0 to 100.
    output_quality: int = 100
    # How many previews to send of each picture.
    partial_images: int = 0

    @property
    def work(self) -> int:
        size = self.size.pixels if self.size else _USUAL_PIXELS
        return self.n * size * (self.steps or _USUAL_STEPS) // (PIXELS_PER_TOKEN * _USUAL_STEPS)


class Step(msgspec.Struct, tag="step"):
    """Picture `index` has had `step` of its `steps`."""

    index: int
    step: int
    steps: int


class Preview(msgspec.Struct, tag="preview"):
    index: int
    number: int
    size: Size


class Picture(msgspec.Struct, tag="picture"):
    index: int
    size: Size
    seed: int
    # How many of the job's prompt tokens stand for the image that it edits.
    image_tokens: int = 0


Record = Step | Preview | Picture


def as_part(record: Record) -> dict[str, Any]:
    part: dict[str, Any] = msgspec.to_builtins(record)
    return part


def records_of(deltas: Iterable[Delta]) -> Iterator[tuple[Record, bytes]]:
    """Each with its file. A delta has a blob for every record that is not a step, in the same order."""
    for delta in deltas:
        blobs = iter(delta.blobs)
        for record in msgspec.convert(delta.parts, list[Record]):
            yield record, b"" if isinstance(record, Step) else next(blobs).data
