"""Formats that are learned from a template: what it writes is read back, and a grammar holds a call to its schema."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import templates
from shared.errors import RequestError
from shared.jobs import Constraint, Tool
from tests.worker.support import admitted, job_of, load
from tests.worker.text.styles import STYLES, Style
from tests.worker.text.test_formats import read, summary
from worker.engine.protocol import Output
from worker.text.formats import GLM4, HERMES, LEARNED, LLAMA3
from worker.text.grammar import Grammars, may_be_slow
from worker.text.parsing import Parser
from worker.text.profile import Chat
from worker.text.scanner import Scanner
from worker.text.tools import with_tools

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 3},
        "city_note": {"type": ["string", "null"], "maxLength": 2},
        "days": {"type": "integer", "minimum": 0, "maximum": 99},
        "seat": {"$ref": "#/$defs/seat"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/seat"}, "maxItems": 2},
        "is_return": {"type": "boolean"},
    },
    "required": ["days"],
    "$defs": {"seat": {"enum": ["1", "12", "aisle"]}},
}
# No grammar of tags can hold a pattern, so this one's arguments are written as JSON.
CODED = {"type": "object", "properties": {"code": {"type": "string", "pattern": "^[a-c]{2}$"}}, "required": ["code"]}
TOOLS = [Tool("book", "", SCHEMA, True), Tool("book_again", "", CODED, True), Tool("wait", "", {}, True)]
BOOK = ("book", {"city": "7", "days": 7, "is_return": False, "seat": "12", "stops": ["1", "aisle"]})
CALLS = [BOOK, ("wait", {}), ("book", {"city": ' <"a",\n', "days": 0})]
USER = {"role": "user", "content": "Go"}

each_style = pytest.mark.parametrize("style", STYLES)
each_vocabulary = pytest.mark.parametrize("has_tokens", [False, True], ids=["markers as text", "markers as tokens"])


@cache
def profiles(style, has_tokens=False):
    """As the model comes, and as it is served."""
    source = STYLES[style].source
    raw = templates.profile_of(source, sorted(set(re.findall(r"<\|\w+\|>|</?hm>", source))) if has_tokens else [])
    return raw, with_tools(raw)


def written(style, text="", calls=(), thought=""):
    """The assistant's turn, straight from the template."""
    show = json.dumps if style == "arguments as text" else dict
    calls = [{"id": "call_9", "function": {"name": name, "arguments": show(values)}} for name, values in calls]
    turn = {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": calls}
    return profiles(style)[0].chat_template(Chat([USER, turn])).split("<|assistant|>")[1].removesuffix("</s>")


def parser_of(style, tools=TOOLS):
    return Parser(job_of(tools=tools), profiles(style)[1].reply_format, is_thinking=False)


def grammar_of(profile, own=None, **asked):
    grammars = Grammars(profile.vocabulary, profile.eos_ids, profile.vocabulary.size)
    return grammars.for_job(job_of(**asked), own or profile.reply_format, is_thinking=False)


def allows(profile, grammar, reply):
    ids = [*profile.vocabulary.encode(reply, add_special_tokens=False), min(profile.eos_ids)]
    return grammar.copy().count_allowed(ids) == len(ids)


@each_style
@each_vocabulary
def test_what_a_template_writes_is_read_back_whole_and_letter_by_letter(style, has_tokens):
    own, thought = profiles(style, has_tokens)[1].reply_format, "Hm, <b>." if STYLES[style].thought else ""
    assert own.name == LEARNED
    for text, calls in [("Sure.", CALLS), ("", CALLS[:1]), ("Just text, with a < and %%% in it.", [])]:
        reply = written(style, text, calls, thought)
        for cuts in ((), range(len(reply))):
            found = read(Parser(job_of(tools=TOOLS), own, is_thinking=False), reply, cuts)
            assert summary(found) == (thought, text, calls)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_a_damaged_reply_in_any_style_never_raises_and_its_split_makes_no_difference(data):
    style = data.draw(st.sampled_from(sorted(STYLES)))
    reply = written(style, "Sure.", CALLS, "Hm.")
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(reply))] * 2)))
    text = reply[:start] + data.draw(st.text("{}[](),:=\"'\\u \n<a", max_size=4)) + reply[end:]
    cuts = data.draw(st.sets(st.integers(0, len(text))))
    assert read(parser_of(style), text, cuts) == read(parser_of(style), text)


