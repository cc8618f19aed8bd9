"""Gemma 4, whose layers differ in their sizes, and may share keys, have experts or take inputs of their own."""

from typing import Any

import torch

from worker.engine.protocol import UnsupportedError
from worker.gguf.decoders import Decoder
from worker.gguf.mixtures import Mixture
from worker.gguf.tensors import floats
from worker.gguf.translation import Translation

_FULL, _SLIDING = "full_attention", "sliding_attention"
_MIXTURE = Mixture("experts", "router.proj", count="num_experts", active="top_k_experts")
_MIXTURE_NORMS = {
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
# The converter stops a frequency by dividing it by more than this.
_HUGE = 1e20


class Gemma4(Decoder):
    def _sizes(self, model: Translation) -> None:
        inners = model.for_each_layer("feed_forward_length")
        layers, *_ = model.sizes(inners[0])
        kinds = [_SLIDING if one else _FULL for one in model.for_each_layer("attention.sliding_window_pattern")]
        first_shared = layers - model.setting("attention.shared_kv_layers", int, 0)
        if not 0 < first_shared <= layers or set(kinds[:first_shared]) != {_FULL, _SLIDING} or kinds[-1] != _FULL:
            raise UnsupportedError("its sliding and full layers are in an unusual order")
        is_doubled = inners[-1] != inners[0]
        if inners != [inners[0] * (2 if is_doubled and layer >= first_shared else 1) for layer in range(layers)]:
            raise UnsupportedError("its feed_forward_length differs from layer to layer")
        pairs = set(zip(kinds, model.for_each_layer("attention.head_count_kv"), strict=True))
        values_are_keys = f"blk.{kinds.index(_FULL)}.attn_v.weight" not in model.header.tensors
        kv_heads, config = dict(pairs), model.config
        # transformers gives the full layers their own number only if their values are their keys.
        if len(pairs) > 2 or (kv_heads[_FULL] != kv_heads[_SLIDING] and not values_are_keys):
            raise UnsupportedError("its attention.head_count_kv differs from layer to layer")
        self._heads(model, kv_heads[_FULL])
        config |= {"global_head_dim": config["head_dim"], "num_global_key_value_heads": kv_heads[_FULL]}
        self._heads(model, kv_heads[_SLIDING], "_swa")
        config |= {
            "layer_types": kinds,
            "sliding_window": model.positive("attention.sliding_window", int),
            "num_kv_shared_layers": layers - first_shared,
            "use_double_wide_mlp": is_doubled,
            "attention_k_eq_v": values_are_keys,
            "enable_moe_block": bool(model.setting("expert_count", int, 0)),
            "hidden_size_per_layer_input": model.setting("embedding_length_per_layer_input", int, 0),
            "final_logit_softcapping": model.setting("final_logit_softcapping", float, 0.0) or None,
        }

    def _ends(self, model: Translation) -> None:
        super()._ends(model)
        config = model.config
        if size := config["hidden_size_per_layer_input"]:
            rows = config["vocab_size_per_layer_input"] = max(
                model.rows_of("per_layer_token_embd.weight"), config["vocab_size"]
            )
            for_all = size * config["num_hidden_layers"]
            model.linear("model.embed_tokens_per_layer", "per_layer_token_embd", (rows, for_all))
            model.linear("model.per_layer_model_projection", "per_layer_model_proj", (for_all, config["hidden_size"]))
            self._norm(model, "model.per_layer_projection_norm", "per_layer_proj_norm", size)

    def _mixer(self, model: Translation, ours: str, theirs: str, layer: int) -> None:
        config, kinds = model.config, "qkv"
        dim, kv_heads = config["head_dim"], config["num_key_value_heads"]
        if config["layer_types"][layer] == _FULL:
            dim, kv_heads = config["global_head_dim"], config["num_global_key_value_heads"]
            kinds = "qk" if config["attention_k_eq_v"] else kinds
        if _shares_keys(model, layer):
            kinds = "q"
            model.skip(f"{theirs}.attn_k.", f"{theirs}.attn_k_norm.", f"{theirs}.attn_v.")  # Some files have them.
        self._attention(model, ours, theirs, dim, kv_heads, kinds)

    def _feed_forward(self, model: Translation, ours: str, theirs: str, layer: int) -> None:
        config, width = model.config, model.config["hidden_size"]
        is_doubled = config["use_double_wide_mlp"] and _shares_keys(model, layer)
        self._dense(model, ours, theirs, config["intermediate_size"] * (2 if is_doubled else 1))
        if config["enable_moe_block"]:
            _MIXTURE.translate(model, ours, theirs)
            model.small(f"{ours}.router.scale", f"{theirs}.ffn_gate_inp.scale", width)
            model.small(f"{ours}.router.per_expert_scale", f"{theirs}.ffn_down_exps.scale", config["num_experts"])
            for name, their_name in _MIXTURE_NORMS.items():
                self._norm(model, f"{ours}.{name}", f"{theirs}.{their_name}", width)
        if size := config["hidden_size_per_layer_input"]:
            model.linear(f"{ours}.per_layer_input_gate", f"{theirs}.inp_gate", (size, width))
            model.linear(f"{ours}.per_layer_projection", f"{theirs}.proj", (width, size))
            self._norm(model, f"{ours}.post_per_layer_input_norm", f"{theirs}.post_norm", width)
        if f"{theirs}.layer_output_scale.weight" in model.header.tensors:
            model.small(f"{ours}.layer_scalar", f"{theirs}.layer_output_scale.weight", 1)
        else:
            model.weights[f"{ours}.layer_scalar"] = lambda: torch.ones(1)

    def _rope(self, model: Translation, max_model_len: int | None) -> dict[str, Any]:
        """In a full layer, only the first of the frequencies turn."""
        dim = model.config["global_head_dim"]
        for name, size in {"rope.dimension_count": dim, "rope.dimension_count_swa": model.config["head_dim"]}.items():
            if (turned := model.positive(name, int, size)) != size:
                raise UnsupportedError(f"its RoPE turns {turned} of a head's {size} dimensions")
        divisors = floats(model.take("rope_freqs.weight", dim // 2))
        pairs = int((divisors == 1).sum())
        share = 2 * pairs / dim
        if not (divisors[pairs:] > _HUGE).all() or int(share * dim // 2) != pairs:
            raise UnsupportedError("its RoPE is scaled in an unusual way")
        full = {"rope_type": "proportional", "partial_rotary_factor": share}
        return {
            _FULL: full | {"rope_theta": model.positive("rope.freq_base", float)},
            _SLIDING: {"rope_type": "default", "rope_theta": model.positive("rope.freq_base_swa", float, 10000.0)},
        }


def _shares_keys(model: Translation, layer: int) -> bool:
    return bool(layer >= model.config["num_hidden_layers"] - model.config["num_kv_shared_layers"])
