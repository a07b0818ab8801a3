"""Models that see, against transformers."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageFile
from safetensors.torch import load_file, save_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from aviary.config.schema import ModelConfig
from aviary.engine.inputs.processor import InputProcessor
from aviary.errors import ContextTooLong, InvalidRequest
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.vision.families import read_vision
from aviary.modeling.vision.pictures import Picture, PictureProcessor
from aviary.modeling.vision.tower import Tower
from aviary.offline.parameters import read_request
from tests.support.checkpoints import download
from tests.support.engines import job, make_engine, model_file, run, tokenizer_of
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


def open_picture(content):
    return (opened := Picture(content)).decode(opened.size, Image.Resampling.BICUBIC)


def test_photos_as_people_save_them():
    def error(content):
        return np.abs(np.asarray(open_picture(content), float) - np.asarray(plain)).mean()

    plain, exif = picture(0, (96, 64)), Image.Exif()
    exif[0x0112] = 6  # Taken with the phone upright.
    assert error(saved(plain.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)) < 2
    for kind in ("PNG", "TIFF", "WEBP", "AVIF"):
        assert error(saved(plain.rotate(90, expand=True), kind, exif=exif, lossless=True)) < 9
    assert error(saved(plain.convert("CMYK"), "JPEG", quality=98)) < 2
    assert error(saved(plain, "WEBP", lossless=True)) == error(saved(plain.quantize(), "GIF")) == 0
    assert open_picture(saved(Image.new("RGBA", (4, 4)))).getpixel((0, 0)) == (255, 255, 255)
    assert open_picture(saved(Image.new("I;16", (4, 4), 0x8000))).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "idefics3", "mistral3", "qwen2_vl"])
def test_any_size_gets_the_pixels_and_tokens_that_the_processor_gives(tmp_path, name):
    make_seeing(tmp_path, name)
    vision, options = read_vision(Checkpoint(tmp_path)), {"patch_size": 8} if name == "mistral3" else {}
    ours, theirs = (
        PictureProcessor(tmp_path, vision),
        AutoImageProcessor.from_pretrained(tmp_path, backend="pil"),
    )
    tower = Tower(tmp_path, vision, "float32", "cpu", 1)
    sizes = [
        (1, 1),
        (33, 32),
        (32, 65),
        (1500, 900),
        *np.random.default_rng(0).integers(9, 140, (8, 2)).tolist(),
    ]
    for size in sizes:
        content = saved(image := picture(0, tuple(size)))
        wanted = theirs([[image]], return_tensors="np", **options).pixel_values
        is_one_token = name == "mistral3" and max(size) <= 8
        assert is_one_token or np.array_equal(ours.process(Picture(content), False).pixel_values, wanted)
        for is_low in (False, True):
            layout = ours.lay_out(Picture(content), is_low, lambda role: f"({role})")
            assert layout.text.count("(image)") * layout.run == len(tower.encode(content, is_low))


@pytest.mark.parametrize("name", ["gemma3", "idefics3", "qwen3_vl"])
def test_an_image_token_in_the_text_stays_text(tmp_path, name):
    make_seeing(tmp_path, name)
    engine, text = make_engine(tmp_path), "Is <image> a tag?" + " Or <begin>?" * (name == "gemma3")
    messages = [{"role": "system", "content": text}, asking(picture(0), text=text)]
    asked, plain = prepare(tmp_path, engine, *messages), prepare(tmp_path, engine, asking(picture(0)))
    assert (
        tokenizer_of(tmp_path).vocabulary.decode(asked.prompt).count(text) == 2
    )  # It leaves special ones out.
    assert list(map(len, asked.images[0].runs)) == list(map(len, plain.images[0].runs))
    assert len(run(engine, asked)[0].tokens) == 6


def test_a_tower_that_a_fine_tuner_saved_within_the_language_model_loads(tmp_path):
    def encode():
        return Tower(tmp_path, read_vision(Checkpoint(tmp_path)), "float32", "cpu", 1).encode(
            saved(picture(0))
        )

    make_seeing(tmp_path, "qwen3_5")
    wanted, tensors = encode(), load_file(path := tmp_path / "model.safetensors")
    moved = {
        name.replace("model.visual.", "model.language_model.visual."): each.clone()
        for name, each in tensors.items()
    }
    assert moved.keys() != tensors.keys()
    save_file(moved, path)
    assert np.array_equal(encode(), wanted)


def test_too_many_images_are_refused_from_their_sizes(tmp_path, monkeypatch):
    make_seeing(tmp_path, "qwen3_vl")
    engine, decoded = make_engine(tmp_path, policy={"max_total_tokens": 240}), []
    files = [saved(picture(seed)) for seed in range(50)]
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    with pytest.raises(ContextTooLong):
        prepare(tmp_path, engine, asking(*files))
    assert not decoded


def test_an_image_stops_being_encoded_when_its_request_is_dropped(tmp_path, monkeypatch):
    def process_once_dropped(*arguments):
        has_begun.set()
        is_dropped.wait(60)
        return process(*arguments)

    make_seeing(tmp_path, "qwen3_vl")
    engine, process = make_engine(tmp_path), PictureProcessor.process
    has_begun, is_dropped = threading.Event(), threading.Event()
    dropped, kept = (prepare(tmp_path, engine, asking(picture(seed))) for seed in (0, 1))
    monkeypatch.setattr(PictureProcessor, "process", process_once_dropped)
    engine.add("dropped", engine.prepare(dropped))
    assert has_begun.wait(60)
    engine.abort("dropped")
    is_dropped.set()
    assert run(engine, kept)[0].tokens and engine.encoder.encoded == 1


def test_what_is_wrong_with_a_request_is_named(tmp_path, tiny, monkeypatch):
    make_seeing(tmp_path, "qwen3_vl")
    engine = make_engine(tmp_path)
    for message, words in [
        (asking(*[picture(0)] * 65), "may have 64 images"),
        (asking(picture(0, (900, 2))), "200 times as long"),
        (asking(saved(Image.new("RGB", (4000, 3300)), "WEBP", method=0)), "13,000,000 pixels"),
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
    assert list(prepare(original, engine, asking(red, detail="low")).prompt) == list(
        whole(text=text, images=[red], do_image_splitting=False).input_ids[0]
    )
