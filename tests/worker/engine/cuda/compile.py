"""Compiles every kernel that a model's steps launch, for a GPU that is not there, and prints the names of
all the kernels and then what each needs.

python -m tests.worker.engine.cuda.compile CAPABILITY DTYPE SHAPE...
"""

import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.gpu.shapes import config_of
from tests.worker.engine.cuda.support import meta_model, spans_of
from tests.worker.engine.quantized.support import FORMATS
from worker.engine.batching.attention import AttentionShape
from worker.engine.batching.batch import Batch, CacheSize
from worker.engine.cuda import kernels as package
from worker.engine.cuda.attention import TritonAttention
from worker.engine.cuda.kernels import launch, sampling
from worker.engine.cuda.products import TritonProducts
from worker.engine.quantized.layout import Packed, packed_shape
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
    config = config_of(shape)
    model = meta_model(config, dtype)
    drawn = torch.empty(1, dtype=torch.int64, device="meta")
    for lengths in ([1], [1, 300]):
        logits = model.forward(Batch.of(spans_of(lengths), model.page_size, drawn=drawn))
    counts, masks = logits.to(torch.int32), np.zeros((1, -(-config.vocab_size // 32)), np.int32)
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


def run_products(dtype):
    """Between them, these formats have every part. The sizes are those of Llama-3-8B's last projection."""
    shape, panel = (4096, 14336), TritonProducts.panel
    counts = {"Q5_K": (1, 64, 300), "Q6_K": (300,), "gptq": (1,), "MXFP4": (1,), "Q8_0": (300,)}
    for name, token_counts in counts.items():
        data = torch.empty(packed_shape(FORMATS[name], shape, panel), dtype=torch.uint8, device="meta")
        matrix = TritonProducts().kernel_for(Packed(FORMATS[name], shape, panel, data))
        for count in token_counts:
            matrix.linear(torch.empty(count, shape[1], dtype=dtype, device="meta"))
    matrix.embed(torch.empty(1, dtype=torch.int32, device="meta"))


def main(capability, dtype, *shapes):
    target, kernels, run = GPUTarget("cuda", int(capability), 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    launch.NO_GPU = launch.Gpu(int(capability), multiprocessors=100)

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    for shape in shapes:
        run_steps(shape, getattr(torch, dtype))
    run_other_attention(getattr(torch, dtype))
    run_products(getattr(torch, dtype))
    print(json.dumps(all_kernels()))
    for kernel in kernels.values():
        print(json.dumps(resources(kernel)))


if __name__ == "__main__":
    main(*sys.argv[1:])
