"""What coding agents ask of Responses, and what Open Responses requires of it."""

import json
import time

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.dialects.samples import EVERYTHING, TRIP, call_of, user
from tests.api.dialects.test_responses import BOOK, create, events_of, raw

PATCH = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def prompt_of(fleet, items, **fields):
    reply = raw(fleet, {"input": items} | fields)
    assert reply.status_code == 200, reply.text
    return json.dumps(reply.json()["output"])


def test_a_response_has_every_field_that_open_responses_requires(fleet):
    before = int(time.time())
    response = raw(fleet, {"input": "«a»"}).json()
    assert before <= response.pop("created_at") <= response.pop("completed_at") <= time.time()
    assert {name: response[name] for name in response.keys() - {"id", "output", "usage"}} == {
        "object": "response",
        "model": "parrot",
        "status": "completed",
        "background": False,
        "store": True,
        "service_tier": "default",
        "truncation": "disabled",
        "temperature": 1,
        "top_p": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "top_logprobs": 0,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
        "reasoning": {"effort": None, "summary": None},
        "metadata": {},
        **dict.fromkeys(["error", "incomplete_details", "instructions", "previous_response_id", "prompt_cache_key"]),
        **dict.fromkeys(["max_output_tokens", "max_tool_calls", "safety_identifier"]),
    }
    asked = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1, "max_output_tokens": 1, "prompt_cache_key": "k"}
    cut = raw(fleet, {"input": "«ab»"} | asked).json()
    assert ({name: cut[name] for name in asked}, cut["completed_at"]) == (asked, None)


def test_where_open_responses_and_openai_disagree_its_header_decides(fleet):
    body = {"input": EVERYTHING, "tools": [BOOK], "stream": True}
    ours, standard = raw(fleet, body).text, raw(fleet, body, **{"OpenResponses-Version": "latest"}).text
    assert ("event: response.reasoning_text.delta" in ours, "[DONE]" in ours) == (True, False)
    assert ("event: response.reasoning.delta" in standard, standard.endswith("data: [DONE]\n\n")) == (True, True)
    body = {"model": "tiny", "input": "Go", "text": {"format": {"type": "json_schema", "name": "a", "schema": TRIP}}}
    shape = {"type": "json_schema", "name": "a", "description": None, "strict": False}
    assert raw(fleet, body).json()["text"]["format"] == shape | {"schema": TRIP}
    assert raw(fleet, body, **{"OpenResponses-Version": "latest"}).json()["text"]["format"] == shape | {"schema": None}


def test_tools_may_come_in_an_item_and_a_free_form_call_keeps_its_namespace(fleet):
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]}]
    said = f"«{call_of('apply_patch', {'input': '*** Begin Patch'})}»"
    items = [{"type": "additional_tools", "role": "developer", "tools": tools}, *user(said)]
    events = events_of(raw(fleet, {"input": items, "stream": True}))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    [call] = events[-1]["response"]["output"]
    assert (call["type"], call["namespace"], call["input"]) == ("custom_tool_call", "functions", "*** Begin Patch")


def test_tools_and_their_choice_may_have_chats_form(fleet):
    nested = {"type": "function", "function": {"name": "book", "parameters": TRIP}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [nested]}}
    reply = raw(fleet, {"model": "tiny", "input": "Go", "tools": [nested], "tool_choice": choice}).json()
    assert (reply["output"][0]["name"], reply["tools"][0]["parameters"]) == ("book", TRIP)


def test_a_deferred_tool_is_shown_once_the_clients_search_has_found_it(fleet):
    def size(items, *tools):
        return raw(fleet, {"input": items, "tools": tools, "max_output_tokens": 1}).json()["usage"]["input_tokens"]

    deferred = BOOK | {"defer_loading": True}
    assert size("Go", SEARCH, deferred) == size("Go", SEARCH)
    assert size("Go", SEARCH | {"execution": "server"}, deferred) == size("Go", BOOK)
    [call] = create(fleet, f"«{call_of('tool_search', {'query': 'trips'})}»", tools=[SEARCH]).output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "trips"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [deferred]}
    history = [*user(f"«{call_of('book', {})}»"), call.model_dump(), found]
    assert size(history, SEARCH, deferred) == size(history, SEARCH, BOOK) == size(history, SEARCH)
    assert create(fleet, history, tools=[SEARCH]).output[0].name == "book"


