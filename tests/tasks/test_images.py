import base64
import os
import signal

import anthropic
import openai
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import Explorer, chromium
from tests.support.seeing import asking, data_url, picture, saved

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


def test_only_listed_hosts_are_asked(service, hosts):
    for url in (hosts[1].url, f"{hosts[0].url}?to={hosts[1].url}", "file:///etc/hostname"):
        with pytest.raises(openai.BadRequestError, match="--image-host"):
            answer(service, url)
    assert hosts[1].paths == []


def test_bad_files_are_refused_while_a_stream_goes_on_and_outlives_its_worker(service):
    asked = {"messages": [asking(picture(2))], "max_tokens": 150, "extra_body": {"ignore_eos": True}} | GREEDY
    create = service.client().chat.completions.create
    whole, chunks = create(**asked).choices[0].message.content, create(**asked, stream=True)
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
