"""The page's views of models, nodes, keys and usage, in Chromium."""

import pytest
from playwright.sync_api import expect

from bench.harness.workers import Quirks
from shared.queue.nodes import NodeModel, NodeStatus
from shared.redis.names import NODES
from tests.api.page.support import HTML, ended, enter_key, fits_a_phone, press, say
from tests.cli.node.support import listed, node
from tests.client import http, post, story
from tests.team import bearer


@pytest.fixture(scope="module")
def open_gateway(site, tiny):
    """Without --auth, whoever is on this machine is an admin."""
    return site.stack.gateway(model_sources=str(tiny.parent.parent))


def submit(page, verb, fields):
    dialog = page.get_by_role("dialog")
    for label, value in fields.items():
        dialog.get_by_label(label).fill(str(value))
    press(dialog, verb)
    return dialog


def add_model(page, source, name):
    press(page, "Add a model")
    return submit(page, "Add", {"Source": source, "Name": name, "Workers to keep": 0})


def take_secret(page):
    expect(page.locator("#secret")).to_contain_text("sk-")
    press(page, "Copy the key")
    expect(page.get_by_label("Copy the key")).to_have_text("Copied")
    secret = page.evaluate("navigator.clipboard.readText()")
    press(page, "Done")
    expect(page.locator("#secret")).to_be_empty()
    assert secret not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")
    return secret


def test_a_model_is_added_loaded_used_changed_and_removed(site, visit, open_gateway, tiny):
    page = visit(open_gateway, view="models")
    expect(page.locator("#nodes")).to_be_empty()
    machine = node(site)
    expect(add_model(page, "/etc", "mine")).to_contain_text("--model-sources")
    expect(submit(page, "Add", {"Source": " "})).to_contain_text("A model needs a source")
    for name in ("my model", ".."):
        expect(submit(page, "Add", {"Source": tiny, "Name": name})).to_contain_text("a letter or a digit")
    submit(page, "Add", {"Name": "mine", "Context": 100})
    row = page.locator("#definitions li", has_text="mine")
    expect(row.locator(".pill")).to_have_text("stopped")
    expect(add_model(page, tiny, "mine")).to_contain_text("There is a model named mine already")
    page.keyboard.press("Escape")

    press(row, "Load mine")
    expect(row.locator(".pill")).to_have_text("ready")
    expect(page.locator("#nodes")).to_contain_text("mine: 1 worker")
    assert fits_a_phone(page)
    page.get_by_role("link", name="Playground").click()
    ended(say(page, "Once"))
    page.go_back()
    press(row, "Unload mine")
    expect(row).to_contain_text("0 workers ready · starts on request")
    press(row, "Edit mine")
    expect(page.get_by_label("Context")).to_have_value("100")
    submit(page, "Save", {"Aliases": "one, two"})
    expect(row).to_contain_text("also one, two")

    press(row, "Remove mine")
    page.keyboard.press("Enter")  # Cancel has the focus.
    assert "mine" in listed(open_gateway)
    press(row, "Remove mine")
    submit(page, "Remove", {})
    expect(row).to_have_count(0)
    assert "mine" not in listed(open_gateway)

    (empty := tiny.parent / "nothing").mkdir(exist_ok=True)
    add_model(page, empty, "broken")
    press(page, "Load broken")
    expect(page.locator("#definitions li", has_text="broken").locator(".cause")).to_contain_text("config.json")
    expect(page.get_by_label("Try again broken")).to_be_visible()
    machine.kill()


def test_a_download_shows_how_far_it_has_got(site, visit):
    """No download lasts for a known time, so a node's notice is written here."""
    url, headers = f"{site.gateway.url}/v1/admin/models/big", bearer(site.admin)
    changed_at = http.put(url, json={"source": "someone/big"}, headers=headers).json()["changed_at"]
    progress = NodeModel(changed_at=changed_at, progress="downloading", completed=10**9, total=4 * 10**9)
    notice = NodeStatus(id="far", host=HTML, pid=1, memory=8, memory_used=2, models={"big": progress}, until=2e10)
    site.redis.client.hset(NODES, "far", notice.model_dump_json())
    page = visit(site.gateway, site.admin, "models")
    expect(page.locator("#definitions li", has_text="someone/big")).to_contain_text("1.0 GB of 4.0 GB")
    expect(page.get_by_label("Progress of big")).to_have_js_property("value", 0.25)
    expect(page.locator("#nodes")).to_contain_text(HTML)
    site.redis.client.hdel(NODES, "far")