@pytest.mark.parametrize(
    ("item", "shown"),
    [
        ({"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}], "encrypted_content": "gAAAAA"}, ""),
        ({"type": "message", "role": "assistant", "content": [], "phase": "commentary"}, ""),
        ({"role": "developer", "content": "Late rule"}, "Late rule"),
        ({"type": "function_call", "call_id": "1", "name": "gone", "arguments": '{"text": "high wa'}, "high wa"),
        ({"type": "function_call_output", "call_id": "1", "output": []}, ""),
        ({"type": "function_call_output", "output": [{"type": "input_audio", "audio_url": "a"}]}, "no input_audio"),
        ({"type": "function_call_output", "output": [{"type": "input_image", "file_id": "f"}]}, "An image was here"),
        ({"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "tides"}}, "tides"),
        ({"type": "local_shell_call", "call_id": "1", "action": {"command": ["uptime"]}}, "uptime"),
        ({"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "up 3 days"}]}, "up 3 days"),
        ({"type": "mcp_call", "id": "1", "name": "look", "arguments": "{}", "output": "Found"}, "Found"),
        ({"type": "mcp_list_tools", "id": "1", "tools": []}, ""),
        ({"type": "image_generation_call", "id": "1", "result": "AAAA", "revised_prompt": "A wave"}, "A wave"),
        ({"type": "compaction", "encrypted_content": "gAAAAAB"}, "Another server encrypted it"),
        ({"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Do it"}]}, "Do it"),
        ({"type": "current_time_reminder", "id": "1", "current_time": "noon"}, "noon"),
    ],
)
def test_whatever_a_client_replays_is_taken_and_its_text_reaches_the_model(fleet, item, shown):
    prompt = prompt_of(fleet, [*user("First"), item, *user("Last")])
    assert prompt.index("First") <= prompt.index(shown or "First") < prompt.index("Last")


def test_a_conversation_goes_on_from_its_compaction_by_either_route(fleet):
    history = [*user("Plan a trip"), {"role": "assistant", "content": "Chatter «Oslo is booked»"}]
    compacted = fleet.openai.responses.compact(model="parrot", input=history, tools=[BOOK])
    with fleet.openai.responses.stream(model="parrot", input=[*history, {"type": "compaction_trigger"}]) as stream:
        triggered = stream.get_final_response()
    assert [item.type for item in compacted.output + triggered.output] == ["message", "compaction", "compaction"]
    kept = compacted.to_dict(warnings=False)["output"]
    for prompt in (
        prompt_of(fleet, kept),
        prompt_of(fleet, [item.to_dict() for item in triggered.output]),
        prompt_of(fleet, "More", previous_response_id=triggered.id),
    ):
        assert ("Oslo is booked" in prompt, "Chatter" in prompt) == (True, False)
    again = fleet.openai.responses.compact(model="parrot", input=kept)
    assert [item.content[0].text for item in again.output[:-1]] == ["Plan a trip"]


def test_fields_that_change_the_answer_take_effect(fleet):
    calls = "«" + "\n".join([call_of("book", {})] * 3) + "»"
    assert [len(create(fleet, calls, tools=[BOOK], max_tool_calls=most).output) for most in (1, 2, 9)] == [1, 2, 3]
    long = [*user("a" * 3000), {"role": "assistant", "content": "b"}, *user("«Short»")]
    assert raw(fleet, {"input": long}).status_code == 400
    assert create(fleet, long, truncation="auto").output_text == "Short"
    assert create(fleet, "Go", prompt_cache_options={"prewarm": True}).usage.output_tokens == 0
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert create(fleet, [update, *user("Go")]).usage == create(fleet, "Go", reasoning={"effort": "none"}).usage
    assert create(fleet, [update, *user("Go")]).usage != create(fleet, "Go").usage


@pytest.mark.parametrize(
    ("items", "field"),
    [
        ([{"type": "telegram"}], "input[0]"),
        ([{"type": "compaction_trigger"}, *user("Go")], "input[0]"),
        ([{"type": "configuration_update", "tools": {"replace": []}}], "input[0].tools"),
        ([{"type": "additional_tools", "tools": [{"type": "code_interpreter"}]}], "input[0].tools[0]"),
        (user([{"type": "input_audio", "audio_url": "a"}]), "input[0].content[0]"),
        (user([{"type": "input_image", "file_id": "file-1"}]), "input[0]"),
    ],
)
def test_an_item_that_cannot_be_honoured_is_named(fleet, items, field):
    assert raw(fleet, {"input": items}).json()["error"]["param"] == field
