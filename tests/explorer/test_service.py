"""The page over a real service, which sleeps, dies and comes back."""

import re

import pytest
from playwright.sync_api import expect

from tests.explorer.conftest import KEY
from tests.support.browser import Explorer
from tests.support.engines import model_file
from tests.support.service import Service, with_faults

HOLD_START = """import os, time
while os.path.exists(os.environ["HOLD_FILE"]):
    time.sleep(0.05)
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--embedded"], []], ids=["embedded", "ray"])
def test_a_request_for_a_sleeping_model_is_queued_and_its_wake_is_not_timed(browser, tmp_path, tiny, flags):
    with Service(tmp_path, {"AVIARY_API_KEY": KEY}) as service, Explorer(browser, service.url) as explorer:
        page, files = explorer.page, [model_file(tiny, name) for name in ("lark", "wren")]
        (hooks := tmp_path / "hooks").mkdir()
        (hooks / "sitecustomize.py").write_text(HOLD_START)
        hold = hooks / "hold"
        for file in files:  # No warm worker has this environment, so a wake lasts until `hold` is gone.
            file["engine_config"]["runtime_env"] = {
                "env_vars": {"PYTHONPATH": str(hooks), "HOLD_FILE": str(hold)}
            }
        service.start(*files, flags=["--on-demand", *flags])
        hold.touch()
        explorer.open("models")
        explorer.sign_in(KEY)
        expect(page.locator(".model .state")).to_have_text(["asleep"] * 2)
        explorer.open("compare")
        answers = explorer.send("Hello", max_tokens=4, ignore_eos=True)
        explorer.open("models")
        expect(page.locator(".model dl").filter(has_text="Queued1").first).to_be_visible()
        hold.unlink()
        explorer.open("compare")
        expect(answers.locator(".stats")).to_contain_text(["with the model's start"] * 2)
        explorer.button("wren").click()
        page.get_by_role("link", name="See the leaderboard").click()
        expect(page.locator("[data-label='First token']")).to_have_text(["\N{EN DASH}"] * 2)
        explorer.open("compare")
        stats = explorer.ask("Again", max_tokens=4, ignore_eos=True).locator(".stats")
        expect(stats).to_contain_text([re.compile(r"to first token\d")] * 2)


@pytest.mark.slow
def test_a_dead_service_ends_its_answer_with_an_error_and_keeps_its_votes(browser, tmp_path, tiny):
    env = {"AVIARY_API_KEY": KEY} | with_faults(0.05)["env_vars"]
    with Service(tmp_path, env) as service, Explorer(browser, service.url) as explorer:
        page, files = explorer.page, [model_file(tiny, name) for name in ("lark", "wren")]
        service.start(*files, flags=["--embedded"])
        explorer.open("compare")
        explorer.sign_in(KEY)
        explorer.ask("Hello", max_tokens=4, ignore_eos=True)
        explorer.button("wren").click()
        expect(page.locator(".winner")).to_have_count(1)

        explorer.open("chat")
        answer = explorer.send("Go on", max_tokens=400, ignore_eos=True)
        expect(answer.locator(".stats")).to_contain_text("tokens/s")
        for process in service.processes():
            process.kill()
        service.process.wait()
        expect(answer.get_by_role("alert")).to_contain_text("connection broke")
        assert answer.locator(".prose").text_content()

        service.start(*files, flags=["--embedded"])
        page.reload()
        expect(answer.get_by_role("alert")).to_contain_text("connection broke")
        explorer.open("leaderboard")
        expect(page.locator(".board tbody tr")).to_contain_text(["wren", "lark"])
