"""Cuts a text into the pieces that are spoken one at a time."""

import re

_CLOSERS = r"""["'\u2019\u201d\u00bb)\]\u300d\u300f]*"""
# Latin, Arabic and Indic marks end a sentence only before a space. Chinese and Japanese have no spaces.
_END = re.compile(
    rf"(?<![.!?\u2026])[.!?\u2026\u061f\u06d4\u0964]+{_CLOSERS}\s+|[\u3002\uff01\uff1f]+{_CLOSERS}\s*|\n[^\S\n]*\n\s*"
)
# A title, an initial, or the number of a list's item, whose full stop ends nothing.
_ABBREVIATION = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|Mt|Fig|vs|cf|e\.g|i\.e|[A-HJ-Z])|(?:^|\n)\s*\d{1,2})$")
_CLAUSE_END = re.compile(r"[,;:\u2014]\s+|[\u3001\uff0c\uff1b\n]")
_SPACE = re.compile(r"\s+")


def first_sentence(text: str, longest: int) -> str:
    """With the space around it. One of over `longest` characters is cut after a clause, or failing that a word."""
    start = len(text) - len(text.lstrip())
    limit = start + longest
    for end in _END.finditer(text, start):
        if end.start() >= limit:
            break
        is_abbreviated = end[0].rstrip(" ") == "." and _ABBREVIATION.search(text[: end.start()])
        goes_on = end[0][0] in ".\u2026" and "\n" not in end[0] and text[end.end() : end.end() + 1].islower()
        if not (is_abbreviated or goes_on):
            return text[: end.end()]
    if len(text.rstrip()) <= limit:
        return text
    for pattern in (_CLAUSE_END, _SPACE):
        if cuts := [found.end() for found in pattern.finditer(text, start + longest // 4, limit)]:
            return text[: cuts[-1]]
    return text[:limit]
