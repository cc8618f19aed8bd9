"""Metrics, logs, the live table and the doctor."""

import json
import signal

from prometheus_client.parser import text_string_to_metric_families

from bench.harness.processes import BATON, wait_until
from cli.embedded_redis import free_port
from tests.client import Stream, http, post, story
from tests.team import bearer


def metrics(gateway):
    families = text_string_to_metric_families(http.get(f"{gateway.url}/metrics").text)
    return {
        " ".join(
            [sample.name.removeprefix("baton_"), *(v for k, v in sample.labels.items() if k != "model")]
        ): sample.value
        for family in families
        for sample in family.samples
    }


def test_every_gateway_gives_the_whole_fleets_metrics(team):
    victim, first, second = team.slow_worker(max_batch=1), team.stack.gateway(), team.stack.gateway()
    prompt = "a long prompt " * 10
    streams = [Stream(first, story(prompt, 100)).started(), Stream(second, story(prompt, 5))]
    # The queue is read as it stands, but pages are reported by the worker's next heartbeat.
    busy = wait_until(lambda: (now := metrics(first))["oldest_wait_seconds"] > 0 and now["kv_pages_used"] > 0 and now)
    assert (busy["jobs_running"], busy["jobs_waiting"], busy["workers ready"]) == (1, 1, 1)
    assert 0 < busy["kv_pages_used"] < busy["kv_pages"]
    victim.kill()
    wait_until(lambda: not team.stack.status().workers)
    team.slow_worker(max_batch=1)
    prompt_tokens = sum(stream.outcome[1] for stream in streams)
    for gateway in (first, second):
        post(gateway, story(model="none"))

    wait_until(lambda: metrics(first).get("error_responses_total model_not_found") == 2, 5)
    idle = metrics(first)
    expected = {"prompt_tokens_total": prompt_tokens, "completion_tokens_total": 105, "takeovers_total": 1}
    expected |= {"first_token_seconds_count": 2, "jobs_ended_total completed": 2, "jobs_running": 0}
    assert {name: idle[name] for name in expected} == expected
    assert 95 < idle["between_tokens_seconds_count"] <= 103
    cached = post(second, story(prompt, 1)).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert metrics(first)["cached_tokens_total"] - idle["cached_tokens_total"] == cached > 0
    wait_until(lambda: metrics(first) == metrics(second), 5)


def test_logs_carry_the_requests_id_across_processes_and_no_prompt_or_secret(team, tiny):
    options = {"log_format": "json", "log_level": "debug"}
    worker = team.stack.baton("worker", str(tiny), redis_url=team.stack.redis_url, **options)
    worker.wait_for_log("Serving")
    gateway = team.stack.gateway(api_keys="hunter2", **options)
    job_id = post(gateway, story("my diary", 2), bearer("hunter2")).headers["x-request-id"]
    post(gateway, story("my diary", top_p="my diary"), bearer("hunter2"))
    post(gateway, story("my diary"), bearer("hunter3"))
    for process in (worker, gateway.process):
        process.wait_for_log(job_id)
        lines = [json.loads(line) for line in process.log.splitlines()]
        assert job_id in [line.get("request_id") for line in lines]
        assert ("diary" in process.log, "hunter" in process.log) == (False, False)


def test_the_live_table_follows_the_fleet(team):
    team.worker()
    words = ["status", "--watch", f"--redis-url={team.stack.redis_url}"]
    watch = team.stack.run([*BATON, *words], {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "160"})
    watch.wait_for_log("tiny", 20)
    team.worker(name="second")
    watch.wait_for_log("second", 5)
    watch.signal(signal.SIGINT)
    assert (watch.wait() in (0, 130), "Traceback" in watch.log) == (True, False)


def test_the_doctor_says_what_to_do(team):
    report = team.command("doctor")
    assert [line.split()[1] for line in report.splitlines()] == ["Redis", "Device", "Compiler", "Memory"]
    team.redis.client.config_set("maxmemory-policy", "allkeys-lru")
    for url, advice in [(team.redis.url, "Set it to noeviction"), (f"redis://127.0.0.1:{free_port()}", "FAIL  Redis")]:
        doctor = team.stack.baton("doctor", redis_url=url)
        assert (doctor.wait(), advice in doctor.log) == (1, True)
