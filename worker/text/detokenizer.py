"""Decodes one token at a time, so that the pieces add up to the decoding of all the tokens together."""

from collections.abc import Sequence, Set

from worker.text.vocabulary import Vocabulary

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 8


class Detokenizer:
    """A token's text depends on its neighbours (a leading space, half a character), so a short window is decoded."""

    def __init__(
        self, vocabulary: Vocabulary, context: Sequence[int] = (), *, keep: Set[int | None] = frozenset()
    ) -> None:
        """`context` is what the text continues, such as a prompt. Special tokens are left out, but for `keep`."""
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids - keep if keep else vocabulary.special_ids
        self._window = [token for token in context[-_CONTEXT_TOKENS:] if token not in self._skipped]
        while vocabulary.decode(self._window).startswith(_BROKEN):
            del self._window[0]
        self._num_settled = len(self._window)
        self._emitted = len(vocabulary.decode(self._window).rstrip(_BROKEN))

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._vocabulary.decode(self._window)
        new = text.rstrip(_BROKEN)[self._emitted :]
        self._emitted += len(new)
        if not text.endswith(_BROKEN):
            self._slide()
        return new

    def flush(self) -> str:
        """What is left at the end: a character that was cut off, if anything."""
        if self._num_settled == len(self._window):
            return ""
        return self._vocabulary.decode(self._window)[self._emitted :]

    def _slide(self) -> None:
        recent = self._window[self._num_settled :]
        text = self._vocabulary.decode(recent)
        # The new window must decode to something whole, or the next token would be read as the start of a text.
        if text and not text.startswith(_BROKEN):
            self._window, self._emitted = recent, len(text)
        self._num_settled = len(self._window)
