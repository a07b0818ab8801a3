"""A prompt's images: their encoding, which runs beside the steps, and their place in each step."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from aviary.engine.request import Job, PromptImage
from aviary.errors import AviaryError
from aviary.modeling.vision.rows import ImageRows

Features = NDArray[np.float32]
_CACHED_BYTES = 512 << 20


class ImageModel(Protocol):
    def encode(self, content: bytes, is_low: bool, check: Callable[[], None]) -> Features:
        """Return an image file's features, at low detail if `is_low`. `check` raises to cancel."""

    def progress(self) -> int:
        """Return a counter that grows while the encoder computes, to tell a slow step from a hang."""


class PromptImages(NamedTuple):
    """The encoded features of a prompt's images, with their positions."""

    positions: NDArray[np.int64]  # The prompt positions of all image tokens, ascending.
    features: Features
    # The prompt's M-RoPE positions, as in `ImageRows`. The answer's continue from the last.
    places: NDArray[np.int32]
    sights: NDArray[np.int32]  # For each token, the end of what it attends to, as in `ImageRows`.

    @classmethod
    def of(cls, job: Job, features: Features) -> "PromptImages":
        """Pair a job's image features with their prompt positions, M-RoPE positions and attention limits."""
        places, sights = (
            np.tile(np.arange(len(job.prompt), dtype=np.int32), (3, 1)),
            np.arange(1, len(job.prompt) + 1, dtype=np.int32),
        )
        for image in job.images:
            for run in image.runs:
                sights[run.start : run.stop] = run.stop
            if image.grid[0] * image.grid[1] == len(run := image.runs[0]):
                places[:, run.start : run.stop] = places[0, run.start] + np.indices((1, *image.grid)).reshape(
                    3, -1
                )
                places[:, run.stop :] -= len(run) - max(image.grid)
        positions = np.concatenate(
            [np.arange(run.start, run.stop) for image in job.images for run in image.runs]
        )
        if len(positions) != len(features):
            raise AviaryError("The model's vision tower and its image processor disagree on an image's size.")
        return cls(positions, features, places, sights)


def image_rows(runs: Iterable[tuple[PromptImages | None, int, int]]) -> ImageRows:
    """Return a batch's image features with their token rows, and every token's M-RoPE positions.

    `runs` has each scheduled sequence's images or None, its first position and its token count.
    """
    rows, features, places, sights, row = [], [], [], [], 0
    for images, start, count in runs:
        positions = np.arange(start, start + count, dtype=np.int32)
        places.append(np.tile(positions, (3, 1)))
        sights.append(positions + 1)
        if images:
            known = np.minimum(positions, len(images.sights) - 1)
            places[-1] = images.places[:, known] + (positions - known)
            sights[-1] = np.maximum(images.sights[known], positions + 1)
            own = slice(*images.positions.searchsorted([start, start + count]))
            rows.append(images.positions[own] - start + row)
            features.append(images.features[own])
        row += count
    return ImageRows(
        np.concatenate(rows), np.concatenate(features), np.concatenate(places, axis=1), np.concatenate(sights)
    )


class ImageEncoder:
    """Encodes and caches images on a thread of its own, one at a time. Requests take turns."""

    def __init__(self, model: ImageModel, whole_tokens: int, begin: Callable[[], None]) -> None:
        """Create the feature cache and the encoder's thread, which calls `begin` before its first image.

        `whole_tokens` is nonzero if an image's tokens attend to each other in both directions.
        """
        self.progress, self.sees_ahead, self._model = model.progress, bool(whole_tokens), model
        self._thread = ThreadPoolExecutor(1, "images", begin)
        self._cache: LRUCache[tuple[str, bytes], Features] = LRUCache(_CACHED_BYTES, attrgetter("nbytes"))
        # A prompt's choices share one copy of its features.
        self._joined: WeakValueDictionary[tuple[object, ...], Features] = WeakValueDictionary()
        self._caching = threading.Lock()
        self.encoded = 0
        self.finished = threading.Event()

    def submit(self, job: Job) -> "Future[PromptImages]":
        """Begin encoding a job's images. The future can be cancelled until it is done."""
        result: Future[PromptImages] = Future()
        result.add_done_callback(lambda _: self.finished.set())
        with self._caching:
            known = [self._cache.get((job.cache_scope, image.digest)) for image in job.images]
        if any(features is None for features in known):
            self._thread.submit(self._encode_next, job, [], result)
        else:  # All are cached, so a conversation's next turn does not queue behind others' images.
            self._finish(job, [features for features in known if features is not None], result)
        return result

    def _encode_next(self, job: Job, done: list[Features], result: "Future[PromptImages]") -> None:
        """Encode the job's next image into `done`, and then queue the one after it or resolve `result`.

        A failure is set on `result`.
        """

        def stop_if_cancelled() -> None:
            if result.cancelled():
                raise CancelledError

        try:
            stop_if_cancelled()
            done.append(self._encode(job.cache_scope, job.images[len(done)], stop_if_cancelled))
        except Exception as error:  # One request's image must not end the worker.
            known = (
                error
                if isinstance(error, AviaryError)
                else AviaryError(f"{type(error).__name__} in the vision tower.")
            )
            if result.set_running_or_notify_cancel():
                result.set_exception(known)
            return
        if len(done) < len(job.images):
            self._thread.submit(self._encode_next, job, done, result)
        else:
            self._finish(job, done, result)

    def _finish(self, job: Job, features: list[Features], result: "Future[PromptImages]") -> None:
        """Join a job's image features, and resolve its future with them unless it was cancelled."""
        if result.set_running_or_notify_cancel():
            key = (job.cache_scope, *(image.digest for image in job.images))
            if (joined := self._joined.get(key)) is None:
                joined = self._joined[key] = np.concatenate(features)
            try:
                result.set_result(PromptImages.of(job, joined))
            except AviaryError as error:
                result.set_exception(error)

    def _encode(self, scope: str, image: PromptImage, check: Callable[[], None]) -> Features:
        """Return an image's features from the scope's cache, or else encode and cache them."""
        with self._caching:
            features = self._cache.get((scope, image.digest))
        if features is None:
            features = self._model.encode(image.content, image.is_low, check)
            self.encoded += 1
            with self._caching, suppress(ValueError):  # Features larger than the whole cache are not kept.
                self._cache[scope, image.digest] = features
        return features
