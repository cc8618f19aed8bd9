"""Everything about a model's text: its tokeniser, its chat template, how its replies end, and its defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shared.jobs import GenerateJob
from worker.engine.protocol import Sampling
from worker.text.control import Escaper, control_tokens
from worker.text.formats import HERMES, Format
from worker.text.grammar import Grammars
from worker.text.infill import Infill
from worker.text.stops import StopFilter
from worker.text.vocabulary import Vocabulary

if TYPE_CHECKING:  # transformers takes seconds to import.
    from worker.text.processor import ImagePreprocessor
    from worker.text.served_images import ServedImages


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    # What the template sees as the current time.
    now: int = 0
    tools: list[dict[str, Any]] = field(default_factory=list)
    # Variables for the template.
    options: dict[str, Any] = field(default_factory=dict)
    is_continued: bool = False
    # False gives the chat as it stands, with no start of a next turn.
    adds_generation_prompt: bool = True


# Gives the prompt.
ChatTemplate = Callable[[Chat], str]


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
    images: "ImagePreprocessor | ServedImages | None" = None
    # Goes before each text that is embedded.
    pooling_prefix: str = ""
    # A text to embed or rerank is cut to fit, unless its request says otherwise.
    truncates: bool = False
    # A reranker's scores run from 0 to 1, unless the request says otherwise.
    normalizes_scores: bool = False
    trusts_control_tokens: bool = False
    template_source: str = ""
    reply_format: Format = HERMES
    # Makes transformers' parser, if the model declares a format of replies that is none of ours.
    declared_parser: Callable[..., Any] | None = None
    grammars: Grammars | None = None
    # These come from its model file.
    completion_template: Callable[[str], str] | None = None
    default_max_tokens: int | None = None
    system_prompt: str = ""
    default_seed: int | None = None
    stops: list[str] = field(default_factory=list)
    # Makes what a reply's text passes through last.
    stop_filter: Callable[[GenerateJob, list[str]], StopFilter] = lambda _, stops: StopFilter(stops)

    @cached_property
    def infill(self) -> Infill | None:
        return Infill.of(self.vocabulary)

    @cached_property
    def escaper(self) -> Escaper:
        if self.trusts_control_tokens:
            return Escaper(())
        added, markers = self.vocabulary.added_tokens, set(self.reply_format.markers)
        control = control_tokens(added, self.template_source) | (markers & added.keys())
        if self.infill:
            control.update(self.infill.tokens)
        if self.images and self.images.placeholder:
            control.add(self.images.placeholder)
        # Some formats mark a call with the tokens that mark a turn. Those are special, and so stay escaped.
        own = {marker for marker in markers if not added.get(marker)} | set(self.reply_format.thought or ())
        return Escaper(control, own, self.template_source, self.reply_format.thought)

    def max_tokens_of(self, job: GenerateJob) -> int | None:
        return (self.default_max_tokens or job.usual_max_tokens) if job.max_tokens is None else job.max_tokens
