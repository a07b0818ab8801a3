"""One recording's way through Whisper: its windows, their retries and their segments."""

import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import NamedTuple

import torch
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from aviary.engine.inputs.audio import SAMPLE_RATE
from aviary.engine.request import Delta, Job, Segment, Tokens
from aviary.engine.speech.search import Hypothesis, Search
from aviary.engine.speech.sound import FRAME_SAMPLES, Samples, Sound, count_frames, first_stretch
from aviary.engine.vocabulary import Vocabulary
from aviary.modeling.speech.tokens import WhisperTokens
from aviary.modeling.speech.whisper import Feed

# The thresholds that OpenAI's own transcriber uses.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_COMPRESSION, _MIN_LOGPROB, _MAX_NO_SPEECH = 2.4, -1.0, 0.6
_SURE_LOGPROB = -0.5  # Above it, repeated sentences are taken as really said.
_SENTENCE_ENDS, _MAX_UNFINISHED_TOKENS = tuple(".?!\u3002\uff1f\uff01"), 48
_SEEKS_A_FRAME = 2  # OpenAI's `seek` counts hundredths of a second.

Window = Generator[Feed, torch.Tensor, Delta]


class _Span(NamedTuple):
    start: int  # In frames of the window.
    end: int
    tokens: Tokens


@dataclass(frozen=True, slots=True)
class SpeechModel:
    """What all transcriptions share."""

    vocabulary: Vocabulary
    special: WhisperTokens
    search: Search
    window_frames: int


