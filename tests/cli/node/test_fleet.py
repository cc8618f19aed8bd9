"""Several nodes, and a fleet that is changed under load."""

import asyncio
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from bench.harness.checkpoints import write_tiny
from bench.harness.processes import wait_until
from cli.leases import take_lease
from shared.redis.link import Link
from tests.cli.node.support import QUICK, chat, listed, load, node, ready, settled
from tests.client import Stream, http, outcome, post, story
from tests.team import bearer


def test_twenty_changes_to_models_and_keys_under_load_leave_every_reply_whole(team, tiny, tmp_path):
    def change(method, path, **body):
        reply = http.request(method, f"{gateway.url}/v1/admin/{path}", json=body or None, headers=admin)
        assert reply.is_success, reply.text
        return reply

    def roll(**body):
        change("PATCH", "models/tiny", **body)
        assert settled(gateway, "tiny", admin)["state"] == "ready"
        versions.append(outcome(post(gateway, chat(), admin).json()))

    gateway, other = team.stack.gateway(auth=True, model_sources=tmp_path), write_tiny(tmp_path / "other", seed=1)
    admin, user = bearer(team.key("ops", gateway, admin=True)), bearer(team.key("ada", gateway))
    machine = node(team, drain_timeout=0)
    team.command("models", "add", str(tiny), replicas=1)
    versions, before = [outcome(post(gateway, chat(), admin).json())], team.redis.client.xlen("baton:changes")

    with load(gateway, chat(), headers=lambda: user) as streams:
        change("PUT", "models/other", source=str(other))
        change("PATCH", "keys/ada", requests_per_minute=100_000, priority=1)
        roll(system_prompt="Be brief.")
        user = bearer(change("POST", "keys/ada/rotate").json()["secret"])
        change("POST", "keys", name="bob")
        change("PATCH", "models/other", aliases=["another"])
        change("PATCH", "keys/ada", models=["tiny"], tokens_per_day=10**9)
        change("DELETE", "models/other")
        change("PATCH", "models/tiny", replicas=2)
        assert settled(gateway, "tiny", admin)["ready_workers"] == 2
        change("PATCH", "models/tiny", replicas=1)
        team.command("keys", "edit", "ada", expires="1d")
        change("DELETE", "keys/bob")
        change("PATCH", "models/tiny", worker={"max_model_len": 1024})  # The next change overtakes this one.
        roll(source=str(other))
        team.command("models", "add", str(tiny), name="third", wait=False)
        user = bearer(change("POST", "keys/ada/rotate").json()["secret"])
        team.command("models", "remove", "third")
        team.command("keys", "edit", "ada", concurrency=8)
        roll(system_prompt=None, defaults={"top_k": 3})
        change("PATCH", "keys/ada", requests_per_minute=None)

    assert team.redis.client.xlen("baton:changes") - before == 20
    assert len(set(map(repr, versions))) == 4
    assert set(map(repr, versions[:3])) <= {repr(stream.outcome) for stream in streams} <= set(map(repr, versions))
    assert team.usage()["ada", "tiny"][::2] == (len(streams), 300 * len(streams))
    assert "Traceback" not in machine.log + gateway.process.log
    assert re.search(r"key ops \(\w+\): model.change 'tiny' 'system_prompt'", gateway.process.log)


async def test_the_lease_to_start_a_worker_has_one_holder_and_lapses_by_itself(stack):
    link = Link((redis := stack.redis()).url)
    holders = await asyncio.gather(*(take_lease(link, "starting", name) for name in "abcd"))
    await link.close()
    assert (holders.count(True), redis.client.pttl("starting") != -1) == (1, True)


def test_two_nodes_start_one_worker_for_a_request_share_the_replicas_and_survive_the_death_of_one(team, tiny):
    gateway, machines = team.stack.gateway(), [node(team, worker_ttl=2) for _ in "ab"]
    team.command("models", "add", str(tiny))
    expected = outcome(post(gateway, story(tokens=1500)).json())
    assert len(team.stack.status().workers) == 1
    assert "2 ready workers" in team.command("models", "set", "tiny", replicas=2)
    assert len({worker.node for worker in team.stack.status().workers}) == 2

    streams = [Stream(gateway, story(tokens=1500)).started() for _ in range(2)]
    holder = max(ready(team), key=lambda worker: worker.running)
    [victim] = [machine for machine in machines if holder.node in machine.log]
    victim.kill()
    assert [stream.outcome for stream in streams] == [expected] * 2
    assert team.stack.status().totals["takeovers"] >= 1
    wait_until(lambda: [worker.node != holder.node for worker in ready(team)] == [True, True], 90)

    [survivor] = [machine for machine in machines if machine is not victim]
    workers = psutil.Process(survivor.pid).children()
    survivor.signal(signal.SIGTERM)
    assert (survivor.wait(), [one for one in workers if one.is_running()]) == (0, [])
    assert http.get(f"{gateway.url}/ready").status_code == 503


