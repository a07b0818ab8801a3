import base64
import os
import signal

import anthropic
import openai
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import Explorer, chromium
from tests.support.engines import model_file
from tests.support.faults.sitecustomize import STALLING_PRIORITY
from tests.support.local import ThreadBackend, serving
from tests.support.seeing import asking, data_url, make_seeing, picture, saved
from tests.support.wire import Api
from tests.tasks.watching import peak_growth

FILE = saved(picture(0))
GREEDY = {"model": "eye", "temperature": 0}


def answer(service, *sources, **more):
    completion = service.client().chat.completions.create(
        messages=[asking(*sources)], max_tokens=16, **GREEDY | more
    )
    return completion.choices[0].message.content


def test_every_protocol_and_every_way_to_send_it_shows_the_same_image(service, hosts):
    client, wanted, question = service.client(), answer(service, FILE), "What is this?"
    assert wanted != answer(service, picture(1))
    assert answer(service, hosts[0].url) == answer(service, f"{hosts[0].url}?to=/b.png") == wanted
    upload = client.files.create(file=("a.jpg", FILE), purpose="vision")
    for source in ({"image_url": data_url(FILE)}, {"file_id": upload.id}):
        content = [{"type": "input_image", **source}, {"type": "input_text", "text": question}]
        response = client.responses.create(
            input=[{"role": "user", "content": content}], max_output_tokens=16, **GREEDY
        )
        assert response.output_text == wanted
    assert [part.type for part in client.responses.input_items.list(response.id).data[0].content] == [
        "input_image",
        "input_text",
    ]
    messages = anthropic.Anthropic(base_url=f"http://127.0.0.1:{service.port}", api_key="none").messages
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(FILE).decode()},
    }
    turns = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    message = messages.create(model="eye", messages=turns, max_tokens=16, extra_body={"temperature": 0})
    assert message.content[0].text == wanted
    assert messages.count_tokens(model="eye", messages=turns).input_tokens == response.usage.input_tokens
    called = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}

    def after(*result):
        shown = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": list(result)}],
        }
        return messages.count_tokens(model="eye", messages=[*turns, called, shown]).input_tokens

    assert after(image) >= after() + 24


def test_low_detail_takes_fewer_tokens_and_truncation_counts_images(tmp_path):
    def count_in_chat(detail):
        message = asking(picture(0), detail=detail)
        return api.post("/v1/chat/completions", messages=[message], max_tokens=1)["usage"]["prompt_tokens"]

    make_seeing(tmp_path, "idefics3")
    with serving(ThreadBackend(model_file(tmp_path, policy={"max_total_tokens": 512}))) as url:
        api = Api(url, "tiny")
        assert count_in_chat("low") < count_in_chat("high") == count_in_chat("auto")
        image = {"type": "input_image", "image_url": data_url(FILE), "detail": "low"}
        turns = [{"role": "user", "content": [image, {"type": "input_text", "text": "What is this?"}]}]
        usage = api.post("/v1/responses", input=turns, max_output_tokens=16)["usage"]
        assert usage["input_tokens"] == count_in_chat("low")
        image["detail"] = "high"
        long = {"input": [*turns, {"role": "assistant", "content": "A"}] * 8 + turns, "max_output_tokens": 16}
        api.post("/v1/responses", 400, **long)
        assert api.post("/v1/responses", truncation="auto", **long)["usage"]["input_tokens"] <= 512 - 16


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("RGB", "JPEG")])
def test_the_largest_image_is_held_once(service, mode, kind):
    content = saved(Image.new(mode, (7000, 7000), "red"), kind)
    answer(service, picture(5))
    with peak_growth(service) as growth:
        assert answer(service, content) == answer(
            service, Image.new("RGB", (100, 100), (254 + (kind == "PNG"), 0, 0))
        )
    assert growth.megabytes < 250
    with pytest.raises(openai.BadRequestError, match="cut short"):
        answer(service, content[: len(content) // 2])


def test_an_animation_gets_a_warning(service):
    content = saved(picture(0), "GIF", save_all=True, append_images=[picture(1)])
    response = service.api("eye").send("/v1/chat/completions", messages=[asking(content)], max_tokens=1)
    assert "first frame" in response.headers["x-aviary-warning"]


def test_only_listed_hosts_are_asked(service, hosts):
    for url in (hosts[1].url, f"{hosts[0].url}?to={hosts[1].url}", "file:///etc/hostname"):
        with pytest.raises(openai.BadRequestError, match="--image-host"):
            answer(service, url)
    assert hosts[1].paths == []


def test_bad_files_are_refused_while_a_stream_goes_on_and_outlives_its_worker(service):
    asked = {"messages": [asking(picture(2))], "max_tokens": 150} | GREEDY
    create = service.client().chat.completions.create
    whole = create(**asked, extra_body={"ignore_eos": True}).choices[0].message.content
    # It cannot end before its worker is killed, so the next test finds the model ready again.
    chunks = create(**asked, stream=True, extra_body={"ignore_eos": True, "priority": STALLING_PRIORITY})
    first = next(chunks).choices[0].delta.content or ""
    bomb = saved(Image.new("1", (20_000, 20_000)))
    for content, words in (
        (bomb, "more than 50,000,000 pixels"),
        (saved(picture(0), "JPEG")[:-200], "cut short"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            answer(service, content)
    with pytest.raises(openai.BadRequestError, match="no audio that can be read"):
        service.client().audio.transcriptions.create(model="ear", file=("notes.mp3", b"Buy seed.\n" * 999))
    os.kill(service.replicas("eye")[0]["workers"][0]["pid"], signal.SIGKILL)
    assert first + "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def test_the_explorer_sends_an_attached_image_in_every_turn(service):
    with chromium() as browser, Explorer(browser, service.url) as explorer:
        explorer.open("chat")
        files = [{"name": "a.png", "mimeType": "image/png", "buffer": saved(picture(n))} for n in range(2)]
        explorer.page.locator("input[type=file]").first.set_input_files(files)
        explorer.button("Remove this image").first.click()
        for prompt in ("What is it?", "And now?"):
            answers = explorer.ask(prompt, structured_outputs={"choice": ["yes"]})
            expect(answers).to_contain_text("yes")
        expect(explorer.page.get_by_alt_text("Attached image")).to_have_js_property("complete", True)
    first, _, second = (message["content"] for message in explorer.requests[-1]["messages"])
    assert [part["type"] for part in first] == ["image_url", "text"] and second == "And now?"
    assert base64.b64decode(first[0]["image_url"]["url"].partition(",")[2]) == files[1]["buffer"]