@each_style
def test_a_long_string_is_streamed_and_a_cut_call_is_left_open(style):
    reply = written(style, calls=[("book", {"city": "high water"})])
    found = read(parser_of(style), reply[: reply.index("water") + 2])
    assert [(call.name, call.arguments) for call in found.calls] == [("book", '{"city": "high wa')]


@pytest.mark.parametrize("filler", [" ", "a", "<", '<|do|>[{"n": ["', "<run=", "<|ns|><a>", "[", "<hm>"])
@pytest.mark.parametrize("style", ["objects in a list", "nested tags", "Python", "tags as Python prints them"])
def test_the_text_that_is_looked_at_grows_no_faster_than_the_reply(style, filler, monkeypatch):
    parser_of(style)  # Learning the format reads samples, once, which is no part of a reply's cost.
    sizes, plain = [], Scanner._slice
    monkeypatch.setattr(Scanner, "_slice", lambda *given: sizes.append(len(text := plain(*given)) + 1) or text)

    def cost(times):
        sizes.clear()
        call = written(style, calls=[("book", {"stops": ["HERE"]})])
        for reply in (filler * times, call.replace("HERE", filler * times)):
            read(parser_of(style), reply, range(0, len(reply), 3))
        return sum(sizes)

    assert cost(1600) < 2.5 * cost(800)


@each_style
@each_vocabulary
def test_whatever_the_grammar_of_a_required_call_allows_is_read_as_calls_that_fit(style, has_tokens):
    profile, draw = profiles(style, has_tokens)[1], random.Random(0)
    own = profile.reply_format.within_answer()
    start, schemas = (
        grammar_of(profile, own, tools=TOOLS, tool_choice="required"),
        {t.name: t.parameters for t in TOOLS},
    )
    for _ in range(8):
        grammar, ids = start.copy(), []
        while (token := draw.choice(np.frombuffer(grammar.allowed([]), np.uint8).nonzero()[0])) not in profile.eos_ids:
            grammar.advance(int(token))
            ids.append(int(token))
            assert len(ids) < 20_000, "The grammar has no way to end."
        _, text, calls = summary(read(parser_of(style), profile.vocabulary.decode(ids)))
        assert (text, bool(calls)) == ("", True)
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])


@each_style
@each_vocabulary
def test_a_strict_tool_binds_its_calls_in_the_templates_own_form_and_leaves_text_free(style, has_tokens):
    profile = profiles(style, has_tokens)[1]
    grammar = grammar_of(profile, tools=TOOLS)
    assert allows(profile, grammar, written(style, "Any text."))
    for text in ("", "Sure."):
        good, bad = ([("book", {"city": "Rio", "days": days}), ("wait", {})] for days in (7, 700))
        assert [allows(profile, grammar, written(style, text, calls)) for calls in (good, bad)] == [True, False]


@pytest.mark.parametrize(("own", "call"), [(LLAMA3, '{"name": "book", "parameters": %s}'), (GLM4, "book\n%s")])
def test_a_strict_tool_binds_a_call_that_no_marker_opens(own, call):
    profile = profiles("tags")[1]
    grammar = grammar_of(profile, own, tools=TOOLS)
    replies = ['{"name": "Ada"}', "books", call % '{"days": 7}', call % '{"days": 700}']
    assert [allows(profile, grammar, reply) for reply in replies] == [True, True, True, False]


