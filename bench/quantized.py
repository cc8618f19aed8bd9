"""What quantising costs in perplexity and saves in memory: `python -m bench.quantized MODEL --gguf FILE...`."""

import argparse
import math
import os
import pydoc_data.topics
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import psutil

from bench import contenders
from bench.contenders import NAME, Contender
from bench.features import ask
from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from bench.report import print_hardware, print_table
from worker.loading.checkpoint import locate

# The language reference that comes with Python.
_TEXT = "\n".join(text[:2400] for _, text in sorted(pydoc_data.topics.topics.items()) if len(text) >= 2400)
_CHUNK = 512


def perplexity(server: Contender, chunks: int) -> float:
    """As llama-perplexity has it: the text is cut into chunks, and the second half of each is scored."""
    text = _TEXT[: 6 * _CHUNK * chunks]
    tokens = httpx.post(f"{server.url}/tokenize", json={"model": NAME, "prompt": text}).raise_for_status().json()
    logprobs = []
    for start in range(0, chunks * _CHUNK, _CHUNK):
        chunk = tokens["tokens"][start : start + _CHUNK]
        [choice] = ask(server, "completions", prompt=chunk, max_tokens=0, echo=True, logprobs=0)["choices"]
        logprobs += choice["logprobs"]["token_logprobs"][_CHUNK // 2 + 1 :]
    return math.exp(-sum(logprobs) / len(logprobs))


def llama_perplexity(program: Path, gguf: Path, chunks: int, scratch: Path) -> str:
    (text := scratch / "text").write_text(_TEXT, encoding="utf-8")
    options = ["-m", gguf, "-f", text, "-c", _CHUNK, "-b", _CHUNK, "--chunks", chunks, "--no-escape"]
    result = subprocess.run([program, *map(str, options)], capture_output=True, text=True, check=True)
    return str(re.findall(r"PPL = ([\d.]+)", result.stdout + result.stderr)[-1])


def measure(stack: Stack, model: Path, chunks: int, quantize: str | None) -> list[str]:
    """Starts with an empty cache folder and a full one; memory before any prompt fills the KV cache; perplexity."""
    os.environ["XDG_CACHE_HOME"] = str(stack.folder / "cache")
    settings: dict[str, Any] = {"quantize": quantize} if quantize else {}
    starts = []
    for _ in range(2):
        started, server = time.perf_counter(), contenders.baton(stack, model, **settings)
        wait_until(server.answers, timeout=1800)
        starts.append(f"{time.perf_counter() - started:.0f}")
        if len(starts) == 1:
            server.process.kill()
    memory = max(child.memory_info().rss for child in psutil.Process(server.process.pid).children())
    return [" and ".join(starts), f"{memory / 1e6:.0f}", f"{perplexity(server, chunks):.4f}" if chunks else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a hub id or a folder, to run as it is and with --quantize")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    parser.add_argument("--llama-perplexity", type=Path, help="llama.cpp's program")
    parser.add_argument("--chunks", type=int, default=12, help=f"of {_CHUNK} tokens; 0 leaves perplexity out")
    arguments = parser.parse_args()
    print_hardware()
    folders = [locate(arguments.model, lambda _: None)] if arguments.model else []
    runs = [(folder, kind) for folder in folders for kind in (None, "int8", "int4")]
    rows = []
    for model, kind in runs + [(file, None) for file in arguments.gguf]:
        with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
            row = measure(stack, model.absolute(), arguments.chunks, kind)
            if model.is_dir():
                rows.append([kind or "As saved", "", *row, ""])
                continue
            program = arguments.llama_perplexity
            theirs = llama_perplexity(program, model, arguments.chunks, stack.folder) if program else ""
            rows.append([model.name, f"{model.stat().st_size / 1e6:.0f}", *row, theirs])
    print_table(["", "File, MB", "First and second start, s", "Worker, MB", "Perplexity", "llama.cpp's"], rows)


if __name__ == "__main__":
    main()
