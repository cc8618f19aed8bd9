"""Models come, change and go while a fleet runs."""

import json
import os
import re
import shutil
import signal

import pytest

from bench.harness.checkpoints import write_tiny
from bench.harness.processes import wait_until
from tests.cli.node.support import QUICK, chat, listed, load, node, ready, settled, states
from tests.client import Stream, http, outcome, post, story
from tests.team import bearer


def refused(team, *words, **flags):
    process = team.stack.baton(*words, redis_url=team.stack.redis_url, **flags)
    assert process.wait(120) == 1, process.log
    assert "Traceback" not in process.log
    return process.log


def test_a_model_is_added_woken_changed_and_removed_and_no_reply_that_has_begun_is_lost(team, tiny):
    gateway, machine = team.stack.gateway(), node(team, drain_timeout=0, max_batch=2)
    assert http.get(f"{gateway.url}/ready").status_code == 503
    assert "starts on its first request" in team.command("models", "add", str(tiny), aliases="small")
    assert (listed(gateway), http.get(f"{gateway.url}/ready").status_code) == (["small", "tiny"], 200)
    assert states(team)["tiny"]["state"] == "stopped"
    before = outcome(post(gateway, chat(model="small")).json())

    with load(gateway, chat(), clients=2) as streams:
        team.command("models", "set", "tiny", "--default", "temperature=0", "--unset", "aliases", wait=False)
        assert settled(gateway, "tiny")["state"] == "ready"
        after = outcome(post(gateway, chat()).json())
    assert before != after
    assert [one for one in (stream.outcome for stream in streams) if one not in (before, after)] == []
    assert (listed(gateway), post(gateway, chat(model="small")).status_code) == (["tiny"], 404)

    running = [Stream(gateway, chat(1900)).started() for _ in range(2)]
    os.kill(pid := ready(team)[0].pid, signal.SIGSTOP)
    waiting = post(gateway, chat(), {"prefer": "respond-async"}).json()
    assert http.delete(f"{gateway.url}/v1/admin/models/tiny").status_code == 204
    os.kill(pid, signal.SIGCONT)
    assert (post(gateway, chat()).status_code, listed(gateway), states(team)) == (404, [], {})
    assert [stream.outcome[2] for stream in running] == [1900, 1900]
    assert http.get(gateway.url + waiting["url"]).json()["error"]["code"] == "model_not_found"
    wait_until(lambda: http.get(f"{gateway.url}/v1/fleet").json()["models"] == [])
    assert team.usage()["anyone", "tiny"][0] == len(streams) + 4
    assert "Traceback" not in machine.log


def test_a_change_that_cannot_load_leaves_the_old_worker_serving_and_a_failed_start_is_not_listed(team, tiny, tmp_path):
    gateway, machine = team.stack.gateway(), node(team)
    assert "There is no folder" in refused(team, "models", "add", str(tmp_path / "absent"))
    assert states(team) == {}
    assert "1 ready worker" in team.command("models", "add", str(tiny), replicas=1)
    [worker] = ready(team)
    before = states(team)["tiny"]["revision"]
    assert re.search("to 2048.*taken back", refused(team, "models", "set", "tiny", max_model_len=4096))
    assert (ready(team)[0].id, post(gateway, story()).status_code, listed(gateway)) == (worker.id, 200, ["tiny"])
    assert states(team)["tiny"]["revision"] == before
    team.command("models", "set", "tiny", source="./absent", wait=False)
    assert (settled(gateway, "tiny")["state"], ready(team)[0].id) == ("failed", worker.id)
    assert "There is no folder" in team.command("status")

    (broken := write_tiny(tmp_path / "broken") / "tokenizer.json").write_text("{")
    assert "has a mistake in line 1" in refused(team, "models", "add", str(broken.parent), chat_template="{% if %}")
    team.command("models", "add", str(broken.parent))
    assert "broken: not started yet" in team.command("status")
    reply = post(gateway, story(model="broken"))
    assert (reply.status_code, "broken failed to load" in reply.json()["error"]["message"]) == (503, True)
    wait_until(lambda: listed(gateway) == ["tiny"], 5)
    assert "broken" not in http.get(f"{gateway.url}/api/tags").text
    assert states(team)["broken"]["state"] == "failed"
    assert "Traceback" not in machine.log


def test_without_room_for_two_the_old_worker_stops_first_and_comes_back_if_the_new_one_fails(team, tiny):
    gateway, machine = team.stack.gateway(), node(team, max_memory="700MiB")
    team.command("models", "add", str(tiny), replicas=1)
    with load(gateway, story(tokens=300), clients=2) as streams:
        refused(team, "models", "set", "tiny", max_model_len=4096)
        wait_until(lambda: ready(team), 60)
    assert len({repr(stream.outcome) for stream in streams}) == 1
    assert machine.log.count("the old one stops first") == 1

    team.command("models", "add", str(tiny), name="second")
    reply = post(gateway, story(model="second"))
    assert (reply.status_code, "see --quantize, --max-memory" in reply.text) == (503, True)


