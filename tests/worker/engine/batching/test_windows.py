"""Real models whose sliding layers have fewer pages than one prompt needs."""

import pytest
import torch

from bench.harness.checkpoints import write_tiny
from tests.worker.engine.support import (
    FAMILIES,
    MIXTURES,
    engine_for,
    generate,
    random_prompts,
    reference_model,
    reference_tokens,
    run,
    tokens_of,
)
from worker.engine.batching.attention import SdpaAttention
from worker.engine.batching.batch import Batch, CacheSize
from worker.engine.batching.sequence import Sequence, Span
from worker.engine.batching.shape import AttentionShape
from worker.engine.protocol import Request


@pytest.mark.parametrize("path", ["fused", "packed", "eager"])
@pytest.mark.parametrize("family", ["gemma3_text", "mistral", "gpt_oss"])
def test_a_prompt_longer_than_all_the_window_pages_equals_transformers(tmp_path, family, path):
    folder = write_tiny(tmp_path, family, **(FAMILIES | MIXTURES)[family])
    engine, model = engine_for(folder, path=path, max_batch=1, max_model_len=1024), reference_model(folder)
    long, _ = prompts = random_prompts(900, 40)
    [windows] = engine._scheduler.cache._stores
    assert 16 * windows.pool.num_pages < len(long)
    expected = [reference_tokens(model, prompt, 20) for prompt in prompts]
    assert generate(engine, prompts, 20) == expected
    [outputs] = run(engine, [Request(0, long + expected[0][:15])], 5)
    assert (outputs[0].cached_tokens, tokens_of(outputs)[:5]) == (912, expected[0][15:])


@pytest.mark.parametrize("count", [1, 9])
def test_nan_behind_the_window_does_not_reach_plain_attention(count):
    attention = SdpaAttention([AttentionShape(2, 1, 16, 0.25, 20, torch.device("cpu"))], torch.float32)
    attention.allocate(CacheSize(5, window_pages=6))
    attention.pools[0].fill_(torch.nan)
    sequence = Sequence(Request(0, [0] * 70))
    sequence.pages.extend(range(5))
    sequence.window_pages.extend([4, 2, 5, 1, 3])
    inputs = [torch.randn(70, heads, 16, generator=torch.Generator().manual_seed(heads)) for heads in (2, 1, 1)]

    def attend(start):
        return attention.prepare(Batch.of([Span(sequence, start, 70)], 16))(0, *(one[start:] for one in inputs))

    expected = attend(0)[-count:]
    sequence.window_pages[0] = sequence.window_pages[1] = 0
    torch.testing.assert_close(attend(70 - count), expected)
