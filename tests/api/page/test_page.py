"""The page's chat, its key and its view of the fleet, in Chromium."""

import re
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from bench.harness.checkpoints import THINKING_TEMPLATE
from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from tests.api.page.support import HTML, PHONE, choose, ended, enter_key, fits_a_phone, press, say, upload
from tests.client import http
from tests.team import bearer
from tests.worker.support import noise, saved

# A parrot says it a byte at a step. No word comes twice, so a part that is lost or repeated shows.
STORY = " ".join(f"{number}é" for number in range(40))
SLOW = Quirks(0.02, is_parrot=True)
ENDLESS = f"«{'on and ' * 60}»"


@pytest.fixture(scope="module")
def site(site, tiny_llava):
    usual = {"worker_ttl": 60, "wait": False}
    site.workers = {
        "parrot": site.worker(  # Its alias sorts before it, and must not be chosen for that.
            Quirks(is_parrot=True), name="parrot", aliases="Polly", chat_template=THINKING_TEMPLATE, **usual
        ),
        "slow": site.worker(SLOW, name="slow", **usual),
        "vision": site.stack.worker(tiny_llava, name="vision", max_model_len=400, **usual),
    }
    site.worker(Quirks(load_seconds=3600), name="HuggingFaceTB/SmolLM2-135M-Instruct", **usual)
    # A model that has once worked is still listed after it has failed.
    (earlier := site.worker(name="Broken", aliases="Mended")).signal(signal.SIGTERM)
    earlier.wait()
    site.stack.baton("worker", f"/{HTML}", name="Broken", redis_url=site.stack.redis_url).wait()
    for name, worker in site.workers.items():
        site.stack.wait_until_ready(worker, name)
    return site


@pytest.fixture
def page(site, visit):
    return visit(site.gateway, site.admin)


def usage_of(site, model):
    rows = http.get(f"{site.gateway.url}/v1/admin/usage?by=model&model={model}", headers=bearer(site.admin)).json()
    return [sum(row[name] for row in rows["data"]) for name in ("requests", "completion_tokens")]


@contextmanager
def in_mid_reply(site, page, model, text):
    """The worker is held still, so that the reply cannot end however slow the browser is."""
    worker, (_, before) = site.workers[model], usage_of(site, model)
    choose(page, model)
    worker.signal(signal.SIGSTOP)
    try:
        reply = say(page, text)
        worker.signal(signal.SIGCONT)
        wait_until(lambda: usage_of(site, model)[1] > before + 10)
        worker.signal(signal.SIGSTOP)
        expect(reply).to_contain_text(text[1:6])
        yield reply
    finally:
        worker.signal(signal.SIGCONT)


def sent(page, text):
    with page.expect_request("**/chat/completions") as request:
        reply = say(page, text)
    return reply, request.value.post_data_json


def status_of_job(site, response):
    url = f"{site.gateway.url}/v1/jobs/{response.headers['x-request-id']}"
    return http.get(url, headers=bearer(site.admin)).json()["status"]


@pytest.mark.parametrize("fault", ["kill", "shutdown", "reload"])
def test_a_reply_resumes_with_its_exact_text_and_is_made_once(site, visit, fault):
    gateway, (requests, tokens) = site.stack.gateway(auth=True, shutdown_grace=0.1), usage_of(site, "slow")
    page, resumed_from = visit(gateway, site.admin), []
    page.on("request", lambda one: resumed_from.append(one.headers.get("last-event-id")))
    with in_mid_reply(site, page, "slow", f"«{STORY}»") as reply:
        if fault == "reload":
            page.reload()
            expect(reply).to_contain_text("0é 1é")
            page.reload()
        else:
            gateway.process.signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            expect(reply).to_contain_text("The connection was lost")
            gateway.process.wait()
    if fault != "reload":
        gateway = site.stack.gateway(auth=True, port=gateway.port)
    assert ended(reply).text_content() == STORY
    assert any(resumed_from)
    expect(reply.locator(".timings")).to_contain_text("resumed")
    assert usage_of(site, "slow") == [requests + 1, tokens + len(STORY.encode()) + 1]
    page.reload()
    assert ended(reply).text_content() == STORY
    gateway.process.kill()


