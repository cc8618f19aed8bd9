"""A cached model starts whatever the hub does. The hub here is a mock on loopback, and its client is the real one."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, scan_cache_dir

from shared.errors import FatalError
from shared.settings import PullSettings
from worker.loading import hub
from worker.loading.checkpoint import locate

OLD, NEW = "a" * 40, "b" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {name: (folder / name).read_bytes() for name in ("config.json", "model.safetensors")}
        self.commit, self.fault, self.requests = OLD, None, 0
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
        elif "/tree/" in self.path:
            files = server.files.items()
            tree = [{"type": "file", "path": path, "size": len(body), "oid": digest(body)} for path, body in files]
            self.answer(json.dumps(tree).encode())
        elif "/resolve/" in self.path:
            self.answer(server.files[name])
        else:
            self.answer(json.dumps({"id": "org/model", "sha": server.commit}).encode())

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
