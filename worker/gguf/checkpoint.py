"""Decides whether our engines can run a GGUF file, and writes the config and tokeniser that transformers expects."""

import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gguf.constants import PoolingType
from tokenizers import Tokenizer

from shared.errors import FatalError, brief
from worker.engine.files import Checkpoint
from worker.engine.protocol import UnsupportedError
from worker.gguf.encoders import ENCODERS, score_head
from worker.gguf.families import DECODERS, decoder_for
from worker.gguf.header import Header
from worker.gguf.tokenizer import Tokens, build_tokenizer, frame_pairs
from worker.gguf.translation import Translation
from worker.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# Part of a cached folder's name. Raise it when the same file would get another tokeniser.
_VERSION = 1
_POOLINGS = {PoolingType.MEAN.value: "mean", PoolingType.CLS.value: "cls", PoolingType.LAST.value: "lasttoken"}
# The publisher's defaults, by llama.cpp's names and transformers'.
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty", "top_p": "top_p", "min_p": "min_p"}
# The white space next to a text is tokenised with it, as it would be in the whole prompt.
_PAIR_PROMPT = re.compile(r"(.*?)( ?)\{query\}(\n*)(.*?)( ?)\{document\}(.*)", re.DOTALL)


def generates(header: Header) -> bool:
    architecture = header.get("general.architecture", str)
    is_pooled = header.get(f"{architecture}.pooling_type", int, 0) > 0 or "cls.output.weight" in header.tensors
    return not is_pooled and architecture not in ENCODERS


