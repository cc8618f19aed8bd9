"""What coding agents ask of Messages."""

import anthropic
import jsonschema
import pytest

from api.dialects.anthropic.messages import MessageRequest
from api.http.body import validate
from tests.api.dialects.samples import IMAGE, user
from tests.api.dialects.test_messages import BOOK, create
from tests.client import http

USE = {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "tides"}}
HIT = {"type": "web_search_result", "title": "Tables", "url": "u", "encrypted_content": "SECRET"}


def job_of(messages, **fields):
    return validate(MessageRequest, {"model": "m", "max_tokens": 1, "messages": messages} | fields).to_job("messages")


def assistant(*blocks):
    return [{"role": "assistant", "content": list(blocks)}]


def system(*blocks, **fields):
    return [{"role": "system", "content": list(blocks)} | fields]


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("replayed", "shown"),
    [
        (assistant(), []),
        (assistant({"type": "redacted_thinking", "data": "SECRET"}, text("")), []),
        (
            assistant(USE, {"type": "web_search_tool_result", "tool_use_id": "1", "content": [HIT]}, text("So")),
            ["tides", "Tables", "So"],
        ),
        (
            assistant(USE | {"type": "mcp_tool_use"}, {"type": "mcp_tool_result", "tool_use_id": "1", "content": "Hi"}),
            ["tides", "Hi"],
        ),
        (assistant({"type": "compaction", "content": "Before"}, {"type": "fallback"}), ["Before"]),
        (user([{"type": "tool_result", "tool_use_id": "1", "status": "running"}]), []),
        (user([{"type": "container_upload", "file_id": "f"}]), ["no container_upload"]),
        (system(text("Late rule")), ["Late rule"]),
        ([{"role": "system", "output_config": {"effort": "low"}}], []),
    ],
)
def test_whatever_a_client_replays_is_taken_and_its_text_reaches_the_model_in_order(fleet, replayed, shown):
    prompt = create(fleet, [*user("First"), *assistant(text("Well")), *replayed, *user("Last")]).to_json()
    places = [prompt.index(words) for words in ("First", *shown, "Last")]
    assert (places, "SECRET" in prompt) == (sorted(places), False)


def test_an_image_is_named_by_its_place_in_the_request_though_turns_are_merged_and_results_come_first():
    def image(url):
        return {"type": "image", "source": {"type": "url", "url": url}}

    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Here"), image("b")]}
    messages = [
        *user("Go"),
        *user([image("a"), result]),
        {"role": "user", "tool_call_id": "2", "content": [image("c")]},
    ]
    assert validate(MessageRequest, {"model": "m", "max_tokens": 1, "messages": messages}).image_urls() == [
        ("messages[1].content[1].content[1]", "b"),
        ("messages[2].content[0]", "c"),
        ("messages[1].content[0]", "a"),
    ]


def test_a_deferred_tool_is_shown_once_it_is_referred_to_and_until_it_is_removed():
    def shown(*later):
        tools = [BOOK | {"name": "late", "defer_loading": True}, BOOK]
        return [tool.name for tool in job_of([*user("Go"), *later], tools=tools).tools]

    def change(kind, **tool):
        return system({"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | tool})

    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "late"}]}
    assert shown() == ["book"]
    assert shown(*user([found])) == shown(*change("addition", name="late")) == ["book", "late"]
    assert shown(*change("removal", name="book")) == []
    assert shown(*change("addition", type="tool_definition", definition=BOOK | {"name": "new"})) == ["book", "new"]


def test_a_system_message_may_expire_and_may_change_the_effort():
    reminder = system(text("Now"), clear_at="next_user_message", output_config={"effort": "low"})
    job = job_of([*user("Go"), *reminder], output_config={"effort": "high"})
    assert (job.messages[-1]["content"], job.template_options["reasoning_effort"]) == ("Now", "low")
    assert "Now" not in str(job_of([*user("Go"), *reminder, *assistant(text("Yes")), *user("More")]).messages)


def test_earlier_thinking_is_cleared_as_asked_and_other_edits_are_refused(fleet):
    def thoughts(**edit):
        turns = [[*assistant({"type": "thinking", "thinking": one}, text("Yes")), *user("More")] for one in "abc"]
        edits = {"edits": [{"type": "clear_thinking_20251015"} | edit]}
        job = job_of([*user("Go"), *(message for turn in turns for message in turn)], context_management=edits)
        return "".join(message.get("reasoning_content", "") for message in job.messages)

    assert [thoughts(keep="all"), thoughts(keep={"type": "thinking_turns", "value": 2}), thoughts()] == [
        "abc",
        "bc",
        "c",
    ]
    for field, fields in {
        "context_management.edits[0].type": {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
        "compaction": {"compaction": {"type": "summarize"}},
        "output_config.task_budget": {"output_config": {"task_budget": {"type": "tokens", "total": 9}}},
    }.items():
        body = {"model": "parrot", "max_tokens": 1, "messages": user("Go")} | fields
        assert http.post(f"{fleet.gateway.url}/v1/messages", json=body).json()["error"]["message"].startswith(field)


def test_a_text_model_refuses_a_new_picture_in_the_words_on_which_claude_code_drops_it(fleet):
    picture = user([{"type": "image", "source": {"type": "url", "url": IMAGE}}])
    with pytest.raises(anthropic.BadRequestError, match="Could not process image: parrot is a text model"):
        create(fleet, picture + system(text("Rules")))


def test_chats_fields_of_a_message_mean_the_same_here():
    call = {"id": "1", "type": "function", "function": {"name": "book", "arguments": '{"city": "Oslo"}'}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "1", "content": "Booked"}
    assert job_of([*user("Go"), turn, result | {"role": "user"}]).messages == [*user("Go"), turn, result]


def test_a_tools_examples_reach_the_model():
    [tool] = job_of(user("Go"), tools=[BOOK | {"input_examples": [{"city": "Oslo"}]}]).tools
    assert tool.description == 'Books a trip.\nExample input: {"city": "Oslo"}'


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_requests_and_errors_are_as_the_openapi_document_declares(fleet, path):
    document = http.get(f"{fleet.gateway.url}/openapi.json").json()
    operation = document["paths"][path]["post"]
    body = {"model": "absent", "max_tokens": 1, "messages": assistant(USE), "tools": [BOOK]}
    jsonschema.validate(body, document | operation["requestBody"]["content"]["application/json"]["schema"])
    error = http.post(f"{fleet.gateway.url}{path}", json=body).json()
    jsonschema.validate(error, document | operation["responses"]["4XX"]["content"]["application/json"]["schema"])
