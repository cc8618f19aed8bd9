"""Files in a chat, in each dialect that has them."""

import asyncio
import re

import pytest

from shared.system import pdf_text
from tests.api.dialects.samples import IMAGE, encoded, pdf, user
from tests.client import http
from tests.worker.support import noise, saved

LATER = [{"role": "assistant", "content": "Seen"}, *user("More")]


def chat(fleet, content, is_earlier):
    part = {"type": "file", "file": {"filename": "tides", "file_data": content} if content else {"file_id": "file-1"}}
    return ask(fleet, "chat/completions", messages=user([part]) + LATER * is_earlier), "messages[0].content[0].file"


def responses(fleet, content, is_earlier):
    part = {"type": "input_file", "filename": "tides"} | ({"file_data": content} if content else {"file_id": "file-1"})
    return ask(fleet, "responses", input=user([part]) + LATER * is_earlier), "input[0].content[0]"


def messages(fleet, content, is_earlier):
    source = {"type": "base64", "data": content} if content else {"type": "file", "file_id": "file_1"}
    asked = user([{"type": "document", "title": "tides", "source": source}]) + LATER * is_earlier
    return ask(fleet, "messages", messages=asked, max_tokens=999), "messages[0].content[0].source"


def ask(fleet, route, **body):
    return http.post(f"{fleet.gateway.url}/v1/{route}", json={"model": "parrot"} | body)


DIALECTS = pytest.mark.parametrize("send", [chat, responses, messages])
UNREADABLE = {
    "neither a PDF nor plain text": encoded(saved(noise(8, 8))),
    "needs a password": encoded(pdf("Secret", password="a")),
    "has no text": encoded(pdf(b"0 0 9 9 re f")),
    "is damaged": encoded(pdf("Cut")[:200]),
    "must be base64": "not base64!",
    "neither its id nor its URL": None,
}


@DIALECTS
def test_the_model_reads_the_text_of_a_file(fleet, send):
    files = [
        "data:application/pdf;base64," + encoded(pdf("High at six", "Low at noon")),
        encoded(pdf("High at six", "Low at noon", password="")),
        "data:text/plain,High%20at%20six%0A%0ALow at noon",
        *(encoded("High at six\n\nLow at noon".encode(encoding)) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
    ]
    for file in files:
        assert r"user\ntides\nHigh at six\n\nLow at noon[end]" in send(fleet, file, False)[0].text
    assert "marée" in send(fleet, encoded("marée".encode("cp1252")), False)[0].text


@DIALECTS
def test_an_unreadable_file_is_refused_when_it_is_sent_and_does_not_wedge_the_chat_later(fleet, send):
    for problem, file in UNREADABLE.items():
        refused, field = send(fleet, file, False)
        message = refused.json()["error"]["message"]
        assert (refused.status_code, message.partition(":")[0], problem in message) == (400, field, True)
        later, _ = send(fleet, file, True)
        assert (later.status_code, "could not be read" in later.text, problem in later.text) == (200, True, True)


def test_a_png_or_a_pdf_in_a_tools_result_does_not_wedge_a_text_model(fleet):
    png, pdfs = encoded(saved(noise(8, 8))), [encoded(pdf("High at six")), UNREADABLE["has no text"]]
    documents = [{"type": "document", "source": {"type": "base64", "data": data}} for data in pdfs]
    image = {"type": "image", "source": {"type": "base64", "data": png}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image, *documents]}
    output = [{"type": "input_image", "image_url": png}, *({"type": "input_file", "file_data": one} for one in pdfs)]
    for reply in (
        ask(fleet, "messages", messages=user([result]), max_tokens=999),
        ask(fleet, "messages", messages=user([result | {"content": [image]}, *documents]), max_tokens=999),
        ask(fleet, "responses", input=[*user("Go"), {"type": "function_call_output", "output": output}]),
    ):
        assert re.search("image.*High at six.*could not be read", reply.text, re.IGNORECASE), reply.text


def test_a_document_may_be_made_of_blocks(fleet):
    def send(route, model, *blocks):
        document = {"type": "document", "title": "Tides", "source": {"type": "content", "content": list(blocks)}}
        return ask(fleet, route, model=model, messages=user([document]), max_tokens=99).json()

    text = {"type": "text", "text": "High"}
    assert "Tides\nHigh\nHigh[end]" in send("messages", "parrot", text, text)["content"][0]["text"]
    image = {"type": "image", "source": {"type": "url", "url": IMAGE}}
    without, shown = (send("messages/count_tokens", "llava", text, *more) for more in ([], [image]))
    assert shown["input_tokens"] >= without["input_tokens"] + 16


async def test_a_pdf_that_takes_long_to_read_is_given_up_while_the_event_loop_runs(monkeypatch):
    monkeypatch.setattr(pdf_text, "CPU_SECONDS", 1)
    reading, turns = asyncio.create_task(pdf_text.pdf_text(pdf(b"BT /F 9 Tf (a) Tj ET " * 1_000_000))), 0
    while not (await asyncio.wait([reading], timeout=0.01))[0]:
        turns += 1
    assert turns > 10
    with pytest.raises(pdf_text.UnreadableError, match="too much time"):
        await reading


def test_images_of_earlier_turns_that_are_too_many_or_unreadable_do_not_wedge_the_chat(fleet):
    def image(url):
        return {"type": "image_url", "image_url": url}

    def count(*urls):
        results = [{"role": "tool", "tool_call_id": "1", "content": [image(url)]} for url in urls]
        return ask(fleet, "tokenize", model="llava", messages=user("Go") + results).json()["tokens"]

    shown = ask(fleet, "detokenize", model="llava", tokens=count(*[IMAGE] * 33, "data:image/png;base64,AAAA")).json()
    assert re.findall(r"could not be read\. (Only|It is not)", shown["prompt"]) == ["Only", "Only", "It is not"]
    # Claude Code follows the user's message with a system one.
    messages = [*user([image(IMAGE)]), {"role": "system", "content": "Rules"}]
    assert "takes no images" in ask(fleet, "chat/completions", messages=messages).json()["error"]["message"]
