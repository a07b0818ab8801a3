"""Drives the Explorer in a headless Chromium that can reach only loopback."""

import json
import shutil
import zlib
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_HOLD_DATABASE = """() => new Promise((resolve) => {
  indexedDB.open("aviary-v1-conversations").onsuccess = ({ target: { result: database } }) => {
    const store = database.transaction("conversations", "readwrite").objectStore("conversations");
    const keepBusy = () => window.isHeld && (store.get("").onsuccess = keepBusy);
    window.isHeld = true;
    keepBusy();
    resolve();
  };
})"""
_READ_DATABASE = 'async () => (await import("./explorer/static/archive.js")).loadConversation("")'

expect.set_options(timeout=90_000)


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


class Explorer:
    """On leaving, checks that no script failed, and that the page kept to its policy and its origin."""

    def __init__(self, browser, url, **context):
        self.url, self.requests, self._faults, self.extra = url, [], [], {}
        permissions = ["clipboard-read", "clipboard-write"]
        self.page = browser.new_context(permissions=permissions, **context).new_page()
        self.page.on("pageerror", self._faults.append)
        self.page.on("dialog", self._faults.append)
        self.page.on(
            "request", lambda sent: sent.url.startswith((url, "data:")) or self._faults.append(sent.url)
        )
        self.page.on("console", self._hear)
        self.page.route("**/completions", self._amend)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.context.close()
        assert self._faults == []

    def _hear(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self._faults.append(message.text)

    def _amend(self, route):
        """Record a request, and add `extra` and a seed. Tiny models with one seed would answer alike."""
        self.requests.append(body := route.request.post_data_json)
        seed = zlib.crc32(body["model"].encode())
        route.continue_(post_data=json.dumps({"seed": seed} | body | self.extra))

    def open(self, view):
        self.page.goto(f"{self.url}/explorer#{view}")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    @property
    def box(self):
        return self.page.get_by_role("textbox", name="Message", exact=True)

    @property
    def sent(self):
        return [turn["content"] for turn in self.requests[-1]["messages"]]

    def set(self, settings):
        """A narrow screen shows the settings only when asked."""
        if is_closed := not self.button("Close settings").is_visible():
            self.button("Settings").click()
        for label, value in settings.items():
            self.page.get_by_label(label, exact=True).fill(value)
        if is_closed:
            self.button("Close settings").click()

    @contextmanager
    def answering(self, handler):
        """Playwright's `handler(route)` stands in for the service."""
        self.page.route("**/chat/completions", handler)
        yield
        self.page.unroute("**/chat/completions", handler)

    @contextmanager
    def holding_database(self):
        """Make the page's reads and writes of IndexedDB wait."""
        self.page.evaluate(_HOLD_DATABASE)
        yield
        self.page.evaluate("window.isHeld = false")

    def wait_for_writes(self):
        """A reload drops the writes to IndexedDB that are under way. A read ends only after them."""
        self.page.evaluate(_READ_DATABASE)

    def wait_until_ready(self):
        """The page takes no message until it has its models, and has saved the last answer."""
        expect(self.page.get_by_role("combobox").first).to_be_visible()
        expect(self.button("Send")).to_be_visible()

    def offer_key(self, key):
        self.page.get_by_placeholder("Paste your key").fill(key)
        self.page.keyboard.press("Enter")

    def sign_in(self, key):
        self.offer_key(key)
        # Until the service has checked the key, the dialog takes what is typed, and `fill` does not notice.
        expect(self.page.get_by_role("dialog")).to_be_hidden()

    def send(self, prompt, **extra):
        """`extra` is added to the requests on their way. Returns the round's answers."""
        self.extra = extra
        self.wait_until_ready()
        self.box.fill(prompt)
        self.page.keyboard.press("Enter")
        latest = self.page.locator(".round:visible").last
        expect(latest.locator(".prompt")).to_have_text(prompt)
        return latest.get_by_role("article")

    def ask(self, prompt, **extra):
        answers = self.send(prompt, **extra)
        expect(self.button("Send")).to_be_visible()
        return answers

    def make_say(self, text):
        """A grammar leaves the models no other answer."""
        return self.ask("Say it.", structured_outputs={"choice": [text]}, max_tokens=1500)

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")
