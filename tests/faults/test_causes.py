"""Whatever is wrong with Redis is called by its name: to the client, once in the log, and by the doctor."""

import asyncio
import resource
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest
import redis
import trustme

from bench.harness.processes import wait_until
from cli.commands.doctor import _redis
from cli.connection import with_link
from cli.embedded_redis import free_port
from shared.api_keys import hashed
from shared.errors import FatalError
from shared.redis.link import Link, RedisUnavailableError, ScriptError
from shared.redis.names import API_KEYS, OPEN_BATCHES, batch_keys
from shared.redis.scripts import Script
from shared.redis.url import RedisUrl
from shared.settings import RedisSettings
from shared.system.tasks import Background
from tests.api.batches.test_batches import line, submit, wait_for
from tests.client import http, post, story
from tests.faults.conftest import KINDS
from tests.faults.test_workers import start
from tests.team import Team, bearer

USER = "user ada on >hunter2 ~baton:* &baton:* +@all -@dangerous +info"


def as_user(server):
    return f"redis://ada:hunter2@127.0.0.1:{server.port}"


def doctor(url, verdict="FAIL"):
    return " ".join(text for found, text in _redis(RedisSettings(redis_url=url)) if found == verdict)


@contextmanager
def full_disk(server):
    process = psutil.Process(server.process.pid)
    before = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    wait_until(lambda: server.client.info()["aof_last_write_status"] == "err")
    yield
    process.rlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def busy(server):
    def loop():
        with suppress(redis.ResponseError):
            server.client.eval("while true do end", 0)

    def is_busy():
        try:
            server.client.exists("any")
        except redis.ResponseError:
            return True

    server.client.config_set("busy-reply-threshold", 50)
    (thread := threading.Thread(target=loop, daemon=True)).start()
    wait_until(is_busy)
    yield
    server.client.script_kill()
    thread.join()


def between(begin, end):
    @contextmanager
    def condition(server):
        server.client.execute_command(*begin.format(port=free_port()).split())
        yield
        server.client.execute_command(*end.split())

    return condition


CONDITIONS = {
    "MISCONF": full_disk,
    "NOREPLICAS": between("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
    "READONLY": between("REPLICAOF 127.0.0.1 {port}", "REPLICAOF NO ONE"),
    "BUSY": busy,
    "run TIME": between("ACL SETUSER ada -time", "ACL SETUSER ada +time"),
    "use a key": between("ACL SETUSER ada resetkeys", "ACL SETUSER ada ~baton:*"),
}


@pytest.mark.parametrize("cause", CONDITIONS)
def test_a_refusal_is_named_logged_once_and_waited_out_by_running_replies(fleet, tmp_path, cause):
    server = fleet.stack.redis("--appendonly", "yes", config=USER)
    # With this signal ignored, a limit on a file's size fails a write just as a full disk does.
    (wrapper := tmp_path / "server").write_text(f'#!/bin/sh\ntrap "" XFSZ\nexec {server.program} "$@"')
    wrapper.chmod(0o700)
    server.stop(keep_data=False)
    server.program = wrapper
    server.start()
    fleet.stack.redis_url = as_user(server)
    gateway, worker = fleet.gateway(), fleet.worker()
    streams = start(gateway, KINDS[:2])

    with CONDITIONS[cause](server):
        for _ in range(3):
            refused = post(gateway, story())
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "redis_unavailable")
            assert cause in refused.text
            assert not any(private in refused.text for private in ("ada", "hunter2", "127.0.0.1", "baton:"))
        worker.wait_for_log(cause)
        assert {"run TIME": "TIME", "use a key": "NOPERM"}.get(cause, cause) in doctor(as_user(server))
    fleet.assert_whole(streams, KINDS[:2])
    for log in (gateway.process.log, worker.log):
        assert sum(cause in text for text in log.splitlines()) == 1
        assert "is unavailable" not in log


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
@pytest.mark.parametrize("is_idle", [False, True])
def test_a_demotion_that_ends_a_blocked_read_is_not_taken_for_an_outage(stack, caplog, program, is_idle):
    """Redis answers such a read with an error and then closes its connection, which the next command must not get."""
    server = stack.redis(program=program)
    proxy = stack.proxy(server.port)
    proxy.withholds_closes = True

    async def demote():
        link = Link(proxy.url)
        read = asyncio.create_task(link.call("XREAD", "BLOCK", 0, "STREAMS", "jobs", "$"))
        await asyncio.to_thread(wait_until, lambda: server.client.info("clients")["blocked_clients"])
        if not is_idle:
            await link.call("PING")
        with CONDITIONS["READONLY"](server):
            with pytest.raises(RedisUnavailableError, match="failing over"):
                await read
            with pytest.raises(RedisUnavailableError, match="READONLY"):
                await link.call("SET", "key", "value")
        await link.close()

    asyncio.run(demote())
    assert (caplog.text.count("READONLY"), "is unavailable" in caplog.text) == (1, False)


