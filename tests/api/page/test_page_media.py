"""Speaking, transcribing and drawing on the page, in Chromium."""

import base64
import re

import pytest
from playwright.sync_api import expect

from bench.chaos.media import steady_voice
from bench.harness.pipelines import write_tiny_pipeline
from bench.harness.processes import wait_until
from bench.harness.stack import Gateway
from bench.speech import words_in
from tests.api.page.support import fits_a_phone, press, upload
from tests.client import http
from tests.team import bearer
from tests.worker.support import noise, saved

TEXT = "The children walked along the river to school. It was a fine morning."


@pytest.fixture(scope="module")
def site(site):
    stack = site.stack
    sources = {
        "ears": "openai/whisper-base",
        "voice": steady_voice(stack.folder),
        "painter": write_tiny_pipeline(stack.folder / "sd"),
    }
    usual = {"redis_url": stack.redis_url, "device": "cpu", "threads": 1}
    workers = {name: stack.baton("worker", str(source), name=name, **usual) for name, source in sources.items()}
    for name, worker in workers.items():
        stack.wait_until_ready(worker, name)
    return site


def test_what_is_spoken_plays_and_is_transcribed_and_a_bad_recording_is_refused(site, visit):
    proxy = site.stack.proxy(site.gateway.port)
    page = visit(Gateway(site.gateway.process, proxy.port), site.admin, "speak")
    page.get_by_role("combobox", name="Voice").select_option("steady")
    page.get_by_role("textbox", name="Text").fill(TEXT)
    press(page, "Speak")
    wait_until(lambda: page.evaluate("document.querySelector('audio').currentTime") > 0)
    with page.expect_download() as download:
        page.get_by_role("link", name="Save").click()
    assert fits_a_phone(page)

    page.get_by_role("link", name="Transcribe").click()
    pane = page.locator("#transcribe-pane")
    upload(page.locator("#recording"), b"not a sound", "a.mp3", "audio/mpeg")
    press(page, "Transcribe")
    expect(pane.get_by_role("alert")).to_contain_text("audio")
    upload(page.locator("#recording"), download.value.path().read_bytes(), "a.mp3", "audio/mpeg")
    before = site.usage().get(("root", "ears"), [0])[0]
    proxy.drop_reply_to(b"POST /v1/audio/transcriptions")
    press(page, "Transcribe")
    expect(pane.locator(".status")).to_contain_text("Done")
    assert words_in(page.locator("#transcript").text_content()) == words_in(TEXT)
    assert proxy.num_dropped == 1
    assert site.usage()["root", "ears"][0] == before + 1, "The upload that was sent again is the same job."

    press(page, "Record")
    expect(page.get_by_role("button", name="Stop recording")).to_be_visible()
    page.wait_for_timeout(500)  # It is the recording's length.
    press(page, "Stop recording")
    expect(page.locator("#recording")).to_have_value(re.compile("recording$"))
    with page.expect_response("**/transcriptions") as response:
        press(page, "Transcribe")
    assert response.value.ok
    expect(pane.locator(".status")).to_contain_text("Done")


def test_drawing_shows_its_steps_survives_a_reload_and_can_be_cancelled(site, visit):
    page, url, headers = visit(site.gateway, site.admin, "draw"), site.gateway.url, bearer(site.admin)
    pane = page.locator("#draw-pane")

    def draw(**options):
        pane.get_by_label("Prompt").fill("A cat")
        for label, value in ({"Size": "64x64", "Seed": 7} | options).items():
            pane.get_by_label(label).fill(str(value))
        with page.expect_response("**/images/*") as response:
            press(pane, "Draw")
        return response.value

    pane.get_by_text("Options").click()
    job = draw(Steps=200, **{"How many": 10}).headers["x-request-id"]
    expect(pane.locator(".status")).to_have_text(re.compile(r"Picture \d+ of 10, step \d+ of 20\d"))
    assert 0 < pane.get_by_label("Progress").evaluate("(meter) => meter.value") < 1
    page.reload()
    expect(pane.locator(".status")).to_contain_text("of 10, step")
    press(pane, "Cancel")
    expect(pane.locator(".status")).to_have_text("Cancelled.")
    wait_until(lambda: http.get(f"{url}/v1/jobs/{job}", headers=headers).json()["status"] == "cancelled")

    pane.get_by_text("Options").click()
    draw(Steps=3, **{"How many": 2})
    expect(pane.locator("figcaption")).to_have_text(["64x64 · seed 7 · Save", "64x64 · seed 8 · Save"])
    expect(pane.locator(".status")).to_contain_text("in all")
    body = {"model": "painter", "prompt": "A cat", "size": "64x64", "seed": 8, "steps": 3}
    [direct] = http.post(f"{url}/v1/images/generations", json=body, headers=headers).json()["data"]
    shown = pane.get_by_role("img").last.get_attribute("src").partition(",")[2]
    assert base64.b64decode(shown) == base64.b64decode(direct["b64_json"])
    assert fits_a_phone(page)

    upload(pane.get_by_label("Start from"), saved(noise(64, 64)))
    assert draw(**{"How many": 1}).url.endswith("/edits")
    expect(pane.locator("figcaption")).to_have_text(["64x64 · seed 7 · Save"])
    draw(Size="63x63")
    expect(pane.get_by_role("alert")).to_contain_text("8")
