"""The attention kernels and their plan, against plain torch in float32."""

import dataclasses
import math
import random

import numpy as np
import pytest
import torch

from tests.worker.engine.cuda.hazards import as_strict_as_a_gpu  # noqa: F401
from tests.worker.engine.cuda.support import DEVICE, spans_of
from worker.engine.batching.attention import SdpaAttention
from worker.engine.batching.batch import Batch, CacheSize, StepSize
from worker.engine.batching.sequence import Span
from worker.engine.batching.shape import AttentionShape
from worker.engine.cuda.attention import TritonAttention
from worker.engine.cuda.kernels import launch
from worker.engine.cuda.kernels.attention import Tile
from worker.engine.cuda.plan import MAX_DECODE_SPAN, Planner

PLAIN = AttentionShape(heads=4, kv_heads=2, dim=16, scale=0.3, window=None, device=torch.device(DEVICE))
VARIANTS = {
    "plain": {},
    "window": {"window": 45},
    "soft_cap": {"soft_cap": 1.5, "heads": 2},
    "sinks": {"sinks": True, "window": 150},
    "odd sizes": {"heads": 7, "kv_heads": 1, "dim": 24},
    "wide group": {"heads": 32, "kv_heads": 1},
}
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
CASES = [(name, "float32") for name in VARIANTS] + [("sinks", "float16"), ("odd sizes", "bfloat16")]
if DEVICE == "cuda":
    VARIANTS |= {
        "llama": {"heads": 32, "kv_heads": 8, "dim": 128},
        "gemma": {"heads": 8, "kv_heads": 4, "dim": 256, "window": 1024, "soft_cap": 5.0},
        "gpt-oss": {"heads": 64, "kv_heads": 8, "dim": 64, "window": 128, "sinks": True},
        "phi3": {"heads": 32, "kv_heads": 32, "dim": 96},
    }
    CASES += [(name, "bfloat16") for name in ("llama", "gemma", "gpt-oss", "phi3", "wide group")]


@pytest.fixture(autouse=True)
def _room_to_split(monkeypatch):
    monkeypatch.setattr(launch, "NO_GPU", launch.Gpu(80, multiprocessors=6))
    launch.gpu_of.cache_clear()
    yield
    launch.gpu_of.cache_clear()


@pytest.mark.parametrize(("variant", "dtype"), CASES)
def test_prefill_decode_and_split_keys_equal_plain_attention_though_unwritten_slots_hold_nan(variant, dtype):
    torch.manual_seed(0)
    shape = dataclasses.replace(PLAIN, **VARIANTS[variant])
    shape = dataclasses.replace(shape, sinks=torch.randn(shape.heads, device=DEVICE) if shape.sinks else None)
    long = 2500 if DEVICE == "cuda" else 60 if variant == "wide group" else 270
    lengths, num_pages = [long + 21, 37, 2], long // 16 + 8
    pages = iter(random.Random(0).sample(range(num_pages), num_pages))
    sequences = [span.sequence for span in spans_of(lengths, pages=pages)]
    ours, plain = TritonAttention([shape], getattr(torch, dtype)), SdpaAttention([shape], torch.float32)
    ours.allocate(CacheSize(num_pages))
    plain.allocate(CacheSize(num_pages))
    for pool in ours._caches[0]:
        pool.fill_(math.nan)

    done, has_split = [0] * len(lengths), False
    for counts in ([long, 31, 0], [20, 5, 1], [1, 1, 1]):
        spans = spans_of(counts, done)
        for span, sequence in zip(spans, sequences, strict=True):
            span.sequence = sequence
        done, batch = [span.end for span in spans], Batch.of([span for span in spans if span.end], 16)
        inputs = [
            torch.randn(len(batch.ids), heads, shape.dim, device=DEVICE).to(ours.dtype)
            for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
        ]
        expected = plain.prepare(batch)(0, *(tensor.float() for tensor in inputs))
        errors = (ours.prepare(batch)(0, *inputs) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < TOLERANCES[dtype]
        has_split |= ours.plan(batch)[2][:, 1].max() > 1
    assert has_split


def test_an_image_sees_ahead_in_a_sliding_layer_whose_pages_behind_the_window_hold_nan():
    torch.manual_seed(0)
    shape, size = dataclasses.replace(PLAIN, window=45, is_bidirectional=True), CacheSize(20, window_pages=12)
    ours, plain = TritonAttention([shape], torch.float32), SdpaAttention([shape], torch.float32)
    ours.allocate(size)
    plain.allocate(size)
    [span] = spans_of([160], [0])
    span.sequence.window_pages.extend(range(11, 1, -1))
    for start, end in ((0, 100), (100, 150), (150, 160)):
        batch = Batch.of([Span(span.sequence, start, end)], 16)
        horizons = batch.positions.copy()
        horizons[2:-3] = end - 4
        batch = dataclasses.replace(batch, horizons=horizons)
        inputs = [torch.randn(end - start, heads, shape.dim, device=DEVICE) for heads in (4, 2, 2)]
        torch.testing.assert_close(ours.prepare(batch)(0, *inputs), plain.prepare(batch)(0, *inputs))
        for pool in ours._caches[0]:
            pool[12 - (end - 44) // 16 :] = math.nan


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_covers_each_visible_key_once_and_fits_its_graph(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(launch, "NO_GPU", launch.Gpu(90, draw.choice([2, 40, 132])))
    kv_heads, window = draw.choice([1, 2, 8]), draw.choice([None, None, 7, 300])
    heads = kv_heads * draw.choice([1, 3, 4, 16, 48])
    shape = dataclasses.replace(PLAIN, heads=heads, kv_heads=kv_heads, window=window, device=torch.device("meta"))
    counts = [draw.choice([1, 1, 1, 2, 5, 16, 17, 90]) for _ in range(draw.randint(1, 12))]
    batch = Batch.of(spans_of(counts, [int(draw.expovariate(draw.choice([0.1, 0.0003]))) for _ in counts]), 16)
    planner, tokens, rows = (
        Planner.of(shape, torch.bfloat16, is_for_wanted=seed % 3 == 0),
        range(sum(counts)),
        len(counts),
    )
    if planner.is_for_wanted:
        ends = zip(batch.span_starts[1:], counts, strict=True)
        tokens = [token for end, count in ends for token in range(end - draw.choice([0, 1, count]), end)] or [0]
        batch, rows = dataclasses.replace(batch, wanted=np.array(tokens, np.int32)), max(rows, len(tokens))
    graph = StepSize(sum(counts) + draw.randint(0, 3), rows, max(counts) > MAX_DECODE_SPAN, False)
    tables = planner.plan(batch, graph)
    assert [table.shape for table in tables] == [table.shape for table in planner.plan(Batch.of([], 16), graph)]

    ranges, rows = [[] for _ in tokens], []
    for tile in (Tile(*row) for table in tables[:2] for row in table.tolist()):
        for index in range(tile.num_tokens):
            ranges[tile.first_token + index].append((tile.key_start, tile.key_end))
            first = tile.partials + index * tile.num_splits
            assert tables[2][tile.first_token + index].tolist() == [first * (tile.num_splits > 1), tile.num_splits]
            rows += [first + tile.split] * (tile.num_splits > 1)
    for position, covered in zip(batch.positions[tokens], map(sorted, ranges), strict=True):
        assert [start for start, _ in covered[1:]] == [end for _, end in covered[:-1]]
        assert covered[0][0] <= max(position + 1 - (window or 2**30), 0) <= position < covered[-1][1]
    assert len(set(rows)) == len(rows)
    assert max(rows, default=0) < planner.partial_rows
    assert not tables[2][len(tokens) :].any()
