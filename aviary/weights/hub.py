"""Checkpoints on the Hugging Face Hub, through `snapshot_download` and its standard cache."""

import glob
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
)
from huggingface_hub.utils.tqdm import tqdm

from aviary.errors import SetupError
from aviary.weights.gguf.folder import SPLIT, parts_of
from aviary.weights.snapshot import (
    MODEL,
    Layout,
    Progress,
    find_missing_or_damaged,
    is_damaged,
    metadata_names,
    weight_names,
)
from aviary.weights.transfer import Advance, is_unchanged_since_download, progress_counter

logger = logging.getLogger(__name__)

_TIMEOUT_S, _TIMEOUT_WITH_A_COPY_S = 30, 3
_ABANDONED_AFTER_S = _ASK_AGAIN_AFTER_S = 3600
# Xet raises RuntimeError, and a proxy's page in place of JSON is a ValueError.
_FAILURES = (
    *(OSError, RuntimeError, ValueError),
    *(errors.CachedRepoTreeNotFoundError, errors.RevisionResolutionError),
    errors.HTTPError,  # type: ignore[attr-defined]
)


def fetch_from_hub(
    name: str, revision: str | None, layout: Layout = MODEL, *, weights: bool, progress: Progress
) -> Path:
    """Return a local snapshot of a Hub model, and download its small files and, if asked, its weights.

    A cached snapshot that has its weights stays in use, though its branch may have moved. If the Hub fails
    and no cached copy will do, raise SetupError.
    """
    repo = _Repository(name, revision, layout)
    cached = repo.cached_snapshot()
    if cached and repo.has_weights(cached):
        repo.add_missing_metadata(cached)
        return cached
    usable_copy = cached if cached and not weights and repo.has_all_metadata(cached) else None
    if usable_copy and usable_copy.name == revision:  # A commit never changes.
        return usable_copy
    try:
        repo.wait_for_hub(has_a_copy=bool(usable_copy))
        return repo.download(weights, progress)
    except _FAILURES as error:
        if usable_copy:
            return usable_copy
        if refusal := _explain_refusal(error, name, revision):
            raise SetupError(refusal) from None
        if revision is None and (unnamed := repo.only_unnamed_snapshot()):
            logger.warning("%s: the Hub does not answer, so the cached %s is used.", name, unnamed.name)
            return unnamed
        raise SetupError(_explain_failure(error, name)) from None


def fetch_gguf(name: str, kind: str, revision: str | None, progress: Progress) -> Path:
    """Return the path of a Hub repository's GGUF file, and download all its parts unless they are cached.

    `kind` is a quantization, such as Q4_K_M, or a file's name.
    """
    repo = _Repository(name, revision, MODEL)
    if cached := repo.cached_snapshot():
        held = [str(path.relative_to(cached)) for path in cached.rglob("*.gguf")]
        if (found := _match_gguf(held, kind)) and all(_is_intact(cached / each) for each in parts_of(found)):
            return cached / found
    try:
        repo.wait_for_hub(has_a_copy=False)
        return repo.download_gguf(kind, progress)
    except _FAILURES as error:
        raise SetupError(_explain_refusal(error, name, revision) or _explain_failure(error, name)) from None


