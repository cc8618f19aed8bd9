"""Each family's way of writing reasoning and calls: read however it is split, and written when a call is forced."""

import json
import re
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer
from transformers.utils.chat_parsing import ResponseParser

from bench.harness.checkpoints import write_tiny
from shared.chunks import merge
from shared.errors import RequestError
from shared.jobs import Constraint, Sampling, Tool
from tests.worker.support import admitted, job_of, load, prompt_of, run_jobs
from worker.engine.protocol import Output
from worker.text.formats import known_format, with_thought
from worker.text.parsing import DeclaredParser, Parser

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 3}, "days": {"enum": [1, 2]}}}
TOOLS = [Tool("book", "Books a trip.", SCHEMA | {"required": ["city"]}), Tool("wait", "", {})]
ARGUMENTS = '{"city": "a\\"}", "days": 2}'
BOOK, WAIT = ("book", {"city": 'a"}', "days": 2}), ("wait", {})
# A sign of the template, a reply, and its reasoning, text and calls.
REPLIES = [
    (
        "<tool_call></think>",
        f'<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{{"name": "book", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>{"name": "wait"}</tool_call>',
        ("Hm.", "Sure.", [BOOK, WAIT]),
    ),
    ("<tool_call>", f'<tool_call>{{"arguments": {ARGUMENTS}, "id": 3, "name": "book"}}</tool_call>', ("", "", [BOOK])),
    ("<tool_call>", f'<tool_call>{{"name": "book", "arguments": {json.dumps(ARGUMENTS)}}}', ("", "", [BOOK])),
    ("<tool_call>", "a <tool_call>{oops}</tool_call> <tool ", ("", "a <tool_call>{oops}</tool_call> <tool ", [])),
    (
        "<tool_call>",
        '<tool_call>{"name": "book", "arguments": {\n"city": "a\n\\\\\t\\"b"\n}}</tool_call>',
        ("", "", [("book", {"city": 'a\n\\\t"b'})]),
    ),
    ("<tool_call>", "Wrap it in <tool_call> tags.", ("", "Wrap it in <tool_call> tags.", [])),
    (
        "<tool_call>",
        "<tool_call><function=wait><parameter=long>\nFalse\n</parameter></function></tool_call>",
        ("", "", [("wait", {"long": False})]),
    ),
    ("<tool_call></think>", " <thinking> is fine\n", ("", " <thinking> is fine\n", [])),
    (
        "<tool_call>",
        "<tool_call>book\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>"
        "<arg_value>2</arg_value>\n</tool_call><tool_call>wait</tool_call>",
        ("", "", [("book", {"city": "12", "days": 2}), WAIT]),
    ),
    (
        "<tool_call>",
        "<tool_call>\n<function=book>\n<parameter=city>\nA\nB\n</parameter>\n</function>\n</tool_call>",
        ("", "", [("book", {"city": "A\nB"})]),
    ),
    (
        "<|python_tag|>",
        f'{{"name": "book", "parameters": {ARGUMENTS}}}; {{"name": "wait", "parameters": {{}}}}',
        ("", "", [BOOK, WAIT]),
    ),
    (
        "<|python_tag|>",
        f'<|python_tag|>{{"type": "function", "name": "book", "parameters": {ARGUMENTS}}}',
        ("", "", [BOOK]),
    ),
    ("<|python_tag|>", '{"name": "Ada", "age": 3}', ("", '{"name": "Ada", "age": 3}', [])),
    (
        "[TOOL_CALLS]",
        f'[TOOL_CALLS] [{{"name": "book", "arguments": {ARGUMENTS}}}, {{"name": "wait"}}]',
        ("", "", [BOOK, WAIT]),
    ),
    (
        "[ARGS][/THINK]",
        f"[THINK]Hm.[/THINK]Sure.[TOOL_CALLS]book[ARGS]{ARGUMENTS}[TOOL_CALLS]wait[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        ("Hm.", "Sure.", [BOOK, WAIT]),
    ),
    ("<tool_call><channel|>", "<|channel>thought\nHm.\n<channel|>Sure.", ("Hm.", "Sure.", [])),
    ("[gMASK]", f"book\n{ARGUMENTS}<|assistant|>wait\n{{}}", ("", "", [BOOK, WAIT])),
    ("[gMASK]", "\nbooks are good", ("", "books are good", [])),
    (
        "<|channel|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Sure.",
        ("Hm.", "Sure.", []),
    ),
    (
        "<|channel|>",
        f"<|channel|>commentary to=functions.book <|constrain|>json<|message|>{ARGUMENTS}",
        ("", "", [BOOK]),
    ),
    ("<|channel|>", f" to=functions.book<|channel|>commentary json<|message|>{ARGUMENTS}", ("", "", [BOOK])),
]


