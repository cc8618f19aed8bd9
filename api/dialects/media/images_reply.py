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
    image_tokens: int


class ImageUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    total_tokens: int


class ImageData(TypedDict):
    seed: int
    # Bytes are sent as base64.
    b64_json: NotRequired[bytes]
    url: NotRequired[str]


class Images(TypedDict):
    created: int
    model: str
    size: str
    background: Literal["opaque"]
    output_format: ImageFormat
    data: list[ImageData]
    usage: ImageUsage


class ImageProgress(TypedDict):
    image_index: int
    step: int
    steps: int


class ImageEvent(TypedDict, total=False):
    type: str
    image_index: int
    step: int
    steps: int
    b64_json: bytes
    created_at: int
    size: str
    quality: Literal["auto"]
    background: Literal["opaque"]
    output_format: ImageFormat
    partial_image_index: int
    seed: int
    usage: ImageUsage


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
