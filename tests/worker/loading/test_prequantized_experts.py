"""Mixtures of experts that were saved quantised: by GPTQ, AWQ or compressed-tensors, or as gpt-oss's MXFP4."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bench.harness.checkpoints import write_tiny
from shared.errors import FatalError
from tests.worker.engine.quantized.support import check_fused, score_errors
from tests.worker.engine.support import HYBRIDS, MIXTURES, reference_model
from tests.worker.loading.prequantized import Recipe, quantised, write_pair
from tests.worker.loading.test_fitting import edit_config
from tests.worker.loading.test_prequantized import AWQ, GPTQ, engine_for, matrix_of
from worker.engine.files import Checkpoint
from worker.engine.options import EngineOptions
from worker.engine.quantized.blocks import stacked
from worker.engine.quantized.layout import Packed, pack
from worker.loading import placement
from worker.loading.prequantized import in_our_format

LAYERS = ("_proj", "w1", "w2", "w3", "in_proj_qkv", "in_proj_z")
DOWN = "model.layers.0.mlp.experts.down_proj"


def edit_tensors(folder, changes):
    """None takes a tensor out."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.fixture
def mxfp4(tmp_path):
    """The checkpoint's folder, and its twin with the experts that transformers makes of the same bytes."""
    twin = write_tiny(tmp_path / "twin", "gpt_oss", initializer_range=0.1, **MIXTURES["gpt_oss"])
    folder, packed, plain = shutil.copytree(twin, tmp_path / "packed"), {}, {}
    for name, weight in load_file(twin / "model.safetensors").items():
        if weight.ndim == 3:
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            codes = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, shape, dtype=torch.uint8)
            packed |= {name: None, f"{name}_blocks": codes, f"{name}_scales": scales}
            plain[name] = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
    edit_config(edit_tensors(folder, packed), quantization_config={"quant_method": "mxfp4"})
    return folder, reference_model(edit_tensors(twin, plain))


def test_mxfp4_keeps_its_exact_values(mxfp4):
    assert score_errors(engine_for(mxfp4[0], compile=False), mxfp4[1]).max() < 1e-3


def test_mxfp4_runs_fused_in_bfloat16(mxfp4):
    folder, twin = mxfp4
    engine = engine_for(folder, dtype="bfloat16")
    assert engine.info.dtype == "bfloat16/mxfp4"
    check_fused(engine, engine_for(folder, dtype="bfloat16", engine="stock"), twin)


def test_mxfp4_needs_no_more_memory_than_its_file(mxfp4, monkeypatch):
    folder, twin = mxfp4
    monkeypatch.delattr(Packed, "floats")
    monkeypatch.setattr(placement, "free_memory", lambda _: (folder / "model.safetensors").stat().st_size)
    engine = engine_for(folder, engine="stock")
    assert engine.info.dtype == "float32/mxfp4"
    assert engine._model.model.layers[0].mlp.experts.up_proj.weight.packed.data.nbytes == 4 * 96 * 64 * 4.25 / 8
    assert score_errors(engine, twin).median() < 0.03


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({f"{DOWN}_scales": None}, "it has no .*down_proj_scales"),
        ({f"{DOWN}_scales": torch.zeros(4, 64, 2, dtype=torch.uint8)}, "wrong shape or type"),
        ({f"{DOWN}_scales": torch.full((4, 64, 3), 255, dtype=torch.uint8)}, "scales that are not finite"),
        ({f"{DOWN}_blocks": None}, "lacks .* of the model's weights"),
    ],
)
def test_damaged_mxfp4_gets_one_sentence(mxfp4, changes, problem):
    with pytest.raises(FatalError, match=problem):
        engine_for(edit_tensors(mxfp4[0], changes))


@pytest.mark.parametrize(
    ("model_type", "recipe"),
    [
        ("mixtral", AWQ),
        ("qwen3_moe", Recipe(symmetric=True)),
        ("qwen3_5_moe_text", Recipe("compressed-tensors", scale_type=torch.bfloat16)),
        ("qwen3_5_text", GPTQ),
    ],
)
def test_separate_experts_and_delta_layers_keep_their_exact_values(tmp_path, model_type, recipe):
    source = write_tiny(tmp_path / "source", model_type, **(MIXTURES | HYBRIDS)[model_type])
    folder, twin = write_pair(source, tmp_path, recipe, layers=LAYERS)
    engine = engine_for(folder, engine="stock", compile=False)
    assert not any("experts" in name or "in_proj_z" in name for name, _ in engine._model.named_parameters())
    assert score_errors(engine, reference_model(twin)).max() < 1e-3


def test_gptq_experts_run_fused(tmp_path):
    source = write_tiny(tmp_path / "source", "qwen3_moe", **MIXTURES["qwen3_moe"])
    folder, twin = write_pair(source, tmp_path, Recipe(symmetric=True), layers=LAYERS)
    engine = engine_for(folder)
    assert engine.info.dtype == "float32/gptq"
    check_fused(engine, engine_for(folder, engine="stock"), reference_model(twin))


def test_experts_that_differ_in_their_zero_points_or_scales_share_a_matrix(tmp_path):
    recipes = [Recipe(bits=3, symmetric=True), Recipe(bits=3), Recipe(bits=3, symmetric=True, scale_type=torch.float32)]
    pairs = [quantised(torch.randn(32, 64), recipe) for recipe in recipes]
    matrices = [matrix_of(parts, recipes[1].config(), tmp_path) for parts, _ in pairs]
    assert len({matrix.format for matrix in matrices}) == 3
    assert pack(stacked(matrices), 16).floats().allclose(torch.cat([twin for _, twin in pairs]), atol=1e-6)


@pytest.mark.parametrize(
    ("recipe", "ignored", "reason"), [(GPTQ, (), "an order of its own"), (AWQ, ("2.w1",), "in different ways")]
)
def test_experts_that_cannot_share_a_matrix_are_left_to_transformers(tmp_path, caplog, recipe, ignored, reason):
    source = write_tiny(tmp_path / "source", "mixtral", num_local_experts=4)
    checkpoint = Checkpoint.of(write_pair(source, tmp_path, recipe, layers=LAYERS, ignored=ignored)[0])
    assert in_our_format(checkpoint, EngineOptions()) is checkpoint
    assert reason in caplog.text
