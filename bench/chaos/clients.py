"""Clients that behave as the promises expect: they retry a 503, and resume with their Idempotency-Key."""

import asyncio
import json
import random
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp

from bench.harness.stack import MODEL

# The ids of a, b and c in the tiny model. Favouring them makes stop strings, and near misses, common.
_LETTERS = dict.fromkeys(("64", "65", "66"), 7)
_KINDS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1.0, "top_p": 0.95},
    {"temperature": 0.8, "n": 3, "frequency_penalty": 0.2},
    {"temperature": 1.0, "n": 2, "logit_bias": _LETTERS, "stop": ["abcab", "ccba", "aaaaa"]},
]
# Long enough for faults to strike in the middle of a JSON value, of a tool call and of a block of reasoning.
_SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "pattern": "^[a-z]{20,30}$"}, "count": {"enum": [1, 22, 333]}},
    "required": ["word", "count"],
    "additionalProperties": False,
}
_CHATS: list[dict[str, Any]] = [
    {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    {"tools": [{"function": {"name": "note", "parameters": _SCHEMA}}], "tool_choice": "required", "max_tokens": 120},
    {"chat_template_kwargs": {"enable_thinking": True}, "ignore_eos": True},
]

# Each choice's text and finish reason, and the usage.
Outcome = tuple[dict[int, str], dict[int, str], tuple[int, int]]


def request_number(seed: int, number: int) -> dict[str, Any]:
    generator = random.Random(f"{seed} {number}")
    prompt = [generator.randrange(90, 250) for _ in range(generator.randint(1, 60))]
    common = {"model": MODEL, "seed": number, "stream": True}
    length = {"max_tokens": generator.randint(30, 120), "stream_options": {"include_usage": True}}
    if (kind := number % (len(_KINDS) + len(_CHATS))) < len(_KINDS):
        return common | length | {"prompt": prompt, "ignore_eos": True} | _KINDS[kind]
    chat = {"messages": [{"role": "user", "content": str(prompt[:8])}], "reasoning_effort": "none"}
    return common | length | chat | _CHATS[kind - len(_KINDS)]


@dataclass(eq=False)
class Client:
    body: dict[str, Any]
    key: str | None = None
    job_id: str = ""
    url: str = ""
    response: aiohttp.ClientResponse | None = None
    times: list[float] = field(default_factory=list)
    error: dict[str, Any] | None = None
    refusals: int = 0
    started_at: float = field(default_factory=time.monotonic)
    ended_at: float = 0
    stalled_until: float = 0
    _texts: dict[int, str] = field(default_factory=lambda: defaultdict(str))
    _reasons: dict[int, str] = field(default_factory=dict)
    _usage: tuple[int, int] = (0, 0)
    _last_event_id: str | None = None

    @property
    def outcome(self) -> Outcome:
        return dict(self._texts), self._reasons, self._usage

    def longest_pause(self, start: float, end: float) -> float | None:
        return max((b - a for a, b in pairwise(self.times) if b > start and a < end), default=None)

    async def run(self, http: aiohttp.ClientSession, urls: list[str]) -> None:
        """Tries the gateways in turn until the reply has ended, one way or the other."""
        for attempt in range(2000):
            self.url = urls[attempt % len(urls)]
            try:
                if await self._read(http):
                    return
            except aiohttp.ClientError as error:
                if not self.key:
                    self.error = {"code": "connection_lost", "message": repr(error)}
                    return
            await asyncio.sleep(0.05)
        self.error = {"code": "never_served"}

    async def _read(self, http: aiohttp.ClientSession) -> bool:
        headers = {"Idempotency-Key": self.key, "Last-Event-ID": self._last_event_id}
        given = {name: value for name, value in headers.items() if value}
        route = "chat/completions" if "messages" in self.body else "completions"
        async with http.post(f"{self.url}/v1/{route}", json=self.body, headers=given) as self.response:
            if self.response.status != 200:
                error = (await self.response.json())["error"]
                if error["code"] in ("redis_unavailable", "redis_full"):
                    self.refusals += 1
                    return False
                self.error = error
                return True
            self.job_id, event_id = self.response.headers["x-request-id"], None
            async for line in self.response.content:
                if (stall := self.stalled_until - time.monotonic()) > 0:
                    await asyncio.sleep(stall)
                if line.startswith(b"id: "):
                    event_id = line[4:].strip().decode()
                elif line.startswith(b"data: {"):
                    self._take(json.loads(line[6:]))
                    self._last_event_id = event_id
                elif line.startswith(b"data: [DONE]"):
                    return True
        raise aiohttp.ClientPayloadError("the stream ended without [DONE]")

    def _take(self, event: dict[str, Any]) -> None:
        self.times.append(time.monotonic())
        self.error = event.get("error")
        for choice in event.get("choices", ()):
            self._texts[choice["index"]] += choice["text"] if "text" in choice else _spelled(choice["delta"])
            if choice["finish_reason"]:
                self._reasons[choice["index"]] = choice["finish_reason"]
        if usage := event.get("usage"):
            self._usage = (usage["prompt_tokens"], usage["completion_tokens"])


def _spelled(delta: dict[str, Any]) -> str:
    """Each character with a mark of the part that it came in, so that one which strays into another shows."""
    functions = [call["function"] for call in delta.get("tool_calls", ())]
    calls = "".join(function.get("name", "") + function["arguments"] for function in functions)
    parts = {"r": delta.get("reasoning_content", ""), "t": delta.get("content", ""), "c": calls}
    return "".join(mark + letter for mark, text in parts.items() for letter in text)
