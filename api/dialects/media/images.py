"""OpenAI's routes for drawing and editing pictures, with what LocalAI adds to them."""

import secrets
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator, PrivateAttr, WithJsonSchema
from starlette.requests import Request

from api.dialects.base import Context, Dialect, FormRequest, GenerationRequest, refusal
from api.dialects.media.image_links import link_routes
from api.dialects.media.images_reply import EditsReply, ImageEvent, Images, ImagesReply
from api.http.body import read_json
from api.http.images import read_files
from shared.blobs import Blob
from shared.jobs import Job
from shared.media.images import DrawJob, ImageFormat, Size

MAX_PICTURES = 10
MAX_STEPS = 200
MAX_CHARACTERS = 32_000
_ARRIVAL = "arrival"

routes = link_routes


def _as_source(given: object) -> Blob | str:
    if isinstance(given, dict):
        if given.get("file_id"):
            raise ValueError("Baton does not take a file_id here; send the image itself")
        given = given.get("image_url")
    if not isinstance(given, Blob | str):
        raise ValueError("Input should be a file, a URL or an object with an image_url")
    return given


# An upload, or a URL that has yet to be read.
Source = Annotated[Blob | str, PlainValidator(_as_source), WithJsonSchema({"type": "string", "format": "binary"})]
Sources = Annotated[list[Source], BeforeValidator(lambda given: given if isinstance(given, list) else [given])]


class Arrival(NamedTuple):
    """Where a request came in."""

    origin: str = ""
    is_localai_route: bool = False

    @classmethod
    def of(cls, http: Request) -> "Arrival":
        scheme = "https" if http.headers.get("x-forwarded-proto") == "https" else http.url.scheme
        path = http.scope["path"]
        return cls(f"{scheme}://{http.url.netloc}", not path.startswith("/v1/") or path.endswith("/inpainting"))


class ImageRequest(GenerationRequest):
    """What drawing and editing have in common."""

    model: str = ""
    """One of the names in `/v1/models`. It may be left out if only one model draws."""
    stream: bool = False
    """Send previews and finished pictures as server-sent events."""
    prompt: str = Field(min_length=1, max_length=MAX_CHARACTERS)
    """What to draw. The model reads only as much as fits its text encoder."""
    negative_prompt: str | None = Field(None, max_length=MAX_CHARACTERS)
    """What to keep out of the picture. Unset: whatever follows a vertical bar in the prompt."""
    n: int = Field(1, ge=1, le=MAX_PICTURES)
    """How many pictures to draw."""
    size: str = "auto"
    """`WIDTHxHEIGHT` in pixels, or `auto` for the model's own."""
    seed: int = Field(-1, ge=-1, lt=2**63)
    """Picture k is drawn from seed + k. -1 is random."""
    steps: int | None = Field(
        None, ge=1, le=MAX_STEPS, validation_alias=AliasChoices("steps", "step", "num_inference_steps")
    )
    """How many denoising steps to take. Unset: the model's default."""
    guidance: float | None = Field(
        None, ge=0, le=100, validation_alias=AliasChoices("guidance", "guidance_scale", "cfg_scale")
    )
    """How closely to follow the prompt. Unset: the model's default."""
    strength: float | None = Field(None, gt=0, le=1)
    """How far to depart from the picture that is edited. It needs such a picture."""
    output_format: ImageFormat = "png"
    """The kind of file."""
    output_compression: int = Field(100, ge=0, le=100)
    """The quality of a JPEG or WebP file."""
    response_format: Literal["b64_json", "url"] | None = None
    """`b64_json` puts each picture in the reply, and `url` gives a link that needs no key. Unset: `b64_json`, or both
    for LocalAI's routes and models."""
    partial_images: int = Field(0, ge=0, le=3)
    """How many previews of each picture a stream has."""
    progress: bool = False
    """Give a stream an event for each step."""

    not_honoured = {"background": ("auto", "opaque"), "markup": (), "previous_request_id": (), "ref_images": ()}
    _arrival: Arrival = PrivateAttr(Arrival())

    @classmethod
    async def read(cls, http: Request, max_bytes: int) -> dict[str, Any]:
        is_form = http.headers.get("content-type", "").startswith(cls.media_type)
        body = await (super().read(http, max_bytes) if is_form else read_json(http, max_bytes))
        return body | {_ARRIVAL: Arrival.of(http)}

    @classmethod
    async def parse(cls, body: dict[str, Any], context: Context) -> tuple[Self, dict[str, Any]]:
        # It is kept out of the body, as a request with an Idempotency-Key is the same one on any gateway.
        arrival = body.pop(_ARRIVAL, None)
        request, body = await super().parse(body, context)
        request._arrival = arrival if isinstance(arrival, Arrival) else Arrival()
        return request, body

    def sources(self) -> list[tuple[str, Blob | str]]:
        """The image to edit, and then its mask, each with the field that it came in."""
        return []

    def to_job(self, dialect: str) -> Job:
        prompt, negative = self.prompt, self.negative_prompt
        if negative is None and "|" in prompt:
            prompt, _, negative = map(str.strip, prompt.partition("|"))
        if not prompt.strip():
            raise refusal("prompt", "It says nothing to draw")
        if not self.sources() and self.strength:
            raise refusal("strength", "It needs an image to start from")
        if self.stream and self.response_format == "url":
            raise refusal("response_format", "A stream's pictures come as b64_json")
        return self._job_of(
            DrawJob,
            dialect,
            None if self.seed < 0 else self.seed,
            prompt=prompt,
            negative_prompt=negative,
            n=self.n,
            size=self._size(),
            steps=self.steps,
            guidance=self.guidance,
            strength=self.strength,
            output_format=self.output_format,
            output_quality=self.output_compression,
            partial_images=self.partial_images if self.stream else 0,
        )

    async def complete(self, job: Job, context: Context) -> Job:
        assert isinstance(job, DrawJob)
        card = context.registry.cards.get(job.model, {})
        if job.size and "max_output_pixels" in card:
            job.size.check(int(card["size_multiple"]), int(card["max_output_pixels"]))
        files = await read_files(self.sources(), context.settings, context.share)
        rendering = {
            "format": self.response_format or await self._usual_format(job, context),
            "origin": self._arrival.origin,
            "secret": secrets.token_hex(16),
            "progress": self.progress,
        }
        return msgspec.structs.replace(job, rendering=rendering, **dict(zip(("image", "mask"), files, strict=False)))

    async def _usual_format(self, job: Job, context: Context) -> str:
        """LocalAI's clients expect a URL. Others get none unasked, since each keeps its picture in Redis."""
        if self._arrival.is_localai_route:
            return "both"
        definition = (await context.registry.definitions.read()).get(job.model)
        return "both" if definition and definition.spec.localai is not None else "b64_json"

    def _size(self) -> Size | None:
        if self.size in ("auto", ""):
            return None
        sides = self.size.split("x")
        if len(sides) != 2 or not all(side.isascii() and side.isdigit() and len(side) <= 5 for side in sides):
            raise refusal("size", "It must be auto, or a width and a height such as 512x512")
        return Size.parse(self.size)


