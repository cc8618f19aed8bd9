"""Reads a reply as it arrives. A method is a generator that waits for more text, so a reader runs top to bottom.

What a method gives never depends on how the text was cut, and it takes time in proportion to what it steps over.
"""

import io
import json
import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import Any, TypeVar

from worker.text.stops import start_of_partial

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], object]

# The slots of a pattern: a tool's name, an argument's name, a call's id or number, and a few words of no interest.
NAME, KEY, ID, SKIP = SLOTS = tuple("\ue000\ue001\ue002\ue003")
LETTERS = {NAME: re.compile(r"[\w.-]*"), KEY: re.compile(r'[^<>{}()"\n]*'), ID: re.compile(r"[\w-]*")}
# Such as <tool_call>, <|channel|> or [TOOL_CALLS].
TAG = re.compile(rf"<[^<>\s\[\]{''.join(SLOTS)}]+>|\[/?[A-Z][A-Z_ ]*\]")
_ON_ITS_OWN = re.compile(f"[{''.join(SLOTS)}]|{TAG.pattern}|(?<=>)(?=<)")
_SPACE = re.compile(r"\s*")
_LONGEST_SLOT = 256
_WINDOW = 256


@lru_cache(1024)
def words_of(pattern: str) -> tuple[str, ...]:
    """A pattern's slots, tags and words. Models put any white space between two of these, or none."""
    words = _ON_ITS_OWN.sub(r" \g<0> ", pattern).split()
    if re.search(r"\w\n\Z", pattern):  # Only the line break tells such a word from the start of a longer one.
        words[-1] += "\n"
    return tuple(words)


class Scanner:
    def __init__(self) -> None:
        self._text = io.StringIO(newline="")
        self._size = 0
        # How far it has been read. A reader may set this back, to read a part again as something else.
        self.at = 0
        self.has_ended = False

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text.seek(self._size)
        self._size += self._text.write(text)
        self.has_ended = is_last

    def read(self, size: int) -> str:
        """Step over text that is known to have come."""
        text = self._slice(self.at, size)
        self.at += len(text)
        return text

    def find(self, *markers: str, into: Sink = len) -> Parsing[str | None]:
        """Pass on all that comes before the next of `markers`, and say which that is. None at the end."""
        size = _WINDOW + max(map(len, markers), default=0)
        while True:
            rest, is_all = self._slice(self.at, size), self.at + size >= self._size
            is_last = is_all and self.has_ended
            safe = min((start_of_partial(rest, marker) for marker in markers if not is_last), default=len(rest))
            found = [(start, -len(marker), marker) for marker in markers if 0 <= (start := rest.find(marker)) < safe]
            start, _, marker = min(found, default=(safe, 0, None))
            into(self.read(start))
            if marker or is_last:
                return marker
            if is_all:
                yield

    def until(self, *markers: str, into: Sink = len) -> Parsing[str | None]:
        """As `find`, and step over the marker too."""
        marker = yield from self.find(*markers, into=into)
        self.at += len(marker or "")
        return marker

    def sees(self, word: str) -> Parsing[bool]:
        """Whether `word` comes right here."""
        while (rest := self._slice(self.at, len(word))) != word and word.startswith(rest) and not self.has_ended:
            yield
        return rest == word

    def take(self, word: str, *, skips_space: bool = True) -> Parsing[bool]:
        """Step over `word` if it comes next."""
        start = self.at
        if skips_space:
            yield from self.run(_SPACE)
        is_there = yield from self.sees(word)
        self.at = self.at + len(word) if is_there else start
        return is_there

    def peek(self) -> Parsing[str]:
        """The next character that is not white space, or nothing at the end."""
        start = self.at
        yield from self.run(_SPACE)
        letter, self.at = self._slice(self.at, 1), start
        return letter

    def run(self, letters: re.Pattern[str], *, most: float = float("inf")) -> Parsing[str]:
        """Step over as many of `letters` as come next."""
        start = self.at
        while True:
            rest = self._slice(self.at, int(min(_WINDOW, start + most - self.at)))
            taken = letters.match(rest)
            assert taken
            self.at += taken.end()
            is_all = self.at == self._size
            if taken.end() < len(rest) or self.at - start == most or (is_all and self.has_ended):
                return self._slice(start, self.at - start)
            if is_all:
                yield

    def skip_space(self) -> Parsing[None]:
        yield from self.run(_SPACE)

    def match(self, *patterns: str) -> Parsing[tuple[str, str] | None]:
        """Step over the first of `patterns` that comes next. Gives it, and the name that stood in its slot."""
        start = self.at
        for pattern in patterns:
            if (name := (yield from self._match(words_of(pattern)))) is not None:
                return pattern, name
            self.at = start
        return None

    def take_any_of(self, words: Iterable[str]) -> Parsing[bool]:
        """Step over those of `words` that come next, in their order. Models leave some closing tags out."""
        has_any = False
        for word in words:
            has_any |= yield from self.take(word)
        return has_any

    def json_text(self, into: Sink) -> Parsing[None]:
        """Pass on one JSON value. Only its quotes and brackets are looked at."""
        yield from self.run(_SPACE)
        depth, is_quoted, is_escaped = 0, False, False
        while True:
            size, is_whole = 0, False
            for letter in self._slice(self.at, _WINDOW):
                if is_quoted:
                    is_quoted, is_escaped = is_escaped or letter != '"', not is_escaped and letter == "\\"
                elif depth == 0 and letter in ",}]":  # The end of a bare number or word.
                    is_whole = True
                    break
                else:
                    depth, is_quoted = depth + (letter in "{[") - (letter in "}]"), letter == '"'
                size += 1
                if is_whole := depth == 0 and not is_quoted and letter in '"}]':
                    break
            into(self.read(size))
            if is_whole or (self.has_ended and self.at == self._size):
                return
            if self.at == self._size:
                yield

    def json_value(self) -> Parsing[Any]:
        """None if it is broken."""
        parts: list[str] = []
        yield from self.json_text(parts.append)
        return parsed("".join(parts), None)

    def _match(self, words: tuple[str, ...]) -> Parsing[str | None]:
        name = ""
        for number, word in enumerate(words):
            if word == SKIP:
                is_there = yield from self._skip_to(words[number + 1], words[-1])
            elif word in SLOTS:
                yield from self.run(_SPACE)
                filling = yield from self.run(LETTERS[word], most=_LONGEST_SLOT)
                is_there = filling[:1] not in ("", "/")  # A slash would make it a closing tag.
                name = name if word == ID else filling
            else:
                is_there = yield from self.take(word)
            if not is_there:
                return None
        return name

    def _skip_to(self, word: str, last: str) -> Parsing[bool]:
        """Without passing `last`, where the pattern would end."""
        for _ in range(_LONGEST_SLOT):
            if (yield from self.sees(word)):
                return True
            if (yield from self.sees(last)) or not self.read(1):
                break
        return False

    def _slice(self, start: int, size: int) -> str:
        self._text.seek(start)
        return self._text.read(size)


def parsed(text: str, otherwise: Any) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Half a surrogate pair could not be sent on.
    except (ValueError, RecursionError):
        return otherwise
    return value
