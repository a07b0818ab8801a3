"""The page in a real browser, over tiny models."""

import json
import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.explorer.conftest import KEY
from tests.support.browser import Explorer
from tests.support.paths import ROOT

MARKDOWN = {
    "# Owls\n**a** *b* ***c*** ~~d~~ `<e>`": (
        "<h3>Owls</h3><p><strong>a</strong> <em>b</em> <em><strong>c</strong></em> <del>d</del> "
        "<code>&lt;e&gt;</code></p>"
    ),
    "**a *b* c** \\*d\\*": "<p><strong>a <em>b</em> c</strong> *d*</p>",
    "2 * 3 * 4, a*b*c, snake_case_name, __init__, **open": (
        "<p>2 * 3 * 4, a*b*c, snake_case_name, __init__, **open</p>"
    ),
    "3. a\nb\n\n   - c\n4. d\n\ne": (
        '<ol start="3"><li><p>a\nb</p><ul><li><p>c</p></li></ul></li><li><p>d</p></li></ol><p>e</p>'
    ),
    "> a\n> b\n\n---": "<blockquote><p>a\nb</p></blockquote><hr>",
    "a | b\n-|-:\n1 | x \\| y": (
        '<table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td>1</td><td class="right">x | y</td></tr></tbody></table>'
    ),
    "[a](javascript:alert(1)) [b](data:text/html,x) [c](//a.test)": (
        "<p>[a](javascript:alert(1)) [b](data:text/html,x) [c](//a.test)</p>"
    ),
    "Owls\n====\n[a][1] &amp; setup.py\n\n[1]: mailto:a@a.test": (
        '<h3>Owls</h3><p><a href="mailto:a@a.test" title="mailto:a@a.test" target="_blank" '
        'rel="noopener noreferrer">a</a> &amp; setup.py</p>'
    ),
    '![a](https://a.test/"x)': (
        '<p><a href="https://a.test/%22x" title="https://a.test/%22x" target="_blank" '
        'rel="noopener noreferrer">a</a></p>'
    ),
}
RENDER = """async (text) => {
  const { renderMarkdown } = await import("./explorer/static/markdown.js");
  return renderMarkdown(text).map((element) => element.outerHTML).join("");
}"""
BLOCK_STORAGE = """for (const area of ["localStorage", "sessionStorage"]) {
  Object.defineProperty(window, area, { get() { throw new DOMException("", "SecurityError"); } });
}"""
SLOW_KEY_CHECK = """const fetchNow = fetch;
window.fetch = async (...request) => {
  if (document.querySelector("dialog[open]")) await new Promise((resolve) => setTimeout(resolve, 500));
  return fetchNow(...request);
};"""


def test_markup_stays_text_and_markdown_is_drawn(explorer):
    page, markup = explorer.page, "<script>alert(1)</script><img src=x onerror=alert(1)>"
    answer = explorer.make_say(f"{markup}\n```html\n  <b>*x*</b>")  # The fence is still open.
    assert answer.locator(".prose p").inner_text() == markup
    explorer.button("Copy code").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    assert explorer.clipboard() == "  <b>*x*</b>"
    assert {text: page.evaluate(RENDER, text) for text in MARKDOWN} == MARKDOWN
    assert "<code>if a:\n    b</code>" in page.evaluate(RENDER, "Code:\n\n    if a:\n        b")
    for piece in (">", "- ", "*a ", "[", "`", " ", "[a](", "_a ", "http://a(", "http://(.)"):
        assert "end" in page.evaluate(RENDER, piece * 10_000 + "end")

    explorer.open("models")
    owl = page.get_by_role("article", name="<b>owl's")
    expect(owl).to_contain_text("<img src=x onerror=alert(1)>")
    assert owl.get_by_role("link").all_inner_texts() == ["Try it"]
    owl.get_by_role("link").click()
    expect(page.get_by_role("combobox")).to_have_value("night/<b>owl's")
    assert page.locator("main script, main b b, main img:not([src$='logo.svg'])").count() == 0


def test_a_bare_address_keeps_only_its_own_parentheses(explorer):
    heron, wren = "https://a.test/wiki/Heron_(bird)", "https://a.test/wren"
    drawn = explorer.page.evaluate(RENDER, f"{heron}. ({heron}) {heron}#Diet, ({wren}) {wren}(open")
    assert re.findall(r'href="(.*?)"', drawn) == [heron, heron, f"{heron}#Diet", wren, wren]


