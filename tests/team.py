import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai

from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from tests.client import http


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Team:
    """A fleet whose Redis keeps its data, as its operator and its users reach it."""

    def __init__(self, stack, tiny):
        self.stack = stack
        self.redis = stack.redis("--appendonly", "yes")
        self.worker = partial(stack.worker, tiny, speculate=False)
        self.slow_worker = partial(self.worker, Quirks(step_seconds=0.02))
        self.batch_worker = partial(stack.baton, "batch-worker", redis_url=stack.redis_url)

    def command(self, *words, **flags):
        process = self.stack.baton(*words, redis_url=self.stack.redis_url, **flags)
        assert process.wait(120) == 0, process.log
        return process.log

    def key(self, name, *gateways, **limits):
        """Once these gateways know it."""
        [secret] = [word for word in self.command("keys", "add", name, **limits).split() if word.startswith("sk-")]
        for gateway in gateways:
            wait_until(lambda url=gateway.url: http.get(f"{url}/v1/models", headers=bearer(secret)).is_success, 3)
        return secret

    def keys(self, names, *gateways):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda name: self.key(name, *gateways), names))

    def usage(self):
        rows = json.loads(self.command("usage", json=True))
        return {(row["name"], row["model"]): tuple(row.values())[3:] for row in rows}

    def client(self, gateway, key="none"):
        return self.stack.enter_context(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0))
