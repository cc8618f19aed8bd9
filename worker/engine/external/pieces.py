"""llama-server streams a token that ends inside a character without its id. This finds the ids again from the text."""

import codecs
from collections.abc import Iterable


class Pieces:
    def __init__(self, pieces: Iterable[bytes]) -> None:
        """`pieces` holds each token's bytes, in the order of their ids."""
        self._bytes = list(pieces)
        self._ids = {piece: token for token, piece in enumerate(self._bytes)}

    def ends_inside_character(self, tokens: list[int]) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(b"".join(self._bytes[token] for token in tokens[-3:]))
        return bool(decoder.getstate()[0])

    def recover(self, text: str, last: int, count: int) -> list[int]:
        """`count` tokens that spell `text`, ending with `last`. If the model wrote broken UTF-8, which the server has
        replaced, there may be none; then the fewest that spell it."""
        content, ending = text.encode(), self._bytes[last]
        if content.endswith(ending) and (ids := self._spellings(content[: len(content) - len(ending)]).get(count - 1)):
            return [*ids, last]
        spellings = self._spellings(content)
        return spellings[min(spellings)] if spellings else [last]

    def _spellings(self, content: bytes) -> dict[int, list[int]]:
        """One for each possible number of tokens."""
        up_to: list[dict[int, list[int]]] = [{0: []}, *({} for _ in content)]
        for end in range(1, len(content) + 1):
            for start in range(max(end - 64, 0), end):
                if (token := self._ids.get(content[start:end])) is not None:
                    for count, ids in up_to[start].items():
                        up_to[end].setdefault(count + 1, [*ids, token])
        return up_to[-1]
