import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest

from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from bench.harness.workers import Quirks
from tests.client import outcome, post, story

TTL = 1.5
SLOW = Quirks(step_seconds=0.02)
# Between them: greedy and sampled, several choices and prompts, text held back for stops, penalties, echo and chat.
LETTERS = dict.fromkeys(("64", "65", "66"), 8)
KINDS = [
    story("greedy", 100, temperature=0),
    story(["one", "two"], 100, n=2, top_p=0.9, frequency_penalty=0.3, repetition_penalty=1.2),
    story("stops", 100, logit_bias=LETTERS, stop=["abcabcab", "aaabbbc"]),
    story("echo", 100, echo=True, logprobs=1),
    story(None, 100, messages=[{"role": "user", "content": "chat"}]),
]


@pytest.fixture(scope="package")
def undisturbed(tmp_path_factory, tiny):
    """What a request gives on a fleet where nothing goes wrong."""
    with Stack(tmp_path_factory.mktemp("undisturbed")) as stack:
        stack.redis()
        stack.worker(tiny, worker_ttl=60)
        gateway = stack.gateway()
        ask = cache(lambda text: outcome(post(gateway, json.loads(text)).json()))
        yield lambda body: ask(json.dumps(body))


class Fleet:
    def __init__(self, stack, tiny, undisturbed):
        self.stack, self.undisturbed = stack, undisturbed
        self.redis = stack.redis()
        self.worker = partial(stack.worker, tiny, SLOW, worker_ttl=TTL, speculate=False)
        self.gateway = stack.gateway

    def workers(self, count, **settings):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda _: self.worker(**settings), range(count)))

    def holder(self, workers):
        """The worker that has the most jobs."""
        return max(workers, key=lambda worker: getattr(self.stack.status_of(worker), "running", -1))

    def assert_whole(self, streams, bodies):
        assert [stream.outcome for stream in streams] == [self.undisturbed(body) for body in bodies]

    def assert_clean(self, timeout=5):
        try:
            wait_until(lambda: not self.stack.leaks(self.redis.client), timeout)
        except TimeoutError:
            pytest.fail(f"left behind: {self.stack.leaks(self.redis.client)}")


@pytest.fixture
def fleet(stack, tiny, undisturbed):
    return Fleet(stack, tiny, undisturbed)
