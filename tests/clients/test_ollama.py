"""Ollama's Python client and its command line, against a running fleet."""

import json
import os
import re
import subprocess

import pytest

from bench.harness.checkpoints import THINKING_TEMPLATE
from bench.harness.stack import Stack
from bench.harness.workers import Quirks
from shared.system.programs import fetch
from tests.clients.test_clients import HERE, run
from tests.worker.support import noise, saved

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

PYTHON = HERE.parent.parent / ".venv" / "ollama" / "bin" / "python"
VERSION = "0.24.0"


@pytest.fixture(scope="module")
def url(tmp_path_factory, smol, minilm, tiny, tiny_llava):
    with Stack(tmp_path_factory.mktemp("ollama")) as stack:
        stack.redis()
        for name, folder in {"smol": smol, "minilm": minilm, "llava": tiny_llava}.items():
            stack.worker(folder, name=name, worker_ttl=30)
        stack.worker(tiny, Quirks(is_parrot=True), name="parrot", chat_template=THINKING_TEMPLATE, worker_ttl=30)
        yield stack.gateway().url


@pytest.fixture
def ollama(url, tmp_path):
    """With a home of its own, and no address but this fleet's."""
    program = fetch(f"ollama =={VERSION} cpu*", f"ollama-{VERSION}") / "bin" / "ollama"
    environment = {"PATH": os.defpath, "HOME": str(tmp_path), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}

    def ollama(*words, status=0):
        done = subprocess.run([program, *words], env=environment, input="", capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return ollama


def test_the_python_client_gets_its_answers(stack, url, tmp_path):
    (picture := tmp_path / "picture.png").write_bytes(saved(noise(40, 40)))
    run(stack, PYTHON, HERE / "programs" / "use_ollama.py", url, picture)


def test_the_command_line_lists_and_shows_models(ollama):
    assert re.search(r"^smol:latest +[0-9a-f]{12} +269 MB +\w.* ago", ollama("list"), re.MULTILINE)
    assert re.search(r"^smol:latest +[0-9a-f]{12} +269 MB +100% CPU +\d+ +Forever", ollama("ps"), re.MULTILINE)
    rows = {" ".join(line.split()) for line in ollama("show", "smol").splitlines()}
    assert {"architecture llama", "parameters 134.5M", "embedding length 576", "quantization BF16", "tools"} <= rows


def test_the_command_line_runs_a_model_of_each_kind(ollama):
    assert re.search(r"Thinking\.\.\.\s+Hm\s+\.\.\.done thinking\.\s+Yes", ollama("run", "parrot", "«Hm</think>Yes»"))
    assert ollama("run", "SMOL:latest", "Say hello.").strip()
    assert len(json.loads(ollama("run", "minilm", "A cat"))) == 384
    ollama("stop", "smol")
    assert "hf.co/OWNER/NAME" in ollama("run", "absent", "Hi", status=1)
