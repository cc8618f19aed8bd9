"""Runs Baton and its peers in turns, on the same weights, cores and prompts: `python -m bench.compare MODEL`."""

import argparse
import asyncio
import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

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
    "int4": {"quantize": "int4"},
    "avx2": {"simd": "avx2"},
    "eager": {"compile": False},
}
# The option that names each program, and its flags. Which is fastest depends on the processor and the load.
GGUF_PEERS = {
    "llama.cpp": ("llama_server", ""),
    "llama.cpp-no-repack": ("llama_server", "--no-repack"),
    "ik_llama.cpp-rtr": ("ik_server", "-rtr"),
    "ik_llama.cpp": ("ik_server", ""),
}
_INTERRUPTION = Load(clients=5, prompt_tokens=2000)


class Entrant(NamedTuple):
    name: str
    start: Callable[[], Contender]
    # The entrant that it is compared with.
    rival: str = BASELINE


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
    is_alone, decodes = LOADS[load].clients == 1, LOADS[load].new_tokens > 1
    found = {"tokens/s": result.tokens_per_second} if decodes else {}
    found |= {"first token, ms": result.first_token_ms} if is_alone else {}
    return found | ({"between tokens, ms": result.median_gap_ms} if is_alone and decodes else {})


def entrants(arguments: argparse.Namespace, stack: Stack) -> Iterator[Entrant]:
    baton = partial(contenders.baton, stack, speculate=False)
    if arguments.model:
        folder = locate(arguments.model, lambda _: None).absolute()
        yield Entrant(BASELINE, partial(baton, folder))
        yield from (Entrant(f"Baton, {name}", partial(baton, folder, **VARIANTS[name])) for name in arguments.variants)
        if arguments.vllm:
            yield Entrant("vLLM", partial(contenders.vllm, stack, arguments.vllm, folder))
        if program := arguments.transformers:
            yield Entrant("transformers serve", partial(contenders.transformers_serve, stack, program, folder))
    # llama.cpp is fastest with no more slots, nor context, than the loads need.
    loads = [LOADS.get(name, _INTERRUPTION) for name in arguments.loads]
    slots, longest = max(load.clients for load in loads), max(load.prompt_tokens + load.new_tokens for load in loads)
    for gguf in arguments.gguf:
        kind, context = re.split(r"[.-]", gguf.stem)[-1], longest // 256 * 256 + 256
        yield Entrant(ours := f"Baton, {kind}", partial(baton, gguf))
        for name in arguments.peers:
            option, flags = GGUF_PEERS[name]
            if program := getattr(arguments, option):
                start = partial(contenders.llama_cpp, stack, program, gguf, slots, context, flags)
                yield Entrant(f"{name}, {kind}", start, ours)


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a hub id or a folder")
    parser.add_argument("--loads", nargs="+", default=["16", "1"], choices=[*LOADS, "interruption"])
    parser.add_argument("--variants", nargs="+", default=[], choices=VARIANTS, help="other settings of Baton to run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", type=path, help="llama.cpp's server, built for this processor")
    parser.add_argument("--ik-server", type=path, help="ik_llama.cpp's")
    parser.add_argument("--peers", nargs="+", default=GGUF_PEERS, choices=GGUF_PEERS, help="their settings to run")
    parser.add_argument("--gguf", type=path, nargs="+", default=[], help="the model as NAME.TYPE.gguf, for each type")
    parser.add_argument("--vllm", type=path, help="the vllm program")
    parser.add_argument("--transformers", type=path, help="the transformers program, with its serving extra")
    arguments = parser.parse_args()
    if not arguments.gguf and (not arguments.model or arguments.llama_server or arguments.ik_server):
        parser.error("name a model, or GGUF files; llama.cpp and ik_llama.cpp need those")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print_hardware()
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        servers, rivals = {}, {}
        for name, start, rival in entrants(arguments, stack):
            servers[name], rivals[name] = start(), rival if rival in servers else name
            with servers[name].turn():
                uvloop.run(measure(servers[name].url, servers[name].fields, Load(2, 1, 40, 8), "warm-up"))
        for seed in range(arguments.rounds):
            for load in arguments.loads:
                for name, server in servers.items():
                    with server.turn():
                        for figure, value in uvloop.run(figures(server, load, seed)).items():
                            results[f"{load}: {figure}"][name].append(value)
    for figure, by_server in results.items():
        rows = (
            [name, summary(values), rivals[name], ratio(by_server[rivals[name]], values)]
            for name, values in by_server.items()
        )
        print_table(["Server", figure, "Against", "That / this"], rows)


if __name__ == "__main__":
    main()
