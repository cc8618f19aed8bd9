"""OpenAI's `/v1/responses` and its `compact`: the replies."""

import time
from typing import Any, Literal

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from typing_extensions import TypedDict

from api.dialects.base import Context, Reply, call_message
from api.dialects.blocks import Block, BlockReply, Event, named_event
from api.dialects.custom_tools import InputReader
from api.dialects.openai import responses_compaction as compaction
from api.dialects.openai.kept_responses import Conversation, keep
from api.http.errors import error_body, error_response
from api.results import Result
from shared.chunks import Delta, Tally
from shared.errors import Code, Failure
from shared.jobs import GenerateJob, Job

Status = Literal["in_progress", "completed", "incomplete", "failed"]

# What a response says of each setting that its request left alone.
_UNSET: dict[str, Any] = {
    **dict.fromkeys(["instructions", "previous_response_id", "max_output_tokens", "max_tool_calls", "reasoning"]),
    **dict.fromkeys(["safety_identifier", "prompt_cache_key", "completed_at", "usage", "incomplete_details", "error"]),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "top_logprobs"], 0),
    **dict.fromkeys(["temperature", "top_p"], 1),
    **dict.fromkeys(["background", "store"], False),
    "object": "response",
    "output": [],
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "truncation": "disabled",
    "text": {"format": {"type": "text"}},
    "service_tier": "default",
    "metadata": {},
}
REPORTED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
# For each kind of item: how its id starts, and the name of the events that carry its text.
_PREFIXES = {
    "text": "msg",
    "reasoning": "rs",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
    "summary": "cmp",
}
_STREAMS = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


class ResponseObject(TypedDict):
    id: str
    """What `previous_response_id` takes."""
    object: Literal["response"]
    created_at: int
    """When the request arrived, in Unix time."""
    completed_at: int | None
    """When the reply ended, if it is `completed`."""
    model: str
    """The model that answered."""
    status: Status
    """`incomplete` means that it was cut short."""
    output: list[dict[str, Any]]
    """The model's reasoning, messages and calls, in order."""
    usage: dict[str, Any] | None
    """`input_tokens`, `output_tokens` and `total_tokens`, with their details."""
    incomplete_details: dict[str, str] | None
    """The `reason` why it was cut short."""
    error: dict[str, str] | None
    """A `code` and a `message`, if it failed."""


class ResponseEvent(TypedDict, total=False):
    type: str
    """Such as `response.output_text.delta` or `response.completed`."""
    sequence_number: int
    """Its place in the stream, from 0."""
    response: ResponseObject
    """The response so far, in the events that begin and end it."""
    output_index: int
    """The place in `output` of the item that this is about."""
    item: dict[str, Any]
    """That item, when it is added or done."""
    item_id: str
    """That item's id."""
    delta: str
    """What is new since the last event."""


class CompactedResponse(TypedDict):
    id: str
    """A prefix, and the job's id."""
    object: Literal["response.compaction"]
    created_at: int
    """When the request arrived, in Unix time."""
    output: list[dict[str, Any]]
    """The items to send in place of the conversation."""
    usage: dict[str, Any]
    """The tokens that the request used."""


