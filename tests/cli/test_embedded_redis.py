"""The data of `baton up`'s own Redis, after a power cut, a bad disk or a move from another server."""

import re
import shutil
import signal

import pytest
import redis

from bench.harness.processes import wait_until
from tests.client import http


class Up:
    def __init__(self, stack, tiny):
        self.stack, self.folder = stack, stack.folder / "data" / "redis"
        self.log_of_writes = self.folder / "appendonlydir" / "appendonly.aof.1.incr.aof"
        (stack.folder / "models").mkdir()
        (stack.folder / "models" / "tiny.yaml").write_text(f"source: {tiny}")

    def launch(self):
        places = {"data_dir": self.folder.parent, "models_dir": self.stack.folder / "models"}
        self.process = self.stack.baton("up", port=0, redis_port=0, **places)
        return self.process

    def start(self):
        port = self.launch().wait_for_log(r"--redis-url redis://127.0.0.1:(\d+)")[1]
        return self.stack.enter_context(redis.Redis("127.0.0.1", int(port), decode_responses=True, protocol=2))

    def stop(self):
        assert http.get(self.process.wait_for_log(r"ready at (\S+)/v1")[1] + "/health").is_success
        self.process.signal(signal.SIGINT)
        assert self.process.wait() == 0

    def lay_out(self, content):
        self.log_of_writes.parent.mkdir(parents=True)
        self.log_of_writes.write_bytes(content)
        self.log_of_writes.with_name("appendonly.aof.manifest").write_text(
            f"file {self.log_of_writes.name} seq 1 type i\n"
        )


@pytest.fixture
def up(stack, tiny):
    return Up(stack, tiny)


def command(*words):
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(word), word) for word in words)


FIRST, SECOND = command(b"SET", b"first", b"a\0\r\n"), command(b"SET", b"second", b"value")


@pytest.mark.parametrize(
    "tail",
    [bytes(4096), SECOND[:-4] + bytes(4), command(b"MULTI") + SECOND + bytes(99), b"garbage\r\n"],
    ids=["zeros", "zeros in a value", "zeros in a transaction", "garbage"],
)
def test_a_damaged_tail_is_cut_off_with_an_account_and_a_copy(up, tail):
    up.lay_out(FIRST + tail)
    assert up.start().mget("first", "second") == ["a\0\r\n", None]
    kept = re.search(r"damaged bytes, as after a power cut.* The file as it was is (\S+)\.", up.process.log)[1]
    assert (up.folder / kept).read_bytes() == FIRST + tail


def test_damage_with_commands_after_it_is_explained_and_left_alone(up):
    up.lay_out(content := FIRST + bytes(50) + SECOND)
    assert up.launch().wait() == 1
    assert f"is damaged after byte {len(FIRST)} of {len(content)}" in up.process.log.splitlines()[-1]
    assert up.log_of_writes.read_bytes() == content


def test_a_missing_part_of_the_data_is_explained_in_rediss_own_words(up):
    up.lay_out(FIRST)
    up.log_of_writes.unlink()
    assert up.launch().wait() == 1
    assert re.search("and says: .*No such file", up.process.log.splitlines()[-1])


def test_a_snapshot_is_loaded_into_an_empty_folder_and_never_lost_beside_other_data(stack, up):
    other = stack.redis()
    other.client.set("moved", "here")
    other.client.save()
    snapshot = stack.folder / f"redis-{other.port}" / "dump.rdb"
    up.folder.mkdir(parents=True)

    (up.folder / "dump.rdb").write_bytes(snapshot.read_bytes()[:-12])
    assert (up.launch().wait(), "dump.rdb cannot be loaded" in up.process.log) == (1, True)

    shutil.copy(snapshot, up.folder)
    client = up.start()
    assert client.getset("moved", "on") == "here"
    up.stop()

    shutil.copy(snapshot, up.folder)
    client = up.start()
    assert (client.get("moved"), "dump.rdb is not loaded" in up.process.log) == ("on", True)
    client.save()
    assert {file.read_bytes() for file in up.folder.glob("dump.rdb*")} == {snapshot.read_bytes()}


def test_up_outlives_a_key_of_the_wrong_type_and_says_so_once(up):
    client = up.start()
    client.mset(dict.fromkeys(["baton:models", "baton:definitions"], "text"))
    up.process.wait_for_log("Models cannot be started or stopped")
    failures = client.info("errorstats")["errorstat_WRONGTYPE"]["count"]
    wait_until(lambda: client.info("errorstats")["errorstat_WRONGTYPE"]["count"] > failures + 3)
    up.stop()
    assert up.process.log.count("Models cannot be started or stopped") == 1
