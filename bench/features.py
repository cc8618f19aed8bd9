"""What single features are worth, each against its absence in the same run: `python -m bench.features MODEL`."""

import argparse
import ctypes
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, takewhile
from operator import eq
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench import contenders
from bench.contenders import NAME, Contender
from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from bench.load import random_prompt
from bench.report import print_hardware, print_progress, print_table, ratio, summary
from worker.engine.cpu.library import reserve
from worker.loading.checkpoint import locate

_LONG = 32_000
_PR_SET_THP_DISABLE = 41
_PASSAGE = (
    "The ferry leaves the north pier at seven each morning and reaches the island fifty minutes later. In winter the "
    "crossing is often cancelled, because the wind drives the water over the landing stage. The islanders keep a "
    "month of flour, coal and lamp oil in the old customs house, and the teacher doubles as the nurse. When the "
    "boat does come, everyone walks down to meet it, wether or not they expect a parcel, and the captain reads out "
    "the news from the mainland while the crates are swung ashore."
)
_PLAIN_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained(sys.argv[1])("Hello", return_tensors="pt")
AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(**inputs, max_new_tokens=1)
print(flush=True)
"""


def ask(server: Contender, route: str, **body: Any) -> Any:
    response = httpx.post(f"{server.url}/v1/{route}", json={"model": NAME, "temperature": 0} | body, timeout=600)
    return response.raise_for_status().json()


def in_turns(
    servers: dict[str, Contender], rounds: int, measure: Callable[[Contender], float]
) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {name: [] for name in servers}
    for server in servers.values():
        with server.turn():
            pass
    for _ in range(rounds):
        for name, server in servers.items():
            with server.turn():
                results[name].append(measure(server))
    return results


def print_against_first(figure: str, results: dict[str, list[float]]) -> None:
    first = next(iter(results.values()))
    print_table(
        ["", figure, "Ratio"], ([name, summary(values), ratio(values, first)] for name, values in results.items())
    )


def chat_cache(stack: Stack, folder: Path, rounds: int) -> None:
    """Four 8-turn chats at once on two workers. A turn can reuse as much of the turn before it as it begins with: all
    of it, unless the template rewrites a reply, as those that drop its reasoning do."""
    server = contenders.baton(stack, folder, workers=2)
    wait_until(lambda: server.process.log.count("Serving") == 2 and server.answers(), timeout=300)

    def chat(seed: int) -> tuple[list[Any], list[Any]]:
        generator, messages, usages = random.Random(seed), [], []
        for _ in range(8):
            messages.append(
                {"role": "user", "content": f"Write a story with these words: {random_prompt(generator, 30)}"}
            )
            reply = ask(server, "chat/completions", messages=messages, max_tokens=48)
            messages.append(reply["choices"][0]["message"])
            usages.append(reply["usage"])
        return messages, usages

    def reusable(messages: list[Any]) -> int:
        def tokens(**body: Any) -> list[int]:
            return list(ask(server, "tokenize", add_special_tokens=False, **body)["tokens"])

        prompts = [tokens(messages=messages[:end]) for end in range(1, len(messages), 2)]
        replies = [tokens(prompt=reply["content"]) if reply["content"] else [] for reply in messages[1::2]]
        turns = zip(prompts, replies, prompts[1:], strict=False)
        return sum(sum(takewhile(bool, map(eq, prompt + reply, following))) for prompt, reply, following in turns)

    with ThreadPoolExecutor(4) as pool:
        chats = [list(pool.map(chat, range(4 * number, 4 * number + 4))) for number in range(rounds)]
    served = [worker["served"] for worker in httpx.get(f"{server.url}/v1/fleet").json()["models"][0]["workers"]]
    shares, shares_of_all = [], []
    for four in chats:
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for _, usages in four for usage in usages[1:])
        shares.append(100 * cached / sum(reusable(messages) for messages, _ in four))
        shares_of_all.append(100 * cached / sum(usage["total_tokens"] for _, usages in four for usage in usages[:-1]))
    print_progress(server.description)
    print_table(
        ["Reusable prompt tokens that came from cache, %", "Of all the turn before, %", "Requests by worker"],
        [[summary(shares), summary(shares_of_all), str(served)]],
    )


def long_cache(stack: Stack, folder: Path, rounds: int) -> None:
    """All that a new worker's memory grows by for one long sequence, so also what it keeps for the prefix cache."""
    config = AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        modules = AutoModelForCausalLM.from_config(config).named_modules()
    values_per_token = sum(2 * module.out_features for name, module in modules if name.endswith(".k_proj"))
    results: dict[str, list[float]] = {"full pages for every layer, by arithmetic": [], "Baton's worker": []}
    for seed in range(rounds):
        with small_pages():
            server = contenders.baton(stack, folder, speculate=False)
        with server.turn():
            [status] = httpx.get(f"{server.url}/v1/fleet").json()["models"][0]["workers"]
            worker, prompt = psutil.Process(status["pid"]), random.Random(seed).choices(range(100, 200), k=_LONG)
            before = worker.memory_info().rss
            body = {"model": NAME, "prompt": prompt, "max_tokens": 64, "ignore_eos": True, "stream": True}
            with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=3600) as response:
                sizes = [
                    worker.memory_info().rss for line in response.raise_for_status().iter_lines() if "text" in line
                ]
        full = _LONG * values_per_token * getattr(torch, status["dtype"]).itemsize
        for values, size in zip(results.values(), (full, max(sizes) - before), strict=True):
            values.append(size / 2**20)
        print_progress(server.description)
        server.process.kill()
    print_against_first(f"Memory for {_LONG:,} tokens, MiB", results)


