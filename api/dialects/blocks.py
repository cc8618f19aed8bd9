"""A reply as a row of blocks, each of reasoning, of text or one call, as Responses and Messages both have it."""

from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from api.dialects.base import StreamedReply, one_line
from api.results import Result
from shared.chunks import Chunk, Delta
from shared.jobs import GenerateJob, Job

Event = dict[str, Any]


def named_event(event: Event) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), one_line(event))


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    # For a call, its arguments.
    text: str = ""
    name: str = ""
    call_id: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):  # The arguments of a call that was cut short are not JSON.
            return msgspec.json.decode(self.text, type=dict[str, Any])
        return {}


class BlockReply(StreamedReply):
    job: GenerateJob

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        super().__init__(job_id, job, request)
        self.blocks: list[Block] = []
        # The delta that ended the reply.
        self.ending: Delta | None = None
        self._has_begun = False

    @abstractmethod
    def begun(self) -> list[Event]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> list[Event]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def ended(self) -> list[Event]: ...

    @abstractmethod
    def message(self) -> object:
        """The reply as it stands."""

    def whole(self, result: Result) -> object:
        self.tally = result.tally
        for delta in result.deltas:
            self.take(delta)
        return self.message()

    def events(self, chunk: Chunk) -> list[bytes]:
        self.tally.count(chunk)
        return [self.encode(event) for delta in chunk.choices for event in self.take(delta)]

    def encode(self, event: Event) -> bytes:
        return named_event(event)

    def begin(self) -> list[Event]:
        """The opening events, unless they have been given."""
        events, self._has_begun = [] if self._has_begun else self.begun(), True
        return events

    def take(self, delta: Delta) -> list[Event]:
        events, calls = self.begin(), list(delta.calls)
        while calls and not calls[0].name:  # The rest of the call that is open comes before anything new.
            events += self._extend("call", calls.pop(0).arguments)
        events += self._extend("reasoning", delta.reasoning) + self._extend("text", delta.text)
        for call in calls:
            if call.name:
                events += self._open(
                    Block("call", len(self.blocks), name=call.name, call_id=self.call_id(0, call.index))
                )
            events += self._extend("call", call.arguments)
        if delta.finish_reason:
            if not self.blocks:
                events += self._open(Block("text", 0))
            self.ending = delta
            events += self.closed(self.blocks[-1]) + self.ended()
        return events

    def _extend(self, kind: Literal["reasoning", "text", "call"], text: str) -> list[Event]:
        if not text:
            return []
        events = [] if self.blocks and self.blocks[-1].kind == kind else self._open(Block(kind, len(self.blocks)))
        self.blocks[-1].text += text
        return events + self.grown(self.blocks[-1], text)

    def _open(self, block: Block) -> list[Event]:
        events = self.closed(self.blocks[-1]) if self.blocks else []
        self.blocks.append(block)
        return events + self.opened(block)
