"""`/api/chat` and `/api/generate`."""

import json
import time
from datetime import datetime

import pytest

from api.dialects.ollama.chat import ChatReply, OllamaChatRequest
from api.dialects.ollama.options import OllamaOptions
from bench.harness.processes import wait_until
from shared.jobs import Sampling
from shared.models.facts import Facts
from tests.api.dialects.ollama.support import DURATIONS, JOBS, PICTURE, TOOLS, lines, refused, send, text_of, whole
from tests.api.dialects.samples import EVERYTHING, IMAGE, TRIP, TRIPS, Trip, user
from tests.client import http, outcome, post

TEXT_ROUTES = ("chat", "generate")


@pytest.fixture
def gateway(fleet):
    return fleet.gateway


def asking(route, text):
    return {"messages": user(text)} if route == "chat" else {"prompt": text}


def prompt_of(gateway, route="chat", **body):
    return text_of(whole(gateway, route, **{"model": "parrot", "think": False} | body))


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_a_reply_streams_unless_told_not_to_and_is_the_same_either_way(gateway, route):
    said = "héllo\u2028 " * 10 + "end"
    body = {"model": "Parrot:latest", "think": False} | asking(route, f"«{said}»")
    *pieces, last = streamed = lines(gateway, route, **body)
    at_once = whole(gateway, route, **body)
    assert len(pieces) > 1
    assert "".join(map(text_of, streamed)) == text_of(at_once) == said
    assert [line["done"] for line in streamed] == [False] * len(pieces) + [True]
    assert {line["model"] for line in streamed} == {"Parrot:latest"}
    assert all(datetime.fromisoformat(line["created_at"]).tzinfo for line in streamed)
    for end in (last, at_once):
        assert (end["done_reason"], end["eval_count"]) == ("stop", len(said.encode()) + 1)
        assert end["prompt_eval_count"] > len(said)


def test_durations_are_nanoseconds_that_the_worker_measured_even_for_a_job_that_is_read_later(gateway):
    body, started = {"model": "parrot", "prompt": f"«{'a' * 300}»", "stream": False}, time.monotonic_ns()
    total, load, prefill, decode = map(whole(gateway, "generate", **body).get, DURATIONS)
    assert time.monotonic_ns() - started > total == load + prefill + decode
    assert decode > 300 * 200_000 > prefill > 200_000  # The parrot takes 0.2 ms a step.
    later = gateway.url + send(gateway, "generate", body, {"prefer": "respond-async"}).json()["url"]
    assert wait_until(lambda: http.get(later).json()["result"])["eval_duration"] > 300 * 200_000


def test_what_keeps_a_stream_alive_is_a_line_with_an_empty_message():
    job = OllamaChatRequest.model_validate(JOBS["chat"]).to_job("ollama_chat")
    [line] = map(json.loads, ChatReply("id", job, None).keep_alive.splitlines(keepends=True))
    assert (line["model"], line["message"], line["done"]) == ("tiny", {"role": "assistant", "content": ""}, False)


def test_calls_arrive_whole_with_objects_for_arguments_and_the_reply_ends_with_stop(gateway):
    body = {"model": "parrot", "messages": user(EVERYTHING.replace("<think>\n", "")), "tools": TOOLS}
    calls = [{"function": {"index": index, "name": "book", "arguments": trip}} for index, trip in enumerate(TRIPS)]
    at_once, streamed = whole(gateway, "chat", **body), lines(gateway, "chat", **body)
    streamed_calls = [call for line in streamed for call in line["message"].get("tool_calls", [])]
    ids = {call.pop("id") for call in (*at_once["message"]["tool_calls"], *streamed_calls)}
    assert [one[:5] for one in ids] == ["call_"] * 4
    expected = {"role": "assistant", "content": "Booking them.", "thinking": "Two trips.", "tool_calls": calls}
    assert at_once["message"] == expected
    assert streamed_calls == calls
    assert "".join(line["message"].get("thinking", "") for line in streamed) == "Two trips."
    assert at_once["done_reason"] == streamed[-1]["done_reason"] == "stop"


