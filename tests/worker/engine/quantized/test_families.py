"""Mixtures and hybrids under --quantize, against twins in transformers that have the rounded weights."""

import re
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from bench.harness.checkpoints import write_tiny
from shared.errors import FatalError, NoRoomError
from tests.worker.engine.quantized.support import FORMATS, check_fused, random_matrix, rounded_twin, score_errors
from tests.worker.engine.support import GEMMA4, HYBRIDS, MIXTURES, engine_for, reference_model
from tests.worker.support import about, assert_same_reply, job_of, load, noise, run_jobs, saved
from tests.worker.vision_checkpoints import write_vision
from worker.engine.quantized.blocks import stacked
from worker.engine.quantized.experts import with_experts_stacked
from worker.engine.quantized.layout import Packed
from worker.engine.quantized.weight import PackedWeight, TorchProducts
from worker.loading import placement
from worker.text.processor import load_processor

FAMILIES = {name: (name, changes) for name, changes in (MIXTURES | HYBRIDS).items()}
FAMILIES |= {f"gemma4 {size}": ("gemma4_text", changes) for size, changes in GEMMA4.items()}


@pytest.fixture
def exact_products(monkeypatch):
    """They leave the activations in float32, so only a change in the weights could show."""
    monkeypatch.setattr(placement, "_choose_products", lambda *_: TorchProducts())


@pytest.mark.parametrize("name", FAMILIES)
def test_experts_and_tables_are_rounded_and_what_decides_is_not(tmp_path, name, exact_products):
    folder = write_tiny(tmp_path, FAMILIES[name][0], **FAMILIES[name][1])
    engine = engine_for(folder, quantize="int4", engine="stock")
    assert score_errors(engine, rounded_twin(folder, "int4")).max() < 1e-3
    plain = [name for name, weight in engine._model.named_parameters() if weight.ndim > 1]
    assert all(re.search(r"router|\.gate\.|shared_expert_gate|in_proj_[ab]|conv1d|conv\.conv", name) for name in plain)
    packed = [name for name, one in engine._model.named_modules() if type(getattr(one, "weight", 0)) is PackedWeight]
    assert not any(re.search(r"router|shared_expert_gate|in_proj_[ab]", name) for name in packed)


@pytest.mark.parametrize(("name", "quantize"), list(zip(FAMILIES, cycle(["int4", "int8"]))))
def test_each_family_runs_fused_and_agrees_with_its_twin(tmp_path, name, quantize, monkeypatch):
    """The kernels round the activations, which the usual large weights would magnify."""
    folder = write_tiny(tmp_path, FAMILIES[name][0], initializer_range=0.1, **FAMILIES[name][1])
    twin = rounded_twin(folder, quantize)
    monkeypatch.delattr(Packed, "floats")
    check_fused(engine_for(folder, quantize=quantize), engine_for(folder, quantize=quantize, engine="stock"), twin)


@pytest.mark.parametrize(("model_type", "inner"), [("mixtral", 96), ("gpt_oss", 38)])
def test_the_kernels_run_experts_of_any_width_and_widen_none(tmp_path, model_type, inner, monkeypatch):
    folder = write_tiny(tmp_path, model_type, intermediate_size=inner, initializer_range=0.1, **MIXTURES[model_type])
    twin = rounded_twin(folder, "int8")
    monkeypatch.delattr(Packed, "floats")
    engine = engine_for(folder, quantize="int8", path="packed")
    assert score_errors(engine, twin).median() < 0.03


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "gemma4_small"])
def test_a_vision_model_is_rounded_as_it_is_published_and_still_sees(tmp_path, family, exact_products):
    folder = write_vision(tmp_path, family)
    job = job_of(messages=[about(None, "What is this?")], images=[saved(noise(70, 40))], logprobs=0, max_tokens=4)
    [reply] = run_jobs(load(folder, quantize="int8", engine="stock"), job)
    processor = load_processor(folder, AutoConfig.from_pretrained(folder))
    text = processor.apply_chat_template(job.messages, add_generation_prompt=True)
    twin = rounded_twin(folder, "int8", AutoModelForImageTextToText)
    assert_same_reply(reply, twin, processor(text=text, images=[[noise(70, 40)]], return_tensors="pt"))


def test_a_step_reads_only_the_experts_that_it_uses(tmp_path):
    folder = write_tiny(tmp_path, "mixtral", num_local_experts=4)
    experts = engine_for(folder, quantize="int8", engine="stock")._model.model.layers[0].mlp.experts
    inputs = torch.randn(3, 64), torch.tensor([[0, 3], [3, 0], [0, 3]]), torch.rand(3, 2)
    before = experts(*inputs)
    with torch.inference_mode():
        for linear in experts.children():
            linear.weight.packed.data.view(4, -1)[1:3] = 255  # Their scales are now NaN.
    assert experts(*inputs).equal(before)
    assert experts(inputs[0], inputs[1].clamp(max=2), inputs[2]).isnan().all()


def test_separate_experts_are_never_joined_in_memory_and_are_packed_once(tmp_path, monkeypatch):
    folder = write_tiny(tmp_path, "mixtral", num_local_experts=4)
    assert any(".experts.3.w2." in name for name in load_file(folder / "model.safetensors"))
    monkeypatch.setattr("transformers.core_model_loading.MergeModulelist.convert", None)
    engine_for(folder, quantize="int4", engine="stock")
    monkeypatch.setattr("worker.engine.quantized.store.pack_in_pieces", None)
    engine_for(folder, quantize="int4", engine="stock")


def test_experts_that_were_saved_transposed_stay_in_their_file(tmp_path):
    model = reference_model(write_tiny(tmp_path, "mixtral", num_local_experts=4))
    name, weight = next((name, weight) for name, weight in model.named_parameters() if weight.ndim == 3)
    saved = weight.mT.contiguous()
    found = with_experts_stacked({name: saved}, model)[name]
    assert (found.equal(weight), found.data_ptr()) == (True, saved.data_ptr())


@pytest.mark.parametrize(
    ("lost", "problem"), [("1.w1", "lacks expert 1 of"), ("3.w2", "down_proj does not have the shape")]
)
def test_a_missing_expert_is_named(tmp_path, lost, problem):
    tensors = load_file(file := write_tiny(tmp_path, "mixtral", num_local_experts=4) / "model.safetensors")
    del tensors[f"model.layers.0.block_sparse_moe.experts.{lost}.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    with pytest.raises(FatalError, match=problem):
        engine_for(tmp_path, quantize="int4")


def test_a_mixture_fits_if_its_rounded_experts_do(tmp_path, monkeypatch):
    folder = write_tiny(tmp_path, "mixtral", num_local_experts=16, intermediate_size=128)
    size = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(placement, "free_memory", lambda _: size // 5)
    assert engine_for(folder, quantize="int4", engine="stock").info.dtype == "float32/int4"
    with pytest.raises(NoRoomError):
        engine_for(folder, quantize="int8", engine="stock")


@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "F16"])
def test_any_rows_of_stacked_matrices_are_those_of_the_parts(kind):
    parts = [random_matrix(FORMATS[kind], 5, 256, is_extreme=is_extreme) for is_extreme in (False, True, False)]
    whole, tall = torch.cat([part.floats() for part in parts]), stacked(parts)
    for start in range(15):
        assert all(tall.floats(slice(start, stop)).equal(whole[start:stop]) for stop in range(start + 1, 16))
