from playwright.sync_api import expect

HTML = "<img src=x onerror=alert(1)><b>bold</b>"
PHONE = {"width": 360, "height": 720}


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def choose(page, model):
    page.get_by_role("combobox", name="Model").select_option(model)


def say(page, text):
    """Gives the reply."""
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    earlier = page.locator(".reply").count()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".reply").nth(earlier)


def ended(reply, state="done"):
    """Gives the answer."""
    expect(reply).to_have_attribute("data-turn", state)
    return reply.locator(".markdown")


def enter_key(page, key):
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")


def upload(field, content, name="a.png", kind="image/png"):
    field.set_input_files({"name": name, "mimeType": kind, "buffer": content})


def fits_a_phone(page):
    page.set_viewport_size(PHONE)
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
