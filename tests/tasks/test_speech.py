import io
import re
import shutil
import subprocess

import av
import numpy as np
import openai
import pytest
import transformers

import aviary
from aviary.engine.inputs.audio import read_samples
from aviary.errors import InvalidRequest, SetupError
from tests.support.checkpoints import WHISPER, download
from tests.support.engines import footprint_of

pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
SENTENCE = "Hello, how are you? This is a test."


def speak(text, folder):
    subprocess.run(
        ["espeak-ng", "-v", "en-us", "-s", "130", "-w", path := folder / "speech.wav", text], check=True
    )
    return path.read_bytes()


def convert(wav, container, codec):
    with av.open(io.BytesIO(wav)) as source, av.open(file := io.BytesIO(), "w", container) as target:
        stream = target.add_stream(codec, rate=48_000, layout="stereo")
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))
    return file.getvalue()


@pytest.fixture(scope="module")
def wav(tmp_path_factory):
    return speak(SENTENCE, tmp_path_factory.mktemp("speech"))


@pytest.mark.parametrize(
    ("container", "codec"), [("mp3", "libmp3lame"), ("ipod", "aac"), ("webm", "libopus"), ("flac", "flac")]
)
def test_the_formats_that_people_upload_give_the_same_sound(wav, container, codec):
    plain, converted = (
        np.concatenate(list(read_samples(each))) for each in (wav, convert(wav, container, codec))
    )
    assert len(converted) == pytest.approx(len(plain), rel=0.03)
    spectra = [np.abs(np.fft.rfft(each, len(plain))) for each in (plain, converted)]
    assert np.corrcoef(*spectra)[0, 1] > 0.95


def test_a_playlist_is_not_followed(wav, tmp_path, monkeypatch):
    (tmp_path / "own.wav").write_bytes(wav)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidRequest, match="no audio"):
        list(read_samples(b"ffconcat version 1.0\nfile own.wav\n"))


def test_openai_s_response_formats(service, wav):
    audio, asked = (
        service.client().audio,
        {"model": "ear", "file": ("speech.webm", convert(wav, "webm", "libopus"))},
    )
    verbose = audio.transcriptions.create(
        **asked, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert ("a test" in verbose.text, verbose.language, round(verbose.duration)) == (True, "english", 4)
    assert "".join(segment.text for segment in verbose.segments).strip() == verbose.text
    subtitles = audio.transcriptions.create(
        **asked, response_format="srt", language="en", prompt="A greeting."
    )
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nHello", subtitles)
    assert audio.translations.create(**asked, response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
    for wrong in ({"language": "elvish"}, {"timestamp_granularities": ["word"]}, {"response_format": "xml"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
            audio.transcriptions.create(**asked | wrong)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("aviary.extras.find_spec", lambda _: None)
    with pytest.raises(SetupError, match=r"pip install 'aviary-serve\[audio\]'"):
        footprint_of(download(WHISPER))


@pytest.mark.slow
def test_two_minutes_are_transcribed_as_the_pipeline_does(service, wav, tmp_path):
    birds = ("heron", "robin", "sparrow", "eagle", "pigeon", "swan", "duck")
    places = ("river", "garden", "mountain", "station")
    long = speak(
        " ".join(
            f"Yesterday I saw a {bird} near the old {place}, and it was eating."
            for place in places
            for bird in birds
        ),
        tmp_path,
    )
    samples = np.concatenate(list(read_samples(long)))
    assert len(samples) >= 120 * 16_000
    wanted = transformers.pipeline("automatic-speech-recognition", str(download(WHISPER)))(
        samples, return_timestamps=True
    )
    text = (
        service.client()
        .with_options(timeout=300)
        .audio.transcriptions.create(model="ear", file=("long.wav", long), response_format="text")
    )
    assert text.strip() == wanted["text"].strip()
    with aviary.LLM(WHISPER) as llm:
        assert "a test" in llm.transcribe(wav).text
