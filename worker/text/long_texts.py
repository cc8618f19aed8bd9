"""Gives a tokeniser a bounded amount of text at a time. It takes over 100 bytes of memory for each byte that it is
given, and holds the GIL while it hands back the ids."""

import re
from collections.abc import Callable, Iterable, Iterator

Encode = Callable[[str], list[int]]

PIECE_LENGTH = 65_536
# How many characters on each side of a cut are taken to affect the tokens there.
_CONTEXT = 512
_WORD_END = re.compile(r"(?<=[^\W_])[\W_]")


def in_groups(texts: Iterable[str]) -> Iterator[list[str]]:
    """In order. A group of several texts is no longer than a piece."""
    group: list[str] = []
    length = 0
    for text in texts:
        if group and length + len(text) > PIECE_LENGTH:
            yield group
            group, length = [], 0
        group.append(text)
        length += len(text)
    if group:
        yield group


def encode_in_pieces(text: str, encode: Encode, *, cuts_words: bool, length: int = PIECE_LENGTH) -> Iterator[list[int]]:
    """Joined, these are the ids of the whole text. A stretch with no place to cut is encoded whole.

    `cuts_words` suits BPE, where the end of a very long word does not change its start. In Unigram it can."""
    # Each piece begins with some of the one before, since a tokeniser treats the start of a text differently.
    start, num_repeated = 0, 0
    for position in range(length, len(text), length):
        if cut := _find_cut(text, position, position + length // 2, encode):
            end, num_before = cut
            yield encode(text[start:end])[num_repeated:]
            start, num_repeated = max(end - _CONTEXT, 0), num_before
        elif cuts_words:
            ids = encode(text[start:position])
            if overlap := _find_overlap(text, position, ids, encode):
                restart, num_before, num_after = overlap
                yield ids[num_repeated:-num_after]
                start, num_repeated = restart, num_before
            else:
                cuts_words = False  # Or each further try would encode all of this again.
    yield encode(text[start:])[num_repeated:]


def _find_cut(text: str, start: int, end: int, encode: Encode) -> tuple[int, int] | None:
    """The end of a word where what follows does not change the tokens before, and how many tokens its context has."""
    for _, found in zip(range(16), _WORD_END.finditer(text, start, end), strict=False):
        cut = found.start()
        context = text[max(cut - _CONTEXT, 0) : cut]
        before = encode(context)
        if encode(context + text[cut : cut + _CONTEXT])[: len(before)] == before:
            return cut, len(before)
    return None


def _find_overlap(text: str, end: int, ids: list[int], encode: Encode) -> tuple[int, int, int] | None:
    """A start from which encoding falls into step with `ids`, which stop at `end`; and how many of its tokens lie
    before and after the seam. In a run of one letter, only some starts do."""
    for start in range(end - 2 * _CONTEXT, end - 2 * _CONTEXT + 128):
        tail = encode(text[start:end])
        if (num_after := len(tail) // 2) > 1 and tail[-num_after - 1 :] == ids[-num_after - 1 :]:
            return start, len(tail) - num_after, num_after
    return None
