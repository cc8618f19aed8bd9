"""`baton backup` and `baton restore`"""

import gzip
import json
import os
import time
import tracemalloc
import zlib
from contextlib import suppress

import pytest

from bench.harness.processes import wait_until
from cli.backup.archive import Piece, reading, writing
from cli.backup.contents import is_known
from cli.backup.restoring import Restoring
from cli.backup.saving import Saving
from cli.embedded_redis import EmbeddedRedis
from shared.errors import FatalError
from shared.key_admin import KeyAdmin, KeyFields, Rotation
from shared.models.definitions import Definition
from shared.models.spec import ModelSpec
from shared.redis.link import Link
from shared.redis.names import batch_keys, file_keys
from tests.api.batches.test_batches import line, results, submit, wait_for
from tests.client import post, story
from tests.team import bearer

USAGE, PARTS = "baton:{m}:usage", file_keys("file-1")[1]


def command(stack, *words, status=0, **flags):
    process = stack.baton(*map(str, words), **flags)
    assert (process.wait(), "Traceback" in process.log) == (status, False), process.log
    return process.log


def everything(*clients):
    """Each key's value and expiry, but for what a backup or a restore changes itself."""

    def value(client, key):
        read = {"string": ["GET"], "hash": ["HGETALL"], "set": ["SMEMBERS"], "list": ["LRANGE", 0, -1]}
        name, *rest = read.get(client.type(key), ["ZRANGE", 0, -1, "WITHSCORES"])
        found = client.execute_command(name, key, *rest)
        return {one: found[one] for one in found if one != ":version"} if name == "HGETALL" else found

    keys = [(client, key) for client in clients for key in client.keys("*") if key != "baton:changes"]
    return {key: (value(client, key), client.pexpiretime(key)) for client, key in keys}


def unzipped(data):
    with suppress(OSError, EOFError, zlib.error):
        return gzip.decompress(data)


def fill(client):
    """One of each kind of key, and some that take several pieces."""
    definition = Definition.of(ModelSpec(name="m", source="org/model", aliases=["n"]))
    client.hset("baton:definitions", mapping={"m": definition.model_dump_json(), ":version": "old"})
    client.sadd("baton:models", "m")
    client.hset("baton:{m}:card", mapping={"v": 1, "context_length": 8})
    client.hset(USAGE, mapping={"v": 1, "a:requests": 5})
    client.hset(f"{USAGE}:2030-01-31", mapping={f"a:requests:é {number}": number for number in range(3000)})
    client.zadd(f"{USAGE}-days", {"2030-01-31": 21945})
    client.set("baton:limits:{a}:spent:2030-01", 7, ex=500)
    for number in range(1, 1200):
        client.xadd("baton:changes", {"who": "me", "action": "test"}, id=f"{number // 2 + 1}-{number}")
    client.rpush(PARTS, *(f"part {number}" for number in range(700)))
    client.set(file_keys("file-1")[0], "{}")
    client.zadd("baton:files-of:", {"file-1": 1.5})
    for key in (*file_keys("file-1"), "baton:files-of:", f"{USAGE}:2030-01-31"):
        client.expire(key, 600)


@pytest.fixture
def saved(stack):
    """A Redis with data, and its backup."""
    fill((source := stack.redis()).client)
    command(stack, "keys", "add", "ada", redis_url=source.url)
    said = command(stack, "backup", file := stack.folder / "fleet.backup", redis_url=source.url)
    assert "Saved 1 model definition, 1 key, 1 file and usage" in said
    return source, file


