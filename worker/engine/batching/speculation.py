"""Speculation by prompt lookup: where the last few tokens have been seen before, guess what followed them then."""

_GRAM = 3
_FIRST_GUESSES = 3
_MOST_GUESSES = 15


class PromptLookup:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = _GRAM
        self._length = _FIRST_GUESSES

    def guess(self, tokens: list[int], limit: int) -> list[int]:
        for position in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[position - _GRAM : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        start = self._followers.get(tuple(tokens[-_GRAM:]))
        return [] if start is None else tokens[start : start + min(limit, self._length)]

    def learn(self, guessed: int, accepted: int) -> None:
        """Guess further while the guesses hold, and less far after a miss."""
        self._length = min(2 * self._length + 1, _MOST_GUESSES) if accepted == guessed else max(accepted, 2)
