"""A decoder's rotary positions, as transformers' config describes them."""

from typing import Any

from worker.engine.protocol import UnsupportedError
from worker.gguf.tensors import floats
from worker.gguf.translation import Translation

_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}


def rope_parameters(model: Translation, max_model_len: int | None, *, may_be_partial: bool) -> dict[str, Any]:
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
        # The converter writes either `attention_factor` or `attn_factor` here. The first is the whole scale, which
        # YaRN never puts below 1. The second multiplies that, and llama.cpp and transformers both pass it over.
        if rope.get("attention_factor", 1) < 1:
            del rope["attention_factor"]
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
