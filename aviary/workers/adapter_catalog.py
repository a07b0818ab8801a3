"""Rank 0's catalog of on-demand adapters: it fetches, validates and versions their files."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from aviary.config.adapter_names import split_adapter_id
from aviary.config.schema import EngineConfig
from aviary.engine.vllm.support import highest_rank
from aviary.errors import AviaryError, InvalidRequest, ModelNotFound, SetupError, Unavailable, WeightsGone
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.lora.config import read_adapter_config
from aviary.weights.lora_source import AdapterFiles, open_source
from aviary.weights.snapshot import ADAPTER, read_json

logger = logging.getLogger(__name__)

_PARALLEL_FETCHES, _CACHE_SIZE = 8, 1024
_RECHECK_S = 10  # How long a bucket's answer about an adapter is cached. A folder is checked at each request.
_PLACE = re.compile(r"(?<!\S)(?:s3:/)?/\S*?/(?=adapter_\w+\.\w+)|(?<!\S)(?:s3:/)?/\S+: ")


class AdapterVersion(NamedTuple):
    versioned_id: str  # BASE:NAME@VERSION. Jobs and their cached blocks go by it, so versions never mix.
    chat_template: str | None


class AdapterCatalog:
    """Finds and validates a model's on-demand adapters. It is thread-safe."""

    def __init__(self, settings: EngineConfig) -> None:
        assert settings.lora_source
        self._source, self._max_rank = open_source(settings.lora_source), settings.max_lora_rank
        self._listed = {"", *(adapter.model_id for adapter in settings.lora_adapters)}
        self._fetchers, self._lock = ThreadPoolExecutor(_PARALLEL_FETCHES, "adapter-fetch"), threading.Lock()
        self._fetching: dict[str, Future[AdapterVersion]] = {}  # This and `_recent` are keyed by adapter id.
        self._recent = TTLCache[str, Future[AdapterVersion]](_CACHE_SIZE, _RECHECK_S)
        # The chat template of each validated adapter.
        self._checked = LRUCache[AdapterFiles, str | None](_CACHE_SIZE)
        self._copies = LRUCache[tuple[str, str], AdapterFiles](_CACHE_SIZE)  # By id and version.

    def has(self, adapter: str) -> bool:
        """Return whether a LoRA adapter's id is an on-demand one: neither "" nor preloaded by the config.

        This does not check that it exists.
        """
        return adapter not in self._listed

    def find(self, adapter_id: str) -> Future[AdapterVersion]:
        """Start fetching and checking an adapter's current version. Concurrent calls share a future."""
        with self._lock:
            if not (future := self._recent.get(adapter_id) or self._fetching.get(adapter_id)):
                future = self._fetching[adapter_id] = self._fetchers.submit(self._find, adapter_id)
            return future

    def read(self, versioned_id: str, read: Callable[[Path], Callable[[], None]]) -> Callable[[], None]:
        """Read the weights of the LoRA adapter BASE:NAME@VERSION, by calling `read` on its fetched folder.

        Return `read`'s result, a function that installs the weights in the engine. Raise WeightsGone if that
        version has been replaced.
        """
        adapter_id, _, version = versioned_id.rpartition("@")
        with _as_callers_error(adapter_id):
            files = self._last_copy(adapter_id, version) or self._fetch(adapter_id)
            finish = read(files.folder) if files.version == version else None
            # A folder's files can be overwritten while they are read.
            if not finish or (not self._source.is_copied and self._fetch(adapter_id) != files):
                with self._lock:
                    self._recent.pop(adapter_id, None)
                raise WeightsGone("It was replaced after the request began. Send the request again.")
        return finish

    def close(self) -> None:
        self._fetchers.shutdown(wait=False, cancel_futures=True)

    def _last_copy(self, adapter_id: str, version: str) -> AdapterFiles | None:
        """Return this version's local copy from a bucket, or None if there is none on disk.

        The copy never changes, though the bucket may.
        """
        with self._lock:
            files = self._copies.get((adapter_id, version))
        return files if files and files.folder.is_dir() else None

    def _fetch(self, adapter_id: str) -> AdapterFiles:
        """Fetch an adapter's current files from the source, and remember a copy from a bucket."""
        if not (name := split_adapter_id(adapter_id)[1]):
            raise ModelNotFound("That is no adapter's name.")
        files = self._source.fetch(name)
        if self._source.is_copied:
            with self._lock:
                self._copies[adapter_id, files.version] = files
        return files

    def _find(self, adapter_id: str) -> AdapterVersion:
        """Fetch and validate an adapter on a fetcher thread, and return its versioned id and chat template.

        A result from a bucket is cached for a few seconds.
        """
        found = None
        try:
            with _as_callers_error(adapter_id):
                files = self._fetch(adapter_id)
                found = AdapterVersion(f"{adapter_id}@{files.version}", self._check(files))
            return found
        finally:
            with self._lock:
                future = self._fetching.pop(adapter_id)
                if found and self._source.is_copied:
                    self._recent[adapter_id] = future

    def _check(self, files: AdapterFiles) -> str | None:
        """Validate an adapter's files, and return its own chat template or None. The result is cached.

        Raise SetupError if a LoRA slot cannot hold it: it uses DoRA or `modules_to_save`, or its rank is too
        high.
        """
        with self._lock:
            if files in self._checked:
                return self._checked[files]
        read_adapter_config(files.folder)
        settings = read_json(files.folder / ADAPTER.config)
        for key in ("use_dora", "modules_to_save"):
            if settings.get(key):
                raise SetupError(f"{key} needs the adapter to be listed under engine_config.lora_adapters.")
        if (rank := highest_rank([files.folder])) > self._max_rank:
            raise SetupError(f"Its rank is {rank}, and engine_config.max_lora_rank is {self._max_rank}.")
        template = Checkpoint(files.folder).chat_template
        with self._lock:
            own = self._checked[files] = template if isinstance(template, str) else None
        return own


@contextmanager
def _as_callers_error(adapter_id: str) -> Iterator[None]:
    """Turn any failure into an error for one request, which names the adapter and no server path."""
    try:
        yield
    except ModelNotFound as error:
        raise ModelNotFound(f"The model {adapter_id!r} does not exist. {error}", param="model") from None
    except Exception as error:
        if isinstance(error, Unavailable) and not isinstance(error, SetupError):  # It may be transient.
            raise type(error)(f"The adapter {adapter_id} is not available. {error}") from None
        cause = (
            str(error)
            if isinstance(error, AviaryError)
            else f"Its files are damaged: {type(error).__name__}."
        )
        logger.warning("The adapter %s cannot be served. %s", adapter_id, cause)
        raise InvalidRequest(
            f"The adapter {adapter_id} cannot be served. {_PLACE.sub('', cause)}", param="model"
        ) from None
