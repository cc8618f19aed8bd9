"""The scheduler and its cache, under a model that knows only what its pages and states hold."""

import random
from dataclasses import replace

import pytest

from tests.worker.engine.batching.support import CONTEXT, PAGE, StepFailedError, engine_with, next_token, with_images
from tests.worker.engine.support import generate, run
from worker.engine.batching.windows import most_window_pages
from worker.engine.protocol import Request

IMAGE = 6


class Caller:
    """Drives an engine at random as a worker might, and checks every token that comes back."""

    def __init__(self, seed, has_states, has_window):
        self.random = pick = random.Random(seed)
        self.budget, self.has_images = pick.randint(1, 20), pick.random() < 0.3
        self.most_tokens = self.budget + (IMAGE - 1 if self.has_images else 0)
        more = {"states": pick.choice([1, 2, 3, 4, 6, 12, 30])} if has_states else {}
        if has_window:
            window = pick.randint(1, 13)
            least = most_window_pages(window, self.most_tokens, PAGE)
            more |= {"window": window, "window_pages": least + pick.choice([0, 2, 8, 30])}
        num_pages, spare_rows = CONTEXT // PAGE + pick.choice([0, 4, 12, 40]), pick.choice([0, 4, 12])
        self.engine, self.model = engine_with(num_pages, self.budget, spare_rows, pick.random() < 0.5, **more)
        # By id: the request, its tokens so far, and the length at which it ends.
        self.live, self.history = {}, [[]]

    def add(self):
        """Most prompts repeat an earlier one, go on from its reply, or part from it somewhere."""
        pick = self.random
        shared = pick.choice(self.history[-4:])[: pick.choice([30, pick.randint(0, 30)])]
        prompt = [*shared, *pick.choices(range(3), k=pick.choice([0, 1, 9]))][:30] or [1]
        is_scored = pick.random() < 0.15
        for _ in range(pick.choice([1, 1, 3])):
            request = Request(len(self.history), prompt, logprobs=0 if is_scored else None, score_prompt=is_scored)
            if self.has_images and (start := pick.choice([2, 9, 99])) + IMAGE <= len(prompt):
                request = with_images(request, (start, start + IMAGE))
            self.history.append(list(prompt))
            self.live[request.id] = (request, self.history[-1], len(prompt) + pick.randint(1, 16))
            self.engine.add(request)

    def abort(self):
        self._end(self.random.choice(list(self.live)))

    def step(self):
        num_steps = len(self.model.step_sizes) - bool(self.engine._ahead)
        for output in self.engine.step():
            request, tokens, length = self.live[output.id]
            is_scored = request.score_prompt and tokens == request.prompt
            assert len(output.prompt_scores) == (len(tokens) - 1 if is_scored else 0)
            for token in output.tokens:
                assert token == next_token(tokens)
                tokens.append(token)
            if len(tokens) >= length:
                self._end(output.id)
        assert len(self.model.step_sizes) > num_steps, "a step with work to do must do some"

    def fail(self):
        self.model.fails = True
        try:
            self.step()
        except StepFailedError:
            for number in self.live:
                self.engine.abort(number)
            for request, tokens, _ in self.live.values():
                output = tokens[len(request.prompt) :]
                self.engine.add(replace(request, output=output, score_prompt=request.score_prompt and not output))
        self.model.fails = False

    def _end(self, number):
        self.engine.abort(number)
        del self.live[number]


@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("has_window", [False, True])
def test_any_mix_of_arrivals_aborts_failures_and_preemptions_gives_the_right_tokens_and_leaks_nothing(
    has_states, has_window
):
    for seed in range(40):
        caller = Caller(seed, has_states, has_window)
        for event in caller.random.choices([caller.step, caller.add, caller.abort, caller.fail], [30, 5, 2, 1], k=100):
            (event if caller.live else caller.add)()
        for _ in range(2000):
            if caller.live:
                caller.step()
        assert not caller.live
        assert caller.engine.pages_used == 0
        assert not caller.engine.is_starved
        assert max(caller.model.step_sizes) <= caller.most_tokens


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
