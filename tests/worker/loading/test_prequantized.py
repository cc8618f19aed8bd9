"""GPTQ, AWQ and compressed-tensors checkpoints."""

import copy
import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.harness.checkpoints import write_tiny
from shared.errors import FatalError
from tests.worker.engine.quantized.support import relative_error
from tests.worker.engine.support import generate, random_prompts, reference_model, reference_tokens
from tests.worker.loading.prequantized import Recipe, quantised, write_pair
from tests.worker.loading.test_fitting import edit_config, logprob_error
from tests.worker.support import load
from worker.engine.build import load_engine
from worker.engine.cpu.library import Kernels
from worker.engine.cpu.packing import Packer
from worker.engine.files import Checkpoint
from worker.engine.options import EngineOptions
from worker.engine.protocol import UnsupportedError
from worker.engine.quantized.layout import pack
from worker.engine.quantized.weight import PackedWeight
from worker.loading.prequantized import in_our_format
from worker.loading.prequantized.layers import read_layer
from worker.loading.prequantized.schemes import read_scheme

GPTQ, AWQ, COMPRESSED = Recipe(act_order=True), Recipe("awq"), Recipe("compressed-tensors", act_order=True)
RECIPES = [
    *(Recipe(bits=bits, version=version, group=64) for bits in (2, 3, 4, 8) for version in ("gptq", "gptq_v2")),
    *(Recipe(bits=bits, symmetric=True, act_order=True, group=128) for bits in (2, 3, 4, 8)),
    *(Recipe(group=group, act_order=True) for group in (-1, 96, 512, 1024)),
    *(Recipe("awq", group=group) for group in (32, 128, -1)),
    *(replace(COMPRESSED, bits=bits, scale_type=torch.bfloat16) for bits in (2, 4, 8)),
    Recipe("compressed-tensors", 8, -1, symmetric=True, scale_type=torch.float32),
    Recipe("compressed-tensors", symmetric=True, scale_type=torch.bfloat16),
]


def engine_for(folder, **settings):
    values = {"device": "cpu", "dtype": "float32", "max_step_tokens": 48, "kv_cache_tokens": 1024, "threads": 1}
    options = EngineOptions(**values | settings)
    return load_engine(in_our_format(Checkpoint.of(folder), options), options, list(range(40, 60)), lambda _: None)


def matrix_of(parts, config, folder):
    tensors = {f"layer.{name}": tensor for name, tensor in parts.items()}
    return read_layer(tensors, "layer", read_scheme(folder, {"quantization_config": config}))


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_a_layer_is_read_without_changing_any_weight_and_the_kernels_multiply_it(recipe, tmp_path):
    torch.manual_seed(0)
    weight, x = torch.randn(96, 576), torch.randn(3, 576)
    weight[5::8] = weight[5::8].abs()  # Their zero points are 0, which GPTQ's first format cannot store plainly.
    parts, twin = quantised(weight, recipe)
    matrix, packer = matrix_of(parts, recipe.config(), tmp_path), Packer(Kernels(torch.float32, EngineOptions()))
    packed = pack(matrix, packer.panel)
    assert packed.floats().equal(twin)
    assert matrix.floats(slice(13, 30)).equal(twin[13:30])
    overhead = 0.5 if recipe.symmetric and recipe.bits > 3 else 3
    assert packed.data.numel() * 8 / (96 * matrix.format.padded(576)) <= recipe.bits + overhead
    assert relative_error(packer.kernel_for(packed).linear(x), x @ twin.T) < 0.015


def test_words_mean_what_the_libraries_mean_by_them(tmp_path):
    """Spelled out, so that a mistake that the reader shares with the tests' writer shows."""
    counting, scales = 0x76543210, torch.ones(1, 8).half()

    def words(*shape, value):
        return torch.full(shape, value, dtype=torch.int32)

    gptq = {"qweight": words(4, 8, value=counting), "qzeros": words(1, 1, value=0x01234567), "scales": scales}
    expected = torch.arange(32.0) % 8 - torch.arange(7, -1, -1)[:, None]
    assert matrix_of(gptq, Recipe(version="gptq_v2").config(), tmp_path).floats().equal(expected)
    assert matrix_of(gptq, Recipe().config(), tmp_path).floats().equal(expected - 1)
    awq = {"qweight": words(32, 1, value=counting), "qzeros": words(1, 1, value=0x10), "scales": scales}
    assert matrix_of(awq, AWQ.config(), tmp_path).floats()[:, 0].tolist() == [0, 4, 0, 5, 2, 6, 3, 7]
    ours = {
        "weight_packed": words(8, 4, value=counting),
        "weight_scale": scales.T,
        "weight_shape": torch.tensor([8, 32]),
    }
    config = replace(COMPRESSED, symmetric=True).config()
    assert matrix_of(ours, config, tmp_path).floats()[0, :8].tolist() == list(range(-8, 0))
    unpacked_zeros = {"weight_zero_point": torch.full((8, 1), -3, dtype=torch.int8)}
    assert matrix_of(ours | unpacked_zeros, COMPRESSED.config(), tmp_path).floats()[0, :8].tolist() == list(
        range(-5, 3)
    )


