"""What a dialect consists of, and the parts of a request that dialects have in common."""

import hashlib
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import CoreSchema
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from api.http.body import Share, read_form, read_json, share_of, too_large, validate
from api.http.body import refusal as refusal
from api.http.budget import SMALL_BYTES
from api.http.errors import ErrorBody, error_response
from api.http.images import with_images
from api.results import Result
from shared.api_keys import ApiKey
from shared.blobs import Blob
from shared.chunks import Chunk, Tally, encode
from shared.errors import Failure
from shared.jobs import Constraint, GenerateJob, J, Job, PromptJob, Tool
from shared.models.registry import Registry
from shared.redis.link import Link
from shared.settings import GatewaySettings

MAX_TOOLS = 512
SSE = "text/event-stream; charset=utf-8"
LARGEST_INT = 2**31 - 1

# Any limit beyond the context means the same, so a huge one is cut to what JSON and Lua carry exactly.
Count = Annotated[int, BeforeValidator(lambda value: min(value, LARGEST_INT) if type(value) is int else value)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
StopString = Annotated[str, Field(max_length=1024)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


def _as_upload(given: object) -> Blob:
    if not isinstance(given, Blob):
        raise ValueError("Input should be a file")
    return given


Upload = Annotated[Blob, PlainValidator(_as_upload), WithJsonSchema({"type": "string", "format": "binary"})]


class Context(NamedTuple):
    """What a dialect needs for storage of its own, and for work on a large request."""

    link: Link
    settings: GatewaySettings
    api_key: ApiKey
    share: Share
    registry: Registry


class Schema(BaseModel):
    """Types are strict, but for 2.0, which JSON does not tell from 2. Unknown fields are hints, and null is absent."""

    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _take_as_meant(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: int(value) if type(value) is float and value.is_integer() else value
            for name, value in data.items()
            if value is not None
        }


class GenerationRequest(Schema, ABC):
    model: str
    """The model to use: one of the names in `/v1/models`."""
    stream: bool = False
    """Send the reply in pieces, as it is made."""

    media_type: ClassVar[str] = "application/json"
    # Fields that would change the answer and that Baton cannot honour, with the values of each that ask for nothing.
    # A subclass that declares one of them honours it.
    not_honoured: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_honoured(cls, data: Any) -> Any:
        for field in sorted(data.keys() & cls.not_honoured.keys()) if isinstance(data, dict) else ():
            value, harmless = data[field], cls.not_honoured[field]
            if value is not None and field not in cls.model_fields and (value not in harmless if harmless else value):
                raise refusal(field, "Baton does not support this, as it was set")
        return data

    @classmethod
    async def read(cls, http: Request, max_bytes: int) -> dict[str, Any]:
        return await read_json(http, max_bytes, cls)

    @classmethod
    async def parse(cls, body: dict[str, Any], context: Context) -> tuple[Self, dict[str, Any]]:
        """The request, and the body that it was validated from: a dialect may first resolve references in that."""
        return await context.share.run(validate, cls, body), body

    @abstractmethod
    def to_job(self, dialect: str) -> Job: ...

    def reply_without_job(self) -> object | None:
        """The reply, if the request asks nothing of a worker."""
        return None

    async def complete(self, job: Job, context: Context) -> Job:
        """Add what is costly to fetch. This is called only once the caller is known to be allowed the model."""
        if not (urls := await context.share.run(self.image_urls)):
            return job
        assert isinstance(job, PromptJob)
        return await with_images(job, urls, context.settings, context.share)

    def image_urls(self) -> list[tuple[str, str]]:
        """The job's images in order, each as the field that it came in and its URL."""
        return []

    def _job(self, dialect: str, seed: int | None = None, **payload: Any) -> GenerateJob:
        return self._job_of(GenerateJob, dialect, seed, **payload)

    def _job_of(self, kind: type[J], dialect: str, seed: int | None = None, **payload: Any) -> J:
        return kind(
            model=self.model,
            dialect=dialect,
            created=int(time.time()),
            # Fixed here, so that a worker that takes over draws what the first one would have.
            seed=secrets.randbits(48) if seed is None else seed,
            is_seeded=seed is not None,
            is_streamed=self.stream,
            **payload,
        )


class FormRequest(GenerationRequest):
    """A request that comes as a form. A field of type `Upload` takes a file, and a list takes every value of a name.
    OpenAI's clients write a list's name as `name[]`, and an object's members as `name[member]`."""

    model_config = ConfigDict(strict=False)  # A form's numbers and booleans are text.
    media_type = "multipart/form-data"
    max_files: ClassVar[int] = 16

    @classmethod
    def size_limit(cls, settings: GatewaySettings) -> int:
        """The most bytes that its files may add up to."""
        return settings.max_body_bytes

    @classmethod
    async def read(cls, http: Request, max_bytes: int) -> dict[str, Any]:
        share = share_of(http)
        limit = cls.size_limit(share.lanes.settings) if share.lanes else max_bytes
        async with read_form(http, limit, max_files=cls.max_files, max_fields=64) as form:
            body: dict[str, Any] = {}
            if (size := sum(one.size or 0 for _, one in form.multi_items() if not isinstance(one, str))) > limit:
                raise too_large(limit)
            if size > SMALL_BYTES:
                await share.take(size, is_form=True)
            for name, one in form.multi_items():
                cls._put(body, name, one if isinstance(one, str) else await share.run(Blob.of, await one.read()))
            return body

    @classmethod
    def _put(cls, body: dict[str, Any], written: str, value: str | Blob) -> None:
        name, bracket, member = written.removesuffix("]").partition("[")
        field = cls.model_fields.get(name)
        if member:
            if isinstance(members := body.setdefault(name, {}), dict):
                members[member] = value
                return
        elif bracket or (field and get_origin(field.annotation) is list):
            if isinstance(values := body.setdefault(name, []), list):
                values.append(value)
                return
        elif not (field and name in body):
            body[name] = value
            return
        raise refusal(name[:64], "It is given more than once")


class Function(Schema):
    name: ToolName
    """The name that the model calls it by."""
    description: str = ""
    """What it does, and when to use it. The model reads this."""
    parameters: dict[str, Any] = {}
    """A JSON Schema of its arguments. Unset: it takes none."""
    strict: bool = False
    """Hold its arguments to the schema even when the call is not forced."""

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or {"type": "object", "properties": {}}, self.strict)


class JsonSchema(Schema):
    name: str = ""
    """A label for the schema. It has no effect on the reply."""
    schema_: dict[str, Any] = Field({}, alias="schema")
    """The JSON Schema that the reply must fit."""
    strict: bool = False
    """It has no effect: the schema is always enforced."""


def tool_fields(
    tools: list[Tool],
    choice: Literal["auto", "none", "required"],
    *,
    parallel: bool,
    forced: str | None = None,
    allowed: Collection[str] | None = None,
) -> dict[str, Any]:
    """The model is shown only the `allowed` ones."""
    tools = [tool for tool in tools if allowed is None or tool.name in allowed]
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise refusal("tools", f"Two are called {max(names, key=names.count)}")
    if forced is not None and forced not in names:
        raise refusal("tool_choice", f"There is no tool called {forced[:128] or '(none given)'}")
    if choice == "required" and not tools:
        raise refusal("tool_choice", "It needs tools")
    if choice == "none":
        return {}
    return {"tools": tools, "tool_choice": choice, "forced_tool": forced, "parallel_calls": parallel}


def json_constraint(field: str, kind: str, schema: dict[str, Any]) -> Constraint | None:
    """`kind` is the `type` of one of OpenAI's or Anthropic's formats."""
    return (
        None if kind == "text" else Constraint(field, "json", schema if kind == "json_schema" else {"type": "object"})
    )


def call_message(calls: list[tuple[str, str, str]]) -> dict[str, Any]:
    """The part of an assistant's message that holds calls, each given as id, name and arguments."""
    shaped = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
        for call_id, name, text in calls
    ]
    return {"tool_calls": shaped} if calls else {}


