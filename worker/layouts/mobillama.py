"""MobiLlama: a Llama whose layers all share one MLP, which its files may hold only once."""

import re
from pathlib import Path

from shared.models.templates import CURIOUS_HUMAN, chat_template
from worker.engine.files import Checkpoint, read_tensors
from worker.layouts.common import Original, Tensors, native_config, read_tokenizer, renamed

_MLP = re.compile(r"model\.(?:layers\.\d+\.)?mlp\.(.+)")
_TURNS = {"system": ("", "\n"), "user": ("### Human: ", "\n"), "assistant": ("### Assistant: ", "\n")}


def matches(original: Original) -> bool:
    """Without its code it calls itself a Llama, and loads as one if each layer's MLP was saved."""
    return (
        "mobillama" in repr([original.config.get(name) for name in ("model_type", "architectures", "auto_map")]).lower()
    )


def translate(original: Original, target: Path) -> Checkpoint:
    config = native_config("llama", original.config)
    config.save_pretrained(target)
    tokenizer = read_tokenizer(original)
    own_template = original.tokenizer_config.get("chat_template")
    tokenizer.chat_template = own_template or "{{ bos_token }}" + chat_template(CURIOUS_HUMAN, _TURNS, "### Assistant:")
    tokenizer.save_pretrained(target)
    original.write_generation_config(target, **({} if own_template else {"stop_strings": ["\n###"]}))

    def tensors() -> Tensors:
        found = renamed(read_tensors(original.shards), {})
        shared = {parts[1]: tensor for name, tensor in found.items() if (parts := _MLP.fullmatch(name))}
        layers = range(config.num_hidden_layers)
        return {
            f"model.layers.{layer}.mlp.{name}": tensor for layer in layers for name, tensor in shared.items()
        } | found

    return Checkpoint(target, original.shards, tensors)
