"""Model names as Ollama's clients write them: `[host/][namespace/]model[:tag]`, in any case."""

import re
from collections.abc import Collection

_DEFAULT_TAG = ":latest"
_DEFAULT_PLACE = re.compile(r"^(?:(?:registry\.ollama\.ai/)?library/|registry\.ollama\.ai/|(?:hf|huggingface)\.co/)")


def with_tag(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else name + _DEFAULT_TAG


def match_name(asked: str, names: Collection[str]) -> str | None:
    """The name that `asked` stands for. Of several, the one that is spelled most like it."""
    if asked in names:
        return asked
    for spelling in (with_tag, _canonical):
        wanted = spelling(asked)
        if found := next((name for name in names if spelling(name) == wanted), None):
            return found
    return None


def _canonical(name: str) -> str:
    return _DEFAULT_PLACE.sub("", with_tag(name).lower())