TEXT, NULL, NUMBER = {"type": "string"}, {"type": "null"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [TEXT, NULL]}, "None", None),
        ({"anyOf": [TEXT, NULL]}, "12", "12"),
        (TEXT | {"nullable": True}, "null", None),
        (TEXT, "null", "null"),
        ({"enum": ["null", None]}, "null", "null"),
        ({"enum": ["a", 2]}, "2", 2),
        ({"const": "2"}, "2", "2"),
        ({"$ref": "#/$defs/maybe"}, "null", None),
        ({"allOf": [{"$ref": "#/$defs/maybe"}]}, "true", "true"),
        ({"$ref": "#/$defs/loop"}, "3", 3),
        ({"oneOf": [NUMBER, NULL]}, "3", 3),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": "object"}, "{'a': [None, \"it's\", 'b\\n\\u00e9'],}", {"a": [None, "it's", "b\né"]}),
        ({}, "[not a list]", "[not a list]"),
        ({"type": 7, "anyOf": "x", "$ref": []}, "1.5", 1.5),
    ],
)
def test_a_value_in_tags_has_the_type_that_its_schema_gives(schema, text, value):
    definitions = {"maybe": {"anyOf": [TEXT, NULL]}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}
    job = job_of(tools=[Tool("f", "", {"properties": {"a": schema}, "$defs": definitions})])
    reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert summary(read(Parser(job, HERMES, is_thinking=False), reply))[2] == [("f", {"a": value})]


def test_a_tag_that_says_its_type_tells_the_word_null_from_null():
    calls = [("book", {"city_note": value}) for value in ("null", None)]
    style = "tags that say their type"
    assert summary(read(parser_of(style), written(style, calls=calls)))[2] == calls


def test_a_template_whose_calls_do_not_read_back_has_tools_spelled_out():
    source = Style("<tool_call>{{ f.name }}ARGUMENTS</tool_call>", "<set={{ k }}>{{ v | e }}</set>").source
    profile = with_tools(templates.profile_of(source))
    assert "You can call" in profile.chat_template(Chat([USER], tools=[TOOLS[0].for_template()]))
    assert (profile.reply_format.calls, profile.reply_format.thought) == (HERMES.calls, ("<hm>", "</hm>"))
    assert templates.examine(source) == ("Hermes", False, True)


def test_a_model_whose_template_lists_no_tools_is_read_in_both_its_own_format_and_the_one_it_is_told():
    style = "a numbered head"
    profile = with_tools(templates.profile_of(STYLES[style].source.replace("{{ tools | tojson }}", "")))
    assert "You can call" in profile.chat_template(Chat([USER], tools=[TOOLS[0].for_template()]))
    reply = written(style, calls=[BOOK]) + '<tool_call>{"name": "wait"}</tool_call>'
    parser = Parser(job_of(tools=TOOLS), profile.reply_format, is_thinking=False)
    assert summary(read(parser, reply)) == ("", "", CALLS[:2])


@pytest.mark.parametrize(
    ("thought", "prompt_end", "reply", "reasoning"),
    [
        ("<hm>THOUGHT</hm>", "", "<hm>Hm.</hm>Yes", "Hm."),
        ("<hm>THOUGHT</hm>", "<hm>", "Hm.</hm>Yes", "Hm."),
        ("<hm>THOUGHT</hm>", "<hm></hm>", "Yes", ""),
        ("THOUGHT [MY ANSWER] ", "Let me think about all of this:", "Hm. [MY ANSWER] Yes", "Hm."),
    ],
)
def test_reasoning_is_parted_from_the_answer_wherever_the_prompt_leaves_off(
    tiny, thought, prompt_end, reply, reasoning
):
    model = load(tiny, chat_template=Style("", thought=thought, prompt_end=prompt_end).source)
    [choice] = admitted(job_of(messages=[USER], max_tokens=50), model).choices
    delta = choice.advance(Output(choice, model.text.vocabulary.encode(reply, add_special_tokens=False)))
    assert (delta.reasoning, delta.text) == (reasoning, "Yes")


def test_a_token_that_ends_only_turns_with_calls_ends_the_reply():
    source = Style("<run={{ f.name }}>{{ f.arguments | tojson }}</run>").source
    source = source.replace("{{ eos_token }}", "{{ '<|wait|>' if m.tool_calls else eos_token }}")
    profile = with_tools(templates.profile_of(source, ["<|wait|>"]))
    assert profile.vocabulary.id_of("<|wait|>") in profile.eos_ids


