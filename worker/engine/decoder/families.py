"""Maps each family's config and weight names onto a DecoderSpec."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from worker.engine.batching.shape import AttentionShape
from worker.engine.decoder.source import WeightSource
from worker.engine.decoder.spec import (
    Activation,
    Attention,
    Clamp,
    Convolution,
    DecoderSpec,
    Experts,
    FeedForward,
    GatedDelta,
    Layer,
    LayerInput,
    LayerInputs,
    Linear,
    Mixer,
    Norm,
    Rope,
    ShortConvolution,
)

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama, beyond what its weights show (biases, merged projections, norms, experts)."""

    windows: bool = False
    has_soft_cap: bool = False
    interleaved_rope: bool = False
    norm_offset: float = 0.0
    sandwich_norms: bool = False
    scaled_embedding: bool = False
    gated_attention: bool = False
    normalized_values: bool = False
    clamped_experts: bool = False
    # In place of the usual one, which follows from the size of a head.
    attention_scale: float | None = None
    # How many of RoPE's frequencies follow an image's time, height and width, if the config does not say.
    rope_sections: tuple[int, ...] = ()
    # The types of layer in which an image's tokens see one another in both directions.
    bidirectional: tuple[str, ...] = ()
    # Its own names for what the usual ones name.
    names: Mapping[str, str] = field(default_factory=dict)


