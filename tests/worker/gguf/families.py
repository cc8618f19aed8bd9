"""Mixtures, hybrids and Gemma 4 as llama.cpp's converter writes them: their settings, names and orders of rows."""

import re
from functools import partial
from itertools import cycle

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from tests.worker.engine.support import GEMMA4, HYBRIDS, MIXTURES
from tests.worker.gguf.files import blocks_of, vocabulary, write_model

_NAMES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "^norm": "output_norm",
    "embedding_norm": "token_embd_norm",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_projection": "proj",
    "per_layer_input_gate": "inp_gate",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "input_layernorm|operator_norm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    r"pre_feedforward_layernorm\.": "ffn_norm.",
    "(pre|post)_feedforward_layernorm": r"\1_ffw_norm",
    "self_attn.(o|out)_proj": "attn_output",
    "self_attn.(.)_proj": r"attn_\1",
    "self_attn.(.)_(layer)?norm": r"attn_\1_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    r"(mlp\.|block_sparse_moe\.)?experts\.(\w+)_proj_bias": r"ffn_\2_exps.bias",
    r"(mlp\.|block_sparse_moe\.)?experts\.(\w+)_proj": r"ffn_\2_exps.weight",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    "router.per_expert_scale": "ffn_down_exps.scale",
    r"mlp\.gate|(mlp\.|block_sparse_moe\.)?router(\.proj)?": "ffn_gate_inp",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    r"\.conv\.(\w+\.weight)": r".shortconv.\1",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.(conv1d|norm|out)(_proj)?": r"ssm_\1",
}
_SECTIONS = {"rope.dimension_sections": [4, 2, 2, 0], "n_deepstack_layers": 3}
_QWEN3_MOE = MIXTURES["qwen3_moe"] | {"model_type": "qwen3_moe", "norm_topk_prob": True}
_QWEN3_EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
# With three value heads to a key, their order is not its own inverse.
_DELTA = {"linear_num_value_heads": 6}
_SSM = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 6}
_SSM |= {"ssm.inner_size": 192, "attention.key_length": 32, "attention.value_length": 32, "rope.dimension_count": 8}
_SSM |= {"rope.dimension_sections": [11, 11, 10, 0]}
_GEMMA = {"attention.key_length": 32, "attention.value_length": 32, "rope.dimension_count": 32, "rope.freq_base": 1e6}
_GEMMA |= {"attention.key_length_swa": 16, "attention.value_length_swa": 16, "rope.dimension_count_swa": 16}
_GEMMA |= {"attention.sliding_window": 21, "final_logit_softcapping": 4.0, "rope.freq_base_swa": 1e4}
_GEMMA_CONFIG = {"model_type": "gemma4_text", "head_dim": 16}
# Each has its architecture, its config in transformers, and the settings that say the same in the file.
FAMILIES = {
    "granitemoe": (
        "granitemoe",
        MIXTURES["granitemoe"],
        {"expert_count": 5, "expert_used_count": 3, "embedding_scale": 3.0, "attention.scale": 0.3}
        | {"residual_scale": 0.6, "logit_scale": 2.0},
    ),
    "mixtral": (
        "llama",
        MIXTURES["mixtral"] | {"model_type": "mixtral"},
        {"expert_count": 4, "expert_used_count": 2, "rope.freq_base": 1e6},
    ),
    "qwen3moe": ("qwen3moe", _QWEN3_MOE, _QWEN3_EXPERTS),
    "qwen3vl": ("qwen3vl", {"model_type": "qwen3", "head_dim": 16}, _SECTIONS),
    "qwen3vlmoe": ("qwen3vlmoe", _QWEN3_MOE, _QWEN3_EXPERTS | _SECTIONS),
    "gpt-oss": (
        "gpt-oss",
        MIXTURES["gpt_oss"] | {"model_type": "gpt_oss", "head_dim": 16},
        {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 128, "attention.sliding_window": 21}
        | {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
        | {"rope.freq_base": 150000.0},
    ),
    "qwen35": (
        "qwen35",
        HYBRIDS["qwen3_5_text"] | _DELTA | {"model_type": "qwen3_5_text"},
        _SSM | {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False] * 2},
    ),
    "qwen35moe": (
        "qwen35moe",
        HYBRIDS["qwen3_5_moe_text"] | _DELTA | {"model_type": "qwen3_5_moe_text"},
        _SSM
        | {"full_attention_interval": 2, "feed_forward_length": None, "expert_count": 4, "expert_used_count": 2}
        | {"expert_feed_forward_length": 64, "expert_shared_feed_forward_length": 32},
    ),
    "lfm2": (
        "lfm2",
        HYBRIDS["lfm2"] | {"conv_bias": False},
        {"attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3, "rope.freq_base": 1e6},
    ),
    "gemma4 small": (
        "gemma4",
        GEMMA4["small"]
        | _GEMMA_CONFIG
        | {"vocab_size_per_layer_input": len(vocabulary("gpt2")["tokenizer.ggml.tokens"])},
        _GEMMA
        | {"attention.sliding_window_pattern": [True, False] * 2, "feed_forward_length": [128, 128, 256, 256]}
        | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32},
    ),
    "gemma4 large": (
        "gemma4",
        GEMMA4["large"] | _GEMMA_CONFIG,
        _GEMMA
        | {"attention.sliding_window_pattern": [True, False], "attention.head_count_kv": [2, 1]}
        | {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64},
    ),
}


