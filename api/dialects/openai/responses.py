"""OpenAI's `/v1/responses`: the request."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import AliasChoices, BeforeValidator, Field

from api.dialects.base import (
    MAX_TOOLS,
    Context,
    Dialect,
    Function,
    JsonSchema,
    Schema,
    as_content,
    call_message,
    json_constraint,
    refusal,
    text_as_part,
    tiles_for,
    tool_fields,
)
from api.dialects.openai.kept_responses import read_kept, take_up
from api.dialects.openai.responses_reply import ResponseEvent, ResponseObject, ResponseReply, refuse
from api.dialects.sampling import SamplingRequest
from shared.jobs import GenerateJob, Job

_MAX_ITEMS = 8192
# What a reply repeats of its request.
_REPEATED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"}
_REPEATED |= {"temperature", "top_p", "tool_choice", "tools", "text", "reasoning"}


class InputText(Schema):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "refusal"]
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))


class InputImage(Schema):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


Content = Annotated[
    list[Annotated[InputText | InputImage, Field(discriminator="type")]],
    Field(max_length=1024, fail_fast=True),
    text_as_part("input_text"),
]


class MessageItem(Schema):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Schema):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class OutputItem(Schema):
    type: Literal["function_call_output"]
    call_id: str
    content: Content = Field(alias="output")


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: Content = []


def _as_items(given: object) -> object:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | one if isinstance(one, dict) else one for one in items]


Item = Annotated[MessageItem | CallItem | OutputItem | ReasoningItem, Field(discriminator="type")]


class FunctionTool(Function):
    type: Literal["function"]


class Namespace(Schema):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[FunctionTool] = Field(max_length=MAX_TOOLS)


class WebSearch(Schema):
    """Coding agents offer it unasked. The model is not told of it."""

    type: Literal["web_search", "web_search_preview", "web_search_2025_08_26", "web_search_preview_2025_03_11"]


class NamedChoice(Schema):
    type: Literal["function"]
    name: str


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice | WebSearch] = Field(max_length=MAX_TOOLS)


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class ResponseRequest(SamplingRequest):
    input: Annotated[
        list[Item],
        Field(max_length=_MAX_ITEMS, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=100)
    store: bool = Field(True, description="Keep the response, and its conversation, for --response-ttl.")
    n: Literal[1] = 1
    tools: list[Annotated[FunctionTool | Namespace | WebSearch, Field(discriminator="type")]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    metadata: dict[str, Any] = {}
    include: list[str] = Field([], fail_fast=True)

    not_honoured = SamplingRequest.not_honoured | dict.fromkeys(["background", "conversation", "prompt"], ())
    not_honoured |= {"context_management": ()}

    @classmethod
    async def parse(cls, body: dict[str, Any], context: Context) -> tuple[Self, dict[str, Any]]:
        return await super().parse(await _with_referenced_items(body, context), context)

    async def complete(self, job: Job, context: Context) -> Job:
        """The earlier conversation goes after this request's instructions."""
        job = await super().complete(job, context)
        if not self.previous_response_id:
            return job
        assert isinstance(job, GenerateJob)
        earlier, lead = await take_up(self.previous_response_id, context), bool(self.instructions)
        messages = [*job.messages[:lead], *earlier.messages, *job.messages[lead:]]
        return msgspec.structs.replace(job, messages=messages, images=earlier.images + job.images)

    def to_job(self, dialect: str) -> Job:
        if not (messages := self._messages()) and not self.previous_response_id:
            raise refusal("input", "Field required")
        if "message.output_text.logprobs" in self.include:
            raise refusal("include", "Baton gives log-probabilities only in chat and completions")
        shown, given = self._shown_names(), self.text.format
        repeated = self.model_dump(include=_REPEATED, by_alias=True)
        if given.type != "json_schema":
            repeated["text"] = {"format": {"type": given.type}}
        return self._sampled(
            dialect,
            messages=([{"role": "system", "content": self.instructions}] if self.instructions else []) + messages,
            constraint=json_constraint("text.format", given.type, given.schema_),
            rendering={"request": repeated, "namespaces": {name: pair for pair, name in shown.items()}},
            max_tiles=tiles_for(image.detail for _, image in self._images()),
            **self._tools(shown),
        )

    def image_urls(self) -> list[tuple[str, str]]:
        return [(field, image.image_url) for field, image in self._images()]

    def _images(self) -> list[tuple[str, InputImage]]:
        return [
            (f"input[{index}]", part)
            for index, item in enumerate(self.input)
            if isinstance(item, MessageItem | OutputItem)
            for part in item.content
            if isinstance(part, InputImage)
        ]

    def _tools(self, shown: dict[tuple[str, str], str]) -> dict[str, Any]:
        functions = [tool for tool in self.tools if isinstance(tool, FunctionTool)]
        functions += [tool.model_copy(update={"name": shown[group, tool.name]}) for group, tool in self._grouped()]
        tools, choice, parallel = [one.to_tool() for one in functions], self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedChoice):
            return tool_fields(tools, "required", parallel=parallel, forced=choice.name)
        if isinstance(choice, AllowedTools):
            allowed = {tool.name for tool in choice.tools if isinstance(tool, NamedChoice)}
            return tool_fields(tools, choice.mode, parallel=parallel, allowed=allowed)
        return tool_fields(tools, choice, parallel=parallel)

    def _grouped(self) -> list[tuple[str, FunctionTool]]:
        return [(group.name, tool) for group in self.tools if isinstance(group, Namespace) for tool in group.tools]

    def _shown_names(self) -> dict[tuple[str, str], str]:
        """What the model knows each tool of a namespace as. Two namespaces may use the same name."""
        uses = Counter(tool.name for tool in self.tools if isinstance(tool, FunctionTool))
        uses.update(tool.name for _, tool in self._grouped())
        return {
            (group, tool.name): f"{group}.{tool.name}" if uses[tool.name] > 1 else tool.name
            for group, tool in self._grouped()
        }

    def _messages(self) -> list[dict[str, Any]]:
        """One turn of the assistant's may be several items: its reasoning, its text and each of its calls."""
        messages: list[dict[str, Any]] = []
        shown = self._shown_names()

        def own_turn(*, must_be_empty: bool) -> dict[str, Any]:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or (must_be_empty and (last["content"] or "tool_calls" in last)):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            if isinstance(item, CallItem):
                name = shown.get((item.namespace or "", item.name), item.name)
                [call] = call_message([(item.call_id, name, item.arguments)])["tool_calls"]
                own_turn(must_be_empty=False).setdefault("tool_calls", []).append(call)
                continue
            content = as_content([part.text if isinstance(part, InputText) else None for part in item.content])
            if isinstance(item, OutputItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": content})
            elif content:
                field = "content" if isinstance(item, MessageItem) else "reasoning_content"
                own_turn(must_be_empty=True)[field] = content
        return messages


async def _with_referenced_items(body: dict[str, Any], context: Context) -> dict[str, Any]:
    """An item of an earlier reply may be given by its id alone, which holds its response's."""
    items, known = body.get("input"), dict[str, Any]()
    if not isinstance(items, list) or len(items) > _MAX_ITEMS:
        return body
    items = list(items)
    for index, item in enumerate(items):
        if isinstance(item, dict) and item.get("type") == "item_reference":
            if (item_id := str(item.get("id"))) not in known:
                kept = await read_kept(f"resp_{item_id.partition('_')[2][:32]}", context)
                known |= {one["id"]: one for one in kept.response["output"]}
            if item_id not in known:
                raise refusal(f"input[{index}].id", "Its response has no such item")
            items[index] = known[item_id]
    return body | {"input": items}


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
    ),
)
