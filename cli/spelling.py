"""What a mistyped word was meant to be."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggestion(typed: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """A sentence to add to a message, or nothing if no known word is close."""
    words = list(known)
    meant = [word for word in words if word.startswith(typed)] or get_close_matches(typed, words, 1, cutoff)
    return f" Did you mean {' or '.join(meant[:3])}?" if meant else ""
