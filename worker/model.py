"""A loaded model: what a worker serves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from shared.jobs import Abilities
from worker.engine.protocol import Engine, Report
from worker.text.profile import TextProfile


@dataclass(frozen=True)
class Model:
    engine: Engine
    text: TextProfile
    # Equal on two workers only if one can continue the other's replies.
    fingerprint: str
    # The names of its LoRA adapters.
    adapters: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    more_card_fields: dict[str, str] = field(default_factory=dict)
    # The kinds of job that it serves.
    tasks: tuple[str, ...] = ()

    @cached_property
    def card(self) -> dict[str, str]:
        """What gateways need to know of it."""
        info = self.engine.info
        fields = {
            "task": info.task,
            "context_length": info.context_length,
            "vocab_size": info.vocab_size,
            "chat": int(info.task == "generate" and self.text.chat_template is not None),
            "vision": int(self.text.images is not None),
            "aliases": " ".join(self.aliases),
            "tasks": " ".join(self.tasks),
        }
        return {name: str(value) for name, value in fields.items()} | self.more_card_fields

    @cached_property
    def abilities(self) -> Abilities:
        return Abilities.of(self.card)


Loader = Callable[[Report], Model]
