"""What has been acknowledged outlives a planned failover, and a replica in trouble stops nothing."""

import asyncio
import signal
from contextlib import asynccontextmanager, suppress

import openai
import pytest

from api.batches.files import Files
from api.batches.store import Batches
from bench.harness.processes import wait_until
from cli.embedded_redis import free_port
from shared.api_keys import ANYONE, hashed, new_key, write_key
from shared.chunks import Tally
from shared.redis.link import Link, RedisUnavailableError
from shared.redis.names import API_KEYS, batch_keys, file_keys
from shared.redis.subscriber import Subscriber
from tests.api.batches.test_batches import line, results, submit, wait_for
from tests.faults.conftest import KINDS
from tests.faults.test_causes import doctor
from tests.faults.test_workers import start


def add_replica(stack, master):
    replica = stack.redis(config=f"replicaof 127.0.0.1 {master.port}")
    wait_until(lambda: replica.client.info()["master_link_status"] == "up")
    wait_until(lambda: master.client.set("baton:sign", 1) and replica.client.exists("baton:sign"))
    return replica


def watch(stack, master, replicas, count=1):
    """Sentinels that are ready to fail over. The fleet's URL names them all."""
    # In the end they would demote the old master and close its connections. A switch must be followed without that.
    master.client.execute_command("ACL SETUSER default -slaveof -replicaof")
    sentinels = [
        stack.redis("--sentinel", config=f"sentinel monitor main 127.0.0.1 {master.port} 1") for _ in range(count)
    ]
    listed = sentinels[-1].client.sentinel_slaves
    wait_until(lambda: sum(one["master-link-status"] == "ok" for one in listed("main")) == len(replicas))
    stack.redis_url = f"redis+sentinel://{','.join(f'127.0.0.1:{one.port}' for one in sentinels)}/main"
    return sentinels


@asynccontextmanager
async def linked(url):
    link = Link(url)
    try:
        yield link
    finally:
        await link.close()


async def add_key(link):
    secret, key = new_key()
    await write_key(link, hashed(secret), key)
    return hashed(secret)


async def three_parts():
    for _ in range(3):
        yield b"part"


class Listener:
    def __init__(self):
        self.heard, self.was_told = asyncio.Queue(), asyncio.Event()
        self.on_message, self.on_unsubscribed = self.heard.put_nowait, self.was_told.set


@pytest.mark.parametrize("num_replicas", [1, 2])
async def test_a_planned_failover_loses_no_key_file_batch_or_result_and_listeners_are_told(stack, num_replicas):
    master = stack.redis()
    replicas = [add_replica(stack, master) for _ in range(num_replicas)]
    *_, leader = watch(stack, master, replicas, count=2)  # It is not the one that redis-py would ask.
    acknowledged = {"keys": [], "files": [], "batches": [], "results": []}

    async def keep_writing(kind, write):
        """Until some have been acknowledged by the new master."""
        after = 0
        while after < 5:
            with suppress(RedisUnavailableError):
                acknowledged[kind].append(await write())
                after += link.master_address[1] != master.port
            await asyncio.sleep(0.01)

    async def record():
        await batches.record(batch.id, number := len(acknowledged["results"]), b"{}\n", Tally(1))
        return number

    async with linked(stack.redis_url) as link, asyncio.timeout(30):
        batches, files, subscriber, listener = Batches(link), Files(link), Subscriber(link), Listener()
        batch = await batches.add(ANYONE, "file", "/v1/completions", None, 60)
        assert await subscriber.subscribe("baton:news", listener)
        writes = {
            "keys": lambda: add_key(link),
            "files": lambda: files.add("", "name", three_parts(), 600),
            "batches": lambda: batches.add(ANYONE, "file", "/v1/completions", None, 60),
            "results": record,
        }
        writers = asyncio.gather(*(keep_writing(*pair) for pair in writes.items()))
        await asyncio.to_thread(wait_until, lambda: all(acknowledged.values()))
        leader.client.execute_command("SENTINEL FAILOVER", "main")
        await writers
        await listener.was_told.wait()
        assert master.client.info()["role"] == "master"

        [new] = [replica.client for replica in replicas if replica.port == link.master_address[1]]
        assert set(acknowledged["keys"]) <= set(new.hkeys(API_KEYS))
        assert {
            (new.exists(file_keys(one.id)[0]), new.llen(file_keys(one.id)[1])) for one in acknowledged["files"]
        } == {(1, 3)}
        assert all(new.exists(batch_keys(one.id)[0]) for one in acknowledged["batches"])
        assert set(acknowledged["results"]) <= await batches.finished_lines(batch.id)
        while not await subscriber.subscribe("baton:news", listener):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        new.publish("baton:news", "hello")
        assert await listener.heard.get() == b"hello"
        await subscriber.close()


