"""Takes docs/explorer.png again: `python -m tests.explorer.screenshot`."""

import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.explorer.test_real_models import LARGER
from tests.support.browser import Explorer, chromium
from tests.support.checkpoints import SMOL
from tests.support.paths import ROOT
from tests.support.service import Service

PICTURE = ROOT / "docs/explorer.png"
PROMPT = "Give me three short tips for watching birds."


def photograph(explorer):
    page = explorer.page
    explorer.open("compare")
    explorer.ask("Hello", max_tokens=8)  # The first request is slower than the rest.
    explorer.button("New conversation").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Repetition penalty").fill("1.1")
    explorer.ask(PROMPT)
    explorer.button("SmolLM2-360M-Instruct").click()
    expect(page.locator(".winner")).to_be_visible()
    hidden = page.locator(".scroller:visible").evaluate("(box) => box.scrollHeight - box.clientHeight")
    page.set_viewport_size(page.viewport_size | {"height": page.viewport_size["height"] + hidden})
    page.screenshot(path=PICTURE, animations="disabled")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder)) as service, chromium() as browser:
        service.start(SMOL, LARGER, flags=["--state", folder])
        with Explorer(browser, service.url, viewport={"width": 1280, "height": 740}) as explorer:
            photograph(explorer)
