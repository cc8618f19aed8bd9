"""The start-up check, and what a worker does when a path fails it."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.harness.checkpoints import write_tiny
from shared.errors import FatalError
from tests.worker.engine.cuda.support import DEVICE
from tests.worker.engine.support import engine_for, generate, random_prompts, reference_model, reference_tokens
from worker.engine.batching import build as batching_loader
from worker.engine.batching import paths, selfcheck
from worker.engine.batching.attention import SdpaAttention
from worker.engine.batching.batch import NO_WINDOW, Batch
from worker.engine.bridge.model import BridgedModel
from worker.engine.cpu.fused import FusedModel
from worker.engine.cpu.library import Kernels
from worker.engine.cpu.modules import PackedLinear
from worker.engine.cuda import attention as triton_attention
from worker.engine.cuda.model import CudaModel
from worker.loading import placement
from worker.loading.weights import Weights

MODELS = {"fused": FusedModel, "eager": BridgedModel, "triton": CudaModel}


def is_decode(batch):
    return len(batch.ids) == len(batch.adapters)


def one_wrong_row(forward, batch):
    logits = forward(batch)
    if is_decode(batch):
        logits[-1] = logits[0]
    return logits


def one_row_of_nan(forward, batch):
    logits = forward(batch)
    logits[1, :] = torch.nan if is_decode(batch) else logits[1]
    return logits


def ignored_window(forward, batch):
    return forward(dataclasses.replace(batch, max_window=NO_WINDOW))


def wrong_second_page(forward, batch):
    table = batch.page_table.copy()
    table[:, 1:] = table[:, :1]
    return forward(dataclasses.replace(batch, page_table=table))


def another_sequences_pages(forward, batch):
    table = batch.page_table[[1, 1, 2]] if is_decode(batch) else batch.page_table
    return forward(dataclasses.replace(batch, page_table=table))


def decode_keys_in_the_wrong_slot(forward, batch):
    return forward(dataclasses.replace(batch, slots=batch.slots // 16 * 16) if is_decode(batch) else batch)


FAULTS = [
    one_wrong_row,
    one_row_of_nan,
    ignored_window,
    wrong_second_page,
    another_sequences_pages,
    decode_keys_in_the_wrong_slot,
]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=512, num_key_value_heads=1)


@pytest.fixture(scope="module")
def windowed_smol(smol, tmp_path_factory):
    """Real weights, whose rows have far more in common than random ones."""
    folder = tmp_path_factory.mktemp("smol")
    (folder / "model.safetensors").symlink_to(smol / "model.safetensors")
    config = (smol / "config.json").read_text().replace('"llama"', '"mistral", "sliding_window": 512')
    (folder / "config.json").write_text(config)
    return folder


def plant(fault, path, monkeypatch):
    forward = MODELS[path].forward
    monkeypatch.setattr(MODELS[path], "forward", lambda self, batch: fault(lambda one: forward(self, one), batch))


def load(folder, path):
    return engine_for(folder, path=path, dtype="bfloat16", device=DEVICE if path == "triton" else "cpu")


@pytest.mark.parametrize(("model", "path"), [("windowed", "triton"), ("windowed_smol", "fused")])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_rejected_in_16_bits(model, path, fault, request, monkeypatch):
    plant(fault, path, monkeypatch)
    with pytest.raises(FatalError, match=f"The {path} path cannot run this mistral model: its logits differ"):
        load(request.getfixturevalue(model), path)


@pytest.mark.parametrize(("model", "path"), [("windowed", "triton"), ("windowed_smol", "fused"), ("smol", "eager")])
def test_a_sound_path_is_accepted(model, path, request):
    assert load(request.getfixturevalue(model), path).info.name == path


@pytest.mark.parametrize(("position", "error", "is_accepted"), [(0, 0.3, True), (0, 0.7, False), (1, 0.3, False)])
def test_only_a_first_token_may_be_as_far_off_as_transformers_rounds_it(
    tiny, monkeypatch, position, error, is_accepted
):
    def rounded(forward, batch):
        logits = forward(batch)
        logits[batch.positions[batch.wanted] == position] *= 1 + error
        return logits

    plant(rounded, "fused", monkeypatch)
    assert (engine_for(tiny, dtype="bfloat16").info.name == "fused") == is_accepted


def test_zeroed_decode_attention_is_rejected_on_the_triton_path(windowed, monkeypatch):
    attend = triton_attention.attend

    def zeroing(queries, cache, out, partials, tiles, *rest):
        attend(queries, cache, out, partials, tiles, *rest)
        out[tiles[tiles[:, 1] == 1, 0].long()] = 0

    monkeypatch.setattr(triton_attention, "attend", zeroing)
    with pytest.raises(FatalError, match="its logits differ"):
        load(windowed, "triton")


def test_zeroed_decode_attention_is_rejected_on_real_weights(smol, monkeypatch):
    prepare = SdpaAttention.prepare

    def zeroing(self, batch: Batch):
        attend = prepare(self, batch)
        return lambda *given: attend(*given) * (not is_decode(batch))

    monkeypatch.setattr(SdpaAttention, "prepare", zeroing)
    with pytest.raises(FatalError, match="its logits differ"):
        load(smol, "eager")


def test_a_step_that_ignores_the_tokens_drawn_on_the_device_is_rejected(windowed, monkeypatch):
    monkeypatch.setattr("worker.engine.cuda.model.take_drawn", lambda *_: None)
    with pytest.raises(FatalError, match="its logits differ"):
        load(windowed, "triton")


def test_pages_lost_from_the_middle_of_a_gpus_longer_texts_are_rejected(smol, monkeypatch):
    def lost_split(forward, batch):
        table = batch.page_table.copy()
        table[:, 3:11] = table[:, 2:3] if is_decode(batch) else table[:, 3:11]
        return forward(dataclasses.replace(batch, page_table=table))

    monkeypatch.setitem(selfcheck._SIZES, "cpu", selfcheck._SIZES["cuda"])
    plant(lost_split, "fused", monkeypatch)
    with pytest.raises(FatalError, match="its logits differ"):
        load(smol, "fused")


def test_a_model_whose_attention_scores_are_too_large_for_16_bits_is_not_held_to_a_reference_that_rounds_them(tmp_path):
    weights = load_file(file := write_tiny(tmp_path, "qwen2") / "model.safetensors")
    for name in ("q_proj", "k_proj"):  # As in Qwen2's first layer. The last of each head hardly rotates at all.
        weights[f"model.layers.0.self_attn.{name}.bias"][15::16] = 300
        weights[f"model.layers.0.self_attn.{name}.weight"][7::8] = 0
    save_file({name: tensor.clone() for name, tensor in weights.items()}, file)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("10000.0", "1e12"))
    assert load(tmp_path, "fused").info.name == "fused"


def test_a_sampler_that_draws_other_tokens_is_rejected(tiny, monkeypatch):
    draw = Kernels.draw
    monkeypatch.setattr(
        Kernels, "draw", lambda self, x, draws: draw(self, x, [one._replace(seed=(0, 0)) for one in draws])
    )
    with pytest.raises(FatalError, match="its sampler draws other tokens"):
        load(tiny, "fused")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_token_that_rounding_sends_to_another_expert_is_no_fault(tmp_path, quantize):
    engine = engine_for(write_tiny(tmp_path, "mixtral", num_local_experts=4), dtype="bfloat16", quantize=quantize)
    assert (engine.info.name, engine.info.fallback) == ("fused", "")


@pytest.mark.parametrize(("has_room", "reads"), [(True, 1), (False, 3)])
def test_falling_back_reads_the_weights_again_only_if_they_do_not_fit_twice(tiny, monkeypatch, has_room, reads):
    calls, read = [], Weights.read
    monkeypatch.setattr(Weights, "read", lambda *given: (calls.append(1), read(*given))[1])
    monkeypatch.setattr(batching_loader, "free_memory", lambda _: 2**40 * has_room)
    plant(one_wrong_row, "fused", monkeypatch)
    monkeypatch.setattr(PackedLinear, "forward", lambda *_: 1 / 0)
    engine, [prompt] = engine_for(tiny), random_prompts(20)
    assert (engine.info.name, len(calls)) == ("eager", reads)
    assert engine.info.fallback.startswith("Fell back from the fused path: its logits differ")
    assert engine.info.fallback.endswith("Fell back from the packed path: division by zero.")
    assert generate(engine, [prompt], 8) == [reference_tokens(reference_model(tiny), prompt, 8)]


@pytest.mark.parametrize(
    ("model_type", "settings", "words"),
    [
        ("gpt2", {"path": "fused"}, "does not know this gpt2 model; try --path packed"),
        ("gpt2", {"path": "triton"}, "does not know this gpt2 model; try --path triton-attention"),
        ("llama", {"path": "fused", "compile": False}, "with its compiled kernels"),
        ("llama", {"path": "fused", "dtype": "float16"}, "float32 and bfloat16 only"),
        ("llama", {"path": "packed", "engine": "stock"}, "only the eager path"),
        ("mamba", {"path": "eager"}, "The eager path cannot run this mamba model"),
    ],
)
def test_a_path_that_is_forced_but_does_not_apply_is_an_error_that_says_why(tmp_path, model_type, settings, words):
    with pytest.raises(FatalError, match=words):
        engine_for(write_tiny(tmp_path, model_type), **settings)


def test_without_triton_a_worker_that_would_choose_it_falls_back_and_says_why(tiny, monkeypatch):
    monkeypatch.setattr(paths, "_wants_triton", lambda *_: True)
    monkeypatch.setattr("worker.loading.placement.find_spec", lambda _: None)
    info = engine_for(tiny, compile=False).info
    assert info.name == "eager"
    assert info.fallback.startswith("Fell back from the triton path: Triton is not installed")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
def test_a_gpu_that_torch_cannot_use_is_never_passed_over_without_a_word(tiny, monkeypatch):
    monkeypatch.setattr(placement, "NVIDIA_DRIVER", tiny)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert engine_for(tiny, device="auto").info.fallback.startswith("Fell back from the GPU: torch")
    assert (
        engine_for(tiny, device="cpu").info.fallback
        == engine_for(tiny, device="auto", path="fused").info.fallback
        == ""
    )
    with pytest.raises(FatalError, match=r"--device is cuda, but torch .* cannot use a GPU here \(.+\)"):
        engine_for(tiny, device="cuda")