def test_a_server_that_is_loading_says_so(stack):
    server = stack.redis(config="key-load-delay 100000\nloading-process-events-interval-bytes 1024\nrdbcompression no")
    server.client.mset({str(number): "x" * 2000 for number in range(600)})
    server.stop(keep_data=True)
    stack.run(
        [
            str(server.program),
            str(stack.folder / f"redis-{server.port}/redis.conf"),
            "--dir",
            str(stack.folder / f"redis-{server.port}"),
        ]
    )
    wait_until(lambda: "LOADING" in doctor(server.url))


def test_a_key_of_the_wrong_type_is_named_in_the_log_and_by_the_doctor_but_not_to_the_client(fleet):
    gateway, _ = fleet.gateway(), fleet.worker()
    assert post(gateway, story(tokens=1)).is_success
    assert doctor(fleet.redis.url) == ""
    fleet.redis.client.set("baton:{tiny}:waiting", "text")
    for _ in range(3):
        refused = post(gateway, story())
        assert (refused.status_code, "WRONGTYPE" in refused.text, "baton:" in refused.text) == (500, True, False)
    assert gateway.process.log.count("WRONGTYPE") == 1
    assert "baton:{tiny}:waiting is a string, and must be a zset" in doctor(fleet.redis.url)


async def test_a_lua_error_is_logged_once_by_all_of_a_processs_links_and_the_doctor_counts_it(stack, caplog):
    server = stack.redis()
    for link in (Link(server.url), Link(server.url)):
        with pytest.raises(ScriptError, match="arithmetic"):
            await Script("return nil + 1").run(link, [], {})
        await link.close()
    assert caplog.text.count("arithmetic") == 1
    assert "Scripts have failed 2 times" in await asyncio.to_thread(doctor, server.url, "note")


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_the_doctor_lists_the_commands_that_a_user_lacks_and_passes_the_manuals_user(stack, program):
    server = stack.redis(program=program, config=USER)
    assert (doctor(as_user(server)), "may not" in doctor(as_user(server), "note")) == ("", False)
    server.client.execute_command("ACL SETUSER ada -xack -xgroup|create -unlink resetchannels")
    assert "may not run UNLINK, XACK, XGROUP CREATE (NOPERM)" in doctor(as_user(server))
    assert "may not PUBLISH, SUBSCRIBE" in doctor(as_user(server), "note")
    assert server.client.keys() == []


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("-time", "scripts, which call TIME"),
        ("-eval", "scripts, which need EVAL"),
        ("-evalsha", "scripts, which need EVAL"),
        ("resetkeys ~baton:{probe}:declared", "scripts, which use keys that they have not declared"),
        ("-info", "user run INFO"),
    ],
)
def test_a_server_that_cannot_run_our_scripts_is_refused_at_start_with_the_reason(stack, tiny, rules, cause):
    url = as_user(stack.redis(config=f"{USER} {rules}"))
    commands = [["api", "--port=0"], ["worker", str(tiny)], ["batch-worker"], ["up", str(tiny), "--port=0"]]
    for command in commands if rules == "-time" else commands[:1]:
        process = stack.baton(*command, redis_url=url)
        assert process.wait() != 0
        assert cause in process.log.splitlines()[-1]
        assert not any(word in process.log for word in ("Traceback", "hunter2", "credentials"))
    assert cause in doctor(url)


