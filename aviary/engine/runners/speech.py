"""An engine for Whisper. Recordings take turns by the window, and their windows are decoded in one batch."""

import time
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import WhisperFeatureExtractor

from aviary.config.schema import ModelConfig
from aviary.engine.core.queue import FairQueue
from aviary.engine.inputs.audio import SAMPLE_RATE
from aviary.engine.interface import Load
from aviary.engine.limits import embedding_limits, resolve_dtype
from aviary.engine.request import Delta, Job
from aviary.engine.speech.search import BEAMS, Search
from aviary.engine.speech.sound import FRAME_SAMPLES, Samples
from aviary.engine.speech.transcription import SpeechModel, Transcription, Window
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError
from aviary.kernels.select import instruction_sets, select_kernels
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.speech.tokens import WhisperTokens
from aviary.modeling.speech.whisper import Feed, Whisper

_MAX_WINDOWS = 8  # The limit for one batch. Each takes about 350 MB with the largest Whisper.


@dataclass(slots=True)
class _Running:
    """A window that is being decoded: its coroutine, its cache slot and its next decoder input."""

    window: Window
    slot: int
    began: float
    feed: Feed = Feed(())  # noqa: RUF009


class SpeechEngine:
    """The `Engine` for transcription and translation with Whisper."""

    def __init__(
        self,
        config: ModelConfig,
        folder: Path,
        device: str,
        threads: int,
        vocabulary: Vocabulary,
    ) -> None:
        """Load the Whisper checkpoint in `folder`, with a cache slot for each window of a batch."""
        checkpoint = Checkpoint(folder)
        self.limits = embedding_limits(config, checkpoint.config["max_target_positions"], is_native=True)
        self._slots = min(self.limits.max_sequences, _MAX_WINDOWS)
        kernels = select_kernels(resolve_dtype(config, fallback=not instruction_sets()), threads, device)
        bits = config.engine_config.model_init_kwargs.weight_bits
        self._whisper = whisper = Whisper(checkpoint, kernels, bits, slots=self._slots, beams=BEAMS)
        self.kernels, self.weight_bytes, self.progress = kernels.name, kernels.weight_bytes, whisper.progress
        special = WhisperTokens(checkpoint, vocabulary.pieces)
        self._model = SpeechModel(vocabulary, special, Search(special, whisper.context), whisper.frames)
        self._extractor = WhisperFeatureExtractor.from_pretrained(folder, local_files_only=True)
        self._transcriptions: dict[Hashable, Transcription] = {}
        self._running: dict[Hashable, _Running] = {}
        self._waiting: FairQueue[Hashable] = FairQueue(1)  # Recordings that wait for a slot.

    def prepare(self, job: Job) -> Transcription:
        """Return a job's transcription, at its start or where an earlier worker left it."""
        return Transcription(job, self._model)

    def add(self, key: Hashable, prepared: Transcription, index: int = 0) -> None:
        """Queue a transcription for its next window. `index` is its place in its request."""
        self._transcriptions[key], job = prepared, prepared.job
        self._waiting.add(key, job.tenant, job.priority, job.background, index)

    def abort(self, key: Hashable) -> None:
        """Drop a transcription, running or queued."""
        if key in self._running:
            del self._running[key]
        elif key in self._transcriptions:
            self._waiting.remove(key, had_turn=False)
        self._transcriptions.pop(key, None)

    def load(self) -> Load:
        """Return the numbers of running and of queued recordings."""
        return Load(running=len(self._running), queued=len(self._waiting))

    def step(self) -> list[tuple[Any, Delta]]:
        """Decode one token of each running window, and begin one more window if a slot is free.

        Return a key and a delta for each window that has ended or failed.
        """
        deltas = {}
        if self._running:
            logits = self._whisper.decode({running.slot: running.feed for running in self._running.values()})
            deltas = {
                key: self._advance(key, logits[running.slot]) for key, running in list(self._running.items())
            }
        has_output = any(deltas.values())  # It is sent first, since an encoding may take seconds.
        if self._waiting and len(self._running) < self._slots and not has_output:
            [key] = self._waiting.next_batch()
            deltas[key] = self._begin_window(key)
        return [(key, delta) for key, delta in deltas.items() if delta and (delta.tokens or delta.error)]

    def _begin_window(self, key: Hashable) -> Delta | None:
        """Start a recording's next window in a free slot. Return its delta if it ends at once."""
        self._waiting.remove(key, had_turn=True)
        slot = min(set(range(self._slots)) - {running.slot for running in self._running.values()})
        window = self._transcriptions[key].next_window(partial(self._encode, slot))
        self._running[key] = _Running(window, slot, time.monotonic())
        return self._advance(key, None)

    def _encode(self, slot: int, samples: Samples) -> None:
        """Compute a window's mel features, and run Whisper's encoder on them into `slot`."""
        length = self._whisper.frames * FRAME_SAMPLES
        features = self._extractor(samples, sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="pt")
        self._whisper.encode(slot, features.input_features[0])

    def _advance(self, key: Hashable, logits: torch.Tensor | None) -> Delta | None:
        """Resume a recording's decoding coroutine with `logits`, or start it with None.

        Return None while its audio window is unfinished. At the window's end, free its slot, queue the
        recording's next window if there is one, and return the delta.
        """
        running = self._running[key]
        try:
            running.feed = next(running.window) if logits is None else running.window.send(logits)
            return None
        except StopIteration as stop:
            delta: Delta = stop.value
        except AviaryError as error:
            delta = Delta(error=error)
        except Exception as error:  # One request's file must not end the worker.
            delta = Delta(error=AviaryError(f"{type(error).__name__} in a worker."))
        delta.prefill_s = time.monotonic() - running.began
        del self._running[key]
        transcription = self._transcriptions.pop(key)
        if not delta.is_last:
            self.add(key, transcription)
        return delta