def test_a_fleet_moves_to_valkey_in_mid_batch_and_each_line_has_one_result(team, stack):
    old = team.slow_worker(max_batch=4), team.batch_worker(batch_concurrency=4)
    gateway = stack.gateway(auth=True)
    secret, revoked = team.key("ada", gateway, tokens_per_month=10**6), team.key("bob")
    team.command("keys", "revoke", "bob")
    client = team.client(gateway, secret)
    done = wait_for(client, submit(client, [line(0), line(1, model="none")]))
    batch = submit(client, [line(number, 5) for number in range(200)])
    wait_for(client, batch, lambda batch: batch.request_counts.completed >= 4)
    team.command("backup", str(file := stack.folder / "fleet.backup"))
    assert (file.stat().st_mode & 0o777, secret.encode() in gzip.decompress(file.read_bytes())) == (0o600, False)
    kept = [client.files.content(one).content for one in (done.output_file_id, done.error_file_id)]
    for process in (*old, gateway.process):
        process.kill()

    stack.redis_url = (target := stack.redis(program="valkey-server")).url
    stack.baton("batch-worker", redis_url=target.url)
    assert "Restored 1 key, 4 files, 2 batches and usage" in team.command("restore", str(file))
    client = team.client(gateway := stack.gateway(auth=True), secret)
    assert [one.id for one in client.batches.list()] == [batch.id, done.id]
    assert client.batches.retrieve(done.id) == done
    assert [client.files.content(one).content for one in (done.output_file_id, done.error_file_id)] == kept
    assert 4 <= client.batches.retrieve(batch.id).request_counts.completed < 200
    assert post(gateway, story(), bearer(revoked)).status_code == 401
    assert json.loads(team.command("keys", "list", json=True))[0]["spent"]["month"] > done.usage.total_tokens
    assert team.usage()["ada", "tiny"][0] >= 5
    team.worker()
    output = results(client, wait_for(client, batch).output_file_id)
    assert sorted(int(one["custom_id"]) for one in output) == list(range(200))


def test_values_and_expiries_come_whole_through_a_cluster_and_a_stopped_data_folder(stack, saved):
    source, file = saved
    nodes = [stack.redis(config="cluster-enabled yes\ncluster-announce-ip 127.0.0.1") for _ in range(2)]
    for node, slots in zip(nodes, ((0, 8191), (8192, 16383)), strict=True):
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
    nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port)
    wait_until(lambda: all("ok" in str(node.client.execute_command("CLUSTER", "INFO"))[:30] for node in nodes))
    command(stack, "restore", file, redis_url=nodes[0].url)
    assert all(node.client.dbsize() for node in nodes)
    assert everything(*(node.client for node in nodes)) == everything(source.client)

    command(stack, "backup", file, redis_url=nodes[1].url)
    command(stack, "restore", file, data_dir=(folder := stack.folder / "data"))
    command(stack, "backup", file, data_dir=folder)
    command(stack, "restore", file, redis_url=(target := stack.redis()).url)
    assert everything(target.client) == everything(source.client)
    assert target.client.xrange("baton:changes")[:1200] == source.client.xrange("baton:changes")[:1200]
    assert target.client.hget("baton:definitions", ":version") not in (None, "old")

    running = EmbeddedRedis(folder, 0)
    assert "give its --redis-url" in command(stack, "backup", file, data_dir=folder, status=1), running
    assert "not a data folder" in command(stack, "backup", file, data_dir=stack.folder / "typo", status=1)


async def test_a_redis_with_data_needs_merge_which_revives_no_key_and_doubles_no_usage(stack, saved):
    source, file = saved
    admin = KeyAdmin(link := Link(source.url), "test")
    bob, eve = [await admin.add(KeyFields(name=name)) for name in ("bob", "eve")]
    command(stack, "backup", file, redis_url=source.url)
    await admin.revoke(bob["id"])
    await admin.rotate(eve["id"], Rotation(overlap=0))
    await link.close()
    source.client.hincrby(USAGE, "a:requests", 2)
    source.client.hset("baton:definitions", "m", "newer")
    before = everything(source.client)
    assert "already has data (keys, usage, files)" in command(stack, "restore", file, redis_url=source.url, status=1)
    assert "bob was revoked here, and stays" in command(stack, "restore", file, redis_url=source.url, merge=True)
    assert everything(source.client) == before

    other = stack.redis()
    command(stack, "keys", "add", "ada", redis_url=other.url)
    other.client.hset(USAGE, mapping={"a:requests": 1, "b:requests": 1})
    for name in "mn":
        other.client.hset(f"baton:{{{name}}}:card", "removed", 1)
    assert "so the backup's is now ada-" in command(stack, "restore", file, redis_url=other.url, merge=True)
    assert other.client.hgetall(USAGE) == {"v": "1", "a:requests": "5", "b:requests": "1"}
    assert other.client.hgetall("baton:{m}:card") == source.client.hgetall("baton:{m}:card")
    assert not other.client.exists("baton:{n}:card")
    assert "org/model" in command(stack, "models", "list", redis_url=other.url)
    command(stack, "backup", file, redis_url=source.url)
    assert "bob is revoked in the backup" in command(stack, "restore", file, redis_url=other.url, merge=True)
    listed = json.loads(command(stack, "keys", "list", json=True, redis_url=other.url))
    assert [key["name"][:4] for key in listed] == ["ada", "ada-", "eve"]


