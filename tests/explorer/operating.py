"""What an operator does in the Explorer's admin view."""

import httpx
from playwright.sync_api import expect

from tests.support.service import eventually

ADMIN_KEY = "admin-credential-for-the-explorer"


def go_to(explorer, name):
    explorer.page.get_by_role("navigation", name="Admin pages").get_by_role("link", name=name).click()


def submit(explorer, button, fields=()):
    dialog = explorer.page.get_by_role("dialog")
    for label, value in dict(fields).items():
        control = dialog.get_by_label(label, exact=label != "Team")
        control.select_option(value) if label == "Team" else control.fill(value)
    dialog.get_by_role("button", name=button, exact=True).click()


def issue(explorer, fields):
    """Return the new key."""
    explorer.button("Issue a key").click()
    submit(explorer, "Issue", fields)
    explorer.button("Copy").click()
    expect(explorer.button("Copied")).to_be_visible()
    explorer.button("Close").click()
    return explorer.clipboard()


def issue_use_and_revoke(explorer, model):
    page, name = explorer.page, "night/<b>shift"

    def complete():
        body = {"model": model, "prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
        return httpx.post(f"{explorer.url}/v1/completions", json=body, headers={"x-api-key": key}, timeout=60)

    go_to(explorer, "Keys")
    key = issue(explorer, {"Name": name, "Models": model, "Tokens a month": "5000"})
    tokens = eventually(lambda: complete().json().get("usage"))["total_tokens"]
    row = page.get_by_role("row").filter(has_text=name)
    go_to(explorer, "Usage")
    expect(row.locator("[data-label=Tokens]")).to_have_text(str(tokens))
    expect(page.get_by_role("img", name=f"{name}: {tokens}")).to_be_visible()

    go_to(explorer, "Keys")
    expect(row).to_contain_text(f"{tokens} of 5,000 tokens")
    assert key not in page.content()
    explorer.button(f"Revoke {name}").click()
    submit(explorer, "Revoke")
    expect(row).to_contain_text("revoked")
    eventually(lambda: all(complete().status_code == 401 for _ in range(6)))  # On every router.
    go_to(explorer, "Audit log")
    expect(row).to_contain_text(["key.revoke", "key.add"])
