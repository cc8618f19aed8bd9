import pytest
from playwright.sync_api import expect

from bench.harness.stack import Stack
from tests.team import Team

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    """One Redis, and a gateway that checks keys, for all of a module's tests."""
    with Stack(tmp_path_factory.mktemp("site")) as stack:
        team = Team(stack, tiny)
        team.gateway = stack.gateway(auth=True)
        team.admin = team.key("root", team.gateway, admin=True)
        yield team


@pytest.fixture
def visit(browser):
    """No page may raise, or ask for anything but its own gateway."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce")
    problems = []

    def visit(gateway, key=None, view="chat"):
        page, own = context.new_page(), (gateway.url, f"blob:{gateway.url}", "data:")
        page.on("pageerror", problems.append)
        page.on("request", lambda one: one.url.startswith(own) or problems.append(one.url))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        if key:
            page.add_init_script(f"sessionStorage['baton-key'] ??= '{key}'")
        page.goto(f"{gateway.url}/#{view}")
        return page

    yield visit
    context.close()
    assert problems == []
