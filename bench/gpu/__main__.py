"""Runs the GPU's tests, then measures the engine on random weights, and writes one report."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from bench.gpu import measure
from bench.gpu.measure import GREEDY, Sizes
from bench.gpu.shapes import config_of, engine_on, quantized, random_model
from bench.report import summary, table
from worker.engine.options import EngineOptions
from worker.engine.protocol import Sampling
from worker.loading.placement import configure_cuda, release_memory

# A kernel that hangs must not cost the measurements.
TEST_SECONDS = 360
ROOT = Path(__file__).parents[2]
SAMPLED = Sampling(temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.1)
DECODE = ["Decoding", "Sequences", "Step, ms", "Tokens/s", "Reading once, ms", "Share", "`generate`, ms", "Ratio"]
PREFILL = ["Prefill", "Tokens", "First token, ms", "Products alone, ms", "Share", "`generate`, ms", "Ratio"]
BRIEF = ["Hybrids and mixtures", "Load", "Step or first token, ms", "Tokens/s", "`generate`, ms", "Ratio"]


def run_tests() -> tuple[bool, str]:
    """Whether they passed, and pytest's account. Those that need no GPU are left to `make test`."""
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", "--tb=short", "-rfEs", "--disable-warnings"]
    command += ["tests/worker/engine/cuda", "--ignore=tests/worker/engine/cuda/test_without_a_gpu.py"]
    if find_spec("xdist"):  # Most of their time goes on compiling.
        command += ["--numprocesses", str(min(os.cpu_count() or 1, 12)), "--dist", "worksteal"]
    environment = os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **options) as tests:
        try:
            account, _ = tests.communicate(timeout=TEST_SECONDS if torch.cuda.is_available() else None)
        except subprocess.TimeoutExpired:
            os.killpg(tests.pid, signal.SIGKILL)
            account = f"{tests.communicate()[0]}\nStopped after {TEST_SECONDS} s."
        except KeyboardInterrupt:
            os.killpg(tests.pid, signal.SIGKILL)
            raise
    return tests.returncode == 0, account.strip()


def milliseconds(values: list[float]) -> str:
    return summary([1000 * value for value in values])


def options_for(sequences: int, sizes: Sizes, quantize: str | None = None) -> EngineOptions:
    return EngineOptions(
        path="triton",
        device=sizes.device,
        dtype="bfloat16",
        quantize=quantize,
        speculate=False,  # Random weights repeat themselves, so speculation would flatter us.
        max_batch=sequences,
        kv_cache_tokens=max(sequences * (sizes.context + sizes.steps + 32), 2 * sizes.prefill),
    )


def decode_row(name: str, sequences: int, times: list[float], floor: float) -> list[str]:
    ours = statistics.median(times)
    return [
        name,
        str(sequences),
        milliseconds(times),
        f"{sequences / ours:,.0f}",
        f"{1000 * floor:.2f}",
        f"{floor / ours:.0%}",
    ]


@torch.inference_mode()
def measure_int4(name: str, batches: list[int], sizes: Sizes, bandwidth: float) -> list[list[str]]:
    """Its rows for decoding with --quantize int4."""
    model = quantized(random_model(config_of(name), sizes.device, torch.bfloat16), "int4")
    engine, rows = engine_on(model, options_for(max(batches), sizes, "int4")), []
    for count in batches:
        times = [measure.decode_step(engine, count, sizes) for _ in range(sizes.rounds)]
        floor = measure.bytes_read(model, count, sizes.context) / bandwidth
        rows.append(decode_row(f"{name}, int4", count, times, floor))
    return rows


