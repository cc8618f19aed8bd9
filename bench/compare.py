"""Runs Baton and its peers in turns, on the same weights, cores and prompts: `python -m bench.compare MODEL`."""

import argparse
import asyncio
import json
import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import uvloop

from bench import contenders
from bench.contenders import Contender
from bench.harness.stack import Stack
from bench.load import Load, Reply, complete, measure, percentile, random_prompt, session
from bench.report import print_hardware, print_progress, print_table, ratio, summary
from worker.loading.checkpoint import locate

BASELINE = "Baton"
LOADS = {
    "16": Load(clients=16, requests_each=2),
    "1": Load(clients=1, requests_each=4),
    "16-sampled": Load(clients=16, requests_each=2, temperature=0.8, top_p=0.9),
    "1-sampled": Load(clients=1, requests_each=4, temperature=0.8, top_p=0.9),
    "16-once": Load(clients=16, requests_each=1),
    "8-once": Load(clients=8, requests_each=1),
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
    "fixed-steps": {"max_step_tokens": 256},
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
    only_load: str | None = None


async def interruption(server: Contender, seed: int) -> dict[str, float]:
    """The pauses in four streams when a 2,000-token prompt arrives among them. They outlast it, however it is read."""
    generator, replies = random.Random(f"interruption {seed}"), [Reply() for _ in range(_INTERRUPTION.clients - 1)]

    def body(prompt_tokens: int, new_tokens: int) -> dict[str, object]:
        prompt = random_prompt(generator, prompt_tokens)
        return server.fields | {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0}

    async def until_each_has(events: int) -> None:
        while min(len(reply.event_times) for reply in replies) < events:
            if (await asyncio.wait(streams, timeout=0.02))[0]:
                raise RuntimeError("a stream ended before the measurement did")

    async with session() as http, asyncio.TaskGroup() as group:
        streams = [group.create_task(complete(http, server.url, body(16, 2000), reply)) for reply in replies]
        await until_each_has(24)
        long = await complete(http, server.url, body(_INTERRUPTION.prompt_tokens, 1))
        await until_each_has(max(128, *(len(reply.event_times) + 2 for reply in replies)))
        for stream in streams:
            stream.cancel()
    gaps = [(later, (later - earlier) * 1000) for reply in replies for earlier, later in pairwise(reply.event_times)]
    ordinary = percentile([gap for end, gap in gaps if end < long.sent_at], 0.5)
    # A server that stops the streams once, for the whole prompt, has too few long gaps to move the p99 of them all.
    meanwhile = [gap for end, gap in gaps if end > long.sent_at and end - gap / 1000 < long.event_times[0]]
    return {
        "an ordinary step, ms": ordinary,
        "p99 between tokens, ms": percentile([gap for _, gap in gaps], 0.99),
        "while the prompt is read, median over an ordinary step": percentile(meanwhile, 0.5) / ordinary,
        "while the prompt is read, p99 over an ordinary step": percentile(meanwhile, 0.99) / ordinary,
        "longest pause, ms": max(gap for _, gap in gaps),
        "the long prompt's first token, ms": (long.event_times[0] - long.sent_at) * 1000,
    }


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
        yield from (Entrant(f"Baton, {other.name}", partial(baton, other)) for other in arguments.against)
        if arguments.vllm:
            yield Entrant("vLLM", partial(contenders.vllm, stack, arguments.vllm, folder))
        if program := arguments.transformers:
            yield Entrant("transformers serve", partial(contenders.transformers_serve, stack, program, folder))
        if arguments.converted:
            yield from gguf_peers(arguments, stack, arguments.converted, BASELINE)
    for gguf in arguments.gguf:
        yield Entrant(ours := f"Baton, {type_of(gguf)}", partial(baton, gguf))
        yield from gguf_peers(arguments, stack, gguf, ours)


def gguf_peers(arguments: argparse.Namespace, stack: Stack, gguf: Path, rival: str) -> Iterator[Entrant]:
    """llama.cpp is fastest with no more slots, nor context, than a load needs, so each load has its own server."""
    for name, load_name in product(arguments.peers, arguments.loads):
        (option, flags), load = GGUF_PEERS[name], LOADS.get(load_name, _INTERRUPTION)
        if program := getattr(arguments, option):
            context = (load.prompt_tokens + load.new_tokens) // 256 * 256 + 256
            start = partial(contenders.llama_cpp, stack, program, gguf, load.clients, context, flags)
            yield Entrant(f"{name}, {type_of(gguf)}", start, rival, load_name)


def type_of(gguf: Path) -> str:
    return re.split(r"[.-]", gguf.stem)[-1]


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a hub id or a folder")
    parser.add_argument("--loads", nargs="+", default=["16", "1"], choices=[*LOADS, "interruption"])
    parser.add_argument("--variants", nargs="+", default=[], choices=VARIANTS, help="other settings of Baton to run")
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON: settings for every Baton in the run")
    parser.add_argument("--against", type=path, nargs="+", default=[], help="folders of other models for Baton to run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", type=path, help="llama.cpp's server, built for this processor")
    parser.add_argument("--ik-server", type=path, help="ik_llama.cpp's")
    parser.add_argument("--peers", nargs="+", default=GGUF_PEERS, choices=GGUF_PEERS, help="their settings to run")
    parser.add_argument("--gguf", type=path, nargs="+", default=[], help="the model as NAME.TYPE.gguf, for each type")
    parser.add_argument("--converted", type=path, help="such a file for the peers alone, against Baton on the model")
    parser.add_argument("--vllm", type=path, help="the vllm program")
    parser.add_argument("--transformers", type=path, help="the transformers program, with its serving extra")
    arguments = parser.parse_args()
    if not arguments.model and (not arguments.gguf or arguments.converted or arguments.against):
        parser.error("name a model; only --gguf runs without one")
    if (arguments.llama_server or arguments.ik_server) and not (arguments.gguf or arguments.converted):
        parser.error("llama.cpp and ik_llama.cpp need --gguf or --converted")
    if arguments.converted and type_of(arguments.converted) in map(type_of, arguments.gguf):
        parser.error("--converted and --gguf name files of one type, whose figures could not be told apart")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print_hardware()
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), arguments.settings) as stack:
        servers: list[tuple[Entrant, Contender]] = []
        rivals: dict[str, str] = {}
        for entrant in entrants(arguments, stack):
            rivals[entrant.name] = entrant.rival if entrant.rival in rivals else entrant.name
            servers.append((entrant, server := entrant.start()))
            with server.turn():
                uvloop.run(measure(server.url, server.fields, Load(2, 1, 40, 8), "warm-up"))
            print_progress(f"{entrant.name} is ready. {server.description}")
        for seed, load, (entrant, server) in product(range(arguments.rounds), arguments.loads, servers):
            if entrant.only_load in (None, load):
                with server.turn():
                    found = uvloop.run(figures(server, load, seed))
                for figure, value in found.items():
                    results[f"{load}: {figure}"][entrant.name].append(value)
                print_progress(f"{load}, {entrant.name}: " + "; ".join(f"{x} {y:.1f}" for x, y in found.items()))
    for figure, by_server in results.items():
        rows = (
            [name, summary(values), rivals[name], ratio(by_server[rivals[name]], values)]
            for name, values in by_server.items()
        )
        print_table(["Server", figure, "Against", "That / this"], rows)


if __name__ == "__main__":
    main()
