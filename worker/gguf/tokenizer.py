"""Builds the tokeniser that a GGUF file describes, so that it gives the ids that llama.cpp gives.

transformers' converters differ from it on leading spaces, on most pre-tokenisers, and on BERT's and XLM-RoBERTa's.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from shared.errors import brief
from worker.engine.protocol import UnsupportedError
from worker.gguf.header import Header

_SPACE = "▁"
# A file names only one end token, and its model may end a turn with any of these.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
_ENDS |= {"<eos>", "<EOT>", "▁<EOT>", "<|EOT|>", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"}
_ENDS |= {"<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>"}
_ENDS |= {"<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# The ids of a file that gives none.
_USUAL_IDS = {
    "llama": {"bos": 1, "eos": 2, "unknown": 0},
    "bert": {"bos": 101, "seperator": 102, "unknown": 100, "padding": 0},  # The format spells it so.
    "t5": {"eos": 1, "unknown": 2, "padding": 0},
}


class _Splitting(NamedTuple):
    """How a byte-level vocabulary cuts a text into words."""

    patterns: tuple[str, ...]
    # A word that is a token is taken whole, whatever the merges would make of it. Such models also begin with BOS.
    takes_whole_words: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2, _TEKKEN, _GPT4O = (GGUF_PRE_TOKENIZER_SPLITS[name] for name in ("llama3", "qwen2", "tekken", "gpt-4o"))
_QWEN35 = GGUF_PRE_TOKENIZER_SPLITS["qwen35"]
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama3 llama-v3 llama-bpe falcon3 lfm2": _Splitting((_LLAMA3,), takes_whole_words=True),
        "tekken pixtral": _Splitting((_TEKKEN,), takes_whole_words=True),
        "dbrx smaug-bpe": _Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen stablelm2 megrez": _Splitting((_QWEN2,)),
        "qwen35": _Splitting((_QWEN35,)),
        "gpt-4o": _Splitting((_GPT4O,)),
        "gpt-2 phi-2 mpt olmo roberta-bpe": _Splitting((_GPT2,)),
        "smollm starcoder refact command-r": _Splitting((r"\p{N}", _GPT2)),
        "deepseek-coder": _Splitting(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}


class Tokens:
    """A file's vocabulary."""

    def __init__(self, header: Header) -> None:
        self.header, self.kind = header, header.get("tokenizer.ggml.model", str)
        if self.kind not in _BUILDERS:
            raise UnsupportedError(f"its tokeniser is of the kind {self.kind[:32]!r}")
        self.splitting = _Splitting(())
        if self.kind == "gpt2":
            if (name := header.get("tokenizer.ggml.pre", str, "default")) not in _SPLITTINGS:
                raise UnsupportedError(f"its pre-tokeniser is {name[:32]!r}")
            self.splitting = _SPLITTINGS[name]
        scheme = header.get("tokenizer.ggml.metaspace.prepend_scheme", str, "never")
        if self.kind in ("gpt2", "gemma4") and scheme != "never":
            raise UnsupportedError("its tokeniser puts a space before a text's first word")
        self.texts = header.strings("tokenizer.ggml.tokens")
        self.count = len(self.texts)
        self.types = self._for_each("token_type", TokenType.NORMAL)
        # Converters pad the list to the size of the embeddings.
        while self.texts and self.types[len(self.texts) - 1] == TokenType.UNUSED and self.texts[-1].startswith("[PAD"):
            self.texts.pop()
        self.texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(self.texts)]
        if len(set(self.texts)) < len(self.texts):
            raise UnsupportedError("its vocabulary has a token twice")

    @property
    def scores(self) -> list[float]:
        return self._for_each("scores", 0.0)[: len(self.texts)]

    def id_of(self, role: str) -> int | None:
        token = self.header.get(f"tokenizer.ggml.{role}_token_id", int, _USUAL_IDS.get(self.kind, {}).get(role, -1))
        if role == "bos" and self.kind == "bert":
            token = self.header.get("tokenizer.ggml.cls_token_id", int, token)
        return token if 0 <= token < len(self.texts) else None

    def text_of(self, role: str) -> str | None:
        return None if (token := self.id_of(role)) is None else self.texts[token]

    def flag(self, name: str, default: bool) -> bool:
        return self.header.get(f"tokenizer.ggml.{name}", bool, default)

    def end_ids(self) -> list[int]:
        named = {token for role in _ENDING_ROLES if (token := self.id_of(role)) is not None}
        # In some vocabularies </s> is only a tag of HTML.
        known = (
            token
            for token, text in enumerate(self.texts)
            if text in _ENDS or (text == "</s>" and self.types[token] == TokenType.CONTROL)
        )
        # In gpt-oss's, <|end|> ends only one message of a reply, even if the file names it.
        has_messages = "<|return|>" in self.texts and "<|call|>" in self.texts
        return sorted(token for token in {*named, *known} if not (has_messages and self.texts[token] == "<|end|>"))

    def _for_each(self, name: str, default: float) -> list[float]:
        values: list[float] = self.header.numbers(f"tokenizer.ggml.{name}").tolist() or [default] * self.count
        if len(values) < self.count:
            raise self.header.wrong(f"it has {self.count} tokens, but {len(values)} entries in tokenizer.ggml.{name}")
        if not all(map(math.isfinite, values)):
            raise self.header.wrong(f"its tokenizer.ggml.{name} are not all finite")
        return values


