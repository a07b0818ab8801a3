"""Checkpoints on the Hugging Face Hub, through its standard cache.

That cache fills file by file, and cannot tell whether another tool left out a chat template. So each commit's
list of files is kept in the model's folder there, as .aviary-v1/<commit>.json, to check snapshots by.
"""

import json
import logging
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors
from huggingface_hub.utils.tqdm import tqdm

from aviary.errors import SetupError
from aviary.files import replacing
from aviary.weights.gguf.folder import SPLIT, parts_of
from aviary.weights.snapshot import (
    MODEL,
    Layout,
    Progress,
    find_gap,
    is_damaged,
    metadata_names,
    weight_names,
)
from aviary.weights.transfer import Advance, download_all

logger = logging.getLogger(__name__)

_PATIENCE_S, _PATIENCE_WITH_A_COPY_S = 30, 3
_LISTING_TRIES, _LONGEST_WAIT_S = 5, 60
_ABANDONED_AFTER_S = _ASK_AGAIN_AFTER_S = 3600
# Xet raises RuntimeError, and a proxy's page in place of JSON is a ValueError.
_FAILURES = (OSError, RuntimeError, ValueError, errors.HTTPError)  # type: ignore[attr-defined]


def fetch_from_hub(
    name: str, revision: str | None, layout: Layout = MODEL, *, weights: bool, progress: Progress
) -> Path:
    """A cached snapshot that has its weights stays in use, though the branch may have moved on."""
    repo = _Repository(name, layout)
    cached = repo.snapshot(revision or "main")
    if cached and not find_gap(cached, layout, weights=True):
        repo.complete(cached)
        return cached
    will_do = cached if cached and not weights and repo.has_all_metadata(cached) else None
    try:
        patience_s = _PATIENCE_WITH_A_COPY_S if will_do else _PATIENCE_S
        return repo.download(revision or "main", patience_s, weights, progress)
    except _FAILURES as error:
        if will_do:
            return will_do
        if refusal := _explain_refusal(error, name, revision):
            raise SetupError(refusal) from None
        if revision is None and (unnamed := repo.only_unnamed_snapshot()):
            logger.warning("%s: the Hub does not answer, so the cached %s is used.", name, unnamed.name)
            return unnamed
        raise SetupError(_explain_failure(error, name)) from None


def fetch_gguf(name: str, kind: str, revision: str | None, progress: Progress) -> Path:
    """`kind` is a quantization, such as Q4_K_M, or a file's name."""
    repo = _Repository(name, MODEL)
    if cached := repo.snapshot(revision or "main"):
        held = [str(path.relative_to(cached)) for path in cached.rglob("*.gguf") if path.is_file()]
        if (found := _match_gguf(held, kind)) and set(parts_of(found)) <= set(held):
            return cached / found
    try:
        return repo.download_gguf(revision or "main", kind, progress)
    except _FAILURES as error:
        raise SetupError(_explain_refusal(error, name, revision) or _explain_failure(error, name)) from None


def _match_gguf(names: Iterable[str], kind: str) -> str | None:
    """The shortest name wins: Q4_K_M is not UD-Q4_K_M."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(kind.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    found = (name for name in names if pattern.search(SPLIT.sub(".gguf", name)) and "mmproj" not in name)
    return min(found, key=lambda name: (len(name), name), default=None)


def _explain_failure(error: Exception, name: str) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"{name} is not in the cache at {constants.HF_HUB_CACHE}, and the download failed: {cause}"


def _explain_refusal(error: Exception, name: str, revision: str | None) -> str | None:
    """Return None for a failure that may pass."""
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


def _bar_class(advance: Advance) -> type[tqdm]:
    """The library reports its progress only to a bar. This one passes it on, and shows nothing."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without this, Xet reports each byte twice: as it arrives, and as it is written."""

        set_transfer_postfix_str = update_transfer

    return Bar


def _listing_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / ".aviary-v1" / f"{snapshot.name}.json"


