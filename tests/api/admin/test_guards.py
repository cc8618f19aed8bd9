"""The admin routes answer only an admin, and not even an admin can run code through them."""

import json
import re
import threading
from functools import cache
from unittest.mock import ANY

import pytest

from api.app import create_app
from api.gateway import Gateway
from api.http.sources import SAFE_SETTINGS
from bench.harness.checkpoints import write_tiny
from bench.harness.processes import BATON, wait_until
from bench.harness.stack import Stack
from cli.assignment import Assignment
from shared.errors import FatalError
from shared.models.definitions import Definition
from shared.settings import GatewaySettings, WorkerSettings
from tests.cli.node.support import listed, node, states
from tests.client import http
from tests.team import Team, bearer
from tests.worker.loading.test_hub import Hub


@cache
def documented_paths():
    return create_app(Gateway(GatewaySettings())).openapi()["paths"]


def admin_calls(gateway, headers):
    """The status of each admin route, as the reference lists them."""
    paths = documented_paths()
    routes = [(one, path) for path in paths if re.match("/v1/admin|/api/(pull|delete)", path) for one in paths[path]]
    assert len(routes) > 18
    asked = {"json": {"model": "absent"}, "headers": headers}
    return {
        http.request(one, gateway.url + re.sub(r"\{.*?\}", "absent", path), **asked).status_code for one, path in routes
    }


def test_with_auth_only_an_admin_key_for_all_models_gets_in(team):
    gateway = team.stack.gateway(auth=True, api_keys="plain")
    keys = ["plain", team.key("ada", gateway), team.key("half", gateway, admin=True, models="tiny")]
    assert admin_calls(gateway, {}) == {401}
    assert [admin_calls(gateway, bearer(key)) for key in keys] == [{403}] * 3
    assert admin_calls(gateway, bearer(team.key("ops", gateway, admin=True))) <= {200, 400, 404}


def test_without_auth_another_sites_page_and_a_proxy_are_refused_whatever_cors_allows(team):
    gateway = team.stack.gateway(cors_origins="*")
    for headers in (
        {"origin": "https://example.com"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "example.com"},
        {"host": f"localhost.example.com:{gateway.port}", "origin": f"http://localhost.example.com:{gateway.port}"},
        {"host": "example.com@127.0.0.1"},
        {"sec-fetch-site": "cross-site"},
        {"x-forwarded-for": "127.0.0.1"},
    ):
        assert admin_calls(gateway, headers) == {403}, headers
    for headers in (
        {},
        {"origin": gateway.url, "sec-fetch-site": "same-origin"},
        {"host": "[::1]:1"},
        {"host": "LocalHost"},
    ):
        assert admin_calls(gateway, headers) <= {200, 400, 404}, headers


@pytest.fixture(scope="module")
def fenced(tmp_path_factory, tiny):
    with Stack(folder := tmp_path_factory.mktemp("fenced")) as stack:
        (allowed := folder / "allowed").mkdir()
        (allowed / "out").symlink_to(folder)
        team = Team(stack, tiny)
        yield team, stack.gateway(model_sources=f"org/*,{allowed}"), allowed


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        *(
            ({"source": source}, 403, "source")
            for source in (
                "/etc",
                "ALLOWED/../secret",
                "ALLOWED/out/secret",
                "ALLOWED-too/model",
                "./model",
                "~/model",
                "org/model/../../../x.gguf",
                "http://127.0.0.1:1/model.gguf",
                "file:///etc",
                "other/model",
                "https://huggingface.co/other/model",
            )
        ),
        *(
            ({"source": source}, 400, "source")
            for source in ("", None, "model", "--help", "org/a\0", 1, "/" + "a" * 2000)
        ),
        *(
            ({"worker": {name: value}}, 403, f"worker.{name}")
            for name, value in {
                "trust_remote_code": True,
                "llama_arguments": "--log-file x",
                "engine_url": "http://127.0.0.1:1",
                "redis_url": "redis://127.0.0.1:1",
                "models_dir": "/",
                "chat_template": "/etc/hostname",
                "lora": "a=org/adapter,b=/etc",
            }.items()
        ),
        ({"worker": {"trust-remote-code": True}}, 400, "worker.trust-remote-code"),
        ({"worker": {"_env_file": "/etc/hostname"}}, 400, "worker._env_file"),
        ({"worker": {"revision": "../../other"}}, 400, "worker.revision"),
        ({"worker": {"gpus": ["--all"]}}, 400, "worker.gpus"),
        ({"worker": {"max_batch": 0}}, 400, "worker.max_batch"),
        ({"defaults": {"temperature": -1}}, 400, "defaults.temperature"),
        ({"defaults": {"heat": 1}}, 400, "defaults.heat"),
        ({"localai": {}}, 400, "localai"),
        ({"replicas": 10**6}, 400, "replicas"),
    ],
)
def test_a_definition_cannot_name_code_arguments_or_a_place_that_is_not_allowed(fenced, body, status, field):
    team, gateway, allowed = fenced
    text = json.dumps({"source": "org/model"} | body).replace("ALLOWED", str(allowed))
    reply = http.put(f"{gateway.url}/v1/admin/models/refused", content=text)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, field)
    assert not team.redis.client.hexists("baton:definitions", "refused")


