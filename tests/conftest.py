"""The fixtures import what they need, since pytest-xdist reads this file before it starts the processes that test."""

import gc
import os
import signal
import sys
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and would hand that down to the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from tests.scheduling import FromBothEnds

    return FromBothEnds(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    from tests.forked import fork_test_processes

    # Each token wakes a chain of processes. Under this policy, which they inherit, one that wakes lets the running one
    # finish its turn, and so they switch less often. Only Linux has it, and a sandbox may refuse it.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if all(spec.popen and not spec.python for spec in specs):
        fork_test_processes()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # What is imported stays for good.
    try:
        return (yield)
    finally:
        gc.freeze()  # Each model that is loaded starts a collection, which need not walk all that has been imported.
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    num_modules = len(sys.modules)
    try:
        return (yield)
    finally:
        # Freeze what a test has imported or a file has cached, so that later collections skip it.
        if len(sys.modules) > num_modules + 20 or (nextitem and nextitem.path != item.path):
            gc.collect()  # Frozen garbage would never be freed.
            gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    """Or a test's random tensors would depend on which tests its process ran before."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def download(name):
    from worker.loading.checkpoint import locate

    return locate(name, print)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from bench.harness.checkpoints import write_tiny

    return write_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def smol():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2():
    return download("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def tiny_llava(tmp_path_factory):
    from tests.worker.vision_checkpoints import write_vision

    return write_vision(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(scope="session")
def minilm():
    return download("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture
def stack(tmp_path):
    from bench.harness.stack import Stack

    with Stack(tmp_path) as stack:
        yield stack
    for log in sorted(tmp_path.glob("*.log")):
        print(f"--- {log.name}\n{log.read_text()}")  # pytest shows this only for a test that failed.


@pytest.fixture
def team(stack, tiny):
    from tests.team import Team

    return Team(stack, tiny)
