import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.harness.checkpoints import tiny_config, write_tiny
from shared.errors import FatalError
from tests.worker.engine.support import engine_for, generate, random_prompts, reference_model, reference_tokens
from worker.engine.batching.sizing import context_limit
from worker.engine.decoder import families
from worker.engine.protocol import Request
from worker.loading import hardware

GIB = 2**30


def test_without_a_compiler_it_runs_eagerly_and_says_so_once(tiny, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert engine_for(tiny, max_model_len=512).info.name == "eager"
    assert [record.message.count("no C++ compiler") for record in caplog.records] == [1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fast_path_that_gives_other_logits_is_dropped_with_a_warning(tiny, monkeypatch, caplog, dtype):
    monkeypatch.setitem(families.FAMILIES, "llama", families.Family(interleaved_rope=True))
    assert engine_for(tiny, dtype=dtype).info.name == "packed"
    assert "Falling back from the fused path: its logits differ" in caplog.text


def test_a_shape_that_the_kernels_cannot_take_still_runs(tmp_path):
    folder, prompts = write_tiny(tmp_path, hidden_size=40, head_dim=10), random_prompts(9)
    assert generate(engine_for(folder), prompts, 8) == [reference_tokens(reference_model(folder), prompts[0], 8)]


@pytest.mark.parametrize(("model_type", "cause"), [("mamba", "layers|interface"), ("bloom", "interface")])
def test_attention_that_we_lack_never_runs_on_the_batching_engine(tmp_path, model_type, cause):
    with pytest.raises(FatalError, match=f"cannot run this {model_type} model: .*({cause})"):
        engine_for(write_tiny(tmp_path, model_type), engine="batching")


@pytest.mark.parametrize(
    ("replacement", "cause"), [(None, "lacks 1 of the model's weights"), (torch.zeros(3), "does not have the shape")]
)
def test_a_missing_or_misshapen_weight_is_fatal(tmp_path, replacement, cause):
    weights = load_file(write_tiny(tmp_path) / "model.safetensors") | {"model.norm.weight": replacement}
    kept = {name: tensor.clone() for name, tensor in weights.items() if tensor is not None}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(FatalError, match=cause):
        engine_for(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"compile": False}])
def test_the_nans_of_one_request_never_reach_the_next_user_of_its_pages(tmp_path, settings):
    weights = {name: tensor.clone() for name, tensor in load_file(write_tiny(tmp_path) / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][255] = math.nan
    save_file(weights, tmp_path / "model.safetensors")
    engine, prompts = engine_for(tmp_path, kv_cache_tokens=32, **settings), random_prompts(3)
    expected = generate(engine, prompts, 20)
    engine.add(Request("poison", [255] * 31))
    with pytest.raises(FloatingPointError):
        engine.step()
    engine.abort("poison")
    assert generate(engine, prompts, 20) == expected


def test_the_pool_is_a_share_of_free_memory_and_a_context_that_does_not_fit_is_cut_aloud(tiny, monkeypatch, caplog):
    token_bytes = 2 * 2 * 2 * 16 * 4
    monkeypatch.setattr(hardware, "available_memory", lambda: 1024 * token_bytes)
    info = engine_for(tiny, kv_cache_tokens=None, cpu_memory_utilization=0.5).info
    assert (info.kv_pages, info.context_length) == (32, 512)
    assert "room for 512 tokens" in caplog.text
    with pytest.raises(FatalError, match="less than one context of 600"):
        engine_for(tiny, kv_cache_tokens=None, cpu_memory_utilization=0.5, max_model_len=600)


def test_a_context_beyond_the_models_own_is_refused(tiny):
    with pytest.raises(FatalError, match="4096, but Baton can run this model to 2048"):
        engine_for(tiny, max_model_len=4096)


@pytest.mark.parametrize(
    "files",
    [
        {
            "self": "0::/pod/box",
            "pod/box/memory.max": "max",
            "pod/box/memory.current": GIB // 2,
            "pod/box/cpu.max": "max 100000",
            "pod/memory.max": GIB,
            "pod/memory.current": GIB * 3 // 4,
            "pod/memory.stat": f"anon 5\ninactive_file {GIB // 4}",
            "pod/cpu.max": "50000 100000",
        },
        {
            "self": "4:memory:/docker/hidden\n2:cpu,cpuacct:/docker/hidden",
            "memory/memory.limit_in_bytes": GIB,
            "memory/memory.usage_in_bytes": GIB * 3 // 4,
            "memory/memory.stat": f"total_active_file {GIB // 4}",
            "cpu/cpu.cfs_quota_us": 100000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_bound_memory_and_cores(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert hardware.available_memory(tmp_path, tmp_path / "self") == GIB // 2
    assert hardware.available_cores(tmp_path, tmp_path / "self") == 1


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_a_context_that_the_config_scales_up_can_be_asked_for(kind):
    config = tiny_config(rope_parameters={"rope_type": kind, "factor": 4.0, "rope_theta": 1e4})
    assert (context_limit(config, None), context_limit(config, 8192)) == (2048, 8192)
