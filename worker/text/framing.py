"""Puts a tokeniser's special tokens around ids, and truncates them, as the tokenizers library would.

The library keeps what it cuts off as overflow windows, and builds every pairing of a query's windows with a
document's. For two long texts that takes hundreds of megabytes, and it cannot be turned off.
"""

from itertools import groupby

from tokenizers import Tokenizer

_SAMPLE = "a 0"


class Frame:
    def __init__(self, tokenizer: Tokenizer, *, is_pair: bool) -> None:
        """The layout is read from a sample, so it holds for any post-processor."""
        [sample] = tokenizer.encode_batch_fast([(_SAMPLE, _SAMPLE) if is_pair else _SAMPLE])
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        # Each run of tokens: which text it is (None for special tokens), its token type, and the sample's ids.
        self._runs = [
            (text, token_type, [token[2] for token in run])
            for (text, token_type), run in groupby(tokens, key=lambda token: token[:2])
        ]
        self._num_special = sample.sequence_ids.count(None)

    def around(self, *texts: list[int], cut_to: int | None = None) -> tuple[list[int], list[int]]:
        """The ids and token types of one text or of a pair."""
        if cut_to and cut_to >= self._num_special:
            lengths = _longest_first([len(text) for text in texts], cut_to - self._num_special)
            texts = tuple(text[:length] for text, length in zip(texts, lengths, strict=True))
        ids, types = list[int](), list[int]()
        for text, token_type, special in self._runs:
            run = special if text is None else texts[text]
            ids += run
            types += [token_type] * len(run)
        return ids, types


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """The most that each text may keep. The shorter of a pair keeps up to half, and the longer gets the rest."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