def test_a_cut_or_damaged_backup_is_refused_before_anything_is_written(stack, saved):
    _, file = saved
    whole, bad, target = file.read_bytes(), stack.folder / "bad", stack.redis()
    content = gzip.decompress(whole)
    places = [*range(10, len(whole), len(whole) // 40), len(whole) - 1]
    flipped = [whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :] for place in places]
    # A few bits, such as those that pad deflate's last byte, are no part of the content.
    flipped = [data for data in flipped if unzipped(data) != content]
    assert len(flipped) > len(places) - 5
    for data in (b"", whole + whole, gzip.compress(content[:-45]), *(whole[:place] for place in places), *flipped):
        bad.write_bytes(data)
        with pytest.raises(FatalError, match="damaged"), reading(bad, is_known):
            pass
    with writing(foreign := stack.folder / "foreign", 0) as write:
        write(Piece("someone-elses", "string", [b"value"]))
    for data, cause in (
        (whole[:-1], "cut short or damaged"),
        (gzip.compress(content.replace(b"backup 1", b"backup 2", 1)), "needs a newer Baton"),
        (foreign.read_bytes(), "no part of a backup"),
    ):
        bad.write_bytes(data)
        assert cause in command(stack, "restore", bad, redis_url=target.url, status=1)
    assert "No such file" in command(stack, "restore", stack.folder / "none", redis_url=target.url, status=1)
    assert target.client.keys() == []


def test_a_backup_that_fails_leaves_the_last_one_and_no_other_file_is_replaced(stack, saved):
    source, file = saved
    whole, notes = file.read_bytes(), stack.folder / "notes.txt"
    notes.write_text("mine")
    assert "is not a backup" in command(stack, "backup", notes, redis_url=source.url, status=1)
    assert "nothing was saved" in command(stack, "backup", file, redis_url=stack.redis().url, status=1)
    source.client.execute_command("ACL", "SETUSER", "default", "-lrange")
    command(stack, "backup", file, redis_url=source.url, status=1)
    assert (file.read_bytes(), notes.read_text(), list(stack.folder.glob(".baton*"))) == (whole, "mine", [])


async def test_a_large_file_streams_both_ways_and_a_restore_that_ran_out_of_room_can_be_finished(stack):
    source, target, file = stack.redis(), stack.redis("--maxmemory", "12mb"), stack.folder / "large.backup"
    for _ in range(24):
        source.client.rpush(PARTS, *(os.urandom(2**15).hex() for _ in range(16)))
    source.client.set(file_keys("file-1")[0], "{}")
    source.client.set(file_keys("file-2")[0], "{}", px=1500)
    links = Link(source.url), Link(target.url)
    tracemalloc.start()
    try:
        with writing(file, int(time.time())) as write:
            await Saving(links[0], write).run()
        assert "again with --merge" in command(stack, "restore", file, redis_url=target.url, status=1)
        assert (target.client.exists(PARTS), target.client.exists(file_keys("file-1")[0])) == (1, 0)
        target.client.config_set("maxmemory", 0)
        wait_until(lambda: not source.client.exists(file_keys("file-2")[0]))
        with reading(file, is_known) as archive:
            await Restoring(links[1]).run(archive.pieces())
        assert tracemalloc.get_traced_memory()[1] < 12 * 2**20
    finally:
        tracemalloc.stop()
        for link in links:
            await link.close()
    assert everything(target.client) == everything(source.client)


@pytest.mark.parametrize(
    ("key", "kind"),
    [("baton:keys", "keys"), (f"{USAGE}:2030-01-31", "usage"), ("baton:changes", "recorded changes")],
)
def test_a_backup_replaces_one_that_has_what_redis_has_lost_only_by_force(stack, saved, key, kind):
    source, file = saved
    command(stack, "keys", "revoke", "ada", redis_url=source.url)
    source.client.delete(*file_keys("file-1"), "baton:definitions")
    command(stack, "backup", file, redis_url=source.url)
    whole = file.read_bytes()
    source.client.delete(key)
    command(stack, "keys", "add", "new", redis_url=source.url)
    assert f"lacks ({kind})" in command(stack, "backup", file, redis_url=source.url, status=1)
    assert file.read_bytes() == whole
    (copy := stack.folder / "copy").write_bytes(whole)
    command(stack, "backup", copy, redis_url=source.url, force=True)
    assert copy.read_bytes() != whole
    copy.write_bytes(whole[:-1])
    command(stack, "backup", copy, redis_url=source.url)
    command(stack, "restore", file, redis_url=source.url, merge=True)
    command(stack, "backup", file, redis_url=source.url)


def test_a_merge_brings_back_a_finished_batchs_deleted_results_and_leaves_a_running_ones_alone(team, stack):
    team.worker()
    runner, client = team.batch_worker(), team.client(stack.gateway())
    batch = wait_for(client, submit(client, [line(0), line(1, model="none")]))
    runner.kill()
    output = results(client, batch.output_file_id)
    team.command("backup", file := str(stack.folder / "fleet.backup"))
    client.files.delete(batch.output_file_id)
    said = team.command("restore", file, merge=True)
    assert ("Restored 1 file" in said, "as they are: 2 files and 1 batch" in said) == (True, True)
    assert results(client, batch.output_file_id) == output

    client.files.delete(batch.output_file_id)
    team.redis.client.hdel(key := batch_keys(batch.id)[0], "output_file_id", "error_file_id")
    team.redis.client.hset(key, "status", "in_progress")
    team.command("restore", file, merge=True)
    assert not team.redis.client.exists(*file_keys(batch.output_file_id))


def test_a_merge_after_a_loss_leaves_totals_and_spending_that_agree_with_days_and_end_users(stack):
    def use(redis, undated, days):
        redis.client.sadd("baton:models", "m")
        redis.client.hset(USAGE, mapping={"v": 1, "a:prompt_tokens": undated})
        for day, (user, tokens) in days.items():
            redis.client.zadd(f"{USAGE}-days", {f"2030-01-{day}": day})
            redis.client.hset(f"{USAGE}:2030-01-{day}", mapping={field: tokens, f"{field}:{user}": tokens})
            redis.client.hincrby(USAGE, field, tokens)
            redis.client.incrby(spent, tokens)

    def usage(by):
        rows = json.loads(command(stack, "usage", by=by, json=True, redis_url=target.url))
        return {row[by]: row["prompt_tokens"] for row in rows}

    field, spent = "a:prompt_tokens", "baton:limits:{a}:spent:2030-01"
    use(source := stack.redis(), 7, {28: ("ann", 100), 29: ("ann", 20), 30: ("ann", 5)})
    use(target := stack.redis(), 3, {29: ("ann", 30), 30: ("bo", 1), 31: ("bo", 60)})
    command(stack, "backup", file := stack.folder / "fleet.backup", redis_url=source.url)
    for _ in range(2):
        command(stack, "restore", file, redis_url=target.url, merge=True)
        assert usage("day") == {None: 7, "2030-01-28": 100, "2030-01-29": 30, "2030-01-30": 6, "2030-01-31": 60}
        assert (usage("user"), usage("model")) == ({None: 7, "ann": 135, "bo": 61}, {"m": 203})
        assert target.client.get(spent) == "196"
