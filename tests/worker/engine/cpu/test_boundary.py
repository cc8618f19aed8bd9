"""Whatever would make a CPU kernel read or write out of bounds is refused before the kernel runs."""

import ctypes
import dataclasses

import numpy as np
import pytest
import torch

from bench.harness.checkpoints import write_tiny
from tests.worker.engine.support import HYBRIDS, engine_for, random_prompts, reference_model
from worker.engine.batching.batch import Batch, CacheSize
from worker.engine.batching.sequence import Sequence, Span
from worker.engine.bridge.lora import Adapters
from worker.engine.cpu import library, structs
from worker.engine.cpu.fused import FusedModel
from worker.engine.cpu.library import Kernels
from worker.engine.cpu.packing import Packer
from worker.engine.cpu.structs import CAttention, CBatch
from worker.engine.decoder.families import describe
from worker.engine.decoder.source import ModuleWeights
from worker.engine.options import EngineOptions
from worker.engine.protocol import Request, UnsupportedError
from worker.engine.sampling.drawing import GREEDY
from worker.engine.sampling.penalties import NONE, Adjustment

PAGES, VOCABULARY = 8, 258


@pytest.fixture(scope="module")
def kernels():
    return Kernels(torch.float32, EngineOptions())


@pytest.fixture(scope="module")
def models(tiny):
    return {path: engine_for(tiny, path=path, kv_cache_tokens=16 * PAGES)._model for path in ("fused", "packed")}


def sound_batch():
    """Spans of 20 and 3 tokens, which use the cache's last page."""
    spans = []
    for prompt, pages in zip(random_prompts(20, 3), ([0, PAGES - 1], [2]), strict=True):
        sequence = Sequence(Request(None, prompt))
        sequence.pages.extend(pages)
        spans.append(Span(sequence, 0, len(prompt)))
    return Batch.of(spans, 16)


PAGING_FAULTS = [
    ("slots", 5, 16 * PAGES, "a slot is outside"),
    ("slots", 5, -1, "a slot is outside"),
    ("page_table", (0, 1), PAGES, "a page number is outside"),
    ("page_table", (1, 0), -1, "a page number is outside"),
    ("positions", 19, 32, "a position is outside"),
    ("positions", 0, -1, "a position is outside"),
    ("positions", 21, 31, "positions are out of order"),
    ("span_starts", 0, -1, "the spans do not cover"),
    ("span_starts", 1, 23, "the spans do not cover"),
    ("span_starts", 2, 24, "the spans do not cover"),
]
TOKEN_FAULTS = [
    ("ids", 22, VOCABULARY, "an id is outside"),
    ("ids", 0, -1, "an id is outside"),
    ("wanted", 1, 23, "the wanted rows are outside"),
    ("wanted", 0, -1, "the wanted rows are outside"),
    ("wanted", 1, 4, "out of order"),
]


@pytest.mark.parametrize(
    ("path", "array", "index", "value", "words"),
    [("fused", *fault) for fault in PAGING_FAULTS + TOKEN_FAULTS] + [("packed", *fault) for fault in PAGING_FAULTS],
)
@torch.inference_mode()
def test_a_bad_index_in_a_batch_is_refused_and_the_model_goes_on(models, path, array, index, value, words):
    model, batch = models[path], sound_batch()
    expected = model.forward(batch)
    getattr(batch, array)[index] = value
    with pytest.raises(ValueError, match=words):
        model.forward(batch)
    assert model.forward(sound_batch()).equal(expected)


def test_an_image_token_must_name_a_row_of_embeddings_as_wide_as_the_model(models):
    batch = dataclasses.replace(sound_batch(), embeddings=torch.ones(2, 1, 64))
    batch.ids[0] = -2
    models["fused"].forward(batch)
    with pytest.raises(ValueError, match="an id is outside"):
        models["fused"].forward(dataclasses.replace(batch, embeddings=torch.ones(1, 1, 64)))
    with pytest.raises(ValueError, match="need embeddings as"):
        models["fused"].forward(dataclasses.replace(batch, embeddings=torch.ones(2, 1, 32)))