class GgufModel:
    def __init__(self, header: Header, max_model_len: int | None = None) -> None:
        """Raises UnsupportedError for a model that our engines cannot run."""
        self._header, self._model = header, (model := Translation(header))
        if model.architecture == "clip":
            raise FatalError(f"{header.shards[0]} is a projector; serve the model's own file, with this one beside it.")
        if header.get("general.type", str, "model") == "adapter":
            raise FatalError(
                f"{header.shards[0]} is an adapter; give it to a model with --llama-arguments '--lora FILE'."
            )
        if model.architecture in DECODERS:
            decoder_for(model).translate(model, max_model_len)
        elif model.architecture in ENCODERS:
            ENCODERS[model.architecture](model)
        else:
            raise UnsupportedError(f"its architecture is {model.architecture[:32]!r}")
        pooling = model.setting("pooling_type", int, 0)
        self._pooling, self._pair_prompt, kind = None, None, "ForCausalLM"
        if pooling == PoolingType.RANK or "cls.output.weight" in header.tensors:
            score_head(model)
            kind = "ForSequenceClassification"
            if model.architecture in DECODERS:
                self._pair_prompt = _pair_prompt(header)
        elif not generates(header):
            if pooling and pooling not in _POOLINGS:
                raise UnsupportedError(f"its pooling is of an unknown type, number {pooling}")
            self._pooling, kind = _POOLINGS.get(pooling, "mean"), "Model"
        model.config["architectures"] = [f"{model.config['model_type']}{kind}"]
        model.check_all_taken()
        self._tokens = Tokens(header)
        if self._tokens.count != (rows := model.config["vocab_size"]):
            raise header.wrong(f"it has {self._tokens.count} tokens, and embeddings for {rows}")
        self._files = self._describe()

    @property
    def format(self) -> str:
        return self._header.quantization()

    def checkpoint(self, cache_dir: Path, scratch: Path) -> Checkpoint:
        """Building a large tokeniser takes seconds, so the folder is kept in `cache_dir` if that can be written."""
        name = hashlib.sha256(repr((_VERSION, self._header.digest, self._files)).encode()).hexdigest()[:24]
        folder = cache_dir / "gguf" / name
        if not all((folder / file).is_file() for file in (*self._files, "tokenizer.json")):
            files = {file: json.dumps(content) for file, content in self._files.items()}
            files["tokenizer.json"] = self.tokenizer().to_str()
            try:
                _write(folder, files)
            except OSError as error:
                logger.warning("The model's tokeniser cannot be saved (%s), so each start builds it.", brief(error))
                _write(folder := scratch, files)
        weights = self._model.weights
        return Checkpoint(folder, self._header.shards, lambda: {n: read() for n, read in weights.items()}, self.format)

    def tokenizer(self) -> Tokenizer:
        tokenizer = build_tokenizer(self._tokens)
        if self._pair_prompt:
            frame_pairs(tokenizer, *self._pair_prompt.group(1, 4, 6))
        return tokenizer

    def vocabulary(self, plain: Vocabulary) -> Vocabulary:
        return _PromptedPairs(plain, *self._pair_prompt.group(2, 3, 5)) if self._pair_prompt else plain

    def _describe(self) -> dict[str, Any]:
        """The folder's JSON files, all but the tokeniser itself."""
        header, tokens = self._header, self._tokens
        # A reranker's score is read at the last token that is not padding.
        ids = {"bos_token_id": tokens.id_of("bos"), "eos_token_id": None, "pad_token_id": tokens.id_of("padding") or 0}
        tokenizer: dict[str, Any] = {"tokenizer_class": "TokenizersBackend"}
        if tokens.kind != "bert":  # The file spells BERT's tokens otherwise, and BERT has no chat template.
            tokenizer |= {"bos_token": tokens.text_of("bos"), "eos_token": tokens.text_of("eos")}
        if default := header.get("tokenizer.chat_template", str, ""):
            for_tools = header.get("tokenizer.chat_template.tool_use", str, "")
            named = [{"name": "default", "template": default}, {"name": "tool_use", "template": for_tools}]
            tokenizer["chat_template"] = named if for_tools else default
        given = (name for name in _SAMPLING if f"general.sampling.{name}" in header.metadata)
        generation: dict[str, Any] = {_SAMPLING[name]: header.get(f"general.sampling.{name}", float) for name in given}
        if "general.sampling.top_k" in header.metadata:
            generation["top_k"] = header.get("general.sampling.top_k", int)
        suppressed = header.numbers("tokenizer.ggml.suppress_tokens").tolist()
        generation["eos_token_id"] = tokens.end_ids()
        generation["suppress_tokens"] = [int(token) for token in suppressed if 0 <= token < tokens.count]
        files: dict[str, Any] = {"config.json": self._model.config | ids, "tokenizer_config.json": tokenizer}
        files["generation_config.json"] = generation
        if self._pooling:
            files["modules.json"] = [{"type": "Pooling", "path": "1_Pooling"}, {"type": "Normalize", "path": ""}]
            files["1_Pooling/config.json"] = {"pooling_mode": self._pooling}
        return files


class _PromptedPairs(Vocabulary):
    """Gives a query and a document the white space that stands next to them in a reranker's prompt."""

    def __init__(self, plain: Vocabulary, before_query: str, after_query: str, before_document: str) -> None:
        super().__init__(Tokenizer.from_str(plain.as_json()))
        self._around_query, self._before_document = (before_query, after_query), before_document

    def encode_all(
        self, texts: Iterable[str], first: str | None, cut_to: int | None, most_of_text: int | None = None
    ) -> Iterator[tuple[list[int], list[int]]]:
        if first is not None:
            texts, first = (self._before_document + text for text in texts), first.join(self._around_query)
        return super().encode_all(texts, first, cut_to, most_of_text)


def _pair_prompt(header: Header) -> re.Match[str]:
    template = header.get("tokenizer.chat_template.rerank", str, "")
    is_plain = template.count("{query}") == template.count("{document}") == 1 and len(template) < 4096
    if not (is_plain and (parts := _PAIR_PROMPT.fullmatch(template))):
        raise UnsupportedError("it is a reranker with no prompt for a query and then a document")
    return parts


def _write(folder: Path, files: dict[str, str]) -> None:
    """Workers that start together write the same bytes, and none sees half a file."""
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as own:
            (draft := Path(own) / "draft").write_text(content, encoding="utf-8")
            draft.replace(file)
