import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from bench.harness.checkpoints import write_tiny
from bench.harness.stack import Stack
from tests.team import Team
from tests.worker.vision_checkpoints import write_vision
from worker.loading.checkpoint import locate

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and would hand that down to the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Each model that is loaded starts a collection, which need not walk all that has been imported.


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def smol():
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct", print)


@pytest.fixture(scope="session")
def gpt2():
    return locate("distilbert/distilgpt2", print)


@pytest.fixture(scope="session")
def tiny_llava(tmp_path_factory):
    return write_vision(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(scope="session")
def minilm():
    return locate("sentence-transformers/all-MiniLM-L6-v2", print)


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path) as stack:
        yield stack
    for log in sorted(tmp_path.glob("*.log")):
        print(f"--- {log.name}\n{log.read_text()}")  # pytest shows this only for a test that failed.


@pytest.fixture
def team(stack, tiny):
    return Team(stack, tiny)
