"""The size of a step that carries a prompt beside streams, on a clock that only the model moves."""

import random

import pytest

from tests.worker.engine.batching.support import engine_with
from tests.worker.engine.support import engine_for
from worker.engine.batching.pacing import Pacer
from worker.engine.protocol import Request

BUDGET, TILE = 256, 6


def dense(tokens, keys):
    """Milliseconds. Reading the weights hides the arithmetic of the first few tokens."""
    return max(20, 4 + tokens) + keys / 2500


def mixture(tokens, keys):
    """A few tokens use all the experts between them."""
    return 10 * min(tokens, 8) + tokens + keys / 2500


class Worker:
    def __init__(self, cost, streams, *, is_paced=True):
        self.cost, self.now, self._random = cost, 0, random.Random(0)
        pacer = Pacer(BUDGET, TILE, lambda: self.now, is_mixture=cost is mixture) if is_paced else None
        self.engine, self.model = engine_with(1000, BUDGET, page_size=16, pacer=pacer)
        self._forward, self.model.forward = self.model.forward, self._timed
        for number in range(streams):
            self.engine.add(Request(number, self._random.choices(range(3), k=20)))
        self.ordinary = [self.step()[0] for _ in range(streams + 8)][-1]

    def _timed(self, batch):
        self.now += self.cost(len(batch.ids), int(batch.positions.sum()))
        return self._forward(batch)

    def step(self):
        started, outputs = self.now, self.engine.step()
        return self.now - started, outputs

    def read(self, length):
        """The time of each step up to a new prompt's first token."""
        self.engine.add(Request("prompt", self._random.choices(range(3), k=length)))
        self.model.step_sizes.clear()
        times, outputs = [], []
        while not any(output.id == "prompt" for output in outputs):
            time, outputs = self.step()
            times.append(time)
        self.engine.abort("prompt")
        return times


@pytest.mark.parametrize("streams", [1, 4, 15])
def test_a_long_prompt_slows_the_streams_threefold_at_most_however_deep_it_gets(streams):
    worker = Worker(dense, streams)
    times = worker.read(2000)
    sizes = worker.model.step_sizes
    assert 2.5 * worker.ordinary < max(times) <= 3.1 * worker.ordinary
    assert sizes[-2] < sizes[2]
    assert sum(size % TILE == 0 for size in sizes) > len(sizes) / 2


@pytest.mark.parametrize(("cost", "streams"), [(dense, 1), (dense, 4), (dense, 15), (mixture, 1), (mixture, 4)])
def test_small_steps_waste_under_15_percent_beyond_what_the_streams_take(cost, streams):
    def own_time(worker):
        times = worker.read(2000)
        return sum(times) - len(times) * worker.ordinary

    assert own_time(Worker(cost, streams)) < own_time(Worker(cost, streams, is_paced=False)) / 0.85


@pytest.mark.parametrize("streams", [1, 4, 15])
def test_a_short_prompt_waits_little_longer_for_its_first_token(streams):
    paced, fixed = (sum(Worker(dense, streams, is_paced=is_paced).read(130)) for is_paced in (True, False))
    assert paced < fixed / 0.85


def test_with_no_stream_a_prompt_has_the_whole_budget():
    worker = Worker(dense, 4)
    worker.read(600)
    for number in range(4):
        worker.engine.abort(number)
    worker.read(600)
    assert worker.model.step_sizes == [256, 256, 88]


def test_one_stalled_step_does_not_change_the_size_of_the_next():
    worker = Worker(dense, 4)
    worker.read(400)
    worker.cost = lambda *work: 100 * dense(*work)
    worker.step()
    worker.read(20)
    worker.cost = dense
    assert 2.5 * worker.ordinary < max(worker.read(600)) <= 3.1 * worker.ordinary


def test_a_workers_slow_first_steps_do_not_let_a_long_prompt_stop_the_streams():
    worker = Worker(lambda tokens, keys: 90 if tokens > 4 else dense(tokens, keys), 4)
    for length in (12, 30, 12):
        worker.read(length)
    worker.cost = dense
    assert max(worker.read(2000)) <= 3.5 * worker.ordinary


def test_a_prompt_goes_on_however_dear_its_tokens_are():
    worker = Worker(lambda tokens, _: 1 if tokens == 1 else 100 * tokens, 1)
    assert len(worker.read(300)) <= 300 / TILE


def test_a_budget_that_is_given_stays_fixed(tiny):
    assert engine_for(tiny, max_step_tokens=None)._scheduler.pacer
    assert not engine_for(tiny, max_step_tokens=256)._scheduler.pacer