def test_every_setting_of_a_worker_is_either_safe_or_known_not_to_be():
    unsafe = "redis_url log_level log_format models_dir name aliases trust_remote_code engine_url engine_api_key"
    assert WorkerSettings.model_fields.keys() ^ SAFE_SETTINGS == {*unsafe.split(), "llama_arguments"}


def test_what_the_operator_trusted_stays_but_cannot_be_pointed_at_other_files(fenced, tiny):
    team, gateway, allowed = fenced
    team.command("models", "add", str(tiny), name="org/trusted", trust_remote_code=True, engine_api_key="secret")
    url = f"{gateway.url}/v1/admin/models/org/trusted"
    assert http.patch(url, json={"replicas": 1, "worker": {"max_batch": 2}}).json()["worker"] == {
        "trust_remote_code": True,
        "engine_api_key": "(hidden)",
        "max_batch": 2,
    }
    assert http.put(url, json=http.get(url).json()).status_code == 200
    assert '"engine_api_key":"secret"' in team.redis.client.hget("baton:definitions", "org/trusted")
    for change in ({"source": "org/model"}, {"worker": {"revision": "other"}}, {"worker": {"lora": "a=org/adapter"}}):
        assert http.patch(url, json=change).status_code == 403
    assert http.put(url, json={"source": f"{allowed}/model"}).json()["worker"] == {}
    assert http.put(url, json=http.get(url).json()).status_code == 200
    assert "secret" not in http.get(f"{gateway.url}/v1/admin/changes").text + gateway.process.log


def test_a_model_added_over_http_runs_no_code_on_a_trusting_node_and_its_hub_id_is_never_a_path(fenced, monkeypatch):
    team, gateway, allowed = fenced
    assert http.put(f"{gateway.url}/v1/admin/models/added", json={"source": "org/model"}).is_success
    team.command("models", "set", "added", max_batch=2, trust_remote_code=False)
    definition = Definition.model_validate_json(team.redis.client.hget("baton:definitions", "added"))
    assert not Assignment.following(definition, {"trust_remote_code": True}).settings.trust_remote_code
    (allowed / "org" / "model").mkdir(parents=True)
    monkeypatch.chdir(allowed)
    with pytest.raises(FatalError, match="here it is a path"):
        Assignment.following(definition, {})


@pytest.mark.parametrize(("method", "body"), [("PATCH", {"system_prompt": "Hi"}), ("PUT", {"source": "org/model"})])
def test_a_model_added_over_http_gains_no_trust_by_a_change_that_keeps_its_files(fenced, method, body):
    team, gateway, _ = fenced
    url = f"{gateway.url}/v1/admin/models/{method}"
    assert http.put(url, json={"source": "org/model"}).is_success
    assert http.request(method, url, json=body).is_success
    definition = Definition.model_validate_json(team.redis.client.hget("baton:definitions", method))
    assert not Assignment.following(definition, {"trust_remote_code": True}).settings.trust_remote_code


