"""Tools whose input is free text, through the official client."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from api.dialects.custom_tools import InputReader
from tests.api.dialects.samples import TRIP, TRIPS, call_of, user

PATCH = '*** Begin Patch\n+say("é 🌊 \\n")\n*** End Patch'
GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)+/'}
CHAT_TOOLS = [
    {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}},
    {"type": "function", "function": {"name": "book", "parameters": TRIP}},
]
# The second and the last call give the parameter a name of their own.
CALLS = [("patch", {"input": PATCH}), ("patch", {"text": "b"}), ("book", TRIPS[0]), ("patch", {"text": "c"})]
SAID = "«" + "\n".join(call_of(*call) for call in CALLS) + "»"
INPUTS = [PATCH, "b", json.dumps(TRIPS[0]), "c"]


def read(pieces):
    reader = InputReader()
    return "".join(map(reader.feed, pieces)) + reader.finish()


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_an_input_is_read_back_however_its_arguments_are_cut(text, is_ascii, step):
    arguments = json.dumps({"input": text}, ensure_ascii=is_ascii)
    assert read(re.findall(f".{{1,{step}}}", arguments, re.DOTALL)) == text
    assert text.startswith(read(arguments[: len(arguments) * step // 10]))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"why": "a", "input": "b"}', "b"),
        ('{"input": "a", "why": "b"}', "a"),
        (r'{"input": "\d \ud83d!"}', "\\d \ufffd!"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ("ls -l", "ls -l"),
        ("{}", ""),
    ],
)
def test_arguments_of_another_shape_still_give_an_input(arguments, text):
    assert read([arguments]) == read(arguments) == text


def test_chat_gives_a_custom_call_whole_and_streamed_and_takes_it_back(fleet):
    asked = {"model": "parrot", "messages": user(SAID), "tools": CHAT_TOOLS}
    message = fleet.openai.chat.completions.create(**asked).choices[0].message
    calls = message.tool_calls
    assert [call.custom.input if call.type == "custom" else call.function.arguments for call in calls] == INPUTS
    kinds, inputs = {}, [""] * len(CALLS)
    for chunk in fleet.openai.chat.completions.create(**asked, stream=True):
        for piece in chunk.choices[0].delta.tool_calls or []:
            kind = kinds.setdefault(piece.index, piece.type)
            inputs[piece.index] += piece.custom["input"] if kind == "custom" else piece.function.arguments
    assert inputs == INPUTS
    history = [*user("Go"), message, {"role": "tool", "tool_call_id": calls[0].id, "content": "Done"}]
    prompt = fleet.openai.chat.completions.create(model="parrot", messages=history).choices[0].message.content
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in prompt


def test_a_custom_tool_can_be_forced_and_held_to_a_regular_expression(fleet):
    grammar = {"syntax": "regex", "definition": r"^[0-9]{2}:[0-9]{2}$"}
    tool = {"type": "custom", "custom": {"name": "time", "format": {"type": "grammar", "grammar": grammar}}}
    choice = {"type": "custom", "custom": {"name": "time"}}
    reply = fleet.openai.chat.completions.create(model="tiny", messages=user("Go"), tools=[tool], tool_choice=choice)
    assert re.fullmatch(grammar["definition"], reply.choices[0].message.tool_calls[0].custom.input)


def test_responses_gives_a_custom_call_whole_and_streamed_and_takes_it_back(fleet):
    tools = [
        {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}},
        {"type": "function", "name": "book", "parameters": TRIP},
    ]
    inputs = [""] * len(CALLS)
    with fleet.openai.responses.stream(model="parrot", input=SAID, tools=tools) as stream:
        for event in stream:
            if event.type.endswith(".delta"):
                inputs[event.output_index] += event.delta
        streamed = stream.get_final_response()
    assert inputs == INPUTS
    for response in (streamed, fleet.openai.responses.create(model="parrot", input=SAID, tools=tools)):
        assert [call.arguments if call.name == "book" else call.input for call in response.output] == INPUTS
    call = response.output[0]
    history = [*user("Go"), call, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}]
    prompt = fleet.openai.responses.create(model="parrot", input=history).output_text
    assert re.search(re.escape(json.dumps({"input": PATCH}, ensure_ascii=False)) + ".*Done", prompt, re.DOTALL)
