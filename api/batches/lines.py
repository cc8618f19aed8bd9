"""Reads a batch's input: JSON Lines, as people save them."""

import codecs
import io
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from api.http.body import parse_object
from shared.errors import RequestError

MAX_LINES = 50_000
MAX_ERRORS = 100
MAX_WITH_BLANKS = 4 * MAX_LINES


@dataclass(frozen=True)
class Line:
    # As an editor counts them, from 1 and with the blank ones.
    number: int
    custom_id: str
    body: dict[str, Any]

    @property
    def model(self) -> str:
        return name if isinstance(name := self.body.get("model"), str) else ""


class BadLineError(Exception):
    def __init__(self, number: int | None, code: str, message: str, param: str | None = None) -> None:
        self.shown = {
            "line": number,
            "code": code,
            "message": f"Line {number}: {message}" if number else message,
            "param": param,
        }


async def texts(content: AsyncIterable[bytes], longest: int) -> AsyncIterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    decoder, pending, number = None, "", 0
    async for part in content:
        if decoder is None:
            encoding = "utf-16" if part.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            # Bytes that are not UTF-8 are let through here, to be reported with their line.
            errors = "replace" if encoding == "utf-16" else "surrogateescape"
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
        *whole, pending = (pending + decoder.decode(part)).split("\n")
        for text in [*whole, pending] if len(pending) > longest else whole:
            number += 1
            if len(text) > longest:
                if number == 1:
                    _check_layout(number, text)
                raise BadLineError(number, "request_too_large", f"It is over the limit of {longest} bytes.")
            if number > MAX_WITH_BLANKS:
                raise BadLineError(number, "too_many_lines", f"A file may have {MAX_WITH_BLANKS} lines, blank or not.")
            if text.strip():
                yield number, text
    if (pending := pending + (decoder.decode(b"", final=True) if decoder else "")).strip():
        yield number + 1, pending


def parse(number: int, text: str, endpoint: str) -> Line:
    try:
        # Files that were joined have a byte order mark at the start of each.
        given = parse_object(text.lstrip("\ufeff").encode(errors="surrogateescape"), "It")
    except RequestError as error:
        raise BadLineError(number, "invalid_json_line", error.failure.message) from None
    for field, is_right, wanted in (
        (
            "custom_id",
            isinstance(given.get("custom_id"), str) and len(given["custom_id"]) <= 512,
            "a string of up to 512 characters",
        ),
        ("method", given.get("method", "POST") in ("POST", "post"), "POST"),
        ("url", given.get("url", endpoint) == endpoint, f"the batch's endpoint, {endpoint}"),
        ("body", isinstance(given.get("body"), dict), "an object"),
    ):
        if not is_right:
            raise BadLineError(number, "invalid_request", f"{field} must be {wanted}.", field)
    return Line(number, given["custom_id"], given["body"])


def _check_layout(number: int, first: str) -> None:
    """A file in another layout would otherwise get an error for each line, none of which names the cause."""
    first, wanted = first.strip(), "A batch needs JSON Lines: each request as one object on a line of its own"
    if first.startswith("["):
        raise BadLineError(
            number, "invalid_json_line", f"The file is one JSON array. {wanted}; `jq -c '.[]'` does that."
        )
    if first == "{":
        raise BadLineError(number, "invalid_json_line", f"The file is indented JSON. {wanted}; `jq -c .` does that.")


async def check(
    content: AsyncIterable[bytes], endpoint: str, longest: int, on_line: Callable[[Line], None] = lambda _: None
) -> tuple[int, list[dict[str, Any]]]:
    """How many requests a file holds, and what is wrong with it."""
    seen: dict[str, int] = {}
    errors: list[BadLineError] = []
    try:
        async for number, text in texts(content, longest):
            if not (seen or errors):
                _check_layout(number, text)
            try:
                on_line(line := parse(number, text, endpoint))
                if (first := seen.setdefault(line.custom_id, number)) != number:
                    raise BadLineError(
                        number, "duplicate_custom_id", f"Line {first} has the same custom_id.", "custom_id"
                    )
            except BadLineError as error:
                errors.append(error)
            if len(seen) > MAX_LINES:
                raise BadLineError(number, "too_many_lines", f"A file may have {MAX_LINES} requests.")
            if len(errors) == MAX_ERRORS:
                break
    except BadLineError as error:
        errors.append(error)
    if not seen and not errors:
        errors.append(BadLineError(None, "empty_file", "The file holds no request."))
    return len(seen), [error.shown for error in errors]
