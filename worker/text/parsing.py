"""Separates a reply into answer, reasoning and tool calls. How the text was split into tokens makes no difference."""

import json
from collections.abc import Callable
from typing import Any

from shared.chunks import Delta
from shared.jobs import GenerateJob
from worker.text.calls import CallReader
from worker.text.formats import Format
from worker.text.parts import Parts
from worker.text.scanner import TAG, Parsing, Scanner, words_of

# What began like a call and is none is searched for calls again, unless it is longer than this.
_MOST_READ_AGAIN = 256


class Parser:
    """Reads any `Format`. A reply is one message or several, and each is a thought, calls or text."""

    def __init__(self, job: GenerateJob, own: Format, *, is_thinking: bool) -> None:
        """`is_thinking`: the prompt has opened a block of reasoning."""
        self.parts = Parts(job)
        self.markers = own.markers
        self._own, self._reply = own, Scanner()
        self._calls = CallReader(self._reply, self.parts, own.breaks)
        # Where every part of a reply is marked, a call is never text, even if no tool was offered.
        syntaxes = own.calls if job.tools or own.answer_start else ()
        self._anchored = tuple(one for one in syntaxes if one.is_anchored)
        self._marked = tuple(one for one in syntaxes if not one.is_anchored)
        starts = [*(one.opening + one.head for one in self._marked), *own.breaks]
        self._stops = {words_of(one)[0] for one in starts}
        self._parsing = self._parse(is_thinking)

    def feed(self, text: str, *, is_last: bool) -> Delta:
        self._reply.feed(text, is_last=is_last)
        next(self._parsing, None)
        return self.parts.take(is_last=is_last)

    def _parse(self, is_thinking: bool) -> Parsing[None]:
        own, reply = self._own, self._reply
        starts = [*filter(None, [own.answer_start]), *own.other_starts]
        if own.thought and (is_thinking or (yield from reply.match(own.thought[0]))):
            yield from self._thought(own.thought[1])
        elif own.thought and (yield from reply.match(own.thought[1])):  # Some models skip reasoning so.
            self.parts.trim_start()
        passed: str | None = ""
        while passed is not None:
            if self._anchored and (yield from self._calls.read(self._anchored)):
                passed = ""
            elif own.thought and own.answer_start and (yield from reply.match(own.thought[0], *own.other_thoughts)):
                yield from self._thought(own.thought[1])
            else:
                if not (start := (yield from reply.match(*starts))):
                    self.parts.text(passed)
                elif start[0][-1].isspace():
                    self.parts.trim_start()
                passed = yield from self._text()

    def _thought(self, closing: str) -> Parsing[None]:
        reply, endings = self._reply, (closing, *(self._own.breaks if self._own.answer_start else ()))
        while word := (yield from reply.find(*{words_of(one)[0] for one in endings}, into=self.parts.reasoning)):
            if (yield from reply.match(*endings)):
                break
            self.parts.reasoning(reply.read(len(word)))
        self.parts.trim_start()

    def _text(self) -> Parsing[str | None]:
        """Up to the end of a message. Gives the break there if that could be plain text too, and None at the end."""
        reply, text = self._reply, self.parts.text
        while word := (yield from reply.find(*self._stops, into=text)):
            start = reply.at
            if (yield from self._calls.read(self._marked)):
                return ""
            if found := (yield from reply.match(*self._own.breaks)):
                size, reply.at = reply.at - start, start
                passed = reply.read(size)
                return "" if TAG.search(found[0]) else passed
            in_vain = self._calls.reached - start
            text(reply.read(in_vain if in_vain > _MOST_READ_AGAIN else len(word)))
        return None


class DeclaredParser:
    """For a model that declares a format of its own, as a `response_template`. transformers reads that, and gives a
    call only once it is whole."""

    markers = None  # Any special token may be one.

    def __init__(self, job: GenerateJob, new_parser: Callable[..., Any], prompt: str) -> None:
        self.parts = Parts(job)
        self._parser = new_parser(prefix=prompt, tools=[tool.for_template() for tool in job.tools])
        self._sinks: dict[str, Callable[[str], None]] = dict.fromkeys(
            ("thinking", "reasoning", "reasoning_content"), self.parts.reasoning
        )
        self._sinks["content"] = self.parts.text
        self._unread = ""

    def feed(self, text: str, *, is_last: bool) -> Delta:
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
        except ValueError:  # A call that is broken, or was cut short, is given as the text that it is.
            self.parts.text(self._unread + text)
            self._unread, events = "", []
        for event in events:
            if event["type"] == "region_chunk":
                self._sinks.get(event["field"], self._hold)(event["text"])
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                self._unread = ""
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    self._add_call(call)
        return self.parts.take(is_last=is_last)

    def _add_call(self, call: Any) -> None:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return self.parts.text(json.dumps(call, ensure_ascii=False))
        arguments = function.get("arguments") or {}
        self.parts.begin_call(function["name"])
        return self.parts.arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def _hold(self, text: str) -> None:
        self._unread += text
