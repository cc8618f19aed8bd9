"""OpenAI's Files and Batch API, through the official client."""

import json
import signal

import openai
import pytest

from api.batches.lines import check as check_lines
from api.batches.store import Batches
from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from shared.api_keys import ANYONE
from shared.chunks import Tally
from shared.redis.link import Link
from shared.redis.names import batch_keys
from tests.client import Stream, outcome, post, story


def line(number, tokens=2, **fields):
    body = story(f"é {number}", tokens) | fields
    return json.dumps(
        {"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body}, ensure_ascii=False
    )


def submit(client, content, endpoint="/v1/completions"):
    data = content if isinstance(content, bytes) else "\n".join(content).encode()
    file = client.files.create(file=("input.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def wait_for(client, batch, condition=lambda batch: batch.status in ("completed", "failed", "cancelled"), timeout=60):
    def check():
        try:
            return condition(now := client.batches.retrieve(batch.id)) and now
        except openai.InternalServerError:  # Redis is down.
            return None

    return wait_until(check, timeout)


def results(client, file_id):
    return [json.loads(text) for text in client.files.content(file_id).content.splitlines()]


def test_a_batch_gives_what_its_requests_would_and_reports_each_bad_one_by_its_line(team):
    team.worker(), team.batch_worker()
    client = team.client(gateway := team.stack.gateway())
    batch = wait_for(client, submit(client, [line(0, 9), "", line(1, temperature=9), line(2, model="none")]))
    assert (batch.status, batch.request_counts.to_dict()) == ("completed", {"total": 3, "completed": 1, "failed": 2})
    [good] = results(client, batch.output_file_id)
    assert outcome(good["response"]["body"]) == outcome(post(gateway, story("é 0", 9)).json())
    read = good["response"]["body"]["usage"]["prompt_tokens"]
    assert (batch.usage.input_tokens, batch.usage.output_tokens, batch.usage.total_tokens) == (read, 9, read + 9)
    bad = sorted((one["line"], one["response"]["status_code"]) for one in results(client, batch.error_file_id))
    assert bad == [(3, 400), (4, 404)]

    broken = wait_for(client, submit(client, [line(0), "{", line(0), "[]", "[" * 10**5]))
    assert (broken.status, [error.line for error in broken.errors.data]) == ("failed", [2, 3, 4, 5])
    assert [one.id for one in client.batches.list(limit=1)] == [broken.id, batch.id]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[{line(0)}, {line(1)}]", "one JSON array"),
        (json.dumps([json.loads(line(0))], indent=2), "one JSON array"),
        (json.dumps(json.loads(line(0)), indent=2), "indented JSON"),
    ],
    ids=["array", "indented array", "indented object"],
)
@pytest.mark.parametrize("longest", [200, 10**6])
async def test_a_batch_in_another_layout_gets_one_error_that_names_it(text, cause, longest):
    async def content():
        yield text.encode()

    _, [error] = await check_lines(content(), "/v1/completions", longest)
    assert (cause in error["message"], "JSON Lines" in error["message"]) == (True, True)


def test_a_line_refers_to_kept_items_and_is_kept_just_as_the_live_request(team):
    team.worker(), team.batch_worker()
    client = team.client(team.stack.gateway())
    common = {"model": "tiny", "max_output_tokens": 8, "temperature": 0}
    item = client.responses.create(input="Hello", **common).output[0]
    asked = common | {"input": [{"type": "item_reference", "id": item.id}, {"role": "user", "content": "More"}]}
    lines = [json.dumps({"custom_id": str(store), "body": asked | {"store": store}}) for store in (True, False)]
    batch = wait_for(client, submit(client, lines, "/v1/responses"))
    bodies = {one["custom_id"]: one["response"]["body"] for one in results(client, batch.output_file_id)}
    live, kept = client.responses.create(**asked), client.responses.retrieve(bodies["True"]["id"])
    assert (kept.output_text, kept.usage.input_tokens) == (live.output_text, live.usage.input_tokens)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(bodies["False"]["id"])


def test_a_short_batch_is_not_held_up_by_a_long_one_and_rq_may_lose_its_data(team):
    team.slow_worker(), team.batch_worker(rq_url=(own := team.stack.redis()).url, batch_concurrency=1)
    client = team.client(team.stack.gateway())
    long = submit(client, [line(number, 20) for number in range(500)])
    wait_for(client, long, lambda batch: batch.request_counts.completed)
    own.client.flushall()
    assert wait_for(client, submit(client, [line(0)])).status == "completed"
    done = client.batches.retrieve(long.id).request_counts.completed
    assert wait_for(client, long, lambda batch: batch.request_counts.completed > done + 1).status == "in_progress"


def test_a_batch_that_rq_has_handed_to_a_frozen_worker_or_left_a_stub_of_is_run_by_another(team):
    team.worker()
    client, frozen = team.client(team.stack.gateway()), team.batch_worker()
    wait_until(lambda: any(one["cmd"] == "blmove" for one in team.redis.client.client_list()))
    frozen.signal(signal.SIGSTOP)
    batches = [submit(client, [line(0)]) for _ in range(2)]
    team.redis.client.hset(f"rq:job:{batches[1].id}", "last_heartbeat", "2020-01-01T00:00:00Z")
    team.batch_worker()
    assert [wait_for(client, batch, timeout=20).status for batch in batches] == ["completed"] * 2


def test_json_lines_as_people_save_them_read_the_same(team):
    team.worker(), team.batch_worker()
    client, text = team.client(team.stack.gateway()), f"{line(0)}\n{line(1, prompt='a' + chr(0x2028))}"
    windows = f"\n{text}  \n\n".replace("\n", "\r\n")
    saved = [text.encode(), text.replace("\n", "\r").encode(), windows.encode("utf-8-sig"), windows.encode("utf-16")]
    outputs = [results(client, wait_for(client, one).output_file_id) for one in [submit(client, x) for x in saved]]
    clean, *others = [{one["custom_id"]: outcome(one["response"]["body"]) for one in output} for output in outputs]
    assert (len(clean), others) == (2, [clean] * 3)


def test_a_file_has_a_size_limit_and_an_expiry(team):
    client = team.client(team.stack.gateway(max_file_bytes=1000, max_stored_bytes=1500, file_ttl=4))
    with pytest.raises(openai.APIStatusError, match=r"413.*1000 bytes"):
        client.files.create(file=("a", b"a" * 1001), purpose="batch")
    file = client.files.create(file=("<a>.jsonl", b"a" * 1000), purpose="batch")
    assert (client.files.retrieve(file.id).filename, client.files.content(file.id).text) == ("<a>.jsonl", "a" * 1000)
    with pytest.raises(openai.APIStatusError, match="1500 bytes; delete some"):
        client.files.create(file=("a", b"a" * 501), purpose="batch")
    wait_until(lambda: not team.redis.client.keys("baton:file:*"), 7)
    assert list(client.files.list()) == []


def test_a_batch_fills_every_place_yields_to_live_requests_and_can_be_cancelled(team):
    wide, _ = team.slow_worker(max_batch=6), team.batch_worker()  # Lines start in no set order, so all start here.
    client = team.client(gateway := team.stack.gateway(max_queue=2))
    batch = submit(client, [line(0, 1), *(line(number, 1900) for number in range(1, 6))])
    wait_for(client, batch, lambda batch: batch.request_counts.completed)
    wide.kill()
    narrow = team.slow_worker(max_batch=2, worker_ttl=10)
    wait_until(lambda: team.stack.status_of(narrow).running == team.stack.status().running == 2)
    assert all(stream.outcome for stream in [Stream(gateway, story(tokens=10)) for _ in range(2)])
    assert client.batches.retrieve(batch.id).request_counts.completed == 1, "no line had to end first"

    wait_until(lambda: team.stack.status().waiting >= 3)  # Lines that gave way are queued again by the next heartbeat.
    assert team.stack.status().oldest_wait == 0
    with pytest.raises(openai.BadRequestError, match="needs this file"):
        client.files.delete(batch.input_file_id)

    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = wait_for(client, batch)
    assert (batch.status, len(results(client, batch.output_file_id))) == ("cancelled", 1)
    assert [one["error"]["code"] for one in results(client, batch.error_file_id)] == ["batch_cancelled"] * 5
    wait_until(lambda: not team.stack.leaks(team.redis.client), 5)


def test_10000_lines_complete_once_each_though_every_process_is_killed_on_the_way(team):
    worker, runner = team.worker(Quirks(is_free=True), max_batch=64), team.batch_worker()
    client = team.client(team.stack.gateway())
    batch = submit(client, [line(number, 1) for number in range(10_000)])

    def reach(count):
        assert wait_for(client, batch, lambda batch: batch.request_counts.completed >= count).status == "in_progress"

    reach(500)
    runner.kill()
    runner = team.batch_worker()
    reach(2000)
    early = runner.resident_bytes
    worker.kill()
    team.worker(Quirks(is_free=True), max_batch=64)
    reach(4000)
    team.redis.process.kill()
    team.redis.start()
    reach(8000)
    assert runner.resident_bytes - early < 20 * 2**20
    assert len(team.redis.client.keys("baton:{tiny}:job:*")) < 200

    batch = wait_for(client, batch)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    assert sorted(int(one["custom_id"]) for one in results(client, batch.output_file_id)) == list(range(10_000))
    assert team.usage()["anyone", "tiny"][::2] == (10_000, 10_000)


def test_on_a_cluster_rq_takes_a_server_of_its_own(stack, tiny):
    cluster, own = stack.redis(config="cluster-enabled yes\ncluster-announce-ip 127.0.0.1"), stack.redis()
    cluster.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    wait_until(lambda: "ok" in str(cluster.client.execute_command("CLUSTER", "INFO"))[:30])
    refused = stack.baton("batch-worker", redis_url=cluster.url)
    assert (refused.wait(), "--rq-url" in refused.log) == (78, True)
    stack.worker(tiny), stack.baton("batch-worker", redis_url=cluster.url, rq_url=own.url)
    with openai.OpenAI(base_url=f"{stack.gateway().url}/v1", api_key="none") as client:
        assert len(results(client, wait_for(client, submit(client, [line(0), line(1)])).output_file_id)) == 2


def test_results_expire_when_asked_and_outlast_a_batch_whose_making_was_cut_short(team):
    team.worker()
    client = team.client(team.stack.gateway())
    file = client.files.create(file=("input.jsonl", line(0).encode()), purpose="batch")
    expiry = {"output_expires_after": {"anchor": "created_at", "seconds": 3600}}
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h", **expiry)
    assert team.redis.client.persist(batch_keys(batch.id)[0])
    team.batch_worker()
    output = client.files.retrieve(wait_for(client, batch).output_file_id)
    assert (len(results(client, output.id)), output.expires_at - output.created_at) == (1, 3600)
    with pytest.raises(openai.BadRequestError, match="start again"):
        client.files.list(after="file-gone")


def test_a_batch_worker_says_what_its_acl_user_lacks(stack):
    redis = stack.redis(config="user baton on >word ~baton:* &baton:* +@all -@dangerous +info")
    process = stack.baton("batch-worker", redis_url=f"redis://baton:word@127.0.0.1:{redis.port}")
    assert (process.wait(), "needs ~rq:*" in process.log) == (78, True)


def test_in_a_full_redis_a_batch_can_be_cancelled_and_its_file_deleted_to_make_room(team):
    client = team.client(team.stack.gateway())
    batch = submit(client, [line(0)])
    team.redis.client.config_set("maxmemory", 1)
    team.batch_worker().wait_for_log("batches wait until it has room")
    client.batches.cancel(batch.id)
    assert client.files.delete(batch.input_file_id).deleted
    team.redis.client.config_set("maxmemory", 0)
    assert wait_for(client, batch).status == "cancelled"


async def test_a_batch_has_one_runner_at_a_time_and_a_line_that_is_recorded_twice_counts_once(stack):
    batches = Batches(link := Link(stack.redis().url))
    batch = await batches.add(ANYONE, "file", "/v1/completions", None, 60)
    assert [bool(await batches.lease(batch.id, lease, 60)) for lease in "aba"] == [True, False, True]
    for _ in range(2):
        batch = await batches.record(batch.id, 1, b"result", Tally(1))
    await link.close()
    assert (batch.number("completed"), batch.number("completed_bytes")) == (1, 6)
