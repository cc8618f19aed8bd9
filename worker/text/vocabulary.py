"""A tokeniser, as far as serving needs one."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby

from tokenizers import AddedToken, Tokenizer, models

from worker.text.framing import Frame
from worker.text.long_texts import PIECE_LENGTH, encode_in_pieces, in_groups

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_QUICK_TO_DECODE = 4096
# Stands inside a control token that is to be read as text. No client can know it, and as it is only digits, no
# template's quoting or change of case alters it.
ESCAPE = str(10**23 + secrets.randbelow(9 * 10**23))


def visibly_escaped(text: str) -> str:
    """For a tokeniser that is not ours to change: a space of no width breaks up each escaped token."""
    return text.replace(ESCAPE, "\u200b")


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of them. It is nested as a trie, since a vocabulary may have thousands."""
    ordered = sorted(set(texts))
    branches = [
        re.escape(first) + any_of(text[1:] for text in group)
        for first, group in groupby(filter(None, ordered), key=lambda text: text[0])
    ]
    if len(branches) < 2 and "" not in ordered:
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' * ('' in ordered)}" if branches else ""


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


class Vocabulary:
    # Encoding may block on another process.
    is_remote = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Some tokeniser files ask for these, and a prompt is never cut in silence.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._added_ids: dict[str, int] = {added.content: token for token, added in self._added.items()}
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self._sibling: _Sibling | None = None
        self.size: int = tokenizer.get_vocab_size()
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        is_byte_level = any(step.get("type") == "ByteLevel" for step in [decoder, *decoder.get("decoders", ())])
        self._alphabet = _byte_level_alphabet() if is_byte_level else {}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) <= PIECE_LENGTH:
            return self._encode_whole(text, add_special_tokens)
        # One object for each id, where the library would make one for each token.
        ids, known = list[int](), dict[int, int]()
        for piece in encode_in_pieces(
            text, self._encode_whole, cuts_words=isinstance(self._tokenizer.model, models.BPE)
        ):
            ids += map(known.setdefault, piece, piece)
        return self._single_frame.around(ids)[0] if add_special_tokens else ids

    def encode_escaped(self, text: str, control: frozenset[str], *, add_special_tokens: bool) -> list[int]:
        """Those of the `control` tokens that have an ESCAPE in them are read as ordinary text."""
        if self.is_remote:
            return self.encode(visibly_escaped(text), add_special_tokens=add_special_tokens)
        if not self._sibling or self._sibling.control != control:
            self._sibling = _Sibling(self._tokenizer, control)
        ids = self._sibling.encode(text)
        return self._single_frame.around(ids)[0] if add_special_tokens else ids

    @property
    def added_tokens(self) -> dict[str, bool]:
        """The text of each, and whether it is special."""
        return {added.content: added.special for added in self._added.values()}

    def encode_all(
        self, texts: Iterable[str], first: str | None, cut_to: int | None, most_of_text: int | None = None
    ) -> Iterator[tuple[list[int], list[int]]]:
        """The ids and token types of each text, or of each pair of `first` and a text."""
        frame = self._single_frame if first is None else self._pair_frame
        before = [] if first is None else [self.encode(first, add_special_tokens=False)]
        for group in in_groups(texts):
            if len(group) == 1:
                encoded = [self.encode(group[0], add_special_tokens=False)]
            else:
                encoded = [one.ids for one in self._tokenizer.encode_batch_fast(group, add_special_tokens=False)]
            for ids in encoded:
                yield frame.around(*before, ids[:most_of_text], cut_to=cut_to)

    def decode(self, ids: list[int]) -> str:
        if len(ids) > _QUICK_TO_DECODE:  # Unlike `decode`, the batch call releases the GIL.
            return str(self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0])
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def id_of(self, text: str) -> int | None:
        """The id of the added token with this text, if there is one."""
        return self._added_ids.get(text)

    def as_json(self) -> str:
        return str(self._tokenizer.to_str())

    def piece(self, token: int) -> bytes:
        """A token's own bytes, which may be only part of a character."""
        name: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return name.encode()
        if self._alphabet:
            return bytes(self._alphabet.get(letter, ord("?")) for letter in name)
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("▁", " ").encode()

    @cached_property
    def _single_frame(self) -> Frame:
        return Frame(self._tokenizer, is_pair=False)

    @cached_property
    def _pair_frame(self) -> Frame:
        return Frame(self._tokenizer, is_pair=True)

    def _encode_whole(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids


class _Sibling:
    """The same tokeniser with secret names for its control tokens, so that their usual names are text to it."""

    def __init__(self, original: Tokenizer, control: frozenset[str]) -> None:
        self.control, self._names, self._ids = control, dict[str, str](), dict[int, list[int]]()
        tokenizer, added = Tokenizer(original.model), original.get_added_tokens_decoder()
        tokenizer.normalizer, tokenizer.pre_tokenizer = original.normalizer, original.pre_tokenizer
        for token, one in added.items():
            self._names[one.content] = f"<{ESCAPE[::-1]}:{token}>" if one.content in control else one.content
        tokenizer.add_tokens(
            [
                AddedToken(self._names[one.content], lstrip=one.lstrip, rstrip=one.rstrip, normalized=one.normalized)
                for one in added.values()
            ]
        )
        unknown = {piece.id for piece in original.model.tokenize("\U0010fffd")}
        for token, one in added.items():
            # Some models have their control tokens among their ordinary pieces too, and would match those.
            if one.content in control and token == original.model.token_to_id(one.content) and token not in unknown:
                self._ids[token] = [piece.id for letter in one.content for piece in original.model.tokenize(letter)]
        renamed = {one.content: token for token, one in tokenizer.get_added_tokens_decoder().items()}
        self._ids |= {renamed[self._names[one.content]]: [token] for token, one in added.items()}
        self._vocabulary = Vocabulary(tokenizer)
        self._pattern = re.compile(any_of(control & self._names.keys()) or "(?!)")

    def encode(self, text: str) -> list[int]:
        text = self._pattern.sub(lambda found: self._names[found[0]], text).replace(ESCAPE, "")
        ids = self._vocabulary.encode(text, add_special_tokens=False)
        return [own for token in ids for own in self._ids.get(token, (token,))]
