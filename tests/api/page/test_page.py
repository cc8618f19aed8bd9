"""The page at /, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from bench.harness.workers import Quirks
from tests.worker.support import noise, saved

expect.set_options(timeout=20_000)
HTML = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """No page may raise, or ask for anything but its own gateway."""
    context, problems = browser.new_context(), []

    def visit(gateway):
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("request", lambda one: one.url.startswith((gateway.url, "data:")) or problems.append(one.url))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.goto(gateway.url)
        return page

    yield visit
    context.close()
    assert problems == []


def say(page, text):
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".turn").last


def test_by_keyboard_a_drain_moves_a_reply_and_the_playground_marks_where(team, visit):
    first, gateway = team.slow_worker(worker_ttl=10), team.stack.gateway(auth=True)
    key, page = team.key("root", gateway, admin=True), visit(gateway)
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Live")
    # A random model could end its reply at any token.
    page.route("**/completions", lambda to: to.continue_(post_data=to.request.post_data_json | {"ignore_eos": True}))
    reply = say(page, "Once")
    expect(page.locator(".model")).to_contain_text("1 running")
    second = team.slow_worker(worker_ttl=10)

    drain = page.get_by_label(f"Drain {team.stack.status_of(first).id}")
    drain.focus()
    expect(page.locator(".worker")).to_have_count(2)
    for stroke in ("Enter", "Shift+Tab", "Enter"):
        page.keyboard.press(stroke)
    expect(reply.locator("mark")).to_have_text(f"taken over by {team.stack.status_of(second).id}")
    for plot in ("#throughput", "#between-tokens"):
        expect(page.locator(f"{plot} strong")).to_have_text(re.compile("^[1-9]"))
    page.get_by_role("button", name="Stop").press("Enter")
    expect(page.locator(".model")).to_contain_text("0 running")
    assert first.wait() == 0


def test_output_failures_and_dead_jobs_show_as_text_and_fit_a_phone(team, visit):
    team.worker(Quirks(is_parrot=True), worker_ttl=10)
    team.worker(Quirks(load_seconds=600), name="slow", wait=False)
    team.stack.baton("worker", f"/{HTML}", name="unloadable", redis_url=team.stack.redis_url).wait()
    team.redis.client.xadd("baton:{tiny}:dead", {"v": 1, "job": "a" * 32, "worker": HTML, "cause": HTML})
    page = visit(team.stack.gateway())
    page.get_by_label("Model", exact=True).select_option("tiny")
    expect(say(page, f"«{HTML}»")).to_have_text(HTML)
    expect(page.locator(".model", has_text="slow")).to_contain_text("loading")
    expect(page.locator(".model", has_text="unloadable")).to_contain_text("<img src=x")
    expect(page.locator("#dead")).to_contain_text(HTML)
    assert page.locator("main img, main b").count() == 0

    page.set_viewport_size({"width": 360, "height": 720})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_the_playground_takes_an_image_and_shows_a_refusal(team, visit, tiny_llava):
    team.stack.worker(tiny_llava, name="llava", worker_ttl=10, max_model_len=200)
    page = visit(team.stack.gateway())
    for image, shown in [(b"not an image", "image"), (saved(noise(40, 40)), None)]:
        page.get_by_label("Image").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": image})
        with page.expect_response("**/chat/completions") as sent:
            reply = say(page, "What?")
        assert (sent.value.ok, "data:image/png" in sent.value.request.post_data) == (not shown, True)
        expect(reply).to_have_attribute("aria-busy", "false")
        expect(reply.locator(".error")).to_have_count(bool(shown) * 1)
