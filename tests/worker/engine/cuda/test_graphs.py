"""Steps that replay a graph: a real one on a GPU, and replay.py's on a CPU. Every graph is recorded on padding alone,
so a right answer shows that it reads nothing but its fixed buffers."""

import pytest

from bench.harness.checkpoints import write_tiny
from shared.errors import FatalError
from tests.worker.engine.cuda.support import engine_for, replayed_graphs, write_adapter
from tests.worker.engine.support import generate, random_prompts, reference_model, reference_tokens, run, tokens_of
from worker.engine.batching import paths
from worker.engine.cuda.attention import TritonAttention
from worker.engine.protocol import Request
from worker.engine.quantized.layout import Packed
from worker.engine.quantized.modules import slots_to_round

PROMPTS = random_prompts(19, 2, 30)
ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def replayed(monkeypatch):
    return replayed_graphs(monkeypatch)


def expected_of(folder, length=5):
    return [reference_tokens(reference_model(folder), prompt, length) for prompt in PROMPTS]


@pytest.mark.parametrize("path", ["triton", "triton-attention"])
def test_decode_and_mixed_steps_with_and_without_adapters_replay_graphs_on_other_inputs(tmp_path, path, replayed):
    base = write_tiny(tmp_path / "base", "mistral", sliding_window=24, **ONE_LAYER)
    models = {
        "all": write_adapter(tmp_path / "all", base, "_proj", 4),
        None: reference_model(base),
        "some": write_adapter(tmp_path / "some", base, ("v_proj", "up_proj"), 3),
    }
    engine = engine_for(
        base, path=path, max_step_tokens=40, adapters={name: tmp_path / name for name in ("all", "some")}
    )
    replayed.clear()
    requests = [Request(name, prompt, adapter=name) for name, prompt in zip(models, PROMPTS, strict=True)]
    expected = [reference_tokens(models[one.adapter], one.prompt, 5) for one in requests]
    assert [tokens_of(outputs)[:5] for outputs in run(engine, requests, 5)] == expected
    assert generate(engine, PROMPTS, 5) == expected_of(base) != expected
    assert None not in replayed
    assert len({(size.has_prefill, size.has_adapters) for size in replayed}) == 4


@pytest.mark.parametrize(("path", "quantize"), [("triton", "int4"), ("triton-attention", "int8")])
def test_quantised_weights_stay_packed_inside_the_graphs_with_adapters(tmp_path, path, quantize, replayed, monkeypatch):
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 4, "intermediate_size": 64}
    base = write_tiny(tmp_path / "base", "qwen2", tie_word_embeddings=path == "triton", **sizes)
    twin = reference_model(base).requires_grad_(False)
    for slot in slots_to_round(twin, quantize):
        slot.modules[0].weight.copy_(slot.matrix.floats())
    twin.save_pretrained(tmp_path / "twin")
    models = {None: twin, "some": write_adapter(tmp_path / "some", tmp_path / "twin", ("v_proj", "up_proj"), 3)}
    monkeypatch.setattr(Packed, "floats", lambda _: pytest.fail("a weight was widened"))
    engine = engine_for(base, path=path, quantize=quantize, max_step_tokens=16, adapters={"some": tmp_path / "some"})
    replayed.clear()
    requests = [Request(name, prompt, adapter=name) for name, prompt in zip(models, PROMPTS, strict=False)]
    expected = [reference_tokens(models[one.adapter], one.prompt, 4) for one in requests]
    assert [tokens_of(outputs)[:4] for outputs in run(engine, requests, 4)] == expected
    assert replayed
    assert None not in replayed


def test_a_mixture_keeps_graphs_for_small_steps_where_its_grouped_product_would_wait(tmp_path, replayed):
    folder = write_tiny(tmp_path, "mixtral", num_local_experts=16, **ONE_LAYER)
    engine = engine_for(folder, path="triton-attention", speculate=False)
    assert generate(engine, PROMPTS, 5) == expected_of(folder)
    assert max(size.tokens for size in replayed if size) == 4
    assert replayed[-1] is not None


def test_a_step_with_more_spans_than_any_graph_runs_without_one(tmp_path, replayed):
    folder, prompts = write_tiny(tmp_path, **ONE_LAYER), [[token] for token in range(3, 37)]
    engine, model = engine_for(folder, max_step_tokens=40), reference_model(folder)
    assert generate(engine, prompts, 1) == [reference_tokens(model, prompt, 1) for prompt in prompts]
    assert replayed[-1] is None


def test_a_model_that_waits_for_the_device_loses_only_its_graphs_and_says_so(tmp_path, monkeypatch):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    folder = write_tiny(tmp_path, "olmo2", rope_parameters=rope, **ONE_LAYER)
    with pytest.raises(FatalError, match=r"--path is triton-attention, .* CUDA graphs: .*synchronizing"):
        engine_for(folder, path="triton-attention")
    monkeypatch.setattr(paths, "_wants_triton", lambda *_: True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    engine = engine_for(folder, path="auto")
    assert engine.info.name == "triton-attention"
    assert "Fell back from CUDA graphs: called a synchronizing CUDA operation" in engine.info.fallback
    assert generate(engine, PROMPTS, 5) == expected_of(folder)


def test_the_start_up_check_rejects_a_graph_that_reads_outside_its_buffers(tmp_path, monkeypatch):
    folder, attend = write_tiny(tmp_path, **ONE_LAYER), TritonAttention.run
    copies = {}

    def with_the_first_page_table(self, layer, plan, *rest):
        """Right when it is launched step by step, but a graph keeps the copy that it was recorded with."""
        if plan.page_table.numel() == 1:
            plan = plan._replace(page_table=copies.setdefault("table", plan.page_table.new_zeros(4096)))
        return attend(self, layer, plan, *rest)

    monkeypatch.setattr(TritonAttention, "run", with_the_first_page_table)
    assert engine_for(folder, compile=False).info.name == "triton"
    with pytest.raises(FatalError, match="CUDA graphs: its logits differ"):
        engine_for(folder)