_GEMMA = Family(windows=True, norm_offset=1.0, sandwich_norms=True, scaled_embedding=True)
_GEMMA4 = replace(
    _GEMMA,
    norm_offset=0.0,
    normalized_values=True,
    attention_scale=1.0,
    bidirectional=(_SLIDING,),
    names={"mlp.experts": "experts", "mlp.gate": "router.proj", "mlp.shared_expert": "mlp"},
)
_QWEN3_5 = Family(norm_offset=1.0, gated_attention=True, rope_sections=(11, 11, 10))
_QWEN3_VL = Family(rope_sections=(24, 20, 20))
_LFM2_NAMES = {
    "norm": "embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "self_attn.out_proj",
    "self_attn.q_norm": "self_attn.q_layernorm",
    "self_attn.k_norm": "self_attn.k_layernorm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
FAMILIES = {
    "llama": Family(),
    "mistral": Family(windows=True),
    "mixtral": Family(windows=True),
    "phi3": Family(windows=True),
    "qwen2": Family(windows=True),
    "qwen3": Family(windows=True),
    "qwen3_moe": Family(windows=True),
    "qwen3_vl_text": _QWEN3_VL,
    "qwen3_vl_moe_text": _QWEN3_VL,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "gemma2": replace(_GEMMA, has_soft_cap=True),
    "gemma3_text": replace(_GEMMA, bidirectional=(_FULL, _SLIDING)),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm": Family(interleaved_rope=True),
    "gpt_oss": Family(windows=True, clamped_experts=True, names={"mlp.gate": "mlp.router"}),
    "granite": Family(),
    "granitemoe": Family(names={"mlp.experts": "block_sparse_moe.experts", "mlp.gate": "block_sparse_moe.router"}),
    "lfm2": Family(names=_LFM2_NAMES),
}
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_EMBEDDING = "model.embed_tokens.weight"


def has_spec(config: Any) -> bool:
    return config.model_type in FAMILIES and _activation(config) in _ACTIVATIONS and getattr(config, "is_causal", True)


def describe(config: Any, source: WeightSource) -> DecoderSpec:
    family, hidden = FAMILIES[config.model_type], config.hidden_size
    names = _Names(family, source, "model")
    scale = _trained_root(hidden, source) if family.scaled_embedding else getattr(config, "embedding_multiplier", 1.0)
    layer_inputs = None
    if names.has("embed_tokens_per_layer"):
        layer_inputs = LayerInputs(
            size=config.hidden_size_per_layer_input,
            embedding=names.weight("embed_tokens_per_layer"),
            embedding_scale=_trained_root(config.hidden_size_per_layer_input, source),
            projection=names.linear("per_layer_model_projection"),
            projection_scale=hidden**-0.5,
            norm=names.norm("per_layer_projection_norm"),
            image_id=config.pad_token_id or 0,
        )
    return DecoderSpec(
        hidden_size=hidden,
        vocab_size=config.vocab_size,
        norm_epsilon=getattr(config, "rms_norm_eps", None) or config.norm_eps,
        embedding=_EMBEDDING,
        embedding_scale=scale,
        layers=tuple(_layer(config, family, source, index) for index in range(config.num_hidden_layers)),
        final_norm=replace(names.norm("norm"), factor=1 / getattr(config, "logits_scaling", 1)),
        head=Linear(("lm_head.weight" if "lm_head.weight" in source else _EMBEDDING,)),
        logit_soft_cap=getattr(config, "final_logit_softcapping", None),
        residual_scale=getattr(config, "residual_multiplier", 1.0),
        layer_inputs=layer_inputs,
    )


@dataclass(frozen=True)
class _Names:
    """The weights under one prefix, asked for by their usual names."""

    family: Family
    source: WeightSource
    prefix: str

    def full(self, name: str) -> str:
        return f"{self.prefix}.{self.family.names.get(name, name)}"

    def optional(self, name: str) -> str | None:
        return self.full(name) if self.full(name) in self.source else None

    def weight(self, name: str) -> str:
        return f"{self.full(name)}.weight"

    def has(self, name: str) -> bool:
        return self.weight(name) in self.source

    def norm(self, name: str) -> Norm:
        return Norm(self.weight(name), self.family.norm_offset)

    def optional_norm(self, name: str) -> Norm | None:
        return self.norm(name) if self.has(name) else None

    def linear(self, *names: str) -> Linear:
        """Of those that the checkpoint has."""
        present = [name for name in names if self.has(name)]
        biases = [f"{self.full(name)}.bias" for name in present]
        return Linear(tuple(map(self.weight, present)), tuple(biases if biases[0] in self.source else ()))

    def convolution(self, name: str) -> Convolution:
        channels, _, width = self.source[self.weight(name)].shape
        return Convolution(self.weight(name), self.optional(f"{name}.bias"), channels, width)


def _layer(config: Any, family: Family, source: WeightSource, index: int) -> Layer:
    names, sandwich = _Names(family, source, f"model.layers.{index}"), family.sandwich_norms
    activation, layer_input, scalar = _ACTIVATIONS[_activation(config)], None, names.optional("layer_scalar")
    if names.has("per_layer_input_gate"):
        products = names.linear("per_layer_input_gate"), names.linear("per_layer_projection")
        layer_input = LayerInput(*products, names.norm("post_per_layer_input_norm"), activation)
    is_mixture = names.has("mlp.gate")
    return Layer(
        mixer_norm=names.norm("input_layernorm"),
        mixer=_mixer(config, names, index),
        post_mixer_norm=names.norm("post_attention_layernorm") if sandwich else None,
        feed_forward_norm=names.norm("pre_feedforward_layernorm" if sandwich else "post_attention_layernorm"),
        feed_forward=_experts(config, names, activation) if is_mixture else _dense(names, "mlp", activation),
        post_feed_forward_norm=names.norm("post_feedforward_layernorm") if sandwich else None,
        layer_input=layer_input,
        output_scale=float(source[scalar]) if scalar else 1.0,
    )


def _dense(names: _Names, block: str, activation: Activation) -> FeedForward:
    gate_up = names.linear(f"{block}.gate_up_proj", f"{block}.gate_proj", f"{block}.up_proj")
    return FeedForward(gate_up, names.linear(f"{block}.down_proj"), activation)


def _experts(config: Any, names: _Names, activation: Activation) -> Experts:
    router, router_scale = names.linear("mlp.gate"), names.optional("router.scale")
    shared = names.family.names.get("mlp.shared_expert", "mlp.shared_expert")
    clamp = Clamp(getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702))
    return Experts(
        weights=names.full("mlp.experts"),
        count=len(names.source[router.weights[0]]),
        active=getattr(config, "top_k_experts", None) or config.num_experts_per_tok,
        activation=clamp if names.family.clamped_experts else activation,
        router=router,
        # Other families' configs may hold this setting too, but their models ignore it.
        is_normalized=config.model_type != "qwen3_moe" or config.norm_topk_prob,
        shared=_dense(names, shared, activation) if names.has(f"{shared}.down_proj") else None,
        shared_gate=names.linear("mlp.shared_expert_gate") if names.has("mlp.shared_expert_gate") else None,
        router_norm=Norm(router_scale, factor=config.hidden_size**-0.5) if router_scale else None,
        input_norm=names.optional_norm("pre_feedforward_layernorm_2"),
        scales=names.optional("router.per_expert_scale"),
        output_norm=names.optional_norm("post_feedforward_layernorm_2"),
        shared_norm=names.optional_norm("post_feedforward_layernorm_1"),
    )


