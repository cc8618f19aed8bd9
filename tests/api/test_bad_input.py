import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from api.http.body import MAX_NESTING, parse_object
from tests.client import Stream, http, outcome, post

TEXT = {"model": "gpt2", "prompt": "Hello", "max_tokens": 2, "temperature": 0}
CHAT = {"model": "smol", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REFUSED = [
    (TEXT | {"temperature": "hot"}, "temperature", "valid number"),
    (TEXT | {"temperature": 2.5}, "temperature", "less than or equal to 2"),
    (TEXT | {"max_tokens": True}, "max_tokens", "valid integer"),
    (TEXT | {"max_tokens": -1}, "max_tokens", "greater than or equal to 0"),
    (TEXT | {"stream": "yes"}, "stream", "valid boolean"),
    (TEXT | {"n": 129}, "n", "128"),
    (TEXT | {"n": 128, "prompt": ["a"] * 3}, "n", "256"),
    (TEXT | {"seed": 2**64}, "seed", "less than"),
    (TEXT | {"logprobs": 21}, "logprobs", "20"),
    (CHAT | {"n": 128, "max_tokens": None, "logprobs": True, "top_logprobs": 20}, "logprobs", "limit of 4000000"),
    (TEXT | {"stop": ["a", 5]}, "stop[1]", "valid string"),
    (TEXT | {"stop": ["a"] * 65}, "stop", "64"),
    (TEXT | {"stop": "a" * 1025}, "stop[0]", "1024"),
    (TEXT | {"prompt": None}, "prompt", "required"),
    (TEXT | {"prompt": []}, "prompt", "empty"),
    (TEXT | {"prompt": [[]]}, "prompt", "empty"),
    (TEXT | {"prompt": [1.5]}, "prompt", "token ids"),
    (TEXT | {"prompt": [10**40]}, "prompt", "token ids"),
    (TEXT | {"prompt": [50257]}, "prompt", "0 to 50256"),
    (TEXT | {"prompt": [[5], [-1]]}, "prompt", "0 to 50256"),
    (TEXT | {"prompt": [5] * 1100}, "prompt", "1024 tokens"),
    (TEXT | {"prompt": "word " * 10**6}, "prompt", "1024 tokens"),
    (TEXT | {"logit_bias": {"50257": 1}}, "logit_bias", "0 to 50256"),
    (TEXT | {"logit_bias": {"-1": 1}}, "logit_bias", "0 to 50256"),
    (TEXT | {"logit_bias": {"cat": 1}}, "logit_bias", "token ids"),
    (TEXT | {"logit_bias": {"5": 101}}, "logit_bias.5", "100"),
    (TEXT | {"best_of": 3}, "best_of", "equals n"),
    (TEXT | {"suffix": "the end"}, "suffix", "no tokens for fill-in-the-middle"),
    (CHAT | {"messages": []}, "messages", "at least 1"),
    (CHAT | {"messages": [{"role": "pirate", "content": ""}]}, "messages[0].role", "'user'"),
    (CHAT | {"messages": [{"role": "user"}]}, "messages[0].content", "required"),
    (CHAT | {"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "a string"),
    (CHAT | {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].image_url", "not a PNG"),
    (CHAT | {"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "messages[0].content[0]", "'text'"),
    (CHAT | {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text", "required"),
    (CHAT | {"top_logprobs": 2}, "top_logprobs", "logprobs to be true"),
    (CHAT | {"min_tokens": 5}, "min_tokens", "does not support"),
    (TEXT | {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "does not support"),
    (CHAT | {"web_search_options": {}}, "web_search_options", "does not support"),
    (CHAT | {"model": "gpt2"}, "messages", "no chat template"),
]


def send(served, content):
    return http.post(f"{served.gateway.url}/v1/completions", content=content)


def test_bad_fields_get_a_400_that_names_field_and_limit_and_disturb_no_other_stream(served):
    long = TEXT | {"max_tokens": 100, "ignore_eos": True, "temperature": 1, "seed": 0}
    stream = Stream(served.gateway, long).started(1)
    for body, field, words in REFUSED:
        response = post(served.gateway, body)
        error = response.json()["error"]
        assert (response.status_code, error["param"], error["type"]) == (400, field, "invalid_request_error")
        assert words in error["message"]
    assert stream.outcome == outcome(post(served.gateway, long).json())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not JSON"),
        (b'{"model": "gpt2",}', "line 1 column 18"),
        (b'{"temperature": NaN}', "not JSON"),
        (b'{"prompt": "\\ud80"}', "not JSON"),
        (b'{"prompt": "\xff"}', "not JSON"),
        (b"[]", "JSON object"),
        (b'{"a":' + b"[" * 10**6, f"over {MAX_NESTING} levels"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_broken_body_gets_a_400(served, content, words):
    response = send(served, content)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", '"', "é", "a" * 1500]), max_size=8).map("".join))
def test_half_an_emoji_reads_as_the_replacement_character(text):
    expected = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    for content in (json.dumps({"a": text}), json.dumps({"a": text}).replace("\\ude00", "\\uDE00")):
        assert parse_object(content.encode(), "It") == {"a": expected}


def test_half_an_emoji_and_a_whole_number_with_a_point_are_taken_as_meant(served):
    sent = json.dumps(TEXT | {"prompt": "cut here \ud83d", "max_tokens": 2.0, "echo": True, "pad": [0] * 300_000})
    meant = post(served.gateway, TEXT | {"prompt": "cut here \ufffd", "max_tokens": 2, "echo": True})
    assert outcome(send(served, sent).json()) == outcome(meant.json())


def test_the_stated_nesting_limit_is_the_real_one(served):
    def nested(depth):
        return json.dumps(TEXT)[:-1] + ', "metadata": ' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}"

    assert [send(served, nested(depth)).status_code for depth in (MAX_NESTING, MAX_NESTING + 1)] == [200, 400]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_by_a_windows_editor_reads_the_same(served, encoding):
    saved = json.dumps(TEXT, indent=2).replace("\n", "\r\n").encode(encoding)
    assert outcome(send(served, saved).json()) == outcome(post(served.gateway, TEXT).json())


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_oversized_body_gets_a_413(served, is_chunked):
    parts = [b" " * 2**20] * 33
    response = send(served, iter(parts) if is_chunked else b"".join(parts))
    assert response.status_code == 413
    assert "33554432 bytes" in response.json()["error"]["message"]


def test_an_overlong_prompt_is_the_same_400_streamed_or_not(served):
    errors = []
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=r"1024 tokens.*has 1100 tokens") as raised:
            served.client.completions.create(model="gpt2", prompt=" cat" * 1100, stream=stream)
        errors.append(raised.value.body)
    assert errors[0] == errors[1]
    assert errors[0]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("model", ["gpt-4o", "}:jobs\r\n*", ""])
def test_an_unknown_model_gets_a_404_that_lists_those_served_and_makes_no_key(served, model):
    keys = set(served.redis.client.keys("*:jobs"))
    with pytest.raises(openai.NotFoundError, match="gpt2, smol"):
        served.client.completions.create(model=model, prompt="Hello")
    assert set(served.redis.client.keys("*:jobs")) == keys


def test_a_wrong_route_or_method_gets_an_error_body(served):
    responses = [http.get(f"{served.gateway.url}{route}") for route in ("/v1/nothing", "/v1/completions", "/v1/jobs/*")]
    seen = [(response.status_code, response.json()["error"]["code"]) for response in responses]
    assert seen == [(404, "not_found"), (405, "method_not_allowed"), (404, "not_found")]
