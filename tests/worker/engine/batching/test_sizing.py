"""How memory is divided among pages, window pages and recurrent state."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shared.errors import NoRoomError
from worker.engine.batching import sizing
from worker.engine.batching.batch import CacheSize
from worker.engine.batching.shape import AttentionShape
from worker.engine.batching.windows import most_window_pages
from worker.engine.options import EngineOptions

CPU, MIB = torch.device("cpu"), 2**20


def model_of(full, sliding=0, window=None, kv_heads=1, state_bytes=0):
    shapes = [AttentionShape(8, kv_heads, 256, 1, own, CPU) for own in [None] * full + [window] * sliding]
    return SimpleNamespace(page_size=16, shapes=shapes, state_bytes=state_bytes)


GEMMA_1B, GEMMA_12B = model_of(4, 22, 512), model_of(8, 40, 1024, kv_heads=8)
MISTRAL, QWEN_08B = model_of(0, 32, 4096, kv_heads=4), model_of(6, kv_heads=2, state_bytes=19 * MIB)


def bytes_of(model, size):
    return sizing.cache_bytes(model, size, torch.bfloat16)


def sized(model, memory, context, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "free_memory", lambda _: memory)
        return sizing.size_cache(
            model, [], EngineOptions(**{"cpu_memory_utilization": 1} | options), torch.bfloat16, context
        )


@pytest.mark.parametrize("model", [GEMMA_1B, GEMMA_12B, MISTRAL])
def test_32000_tokens_fit_in_a_third_of_what_full_pages_for_every_layer_take(model):
    third = bytes_of(model, CacheSize(2000)) // 3
    size, context = sized(model, third, 32000, max_model_len=32000)
    assert context == 32000
    assert bytes_of(model, size) <= third


def test_a_context_that_is_cut_to_fit_is_longer_for_the_windows():
    memory = bytes_of(GEMMA_12B, CacheSize(1000))
    size, context = sized(GEMMA_12B, memory, 131072)
    assert context >= 3 * 16000
    assert size.window_pages >= 500, "short sequences need as many of these as of the others"


def test_with_a_context_no_longer_than_the_window_all_layers_share_one_page_table():
    assert sized(MISTRAL, 2**40, 4096)[0] == CacheSize(32 * 256)


def test_snapshots_do_not_grow_with_the_machine():
    assert sized(QWEN_08B, 2**40, 8192)[0].states == sized(QWEN_08B, 2**36, 8192)[0].states <= 4 * 32


def test_a_given_number_of_tokens_leaves_the_states_the_rest_of_the_memory(caplog):
    size, _ = sized(QWEN_08B, 1000 * MIB, 8192, kv_cache_tokens=65536)
    assert size == CacheSize(4096, 0, (1000 - 768) // 19)
    assert "recurrent state of 12 sequences" in caplog.text


def test_a_given_number_of_tokens_past_the_share_does_not_leave_a_single_state():
    size, _ = sized(QWEN_08B, 1800 * MIB, 8192, kv_cache_tokens=65536, cpu_memory_utilization=0.4)
    assert size.states >= 32


def test_too_little_memory_for_one_state_is_an_error():
    with pytest.raises(NoRoomError, match="context of 256; see --cpu-memory-utilization"):
        sized(QWEN_08B, 18 * MIB, 8192)


@settings(max_examples=200, derandomize=True)
@given(
    st.sampled_from([GEMMA_1B, GEMMA_12B, MISTRAL, QWEN_08B]),
    st.integers(128, 40000),
    st.sampled_from([1024, 5000, 32768, 131072]),
    st.integers(1, 64),
)
def test_the_cache_stays_within_its_memory_and_holds_its_context(model, mebibytes, limit, max_batch):
    size, context = sized(model, mebibytes * MIB, limit, max_batch=max_batch)
    assert bytes_of(model, size) <= mebibytes * MIB
    assert size.pages * 16 >= context
    assert bool(size.states) == bool(model.state_bytes)
    if size.window_pages:
        assert size.window_pages >= most_window_pages(model.shapes[-1].window, 256, 16)
    if bytes_of(model, CacheSize(-(-limit // 16), 0, size.states)) <= mebibytes * MIB:
        assert context == limit