def test_a_full_server_is_not_refused_and_a_short_command_tries_no_script(stack):
    server = stack.redis("--maxmemory", "1")
    assert stack.baton("keys", "list", redis_url=server.url).wait() == 0
    assert "cmdstat_eval" not in server.client.info("commandstats")
    assert http.get(f"{stack.gateway().url}/v1/models").is_success


def test_an_entry_that_does_not_decode_stops_no_revocation_and_is_reported(stack, tiny):
    team = Team(stack, tiny)
    gateway = stack.gateway(auth=True)
    team.redis.client.hset(API_KEYS, mapping={hashed("bad"): '{"id": 1}', b"\xff": b"\xff"})
    secret = team.key("ada", gateway)
    team.command("keys", "revoke", "ada")
    wait_until(lambda: http.get(f"{gateway.url}/v1/models", headers=bearer(secret)).status_code == 401)
    said = f"entry {hashed('bad')[:16]} of baton:keys does not decode"
    assert gateway.process.log.count(said) == 1
    assert said in team.command("keys", "list")
    assert said in doctor(team.redis.url)
    team.command("keys", "revoke", hashed("bad")[:16])
    assert said not in doctor(team.redis.url)


def test_a_batch_worker_outlives_a_damaged_batch_and_a_damaged_queue_and_says_so_once(stack, tiny):
    team = Team(stack, tiny)
    client, server = team.client(stack.gateway()), team.redis.client
    server.zadd(OPEN_BATCHES, {"batch_a": 1, "batch_b": 2})
    server.set(batch_keys("batch_a")[0], "text")
    server.hset(batch_keys("batch_b")[0], "no", "status")
    server.set("rq:queue:baton-batch-runs", "text")
    _, batch_worker, batch = team.worker(), team.batch_worker(), submit(client, [line(0)])
    batch_worker.wait_for_log(r"rq:\* holds the wrong type")
    server.delete("rq:queue:baton-batch-runs")
    assert wait_for(client, batch).status == "completed"
    assert [batch_worker.log.count(f"Batch batch_{name} is damaged") for name in "ab"] == [1, 1]


async def test_a_background_task_outlives_a_cancellation_that_was_not_its_own_and_repeats_no_traceback(caplog):
    runs, background = asyncio.Queue(), Background()

    async def work():
        runs.put_nowait(None)
        (awaited := asyncio.Future()).cancel()
        await awaited

    background.repeat(work, pause=0)
    async with asyncio.timeout(30):
        for _ in range(3):
            await runs.get()
    await background.close()
    assert caplog.text.count("The background task") == 1


def test_a_tls_cluster_that_announces_an_address_that_its_certificate_lacks_says_so(stack, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    config = f"""
        tls-port {port}
        tls-cert-file {tmp_path}/server.pem
        tls-key-file {tmp_path}/server.pem
        tls-ca-cert-file {tmp_path}/ca.pem
        tls-auth-clients no
        tls-cluster yes
        cluster-enabled yes
        cluster-port {free_port()}
        cluster-announce-ip 127.0.0.1
    """
    node = stack.redis(config=config)
    node.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    for scheme in ("rediss+cluster", "valkeys"):
        url = f"{scheme}://localhost:{port}?ssl_ca_certs={tmp_path}/ca.pem"
        assert "announces the address 127.0.0.1, which its TLS certificate lacks" in doctor(url)
        with pytest.raises(FatalError, match="announces the address"):
            with_link(url, lambda link: link.call("PING"))
    assert "cannot be verified" in doctor(f"rediss://localhost:{port}")


def test_valkey_urls_are_redis_urls_and_ssl_false_is_no_tls(stack):
    for rest in (
        "://h:1/2",
        "s://u:p@h",
        "+sentinel://a,b/main",
        "s+sentinel://a/main",
        "+cluster://a,b",
        "s+cluster://a",
    ):
        assert RedisUrl.parse(f"valkey{rest}") == RedisUrl.parse(f"redis{rest}")
    port = stack.redis().port
    assert with_link(f"valkey://127.0.0.1:{port}?ssl=False&ssl_cert_reqs=none", lambda link: link.call("PING"))
    assert all(RedisUrl.parse(url).options["ssl"] for url in ("redis://h?ssl=true", "rediss://h?ssl=false"))
