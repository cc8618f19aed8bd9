"""Llama and its kin, under transformers' names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from worker.engine.protocol import UnsupportedError
from worker.gguf.tensors import floats
from worker.gguf.translation import Translation

_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_SANDWICH_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}


@dataclass(frozen=True)
class Decoder:
    model_type: str
    # Adds the settings that only this family has.
    configure: Callable[[Translation], None] = lambda _: None
    # The converter reordered the rows of Q and K, so that RoPE turns neighbours, and not a head's two halves.
    is_permuted: bool = False
    # The converter added this to the weights of the norms.
    norm_offset: float = 0.0
    has_sandwich_norms: bool = False
    has_head_norms: bool = False
    has_merged_projections: bool = False
    # The projections that have biases: always, or if the file has any.
    biased: str = ""
    may_be_biased: str = ""

    def translate(self, model: Translation, max_model_len: int | None) -> None:
        if model.setting("expert_count", int, 0):
            raise UnsupportedError("it is a mixture of experts")
        if not model.setting("attention.causal", bool, True):
            raise UnsupportedError(f"it is a {model.architecture} model whose attention is not causal")
        layers, width, heads, _ = model.sizes()
        kv_heads = model.positive("attention.head_count_kv", int, heads)
        dim = model.positive("attention.key_length", int, width // heads)
        if heads % kv_heads or dim % 2:
            raise model.header.wrong(f"it claims {heads} heads of {dim} for {kv_heads} heads of keys")
        if model.setting("attention.value_length", int, dim) != dim or width % heads:
            raise UnsupportedError("its heads are of an unusual size")
        model.config |= {
            "model_type": self.model_type,
            "num_key_value_heads": kv_heads,
            "head_dim": dim,
            "rms_norm_eps": model.positive("attention.layer_norm_rms_epsilon", float),
            "tie_word_embeddings": "output.weight" not in model.header.tensors,
        }
        vocabulary = (model.config["vocab_size"], width)
        model.linear("model.embed_tokens", "token_embd", vocabulary)
        if not model.config["tie_word_embeddings"]:
            model.linear("lm_head", "output", vocabulary)
        self._norm(model, "model.norm", "output_norm", width)
        for layer in range(layers):
            self._layer(model, f"model.layers.{layer}", f"blk.{layer}")
        model.config["rope_parameters"] = _rope(model, max_model_len, may_be_partial=self.model_type == "phi3")
        self.configure(model)

    def _layer(self, model: Translation, ours: str, theirs: str) -> None:
        config = model.config
        width, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
        for name, their_name in (_SANDWICH_NORMS if self.has_sandwich_norms else _NORMS).items():
            self._norm(model, f"{ours}.{name}", f"{theirs}.{their_name}", width)
        for kind in "qk" if self.has_head_norms else "":
            self._norm(model, f"{ours}.self_attn.{kind}_norm", f"{theirs}.attn_{kind}_norm", dim)
        model.linear(f"{ours}.self_attn.o_proj", f"{theirs}.attn_output", (width, queries))
        model.linear(f"{ours}.mlp.down_proj", f"{theirs}.ffn_down", (width, inner))
        if self.has_merged_projections:
            if f"{theirs}.attn_q.weight" in model.header.tensors:
                raise UnsupportedError(f"it is a {model.architecture} model with separate projections")
            model.linear(f"{ours}.self_attn.qkv_proj", f"{theirs}.attn_qkv", (queries + 2 * keys, width))
            model.linear(f"{ours}.mlp.gate_up_proj", f"{theirs}.ffn_up", (2 * inner, width))
            return
        if f"{theirs}.attn_qkv.weight" in model.header.tensors:
            raise UnsupportedError(f"it is a {model.architecture} model with merged projections")
        for kind in ("gate", "up"):
            model.linear(f"{ours}.mlp.{kind}_proj", f"{theirs}.ffn_{kind}", (inner, width))
        biased = self.biased or (self.may_be_biased if "blk.0.attn_q.bias" in model.header.tensors else "")
        if self.may_be_biased:
            config["attention_bias"] = bool(biased)
        for kind, size in {"q": queries, "k": keys, "v": keys}.items():
            names = f"{ours}.self_attn.{kind}_proj", f"{theirs}.attn_{kind}"
            model.take(f"{names[1]}.weight", size, width)  # Before `size` is trusted with memory.
            rows = _halves(size, dim) if self.is_permuted and kind != "v" else None
            model.linear(*names, (size, width), rows)
            if kind in biased:
                _bias_or_zeros(model, *names, size, rows)
        if "o" in biased:
            _bias_or_zeros(model, f"{ours}.self_attn.o_proj", f"{theirs}.attn_output", width, None)

    def _norm(self, model: Translation, ours: str, theirs: str, size: int) -> None:
        model.small(f"{ours}.weight", f"{theirs}.weight", size, change=lambda weight: weight - self.norm_offset)


def _bias_or_zeros(model: Translation, ours: str, theirs: str, size: int, rows: np.ndarray | None) -> None:
    """A file may leave out any bias, while transformers has all of them or none."""
    if f"{theirs}.bias" in model.header.tensors:
        model.bias(ours, theirs, size, rows)
    else:
        model.weights[f"{ours}.bias"] = lambda: torch.zeros(size)


def _halves(size: int, dim: int) -> np.ndarray:
    """For each head, its even rows and then its odd ones."""
    return np.arange(size).reshape(-1, dim // 2, 2).swapaxes(1, 2).flatten()


def _rope(model: Translation, max_model_len: int | None, *, may_be_partial: bool) -> dict[str, Any]:
    dim, context = model.config["head_dim"], model.config["max_position_embeddings"]
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": model.positive("rope.freq_base", float, 10000.0)}
    if (turned := model.positive("rope.dimension_count", int, dim)) != dim:
        if not may_be_partial or turned > dim or turned % 2 or int(dim * (turned / dim)) != turned:
            raise UnsupportedError(f"its RoPE turns {turned} of a head's {dim} dimensions")
        rope["partial_rotary_factor"] = turned / dim
    kind = model.setting("rope.scaling.type", str, "linear")
    factor = model.setting("rope.scaling.factor", float, model.setting("rope.scale_linear", float, 0.0))
    trained_to = model.setting("rope.scaling.original_context_length", int, 0) or context
    if factor < 0 or trained_to < 0:
        raise model.header.wrong("its RoPE is scaled by a negative number")
    is_scaled = kind != "none" and factor not in (0, 1)
    if divisors := _divisors(model, turned // 2, is_short=(max_model_len or context) <= trained_to):
        if is_scaled and kind != "longrope":
            raise UnsupportedError("its RoPE is scaled in two ways")
        # Of transformers' kinds, only this takes a divisor for each frequency. With one list, it never switches.
        model.config["original_max_position_embeddings"] = context
        rope |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "factor": 1.0}
        scale = model.positive("rope.scaling.attn_factor", float, 1.0)
        return rope | {"original_max_position_embeddings": context, "attention_factor": scale}
    if not is_scaled:
        return rope
    if kind not in ("linear", "yarn") or factor < 1:
        raise UnsupportedError(f"its RoPE is scaled by {kind[:32]!r}, with a factor of {factor}")
    if kind == "yarn":
        given = (name for name in _YARN if model.has(f"rope.scaling.{name}"))
        rope |= {_YARN[name]: model.positive(f"rope.scaling.{name}", float) for name in given}
        rope["truncate"] = model.setting("rope.scaling.yarn_truncate", bool, True)
        rope["original_max_position_embeddings"] = trained_to
    return rope | {"rope_type": kind, "factor": factor}


def _divisors(model: Translation, count: int, *, is_short: bool) -> list[float]:
    """Llama 3 has one list. Phi-3 has two, and as in llama.cpp, the worker's context decides between them."""
    if "rope_freqs.weight" in model.header.tensors:
        stored = model.take("rope_freqs.weight", count)
    elif "rope_factors_long.weight" in model.header.tensors:
        short, long = (model.take(f"rope_factors_{length}.weight", count) for length in ("short", "long"))
        stored = short if is_short else long
    else:
        return []
    divisors = floats(stored)
    if not (divisors.isfinite() & (divisors > 0)).all():
        raise model.header.wrong("its RoPE factors are not all positive")
    return divisors.tolist()


