"""OpenAI's Responses, through the official client."""

import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from tests.api.dialects.samples import EVERYTHING, IMAGE, TRIP, TRIPS, Trip, user
from tests.client import http

BOOK = {"type": "function", "name": "book", "description": "Books a trip.", "parameters": TRIP}


def create(fleet, text, model="parrot", **fields):
    return fleet.openai.responses.create(model=model, input=text, **fields)


def raw(fleet, body, **headers):
    return http.post(f"{fleet.gateway.url}/v1/responses", json={"model": "parrot"} | body, headers=headers)


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]


def test_reasoning_text_and_calls_are_items_and_the_stream_adds_up_to_them(fleet):
    with fleet.openai.responses.stream(model="parrot", input=EVERYTHING, tools=[BOOK]) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        streamed = stream.get_final_response()
    assert "".join(deltas) == "".join(map(json.dumps, TRIPS))
    for response in (streamed, create(fleet, EVERYTHING, tools=[BOOK])):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text, response.status) == (
            "Two trips.",
            "Booking them.",
            "completed",
        )
        assert [json.loads(call.arguments) for call in calls] == TRIPS
        assert response.usage.output_tokens > response.usage.output_tokens_details.reasoning_tokens > 0


def test_every_event_fits_the_official_schema_and_is_numbered_in_order(fleet):
    events = events_of(raw(fleet, {"input": EVERYTHING, "tools": [BOOK], "stream": True}))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")


def test_structured_text_parses_and_a_cut_reply_is_incomplete(fleet):
    parsed = fleet.openai.responses.parse(model="tiny", input="Go", text_format=Trip)
    assert isinstance(parsed.output_parsed, Trip)
    cut = create(fleet, "«A long reply»", max_output_tokens=6)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "A long")


def test_a_response_goes_on_from_an_earlier_one_as_if_its_items_had_been_sent_again(fleet):
    forced = {"model": "tiny", "tools": [BOOK], "tool_choice": {"type": "function", "name": "book"}}
    first = create(fleet, "Go", instructions="Old rules.", **forced)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Booked"}
    by_id = create(fleet, [result], previous_response_id=first.id, instructions="New rules.")
    again = [*user("Go"), *(item.model_dump() for item in first.output), result]
    assert by_id.output_text == create(fleet, again, instructions="New rules.").output_text
    assert by_id.output_text.startswith(
        "[start]system\nNew rules.[end]\n[start]user\nGo[end]\n[start]assistant\n<tool_call>"
    )
    assert fleet.openai.responses.retrieve(first.id).output == first.output


def test_a_response_is_kept_for_its_time(fleet):
    kept, unkept = create(fleet, "«a»"), create(fleet, "«a»", store=False)
    assert 3500 < fleet.redis.client.ttl(f"baton:response:{kept.id}") <= 3600
    fleet.openai.responses.delete(kept.id)
    for gone in (kept.id, unkept.id, "resp_*"):
        with pytest.raises(openai.NotFoundError, match="kept for 3600 s"):
            create(fleet, "b", previous_response_id=gone)


def test_images_are_seen_and_kept_with_the_conversation(fleet):
    question = user([{"type": "input_image", "image_url": IMAGE}, {"type": "input_text", "text": "What?"}])
    first = create(fleet, question, model="llava", max_output_tokens=1)
    later = create(fleet, "More", model="llava", max_output_tokens=1, previous_response_id=first.id)
    assert later.usage.input_tokens_details.cached_tokens >= 32


def test_a_coding_agents_request_is_taken_and_its_overflow_is_a_failed_response(fleet):
    group = {"type": "namespace", "name": "travel", "tools": [BOOK]}
    body = {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "abc"},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": EVERYTHING}]},
        ],
        "tools": [group, {"type": "web_search", "external_web_access": False}],
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "abc",
        "store": False,
        "stream": True,
    }
    assert events_of(raw(fleet, body))[-1]["response"]["output"][-1]["namespace"] == "travel"
    overflow = body | {"instructions": "a" * 3000}
    assert raw(fleet, overflow).json()["error"]["code"] == "context_length_exceeded"
    [event] = events_of(raw(fleet, overflow, originator="codex_cli_rs"))
    assert (event["type"], event["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    for field, value in [("background", True), ("tools", [{"type": "code_interpreter"}])]:
        assert raw(fleet, body | {field: value}).json()["error"]["param"].startswith(field)


def test_namespaces_may_share_a_tools_name_and_a_request_may_allow_only_some_tools(fleet):
    groups = [{"type": "namespace", "name": name, "tools": [BOOK]} for name in ("air", "sea")]
    said = '«<tool_call>{"name": "sea.book", "arguments": {}}</tool_call>»'
    [call] = raw(fleet, {"input": said, "tools": groups}).json()["output"]
    assert (call["namespace"], call["name"]) == ("sea", "book")
    allowed = {"type": "allowed_tools", "tools": [{"type": "function", "name": "book"}]}
    shown = create(fleet, "Go", tools=[BOOK, BOOK | {"name": "hidden"}], tool_choice=allowed)
    assert shown.usage.input_tokens == create(fleet, "Go", tools=[BOOK]).usage.input_tokens


def test_a_job_that_fails_in_the_middle_raises_in_the_client(stack, tiny):
    stack.redis()
    stack.worker(tiny, Quirks(is_parrot=True, step_seconds=0.05))  # So slow that the reply cannot end first.
    url = f"{stack.gateway().url}/v1"
    with openai.OpenAI(base_url=url, api_key="one", max_retries=0) as client:
        stream = client.responses.create(model="tiny", input="«" + "a" * 1900 + "»", stream=True)
        job = next(stream).response.id.removeprefix("resp_")
        wait_until(lambda: http.delete(f"{url}/jobs/{job}").is_success)
        with pytest.raises(openai.APIError, match="cancelled"):
            list(stream)


def test_an_item_of_a_kept_response_may_be_given_by_its_id(fleet):
    [item] = create(fleet, "«Earlier»").output
    by_id, whole = (
        create(fleet, [*user("Go"), one, *user("More")]).output_text
        for one in ({"type": "item_reference", "id": item.id}, item.model_dump())
    )
    assert (by_id, "Earlier" in by_id) == (whole, True)
    assert raw(fleet, {"input": [{"type": "item_reference", "id": f"{item.id}9"}]}).status_code == 400
    assert raw(fleet, {"input": [{"type": "item_reference", "id": "msg_*"}]}).status_code == 404


def test_items_that_are_given_by_id_count_toward_the_limit_of_a_body(fleet):
    [item] = create(fleet, f"«{'a' * 200}»").output
    url = f"{fleet.stack.gateway(max_body_bytes=8000).url}/v1/responses"
    bodies = [{"model": "parrot", "input": [{"id": item.id}] * count, "max_output_tokens": 1} for count in (2, 50)]
    assert [http.post(url, json=body).status_code for body in bodies] == [200, 413]


def test_an_earlier_refusal_stays_in_the_prompt_and_what_cannot_be_honoured_is_named(fleet):
    refused = [*user("Go"), {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never"}]}, *user("Why")]
    assert "Never" in create(fleet, refused).output_text
    assert "Never" in fleet.openai.chat.completions.create(model="parrot", messages=refused).choices[0].message.content
    for field, value in [
        ("include", ["message.output_text.logprobs"]),
        ("moderation", {"mode": "block"}),
        ("context_management", [{"type": "compaction"}]),
        ("tool_choice", {"type": "function", "name": ""}),
    ]:
        assert raw(fleet, {"input": "Go", "tools": [BOOK], field: value}).json()["error"]["param"] == field
