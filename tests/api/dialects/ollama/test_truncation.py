"""On Ollama's routes an input that is too long is shortened."""

import pytest

from tests.api.dialects.ollama.support import refused, text_of, whole

CONTEXT = 2048


def turns(count, size):
    return [{"role": ("user", "assistant")[n % 2], "content": f"turn {n}".ljust(size, ".")} for n in range(count)]


def test_a_chat_loses_its_oldest_messages_to_fit_num_ctx_but_keeps_system_and_last(fleet):
    body = {"model": "parrot", "think": False, "messages": [{"role": "system", "content": "Be brief"}, *turns(9, 50)]}
    reply = whole(fleet.gateway, "chat", **body, options={"num_ctx": 300})
    assert [text in text_of(reply) for text in ("Be brief", "turn 0", "turn 7", "turn 8")] == [True, False, True, True]
    assert reply["prompt_eval_count"] <= 300
    for more in ({"options": {"num_ctx": 8192}}, {"options": {"num_ctx": 300}, "truncate": False}):
        assert "turn 0" in text_of(whole(fleet.gateway, "chat", **body, **more))


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat", {"messages": [*turns(200, 500), {"role": "user", "content": "«the end»"}]}),
        ("generate", {"prompt": "a" * 100_000 + "«the end»"}),
        ("generate", {"prompt": "a" * 100_000 + "«the end»", "raw": True}),
    ],
)
def test_a_prompt_far_beyond_the_context_keeps_its_end_and_room_to_reply_unless_truncate_is_false(fleet, route, fields):
    body = {"model": "parrot", "think": False} | fields
    reply = whole(fleet.gateway, route, **body)
    assert (text_of(reply), reply["done_reason"]) == ("the end", "stop")
    assert CONTEXT / 2 < reply["prompt_eval_count"] < CONTEXT
    assert f"{CONTEXT} tokens" in refused(fleet.gateway, route, **body, truncate=False)


def test_a_text_to_embed_is_cut_to_the_context_unless_truncate_is_false(fleet):
    body = {"model": "minilm", "input": "word " * 5000}
    assert whole(fleet.gateway, "embed", **body)["prompt_eval_count"] == 256
    assert refused(fleet.gateway, "embed", **body, truncate=False).startswith("input[0]")
    assert len(whole(fleet.gateway, "embeddings", model="minilm", prompt=body["input"])["embedding"]) == 384