class ResponseReply(BlockReply):
    id_prefix = "resp_"

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        super().__init__(job_id, job, request)
        self._num_events = 0
        self._is_standard, self._compacts = (job.rendering.get(name) for name in ("is_standard", "compacts"))
        # The input of each call of a custom tool, by its block; and the reader of the one that is open.
        self._inputs: dict[int, str] = {}
        self._reader = InputReader()
        self._held: list[Delta] = []

    def message(self, error: Failure | None = None) -> dict[str, Any]:
        job, rendering = self.job, self.job.rendering
        status: Status = "failed" if error else self._status()
        own: ResponseObject = {
            "id": self.id,
            "object": "response",
            "created_at": job.created,
            # An older worker does not say when it ended.
            "completed_at": max(self.tally.ended_at or 0, job.created) if status == "completed" else None,
            "model": job.name,
            "status": status,
            "output": [self._item(block, self._status_of(block, status)) for block in self.blocks],
            "usage": _usage(self.tally) if self.ending else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "error": {"code": error.code, "message": error.message} if error else None,
        }
        asked = {name: value for name in REPORTED_SAMPLING if (value := getattr(job.sampling, name)) is not None}
        repeated = {name: value for name, value in rendering["request"].items() if value is not None}
        settings = repeated | rendering.get("defaults", {}) | asked | {"max_output_tokens": job.max_tokens}
        return {**_UNSET, **settings, **own}

    async def keep(self, context: Context) -> None:
        asked = self.job.rendering["request"]
        if not (asked["store"] and self.ending):
            return
        texts = {
            kind: "".join(block.text for block in self.blocks if block.kind == kind) for kind in ("text", "reasoning")
        }
        turn: dict[str, Any] = {"role": "assistant", "content": texts["text"]}
        turn |= call_message([(block.call_id, block.name, block.text) for block in self.blocks if block.kind == "call"])
        turn |= {"reasoning_content": texts["reasoning"]} if texts["reasoning"] else {}
        # Instructions are not carried over to the next response.
        messages, images = [*self.job.messages[bool(asked["instructions"]) :], turn], self.job.images
        if self._compacts:
            messages, images = [{"role": "user", "content": compaction.HEADING + texts["text"]}], []
        await keep(Conversation(self.id, messages, images, self.message()), context)

    def idle(self) -> bytes:
        """Codex gives up on a stream that has had no event for five minutes, whatever comments it has had."""
        events = self.begin() or [{"type": "response.in_progress", "response": self.message()}]
        return b"".join(map(self.encode, events))

    def take(self, delta: Delta) -> list[Event]:
        if self._compacts:  # Its one item is of use only when it is whole.
            self._held.append(delta)
            if not delta.finish_reason:
                return self.begin()
            delta = Delta(0, text=_summary(self._held), finish_reason=delta.finish_reason)
        elif most := self.job.rendering["request"].get("max_tool_calls"):
            delta = msgspec.structs.replace(delta, calls=[call for call in delta.calls if call.index < most])
        return super().take(delta)

    def begun(self) -> list[Event]:
        return [{"type": f"response.{stage}", "response": self.message()} for stage in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Event]:
        self._inputs[block.index], self._reader = "", InputReader()
        item = self._item(block, "in_progress")
        events = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if "content" in item:
            events.append(self._about(block, "content_part.added", part=item["content"].pop()))
        return events

    def grown(self, block: Block, text: str) -> list[Event]:
        return self._added(block, self._reader.feed(text) if self._kind(block) == "custom" else text)

    def closed(self, block: Block) -> list[Event]:
        kind, events = self._kind(block), []
        if kind == "custom":
            events = self._added(block, self._reader.finish())
            events.append(self._about(block, f"{_STREAMS[kind]}.done", input=self._inputs[block.index]))
        item = self._item(block, self._status() if self.ending else "completed")
        if kind == "function":
            events = [self._about(block, f"{_STREAMS[kind]}.done", name=item["name"], arguments=block.text)]
        elif "content" in item:
            events = [
                self._about(block, f"{_STREAMS[kind]}.done", text=block.text),
                self._about(block, "content_part.done", part=item["content"][0]),
            ]
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def ended(self) -> list[Event]:
        return []

    def end(self, error: Failure | None) -> bytes:
        response = self.message(error)
        events: list[Event] = [{"type": f"response.{response['status']}", "response": response}]
        if error:  # The official clients raise on the first of these, and agents wait for the second.
            details = error_body(error)["error"]
            events.insert(0, {**details, "type": "error", "error": details})
        return b"".join(map(self.encode, events)) + (b"data: [DONE]\n\n" if self._is_standard else b"")

    def encode(self, event: Event) -> bytes:
        self._num_events += 1
        if self._is_standard:
            event = event | {"type": event["type"].replace(".reasoning_text.", ".reasoning.")}
        return super().encode(event | {"sequence_number": self._num_events - 1})

    def _status(self) -> Status:
        if self.ending is None:
            return "in_progress"
        return "incomplete" if self.ending.finish_reason == "length" else "completed"

    def _status_of(self, block: Block, status: Status) -> Status:
        if block is not self.blocks[-1]:
            return "completed"
        return "incomplete" if status == "failed" else status

    def _kind(self, block: Block) -> str:
        if block.kind == "call":
            return str(self.job.rendering.get("tool_types", {}).get(block.name, "function"))
        return "summary" if self._compacts else block.kind

    def _added(self, block: Block, text: str) -> list[Event]:
        if not text or (kind := self._kind(block)) not in _STREAMS:
            return []
        if kind == "custom":
            self._inputs[block.index] += text
        return [self._about(block, f"{_STREAMS[kind]}.delta", delta=text)]

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[self._kind(block)]}_{self.job_id}{block.index}"

    def _item(self, block: Block, status: Status) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._item_id(block), "status": status}
        namespace, name = self.job.rendering["namespaces"].get(block.name, (None, block.name))
        call = item | {"call_id": block.call_id, "name": name} | ({"namespace": namespace} if namespace else {})
        match self._kind(block):
            case "text":
                return item | {"type": "message", "role": "assistant", "content": [_output_text(block.text)]}
            case "reasoning":
                part = {"type": "reasoning_text", "text": block.text}
                return item | {"type": "reasoning", "summary": [], "content": [part]}
            case "summary":
                return _compaction_item(item["id"], block.text)
            case "custom":
                return call | {"type": "custom_tool_call", "input": self._inputs[block.index]}
            case "tool_search":
                searched = {"call_id": block.call_id, "execution": "client", "arguments": block.arguments}
                return item | {"type": "tool_search_call"} | searched
        return call | {"type": "function_call", "arguments": block.text}

    def _about(self, block: Block, kind: str, **fields: Any) -> Event:
        event = {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index} | fields
        event |= {} if block.kind == "call" else {"content_index": 0}
        return event | ({"logprobs": []} if kind.startswith("output_text") else {})