def _only(field: str, images: list[Blob | str]) -> list[tuple[str, Blob | str]]:
    if len(images) > 1:
        raise refusal(field, f"Baton edits one image at a time, and this request has {len(images)}")
    return [(field, image) for image in images]


class ImageGenerationRequest(ImageRequest):
    """Draw a picture. This is OpenAI's Images API. `quality`, `style` and `moderation` are accepted and have no
    effect."""

    file: Sources = []
    """A picture to start from, in base64 or as a URL, as LocalAI takes it."""
    files: Sources = []
    """Another name for `file`. Only one picture may be given."""

    def sources(self) -> list[tuple[str, Blob | str]]:
        return _only("files" if self.files else "file", [one for one in self.file + self.files if one])


class ImageEditRequest(ImageRequest, FormRequest):
    """Edit a picture. Send a form, or JSON with each picture as an object that has an `image_url`."""

    image: Sources = []
    """The picture to edit. Only one may be given."""
    images: Sources = []
    """In a JSON body, in place of `image`: a list of one object with an `image_url`."""
    mask: Source | None = None
    """A picture of the same size that is transparent, or else white, where the image is to be redrawn."""

    def sources(self) -> list[tuple[str, Blob | str]]:
        if not (image := _only("images" if self.images else "image", self.image + self.images)):
            raise refusal("image", "There is none to edit")
        return image if self.mask is None else [*image, ("mask", self.mask)]


class InpaintingRequest(ImageEditRequest):
    """Redraw part of a picture. This is LocalAI's route for an edit that has a mask."""

    mask: Source
    """A picture of the same size that is transparent, or else white, where the image is to be redrawn."""


def _dialect(name: str, route: str, request: type[ImageRequest], reply: type[ImagesReply]) -> Dialect:
    return Dialect(name, f"/v1/images/{route}", request, reply, Images, ImageEvent, (f"/images/{route}",), tag="Images")


DIALECTS = (
    _dialect("image_generation", "generations", ImageGenerationRequest, ImagesReply),
    _dialect("image_edit", "edits", ImageEditRequest, EditsReply),
    _dialect("inpainting", "inpainting", InpaintingRequest, EditsReply),
)
