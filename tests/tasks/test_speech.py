import os
import re
import select
import signal
from difflib import SequenceMatcher

import numpy as np
import openai
import pytest
import torch
import transformers

import aviary
from aviary.engine.inputs.audio import read_samples
from aviary.errors import InvalidRequest, SetupError
from tests.support.checkpoints import WHISPER, download
from tests.support.engines import footprint_of, model_file
from tests.support.service import Service, eventually
from tests.support.sounds import SENTENCE, decode, encode, needs_voice, silence, speak
from tests.tasks.watching import is_idle, leaving_at_work, peak_growth

pytestmark = needs_voice
FIELDS = "id seek start end text tokens temperature avg_logprob compression_ratio no_speech_prob"


def transcribe(service, content, **fields):
    return service.client().audio.transcriptions.create(model="ear", file=("a", content), **fields)


def transcribing(service, content):
    fields = {"data": {"model": "ear"}, "files": {"file": content}}
    return leaving_at_work(service, "ear", "/v1/audio/transcriptions", **fields)


@pytest.fixture(scope="module")
def wav():
    return speak(SENTENCE)


@pytest.fixture(scope="module")
def endless(wav):
    """Twenty minutes of speech."""
    return encode(np.tile(decode(wav), 300))


@pytest.mark.parametrize(
    ("container", "codec"), [("mp3", "libmp3lame"), ("ipod", "aac"), ("webm", "libopus"), ("flac", "flac")]
)
def test_the_formats_that_people_upload_give_the_same_sound(wav, container, codec):
    converted = decode(encode(plain := decode(wav), container, codec, 48_000, "stereo"))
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
        {"model": "ear", "file": ("speech.webm", encode(decode(wav), "webm", "libopus", 48_000, "stereo"))},
    )
    verbose = audio.transcriptions.create(
        **asked, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert ("a test" in verbose.text, verbose.language, round(verbose.duration)) == (True, "english", 4)
    assert "".join(segment.text for segment in verbose.segments).strip() == verbose.text
    first = verbose.segments[0]
    assert first.model_fields_set == set(FIELDS.split())
    assert (first.seek, first.temperature, first.no_speech_prob < 0.5, -1 < first.avg_logprob < 0) == (
        0,
        0,
        1,
        1,
    )
    assert transformers.AutoTokenizer.from_pretrained(download(WHISPER)).decode(first.tokens) == first.text
    subtitles = audio.transcriptions.create(
        **asked, response_format="srt", language="en", prompt="A greeting."
    )
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nHello", subtitles)
    assert audio.translations.create(**asked, response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
    for wrong in (
        {"language": "elvish"},
        {"timestamp_granularities": ["word"]},
        {"response_format": "xml"},
        {"keywords": ["owl"]},
    ):
        with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
            audio.transcriptions.create(**asked | wrong)


def test_joined_and_damaged_mp3s_lose_only_their_bad_packets(service, wav):
    first = encode(decode(wav), "mp3", "libmp3lame", 44_100, "stereo")
    for rate, layout in ((44_100, "stereo"), (16_000, "mono")):
        joined = first + encode(decode(speak("Good morning, my friend.")), "mp3", "libmp3lame", rate, layout)
        assert re.search("a test.*morning", transcribe(service, joined).text)
    damaged = first[:9000] + bytes(512) + first[9512:]
    assert "a test" in transcribe(service, damaged).text
    assert len(decode(damaged)) == pytest.approx(len(decode(first)), rel=0.05)


@pytest.mark.parametrize("hiss", [0, 0.003])
def test_silence_has_no_words_and_times_go_forward_across_it(service, wav, hiss):
    def heard(samples):
        noisy = samples + np.random.default_rng(0).normal(0, hiss, len(samples))
        return transcribe(service, encode(noisy), response_format="verbose_json")

    sentence = decode(wav)
    answer, resumes = (
        heard(np.concatenate([sentence, silence(25.5), sentence])),
        len(sentence) / 16_000 + 25.5,
    )
    times = [time for segment in answer.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and times[-1] <= answer.duration
    assert answer.text.count("a test") == 2 and "hank" not in answer.text
    assert min(time for time in times if time > 6) == pytest.approx(resumes, abs=0.5)
    assert (heard(silence(40)).text, heard(silence(0.01)).segments) == ("", [])


def test_an_hour_of_silence_takes_no_memory_and_three_are_refused(service):
    with peak_growth(service) as growth:
        answer = transcribe(service, encode(silence(3600), "flac", "flac"))
    assert (answer.text, answer.usage.seconds) == ("", 3600) and growth.megabytes < 100
    with pytest.raises(openai.BadRequestError, match="longer than 2 hours"):
        transcribe(service, encode(np.zeros(3 * 3600 * 1000), "flac", "flac", 1000, given_rate=1000))
    with pytest.raises(openai.BadRequestError, match="no audio"):  # Each sample would become 16,000.
        transcribe(service, encode(np.zeros(7000), rate=1, given_rate=1))


def test_a_stream_comes_window_by_window_and_outlives_its_worker(service, wav):
    content = encode(np.tile(np.concatenate([decode(wav), silence(6)]), 8))
    whole, events = transcribe(service, content).text, transcribe(service, content, stream=True)
    first = next(events)
    os.kill(service.replicas("ear")[0]["workers"][0]["pid"], signal.SIGKILL)
    *deltas, done = [first, *events]
    assert whole.count("Hello") == 8 and first.delta != whole
    assert ("".join(each.delta for each in deltas), done.type, done.text) == (
        whole,
        "transcript.text.done",
        whole,
    )


def test_a_long_prompt_is_cut_with_a_warning(service, wav):
    create = service.client().audio.transcriptions.with_raw_response.create
    answer = create(model="ear", file=("a", wav), prompt="<|endoftext|> Owls and wrens. " * 100)
    assert "last 223 tokens of the prompt" in answer.headers["x-aviary-warning"]


def test_a_client_that_leaves_stops_its_transcription_and_others_take_turns_with_it(service, wav, endless):
    with transcribing(service, endless) as connection:
        assert "a test" in transcribe(service, wav).text
        is_answered = select.select([connection], [], [], 0)[0]
        assert not is_answered and not is_idle(service, "ear")
    eventually(lambda: is_idle(service, "ear"), 10)


def test_ctrl_c_does_not_wait_for_a_transcription_that_was_left(tmp_path, endless):
    with Service(tmp_path) as service:
        service.start(model_file(download(WHISPER), "ear"), flags=["--embedded"])
        with transcribing(service, endless):
            pass
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(10) == 0


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("aviary.extras.find_spec", lambda _: None)
    with pytest.raises(SetupError, match=r"pip install 'aviary-serve\[audio\]'"):
        footprint_of(download(WHISPER))


@pytest.mark.slow
def test_two_minutes_are_transcribed_as_well_as_the_pipeline_does(service, wav):
    def count_right(text):
        words = [re.findall(r"[a-z]+", each.lower()) for each in (said, text)]
        return sum(
            match.size for match in SequenceMatcher(None, *words, autojunk=False).get_matching_blocks()
        )

    birds = ("heron", "robin", "sparrow", "eagle", "pigeon", "swan", "duck")
    places = ("river", "garden", "mountain", "station")
    said = " ".join(
        f"Yesterday I saw a {bird} near the old {place}, and it was eating."
        for place in places
        for bird in birds
    )
    samples = decode(long := speak(said))
    assert len(samples) >= 120 * 16_000
    torch.set_num_threads(1)  # On a busy machine, two would take minutes to wait for each other.
    pipeline = transformers.pipeline("automatic-speech-recognition", str(download(WHISPER)))
    wanted, text = pipeline(samples, return_timestamps=True)["text"], transcribe(service, long).text
    # One changed word changes those after it, so a few differ by chance.
    assert count_right(text) >= 0.97 * count_right(wanted) and text.lower().count("yesterday") == 28
    with aviary.LLM(WHISPER) as llm:
        transcript = llm.transcribe(wav)
    assert "a test" in transcript.text == "".join(text for _, _, text in transcript.segments).strip()
