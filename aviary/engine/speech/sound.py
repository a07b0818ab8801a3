"""Moves through a recording in frames of 20 ms, and holds little more than one window of it."""

import numpy as np
from numpy.typing import NDArray

from aviary.engine.inputs.audio import SAMPLE_RATE, read_samples

FRAME_SAMPLES = 320
_BLOCK_FRAMES, _BANDS = 5, 16  # Silence is judged by the tenth of a second, in bands of 500 Hz.
_MIN_RISE = 4  # 6 dB. Steady noise stays below it, and speech that Whisper can follow passes it.
_DITHER_POWER = (2 / 32768) ** 2
# Whisper's first timestamp is within a second. A shorter pause is left to it, as context.
_OPENING_SILENCE_FRAMES, _LONG_SILENCE_FRAMES, _MARGIN_FRAMES = 50, 250, 15

Samples = NDArray[np.float32]


class Sound:
    """A cursor over a recording, which is decoded only as far as it is read."""

    def __init__(self, content: bytes) -> None:
        """Start at the beginning of an audio file's `content`."""
        self._pieces = read_samples(content)
        self._ahead: Samples = np.empty(0, np.float32)
        self.frame = 0

    def peek(self, frames: int) -> Samples:
        """Return the samples of the next `frames` (20 ms each), or fewer at the end, without advancing."""
        pieces, missing = [self._ahead], frames * FRAME_SAMPLES - len(self._ahead)
        while missing > 0 and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            missing -= len(piece)
        self._ahead = np.concatenate(pieces)
        return self._ahead[: frames * FRAME_SAMPLES]

    def advance(self, frames: int) -> float:
        """Move on by `frames`, and return the seconds of the recording that were passed."""
        passed = len(self.peek(frames))
        self._ahead, self.frame = self._ahead[passed:], self.frame + frames
        return passed / SAMPLE_RATE


def count_frames(samples: Samples) -> int:
    """Return how many 20 ms frames the samples fill, rounded up."""
    return -(-len(samples) // FRAME_SAMPLES)


def first_stretch(samples: Samples) -> tuple[int, bool]:
    """Return the length in frames of a window's first run of silence or sound, and whether it is silence.

    Sound ends at a long silence, since Whisper makes up words for that and misplaces the times after it.
    """
    frames, audible = count_frames(samples), _find_audible(samples)
    if not len(audible):
        return frames, True
    if audible[0] > _OPENING_SILENCE_FRAMES:
        return int(audible[0]) - _MARGIN_FRAMES, True
    before_silence = audible[np.diff(audible, append=frames) > _LONG_SILENCE_FRAMES]
    return int(before_silence[0]) + _BLOCK_FRAMES + _MARGIN_FRAMES if len(before_silence) else frames, False


def _find_audible(samples: Samples) -> NDArray[np.intp]:
    """Return the frame indexes of the 100 ms blocks that pass the noise floor in some frequency band."""
    size = _BLOCK_FRAMES * FRAME_SAMPLES
    if not len(blocks := samples[: len(samples) // size * size].reshape(-1, size)):
        return np.empty(0, np.intp)
    taper = np.hanning(size).astype(np.float32)
    powers = np.abs(np.fft.rfft(blocks * (taper / np.linalg.norm(taper)))[:, 1:]) ** 2
    bands = powers.reshape(len(blocks), _BANDS, -1).mean(2)
    floors = np.maximum(np.quantile(bands, 0.1, axis=0), _DITHER_POWER)
    return np.flatnonzero((bands > _MIN_RISE * floors).any(1)) * _BLOCK_FRAMES