class _Repository:
    def __init__(self, name: str, layout: Layout) -> None:
        self._name, self._layout = name, layout
        self._cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        # The library reads this once, at import, and a model file may have set it since.
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)

    def snapshot(self, revision: str) -> Path | None:
        ref = self._cache / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        return self._cache / "snapshots" / commit if re.fullmatch(r"[0-9a-f]{40}", commit) else None

    def only_unnamed_snapshot(self) -> Path | None:
        """A tool that downloads by commit leaves no ref."""
        named = {ref.read_text().strip() for ref in self._cache.glob("refs/**/*") if ref.is_file()}
        unnamed = (folder for folder in self._cache.glob("snapshots/*") if folder.name not in named)
        whole = [folder for folder in unnamed if not find_gap(folder, self._layout, weights=True)]
        return whole[0] if len(whole) == 1 else None

    def has_all_metadata(self, snapshot: Path) -> bool:
        with suppress(OSError, ValueError):
            names = self._beside_weights(json.loads(_listing_path(snapshot).read_bytes()))
            return bool(names) and all((snapshot / name).is_file() for name in names)
        return False

    def complete(self, snapshot: Path) -> None:
        """Fetch the small files that a usable snapshot lacks. If that fails, it serves as it is."""
        if (
            not self._layout.metadata
            or not os.access(self._cache, os.W_OK)
            or self.has_all_metadata(snapshot)
        ):
            return
        last_try = _listing_path(snapshot).with_suffix(".tried")
        with suppress(OSError):  # Behind a firewall, every process would wait in its turn.
            if time.time() - last_try.stat().st_mtime < _ASK_AGAIN_AFTER_S:
                return
        try:
            _, sizes = self._list(snapshot.name, _PATIENCE_WITH_A_COPY_S)
            self._download_metadata(snapshot, self._beside_weights(sizes), sizes)
        except _FAILURES:
            with suppress(OSError):
                _write(last_try, "")

    def download(self, revision: str, patience_s: float, weights: bool, progress: Progress) -> Path:
        folder, sizes = self._list(revision, patience_s)
        self._download_metadata(folder, metadata_names(sizes, self._layout), sizes)
        names = weight_names(folder, self._layout, sizes)
        if missing := [name for name in names if name not in sizes]:
            advice = "Weights must be safetensors or PyTorch files."
            if any(name.endswith(".gguf") for name in sizes):
                advice = f"For a GGUF file, add its quantization to the name, as in {self._name}:Q4_K_M."
            raise SetupError(f"{self._name} has no {missing[0]}. {advice}")
        if weights:
            self._delete_abandoned_files()
            download_all(
                {name: sizes[name] for name in names}, partial(self._download_file, folder), progress
            )
        if gap := find_gap(folder, self._layout, weights=weights):
            raise SetupError(f"{self._name}: {gap}.")
        if revision != folder.name:
            _write(self._cache / "refs" / revision, folder.name)
        return folder

    def download_gguf(self, revision: str, kind: str, progress: Progress) -> Path:
        folder, sizes = self._list(revision, _PATIENCE_S)
        offered = metadata_names(sizes, MODEL._replace(config="*.gguf", metadata=()))
        if not (found := _match_gguf(offered, kind)):
            raise SetupError(
                f"{self._name} has no GGUF file for {kind}. It has: {', '.join(offered) or 'none'}."
            )
        self._delete_abandoned_files()
        download_all(
            {name: sizes.get(name, 0) for name in parts_of(found)},
            partial(self._download_file, folder),
            progress,
        )
        if revision != folder.name:
            _write(self._cache / "refs" / revision, folder.name)
        return folder / found

    def _beside_weights(self, names: Iterable[str]) -> list[str]:
        """An index of other weights would hide those that the snapshot has."""
        return [name for name in metadata_names(names, self._layout) if name not in self._layout.weights]

    def _list(self, revision: str, patience_s: float) -> tuple[Path, dict[str, int]]:
        """Return the revision's folder, and the sizes of its files."""
        for attempt in range(1, _LISTING_TRIES + 1):
            try:
                info = self._api.model_info(
                    self._name, revision=revision, files_metadata=True, timeout=patience_s
                )
                break
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 429 or attempt == _LISTING_TRIES or patience_s < _PATIENCE_S:
                    raise
                asked = error.response.headers.get("Retry-After", "")
                time.sleep(min(int(asked) if asked.isdecimal() else 2**attempt, _LONGEST_WAIT_S))
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        return self._cache / "snapshots" / str(info.sha), sizes

    def _download_metadata(self, folder: Path, names: list[str], sizes: dict[str, int]) -> None:
        missing = {name: sizes[name] for name in names if not (folder / name).is_file()}
        download_all(missing, partial(self._download_file, folder), lambda *_: None)
        with suppress(OSError):  # Then the Hub is asked again next time.
            _write(_listing_path(folder), json.dumps(list(sizes)))

    def _download_file(self, folder: Path, name: str, advance: Advance) -> None:
        self._api.hf_hub_download(
            self._name,
            name,
            revision=folder.name,
            tqdm_class=_bar_class(advance),
            force_download=is_damaged(folder / name),
        )

    def _delete_abandoned_files(self) -> None:
        """A killed download leaves one for each shard, and the library never resumes or removes them."""
        for path in self._cache.glob("blobs/*.incomplete"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                    path.unlink()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(text.encode())
