"""The engine alone against transformers' `generate`, on a GPU if there is one: `python -m bench.engine`.

On a GPU it needs only torch and transformers: no Redis, and no download.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.harness.checkpoints import SHAPES, write_shaped
from bench.report import print_hardware, print_table, ratio, summary
from worker.engine.build import load_engine
from worker.engine.files import Checkpoint
from worker.engine.options import EngineOptions
from worker.engine.protocol import Engine, Request

PROMPT_TOKENS, NEW_TOKENS = 130, 64


def run_baton(engine: Engine, prompts: list[list[int]]) -> None:
    made = dict.fromkeys(range(len(prompts)), 0)
    for number, prompt in enumerate(prompts):
        engine.add(Request(number, prompt))
    while made:
        for output in engine.step():
            assert isinstance(output.id, int)
            made[output.id] += len(output.tokens)
            if made[output.id] >= NEW_TOKENS:
                engine.abort(output.id)
                del made[output.id]


def run_transformers(model: Any, prompts: list[list[int]]) -> None:
    ids = torch.tensor(prompts, device=model.device)
    limits = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **limits).tolist()


def compare(folder: Path, batches: list[int], rounds: int) -> None:
    settings = EngineOptions(speculate=False, max_batch=max(batches), max_model_len=1024, gpu_memory_utilization=0.5)
    engine = load_engine(Checkpoint.of(folder), settings, list(range(40, 60)), lambda _: None)
    plain: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, engine.info.dtype))
    plain.to(engine.info.device)
    print(engine.info, torch.cuda.get_device_name() if torch.cuda.is_available() else "")
    generator, rows = random.Random(0), []

    def speed(run: Any, runner: Any, batch: int) -> float:
        prompts = [[generator.randrange(10, 250) for _ in range(PROMPT_TOKENS)] for _ in range(batch)]
        started = time.perf_counter()
        run(runner, prompts)
        return batch * NEW_TOKENS / (time.perf_counter() - started)

    for batch in batches:
        _, *pairs = [
            (speed(run_baton, engine, batch), speed(run_transformers, plain, batch)) for _ in range(rounds + 1)
        ]
        ours, theirs = (list(values) for values in zip(*pairs, strict=True))
        rows.append([str(batch), summary(ours), summary(theirs), ratio(ours, theirs)])
    print_table(["Sequences", "Baton, tokens/s", "generate, tokens/s", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="a checkpoint; by default a random one of 1.5B parameters")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or write_shaped(Path(scratch), **SHAPES["llama-1.5b"])
        compare(folder, arguments.batches, arguments.rounds)


if __name__ == "__main__":
    main()