def test_a_reply_survives_the_death_of_an_old_worker_that_was_finishing_it(team, tiny):
    gateway, machine = team.stack.gateway(), node(team, worker_ttl=60)
    team.command("models", "add", str(tiny), replicas=1)
    [old], expected = ready(team), outcome(post(gateway, chat(1000)).json())
    stream = Stream(gateway, chat(1000)).started()
    os.kill(old.pid, signal.SIGSTOP)
    team.command("models", "set", "tiny", system_prompt="Be brief.", wait=False)
    machine.wait_for_log("an old one finishes its replies")
    assert not stream.is_complete
    os.kill(old.pid, signal.SIGKILL)
    assert stream.outcome == expected
    assert "An old worker for tiny starts again" in machine.log
    wait_until(lambda: [one.fingerprint != old.fingerprint for one in team.stack.status().workers] == [True])


def test_a_model_whose_failure_has_passed_is_listed_again_without_a_request_and_a_key_is_not_told_the_cause(team, tiny):
    gateway, late = team.stack.gateway(api_keys="key"), team.stack.folder / "late"
    team.command("models", "add", str(late))
    node(team)
    reply = post(gateway, story(model="late"), bearer("key"))
    assert (reply.status_code, "late failed to load" in reply.text, str(late) in reply.text) == (503, True, False)
    assert (listed(gateway, bearer("key")), http.get(f"{gateway.url}/ready").status_code) == ([], 503)
    shutil.copytree(tiny, late)
    wait_until(lambda: listed(gateway, bearer("key")) == ["late"], 90)
    assert http.get(f"{gateway.url}/ready").status_code == 200


def test_a_node_leaves_alone_the_workers_that_no_notice_counts_and_is_seen_in_a_full_redis(team, tiny):
    worker, gateway = team.worker(worker_ttl=20), team.stack.gateway()
    node(team)
    assert "There is no folder" in refused(team, "models", "add", "./absent", name="tiny")
    assert (post(gateway, story()).status_code, worker.poll()) == (200, None)

    team.redis.client.hset(f"baton:{{tiny}}:worker:{ready(team)[0].id}", "node", "one-that-is-silent")
    team.command("models", "add", "./absent", name="tiny", replicas=2, wait=False)
    assert settled(gateway, "tiny")["state"] == "failed"
    with load(gateway, story(tokens=1)) as streams:
        wait_until(lambda: len(streams) > 100)
    assert ([stream.error for stream in streams if stream.error], listed(gateway)) == ([], ["tiny"])

    team.redis.client.config_set("maxmemory", 1)
    posted = team.redis.client.hvals("baton:nodes")
    wait_until(lambda: team.redis.client.hvals("baton:nodes") != posted, 5)


def test_as_many_models_stay_loaded_as_fit_and_ollamas_keep_alive_says_for_how_long(team, tiny):
    def loaded():
        return {model["name"]: model["expires_at"] for model in http.get(f"{gateway.url}/api/ps").json()["models"]}

    def ask(name, **fields):
        return http.post(f"{gateway.url}/api/generate", json={"model": name, "stream": False} | fields).json()

    gateway = team.stack.gateway()
    node(team, max_memory="1600MiB")
    for name in "abcd":
        team.command("models", "add", str(tiny), name=name, wait=False)
    for stream in [Stream(gateway, story(tokens=1, model=name)) for name in "abc"]:
        assert stream.outcome
    assert [post(gateway, story(tokens=1, model=name)).status_code for name in "bcad"] == [200] * 4
    assert loaded().keys() == {"a:latest", "c:latest", "d:latest"}

    assert ask("a", keep_alive="-1s")["done_reason"] == "load"
    wait_until(lambda: loaded()["a:latest"].startswith("2200"))
    assert not loaded()["c:latest"].startswith("2200")
    assert ask("c", keep_alive=0)["done_reason"] == "unload"
    assert ask("d", prompt="Hi", options={"num_predict": 2}, keep_alive="0.02m")["done"]
    wait_until(lambda: loaded().keys() == {"a:latest"}, 10)


