"""Errors that end a request, a process or a call to Redis."""

import shlex
import sys
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Code(StrEnum):
    """Why a request failed. Clients match on these names."""

    INVALID_REQUEST = "invalid_request"
    INVALID_API_KEY = "invalid_api_key"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    FORBIDDEN = "forbidden"
    MODEL_NOT_FOUND = "model_not_found"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    CANCELLED = "cancelled"
    CANNOT_RESUME = "cannot_resume"
    REQUEST_TOO_LARGE = "request_too_large"
    IDEMPOTENCY_KEY_REUSED = "idempotency_key_reused"
    QUEUE_FULL = "queue_full"
    RATE_LIMIT_EXCEEDED = "rate_limit_exceeded"
    INSUFFICIENT_QUOTA = "insufficient_quota"
    INTERNAL = "internal_error"
    GENERATION_FAILED = "generation_failed"
    JOB_KILLED_WORKERS = "job_killed_workers"
    MODEL_CHANGED = "model_changed"
    NO_WORKER = "no_worker"
    QUEUE_TIMEOUT = "queue_timeout"
    REDIS_UNAVAILABLE = "redis_unavailable"
    REDIS_FULL = "redis_full"
    SHUTTING_DOWN = "shutting_down"


@dataclass(frozen=True)
class Failure:
    """A request's error as it travels in a chunk. `code` is text, so that a newer worker may send a new one."""

    code: str
    message: str
    param: str | None = None
    # For a prompt that is too long: its tokens, and the most that it may have.
    sizes: tuple[int, int] | None = None


class RequestError(Exception):
    """Ends one request, with a message for its client."""

    def __init__(
        self,
        code: str,
        message: str,
        param: str | None = None,
        sizes: tuple[int, int] | None = None,
        *,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.failure = Failure(code, message, param, sizes)
        self.headers = headers or {}

    @classmethod
    def of(cls, failure: Failure) -> "RequestError":
        return cls(failure.code, failure.message, failure.param, failure.sizes)


class FatalError(Exception):
    """Ends the process, with one plain sentence for its operator and no traceback."""


class NoRoomError(FatalError):
    """The model does not fit in the memory that is free now."""


class RedisCallError(Exception):
    """A Redis command failed. The link logs why, so a loop that will try again need not."""


def brief(error: BaseException) -> str:
    """An exception as one line, to be quoted inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ")[:300] if lines else type(error).__name__


def install_line(extra: str) -> str:
    """It works from any folder, and however Baton was installed: this Python's pip has it, and adds only the extra."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"baton-llm[{extra}]"])


def first_problem(error: Any) -> tuple[tuple[int | str, ...], str]:
    """Where pydantic's ValidationError lies, and what it says, as a clause."""
    first = error.errors(include_url=False)[0]
    problem = first["msg"].removeprefix("Value error, ").rstrip(".")
    return first["loc"], problem[0].lower() + problem[1:]