def read(parser, text, cuts=()):
    ends = [*sorted(cuts), len(text)]
    pieces = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    [whole] = merge([*(parser.feed(piece, is_last=False) for piece in pieces), parser.feed("", is_last=True)])
    return whole


def parser_for(sign):
    return Parser(job_of(tools=TOOLS), with_thought(known_format(sign), sign, lambda _: False), is_thinking=False)


def summary(delta):
    return delta.reasoning, delta.text, [(call.name, json.loads(call.arguments)) for call in delta.calls]


@pytest.mark.parametrize(("sign", "reply", "expected"), REPLIES)
def test_a_reply_reads_the_same_whole_and_letter_by_letter(sign, reply, expected):
    assert summary(read(parser_for(sign), reply)) == expected
    assert summary(read(parser_for(sign), reply, range(len(reply)))) == expected


@given(st.data())
def test_a_damaged_reply_never_raises_and_its_split_makes_no_difference(data):
    sign, reply, _ = data.draw(st.sampled_from(REPLIES))
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(reply))] * 2)))
    text = reply[:start] + data.draw(st.text('{}[]",:\\ \n<a', max_size=3)) + reply[end:]
    cuts = data.draw(st.sets(st.integers(0, len(text))))
    assert read(parser_for(sign), text, cuts) == read(parser_for(sign), text)


def test_a_format_that_a_model_declares_is_read_by_transformers():
    call = {"open": "<fn>", "close": "</fn>", "repeats": True, "content": "json"}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>", "content": "text"}, "content": {"content": "text"}}
    declared = partial(ResponseParser, {"start_anchor": "BOT:", "fields": fields | {"tool_calls": call}})
    reply = f'<hm>Hm.</hm>Sure.<fn>{{"name": "book", "arguments": {ARGUMENTS}}}</fn>'
    assert summary(read(DeclaredParser(job_of(tools=TOOLS), declared, "BOT:"), reply, range(60))) == (
        "Hm.",
        "Sure.",
        [BOOK],
    )
    assert summary(read(DeclaredParser(job_of(tools=TOOLS), declared, "BOT:"), '<fn>{"name'))[1:] == ('{"name', [])
    assert summary(read(DeclaredParser(job_of(tools=TOOLS), declared, "BOT:"), "<fn>{}</fn>"))[1:] == ("{}", [])