def test_an_event_that_is_cut_off_after_its_id_is_asked_for_again(page):
    def cut(route):
        whole = route.fetch().text()
        route.fulfill(body=whole[: whole.index("data: ", len(whole) // 2) + 20])

    page.route("**/chat/completions", cut, times=1)
    choose(page, "slow")
    text = " ".join(f"{number}é" for number in range(12))
    assert ended(say(page, f"«{text}»")).text_content() == text


def test_by_keyboard_a_drain_moves_a_reply_and_the_playground_marks_where(site, visit):
    first = site.workers["relay"] = site.worker(SLOW, name="relay", worker_ttl=60)
    page = visit(site.gateway)
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(site.admin)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.locator("#throughput strong")).to_have_text(re.compile("^[0-9]"))
    with in_mid_reply(site, page, "relay", ENDLESS) as reply:
        second = site.worker(Quirks(is_parrot=True), name="relay", worker_ttl=60)
        card = page.locator(".model", has_text="relay")
        page.get_by_label(f"Drain {site.stack.status_of(first, 'relay').id}").focus()
        expect(card.locator(".worker")).to_have_count(2)
        expect(card).to_contain_text("1 running")
        for stroke in ("Enter", "Shift+Tab", "Enter"):
            page.keyboard.press(stroke)
        expect(page.get_by_role("dialog")).to_have_count(0)
    mark = f"taken over by {site.stack.status_of(second, 'relay').id}"
    assert ended(reply).text_content().replace(mark, "") == ENDLESS[1:-2]
    expect(reply.locator("p mark")).to_have_text(mark)
    expect(reply.locator(".timings")).to_contain_text("1 takeover")
    for plot in ("#throughput", "#between-tokens"):
        expect(page.locator(plot)).to_contain_text("Peak")
    assert first.wait() == 0
    second.signal(signal.SIGTERM)
    expect(card.locator(".worker")).to_have_count(0)
    expect(say(page, "Anyone?")).to_contain_text("The model has no worker")


def test_a_silent_gateway_is_marked_as_stale_until_it_is_back(site, visit):
    page = visit(gateway := site.stack.gateway(auth=True), site.admin)
    expect(page.locator("#throughput strong")).to_have_text(re.compile("^[0-9]"))
    gateway.process.kill()
    expect(page.get_by_role("status")).to_have_text("Stale")
    expect(page.locator("#outage")).to_contain_text("What you see is from")
    expect(page.locator("#throughput strong")).to_have_text("\N{EN DASH}")
    expect(page.locator(".home .fleet")).to_have_css("filter", "grayscale(1)")
    gateway = site.stack.gateway(auth=True, port=gateway.port)
    expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.locator("#outage")).to_be_hidden()
    gateway.process.kill()


def test_a_key_is_asked_for_and_a_wrong_one_is_refused_in_words(site, visit):
    page = visit(site.gateway)
    press(page.get_by_role("dialog"), "Cancel")
    expect(page.get_by_role("heading", name="This server needs an API key")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
    press(page, "Enter a key")
    for key, words in [("sk-baton-wrong", "That key was refused"), ("ключ", "That is not a key")]:
        enter_key(page, key)
        expect(page.get_by_role("dialog")).to_contain_text(words)
    assert page.evaluate("sessionStorage['baton-key']") is None
    enter_key(page, f" {site.admin} ")
    choose(page, "parrot")
    ended(say(page, "«A secret»"))

    press(page, "API key")
    with page.expect_navigation():
        press(page, "Sign out")
    expect(page.get_by_role("status")).to_have_text("Needs a key")
    assert not re.search("secret|sk-", page.evaluate("JSON.stringify(sessionStorage)"))


def test_stop_cancels_the_job_though_the_key_has_changed_and_what_was_said_stays(site, page):
    other = site.key("other", site.gateway)
    with page.expect_response("**/chat/completions") as response, in_mid_reply(site, page, "slow", ENDLESS) as reply:
        press(page, "API key")
        enter_key(page, other)
        press(page, "Stop")
        wait_until(lambda: status_of_job(site, response.value) == "cancelled")
    said = ended(reply, "stopped").text_content()
    assert sent(page, "«Next»")[1]["messages"][1]["content"].strip() == said


def test_a_stop_before_any_worker_has_answered_cancels_the_job_though_the_page_is_then_reloaded(site, page):
    choose(page, "slow")
    stream = "baton:{slow}:jobs"
    wait_until(lambda: not site.redis.client.xlen(stream))
    site.workers["slow"].signal(signal.SIGSTOP)
    try:
        reply = say(page, ENDLESS)
        wait_until(lambda: site.redis.client.xlen(stream))
        press(page, "Stop")
        expect(ended(reply, "stopped")).to_be_empty()
        page.reload()
        wait_until(lambda: not site.redis.client.xlen(stream), timeout=10)
    finally:
        site.workers["slow"].signal(signal.SIGCONT)


def test_a_stop_that_overtakes_its_request_cancels_the_job(page):
    choose(page, "slow")
    held = []
    page.route("**/chat/completions", lambda route: held.append(route))  # Playwright cannot take a built-in method.
    with page.expect_response("**/v1/jobs") as too_early:
        reply = say(page, ENDLESS)
        press(page, "Stop")
    with page.expect_response(lambda response: response.url.endswith("/v1/jobs") and response.ok) as cancelled:
        held[0].continue_()
    assert (too_early.value.status, cancelled.value.json()["status"]) == (404, "cancelled")
    expect(ended(reply, "stopped")).to_be_empty()


def test_an_alias_shows_its_models_state_and_only_an_admin_is_offered_a_drain(site, page, visit):
    expect(page.get_by_role("combobox", name="Model").locator("[value=Mended]")).to_have_text("Mended (failed)")
    expect(page.get_by_role("button", name="Drain").first).to_be_visible()
    as_user = visit(site.gateway, site.key("user", site.gateway))
    expect(as_user.locator(".worker").first).to_be_visible()
    expect(as_user.get_by_role("button", name="Drain")).to_have_count(0)


def test_a_double_click_on_send_does_not_stop_the_reply(page):
    choose(page, "slow")
    page.get_by_label("Message").fill("«Hello there»")
    page.get_by_role("button", name="Send").dblclick(delay=20)
    expect(ended(page.locator(".reply"))).to_have_text("Hello there")


def test_a_wait_for_a_model_shows_and_a_turn_that_was_stopped_or_failed_can_be_tried_again(page):
    choose(page, "HuggingFaceTB/SmolLM2-135M-Instruct")
    question = "Too long. " * 50 + "«Hello»"
    reply = say(page, question)
    expect(reply).to_contain_text("The model is loading")
    press(page, "Stop")
    expect(reply).to_contain_text("Stopped. This turn is left out of the conversation.")
    choose(page, "Broken")
    expect(page.locator("#chat-pane .model-note")).to_contain_text("The model failed to start")
    choose(page, "vision")
    press(reply, "Try again")
    ended(reply, "failed")
    expect(reply.locator(".error")).to_contain_text("400")
    choose(page, "parrot")
    press(reply, "Try again")
    expect(ended(reply)).to_have_text("Hello")
    assert [message["content"] for message in sent(page, "More")[1]["messages"]] == [question, "Hello", "More"]


def test_a_picture_keeps_the_answer_in_view_and_the_chat_goes_on_with_a_text_model(page):
    choose(page, "vision")
    upload(page.locator("#image"), b"not an image")
    reply = say(page, "What?")
    ended(reply, "failed")
    expect(reply.locator(".error")).to_contain_text("image")
    press(page, "Clear")
    press(page, "Settings")
    page.get_by_label("Max tokens").fill("3")
    upload(page.locator("#image"), saved(noise(900, 900)))
    reply, body = sent(page, "What?" + "\n" * 30)
    assert body["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/jpeg"), "It is made smaller."
    ended(reply)
    expect(reply.locator(".timings")).to_be_in_viewport()

    press(page, "Reset")
    page.reload()
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 900)
    choose(page, "parrot")
    expect(page.locator("#attach")).to_be_hidden()
    expect(ended(say(page, "«It goes on»"))).to_have_text("It goes on")


def test_settings_reach_the_model_and_reasoning_and_timings_stand_apart_from_the_answer(page):
    choose(page, "parrot")
    press(page, "Settings")
    given = {"System prompt": "Be brief", "Temperature": "0", "Top p": "0.5", "Top k": "7", "Seed": "3"}
    for label, value in given.items():
        page.locator("#settings").get_by_label(label).fill(value)
    page.get_by_label("Reasoning").select_option("high")
    page.reload()
    reply, body = sent(page, "«Hmm</think>Yes»")
    assert body["messages"][0] == {"role": "system", "content": "Be brief"}
    expected = {"temperature": 0, "top_p": 0.5, "top_k": 7, "seed": 3, "reasoning_effort": "high"}
    assert {name: body[name] for name in expected} == expected
    assert "min_p" not in body, "A model's own default holds."
    expect(ended(reply)).to_have_text("Yes")
    expect(reply.get_by_text("Hmm")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Hmm")).to_be_visible()
    expect(reply.locator(".timings")).to_have_text(
        re.compile(r"parrot · .*first token [\d.]+ m?s · \d+ tokens .* in all")
    )


def test_a_list_is_rendered_and_code_can_be_copied(page):
    choose(page, "parrot")
    answer = ended(say(page, f"«- **one**\n- two\n\n```html\n{HTML}\n  end\n```»"))
    expect(answer.locator("li")).to_have_text(["one", "two"])
    expect(answer.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    press(answer, "Copy the code")
    expect(answer.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == f"{HTML}\n  end"

    # As over plain HTTP from another machine, and with the tab's storage full.
    page.evaluate("window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard")
    page.evaluate("for (let n = 1 << 23; n; n >>= 1) try { sessionStorage[n] = 'x'.repeat(n) } catch {}")
    ended(reply := say(page, "«*More*»"))
    press(reply, "Copy the reply")
    assert page.evaluate("clipboard.readText()") == "*More*"
    expect(page.get_by_text("a reload would lose it")).to_be_visible()


def test_output_failures_and_dead_jobs_show_as_text_and_fit_a_phone(site, page):
    site.redis.client.xadd("baton:{parrot}:dead", {"v": 1, "job": "a" * 32, "worker": HTML, "cause": HTML})
    picker = page.get_by_role("combobox", name="Model")
    expect(picker.locator("option")).to_contain_text(["Broken (failed)", "SmolLM2-135M-Instruct (loading)"])
    expect(picker).to_have_value("parrot")
    expect(ended(say(page, f"«{HTML}»"))).to_have_text(HTML)
    expect(page.locator(".model", has_text="Broken")).to_contain_text("<img src=x")
    expect(page.locator("#dead")).to_contain_text(HTML)
    assert page.locator("main img[src], main b").count() == 0

    ended(say(page, f"«```\n{'wide' * 30}\n```\n|{'a' * 60}|b|\n|-|-|»"))
    assert fits_a_phone(page)
    assert picker.bounding_box()["width"] > 0.7 * PHONE["width"]
    expect(page.get_by_label("Message")).to_be_in_viewport(ratio=1)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
