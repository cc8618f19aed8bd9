"""Everything about a model's text: its tokeniser, its chat template, how its replies end, and its defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from worker.engine.protocol import Sampling
from worker.text.vocabulary import Vocabulary

# (messages, the time that the template takes for now) -> the prompt, as text or as ids
ChatTemplate = Callable[[list[dict[str, Any]], int], str | list[int]]


@dataclass(frozen=True)
class TextProfile:
    vocabulary: Vocabulary
    chat_template: ChatTemplate | None
    eos_ids: frozenset[int]
    bos_id: int | None = None
    default_sampling: Sampling = field(default_factory=Sampling)
