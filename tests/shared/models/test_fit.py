"""A gateway refuses by size only what a worker would refuse, and in the worker's words."""

import dataclasses

import pytest

from shared.errors import RequestError
from shared.jobs import GenerateJob, Truncation
from shared.models.fit import card_for_all, overflow
from shared.queue.fleet import WorkerStatus
from tests.client import post, story
from tests.worker.support import load
from worker.text.prompts import read_prompts

CONTEXT, LONGEST_TOKEN = 512, len("<|start|>")
HUGE = "a" * 3 * CONTEXT * LONGEST_TOKEN


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny)


def job_of(**fields):
    return GenerateJob(model="m", dialect="", created=1, seed=1, **fields)


def chat(*turns):
    return job_of(messages=[{"role": role, "content": content} for role, content in turns])


def workers_refusal(job, model):
    try:
        read_prompts(job, model.text, CONTEXT, needs_room=job.max_tokens != 0)
    except RequestError as error:
        return error.failure
    return None


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_at_the_edge_of_the_context_the_gateway_says_what_the_worker_would(model, max_tokens):
    sizes = range(CONTEXT - 2, CONTEXT + 2)
    for prompt in [*([1] * size for size in sizes), *("<|start|>" * size for size in sizes)]:
        job = job_of(prompts=[prompt], max_tokens=max_tokens)
        is_sure = isinstance(prompt, list) or len(prompt) > CONTEXT * LONGEST_TOKEN
        assert overflow(job, model.card) == (workers_refusal(job, model) if is_sure else None)


def test_a_job_that_may_be_truncated_is_left_to_the_worker(model):
    for fields in ({"prompts": [HUGE]}, {"messages": [{"role": "user", "content": HUGE}]}):
        assert overflow(job_of(**fields), model.card)
        assert overflow(job_of(**fields, truncation=Truncation("messages")), model.card) is None


@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_a_huge_message_is_refused_with_a_size_that_it_has_at_least(model, role):
    job = chat((role, HUGE), ("user", "Hi"))
    ours, theirs = overflow(job, model.card), workers_refusal(job, model)
    assert (ours.code, ours.param, ours.sizes[1]) == (theirs.code, theirs.param, theirs.sizes[1])
    assert CONTEXT < ours.sizes[0] <= theirs.sizes[0]
    assert ours.message == theirs.message.replace(str(theirs.sizes[0]), str(ours.sizes[0]))


@pytest.mark.parametrize(
    ("render", "job"),
    [
        (lambda messages: messages[-1]["content"], chat(("user", HUGE), ("assistant", "So"), ("user", "Hi"))),
        (lambda messages: "".join(one["content"][:99] for one in messages), chat(("user", HUGE))),
        (lambda messages: "".join(one["content"].strip() for one in messages), chat(("user", "a" + " " * len(HUGE)))),
        (lambda messages: messages[0]["content"], chat(("user", "Hi"), ("system", HUGE))),
        (lambda messages: messages[0]["content"].split("</think>")[-1], chat(("user", f"{HUGE}</think>Hi"))),
    ],
)
def test_text_that_the_template_leaves_out_is_not_held_against_a_chat(model, render, job):
    text = dataclasses.replace(model.text, chat_template=lambda given: render(given.messages))
    model = dataclasses.replace(model, profile=text)
    assert (workers_refusal(job, model), overflow(job, model.card)) == (None, None)


def test_nothing_is_refused_that_some_worker_might_serve(model):
    def is_refused(job, *workers, card=model.card):
        usual = {"id": "w", "state": "ready", "host": "h", "pid": 1, "running": 0, "context_length": CONTEXT}
        statuses = [WorkerStatus(**usual | {"fingerprint": model.fingerprint} | one) for one in workers]
        return bool(overflow(job, card_for_all(card, statuses)))

    text, ids = job_of(prompts=[HUGE]), job_of(prompts=[[1] * CONTEXT])
    for job in (text, ids):
        assert is_refused(job, {}, {}, {"state": "failed", "fingerprint": None})
        assert not is_refused(job)
        for other in ({"context_length": 10 * CONTEXT}, {"context_length": None}, {"state": "loading"}):
            assert not is_refused(job, {}, other)
    assert not is_refused(text, {}, {"fingerprint": "another tokeniser"})
    older = {"context_length": str(CONTEXT), "vocab_size": "258"}
    assert [is_refused(job, {"context_length": None}, card=older) for job in (text, ids)] == [False, True]


def test_a_prompt_that_cannot_fit_never_reaches_redis(stack, tiny, minilm):
    redis = stack.redis()
    stack.worker(tiny, worker_ttl=20, aliases="small")
    stack.worker(minilm, name="minilm", worker_ttl=20)
    gateway, text = stack.gateway(), "word " * 10**6
    received = redis.client.info("stats")["total_net_input_bytes"]
    for body in (
        story(text),
        story([1] * 10**6, model="small"),
        {"model": "tiny", "messages": [{"role": "user", "content": text}], "stream": True},
        {"model": "minilm", "input": ["cat", text]},
    ):
        reply = post(gateway, body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert redis.client.info("stats")["total_net_input_bytes"] - received < 10**6
