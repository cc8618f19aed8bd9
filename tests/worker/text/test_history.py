"""No history is refused, and all of its text reaches the model, whatever the temper of the template."""

import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.harness.checkpoints import byte_tokenizer
from shared.jobs import Tool
from tests.worker.text.templates import TEMPERS, profile_of, template
from worker.text.profile import Chat
from worker.text.templates import jinja_template

TOOLS = [Tool("look", "Looks.", {"type": "object", "properties": {"at": {"type": "string"}}}).for_template()]
KINDS = "system developer user user assistant empty call call+text two-calls cut-call tool tool nameless-tool".split()


@cache
def fitted(temper):
    return profile_of(TEMPERS[temper]).chat_template


def history(kinds):
    """The messages, and the words in them."""
    messages, words, waiting = [], [], []

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    for kind in kinds:
        if "call" in kind:
            waiting = [f"id{len(messages)}-{number}" for number in range(1 + (kind == "two-calls"))]
            content, end = word() if "text" in kind else "", "" if "cut" in kind else '"}'
            functions = [{"name": "look", "arguments": '{"at": "' + word() + end} for _ in waiting]
            calls = [{"id": one, "type": "function", "function": f} for one, f in zip(waiting, functions, strict=True)]
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        elif "tool" in kind:
            pairing = {"tool_call_id": waiting.pop(0) if waiting else "lost"} if kind == "tool" else {}
            messages.append({"role": "tool", "content": word()} | pairing)
        else:
            messages.append(
                {"role": "assistant", "content": ""} if kind == "empty" else {"role": kind, "content": word()}
            )
    return messages, words


@pytest.mark.parametrize("temper", TEMPERS)
@given(kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=7), has_tools=st.booleans())
def test_every_text_of_any_history_reaches_the_model_once(temper, kinds, has_tools):
    messages, words = history(kinds)
    before = json.dumps(messages)
    prompt = fitted(temper)(Chat(messages, tools=TOOLS * has_tools))
    assert [prompt.count(word) for word in words] == [1] * len(words)
    assert ("Looks." in prompt, prompt.endswith("<|start|>assistant\n")) == (has_tools, True)
    assert json.dumps(messages) == before


@pytest.mark.parametrize("temper", TEMPERS)
@given(kinds=st.lists(st.sampled_from(["user", "assistant", "system", "empty"]), max_size=5))
def test_a_history_that_the_template_shows_whole_is_left_as_it_is(temper, kinds):
    messages, words = history(["user", *kinds])
    try:
        own = _unfitted(temper)(Chat(messages))
    except Exception:
        own = ""
    assert (fitted(temper)(Chat(messages)) == own) == all(word in own for word in words)


@cache
def _unfitted(temper):
    return jinja_template(byte_tokenizer(), TEMPERS[temper])


@pytest.mark.parametrize("temper", [name for name in TEMPERS if "tools" not in name and "question only" not in name])
def test_an_agents_calls_stay_in_the_templates_own_format(temper):
    kinds = "system user call+text tool two-calls tool tool system cut-call tool user empty developer user".split()
    prompt = fitted(temper)(Chat(history(kinds)[0], tools=TOOLS))
    assert (prompt.count("<|start|>tool\n"), "<tool_response>" in prompt) == (4, False)


@pytest.mark.parametrize("temper", [name for name in TEMPERS if "system" in name])
@pytest.mark.parametrize("earlier", ["system user", "system user assistant", "system user call tool"])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_system_message_stands_in_its_place_and_the_prefix_before_it_stays(temper, earlier, role):
    messages, words = history([*earlier.split(), role, "user"])
    before, after = (fitted(temper)(Chat(some, tools=TOOLS)) for some in (messages[:-2], messages))
    assert sorted(words, key=after.index) == words
    assert after.startswith(before[: before.index(words[-3]) + len(words[-3])])


def test_results_without_ids_are_paired_with_their_calls_in_order():
    calls = [{"id": "", "function": {"name": name, "arguments": "{}"}} for name in ("first", "second")]
    messages = [*history(["user"])[0], {"role": "assistant", "content": "", "tool_calls": calls}]
    messages += [{"role": "tool", "content": text} for text in ("one", "two")]
    prompt = fitted("one call a turn")(Chat(messages, tools=TOOLS))
    assert sorted(["first", "one", "second", "two"], key=prompt.index) == ["first", "one", "second", "two"]