class Machine:
    """A network namespace, which has no link to any but its like."""

    def __init__(self, stack):
        self.pid = stack.run(["unshare", "--net", "sleep", "600"]).pid
        self._file = Path(f"/proc/{self.pid}/ns/net")
        wait_until(lambda: self._file.readlink() != Path("/proc/self/ns/net").readlink())
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run(["nsenter", f"--net={self._file}", "ip", *words.split()], check=True)

    @contextmanager
    def entered(self):
        """For this thread, and the threads and processes that it starts."""
        setns = ctypes.CDLL(None).setns
        with Path("/proc/thread-self/ns/net").open() as before, self._file.open() as own:
            assert setns(own.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(before.fileno(), 0) == 0


@pytest.fixture
def machines(stack):
    has_tools = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    if not has_tools or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("network namespaces need root, and iproute2")
    first, second = Machine(stack), Machine(stack)
    first.ip(f"link add name eth0 type veth peer name eth0 netns {second.pid}")
    for number, machine in enumerate((first, second), 1):
        machine.ip(f"address add 10.9.0.{number}/24 dev eth0")
        machine.ip("link set eth0 up")
    return first, second


def test_a_second_machine_joins_with_the_printed_line_and_a_partition_loses_no_reply(stack, machines, tiny):
    def workers():
        [model] = http.get(f"{gateway.url}/v1/fleet").json()["models"]
        return [worker for worker in model["workers"] if worker["state"] == "ready"]

    def afar():
        return [worker for worker in workers() if worker["node"] == joined]

    first, second = machines
    gateway, own = SimpleNamespace(url="http://127.0.0.1:8000"), QUICK | {"worker_ttl": 2, "max_batch": 1}
    environment = {f"BATON_{name.upper()}": str(value) for name, value in own.items()}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with first.entered():
        flags = {"share": True, "host": "0.0.0.0", "data_dir": stack.folder / "data", "max_model_len": 2000}
        up = stack.baton("up", str(tiny), forked=False, **own | flags)
        line = up.wait_for_log(r"  (BATON_REDIS_URL=redis://:(\w+)@10.9.0.1:6379 baton node)")
    assert not any(line[2] in " ".join(child.cmdline()) for child in psutil.Process(up.pid).children())
    with second.entered():
        stranger = stack.baton("status", forked=False, redis_url="redis://10.9.0.1:6379")
        assert (stranger.wait(), "refused the URL's credentials" in stranger.log) == (1, True)
        for headers in ({}, {"host": "localhost:8000"}):
            assert http.get("http://10.9.0.1:8000/v1/admin/models", headers=headers).status_code == 403
        joined = stack.run(["bash", "-c", line[1]], environment).wait_for_log(r"Joined as (\S+)\. .*: tiny")[1]

    with first.entered():
        body = story(tokens=800)
        expected = outcome(post(gateway, body).json())
        assert http.patch(f"{gateway.url}/v1/admin/models/tiny", json={"replicas": 2}).is_success
        [worker] = wait_until(afar, 90)
        assert (worker["context_length"], worker["differences"]) == (2000, None)
        assert len({one["fingerprint"] for one in workers()}) == 1

        streams = [Stream(gateway, body).started() for _ in range(2)]
        assert afar()[0]["running"] == 1
        second.ip("link set eth0 down")
        assert [stream.outcome for stream in streams] == [expected] * 2
        wait_until(lambda: len(workers()) == 2 and not afar(), 90)

        second.ip("link set eth0 up")
        wait_until(lambda: len(workers()) == 2 and afar(), 90)
        assert [stream.outcome for stream in [Stream(gateway, body) for _ in range(2)]] == [expected] * 2
        [usage] = http.get(f"{gateway.url}/v1/fleet").json()["models"]
        assert (usage["totals"]["completion_tokens"], listed(gateway)) == (5 * 800, ["tiny"])

        up.signal(signal.SIGINT)
        assert up.wait() == 0
        assert stack.baton("up", str(tiny), forked=False, **own | flags).wait_for_log(re.escape(line[1]))