class CompactReply(Reply):
    """What the user wrote is kept beside the summary, word for word."""

    id_prefix = "resp_"

    job: GenerateJob

    def whole(self, result: Result) -> CompactedResponse:
        contents = [message["content"] for message in self.job.messages[:-1] if message["role"] == "user"]
        texts = [one if isinstance(one, str) else "\n".join(part.get("text", "") for part in one) for one in contents]
        output: list[dict[str, Any]] = [
            {"id": f"msg_{self.job_id}{index}", "type": "message", "role": "user", "status": "completed"}
            | {"content": [{"type": "input_text", "text": text}]}
            for index, text in enumerate(texts)
            if not text.startswith(compaction.HEADING)
        ]
        return {
            "id": self.id,
            "object": "response.compaction",
            "created_at": self.job.created,
            "output": [*output, _compaction_item(f"cmp_{self.job_id}", _summary(result.deltas))],
            "usage": _usage(result.tally),
        }


def _output_text(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _summary(deltas: list[Delta]) -> str:
    """A model that was cut short may have got no further than its reasoning."""
    return "".join(delta.text for delta in deltas) or "".join(delta.reasoning for delta in deltas)


def _compaction_item(item_id: str, summary: str) -> dict[str, Any]:
    return {"id": item_id, "type": "compaction", "encrypted_content": compaction.pack(summary)}


def _usage(tally: Tally) -> dict[str, Any]:
    return {
        "input_tokens": tally.prompt_tokens,
        "input_tokens_details": {"cached_tokens": tally.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": tally.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
        "total_tokens": tally.total_tokens,
    }


def refuse(failure: Failure, request: Headers, headers: dict[str, str]) -> Response:
    """Codex compacts its conversation on an overflow only if that comes as a failed response, in a stream."""
    if failure.code != Code.CONTEXT_LENGTH_EXCEEDED or not request.get("originator", "").startswith("codex"):
        return error_response(failure, headers)
    response = _UNSET | {"id": f"resp_{headers.get('x-request-id', '')}", "created_at": int(time.time()), "model": ""}
    response |= {"status": "failed", "error": {"code": failure.code, "message": failure.message}}
    event = named_event({"type": "response.failed", "sequence_number": 0, "response": response})
    return Response(event, 200, headers, "text/event-stream")
