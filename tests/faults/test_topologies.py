"""Every kind of server that --redis-url takes, with a takeover on each."""

import signal
import time

import pytest
import trustme

from bench.harness.processes import wait_until
from cli.connection import with_link
from cli.embedded_redis import free_port
from shared.redis.link import RedisUnsuitableError
from tests.client import Stream, post, story
from tests.faults.conftest import KINDS
from tests.faults.test_workers import start


def assert_survives_a_takeover(fleet):
    gateway, victim = fleet.gateway(), fleet.worker()
    streams = start(gateway, KINDS)
    victim.kill()
    fleet.worker()
    fleet.assert_whole(streams, KINDS)
    return gateway


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_a_single_server_with_tls_and_an_acl_user_confined_to_batons_keys(fleet, tmp_path, program):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    config = f"""
        tls-port {port}
        tls-cert-file {tmp_path}/server.pem
        tls-key-file {tmp_path}/server.pem
        tls-auth-clients no
        requirepass other
        user baton on >p@ss/word ~baton:* &baton:* +@all -@dangerous +info
    """
    fleet.stack.redis(program=program, config=config)
    fleet.stack.redis_url = f"rediss://baton:p%40ss%2Fword@127.0.0.1:{port}/2?ssl_ca_certs={tmp_path}/ca.pem"
    gateway = assert_survives_a_takeover(fleet)
    assert "word" not in gateway.process.log


def test_a_password_over_a_unix_socket_and_no_right_to_pubsub(fleet, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "redis"
    fleet.stack.redis(config=f"unixsocket {path}\nuser default on >secret ~* resetchannels +@all")
    fleet.stack.redis_url = f"unix://:secret@{path}"
    assert_survives_a_takeover(fleet)


def test_streams_go_on_through_a_sentinel_failover_that_loses_the_last_writes(fleet):
    master, stack = fleet.redis, fleet.stack
    replica = stack.redis(config=f"replicaof 127.0.0.1 {master.port}")
    wait_until(lambda: replica.client.info()["master_link_status"] == "up")
    watch = f"sentinel monitor main 127.0.0.1 {master.port} 1\nsentinel down-after-milliseconds main 500"
    sentinel = stack.redis("--sentinel", config=watch)
    wait_until(
        lambda: [found for found in sentinel.client.sentinel_slaves("main") if found["master-link-status"] == "ok"]
    )
    stack.redis_url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main"
    gateway, _ = fleet.gateway(), fleet.workers(2)
    bodies = [body | {"max_tokens": 150} for body in KINDS]
    streams = start(gateway, bodies)

    # A frozen replica would still find the stream of writes in its socket, so that is closed first.
    replica.process.signal(signal.SIGSTOP)
    master.client.client_kill_filter(_type="replica")
    streams[0].started(len(streams[0].events) + 10)
    record = f"baton:{{tiny}}:job:{streams[0].job_id}"
    written = int(master.client.hget(record, "seq"))
    master.process.kill()
    replica.process.signal(signal.SIGCONT)
    assert int(replica.client.hget(record, "seq")) < written

    fleet.assert_whole(streams, bodies)
    fleet.redis = replica
    fleet.assert_clean()


def test_a_cluster_carries_each_model_on_its_own_node_by_sharded_pubsub_and_fails_over(fleet):
    stack = fleet.stack
    bus_ports = [free_port() for _ in range(4)]
    config = "cluster-enabled yes\ncluster-node-timeout 1000\ncluster-port {}"
    *masters, spare = nodes = [stack.redis(config=config.format(port)) for port in bus_ports]
    for number, node in enumerate(masters):
        node.client.execute_command("CLUSTER ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
        node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
    for node, bus_port in zip(nodes, bus_ports, strict=True):
        for other in nodes:
            other.client.execute_command("CLUSTER MEET", "127.0.0.1", node.port, bus_port)
    wait_until(lambda: all(node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in nodes))
    homes = {
        name: masters[spare.client.execute_command("CLUSTER KEYSLOT", name) * 3 // 16384] for name in ("tiny", "a", "b")
    }
    other_name = next(name for name in homes if homes[name] is not homes["tiny"])
    home = homes["tiny"]
    spare.client.execute_command("CLUSTER REPLICATE", home.client.execute_command("CLUSTER MYID"))

    stack.redis_url = homes[other_name].url  # One node's plain address is enough.
    fleet.worker(name=other_name)
    stack.redis_url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in masters)
    gateway = assert_survives_a_takeover(fleet)
    assert post(gateway, story(tokens=5, model=other_name)).status_code == 200

    streams = start(gateway, KINDS)
    assert len(home.client.pubsub_shardchannels("*chunks*")) == len(KINDS)
    assert "cmdstat_publish" not in home.client.info("commandstats")
    wait_until(lambda: spare.client.info()["master_link_status"] == "up")
    home.process.kill()
    fleet.assert_whole(streams, KINDS)
    assert Stream(gateway, story(tokens=5, model=other_name)).error is None


def test_replies_and_new_requests_come_through_their_slot_moving_between_nodes(fleet):
    stack, bus_ports = fleet.stack, [free_port() for _ in range(2)]
    config = "cluster-enabled yes\ncluster-allow-replica-migration no\ncluster-port {}"
    nodes = [stack.redis(config=config.format(port)) for port in bus_ports]
    nodes[0].client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    for node, other, bus_port in zip(nodes, nodes[::-1], bus_ports[::-1], strict=True):
        node.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, bus_port)
    wait_until(lambda: all(node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in nodes))
    stack.redis_url, slot = nodes[0].url, nodes[0].client.execute_command("CLUSTER KEYSLOT", "tiny")
    gateway, _ = fleet.gateway(), fleet.workers(2, worker_ttl=10)
    bodies = [body | {"max_tokens": 200} for body in KINDS]
    streams = start(gateway, bodies)

    for source, target in (nodes, nodes[::-1]):
        source_id, target_id = (node.client.execute_command("CLUSTER MYID") for node in (source, target))
        target.client.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", source_id)
        source.client.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.client.execute_command("CLUSTER GETKEYSINSLOT", slot, 4):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)  # It fails on a key that both nodes have.
            sent = source.client.info()["total_commands_processed"]
            wait_until(lambda: source.client.info()["total_commands_processed"] > sent + 6)  # noqa: B023
            if len(streams) < len(KINDS) + 2:
                streams.append(Stream(gateway, story(tokens=5)))
                bodies.append(story(tokens=5))
                time.sleep(0.5)  # The fault itself: a move that outlasts a new request's quick second tries.
        for node in (target, source):
            node.client.execute_command("CLUSTER SETSLOT", slot, "NODE", target_id)
        streams[0].started(len(streams[0].events) + 5)
    fleet.assert_whole(streams, bodies)
    assert "script failed" not in gateway.process.log
    fleet.redis = nodes[0]
    fleet.assert_clean()


