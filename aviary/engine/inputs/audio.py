"""Checks and decodes a recording, in any container that FFmpeg reads."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

import av
import numpy as np
from numpy.typing import NDArray

from aviary.errors import InvalidRequest

SAMPLE_RATE = 16_000
MAX_SECONDS = 2 * 3600
_RATES = range(1000, 768_001)  # Resampling from any other could take gigabytes for one packet.
# Playlists and the like would open other files, and URLs.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,mov,matroska,ogg,flac,mpeg,amr,asf",
    "protocol_whitelist": "none",
}
_MAX_READ_ERRORS = 1000
_MAX_AMPLITUDE = 2**15


def check_recording(content: bytes) -> None:
    """Raise InvalidRequest if a file has no readable audio, or is longer than `MAX_SECONDS`.

    Only its beginning is decoded, since its packets tell their lengths.
    """
    seconds = 0.0
    for packet in _read_packets(content):
        if packet.duration and (unit := packet.time_base):
            _check_length(seconds := seconds + packet.duration * unit.numerator / unit.denominator)
    next(read_samples(content))


def read_samples(content: bytes) -> Iterator[NDArray[np.float32]]:
    """Yield a recording as 16 kHz mono, a second at a time. Raise InvalidRequest if empty or too long.

    Files that were joined may change their rate and channels on the way.
    """
    count = 0
    for _, frames in groupby(
        _read_frames(content), lambda frame: (frame.format.name, frame.layout.name, frame.rate)
    ):
        for piece in _resample(frames):
            _check_length((count := count + piece.samples) / SAMPLE_RATE)
            samples = np.asarray(piece.to_ndarray()[0], np.float32)
            # A file of floats may hold anything.
            yield np.nan_to_num(samples).clip(-_MAX_AMPLITUDE, _MAX_AMPLITUDE)
    if not count:
        raise _no_audio()


def _resample(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Convert frames to 16 kHz mono floats, in pieces of one second."""
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, frame_size=SAMPLE_RATE)
    try:
        for frame in frames:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
    except (av.FFmpegError, ValueError):
        raise _no_audio() from None


def _read_frames(content: bytes) -> Iterator[av.AudioFrame]:
    """Yield decoded frames, and skip damaged packets as players do."""
    for packet in _read_packets(content):
        with suppress(av.FFmpegError):
            yield from (frame for frame in packet.decode() if frame.rate in _RATES)


def _read_packets(content: bytes) -> Iterator["av.Packet[av.AudioStream]"]:
    """Yield the packets of a file's first audio stream, reading past damage."""
    try:
        container = av.open(io.BytesIO(content), "r", options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, ValueError):
        raise _no_audio() from None
    with container:
        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise _no_audio()
        for _ in range(_MAX_READ_ERRORS):
            with suppress(av.FFmpegError):  # Reading goes on after the damage.
                yield from container.demux(container.streams.audio[0])
                return


def _check_length(seconds: float) -> None:
    """Raise InvalidRequest if a recording of this length is over the limit."""
    if seconds > MAX_SECONDS + 1:  # A second's allowance, since encoders pad.
        raise InvalidRequest(
            f"The recording is longer than {MAX_SECONDS // 3600} hours. Split it.", param="file"
        )


def _no_audio() -> InvalidRequest:
    """Return the error for a file with no readable audio."""
    return InvalidRequest(
        "The file has no audio that can be read. Send wav, mp3, m4a, mp4, webm, ogg or flac.", param="file"
    )
