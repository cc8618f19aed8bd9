"""Bytes in flight: who waits for whom, and what is left afterwards."""

import asyncio
import gc
import json
import tempfile
from functools import partial
from unittest.mock import AsyncMock

import pytest

from api.dialects.openai.kept_responses import Conversation
from api.http.body import Share
from api.http.budget import LARGE_BYTES, SMALL_BYTES, Budget, Lanes
from api.http.exchange import _large_hash, _short_hash
from api.http.images import read_images
from shared.chunks import encode
from shared.errors import Code, RequestError
from shared.jobs import GenerateJob
from shared.redis.names import response_key
from shared.settings import GatewaySettings
from shared.system.spool import Spool
from tests.api.test_gateway import CHAT, FakeLink, answer, serving

PATH = "/v1/chat/completions"


@pytest.fixture
def link():
    return FakeLink("redis://127.0.0.1:1")


@pytest.fixture
def waiting(monkeypatch):
    """The sizes that are being waited for, in any budget."""
    sizes, take = [], Budget.take

    async def noted(budget, size, *owner):
        sizes.append(size)
        try:
            await take(budget, size, *owner)
        finally:
            sizes.remove(size)

    monkeypatch.setattr(Budget, "take", noted)
    return sizes


def padded(size, **fields):
    return CHAT | {"padding": " " * size} | fields


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def test_turns_come_in_order_and_one_larger_than_the_budget_runs_alone():
    budget = Budget(10, timeout=20)
    await budget.take(6)
    huge, leaving, small = [asyncio.create_task(budget.take(size)) for size in (99, 5, 1)]
    await asyncio.sleep(0)
    assert budget.used == 6
    leaving.cancel()
    budget.give_back(6)
    await huge
    assert (budget.used, small.done()) == (99, False)
    budget.give_back(99)
    await small
    assert budget.used == 1


async def test_a_wait_that_ends_early_takes_nothing_with_it():
    budget = Budget(1, timeout=0.01)
    await budget.take(1)
    with pytest.raises(RequestError, match="busy with other large requests"):
        await budget.take(1)
    leaving = asyncio.create_task(budget.take(1))
    await asyncio.sleep(0)
    budget.give_back(1)
    leaving.cancel()  # Just as its turn has come.
    await asyncio.wait([leaving])
    assert budget.used == 0


