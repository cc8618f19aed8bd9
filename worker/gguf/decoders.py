"""Llama and its kin, under transformers' names. A family that differs in more than settings overrides a step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch

from worker.engine.protocol import UnsupportedError
from worker.gguf.mixtures import Mixture
from worker.gguf.rope import rope_parameters
from worker.gguf.translation import Translation

_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
POST_ATTENTION_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
SANDWICH_NORMS = POST_ATTENTION_NORMS | {
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


@dataclass(frozen=True)
class Decoder:
    model_type: str
    # Adds the settings that only this family has.
    configure: Callable[[Translation], None] = lambda _: None
    # The converter reordered the rows of Q and K, so that RoPE turns neighbours, and not a head's two halves.
    is_permuted: bool = False
    # A layer's norms, by transformers' names and the file's.
    norms: Mapping[str, str] = field(default_factory=_NORMS.copy)
    # The converter added this to the weights of the norms.
    norm_offset: float = 0.0
    has_head_norms: bool = False
    has_merged_projections: bool = False
    has_partial_rope: bool = False
    # The projections that have biases: always, or if the file has any.
    biased: str = ""
    may_be_biased: str = ""
    mixture: Mixture | None = None

    # The family's own names for what Llama's name.
    names: ClassVar[Mapping[str, str]] = {}
    # Each head's query is followed by a gate of the same size.
    has_gated_attention: ClassVar[bool] = False

    def translate(self, model: Translation, max_model_len: int | None) -> None:
        if not model.setting("attention.causal", bool, True):
            raise UnsupportedError(f"it is a {model.architecture} model whose attention is not causal")
        self._sizes(model)
        config, width = model.config, model.config["hidden_size"]
        config |= {"model_type": self.model_type, "tie_word_embeddings": "output.weight" not in model.header.tensors}
        config["rms_norm_eps"] = model.positive("attention.layer_norm_rms_epsilon", float)
        model.linear("model.embed_tokens", "token_embd", (config["vocab_size"], width))
        if not config["tie_word_embeddings"]:
            model.linear("lm_head", "output", (config["vocab_size"], width))
        self._ends(model)
        for layer in range(config["num_hidden_layers"]):
            ours, theirs = f"model.layers.{layer}", f"blk.{layer}"
            for name, their_name in self.norms.items():
                self._norm(model, f"{ours}.{name}", f"{theirs}.{their_name}", width)
            self._mixer(model, ours, theirs, layer)
            self._feed_forward(model, ours, theirs, layer)
        config["rope_parameters"] = self._rope(model, max_model_len)
        self.configure(model)

    def _sizes(self, model: Translation) -> None:
        if not self.mixture and model.setting("expert_count", int, 0):
            raise UnsupportedError("it is a mixture of experts")
        _, width, heads, _ = model.sizes()
        self._heads(model, model.positive("attention.head_count_kv", int, heads))
        if width % heads:
            raise UnsupportedError("its heads are of an unusual size")

    def _heads(self, model: Translation, kv_heads: int, suffix: str = "") -> None:
        """`suffix` is that of the settings which give a head's size."""
        heads = model.config["num_attention_heads"]
        dim = model.positive(f"attention.key_length{suffix}", int, model.config["hidden_size"] // heads)
        if kv_heads < 1 or heads % kv_heads or dim % 2:
            raise model.header.wrong(f"it claims {heads} heads of {dim} for {kv_heads} heads of keys")
        if model.setting(f"attention.value_length{suffix}", int, dim) != dim:
            raise UnsupportedError("its heads are of an unusual size")
        model.config |= {"num_key_value_heads": kv_heads, "head_dim": dim}

    def _ends(self, model: Translation) -> None:
        """What lies outside the layers, but for the embeddings and the output layer."""
        self._norm(model, "model.norm", "output_norm", model.config["hidden_size"])

    def _mixer(self, model: Translation, ours: str, theirs: str, layer: int) -> None:
        self._attention(model, ours, theirs, model.config["head_dim"], model.config["num_key_value_heads"])

    def _attention(
        self, model: Translation, ours: str, theirs: str, dim: int, kv_heads: int, kinds: str = "qkv"
    ) -> None:
        """`kinds` are the projections that the layer has."""
        config, ours = model.config, f"{ours}.self_attn"
        width, queries, keys = config["hidden_size"], config["num_attention_heads"] * dim, kv_heads * dim
        for kind in kinds.removesuffix("v") if self.has_head_norms else "":
            self._norm(model, f"{ours}.{self._own(f'{kind}_norm')}", f"{theirs}.attn_{kind}_norm", dim)
        model.linear(f"{ours}.{self._own('o_proj')}", f"{theirs}.attn_output", (width, queries))
        if self.has_merged_projections:
            if f"{theirs}.attn_q.weight" in model.header.tensors:
                raise UnsupportedError(f"it is a {model.architecture} model with separate projections")
            model.linear(f"{ours}.qkv_proj", f"{theirs}.attn_qkv", (queries + 2 * keys, width))
            return
        if f"{theirs}.attn_qkv.weight" in model.header.tensors:
            raise UnsupportedError(f"it is a {model.architecture} model with merged projections")
        biased = self.biased or (self.may_be_biased if "blk.0.attn_q.bias" in model.header.tensors else "")
        if self.may_be_biased:
            config["attention_bias"] = bool(biased)
        for kind in kinds:
            size = keys if kind != "q" else 2 * queries if self.has_gated_attention else queries
            names = f"{ours}.{kind}_proj", f"{theirs}.attn_{kind}"
            model.take(f"{names[1]}.weight", size, width)  # Before `size` is trusted with memory.
            rows = _halves(size, dim) if self.is_permuted and kind != "v" else None
            model.linear(*names, (size, width), rows)
            if kind in biased:
                _bias_or_zeros(model, *names, size, rows)
        if "o" in biased:
            _bias_or_zeros(model, f"{ours}.o_proj", f"{theirs}.attn_output", width, None)

    def _feed_forward(self, model: Translation, ours: str, theirs: str, layer: int) -> None:
        if self.mixture:
            self.mixture.translate(model, ours, theirs)
        else:
            self._dense(model, ours, theirs, model.config["intermediate_size"])

    def _dense(self, model: Translation, ours: str, theirs: str, inner: int) -> None:
        width = model.config["hidden_size"]
        model.linear(f"{ours}.{self._own('mlp.down_proj')}", f"{theirs}.ffn_down", (width, inner))
        if self.has_merged_projections:
            model.linear(f"{ours}.mlp.gate_up_proj", f"{theirs}.ffn_up", (2 * inner, width))
            return
        for kind in ("gate", "up"):
            model.linear(f"{ours}.{self._own(f'mlp.{kind}_proj')}", f"{theirs}.ffn_{kind}", (inner, width))

    def _rope(self, model: Translation, max_model_len: int | None) -> dict[str, Any]:
        return rope_parameters(model, max_model_len, may_be_partial=self.has_partial_rope)

    def _norm(self, model: Translation, ours: str, theirs: str, size: int) -> None:
        model.small(f"{ours}.weight", f"{theirs}.weight", size, change=lambda weight: weight - self.norm_offset)

    def _own(self, name: str) -> str:
        return self.names.get(name, name)


def _bias_or_zeros(model: Translation, ours: str, theirs: str, size: int, rows: np.ndarray | None) -> None:
    """A file may leave out any bias, while transformers has all of them or none."""
    if f"{theirs}.bias" in model.header.tensors:
        model.bias(ours, theirs, size, rows)
    else:
        model.weights[f"{ours}.bias"] = lambda: torch.zeros(size)


def _halves(size: int, dim: int) -> np.ndarray:
    """For each head, its even rows and then its odd ones."""
    return np.arange(size).reshape(-1, dim // 2, 2).swapaxes(1, 2).flatten()
