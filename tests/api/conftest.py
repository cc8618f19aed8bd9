import shutil
from types import SimpleNamespace

import openai
import pytest
from playwright.sync_api import sync_playwright

from bench.harness.processes import wait_until
from bench.harness.stack import Stack

# The first is Chromium without its windows, which opens a page in a quarter of the time.
PROGRAMS = ["chromium-headless-shell", "chromium", "chromium-browser"]
FAKE_MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


@pytest.fixture(scope="package")
def _served(tmp_path_factory, smol, gpt2):
    with Stack(tmp_path_factory.mktemp("served")) as stack:
        redis = stack.redis()
        settings = {"wait": False, "worker_ttl": 10, "kv_cache_tokens": 8192}
        workers = {
            name: stack.worker(folder, name=name, **settings) for name, folder in (("smol", smol), ("gpt2", gpt2))
        }
        gateway = stack.gateway()
        for name, worker in workers.items():
            stack.wait_until_ready(worker, name)
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
            yield SimpleNamespace(stack=stack, redis=redis, gateway=gateway, client=client)


@pytest.fixture
def served(_served):
    """SmolLM2-135M-Instruct as `smol` and distilgpt2 as `gpt2`, in float32. No test may leave a job behind."""
    yield _served
    wait_until(lambda: not _served.redis.client.keys("baton:*:job:*") + _served.redis.client.keys("baton:*:log:*"), 5)


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FAKE_MICROPHONE)
