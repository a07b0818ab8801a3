"""Models that see, against transformers."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from aviary.config.schema import ModelConfig
from aviary.engine.inputs.processor import InputProcessor
from aviary.errors import InvalidRequest
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.vision.families import read_vision
from aviary.modeling.vision.pictures import open_picture
from aviary.modeling.vision.tower import Tower
from aviary.offline.parameters import read_request
from tests.support.checkpoints import download
from tests.support.engines import job, make_engine, model_file, run
from tests.support.seeing import PROCESSORS, asking, make_seeing, picture, saved

FLOAT32 = {"dtype": "float32"}


def prepare(folder, engine, *messages, **parameters):
    processor = InputProcessor(ModelConfig.model_validate(model_file(folder)), folder)
    parameters = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0} | parameters
    return processor.prepare(read_request(list(messages), parameters, chat=True), engine.limits).jobs[0]


@pytest.mark.parametrize("name", PROCESSORS)
def test_each_family_matches_transformers_with_two_images(tmp_path, name):
    model, pictures = make_seeing(tmp_path, name), [picture(0), picture(1, (24, 56))]
    engine = make_engine(tmp_path, init=FLOAT32, policy={"max_batch_prefill_tokens": 13})
    asked = prepare(
        tmp_path,
        engine,
        asking(pictures[0]),
        {"role": "assistant", "content": "A wall."},
        asking(pictures[1]),
    )
    output, _ = run(engine, asked, job(range(20, 60)))
    tokens = torch.tensor([[*asked.prompt, *output.tokens[:-1]]])
    options = {"patch_size": 8} if name == "mistral3" else {}
    inputs = dict(
        AutoImageProcessor.from_pretrained(tmp_path, backend="pil")(
            [pictures], return_tensors="pt", **options
        )
    )
    inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
    kinds = (tokens == model.config.image_token_id).int()
    inputs |= {"token_type_ids" if name == "gemma3" else "mm_token_type_ids": kinds}
    logprobs = model(input_ids=tokens, **inputs).logits[0, -6:].log_softmax(1)
    assert output.tokens == logprobs.argmax(1).tolist()
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(logprobs.amax(1).tolist(), abs=2e-4)
    exact, quick = (
        Tower(tmp_path, read_vision(Checkpoint(tmp_path)), dtype, "cpu", 2).encode(
            saved(picture(2, (70, 40)))
        )
        for dtype in ("float32", "bfloat16")
    )
    assert np.linalg.norm(quick - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_an_image_is_encoded_once_and_another_never_gets_its_cache(tmp_path, name):
    make_seeing(tmp_path, name)
    engine, long = make_engine(tmp_path), "What is this? " * 9
    first, other = (prepare(tmp_path, engine, asking(picture(seed), text=long)) for seed in (0, 1))
    [cold], [again], [different] = (run(engine, each) for each in (first, first, other))
    assert (first.prompt, again.logprobs, engine.encoder.encoded) == (other.prompt, cold.logprobs, 2)
    assert (again.cached_tokens > first.images[0].runs[-1].stop, different.cached_tokens) == (True, 0)
    fresh = make_engine(tmp_path, policy={"max_batch_prefill_tokens": 7})
    assert run(fresh, other)[0].logprobs == different.logprobs != cold.logprobs
    assert run(fresh, replace(first, generated=tuple(cold.tokens[:2])))[0].logprobs == cold.logprobs[2:]


def test_streams_go_on_while_an_image_is_encoded_and_its_failure_is_its_own(tmp_path, monkeypatch):
    def stuck(*_):
        released.wait(60)
        raise MemoryError

    make_seeing(tmp_path, "qwen3_vl")
    engine, released = make_engine(tmp_path), threading.Event()
    monkeypatch.setattr(Tower, "encode", stuck)
    for key in ("dropped", "failed"):
        engine.add(key, engine.prepare(prepare(tmp_path, engine, asking(picture(0)))))
    engine.add("text", engine.prepare(job([7, 8], 9)))
    assert [key for _ in range(9) for key, _ in engine.step()] == ["text"] * 9
    engine.abort("dropped")
    released.set()
    while not (deltas := engine.step()):
        pass
    assert ([(key, str(delta.error)) for key, delta in deltas], engine.load().queued) == (
        [("failed", "MemoryError in the vision tower.")],
        0,
    )


def test_photos_as_people_save_them():
    def error(content):
        return np.abs(np.asarray(open_picture(content, ""), float) - np.asarray(plain)).mean()

    plain, exif = picture(0, (96, 64)), Image.Exif()
    exif[0x0112] = 6  # Taken with the phone upright.
    assert error(saved(plain.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)) < 2
    assert error(saved(plain.convert("CMYK"), "JPEG", quality=98)) < 2
    assert error(saved(plain, "WEBP", lossless=True)) == error(saved(plain.quantize(), "GIF")) == 0
    assert open_picture(saved(Image.new("RGBA", (4, 4))), "").getpixel((0, 0)) == (255, 255, 255)
    assert open_picture(saved(Image.new("I;16", (4, 4), 0x8000)), "").getpixel((0, 0)) == (128, 128, 128)


def test_what_is_wrong_with_a_request_is_named(tmp_path, tiny, monkeypatch):
    make_seeing(tmp_path, "qwen3_vl")
    engine = make_engine(tmp_path)
    for message, words in [
        (asking(picture(0), text="Is <image> a tag?"), "cannot hold the model's own image tokens"),
        (asking(*[picture(0)] * 65), "may have 64 images"),
        (asking(picture(0, (900, 2))), "200 times as long"),
        (asking(b"\0" * 20_000_001), "larger than 20,000,000 bytes"),
        (asking("data:image/png,raw"), "base64 data URL"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            prepare(tmp_path, engine, message)
    with pytest.raises(InvalidRequest, match="cannot see images"):
        prepare(tiny, engine, asking(picture(0)))
    monkeypatch.setattr("aviary.extras.find_spec", lambda _: None)
    with pytest.raises(InvalidRequest, match=r"pip install 'aviary-serve\[vision\]'"):
        prepare(tmp_path, engine, asking(picture(0)))
    assert run(blind := make_engine(tmp_path), job([7], 2))[0].tokens and not blind.encoder


@pytest.mark.slow
def test_smolvlm_answers_as_transformers_does(tmp_path):
    original = download("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor = transformers.AutoProcessor.from_pretrained(original)
    processor.image_processor.size = {"longest_edge": 512}  # One tile, not 17, which would take minutes.
    processor.save_pretrained(tmp_path)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(original / name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    engine, answers = make_engine(tmp_path, init=FLOAT32), []
    red, blue = (Image.new("RGB", (200, 150), colour) for colour in ("red", "blue"))
    for pictures in ([red], [blue], [red, blue]):
        asked = prepare(
            tmp_path, engine, asking(*pictures, text="What colour is this?"), max_tokens=8, ignore_eos=False
        )
        content = [
            *({"type": "image", "image": each} for each in pictures),
            {"type": "text", "text": "What colour is this?"},
        ]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        [output], [wanted] = run(engine, asked), model.generate(**inputs, max_new_tokens=8, do_sample=False)
        assert [*asked.prompt, *output.tokens] == wanted.tolist()
        answers.append(output.text.lower())
    assert "red" in answers[0] and "blue" in answers[1]
    whole = transformers.AutoProcessor.from_pretrained(original)
    text = whole.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}],
        add_generation_prompt=True,
    )
    assert list(prepare(original, engine, asking(red)).prompt) == list(
        whole(text=text, images=[red]).input_ids[0]
    )