@torch.inference_mode()
def measure_shape(
    name: str, batches: list[int], sizes: Sizes, bandwidth: float
) -> tuple[list[list[str]], list[str], str]:
    """Its rows for decoding, its row for prefill, and a line about its start."""
    model, most = random_model(config_of(name), sizes.device, torch.bfloat16), max(batches)
    started = time.perf_counter()
    engine = engine_on(model, options_for(most, sizes))
    start = (
        f"{name} took {time.perf_counter() - started:.1f} s to compile its kernels, record its graphs and be checked."
    )

    loads = [(count, GREEDY) for count in batches] + [(count, SAMPLED) for count in batches[:2]]
    steps = [[measure.decode_step(engine, count, sizes, how) for _ in range(sizes.rounds)] for count, how in loads]
    products = measure.products(model, sizes)
    _, *pairs = [(measure.prefill(engine, sizes), products()) for _ in range(sizes.rounds + 1)]
    del engine, products
    release_memory()

    model.set_attn_implementation("sdpa")
    rows = []
    for (count, how), times in zip(loads, steps, strict=True):
        ours, floor = statistics.median(times), measure.bytes_read(model, count, sizes.context) / bandwidth
        row = decode_row(name if how is GREEDY else f"{name}, sampled", count, times, floor)
        theirs = measure.generate_step(model, count, sizes) if how is GREEDY and count in batches[:2] else None
        peer = [f"{1000 * theirs:.1f}", f"{theirs / ours:.1f}x"] if theirs else ["", ""]
        rows.append([*row, *peer])
    prefills, alone = (list(values) for values in zip(*pairs, strict=True))
    ours, theirs = statistics.median(prefills), measure.generate_prefill(model, sizes)
    shares = [f"{statistics.median(alone) / ours:.0%}", f"{1000 * theirs:.1f}", f"{theirs / ours:.2f}x"]
    return rows, [name, str(sizes.prefill), milliseconds(prefills), milliseconds(alone), *shares], start


@torch.inference_mode()
def measure_briefly(name: str, batches: list[int], sizes: Sizes) -> list[list[str]]:
    """Its rows against `generate` alone. What a mixture's step must read depends on its routing."""
    model = random_model(config_of(name), sizes.device, torch.bfloat16)
    engine = engine_on(model, options_for(max(batches), sizes))
    ours = [[measure.decode_step(engine, count, sizes) for _ in range(sizes.rounds)] for count in batches]
    ours.append([measure.prefill(engine, sizes) for _ in range(sizes.rounds + 1)][1:])
    del engine
    release_memory()

    model.set_attn_implementation("sdpa")
    theirs = [
        *(measure.generate_step(model, count, sizes) for count in batches),
        measure.generate_prefill(model, sizes),
    ]
    loads, rows = [*((f"{count} decoding", count) for count in batches), ("Prefill", sizes.prefill)], []
    for (load, tokens), times, peer in zip(loads, ours, theirs, strict=True):
        own = statistics.median(times)
        rows.append(
            [name, load, milliseconds(times), f"{tokens / own:,.0f}", f"{1000 * peer:.1f}", f"{peer / own:.1f}x"]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", choices=["tests", "speed"])
    arguments, started = parser.parse_args(), time.perf_counter()
    configure_cuda()
    if torch.cuda.is_available():
        sizes, names, batches = Sizes(), ["Llama-3-8B", "Qwen3-0.6B"], [1, 32, 256]
        machine, others = torch.cuda.get_device_name(), ["Qwen3.5-0.8B", "Granite-3.1-1B-A400M"]
    elif os.environ.get("TRITON_INTERPRET") == "1":
        sizes, names, batches = Sizes("cpu", 20, 2, 40, 1, 2**24), ["tiny"], [1, 2]
        machine, others = "A rehearsal in Triton's interpreter, whose times mean nothing", ["tiny hybrid mixture"]
    else:
        sys.exit("torch sees no GPU. To rehearse on a CPU at tiny sizes, set TRITON_INTERPRET=1.")

    def add(section: str) -> None:
        print(section, end="\n\n", flush=True)
        with arguments.report.open("a", encoding="utf-8") as report:
            print(section, end="\n\n", file=report)

    arguments.report.write_text("", encoding="utf-8")
    add(f"# {machine}\n\n" + ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers")))
    has_passed = True
    if arguments.only != "speed":
        has_passed, account = run_tests()
        add(f"## Tests\n\n```\n{account}\n```")
    if arguments.only != "tests":
        bandwidth = measure.bandwidth(sizes)
        add(f"## Speed\n\nbfloat16, contexts of {sizes.context}. Memory moves {bandwidth / 1e9:,.0f} GB/s.")
        for name in names:
            decoding, prefill, start = measure_shape(name, batches, sizes, bandwidth)
            add(f"{table(DECODE, decoding)}\n\n{table(PREFILL, [prefill])}\n\n{start}")
            release_memory()
        add(table(DECODE[:-2], measure_int4(names[0], batches[:2], sizes, bandwidth)))
        for name in others:
            release_memory()
            add(table(BRIEF, measure_briefly(name, batches[:2], sizes)))
    add(f"All this took {time.perf_counter() - started:.0f} s.")
    sys.exit(0 if has_passed else "Some tests failed.")


if __name__ == "__main__":
    main()
