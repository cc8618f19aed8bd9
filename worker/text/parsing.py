"""Separates a reply into answer, reasoning and tool calls. How the text was split into tokens makes no difference."""

import json
from collections.abc import Callable
from typing import Any

from shared.chunks import Delta
from shared.jobs import GenerateJob
from worker.text.formats import Format
from worker.text.parts import Parts
from worker.text.scanner import Parsing, Scanner


class Parser:
    def __init__(self, job: GenerateJob, own: Format, *, is_thinking: bool) -> None:
        """`is_thinking`: the prompt has opened a block of reasoning."""
        self.parts = Parts(job)
        self.markers = own.markers
        self._reply = Scanner()
        self._parsing = self._parse(own, is_thinking)

    def feed(self, text: str, *, is_last: bool) -> Delta:
        self._reply.text += text
        self._reply.has_ended = is_last
        next(self._parsing, None)
        return self.parts.take(is_last=is_last)

    def _parse(self, own: Format, is_thinking: bool) -> Parsing[None]:
        reply, parts = self._reply, self.parts
        if own.answer_start:  # Such a format marks every part of a reply itself.
            return (yield from own.parse(reply, parts))
        if own.thought and (is_thinking or (yield from reply.take(own.thought[0]))):
            yield from reply.until(own.thought[1], into=parts.reasoning)
            parts.trim_start()
        if parts.schemas:
            yield from own.parse(reply, parts)
        else:
            yield from reply.until(into=parts.text)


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