def _granite(model: Translation) -> None:
    if not model.setting("rope.scaling.finetuned", bool, True):  # For Granite, this turns RoPE off.
        raise UnsupportedError("it is a granite model without RoPE")
    model.config |= {
        "logits_scaling": model.positive("logit_scale", float),
        "residual_multiplier": model.setting("residual_scale", float, 0.0) or 1.0,
        "embedding_multiplier": model.setting("embedding_scale", float, 0.0) or 1.0,
        "attention_multiplier": model.setting("attention.scale", float, 0.0) or model.config["head_dim"] ** -0.5,
    }


def _phi3(model: Translation) -> None:
    window = model.setting("attention.sliding_window", int, 0)
    model.config["sliding_window"] = window if 0 < window < model.config["max_position_embeddings"] else None


def _gemma2(model: Translation) -> None:
    _alternate_windows(model, model.positive("attention.sliding_window", int, 4096), period=2, layers_of_27b=46)
    model.config["attn_logit_softcapping"] = model.positive("attn_logit_softcapping", float, 50.0)
    model.config["final_logit_softcapping"] = model.positive("final_logit_softcapping", float, 30.0)


def _gemma3(model: Translation) -> None:
    _alternate_windows(model, model.setting("attention.sliding_window", int, 0), period=6, layers_of_27b=62)
    local = {"rope_type": "default", "rope_theta": model.positive("rope.freq_base_swa", float, 10000.0)}
    model.config["rope_parameters"] = {"full_attention": model.config["rope_parameters"], "sliding_attention": local}
    model.config["final_logit_softcapping"] = model.setting("final_logit_softcapping", float, 0.0) or None


def _alternate_windows(model: Translation, window: int, *, period: int, layers_of_27b: int) -> None:
    config, period = model.config, model.positive("attention.sliding_window_pattern", int, period)
    is_local = [window > 0 and (layer + 1) % period != 0 for layer in range(config["num_hidden_layers"])]
    config["layer_types"] = ["sliding_attention" if local else "full_attention" for local in is_local]
    config["sliding_window"] = window if window > 0 else config["max_position_embeddings"]
    # The file does not hold this. Only the largest Gemmas scale queries by other than the size of a head.
    is_27b = config["num_hidden_layers"] == layers_of_27b
    usual, own = config["head_dim"], config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = own if is_27b else usual


DECODERS = {
    "llama": Decoder("llama", is_permuted=True, may_be_biased="qkvo"),  # Mistral's files say llama too.
    "granite": Decoder("granite", _granite, is_permuted=True, may_be_biased="qkvo"),
    "qwen2": Decoder("qwen2", biased="qkv"),
    "qwen3": Decoder("qwen3", has_head_norms=True),
    "phi3": Decoder("phi3", _phi3, has_merged_projections=True),
    "gemma": Decoder("gemma", norm_offset=1.0),
    "gemma2": Decoder("gemma2", _gemma2, norm_offset=1.0, has_sandwich_norms=True),
    "gemma3": Decoder("gemma3_text", _gemma3, norm_offset=1.0, has_sandwich_norms=True, has_head_norms=True),
}