def _mixer(config: Any, names: _Names, index: int) -> Mixer:
    if names.has("conv.conv"):
        return ShortConvolution(
            names.linear("conv.in_proj"), names.convolution("conv.conv"), names.linear("conv.out_proj")
        )
    if names.has("linear_attn.conv1d"):
        return GatedDelta(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            inputs=names.linear(*(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a"))),
            convolution=names.convolution("linear_attn.conv1d"),
            log_rate=names.full("linear_attn.A_log"),
            rate_bias=names.full("linear_attn.dt_bias"),
            norm=Norm(names.weight("linear_attn.norm")),
            out=names.linear("linear_attn.out_proj"),
        )
    return _attention(config, names, index)


def _attention(config: Any, names: _Names, index: int) -> Attention:
    family, layer_types = names.family, getattr(config, "layer_types", None) or [_SLIDING] * (index + 1)
    layer_type, first_shared = layer_types[index], config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    alike = [other for other in range(min(index, first_shared)) if layer_types[other] == layer_type]
    config = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
    heads, sinks = config.num_attention_heads, names.optional("self_attn.sinks")
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    usual_scale = getattr(config, "query_pre_attn_scalar", dim) ** -0.5
    shape = AttentionShape(
        heads=heads,
        kv_heads=config.num_key_value_heads,
        dim=dim,
        scale=family.attention_scale or getattr(config, "attention_multiplier", usual_scale),
        window=config.sliding_window if family.windows and layer_type == _SLIDING else None,
        device=names.source.device,
        soft_cap=config.attn_logit_softcapping if family.has_soft_cap else None,
        sinks=names.source[sinks].to(torch.float32, copy=True) if sinks else None,
        reads_from=alike[-1] if index >= first_shared else None,
        is_bidirectional=layer_type in family.bidirectional,
    )
    return Attention(
        shape=shape,
        qkv=names.linear(*(f"self_attn.{part}_proj" for part in ("qkv", "q", "k", "v"))),
        out=names.linear("self_attn.o_proj"),
        rope=_rope(config, family, layer_type, dim),
        query_norm=names.optional_norm("self_attn.q_norm"),
        key_norm=names.optional_norm("self_attn.k_norm"),
        has_gate=family.gated_attention,
        values_are_keys=names.has("self_attn.k_proj") and not names.has("self_attn.v_proj"),
        normalizes_values=family.normalized_values,
    )


def _rope(config: Any, family: Family, layer_type: str, dim: int) -> Rope:
    is_by_type = layer_type in config.rope_parameters  # Gemma has one for each type of layer.
    parameters = config.rope_parameters[layer_type] if is_by_type else config.rope_parameters
    if parameters["rope_type"] == "default":
        turned = int(dim * parameters.get("partial_rotary_factor", 1))
        frequencies, scale = 1 / parameters["rope_theta"] ** (torch.arange(0, turned, 2) / turned), 1.0
    else:
        compute = ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
        frequencies, scale = compute(config, layer_type=layer_type if is_by_type else None)
    axes: tuple[int, ...] = ()
    if family.rope_sections:  # The three take turns, and time has whatever the other two leave.
        sections = parameters.get("mrope_section", family.rope_sections)
        axes = tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(len(frequencies)))
    return Rope(dim, tuple(frequencies.tolist()), float(scale), family.interleaved_rope, axes)


def _trained_root(size: int, source: WeightSource) -> float:
    """Gemma was trained with this scale rounded to its weights' type."""
    return float(torch.tensor(size**0.5, dtype=source.dtype))


def _activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu"))