def test_a_layer_may_have_bits_and_groups_of_its_own(tmp_path):
    gptq = GPTQ.config() | {"dynamic": {"+:.*mlp.*": {"bits": 8, "group_size": 64}, "-:.*gate": {}}}
    mixed = COMPRESSED.config()
    mixed["config_groups"]["group_1"] = replace(COMPRESSED, bits=8, group=64).config()["config_groups"]["group_0"]
    for recipe, config in ((GPTQ, gptq), (COMPRESSED, mixed)):
        for own in (recipe, replace(recipe, bits=8, group=64)):
            parts, twin = quantised(torch.randn(32, 128), own)
            assert matrix_of(parts, config, tmp_path).floats().equal(twin)


@pytest.mark.parametrize(
    ("recipe", "family", "settings", "path"),
    [
        (GPTQ, "qwen2", {}, "fused"),
        (AWQ, "phi3", {"dtype": "bfloat16"}, "fused"),
        (COMPRESSED, "llama", {"path": "packed"}, "packed"),
        (AWQ, "llama", {"engine": "stock"}, "eager"),
    ],
    ids=lambda value: getattr(value, "method", None),
)
def test_a_checkpoint_scores_as_its_twin_does_and_is_never_widened(
    tmp_path, monkeypatch, recipe, family, settings, path
):
    source = write_tiny(tmp_path / "source", family, tie_word_embeddings=family == "qwen2")
    folder, twin = write_pair(source, tmp_path, recipe, ignored=("o_proj",))
    monkeypatch.setattr(PackedWeight, "__torch_dispatch__", classmethod(lambda _, func, *__: pytest.fail(str(func))))
    engine = engine_for(folder, **settings)
    assert (engine.info.name, engine.info.fallback) == (path, "")
    assert engine.info.dtype.endswith(f"/{recipe.method}")
    assert logprob_error(engine, twin) < 0.05 < 0.1 < logprob_error(engine, source)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [(GPTQ, {"path": "triton"}), (AWQ, {"path": "triton-attention"}), (COMPRESSED, {"compile": False})],
    ids=lambda value: getattr(value, "method", None),
)
def test_with_activations_in_floats_a_checkpoint_gives_its_twins_tokens(tmp_path, recipe, settings):
    source = write_tiny(tmp_path / "source", num_hidden_layers=1, attention_bias=True)
    folder, twin = write_pair(source, tmp_path, recipe, ignored=("k_proj",))
    device, [prompt] = "cuda" if torch.cuda.is_available() else "cpu", random_prompts(20)
    assert generate(engine_for(folder, device=device, **settings), [prompt], 4) == [
        reference_tokens(reference_model(twin), prompt, 4)
    ]


def test_a_worker_loads_one_whose_config_is_only_in_autogptqs_own_file(tmp_path):
    folder, twin = write_pair(write_tiny(tmp_path / "source"), tmp_path, GPTQ)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": True}))
    edit_config(folder, quantization_config=None)
    engine = load(folder).engine
    assert engine.info.dtype == "float32/gptq"
    assert logprob_error(engine, twin) < 0.05
    with pytest.raises(FatalError, match="already quantised, by gptq"):
        engine_for(folder, quantize="int8")


def with_weights(**changes):
    config = COMPRESSED.config()
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


def with_activations():
    config = COMPRESSED.config()
    config["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8}
    return config


@pytest.mark.parametrize(
    ("recipe", "config", "reason", "package"),
    [
        (GPTQ, {"checkpoint_format": "marlin"}, "layout is marlin", "optimum gptqmodel"),
        (GPTQ, {"group_size": 16}, "groups are of 16", "optimum gptqmodel"),
        (AWQ, {"version": "gemv"}, "layout is gemv", "gptqmodel"),
        (COMPRESSED, {"format": "int-quantized"}, "layout is int-quantized", "compressed-tensors"),
        (
            COMPRESSED,
            with_weights(strategy="tensor", group_size=None, actorder=None),
            "by tensor",
            "compressed-tensors",
        ),
        (COMPRESSED, with_activations(), "activations are quantised", "compressed-tensors"),
    ],
)
def test_another_variant_goes_to_transformers_and_names_its_package(
    tiny, tmp_path, caplog, recipe, config, reason, package
):
    folder, _ = write_pair(tiny, tmp_path, recipe)
    with pytest.raises(FatalError, match=f"install it with: pip install {package}"):
        engine_for(edit_config(folder, quantization_config=recipe.config() | config))
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("model.layers.0.mlp.experts.0.up_proj.qweight", {}, {}),
        ("model.layers.0.mlp.act.scales", {}, {}),
        (None, {"model_type": "gpt2"}, {}),
        (None, {}, {"num_gpus": 2}),
    ],
)
def test_experts_scaled_activations_and_split_models_are_left_to_transformers(tiny, tmp_path, name, changes, options):
    folder, _ = write_pair(tiny, tmp_path, AWQ)
    assert in_our_format(Checkpoint.of(folder), EngineOptions()).format == "awq"
    if name:
        save_file({name: torch.ones(64)}, folder / "more.safetensors")
    checkpoint = Checkpoint.of(edit_config(folder, **changes))
    assert in_our_format(checkpoint, EngineOptions(**options)) is checkpoint