BREAK_TWO_STREAMS = """() => {
  const fetchWhole = fetch;
  window.sentIds = [];
  window.fetch = async (url, options) => {
    const response = await fetchWhole(url, options);
    if (!url.endsWith("/completions") || sentIds.push(options.headers["last-event-id"]) > 2) return response;
    const events = (await response.text()).split("\\n\\n");
    return new Response(`${events[0]}\\n\\n${events[1].slice(0, -9)}`);
  };
}"""


def test_a_broken_stream_goes_on_where_it_was(explorer):
    explorer.page.evaluate(BREAK_TWO_STREAMS)
    answer = explorer.make_say(text := "Owls hunt at night, and wrens sing by day.")
    expect(answer.locator("p").first).to_have_text(text)
    first, *later = explorer.page.evaluate("sentIds")
    assert first is None and len(set(later)) == 2 and all(later)


def test_the_root_leads_to_the_page_and_usage_shows_the_keys_own(explorer):
    explorer.ask("Owl")
    explorer.page.goto(explorer.url)
    explorer.page.get_by_role("link", name="Usage").click()
    expect(explorer.page.get_by_role("region", name="Usage")).to_contain_text("tokens this month")


STORE_CONVERSATION = """async (conversation) => {
  const { owner } = await (await import("./explorer/static/api.js")).fetchService();
  await (await import("./explorer/static/archive.js")).saveConversation({ ...conversation, owner });
}"""


def test_the_last_releases_conversation_goes_on(explorer):
    [stored] = json.loads((ROOT / "tests/compatibility/26fe185/conversations.json").read_text())
    explorer.page.evaluate(STORE_CONVERSATION, stored)
    explorer.button("Conversations").click()
    explorer.page.get_by_role("dialog").get_by_role("button", name="Say it.").first.click()
    explorer.ask("More")
    assert explorer.sent == ["Say it.", "A wren is small.", "More"]


def test_a_mistyped_key_leaves_the_working_one(explorer):
    page = explorer.page
    explorer.button("API key").click()
    explorer.offer_key("sk-wrong")
    expect(page.get_by_text("does not know that key")).to_be_visible()
    page.keyboard.press("Escape")
    assert explorer.make_say("Still here.").locator(".prose").inner_text() == "Still here."
    page.reload()
    expect(page.get_by_role("combobox")).to_be_visible()


def test_the_theme_switches_where_storage_is_blocked(browser, url):
    with Explorer(browser, url, color_scheme="light") as explorer:
        explorer.page.add_init_script(BLOCK_STORAGE)
        explorer.open("chat")
        explorer.sign_in(KEY)
        explorer.button("Switch theme").click()
        expect(explorer.page.locator("html")).to_have_attribute("data-theme", "dark")


def test_clearing_during_an_answer_clears_its_status(explorer):
    held, status = [], explorer.page.get_by_role("region", name="Chat").get_by_role("status")
    explorer.page.route("**/chat/completions", lambda route: held.append(route))
    explorer.send("Hello")
    expect(status).to_have_text("Answering.")
    explorer.button("New conversation").click()
    assert status.text_content() == ""
    for route in held:
        route.abort()


def test_settings_reach_the_model_and_the_copied_code_runs(explorer):
    page, prompt = explorer.page, 'It\'s "$HOME" `pwd` \\n\n! é 🐦'
    settings = {"System message": "Be brief.", "Temperature": "0", "Top-k": "5", "Stop at": "zzz\n\\n\\n"}
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    explorer.make_say("First.")
    explorer.ask(prompt)
    explorer.button("Copy answer").last.click()
    expect(page.get_by_text("Copied")).to_be_visible()
    text, sent = explorer.clipboard(), explorer.requests[-1]
    assert [turn["content"] for turn in sent["messages"]] == ["Be brief.", "Say it.", "First.", prompt]
    assert [sent.get(name) for name in ("temperature", "top_k", "top_p", "stop")] == [
        0,
        5,
        None,
        ["zzz", "\n\n"],
    ]

    def run_copy(language, *interpreter):
        page.get_by_text(language, exact=True).click()
        explorer.button("Copy").click()
        expect(explorer.button("Copied")).to_be_visible()
        code = explorer.clipboard()
        assert KEY not in code
        env = os.environ | {"AVIARY_API_KEY": KEY, "no_proxy": "127.0.0.1"}
        return subprocess.run([*interpreter, "-c", code], env=env, capture_output=True, check=True).stdout

    explorer.button("Copy as curl or Python").last.click()
    assert json.loads(run_copy("curl", "sh"))["choices"][0]["message"]["content"] == text
    assert run_copy("Python", sys.executable).decode() == text


