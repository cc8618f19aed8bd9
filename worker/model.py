"""A loaded model: what a worker serves."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shared.errors import Code, RequestError
from shared.jobs import Abilities
from worker.engine.protocol import Engine, Report
from worker.text.profile import Chat, TextProfile


@dataclass(frozen=True)
class Model:
    engine: Engine
    # None for a model that hears, speaks or draws.
    profile: TextProfile | None
    # Equal on two workers only if one can continue the other's replies.
    fingerprint: str
    # The names of its LoRA adapters.
    adapters: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    more_card_fields: dict[str, str] = field(default_factory=dict)
    # The kinds of job that it serves.
    tasks: tuple[str, ...] = ()

    @property
    def text(self) -> TextProfile:
        if self.profile is None:
            raise RequestError(Code.INVALID_REQUEST, "This model has no tokeniser for text.", "model")
        return self.profile

    @cached_property
    def card(self) -> dict[str, str]:
        """What gateways need to know of it."""
        info = self.engine.info
        fields = {
            "task": info.task,
            "context_length": info.context_length,
            "vocab_size": info.vocab_size,
            "aliases": " ".join(self.aliases),
            "tasks": " ".join(self.tasks),
            "measured_on": self.fingerprint,
        }
        fields |= self._text_fields() if self.profile else {"chat": 0, "vision": 0}
        return {name: str(value) for name, value in fields.items()} | self.more_card_fields

    def _text_fields(self) -> dict[str, object]:
        info = self.engine.info
        return {
            "chat": int(info.task == "generate" and self.text.chat_template is not None),
            "vision": int(self.text.images is not None),
            "infill": int(info.task == "generate" and self.text.infill is not None),
            "truncates": int(self.text.truncates),
            # With these a gateway can refuse a prompt by its size. They hold for workers of `measured_on`.
            "longest_token": self.text.vocabulary.longest_token,
            "kept_whole": " ".join(_kept_whole(self.text)),
        }

    @cached_property
    def abilities(self) -> Abilities:
        return Abilities.of(self.card)


Loader = Callable[[Report], Model]


def _kept_whole(text: TextProfile) -> Iterator[str]:
    """The roles whose texts the chat template copies whole, even from early turns; and `prompt` if none is applied."""
    if text.completion_template is None:
        yield "prompt"
    long = "Some words.\n" * 10_000 + "End"
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    short, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
    openings: dict[str, list[dict[str, Any]]] = {
        "system": [{"role": "system", "content": long}, short],
        "user": [short | {"content": long}],
        "tool": [short, reply | {"tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": long}],
    }
    for role, opening in openings.items():
        prompt = None
        with suppress(Exception):  # A template refuses a conversation with any exception it likes.
            prompt = text.chat_template and text.chat_template(Chat([*opening, *[reply, short] * 32]))
        if prompt and long in prompt:
            yield role
