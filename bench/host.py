"""The host's time in a step of the batching engine, with the model stubbed: `python -m bench.host`.

A GPU idles whenever this exceeds its own time for the step. The sampler's kernels are the device's work, so they are
timed apart; here they are the CPU's.
"""

import argparse
import gc
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bench.report import print_hardware, print_table, ratio, summary
from worker.engine.batching.batch import Batch, CacheSize, PagedModel
from worker.engine.batching.cache import Cache
from worker.engine.batching.engine import BatchingEngine
from worker.engine.batching.scheduler import Scheduler
from worker.engine.cpu.library import Kernels
from worker.engine.options import EngineOptions
from worker.engine.protocol import EngineInfo, Request, Sampling
from worker.engine.sampling.sampler import Sampler

VOCABULARY, CONTEXT, STEPS = 128256, 1000, 20
SAMPLINGS = {
    "Greedy": Sampling(temperature=0),
    "A repetition penalty": Sampling(temperature=0, repetition_penalty=1.1),
    "All three penalties": Sampling(temperature=0, repetition_penalty=1.1, frequency_penalty=0.2, presence_penalty=0.2),
    "A temperature": Sampling(temperature=0.8),
}


class Stub(PagedModel):
    page_size, progress, is_asynchronous = 16, 0, True

    def __init__(self, rows: int) -> None:
        self.shapes = []
        self._logits = torch.randn(rows, VOCABULARY)

    def allocate(self, size: CacheSize) -> None:
        return

    def forward(self, batch: Batch) -> torch.Tensor:
        return self._logits[: len(batch.wanted)]


class TimedKernels(Kernels):
    seconds = 0.0

    def _bind(self, name: str, *argument_types: Any) -> Callable[..., object]:
        function = super()._bind(name, *argument_types)

        def timed(*arguments: object) -> None:
            started = time.perf_counter()
            function(*arguments)
            self.seconds += time.perf_counter() - started

        return timed


def step_times(rows: int, sampling: Sampling) -> Sequence[float]:
    """Milliseconds: the host's, and the sampler's kernels'."""
    kernels, generator = TimedKernels(torch.float32, EngineOptions()), random.Random(0)
    scheduler = Scheduler(Cache(CacheSize(rows * 80), 16), budget=rows * CONTEXT, context_length=2048, spare_rows=32)
    info = EngineInfo("batching", "stub", "cpu", "float32", 2048, VOCABULARY)
    engine = BatchingEngine(info, Stub(rows), scheduler, Sampler(kernels))
    for number in range(rows):
        engine.add(Request(number, generator.choices(range(VOCABULARY), k=CONTEXT), sampling=sampling))
    for _ in range(3):
        engine.step()
    kernels.seconds, started = 0, time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    total = time.perf_counter() - started
    return [1000 * seconds / STEPS for seconds in (total - kernels.seconds, kernels.seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print_hardware()
    gc.freeze()  # As a worker does, once it has loaded.
    rounds = [[step_times(arguments.rows, one) for one in SAMPLINGS.values()] for _ in range(arguments.rounds)]
    hosts, kernels = ([[times[at][part] for times in rounds] for at in range(len(SAMPLINGS))] for part in (0, 1))
    rows = zip(
        SAMPLINGS, map(summary, hosts), [ratio(one, hosts[0]) for one in hosts], map(summary, kernels), strict=True
    )
    print_table([f"{arguments.rows} rows", "Host, ms", "Against greedy", "Kernels, ms"], map(list, rows))


if __name__ == "__main__":
    main()
