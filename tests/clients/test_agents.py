"""Claude Code and Codex against a real gateway, Redis and worker. No small model can drive them, so a script does."""

import json
import os
import re
import shutil
import signal
import socketserver
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from api.dialects.openai.responses_compaction import INSTRUCTION
from api.http import exchange
from bench.harness.checkpoints import THINKING_TEMPLATE, write_tiny
from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from bench.harness.workers import Quirks
from cli.main import main
from shared.redis.names import ERRORS
from tests.api.dialects.samples import call_of, pdf
from tests.client import http
from tests.worker.support import noise, saved
from tests.worker.vision_checkpoints import write_vision

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv" / "agents" / "node_modules" / ".bin"
CONTEXT = 2**19
# `blind` is a text model and `sighted` takes images. The agents know their other names.
ALIASES = {"blind": "gpt-5.5,claude-sonnet-5", "sighted": "gpt-6.2-sol,claude-opus-5-6"}
PATCH = "*** Begin Patch\n*** Update File: tides.txt\n@@\n-High at six\n+High at seven\n*** End Patch\n"
SUMMARY = "The tide was moved to seven."
CODEX_CONFIG = """
model_provider = "baton"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false

[model_providers.baton]
name = "{name}"
base_url = "{url}/v1"
request_max_retries = 0
stream_max_retries = 0
"""
CLAUDE_QUIET = [
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_AUTOUPDATER",
]


