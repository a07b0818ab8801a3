"""Speech from a synthesizer, and sound files."""

import io
import shutil
import subprocess

import av
import numpy as np
import pytest

from aviary.engine.inputs.audio import SAMPLE_RATE, read_samples

SENTENCE = "Hello, how are you? This is a test."
needs_voice = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


def speak(text):
    """Returns a WAV file."""
    return subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "130", "--stdout"], input=text.encode())


def silence(seconds):
    return np.zeros(int(seconds * SAMPLE_RATE), np.float32)


def decode(content):
    return np.concatenate(list(read_samples(content)))


def encode(
    samples, container="wav", codec="pcm_s16le", rate=SAMPLE_RATE, layout="mono", given_rate=SAMPLE_RATE
):
    with av.open(file := io.BytesIO(), "w", container) as target:
        stream = target.add_stream(codec, rate=rate, layout=layout)
        for start in range(0, len(samples), 1 << 16):
            piece = np.asarray(samples[None, start : start + (1 << 16)], np.float32)
            frame = av.AudioFrame.from_ndarray(piece, "flt", "mono")
            frame.rate, frame.pts = given_rate, start
            target.mux(stream.encode(frame))
        target.mux(stream.encode(None))
    return file.getvalue()
