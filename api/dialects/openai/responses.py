"""OpenAI's `/v1/responses` and its `compact`: the requests."""

from typing import Any, Literal, Self

import msgspec
from pydantic import Field
from starlette.requests import Request

from api.dialects.base import (
    Context,
    Dialect,
    Schema,
    json_constraint,
    reasoning_options,
    refusal,
    tiles_for,
)
from api.dialects.documents import Attached, Document, with_documents
from api.dialects.openai import responses_compaction as compaction
from api.dialects.openai.kept_responses import read_kept, take_up
from api.dialects.openai.responses_input import (
    MAX_ITEMS,
    AddedTools,
    CompactionTrigger,
    ConfigurationUpdate,
    InputImage,
    Items,
    Message,
    TextFormat,
    TextOptions,
    messages_of,
    parts_of,
    role_of,
)
from api.dialects.openai.responses_reply import (
    REPORTED_SAMPLING,
    CompactedResponse,
    CompactReply,
    ResponseEvent,
    ResponseObject,
    ResponseReply,
    refuse,
)
from api.dialects.openai.responses_tools import AllowedTools, Choice, Offers, Toolbox
from api.dialects.sampling import Reasoning, SamplingRequest
from api.http.budget import SMALL_BYTES
from shared.chunks import encode
from shared.errors import Code, RequestError
from shared.jobs import GenerateJob, Job, newest_user_turn
from shared.models.facts import Facts

# Open Responses' clients send this header. It settles the few points on which that standard and OpenAI disagree.
_STANDARD = "openresponses-version"
# What a reply repeats of its request.
_REPEATED = {"instructions", "metadata", "parallel_tool_calls", "previous_response_id", "store", "tool_choice"}
_REPEATED |= {"truncation", "max_tool_calls", "safety_identifier", "prompt_cache_key"}
_EFFORTS = {"minimal": "none", "max": "xhigh"} | {name: name for name in ("none", "low", "medium", "high", "xhigh")}


class ReasoningOptions(Reasoning):
    context: str = "auto"
    """`current_turn` leaves out the reasoning before the user's last message."""


class CacheOptions(Schema):
    prewarm: bool = False
    """Only fill the prefix cache, and generate nothing."""


