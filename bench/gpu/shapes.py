"""The sizes of published models, and engines on random weights of those sizes."""

import copy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from worker.engine.batching.build import load_batching
from worker.engine.batching.engine import BatchingEngine
from worker.engine.cuda.products import TritonProducts
from worker.engine.fallbacks import Fallbacks
from worker.engine.options import EngineOptions
from worker.engine.quantized.layout import pack
from worker.engine.quantized.modules import slots_to_round
from worker.engine.quantized.weight import PackedWeight
from worker.loading.placement import Placement, place
from worker.loading.weights import Weights

_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
_SMALL_HYBRID = {"linear_num_value_heads": 16, "tie_word_embeddings": True}
_GPT_OSS = {"num_local_experts": 32, "max_position_embeddings": 131072}
_GRANITE = {"num_local_experts": 32, "num_experts_per_tok": 8, "tie_word_embeddings": True}
_SMALL_GEMMA4 = {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
_LARGE_GEMMA4 = {
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_TINY_HYBRID = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
_TINY_HYBRID |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Llama-3-8B": ("llama", (4096, 14336, 32, 32, 8, 128, 128256), {}),
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151936), {"tie_word_embeddings": True}),
    "Gemma-3-4B": ("gemma3_text", (2560, 10240, 34, 8, 4, 256, 262208), {"sliding_window": 1024}),
    "Qwen3.5-0.8B": ("qwen3_5_text", (1024, 3584, 24, 8, 2, 256, 248320), _SMALL_HYBRID),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", (2048, 512, 40, 16, 2, 256, 248320), {}),
    "Granite-3.1-1B-A400M": ("granitemoe", (1024, 512, 24, 16, 8, 64, 49155), _GRANITE),
    "gpt-oss-20B": ("gpt_oss", (2880, 2880, 24, 64, 8, 64, 201088), _GPT_OSS),
    "LFM2-1.2B": ("lfm2", (2048, 12288, 16, 32, 8, 64, 65536), {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}),
    "Gemma-4-E2B": ("gemma4_text", (1536, 6144, 35, 8, 1, 256, 262144), _SMALL_GEMMA4),
    "Gemma-4-26B-A4B": ("gemma4_text", (2816, 2112, 30, 16, 8, 256, 262144), _LARGE_GEMMA4),
    "tiny hybrid mixture": ("qwen3_5_moe_text", (64, 96, 4, 4, 2, 16, 258), _TINY_HYBRID),
    "tiny": ("llama", (64, 96, 2, 4, 2, 16, 258), {}),
}


def config_of(name: str, **changes: Any) -> Any:
    model_type, sizes, more = _SHAPES[name]
    fields = dict(zip(_FIELDS.split(), sizes, strict=True)) | {"max_position_embeddings": 8192}
    return AutoConfig.for_model(model_type, **fields | more | changes)


def random_model(config: Any, device: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False).eval()


@torch.inference_mode()
def quantized(model: Any, quantize: str) -> Any:
    """A copy with the weights that --quantize gives. They are rounded on the model's own device, which is quicker."""
    model, products = copy.deepcopy(model, {id(one): one for one in model.parameters()}), TritonProducts()
    for slot in slots_to_round(model, quantize):
        slot.hold(PackedWeight(pack(slot.matrix, products.panel, model.device), products, model.dtype))
    return model


class _InMemory(Weights):
    mapped_bytes = 0

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self.meta_model, self.report = model, model, lambda _: None

    def read(self, placement: Placement, *, unused: tuple[str, ...] = ()) -> PreTrainedModel:
        return self._model


@torch.inference_mode()
def engine_on(model: PreTrainedModel, options: EngineOptions) -> BatchingEngine:
    """As a worker builds it, start-up check and all. The model shares its weights with it, and can still generate."""
    fallbacks = Fallbacks(options.path)
    placement = place(model.config, options, fallbacks, wants_kernels=False)
    context_length = options.max_model_len or model.config.max_position_embeddings
    return load_batching(_InMemory(model), placement, options, context_length, list(range(40, 60)), fallbacks)
