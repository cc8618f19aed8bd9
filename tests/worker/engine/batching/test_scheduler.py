"""The scheduler and the page pool, under a model that knows only what its pages hold."""

import zlib
from array import array

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.worker.engine.support import generate, run
from worker.engine.batching.batch import PagedModel
from worker.engine.batching.engine import BatchingEngine
from worker.engine.batching.pages import PagePool
from worker.engine.batching.scheduler import Scheduler
from worker.engine.protocol import Request
from worker.engine.sampling import drawing
from worker.engine.sampling.sampler import Sampler

PAGE, VOCABULARY, CONTEXT = 4, 3, 48


def next_token(tokens):
    return zlib.crc32(array("i", tokens)) % VOCABULARY


class PageModel(PagedModel):
    """A slot holds the whole prefix that was written there, so a stale, shared or misplaced page is caught."""

    page_size = PAGE

    def __init__(self, is_asynchronous):
        self.is_asynchronous = is_asynchronous
        self.slots, self.step_sizes, self.fails = {}, [], False

    def forward(self, batch):
        if self.fails:
            raise RuntimeError
        self.step_sizes.append(len(batch.ids))
        contexts = []
        ids = [
            batch.drawn[row].item() if row >= 0 else one for one, row in zip(batch.ids, batch.pending_rows, strict=True)
        ]
        for pages, start, end in zip(batch.page_table, batch.span_starts, batch.span_starts[1:], strict=False):
            prefix = ()
            for position in range(batch.positions[start]):
                held = self.slots[pages[position // PAGE] * PAGE + position % PAGE]
                assert held[:-1] == prefix
                prefix = held
            for token in range(start, end):
                prefix = self.slots[batch.slots[token]] = (*prefix, ids[token])
                contexts.append(prefix)
        assert len(set(batch.slots)) == len(batch.slots)
        return torch.eye(VOCABULARY)[[next_token(contexts[token]) for token in batch.wanted]]


def engine_with(num_pages=64, budget=16, spare_rows=0, is_asynchronous=False):
    model = PageModel(is_asynchronous)
    scheduler = Scheduler(
        PagePool(num_pages), page_size=PAGE, budget=budget, context_length=CONTEXT, spare_rows=spare_rows
    )
    return BatchingEngine(None, model, scheduler, Sampler(drawing)), model


prompts = st.builds(
    lambda shared, own: [1, 2, 0, 1] * shared + own,
    st.integers(0, 4),
    st.lists(st.integers(0, 2), min_size=1, max_size=14),
)
arrivals = st.tuples(prompts, st.integers(1, 16), st.booleans())


@settings(max_examples=500)
@given(
    st.lists(arrivals | st.integers(0, 30) | st.none(), max_size=40),
    st.integers(CONTEXT // PAGE, 24),
    st.integers(1, 20),
    st.integers(0, 12),
    st.booleans(),
)
def test_any_mix_of_arrivals_aborts_and_preemptions_gives_the_right_tokens_and_leaks_no_page(
    events, num_pages, budget, spare_rows, is_asynchronous
):
    engine, model = engine_with(num_pages, budget, spare_rows, is_asynchronous)
    live = {}

    def step():
        num_steps = len(model.step_sizes) - bool(engine._ahead)
        for output in engine.step():
            tokens, length, num_scores = live[output.id]
            assert len(output.prompt_scores) == num_scores
            live[output.id] = (tokens, length, 0)
            for token in output.tokens:
                assert token == next_token(tokens)
                tokens.append(token)
            if len(tokens) >= length:
                engine.abort(output.id)
                del live[output.id]
        assert len(model.step_sizes) > num_steps, "a step with work to do must do some"

    for number, event in enumerate(events):
        if isinstance(event, tuple):
            prompt, new_tokens, is_scored = event
            live[number] = (list(prompt), len(prompt) + new_tokens, len(prompt) - 1 if is_scored else 0)
            engine.add(Request(number, prompt, logprobs=0 if is_scored else None, score_prompt=is_scored))
        elif event is not None:
            engine.abort(event)
            live.pop(event, None)
        elif live:
            step()
    while live:
        step()
    assert engine.pages_used == 0
    assert not engine.is_starved
    assert max(model.step_sizes, default=0) <= budget


def test_a_long_prompt_does_not_stop_the_streams_before_it():
    engine, _ = engine_with(budget=8)
    engine.add(Request("stream", [1]))
    engine.add(Request("long", [2] * 40))
    assert [[output.id for output in engine.step()] for _ in range(6)] == [["stream"]] * 5 + [["stream", "long"]]


def test_the_choices_of_one_prompt_compute_its_full_pages_once():
    engine, model = engine_with(budget=64)
    generate(engine, [[1] * 21] * 4, 1)
    assert model.step_sizes == [21 + 3]


def test_the_prefix_used_longest_ago_is_evicted_first():
    engine, _ = engine_with(num_pages=12)

    def cached(token):
        return run(engine, [Request(0, [token] * 17)], 1)[0][0].cached_tokens

    assert [cached(token) for token in (0, 1, 0, 2, 0, 1)] == [0, 0, 16, 0, 16, 12]


def test_a_request_that_is_added_again_gets_nothing_from_the_step_that_was_launched_for_it():
    engine, _ = engine_with(is_asynchronous=True)
    engine.add(Request("other", [2]))
    engine.add(Request("again", [1]))
    engine.step()
    engine.abort("again")
    engine.add(Request("again", [0, 0]))
    assert [output.id for output in engine.step()] == ["other"]
    assert engine.step()[1].tokens == [next_token([0, 0])]


def test_pages_of_a_failed_step_are_never_served_from_the_cache():
    engine, model = engine_with()
    engine.add(Request(0, [1] * 13))
    model.fails = True
    with pytest.raises(RuntimeError):
        engine.step()
    engine.abort(0)
    model.fails = False
    assert generate(engine, [[1] * 13], 1) == [[next_token([1] * 13)]]
