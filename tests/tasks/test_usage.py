"""Sound and beams count against a budget."""

import io
import wave

import pytest

from aviary.config.service import ApiKey, digest_key
from tests.support.checkpoints import WHISPER, download
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.wire import Api


@pytest.fixture(scope="module")
def backend(tiny):
    return ThreadBackend(model_file(tiny), model_file(download(WHISPER), "ear") | {"price": {"input": 2}})


@pytest.fixture
def api(backend):
    with serving(backend, keys=[ApiKey(digest=digest_key(b"sk"), tokens_per_month=100)]) as url:
        yield Api(url, "tiny", "sk")


def transcribe(api, seconds):
    with wave.open(content := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000 * seconds))
    return api.http.post(
        "/v1/audio/transcriptions", data={"model": "ear"}, files={"file": content.getvalue()}
    )


def test_a_second_of_sound_counts_as_ten_tokens(api):
    assert transcribe(api, 180).json()["error"]["code"] == "insufficient_quota"
    assert transcribe(api, 12).status_code == 200
    usage = api.http.get("/v1/usage").json()
    [row] = usage["data"]
    assert (row["audio_seconds"], row["completion_tokens"], row["cost"]) == (12, 0, 0.00024)
    assert usage["tokens_this_month"] == 120 and transcribe(api, 1).status_code == 429


def test_every_beam_counts(api):
    api.complete([11, 12], beam_width=4, max_tokens=8, ignore_eos=True)
    assert api.http.get("/v1/usage").json()["tokens_this_month"] == 2 + 4 * 8
    api.complete([11, 12], beam_width=8, max_tokens=200, ignore_eos=True)
    assert 100 <= api.http.get("/v1/usage").json()["tokens_this_month"] <= 100 + 128
