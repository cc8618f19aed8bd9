"""OpenAI's `/v1/responses`: the reply."""

from typing import Any, Literal

from starlette.datastructures import Headers
from starlette.responses import Response
from typing_extensions import TypedDict

from api.dialects.base import Context, call_message
from api.dialects.blocks import Block, BlockReply, Event, named_event
from api.dialects.openai.kept_responses import Conversation, keep
from api.http.errors import error_response
from shared.errors import Code, Failure


class ResponseObject(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[dict[str, Any]]
    usage: dict[str, Any] | None
    incomplete_details: dict[str, str] | None
    error: dict[str, str] | None


class ResponseEvent(TypedDict, total=False):
    type: str
    sequence_number: int
    response: ResponseObject
    output_index: int
    item: dict[str, Any]
    item_id: str
    delta: str


class ResponseReply(BlockReply):
    _num_events = 0

    def message(self) -> dict[str, Any]:
        is_cut = self.ending is not None and self.ending.finish_reason == "length"
        tally = self.tally
        usage = {
            "input_tokens": tally.prompt_tokens,
            "input_tokens_details": {"cached_tokens": tally.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": tally.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
            "total_tokens": tally.total_tokens,
        }
        own: ResponseObject = {
            "id": f"resp_{self.job_id}",
            "object": "response",
            "created_at": self.job.created,
            "model": self.job.name,
            "status": "incomplete" if is_cut else "completed" if self.ending else "in_progress",
            "output": [self._item(block, is_open=False) for block in self.blocks],
            "usage": usage if self.ending else None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
        }
        return {**self.job.rendering["request"], **own}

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
        history = self.job.messages[bool(asked["instructions"]) :]
        await keep(Conversation(f"resp_{self.job_id}", [*history, turn], self.job.images, self.message()), context)

    def begun(self) -> list[Event]:
        return [{"type": f"response.{stage}", "response": self.message()} for stage in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Event]:
        events = [
            {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, is_open=True)}
        ]
        return events + ([self._about(block, "content_part.added", part=_part(block))] if block.kind != "call" else [])

    def grown(self, block: Block, text: str) -> list[Event]:
        return [self._about(block, f"{_STREAMS[block.kind]}.delta", delta=text)]

    def closed(self, block: Block) -> list[Event]:
        if block.kind == "call":
            events = [self._about(block, "function_call_arguments.done", name=block.name, arguments=block.text)]
        else:
            events = [
                self._about(block, f"{_STREAMS[block.kind]}.done", text=block.text),
                self._about(block, "content_part.done", part=_part(block)),
            ]
        item = self._item(block, is_open=False)
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def ended(self) -> list[Event]:
        return []

    def end(self, error: Failure | None) -> bytes:
        response = self.message()
        if not error:
            return self.encode({"type": f"response.{response['status']}", "response": response})
        details = {"code": error.code, "message": error.message}
        # The official clients raise on the first of these, and agents wait for the second.
        raised = self.encode({"type": "error", **details, "param": error.param, "error": details})
        return raised + self.encode(
            {"type": "response.failed", "response": response | {"status": "failed", "error": details}}
        )

    def encode(self, event: Event) -> bytes:
        self._num_events += 1
        return super().encode(event | {"sequence_number": self._num_events - 1})

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self.job_id}{block.index}"

    def _item(self, block: Block, *, is_open: bool) -> dict[str, Any]:
        is_cut = block is self.blocks[-1] and self.ending is not None and self.ending.finish_reason == "length"
        item = {
            "id": self._item_id(block),
            "status": "in_progress" if is_open else "incomplete" if is_cut else "completed",
        }
        if block.kind == "call":
            namespace, name = self.job.rendering["namespaces"].get(block.name, (None, block.name))
            call = {"type": "function_call", "call_id": block.call_id, "name": name, "arguments": block.text}
            return item | call | ({"namespace": namespace} if namespace else {})
        own: dict[str, Any] = (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [] if is_open else [_part(block)]}

    def _about(self, block: Block, kind: str, **fields: Any) -> Event:
        event = {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index} | fields
        event |= {} if block.kind == "call" else {"content_index": 0}
        return event | ({"logprobs": []} if kind.startswith("output_text") else {})


_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}


def _part(block: Block) -> dict[str, Any]:
    return {"type": _STREAMS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})


def refuse(failure: Failure, request: Headers, headers: dict[str, str]) -> Response:
    """Codex compacts its conversation on an overflow only if that comes as a failed response, in a stream."""
    if failure.code != Code.CONTEXT_LENGTH_EXCEEDED or not request.get("originator", "").startswith("codex"):
        return error_response(failure, headers)
    response = {"object": "response", "status": "failed", "error": {"code": failure.code, "message": failure.message}}
    event = named_event({"type": "response.failed", "sequence_number": 0, "response": response})
    return Response(event, 200, headers, "text/event-stream")