SYMMETRIC = Recipe(symmetric=True)


@pytest.mark.parametrize(
    ("recipe", "label", "damage", "sentence"),
    [
        (GPTQ, replace(GPTQ, bits=8), {}, "does not have the shapes of 8 bits in groups of 32"),
        (GPTQ, replace(GPTQ, group=64), {}, "does not have the shapes of 4 bits in groups of 64"),
        (GPTQ, AWQ, {}, "awq checkpoint is damaged or mislabelled"),
        (AWQ, GPTQ, {}, "gptq checkpoint is damaged or mislabelled"),
        (AWQ, COMPRESSED, {}, "says compressed-tensors, but none of its weights"),
        (SYMMETRIC, replace(SYMMETRIC, version="gptq_v2"), {}, "zero points of the first format"),
        (replace(SYMMETRIC, version="gptq_v2"), SYMMETRIC, {}, "zero points of gptq_v2"),
        (GPTQ, replace(GPTQ, bits="four"), {}, "has a bad bits"),
        (GPTQ, GPTQ, {"qzeros": None}, "up_proj has no qzeros"),
        (GPTQ, GPTQ, {"qweight": None}, "lacks 1 of the model's weights"),
        (GPTQ, GPTQ, {"g_idx": torch.zeros_like}, "g_idx that does not make groups of 32"),
        (AWQ, AWQ, {"scales": lambda scales: scales / 0}, "not finite"),
        (COMPRESSED, COMPRESSED, {"weight_zero_point": None}, "has no weight_zero_point"),
        (AWQ, AWQ, dict.fromkeys(["qweight", "qzeros", "scales"], lambda one: one.repeat(2, 1)), "not have the shape"),
    ],
)
def test_a_damaged_or_mislabelled_checkpoint_gets_one_sentence(tiny, tmp_path, recipe, label, damage, sentence):
    folder, _ = write_pair(tiny, tmp_path, recipe)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for part, change in damage.items():
        tensor = tensors.pop(name := f"model.layers.1.mlp.up_proj.{part}")
        tensors |= {name: change(tensor)} if change else {}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(FatalError, match=f"^[^\n]*{sentence}[^\n]*\\.$"):
        engine_for(edit_config(folder, quantization_config=label.config()))


def test_a_truncated_checkpoint_gets_one_sentence(tiny, tmp_path):
    file = write_pair(tiny, tmp_path, GPTQ)[0] / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(FatalError, match="is cut short or damaged"):
        load(file.parent)


ODD_VALUES = [None, True, 0, -1, -2, 2, 3, 8, 2.5, 32, 64, 2**70, float("nan"), "", "gptq_v2", [], [1], {}, {"a": {}}]


def spoil_config(config, generator):
    name = generator.choice([*config, "dynamic", "format", "pack_dtype", "sparsity_config", "backend"])
    if isinstance(config.get(name), dict) and config[name] and generator.random() < 0.9:
        spoil_config(config[name], generator)
    elif name != "quant_method":
        config[name] = copy.deepcopy(generator.choice(ODD_VALUES))


def spoil_tensors(parts, generator):
    tensor = parts.pop(name := generator.choice(list(parts)))
    changes = [
        lambda: tensor[: generator.randrange(len(tensor) + 1)],
        lambda: tensor[..., : generator.randrange(tensor.shape[-1] + 1)],
        lambda: tensor.transpose(0, -1),
        lambda: tensor[None],
        lambda: tensor.to(generator.choice([torch.int8, torch.int32, torch.int64, torch.float32, torch.bfloat16])),
        lambda: torch.full_like(tensor, generator.choice([0, -1, 1, 127])),
        lambda: torch.randint(-3, 70, tensor.shape).to(tensor.dtype),
    ]
    if generator.random() < 0.9:
        parts[name] = generator.choice(changes)()


def test_fuzzed_configs_and_tensors_are_packed_or_refused_plainly(tmp_path):
    torch.manual_seed(0)
    generator, outcomes = random.Random(0), []
    layers = [(recipe, quantised(torch.randn(32, 96), recipe)[0]) for recipe in RECIPES]
    for _ in range(2000):
        recipe, parts = generator.choice(layers)
        config, parts = recipe.config(), dict(parts)
        for _ in range(generator.randint(1, 2)):
            spoil_config(config, generator) if generator.random() < 0.5 else spoil_tensors(parts, generator)
        try:
            matrix = matrix_of(parts, config, tmp_path)
            assert pack(matrix, 16).floats().equal(matrix.floats())
            outcomes.append(None)
        except (FatalError, UnsupportedError) as error:
            outcomes.append(type(error))
    assert all(outcomes.count(kind) > 50 for kind in (None, FatalError, UnsupportedError))
