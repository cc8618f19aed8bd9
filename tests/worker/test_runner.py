"""Wide jobs run in slices and share the worker. Time is counted in the engine's steps."""

import asyncio
import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared.chunks import merge
from shared.jobs import Constraint, EmbedJob, Sampling
from tests.worker.support import admitted, job_of, load
from worker.engine.external.engine import ExternalEngine
from worker.engine.external.server import Server, seed_of
from worker.engine.protocol import Output
from worker.runner import Runner
from worker.slots import Share, divide
from worker.text.grammar import Grammar

RANDOM = Sampling(temperature=1, frequency_penalty=0.3)


class Watched:
    """An engine, and what it holds."""

    def __init__(self, engine):
        self.engine, self.held, self.most = engine, set(), 0

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def add(self, request):
        self.engine.add(request)
        self.held.add(request.id)
        self.most = max(self.most, len(self.held))

    def abort(self, request_id):
        self.engine.abort(request_id)
        self.held.discard(request_id)

    def pause(self, request_id):
        self.engine.pause(request_id)
        self.held.remove(request_id)


class Driver:
    def __init__(self, model, capacity):
        self.model, self.engine, self.updates = model, Watched(model.engine), []
        self.runner = Runner(self.engine, self.updates.extend, capacity)

    def start(self, job, committed=()):
        self.runner.start(task := admitted(job, self.model, committed))
        return task

    def until(self, condition):
        """How many steps it took."""
        steps = 0
        while not condition():
            assert self.runner.turn()
            steps += 1
        return steps

    def of(self, task):
        return [update for update in self.updates if update.task is task]

    def deltas(self, task):
        return merge(update.delta for update in self.of(task))

    def slots(self, task):
        return len(self.engine.held.intersection(task.choices))

    def finish(self):
        while self.runner.turn():
            pass
        assert not self.engine.held

    def replies(self, job):
        task = self.start(job)
        self.finish()
        return said(self.deltas(task))


def said(deltas):
    return [(delta.ids, delta.text, delta.finish_reason) for delta in deltas]


class Drawing(Server):
    """As with llama.cpp, its draws follow from the seed and start afresh with each request."""

    label = "the server"

    def __init__(self):
        self.address = {}

    async def generate(self, http, request):
        draws = random.Random(seed_of(request))
        for _ in range(request.max_tokens - len(request.output)):
            await asyncio.sleep(0.002)
            yield Output(request.id, [draws.randrange(60, 90)])


@pytest.fixture(scope="module")
def batching(tiny):
    return load(tiny, max_step_tokens=64, speculate=False)


@pytest.fixture(scope="module")
def stock(tiny):
    return load(tiny, engine="stock")


@pytest.fixture
def external(batching, monkeypatch):
    monkeypatch.setattr("worker.engine.external.health.Health.watch", lambda _: asyncio.sleep(0))
    engine = ExternalEngine(batching.engine.info, Drawing(), patience=60)
    yield dataclasses.replace(batching, engine=engine)
    engine.close()


@pytest.mark.parametrize("kind", ["batching", "stock", "external"])
def test_a_newcomer_preempts_a_wide_job_whose_replies_stay_the_same(request, kind):
    model = request.getfixturevalue(kind)
    job = job_of(prompts=["Once", "Twice upon"], n=4, max_tokens=40, sampling=RANDOM, is_seeded=True)
    expected, driver = Driver(model, 64).replies(job), Driver(model, 3)
    wide = driver.start(job)
    driver.until(lambda: len(driver.deltas(wide)) == 3)
    for _ in range(2):
        newcomer = driver.start(job_of(prompts=["Hi"], max_tokens=2))
        driver.until(lambda: not newcomer.num_unfinished)  # noqa: B023
        assert wide.num_unfinished == 8
    driver.finish()
    assert said(driver.deltas(wide)) == expected
    assert driver.engine.most == 3
    assert [(one.is_first, one.is_last) for one in driver.of(wide) if one.is_first or one.is_last] == [
        (True, False),
        (False, True),
    ]


def test_a_sliced_job_is_taken_over_with_choices_done_begun_and_not_begun(batching):
    regex = Constraint("guided_regex", "regex", "[a-f]{4,12}!")
    job = job_of(prompts=["Once"], n=7, max_tokens=20, sampling=RANDOM, constraint=regex, ignore_eos=False, echo=True)
    expected, first, second = Driver(batching, 64).replies(job), Driver(batching, 2), Driver(batching, 3)
    task = first.start(job)
    first.until(lambda: len(first.deltas(task)) >= 4)
    first.runner.stop(task)
    first.finish()
    resumed = second.start(job, first.deltas(task))
    second.finish()
    assert said(merge(first.deltas(task) + second.deltas(resumed))) == expected


@pytest.mark.parametrize(("kind", "steps_a_prompt"), [("batching", 2), ("stock", 1)])
def test_a_newcomer_waits_for_one_prompt_of_a_row_and_not_for_all(request, kind, steps_a_prompt):
    driver = Driver(request.getfixturevalue(kind), 16)
    driver.start(job_of(prompts=[[number] * 100 for number in range(16)], max_tokens=6))
    driver.runner.turn()
    newcomer = driver.start(job_of(prompts=["Hi"], max_tokens=1))
    assert driver.until(lambda: driver.of(newcomer)) <= steps_a_prompt + 1
    driver.finish()


