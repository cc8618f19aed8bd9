"""Fill-in-the-middle: the tokens by which a model knows it, and the prompt that they make."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from shared.jobs import PromptJob
from worker.text.vocabulary import Vocabulary


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    # Empty where the reply simply goes on from the prefix.
    middle: str
    is_suffix_first: bool = False


_FAMILIES = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Markers("<PRE>", "<SUF>", "<MID>"),
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),  # Seed-Coder
    _Markers("[PREFIX]", "[SUFFIX]", "", is_suffix_first=True),  # Codestral
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A chat model ends a turn with one token, and a piece of code with any of these.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "▁<EOT>", "<EOT>")
# When both are too long, the suffix keeps this share of the room.
_SUFFIX_SHARE = 4


@dataclass(frozen=True)
class Infill:
    markers: _Markers
    file_separator: str
    # Every token that has a meaning here. A reply ends at any of them.
    tokens: dict[str, int]

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "Infill | None":
        def known(*texts: str) -> dict[str, int]:
            return {text: token for text in texts if (token := vocabulary.id_of(text)) is not None}

        for markers in _FAMILIES:
            if len(own := known(*markers[:3])) == 2 + bool(markers.middle):
                separators = known(*_FILE_SEPARATORS)
                return cls(markers, next(iter(separators), ""), own | separators | known(*_ENDS))
        return None

    @property
    def end_ids(self) -> frozenset[int]:
        return frozenset(self.tokens.values())

    def prompt(
        self, prefix: str, job: PromptJob, encode: Callable[[str, str], list[int]], room: int | None
    ) -> list[int]:
        """`encode` takes a marker and the text after it. Given `room`, what lies farthest from the gap is left out."""
        markers = self.markers
        before, after = encode(markers.prefix, prefix), encode(markers.suffix, job.suffix or "")
        middle = [self.tokens[markers.middle]] if markers.middle else []
        if room is not None and len(before) + len(after) > (left := max(room - len(middle), 2)):
            after = after[: max(left // _SUFFIX_SHARE, left - len(before), 1)]
            before = before[:1] + before[max(1, len(before) + len(after) + 1 - left) :]
        ids = (after + before if markers.is_suffix_first else before + after) + middle
        # The file with the gap follows the others, under a name of its own.
        heading = encode(self.file_separator, "current\n") if self.file_separator else []
        pieces, size = [ids, heading], len(ids) + len(heading)
        for name, text in reversed(job.context_files):
            piece = encode(self.file_separator, f"{name}\n{text}\n")
            if room is not None and (size := size + len(piece)) > room:
                break
            pieces.append(piece)
        return [token for piece in reversed(pieces) for token in piece] if pieces[2:] else ids
