"""Pictures as OpenAI sends them: whole, or as a stream with previews."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NotRequired

from typing_extensions import TypedDict

from api.dialects.base import Context, StreamedReply, data_event
from api.dialects.media.image_links import ImageLink
from api.http.errors import error_body
from api.http.large_replies import lazily
from api.results import Result
from shared.chunks import Chunk, Delta
from shared.errors import Failure
from shared.jobs import Job
from shared.media.images import DrawJob, ImageFormat, Picture, Preview, Size, Step, records_of


class InputTokens(TypedDict):
    text_tokens: int
    """One for every four characters of the prompts."""
    image_tokens: int
    """One for every 256 pixels that were edited."""


class ImageUsage(TypedDict):
    input_tokens: int
    """Those of the prompts and of the picture that was edited."""
    input_tokens_details: InputTokens
    """The two apart."""
    output_tokens: int
    """One for every 256 pixels that were drawn."""
    total_tokens: int
    """Input and output together."""


class ImageData(TypedDict):
    seed: int
    """The seed that this picture was drawn from."""
    b64_json: NotRequired[bytes]
    """The file. Its bytes are sent as base64."""
    url: NotRequired[str]
    """A link to the file, which works for `--result-ttl` and needs no key."""


class Images(TypedDict):
    created: int
    """When the request arrived, in Unix time."""
    model: str
    """The model that drew them."""
    size: str
    """`WIDTHxHEIGHT` in pixels."""
    background: Literal["opaque"]
    """No picture is transparent."""
    output_format: ImageFormat
    """The kind of file."""
    data: list[ImageData]
    """The pictures."""
    usage: ImageUsage
    """What the request counts as, in tokens."""


class ImageProgress(TypedDict):
    image_index: int
    """The picture that is being drawn, from 0."""
    step: int
    """The steps that are done."""
    steps: int
    """The steps that it takes in all."""


class ImageEvent(TypedDict, total=False):
    type: str
    """It ends in `.progress`, `.partial_image` or `.completed`."""
    image_index: int
    """The picture that this is about, from 0."""
    step: int
    """The steps that are done."""
    steps: int
    """The steps that it takes in all."""
    b64_json: bytes
    """The preview or the picture, in base64."""
    created_at: int
    """When the request arrived, in Unix time."""
    size: str
    """`WIDTHxHEIGHT` in pixels."""
    quality: Literal["auto"]
    """Always `auto`."""
    background: Literal["opaque"]
    """No picture is transparent."""
    output_format: ImageFormat
    """The kind of file."""
    partial_image_index: int
    """The preview's number, from 0."""
    seed: int
    """The seed that this picture was drawn from."""
    usage: ImageUsage
    """The total so far."""


def progress_of(deltas: Iterable[Delta]) -> ImageProgress | None:
    steps = [record for record, _ in records_of(deltas) if isinstance(record, Step)]
    return _progress(steps[-1]) if steps else None


def _progress(step: Step) -> ImageProgress:
    return {"image_index": step.index, "step": step.step, "steps": step.steps}


class ImagesReply(StreamedReply):
    event_prefix: ClassVar[str] = "image_generation"
    job: DrawJob

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        super().__init__(job_id, job, request)
        self._linked: list[tuple[ImageLink, bytes]] = []
        self._output_tokens = 0

    def whole(self, result: Result) -> Images:
        pictures = [(record, file) for record, file in records_of(result.deltas) if isinstance(record, Picture)]
        data, first = [self._data(*picture) for picture in pictures], pictures[0][0]
        return {
            "created": self.job.created,
            "model": self.job.name,
            "size": str(first.size),
            "background": "opaque",
            "output_format": self.job.output_format,
            # Ten pictures are tens of megabytes, which would hold up other replies if they were encoded at once.
            "data": lazily(lambda: iter(data)) if len(data) > 1 else data,
            "usage": _usage(result.tally.prompt_tokens, first.image_tokens, result.tally.completion_tokens),
        }

    async def keep(self, context: Context) -> None:
        for link, file in self._linked:
            await link.keep(file, context)

    def events(self, chunk: Chunk) -> list[bytes]:
        self.tally.count(chunk)
        events = []
        for record, file in records_of(chunk.choices):
            if isinstance(record, Picture):
                self._output_tokens += record.size.tokens
                usage = _usage(self.tally.prompt_tokens, record.image_tokens, self._output_tokens)
                fields = self._file(record.index, record.size, file) | {"seed": record.seed, "usage": usage}
                events.append(self._event("completed", fields))
            elif isinstance(record, Preview):
                fields = self._file(record.index, record.size, file) | {"partial_image_index": record.number}
                events.append(self._event("partial_image", fields))
            elif self.job.rendering.get("progress"):
                events.append(self._event("progress", _progress(record)))
        return events

    def end(self, error: Failure | None) -> bytes:
        return b"event: error\n" + data_event({"type": "error", **error_body(error)}) if error else b""

    def _data(self, picture: Picture, file: bytes) -> ImageData:
        data: ImageData = {"seed": picture.seed}
        rendering = self.job.rendering
        if rendering["format"] != "url":
            data["b64_json"] = file
        if rendering["format"] != "b64_json":
            link = ImageLink.of(rendering["secret"], picture.index, self.job.output_format)
            self._linked.append((link, file))
            data["url"] = link.url(rendering["origin"])
        return data

    def _file(self, index: int, size: Size, file: bytes) -> ImageEvent:
        return {
            "image_index": index,
            "created_at": self.job.created,
            "size": str(size),
            "quality": "auto",
            "background": "opaque",
            "output_format": self.job.output_format,
            "b64_json": file,
        }

    def _event(self, kind: str, fields: ImageEvent | ImageProgress) -> bytes:
        name = f"{self.event_prefix}.{kind}"
        return f"event: {name}\n".encode() + data_event({"type": name, **fields})


class EditsReply(ImagesReply):
    event_prefix = "image_edit"


def _usage(input_tokens: int, image_tokens: int, output_tokens: int) -> ImageUsage:
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"text_tokens": input_tokens - image_tokens, "image_tokens": image_tokens},
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
