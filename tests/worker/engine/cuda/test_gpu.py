"""What only a real GPU can show."""

import gc
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import triton

from bench.harness.checkpoints import write_tiny
from tests.worker.engine.cuda.support import engine_for, needs_a_gpu
from tests.worker.engine.support import (
    GEMMA4,
    HYBRIDS,
    MIXTURES,
    generate,
    random_prompts,
    reference_model,
    reference_tokens,
    run,
    tokens_of,
)
from worker.engine.protocol import Request, Sampling

pytestmark = [needs_a_gpu, pytest.mark.gpu]
needs_accelerate = pytest.mark.skipif(not find_spec("accelerate"), reason="no accelerate")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.06}
MIB = 2**20


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    ("family", "path"),
    [(family, "triton") for family in ("llama", "qwen3_moe", "qwen3_5_text", "lfm2", "gemma4_text")]
    + [("gpt2", "triton-attention")],
)
def test_a_busy_worker_at_its_defaults_scores_as_transformers_does_and_never_compiles_or_stalls(tmp_path, family, path):
    folder = write_tiny(
        tmp_path, family, **(MIXTURES | HYBRIDS | {"gemma4_text": GEMMA4["small"]}).get(family, {}) | WIDE
    )
    engine = engine_for(folder, path="auto", dtype="auto", max_step_tokens=None, kv_cache_tokens=16384)
    assert (engine.info.name, engine.info.fallback) == (path, "")
    prompts, model = random_prompts(1500, 300, 250, 1, 17, 5, *range(20, 60)), reference_model(folder)
    samplings = [Sampling(0), Sampling(top_p=0.9, repetition_penalty=1.1), Sampling(top_k=5, logit_bias={3: 2})]
    requests = [Request(at, prompt, logprobs=2, sampling=samplings[at % 3]) for at, prompt in enumerate(prompts)]
    compiled = []
    triton.knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
    torch.cuda.set_sync_debug_mode("error")  # It lets the wait for one event pass.
    try:
        replies = run(engine, requests[:6], 40) + run(engine, requests[6:], 40)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        triton.knobs.runtime.jit_cache_hook = None
    assert compiled == []
    for prompt, outputs in zip(prompts, replies, strict=True):
        tokens = tokens_of(outputs)
        logprobs = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).detach()
        scores = torch.tensor([score.logprob for output in outputs for score in output.scores])
        assert (scores - logprobs.gather(1, torch.tensor(tokens)[:, None]).flatten()).abs().mean() < 0.05


def test_the_pool_fills_the_allowed_share_of_the_gpu(tmp_path):
    before, total = reserved(), torch.cuda.mem_get_info()[1]
    settings = {"kv_cache_tokens": None, "max_step_tokens": None, "gpu_memory_utilization": 0.2}
    engine = engine_for(write_tiny(tmp_path, **WIDE), dtype="auto", **settings)
    assert len(generate(engine, random_prompts(2000, 2000), 4)[0]) == 4
    assert 0.18 - before / total < (torch.cuda.memory_reserved() - before) / total < 0.202


@needs_accelerate
def test_merged_projections_leave_no_second_copy_of_the_weights(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 6, "initializer_range": 0.02}
    folder = write_tiny(tmp_path, **sizes)
    # In a process of its own, as a worker is: torch reads its allocator's settings once.
    script = f"from {__name__} import *; engine = engine_for(Path({str(folder)!r}), dtype='auto'); print(reserved())"
    environment = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    used = int(subprocess.check_output([sys.executable, "-c", f"from pathlib import Path; {script}"], env=environment))
    assert used < (folder / "model.safetensors").stat().st_size // 2 + 250 * MIB


def test_the_eager_path_equals_transformers(tmp_path):
    folder, prompts = write_tiny(tmp_path, "mistral", sliding_window=100), random_prompts(300, 1, 17)
    expected = [reference_tokens(reference_model(folder), prompt, 24) for prompt in prompts]
    assert generate(engine_for(folder, path="eager"), prompts, 24) == expected


@needs_accelerate
@pytest.mark.parametrize("split", [{"num_gpus": 2}, {"cpu_offloading": True}], ids=str)
def test_a_model_that_is_split_across_devices_equals_transformers(tmp_path, split):
    if torch.cuda.device_count() < split.get("num_gpus", 1):
        pytest.skip("too few CUDA devices")
    folder, prompts = write_tiny(tmp_path, num_hidden_layers=8), random_prompts(40, 3)
    engine = engine_for(folder, path="auto", max_gpu_memory=850_000, **split)
    assert (engine.info.name, engine.info.fallback) == ("triton-attention", "")
    assert generate(engine, prompts, 12) == [reference_tokens(reference_model(folder), one, 12) for one in prompts]
