"""The page at /docs, in Chromium."""

import json
import os
import subprocess

import pytest
from playwright.sync_api import expect

expect.set_options(timeout=30_000)
HTML = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(browser, fleet):
    """It may not raise, or ask for anything but its own gateway."""
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("request", lambda one: one.url.removeprefix("blob:").startswith(fleet.url) or problems.append(one.url))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.goto(f"{fleet.url}/docs")
    yield page
    page.close()
    assert problems == []


def enter_key(page, key, answer="Key accepted."):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("#access-state")).to_contain_text(answer)


def open_route(page, method, path):
    page.locator(f'nav a[href="#{method}{path}"]').click()
    expect(page.locator(".address")).to_have_text(method + path)


def send(page, status="200 OK"):
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".reply .state:is(.good, .bad)")).to_contain_text(status)
    return page.locator(".reply > pre")


def test_a_newcomer_reads_a_route_enters_a_key_and_runs_its_examples(page, fleet):
    expect(page.locator("#access-state")).to_have_text("Enter a key to send requests.")
    open_route(page, "POST", "/v1/chat/completions")
    messages = page.locator(".field", has_text="The conversation so far")
    messages.get_by_text("Its fields").click()
    expect(messages).to_contain_text("the call that it answers")
    assert "private-" not in page.get_by_label("Body").input_value()
    expect(send(page, "401")).to_contain_text("invalid_api_key")

    enter_key(page, "wrong", "This key was refused.")
    enter_key(page, fleet.key)
    assert json.loads(send(page).inner_text())["model"] == "private-coder"
    page.get_by_label("Example").select_option(label="A stream")
    expect(send(page)).to_contain_text("data: [DONE]")

    page.get_by_label("Body").fill(json.dumps({"model": HTML, "messages": [{"role": "user", "content": "Hi"}]}))
    expect(send(page, "404")).to_contain_text(HTML)
    assert page.locator("main img").count() == 0

    # The page at / finds the key where this one put it.
    with page.expect_response("**/v1/fleet") as asked:
        page.get_by_role("link", name="Baton", exact=True).click()
    assert asked.value.ok


def test_it_sends_files_and_shows_sound_and_pictures(page, fleet):
    enter_key(page, fleet.key)
    open_route(page, "POST", "/v1/audio/speech")
    send(page)
    expect(page.locator(".reply audio")).to_have_js_property("readyState", 4)
    with page.expect_download() as saved:
        page.get_by_text("Save the reply").click()

    open_route(page, "POST", "/v1/images/inpainting")
    page.get_by_label("Other fields").fill('{"model": "private-painter", "prompt": "A", "size": "64x64", "steps": 2}')
    send(page)
    expect(page.locator(".reply img")).to_have_js_property("naturalWidth", 64)

    open_route(page, "POST", "/v1/files")
    page.get_by_label("file", exact=True).set_input_files(saved.value.path())
    assert json.loads(send(page).inner_text())["bytes"] == saved.value.path().stat().st_size


def test_its_curl_line_runs_in_a_shell_and_holds_no_key(page, fleet):
    enter_key(page, fleet.key)
    open_route(page, "POST", "/v1/completions")
    prompt = "It's $HOME `and` \\"
    page.get_by_label("Body").fill(
        json.dumps({"model": "private-coder", "prompt": prompt, "max_tokens": 0, "echo": True})
    )
    page.get_by_text("As curl").click()
    command = page.locator("form pre").inner_text()
    assert fleet.key not in command
    environment = os.environ | {"API_KEY": fleet.key, "no_proxy": "*"}
    done = subprocess.run(command, shell=True, env=environment, capture_output=True, check=True)
    assert json.loads(done.stdout)["choices"][0]["text"] == prompt


def test_every_route_opens_and_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 720})
    expect(page.get_by_role("heading", name="Baton's API")).to_be_visible()
    # All in one task, so that the browser paints none of them.
    widths = page.evaluate("""() => [...document.querySelectorAll("nav a")].map(({ hash }) => {
        history.replaceState(null, "", hash);
        dispatchEvent(new Event("hashchange"));
        return document.querySelector(".route") && document.documentElement.scrollWidth;
    })""")
    assert (len(widths) > 80, set(widths)) == (True, {360})
