"""An engine for Whisper, on transformers' pipeline. Recordings take turns, 30 seconds at a time."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, AutoTokenizer, pipeline

from aviary.config.schema import ModelConfig
from aviary.engine.inputs.audio import SAMPLE_RATE, read_samples
from aviary.engine.interface import Load
from aviary.engine.limits import embedding_limits, resolve_dtype
from aviary.engine.request import Delta, Job, Recording, Transcript
from aviary.errors import AviaryError
from aviary.modeling.pretrained.loading import count_progress, load_pretrained

_MOST_BEGUN = 4  # Each holds its whole spectrogram.
_PROMPT_TOKENS = 128  # The last so many. Those of 30 seconds have to fit beside them.


class _Dropped(Exception):
    pass


class _Turns:
    """Runs a function on a thread of its own, but only while `advance` waits for it."""

    def __init__(self, work: Callable[[Callable[[object], None]], Transcript]) -> None:
        self.delta: Delta | None = None
        self._is_dropped, self._go, self._paused = False, threading.Semaphore(0), threading.Semaphore(0)
        self._work, self._began = work, time.monotonic()
        threading.Thread(target=self._run, daemon=True).start()

    def advance(self) -> None:
        self._go.release()
        self._paused.acquire()

    def drop(self) -> None:
        self._is_dropped = True
        self.advance()

    def _pause(self, _: object = None) -> None:
        self._paused.release()
        self._wait()

    def _wait(self) -> None:
        self._go.acquire()
        if self._is_dropped:
            raise _Dropped

    def _run(self) -> None:
        try:
            self._wait()
            transcript = self._work(self._pause)
            self.delta = Delta(
                transcript=transcript,
                audio_seconds=transcript.seconds,
                finish="stop",
                prefill_s=time.monotonic() - self._began,
            )
        except Exception as error:
            self.delta = Delta(
                error=error
                if isinstance(error, AviaryError)
                else AviaryError(f"{type(error).__name__} in a worker.")
            )
        self._paused.release()


class SpeechEngine:
    kernels = "transformers"

    def __init__(self, config: ModelConfig, folder: Path, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        model = load_pretrained(
            AutoModelForSpeechSeq2Seq, folder, resolve_dtype(config, fallback=True), trust_remote_code=False
        )
        tokenizer: Any
        extractor: Any
        tokenizer, extractor = (
            auto.from_pretrained(folder, local_files_only=True)
            for auto in (AutoTokenizer, AutoFeatureExtractor)
        )
        self._pipeline: Any = pipeline(
            "automatic-speech-recognition",
            model,
            tokenizer=tokenizer,
            feature_extractor=extractor,
            device=device,
        )
        self._is_multilingual = getattr(model.generation_config, "is_multilingual", False)
        self.limits = embedding_limits(config, model.config.max_target_positions)
        self.weight_bytes, self.progress = (
            sum(each.nbytes for each in model.parameters()),
            count_progress(model),
        )
        self._waiting: dict[Hashable, Job] = {}
        self._begun: OrderedDict[Hashable, _Turns] = OrderedDict()

    def prepare(self, job: Job) -> Job:
        return job

    def add(self, key: Hashable, prepared: Job, index: int = 0) -> None:
        self._waiting[key] = prepared

    def abort(self, key: Hashable) -> None:
        self._waiting.pop(key, None)
        if turns := self._begun.pop(key, None):
            turns.drop()

    def load(self) -> Load:
        return Load(running=len(self._begun), queued=len(self._waiting))

    def step(self) -> list[tuple[Any, Delta]]:
        if self._waiting and len(self._begun) < _MOST_BEGUN:
            recording = self._waiting.pop(key := next(iter(self._waiting))).recording
            assert recording
            self._begun[key] = _Turns(lambda pause: self._transcribe(recording, pause))
        if not self._begun:
            return []
        key, turns = self._begun.popitem(last=False)
        turns.advance()
        if turns.delta:
            return [(key, turns.delta)]
        self._begun[key] = turns
        return []

    def _transcribe(self, recording: Recording, pause: Callable[[object], None]) -> Transcript:
        samples = np.concatenate(list(read_samples(recording.content)))
        options: dict[str, Any] = {"monitor_progress": pause}
        if self._is_multilingual:
            options |= {
                "task": "translate" if recording.translates else "transcribe",
                "language": recording.language,
            }
        if recording.temperature:
            options |= {"temperature": recording.temperature, "num_beams": 1}
        if recording.prompt:
            ids = self._pipeline.tokenizer.get_prompt_ids(recording.prompt, return_tensors="pt")
            options["prompt_ids"] = torch.cat([ids[:1], ids[1:][-_PROMPT_TOKENS:]]).to(self._pipeline.device)
        result = self._pipeline(
            samples, return_timestamps=True, return_language=self._is_multilingual, generate_kwargs=options
        )
        seconds, chunks = len(samples) / SAMPLE_RATE, result.get("chunks", [])
        times = (chunk["timestamp"] for chunk in chunks)
        segments = tuple(
            (min(start or 0, seconds), min(seconds if end is None else end, seconds), chunk["text"])
            for (start, end), chunk in zip(times, chunks, strict=True)
        )
        language = next(filter(None, (chunk.get("language") for chunk in chunks)), "english")
        return Transcript(result["text"].strip(), language, seconds, segments)
