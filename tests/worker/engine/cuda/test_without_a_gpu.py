"""What can be proved of a GPU's work without one: that it compiles, what it launches, and when the host waits."""

import json
import os
import subprocess
import sys

import pytest
import torch
import triton

from bench.gpu.shapes import config_of
from tests.worker.engine.cuda.replay import PlainOperations, is_a_wait
from tests.worker.engine.cuda.support import meta_model, spans_of
from worker.engine.batching.batch import Batch, CacheSize
from worker.engine.batching.cache import Cache
from worker.engine.batching.engine import BatchingEngine
from worker.engine.batching.scheduler import Scheduler
from worker.engine.batching.transfer import Download
from worker.engine.cuda.attention import TritonAttention
from worker.engine.cuda.kernels import sampling
from worker.engine.protocol import Request, Sampling
from worker.engine.sampling.sampler import Sampler

SHAPES = ["Llama-3-8B", "Qwen3-0.6B", "Gemma-3-4B"]
# Gemma 4 has Gemma 3's heads of 256, and also heads of 512 and layers that store no keys.
ON_EVERY_GPU = ["Llama-3-8B", "Qwen3-0.6B", "Gemma-4-E2B", "Qwen3.5-35B-A3B"]
MORE_SHAPES = ["gpt-oss-20B", "LFM2-1.2B", "Gemma-4-26B-A4B"]
# The most that one program may have, by compute capability.
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227}


@pytest.fixture(scope="module")
def compiled():
    shapes = {gpu: [*ON_EVERY_GPU, *(MORE_SHAPES if gpu in (80, 90) else [])] for gpu in SHARED_KIB}
    command = [sys.executable, "-m", "tests.worker.engine.cuda.compile", json.dumps(shapes)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_without_spills_and_fits_shared_memory(compiled, capability):
    all_kernels, kernels = compiled[0], compiled[1][str(capability)]
    unused = {"_solve_chunks", "_delta_by_chunk"} if capability < 80 else set()  # They need tensor cores.
    assert {kernel["name"] for kernel in kernels} == set(all_kernels) - unused
    assert [kernel for kernel in kernels if kernel["stack"] or kernel["local"]] == []
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[capability] * 1024] == []


class Trace(PlainOperations):
    """What the host asks of a meta device, in order."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.events, wait = [], Download.wait
        monkeypatch.setattr(
            triton.KernelInterface,
            "__getitem__",
            lambda kernel, _: lambda *_, **__: self.events.append(kernel.__name__),
        )
        monkeypatch.setattr(Download, "wait", lambda download: (self.events.append("wait"), wait(download))[1])

    def run(self, operation, arguments, options):
        name = operation.overloadpacket.__name__
        devices = {one.device.type for one in arguments if isinstance(one, torch.Tensor)}
        devices |= {options["device"].type} if options.get("device") else set()
        if "meta" in devices and len(devices) > 1 and name in ("_to_copy", "copy_"):
            self.events.append("copy" if options.get("non_blocking") or arguments[2:] == (True,) else "wait")
            if options.get("device", arguments[0].device).type == "cpu":
                return arguments[0] if name == "copy_" else torch.ones_like(arguments[0], device="cpu")
        elif "meta" in devices and is_a_wait(operation, arguments):
            self.events.append("wait")
        elif "meta" in devices and not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            self.events.append(name)
        return operation(*arguments, **options)


@pytest.mark.parametrize(("lengths", "kernels"), [([1] * 32, 10), ([1, 1, 500], 11), ([1, 4000], 12)])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_layer_launches_at_most_14_kernels(shape, lengths, kernels, monkeypatch):
    def launches(layers):
        model = meta_model(config_of(shape, num_hidden_layers=layers))
        with Trace(monkeypatch) as trace:
            model.forward(Batch.of(spans_of(lengths, [400] * len(lengths)), 16))
        return len(trace.events)

    few, more = launches(6), launches(12)
    assert (more - few) / 6 == kernels <= 14
    assert few - 6 * kernels <= 20, "what a step launches beside its layers"


@pytest.mark.parametrize(
    ("shape", "kernels"), [("Granite-3.1-1B-A400M", 13), ("Qwen3.5-0.8B", 11), ("Qwen3.5-35B-A3B", 18)]
)
def test_a_layer_of_a_mixture_or_a_hybrid_decodes_in_a_few_kernels_and_never_waits(shape, kernels, monkeypatch):
    def launches(layers):
        model = meta_model(config_of(shape, num_hidden_layers=layers))
        with Trace(monkeypatch) as trace:
            model.forward(Batch.of(spans_of([1] * 32, [400] * 32), 16))
        assert "wait" not in trace.events
        return len(trace.events)

    assert launches(8) - launches(4) == 4 * kernels


def test_layers_that_store_nothing_take_only_the_wanted_tokens(monkeypatch):
    model, rows, run = meta_model(config_of("Gemma-4-E2B")), [], TritonAttention.run
    monkeypatch.setattr(TritonAttention, "run", lambda *given: (rows.append(len(given[3])), run(*given))[1])
    with Trace(monkeypatch):
        model.forward(Batch.of(spans_of([1, 300]), 16))
    assert rows == [301] * 15 + [2] * 20


class Anything:
    def allowed_bits(self, after):
        return b"\xff" * 2**15


def test_a_step_waits_once_and_only_after_the_next_step_is_launched(monkeypatch):
    model = meta_model(config_of("Llama-3-8B", num_hidden_layers=2))
    scheduler = Scheduler(Cache(CacheSize(1024), 16), budget=256, context_length=2048, spare_rows=0)
    engine = BatchingEngine(None, model, scheduler, Sampler(sampling))
    everything = Sampling(0.8, 0.9, 40, 0.01, 1.1, 0.5, 0.5, {5: 1.0})
    engine.add(Request("plain", [7] * 20))
    engine.add(Request("demanding", [8] * 20, sampling=everything, logprobs=3, constraint=Anything()))
    engine.add(Request("long", [9] * 700))
    with Trace(monkeypatch) as trace:
        for _ in range(5):
            trace.events.clear()
            assert len(engine.step()) >= 2
            assert trace.events.count("wait") == 1
            assert trace.events[-1] == "wait"
            assert trace.events[trace.events.index("_choose") :].count("_gate") == 2
