"""Quantisation, and models that are split or do not fit."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.harness.checkpoints import write_tiny
from shared.errors import FatalError
from tests.worker.engine.support import engine_for, generate, random_prompts, reference_model, reference_tokens, run
from worker.engine.batching import paths
from worker.engine.batching.sizing import spare_memory
from worker.engine.cuda.products import TritonProducts
from worker.engine.fallbacks import Fallbacks
from worker.engine.options import EngineOptions
from worker.engine.protocol import Request
from worker.engine.quantized.weight import PackedWeight
from worker.loading import hardware, placement

GIB = 2**30


def logprob_error(engine, folder):
    """Against float32, as a share of the log-probabilities' own spread."""
    [prompt] = random_prompts(75)
    [[output]] = run(engine, [Request(0, prompt, logprobs=0, score_prompt=True)], 1)
    logprobs = reference_model(folder)(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1).detach()
    expected = logprobs.gather(1, torch.tensor(prompt[1:])[:, None]).flatten()
    return (torch.tensor([score.logprob for score in output.prompt_scores]) - expected).abs().mean() / expected.std()


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("settings", "share", "error"),
    [
        ({"quantize": "int4", "path": "packed"}, 5 / 16, 0.4),
        ({"quantize": "int4", "engine": "stock"}, 5 / 16, 0.4),
        ({"quantize": "int8", "engine": "stock"}, 8.5 / 16, 0.1),
        ({"quantize": "int4", "compile": False}, 0.25, 0.4),
        ({"quantize": "int8", "compile": False}, 0.5, 0.1),
    ],
    ids=str,
)
def test_quantised_weights_are_smaller_and_stay_close(tmp_path, settings, share, error):
    folder = write_tiny(tmp_path, intermediate_size=128)
    engine = engine_for(folder, **settings)
    assert engine.info.dtype == f"float32/{settings['quantize']}"
    assert 1e-4 < logprob_error(engine, folder) < error
    model = engine._model if engine.info.kind == "stock" else engine._model._model
    layer = model.model.layers[0].mlp.up_proj
    stored = layer.matrix.packed.data if "path" in settings else layer.weight
    assert (stored.packed.data if isinstance(stored, PackedWeight) else stored).nbytes == share * 64 * 128 * 2


def test_a_missing_quantiser_is_named_with_its_install_line(tiny, monkeypatch):
    monkeypatch.setattr(placement, "find_spec", lambda name: name != "bitsandbytes")
    with pytest.raises(FatalError, match=r"needs bitsandbytes.*pip install 'baton-llm\[quantize\]'"):
        engine_for(tiny, quantize="int8", compile=False)
    assert engine_for(tiny, quantize="int4").info.dtype == "float32/int4", "our own kernels do not need it"


def test_bitsandbytes_int4_refuses_a_width_that_it_cannot_take_in_plain_words(tiny):
    with pytest.raises(FatalError, match="a multiple of 64 wide, and this model has one of 96; try --quantize int8"):
        engine_for(tiny, quantize="int4", compile=False)