def test_a_call_that_the_limit_cuts_is_text_and_not_a_call(gateway):
    cut = '<tool_call>\n{"name": "book", "arguments": {"city": "Os'
    body = {"model": "parrot", "messages": user(f'«{cut}lo"}}}}»'), "tools": TOOLS, "think": False}
    reply = whole(gateway, "chat", **body, options={"num_predict": len(cut)})
    assert (reply["done_reason"], "tool_calls" in reply["message"]) == ("length", False)
    assert '{"city": "Os' in text_of(reply)


@pytest.mark.parametrize("ids", [(None, None), ("call_b", "call_a")])
def test_results_with_no_ids_or_names_reach_the_model_in_order(gateway, ids):
    calls = [{"id": one, "function": {"name": "book", "arguments": trip}} for one, trip in zip(ids, TRIPS, strict=True)]
    messages = [{"role": "SYSTEM", "content": "Be brief"}, *user("Go"), {"role": "Assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "content": "first result"}, {"role": "tool", "content": "second result"}]
    prompt = prompt_of(gateway, messages=messages)
    places = [prompt.index(text) for text in ("Be brief", '"Oslo"', '"Lima"', "first result", "second result")]
    assert places == sorted(places)


def test_the_reply_goes_on_from_a_last_message_of_the_assistants_unless_that_is_empty(gateway):
    def prompt(content):
        return prompt_of(gateway, messages=[*user("Hi"), {"role": "assistant", "content": content}])

    assert prompt("Once upon").endswith("assistant\nOnce upon")
    assert prompt("") == prompt_of(gateway, messages=user("Hi"))


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_thinking_is_on_for_a_model_that_can_and_refused_for_one_that_cannot(gateway, route):
    def parts(**fields):
        reply = whole(gateway, route, model="parrot", **asking(route, "«hm</think>yes»"), **fields)
        return reply.get("message", reply).get("thinking"), text_of(reply)

    assert parts() == parts(think=True) == parts(think="max") == ("hm", "yes")
    assert parts(think=False)[0] is None
    for think in (True, "low"):
        assert refused(gateway, route, **JOBS[route], think=think) == '"tiny" does not support thinking'
    assert whole(gateway, route, **JOBS[route], think=False)["done"]


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_a_format_is_enforced_and_an_empty_one_is_none(gateway, route):
    def reply(tokens=300, **fields):
        return text_of(whole(gateway, route, **JOBS[route] | {"options": {"seed": 1, "num_predict": tokens}} | fields))

    Trip.model_validate_json(reply(format=TRIP))
    assert reply(8, format="json").lstrip().startswith("{")
    assert reply(8, format="") == reply(8, format=None) == reply(8) != reply(8, format="json")


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_images_in_bare_base64_are_seen_as_on_openais_route(gateway, route):
    shown = {"prompt": "What?", "images": [PICTURE]}
    shown = {"messages": [{"role": "user", "content": "What?", "images": [PICTURE]}]} if route == "chat" else shown
    reply = whole(gateway, route, model="llava", options={"temperature": 0, "num_predict": 8}, **shown)
    parts = [{"type": "image_url", "image_url": IMAGE}, {"type": "text", "text": "What?"}]
    theirs = post(gateway, {"model": "llava", "messages": user(parts), "temperature": 0, "max_tokens": 8}).json()
    [(text, _)], prompt_tokens, _ = outcome(theirs)
    assert (text_of(reply), reply["prompt_eval_count"]) == (text, prompt_tokens)
    assert refused(gateway, route, model="tiny", **shown).startswith('"tiny" does not support vision')


def test_a_raw_prompt_marks_where_its_images_go(gateway):
    body = {"model": "llava", "raw": True, "images": [PICTURE], "options": {"num_predict": 1}}
    alone = whole(gateway, "generate", **body | {"images": []}, prompt="a[img-0]b")["prompt_eval_count"]
    assert whole(gateway, "generate", **body, prompt="a[img-0]b")["prompt_eval_count"] != alone
    assert refused(gateway, "generate", **body, prompt="ab").startswith("prompt: It must mark")


def test_generate_applies_the_template_unless_it_is_raw(gateway):
    chat = prompt_of(gateway, messages=[{"role": "system", "content": "Be brief"}, *user("Hi")])
    assert prompt_of(gateway, "generate", prompt="Hi", system="Be brief") == chat
    assert prompt_of(gateway, "generate", prompt="Hi", raw=True) == "Hi"
    assert prompt_of(gateway, "generate", prompt="Hi", template="{{ .Prompt }}", context=[], suffix="") == "Hi"


def test_a_model_with_no_template_is_given_the_prompt_as_it_is(served):
    body = {"model": "gpt2", "prompt": "Once upon a"}
    reply = whole(served.gateway, "generate", **body, options={"temperature": 0, "num_predict": 4})
    assert reply["response"] == served.client.completions.create(**body, temperature=0, max_tokens=4).choices[0].text
    assert refused(served.gateway, "generate", **body, system="Be brief").startswith("system:")


@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({}, {}),
        ({"temperature": 1.5, "top_k": 5.7}, {"temperature": 1.5, "top_k": 5}),
        ({"top_k": -1, "top_p": 1}, {"top_k": 0, "top_p": 1}),
        ({"top_p": 0.3}, {"top_p": 0.3}),
        ({"min_p": 0.5}, {"min_p": 0.5}),
        ({"repeat_penalty": 3}, {"repetition_penalty": 3, "repeat_last_n": 64}),
        ({"repeat_penalty": 3, "repeat_last_n": 4}, {"repetition_penalty": 3, "repeat_last_n": 4}),
        ({"presence_penalty": 2, "repeat_last_n": -1}, {"presence_penalty": 2}),
        ({"frequency_penalty": 2, "repeat_last_n": -1}, {"frequency_penalty": 2}),
        ({"seed": 0}, {"seed": 0}),
    ],
)
def test_each_option_does_what_its_namesake_does_and_ollamas_defaults_fill_the_gaps(gateway, options, same):
    def reply(options):
        options = {"seed": 1, "num_predict": 80} | options
        return whole(gateway, "generate", model="tiny", prompt="Once", raw=True, options=options)["response"]

    usual = {"model": "tiny", "prompt": "Once", "seed": 1, "max_tokens": 80, "temperature": 0.8}
    theirs = post(gateway, usual | {"top_k": 40, "top_p": 0.9} | same).json()["choices"][0]["text"]
    assert reply(options) == theirs
    assert (theirs != reply({})) == bool(options)


