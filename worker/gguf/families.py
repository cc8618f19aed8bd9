"""The decoders that we translate, by the names of their architectures, and the settings that only one family has."""

from dataclasses import replace

from worker.engine.protocol import UnsupportedError
from worker.gguf.decoders import POST_ATTENTION_NORMS, SANDWICH_NORMS, Decoder
from worker.gguf.gemma4 import Gemma4
from worker.gguf.hybrids import Lfm2, Qwen35
from worker.gguf.mixtures import Mixture
from worker.gguf.translation import Translation


def decoder_for(model: Translation) -> Decoder:
    is_mixtral = model.architecture == "llama" and model.setting("expert_count", int, 0)
    return _MIXTRAL if is_mixtral else DECODERS[model.architecture]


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
    _alternate_windows(model, model.positive("attention.sliding_window", int, 4096), period=2)
    _scale_queries(model, layers_of_27b=46)
    model.config["attn_logit_softcapping"] = model.positive("attn_logit_softcapping", float, 50.0)
    model.config["final_logit_softcapping"] = model.positive("final_logit_softcapping", float, 30.0)


def _gemma3(model: Translation) -> None:
    _alternate_windows(model, model.setting("attention.sliding_window", int, 0), period=6)
    _scale_queries(model, layers_of_27b=62)
    local = {"rope_type": "default", "rope_theta": model.positive("rope.freq_base_swa", float, 10000.0)}
    model.config["rope_parameters"] = {"full_attention": model.config["rope_parameters"], "sliding_attention": local}
    model.config["final_logit_softcapping"] = model.setting("final_logit_softcapping", float, 0.0) or None


def _alternate_windows(model: Translation, window: int, *, period: int) -> None:
    config, period = model.config, model.positive("attention.sliding_window_pattern", int, period)
    is_local = [window > 0 and (layer + 1) % period != 0 for layer in range(config["num_hidden_layers"])]
    config["layer_types"] = ["sliding_attention" if local else "full_attention" for local in is_local]
    config["sliding_window"] = window if window > 0 else config["max_position_embeddings"]


def _scale_queries(model: Translation, *, layers_of_27b: int) -> None:
    """The file does not hold this. Only the largest Gemmas scale queries by other than the size of a head."""
    config = model.config
    is_27b = config["num_hidden_layers"] == layers_of_27b
    usual, own = config["head_dim"], config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = own if is_27b else usual


def _qwen3_vl(model: Translation) -> None:
    """These settings are for images. On text alone the model is a Qwen3."""
    model.ignore("rope.dimension_sections", "n_deepstack_layers")


def _qwen3_moe(model: Translation) -> None:
    model.config["norm_topk_prob"] = True
    _qwen3_vl(model)


def _gpt_oss(model: Translation) -> None:
    config = model.config
    _alternate_windows(model, model.positive("attention.sliding_window", int), period=2)
    config["intermediate_size"] = config.pop("moe_intermediate_size")
    if config["rope_parameters"]["rope_type"] == "yarn":  # Early files leave this out.
        config["rope_parameters"]["truncate"] = model.setting("rope.scaling.yarn_truncate", bool, False)
    for layer in range(config["num_hidden_layers"]):
        names = f"model.layers.{layer}.self_attn.sinks", f"blk.{layer}.attn_sinks.weight"
        model.small(*names, config["num_attention_heads"])


_GRANITE = Decoder("granite", _granite, is_permuted=True, may_be_biased="qkvo")
_MIXTRAL = Decoder("mixtral", is_permuted=True, mixture=Mixture(has_own_width=False))
_QWEN3_MOE = Decoder("qwen3_moe", _qwen3_moe, has_head_norms=True, mixture=Mixture())
_QWEN35 = Qwen35(
    "qwen3_5_text", norms=POST_ATTENTION_NORMS, norm_offset=1.0, has_head_norms=True, has_partial_rope=True
)
DECODERS = {
    "llama": Decoder("llama", is_permuted=True, may_be_biased="qkvo"),  # Mistral's and Mixtral's files say llama too.
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE,
        model_type="granitemoe",
        mixture=Mixture("block_sparse_moe.experts", "block_sparse_moe.router", has_own_width=False),
    ),
    "qwen2": Decoder("qwen2", biased="qkv"),
    "qwen3": Decoder("qwen3", has_head_norms=True),
    "qwen3vl": Decoder("qwen3", _qwen3_vl, has_head_norms=True),
    "qwen3moe": _QWEN3_MOE,
    "qwen3vlmoe": _QWEN3_MOE,
    "qwen35": _QWEN35,
    "qwen35moe": replace(
        _QWEN35, model_type="qwen3_5_moe_text", mixture=Mixture(count="num_experts", has_shared_expert=True)
    ),
    "phi3": Decoder("phi3", _phi3, has_merged_projections=True, has_partial_rope=True),
    "gemma": Decoder("gemma", norm_offset=1.0),
    "gemma2": Decoder("gemma2", _gemma2, norms=SANDWICH_NORMS, norm_offset=1.0),
    "gemma3": Decoder("gemma3_text", _gemma3, norms=SANDWICH_NORMS, norm_offset=1.0, has_head_norms=True),
    "gemma4": Gemma4("gemma4_text", norms=SANDWICH_NORMS, has_head_norms=True),
    "gpt-oss": Decoder(
        "gpt_oss",
        _gpt_oss,
        norms=POST_ATTENTION_NORMS,
        biased="qkvo",
        mixture=Mixture(router="mlp.router", has_biases=True),
    ),
    "lfm2": Lfm2("lfm2", norms={"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}, has_head_norms=True),
}
