"""Fill-in-the-middle: the tokens by which a model knows it, and the prompt that they make."""

from dataclasses import dataclass

from worker.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Infill:
    end_ids: frozenset[int]

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "Infill | None":
        return None