def write_family(path, name, *, settings=(), plain=(), **options):
    """The matrices whose names have any of `plain` are in BF16, as in a dynamic mix."""
    architecture, config, own = FAMILIES[name]
    options |= {"config": config, "settings": own | dict(settings), "tensors_of": partial(_tensors, plain=plain)}
    return write_model(path, architecture, **options)


def _tensors(twin, architecture, kinds, plain):
    """The matrices take each of `kinds` in turn, and the twin gets their rounded values."""
    stored, turns = {}, cycle(kinds)
    for weight in twin.state_dict().values():
        if weight.ndim == 1 or not weight.any():
            weight += 0.2 * torch.randn_like(weight)
    weights = torch.cat([weight.flatten() for weight in twin.state_dict().values()])
    for their_name, places in _arranged(twin, architecture).items():
        values = weights[places]
        is_packed = values.ndim > 1 and not re.search(r"gate_inp|conv1d|conv\.conv|bias", their_name)
        kind = next(turns) if is_packed else "F32"
        kind = "BF16" if is_packed and any(part in their_name for part in plain) else kind
        data = blocks_of(values.numpy(), kind)
        weights[places] = torch.from_numpy(gguf.dequantize(data, Type[kind]).copy())
        if their_name.endswith("ssm_a"):
            data = -values.exp().numpy()
        elif architecture.startswith("qwen35") and "norm" in their_name and "ssm" not in their_name:
            data = data + 1
        stored[their_name] = (data, kind)
    for name, places in _places(twin):
        twin.state_dict()[name].copy_(weights[places])
    if architecture == "qwen35":
        stored["blk.3.nextn.eh_proj.weight"] = stored["blk.1.ffn_down.weight"]
    if architecture == "gemma4":
        stored["rope_freqs.weight"] = (torch.tensor([1.0] * 4 + [1e30] * 12).numpy(), "F32")
    return stored


def _places(twin):
    """Each tensor's name, and where its values lie when all the twin's are put in one row."""
    start = 0
    for name, weight in twin.state_dict().items():
        yield name, torch.arange(start, start := start + weight.numel()).view(weight.shape)


def _arranged(twin, architecture):
    """The same, for the file's tensors."""
    arranged = {}
    for own_name, places in _places(twin):
        name = own_name.removeprefix("model.").replace("layers.", "blk.")
        pattern = next((pattern for pattern in _NAMES if re.search(pattern, name)), None)
        name = re.sub(pattern, _NAMES[pattern], name) if pattern else name
        if architecture not in ("gemma4", "gpt-oss", "qwen35", "qwen35moe"):
            name = name.replace("post_attention_norm", "ffn_norm")
        if architecture in ("llama", "granitemoe") and re.search(r"attn_[qk]\.", name):
            places = places.view(-1, 2, places.shape[1] // 8, places.shape[1]).swapaxes(1, 2).flatten(0, 2)
        if architecture == "gpt-oss" and name.endswith("exps.weight"):
            places = places.mT
        if "conv" in name or "gate_inp_shexp" in name:
            places = places.squeeze()
        if "linear_attn" in own_name and "norm" not in name:
            places = _keys_in_turn(places.T).T if "ssm_out" in name else _keys_in_turn(places)
        if "gate_up" in name and architecture != "gemma4":
            halves = (places[:, ::2], places[:, 1::2]) if architecture == "gpt-oss" else places.chunk(2, dim=1)
            arranged |= {name.replace("gate_up", kind): half for kind, half in zip(("gate", "up"), halves, strict=True)}
        else:
            arranged[name] = places
    if architecture == "qwen35":  # One layer as later converters write it.
        for merged, parts in {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}.items():
            arranged[f"blk.2.{merged}.weight"] = torch.cat(
                [arranged.pop(f"blk.2.{one}.weight") for one in parts.split()]
            )
    return {name: places.contiguous() for name, places in arranged.items()}


def _keys_in_turn(places):
    """The last rows are those of six value heads, which go from 0 1 2 3 4 5 to 0 3 1 4 2 5."""
    count = min(len(places), 192)
    heads = places[-count:].unflatten(0, (6, -1))
    return torch.cat([places[:-count], heads[[0, 3, 1, 4, 2, 5]].flatten(0, 1)])
