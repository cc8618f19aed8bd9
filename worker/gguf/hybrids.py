"""Decoders in which only some layers attend. The others keep a recurrent state."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch

from worker.engine.protocol import UnsupportedError
from worker.gguf.decoders import Decoder
from worker.gguf.translation import Translation

_FULL = "full_attention"


class Qwen35(Decoder):
    has_gated_attention = True

    def _sizes(self, model: Translation) -> None:
        inner = model.positive("expert_feed_forward_length", int) if self.mixture else None
        model.ignore("feed_forward_length", "rope.dimension_sections")  # The sections tell apart only images' axes.
        blocks, _, heads, _ = model.sizes(inner)
        self._heads(model, model.positive("attention.head_count_kv", int, heads))
        # The last blocks guess further tokens, and the model's own output does not pass through them.
        layers = blocks - model.setting("nextn_predict_layers", int, 0)
        if not 0 < layers <= blocks:
            raise model.header.wrong(f"it claims that {blocks - layers} of its {blocks} layers are for guessing")
        for block in range(layers, blocks):
            model.skip(f"blk.{block}.")
        period = model.positive("full_attention_interval", int, 4)
        is_recurrent = [(layer + 1) % period for layer in range(layers)]
        if model.has("attention.recurrent_layers"):
            is_recurrent = model.for_each_layer("attention.recurrent_layers")[:layers]
        names = ("group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel")
        key_heads, value_heads, key_dim, values, kernel = (model.positive(f"ssm.{name}", int) for name in names)
        if value_heads % key_heads or values % value_heads:
            raise model.header.wrong(f"it claims {values} values in {value_heads} heads, for {key_heads} heads of keys")
        model.config |= {
            "num_hidden_layers": layers,
            "layer_types": ["linear_attention" if one else _FULL for one in is_recurrent],
            "partial_rotary_factor": 1.0,  # Unless its RoPE says otherwise.
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": key_dim,
            "linear_value_head_dim": values // value_heads,
            "linear_conv_kernel_dim": kernel,
        }

    def _mixer(self, model: Translation, ours: str, theirs: str, layer: int) -> None:
        if model.config["layer_types"][layer] == _FULL:
            super()._mixer(model, ours, theirs, layer)
        else:
            _gated_delta(model, f"{ours}.linear_attn", theirs)


def _gated_delta(model: Translation, ours: str, theirs: str) -> None:
    """In transformers, value heads that share a key are neighbours. In the file, the keys take turns."""
    config, width = model.config, model.config["hidden_size"]
    key_heads, value_heads, dim = (
        config[f"linear_{one}"] for one in ("num_key_heads", "num_value_heads", "value_head_dim")
    )
    keys, values, kernel = (
        2 * key_heads * config["linear_key_head_dim"],
        value_heads * dim,
        config["linear_conv_kernel_dim"],
    )
    model.take(f"{theirs}.ssm_conv1d.weight", keys + values, kernel)  # Before the sizes are trusted with memory.
    # Where the file has each of transformers' heads, values and channels.
    heads = np.arange(value_heads).reshape(-1, key_heads).T.flatten()
    places = np.arange(values).reshape(-1, dim)[heads].flatten()
    channels = np.concatenate([np.arange(keys), keys + places])
    merged_pairs = {
        "attn_qkv_gate": [("qkv", "attn_qkv", channels), ("z", "attn_gate", places)],
        "ssm_beta_alpha": [("b", "ssm_beta", heads), ("a", "ssm_alpha", heads)],
    }
    for merged, pair in merged_pairs.items():  # Later converters write each pair as one tensor.
        sizes = [len(rows) for *_, rows in pair]
        for (kind, name, rows), start in zip(pair, (0, sizes[0]), strict=True):
            if f"{theirs}.{merged}.weight" in model.header.tensors:
                model.linear(f"{ours}.in_proj_{kind}", f"{theirs}.{merged}", (sum(sizes), width), start + rows)
            else:
                model.linear(f"{ours}.in_proj_{kind}", f"{theirs}.{name}", (len(rows), width), rows)

    def logarithm(negated_rates: torch.Tensor) -> torch.Tensor:
        if (negated_rates > 0).any():
            raise model.header.wrong(f"its {theirs}.ssm_a is not all negative")
        return (-negated_rates[heads]).log()

    model.small(f"{ours}.A_log", f"{theirs}.ssm_a", value_heads, change=logarithm)
    model.small(f"{ours}.dt_bias", f"{theirs}.ssm_dt.bias", value_heads, change=lambda bias: bias[heads])
    names = f"{ours}.conv1d.weight", f"{theirs}.ssm_conv1d.weight"
    model.small(*names, keys + values, kernel, change=lambda filters: filters[channels].unsqueeze(1))
    model.small(f"{ours}.norm.weight", f"{theirs}.ssm_norm.weight", dim)
    columns = None if key_heads in (1, value_heads) else places
    model.linear(f"{ours}.out_proj", f"{theirs}.ssm_out", (width, values), columns=columns)


class Lfm2(Decoder):
    names: ClassVar[Mapping[str, str]] = {
        "q_norm": "q_layernorm",
        "k_norm": "k_layernorm",
        "o_proj": "out_proj",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }

    def _sizes(self, model: Translation) -> None:
        model.sizes()
        kv_heads = model.for_each_layer("attention.head_count_kv")  # A convolution has none.
        if len(set(kv_heads) - {0}) != 1:
            raise UnsupportedError("its attention.head_count_kv differs from layer to layer")
        self._heads(model, max(kv_heads))
        model.config |= {
            "layer_types": [_FULL if count else "conv" for count in kv_heads],
            "conv_L_cache": model.positive("shortconv.l_cache", int),
            "norm_eps": model.positive("attention.layer_norm_rms_epsilon", float),
            "block_auto_adjust_ff_dim": False,  # The converter has done so.
        }

    def _ends(self, model: Translation) -> None:
        """Despite both its names, this norm follows the last layer."""
        self._norm(model, "model.embedding_norm", "token_embd_norm", model.config["hidden_size"])

    def _mixer(self, model: Translation, ours: str, theirs: str, layer: int) -> None:
        if model.config["layer_types"][layer] == _FULL:
            super()._mixer(model, ours, theirs, layer)
            return
        ours, theirs, width = f"{ours}.conv", f"{theirs}.shortconv", model.config["hidden_size"]
        shape = (width, model.config["conv_L_cache"])
        model.small(f"{ours}.conv.weight", f"{theirs}.conv.weight", *shape, change=lambda one: one.unsqueeze(1))
        model.linear(f"{ours}.in_proj", f"{theirs}.in_proj", (3 * width, width))
        model.linear(f"{ours}.out_proj", f"{theirs}.out_proj", (width, width))
