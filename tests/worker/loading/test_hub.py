"""A cached model starts whatever the hub does. The hub here is a mock on loopback, and its client is the real one."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, scan_cache_dir

from bench.harness.checkpoints import write_tiny
from bench.harness.processes import BATON, wait_until
from shared.errors import FatalError
from shared.settings import PullSettings, WorkerSettings
from tests.worker.support import load
from worker.loading import hub
from worker.loading.checkpoint import locate
from worker.loading.projector import projector_of

OLD, NEW = "a" * 40, "b" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {name: (folder / name).read_bytes() for name in ("config.json", "model.safetensors")}
        self.commit, self.fault, self.requests = OLD, None, 0
        self.refused = self.announced = None
        self.is_released = threading.Event()

    def publish(self, fault=None):
        self.commit, self.fault = NEW, fault
        self.files["model.safetensors"] = self.files["model.safetensors"][:-4] + bytes(4)
        if fault == "damaged":
            self.files["model.safetensors"] = self.files["model.safetensors"][:-100]

    def handle_error(self, request, client_address):
        pass


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        server.requests += 1
        is_weights = name == "model.safetensors" and self.command == "GET"
        if server.fault == "silent" or (server.fault == "stalled" and is_weights):
            server.is_released.wait()
            self.answer(b"", 403)
        elif isinstance(server.fault, int) or (server.fault == "failing" and is_weights):
            self.answer(b"", 403 if is_weights else server.fault)
        elif name == server.refused:
            self.answer(b"", 403)
        elif server.announced and server.announced in self.path:
            self.answer(b"", 404)
        elif "/tree/" in self.path:
            files = server.files.items()
            tree = [{"type": "file", "path": path, "size": len(body), "oid": digest(body)} for path, body in files]
            self.answer(json.dumps(tree).encode())
        elif "/resolve/" in self.path:
            self.answer(server.files[name])
        else:
            self.answer(json.dumps({"id": "org/model", "sha": server.announced or server.commit}).encode())

    def do_HEAD(self):
        self.do_GET()

    def answer(self, body, status=200):
        self.send_response(status)
        for header in (("Content-Length", len(body)), ("ETag", digest(body)), ("X-Repo-Commit", self.server.commit)):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def digest(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def mock(tiny, tmp_path, monkeypatch):
    server = Hub(tiny)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield server
    server.is_released.set()
    for thread in threading.enumerate():  # A download that was left behind must end while the hub is still the mock.
        if thread.name == "hub":
            thread.join()
    server.shutdown()
    server.server_close()


def start(revision=None):
    return locate("org/model", lambda _: None, PullSettings(revision=revision)).name


@pytest.mark.parametrize("fault", ["silent", "stalled", "failing", "damaged", 401, 404, 500])
def test_a_cached_model_starts_every_time_and_the_log_says_so(mock, monkeypatch, caplog, fault):
    assert start() == OLD
    mock.publish(fault)
    if fault in ("silent", "stalled"):
        monkeypatch.setattr(hub, "PATIENCE_WITH_CACHE", 0.5)
    assert [start(), start()] == [OLD, OLD]
    assert caplog.text.count(f"{OLD} from the cache, as it cannot be updated from the hub") == 2


def test_a_cache_that_another_program_filled_outlasts_a_failed_update_and_takes_a_sound_one(mock, tmp_path, caplog):
    hub.snapshot_download("org/model")
    mock.publish("failing")
    assert [start(), start()] == [OLD, OLD]
    mock.fault = None
    caplog.clear()
    assert (start(), "from the cache" in caplog.text) == (NEW, False)
    mock.fault = 500
    assert start() == NEW
    assert not scan_cache_dir(tmp_path).warnings


def test_a_mirror_that_announces_a_commit_which_it_lacks_gives_the_one_that_it_has(mock, caplog):
    mock.announced = NEW
    assert ([start(), start()], caplog.text) == ([OLD, OLD], "")
    with pytest.raises(FatalError, match="404"):
        start(NEW)
    mock.fault = 500
    assert start() == OLD


def test_a_cached_file_still_starts_after_another_of_its_repository_was_updated(mock):
    def commit_of(quantisation):
        return locate(f"org/model:{quantisation}", lambda _: None, PullSettings()).parent.name

    mock.files |= {"model-Q4_0.gguf": b"GGUF4", "model-Q8_0.gguf": b"GGUF8"}
    assert commit_of("Q4_0") == OLD
    mock.publish()
    assert commit_of("Q8_0") == NEW
    mock.fault = 500
    assert [commit_of("Q4_0"), commit_of("Q8_0")] == [OLD, NEW]


def test_a_projector_is_fetched_only_for_vision_and_a_copy_starts_offline_with_or_without_it(mock):
    def projector(**settings):
        found = projector_of(locate("org/model:Q4_0", lambda _: None, WorkerSettings(**settings)))
        return found and found.read_bytes()

    mock.files |= {"model-Q4_0.gguf": b"GGUF4", "mmproj-F32.gguf": b"GGUF32", "mmproj-F16.gguf": b"GGUF16"}
    assert projector(vision=False) is None
    mock.fault = 500
    assert projector() is None
    mock.fault = None
    assert projector() == b"GGUF16"
    mock.fault = 500
    assert projector() == b"GGUF16"


def test_a_copy_that_started_once_starts_again_though_the_hub_has_since_listed_more_files(mock, tmp_path):
    hub.snapshot_download("org/model", cache_dir=tmp_path / "older")
    folder = (tmp_path / "older" / "models--org--model").rename(tmp_path / "models--org--model")
    shutil.rmtree(folder / "trees")  # An older client keeps no list of a commit's files.
    mock.files["notes.txt"], mock.refused = b"Not needed.", "notes.txt"
    assert [start(), start()] == [OLD, OLD]


def test_pull_ends_when_it_gives_up_on_a_download_that_never_ends(mock, tmp_path):
    mock.fault = "stalled"
    program = "import cli.main, worker.loading.hub as hub; hub.PATIENCE = 3; cli.main.main()"
    own = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    own |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", program, "pull", "org/model"]
    pull = subprocess.run(command, env=os.environ | own, capture_output=True, text=True, timeout=60, check=False)
    assert (pull.returncode, "it made no progress" in pull.stderr) == (1, True)


def test_a_pinned_commit_needs_no_hub_once_it_is_cached_and_no_other_revision_stands_in(mock):
    assert start(OLD) == OLD
    mock.fault, mock.requests = 404, 0
    assert (start(OLD), mock.requests) == (OLD, 0)
    for revision in (NEW, "v2"):
        with pytest.raises(FatalError):
            start(revision)


def test_a_model_that_is_not_cached_does_not_wait_for_ever(mock, monkeypatch):
    mock.fault = "silent"
    monkeypatch.setattr(hub, "PATIENCE", 0.2)
    with pytest.raises(FatalError, match="could not be downloaded from the hub: it made no progress"):
        start()


def test_a_worker_with_an_empty_cache_shows_its_download_and_then_serves(stack, tmp_path):
    class Slow(Handler):
        def answer(self, body, status=200):
            if len(body) < 2**24 or self.command != "GET":
                return super().answer(body, status)
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:-1])
            server.is_released.wait(60)
            return self.wfile.write(body[-1:])

    server = Hub(folder := write_tiny(tmp_path / "model", vocab_size=50_000))
    server.RequestHandlerClass, server.files = Slow, {file.name: file.read_bytes() for file in folder.iterdir()}
    stack.callback(server.server_close), stack.callback(server.shutdown), stack.callback(server.is_released.set)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
    environment |= {"BATON_REDIS_URL": stack.redis().url, "no_proxy": "127.0.0.1"}
    worker = stack.run([*BATON, "worker", "org/model", "--name=tiny", "--no-compile"], environment)
    wait_until(lambda: "downloading" in str(stack.status().workers))
    server.is_released.set()
    stack.wait_until_ready(worker)


def test_loading_a_model_asks_the_hub_for_no_kernels(tiny, monkeypatch):
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: asked.append(type(model)))
    load(tiny, compile=False)
    assert asked == []
