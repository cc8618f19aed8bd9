"""Chat and completions on real models, mostly through the official client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import TypeAdapter
from transformers import AutoTokenizer

from api.dialects import dialects
from tests.client import Stream, http, outcome, post
from tests.worker.engine.support import reference_model, reference_tokens

STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
CHAT = {"model": "smol", "messages": STORY, "temperature": 0, "max_tokens": 14}
TEXT = {"model": "gpt2", "prompt": "My favourite colour is", "temperature": 0, "max_tokens": 14}
both = pytest.mark.parametrize("body", [CHAT, TEXT], ids=["chat", "completions"])


def ask(served, body):
    response = post(served.gateway, body)
    assert response.status_code == 200, response.text
    return outcome(response.json())


def text(served, body):
    return ask(served, body)[0][0][0]


def test_chat_gives_what_transformers_gives_with_the_models_template(served, smol):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    prompt = tokenizer.apply_chat_template(STORY, add_generation_prompt=True).input_ids
    reply = served.client.chat.completions.create(**CHAT)
    assert reply.choices[0].message.content == tokenizer.decode(reference_tokens(reference_model(smol), prompt, 14))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 14)
    assert reply.id == f"chatcmpl-{reply._request_id}"


def test_a_reply_ends_at_the_end_of_its_turn_unless_told_to_ignore_it(served):
    body = CHAT | {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}
    [(content, reason)], _, count = ask(served, body)
    assert (reason, "<|" in content, count < 20) == ("stop", False, True)
    [(longer, reason)], _, count = ask(served, body | {"ignore_eos": True})
    assert (reason, longer.startswith(content), count) == ("length", True, 20)


def test_the_clients_accumulator_builds_the_unstreamed_reply(served):
    body = CHAT | {"n": 2, "temperature": 1, "seed": 3, "logprobs": True, "top_logprobs": 2, "stop": "a"}
    with served.client.chat.completions.stream(**body) as stream:
        streamed = stream.get_final_completion().choices
    whole = served.client.chat.completions.create(**body).choices
    assert whole[0].message.content != whole[1].message.content
    for left, right in zip(streamed, whole, strict=True):
        assert (left.message.role, left.message.content) == ("assistant", right.message.content)
        assert left.logprobs.content == right.logprobs.content


@both
def test_replies_match_the_published_schemas_and_openais(served, body):
    is_chat = body is CHAT
    dialect = dialects()["chat" if is_chat else "completions"]
    body = body | {"logprobs": True if is_chat else 2}
    whole = post(served.gateway, body).json()
    assert TypeAdapter(dialect.reply_schema).validate_python(whole) == whole
    (ChatCompletion if is_chat else Completion).model_validate(whole)
    for event in Stream(served.gateway, body).finished().events:
        assert TypeAdapter(dialect.event_schema).validate_python(event) == event
        if is_chat:
            ChatCompletionChunk.model_validate(event)


def test_the_reference_page_has_every_schema_that_it_names(served):
    response = http.get(f"{served.gateway.url}/openapi.json")
    schemas = response.json()["components"]["schemas"]
    named = {part.partition('"')[0] for part in response.text.split("#/components/schemas/")[1:]}
    assert (
        {"ChatRequest", "ChatCompletionChunk", "CompletionRequest", "Completion", "ErrorBody"} <= named <= set(schemas)
    )
    assert schemas["ChatRequest"]["required"] == ["model", "messages"]
    assert http.get(f"{served.gateway.url}/docs").status_code == 200


@pytest.mark.parametrize("character", ["😀", "한"])
def test_a_character_split_over_tokens_is_streamed_whole(served, character):
    for limit in range(1, 13):
        body = TEXT | {"prompt": character * 12, "max_tokens": limit}
        streamed = Stream(served.gateway, body).outcome
        assert streamed == ask(served, body)
        assert "\ufffd" not in streamed[0][0][0][:-1]
    assert character in streamed[0][0][0]


@both
def test_no_part_of_a_stop_string_is_streamed(served, body):
    body = body | {"temperature": 1, "seed": 0, "max_tokens": 20, "ignore_eos": True}
    baseline = text(served, body)
    start = next(at for at in range(8, len(baseline)) if baseline[at - 1 : at + 1].isalpha())
    stop = baseline[start : start + 12]
    assert Stream(served.gateway, body | {"stop": stop}).outcome[0] == [(baseline.partition(stop)[0], "stop")]
    assert Stream(served.gateway, body | {"stop": [baseline[-5:] + "\0"]}).outcome[0] == [(baseline, "length")]


def test_a_completion_keeps_its_leading_space(served, gpt2):
    tokenizer = AutoTokenizer.from_pretrained(gpt2)
    prompt = tokenizer(TEXT["prompt"]).input_ids
    streamed = "".join(event.choices[0].text for event in served.client.completions.create(**TEXT, stream=True))
    assert TEXT["prompt"] + streamed == tokenizer.decode(prompt + reference_tokens(reference_model(gpt2), prompt, 14))


@both
def test_usage_comes_once_and_last_and_only_when_asked_for(served, body):
    asked = Stream(served.gateway, body)
    assert asked.outcome == ask(served, body)
    assert asked.events[-1]["choices"] == []
    assert [event["usage"] for event in asked.events[:-1]] == [None] * (len(asked.events) - 1)
    for options in ({}, None):
        unasked = Stream(served.gateway, body | {"stream_options": options}).finished()
        assert all(event["choices"] and "usage" not in event for event in unasked.events)
        assert unasked.lines[-2:] == ["data: [DONE]", ""]


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_reply_cut_by_its_limit_says_length(served, field):
    body = CHAT | {"max_tokens": None, field: 3}
    [(_, reason)], _, count = whole = ask(served, body)
    assert (reason, count) == ("length", 3)
    assert Stream(served.gateway, body).outcome == whole


@both
@pytest.mark.parametrize("narrowest", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-30, "top_p": 1}])
def test_the_narrowest_sampling_is_greedy(served, body, narrowest):
    assert Stream(served.gateway, body | {"temperature": 2} | narrowest).outcome == ask(served, body)


@both
def test_null_means_absent_and_hints_are_accepted(served, body):
    body = body | {"max_tokens": 2}
    fields = dialects()["chat" if "messages" in body else "completions"].request.model_fields.keys() - body.keys()
    hints = {"logit_bias": {}, "user": "", "store": True, "metadata": {"a": "b"}, "tools": [], "stop": "", "novel": 1}
    expected = ask(served, body)
    for more in [*({field: None} for field in fields), dict.fromkeys([*fields, "tools", "response_format"]), hints]:
        assert ask(served, body | more) == expected
    assert ask(served, TEXT | {"max_tokens": None})[2] == 16


def test_a_developer_message_is_a_system_message_and_parts_are_text(served):
    def reply(role, content):
        return ask(served, CHAT | {"messages": [{"role": role, "content": content}, *STORY], "max_tokens": 4})

    parts = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    assert reply("developer", "Be brief.") == reply("system", "Be brief.") == reply("system", parts)


def test_a_tool_call_turn_needs_no_content(served):
    call = {"id": "c1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c1", "content": "noon"}
    turns = [{"role": "assistant", "tool_calls": [call]} | more for more in ({}, {"content": None}, {"content": ""})]
    replies = [ask(served, CHAT | {"messages": [*STORY, turn, result], "max_tokens": 2}) for turn in turns]
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize("top", [1, 10])
@pytest.mark.parametrize("new_tokens", [0, 1])
def test_echo_scores_every_prompt_token_as_a_forward_pass_does(served, gpt2, top, new_tokens):
    prompt = "The lighthouse keeper climbed the stairs twice each night, and twice each night he counted them aloud"
    reply = served.client.completions.create(
        **TEXT | {"prompt": prompt, "max_tokens": new_tokens}, echo=True, logprobs=top
    )
    [choice] = reply.choices
    ids = AutoTokenizer.from_pretrained(gpt2)(choice.text, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = reference_model(gpt2)(ids).logits[0, :-1].log_softmax(-1)
    scores = choice.logprobs
    assert reply.usage.completion_tokens == new_tokens
    assert "".join(scores.tokens) == choice.text
    assert scores.text_offset == [len("".join(scores.tokens[:at])) for at in range(ids.shape[1])]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(expected.gather(1, ids[0, 1:, None]).flatten().tolist(), abs=1e-3)
    for alternatives, row in zip(scores.top_logprobs[1:], expected, strict=True):
        assert sorted(alternatives.values(), reverse=True)[:top] == pytest.approx(
            row.topk(top).values.tolist(), abs=1e-3
        )


def test_prompts_may_be_text_or_ids_singly_or_in_lists(served, gpt2):
    prompts = ["My favourite colour is", "Once upon a time, far away,"]
    ids = AutoTokenizer.from_pretrained(gpt2)(prompts).input_ids
    first, second = (ask(served, TEXT | {"prompt": prompt}) for prompt in prompts)
    assert ask(served, TEXT | {"prompt": ids[0]}) == first
    together = (first[0] + second[0], first[1] + second[1], 28)
    assert ask(served, TEXT | {"prompt": prompts}) == ask(served, TEXT | {"prompt": ids}) == together
    assert Stream(served.gateway, TEXT | {"prompt": ids, "n": 2}).outcome == (
        first[0] * 2 + second[0] * 2,
        together[1],
        56,
    )
    assert text(served, TEXT | {"prompt": ids[0], "echo": True}) == prompts[0] + first[0][0][0]


def test_logit_bias_forces_a_token(served):
    assert text(served, TEXT | {"logit_bias": {"3797": 100}, "max_tokens": 3}) == " cat cat cat"


def test_a_frequency_penalty_counts_only_the_reply(served):
    body = TEXT | {"prompt": " cat" * 8, "max_tokens": 40}
    plain, penalised = (text(served, body | {"frequency_penalty": penalty}) for penalty in (0, 2))
    assert plain != penalised
    assert plain[:4] == penalised[:4] == " cat"


@both
def test_a_neighbour_in_the_batch_changes_nothing(served, body):
    sampled = body | {"temperature": 1, "seed": 0}
    alone = [ask(served, body), ask(served, sampled)]
    neighbour = TEXT | {"model": body["model"], "prompt": "word " * 200, "max_tokens": 70, "frequency_penalty": 1}
    stream = Stream(served.gateway, neighbour | {"ignore_eos": True}).started(1)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda one: ask(served, one), [body, sampled])) == alone
    assert stream.outcome[2] == 70


def test_a_seed_repeats_a_reply_and_its_absence_does_not(served):
    body = TEXT | {"temperature": 1, "max_tokens": 10}
    replies = [text(served, body | {"seed": seed}) for seed in (0, 0, 1, 1, None, None)]
    assert (replies[0], replies[2], len(set(replies))) == (replies[1], replies[3], 4)
    assert text(served, TEXT | {"seed": 5}) == text(served, TEXT | {"seed": 2**64 - 1})


@pytest.mark.parametrize(("limit", "expected"), [(4, 4), (5, 4), (None, 4), (10**30, 4), (0, 0)])
def test_a_reply_stops_where_the_context_ends(served, limit, expected):
    [(_, reason)], *counts = ask(served, TEXT | {"prompt": " cat" * 1020, "max_tokens": limit})
    assert (reason, counts) == ("length", [1020, expected])


@pytest.mark.parametrize("prompt", ["", [""]])
def test_an_empty_prompt_starts_from_the_start_token(served, prompt):
    assert ask(served, TEXT | {"prompt": prompt}) == ask(served, TEXT | {"prompt": [50256]})


def test_usage_says_how_much_of_the_prompt_was_cached(served):
    body = TEXT | {"prompt": list(range(1000, 1070)), "n": 2}
    details = [served.client.completions.create(**body).usage.prompt_tokens_details for _ in range(2)]
    assert [detail.cached_tokens for detail in details] == [0, 64]


def test_the_status_routes_show_each_model_on_its_own_stream(served):
    assert [(model.id, model.max_model_len) for model in served.client.models.list()] == [
        ("gpt2", 1024),
        ("smol", 8192),
    ]
    assert served.client.models.retrieve("smol").id == "smol"
    assert [http.get(f"{served.gateway.url}/{route}").status_code for route in ("health", "ready")] == [200, 200]
    fleet = http.get(f"{served.gateway.url}/v1/fleet").json()["models"]
    seen = [(model["id"], worker["state"], worker["path"]) for model in fleet for worker in model["workers"]]
    assert seen == [("gpt2", "ready", "packed"), ("smol", "ready", "fused")]
