"""LlamaIndex and Cohere's client at their defaults, against models that cut long texts."""

import pytest

from bench.harness.stack import Stack
from tests.clients.test_clients import HERE, RETRIEVAL, run
from worker.loading.checkpoint import locate

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def url(tmp_path_factory, smol, minilm):
    ranker = locate("cross-encoder/ms-marco-MiniLM-L6-v2", print)
    with Stack(tmp_path_factory.mktemp("retrieval")) as stack:
        stack.redis()
        stack.worker(smol, name="smol", threads=2, worker_ttl=30)
        stack.worker(minilm, name="minilm", truncate=True, worker_ttl=30)
        stack.worker(ranker, name="ranker", truncate=True, normalize_scores=True, worker_ttl=30)
        yield stack.gateway().url


@pytest.mark.parametrize("program", ["use_llamaindex", "use_cohere"])
def test_a_retrieval_client_finds_the_right_text_among_long_ones(stack, url, program):
    run(stack, RETRIEVAL / "python", HERE / "programs" / f"{program}.py", url)
