"""The service behind a real nginx, below a prefix, with the configuration that we ship."""

import threading

import openai
import pytest
from playwright.sync_api import expect

from aviary.engine.core.engine import GenerationEngine
from tests.explorer.conftest import KEY
from tests.support.browser import Explorer
from tests.support.nginx import for_one, needs_nginx, running_nginx

pytestmark = needs_nginx


@pytest.fixture(scope="module")
def proxied(url, tmp_path_factory):
    with running_nginx(tmp_path_factory.mktemp("nginx"), *for_one(url)) as front:
        yield front


def test_a_token_arrives_while_the_next_is_still_to_be_made(proxied, monkeypatch):
    heard, step = threading.Event(), GenerationEngine.step

    def step_and_wait(engine):
        if engine.load().running:
            heard.wait()
        return step(engine)

    monkeypatch.setattr(GenerationEngine, "step", step_and_wait)
    client = openai.OpenAI(base_url=f"{proxied}/v1", api_key=KEY, timeout=60, max_retries=0)
    try:
        stream = client.completions.create(
            model="dodo", prompt="Owl", stream=True, extra_body={"guided_regex": "o{90}"}
        )
        assert next(stream).choices[0].finish_reason is None
    finally:
        heard.set()
    assert list(stream)[-1].choices[0].finish_reason


def test_the_explorer_works_below_the_prefix(browser, proxied):
    with Explorer(browser, proxied) as explorer:
        explorer.page.goto(f"{proxied}/")
        explorer.sign_in(KEY)
        explorer.open("compare")
        expect(explorer.make_say("Hoot.").locator(".prose")).to_have_text(["Hoot.", "Hoot."])
        explorer.button("A tie").click()
        expect(explorer.page.get_by_text("Counted.")).to_be_visible()
        explorer.button("Copy as curl or Python").first.click()
        expect(explorer.page.locator("dialog pre")).to_contain_text(f"{proxied}/v1/chat/completions")
