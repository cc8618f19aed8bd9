"""Which of Redis's keys a backup carries."""

import re
from collections import Counter
from enum import Enum

from cli.backup.archive import Piece
from shared.models.definitions import VERSION_FIELD
from shared.redis import names

_TAG = r"\{[^{}]+\}"


class Kind(Enum):
    """Each with a pattern for the names of its keys."""

    KEYS = names.API_KEYS
    DEFINITIONS = names.DEFINITIONS
    # So that a batch's lines wait for their model, as they do after a restart, and are not refused.
    CARD = rf"baton:{_TAG}:card"
    MODELS = names.MODELS
    USAGE = rf"baton:{_TAG}:usage(-days|:[0-9-]+)?"
    SPENT = rf"baton:limits:{_TAG}:spent:[0-9-]+"
    CHANGES = names.CHANGES
    FILE = rf"baton:file:{_TAG}(:output|:errors)?"
    BATCH = rf"baton:batch:{_TAG}"
    # It is carried with its file or batch.
    PART = rf"baton:file:{_TAG}(:output|:errors)?:parts|baton:batch:{_TAG}:finished"
    INDEX = r"baton:(files|batches)-of:[0-9a-f]*"


_ANY = re.compile("|".join(f"(?P<{kind.name}>{kind.value})" for kind in Kind))
_NOUNS = {Kind.DEFINITIONS: "model definition", Kind.KEYS: "key", Kind.FILE: "file", Kind.BATCH: "batch"}
# The field of the definitions that tells processes to read them again.
DEFINITIONS_VERSION = VERSION_FIELD.encode()


def kind_of(key: str) -> Kind | None:
    return Kind[found.lastgroup] if (found := _ANY.fullmatch(key)) and found.lastgroup else None


def is_known(piece: Piece) -> bool:
    return kind_of(piece.key) is not None


def tag_of(key: str) -> str:
    return key.partition("{")[2].partition("}")[0]


def batch_id_of(key: str) -> str:
    """Of the batch that has this key's hash tag."""
    return f"batch_{tag_of(key)}"


def in_words(counts: Counter[Kind]) -> str:
    """As `1 key, 2 files and usage`."""
    words = [
        f"{count} {noun}{'' if count == 1 else 'es' if noun == 'batch' else 's'}"
        for kind, noun in _NOUNS.items()
        if (count := counts[kind])
    ]
    *first, last = [*words, *(["usage"] if counts[Kind.USAGE] else [])] or ["nothing"]
    return f"{', '.join(first)} and {last}" if first else last