def test_a_watched_folder_adds_changes_and_removes_and_a_bad_file_stops_nothing_else(team, tiny, tmp_path):
    def problems():
        return "".join(http.get(f"{gateway.url}/v1/fleet").json()["folders"][0]["problems"])

    (folder := tmp_path / "models").mkdir()
    (folder / "bad.yaml").write_text("baton: 1\nsorce: a/b\n")
    (file := folder / "tiny.yaml").write_text(text := f"baton: 1\nsource: {tiny}\nreplicas: 1\n")
    gateway, machine = team.stack.gateway(), node(team, models_dir=folder)
    assert "bad.yaml, line 2, sorce" in problems() and "sorce" in team.command("status")  # noqa: PT018
    assert post(gateway, chat(tokens=None)).json()["usage"]["completion_tokens"] > 3
    assert "edit or delete that file" in refused(team, "models", "remove", "tiny")

    for mistake in ("", "baton: 1\nsource: [", text + "aliases: [a, a]"):
        said = problems()
        file.write_text(mistake)
        wait_until(lambda said=said: "tiny.yaml" in problems() and problems() != said)
        assert (listed(gateway), post(gateway, chat(1)).status_code) == (["tiny"], 200)
    (folder / "a.yaml").write_text(text + "name: tiny\n")
    file.write_text(text + "defaults: {max_tokens: 3}\n")
    wait_until(lambda: post(gateway, chat(tokens=None)).json()["usage"]["completion_tokens"] == 3, 90)
    assert "both have a model called tiny" in problems()

    (folder / "a.yaml").unlink(), (folder / "bad.yaml").unlink()
    shutil.move(folder, tmp_path / "away")
    wait_until(lambda: "not a folder" in problems())
    assert listed(gateway) == ["tiny"]
    shutil.move(tmp_path / "away", folder)
    wait_until(lambda: not problems())
    file.unlink()
    wait_until(lambda: post(gateway, chat(1)).status_code == 404, 10)
    wait_until(lambda: not team.stack.status().workers)
    assert "restarting" not in machine.log
    changes = http.get(f"{gateway.url}/v1/admin/changes").json()["data"]
    assert [(one["action"], one["details"]) for one in changes][:2] == [
        ("model.remove", ""),
        ("model.change", "max_tokens=3"),
    ]
    assert all(one["who"].endswith(str(folder)) for one in changes)


def test_a_worker_started_by_hand_takes_the_definition_follows_it_and_says_where_it_differs(team, tiny):
    def tokens():
        return post(gateway, chat(tokens=None)).json()["usage"]["completion_tokens"]

    gateway = team.stack.gateway()
    said = team.command("models", "add", str(tiny), "--default=max_tokens=3", name="tiny", aliases="small")
    assert "No node is running" in said
    worker = team.stack.baton("worker", "small", redis_url=team.stack.redis_url, max_model_len=512, **QUICK)
    assert tokens() == 3
    wait_until(lambda: "differs from the definition: --max-model-len is 512, not unset." in team.command("status"))
    assert "--max-model-len is 512, not unset" in worker.log

    with load(gateway, story(tokens=300), clients=1) as streams:
        team.command("models", "set", "tiny", default="max_tokens=5", wait=False)
        wait_until(lambda: tokens() == 5, 90)
    assert len({repr(stream.outcome) for stream in streams}) == 1
    assert "There is no folder" in refused(team, "models", "set", "tiny", source="./absent")
    assert (tokens(), ready(team)[0].pid) == (5, worker.pid)
    team.command("models", "remove", "tiny")
    assert worker.wait() == 0
    assert "tiny has been removed" in refused(team, "worker", "tiny")

    team.worker()
    assert (listed(gateway), states(team)["tiny"]["source"]) == (["tiny"], None)


def test_a_change_that_a_workers_own_flags_rule_out_fails_with_the_cause(team, tiny):
    team.command("models", "add", str(tiny))
    worker = team.stack.baton("worker", "tiny", redis_url=team.stack.redis_url, aliases="x", **QUICK)
    team.stack.wait_until_ready(worker)
    assert "a name of their own" in refused(team, "models", "set", "tiny", lora="x=org/adapter")


def test_a_reply_whose_worker_dies_after_a_removal_is_told_so_at_once(team):
    worker, gateway = team.slow_worker(), team.stack.gateway(job_ttl=1)
    stream = Stream(gateway, story(tokens=1000)).started()
    team.command("models", "remove", "tiny")
    worker.kill()
    assert stream.error["code"] == "model_not_found"


def test_definitions_come_back_to_a_redis_that_has_lost_its_data(team, tiny):
    team.command("models", "add", str(tiny), system_prompt="Be brief.")
    before = states(team)
    node(team)
    team.redis.client.flushall()
    wait_until(lambda: states(team) == before)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("add {tiny}", "tiny is already defined"),
        ("add {tiny} --name b --aliases small", "The name small belongs to the model tiny"),
        ("add {tiny} --name b --replicas -1", "--replicas is '-1', but input should be greater"),
        ("set tiny --default temperature=hot", "--default temperature is 'hot'"),
        ("add {tiny} --name SMALL:latest", "The name small belongs to the model tiny"),
        ("set tiny", "Say what to change"),
        ("set tiny --default temperature=9", "temperature may be 2 at most"),
        ("set tiny --default heat=1", "for one of temperature"),
        ("set tiny --unset quantise", "Did you mean quantize?"),
        ("set tiny --chat-template absent.jinja", "absent.jinja cannot be read"),
        ("set tinny --replicas 1", "Did you mean tiny?"),
        ("remove small", "an alias or an adapter of tiny"),
        ("remove absent", "There is no model 'absent'"),
    ],
)
def test_a_mistake_gets_its_cause_and_changes_nothing(team, tiny, words, cause):
    team.command("models", "add", str(tiny), aliases="small")
    before = json.dumps(team.redis.client.hgetall("baton:definitions"))
    assert cause in refused(team, "models", *words.format(tiny=tiny).split())
    assert json.dumps(team.redis.client.hgetall("baton:definitions")) == before