def test_one_gpu_quantises_with_triton_and_bitsandbytes_is_only_for_several_or_for_a_triton_that_fails(monkeypatch):
    for name, answer in {"is_available": True, "device_count": 2, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    def place(saved_format=None, **settings):
        options, fallbacks = EngineOptions(device="cuda", dtype="float16", **settings), Fallbacks("auto")
        return placement.place(None, options, fallbacks, wants_kernels=True, saved_format=saved_format), str(fallbacks)

    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(TritonProducts, "try_out", lambda *_: None)
    for settings in ({"quantize": "int4"}, {"quantize": "int8", "compile": False}, {"saved_format": "gptq"}):
        assert isinstance(place(**settings)[0].products, TritonProducts)
    assert place(quantize="int4", num_gpus=2)[0].library_quantizes
    with pytest.raises(FatalError, match="Q4_K_M weights run on one device"):
        place("Q4_K_M", num_gpus=2)
    monkeypatch.setattr(TritonProducts, "try_out", no_compiler)
    placed, fallback = place(quantize="int4")
    assert placed.library_quantizes
    assert fallback == "Fell back from the Triton kernels for quantised weights: Failed to find C compiler."


@pytest.mark.parametrize(("method", "packages"), [("gptq", "optimum gptqmodel"), ("awq", "gptqmodel")])
def test_a_quantised_checkpoint_names_the_package_that_it_needs(tmp_path, method, packages):
    folder = edit_config(write_tiny(tmp_path), quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(FatalError, match=f"install it with: pip install {packages}"):
        engine_for(folder)
    with pytest.raises(FatalError, match=f"already quantised, by {method}"):
        engine_for(folder, quantize="int8")


def test_an_fp8_checkpoint_loads(tmp_path):
    plain, folder = write_tiny(tmp_path / "plain"), write_tiny(tmp_path / "fp8")
    tensors = load_file(plain / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        blocks = tensors[name].unflatten(0, (-1, 32)).unflatten(2, (-1, 32))
        scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].clone()
        tensors[name] = (blocks / scales).reshape(tensors[name].shape).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert 1e-4 < logprob_error(engine_for(folder), plain) < 0.15


def test_a_model_that_cannot_fit_says_so_with_both_sizes_before_it_is_read(tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    folder = edit_config(write_tiny(tmp_path), **sizes, num_attention_heads=32, num_key_value_heads=32, head_dim=128)
    monkeypatch.setattr(hardware, "available_memory", lambda: 3 * GIB)
    for quantize, size in [(None, "12.6 GiB in bfloat16"), ("int4", "3.8 GiB in bfloat16/int4")]:
        with pytest.raises(FatalError, match=f"take {size}, but cpu has room for 3.0 GiB"):
            engine_for(folder, dtype="bfloat16", quantize=quantize)


def test_each_gpu_is_given_its_share_and_main_memory_the_rest(monkeypatch):
    answers = {"is_available": True, "device_count": 4, "set_device": None, "mem_get_info": (20 * GIB, 24 * GIB)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(hardware, "available_memory", lambda: 64 * GIB)
    options = EngineOptions(device="cuda:1", dtype="float16", num_gpus=3, max_gpu_memory=15 * GIB, cpu_offloading=True)
    placed = placement.place(None, options, Fallbacks("auto"), wants_kernels=True)
    assert placed.labels == ("cuda:1+cuda:2+cuda:3+cpu", "float16")
    assert placed.loading_arguments(options)["max_memory"] == {1: 15 * GIB, 2: 15 * GIB, 3: 15 * GIB, "cpu": 64 * GIB}
    with pytest.raises(FatalError, match="--num-gpus is 4, but torch sees 4"):
        placement.place(None, dataclasses.replace(options, num_gpus=4), Fallbacks("auto"), wants_kernels=True)


@pytest.mark.parametrize(
    ("free", "ours", "utilization", "expected"),
    [(59, 20, 0.9, 51), (30, 20, 0.9, 22), (33, 10, 0.45, 25), (59, 20, 1.0, 58.5), (69, 10, 0.25, 10)],
)
def test_the_pool_keeps_to_its_share_and_never_takes_the_last_of_a_shared_gpu(free, ours, utilization, expected):
    assert spare_memory(free * GIB, 80 * GIB, ours * GIB, utilization) / GIB == pytest.approx(expected)


def test_layers_that_are_offloaded_or_have_pages_on_another_device_equal_transformers(tmp_path, monkeypatch):
    """With one device at hand, the disk stands in for main memory, and cpu:1 for a second GPU."""
    folder, prompts = write_tiny(tmp_path / "model", num_hidden_layers=4), random_prompts(40, 3)
    places = {"model.embed_tokens": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "disk"}
    places |= {f"model.layers.{number}": "cpu" if number < 3 else "disk" for number in range(4)}
    arguments = {"dtype": torch.float32, "device_map": places, "offload_folder": tmp_path / "offload"}
    monkeypatch.setattr(placement.Placement, "loading_arguments", lambda *_: arguments)
    install = paths.install_attention

    def on_two_devices(model):
        shapes = install(model)
        return shapes[:1] + [dataclasses.replace(shape, device=torch.device("cpu", 1)) for shape in shapes[1:]]

    monkeypatch.setattr(paths, "install_attention", on_two_devices)
    engine = engine_for(folder, compile=False)
    assert [len(backend.pools) for backend in engine._model._attention._backends] == [1, 3]
    assert generate(engine, prompts, 12) == [reference_tokens(reference_model(folder), one, 12) for one in prompts]
