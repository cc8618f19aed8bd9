"""Collects what a format finds in a reply: its answer, its reasoning and its tool calls."""

import json
from typing import Any

from shared.chunks import CallPart, Delta
from shared.jobs import GenerateJob


class _Trimmed:
    """Text without the white space that only sets it apart from a marker."""

    def __init__(self, *, trims_start: bool) -> None:
        self.trims_start = trims_start
        self.held: list[str] = []

    def push(self, text: str) -> str:
        if self.trims_start:
            text = text.lstrip()
            self.trims_start = not text
        if not (kept := text.rstrip()):
            self.held.append(text)
            return ""
        before, self.held = "".join(self.held), [text[len(kept) :]]
        return before + kept


class _Escaped:
    """JSON in which a string holds no raw line break. A model that writes a file often leaves them unescaped."""

    def __init__(self) -> None:
        self._is_quoted = self._follows_backslash = False

    def push(self, text: str) -> str:
        return "".join(map(self._letter, text))

    def _letter(self, letter: str) -> str:
        if self._follows_backslash:
            self._follows_backslash = False
        elif letter == '"':
            self._is_quoted = not self._is_quoted
        elif self._is_quoted:
            self._follows_backslash = letter == "\\"
            return json.dumps(letter)[1:-1] if letter < " " else letter
        return letter


class Parts:
    def __init__(self, job: GenerateJob) -> None:
        self.schemas: dict[str, Any] = {tool.name: tool.parameters for tool in job.tools}
        self.num_calls = 0
        # The model has begun a call that the client has no use for, so the reply is over.
        self.is_full = False
        self._job = job
        self._text, self._reasoning = _Trimmed(trims_start=False), _Trimmed(trims_start=True)
        self._arguments: _Escaped | None = None
        self._found = Delta(0)

    def take(self, *, is_last: bool) -> Delta:
        """What has been found since the last time."""
        found, self._found = self._found, Delta(0)
        if is_last and not self.num_calls:
            found.text += "".join(self._text.held)
        return found

    def text(self, text: str) -> None:
        # Where a call is forced, any text is the start of one that was cut short.
        if self._job.tool_choice != "required" and not self.is_full:
            self._found.text += self._text.push(text)

    def reasoning(self, text: str) -> None:
        self._found.reasoning += self._reasoning.push(text)

    def trim_start(self) -> None:
        self._text.trims_start, self._text.held = True, []

    def begin_call(self, name: str) -> None:
        self.is_full |= self.num_calls > 0 and not self._job.parallel_calls
        if not self.is_full:
            self._found.calls.append(CallPart(self.num_calls, name))
            self.num_calls, self._arguments = self.num_calls + 1, None

    def arguments(self, text: str) -> None:
        if text and not self.is_full:
            self._arguments = self._arguments or _Escaped()
            self._found.calls.append(CallPart(self.num_calls - 1, arguments=self._arguments.push(text)))

    def end_call(self, *, was_cut: bool = False) -> None:
        if not self._arguments and not was_cut:
            self.arguments("{}")