@pytest.mark.parametrize(("token", "horizon"), [(3, 2), (3, 6), (19, 20), (22, 40)])
def test_a_token_sees_neither_past_its_span_nor_further_than_the_next(models, token, horizon):
    batch = sound_batch()
    batch = dataclasses.replace(batch, horizons=batch.positions.copy())
    models["fused"].forward(batch)
    batch.horizons[token] = horizon
    with pytest.raises(ValueError, match="a horizon is"):
        models["fused"].forward(batch)


@pytest.mark.parametrize("array", ["state_reads", "state_writes"])
@pytest.mark.parametrize("slot", [2, -2])
def test_a_slot_outside_the_recurrent_state_is_refused(kernels, tmp_path, array, slot):
    model = reference_model(write_tiny(tmp_path, "lfm2", **HYBRIDS["lfm2"])).requires_grad_(False)
    source, batch = ModuleWeights(model), sound_batch()
    fused = FusedModel(describe(model.config, source), source, Packer(kernels), Adapters(model, {}))
    fused.allocate(CacheSize(PAGES, states=2))
    getattr(batch, array)[-1] = 1
    fused.forward(batch)
    getattr(batch, array)[-1] = slot
    with pytest.raises(ValueError, match="outside the recurrent state"):
        fused.forward(batch)


def test_a_window_of_no_tokens_is_refused(models):
    with pytest.raises(ValueError, match="the window is empty"):
        models["fused"].forward(dataclasses.replace(sound_batch(), max_window=0))


@pytest.mark.parametrize("array", ["ids", "positions", "slots", "span_starts", "page_table", "wanted"])
@pytest.mark.parametrize("spoil", [lambda array: array.astype(np.int16), np.flip], ids=["dtype", "strides"])
def test_a_batchs_array_of_another_type_or_layout_is_refused(models, array, spoil):
    batch = sound_batch()
    with pytest.raises(ValueError, match=f"need {array} as contiguous int32"):
        models["fused"].forward(dataclasses.replace(batch, **{array: spoil(getattr(batch, array))}))


@pytest.mark.parametrize("array", ["positions", "slots", "span_starts"])
def test_a_batchs_array_that_is_too_short_is_refused(models, array):
    batch = sound_batch()
    with pytest.raises(ValueError, match=f"need {array} as"):
        models["fused"].forward(dataclasses.replace(batch, **{array: getattr(batch, array)[:-1]}))


@pytest.mark.parametrize(
    "x",
    [torch.ones(3, 8).half(), torch.ones(3, 6), torch.ones(8, 3).T, torch.ones(3, 8, device="meta")],
    ids=["dtype", "shape", "strides", "device"],
)
def test_a_tensor_that_is_not_what_a_kernel_reads_is_refused(kernels, x):
    matrix = Packer(kernels).pack(torch.ones(5, 8))
    assert kernels.linear(matrix.struct, torch.ones(3, 8)).equal(torch.full((3, 5), 8.0))
    with pytest.raises(ValueError, match=r"need x as contiguous torch.float32 \(3, 8\), not"):
        kernels.linear(matrix.struct, x)


@pytest.mark.parametrize(
    ("ids", "words"),
    [([5], "outside the vocabulary"), ([-1], "outside the vocabulary"), ([1.0], "need ids as contiguous torch.int64")],
)
def test_an_embedding_is_read_only_for_an_id_in_the_vocabulary(kernels, ids, words):
    matrix = Packer(kernels).pack(torch.eye(5, 8))
    assert kernels.embed(matrix.struct, torch.tensor([4])).equal(torch.eye(5, 8)[4:])
    with pytest.raises(ValueError, match=words):
        kernels.embed(matrix.struct, torch.tensor(ids))


def test_attention_refuses_rows_with_too_few_heads(kernels):
    with pytest.raises(ValueError, match="need qkv as"):
        kernels.attend(CAttention(heads=4, kv_heads=2, dim=16), CBatch.of(sound_batch()), torch.ones(23, 6, 16))


@pytest.mark.parametrize(
    ("weight", "bias", "words"),
    [
        (torch.ones(5, 7).bfloat16(), None, "rows of whole 32-bit words"),
        (torch.ones(5, 8).half(), None, "need weight as"),
        (torch.ones(5, 8), torch.ones(4), "need bias as"),
    ],
)
def test_weights_that_do_not_make_one_matrix_are_not_packed(kernels, weight, bias, words):
    with pytest.raises(ValueError, match=words):
        Packer(kernels).pack(weight, bias)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.self_attn.o_proj.weight", "lm_head.weight"])
