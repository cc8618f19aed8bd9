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
    """The prompt's tokens that were not in the prefix cache."""
    cache_read_input_tokens: int
    """Those that were."""
    cache_creation_input_tokens: int
    """Always 0."""
    output_tokens: int
    """The tokens that were generated, reasoning included."""


class MessageObject(TypedDict):
    id: str
    """A prefix, and the job's id."""
    type: Literal["message"]
    role: Literal["assistant"]
    """Who wrote it."""
    model: str
    """The model that answered."""
    content: list[dict[str, Any]]
    """Blocks of `thinking`, `text` and `tool_use`, in order."""
    stop_reason: str | None
    """`end_turn`, `max_tokens`, `stop_sequence`, `tool_use` or `model_context_window_exceeded`."""
    stop_sequence: str | None
    """The stop sequence that ended it, if one did."""
    usage: MessageUsage
    """The tokens that the request used."""


class MessageErrorDetail(TypedDict):
    type: str
    """Anthropic's name for the kind of error."""
    message: str
    """What went wrong."""
    code: str
    """Baton's name for the cause, such as `model_not_found`."""


class MessageError(TypedDict):
    type: Literal["error"]
    error: MessageErrorDetail
    """Why the request failed."""


class MessageEvent(TypedDict, total=False):
    type: str
    """Such as `message_start`, `content_block_delta` or `message_stop`."""
    message: MessageObject
    """In `message_start`: the message, with no content yet."""
    index: int
    """The block that this is about."""
    content_block: dict[str, Any]
    """In `content_block_start`: the block, still empty."""
    delta: dict[str, Any]
    """What is new since the last event."""
    error: MessageErrorDetail
    """In `error`: why the reply failed."""
    usage: MessageUsage
    """In `message_delta`: the tokens that the request used."""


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
    """The prompt's tokens, with the chat template's and the tools'."""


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
