"""What happens to a conversation when things go wrong, on a desktop and on a phone."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.explorer.conftest import ALIAS_KEY, KEY, NARROW_KEY, SCREENS
from tests.support.browser import Explorer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "strict": True,
            "parameters": {
                "type": "object",
                "properties": {"city": {"const": "<b>Oslo"}},
                "required": ["city"],
            },
        },
    }
]


@pytest.fixture(params=SCREENS)
def screen(request):
    return request.param


def overloaded(route):
    route.fulfill(status=503, json={"error": {"message": "No room."}})


def leaderboard(url):
    rows = httpx.get(f"{url}/explorer/api/leaderboard", headers={"authorization": f"Bearer {KEY}"}).json()
    return sum(row["contests"] for row in rows["models"])


def test_a_message_that_is_too_long_goes_back_to_the_box(explorer):
    explorer.make_say("First.")
    answer = explorer.ask(message := "upon " * 3000 + "a time")
    expect(answer.get_by_role("alert")).to_contain_text("Shorten it")
    expect(explorer.box).to_have_value(message)
    explorer.page.reload()
    expect(answer.get_by_role("alert")).to_contain_text("Shorten it")
    expect(explorer.box).to_have_value(message)
    expect(answer.get_by_role("button", name="Copy answer")).to_be_hidden()
    explorer.ask("Short")
    assert explorer.sent == ["Say it.", "First.", "Short"]
    expect(explorer.page.locator(".prompt")).to_have_text(["Say it.", "Short"])


def test_a_full_conversation_says_so_and_goes_on_without_its_start(explorer, flock, url):
    page, model = explorer.page, explorer.page.get_by_role("combobox").input_value()
    counted = httpx.post(
        f"{url}/tokenize", json={"model": model, "prompt": "upon " * 100}, headers={"x-api-key": KEY}
    ).json()["count"]
    message = "upon " * (30 * flock.models()[model].context // counted)
    for turn in range(8):
        answer = explorer.ask(f"{message}{turn}", ignore_eos=True)
        if answer.get_by_role("alert").count():
            break
    assert turn >= 2
    expect(answer.get_by_role("alert")).to_contain_text("This conversation is full")
    explorer.button("Go on without the older half").click()
    expect(page.locator(".round").last.locator(".ending")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    assert explorer.sent[::2] == page.locator(".round:not(.left-out) .prompt").all_text_contents()
    assert page.locator(".left-out").count() == (turn + 1) // 2


def test_a_message_with_no_answer_is_still_sent(explorer):
    held = []
    with explorer.answering(lambda route: held.append(route)):
        answer = explorer.send("One")
        explorer.button("Conversations").click()
        explorer.page.get_by_role("dialog").get_by_role("button", name="One").first.click()
        expect(answer).to_have_attribute("aria-busy", "true")  # It is the live one, and no old copy.
        explorer.button("Stop").click()
        expect(answer.locator(".ending")).to_have_text("Stopped")
    with explorer.answering(overloaded):
        expect(explorer.ask("Two").get_by_role("alert")).to_have_text("No room.")
    expect(explorer.ask("Three", ignore_eos=True).locator(".ending")).to_have_text("Reached the token limit")
    assert explorer.sent == explorer.page.locator(".prompt").all_text_contents() == ["One", "Two", "Three"]
    explorer.button("Conversations").click()
    expect(explorer.page.get_by_role("dialog").get_by_role("listitem")).to_have_count(1)


def test_a_double_click_sends_once_and_esc_stops_from_the_settings(explorer):
    page, held = explorer.page, []
    with explorer.answering(lambda route: held.append(route)):
        explorer.box.fill("Hello")
        with page.expect_request("**/chat/completions"):
            explorer.button("Send").dblclick()
        expect(explorer.button("Stop")).to_be_visible()
        if not explorer.button("Close settings").is_visible():
            explorer.button("Settings").click()
        assert page.locator(".ending").count() == 0
        page.get_by_label("Seed").press("Escape")
        expect(page.locator(".ending")).to_have_text(["Stopped"])
    assert len(held) == 1


def test_answering_again_changes_one_card_and_takes_the_vote_back(explorer, url):
    page, before = explorer.page, leaderboard(url)
    explorer.open("compare")
    answers = explorer.make_say("Good.")
    explorer.button("wren").click()
    expect(page.locator(".winner")).to_have_count(1)
    with explorer.answering(overloaded):
        explorer.button("Answer again").first.click()
        expect(answers.first.get_by_role("alert")).to_contain_text("the earlier one stays. No room.")
    expect(answers.locator(".prose")).to_have_text(["Good.", "Good."])
    explorer.wait_until_ready()
    assert leaderboard(url) == before + 2

    explorer.extra = {"structured_outputs": {"choice": ["Better."]}, "max_tokens": 50}
    page.get_by_label("Model 1", exact=True).select_option("raptors/eagle")
    explorer.button("Answer again").first.press("Enter")
    expect(page.get_by_text("Which is better?")).to_be_visible()
    expect(answers.locator(".prose")).to_have_text(["Better.", "Good."])
    expect(answers.locator("h3")).to_have_text(["eagle", "wren"])
    expect(explorer.button("Answer again").first).to_be_focused()
    assert explorer.requests[-1]["model"] == "raptors/eagle"
    assert (leaderboard(url), page.locator(".winner").count()) == (before, 0)


def test_conversations_outlive_a_reload_and_can_be_searched_and_deleted(explorer):
    page, listed = explorer.page, explorer.page.get_by_role("dialog").get_by_role("listitem")
    explorer.make_say("Herons wade.")
    explorer.button("New conversation").click()
    explorer.ask("<b>Owls</b>", structured_outputs={"choice": ["They hunt."]}, max_tokens=50)
    page.reload()
    expect(page.locator(".round:visible .prose")).to_have_text(["They hunt."])

    explorer.button("Conversations").click()
    expect(listed).to_contain_text(["<b>Owls</b>", "Say it."])
    page.get_by_label("Search conversations").fill("WADE heron")
    expect(listed).to_have_count(1)
    listed.get_by_role("button").first.click()
    explorer.ask("More")
    assert explorer.sent == ["Say it.", "Herons wade.", "More"]

    explorer.button("Conversations").click()
    explorer.button('Delete "Say it."').dblclick()
    expect(listed).to_contain_text(["Deleted", "<b>Owls</b>"])
    expect(explorer.button("Undo")).to_have_count(1)
    explorer.button("Undo").click()
    explorer.button('Delete "<b>Owls</b>"').click()
    explorer.button("Close").click()
    explorer.button("Conversations").click()
    expect(listed).to_have_count(1)
    page.reload()
    expect(page.get_by_text("What's on your mind?")).to_be_visible()
    explorer.button("Conversations").click()
    expect(listed).to_have_count(1)
    listed.get_by_role("button").first.click()
    expect(page.locator(".prompt")).to_have_text(["Say it.", "More"])


def test_each_button_of_the_key_dialog_does_what_it_says(explorer):
    page = explorer.page
    explorer.make_say("Mine.")
    explorer.box.fill("My draft")
    for name in ("Cancel", "Forget key"):
        explorer.button("API key").click()
        explorer.button(name).click()
        expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator("#problem")).to_contain_text("needs an API key")
    explorer.button("Conversations").click()
    expect(page.get_by_text("No conversations yet.")).to_be_visible()
    explorer.button("Close").click()
    assert not re.search("Mine|Say it|wren", page.content()) and explorer.box.input_value() == ""
    assert "My draft" not in page.evaluate("JSON.stringify(sessionStorage)")

    explorer.button("API key").click()
    explorer.sign_in(NARROW_KEY)
    expect(page.get_by_role("combobox").locator("option")).to_have_text(["wren"])
    assert page.locator(".prose").count() == 0
    explorer.button("Conversations").click()
    expect(page.get_by_text("No conversations yet.")).to_be_visible()
    explorer.button("Close").click()
    explorer.open("compare")
    expect(page.get_by_text("Your key allows only one.")).to_be_visible()


def test_a_narrow_key_sees_its_models_true_rank(explorer):
    explorer.open("compare")
    explorer.make_say("Good.")
    explorer.button("lark").click()
    expect(explorer.page.locator(".winner")).to_have_count(1)
    ballot = {"answers": [{"model": "birds/wren"}, {"model": "birds/lark"}], "winner": "birds/lark"}
    for name in "abc":
        httpx.post(
            f"{explorer.url}/explorer/api/votes", json=ballot | {"id": name}, headers={"x-api-key": KEY}
        )
    explorer.button("API key").click()
    explorer.sign_in(NARROW_KEY)
    explorer.open("leaderboard")
    rows = httpx.get(f"{explorer.url}/explorer/api/leaderboard", headers={"x-api-key": KEY}).json()["models"]
    [rank] = [row["rank"] for row in rows if row["model"] == "birds/wren"]
    expect(explorer.page.locator(".rank")).to_have_text([str(rank)])
    assert rank > 1


def test_a_key_for_aliases_chats_and_votes_with_them(explorer):
    page = explorer.page
    explorer.open("models")
    expect(page.get_by_role("article", name="songbird")).to_contain_text("birds/wren75%birds/lark25%")
    explorer.button("API key").click()
    expect(page.get_by_label("Model 2", exact=True)).to_be_attached()
    with explorer.holding_database():
        explorer.sign_in(ALIAS_KEY)
        expect(page.locator(".model h3")).to_have_text(["small", "songbird"])
        assert "birds/" not in page.content()
    explorer.open("compare")
    expect(explorer.make_say("Good.").locator(".prose")).to_have_text(["Good.", "Good."])
    explorer.button("songbird").click()
    page.get_by_role("link", name="See the leaderboard").click()
    expect(page.locator(".board tbody th")).to_have_text(["songbird", "small"])


def test_a_models_state_is_true_and_a_refresh_keeps_the_focus(explorer):
    page, state = explorer.page, {}

    def with_state(route):
        service = route.fetch().json()
        for model in service["models"]:
            model |= state
        route.fulfill(json=service)

    def refresh():
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    page.route("**/explorer/api/models", with_state)
    parked = {"state": "parked", "running": 0, "workers": 0, "kernels": [], "weight_bytes": 0}
    state |= {"state": "idle", "replicas": [parked]}
    (picker := page.get_by_role("combobox")).focus()
    refresh()
    expect(picker).to_contain_text("lark (asleep)")
    expect(picker).to_be_focused()
    explorer.open("models")
    card = page.get_by_role("article", name="birds/lark")
    expect(card.locator(".state")).to_have_text(["asleep"])
    card.get_by_role("link").focus()
    state["description"] = "It has changed."
    refresh()
    expect(card).to_contain_text("It has changed.")
    expect(card.get_by_role("link")).to_be_focused()

    explorer.open("chat")
    expect(explorer.make_say("Up.").locator(".stats")).to_contain_text("with the model's start")
    state.clear()  # It is awake now, though the page has last heard that it sleeps.
    expect(explorer.make_say("Again.").locator(".stats")).to_contain_text(re.compile(r"to first token\d"))
    expect(picker).not_to_contain_text("asleep")
    page.unroute_all(behavior="ignoreErrors")


CLASHING_CELLS = """() => {
  const boxes = [...document.querySelectorAll("#usage-view tbody td")].map((cell) => {
    const range = new Range();
    range.selectNodeContents(cell);
    return range.getBoundingClientRect();
  });
  const clash = (a, b) => a !== b && a.left < b.right + 8 && b.left < a.right + 8 && a.top === b.top;
  return boxes.filter((box) => box.right > innerWidth || boxes.some((other) => clash(box, other))).length;
}"""


def test_large_figures_of_usage_stay_apart(explorer):
    counts = {
        "requests": 1200,
        "prompt_tokens": 17_768,
        "cached_tokens": 123_456_789,
        "completion_tokens": 10**9,
    }
    usage = {"data": [{"day": "2030-01-31", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"} | counts]}
    explorer.page.route("**/v1/usage", lambda route: route.fulfill(json=route.fetch().json() | usage))
    explorer.open("usage")
    expect(explorer.page.get_by_text("17,768", exact=True)).to_be_visible()
    assert explorer.page.evaluate(CLASHING_CELLS) == 0


def test_settings_follow_another_tab_and_name_their_mistakes(explorer):
    page, other = explorer.page, explorer.page.context.new_page()
    other.goto(f"{explorer.url}/explorer")
    explorer.set({"Temperature": "0.3"})
    expect(other.locator("#temperature")).to_have_value("0.3")
    other.close()

    explorer.set({"Stop at": "\n".join(map(str, range(33)))})
    explorer.box.fill("Hello")
    explorer.box.press("Enter")
    assert "at most 32" in page.get_by_label("Stop at").evaluate("(field) => field.validationMessage")
    assert (explorer.requests, explorer.box.input_value()) == ([], "Hello")


def test_reasoning_and_tool_calls_are_shown_as_such(explorer):
    page, chunk = explorer.page, {"choices": [{"delta": {"reasoning_content": "Hm, <i>", "content": "So."}}]}
    with explorer.answering(
        lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")
    ):
        answer = explorer.ask("Think")
    answer.get_by_text("Reasoning").click()
    expect(answer.locator(".thoughts")).to_have_text("Hm, <i>")

    explorer.button("New conversation").click()
    explorer.set({"Tools": json.dumps(TOOLS)})
    forced = {"type": "function", "function": {"name": "weather"}}
    call = explorer.ask("Rain?", tool_choice=forced, max_tokens=100).get_by_role("figure", name="Tool call")
    expect(call).to_contain_text("Calls weather")
    assert json.loads(call.locator("pre").inner_text()) == {"city": "<b>Oslo"}
    explorer.button("Copy as curl or Python").click()
    expect(page.get_by_text("export AVIARY_API_KEY")).to_be_visible()
    page.get_by_text("Python", exact=True).click()
    expect(page.locator("dialog pre")).to_contain_text('"strict": True')
    explorer.button("Close").click()
    expect(explorer.ask("Dry.").get_by_role("alert")).to_have_count(0)
    assert [turn["role"] for turn in explorer.requests[-1]["messages"]] == ["user", "assistant", "tool"]


@pytest.mark.parametrize(("width", "height"), [(568, 320), (667, 375), (844, 390)])
def test_a_phone_held_sideways_gives_half_its_height_to_the_answers(browser, url, width, height):
    with Explorer(browser, url, viewport={"width": width, "height": height}, is_mobile=True) as explorer:
        explorer.open("compare")
        explorer.sign_in(KEY)
        explorer.button("Add model").click()
        explorer.ask("Hello", max_tokens=6)
        assert explorer.page.locator(".scroller:visible").bounding_box()["height"] > height / 2
        assert explorer.page.evaluate("document.documentElement.scrollWidth") == width
