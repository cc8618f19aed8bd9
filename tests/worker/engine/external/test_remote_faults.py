"""Who pays when a vLLM or SGLang server fails: one request for its own error, and no request for the server's."""

import signal
import time
from contextlib import closing

import pytest

from bench.harness.processes import Process, wait_until
from tests.client import Stream, post, story
from tests.worker.engine.external.stand_ins import Fault, StandIn, letters, serve_until_killed
from tests.worker.support import job_of, load, run_jobs
from worker.engine.external import health
from worker.engine.protocol import Request

each_server = pytest.mark.parametrize("owner", ["vllm", "sglang"])


def worker_for(stack, tiny, url, **settings):
    return stack.worker(tiny, engine_url=url, engine_api_key="key", **settings)


def engine_for(tiny, server, **settings):
    return load(tiny, engine_url=server.url, engine_api_key="key", max_model_len=None, **settings)


@each_server
def test_one_requests_error_ends_it_alone_and_names_the_cause(stack, tiny, owner):
    with StandIn(owner, context=100_000) as server:
        stack.redis()
        worker, gateway = worker_for(stack, tiny, server.url), stack.gateway()
        # With a penalty, SGLang too is asked only once, so a second request would show a disturbance.
        bystanders = [Stream(gateway, story(f"{name}z", 50_000, presence_penalty=1)).started() for name in "12"]
        server.faults = {"r": Fault(400), "f": Fault(500), "m": Fault(500, at=6), "d": Fault(None)}

        refused = post(gateway, story("rz", 9, n=2))
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "invalid_request")
        assert "A scripted fault" in refused.json()["error"]["message"]
        assert "A scripted fault" in Stream(gateway, story("rz", 9)).error["message"]
        for prompt in ("fz", "dz"):
            failed = post(gateway, story(prompt, 9))
            assert (failed.status_code, failed.json()["error"]["code"]) == (500, "generation_failed")
        midway = Stream(gateway, story("mz", 9))
        assert (midway.error["code"], "A scripted fault" in midway.error["message"]) == ("generation_failed", True)
        assert "".join(event["choices"][0]["text"] for event in midway.events[:-1]) == "abcd"

        for stream in bystanders:
            stream.started(len(stream.events) + 3)
        assert [server.requests_for(name) for name in "12"] == [1, 1]
        assert "retried one at a time" not in worker.log
        wait_until(lambda: server.streams == 2, what="the failed requests' connections to close")


@each_server
@pytest.mark.parametrize(
    "fault",
    [(None, 6, 1), (500, 6, 2), (503, 0, 4), (429, 0, 4)],
    ids=["a dropped connection", "a passing error", "a full queue", "a rate limit"],
)
def test_a_reply_goes_on_after_trouble_that_passes(tiny, owner, fault):
    with StandIn(owner, pause=0) as server, closing((model := engine_for(tiny, server)).engine):
        server.faults["p"] = Fault(*fault)
        assert run_jobs(model, job_of(prompts=["pz"]))[0].text == letters(12)
        assert server.faults["p"].times == 0


@each_server
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_jobs_move_when_their_server_dies_or_hangs(stack, tiny, owner, number):
    process = Process.fork(serve_until_killed, (owner, {"pause": 0.05}), stack.folder / "server.log")
    stack.callback(process.kill)
    with StandIn(owner) as spare:
        stack.redis()
        first = worker_for(stack, tiny, process.wait_for_log(r"Listening at (\S+)\n")[1], hang_timeout=1)
        gateway = stack.gateway()
        streams = [Stream(gateway, story("z", 150)).started() for _ in range(3)]
        process.signal(number)
        assert first.wait() == 1
        assert "The model cannot generate: The " in first.log
        worker_for(stack, tiny, spare.url)
        assert [stream.outcome for stream in streams] == [([(letters(150), "length")], 1, 150)] * 3


