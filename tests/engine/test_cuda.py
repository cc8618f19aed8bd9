"""The CUDA path. Its bookkeeping runs on a CPU, around a plain statement of what `varlen_attn` is documented to do."""

import inspect

import pytest
import torch

from bench.harness.checkpoints import write_tiny
from tests.engine.support import engine_for, generate, random_prompts, reference_model, reference_tokens, run, tokens_of
from worker.engine import batching_loader, cuda, drawing, paths
from worker.engine.protocol import Request, Sampling

gpu = pytest.mark.gpu
SIGNATURE = inspect.signature(cuda.varlen_attn)


@pytest.fixture(autouse=True)
def _skip_without_a_gpu(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=100, head_dim=64)


def documented_varlen(*arguments, **options):
    given = SIGNATURE.bind(*arguments, **options).arguments
    query, starts, table = given["query"], given["cu_seq_q"], given["block_table"]
    assert starts.dtype == table.dtype == given["seqused_k"].dtype == torch.int32
    assert given["key"].shape[1] % 256 == 0
    left, right = given["window_size"]
    results = []
    for start, end, length, pages in zip(starts, starts[1:], given["seqused_k"], table, strict=False):
        assert end - start <= given["max_q"]
        assert length <= given["max_k"]
        keys, values = (given[name][pages].flatten(0, 1)[:length].transpose(0, 1) for name in ("key", "value"))
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        mask = (distance >= -right) & ((distance <= left) | (left < 0))
        result = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, mask, scale=given["scale"], enable_gqa=given["enable_gqa"]
        )
        results.append(result.transpose(0, 1))
    return torch.cat(results)


@pytest.fixture
def on_a_cpu(monkeypatch):
    monkeypatch.setattr(cuda, "varlen_attn", documented_varlen)
    monkeypatch.setattr(cuda, "cuda_capture", lambda: lambda step: step)

    def cuda_paths(_, options, placement, length):
        return paths._cuda_paths(options, placement.dtype, length, record=options.compile)

    monkeypatch.setattr(batching_loader, "paths_for", cuda_paths)


@pytest.mark.parametrize("path", ["graphs", "flash"])
def test_page_tables_and_graph_padding_give_transformers_output(windowed, on_a_cpu, path):
    engine = engine_for(windowed, compile=path == "graphs", kv_cache_tokens=1536)
    assert engine.info.name == path
    prompts, model = random_prompts(300, 250, 1, 17, 5), reference_model(windowed)
    expected = [reference_tokens(model, prompt, 12) for prompt in prompts]
    assert generate(engine, prompts, 12) == expected
    assert generate(engine, prompts[:3], 12) == expected[:3]


def test_a_context_of_less_than_a_page_keeps_its_graphs(windowed, on_a_cpu):
    assert engine_for(windowed, max_model_len=100).info.name == "graphs"


@gpu
def test_float32_on_a_gpu_equals_transformers(windowed):
    engine, prompts = engine_for(windowed, device="cuda"), random_prompts(300, 1, 17)
    model = reference_model(windowed)
    assert generate(engine, prompts, 24) == [reference_tokens(model, prompt, 24) for prompt in prompts]


@gpu
@pytest.mark.parametrize("path", ["graphs", "flash"])
def test_the_fast_paths_score_their_own_tokens_as_transformers_does(windowed, path):
    engine = engine_for(windowed, device="cuda", dtype="float16", compile=path == "graphs", kv_cache_tokens=1536)
    assert engine.info.name == path
    prompts, model = random_prompts(300, 250, 1, 17, 5), reference_model(windowed)
    requests = [Request(number, prompt, logprobs=0) for number, prompt in enumerate(prompts)]
    for prompt, outputs in zip(prompts, run(engine, requests, 24), strict=True):
        tokens = tokens_of(outputs)
        logprobs = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = logprobs.gather(1, torch.tensor(tokens)[:, None]).flatten().tolist()
        assert [score.logprob for output in outputs for score in output.scores] == pytest.approx(expected, abs=0.1)


@gpu
def test_a_seed_draws_the_same_token_on_a_gpu():
    logits = torch.randn(64, 5003, generator=torch.Generator().manual_seed(2)) * 3
    draws = [drawing.Draw.of(Sampling(top_k=50, top_p=0.9), (3, row), row) for row in range(64)]
    assert drawing.draw(logits.cuda(), draws).tolist() == drawing.draw(logits, draws).tolist()


@gpu
def test_the_pool_fills_the_allowed_share_of_the_gpu(windowed):
    torch.cuda.empty_cache()
    engine = engine_for(windowed, device="cuda", dtype="auto", kv_cache_tokens=None, gpu_memory_utilization=0.2)
    assert len(generate(engine, random_prompts(300), 4)[0]) == 4
    assert 0.15 < torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1] < 0.22


@gpu
@pytest.mark.parametrize("split", [{"num_gpus": 2}, {"cpu_offloading": True}])
def test_a_model_that_is_split_across_devices_equals_transformers(tmp_path, split):
    if torch.cuda.device_count() < split.get("num_gpus", 1):
        pytest.skip("too few CUDA devices")
    folder, prompts = write_tiny(tmp_path, num_hidden_layers=8), random_prompts(40, 3)
    engine = engine_for(folder, device="cuda", max_gpu_memory=850_000, **split)
    assert generate(engine, prompts, 12) == [reference_tokens(reference_model(folder), one, 12) for one in prompts]
