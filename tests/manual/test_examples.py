"""The manual's examples work as they are written, and answer as it shows."""

import ast
import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from PIL import Image

from bench.chaos.media import steady_voice
from bench.harness.pipelines import write_tiny_pipeline
from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from bench.harness.workers import Quirks
from cli import arguments
from cli.commands import COMMANDS
from shared.settings import DEFAULT_MODEL
from tests.client import http
from tests.manual.examples import PAGES, ROOT, Block, Terminal, baton_lines, blocks_of
from tests.manual.replies import is_shown_by
from tests.model_files import read_models_dir
from tests.team import bearer

BLOCKS = [block for page in PAGES for block in blocks_of(page)]
# All its commands are benchmarks, which take minutes and other servers.
UNRUN_PAGE = "speed.md"
RUN_PAGES = [page for page in PAGES if page.name != UNRUN_PAGE and any(block.is_run for block in blocks_of(page))]


@dataclass
class Fleet:
    redis_url: str
    url: str
    url_with_keys: str
    files: Path


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, smol, minilm, tiny_llava):
    """Small models, under the names that the manual uses."""
    folder, files = tmp_path_factory.mktemp("manual"), tmp_path_factory.mktemp("files")
    with Stack(folder) as stack:
        stack.redis()
        models = {
            "smol": (smol, {"aliases": f"{DEFAULT_MODEL},coder"}),
            "smolvlm": (tiny_llava, {}),
            "minilm": (minilm, {"truncate": True}),
            "ranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", {"truncate": True, "normalize_scores": True}),
            "whisper-1": ("openai/whisper-tiny", {}),
            "tts-1": (steady_voice(folder), {}),
            "sd": (write_tiny_pipeline(folder / "pipeline"), {}),
        }
        usual = {"redis_url": stack.redis_url, "device": "cpu", "threads": 1, "hang_timeout": 120}
        workers = {
            name: stack.baton("worker", str(source), name=name, **usual | own) for name, (source, own) in models.items()
        }
        stack.baton("node", **usual)
        stack.baton("batch-worker", redis_url=stack.redis_url)
        gateway, gateway_with_keys = stack.gateway(), stack.gateway(auth=True)
        for name, worker in workers.items():
            stack.wait_until_ready(worker, name)

        spoken = {"model": "tts-1", "input": "The children walked along the river to school."}
        sound = http.post(f"{gateway.url}/v1/audio/speech", json=spoken).raise_for_status()
        (files / "meeting.mp3").write_bytes(sound.content)
        for name in ("photo.jpg", "house.png"):
            Image.new("RGB", (64, 64), "red").save(files / name)
        Image.new("RGBA", (64, 64)).save(files / "door.png")
        yield Fleet(stack.redis_url, gateway.url, gateway_with_keys.url, files)


@pytest.mark.parametrize("page", RUN_PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order_and_print_what_it_shows(page, fleet, tmp_path):
    url = fleet.url_with_keys if page.name == "keys.md" else fleet.url
    terminal = Terminal(Path(shutil.copytree(fleet.files, tmp_path / "reader")), url, fleet.redis_url)
    keys = set()
    for block in blocks_of(page):
        if block.is_run:
            printed = terminal.run(block)
            assert is_shown_by(block.reply, printed) if block.reply else "error" not in printed, (block.place, printed)
        # A reader takes longer between two examples than a new key takes to reach the gateway.
        for key in {value for value in terminal.variables.values() if value.startswith("sk-baton-")} - keys:
            wait_until(lambda key=key: http.get(f"{url}/v1/models", headers=bearer(key)).is_success)
            keys.add(key)
    terminal.close()


def test_the_readmes_story_goes_on_after_its_worker_is_killed(stack, tiny):
    [demonstration] = [block for block in blocks_of(ROOT / "README.md") if "kill -9" in block.text]
    stack.redis()
    endless = Quirks(step_seconds=0.05, is_free=True)
    workers = [stack.worker(tiny, endless, name=DEFAULT_MODEL, worker_ttl=10) for _ in range(2)]
    terminal = Terminal(stack.folder, stack.gateway().url, stack.redis_url)

    shell = stack.run(["bash", "-c", demonstration.text], terminal.variables)
    wait_until(lambda: stack.status(DEFAULT_MODEL).totals.get("takeovers") == 1, 60)
    so_far = len(shell.log)
    wait_until(lambda: len(shell.log) > so_far + 5)
    assert sorted(str(worker.poll()) for worker in workers) == ["-9", "None"]
    assert "baton chat:" not in shell.log


def test_every_block_is_an_example_that_runs_or_says_why_not_or_else_is_plainly_no_command():
    assert sum(page.read_text().count("```") for page in PAGES) == sum(4 if block.reply else 2 for block in BLOCKS)
    for block in BLOCKS:
        assert block.language in ("sh", "python", "json", "text", "yaml", "toml"), block.place
        if not block.is_example:
            assert not re.search(r"^(\$ |baton [a-z-]+ |curl |import )", block.text, re.MULTILINE), block.place
        if block.note.startswith("run by: "):
            assert f"def {block.note.removeprefix('run by: ')}" in _source_of_tests(), block.place
        if block.place.startswith(UNRUN_PAGE) and block.is_run:
            assert block.text.startswith("python -m bench."), block.place


def _source_of_tests():
    return (ROOT / "tests" / "test_docs.py").read_text() + Path(__file__).read_text()


def test_every_example_parses_whether_or_not_it_can_run_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = []
    for block in BLOCKS:
        if block.language == "python":
            ast.parse(block.text, block.place)
        elif block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
            commands += baton_lines(block.text)
            assert all(map(find_spec, re.findall(r"python -m ((?:bench|cli)\.\S+)", block.text))), block.place
        elif block.language == "json":
            json.loads(block.text)
        elif block.language == "yaml" and "baton" in (model := yaml.safe_load(block.text)):
            (tmp_path / f"{model['name']}.yaml").write_text(block.text)
    assert len(read_models_dir(tmp_path)) >= 2
    assert len(commands) > 30
    for command, *words in commands:
        assert command in COMMANDS
        arguments.read(command, words)


def test_every_message_under_troubleshooting_is_one_that_the_source_has():
    files = [file for name in ("api", "cli", "shared", "worker") for file in (ROOT / name).rglob("*.*")]
    source = "".join(file.read_text() for file in files if file.suffix in (".py", ".lua"))
    source = re.sub(r'"\s*\n\s*f?"', "", source) + (ROOT / "Makefile").read_text()
    firsts = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    parts = [part.strip(" .") for first in firsts for text in re.findall("`(.*?)`", first) for part in text.split("…")]
    assert len(parts) > 30
    assert [part for part in parts if part not in source] == []


@pytest.mark.parametrize(
    ("language", "shown", "printed", "is_like"),
    [
        ("json", '{"data": [{"id": "a"}]}', '{"data": [{"id": "b", "more": 1}]}', True),
        ("json", '{"data": [{"id": "a"}]}', '{"data": []}', False),
        ("json", '{"id": "a"}', '{"id": 1}', False),
        ("json", '{"object": "list"}', '{"object": "error"}', False),
        ("text", "took 12 ms\n…\nwith … left", "took 3.5 ms\nmore\nwith a few left", True),
        ("text", "first\nsecond", "second\nfirst", False),
        ("text", 'data: {"text": "a"}', 'data: {"error": "a"}', False),
        ("text", "takeovers: 0", "takeover: 0", False),
    ],
)
def test_a_shown_reply_may_be_trimmed_but_not_differ(language, shown, printed, is_like):
    assert is_shown_by(Block("", "", language, shown), printed) == is_like