def test_a_weight_smaller_than_the_spec_says_is_refused(kernels, tiny, name):
    model = reference_model(tiny).requires_grad_(False)
    source = ModuleWeights(model)
    spec, source[name].data = describe(model.config, source), source[name].data[:32]
    with pytest.raises(ValueError, match=f"need {name} as"):
        FusedModel(spec, source, Packer(kernels), Adapters(model, {}))


def test_a_layer_with_more_heads_than_its_weights_is_refused(kernels, tiny):
    model = reference_model(tiny)
    spec = describe(model.config, source := ModuleWeights(model))
    first, last = spec.layers
    wider = dataclasses.replace(last.mixer, shape=dataclasses.replace(last.mixer.shape, heads=8))
    spec = dataclasses.replace(spec, layers=(first, dataclasses.replace(last, mixer=wider)))
    with pytest.raises(ValueError, match=r"need model.layers.1.self_attn.q_proj.weight as"):
        FusedModel(spec, source, Packer(kernels), Adapters(model, {}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"adjustments": [Adjustment(2, NONE, NONE, 1, 0, 0)]}, "names a row outside"),
        ({"adjustments": [Adjustment(-1, NONE, NONE, 1, 0, 0)]}, "names a row outside"),
        ({"adjustments": [Adjustment(0, 1, NONE, 1, 0, 0)]}, "names a row outside"),
        ({"adjustments": [Adjustment(0, NONE, 1, 1, 0, 0)]}, "names a row outside"),
        ({"counts": torch.zeros(1, 39, dtype=torch.int32)}, "need counts as"),
        ({"masks": np.ones((1, 1), np.int32)}, "need masks as"),
        ({"logits": torch.ones(40, 2).T}, "need a row of logits as"),
        ({"logits": torch.ones(2, 40).half()}, "need a row of logits as"),
    ],
)
def test_penalties_and_masks_apply_only_to_rows_that_exist(kernels, change, words):
    sound = {
        "logits": torch.ones(2, 40),
        "adjustments": [Adjustment(1, 0, 0, 1, 0, 0)],
        "counts": torch.zeros(1, 40, dtype=torch.int32),
        "masks": np.ones((1, 2), np.int32),
    }
    kernels.adjust(**sound)
    with pytest.raises(ValueError, match=words):
        kernels.adjust(**sound | change)


def test_each_row_of_logits_needs_its_own_draw(kernels):
    with pytest.raises(ValueError, match="a draw for each of 2 rows, not 1"):
        kernels.draw(torch.ones(2, 40), [GREEDY])


def test_a_c_function_refuses_another_structure_than_its_own(kernels):
    with pytest.raises(ctypes.ArgumentError, match="CMatrix"):
        kernels._embedding(CAttention(), None, 0, None)


def rope_with(fields):
    return type("CRope", (ctypes.Structure,), {"_fields_": fields})


ROPE = structs.CRope._fields_


@pytest.mark.parametrize(
    ("name", "planted", "words"),
    [
        ("CRope", rope_with([*ROPE[:2], ROPE[3], ROPE[2], ROPE[4]]), r"interleaved is \(16, 8\) in Python but \(24"),
        ("CRope", rope_with([*ROPE[:4], ("scale", ctypes.c_double)]), r"Rope.scale is \(32, 8\) in Python but \(32, 4"),
        ("CRope", rope_with([*ROPE, ("base", ctypes.c_float)]), "Rope.base is .* but missing in C"),
        ("CRope", rope_with(ROPE[:4]), r"Rope is \(0, 32\) in Python but \(0, 40\)"),
        ("DRAW", np.dtype(library.DRAW.descr[::-1]), "Draw.seed is"),
        ("ADJUSTMENT", np.dtype([("row", "i8"), *library.ADJUSTMENT.descr[1:]]), "Adjustment is"),
        ("PAGE_SIZE", 32, "PAGE is"),
    ],
)
def test_a_layout_that_differs_from_the_compiled_one_is_named_on_loading(monkeypatch, name, planted, words):
    monkeypatch.setattr(structs if hasattr(structs, name) else library, name, planted)
    with pytest.raises(UnsupportedError, match=words):
        Kernels(torch.float32, EngineOptions())
