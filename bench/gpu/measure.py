"""The engine's steps, host and all, against what the GPU's memory and its products allow."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import linear

from worker.engine.protocol import Engine, Request, Sampling
from worker.engine.quantized.weight import PackedWeight

GREEDY = Sampling(temperature=0)
_RANDOM = random.Random(0)


@dataclass(frozen=True)
class Sizes:
    device: str = "cuda"
    context: int = 1000
    steps: int = 64
    prefill: int = 4096
    rounds: int = 5
    bandwidth_bytes: int = 2**32


def seconds(run: Callable[[], object]) -> float:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    started = now()
    run()
    return now() - started


def bandwidth(sizes: Sizes) -> float:
    """Bytes a second: the better of reading, and of copying with both directions counted."""
    source = torch.randn(sizes.bandwidth_bytes // 4, device=sizes.device)
    target = torch.empty_like(source)
    reading = min(seconds(lambda: [source.sum() for _ in range(8)]) for _ in range(3))
    copying = min(seconds(lambda: [target.copy_(source) for _ in range(4)]) for _ in range(3))
    return 8 * source.nbytes / min(reading, copying)


def bytes_read(model: Any, sequences: int, context: int) -> int:
    """By one step of decoding: each weight but the embedding table, and each sequence's keys and values."""
    config, table = model.config, model.get_input_embeddings()
    read = [one for module in model.modules() if module is not table for one in module.parameters(recurse=False)]
    held = [vars(module).get("weight") for module in model.modules() if module is not table]
    read += [weight.packed.data for weight in held if isinstance(weight, PackedWeight)]
    weights = sum(tensor.nbytes for tensor in read)
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return int(weights + sequences * context * token)


def _prompt(length: int, generator: random.Random = _RANDOM) -> list[int]:
    return generator.choices(range(10, 250), k=length)


def decode_step(engine: Engine, sequences: int, sizes: Sizes, sampling: Sampling = GREEDY) -> float:
    """Seconds, as a mean over steps whose contexts lie around `sizes.context`."""
    prompts = [_prompt(sizes.context - sizes.steps // 2, random.Random(-number)) for number in range(1, sequences + 1)]
    for length in (1, 3):  # The first pass fills the prefix cache, so that in the second they all start together.
        made = [0] * sequences
        for number, prompt in enumerate(prompts):
            engine.add(Request(number, prompt, sampling=sampling, seed=(0, number)))
        while min(made) < length:
            for output in engine.step():
                assert isinstance(output.id, int)
                made[output.id] += 1
                if length == 1:
                    engine.abort(output.id)
    # Each step ends by waiting for its own tokens, so the clock needs no help.
    started = time.perf_counter()
    tokens = sum(len(output.tokens) for _ in range(sizes.steps) for output in engine.step())
    elapsed = time.perf_counter() - started
    for number in range(sequences):
        engine.abort(number)
    assert tokens == sequences * sizes.steps
    return elapsed / sizes.steps


def prefill(engine: Engine, sizes: Sizes) -> float:
    """Seconds from a new prompt to its first token."""
    request = Request(0, _prompt(sizes.prefill))
    seconds(lambda: None)
    started = time.perf_counter()
    engine.add(request)
    while not engine.step():
        pass
    elapsed = time.perf_counter() - started
    engine.abort(0)
    return elapsed


def products(model: Any, sizes: Sizes) -> Callable[[], float]:
    """Times the matrix products of a prefill and nothing else. Like the engine, it merges projections, and after the
    last layer's attention it keeps only the last token."""
    layer = model.model.layers[0]
    attention, mlp = layer.self_attn, layer.mlp
    groups = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
    groups += [[mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
    weights = [torch.cat([module.weight for module in group]) for group in groups]
    pairs = [(torch.randn(sizes.prefill, weight.shape[1]).to(weight), weight) for weight in weights]
    last = [pairs[0], *((x[:1], weight) for x, weight in pairs[1:]), (pairs[0][0][:1], model.lm_head.weight)]

    def run() -> None:
        for x, weight in pairs * (model.config.num_hidden_layers - 1) + last:
            linear(x, weight)

    return lambda: seconds(run)


def generate(model: Any, sequences: int, length: int, new_tokens: int) -> float:
    """Seconds for transformers' `generate`, with SDPA and its dynamic cache."""
    ids = torch.tensor([_prompt(length) for _ in range(sequences)], device=model.device)
    options = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
    return seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options))


def generate_prefill(model: Any, sizes: Sizes) -> float:
    """At its better setting: cuDNN's attention is fast on a length that it has seen, though it slows decoding."""
    times = []
    for has_cudnn in (True, False):
        torch.backends.cuda.enable_cudnn_sdp(has_cudnn)
        times += [generate(model, 1, sizes.prefill, 1) for _ in range(3)]
    return min(times)


def generate_step(model: Any, sequences: int, sizes: Sizes) -> float:
    """Seconds for one step of decoding in `generate`: a long run less a short one."""
    steps = max(sizes.steps // 4, 2)
    length = sizes.context - steps // 2
    generate(model, sequences, length, 2)
    runs = [generate(model, sequences, length, steps + 1) - generate(model, sequences, length, 1) for _ in range(3)]
    return statistics.median(runs) / steps
