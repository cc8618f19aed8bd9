"""Speculation by prompt lookup: if the last few tokens occurred earlier, what followed them there is the draft."""

_GRAM = 3
_FIRST_DRAFT_LENGTH = 3
_MAX_DRAFT_LENGTH = 15


class PromptLookup:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = _GRAM
        self._length = _FIRST_DRAFT_LENGTH

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        for position in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[position - _GRAM : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        start = self._followers.get(tuple(tokens[-_GRAM:]))
        return [] if start is None else tokens[start : start + min(limit, self._length)]

    def learn(self, drafted: int, accepted: int) -> None:
        """Lengthen the next draft if this one was accepted whole, and shorten it if not."""
        self._length = min(2 * self._length + 1, _MAX_DRAFT_LENGTH) if accepted == drafted else max(accepted, 2)
