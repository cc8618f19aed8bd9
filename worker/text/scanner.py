"""Reads a reply as it arrives. Each method is a generator that waits for more text, so a format reads top to bottom."""

import json
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from worker.text.stops import start_of_partial

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], object]


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        # How far it has been read. A format may set this back, to read a part again as something else.
        self.at = 0
        self.has_ended = False

    def until(self, *markers: str, into: Sink = len) -> Parsing[str | None]:
        """Pass on all that comes before the next of `markers`, and say which that was. None at the end."""
        while True:
            rest = self.text[self.at :]
            if found := [(start, marker) for marker in markers if (start := rest.find(marker)) >= 0]:
                start, marker = min(found)
                into(rest[:start])
                self.at += start + len(marker)
                return marker
            safe = min((start_of_partial(rest, marker) for marker in markers if not self.has_ended), default=len(rest))
            into(rest[:safe])
            self.at += safe
            if self.has_ended:
                return None
            yield

    def gather(self, *markers: str) -> Parsing[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.until(*markers, into=parts.append)
        return "".join(parts), marker

    def take(self, *markers: str) -> Parsing[str | None]:
        """Step over one of `markers` if it comes next, white space aside."""
        while True:
            rest = self.text[self.at :].lstrip()
            if marker := next(filter(rest.startswith, markers), None):
                self.at = len(self.text) - len(rest) + len(marker)
                return marker
            if self.has_ended or not any(marker.startswith(rest) for marker in markers):
                return None
            yield

    def peek(self) -> Parsing[str]:
        """The next character that is not white space, or nothing at the end."""
        while not (rest := self.text[self.at :].lstrip()) and not self.has_ended:
            yield
        return rest[:1]

    def json_text(self, into: Sink) -> Parsing[None]:
        """Pass on one JSON value. Only its quotes and brackets are looked at."""
        yield from self.peek()
        self.at = len(self.text) - len(self.text[self.at :].lstrip())
        depth, is_quoted, is_escaped = 0, False, False
        while True:
            start, is_whole = self.at, False
            while self.at < len(self.text) and not is_whole:
                letter = self.text[self.at]
                if is_quoted:
                    is_quoted, is_escaped = is_escaped or letter != '"', not is_escaped and letter == "\\"
                elif depth == 0 and letter in ",}]":  # The end of a bare number or word.
                    is_whole = True
                    break
                else:
                    depth, is_quoted = depth + (letter in "{[") - (letter in "}]"), letter == '"'
                is_whole = depth == 0 and not is_quoted and letter in '"}]'
                self.at += 1
            into(self.text[start : self.at])
            if is_whole or self.has_ended:
                return
            yield

    def json_value(self) -> Parsing[Any]:
        """None if it is broken."""
        parts: list[str] = []
        yield from self.json_text(parts.append)
        return parsed("".join(parts), None)


def parsed(text: str, otherwise: Any) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Half a surrogate pair could not be sent on.
    except (ValueError, RecursionError):
        return otherwise
    return value