def reasoning_options(effort: str | None) -> dict[str, Any]:
    """The variables by which chat templates are told how much to think."""
    if effort in ("none", "minimal"):
        return {"enable_thinking": False, "reasoning_effort": "low"}
    return {"reasoning_effort": effort} if effort else {}


class _OrText(BeforeValidator):
    """Its schema is that of the field's own type, or a string."""

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


def text_as_part(kind: str) -> BeforeValidator:
    """For a list of parts that may be given as one string."""

    def as_parts(content: object) -> object:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of parts")
        return [{"type": kind, "text": content}] if isinstance(content, str) else content

    return _OrText(as_parts)


def as_json(value: object) -> str:
    """For a model to read. Text is left as it is."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def one_line(payload: object) -> bytes:
    data = encode(payload)
    if not data.isascii():
        # Legal in JSON and in SSE, but clients that use str.splitlines would break the event at them.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def data_event(payload: object) -> bytes:
    return b"data: %b\n\n" % one_line(payload)


def as_content(parts: list[str | None]) -> str | list[dict[str, str]]:
    """A message's content as a job holds it. None stands for an image."""
    if None not in parts:
        return "\n".join(map(str, parts))
    return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]


def tiles_for(details: Iterable[str]) -> int | None:
    """If every image of a request asks for low detail, none is cut into tiles."""
    return 1 if set(details) == {"low"} else None


