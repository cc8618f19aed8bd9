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
    "phi3": {"num_key_value_heads": 4},
}
MIXTURES = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 21},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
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