def test_three_models_keep_their_own_threads_and_errors(explorer):
    page = explorer.page
    explorer.open("compare")
    explorer.button("Add model").click()
    expect(explorer.button("Add model")).to_be_hidden()
    page.get_by_label("Model 3", exact=True).select_option("dodo")
    expect(explorer.ask("Once", ignore_eos=True)).to_contain_text(["Reached the token limit"] * 3)
    explorer.requests.clear()
    answers = explorer.ask("upon " * 3000)
    sent = {request["model"]: request for request in explorer.requests}
    assert sent["birds/wren"]["messages"][1] != sent["birds/lark"]["messages"][1]
    assert sent["dodo"]["prompt"].startswith("upon")
    expect(answers.get_by_role("alert")).to_contain_text(["tokens"] * 3)
    assert page.get_by_role("group", name="Vote").count() == 1  # There is no vote on errors.

    page.route("**/chat/completions", lambda route: route.fulfill(body=": the connection is cut\n\n"))
    explorer.button("Answer again").first.click()
    expect(answers.first.get_by_role("alert")).to_contain_text("connection broke")


def test_by_keyboard_at_phone_width(browser, url):
    with Explorer(browser, url, viewport={"width": 320, "height": 640}, color_scheme="dark") as explorer:
        page, keys = explorer.page, explorer.page.keyboard

        def press(target):
            for _ in range(40):
                if target.evaluate("(element) => element === document.activeElement"):
                    return keys.press("Enter")
                keys.press("Tab")
            pytest.fail(f"Tab never reaches {target}.")

        explorer.open("chat")
        explorer.offer_key("sk-wrong")
        expect(page.get_by_text("does not know that key")).to_be_visible()
        explorer.sign_in(f" {KEY} ")
        press(page.get_by_role("link", name="Compare"))
        expect(page.get_by_label("Model 2")).to_be_visible()
        press(explorer.button("Settings"))
        page.get_by_label("Max tokens").fill("6")
        keys.press("Escape")
        expect(explorer.button("Settings")).to_be_focused()
        explorer.ask("w" * 200, ignore_eos=True)
        press(explorer.button("A tie"))
        expect(explorer.button("A tie")).to_have_attribute("aria-pressed", "true")

        too_wide = """() => [...document.querySelectorAll("html, .report, .scroller")]
            .filter((box) => box.scrollWidth > box.clientWidth).length"""
        for view, words in (("Compare", "Counted"), ("Models", "Replicas"), ("Leaderboard", "1000")):
            press(page.get_by_role("link", name=view, exact=True))
            expect(page.get_by_role("region", name=view)).to_contain_text(words)
            assert page.evaluate(too_wide) == 0

        dark, light = (re.compile(rf"rgb\({digits},") for digits in (r"\d\d", r"2\d\d"))
        expect(page.locator("body")).to_have_css("background-color", dark)
        press(explorer.button("Switch theme"))
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", light)
        expect(page.get_by_role("row")).to_have_count(2)  # The tab still has its key.


def test_a_setting_made_after_a_slow_sign_in_is_sent(browser, url):
    with Explorer(browser, url) as explorer:
        explorer.page.add_init_script(SLOW_KEY_CHECK)
        explorer.open("chat")
        with explorer.holding_database():
            explorer.sign_in(KEY)
            (field := explorer.page.get_by_label("Temperature")).focus()
        expect(explorer.page.get_by_label("Model 2", exact=True)).to_be_attached()
        explorer.page.keyboard.type("0")
        expect(field).to_be_focused()
        explorer.ask("Hello", max_tokens=1)
        assert explorer.requests[-1].get("temperature") == 0
