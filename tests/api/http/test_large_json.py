"""The parser of large bodies, on slices so short that small texts cross many."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from api.dialects.openai.chat import ChatRequest
from api.http import large_json
from api.http.large_json import MAX_NESTING, SLICE_BYTES, parse_in_slices

texts = st.text('ab,:"\\[]{} é😀', max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(texts, inner, max_size=6),
    max_leaves=20,
)


def verdict(parse, content):
    try:
        return repr(parse(content))
    except ValueError:
        return "refused"


def assert_agrees(content):
    assert verdict(parse_in_slices, content) == verdict(lambda text: from_json(text, allow_inf_nan=False), content)


@settings(max_examples=200)
@given(values, st.sampled_from([None, 1]), st.integers(2, 40), st.randoms(use_true_random=True))
def test_a_text_whole_or_damaged_is_read_as_the_native_parser_reads_it(value, indent, slice_bytes, random):
    content = json.dumps(value, indent=indent, ensure_ascii=bool(indent)).encode()
    with patch.object(large_json, "SLICE_BYTES", slice_bytes):
        assert_agrees(content)
        for put in (b"", b",", b"]", b"}", b"[", b'"', b"\\", b":", b"\xff", b"NaN"):
            at = random.randrange(len(content) + 1)
            assert_agrees(content[:at] + put + content[at + random.randrange(2) :])


@pytest.mark.parametrize("core", [b"", b"1", b"1,2", b"[],{}"])
def test_the_limit_on_nesting_is_the_native_parsers(core):
    for depth in range(MAX_NESTING - 2, MAX_NESTING + 3):
        assert_agrees(b"[" * depth + core + b"]" * depth)


def test_only_what_the_request_ignores_is_left_out_and_bodies_that_differ_there_still_differ():
    def parsed(many):
        tool = {"function": {"name": "f", "parameters": {"any": many}}}
        message = {"role": "user", "content": "Hi", "unknown": many}
        body = {"model": "m", "messages": [message], "tools": [tool], "unknown": {"messages": many}}
        return body, parse_in_slices(json.dumps(body).encode(), ChatRequest)

    (body, read), (_, other) = parsed([{}] * SLICE_BYTES), parsed([[]] * SLICE_BYTES)
    assert ChatRequest.model_validate(read) == ChatRequest.model_validate(body)
    assert isinstance(read["messages"][0]["unknown"], str)
    assert isinstance(read["unknown"], str)
    assert read["unknown"] != other["unknown"]
