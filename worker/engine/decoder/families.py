"""Maps each family's config and weight names onto a DecoderSpec."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from worker.engine.batching.attention import AttentionShape
from worker.engine.decoder.source import WeightSource
from worker.engine.decoder.spec import Activation, Attention, DecoderSpec, FeedForward, Layer, Linear, Norm, Rope


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama, beyond what its weights show (biases, merged projections, QK norms)."""

    windows: bool = False
    has_soft_cap: bool = False
    interleaved_rope: bool = False
    norm_offset: float = 0.0
    sandwich_norms: bool = False
    scaled_embedding: bool = False


FAMILIES = {
    "llama": Family(),
    "mistral": Family(windows=True),
    "phi3": Family(windows=True),
    "qwen2": Family(windows=True),
    "qwen3": Family(windows=True),
    "gemma2": Family(windows=True, has_soft_cap=True, norm_offset=1.0, sandwich_norms=True, scaled_embedding=True),
    "gemma3_text": Family(windows=True, norm_offset=1.0, sandwich_norms=True, scaled_embedding=True),
    "glm": Family(interleaved_rope=True),
}
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_EMBEDDING = "model.embed_tokens.weight"


def has_spec(config: Any) -> bool:
    return config.model_type in FAMILIES and _activation(config) in _ACTIVATIONS


def describe(config: Any, source: WeightSource) -> DecoderSpec:
    family = FAMILIES[config.model_type]
    # Gemma was trained with this scale rounded to its weights' type.
    scale = float(torch.tensor(config.hidden_size**0.5, dtype=source.dtype)) if family.scaled_embedding else 1.0
    return DecoderSpec(
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        norm_epsilon=config.rms_norm_eps,
        embedding=_EMBEDDING,
        embedding_scale=scale,
        layers=tuple(_layer(config, family, source, index) for index in range(config.num_hidden_layers)),
        final_norm=Norm("model.norm.weight", family.norm_offset),
        head=Linear(("lm_head.weight" if "lm_head.weight" in source else _EMBEDDING,)),
        logit_soft_cap=getattr(config, "final_logit_softcapping", None),
    )


def _layer(config: Any, family: Family, source: WeightSource, index: int) -> Layer:
    prefix = f"model.layers.{index}"

    def norm(name: str) -> Norm:
        return Norm(f"{prefix}.{name}.weight", family.norm_offset)

    def linear(block: str, merged: str, *parts: str) -> Linear:
        names = [f"{prefix}.{block}.{name}" for name in ([merged] if has(f"{block}.{merged}") else parts)]
        biases = [f"{name}.bias" for name in names]
        return Linear(tuple(f"{name}.weight" for name in names), tuple(biases if biases[0] in source else ()))

    def has(name: str) -> bool:
        return f"{prefix}.{name}.weight" in source

    layer_types = getattr(config, "layer_types", None)
    layer_type = layer_types[index] if layer_types else "sliding_attention"
    shape, sandwich = _shape(config, family, layer_type, source.device), family.sandwich_norms
    return Layer(
        mixer_norm=norm("input_layernorm"),
        mixer=Attention(
            shape=shape,
            qkv=linear("self_attn", "qkv_proj", "q_proj", "k_proj", "v_proj"),
            out=linear("self_attn", "o_proj"),
            rope=_rope(config, family, layer_type, shape.dim),
            query_norm=norm("self_attn.q_norm") if has("self_attn.q_norm") else None,
            key_norm=norm("self_attn.k_norm") if has("self_attn.k_norm") else None,
        ),
        post_mixer_norm=norm("post_attention_layernorm") if sandwich else None,
        feed_forward_norm=norm("pre_feedforward_layernorm" if sandwich else "post_attention_layernorm"),
        feed_forward=FeedForward(
            gate_up=linear("mlp", "gate_up_proj", "gate_proj", "up_proj"),
            down=linear("mlp", "down_proj"),
            activation=_ACTIVATIONS[_activation(config)],
        ),
        post_feed_forward_norm=norm("post_feedforward_layernorm") if sandwich else None,
    )


def _shape(config: Any, family: Family, layer_type: str, device: torch.device) -> AttentionShape:
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return AttentionShape(
        heads=heads,
        kv_heads=config.num_key_value_heads,
        dim=dim,
        scale=getattr(config, "query_pre_attn_scalar", dim) ** -0.5,
        window=config.sliding_window if family.windows and layer_type == "sliding_attention" else None,
        device=device,
        soft_cap=config.attn_logit_softcapping if family.has_soft_cap else None,
    )


def _rope(config: Any, family: Family, layer_type: str, dim: int) -> Rope:
    is_by_type = layer_type in config.rope_parameters  # Gemma 3 has one for each type of layer.
    parameters = config.rope_parameters[layer_type] if is_by_type else config.rope_parameters
    if parameters["rope_type"] == "default":
        turned = int(dim * parameters.get("partial_rotary_factor", 1))
        frequencies, scale = 1 / parameters["rope_theta"] ** (torch.arange(0, turned, 2) / turned), 1.0
    else:
        compute = ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
        frequencies, scale = compute(config, layer_type=layer_type if is_by_type else None)
    return Rope(dim, tuple(frequencies.tolist()), float(scale), family.interleaved_rope)


def _activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)
