"""Embeddings against sentence-transformers, and a real vLLM: `python -m bench.models`."""

import argparse
import asyncio
import pydoc_data.topics
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import uvloop

from bench import contenders
from bench.contenders import NAME
from bench.features import ask, print_against_first
from bench.harness.processes import wait_until
from bench.harness.stack import MODEL, Stack
from bench.load import session
from bench.report import print_hardware
from worker.loading.checkpoint import locate


def embeddings(stack: Stack, arguments: argparse.Namespace) -> None:
    """512 sentences of the language reference that comes with Python."""
    from sentence_transformers import SentenceTransformer

    prose = " ".join(" ".join(text.split()) for _, text in sorted(pydoc_data.topics.topics.items()))
    texts = [sentence for sentence in re.split(r"(?<=\.) ", prose) if 20 < len(sentence) < 400][:512]
    folder = locate(arguments.embedder, lambda _: None)
    server, reference = contenders.baton(stack, folder), SentenceTransformer(str(folder), device="cpu")
    server.process.wait_for_log("Baton is ready")

    async def send(clients: int, size: int) -> None:
        batches = (texts[start : start + size] for start in range(0, len(texts), size))

        async def client() -> None:
            for batch in batches:
                body = {"model": NAME, "input": batch, "encoding_format": "base64"}
                async with http.post(f"{server.url}/v1/embeddings", json=body, raise_for_status=True) as response:
                    await response.json()

        async with session() as http:
            await asyncio.gather(*(client() for _ in range(clients)))

    runs: dict[str, Callable[[], object]] = {
        "sentence-transformers, in process": lambda: reference.encode(texts),
        "Baton, one request": lambda: uvloop.run(send(1, len(texts))),
        "Baton, 4 clients with 32 texts a request": lambda: uvloop.run(send(4, 32)),
        "Baton, 32 clients with one text a request": lambda: uvloop.run(send(32, 1)),
    }
    results: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(arguments.rounds + 1):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            results[name].append(len(texts) / (time.perf_counter() - started))
    print_against_first("Texts/s", {name: values[1:] for name, values in results.items()})


def external(stack: Stack, arguments: argparse.Namespace) -> None:
    """A worker in front of vLLM is killed in the middle of a reply, which must equal vLLM's own."""
    folder, redis = locate("HuggingFaceTB/SmolLM2-135M-Instruct", lambda _: None), stack.redis()
    vllm = contenders.vllm(stack, arguments.vllm, folder)
    wait_until(vllm.answers, timeout=900)
    body: dict[str, Any] = {"prompt": "Count to fifty: 1, 2, 3,", "max_tokens": 100, "ignore_eos": True, "logprobs": 2}
    [expected] = ask(vllm, "completions", **body)["choices"]
    first, gateway = stack.worker(folder, engine_url=vllm.url), stack.gateway()
    with ThreadPoolExecutor(1) as thread:
        body |= {"model": MODEL, "temperature": 0}
        reply = thread.submit(httpx.post, f"{gateway.url}/v1/completions", json=body, timeout=120)
        wait_until(lambda: any(redis.client.xlen(log) > 10 for log in redis.client.keys("*:log:*")))
        first.kill()
        stack.worker(folder, engine_url=vllm.url).wait_for_log("taking over")
        [choice] = reply.result().json()["choices"]
    pairs = zip(choice["logprobs"]["token_logprobs"], expected["logprobs"]["token_logprobs"], strict=True)
    if choice["text"] != expected["text"]:
        raise AssertionError(f"{choice['text']!r} is not {expected['text']!r}")
    difference = max(abs(ours - theirs) for ours, theirs in pairs)
    print(
        f"\nThrough a takeover, the text equals vLLM's own, and log-probabilities differ by {difference:.5f} at most."
    )


def main() -> None:
    parts = {part.__name__: part for part in (embeddings, external)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["embeddings"], choices=parts)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--vllm", type=Path, help="the full path of the vllm program, for `external`")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if "external" in arguments.only and not arguments.vllm:
        parser.error("external needs --vllm")
    print_hardware()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
            parts[name](stack, arguments)


if __name__ == "__main__":
    main()