@pytest.mark.parametrize(("owner", "status"), [("vllm", 500), ("vllm", 404), ("sglang", 400)])
def test_a_lone_job_moves_when_its_server_passes_its_health_check_but_fails_every_request(stack, tiny, owner, status):
    with StandIn(owner, pause=0.05) as broken, StandIn(owner) as spare:
        stack.redis()
        first, gateway = worker_for(stack, tiny, broken.url), stack.gateway()
        stream = Stream(gateway, story("z", 150)).started()
        broken.faults[""] = Fault(status)
        assert first.wait() == 1
        assert f"status {status}, A scripted fault" in first.log
        worker_for(stack, tiny, spare.url)
        assert stream.outcome == ([(letters(150), "length")], 1, 150)


def test_a_worker_waits_out_sglangs_warm_up_and_its_slow_health_check(stack, tiny):
    with StandIn("sglang", is_well=False) as server:
        stack.redis()
        worker, gateway = worker_for(stack, tiny, server.url, hang_timeout=1, wait=False), stack.gateway()
        worker.wait_for_log("status 503 from /health")
        wait_until(lambda: server.checks > 8, what="a warm-up that outlasts --hang-timeout")
        assert not server.bodies
        server.is_well = True
        stack.wait_until_ready(worker)

        server.is_stuck, checks = True, server.checks
        stream = Stream(gateway, story("z", 5))
        wait_until(lambda: server.checks > checks + 4, what="a wait for the first token that outlasts --hang-timeout")
        server.is_stuck = False
        assert stream.outcome == ([(letters(5), "length")], 1, 5)
        assert worker.poll() is None


def step_until(engine, condition):
    outputs, deadline = [], time.monotonic() + 30
    while not condition(outputs):
        assert time.monotonic() < deadline
        outputs += engine.step()
    return outputs


def test_a_fault_clears_once_its_cause_has_passed(tiny):
    with StandIn("vllm") as server, closing(engine := engine_for(tiny, server, hang_timeout=1).engine):
        server.is_well = False
        assert "has stopped answering" in wait_until(lambda: engine.fault)
        server.is_well = True
        wait_until(lambda: not engine.fault)

        server.key = "another"
        engine.add(Request("innocent", [1]))
        assert not step_until(engine, lambda _: engine.fault)
        assert "status 401" in engine.fault
        server.key = "key"
        assert step_until(engine, bool)[0].tokens
        assert not engine.fault


def test_a_server_that_passes_its_health_check_but_makes_no_token_is_at_fault(tiny, monkeypatch):
    monkeypatch.setattr(health, "LONGEST_SILENCE", 1)
    with StandIn("vllm") as server, closing(engine := engine_for(tiny, server).engine):
        checks = server.checks
        wait_until(lambda: server.checks > checks + 8, what="an idle spell, which is no stall")
        assert not engine.fault
        server.is_stuck = True
        engine.add(Request("innocent", [1]))
        assert not step_until(engine, lambda _: engine.fault)
        assert "has made no token" in engine.fault


class BrokenConstraint:
    def __init__(self, fails_at_once):
        self.fails_at_once = fails_at_once

    def count_allowed(self, tokens):
        return self.allowed(tokens) if self.fails_at_once else 0

    def allowed(self, after):
        raise ValueError("the grammar is too complex")


@pytest.mark.parametrize("fails_at_once", [True, False])
def test_a_constraint_that_raises_ends_its_own_request_alone(tiny, fails_at_once):
    with StandIn("vllm") as server, closing(engine := engine_for(tiny, server).engine):
        engine.add(Request("sound", [1]))
        engine.add(Request("broken", [2], constraint=BrokenConstraint(fails_at_once)))
        outputs = step_until(engine, lambda outputs: len({output.id for output in outputs}) == 2)
        [failed] = [output for output in outputs if output.error]
        assert (failed.id, "too complex" in failed.error.message) == ("broken", True)
