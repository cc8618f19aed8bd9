"""Constrained replies. A random model follows no instructions, so only the grammar can make these valid."""

import itertools
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from shared.jobs import Constraint
from tests.api.dialects.samples import Trip, user
from tests.client import Stream, outcome, post, story
from tests.worker.support import job_of, load
from worker.text.grammar import MAX_GRAMMAR_BYTES

WORD = {"type": "string", "maxLength": 12}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SCHEMAS = [
    closed(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    closed(tags={"type": "array", "items": {"enum": ["a", "é", 3, None]}, "minItems": 1, "maxItems": 4}),
    closed(at={"$ref": "#/$defs/point"})
    | {"$defs": {"point": closed(x={"type": "number", "minimum": -1, "maximum": 1})}},
    closed(at={"$ref": "#/definitions/point"}) | {"definitions": {"point": closed(y={"type": "boolean"})}},
    closed(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    closed(day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"}),
    {"oneOf": [closed(kind={"const": "cat"}, lives={"enum": [7, 9]}), closed(kind={"const": "dog"})]},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    closed(maybe={"type": ["string", "null"], "maxLength": 4}) | {"required": []},
    {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 700},
]


def bound(schema, **fields):
    response_format = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    return story(None, 300, messages=user("Go"), ignore_eos=False, response_format=response_format) | fields


def choices(fleet, body):
    return post(fleet.gateway, body).raise_for_status().json()["choices"]


def test_of_200_sampled_replies_each_that_ends_validates(fleet):
    ended = 0
    for schema in SCHEMAS:
        for choice in choices(fleet, bound(schema, n=20, temperature=1.3)):
            if choice["finish_reason"] == "stop":
                ended += 1
                jsonschema.validate(
                    json.loads(choice["message"]["content"]), schema, format_checker=jsonschema.FormatChecker()
                )
    assert ended > 180


def test_the_parse_helper_and_json_object_work(fleet):
    reply = fleet.openai.chat.completions.parse(model="tiny", messages=user("Go"), response_format=Trip)
    assert isinstance(reply.choices[0].message.parsed, Trip)
    closing = {"92": 8, "1": 8}  # The ids of } and ".
    [choice] = choices(fleet, bound({}, response_format={"type": "json_object"}, logit_bias=closing))
    assert isinstance(json.loads(choice["message"]["content"]), dict)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"^\d{2}/[a-c]+\.$"}, r"[0-9]{2}/[a-c]+\."),
        ({"structured_outputs": {"regex": "(ja|nein)!"}}, "(ja|nein)!"),
        ({"guided_choice": ['say "x"', "a/b\n", "한"]}, 'say "x"|a/b\n|한'),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, "true|false"),
    ],
)
def test_a_regex_or_a_choice_is_matched_whole(fleet, fields, pattern):
    for choice in choices(fleet, story("Go", 200, ignore_eos=False, n=8, **fields)):
        assert re.fullmatch(pattern, choice["text"])


def test_a_model_may_think_before_its_constrained_answer(fleet):
    body = bound(
        {"const": 5}, messages=user("«Hm.</think>\n5»"), model="parrot", chat_template_kwargs={"enable_thinking": True}
    )
    assert choices(fleet, body)[0]["message"] == {"role": "assistant", "content": "5", "reasoning_content": "Hm."}


def test_guessing_ahead_changes_no_constrained_reply(fleet, tiny):
    fleet.stack.worker(tiny, name="plain", speculate=False, worker_ttl=20)
    for schema in SCHEMAS[:4]:
        assert choices(fleet, bound(schema)) == choices(fleet, bound(schema, model="plain"))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def test_a_bad_or_oversized_constraint_gets_a_quick_400_and_stalls_no_other_stream(fleet):
    long = story(tokens=1500)
    stream = Stream(fleet.gateway, long).started(1)
    refused = [
        (bound({"$ref": "#/$defs/nothing"}), "response_format", "nothing"),
        (bound({"type": "bird"}), "response_format", "bird"),
        (
            bound({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
            "response_format",
            "uniqueItems",
        ),
        (bound({"type": "integer", "minimum": 5, "maximum": 1}), "response_format", "cannot be enforced"),
        (bound({"enum": [f"value {n}" for n in range(30000)]}), "response_format", f"limit of {MAX_GRAMMAR_BYTES}"),
        (bound(nested(180)), "response_format", "cannot be enforced"),
        (bound({}, response_format={"type": "json_schema"}), "response_format.json_schema", "required"),
        (bound({}, guided_regex="a"), "guided_regex", "one constraint"),
        (bound({}, ignore_eos=True), "ignore_eos", "where its grammar does"),
        (story(guided_regex="(a", ignore_eos=False), "guided_regex", "cannot be enforced"),
        (story(structured_outputs={"structural_tag": "a"}), "structured_outputs.structural_tag", "not permitted"),
    ]
    for body, field, words in refused:
        started, response = time.monotonic(), post(fleet.gateway, body)
        error = response.json()["error"]
        assert (response.status_code, error["param"], words in error["message"]) == (400, field, True), error
        assert time.monotonic() - started < 5
    assert stream.outcome == outcome(post(fleet.gateway, long).json())


def test_compiling_a_grammar_leaves_other_threads_running(smol):
    profile = load(smol, engine="stock").text
    schema = closed(**{f"field {n}": {"type": "string", "pattern": f"^[a-z]{{1,{n}}}$"} for n in range(1, 900)})
    job = job_of(constraint=Constraint("f", "json", schema))
    with ThreadPoolExecutor(1) as thread:
        started = time.monotonic()
        compiling, ticks = (
            thread.submit(profile.grammars.for_job, job, profile.reply_format, is_thinking=False),
            [started],
        )
        while not compiling.done():
            time.sleep(0.001)
            ticks.append(time.monotonic())
    compiling.result()
    assert max(later - earlier for earlier, later in itertools.pairwise(ticks)) < (ticks[-1] - started) / 2