class Reply(ABC):
    """Renders one job."""

    call_prefix: ClassVar[str] = "call_"
    # The reply's id is this and its job's.
    id_prefix: ClassVar[str] = ""
    # The content type, if `whole` gives bytes. Anything else that it gives is sent as JSON.
    file_type = "application/octet-stream"

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        """`request` is given only if the reply is to be streamed."""
        self.job_id, self.job = job_id, job

    @property
    def id(self) -> str:
        return self.id_prefix + self.job_id

    @abstractmethod
    def whole(self, result: Result) -> object: ...

    def call_id(self, choice: int, call: int) -> str:
        """The same on any gateway, whichever worker wrote the call."""
        return self.call_prefix + hashlib.sha256(f"{self.job_id} {choice} {call}".encode()).hexdigest()[:24]

    async def keep(self, context: Context) -> None:  # noqa: B027
        """Store what later requests may refer to. This is called once the reply has been rendered to its end."""


class StreamedReply(Reply):
    """Renders one job, either whole or as a stream."""

    media_type: ClassVar[str] = SSE
    # No blank line follows a comment: once a stream has had an `id:`, OpenAI's client takes one for an empty event.
    keep_alive: bytes = b": keep-alive\n"

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        super().__init__(job_id, job, request)
        self.tally = Tally(job.choices_per_prompt)

    @abstractmethod
    def events(self, chunk: Chunk) -> list[bytes]:
        """Server-sent events for the next chunk. The same chunks must always give the same events."""

    def idle(self) -> bytes:
        """A keep-alive for a stream that cannot be resumed, which may therefore take a place among its events."""
        return self.keep_alive

    @abstractmethod
    def end(self, error: Failure | None) -> bytes:
        """What closes the stream."""

    def end_with_timings(self, error: Failure | None, timings: dict[str, Any]) -> bytes:
        """For `Prefer: timings`. They are a comment, since they differ between requests for the same events."""
        return (b": timings %b\n" % one_line(timings) if self.media_type == SSE else b"") + self.end(error)


def _as_openai(failure: Failure, _request: Headers, headers: dict[str, str]) -> Response:
    return error_response(failure, headers)


@dataclass(frozen=True)
class Dialect:
    # Stored with each job, so it never changes.
    name: str
    path: str
    request: type[GenerationRequest]
    reply: type[Reply]
    reply_schema: type
    event_schema: type | None = None
    other_paths: tuple[str, ...] = ()
    # (failure, the request's headers, the reply's headers)
    refuse: Callable[[Failure, Headers, dict[str, str]], Response] = _as_openai
    # Of what `refuse` gives.
    error_schema: type = ErrorBody
    # Of an error that comes under status 200, if the dialect has such.
    error_reply_schema: type | None = None
    # Its section of the reference. There its request's docstring describes it, with the first sentence as a title.
    tag: str = "Text"
