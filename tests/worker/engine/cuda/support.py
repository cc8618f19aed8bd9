"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter. They use no conftest.py, so
that they need no more packages than `python -m bench.gpu` does."""

import json
from importlib.util import find_spec
from itertools import count, islice

import pytest
import torch
from safetensors.torch import save_file

from bench.gpu.shapes import random_model
from bench.harness import interpreter
from tests.worker.engine import support
from tests.worker.engine.cuda import replay
from worker.engine.batching.batch import CacheSize
from worker.engine.batching.sequence import Sequence, Span
from worker.engine.bridge.lora import Adapters
from worker.engine.cuda import graphs
from worker.engine.cuda.decoder import TritonDecoder
from worker.engine.cuda.kernels.launch import IS_INTERPRETED
from worker.engine.cuda.model import CudaModel
from worker.engine.decoder.families import describe
from worker.engine.decoder.source import ModuleWeights
from worker.engine.protocol import Request
from worker.loading import placement

interpreter.speed_up()
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
needs_a_gpu = pytest.mark.skipif(IS_INTERPRETED, reason="no CUDA device")
if not find_spec("psutil"):  # Only a CPU worker needs it, to see that the weights fit.
    placement.free_memory = lambda device, real=placement.free_memory: 2**33 if device.type == "cpu" else real(device)


def engine_for(folder, **settings):
    return support.engine_for(folder, **{"device": DEVICE, "path": "triton"} | settings)


def meta_model(config, dtype=torch.bfloat16):
    model = random_model(config, "meta", dtype)
    for layer in model.model.layers:
        if hasattr(layer, "layer_scalar"):  # Its value is read, and the meta device has none.
            layer.layer_scalar = torch.ones(1)
    source, adapters = ModuleWeights(model), Adapters(model, {})
    paged = CudaModel(TritonDecoder(describe(config, source), source, adapters), adapters)
    paged.allocate(CacheSize(1024))
    return paged


def spans_of(lengths, cached=None, pages=None):
    """Each of a sequence of its own, after `cached` of its tokens."""
    spans, pages = [], pages or count()
    for length, start in zip(lengths, cached or [0] * len(lengths), strict=True):
        sequence = Sequence(Request(None, [0] * (start + length)))
        sequence.pages.extend(islice(pages, -(-(start + length) // 16)))
        spans.append(Span(sequence, start, start + length))
    return spans


def replayed_graphs(monkeypatch):
    """The graph of each step, or None for one that had none."""
    if DEVICE == "cpu":
        replay.install(monkeypatch)
        monkeypatch.setattr(graphs, "token_counts", lambda most: sorted({min(4, most), most}))
    sizes, choose = [], CudaModel._graph_for
    monkeypatch.setattr(CudaModel, "_graph_for", lambda *given: (sizes.append(choose(*given)), sizes[-1])[1])
    return sizes


def write_adapter(folder, base, targets, rank):
    """In PEFT's format. Gives the model with the adapter merged in."""
    model, tensors = support.reference_model(base).requires_grad_(False), {}
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear) and name.endswith(targets):
            down, up = torch.randn(rank, layer.in_features) * 0.2, torch.randn(layer.out_features, rank) * 0.2
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            layer.weight += 2 * up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 2 * rank}))
    return model
