"""The operators' view, and a key's budgets, on a desktop and on a phone."""

import re

import pytest
from playwright.sync_api import expect

from aviary.config.service import digest_key
from tests.explorer.conftest import SCREENS
from tests.explorer.operating import ADMIN_KEY, go_to, issue, issue_use_and_revoke, submit
from tests.support.browser import Explorer
from tests.support.local import serving

READ_KEY = "read-only-credential-for-the-explorer"
IS_TOO_WIDE = (
    "[...document.querySelectorAll('html, .report')].some((box) => box.scrollWidth > box.clientWidth)"
)


@pytest.fixture(params=SCREENS)
def explorer(request, browser, flock):
    """The admin view of a service that has no keys yet."""
    digests = {
        "admin_digest": digest_key(ADMIN_KEY.encode()),
        "admin_read_digest": digest_key(READ_KEY.encode()),
    }
    context = SCREENS[request.param] | {"timezone_id": "UTC", "locale": "en-US"}
    with serving(flock, **digests) as url, Explorer(browser, url, **context) as explorer:
        explorer.open("chat")
        explorer.page.get_by_role("link", name="Admin").click()
        yield explorer


def test_an_operator_issues_a_key_sees_its_use_and_revokes_it(explorer):
    page, paths = explorer.page, []
    explorer.offer_key("sk-any")
    expect(page.get_by_text("That is not the admin credential.")).to_be_visible()
    explorer.sign_in(ADMIN_KEY)
    page.on("request", lambda sent: paths.append(sent.url.removeprefix(explorer.url)))
    expect(page.get_by_role("article", name="birds/wren")).to_contain_text(
        re.compile(r"Runner: \w+.*Running0")
    )
    issue_use_and_revoke(explorer, "birds/wren")
    assert not page.evaluate(IS_TOO_WIDE)
    assert all(path.startswith(("/admin/v1/", "/explorer/static/")) for path in paths)

    explorer.button("API key").click()
    explorer.sign_in(READ_KEY)
    go_to(explorer, "Keys")
    explorer.button("Add a team").click()
    submit(explorer, "Add", {"Name": "owls"})
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("can only read")
    explorer.button("Cancel").click()
    explorer.button("API key").click()
    explorer.button("Forget key").click()
    expect(page.locator("#problem")).to_contain_text("needs the admin credential")
    assert "shift" not in page.content() and "credential" not in page.evaluate(
        "JSON.stringify(sessionStorage)"
    )


def test_a_teams_budget_shows_before_and_after_it_is_spent_and_its_cost_is_charted(explorer):
    page, until = explorer.page, r"refused until \w+ 1, \d{4}"
    explorer.sign_in(ADMIN_KEY)
    go_to(explorer, "Keys")
    explorer.button("Add a team").click()
    submit(explorer, "Add", {"Name": "owls", "Tokens a month": "40"})
    key = issue(explorer, {"Name": "barn", "Team": "owls"})
    assert not page.evaluate(IS_TOO_WIDE)

    explorer.open("usage")
    explorer.sign_in(key)
    expect(page.locator(".budgets")).to_contain_text(re.compile(f"Team owls: 0 of 40 tokens.*Once.*{until}"))
    explorer.open("chat")
    for _ in range(2):
        answer = explorer.ask("Hi", max_tokens=40, ignore_eos=True)
    expect(answer.get_by_role("alert")).to_contain_text("has used its 40 tokens")
    explorer.open("usage")
    expect(page.locator(".budgets").get_by_role("alert")).to_contain_text(re.compile(f"is spent.*{until}"))
    prompt, output = (
        int(page.locator(f"[data-label={name}]").text_content()) for name in ("Prompt", "Output")
    )

    page.get_by_role("link", name="Admin").click()
    go_to(explorer, "Usage")
    page.get_by_role("link", name="Team", exact=True).click()
    expect(page.get_by_role("columnheader", name="Team", include_hidden=True)).to_be_attached()
    page.get_by_role("link", name="Cost", exact=True).click()
    expect(page.get_by_role("img", name=f"owls: {(prompt + 3 * output) / 1000:.3g}")).to_be_visible()
    assert not page.evaluate(IS_TOO_WIDE)
