"""Anthropic's `/v1/messages` and its `count_tokens`: the replies."""

from typing import Any, Literal

from starlette.datastructures import Headers
from starlette.responses import Response
from typing_extensions import TypedDict

from api.dialects.base import Reply
from api.dialects.blocks import Block, BlockReply, Event, named_event
from api.http.errors import STATUS, error_response
from api.results import Result
from shared.errors import Failure
from shared.jobs import TAKES_NO_IMAGES

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Clients send a thinking block back only if it has a signature. Baton does not check them.
_SIGNATURE = "unsigned"


class MessageUsage(TypedDict):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageObject(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: str | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageErrorDetail(TypedDict):
    type: str
    message: str
    code: str


class MessageError(TypedDict):
    type: Literal["error"]
    error: MessageErrorDetail


class MessageEvent(TypedDict, total=False):
    type: str
    message: MessageObject
    index: int
    content_block: dict[str, Any]
    delta: dict[str, Any]
    error: MessageErrorDetail
    usage: MessageUsage


class MessageReply(BlockReply):
    id_prefix, call_prefix = "msg_", "toolu_"
    keep_alive = named_event({"type": "ping"})

    def message(self) -> MessageObject:
        tally, ending = self.tally, self.ending
        reason = _STOP_REASONS[str(ending.finish_reason)] if ending else None
        reason = "stop_sequence" if ending and ending.stop in self.job.stop else reason
        if reason == "max_tokens" and tally.completion_tokens < (self.job.max_tokens or 0):
            reason = "model_context_window_exceeded"
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.job.name,
            "content": [_content(block) for block in self.blocks],
            "stop_reason": reason,
            "stop_sequence": ending.stop if ending and reason == "stop_sequence" else None,
            "usage": {
                "input_tokens": tally.prompt_tokens - tally.cached_tokens,
                "cache_read_input_tokens": tally.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": tally.completion_tokens if ending else 0,
            },
        }

    def begun(self) -> list[Event]:
        return [{"type": "message_start", "message": self.message()}]

    def opened(self, block: Block) -> list[Event]:
        empty = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def grown(self, block: Block, text: str) -> list[Event]:
        kinds = {
            "text": ("text", "text"),
            "reasoning": ("thinking", "thinking"),
            "call": ("input_json", "partial_json"),
        }
        return [_delta(block, *kinds[block.kind], text)]

    def closed(self, block: Block) -> list[Event]:
        signed = [_delta(block, "signature", "signature", _SIGNATURE)] if block.kind == "reasoning" else []
        return [*signed, {"type": "content_block_stop", "index": block.index}]

    def ended(self) -> list[Event]:
        message = self.message()
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
        return [{"type": "message_delta", "delta": delta, "usage": message["usage"]}]

    def end(self, error: Failure | None) -> bytes:
        return self.encode(_error_body(error) if error else {"type": "message_stop"})


class TokenCount(TypedDict):
    input_tokens: int


class CountReply(Reply):
    def whole(self, result: Result) -> TokenCount:
        return {"input_tokens": len(result.choices[0].ids)}


def refuse(failure: Failure, _request: Headers, headers: dict[str, str]) -> Response:
    return error_response(failure, headers, _error_body(failure))


def _error_body(failure: Failure) -> Event:
    status, message = STATUS.get(failure.code, 500), failure.message
    if failure.sizes:  # Claude Code compacts its conversation when it reads these words.
        message = f"prompt is too long: {failure.sizes[0]} tokens > {failure.sizes[1]} maximum"
    elif message.endswith(TAKES_NO_IMAGES):  # On these it drops the image, which it would otherwise send for ever.
        message = f"Could not process image: {message}"
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": failure.code}}


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments}


def _delta(block: Block, kind: str, field: str, text: str) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", field: text}}