def build_tokenizer(tokens: Tokens) -> Tokenizer:
    try:
        tokenizer = _BUILDERS[tokens.kind](tokens)
        tokenizer.encode("A first trial: é, 語.")
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException"):  # The tokenizers library raises only these.
            raise
        raise UnsupportedError(f"its tokeniser does not work ({brief(error)})") from None
    roles = (tokens.id_of(role) for role in ("bos", "seperator", "unknown"))
    special = {*tokens.end_ids(), *roles}
    # Phi-3 was trained without the white space that its template writes after a control token.
    name = tokens.header.get("general.name", str, "").lower()
    strips = tokens.kind == "llama" and ("phi-3" in name or "phi3" in name)
    added = []
    for token, kind in enumerate(tokens.types[: len(tokens.texts)]):
        is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or token in special
        if is_special or kind == TokenType.USER_DEFINED:
            text = tokenizer.id_to_token(token)
            rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(text, special=is_special, normalized=False, rstrip=rstrip))
    tokenizer.add_tokens(added)
    tokenizer.post_processor = _frame(tokens)
    return tokenizer


def frame_pairs(tokenizer: Tokenizer, before: str, between: str, after: str) -> None:
    """For a reranker that reads its query and document within a prompt."""
    parts = {"before": before, "between": between, "after": after}
    encoded = {name: tokenizer.encode(text, add_special_tokens=False) for name, text in parts.items()}
    runs = [{"id": name, "ids": part.ids, "tokens": part.tokens} for name, part in encoded.items()]
    tokenizer.post_processor = processors.TemplateProcessing("$A", "before $A between $B after", runs)


def _listed_merges(tokens: Tokens, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in tokens.header.strings("tokenizer.ggml.merges"))
    return [pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary and "".join(pair) in vocabulary]


def _byte_level(tokens: Tokens) -> Tokenizer:
    vocabulary = {text: token for token, text in enumerate(tokens.texts)}
    merges = _listed_merges(tokens, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=tokens.splitting.takes_whole_words))
    if tokens.flag("normalizer.nfc", False):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in tokens.splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(tokens: Tokens) -> Tokenizer:
    vocabulary = {text: token for token, text in enumerate(tokens.texts)}
    if tokens.kind == "gemma4":
        merges = _listed_merges(tokens, vocabulary)
    else:
        # Finding merges takes time by the square of a token's length, and no real token comes near this one.
        scores = {text: score for text, score in zip(tokens.texts, tokens.scores, strict=True) if len(text) <= 256}
        merges = generate_merges(vocabulary, scores)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=tokens.text_of("unknown"), byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if tokens.flag("add_space_prefix", tokens.kind == "llama"):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _wordpiece(tokens: Tokens) -> Tokenizer:
    """The file marks the pieces that begin a word, where BERT marks those that continue one."""

    def respelled(text: str, kind: float) -> str:
        if text.startswith(_SPACE) and len(text) > 1:
            return text[1:]
        is_bracketed = text.startswith("[") and text.endswith("]")
        return f"##{text}" if kind == TokenType.NORMAL and not is_bracketed else text

    texts = list(map(respelled, tokens.texts, tokens.types))
    if (unknown := tokens.id_of("unknown")) is None or len(set(texts)) < len(texts):
        raise UnsupportedError("its vocabulary is not one of WordPiece")
    vocabulary = {text: token for token, text in enumerate(texts)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=texts[unknown]))
    lowercase = tokens.flag("normalizer.lowercase", True)
    strip_accents = tokens.flag("normalizer.strip_accents", lowercase)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def _unigram(tokens: Tokens) -> Tokenizer:
    if (unknown := tokens.id_of("unknown")) is None:
        raise tokens.header.wrong("its vocabulary has no token for unknown text")
    tokenizer = Tokenizer(models.Unigram(list(zip(tokens.texts, tokens.scores, strict=True)), unknown))
    steps: list[normalizers.Normalizer] = []
    if table := tokens.header.numbers("tokenizer.ggml.precompiled_charsmap").tobytes():
        # The library allocates as much as the table's first word says.
        if not 1024 <= int.from_bytes(table[:4], "little") <= len(table) - 4:
            raise tokens.header.wrong("its table for normalising text is cut short")
        steps.append(normalizers.Precompiled(table))
    if tokens.flag("remove_extra_whitespaces", False):
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "always" if tokens.flag("add_space_prefix", False) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def _frame(tokens: Tokens) -> processors.TemplateProcessing:
    """The special tokens around one text, and around a pair."""
    is_bert = tokens.kind == "bert"
    is_roberta = not is_bert and tokens.header.get("general.architecture", str).endswith("bert")
    usually_starts = tokens.kind == "llama" or is_roberta or tokens.splitting.takes_whole_words
    starts = is_bert or tokens.kind == "gemma4" or tokens.flag("add_bos_token", usually_starts)
    ends = is_bert or tokens.flag("add_eos_token", tokens.kind == "t5" or is_roberta)
    ids = {"start": tokens.id_of("bos") if starts else None}
    ids["end"] = tokens.id_of("seperator" if is_bert else "eos") if ends else None
    start, end = ([] if ids[name] is None else [name] for name in ("start", "end"))
    second = ["$B:1", *(f"{name}:1" for name in end)] if is_bert else [*end * is_roberta, "$B:0", *end]
    runs = [{"id": name, "ids": [one], "tokens": [tokens.texts[one]]} for name, one in ids.items() if one is not None]
    return processors.TemplateProcessing([*start, "$A", *end], [*start, "$A", *end, *second], runs)


_BUILDERS: dict[str, Callable[[Tokens], Tokenizer]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _sentencepiece,
    "bert": _wordpiece,
    "t5": _unigram,
}
