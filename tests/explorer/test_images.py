"""Images in the page, on a desktop and on a phone."""

import json
import os
import subprocess

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.explorer.conftest import KEY, SCREENS
from tests.support.seeing import picture, saved

EAGLE, WREN = "raptors/eagle", "birds/wren"  # Only the first can see.


@pytest.fixture(params=SCREENS)
def screen(request):
    return request.param


def photo(side):
    """Return a PNG of noise, which takes three bytes a pixel."""
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), dtype=np.uint8)
    return "photo.png", "image/png", saved(Image.fromarray(pixels))


def attach(explorer, *files):
    composer = explorer.page.locator(".composer:visible")
    given = [dict(zip(("name", "mimeType", "buffer"), file, strict=True)) for file in files]
    composer.locator("input").set_input_files(given)
    expect(explorer.button("Remove this image")).to_have_count(sum("image" in file[1] for file in files))


def count_images(request):
    return json.dumps(request).count("data:image")


def test_attachments_are_shown_or_refused_leave_the_text_room_and_outlast_a_reload(explorer):
    page, files = explorer.page, [photo(20), ("b.png", "image/png", saved(picture(1, (30, 200))))]
    page.get_by_role("combobox").select_option(EAGLE)
    attach(
        explorer,
        *files,
        ("c.tif", "image/tiff", saved(picture(2), "TIFF")),
        ("d.pdf", "application/pdf", b"%"),
    )
    expect(page.get_by_role("alert")).to_contain_text("d.pdf was not attached. Only images")
    explorer.box.fill("Which is the heron?")
    explorer.wait_for_writes()
    page.reload()
    expect(explorer.button("Remove this image")).to_have_text(["", "", "TIFF"])
    expect(explorer.box).to_have_value("Which is the heron?")
    assert explorer.box.bounding_box()["width"] > 180

    explorer.wait_until_ready()
    explorer.button("Send").click()
    expect(page.locator(".stats")).to_contain_text("to first token")
    assert count_images(explorer.requests[-1]) == 3
    expect(page.locator(".prompt")).to_contain_text("TIFF")
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    assert page.locator(".prompt").evaluate("(box) => box.scrollHeight <= box.clientHeight")
    explorer.wait_until_ready()
    page.reload()
    expect(page.locator(".prompt")).to_be_visible()
    assert (explorer.box.input_value(), explorer.button("Remove this image").count()) == ("", 0)


def test_a_large_photo_runs_as_curl_and_can_be_left_out_when_it_is_in_the_way(explorer):
    page = explorer.page
    page.get_by_role("combobox").select_option(EAGLE)
    attach(explorer, photo(400))
    explorer.ask("What is this?")
    explorer.button("Copy as curl or Python").click()
    explorer.button("Copy").click()
    expect(explorer.button("Copied")).to_be_visible()
    env = os.environ | {"AVIARY_API_KEY": KEY, "no_proxy": "127.0.0.1"}
    printed = subprocess.run(
        ["sh"], input=explorer.clipboard(), env=env, text=True, capture_output=True
    ).stdout
    assert json.loads(printed)["model"] == EAGLE
    explorer.button("Close").click()

    page.get_by_role("combobox").select_option(WREN)
    expect(explorer.ask("Hello").get_by_role("alert")).to_have_text(
        "wren cannot see images. The conversation still holds the image that you sent with “What is this?”."
    )
    page.reload()
    explorer.button("Go on without images").click()
    expect(page.locator(".stats").last).to_contain_text("to first token")
    assert (explorer.sent[-1], count_images(explorer.requests[-1])) == ("Hello", 0)

    page.get_by_role("combobox").select_option(EAGLE)
    attach(explorer, photo(400))
    alert = explorer.ask("And this?").get_by_role("alert")
    expect(alert).to_contain_text("larger than the service takes. The conversation still holds the image")
    explorer.button("Go on without images").click()
    expect(page.locator(".stats").last).to_contain_text("to first token")
    assert explorer.sent[0] == "What is this?" and count_images(explorer.requests[-1]) == 1

    too_long = {"error": {"message": "Shorten it.", "code": "context_length_exceeded"}}
    with explorer.answering(lambda route: route.fulfill(status=400, json=too_long)):
        expect(explorer.ask("More").get_by_role("alert")).to_contain_text("is full")
    expect(explorer.button("Go on without images")).to_be_visible()


def test_in_a_comparison_only_the_model_that_cannot_see_goes_without(explorer):
    page = explorer.page
    explorer.open("compare")
    page.get_by_label("Model 1", exact=True).select_option(EAGLE)
    attach(explorer, photo(20))
    explorer.ask("What is this?")
    answers = explorer.ask("Go on")
    expect(answers.last.get_by_role("alert")).to_contain_text("the image that you sent with “What is this?”")
    explorer.button("Go on without images").click()
    expect(page.get_by_role("group", name="Vote")).to_be_visible()
    expect(explorer.ask("And on").get_by_role("alert")).to_have_count(0)
    assert {each["model"]: count_images(each) for each in explorer.requests[-2:]} == {EAGLE: 1, WREN: 0}