def test_an_eviction_policy_that_can_lose_jobs_draws_a_warning(fleet):
    fleet.redis.client.config_set("maxmemory-policy", "allkeys-lru")
    for process in (fleet.gateway().process, fleet.worker()):
        assert process.log.count("maxmemory-policy allkeys-lru, which can lose jobs") == 1


@pytest.mark.parametrize("command", [["api", "--port=0"], ["worker", "."], ["status"]])
def test_an_old_server_or_a_wrong_password_is_refused_at_start_in_one_sentence(stack, tiny, command):
    redis = stack.redis(config="user baton on >right ~* &* +@all")
    old = stack.proxy(redis.port)
    old.rewrite = (b"redis_version:" + redis.client.info()["redis_version"][0].encode(), b"redis_version:6")
    command = [str(tiny) if word == "." else word for word in command]
    wrong = f"redis://baton:hunter2@127.0.0.1:{redis.port}"
    for url, cause in [(old.url, "needs Redis 7.0 or Valkey 7.2"), (wrong, "refused the URL's credentials")]:
        process = stack.baton(*command, redis_url=url)
        assert process.wait() != 0
        assert cause in process.log.splitlines()[-1]
        assert "Traceback" not in process.log
        assert "hunter2" not in process.log


def test_a_url_that_no_wait_will_mend_is_refused_on_a_cluster_and_a_sentinel_too(stack):
    plain = stack.redis()
    node = stack.redis(config=f"cluster-enabled yes\ncluster-port {free_port()}\nrequirepass right")
    sentinel = stack.redis("--sentinel", config="requirepass right")
    for url, cause in [
        (f"redis+cluster://:hunter2@127.0.0.1:{node.port}", "credentials"),
        (f"redis+sentinel://127.0.0.1:{sentinel.port}/main?sentinel_password=hunter2", "credentials"),
        (f"redis+cluster://127.0.0.1:{plain.port}", "does not suit"),
    ]:
        with pytest.raises(RedisUnsuitableError, match=cause):
            with_link(url, lambda link: link.call("PING"))