class ResponseRequest(SamplingRequest):
    """Create a response. This is OpenAI's Responses API, which can keep a conversation on the server."""

    input: Items = []
    """The user's message as text, or the conversation as a list of items. An item with no `type` is a message, and an
    `item_reference` stands for the output of a kept response that has its `id`."""
    instructions: str | None = None
    """A system message for this request alone."""
    previous_response_id: str | None = Field(None, max_length=100)
    """Go on from this kept response: its conversation comes before `input`."""
    store: bool = True
    """Keep the response and its conversation for `--response-ttl`. An asynchronous job's is not kept."""
    n: Literal[1] = 1
    """A response has only one reply."""
    tools: Offers = []
    """The tools that the model may call. The client runs them."""
    tool_choice: Choice = "auto"
    """`auto` lets the model decide, `none` hides the tools, and `required` forces a call. An object forces one tool, or
    allows only some."""
    parallel_tool_calls: bool = True
    """False allows at most one call in a reply."""
    max_tool_calls: int | None = Field(None, ge=1, le=2**31)
    """The most calls in a reply. Any further ones are left out."""
    text: TextOptions = TextOptions()
    """The form of the answer."""
    reasoning: ReasoningOptions = ReasoningOptions()
    """How much the model thinks, and which earlier reasoning it is shown."""
    truncation: Literal["auto", "disabled"] = "disabled"
    """`auto` drops the oldest turns until the conversation fits the context. Otherwise one that is too long gets a
    400."""
    prompt_cache_options: CacheOptions = CacheOptions()
    """Settings for the prefix cache."""
    prompt_cache_key: str | None = None
    """It is only repeated in the reply, since every prefix is cached."""
    safety_identifier: str | None = None
    """It stands in for `user` if that is not given, and is repeated in the reply."""
    metadata: dict[str, Any] = {}
    """It is repeated in the reply. Its `user_id` stands in for `user` if nothing else names one."""
    include: list[str] = Field([], fail_fast=True)
    """It has no effect, except that `message.output_text.logprobs` gets a 400."""
    standard_version: str = Field("", alias=_STANDARD)
    """With any value, the reply follows Open Responses where that differs from OpenAI. It may be a header too."""

    not_honoured = SamplingRequest.not_honoured | dict.fromkeys(["background", "conversation", "prompt"], ())
    not_honoured |= {"context_management": ()}

    @classmethod
    async def read(cls, http: Request, max_bytes: int) -> dict[str, Any]:
        body = await super().read(http, max_bytes)
        return body | {_STANDARD: http.headers[_STANDARD]} if _STANDARD in http.headers else body

    @classmethod
    async def parse(cls, body: dict[str, Any], context: Context) -> tuple[Self, dict[str, Any]]:
        return await super().parse(await _with_referenced_items(body, context), context)

    @property
    def compacts(self) -> bool:
        return bool(self.input) and isinstance(self.input[-1], CompactionTrigger)

    def to_job(self, dialect: str) -> Job:
        if "message.output_text.logprobs" in self.include:
            raise refusal("include", "Baton gives log-probabilities only in chat and completions")
        for index, item in enumerate(self.input[:-1]):
            if isinstance(item, CompactionTrigger):
                raise refusal(f"input[{index}]", "A compaction_trigger must be the last item")
        added = [tool for item in self.input if isinstance(item, AddedTools) for tool in item.tools]
        tools = Toolbox(self.tools, added)
        messages = self._with_wanted_reasoning(messages_of(self.input, tools))
        if not (messages or self.previous_response_id):
            raise refusal("input", "Field required")
        given, rendering = self._format(), tools.rendering()
        rendering |= {"request": self._repeated(tools), "is_standard": bool(self.standard_version)}
        if self.compacts:
            messages.append({"role": "user", "content": compaction.INSTRUCTION})
            fields: dict[str, Any] = {"rendering": rendering | {"compacts": True}}
        else:
            fields = tools.job_fields(self.tool_choice, parallel=self.parallel_tool_calls and self.max_tool_calls != 1)
            fields |= {"rendering": rendering, "constraint": json_constraint("text.format", given.type, given.schema_)}
        if self.prompt_cache_options.prewarm:
            fields["max_tokens"] = 0
        return self._sampled(
            dialect,
            messages=([{"role": "system", "content": self.instructions}] if self.instructions else []) + messages,
            max_tiles=tiles_for(part.detail for *_, part in parts_of(self.input) if isinstance(part, InputImage)),
            **fields,
        )

    async def complete(self, job: Job, context: Context) -> Job:
        """The earlier conversation goes after this request's instructions."""
        if files := await context.share.run(self._files):
            job = await with_documents(job, self, files, context)
        job = await super().complete(job, context)
        assert isinstance(job, GenerateJob)
        facts = Facts.of(context.registry.cards.get(job.model, {})) or Facts()
        defaults = {name: value for name, value in facts.defaults.items() if name in REPORTED_SAMPLING}
        job = msgspec.structs.replace(job, rendering=job.rendering | {"defaults": defaults})
        if not self.previous_response_id:
            return job
        earlier, lead = await take_up(self.previous_response_id, context), bool(self.instructions)
        messages = self._with_wanted_reasoning([*job.messages[:lead], *earlier.messages, *job.messages[lead:]])
        return msgspec.structs.replace(job, messages=messages, images=earlier.images + job.images)

    def image_urls(self) -> list[tuple[str, str]]:
        images = [(number, part) for number, _, part in parts_of(self.input) if isinstance(part, InputImage)]
        return [(f"input[{number}]", image.image_url) for number, image in images]

    def template_options(self) -> dict[str, Any]:
        if (effort := self._updated_effort()) is None:
            return super().template_options()
        return reasoning_options(effort) | self.chat_template_kwargs

    def _files(self) -> list[Attached]:
        newest = None if self.compacts else newest_user_turn(list(map(role_of, self.input)))
        parts = parts_of(self.input)
        return [Attached(field, part, number == newest) for number, field, part in parts if isinstance(part, Document)]

    def _updates(self) -> list[ConfigurationUpdate]:
        """The newest first."""
        return [item for item in reversed(self.input) if isinstance(item, ConfigurationUpdate)]

    def _updated_effort(self) -> str | None:
        return next((update.reasoning.effort for update in self._updates() if update.reasoning.effort), None)

    def _format(self) -> TextFormat:
        return next((update.text for update in self._updates() if update.text), self.text).format

    def _with_wanted_reasoning(self, messages: list[Message]) -> list[Message]:
        if self.reasoning.context != "current_turn":
            return messages
        start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        earlier = [{key: value for key, value in one.items() if key != "reasoning_content"} for one in messages[:start]]
        return earlier + messages[start:]

    def _repeated(self, tools: Toolbox) -> dict[str, Any]:
        repeated, given = self.model_dump(include=_REPEATED), self._format()
        if isinstance(self.tool_choice, AllowedTools):
            repeated["tool_choice"]["tools"] = [one for one in repeated["tool_choice"]["tools"] if "name" in one]
        shape = given.model_dump(by_alias=True, include=None if given.type == "json_schema" else {"type"})
        if self.standard_version and "schema" in shape:
            shape["schema"] = None
        effort = _EFFORTS.get(self._updated_effort() or self.reasoning.effort or "")
        return repeated | {
            "tools": tools.repeated(),
            "text": {"format": shape, "verbosity": self.text.verbosity},
            "reasoning": {"effort": effort, "summary": None},
        }