def run_gateway(redis_url):
    """Its keep-alives come so often that a test need not wait for minutes."""
    exchange.KEEP_ALIVE = 0.2
    sys.argv = ["baton", "api", f"--redis-url={redis_url}", "--port=0"]
    main()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    script, sighted = tmp_path_factory.mktemp("script"), write_vision(folder / "sighted", "llava")
    config = json.loads((sighted / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = CONTEXT
    (sighted / "config.json").write_text(json.dumps(config))
    blind = write_tiny(folder / "blind", max_position_embeddings=CONTEXT)
    with Stack(folder) as stack:
        redis, settings = stack.redis(), {"worker_ttl": 60, "kv_cache_tokens": CONTEXT}
        workers = [
            stack.worker(model, Quirks(script=script), name=model.name, aliases=ALIASES[model.name], **settings, **more)
            for model, more in ((blind, {"chat_template": THINKING_TEMPLATE}), (sighted, {}))
        ]
        port = stack.fork(run_gateway, redis.url).wait_for_log(r"Listening on \S+ port (\d+)")[1]
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", script=script, redis=redis, blind=workers[0])


@pytest.fixture
def dead_end():
    """A proxy that passes nothing on, so that an agent reaches only Baton."""
    asked = []

    class Note(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Note) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()
    assert asked == []


class Session:
    """A project and a home of its own, in which an agent runs with none of this machine's settings."""

    def __init__(self, fleet, stack, proxy):
        self.fleet, self._stack = fleet, stack
        # The errors that a test expects, by their code.
        self.refusals = {}
        self.home, self.project = stack.folder / "home", stack.folder / "project"
        (self.home / ".codex").mkdir(parents=True)
        self.project.mkdir()
        (stack.folder / "tmp").mkdir()
        (self.project / "chart.png").write_bytes(saved(noise(64, 64)))
        (self.project / "table.pdf").write_bytes(pdf("Low at noon"))
        (self.project / "tides.txt").write_text("High at six\n")
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "all_proxy"], proxy) | {"no_proxy": "127.0.0.1"}
        self._environment = proxies | {name.upper(): value for name, value in proxies.items()}
        self._environment |= {"HOME": self.home, "PATH": os.environ["PATH"], "TMPDIR": stack.folder / "tmp"}

    def run(self, command, replies, **environment):
        """The prompt that the model was given for each of its replies. The agent must print the last reply."""
        shutil.rmtree(self.fleet.script)
        self.fleet.script.mkdir()
        for number, reply in enumerate(replies):
            (self.fleet.script / f"{number:02}.reply").write_text(f"<think>Step {number}.</think>{reply}")
        variables = [f"{name}={value}" for name, value in (self._environment | environment).items()]
        process = self._stack.run(["env", "-i", "-C", str(self.project), *variables, *map(str, command)])
        assert process.wait(200) == 0, process.log[-4000:]
        assert "The script has ended" not in process.log
        assert not list(self.fleet.script.glob("*.reply")), process.log[-4000:]
        self.log = process.log
        return [file.read_text() for file in sorted(self.fleet.script.glob("*.prompt"))]

    def claude(self, model, words, replies, *options):
        command = [BIN / "claude", "--model", model, "--permission-mode", "acceptEdits", *options, "--print", words]
        quiet = dict.fromkeys(CLAUDE_QUIET, 1)
        return self.run(command, replies, ANTHROPIC_BASE_URL=self.fleet.url, ANTHROPIC_AUTH_TOKEN="none", **quiet)

    def codex(self, model, words, replies, *options, provider="Baton"):
        (self.home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(name=provider, url=self.fleet.url))
        # Its sandbox needs user namespaces, which containers often lack. Only the script's commands are run.
        command = [BIN / "codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "-m", model]
        return self.run([*command, *options, words], replies)


@pytest.fixture
def session(fleet, stack, dead_end):
    """An agent quietly tries a refused request again without its newer features, so none may have been refused."""
    yield (session := Session(fleet, stack, dead_end))
    # The gateway reports its errors once a second, so one of our own shows that the count is up to date.
    assert http.put(f"{fleet.url}/v1/messages").status_code == 405
    wait_until(lambda: fleet.redis.client.hexists(ERRORS, "method_not_allowed"))
    counts = fleet.redis.client.hgetall(ERRORS)
    fleet.redis.client.delete(ERRORS)
    assert counts == {"method_not_allowed": "1"} | session.refusals


def shows_picture(prompt, model):
    is_sighted = model == "sighted" or model in ALIASES["sighted"]
    return ("<image>" if is_sighted else "An image is left out here") in prompt


@pytest.mark.parametrize("model", ["blind", "claude-sonnet-5", "claude-opus-5-6"])
def test_claude_code_reads_a_picture_edits_a_file_is_resumed_and_is_compacted(session, model):
    chart, table, tides = (str(session.project / name) for name in ("chart.png", "table.pdf", "tides.txt"))
    replies = [
        call_of("Read", {"file_path": chart}),
        call_of("Read", {"file_path": table}),
        call_of("Read", {"file_path": tides}),
        call_of("Edit", {"file_path": tides, "old_string": "six", "new_string": "seven"}),
        call_of("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}),
        "It is moved.",
    ]
    prompts = session.claude(model, "Move the tide", replies)
    assert shows_picture(prompts[1], model)
    assert ("Low at noon" in prompts[2], "High at six" in prompts[3], "It is moved." in session.log) == (True,) * 3
    assert "notebook_path" in prompts[5]
    assert Path(tides).read_text() == "High at seven\n"
    [resumed] = session.claude(model, "And then?", ["Nothing more."], "--continue")
    assert re.search("Move the tide.*It is moved.*And then", resumed, re.DOTALL)
    session.claude(model, "/compact", [f"<summary>{SUMMARY}</summary>"], "--continue")
    [compacted] = session.claude(model, "When was it?", ["At seven."], "--continue")
    assert (SUMMARY in compacted, "It is moved." in compacted, "At seven." in session.log) == (True, False, True)


def test_claude_code_goes_on_without_a_picture_that_a_text_model_has_refused(session):
    session.refusals = {"invalid_request": "1"}
    [prompt] = session.claude("blind", "Look at @chart.png", ["I cannot see it."])
    assert "Image removed" in prompt


def run_script(code):
    """Codex gives its newest models one free-form tool, whose JavaScript calls the others."""
    return call_of("exec", {"input": code})


CODEX_CALLS = {
    "blind": [
        call_of("view_image", {"path": "chart.png"}),
        call_of("exec_command", {"cmd": "echo High at seven > tides.txt"}),
    ],
    "gpt-5.5": [
        call_of("view_image", {"path": "chart.png"}),
        call_of("tool_search", {"query": "goal"}),
        call_of("get_goal", {}),
        call_of("apply_patch", {"input": PATCH}),
    ],
    "gpt-6.2-sol": [
        run_script('image(await tools.view_image({path: "chart.png"}))'),
        run_script(f"text(await tools.apply_patch({json.dumps(PATCH)}))"),
    ],
}


# Codex leaves compaction to a provider that is called OpenAI, and otherwise asks the model for a summary itself.
@pytest.mark.parametrize("provider", ["Baton", "OpenAI"])
@pytest.mark.parametrize("model", CODEX_CALLS)
def test_codex_reads_a_picture_edits_a_file_is_resumed_and_is_compacted(session, model, provider):
    prompts = session.codex(model, "Move the tide", [*CODEX_CALLS[model], "It is moved."], provider=provider)
    assert shows_picture(prompts[1], model)
    assert ("unsupported call" in prompts[-1], "It is moved." in session.log) == (False, True)
    assert (session.project / "tides.txt").read_text() == "High at seven\n"
    [resumed] = session.codex(model, "And then?", ["Nothing more."], "resume", "--last", provider=provider)
    assert re.search("Move the tide.*It is moved.*And then", resumed, re.DOTALL)
    options = ["-c", "model_auto_compact_token_limit=1000", "resume", "--last"]
    asked, compacted = session.codex(model, "When was it?", [SUMMARY, "At seven."], *options, provider=provider)
    assert (INSTRUCTION in asked) == (provider == "OpenAI")
    assert (SUMMARY in compacted, "It is moved." in compacted, "At seven." in session.log) == (True, False, True)


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_agent_waits_in_the_queue_for_longer_than_its_idle_timer(session, agent):
    """Claude Code's timer cannot be set so low, so it is only shown to read through pings."""

    def hold_the_worker():
        try:
            wait_until(lambda: session.fleet.redis.client.exists("baton:{blind}:waiting"), 100)
            time.sleep(5)  # The wait is what is tested.
        finally:
            session.fleet.blind.signal(signal.SIGCONT)

    options = ["-c", "model_providers.baton.stream_idle_timeout_ms=2000"] if agent == "codex" else []
    session.fleet.blind.signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        holding = thread.submit(hold_the_worker)
        getattr(session, agent)("blind", "Hello", ["At last."], *options)
    holding.result()
    assert "At last." in session.log