def test_a_models_own_defaults_beat_ollamas_and_a_window_is_set_only_where_it_counts():
    plain, tuned = Facts(has_repetition_window=True), Facts(defaults={"top_k": 64, "repetition_penalty": 1.1})
    assert OllamaOptions().sampling(tuned) == OllamaOptions().sampling(None) == Sampling()
    assert OllamaOptions(repeat_last_n=8).sampling(tuned).repetition_window == 8
    assert OllamaOptions(repeat_last_n=8, repeat_penalty=1).sampling(plain).repetition_window is None


def test_stops_and_limits_hold_and_options_for_loading_or_unknown_to_ollama_are_passed_over(gateway):
    def reply(**options):
        last = whole(gateway, "generate", model="parrot", prompt="«one two»", think=False, options=options)
        return last["response"], last["done_reason"]

    assert reply(stop=[" t"]) == ("one", "stop")
    assert reply(num_predict=2.0) == ("on", "length")
    hints = {"num_ctx": 8192, "num_gpu": 99, "use_mmap": False, "mirostat": 2, "top_k": None, "typical_p": 1.0}
    assert reply(num_predict=-1, seed=-1, **hints) == reply(num_predict=-2) == ("one two", "stop")
    random = {"model": "tiny", "prompt": "Once", "options": {"seed": -1, "num_predict": 30}}
    assert len({whole(gateway, "generate", **random)["response"] for _ in range(4)}) > 1


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_logprobs_come_with_each_token(gateway, route):
    body = JOBS[route] | {"options": {"num_predict": 3, "seed": 1}, "logprobs": True, "top_logprobs": 2}
    scored = whole(gateway, route, **body)["logprobs"]
    assert [(one["logprob"] < 0, len(one["top_logprobs"])) for one in scored] == [(True, 2)] * 3
    streamed = [one["bytes"] for line in lines(gateway, route, **body) for one in line.get("logprobs", [])]
    assert streamed == [one["bytes"] for one in scored]


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_an_empty_request_loads_or_with_no_keep_alive_unloads_and_generates_nothing(gateway, route):
    for keep_alive, reason in [(None, "load"), (-1, "load"), ("-1s", "load"), ("1h0.5m", "load"), (1800, "load")] + [
        (zero, "unload") for zero in (0, "0", "0s")
    ]:
        for stream in (True, False):
            reply = send(gateway, route, {"model": "tiny:latest", "keep_alive": keep_alive, "stream": stream}).json()
            assert (reply["model"], reply["done"], reply["done_reason"]) == ("tiny:latest", True, reason)
            assert (text_of(reply), "eval_count" in reply) == ("", False)
    assert whole(gateway, route, **JOBS[route], keep_alive=0)["eval_count"] == 1
    assert refused(gateway, route, 404, model="absent", keep_alive=0) == "model 'absent' not found"