async def test_a_large_request_waits_for_an_unfinished_one_while_smaller_ones_pass(link):
    async with serving(link, max_inflight_bytes=3 * LARGE_BYTES) as (client, queue):

        def send(size, seed):
            return client.post(PATH, json=padded(size, seed=seed), headers={"prefer": "respond-async"})

        assert (await send(LARGE_BYTES, seed=1)).status_code == 202
        second = asyncio.create_task(send(LARGE_BYTES, seed=2))
        assert [(await send(size, seed=3)).status_code for size in (0, 2 * SMALL_BYTES, LARGE_BYTES // 2)] == [202] * 3
        assert not second.done()
        assert [(await answer(queue, "Hello")).seed for _ in range(5)] == [1, 3, 3, 3, 2]
        assert (await second).status_code == 202


async def test_one_keys_backlog_of_large_requests_does_not_hold_up_another_keys(link, waiting):
    async with serving(link, max_inflight_bytes=5 * LARGE_BYTES, api_keys=["ada", "bob"]) as (client, queue):

        def send(key, seed):
            headers = {"prefer": "respond-async", "x-api-key": key}
            return asyncio.create_task(client.post(PATH, json=padded(LARGE_BYTES, seed=seed), headers=headers))

        sent = []
        for seed, key in enumerate(["ada", "ada", "ada", "ada", "bob"]):
            sent.append(send(key, seed))
            await (sent[-1] if seed < 2 else until(lambda: len(waiting) == len(sent) - 2))
        first = await answer(queue, "Hello")
        admitted, _ = await asyncio.wait(sent[2:], return_when=asyncio.FIRST_COMPLETED)
        assert (first.seed, admitted) == (0, {sent[4]})
        for _ in range(4):
            await answer(queue, "Hello")
        assert [(await one).status_code for one in sent] == [202] * 5


async def test_slow_senders_hold_only_as_much_disk_as_they_have_sent(link):
    async with serving(link, queue_timeout=1) as (client, _):
        begun, may_go_on = [], asyncio.Event()

        async def slowly():
            yield b" " * 2 * SMALL_BYTES
            begun.append(True)
            await may_go_on.wait()
            yield b"{}"

        # None states its length, so together they might come to more than the whole folder may hold.
        slow = [asyncio.create_task(client.post("/model_details", content=slowly())) for _ in range(130)]
        await until(lambda: len(begun) + sum(one.done() for one in slow) == len(slow))
        assert (await client.post("/model_details", json=padded(LARGE_BYTES))).status_code == 200
        may_go_on.set()
        assert {(await one).status_code for one in slow} == {200}


async def test_bodies_that_together_outgrow_the_disk_are_all_read_and_give_it_back(link, monkeypatch):
    monkeypatch.setattr("api.http.budget._DISK_BYTES", 16 * SMALL_BYTES)
    lanes = Lanes(GatewaySettings(queue_timeout=5))
    monkeypatch.setattr("api.app.Lanes", lambda _: lanes)
    disks, most = [lanes.disk, lanes.of(2 * LARGE_BYTES).reserved_disk], [0, 0]

    async def in_parts():
        for _ in range(6):
            yield b" " * SMALL_BYTES
            most[:] = map(max, most, (disk.used for disk in disks))
            await asyncio.sleep(0)
        yield b"{}"

    async with serving(link, max_body_bytes=2 * LARGE_BYTES) as (client, _):
        replies = await asyncio.gather(*(client.post("/model_details", content=in_parts()) for _ in range(8)))
    assert {reply.status_code for reply in replies} == {200}
    assert (most, [disk.used for disk in disks]) == ([8 * SMALL_BYTES, 2 * LARGE_BYTES], [0, 0])


@pytest.mark.parametrize(("parts", "status"), [(3, 200), (9, 413)])
async def test_an_upload_gives_its_disk_back_whether_it_is_kept_or_refused_halfway(link, monkeypatch, parts, status):
    lanes, used = Lanes(GatewaySettings()), []
    monkeypatch.setattr("api.app.Lanes", lambda _: lanes)

    async def form():
        yield b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.jsonl"\r\n\r\n'
        for _ in range(parts):
            yield b" " * SMALL_BYTES
            used.append(lanes.disk.used)
        yield b"\r\n--b--\r\n"

    headers = {"content-type": "multipart/form-data; boundary=b"}
    async with serving(link, max_file_bytes=4 * SMALL_BYTES) as (client, _):
        assert (await client.post("/v1/files", content=form(), headers=headers)).status_code == status
    assert 3 * SMALL_BYTES <= max(used) <= 5 * SMALL_BYTES
    assert lanes.disk.used == 0


async def test_a_small_request_that_goes_on_from_a_large_conversation_waits_for_room_for_it(link, waiting):
    earlier = Conversation(f"resp_{'0' * 32}", [{"role": "user", "content": " " * LARGE_BYTES}], [], {})
    body = {"model": "m", "input": "Go on", "previous_response_id": earlier.id}
    await link.call("SET", response_key(earlier.id), encode(earlier))
    async with serving(link, max_inflight_bytes=3 * LARGE_BYTES) as (client, queue):
        send = partial(client.post, "/v1/responses", json=body, headers={"prefer": "respond-async"})
        first = await send()
        second = asyncio.create_task(send())
        await until(lambda: waiting or second.done())
        assert (first.status_code, second.done()) == (202, False)
        await queue.fail(first.json()["id"], Code.CANCELLED, "Enough.")
        assert (await second).status_code == 202


@pytest.mark.parametrize("body_size", [0, 2 * SMALL_BYTES])
async def test_fetched_images_are_counted_whatever_the_size_of_the_body_that_names_them(body_size, monkeypatch):
    image, settings = b"GIF8" + bytes(LARGE_BYTES), GatewaySettings(image_hosts=["images.test"])
    monkeypatch.setattr("api.http.images._fetch", AsyncMock(return_value=image))
    share = Share(lanes := Lanes(settings))
    budgets = [lanes.of(size).memory for size in (0, 2 * LARGE_BYTES)]
    if body_size:
        await share.take(body_size)
    await read_images([("url", "http://images.test/a.gif")], settings, share)
    assert sum(budget.used for budget in budgets) == body_size + len(image)
    share.release()
    assert [budget.used for budget in budgets] == [0, 0]


async def test_a_refused_request_gives_its_room_back(link):
    large = json.dumps(padded(LARGE_BYTES))
    async with serving(link, max_inflight_bytes=2, max_body_bytes=2 * LARGE_BYTES, queue_timeout=5) as (client, _):

        async def endless():
            while True:
                yield b" " * SMALL_BYTES

        for content, status in ((large[:-1], 400), (endless(), 413), (large.replace('"m"', '"x"'), 404)) * 2:
            assert (await client.post(PATH, content=content)).status_code == status
        for _ in range(2):
            assert (await client.post("/model_details", content=large)).status_code == 200


@pytest.mark.parametrize("size", [0, LARGE_BYTES])
@pytest.mark.parametrize("ending", ["whole", "streamed", "refused", "left"])
async def test_a_finished_request_leaves_memory_without_the_cycle_collector(link, size, ending):
    def is_held():
        return any(type(one) is GenerateJob and one.seed == seed for one in gc.get_objects())

    seed = hash((size, ending))
    body = padded(size, seed=seed, stream=ending == "streamed", logit_bias={"99": 1} if ending == "refused" else {})
    async with serving(link) as (client, queue):
        gc.disable()
        try:
            asking = asyncio.create_task(client.post(PATH, json=body))
            if ending == "left":
                while not (await queue.survey()).num_unfinished:  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
                assert is_held()
                asking.cancel()
            elif ending != "refused":
                await answer(queue, "Hello")
            await asyncio.wait([asking])
            del asking
            await until(lambda: not is_held())
        finally:
            gc.enable()


def test_a_large_body_has_the_digest_that_any_gateway_gives_it():
    body = ["chat", {"b": [1, 2.5e-9, None, True, {}], "a": 'é😀"\n'}]
    assert _large_hash(body) == _short_hash(body)


@pytest.mark.parametrize("has_disk", [True, False])
def test_a_spool_gives_back_any_range_even_with_nowhere_to_write(has_disk, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_disk else tmp_path / "absent"))
    spool, parts = Spool(), [bytes([number]) * 100_000 for number in range(7)]
    for part in parts:
        spool.append(part)
    whole = b"".join(parts)
    for start, end in ((0, None), (5, 150_000), (550_000, 650_000), (650_000, 650_001)):
        assert spool.read(start, end) == whole[start:end]
