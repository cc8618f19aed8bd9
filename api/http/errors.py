"""Errors as HTTP: a status for each code, and OpenAI's body."""

import logging
from collections import Counter

from starlette.responses import Response
from typing_extensions import TypedDict

from shared.chunks import encode
from shared.errors import Code, Failure, RequestError
from shared.redis.failures import UNREACHABLE, RedisFullError, RedisUnavailableError, ScriptError
from shared.request_record import note_failure

logger = logging.getLogger(__name__)

STATUS: dict[str, int] = {
    Code.INVALID_REQUEST: 400,
    Code.INVALID_API_KEY: 401,
    Code.CONTEXT_LENGTH_EXCEEDED: 400,
    Code.FORBIDDEN: 403,
    Code.MODEL_NOT_FOUND: 404,
    Code.NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.CANCELLED: 410,
    Code.CANNOT_RESUME: 410,
    Code.REQUEST_TOO_LARGE: 413,
    Code.IDEMPOTENCY_KEY_REUSED: 422,
    Code.QUEUE_FULL: 429,
    Code.RATE_LIMIT_EXCEEDED: 429,
    Code.INSUFFICIENT_QUOTA: 429,
    Code.INTERNAL: 500,
    Code.GENERATION_FAILED: 500,
    Code.JOB_KILLED_WORKERS: 500,
    Code.MODEL_CHANGED: 503,
    Code.NO_WORKER: 503,
    Code.QUEUE_TIMEOUT: 503,
    Code.REDIS_UNAVAILABLE: 503,
    Code.REDIS_FULL: 503,
    Code.SHUTTING_DOWN: 503,
}
# Error responses by their code, until metrics.py has added them to the fleet's.
REFUSALS = Counter[str]()


class ErrorDetail(TypedDict):
    message: str
    """What went wrong."""
    type: str
    """OpenAI's name for the kind of error."""
    param: str | None
    """The field that is at fault, if one is."""
    code: str
    """The cause, such as `model_not_found`."""


class ErrorBody(TypedDict):
    error: ErrorDetail
    """Why the request failed."""


def failure_of(error: Exception) -> Failure:
    if isinstance(error, RequestError):
        return error.failure
    if isinstance(error, RedisFullError):
        return Failure(Code.REDIS_FULL, "Redis is out of memory, so no new request can be queued.")
    if isinstance(error, RedisUnavailableError):
        # Its address and its own words are in the gateway's log; they are not the client's to see.
        message = "The gateway cannot reach Redis." if error.reason == UNREACHABLE else f"Redis {error.reason}."
        return Failure(Code.REDIS_UNAVAILABLE, message)
    if isinstance(error, ScriptError):
        return Failure(Code.INTERNAL, f"{error.reason}.")
    logger.error("A request failed unexpectedly.", exc_info=error)
    return Failure(Code.INTERNAL, f"The gateway failed with {type(error).__name__}; its log has the details.")


def headers_of(error: Exception) -> dict[str, str]:
    return error.headers if isinstance(error, RequestError) else {}


def error_body(failure: Failure) -> ErrorBody:
    status = STATUS.get(failure.code, 500)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}}


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_response(failure: Failure, headers: dict[str, str] | None = None, body: object = None) -> Response:
    status, headers = STATUS.get(failure.code, 500), dict(headers or {})
    REFUSALS[failure.code] += 1
    note_failure(failure)
    if status in (429, 503):
        headers.setdefault("retry-after", "1")
    # OpenAI's clients retry a 500 or a 429, which would kill three more workers, or meet the same spent budget.
    if failure.code in (Code.JOB_KILLED_WORKERS, Code.INSUFFICIENT_QUOTA):
        headers["x-should-retry"] = "false"
    return json_response(body or error_body(failure), status, headers)
