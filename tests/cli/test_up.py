"""`baton up` for a team: models come and go, and what was stored stays."""

import json
import re
import shutil
import signal

import openai
import redis

from bench.harness.processes import wait_until
from bench.harness.stack import Gateway
from tests.api.batches.test_batches import line, results, submit, wait_for
from tests.client import http, post, story


def start(stack, *models, **settings):
    up = stack.baton("up", *models, port=0, redis_port=0, data_dir=stack.folder / "data", **settings)
    gateway = Gateway(up, int(up.wait_for_log(r"ready at \S+:(\d+)")[1]))
    return gateway, f"redis://127.0.0.1:{re.search(r'redis-cli -p ([0-9]+)', up.log)[1]}"


def test_a_model_starts_on_request_makes_room_by_the_least_recently_used_and_stops_when_idle(stack, tiny):
    (folder := stack.folder / "models").mkdir()
    for name in "abc":
        (folder / f"{name}.yaml").write_text(f"source: {tiny}")
    gateway, _ = start(stack, models_dir=folder, max_models=2)

    def loaded():
        return [model["id"] for model in http.get(f"{gateway.url}/v1/fleet").json()["models"] if model["workers"]]

    assert loaded() == []
    assert all(post(gateway, story(tokens=1, model=name)).is_success for name in "abac")
    assert loaded() == ["a", "c"]
    gateway.process.signal(signal.SIGINT)
    assert gateway.process.wait() == 0

    gateway, _ = start(stack, models_dir=folder, idle_timeout=1)
    assert post(gateway, story(tokens=1, model="b")).is_success
    wait_until(lambda: loaded() == [], 10)


def test_keys_usage_and_batches_survive_a_restart(stack, tiny):
    def command(*words):
        process = stack.baton(*words, redis_url=redis_url)
        assert process.wait() == 0
        return process.log

    (folder := stack.folder / "models").mkdir()
    (folder / "tiny.yaml").write_text(f"source: {tiny}")
    gateway, redis_url = start(stack, models_dir=folder, auth=True)
    key = re.search(r"sk-\S+", command("keys", "add", "ada"))[0]
    wait_until(lambda: post(gateway, story(tokens=3), {"x-api-key": key}).is_success, 90)
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key) as client:
        batch = submit(client, [line(number) for number in range(20)])
    gateway.process.signal(signal.SIGINT)
    assert gateway.process.wait() == 0

    gateway, redis_url = start(stack, models_dir=folder, auth=True)
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key) as client:
        assert len(results(client, wait_for(client, batch, timeout=90).output_file_id)) == 20
    [row] = json.loads(command("usage", "--json"))
    assert (row["name"], row["requests"], row["completion_tokens"]) == ("ada", 21, 43)


def test_up_forgets_an_earlier_command_line_keeps_its_variables_from_later_models_and_outlives_a_bad_change(
    stack, tiny
):
    def up(*words, **variables):
        places = {"port": 0, "redis_port": 0, "data_dir": stack.folder / "data"}
        process = stack.baton("up", *words, environment=variables, **places)
        port, stack.redis_url = process.wait_for_log(r"(?s)ready at \S+:(\d+).*--redis-url (\S+)").groups()
        return Gateway(process, int(port))

    def command(*words):
        process = stack.baton(*words, redis_url=stack.redis_url)
        assert process.wait(90) == 0, process.log
        return process.log

    def contexts():
        return {one["id"]: one["max_model_len"] for one in http.get(f"{gateway.url}/v1/models").json()["data"]}

    gateway = up(str(tiny), "--aliases=small", BATON_MAX_MODEL_LEN="256")
    command("models", "add", str(other := shutil.copytree(tiny, stack.folder / "other")), "--replicas=1")
    assert contexts() == {"other": 2048, "small": 256, "tiny": 256}
    command("models", "set", "other", "--max-model-len=4096", "--no-wait")
    with redis.from_url(stack.redis_url, decode_responses=True) as client:  # As a container's name changes.
        moved = json.loads(client.hget("baton:definitions", "tiny")) | {"node": "another-host:1"}
        client.hset("baton:definitions", "tiny", json.dumps(moved))
    gateway.process.signal(signal.SIGINT)
    assert gateway.process.wait() == 0

    gateway = up(str(other))
    assert "other cannot start here" in gateway.process.log
    assert "1 ready worker" in command("models", "set", "other", "--unset=max-model-len")
    assert contexts() == {"other": 2048}
