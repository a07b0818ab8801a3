"""Decodes a recording, in any container that FFmpeg reads."""

import io
from collections.abc import Iterator
from itertools import chain

import av
import numpy as np
from numpy.typing import NDArray

from aviary.engine.request import Recording
from aviary.errors import InvalidRequest
from aviary.modeling.checkpoint import Checkpoint

SAMPLE_RATE = 16_000
MAX_SECONDS = 2 * 3600
# Playlists and the like would open other files, and URLs.
_CONTAINERS = "wav,w64,aiff,caf,mp3,aac,mov,matroska,ogg,flac,mpeg,amr,asf"


def read_samples(content: bytes) -> Iterator[NDArray[np.float32]]:
    """Yield pieces of it, in mono."""
    count, resampler = 0, av.AudioResampler("flt", "mono", SAMPLE_RATE, frame_size=SAMPLE_RATE)
    try:
        with av.open(
            io.BytesIO(content), "r", options={"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        ) as container:
            for frame in chain(container.decode(audio=0), [None]):
                for piece in resampler.resample(frame):
                    if (count := count + piece.samples) > MAX_SECONDS * SAMPLE_RATE:
                        raise InvalidRequest(
                            f"The recording is longer than {MAX_SECONDS // 3600} hours. Split it.",
                            param="file",
                        )
                    yield np.asarray(piece.to_ndarray()[0], np.float32)
    except (av.FFmpegError, IndexError, ValueError):
        count = 0
    if not count:
        raise InvalidRequest(
            "The file has no audio that can be read. Send wav, mp3, m4a, mp4, webm, ogg or flac.",
            param="file",
        )


def check_recording(recording: Recording, checkpoint: Checkpoint) -> None:
    languages = [token.strip("<|>") for token in checkpoint.generation_config.get("lang_to_id") or ["en"]]
    if recording.language not in (None, *languages):
        raise InvalidRequest(f"language must be one of: {', '.join(sorted(languages))}.", param="language")
    for _ in read_samples(recording.content):
        pass