@pytest.mark.parametrize(
    ("route", "fields", "start"),
    [
        ("chat", {"model": ""}, "model:"),
        ("chat", {"model": "minilm"}, '"minilm" does not support chat'),
        ("chat", {"messages": [{"role": "pirate"}]}, "messages[0].role:"),
        ("chat", {"messages": [{"role": "user", "content": ["a"]}]}, "messages[0].content:"),
        ("chat", {"model": "llava", "messages": [{"role": "user", "images": ["AAAA"]}]}, "messages[0].images[0]:"),
        ("chat", {"tools": [{"type": "function"}]}, "tools[0].function:"),
        ("chat", {"format": "xml"}, 'format: Input should be "json" or'),
        ("chat", {"format": {"type": "nothing"}}, "format:"),
        ("chat", {"think": "hard"}, "think: Input should be true, false, low"),
        ("chat", {"keep_alive": "soon"}, "keep_alive:"),
        ("chat", {"logprobs": True, "top_logprobs": 21}, "top_logprobs:"),
        ("chat", {"options": {"typical_p": 0.5}}, "options.typical_p:"),
        ("chat", {"options": {"temperature": "hot"}}, "options.temperature:"),
        ("chat", {"options": {"num_ctx": True}}, "options.num_ctx:"),
        ("generate", {"model": "minilm"}, '"minilm" does not support generate'),
        ("generate", {"suffix": "end"}, '"tiny" does not support insert'),
        ("generate", {"context": [1, 2]}, "context:"),
        ("generate", {"template": "Q: {{ .Prompt }}"}, "template:"),
        ("generate", {"raw": True, "template": "{{ .Prompt }}"}, "template:"),
        ("generate", {"raw": True, "system": "Be brief"}, "system:"),
        ("generate", {"raw": True, "suffix": "end"}, "suffix:"),
        ("embed", {"model": "tiny"}, '"tiny" does not support embeddings'),
        ("embed", {"input": [1]}, "input[0]:"),
        ("embeddings", {"prompt": ["a"]}, "prompt:"),
    ],
)
def test_bad_input_gets_a_400_in_ollamas_shape_that_names_the_field(gateway, route, fields, start):
    assert refused(gateway, route, **JOBS[route] | fields).startswith(start)


@pytest.mark.parametrize("route", [*JOBS, "show"])
def test_a_body_is_json_whatever_its_type_and_an_unknown_model_is_a_404_in_ollamas_words(gateway, route):
    body, url = JOBS.get(route, JOBS["chat"]), f"{gateway.url}/api/{route}"
    for headers in ({}, {"content-type": "application/x-www-form-urlencoded"}):
        response = http.post(url, content=json.dumps(body), headers=headers | {"origin": "https://a.test"})
        assert (response.status_code, response.headers.get("access-control-allow-origin")) == (200, None)
    assert "not JSON" in http.post(url, content=b"{").json()["error"]
    assert refused(gateway, route, 404, **body | {"model": "tiny:8b"}) == "model 'tiny:8b' not found"


def test_an_error_after_the_first_line_is_one_more_line(gateway):
    body = {"model": "tiny", "prompt": "!raise@5", "raw": True, "options": {"temperature": 0}, "logprobs": True}
    *pieces, last = lines(gateway, "generate", **body)
    assert (list(last), "a kernel failed" in last["error"]) == (["error"], True)
    assert {line["done"] for line in pieces} == {False}