class Transcription:
    """The state of one recording's transcription, window by window.

    A delta's tokens are its language, any unfinished sentence, and its length as a timestamp.
    That is all that one window passes to the next, so another worker can go on from those tokens.
    """

    def __init__(self, job: Job, model: SpeechModel) -> None:
        """Open a job's recording. A resumed job's position and language come from its generated tokens."""
        assert job.recording
        self.job, self._recording, self._model = job, job.recording, model
        self._special = special = model.special
        self._sound = Sound(job.recording.content)
        times = (token - special.first_timestamp for token in job.generated)
        self._resume_frame = sum(time for time in times if time > 0)
        self._unfinished = tuple(takewhile(lambda token: token < special.end, job.generated[-2::-1]))[::-1]
        named = (job.recording.language or special.default_language or "").strip("<|>").lower()
        detected = (code for code, token in special.languages.items() if token in job.generated)
        self._language = (
            next(detected, TO_LANGUAGE_CODE.get(named, named)) if special.is_multilingual else "en"
        )

    def next_window(self, encode: Callable[[Samples], None]) -> Window:
        """Transcribe or skip the next stretch of sound, move past it, and return its delta.

        This is a coroutine that yields the decoder's inputs, and is sent their logits. `encode` runs the
        encoder.
        """
        sound, window_frames = self._sound, self._model.window_frames
        if sound.frame < self._resume_frame:
            sound.advance(min(self._resume_frame - sound.frame, window_frames))
            return Delta()
        frames, is_silent = first_stretch(sound.peek(window_frames))
        segments: list[Segment] = []
        if not is_silent:
            encode(samples := sound.peek(frames))
            segments, frames = yield from self._transcribe(samples)
        seconds, self._unfinished = sound.advance(frames), self._find_unfinished(segments)
        language = [self._special.languages[self._language]] if self._language else []
        return Delta(
            tokens=[*language, *self._unfinished, self._special.first_timestamp + frames],
            text="".join(segment.text for segment in segments),
            segments=tuple(segments),
            language=LANGUAGES.get(self._language or "en", self._language),
            audio_seconds=seconds,
            finish=None if len(sound.peek(1)) else "stop",
        )

    def _transcribe(self, samples: Samples) -> Generator[Feed, torch.Tensor, tuple[list[Segment], int]]:
        """Decode one encoded audio window, and return its segments and how many frames to advance by.

        This coroutine yields decoder inputs, and is sent their logits. A window without speech has no
        segments. The first with speech sets the language, if none was given.
        """
        special, frames = self._special, count_frames(samples)
        [chances] = (yield Feed([[special.start]])).softmax(1)
        no_speech_prob = float(chances[special.no_speech])
        language = self._language or max(
            special.languages, key=lambda code: chances[special.languages[code]].item()
        )
        best, temperature = yield from self._search_with_retries(self._prompt(language), no_speech_prob)
        if _is_no_speech(best, no_speech_prob):
            return [], frames
        self._language = language
        spans, frames = self._split(best.tokens, frames)
        first, ratio = self._sound.frame, _compression_ratio(self._text(best.tokens))
        segments = [
            Segment(
                seek=first * _SEEKS_A_FRAME,
                start=_seconds(first + min(start, len(samples) // FRAME_SAMPLES)),
                end=_seconds(first + min(end, len(samples) // FRAME_SAMPLES)),
                text=text,
                tokens=tokens,
                temperature=temperature,
                avg_logprob=best.avg_logprob,
                compression_ratio=ratio,
                no_speech_prob=no_speech_prob,
            )
            for start, end, tokens in spans
            if (text := self._text(tokens)).strip()
        ]
        return segments, frames

    def _find_unfinished(self, segments: list[Segment]) -> Tokens:
        """Return the last segment's final text tokens if it stops within a sentence, or else none.

        Without them, the next window tends to skip the sentence's rest. With more, it tends to loop.
        """
        if not segments or segments[-1].text.rstrip().endswith(_SENTENCE_ENDS):
            return ()
        words = tuple(token for token in segments[-1].tokens if token < self._special.end)
        return words[-_MAX_UNFINISHED_TOKENS:]

    def _prompt(self, language: str) -> list[int]:
        """Return the decoder's prompt for a window: any earlier text, and the start, language and task."""
        special = self._special
        task = special.translate if self._recording.translates else special.transcribe
        earlier = self.job.prompt + self._unfinished
        prompt = [special.previous, *earlier] if earlier else []
        return [*prompt, special.start, *([special.languages[language], task] * special.is_multilingual)]

    def _search_with_retries(
        self, prompt: list[int], no_speech_prob: float
    ) -> Generator[Feed, torch.Tensor, tuple[Hypothesis, float]]:
        """Search at rising temperatures while the text is unlikely or loops, or once at the request's own.

        Return the best hypothesis, and the temperature that gave it.
        """
        given, attempts = self._recording.temperature, []
        for number, temperature in enumerate((given,) if given else _TEMPERATURES):
            seed = (self.job.sampling.seed, self._sound.frame, number)
            found = yield from self._model.search.run(prompt, temperature, seed, self._has_looping_segment)
            is_looping = self._is_looping(found)
            is_good = found.avg_logprob >= _MIN_LOGPROB and not is_looping
            if is_good or _is_no_speech(found, no_speech_prob):
                return found, temperature
            attempts.append((not is_looping, found.avg_logprob, found, temperature))
        return max(attempts)[2:]

    def _is_looping(self, found: Hypothesis) -> bool:
        """Return whether the model is stuck in a loop, unlike a speaker who repeats whole sentences."""
        is_repetitive = _compression_ratio(self._text(found.tokens)) > _MAX_COMPRESSION
        is_sure = found.has_ended and found.avg_logprob >= _SURE_LOGPROB
        return (is_repetitive and not is_sure) or self._has_looping_segment(found.tokens)

    def _has_looping_segment(self, tokens: Tokens) -> bool:
        """Return whether any one segment's text compresses so well that it must be a loop."""
        runs = groupby(tokens, lambda token: token < self._special.end)
        return any(_compression_ratio(self._text(tuple(run))) > _MAX_COMPRESSION for _, run in runs)

    def _split(self, tokens: Tokens, frames: int) -> tuple[list[_Span], int]:
        """Split a window's tokens at timestamps.

        Return the finished segments, and the frames to advance by.
        """
        zero = self._special.first_timestamp
        times = [at for at, token in enumerate(tokens) if token >= zero]
        spans = [
            _Span(tokens[opens] - zero, tokens[closes] - zero, tokens[opens : closes + 1])
            for opens, closes in zip(times[::2], times[1::2], strict=False)
        ]
        if not spans:
            return [_Span(tokens[0] - zero, frames, tokens)], frames
        is_cut_off = len(times) % 2 == 1  # The model opens a segment that runs past the window.
        return spans, min(spans[-1].end, frames) if is_cut_off else frames

    def _text(self, tokens: Tokens) -> str:
        """Decode tokens, without timestamps and other special tokens."""
        return self._model.vocabulary.decode(token for token in tokens if token < self._special.end)


def _is_no_speech(found: Hypothesis, no_speech_prob: float) -> bool:
    """Return whether a window is silence: its no-speech probability is high, and its text is unlikely."""
    return no_speech_prob > _MAX_NO_SPEECH and found.avg_logprob < _MIN_LOGPROB


def _compression_ratio(text: str) -> float:
    """Return a text's size over its zlib size, which is high for repetitive text."""
    content = text.strip().encode()
    return len(content) / len(zlib.compress(content))


def _seconds(frames: int) -> float:
    """Convert a count of 20 ms audio frames to seconds."""
    return frames * FRAME_SAMPLES / SAMPLE_RATE