def test_a_key_that_is_no_admins_is_told_nothing_of_the_machines(team, tmp_path):
    team.worker(worker_ttl=20)
    assert team.stack.baton("worker", str(tmp_path / "private"), name="tiny", redis_url=team.stack.redis_url).wait()
    gateway = team.stack.gateway(auth=True, models_dir=tmp_path)
    admin, user = (bearer(team.key(name, gateway, admin=name == "ops")) for name in ("ops", "ada"))
    seen = wait_until(lambda: (one := http.get(f"{gateway.url}/v1/fleet", headers=admin).json())["folders"] and one)
    assert str(tmp_path / "private") in json.dumps(seen)
    shown, [worker, _] = http.get(f"{gateway.url}/v1/fleet", headers=user), seen["models"][0]["workers"]
    assert len(shown.json()["models"][0]["workers"]) == 2
    assert not re.search(f'{tmp_path}|"{worker["host"]}|"pid":[1-9]', shown.text)


def test_a_key_that_has_only_an_alias_sees_the_models_queue_under_that_name(team):
    team.worker(aliases="small", worker_ttl=20)
    gateway = team.stack.gateway(auth=True)
    key = bearer(team.key("ada", gateway, models="small"))
    wait_until(lambda: listed(gateway, key))
    shown = http.get(f"{gateway.url}/v1/fleet", headers=key)
    [model] = shown.json()["models"]
    assert (model["id"], len(model["workers"]), "tiny" in shown.text) == ("small", 1, False)


def test_ollama_pulls_with_progress_and_deletes_and_a_pull_that_fails_leaves_nothing(team, tmp_path):
    def pull(model, **fields):
        reply = http.post(f"{gateway.url}/api/pull", json={"model": model} | fields)
        return reply.status_code, [json.loads(line) for line in reply.text.splitlines()]

    gateway, hub = team.stack.gateway(), Hub(write_tiny(tmp_path / "model", vocab_size=50_000))
    team.stack.callback(hub.server_close), team.stack.callback(hub.shutdown)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    assert pull("hf.co/org/model")[0] == 503
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
    environment |= {"BATON_REDIS_URL": team.stack.redis_url, "no_proxy": "127.0.0.1"}
    team.stack.run([*BATON, "node"], environment).wait_for_log("Joined as")
    assert pull("llama3.2") == (400, [{"error": ANY}])

    hub.fault = 404
    assert "org/model" in pull("org/model")[1][-1]["error"]
    assert (listed(gateway), states(team)) == ([], {})
    hub.fault = None
    status, (first, *steps, last) = pull("hf.co/org/model:latest")
    assert (status, first, last) == (200, {"status": "pulling manifest"}, {"status": "success"})
    assert steps[-1]["completed"] == steps[-1]["total"] >= len(hub.files["model.safetensors"])
    assert (listed(gateway), len(list(tmp_path.glob("hub/**/snapshots/*/model.safetensors")))) == (["org/model"], 1)
    assert pull("ORG/model:latest", stream=False) == (200, [{"status": "success"}])

    deleted = [http.request("DELETE", f"{gateway.url}/api/delete", json={"name": "hf.co/org/model"}) for _ in "ab"]
    assert ([one.status_code for one in deleted], listed(gateway)) == ([200, 404], [])
    assert http.post(f"{gateway.url}/api/generate", json={"model": "org/model", "prompt": "Hi"}).status_code == 404


def test_a_pull_that_fails_leaves_a_model_that_was_defined_before_it(team, tmp_path):
    gateway = team.stack.gateway(model_sources=tmp_path)
    node(team)
    url = f"{gateway.url}/v1/admin/models/org/mine"
    assert http.put(url, json={"source": str(tmp_path / "absent"), "system_prompt": "Be brief."}).is_success
    reply = http.post(f"{gateway.url}/api/pull", json={"model": "org/mine", "stream": False})
    assert http.get(url).json().get("system_prompt") == "Be brief."
    assert (reply.status_code, "There is no folder" in reply.text) == (503, True)
