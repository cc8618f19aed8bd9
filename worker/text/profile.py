"""Everything about a model's text: its tokeniser, its chat template, how its replies end, and its defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from worker.engine.protocol import Sampling
from worker.text.vocabulary import Vocabulary

if TYPE_CHECKING:  # It imports transformers, which takes seconds.
    from worker.text.processor import ImageReader

# (messages, the time that the template takes for now) -> the prompt, as text or as ids
ChatTemplate = Callable[[list[dict[str, Any]], int], str | list[int]]


@dataclass(frozen=True)
class TextProfile:
    vocabulary: Vocabulary
    chat_template: ChatTemplate | None
    eos_ids: frozenset[int]
    bos_id: int | None = None
    default_sampling: Sampling = field(default_factory=Sampling)
    # Texts that end a reply in a chat, for a model that marks the end of its turn with no token of its own.
    chat_stops: list[str] = field(default_factory=list)
    # The tokeniser puts its special tokens around a rendered chat, unless the template has written them.
    frames_chat: bool = False
    # False where an encoder reads the prompt, and the reply is a text of its own.
    continues_prompt: bool = True
    images: "ImageReader | None" = None
    # Goes before each text that is embedded.
    pooling_prefix: str = ""
