"""GGUF files of mixtures, hybrids and Gemma 4, against their dequantised twins in transformers."""

import numpy as np
import pytest

from shared.errors import FatalError
from tests.worker.engine.cuda.support import DEVICE
from tests.worker.engine.quantized.support import check_fused, score_errors
from tests.worker.gguf.families import FAMILIES, write_family
from tests.worker.support import load
from worker.engine.protocol import UnsupportedError
from worker.engine.quantized.blocks import LazyMatrix
from worker.engine.quantized.layout import Packed
from worker.engine.quantized.weight import PackedWeight
from worker.gguf.checkpoint import GgufModel
from worker.gguf.header import read_header

QUANTIZED = ("Q8_0", "Q4_1", "MXFP4", "Q5_0")
K_QUANTS = ("Q4_K", "Q6_K", "Q5_K", "Q3_K", "Q2_K")
FLOATS = ("BF16", "F16")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_read_without_changing_any_weight(tmp_path, name):
    """Without the kernels the activations stay in float32, so only a change in the weights could show."""
    path, twin = write_family(tmp_path / "m.gguf", name, kinds=QUANTIZED)
    assert score_errors(load(path, engine="stock", compile=False).engine, twin).max() < 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_in_16_bits_runs_fused_and_equals_its_twin(tmp_path, name):
    path, twin = write_family(tmp_path / "m.gguf", name, kinds=FLOATS)
    engine = load(path).engine
    assert (engine.info.name, engine.info.fallback) == ("fused", "")
    assert score_errors(engine, twin).max() < 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_quantised_runs_fused_and_agrees_with_its_twin(tmp_path, name):
    path, twin = write_family(tmp_path / "m.gguf", name, kinds=QUANTIZED)
    check_fused(load(path).engine, load(path, engine="stock").engine, twin)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen35moe"])
def test_experts_in_16_bits_run_where_no_kernel_packs_those(tmp_path, name):
    path, twin = write_family(tmp_path / "m.gguf", name, kinds=FLOATS)
    assert score_errors(load(path, engine="stock", compile=False).engine, twin).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "kinds", "plain"),
    [
        ("mixtral", K_QUANTS, ["0.ffn_down_exps", "1.ffn_gate_exps"]),
        ("gpt-oss", QUANTIZED, ["0.ffn_up_exps", "1.ffn_down_exps"]),
    ],
)
def test_quantised_experts_stay_packed_beside_a_plain_projection(tmp_path, name, kinds, plain):
    path, twin = write_family(tmp_path / "m.gguf", name, kinds=kinds, plain=plain)
    check_fused(load(path).engine, load(path, engine="stock").engine, twin)
    engine = load(path, engine="stock", compile=False).engine
    assert score_errors(engine, twin).max() < 1e-3
    for layer in engine._model.model.layers:
        assert sum(isinstance(one.weight, PackedWeight) for one in layer.mlp.experts.children()) == 2


def test_a_plain_projection_runs_beside_packed_experts_on_the_triton_kernels(tmp_path):
    plain = ["0.ffn_down_exps", "1.ffn_gate_exps"]
    path, twin = write_family(tmp_path / "m.gguf", "qwen3moe", kinds=QUANTIZED, plain=plain)
    engine = load(path, device=DEVICE, path="triton").engine
    assert (engine.info.name, engine.info.fallback) == ("triton", "")
    assert score_errors(engine, twin).max() < 2e-3


@pytest.mark.parametrize("kinds", [QUANTIZED, FLOATS])
def test_no_expert_is_widened(tmp_path, monkeypatch, kinds):
    def few_rows(matrix, rows=slice(None), floats=LazyMatrix.floats):
        assert len(range(*rows.indices(matrix.shape[0]))) < 128
        return floats(matrix, rows)

    path, twin = write_family(tmp_path / "m.gguf", "granitemoe", kinds=kinds)
    monkeypatch.setattr(LazyMatrix, "floats", few_rows)
    monkeypatch.delattr(Packed, "floats")
    assert score_errors(load(path, path="packed").engine, twin).median() < 0.03


def test_the_keys_that_a_file_keeps_for_a_sharing_layer_are_passed_over(tmp_path):
    unused = {"blk.3.attn_k.weight": (np.ones((64, 64), np.float32), "F32")}
    path, twin = write_family(tmp_path / "m.gguf", "gemma4 small", tensors=unused)
    assert score_errors(load(path, engine="stock").engine, twin).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("granitemoe", {"expert_shared_feed_forward_length": 64}, "setting that Baton does not know"),
        ("qwen3moe", {"expert_gating_func": 2}, "setting that Baton does not know"),
        ("qwen3vl", {"expert_count": 4}, "it is a mixture of experts"),
        ("lfm2", {"attention.head_count_kv": [0, 2, 1]}, "differs from layer to layer"),
        ("lfm2", {"attention.sliding_window": 16}, "setting that Baton does not know"),
        ("gemma4 small", {"feed_forward_length": [128, 256, 256, 256]}, "differs from layer to layer"),
        ("gemma4 small", {"attention.sliding_window_pattern": [False, True] * 2}, "in an unusual order"),
        ("gemma4 small", {"rope.dimension_count_swa": 8}, "turns 8 of a head's 16"),
    ],
)
def test_a_variant_that_we_would_get_wrong_is_left_to_llama_cpp(tmp_path, name, settings, reason):
    with pytest.raises(UnsupportedError, match=reason):
        GgufModel(read_header([write_family(tmp_path / "m.gguf", name, settings=settings).path]))


@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("mixtral", {"settings": {"expert_used_count": 5}}, "claims to use 5 of 4 experts"),
        ("mixtral", {"settings": {"expert_count": 3}}, r"ffn_gate_inp.weight has the shape \(4, 64\)"),
        ("qwen35", {"settings": {"nextn_predict_layers": 4}}, "4 of its 4 layers are for guessing"),
        ("qwen35", {"settings": {"ssm.group_count": 4}}, "192 values in 6 heads, for 4 heads of keys"),
        ("qwen35", {"tensors": {"blk.0.ssm_a": (np.ones(6, np.float32), "F32")}}, "ssm_a is not all negative"),
        ("lfm2", {"settings": {"attention.head_count_kv": [0, 2]}}, "not a count for each of 3 layers"),
        (
            "gpt-oss",
            {"tensors": {"blk.1.ffn_up_exps.weight": (np.full((4, 128, 34), 255, np.uint8), "MXFP4")}},
            "ffn_up_exps.weight is not finite",
        ),
    ],
)
def test_a_file_that_contradicts_itself_gets_one_sentence(tmp_path, name, changes, problem):
    with pytest.raises(FatalError, match=problem):
        load(write_family(tmp_path / "m.gguf", name, **changes).path)