UNENFORCEABLE = {
    "pattern": TEXT | {"pattern": "^(?!\\.)[a-z.]+@[a-z]+$"},
    "format": TEXT | {"format": "colour"},
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "patternProperties": {"type": "object", "patternProperties": {"^(?=a)": {}}, "additionalProperties": False},
    "$ref": {"$ref": "elsewhere.json"},
    "not": {"not": TEXT},
}


@pytest.mark.parametrize("style", ["a numbered head", "tags that say their type"])
@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_a_keyword_that_cannot_be_enforced_is_passed_over_unless_its_tool_is_strict(style, keyword):
    profile, parameters = profiles(style)[1], {"properties": {"days": NUMBER, "pattern": UNENFORCEABLE[keyword]}}
    grammar = grammar_of(profile, tools=[*TOOLS, Tool("mail", "", parameters)], tool_choice="required")
    replies = [written(style, calls=[("mail", {"days": days})]) for days in (1, "one")]
    if style != "a numbered head" and not allows(profile, grammar, replies[0]):  # Its arguments are in JSON.
        replies = [f'<use tool="mail">{{"days": {days}}}</use>' for days in (1, '"one"')]
    assert [allows(profile, grammar, reply) for reply in replies] == [True, False]
    with pytest.raises(RequestError, match=f"tool mail has the keyword {re.escape(keyword)} at #/properties/pattern"):
        grammar_of(profile, tools=[*TOOLS, Tool("mail", "", parameters, True)], tool_choice="required")


def test_tools_too_many_for_a_grammar_of_tags_are_held_to_json():
    profile = profiles("tags")[1]
    tools = [Tool(f"t{n}", "", {"properties": {f"key_{n}_{k}": NUMBER for k in range(6)}}) for n in range(512)]
    grammar = grammar_of(profile, tools=tools, tool_choice="required")
    good, bad = (f'<uses>\n<use tool="t7">{{"key_7_0": {value}}}\n</use></uses>' for value in (1, "true"))
    assert (allows(profile, grammar, good), allows(profile, grammar, bad)) == (True, False)
    assert summary(read(parser_of("tags", tools), good))[2] == [("t7", {"key_7_0": 1})]


def test_a_tool_whose_schema_fails_as_a_whole_is_named():
    unclear = Tool("mail", "", {"properties": {"to": {"oneOf": [TEXT, TEXT | {"minLength": 1}]}}}, True)
    with pytest.raises(RequestError, match=r"in the tool mail, .*oneOf"):
        grammar_of(profiles("tags")[1], tools=[TOOLS[0], unclear, *TOOLS[1:]])


@pytest.mark.parametrize(
    "source",
    [
        'root ::= item ("," item)*  # A list.\nitem ::= [a-c]+ | "(" root ")"',
        'start: item ("," item)*  // A list.\nitem: /[a-c]+/ | "(" start ")"',
    ],
    ids=["GBNF", "Lark"],
)
def test_a_clients_grammar_binds_the_answer_after_any_reasoning(source):
    profile, constraint = profiles("tags")[1], Constraint("grammar", "grammar", source)
    grammar = grammar_of(profile, constraint=constraint)
    replies = ["ab,(c,a)", "<hm>Why?</hm>a", "(a", "d"]
    assert [allows(profile, grammar, reply) for reply in replies] == [True, True, False, False]
    assert may_be_slow(job_of(constraint=constraint))


@pytest.mark.parametrize(
    "source",
    ["", "root ::= missing", 'root ::= "a', "start: missing", "start: </s>", 'a ::= "a"\n' * 3000],
    ids=lambda source: source[:16],
)
def test_a_bad_grammar_is_refused_by_its_field(source):
    with pytest.raises(RequestError, match=r"^guided_grammar: It cannot be enforced"):
        grammar_of(profiles("tags")[1], constraint=Constraint("guided_grammar", "grammar", source))


def test_the_report_counts_only_templates_that_write_calls(tmp_path, monkeypatch, capsys):
    (tmp_path / "tags.jinja").write_text(STYLES["tags"].source)
    (tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    monkeypatch.setattr("sys.argv", ["templates", str(tmp_path)])
    templates.main()
    assert "Of 2 templates, 1 write calls, and 1 of those read back." in capsys.readouterr().out