@pytest.mark.parametrize("engine", ["batching", "stock"])
def test_a_wide_job_that_fills_the_cache_gives_some_up_to_a_newcomer(tiny, batching, engine):
    model = load(tiny, engine=engine, kv_cache_tokens=512, speculate=False)
    job = job_of(prompts=[[number] * 100 for number in range(8)], max_tokens=50, sampling=RANDOM)
    driver = Driver(model, 16)
    wide = driver.start(job)
    driver.until(lambda: len(driver.of(wide)) > 30)
    assert not model.engine.is_starved  # Or the worker would claim nothing.
    newcomer = driver.start(job_of(prompts=[[9] * 200], max_tokens=2))
    driver.until(lambda: not newcomer.num_unfinished)
    assert wide.num_unfinished == 8
    driver.finish()
    assert said(driver.deltas(wide)) == Driver(batching, 16).replies(job)


def test_one_text_does_not_wait_behind_hundreds_whose_vectors_stay_the_same(minilm):
    model = load(minilm, max_model_len=None)

    def embed(*texts):
        return EmbedJob(model="m", dialect="test", created=0, seed=0, prompts=list(texts))

    job = embed(*(f"text {number} " + "and so on " * (number % 3) for number in range(200)))
    whole, driver = Driver(model, 512), Driver(model, 8)
    unsliced, wide = whole.start(job), driver.start(job)
    whole.finish()
    driver.runner.turn()
    newcomer = driver.start(embed("word " * 50))
    assert driver.until(lambda: driver.of(newcomer)) <= 2
    driver.finish()
    ours, theirs = (
        np.frombuffer(b"".join(delta.vector for delta in deltas), "<f4")
        for deltas in (driver.deltas(wide), whole.deltas(unsliced))
    )
    assert np.allclose(ours, theirs, atol=1e-5)
    assert driver.engine.most == 8
    assert sum(update.is_first for update in driver.of(wide)) == 1


def test_slots_are_even_among_live_jobs_and_a_background_job_gets_what_they_leave(batching):
    driver = Driver(batching, 10)
    jobs = [job_of(prompts=["a"], n=n, max_tokens=99, is_background=n == 30) for n in (30, 20, 21, 1)]
    tasks = list(map(driver.start, jobs))
    driver.runner.turn()
    assert list(map(driver.slots, tasks)) == [1, 4, 4, 1]
    for task in tasks[1:3]:
        driver.runner.stop(task)
    driver.runner.turn()
    assert list(map(driver.slots, tasks)) == [9, 0, 0, 1]
    for task in tasks:
        driver.runner.stop(task)
    driver.finish()


@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 30), st.booleans()), max_size=12))
def test_every_task_has_a_slot_and_none_is_wasted_or_given_unevenly(capacity, tasks):
    def share(width, is_background):
        choices, job = [SimpleNamespace(finish_reason=None)] * width, SimpleNamespace(is_background=is_background)
        return Share(SimpleNamespace(in_running_order=lambda: choices, job=job))

    slots = divide(capacity, [share(*task) for task in tasks])
    assert sum(slots.values()) == min(max(capacity, len(tasks)), sum(width for width, _ in tasks))
    for one, count in slots.items():
        assert 1 <= count <= one.demand
        for other in slots if count < one.demand else ():
            if other.task.job.is_background >= one.task.job.is_background:
                assert slots[other] <= (count + 1 if other.task.job == one.task.job else 1)


def test_a_choice_that_waits_has_no_copy_of_the_grammar_and_no_step_looks_at_it(batching, monkeypatch):
    copies, copy = [], Grammar.copy
    monkeypatch.setattr(Grammar, "copy", lambda self: copies.append(self) or copy(self))
    driver = Driver(batching, 4)
    regex = Constraint("guided_regex", "regex", "[a-f]{3}")
    task = driver.start(job_of(prompts=["a"], n=128, constraint=regex, ignore_eos=False))
    assert len(copies) == 1
    assert all(choice.prompt is task.choices[0].prompt for choice in task.choices)
    driver.runner.turn()
    assert len(copies) == 4
    with monkeypatch.context() as patch:
        for choice in task.choices[20:]:
            patch.setattr(choice, "__dict__", {})
        driver.until(lambda: len(driver.deltas(task)) >= 12)
    driver.finish()
    assert len(copies) == 128


def test_a_late_choice_that_breaks_the_engine_fails_only_its_own_job(batching):
    driver, step = Driver(batching, 3), batching.engine.step
    calm_job = job_of(prompts=["Once"], n=3, max_tokens=30, sampling=RANDOM)
    expected = driver.replies(calm_job)
    calm, guilty = driver.start(calm_job), driver.start(job_of(prompts=["a"], n=6, max_tokens=3))
    driver.engine.step = lambda: 1 / 0 if guilty.choices[4] in driver.engine.held else step()
    driver.finish()
    assert driver.of(guilty)[-1].error.code == "generation_failed"
    assert said(driver.deltas(calm)) == expected


def test_a_reply_that_meets_a_limit_of_its_grammar_ends_as_the_clients_mistake(batching):
    wide = {"type": "object", "properties": {f"p{number}": {"type": "null"} for number in range(700)}}
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}, "b": wide}, "required": ["a", "b"]}
    driver = Driver(batching, 3)
    constraint = Constraint("response_format", "json", schema)
    task = driver.start(job_of(prompts=["a"], max_tokens=60, constraint=constraint, ignore_eos=False))
    driver.finish()
    error = driver.of(task)[-1].error
    assert (error.code, error.param) == ("invalid_request", "response_format")
