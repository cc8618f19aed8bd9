"""Compiles every kernel that a model's steps launch, for GPUs that are not there. It prints the names of all the
kernels, and what each needs on each GPU, as JSON.

python -m tests.worker.engine.cuda.compile '{"CAPABILITY": ["SHAPE", ...], ...}'
"""

import gc
import json
import multiprocessing
import pkgutil
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.gpu.shapes import config_of
from tests.worker.engine.cuda.support import meta_model, spans_of
from tests.worker.engine.quantized.support import FORMATS
from worker.engine.batching.batch import Batch, CacheSize
from worker.engine.batching.shape import AttentionShape
from worker.engine.cuda import kernels as package
from worker.engine.cuda.attention import TritonAttention
from worker.engine.cuda.kernels import launch, sampling
from worker.engine.cuda.kernels.experts import Stack, multiply_experts
from worker.engine.cuda.kernels.routing import route
from worker.engine.cuda.products import TritonProducts
from worker.engine.decoder.source import ExpertMatrices
from worker.engine.decoder.spec import Clamp, Experts
from worker.engine.quantized.layout import Packed, packed_shape
from worker.engine.quantized.weight import PackedWeight
from worker.engine.sampling.drawing import GREEDY, Draw
from worker.engine.sampling.penalties import Adjustment


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {name.lower(): int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {"name": kernel.name, "shared": kernel.metadata.shared, "warps": kernel.metadata.num_warps} | found


def all_kernels():
    """A function that can be launched takes EARLY."""
    names = (f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__))
    functions = [
        one for name in names for one in vars(import_module(name)).values() if isinstance(one, triton.JITFunction)
    ]
    return [one.__name__ for one in functions if "EARLY" in one.arg_names and one is not launch.await_inputs]


def run_steps(shape, dtype):
    model = meta_model(config_of(shape), dtype)
    drawn = torch.empty(1, dtype=torch.int64, device="meta")
    for lengths in ([1], [1, 300]):
        model.forward(Batch.of(spans_of(lengths), model.page_size, drawn=drawn))


def run_sampler(vocab_size):
    logits = torch.empty(2, vocab_size, device="meta")
    counts, masks = logits.to(torch.int32), np.zeros((1, -(-vocab_size // 32)), np.int32)
    sampling.adjust(logits, [Adjustment(0, 0, 0, 1.1, 0, 0)], counts, masks)
    for rule in (GREEDY, Draw(1.0, 0.9)):
        sampling.draw(logits, [rule] * len(logits))


def run_other_attention(dtype):
    """What those shapes lack: Gemma 2's soft cap, and gpt-oss's sinks."""
    meta, batch = torch.device("meta"), Batch.of(spans_of([1, 300]), 16)
    capped = AttentionShape(16, 8, 256, 1 / 16, 4096, meta, soft_cap=50.0)
    for shape in (capped, AttentionShape(64, 8, 64, 1 / 8, 128, meta, sinks=torch.empty(64, device=meta))):
        attention = TritonAttention([shape], dtype)
        attention.allocate(CacheSize(32))
        heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        attention.prepare(batch)(0, *(torch.empty(301, count, shape.dim, dtype=dtype, device=meta) for count in heads))


def empty_packed(name, shape):
    data = torch.empty(packed_shape(FORMATS[name], shape, TritonProducts.panel), dtype=torch.uint8, device="meta")
    return Packed(FORMATS[name], shape, TritonProducts.panel, data)


def run_packed_experts(dtype):
    """gpt-oss-20B's as they are published, and Qwen3.5-35B-A3B's from a GGUF file, whose gate may be plain."""
    for name, count, active, outputs, depth, activation in (
        ("MXFP4", 32, 4, 2880, 2880, Clamp(7.0, 1.702)),
        ("Q4_K", 256, 8, 512, 2048, "silu"),
    ):
        weight = PackedWeight(empty_packed(name, (count * outputs, depth)), TritonProducts(), dtype)
        bias = torch.empty(count, outputs, dtype=dtype, device="meta") if name == "MXFP4" else None
        stack, spec = Stack.of(ExpertMatrices(weight, bias), count), Experts("", count, active, activation, None)
        plain = Stack.of(ExpertMatrices(torch.empty(count, outputs, depth, dtype=dtype, device="meta"), None), count)
        for tokens, gate in [(1, stack), (300, stack), *[(300, plain)] * (name == "Q4_K")]:
            x, spans = torch.empty(tokens, depth, dtype=dtype, device="meta"), torch.empty(tokens, device="meta").int()
            multiply_experts(x, route(spec, x.new_empty(tokens, count), spans, None), stack, gate, activation)


def run_products(dtype):
    """Between them, these formats have every part. The sizes are those of Llama-3-8B's last projection."""
    shape = (4096, 14336)
    counts = {"Q5_K": (1, 64, 300), "Q6_K": (300,), "gptq": (1,), "MXFP4": (1,), "Q8_0": (1, 300)}
    for name, token_counts in counts.items():
        matrix = TritonProducts().kernel_for(empty_packed(name, shape))
        for count in token_counts:
            matrix.linear(torch.empty(count, shape[1], dtype=dtype, device="meta"))
    matrix.embed(torch.empty(1, dtype=torch.int32, device="meta"))


def compile_for(capability, shapes):
    target, kernels, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    dtype = torch.float16 if capability < 80 else torch.bfloat16
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    launch.NO_GPU = launch.Gpu(capability, multiprocessors=100)

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    for shape in shapes:
        run_steps(shape, dtype)
    vocabularies = [config_of(shape).vocab_size for shape in shapes]
    for size in {min(vocabularies), max(vocabularies)}:
        run_sampler(size)
    run_other_attention(dtype)
    run_packed_experts(dtype)
    run_products(dtype)
    return [resources(kernel) for kernel in kernels.values()]


if __name__ == "__main__":
    gc.freeze()
    needs = {}
    # A fork for each GPU, so that it starts with nothing remembered and yet need not import torch again.
    for capability, shapes in json.loads(sys.argv[1]).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            needs[capability] = fork.submit(compile_for, int(capability), shapes).result()
    print(json.dumps([all_kernels(), needs]))