@contextmanager
def small_pages() -> Iterator[None]:
    """For the processes started inside. A narrow model's layer would fill only a part of one huge page."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


def rewriting(stack: Stack, folder: Path, rounds: int) -> None:
    texts: set[tuple[int, str]] = set()

    def tokens_per_second(server: Contender) -> float:
        # The number makes each prompt new to the cache, and is the same for both servers in a round.
        number = next(numbers) // 2
        prompt = f"Exercise {number}.\n\nDraft:\n{_PASSAGE}\n\nThe same draft with its spelling corrected:\nThe ferry"
        started = time.perf_counter()
        reply = ask(server, "completions", prompt=prompt, max_tokens=100, ignore_eos=True)
        texts.add((number, reply["choices"][0]["text"]))
        return 100 / (time.perf_counter() - started)

    numbers = iter(range(2 * rounds))
    servers = {
        "plain": contenders.baton(stack, folder, speculate=False),
        "speculating": contenders.baton(stack, folder),
    }
    print_against_first("Rewriting, tokens/s", in_turns(servers, rounds, tokens_per_second))
    if len(texts) != rounds:
        raise AssertionError("speculation changed a reply")


def constraints(stack: Stack, folder: Path, rounds: int) -> None:
    """Speculation is off, or it would run through the parts of a reply that its schema fixes."""
    server, numbers = contenders.baton(stack, folder, speculate=False), count()
    person = {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}}
    people = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": person, "required": [*person]}}
    bound = {"response_format": {"type": "json_schema", "json_schema": {"schema": people}}}

    def tokens_per_second(clients: int, fields: dict[str, Any]) -> float:
        def one(_: int) -> int:
            prompt = f"List {next(numbers)}. People, as JSON:"
            return int(ask(server, "completions", prompt=prompt, max_tokens=96, **fields)["usage"]["completion_tokens"])

        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            return sum(pool.map(one, range(clients))) / (time.perf_counter() - started)

    with server.turn():
        tokens_per_second(1, bound)
        for clients in (1, 16):
            pairs = [
                (tokens_per_second(clients, {"ignore_eos": True}), tokens_per_second(clients, bound))
                for _ in range(rounds)
            ]
            results = {"free": [free for free, _ in pairs], "with a schema": [held for _, held in pairs]}
            print_against_first(f"{clients} at once, tokens/s", results)


def start_up(stack: Stack, folder: Path, rounds: int) -> None:
    def plain() -> float:
        started, command = time.perf_counter(), [sys.executable, "-c", _PLAIN_SCRIPT, str(folder)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as script:
            if not (script.stdout and script.stdout.readline()):
                raise RuntimeError("the plain script failed")
            return time.perf_counter() - started

    def baton() -> float:
        started, server = time.perf_counter(), contenders.baton(stack, folder)
        server.process.wait_for_log("Listening")
        wait_until(server.answers, timeout=300)
        elapsed = time.perf_counter() - started
        server.process.kill()
        return elapsed

    _, *timings = [(plain(), baton()) for _ in range(rounds + 1)]  # The first round only warms the caches.
    results = {"a transformers script": [one for one, _ in timings], "baton up": [one for _, one in timings]}
    print_against_first("Start to first token, s", results)


def bandwidth(stack: Stack, folder: Path, rounds: int) -> None:
    """Decoding one sequence reads every weight once, so it can go no faster than a plain sum over that much memory."""
    files = [folder] if folder.is_file() else folder.glob("*.safetensors")
    memory = reserve(sum(file.stat().st_size for file in files) // 4 * 4).view(torch.float32)
    memory.fill_(1)
    server = contenders.baton(stack, folder, speculate=False)
    results: dict[str, list[float]] = {"reading the weights": [], "Baton, through HTTP": []}
    for _ in range(rounds):
        with server.turn():
            started = time.perf_counter()
            body = {"prompt": "Hello", "max_tokens": 128, "ignore_eos": True, "stream": True}
            httpx.post(f"{server.url}/v1/completions", json={"model": NAME, "temperature": 0} | body, timeout=600)
            results["Baton, through HTTP"].append(128 / (time.perf_counter() - started))
        started = time.perf_counter()
        for _ in range(128):
            memory.sum()
        results["reading the weights"].append(128 / (time.perf_counter() - started))
    print_against_first("Times a second", results)


USUAL = {run.__name__.replace("_", "-"): run for run in (chat_cache, rewriting, constraints, start_up, bandwidth)}
# This one needs a model with a long context.
FEATURES = USUAL | {"long-cache": long_cache}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, a folder or a GGUF file")
    parser.add_argument("--only", nargs="+", default=list(USUAL), choices=FEATURES)
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON: settings for every Baton in the run")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_hardware()
    model = locate(arguments.model, lambda _: None).absolute()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), arguments.settings) as stack:
            FEATURES[name](stack, model, arguments.rounds)


if __name__ == "__main__":
    main()