def test_a_model_that_a_command_line_keeps_loaded_says_so_and_offers_no_unload(site, visit):
    url, headers = f"{site.gateway.url}/v1/admin/models/given", bearer(site.admin)
    changed_at = http.put(url, json={"source": "someone/given"}, headers=headers).json()["changed_at"]
    kept = NodeModel(changed_at=changed_at, workers=1, kept=1)
    notice = NodeStatus(id="up", host="desk", pid=1, memory=8, memory_used=2, models={"given": kept}, until=2e10)
    site.redis.client.hset(NODES, "up", notice.model_dump_json())
    row = visit(site.gateway, site.admin, "models").locator("#definitions li", has_text="someone/given")
    expect(row).to_contain_text("ready · kept loaded by the command line on desk")
    expect(row.get_by_role("button")).to_have_text(["Edit", "Remove"])
    site.redis.client.hdel(NODES, "up")


def test_an_admin_who_ends_their_own_secret_can_copy_the_new_one(site, visit):
    page = visit(site.gateway, site.key("own", site.gateway, admin=True), "keys")
    press(page, "Rotate own")
    page.get_by_label("The old secret").select_option("Now")
    submit(page, "Rotate", {})
    expect(page.locator("#connection")).to_have_text("Needs a key")
    secret = take_secret(page)
    if not page.locator("#key-dialog").is_visible():  # It opens only if the refusal overtook the secret.
        press(page, "Enter a key")
    enter_key(page, secret)
    expect(page.locator("#connection")).to_have_text("Live")


def test_a_key_is_shown_once_and_can_be_changed_rotated_and_revoked(site, visit):
    def works(secret):
        return http.get(f"{site.gateway.url}/v1/models", headers=bearer(secret)).is_success

    page = visit(site.gateway, site.admin, "keys")
    press(page, "Make a key")
    expect(submit(page, "Make it", {"Name": "ada", "Expires": "soon"}).get_by_role("alert")).to_contain_text(
        "expires_at"
    )
    submit(page, "Make it", {"Expires": "30d", "Models, with": "a, b", "Tokens a day": 500, "Requests a minute": 9})
    first, row = take_secret(page), page.locator("#key-list li", has_text="ada")
    assert works(first)
    expect(row).to_contain_text("a, b · 9 requests a minute · 0 of 500 tokens today · expires")
    assert fits_a_phone(page)
    press(row, "Edit ada")
    submit(page, "Save", {"Models, with": "", "Requests a minute": ""})
    expect(row).to_contain_text("All models · 0 of 500 tokens today · expires")

    press(row, "Rotate ada")
    page.get_by_label("The old secret").select_option("Now")
    submit(page, "Rotate", {})
    second = take_secret(page)
    assert (works(first), works(second)) == (False, True)

    hers = visit(site.gateway, second, "keys")
    for view in ("Keys", "Models", "Usage"):
        hers.get_by_role("link", name=view).click()
        expect(hers.get_by_role("region", name=view)).to_contain_text("This needs an admin key")
        expect(hers.get_by_role("region", name=view).get_by_role("button")).to_have_text(["Use another key"])
    press(row, "Revoke ada")
    assert works(second)
    submit(page, "Revoke", {})
    expect(row).to_have_count(0)
    expect(hers.locator("#locked")).to_contain_text("Your key was refused")
    enter_key(hers, site.admin)
    expect(hers.get_by_role("button", name="Save as CSV")).to_be_visible()


def test_usage_is_grouped_filtered_and_saved(site, visit):
    site.worker(Quirks(is_free=True), worker_ttl=10)
    for tokens in (5, 7):
        assert post(site.gateway, story("Once", tokens, user=HTML), bearer(site.admin)).is_success
    page = visit(site.gateway, site.admin, "usage")
    expect(page.locator("#usage-table tr", has_text="tiny").locator("td")).to_have_text(
        ["root", "tiny", "2", "8", "12"]
    )
    page.get_by_role("combobox", name="By").select_option("key,user")
    expect(page.locator("#usage-table")).to_contain_text(HTML)
    assert fits_a_phone(page)
    with page.expect_download() as download:
        press(page, "Save as CSV")
    assert f"root,{HTML},2,8,12" in download.value.path().read_text()
    page.get_by_label("To (UTC)").fill("2001-01-01")
    expect(page.locator("#usage-note")).to_have_text("Nothing was used in this time.")
    page.get_by_label("From (UTC)").fill("2002-01-01")
    expect(page.locator("#usage-view").get_by_role("alert")).to_contain_text("is after the last day")