SHOWS_ALL = "{{ tools | tojson }}{% for message in messages %}{{ message | tojson }}{% endfor %}"
FAMILIES = {
    "Hermes": ["<tool_call>", "</tool_call>"],
    "Llama 3": ["<|python_tag|>"],
    "Mistral": ["[TOOL_CALLS]", "[ARGS]"],
    "Mistral, in lists": ["[TOOL_CALLS]"],
    "GLM-4": ["[gMASK]", "<|assistant|>", "<|observation|>"],
    "Harmony": ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_is_written_in_the_models_own_format_with_its_special_tokens(tmp_path, family):
    tokenizer = AutoTokenizer.from_pretrained(write_tiny(tmp_path, vocab_size=264, eos_token_id=256))
    tokenizer.eos_token, tokenizer.chat_template = (
        "<|start|>" if family != "Harmony" else None,
        f"{{# {FAMILIES[family]} #}}{SHOWS_ALL}",
    )
    tokenizer.add_special_tokens({"extra_special_tokens": FAMILIES[family]})
    tokenizer.save_pretrained(tmp_path)
    model = load(tmp_path, max_model_len=2048)
    assert model.text.reply_format.name == family.partition(",")[0]

    called = {"id": "call_1", "type": "function", "function": {"name": "wait", "arguments": '{"for": 1}'}}
    history = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [called]}]
    history += [{"role": "tool", "tool_call_id": "call_1", "content": "Waited"}]
    no_thought = Sampling(temperature=1, logit_bias={64: -100})  # The id of a, with which Harmony's analysis begins.
    asked = {"messages": history, "ignore_eos": False, "max_tokens": 600, "sampling": no_thought}
    forced = job_of(tools=TOOLS, tool_choice="required", forced_tool="book", **asked)
    call, answer = run_jobs(model, forced, job_of(constraint=Constraint("f", "choice", ["yes", "no"]), **asked))
    assert (call.finish_reason, call.text, [one.name for one in call.calls]) == ("tool_calls", "", ["book"])
    assert len(json.loads(call.calls[0].arguments)["city"]) <= 3
    assert answer.text in ("yes", "no")

    prompt = model.text.vocabulary.decode(prompt_of(model, forced))
    assert ("You can call" in prompt, "Books a trip." in prompt) == (False, True)
    assert ("call_1" in prompt) == (family in ("Hermes", "Llama 3", "Harmony"))
    assert ('"role": "observation"' if family == "GLM-4" else '"arguments": {"for": 1}') in prompt


@pytest.mark.parametrize("is_special", [True, False], ids=["as in a checkpoint", "as in a GGUF file"])
@pytest.mark.parametrize(
    ("ending", "reply", "reasoning"),
    [
        ("", "<|channel>thought\nHm.<channel|>yes", "Hm."),
        ("", "yes", ""),
        ("<|channel>thought\n", "Hm.<channel|>yes", "Hm."),
        ("<|channel>thought\n<channel|>", "yes", ""),
    ],
)
def test_gemma_4s_thought_channel_is_reasoning_and_a_grammar_allows_it(tmp_path, is_special, ending, reply, reasoning):
    tokenizer = AutoTokenizer.from_pretrained(write_tiny(tmp_path, vocab_size=264))
    tokenizer.add_tokens(["<|channel>", "<channel|>"], special_tokens=is_special)
    tokenizer.chat_template = "{{ messages[0].content }}{{ " + repr(ending) + " }}"
    tokenizer.save_pretrained(tmp_path)
    model, ids = load(tmp_path), tokenizer.encode(reply, add_special_tokens=False)
    asked = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 50, "ignore_eos": False}
    job = job_of(constraint=Constraint("f", "choice", ["yes", "no"]), **asked)
    [choice] = admitted(job, model).choices
    delta = choice.advance(Output(choice, ids))
    assert (delta.reasoning, delta.text) == (reasoning, "yes")


@pytest.mark.parametrize(
    ("source", "roles"),
    [
        ("", "system user assistant user"),
        ("{# <|python_tag|> #}{{ tools | tojson }}", "system user assistant tool assistant tool user"),
    ],
    ids=["spelled out", "one call a turn"],
)
def test_a_coding_agents_history_suits_a_strict_template(tiny, source, roles):
    model = load(tiny, chat_template=source + "{% for message in messages %}«{{ message.role }}»{% endfor %}")
    calls = [{"id": name, "type": "function", "function": {"name": "wait", "arguments": "{}"}} for name in "ab"]
    history = [{"role": role, "content": "Text"} for role in ("system", "developer", "user")]
    history += [{"role": "assistant", "content": "", "tool_calls": calls}]
    history += [{"role": "tool", "tool_call_id": name, "content": "Done"} for name in "ab"]
    history += [{"role": "user", "content": "And?"}]
    prompt = model.text.vocabulary.decode(prompt_of(model, job_of(messages=history, tools=TOOLS)))
    assert re.findall("«(.*?)»", prompt) == roles.split()


def test_a_token_that_the_model_has_no_row_for_is_refused(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(write_tiny(tmp_path))
    tokenizer.add_tokens([f"<extra{number}>" for number in range(600)])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(RequestError, match="<extra599>, a token that this model cannot read"):
        prompt_of(load(tmp_path), job_of(prompts=["a <extra599>"]))
