"""Tools and reasoning in chat, through the official client."""

import json

import openai
import pytest

from bench.harness.checkpoints import THINKING_TEMPLATE
from bench.harness.workers import Quirks
from tests.api.dialects.samples import EVERYTHING, TRIP, TRIPS, Trip, user
from tests.client import Stream, http, post, story

BOOK = {"type": "function", "function": {"name": "book", "description": "Books a trip.", "parameters": TRIP}}
WAIT = {"type": "function", "function": {"name": "wait"}}


def ask(fleet, content="Go", model="parrot", **fields):
    return fleet.openai.chat.completions.create(model=model, messages=user(content), **fields).choices[0]


def test_reasoning_text_and_parallel_calls_come_apart_and_streamed_equals_whole(fleet):
    tools = [openai.pydantic_function_tool(Trip, name="book")]
    whole = ask(fleet, EVERYTHING, tools=[BOOK])
    with fleet.openai.chat.completions.stream(model="parrot", messages=user(EVERYTHING), tools=tools) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion().choices[0]
    assert len(pieces) > 4, "arguments are streamed"
    assert [call.function.parsed_arguments for call in streamed.message.tool_calls] == [Trip(**trip) for trip in TRIPS]
    for choice in (whole, streamed):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Two trips.",
            "Booking them.",
            "tool_calls",
        )
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == TRIPS
        assert len({call.id for call in message.tool_calls}) == 2


def test_without_parallel_calls_the_reply_ends_after_the_first(fleet):
    choice = ask(fleet, EVERYTHING, tools=[BOOK], parallel_tool_calls=False)
    assert ([json.loads(call.function.arguments) for call in choice.message.tool_calls], choice.finish_reason) == (
        TRIPS[:1],
        "tool_calls",
    )


@pytest.mark.parametrize(
    "tool_choice",
    [
        "required",
        {"type": "function", "function": {"name": "book"}},
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [{"type": "function", "function": {"name": "book"}}]},
        },
    ],
    ids=["required", "named", "allowed"],
)
def test_a_forced_call_fits_its_schema_on_a_model_that_knows_no_tools(fleet, tool_choice):
    tools = [BOOK] if tool_choice == "required" else [WAIT, BOOK]
    fields = {"model": "tiny", "tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False, "seed": 1}
    choice = ask(fleet, **fields)
    [call] = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason, call.function.name) == (None, "tool_calls", "book")
    Trip.model_validate_json(call.function.arguments)

    events = Stream(fleet.gateway, story(None, 200, messages=user("Go"), ignore_eos=False) | fields).finished().events
    parts = [part for event in events for choice in event["choices"] for part in choice["delta"].get("tool_calls", ())]
    assert ({part["index"] for part in parts}, sum("id" in part for part in parts)) == ({0}, 1)
    assert "".join(part["function"]["arguments"] for part in parts) == call.function.arguments
    cut = ask(fleet, max_tokens=3, **fields)
    assert (cut.finish_reason, cut.message.content, cut.message.tool_calls) == ("length", "", None)


def test_a_model_whose_template_ignores_tools_is_told_of_them_and_of_past_calls(fleet):
    called = {"id": "1", "type": "function", "function": {"name": "book", "arguments": '{"city":"Oslo"}'}}
    history = [
        *user("Go"),
        {"role": "assistant", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]

    def prompt(**fields):
        body = {"model": "parrot", "messages": history, "tools": [BOOK]} | fields
        tokens = http.post(f"{fleet.gateway.url}/tokenize", json=body).json()["tokens"]
        return http.post(f"{fleet.gateway.url}/detokenize", json={"model": "parrot", "tokens": tokens}).json()["prompt"]

    assert '"name": "book", "description": "Books a trip."' in prompt()
    assert '<tool_call>\n{"name": "book", "arguments": {"city": "Oslo"}}\n</tool_call><|end|>' in prompt()
    assert "user\n<tool_response>\nDone\n</tool_response>" in prompt()
    assert "Books a trip" not in prompt(tool_choice="none")
    assert prompt(chat_template_kwargs={"enable_thinking": True}) == prompt() + "<think>"


def test_the_older_functions_form_works(fleet):
    choice = ask(fleet, EVERYTHING, functions=[BOOK["function"]])
    assert (json.loads(choice.message.function_call.arguments), choice.finish_reason) == (TRIPS[0], "function_call")


def test_a_stop_string_ends_the_answer_but_not_the_reasoning(fleet):
    message = ask(fleet, "«<think>a. b</think>c. d»", stop=".").message
    assert (message.reasoning_content, message.content) == ("a. b", "c")


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        (
            {"tools": [BOOK], "tool_choice": {"type": "function", "function": {"name": "fly"}}},
            "tool_choice",
            "no tool called fly",
        ),
        ({"tools": [BOOK], "tool_choice": "always"}, "tool_choice", "'required'"),
        ({"tools": [BOOK, BOOK]}, "tools", "Two are called book"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name", "pattern"),
        ({"tools": [{"type": "custom"}]}, "tools[0].custom", "required"),
        ({"tools": [{"type": "retrieval"}]}, "tools[0].type", "'function'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "messages", "may not set chat_template"),
    ],
)
def test_tools_that_make_no_sense_get_a_400(fleet, fields, field, words):
    error = post(fleet.gateway, {"model": "parrot", "messages": user("Go")} | fields).json()["error"]
    assert (error["param"], words in error["message"]) == (field, True), error


@pytest.mark.parametrize("part", ["reasoning_content", "tool_calls"])
def test_a_takeover_inside_reasoning_or_a_call_changes_nothing(stack, tiny, part):
    stack.redis()
    first, gateway = stack.worker(tiny, Quirks(0.01, is_parrot=True), chat_template=THINKING_TEMPLATE), stack.gateway()
    script = EVERYTHING.replace("Two trips.", "Two trips. " * 5)
    with (
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client,
        client.chat.completions.stream(model="tiny", messages=user(script), tools=[BOOK]) as stream,
    ):
        next(event for event in stream if event.type == "chunk" and getattr(event.chunk.choices[0].delta, part, None))
        first.kill()
        second = stack.worker(tiny, Quirks(is_parrot=True), chat_template=THINKING_TEMPLATE)
        message = stream.get_final_completion().choices[0].message
    assert "taking over" in second.log
    assert (message.reasoning_content, message.content) == (("Two trips. " * 5).strip(), "Booking them.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == TRIPS