@pytest.mark.parametrize("temper", TEMPERS)
def test_results_come_in_the_order_of_their_calls_unless_the_prompt_has_their_ids(temper):
    *before, first, second = history("user two-calls tool tool".split())[0]
    prompts = [
        fitted(temper)(Chat([*before, *some], tools=TOOLS)) for some in ([first, second], [second, first], [second])
    ]
    assert prompts[0] == prompts[1]
    assert prompts[2].index("No result") < prompts[2].index(second["content"])
    with_ids = profile_of(template().replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")).chat_template
    prompt = with_ids(Chat([*before, second, first], tools=TOOLS))
    assert prompt.index(second["content"]) < prompt.index(first["content"])


def test_arguments_that_are_a_list_reach_a_template_that_shows_only_objects():
    source = template().replace(
        "arguments | tojson", "arguments | tojson if (call.function.arguments | tojson)[0] != '['"
    )
    messages = history(["user", "call", "tool"])[0]
    messages[1]["tool_calls"][0]["function"]["arguments"] = '["Oslo"]'
    assert "Oslo" in profile_of(source).chat_template(Chat(messages, tools=TOOLS))


def test_a_schema_that_the_template_trips_over_is_told_in_words():
    walk = "{% for t in tools or [] %}{{ t.function.name }}{% for p in t.function.parameters.properties.values() %}"
    source = template(tools=walk + "{{ 'type ' + p.type }}{{ p.description }}{% endfor %}{% endfor %}")
    tool = Tool("look", "", {"type": "object", "properties": {"at": {"anyOf": [{"type": "null"}, {"const": 7}]}}})
    assert '{"const": 7}' in profile_of(source).chat_template(Chat(history(["user"])[0], tools=[tool.for_template()]))


def test_a_template_that_loops_over_its_tools_takes_a_chat_without_any():
    source = template(tools="{% for tool in tools %}{{ tool | tojson }}{% endfor %}")
    assert "word0x" in profile_of(source).chat_template(Chat(history(["user"])[0]))


def test_a_reply_can_be_continued_though_the_template_would_change_its_start():
    render = profile_of(template(body="{{ m.content | upper }}")).chat_template
    assert render(Chat(history(["user", "assistant"])[0], is_continued=True)).endswith("<|start|>assistant\nword1x")


@pytest.mark.parametrize(
    "shown",
    [
        "{{ m.content }}",
        "{{ m.content if m.content is string else m.content | map(attribute='text', default='') | join }}",
    ],
    ids=["prints the parts", "drops the image"],
)
def test_an_image_in_a_result_moves_to_where_the_template_has_a_place_for_it(shown):
    parts = "{% for part in m.content %}{{ part.text or '[IMG]' }}{% endfor %}"
    body = f"{{% if m.role == 'user' and m.content is not string %}}{parts}{{% else %}}{shown}{{% endif %}}"
    messages, _ = history(["user", "call", "tool"])
    messages[-1]["content"] = [{"type": "text", "text": "A chart"}, {"type": "image"}]
    prompt = profile_of(template(body=body, tools=""), images=object()).chat_template(Chat(messages))
    assert (prompt.count("[IMG]"), prompt.count("A chart"), "'type'" in prompt) == (1, 1, False)


@pytest.mark.parametrize(
    "thinks",
    ["enable_thinking", "thinking", "thinking_mode == 'enabled'", "thinking_budget | default(0) != 0"],
)
def test_a_wish_to_think_reaches_the_variable_that_the_template_reads(thinks):
    render = profile_of(template() + f"{{{{ 'Hm' if {thinks} else 'No' }}}}").chat_template
    asked = [{}, {"enable_thinking": True}, {"enable_thinking": False}, {"reasoning_effort": "high"}]
    assert [render(Chat(history(["user"])[0], options=one))[-2:] for one in asked] == ["No", "Hm", "No", "Hm"]


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes():
    source = template("reasoning_effort | default('low') not in ('low', 'high')") + "{{ reasoning_effort }}"
    assert (
        profile_of(source).chat_template(Chat(history(["user"])[0], options={"reasoning_effort": "max"}))[-4:] == "high"
    )
