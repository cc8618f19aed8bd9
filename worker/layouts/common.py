"""What the translations of original layouts share."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.tokenization_utils_base import generate_merges

from shared.errors import FatalError
from worker.engine.files import read_json, weight_files

Tensors = dict[str, torch.Tensor]

_USER_DEFINED = 4


@dataclass(frozen=True)
class Original:
    folder: Path
    config: dict[str, Any]
    locate: Callable[[str], Path]

    @property
    def shards(self) -> list[Path]:
        return weight_files(self.folder)

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        return dict(read_json(self.folder / "tokenizer_config.json"))

    @property
    def added_tokens(self) -> dict[int, str]:
        listed = self.tokenizer_config.get("added_tokens_decoder", {})
        added = {number: text for text, number in read_json(self.folder / "added_tokens.json").items()}
        return dict(sorted((added | {int(number): token["content"] for number, token in listed.items()}).items()))

    def special_tokens(self, **defaults: str) -> dict[str, Any]:
        given = {name: self.tokenizer_config.get(name) for name in ("bos_token", "eos_token", "unk_token")}
        texts = {name: token["content"] if isinstance(token, dict) else token for name, token in given.items() if token}
        return defaults | texts

    def write_generation_config(self, target: Path, **changes: Any) -> None:
        config = read_json(self.folder / "generation_config.json") | changes
        (target / "generation_config.json").write_text(json.dumps(config))


def renamed(tensors: Tensors, rules: dict[str, str]) -> Tensors:
    """Apply each of `rules` (pattern to replacement) to every name, in order."""

    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items() if not name.endswith(("inv_freq", "position_ids"))}


def split_qkv(tensors: Tensors, fused: str, split: Callable[[torch.Tensor], Any]) -> Tensors:
    """Weights with `fused` in their names become `q_proj`, `k_proj` and `v_proj`."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        if fused in name:
            result |= {
                name.replace(fused, f"{kind}_proj"): part for kind, part in zip("qkv", split(tensor), strict=True)
            }
        else:
            result[name] = tensor
    return result


def native_config(model_type: str, given: dict[str, Any], **changes: Any) -> Any:
    """Takes from `given` only what the native class knows, which leaves out the hooks for the publisher's code."""
    known = {*AutoConfig.for_model(model_type).to_dict(), "rope_theta", "rope_scaling"}
    known -= {"model_type", "architectures"}
    return AutoConfig.for_model(model_type, **{name: given[name] for name in known & given.keys()} | changes)


def read_tokenizer(original: Original, *extra_tokens: str, **named_tokens: str) -> Any:
    """From whichever of the usual files is there, without the publisher's own class."""
    folder, special = original.folder, original.special_tokens()
    if (folder / "tokenizer.model").exists():
        special = original.special_tokens(bos_token="<s>", eos_token="</s>", unk_token="<unk>")
        backend = _from_sentencepiece(original, special)
    elif (folder / "tokenizer.json").exists():
        backend = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).backend_tokenizer
    elif (folder / "merges.txt").exists():
        backend = Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
    else:
        raise FatalError(f"{folder} has no tokeniser: no tokenizer.model, tokenizer.json or merges.txt.")
    backend.add_special_tokens([*original.added_tokens.values(), *extra_tokens])
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named_tokens, **special)


def _from_sentencepiece(original: Original, special: dict[str, Any]) -> Any:
    schema: Any = import_module("sentencepiece.sentencepiece_model_pb2")  # Its classes are made at run time.
    model = schema.ModelProto.FromString((original.folder / "tokenizer.model").read_bytes())
    added = original.added_tokens
    # InternLM gives its control tokens the ids of pieces that were left unused.
    texts = [added.get(number, piece.piece) for number, piece in enumerate(model.pieces)]
    vocabulary = {text: number for number, text in enumerate(texts)}
    merges = generate_merges(vocabulary, {text: piece.score for text, piece in zip(texts, model.pieces, strict=True)})
    tokenizer = LlamaTokenizer(
        vocab=vocabulary,
        merges=merges,
        add_prefix_space=model.normalizer_spec.add_dummy_prefix,
        add_bos_token=original.tokenizer_config.get("add_bos_token", True),
        **special,
    )
    whole = (piece.piece for piece in model.pieces if piece.type == _USER_DEFINED)
    tokenizer.add_tokens([text for text in whole if text in vocabulary])
    return tokenizer.backend_tokenizer
