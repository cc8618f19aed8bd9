"""Records CUDA graphs, which launch a whole step's kernels for the price of one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from worker.engine.cuda.kernels.launch import IS_INTERPRETED

Run = Callable[[], None]

# Past this, even a small model's kernels outlast the Python that launches them.
MAX_TOKENS = 1024


def token_counts(most: int) -> list[int]:
    """The sizes to pad a step to. Padding is free while a step is bound by reading weights, and at most 25% after."""
    counts = [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, *range(160, 256, 32), *range(256, 512, 64)]
    return [count for count in (*counts, *range(512, MAX_TOKENS, 128)) if count < most] + [most]


def can_record(device: torch.device) -> bool:
    return device.type == "cuda" and not IS_INTERPRETED


@contextmanager
def recording(device: torch.device) -> Iterator[Callable[[Run], Run]]:
    """Gives a function that records a run and returns its replay. The graphs share memory, as they never overlap."""
    pool, stream, serving = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def record(run: Run) -> Run:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(serving)
        with torch.cuda.stream(stream):
            run()  # Kernels compile and libraries set themselves up on first use, which a capture does not allow.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                with _refusing_to_wait():
                    run()
            finally:
                graph.capture_end()
        serving.wait_stream(stream)
        return graph.replay

    try:
        yield record
    finally:
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # Memory cached by the warm-up runs can be reused only on their stream.


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A wait for the device, such as dynamic RoPE's, would break the capture and leave CUDA unfit for use. This
    raises just before it."""
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
