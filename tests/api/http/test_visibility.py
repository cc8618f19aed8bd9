"""No route shows an API key more than its models."""

import re

from api.app import create_app
from api.gateway import Gateway
from api.http import visibility
from bench.harness.processes import wait_until
from shared.api_keys import ApiKey
from shared.queue.fleet import ModelStatus, WorkerStatus
from shared.redis.names import ModelKeys
from shared.settings import GatewaySettings
from tests.api.http.test_keys import routes_of
from tests.client import http
from tests.team import bearer

# Something for every route, so that each gets as far as looking for the model.
ASKED = {"prompt": "Hi", "input": "Hi", "query": "Hi", "tokens": [1], "max_new_tokens": 1}
ASKED |= {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "max_output_tokens": 1}


def test_no_route_tells_a_key_of_a_model_that_it_may_not_use(team):
    team.worker(worker_ttl=20)
    other = team.worker(name="covert", aliases="covert-too", worker_ttl=20, max_model_len=1234)
    other_id = team.stack.status_of(other, "covert").id
    team.redis.client.xadd(ModelKeys("covert").dead, {"job": "1", "worker": other_id, "cause": "It crashed."})
    gateway = team.stack.gateway(auth=True, api_keys="all")
    key = team.key("ada", gateway, models="tiny", admin=True)
    wait_until(lambda: "covert-too" in http.get(f"{gateway.url}/v1/models", headers=bearer("all")).text)

    def replies(secret, model):
        for method, path in sorted(set(routes_of(create_app(Gateway(GatewaySettings()))))):
            if secret == "all" and "drain" in path:
                continue
            url = gateway.url + re.sub(r"\{.*?\}", other_id if "drain" in path else model or "none", path)
            body = ASKED | {"model": model, "prompts": [{"model": model, "prompt": "Hi"}]}
            body |= {"documents": ["Hi"]} if "rerank" in path else {}  # A request for text is refused for them.
            yield path, http.request(method, url, json=body if method == "POST" else None, headers=bearer(secret))

    def telling(secret, model):
        secrets = f'covert|"context_length":1234|{other_id}(?!\')'
        return {path for path, reply in replies(secret, model) if re.search(secrets, reply.text)}

    assert {"/metrics", "/v1/fleet", "/v1/fleet/dead", "/list_models", "/v1/completions"} < telling("all", "absent")
    for model in ("tiny", "absent", ""):
        assert telling(key, model) == set()
    absent = {(path, reply.request.method): reply.text for path, reply in replies(key, "absent")}
    for model in ("covert", "covert-too"):
        for path, reply in replies(key, model):
            is_as_if_absent = reply.text.replace(model, "absent") == absent[path, reply.request.method]
            lists_only = path in ("/metrics", "/v1/fleet") and "covert" not in reply.text  # Their counts move.
            assert is_as_if_absent or lists_only or f"This key may not use {model}" in reply.text, path
    assert team.stack.status_of(other, "covert").state == "ready"


async def test_a_key_sees_only_its_own_adapters_on_a_worker(monkeypatch):
    async def survey_models(_):
        worker = WorkerStatus(id="w", state="ready", host="h", pid=1, running=0, adapters="ours theirs")
        return [ModelStatus(id="m", waiting=0, running=0, workers=[worker])]

    monkeypatch.setattr(visibility, "survey_models", survey_models)
    fleet = await visibility.fleet_for(ApiKey("id", models=["m", "ours"]), None)
    assert fleet.models[0].workers[0].adapters == "ours"


def test_an_alias_names_its_parent_only_to_a_key_that_may_use_the_parent(team):
    team.worker(aliases="small", worker_ttl=20)
    gateway = team.stack.gateway(auth=True, api_keys="all")

    def parents(secret):
        models = http.get(f"{gateway.url}/v1/models", headers=bearer(secret)).json()["data"]
        return {model["id"]: model["parent"] for model in models}

    wait_until(lambda: parents("all") == {"tiny": None, "small": "tiny"})
    assert parents(team.key("ada", gateway, models="small")) == {"small": None}
