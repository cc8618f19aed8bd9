"""Runs Baton and its peers in turns, on the same weights, cores and prompts: `python -m bench.compare MODEL`."""

import argparse
import asyncio
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import uvloop

from bench import contenders
from bench.contenders import Contender
from bench.harness.stack import Stack
from bench.load import Load, complete, measure, percentile, random_prompt, session
from bench.report import print_hardware, print_table, ratio, summary
from worker.loading.checkpoint import locate

BASELINE = "Baton"
LOADS = {
    "16": Load(clients=16, requests_each=2),
    "1": Load(clients=1, requests_each=4),
    "16-sampled": Load(clients=16, requests_each=2, temperature=0.8, top_p=0.9),
    "1-sampled": Load(clients=1, requests_each=4, temperature=0.8, top_p=0.9),
    "16-once": Load(clients=16, requests_each=1),
    "1-twice": Load(clients=1, requests_each=2),
    "2000": Load(clients=1, requests_each=1, prompt_tokens=2000, new_tokens=1),
    "4000": Load(clients=2, requests_each=1, prompt_tokens=4000),
}
# Speculation is off unless named: greedy replies to random words repeat themselves, which would flatter it.
VARIANTS: dict[str, dict[str, object]] = {
    "speculating": {"speculate": True},
    "int8": {"quantize": "int8"},
    "avx2": {"simd": "avx2"},
    "eager": {"compile": False},
}


async def interruption(server: Contender, seed: int) -> dict[str, float]:
    """The pauses in four streams when a 2,000-token prompt arrives among them."""
    generator = random.Random(f"interruption {seed}")

    def body(prompt_tokens: int, new_tokens: int) -> dict[str, object]:
        prompt = random_prompt(generator, prompt_tokens)
        return server.fields | {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0}

    async with session() as http:
        streams = asyncio.gather(*(complete(http, server.url, body(16, 128)) for _ in range(4)))
        await complete(http, server.url, body(16, 16))
        await complete(http, server.url, body(2000, 1))
        gaps = [(b - a) * 1000 for reply in await streams for a, b in pairwise(reply.event_times)]
    return {"p99 between tokens, ms": percentile(gaps, 0.99), "longest pause, ms": max(gaps)}


async def figures(server: Contender, load: str, seed: int) -> dict[str, float]:
    if load == "interruption":
        return await interruption(server, seed)
    result = await measure(server.url, server.fields, LOADS[load], seed)
    found = {"tokens/s": result.tokens_per_second} if LOADS[load].new_tokens > 1 else {}
    return found | ({"first token, ms": result.first_token_ms} if LOADS[load].clients == 1 else {})


def entrants(arguments: argparse.Namespace, stack: Stack) -> dict[str, Callable[[], Contender]]:
    folder = locate(arguments.model, lambda _: None).absolute()
    baton = partial(contenders.baton, stack, folder, speculate=False)
    found: dict[str, Callable[[], Contender]] = {BASELINE: baton}
    found |= {f"Baton, {name}": partial(baton, **VARIANTS[name]) for name in arguments.variants}
    for gguf in arguments.gguf:
        kind = gguf.stem.rpartition(".")[2]
        found[f"llama.cpp, {kind}"] = partial(contenders.llama_cpp, stack, arguments.llama_server, gguf)
    if arguments.vllm:
        found["vLLM"] = partial(contenders.vllm, stack, arguments.vllm, folder)
    if arguments.transformers:
        found["transformers serve"] = partial(contenders.transformers_serve, stack, arguments.transformers, folder)
    return found


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--loads", nargs="+", default=["16", "1"], choices=[*LOADS, "interruption"])
    parser.add_argument("--variants", nargs="+", default=[], choices=VARIANTS, help="other settings of Baton to run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", type=path, help="llama.cpp's server, built for this processor")
    parser.add_argument("--gguf", type=path, nargs="+", default=[], help="the model as NAME.TYPE.gguf, for each type")
    parser.add_argument("--vllm", type=path, help="the vllm program")
    parser.add_argument("--transformers", type=path, help="the transformers program, with its serving extra")
    arguments = parser.parse_args()
    if bool(arguments.gguf) != bool(arguments.llama_server):
        parser.error("--llama-server and --gguf go together")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print_hardware()
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        servers = {}
        for name, start in entrants(arguments, stack).items():
            servers[name] = start()
            with servers[name].turn():
                uvloop.run(measure(servers[name].url, servers[name].fields, Load(4, 1, new_tokens=8), "warm-up"))
        for seed in range(arguments.rounds):
            for load in arguments.loads:
                for name, server in servers.items():
                    with server.turn():
                        for figure, value in uvloop.run(figures(server, load, seed)).items():
                            results[f"{load}: {figure}"][name].append(value)
    for figure, by_server in results.items():
        rows = ([name, summary(values), ratio(by_server[BASELINE], values)] for name, values in by_server.items())
        print_table(["Server", figure, f"{BASELINE} / this"], rows)


if __name__ == "__main__":
    main()