def test_streams_batches_and_a_revocation_go_through_a_planned_failover(fleet):
    stack, master = fleet.stack, fleet.redis
    replica = add_replica(stack, master)
    [sentinel] = watch(stack, master, [replica])
    assert stack.baton("keys", "add", "ada", redis_url=stack.redis_url).wait() == 0
    gateway, _ = fleet.gateway(), fleet.worker()
    batch_worker = stack.baton("batch-worker", redis_url=stack.redis_url)
    wait_until(lambda: master.client.keys("rq:worker:*"))
    streams = start(gateway, KINDS)

    sentinel.client.execute_command("SENTINEL FAILOVER", "main")
    assert stack.baton("keys", "revoke", "ada", redis_url=stack.redis_url).wait() == 0
    assert '"is_revoked":true' in replica.client.hvals(API_KEYS)[0]
    wait_until(lambda: any(client["cmd"] in ("blmove", "blpop") for client in replica.client.client_list()))
    assert master.client.info()["role"] == "master"
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        assert len(results(client, wait_for(client, submit(client, [line(0), line(1)])).output_file_id)) == 2
    fleet.assert_whole(streams, KINDS)
    assert "Traceback" not in batch_worker.log + gateway.process.log


async def test_a_server_with_no_replica_is_never_asked_to_wait(stack):
    server = stack.redis()
    async with linked(server.url) as link:
        await add_key(link)
    assert "cmdstat_wait" not in server.client.info("commandstats")


async def test_a_frozen_replica_costs_one_wait_and_one_warning(stack, caplog, monkeypatch):
    monkeypatch.setattr("shared.redis.replicas._RECOUNT_EVERY", 600)
    master = stack.redis()
    replica = add_replica(stack, master)
    async with linked(master.url) as link:
        assert await add_key(link) in replica.client.hkeys(API_KEYS)
        replica.process.signal(signal.SIGSTOP)
        for _ in range(20):
            await add_key(link)
    assert master.client.info("commandstats")["cmdstat_wait"]["calls"] == 2
    assert caplog.text.count("has not confirmed a write") == 1
    assert sorted(master.client.keys()) == [API_KEYS, "baton:sign"]


async def test_a_user_that_may_not_wait_still_writes(stack, caplog):
    master = stack.redis(config="user baton on >word ~baton:* +@all -wait")
    add_replica(stack, master)
    async with linked(f"redis://baton:word@127.0.0.1:{master.port}") as link:
        assert await add_key(link) in master.client.hkeys(API_KEYS)
    assert "refuses WAIT" in caplog.text


async def test_writes_go_on_while_one_sentinel_hangs_and_when_all_are_gone(stack):
    master = stack.redis()
    first, second = watch(stack, master, [], count=2)
    first.process.signal(signal.SIGSTOP)
    async with linked(stack.redis_url) as link:
        await add_key(link)
        first.process.kill(), second.process.kill()
        await add_key(link)
    assert master.client.hlen(API_KEYS) == 2


async def test_on_a_cluster_the_replica_of_the_keys_own_node_is_waited_for(stack):
    ports = [free_port(), free_port()]
    config = "cluster-enabled yes\ncluster-announce-ip 127.0.0.1\ncluster-port {}"
    master, replica = (stack.redis(config=config.format(port)) for port in ports)
    master.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    replica.client.execute_command("CLUSTER MEET", "127.0.0.1", master.port, ports[0])
    wait_until(
        lambda: all(one.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for one in (master, replica))
    )
    replica.client.execute_command("CLUSTER REPLICATE", master.client.execute_command("CLUSTER MYID"))
    wait_until(lambda: master.client.info().get("slave0", {}).get("state") == "online")
    async with linked(master.url) as link:
        await Files(link).add("", "name", three_parts(), 600)
    assert "cmdstat_wait" in master.client.info("commandstats")
    wait_until(lambda: replica.client.dbsize() == 3)
    assert await asyncio.to_thread(doctor, master.url) == ""
