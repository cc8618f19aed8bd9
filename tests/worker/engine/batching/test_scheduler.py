"""The scheduler and its cache, under a model that knows only what its pages and states hold."""

from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.worker.engine.batching.support import CONTEXT, PAGE, StepFailedError, engine_with, next_token, with_images
from tests.worker.engine.support import generate, run
from worker.engine.batching.windows import most_window_pages
from worker.engine.protocol import Request

prompts = st.builds(
    lambda shared, own: [1, 2, 0, 1] * shared + own,
    st.integers(0, 4),
    st.lists(st.integers(0, 2), min_size=1, max_size=14),
)
IMAGE = 6
# A prompt, or the number of an earlier request to go on from; new tokens; whether it is scored; where an image starts.
arrivals = st.tuples(prompts | st.integers(0, 8), st.integers(1, 16), st.booleans(), st.none() | st.integers(0, 12))


@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("has_window", [False, True])
@settings(max_examples=250, derandomize=True)
@given(
    events=st.lists(arrivals | st.integers(0, 30) | st.sampled_from(["step"] * 7 + ["steps", "fail"]), max_size=40),
    num_pages=st.integers(CONTEXT // PAGE, 40),
    budget=st.integers(1, 20),
    spare_rows=st.integers(0, 12),
    is_asynchronous=st.booleans(),
    states=st.integers(1, 12),
    window=st.integers(1, 13),
    spare_window_pages=st.integers(0, 16),
)
def test_any_mix_of_arrivals_aborts_failures_and_preemptions_gives_the_right_tokens_and_leaks_nothing(
    has_states, has_window, events, num_pages, budget, spare_rows, is_asynchronous, states, window, spare_window_pages
):
    more = {"states": states} if has_states else {}
    if has_window:
        least = most_window_pages(window, budget + IMAGE - 1, PAGE)
        more |= {"window": window, "window_pages": least + spare_window_pages}
    engine, model = engine_with(num_pages, budget, spare_rows, is_asynchronous, **more)
    live, history = {}, []

    def step():
        num_steps = len(model.step_sizes) - bool(engine._ahead)
        for output in engine.step():
            request, tokens, length, num_scores = live[output.id]
            assert len(output.prompt_scores) == num_scores
            live[output.id] = (request, tokens, length, 0)
            for token in output.tokens:
                assert token == next_token(tokens)
                tokens.append(token)
            if len(tokens) >= length:
                engine.abort(output.id)
                del live[output.id]
        assert len(model.step_sizes) > num_steps, "a step with work to do must do some"

    def fail():
        model.fails = True
        with suppress(StepFailedError):
            step()
            return
        for number, (request, tokens, _, num_scores) in live.items():
            engine.abort(number)
            output = tokens[len(request.prompt) :]
            engine.add(replace(request, output=output, score_prompt=num_scores > 0))

    for number, event in enumerate(events):
        if isinstance(event, tuple):
            prompt, new_tokens, is_scored, image = event
            if isinstance(prompt, int):
                prompt = [*history[prompt % len(history)][:29], 1] if history else [1]
            request = Request(number, prompt, logprobs=0 if is_scored else None, score_prompt=is_scored)
            if image is not None and image + IMAGE <= len(prompt):
                request = with_images(request, (image, image + IMAGE))
            history.append(list(prompt))
            live[number] = (request, history[-1], len(prompt) + new_tokens, len(prompt) - 1 if is_scored else 0)
            engine.add(request)
        elif isinstance(event, int):
            engine.abort(event)
            live.pop(event, None)
        elif event == "fail" and live:
            fail()
            model.fails = False
        else:
            for _ in range(8 if event == "steps" else 1):
                if live:
                    step()
    for _ in range(5000):
        if live:
            step()
    assert not live
    assert engine.pages_used == 0
    assert not engine.is_starved
    has_images = any(isinstance(event, tuple) and event[3] is not None for event in events)
    assert max(model.step_sizes, default=0) <= budget + (IMAGE - 1 if has_images else 0)


def test_a_step_runs_past_its_budget_to_the_end_of_an_image_whose_tokens_see_ahead():
    engine, model = engine_with(budget=8)
    run(engine, [with_images(Request(0, [1] * 30), (5, 19))], 1)
    assert model.step_sizes == [19, 8, 3]


def test_a_prefix_hit_may_end_inside_such_an_image():
    engine, model = engine_with(budget=2)
    run(engine, [with_images(Request(0, [1] * 20), (5, 19))], 1)
    model.step_sizes.clear()
    [[output]] = run(engine, [with_images(Request(0, [1] * 19 + [2]), (5, 19))], 1)
    assert (output.cached_tokens, model.step_sizes) == (16, [3, 1])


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
    with pytest.raises(StepFailedError):
        engine.step()
    engine.abort(0)
    model.fails = False
    assert generate(engine, [[1] * 13], 1) == [[next_token([1] * 13)]]
