"""A user in Chromium. Each look at a page checks it with axe, and saves screenshots in build/screenshots."""

import shutil
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.support.cases import ROOT

PATIENCE_MS = 60_000
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
_VIEWS = (("dark", 380), ("light", 1280))
_OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"


@contextmanager
def chromium(patience_ms=PATIENCE_MS / 2):
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert path, "This test needs Chromium on the PATH. Install it with your package manager."
    expect.set_options(timeout=patience_ms)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_QUIET) as browser:
        yield browser


@contextmanager
def visiting(browser, stack, name):
    """In a tab of their own. Afterwards, no page has had a fault."""
    user = User(browser, stack, name)
    with user.page.context:
        yield user
    assert user.faults == [], user.faults


class User:
    def __init__(self, browser, stack, name):
        self.stack, self.name, self.faults = stack, name, []
        self.page = page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: request.url.startswith((stack.url, "data:", "blob:")) or self.fault(request))
        page.on("dialog", self.fault)  # Such as the alert that a user's HTML would open.
        page.on("pageerror", lambda error: "/slipway" in page.url and self.fault(error))

    def log_in(self, name):
        """In the same tab, whoever was logged in."""
        page, stack = self.page, self.stack
        page.context.clear_cookies()
        page.goto(f"{stack.url}/")
        page.fill("input[name=username]", name)
        page.fill("input[name=password]", stack.home.secret(f"airflow_{name}"))
        page.press("input[name=password]", "Enter")
        page.get_by_role("link", name="Slipway", exact=True).first.wait_for()

    def fault(self, what):
        self.faults.append(str(what))

    def leave(self):
        """An open page keeps asking for updates."""
        self.page.goto("about:blank")

    def open(self, path):
        self.page.goto(f"{self.stack.url}/slipway/{path}")

    @contextmanager
    def opening(self, path):
        """Opens a page, and holds back its scripts until the block ends."""
        held = []
        with self.page.route("**/static/api.js", lambda route: held.append(route)):  # Every script imports it.
            self.page.goto(f"{self.stack.url}/slipway/{path}", wait_until="commit")
            yield
            while not held:
                self.page.wait_for_timeout(50)
            held.pop().continue_()
        self.page.wait_for_load_state()

    def sees(self, text, within="main"):
        expect(self.page.locator(within)).to_contain_text(text, use_inner_text=True)
        self.page.wait_for_load_state()  # Playwright, unlike a person, can use a page that is not shown yet.

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).first.press("Enter")

    def confirm(self, action, done=None):
        """By keyboard. With `done`, it waits until the page says that the request is."""
        self.button(action).press("Enter")
        self.button("Confirm").press("Enter")
        if done:
            self.sees(f"The {done} is done.", "#requested")

    def look(self, state):
        """In the dark at 380 pixels, and in the light at 1,280."""
        for scheme, width in _VIEWS:
            self.page.set_viewport_size({"width": width, "height": 900})
            self.page.evaluate("scheme => { localStorage.theme = document.documentElement.className = scheme }", scheme)
            self.page.screenshot(path=ROOT / f"build/screenshots/{self.name}-{state}-{scheme}.png", full_page=True)
            found = Axe().run(self.page).response["violations"]
            for each in [each for each in found if each["impact"] in ("serious", "critical")]:
                self.fault((state, scheme, each["id"], [node["html"][:200] for node in each["nodes"][:3]]))
            if self.page.evaluate(_OVERFLOW) > 0 or self.page.locator("main img:not(.picture), main script").count():
                self.fault((state, scheme, "it is too wide, or shows a user's text as HTML"))
