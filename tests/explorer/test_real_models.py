"""The whole way: Chromium, two routers, and two real models behind a key, for a user and an operator."""

import re

import pytest
from playwright.sync_api import expect

from tests.explorer.operating import ADMIN_KEY, go_to, issue_use_and_revoke
from tests.support.browser import Explorer, chromium
from tests.support.checkpoints import SMOL, download
from tests.support.service import Service

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY = "sk-explorer"


@pytest.mark.slow
def test_compare_stop_vote_and_manage_a_key(tmp_path_factory, smol):
    folder = tmp_path_factory.mktemp("explorer")
    with (
        chromium() as browser,
        Service(folder, {"AVIARY_API_KEY": KEY, "AVIARY_ADMIN_KEY": ADMIN_KEY}) as service,
    ):
        download(LARGER)
        service.start(SMOL, LARGER, flags=["--routers", "2", "--state", str(folder / "state")])
        with Explorer(browser, service.url) as explorer:
            page = explorer.page
            explorer.open("compare")
            explorer.sign_in(KEY)
            page.get_by_label("Temperature").fill("0")

            answers = explorer.ask("What is the capital of France?", max_tokens=24)
            assert [sent.get("temperature") for sent in explorer.requests] == [0, 0]
            expect(answers.locator(".prose")).to_contain_text(["Paris", "Paris"])
            expect(answers.locator(".stats")).to_contain_text([re.compile(r"\d m?s to first token")] * 2)
            explorer.button("SmolLM2-360M-Instruct").click()
            expect(page.locator(".winner")).to_have_attribute("aria-label", LARGER)

            script = "<script>document.title = 'ran'</script>"
            expect(explorer.make_say(script).locator(".prose")).to_have_text([script, script])
            assert (page.locator("main script").count(), page.title()) == (0, "Compare · Aviary Explorer")

            answers = explorer.send("Tell a long story.", ignore_eos=True, max_tokens=8000)
            timed = re.compile(r"\d m?s to first token.*\d tokens/s")  # A short answer may come all at once.
            expect(answers.locator(".stats")).to_contain_text([timed, timed])
            explorer.open("models")
            card = page.get_by_role("article", name=LARGER)
            expect(card).to_contain_text(re.compile("ready.*Replicas1 of 1Running1.*1 worker"))
            explorer.open("compare")
            explorer.button("Stop").click()
            expect(answers.locator(".ending")).to_have_text(["Stopped", "Stopped"])
            expect(answers.locator(".stats")).to_contain_text([timed, timed])
            assert all(answers.locator(".prose").all_inner_texts())
            explorer.open("models")
            expect(page.locator(".model dl")).to_contain_text(["Running0", "Running0"], timeout=30_000)

            explorer.open("leaderboard")
            rows = page.locator(".board tbody tr")
            expect(rows).to_contain_text(["360M", "135M"])
            assert rows.first.locator("td").all_inner_texts()[2:5] == ["1", "100%", "0"]

            explorer.open("admin")
            explorer.sign_in(ADMIN_KEY)
            issue_use_and_revoke(explorer, SMOL)
            go_to(explorer, "Models")
            explorer.button(f"Logs of {SMOL}").click()
            expect(page.get_by_role("dialog")).to_contain_text(
                re.compile("state=ready.*night/<b>shift", re.DOTALL)
            )
        assert list(folder.glob("state/votes-v2/*.json"))
