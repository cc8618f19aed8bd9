"""Anthropic's Messages, through the official client."""

import re

import anthropic
import pytest

from tests.api.dialects.samples import EVERYTHING, IMAGE, TRIP, TRIPS, Trip, user
from tests.client import http

BOOK = {"name": "book", "description": "Books a trip.", "input_schema": TRIP}


def create(fleet, content, model="parrot", max_tokens=1000, **fields):
    messages = user(content) if isinstance(content, str) else content
    return fleet.anthropic.messages.create(model=model, messages=messages, max_tokens=max_tokens, **fields)


def test_thinking_text_and_tool_use_are_blocks_and_the_stream_adds_up_to_them(fleet):
    with fleet.anthropic.messages.stream(
        model="parrot", messages=user(EVERYTHING), tools=[BOOK], max_tokens=999
    ) as stream:
        assert "".join(stream.text_stream) == "Booking them."
        streamed = stream.get_final_message()
    whole = create(fleet, EVERYTHING, tools=[BOOK])
    assert (streamed.usage.input_tokens, streamed.usage.output_tokens) == (
        whole.usage.input_tokens,
        whole.usage.output_tokens,
    )
    for message in (streamed, whole):
        thought, text, *uses = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Two trips.", "Booking them.", "tool_use")
        assert ([use.input for use in uses], bool(thought.signature)) == (TRIPS, True)


def test_the_template_is_told_whether_to_think(fleet):
    kinds = [
        [block.type for block in create(fleet, "«a</think>b»", thinking={"type": kind}).content]
        for kind in ("adaptive", "disabled")
    ]
    assert kinds == [["thinking", "text"], ["text"]]


def test_each_way_of_ending_has_its_reason(fleet):
    endings = [
        create(fleet, "«one; two»", **fields) for fields in ({}, {"max_tokens": 2}, {"stop_sequences": ["x", ";"]})
    ]
    assert [(one.content[0].text, one.stop_reason, one.stop_sequence) for one in endings] == [
        ("one; two", "end_turn", None),
        ("on", "max_tokens", None),
        ("one", "stop_sequence", ";"),
    ]


def test_a_forced_tool_and_the_parse_helper_give_valid_input(fleet):
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "book"}):
        [use] = create(fleet, "Go", "tiny", tools=[BOOK], tool_choice=choice).content
        Trip(**use.input)
    asked = {"model": "tiny", "messages": user("Go"), "max_tokens": 200}
    assert isinstance(fleet.anthropic.messages.parse(output_format=Trip, **asked).parsed_output, Trip)


def test_history_reaches_the_prompt_and_a_last_assistant_message_is_continued(fleet):
    use = {"type": "tool_use", "id": "toolu_1", "name": "book", "input": TRIPS[0]}
    result = {
        "type": "tool_result",
        "tool_use_id": "toolu_1",
        "content": [{"type": "text", "text": "Full"}],
        "is_error": True,
    }
    history = [
        *user("Go"),
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, use]},
        *user([result, {"type": "text", "text": "Again", "cache_control": {"type": "ephemeral"}}]),
        {"role": "assistant", "content": "I will"},
    ]
    message = create(fleet, history, system="Rules")
    assert message.content[0].text.endswith("Error:\nFull\n</tool_response>\n\nAgain[end]\n[start]assistant\nI will")
    counted = fleet.anthropic.messages.count_tokens(model="parrot", messages=history, system="Rules")
    assert counted.input_tokens == message.usage.input_tokens


def test_an_image_is_seen_in_a_message_and_in_a_tool_result(fleet):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE.partition(",")[2]}}

    def count(*parts):
        content = [{"type": "tool_result", "tool_use_id": "1", "content": list(parts)}, *parts]
        return create(fleet, user(content), "llava", 1).usage

    with_images, without = count(image), count()
    assert with_images.input_tokens + with_images.cache_read_input_tokens >= without.input_tokens + 2 * 16


def test_a_billing_line_that_changes_does_not_spoil_the_prefix_cache(fleet):
    def ask(number):
        system = [f"x-anthropic-billing-header: cc_version=2.1; cch={number};", "You are an agent. " * 20]
        body = {"model": "tiny", "max_tokens": 1, "messages": user("Go"), "metadata": {"user_id": "u"}}
        body |= {"system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system]}
        body |= {
            "context_management": {"edits": []},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
        }
        return http.post(f"{fleet.gateway.url}/v1/messages?beta=true", json=body).json()["usage"]

    first, second = ask(111), ask(222)
    assert second["input_tokens"] <= 16 < 350 < first["input_tokens"]


def test_errors_are_anthropics_and_an_overflow_is_in_the_words_that_its_agent_knows(fleet):
    for stream in (False, True):
        with pytest.raises(anthropic.BadRequestError) as raised:
            create(fleet, "a" * 3000, stream=stream)
        assert re.fullmatch(r"prompt is too long: 30\d\d tokens > 2047 maximum", raised.value.body["error"]["message"])
    assert fleet.anthropic.messages.count_tokens(model="parrot", messages=user("a" * 3000)).input_tokens > 3000
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        create(fleet, "Go", "claude")
    with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\].type"):
        create(fleet, "Go", tools=[{"type": "web_search_20250305", "name": "web_search"}])


def test_turns_in_a_row_are_one_and_no_text_of_a_block_is_lost(fleet):
    text = {"type": "text", "text": "Found"}
    blocks = [
        {"type": "tool_result", "tool_use_id": "1", "content": "Late", "status": "failed"},
        {"type": "document", "title": "Title", "context": "About", "source": {"type": "text", "data": "Body"}},
        {"type": "search_result", "title": "Hit", "source": "Site", "content": [text]},
    ]
    prompt = create(fleet, user(blocks) + user("Go")).content[0].text
    assert "Error:\nLate" in prompt
    assert "Title\nAbout\nBody\nHit\nSite\nFound\nGo[end]" in prompt


def test_a_full_context_is_told_from_a_limit_and_a_limit_may_be_none_at_all(fleet):
    assert create(fleet, "a" * 2020).stop_reason == "model_context_window_exceeded"
    warmed = create(fleet, "Go", max_tokens=0)
    assert (warmed.stop_reason, warmed.usage.output_tokens) == ("max_tokens", 0)


def test_models_and_request_ids_are_as_the_client_expects(fleet):
    for model in http.get(f"{fleet.gateway.url}/v1/models").json()["data"]:
        anthropic.types.ModelInfo.model_validate(model)
    message = create(fleet, "«a»")
    assert message.id == f"msg_{message._request_id}"


@pytest.mark.parametrize("field", ["mcp_servers", "container", "thread"])
def test_state_that_only_anthropic_holds_is_refused(fleet, field):
    with pytest.raises(anthropic.BadRequestError, match=field):
        create(fleet, "Go", extra_body={field: [{"id": "1"}]})
