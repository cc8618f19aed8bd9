import random

import torch
from transformers import AutoModelForCausalLM

from worker.engine.build import load_engine
from worker.engine.files import Checkpoint
from worker.engine.options import EngineOptions
from worker.engine.protocol import Request

# What to change in a tiny model of each, so that between them they use all that a fast path can do.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 48},
    "mistral": {"sliding_window": 21, "num_key_value_heads": 1},
    "gemma3_text": {
        "sliding_window": 21,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 24,
        "tie_word_embeddings": False,
    },
    "gemma2": {
        "sliding_window": 21,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 4.0,
        "tie_word_embeddings": False,
    },
    "glm": {},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.6},
    "phi3": {"num_key_value_heads": 4},
}
MIXTURES = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 21},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoe": {
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "head_dim": 32,
}
# These keep a recurrent state, so only the paths that run a DecoderSpec can batch them.
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 32},
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_bias": True,
        "block_auto_adjust_ff_dim": False,
        "tie_word_embeddings": False,
    },
}
_GEMMA4 = {"sliding_window": 21, "global_head_dim": 32, "tie_word_embeddings": False, "final_logit_softcapping": 4.0}
# The two kinds of gemma4_text: the small ones, and the large one with experts.
GEMMA4 = {
    "small": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 258,
    },
    "large": _GEMMA4
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
}


def engine_for(folder, **settings):
    values = {"device": "cpu", "dtype": "float32", "max_step_tokens": 48, "kv_cache_tokens": 1024, "threads": 1}
    return load_engine(Checkpoint.of(folder), EngineOptions(**values | settings), list(range(40, 60)), lambda _: None)


def run(engine, requests, length):
    """Every output of each request, until it has `length` tokens."""
    outputs = {request.id: [] for request in requests}
    running = set(outputs)
    for request in requests:
        engine.add(request)
    while running:
        for output in engine.step():
            outputs[output.id].append(output)
            if len(tokens_of(outputs[output.id])) >= length:
                engine.abort(output.id)
                running.remove(output.id)
    assert engine.pages_used == 0
    return list(outputs.values())


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


def generate(engine, prompts, length, **options):
    requests = [Request(number, prompt, **options) for number, prompt in enumerate(prompts)]
    return [tokens_of(outputs)[:length] for outputs in run(engine, requests, length)]


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def reference_tokens(model, prompt, length, **options):
    ids = torch.tensor([prompt])
    model.generation_config.eos_token_id = None
    result = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=False, **options)
    return result[0, len(prompt) :].tolist()


def random_prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, 250) for _ in range(length)] for length in lengths]
