"""A loaded model: what a worker serves."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from worker.compat.fastchat import describe_conversation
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

    @cached_property
    def card(self) -> dict[str, str | int]:
        """What gateways need to know of it."""
        info, conversation = self.engine.info, describe_conversation(self.text)
        return {
            "task": info.task,
            "context_length": info.context_length,
            "vocab_size": info.vocab_size,
            "chat": int(info.task == "generate" and self.text.chat_template is not None),
            "vision": int(self.text.images is not None),
            "aliases": " ".join(self.aliases),
            "conversation": json.dumps(conversation) if conversation else "",
        }


Loader = Callable[[Report], Model]