def _match_gguf(names: Iterable[str], kind: str) -> str | None:
    """Return the GGUF file name for the quantization `kind`, or None.

    The shortest match wins, so that Q4_K_M does not pick UD-Q4_K_M.
    """
    pattern = re.compile(rf"(^|[-._/]){re.escape(kind.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    found = (name for name in names if pattern.search(SPLIT.sub(".gguf", name)) and "mmproj" not in name)
    return min(found, key=lambda name: (len(name), name), default=None)


def _explain_failure(error: Exception, name: str) -> str:
    """Word the error for a model that is not cached and could not be downloaded."""
    cause = str(error).strip().partition("\n")[0]
    return f"{name} is not in the cache at {constants.HF_HUB_CACHE}, and the download failed: {cause}"


def _explain_refusal(error: Exception, name: str, revision: str | None) -> str | None:
    """Return the message for a permanent Hub error, such as a gated model, or None if it may be transient."""
    match error:
        case errors.GatedRepoError():
            return (
                f"{name} is gated. Ask for access at https://huggingface.co/{name}, "
                "then set HF_TOKEN or run `hf auth login`."
            )
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{name} is neither a folder nor a model on the Hub. Check the spelling; "
                "for a private model, set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r}. Check model_init_kwargs.revision."
        case errors.HfHubHTTPError() if (status := error.response.status_code) < 500 and status != 429:
            return f"The Hub answered {status} for {name}. Check the spelling and HF_TOKEN."
    return None


def _is_intact(path: Path) -> bool:
    """Return whether a snapshot's weights file exists, is whole, and is unchanged since its download.

    It is compared with the SHA-256 that names its blob only if it has been touched since.
    """
    if not path.is_file() or is_damaged(path):
        return False
    blob = path.readlink().name if path.is_symlink() else ""

    def has_its_hash() -> bool:
        """Return whether the file's SHA-256 equals the name of its blob in the Hub cache."""
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == blob

    return not re.fullmatch(r"[0-9a-f]{64}", blob) or is_unchanged_since_download(path, path, has_its_hash)


def _bar_class(advance: Advance) -> type[tqdm]:
    """Return a silent tqdm class that reports downloaded bytes to `advance`.

    `snapshot_download` has no other progress callback.
    """

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._counts_written_bytes = kwargs.get("name") == "huggingface_hub.snapshot_download"
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            """Report `n` more bytes, if this is the bar that counts the bytes written."""
            if self._counts_written_bytes:
                advance(int(n or 0))

    return Bar


class _Repository:
    """One revision of a Hub repository, and its snapshots in the local cache."""

    def __init__(self, name: str, revision: str | None, layout: Layout) -> None:
        """Locate a Hub repository's local cache, offline. Raise SetupError for an invalid name."""
        self._name, self._revision, self._layout = name, revision or "main", layout
        try:
            self._cache = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=name, repo_type="model")
        except errors.HFValidationError as error:
            raise SetupError(_explain_refusal(error, name, revision) or str(error)) from None
        # The library reads this once, at import, and a model file may have set it since.
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)

    def cached_snapshot(self) -> Path | None:
        """Return the snapshot folder that the local cache names for the revision, or None.

        It uses no network, and does not check the folder's files.
        """
        with suppress(*_FAILURES):
            found = self._api.resolve_revision(self._name, revision=self._revision, local_files_only=True)
            if REGEX_COMMIT_HASH.fullmatch(found.resolved):
                return self._cache / "snapshots" / found.resolved
        return None

    def only_unnamed_snapshot(self) -> Path | None:
        """Return the complete cached snapshot that no branch or tag names, or None unless there is just one.

        A download by commit hash leaves such a snapshot.
        """
        named = {ref.read_text().strip() for ref in self._cache.glob("refs/**/*") if ref.is_file()}
        unnamed = (folder for folder in self._cache.glob("snapshots/*") if folder.name not in named)
        whole = list(filter(self.has_weights, unnamed))
        return whole[0] if len(whole) == 1 else None

    def has_weights(self, snapshot: Path) -> bool:
        """Return whether a snapshot has all its weight files, undamaged."""
        if find_missing_or_damaged(snapshot, self._layout, weights=True):
            return False
        return all(_is_intact(snapshot / name) for name in weight_names(snapshot, self._layout))

    def has_all_metadata(self, snapshot: Path) -> bool:
        """Return whether a cached snapshot has all its commit's config, tokenizer and other non-weight files.

        Return False if the commit's file list is not cached.
        """
        try:
            listed = list(self._sizes(snapshot))
        except _FAILURES:
            try:  # Where earlier releases kept the list.
                listed = json.loads((self._cache / f".aviary-v1/{snapshot.name}.json").read_bytes())
            except (OSError, ValueError):
                return False
        names = [name for name in metadata_names(listed, self._layout) if name not in self._layout.weights]
        return bool(names) and all((snapshot / name).is_file() for name in names)

    def add_missing_metadata(self, snapshot: Path) -> None:
        """Download the small files, such as a chat template, that a cached snapshot lacks.

        A failure is ignored, and is not retried for an hour.
        """
        if not os.access(self._cache, os.W_OK) or self.has_all_metadata(snapshot):
            return
        last_try = self._cache / f".aviary-v1/{snapshot.name}.tried"
        with suppress(OSError):  # Do not retry soon: behind a firewall, every process would time out.
            if time.time() - last_try.stat().st_mtime < _ASK_AGAIN_AFTER_S:
                return
        try:
            self.wait_for_hub(has_a_copy=True)
            # An index of other weights would hide those that the snapshot has.
            self._download(snapshot.name, self._layout.metadata, ignore_patterns=list(self._layout.weights))
        except _FAILURES:
            with suppress(OSError):
                last_try.parent.mkdir(exist_ok=True)
                last_try.touch()

    def wait_for_hub(self, *, has_a_copy: bool) -> None:
        """Ask the Hub for the revision, and raise if it refuses or does not answer in time.

        `snapshot_download` itself has no timeout. With `has_a_copy`, a cached snapshot to fall back on, the
        timeout is short and a 429 is not retried.
        """
        response = http_backoff(
            "GET",
            f"{self._api.endpoint}/api/models/{self._name}/revision/{quote(self._revision, safe='')}",
            headers=build_hf_headers(),
            timeout=_TIMEOUT_WITH_A_COPY_S if has_a_copy else _TIMEOUT_S,
            retry_on_exceptions=(),
            retry_on_status_codes=() if has_a_copy else 429,
        )
        hf_raise_for_status(response)

    def download(self, weights: bool, progress: Progress) -> Path:
        """Download the config, tokenizer and other small files, and the weights if asked. Return the folder.

        Raise SetupError if a needed file is missing or damaged.
        """
        folder = self._download(self._revision, [self._layout.config, *self._layout.metadata])
        sizes = self._sizes(folder)
        names = weight_names(folder, self._layout, sizes)
        if missing := [name for name in names if name not in sizes]:
            advice = "Weights must be safetensors or PyTorch files."
            if any(name.endswith(".gguf") for name in sizes):
                advice = f"For a GGUF file, add its quantization to the name, as in {self._name}:Q4_K_M."
            raise SetupError(f"{self._name} has no {missing[0]}. {advice}")
        if weights:
            self._download_weights(folder, {name: sizes[name] for name in names}, progress)
        if gap := find_missing_or_damaged(folder, self._layout, weights=weights):
            raise SetupError(f"{self._name}: {gap}.")
        return folder

    def download_gguf(self, kind: str, progress: Progress) -> Path:
        """Download all parts of the GGUF file for the quantization `kind`, and return its path."""
        folder = self._download(self._revision, [])  # This fetches only the list of files.
        sizes = self._sizes(folder)
        offered = metadata_names(sizes, MODEL._replace(config="*.gguf", metadata=()))
        if not (found := _match_gguf(offered, kind)):
            raise SetupError(
                f"{self._name} has no GGUF file for {kind}. It has: {', '.join(offered) or 'none'}."
            )
        self._download_weights(folder, {name: sizes.get(name, 0) for name in parts_of(found)}, progress)
        return folder / found

    def _sizes(self, snapshot: Path) -> dict[str, int]:
        """Return the size of each file of a snapshot's commit, from the cached file list."""
        return {file.path: file.size for file in get_cached_repo_tree(self._name, revision=snapshot.name)}

    def _download(self, revision: str, patterns: Sequence[str], **options: Any) -> Path:
        """Download the files that match `patterns`, and return the snapshot's folder."""
        return Path(
            self._api.snapshot_download(self._name, revision=revision, allow_patterns=[*patterns], **options)
        )

    def _download_weights(self, folder: Path, sizes: dict[str, int], progress: Progress) -> None:
        """Download those of the weight files in `sizes` that are missing or damaged in `folder`."""
        self._delete_abandoned_files()
        needed = [name for name in sizes if not _is_intact(folder / name)]
        damaged = [name for name in needed if os.path.lexists(folder / name)]
        for name in damaged:  # A link's ctime records when its download ended, so it must be made again.
            (folder / name).unlink(missing_ok=True)
        bar = _bar_class(progress_counter(sum(sizes[name] for name in needed), progress))
        for names, is_forced in ((damaged, True), (needed, False)):
            self._download(folder.name, [*map(glob.escape, names)], tqdm_class=bar, force_download=is_forced)

    def _delete_abandoned_files(self) -> None:
        """Delete the Hub cache's .incomplete files that are over an hour old, as the library never does."""
        for path in self._cache.glob("blobs/*.incomplete"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                    path.unlink()