class CompactRequest(ResponseRequest):
    """Compact a conversation. The model writes a summary, which the client sends as `input` in place of the
    conversation. The fields are those of `/v1/responses`, but the model is offered no tools and `text.format` has no
    effect."""

    stream: Literal[False] = False
    """This reply cannot be streamed."""

    @property
    def compacts(self) -> bool:
        return True


async def _with_referenced_items(body: dict[str, Any], context: Context) -> dict[str, Any]:
    """An item of an earlier reply may be given by its id alone, which holds its response's."""
    items, known = body.get("input"), dict[str, Any]()
    if not isinstance(items, list) or len(items) > MAX_ITEMS:
        return body
    items, size = list(items), 0
    for index, item in enumerate(items):
        if isinstance(item, dict) and _is_reference(item):
            if (item_id := str(item.get("id"))) not in known:
                kept = await read_kept(f"resp_{item_id.partition('_')[2][:32]}", context)
                known |= {one["id"]: (one, len(encode(one))) for one in kept.response["output"]}
            if item_id not in known:
                raise refusal(f"input[{index}].id", "Its response has no such item")
            items[index], item_size = known[item_id]
            if (size := size + item_size) > (limit := context.settings.max_body_bytes):
                message = f"input[{index}]: The items given by their ids come to over the limit of {limit} bytes."
                raise RequestError(Code.REQUEST_TOO_LARGE, message, f"input[{index}]")
    if size > SMALL_BYTES:
        await context.share.take(size)
    return body | {"input": items}


def _is_reference(item: dict[str, Any]) -> bool:
    return item["type"] == "item_reference" if item.get("type") else item.keys() - {"type"} == {"id"}


DIALECTS = (
    Dialect(
        "responses",
        "/v1/responses",
        ResponseRequest,
        ResponseReply,
        ResponseObject,
        ResponseEvent,
        other_paths=("/responses",),
        refuse=refuse,
        tag="Responses",
    ),
    Dialect(
        "responses_compact",
        "/v1/responses/compact",
        CompactRequest,
        CompactReply,
        CompactedResponse,
        other_paths=("/responses/compact",),
        tag="Responses",
    ),
)
